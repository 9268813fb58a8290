/* MPFR numbers whose limbs are allocated from the context, so that an interrupt leaks nothing.
 * Never pass one to mpfr_clear or mpfr_set_prec. Element i of an array `a` is `a + i`. */
#ifndef RKHS_BASE_MULTIPRECISION_H
#define RKHS_BASE_MULTIPRECISION_H

#include <mpfr.h>

#include "base/context.h"

/* `count` zeros of the given precision. */
mpfr_ptr mp_allocate(const context *ctx, size_t count, mpfr_prec_t bits);

/* Scratch numbers for a parallel loop. Each thread has two, from index thread * MP_THREAD_STRIDE,
 * which avoids false sharing. */
enum { MP_THREAD_STRIDE = 8 };
mpfr_ptr mp_allocate_per_thread(const context *ctx, mpfr_prec_t bits);

/* log2 |x|, also where x is outside the range of doubles. */
double mp_log2(mpfr_srcptr x);

/* A portable form for storage: each number as the sum of `parts` doubles. */
void mp_split(mpfr_srcptr x, size_t parts, double *out, mpfr_ptr work);
mpfr_ptr mp_join(const context *ctx, size_t count, size_t parts, const double *source,
                 mpfr_prec_t bits);

/* Approximate time in nanoseconds for one multiplication and one addition. */
double mp_estimate_cost(mpfr_prec_t bits);

/* sum += a b and sum -= a b. Two roundings are faster than mpfr_fma's one. */
static inline void mp_add_product(mpfr_ptr sum, mpfr_srcptr a, mpfr_srcptr b, mpfr_ptr work) {
  mpfr_mul(work, a, b, MPFR_RNDN);
  mpfr_add(sum, sum, work, MPFR_RNDN);
}

static inline void mp_subtract_product(mpfr_ptr sum, mpfr_srcptr a, mpfr_srcptr b, mpfr_ptr work) {
  mpfr_mul(work, a, b, MPFR_RNDN);
  mpfr_sub(sum, sum, work, MPFR_RNDN);
}

#endif
