/* Prediction. A new point is conditioned on the knots and the rows of a region, and the posterior
 * covariance of the knots is propagated. Regions extend beyond their blocks, and overlapping
 * predictions are blended, so that means and variances are continuous. */
#ifndef RKHS_VECCHIA_PREDICT_H
#define RKHS_VECCHIA_PREDICT_H

#include "vecchia/state.h"

void vecchia_solve(const context *ctx, void *self, double *weights, double *diagonal);
void vecchia_condition(const context *ctx, void *self, const gp_conditional *rows);

#endif
