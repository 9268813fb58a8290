/* Hankel determinants H_n = det(b_(i+j)), 0 <= i, j <= n, and G_n, the same for 1 <= i, j <= n,
 * from the recurrence coefficients. beta_k = 0 for k >= `count`: the support has `count` points. */
#ifndef RKHS_MOMENTS_HANKEL_H
#define RKHS_MOMENTS_HANKEL_H

#include "base/multiprecision.h"

typedef struct {
  mpfr_ptr ratio, h, g; /* H_n/(G_n b_0), log H_n and log G_n, for n = 0, ..., max_order */
} hankel_table;

hankel_table hankel_compute_determinants(const context *ctx, mpfr_srcptr beta, size_t count,
                                         size_t max_order);

/* The n + 1 coefficients of the polynomial in t^2 with value 1 at 0 and minimum mean square. */
void hankel_compute_optimal_polynomial(const context *ctx, mpfr_srcptr beta, size_t count, size_t n,
                                       double *out);

/* The smallest eigenvalue of (b_(i+j)/b_0) for n = 0, ..., max_order. */
void hankel_compute_min_eigenvalues(const context *ctx, mpfr_srcptr beta, size_t count,
                                    size_t max_order, double *out);

#endif
