/* The representer of sum_{k <= m} int_0^1 (f^(k))^2. It solves sum_k (-1)^k K^(2k) = 0, so for
 * x <= y it is an entire function of x and 1 - y whose derivatives repeat with period 2m + 2,
 * up to the sign (-1)^(m+1). */
#ifndef RKHS_KERNEL_SOBOLEV_H
#define RKHS_KERNEL_SOBOLEV_H

#include "kernel/kernel.h"

static inline unsigned sobolev_get_period(unsigned order) { return 2 * order + 2; }

static inline int sobolev_get_sign(unsigned order, unsigned derivative_order) {
  return order % 2 == 0 && derivative_order / sobolev_get_period(order) % 2 == 1 ? -1 : 1;
}

/* The number of terms of an exponential series on [0, 1] that gives `bits` accurate bits. */
unsigned sobolev_count_terms(mpfr_prec_t bits);

/* Entry r + s period is derivative r in x and s in 1 - y of that function, at x = 1 - y = 0. */
mpfr_srcptr sobolev_create_table(const context *ctx, unsigned order, mpfr_prec_t bits);

#endif
