/* A density exp(s(t)) on [0, 1] for a spline s, and the price S = exp(origin + rate t). */
#ifndef RKHS_SOBOLEV_DENSITY_H
#define RKHS_SOBOLEV_DENSITY_H

#include "sobolev/spline.h"

typedef struct {
  spline_space space;
  const double *coefficients;
  double origin, rate;
} log_density;

/* Integrates exp(s) and S exp(s) from 0, or from 1 if `from_above`, to each of n points t. `t` must
 * be increasing, or decreasing if `from_above`. Writes one column of `mass` and of `moment` per
 * point: the integral and, unless `rows` is 1, its gradient with respect to the coefficients. */
void density_integrate_moments(const context *ctx, const log_density *density, bool from_above,
                               size_t n, const double *t, size_t rows, double *mass,
                               double *moment);

#endif
