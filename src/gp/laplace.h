/* The Laplace approximation. The working data are those of block Newton steps at the joint mode of
 * the predictors f_k, and
 *   -2 log L = -2 log p(y | mode) + sum_k f_k'K_k^-1 f_k + sum_k log det(I + K_k B_k),
 * where B_k is the diagonal curvature of predictor k (family/family.h). With one predictor and an
 * exact curvature, that is the usual Laplace approximation.
 *
 * The determinants also depend on the parameters through B at the mode. With posterior variances v
 * and curvature slopes B', this adds u'dK alpha to the Gaussian gradient, where u = A^-1 t and t =
 * v B'/B. So a solver only needs t as an additional column. Where B differs from the negative
 * Hessian W, t also has the term (B - W) t_mean/B, which converges together with the mode.
 *
 * A dispersion predictor is nested: it maximises the likelihood with the location integrated out,
 * since the joint mode would underestimate the noise. That moves its z by -t/2, and leaves it no
 * t. */
#ifndef RKHS_GP_LAPLACE_H
#define RKHS_GP_LAPLACE_H

#include "gp/latent.h"

/* Finds the mode from `start`, and sets `criterion`. */
status laplace_find_mode(const context *ctx, latent *self);

/* Copies the mode to `start`, with its trends, for later iterations. */
void laplace_set_warm_start(latent *self);

/* Writes each site's Pearson-type residual score/sqrt(curvature) at `start` to `out`. Returns the
 * deviance of the trends alone minus the deviance at `start`. */
double laplace_compute_residuals(const context *ctx, const latent *self, double *out);

static inline double site_get_precision(const site_terms *terms, size_t i) {
  return compute_working_precision(terms->by_term[TERM_SCORE][i],
                                   terms->by_term[TERM_CURVATURE][i]);
}

#endif
