/* The variance and the noise floor of noise-free data.
 *
 * Such data are accurate to machine precision: each row's relative noise is at least ulp(y)^2 and
 * its noise variance is a multiplier times that, so every noise ratio is multiplier/variance. Data
 * that were rounded to fewer digits need a multiplier above 1; R/posterior-exact.R decides whether
 * to allow one. */
#ifndef RKHS_GP_NOISE_FLOOR_H
#define RKHS_GP_NOISE_FLOOR_H

#include "gp/likelihood.h"

typedef struct {
  bool free_variance;
  double variance;       /* used if `free_variance` is false */
  double max_multiplier; /* 1 fixes the floor */
} noise_floor;

/* Factorises the model at the optimal variance and multiplier for its kernel. */
status noise_floor_optimize(const context *ctx, gp_model *model, const noise_floor *settings);

#endif
