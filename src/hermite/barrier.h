/* Maximizes the penalized log-likelihood of a mixture, subject to a noise density that is
 * non-negative on the real line.
 *
 * A polynomial is non-negative if and only if it is a sum of squares:
 *   sum_k w_k h_k = |R'(h_0, ..., h_(order/2))|^2
 * for a triangular R. In X = R R' this is a semidefinite constraint with the barrier log det X, and
 * w_0 = tr X. Constraints on a grid would allow negative tails. */
#ifndef RKHS_HERMITE_BARRIER_H
#define RKHS_HERMITE_BARRIER_H

#include "hermite/penalty.h"

typedef struct {
  const mixture *m; /* of even order, unless the noise weights are fixed */
  mixture_penalty penalty;
  size_t root_order;     /* order of R, m->order/2 + 1; or 0 to fix the noise weights */
  double log_det_weight; /* constant weight of log det X; bounds the density away from 0 */
  bool update_proportions;
  double initial_barrier, final_barrier; /* range of the decreasing barrier parameter */
} barrier_problem;

typedef struct {
  double *parameters; /* the positive mixing proportions, then the weights derived from `root` */
  double *root;       /* R */
  double likelihood;
} mixture_fit;

status mixture_maximize_likelihood(const context *ctx, const barrier_problem *problem,
                                   mixture_fit *fit);

#endif
