/* Minimisers for expensive objectives. On likelihoods R's L-BFGS-B needs three to six times as many
 * gradients, because it cannot use the information matrix that is computed with them. */
#ifndef RKHS_BASE_MINIMIZE_H
#define RKHS_BASE_MINIMIZE_H

#include "base/context.h"

typedef struct {
  double *gradient;
  double *curvature;   /* size by size: the Hessian, or a positive definite approximation */
  bool is_approximate; /* if true, secant updates correct `curvature` */
  double rounding;     /* magnitude of the rounding error in the value */
} quadratic_model;

typedef struct {
  double value, initial_value;
  double predicted_decrease; /* by the last model, within a radius of 1 */
  size_t values, gradients;  /* evaluation counts */
} minimization_result;

typedef struct {
  size_t size;
  const double *lower, *upper;
  /* NULL, or flags for the variables in which the objective may oscillate over a distance of
   * exp(x), as it does in the logarithm of a period. Their steps are scaled to about one standard
   * error. */
  const int *is_oscillatory;
  double (*value)(void *job, const double *x); /* infinite where undefined */
  /* Evaluated at the x of the last `value` call. If NULL, or if it returns false, finite
   * differences are used. */
  bool (*derivatives)(void *job, quadratic_model *out);
  /* Optional: queues a point whose value will be requested, so that several are evaluated
   * together. */
  void (*prefetch)(void *job, const double *x);
  /* Optional: whether to stop at x, where the model proposes `step`. */
  bool (*should_stop)(void *job, const double *x, const double *step,
                      const minimization_result *progress);
  void *job;
  double difference_step;
  double tolerance;  /* stop when the predicted decrease is below this */
  size_t max_values; /* excluding evaluations for finite differences */
} objective;

/* A bound-constrained trust-region Newton method. `x` holds the start on entry and the minimiser on
 * return; `model` receives the last quadratic model. */
minimization_result minimize_trust_region(const context *ctx, const objective *f, double *x,
                                          quadratic_model *model);

/* The quadratic model at x by central differences. Returns false if a value is not finite. */
bool compute_finite_difference_model(const objective *f, double *x, quadratic_model *out);

/* The minimiser over `grid` + 1 equally spaced points, refined by Brent's method. */
double minimize_on_interval(double (*f)(void *job, double x), void *job, double lower, double upper,
                            unsigned grid, double tolerance);

#endif
