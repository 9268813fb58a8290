/* Minimises the Laplace criterion over the trends that are not integrated out.
 *
 * Joint Newton steps in the mode and those trends are fast, but have no merit function and only an
 * approximate Hessian. They diverge where the posterior variances are large, as under separation,
 * and stall where the criterion is flat, as in the log of a vanishing noise. Here the mode is found
 * for each fixed trend, so the criterion and its gradient are exact, and a trust region applies. */
#ifndef RKHS_GP_TREND_SEARCH_H
#define RKHS_GP_TREND_SEARCH_H

#include "gp/latent.h"

/* Finds the mode from `start` at the current `z_coefficients`, and sets `criterion`. */
typedef status conditional_mode_fn(const context *ctx, latent *self, const double *start);

/* The number of coefficients to search over. A softmax has none: its trend is that of the mode. */
size_t trend_search_count_coefficients(const latent *self);

/* Starts from `start` and `start_coefficients`, and leaves `self` at the minimum. */
status trend_search_minimize(const context *ctx, latent *self, conditional_mode_fn *find_mode);

#endif
