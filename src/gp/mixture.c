#include "gp/mixture.h"

#include <math.h>

moments moments_allocate_like(const context *ctx, moments shape) {
  const size_t m = shape.m;
  return (moments){m, ALLOCATE(ctx, double, m), shape.sd ? ALLOCATE(ctx, double, m) : NULL,
                   shape.covariance ? ALLOCATE(ctx, double, m *m) : NULL};
}

/* With weights a and b and the difference d of the means, the covariance is a C + b C' + a b d d'.
 */
void mixture_add_component(const context *ctx, moments mixture, size_t count, moments component) {
  const size_t m = mixture.m, mark = ctx->mark(ctx);
  const double b = 1 / (double)(count + 1), a = 1 - b;
  double *d = ALLOCATE(ctx, double, m);
  for (size_t i = 0; i < m; i++) {
    d[i] = component.mean[i] - mixture.mean[i];
    mixture.mean[i] =
        isfinite(d[i]) ? mixture.mean[i] + b * d[i] : mixture.mean[i] + component.mean[i];
    if (mixture.sd && isinf(mixture.mean[i])) /* a mean under a log link may overflow */
      mixture.sd[i] = INFINITY;
    else if (mixture.sd)
      mixture.sd[i] = sqrt(a * (mixture.sd[i] * mixture.sd[i] + b * d[i] * d[i]) +
                           b * component.sd[i] * component.sd[i]);
  }
  for (size_t j = 0; mixture.covariance && j < m; j++)
    for (size_t i = 0; i < m; i++)
      mixture.covariance[i + j * m] = a * (mixture.covariance[i + j * m] + b * (d[i] * d[j])) +
                                      b * component.covariance[i + j * m];
  ctx->release(ctx, mark);
}
