/* Properties of the terms of a loaded additive model. */
#ifndef RKHS_ADDITIVE_DIAGNOSTICS_H
#define RKHS_ADDITIVE_DIAGNOSTICS_H

#include "additive/system.h"

/* The posterior of the standard normal features, with the trend integrated out. */
typedef struct {
  double *means, *variances; /* of all features */
  double *covariance;        /* of the global ones */
} feature_posterior;

/* The trend's estimate and factor are those of gp/likelihood.h. */
feature_posterior additive_compute_feature_posterior(const context *ctx,
                                                     const additive_system *self,
                                                     const double *trend_correction,
                                                     const double *trend_factor, double variance);

/* The prior variance that interpolation along an axis omits, divided by the noise variance and
 * summed over the rows. It is comparable with effective degrees of freedom. */
double additive_compute_omitted_edf(const context *ctx, const additive_term *term, const axis *a);

enum { RESOLUTION_COUNT = 6 };

/* Tests whether the weighted residuals `alpha` oscillate along an axis. Score k is standard normal
 * unless they have wavelengths near 4 / 2^k intervals. */
void additive_compute_residual_scores(const context *ctx, const additive_layout *layout,
                                      const additive_term *term, const axis *a, const double *alpha,
                                      double *scores);

#endif
