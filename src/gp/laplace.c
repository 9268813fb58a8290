#include "gp/laplace.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/anderson.h"
#include "base/dot.h"
#include "gp/class_steps.h"
#include "gp/trend_search.h"

/* Where the curvature decays exponentially, a Newton step changes eta by only about 1. */
enum { MAX_STEPS = 200, COARSE_STEPS = 6 };

/* About the cost of trend_search_minimize(), which continues from there. */
enum { MAX_JOINT_STEPS = 30 };

/* Accepted after MAX_STEPS: with a density that is not log-concave, the mode can lie on a nearly
 * flat ridge, where convergence is slow. */
static const double RELAXED_TOLERANCE = 1e-3;

/* Coupled predictors converge linearly, so most of their steps keep the last factorisation. It is
 * renewed once its precisions cause this many times the error of the mode, which has then nearly
 * converged; or once they have changed by this relative root mean square. */
static const double REFACTORIZATION_RATIO = 10, MAX_PRECISION_DRIFT = 1;

static bool is_coupled(const latent *self) { return self->predictor_count > 1; }

static double sum_terms(const context *ctx, const latent *self, const double *eta,
                        const site_terms *out) {
  return responses_sum_terms(ctx, &self->rows, eta, self->variance, self->t_mean, out);
}

/* The score that drives the mode at site i, and t times the precision. */
typedef struct {
  double score, sensitivity;
} site_target;

static site_target compute_target(const latent *self, const latent_predictor *predictor,
                                  const site_terms *terms, size_t i, double precision_excess) {
  const double score = terms->by_term[TERM_SCORE][i];
  const double sensitivity =
      self->variance[i] * terms->by_term[TERM_CURVATURE_SLOPE][i] +
      self->t_mean[i] * (terms->by_term[TERM_CURVATURE_EXCESS][i] + precision_excess) +
      terms->by_term[TERM_COUPLING][i];
  return predictor->is_dispersion ? (site_target){score - sensitivity / 2, 0}
                                  : (site_target){score, sensitivity};
}

static void update_working_data(latent *self, const latent_predictor *predictor) {
  for (size_t i = predictor->first; i < predictor->first + predictor->n; i++) {
    const double curvature = site_get_precision(&self->current_terms, i);
    const double precision = predictor->keeps_factor ? 1 / self->noise[i] : curvature;
    const site_target target =
        compute_target(self, predictor, &self->current_terms, i, precision - curvature);
    self->noise[i] = 1 / precision;
    self->z[i] = self->eta[i] + target.score / precision;
    predictor->t[i - predictor->first] = target.sensitivity / precision;
  }
}

/* Backtracking line search: halves the Newton step until the quadratic model overestimates the
 * increase in log density by less than half of the increase due to the data alone. Leaves the new
 * linear predictor in `mean` and its terms in `next_terms`, and returns the step size. */
static double search_step_size(const context *ctx, latent *self) {
  const site_terms *current_terms = &self->current_terms;
  double linear_term = 0, quadratic_term = 0, initial_value = 0, rounding = 0;
  for (size_t i = 0; i < self->n; i++) {
    const double step = self->mean[i] - self->eta[i];
    linear_term += current_terms->by_term[TERM_SCORE][i] * step;
    quadratic_term += step * step / self->noise[i];
    initial_value += current_terms->by_term[TERM_VALUE][i];
    rounding += fabs(current_terms->by_term[TERM_VALUE][i]) +
                fabs(current_terms->by_term[TERM_SCORE][i] * self->eta[i]) + 1;
  }
  self->effective_tolerance = self->tolerance + 16 * DBL_EPSILON * rounding;
  for (double step_size = 1;; step_size /= 2) {
    const double value = sum_terms(ctx, self, self->mean, &self->next_terms);
    const double model_error = initial_value + step_size * linear_term -
                               step_size * step_size * quadratic_term / 2 - value;
    self->deviance = -2 * value;
    if (model_error <
            step_size * (2 - step_size) * quadratic_term / 4 + self->effective_tolerance ||
        step_size < DBL_EPSILON)
      return step_size;
    for (size_t i = 0; i < self->n; i++)
      self->mean[i] = (self->eta[i] + self->mean[i]) / 2;
  }
}

/* Estimates of the change in the criterion from another step: the squared changes in the working
 * data and in their precisions. */
typedef struct {
  double data, precision;
  double edf; /* the effective degrees of freedom, by which `precision` is relative */
} step_change;

/* Adds the predictor's part to `criterion`, accurate to first order in the step. */
static step_change evaluate_step(latent *self, const latent_predictor *predictor) {
  const bool needs_t = self->needs_gradient || !predictor_is_reml(predictor) || is_coupled(self);
  double squares = 0, determinant_change = 0, mode_shift = 0;
  step_change change = {0, 0, 0};
  for (size_t i = predictor->first; i < predictor->first + predictor->n; i++) {
    const double old_precision = 1 / self->noise[i];
    const double new_precision = site_get_precision(&self->next_terms, i);
    const double drift = new_precision - old_precision,
                 scale = 1 / fmax(old_precision, new_precision);
    const double residual = self->z[i] - self->mean[i], t = predictor->t[i - predictor->first];
    const site_target target = compute_target(self, predictor, &self->next_terms, i, -drift);
    const double score_error = target.score - old_precision * residual;
    const double t_error = needs_t ? (target.sensitivity - old_precision * t) / 2 : 0;
    squares += old_precision * residual * residual;
    determinant_change += self->variance[i] * drift;
    mode_shift += self->t_mean[i] * score_error;
    change.data += (score_error * score_error + t_error * t_error) * scale;
    change.precision += self->variance[i] * drift * drift * scale;
    change.edf += self->variance[i] * old_precision;
  }
  self->criterion += predictor->determinant_weight * determinant_change - squares +
                     (is_coupled(self) ? mode_shift : 0);
  return change;
}

/* Sets `criterion`, decides which factorisations the next step keeps, and returns the change to
 * expect from that step. */
static double evaluate_steps(latent *self) {
  step_change changes[MAX_CLASSES + 1], total = {self->trend_decrement, 0, 0};
  self->criterion = self->gaussian_criterion + self->deviance;
  for (size_t k = 0; k < self->predictor_count; k++) {
    changes[k] = evaluate_step(self, self->predictors + k);
    total.data += changes[k].data, total.precision += changes[k].precision;
  }
  const double negligible =
      fmax(REFACTORIZATION_RATIO * total.data, self->effective_tolerance / 2) /
      (double)self->predictor_count;
  for (size_t k = 0; k < self->predictor_count; k++)
    self->predictors[k].keeps_factor =
        is_coupled(self) && self->predictors[k].model->solver->whiten &&
        changes[k].precision <
            fmin(negligible, MAX_PRECISION_DRIFT * MAX_PRECISION_DRIFT * changes[k].edf);
  return total.data + total.precision;
}

/* Moves `eta` and `t_mean` to the next iterate of a location and a dispersion predictor. Their
 * equations are not those of one maximum, so they have no conjugate directions. */
static void extrapolate_iterate(const context *ctx, latent *self) {
  const size_t n = self->n, mark = ctx->mark(ctx);
  double *weights = ALLOCATE(ctx, double, 2 * n);
  for (size_t i = 0; i < n; i++)
    weights[i] = 1 / self->noise[i], weights[n + i] = weights[i] / 4;
  anderson_step(ctx, &self->history, weights, self->mean, self->eta);
  ctx->release(ctx, mark);
}

/* The variances cost as much as a factorisation, and the mode of a softmax does not depend on them.
 * So its first factorisations, which are usually replaced, keep those of the previous parameters.
 */
static void defer_variances(latent *self) {
  for (size_t k = 0; k < self->predictor_count; k++) {
    latent_predictor *predictor = self->predictors + k;
    predictor->defers_variance = self->rows.location_count > 1 &&
                                 predictor->model->solver->whiten &&
                                 self->variance[predictor->first] > 0;
  }
}

/* Makes the next step compute all deferred variances, and returns whether there are any. */
static bool request_variances(latent *self) {
  bool is_any_deferred = false;
  for (size_t k = 0; k < self->predictor_count; k++) {
    is_any_deferred |= !self->predictors[k].has_variance;
    self->predictors[k].defers_variance = false;
  }
  return is_any_deferred;
}

static status iterate_to_mode(const context *ctx, latent *self, unsigned max_steps) {
  const unsigned coarse_steps = is_coupled(self) ? 2 * COARSE_STEPS : COARSE_STEPS;
  double previous_change = 0;
  defer_variances(self);
  for (unsigned step = 0; step < max_steps; step++) {
    ctx->poll();
    for (size_t k = 0; k < self->predictor_count; k++)
      update_working_data(self, self->predictors + k);
    const status outcome = latent_solve(ctx, self, step > 0, false);
    if (outcome != STATUS_OK)
      return outcome;
    const double step_size = search_step_size(ctx, self);
    const bool is_full_step = step_size == 1;
    const double change = evaluate_steps(self);
    if (!isfinite(change + self->criterion))
      return STATUS_NOT_FINITE;
    if ((is_full_step && change < self->effective_tolerance && !request_variances(self)) ||
        (self->is_coarse && step + 1 == coarse_steps) ||
        (step + 1 == MAX_STEPS && change < RELAXED_TOLERANCE))
      return STATUS_OK;
    if (is_coupled(self)) {
      if (!is_full_step || change > 2 * previous_change)
        self->history.iterate_count = 0;
      if (self->rows.location_count > 1)
        accelerate_class_step(ctx, self, step_size);
      else
        extrapolate_iterate(ctx, self);
      memcpy(self->t_mean, self->eta + self->n, self->n * sizeof(double));
      sum_terms(ctx, self, self->eta, &self->current_terms);
    } else {
      const site_terms previous_terms = self->current_terms;
      self->current_terms = self->next_terms, self->next_terms = previous_terms;
      memcpy(self->eta, self->mean, self->n * sizeof(double));
    }
    previous_change = change;
  }
  return STATUS_NOT_CONVERGED;
}

static status iterate_from(const context *ctx, latent *self, const double *start,
                           unsigned max_steps) {
  memcpy(self->eta, start, self->n * sizeof(double));
  if (is_coupled(self))
    memcpy(self->eta + self->n, self->t_mean, self->n * sizeof(double));
  sum_terms(ctx, self, self->eta, &self->current_terms);
  self->history.iterate_count = 0, self->conjugate.has_dual = false;
  const status outcome = iterate_to_mode(ctx, self, max_steps);
  for (size_t k = 0; k < self->predictor_count; k++)
    self->predictors[k].keeps_factor = self->predictors[k].defers_variance = false;
  if (outcome != STATUS_OK) { /* they would spoil the first step at the next parameters */
    memset(self->variance, 0, self->n * sizeof(double));
    memset(self->t_mean, 0, self->n * sizeof(double));
  }
  return outcome;
}

static status find_conditional_mode(const context *ctx, latent *self, const double *start) {
  self->has_fixed_trends = true;
  const status outcome = iterate_from(ctx, self, start, MAX_STEPS);
  self->has_fixed_trends = false;
  return outcome;
}

status laplace_find_mode(const context *ctx, latent *self) {
  if (trend_search_count_coefficients(self) == 0)
    return iterate_from(ctx, self, self->start, MAX_STEPS);
  const status outcome = iterate_from(ctx, self, self->start, MAX_JOINT_STEPS);
  if (outcome == STATUS_OK || outcome == STATUS_PRECISION || self->is_coarse)
    return outcome;
  return trend_search_minimize(ctx, self, find_conditional_mode);
}

void laplace_set_warm_start(latent *self) {
  memcpy(self->start, self->mean, self->n * sizeof(double));
  for (size_t k = 0; k < self->predictor_count; k++) {
    const latent_predictor *predictor = self->predictors + k;
    memcpy(predictor->start_coefficients, predictor->z_coefficients, predictor->p * sizeof(double));
  }
}

double laplace_compute_residuals(const context *ctx, const latent *self, double *out) {
  memset(out, 0, self->n * sizeof *out);
  for (size_t k = 0; k < self->predictor_count; k++) {
    const latent_predictor *predictor = self->predictors + k;
    const gp_problem *problem = &predictor->model->problem;
    for (size_t j = 0; j < predictor->p; j++)
      add_multiple(ctx->isa, predictor->n, problem->least_squares[j] - predictor->z_coefficients[j],
                   problem->trend + j * predictor->n, out + predictor->first);
  }
  const double trend_value = sum_terms(ctx, self, out, &self->current_terms);
  const double value = sum_terms(ctx, self, self->start, &self->current_terms);
  for (size_t i = 0; i < self->n; i++)
    out[i] = self->current_terms.by_term[TERM_SCORE][i] /
             sqrt(site_get_precision(&self->current_terms, i));
  return 2 * (value - trend_value);
}
