#include "gp/prior.h"

#include <math.h>

typedef struct {
  double value, first, second; /* a value with its first and second derivatives */
} jet;

/* With w = tail_slope sd^2/2 the penalty is tail_slope (sqrt(w^2 + z^2) - w), which is about
 * z^2/sd^2 near 0. */
static jet evaluate_pseudo_huber(const gp_prior *prior, size_t pool, double z) {
  const double tail_slope = (z < 0 ? prior->lower_tail_slope : prior->upper_tail_slope)[pool];
  const double width = tail_slope * prior->sd[pool] * prior->sd[pool] / 2;
  const double root = sqrt(width * width + z * z);
  return (jet){tail_slope * (root - width), tail_slope * z / root,
               tail_slope * width * width / (root * root * root)};
}

/* A pool's penalty and its derivatives in `pool_mean`. */
static jet evaluate_pool_penalty(const gp_prior *prior, size_t pool, const double *theta,
                                 double pool_mean) {
  jet sum = evaluate_pseudo_huber(prior, pool, pool_mean - prior->centre[pool]);
  for (size_t t = 0; t < prior->size; t++)
    if (prior->pool[t] == (int)pool) {
      const jet term = evaluate_pseudo_huber(prior, pool, theta[t] - pool_mean);
      sum = (jet){sum.value + term.value, sum.first - term.first, sum.second + term.second};
    }
  return sum;
}

/* Newton's method, with bisection if a step would leave the bracket. */
static double optimize_pool_mean(const gp_prior *prior, size_t pool, const double *theta) {
  double low = prior->centre[pool], high = low;
  for (size_t t = 0; t < prior->size; t++)
    if (prior->pool[t] == (int)pool)
      low = fmin(low, theta[t]), high = fmax(high, theta[t]);
  double pool_mean = (low + high) / 2;
  for (unsigned iteration = 0; iteration < 60; iteration++) {
    const jet penalty = evaluate_pool_penalty(prior, pool, theta, pool_mean);
    const double newton_mean = pool_mean - penalty.first / penalty.second;
    if (fabs(penalty.first) < 1e-12)
      break;
    *(penalty.first > 0 ? &high : &low) = pool_mean;
    pool_mean = newton_mean > low && newton_mean < high ? newton_mean : (low + high) / 2;
  }
  return pool_mean;
}

/* Profiling out `pool_mean` subtracts a rank-one term from the Hessian. */
static void add_derivatives(const gp_prior *prior, size_t pool, const double *theta,
                            double pool_mean, double mean_curvature, double *gradient,
                            double *hessian) {
  const size_t size = prior->size;
  for (size_t t = 0; t < size; t++) {
    if (prior->pool[t] != (int)pool)
      continue;
    const jet term = evaluate_pseudo_huber(prior, pool, theta[t] - pool_mean);
    gradient[t] += term.first;
    hessian[t + t * size] += term.second;
    for (size_t s = 0; s < size; s++)
      if (prior->pool[s] == (int)pool)
        hessian[s + t * size] -= term.second *
                                 evaluate_pseudo_huber(prior, pool, theta[s] - pool_mean).second /
                                 mean_curvature;
  }
}

double prior_compute_penalty(const gp_prior *prior, const double *theta, double *gradient,
                             double *hessian) {
  double penalty = 0;
  for (size_t pool = 0; pool < prior->pool_count; pool++) {
    const double pool_mean = optimize_pool_mean(prior, pool, theta);
    const jet pool_penalty = evaluate_pool_penalty(prior, pool, theta, pool_mean);
    penalty += pool_penalty.value;
    if (gradient)
      add_derivatives(prior, pool, theta, pool_mean, pool_penalty.second, gradient, hessian);
  }
  return penalty;
}
