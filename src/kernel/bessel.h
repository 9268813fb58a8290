/* The two profiles that need Bessel functions. R's Bessel functions are not thread-safe and MPFR
 * has none of fractional order, so doubles use bessel.c and MPFR uses bessel_series.c. */
#ifndef RKHS_KERNEL_BESSEL_H
#define RKHS_KERNEL_BESSEL_H

#include <math.h>

#include "kernel/kernel.h"

typedef void bessel_fn(profile_request request, size_t count, const void *s, void *values);

/* Derivatives in s of 2^(1 - nu)/Gamma(nu) z^nu K_nu(z), with z = sqrt(2 nu s). */
bessel_fn evaluate_general_matern_portable, evaluate_general_matern_avx2,
    evaluate_general_matern_avx512, evaluate_general_matern_mp;
mpfr_srcptr matern_prepare(const context *ctx, double nu, mpfr_prec_t bits);

/* Derivatives in s of 0F1(; a + 3/2; -s/4), a multiple of J_(a+1/2)(u)/u^(a+1/2) with u^2 = s. */
bessel_fn evaluate_beta_profile_portable, evaluate_beta_profile_avx2, evaluate_beta_profile_avx512,
    evaluate_beta_profile_mp;

/* Derivative k of a Matern profile diverges as s^mu at 0 when mu = nu - k <= 0. It is always
 * multiplied by powers of u that vanish faster, so s is bounded below to keep s^mu finite. */
static inline double matern_get_min_argument(double mu) {
  return mu > 0 ? 0 : mu > -0.8 ? 1e-300 : pow(1e-240, -1 / mu);
}

#endif
