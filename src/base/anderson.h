/* Anderson acceleration of a fixed-point iteration x = g(x) (Walker and Ni 2011). With the last
 * differences dR of the residuals g(x) - x and dG of the values, the next iterate is
 *   g(x) - dG c,  where c minimises the weighted norm of g(x) - x - dR c. */
#ifndef RKHS_BASE_ANDERSON_H
#define RKHS_BASE_ANDERSON_H

#include "base/context.h"

typedef struct {
  size_t size;
  size_t iterate_count;       /* since the last restart; 0 restarts */
  double *residuals, *values; /* ring buffers of differences, `size` rows each */
  double *last_residual, *last_value;
} anderson;

anderson anderson_create(const context *ctx, size_t size);

/* On entry `x` is the iterate and `value` is g(x). On return `x` is the next iterate. */
void anderson_step(const context *ctx, anderson *self, const double *weights, const double *value,
                   double *x);

#endif
