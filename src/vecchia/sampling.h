/* Posterior sampling. The knots are drawn first, then the new points in blocks, each conditional on
 * the knots and on the rows of its nearest region. */
#ifndef RKHS_VECCHIA_SAMPLING_H
#define RKHS_VECCHIA_SAMPLING_H

#include "vecchia/state.h"

void vecchia_draw(const context *ctx, void *self, const gp_conditional *rows, size_t draws,
                  normal_source *normals, double *out);

/* The posterior variances of `count` weighted sums; `weights` is count by rows->x.n. */
void vecchia_compute_sum_variances(const context *ctx, void *self, const gp_conditional *rows,
                                   size_t count, const double *weights, double *out);

/* Sets rows->covariance to the covariance of the draws, rescaled to match rows->variance. */
void vecchia_compute_covariance(const context *ctx, const vecchia *self,
                                const gp_conditional *rows);

#endif
