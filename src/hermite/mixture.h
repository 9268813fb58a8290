/* Scores z_i = theta_i/s_i + noise. The noise has the density phi(x) sum_k w_k h_k(x) with w_0 = 1,
 * and theta is a mixture of normals, the first of which is the point mass at 0. Given component l,
 * with rho = s/sqrt(s^2 + sd_l^2) and t = rho (z - mean_l/s), the density of z is
 *   rho phi(t) sum_k w_k rho^k h_k(t). */
#ifndef RKHS_HERMITE_MIXTURE_H
#define RKHS_HERMITE_MIXTURE_H

#include "base/context.h"

enum { MAX_NOISE_ORDER = 40, MAX_COMPONENTS = 200 };

typedef struct {
  size_t n, components, order;
  const double *z, *s;
  const double *counts;      /* frequency weights */
  const double *means, *sds; /* only the first sd is 0 */
} mixture;

/* The parameters are the mixing proportions, then w_0, ..., w_order. */
static inline size_t mixture_count_parameters(const mixture *m) {
  return m->components + m->order + 1;
}

/* Returns the log-likelihood. Sets `gradient`, and `information` to the sum of the outer products
 * of the row gradients. Its diagonal blocks for the proportions and the weights equal those of the
 * negative Hessian. */
double mixture_compute_log_likelihood(const context *ctx, const mixture *m,
                                      const double *parameters, double *gradient,
                                      double *information);

/* Writes four columns: the posterior mean and sd of theta/s, P(theta = 0), and the local false sign
 * rate. */
void mixture_compute_posterior(const context *ctx, const mixture *m, const double *parameters,
                               double *out);

/* The density phi(x) sum_k w_k h_k(x) or, if `tail` is true, its upper tail probability at x. */
void mixture_evaluate_noise_distribution(const context *ctx, size_t order, const double *w,
                                         bool tail, size_t n, const double *x, double *out);

#endif
