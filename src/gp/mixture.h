/* The moments of an equally weighted mixture, accumulated one component at a time by Welford's
 * updates. */
#ifndef RKHS_GP_MIXTURE_H
#define RKHS_GP_MIXTURE_H

#include "base/context.h"

/* Of m values. `sd` and `covariance` (m by m) may be NULL, but `covariance` requires `sd`. */
typedef struct {
  size_t m;
  double *mean, *sd, *covariance;
} moments;

/* Allocates the arrays that `shape` has. */
moments moments_allocate_like(const context *ctx, moments shape);

/* Updates `mixture`, which has the moments of `count` >= 1 components, to include `component`. */
void mixture_add_component(const context *ctx, moments mixture, size_t count, moments component);

#endif
