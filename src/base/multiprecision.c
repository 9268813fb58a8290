#include "base/multiprecision.h"

#include <math.h>

mpfr_ptr mp_allocate(const context *ctx, size_t count, mpfr_prec_t bits) {
  const size_t size = mpfr_custom_get_size(bits);
  mpfr_ptr numbers = ctx->allocate(ctx, count, sizeof(mpfr_t));
  char *limbs = ctx->allocate(ctx, count, size);
  for (size_t i = 0; i < count; i++) {
    mpfr_custom_init(limbs + i * size, bits);
    mpfr_custom_init_set(numbers + i, MPFR_ZERO_KIND, 0, bits, limbs + i * size);
  }
  return numbers;
}

mpfr_ptr mp_allocate_per_thread(const context *ctx, mpfr_prec_t bits) {
  return mp_allocate(ctx, (size_t)ctx->threads * MP_THREAD_STRIDE, bits);
}

double mp_log2(mpfr_srcptr x) {
  long exponent = 0;
  const double mantissa = mpfr_get_d_2exp(&exponent, x, MPFR_RNDN);
  return (double)exponent + log2(fabs(mantissa));
}

void mp_split(mpfr_srcptr x, size_t parts, double *out, mpfr_ptr work) {
  mpfr_set(work, x, MPFR_RNDN);
  for (size_t k = 0; k < parts; k++) {
    out[k] = mpfr_get_d(work, MPFR_RNDN);
    mpfr_sub_d(work, work, out[k], MPFR_RNDN);
  }
}

mpfr_ptr mp_join(const context *ctx, size_t count, size_t parts, const double *source,
                 mpfr_prec_t bits) {
  mpfr_ptr numbers = mp_allocate(ctx, count, bits);
  for (size_t i = 0; i < count; i++)
    for (size_t k = parts; k-- > 0;)
      mpfr_add_d(numbers + i, numbers + i, source[k + i * parts], MPFR_RNDN);
  return numbers;
}

double mp_estimate_cost(mpfr_prec_t bits) { return 25 + pow((double)bits / 64, 1.7); }
