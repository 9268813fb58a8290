/* A model with one noise ratio, as a linear smoother.
 *
 * All results derive from two functions of t = log(ratio): REML's log determinant D(t), and the
 * minimum penalised sum of squares J(t) = RSS + ratio |f|^2. Since
 *   dD/dt = n - edf   and   dJ/dt = ratio |f|^2,
 * no solver needs to form the smoother matrix. */
#ifndef RKHS_GP_SMOOTHING_H
#define RKHS_GP_SMOOTHING_H

#include "gp/likelihood.h"

typedef enum {
  SMOOTHING_FIXED,
  SMOOTHING_REML,
  SMOOTHING_GCV,
  SMOOTHING_CRITERION_COUNT
} smoothing_criterion;

typedef struct {
  double log_ratio, edf, norm2; /* NaN if the factorisation fails */
  double criterion;             /* REML's -2 log L, up to a data-dependent constant */
} smoother;

/* The smoother at `log_ratio`, or at the nearest local optimum of `selection` within the two
 * `limits`. If `log_ratio` is NaN, the search is global and less accurate. `model` must be open,
 * with the method REML. */
smoother find_smoother(const context *ctx, gp_model *model, smoothing_criterion selection,
                       double log_ratio, const double *limits);

#endif
