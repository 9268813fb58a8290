/* Penalty added to the negative log-likelihood of a mixture with mixing proportions p:
 *   -null_count log(p_0) + costs'p + sum_k absolute_k |w_k| + sum_k precision_k r_k^2/2.
 * Here r_1 = w_1 and r_2 = w_2. For k > 2, r_k is w_k minus the weight of the normal distribution
 * with the mean and variance of the noise. A shifted or overdispersed normal is thus penalized only
 * through r_1 and r_2, although all its weights are large. */
#ifndef RKHS_HERMITE_PENALTY_H
#define RKHS_HERMITE_PENALTY_H

#include "hermite/mixture.h"

typedef struct {
  double null_count;
  const double *costs;                 /* one per component */
  const double *absolute, *precisions; /* one per weight, from w_0 */
} mixture_penalty;

/* Returns the penalty, with |w| smoothed by `barrier`. Unless they are NULL, adds its gradient to
 * `gradient` and its Gauss-Newton Hessian to `curvature`. */
double mixture_evaluate_penalty(const mixture_penalty *penalty, const mixture *m,
                                const double *parameters, double barrier, double *gradient,
                                double *curvature);

#endif
