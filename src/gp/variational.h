/* A variational correction to the Laplace approximation. With small counts or class responses the
 * posterior is skewed, so its mode is a poor estimate of its mean. The Gaussian approximation that
 * minimises the Kullback-Leibler divergence has the same form, with the score and curvature
 * averaged over each site's posterior (Opper and Archambeau 2009). It matches the expected counts
 * to the observed ones. */
#ifndef RKHS_GP_VARIATIONAL_H
#define RKHS_GP_VARIATIONAL_H

#include "gp/latent.h"

/* After laplace_find_mode(): whether the log density is far from quadratic over the marginal of
 * some site whose variance exceeds `variance_threshold`. Always true if that is 0. */
bool variational_is_needed(const context *ctx, latent *self, double variance_threshold);

/* Step tolerances, in posterior sds. The error that remains after a step of this size is much
 * smaller than the step, and than the differences between components of a hyperparameter
 * mixture. */
static const double FINE_STEP_TOLERANCE = 0.15, COARSE_STEP_TOLERANCE = 0.4;

/* Updates the working data of the last latent_solve(), with the trend integrated out, to those of
 * the variational approximation. The log density must be concave, with no dispersion predictor.
 * Returns -2 times the evidence lower bound (ELBO) before the last step. */
double variational_maximize_elbo(const context *ctx, latent *self, double step_tolerance);

#endif
