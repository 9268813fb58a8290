/* The estimation objective as a function of theta: the model's criterion plus the prior's penalty.
 * R/estimate-search.R selects the starting values. */
#ifndef RKHS_GP_ESTIMATE_H
#define RKHS_GP_ESTIMATE_H

#include "base/minimize.h"
#include "gp/laplace_gradient.h"
#include "gp/noise_floor.h"
#include "gp/parameters.h"
#include "gp/prior.h"

typedef struct {
  gp_model *model; /* of the first predictor */
  latent *latent;  /* NULL for a conjugate likelihood */
  parameter_map map;
  gp_prior prior;
  const double *lower, *upper;
  /* Per entry of theta, an exponent c, or 0: A becomes linear in exp(c theta) as that tends to 0. c
   * is 1 for a noise ratio and -2 for a length-scale. */
  const double *saturation_exponent;
  const int *periodic;        /* per entry of theta: whether it is a period */
  const noise_floor *floor;   /* if not NULL, sets the noise ratios and variance per theta */
  void (*report)(void *host); /* optional progress callback, once per value; may longjmp */
  void *host;
  bool over_budget; /* set if some theta exceeded the solver's budget */
} estimation;

/* Evaluates the objective at each column of `thetas` (infinite where undefined), and its
 * `gradients` unless that is NULL. An approximate solver reuses the structure selected at the first
 * column. */
void objective_evaluate(const context *ctx, estimation *task, const double *thetas, size_t count,
                        double *out, double *gradients);

typedef struct {
  double tolerance, difference_step;
  size_t max_values;
  /* The search is pruned if it approaches one of `known_optima` (size by known_count), or is not
   * predicted to get below `objective_cutoff`. */
  const double *known_optima, *known_values;
  size_t known_count;
  double objective_cutoff;
  /* Results: */
  bool is_pruned;
  double *variance_slope; /* d log(profiled variance)/d theta */
} local_search;

/* `theta` holds the start on entry and the minimiser on return. `model` holds an initial curvature,
 * used by criteria that provide no information matrix. */
minimization_result objective_minimize(const context *ctx, estimation *task, local_search *search,
                                       double *theta, quadratic_model *model);

#endif
