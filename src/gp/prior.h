/* Weakly informative priors on theta. They give the objective a nonzero gradient where the
 * likelihood is flat.
 *
 * The prior is hierarchical: the entries of a pool are distributed around a common mean, and that
 * mean around the pool's `centre`. Each deviation has a hyperbolic density, normal near 0 with
 * exponential tails. So -2 log p is a convex pseudo-Huber penalty with a bounded gradient. The pool
 * mean is profiled out. */
#ifndef RKHS_GP_PRIOR_H
#define RKHS_GP_PRIOR_H

#include "base/context.h"

typedef struct {
  size_t size, pool_count;
  const int *pool; /* per entry of theta; -1 for a flat prior */
  /* Per pool. The tail slopes are the asymptotic absolute slopes of -2 log p. */
  const double *centre, *sd, *lower_tail_slope, *upper_tail_slope;
} gp_prior;

/* -2 log p(theta) minus its minimum. Adds its derivatives to `gradient` and `hessian` unless they
 * are NULL. */
double prior_compute_penalty(const gp_prior *prior, const double *theta, double *gradient,
                             double *hessian);

#endif
