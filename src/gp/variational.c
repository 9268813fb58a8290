#include "gp/variational.h"

#include <math.h>

/* The maximum change in a log precision per step. */
static const double MAX_LOG_PRECISION_STEP = 2;

enum { MAX_STEPS = 60 };

/* The best working data so far, and the full step from there. */
typedef struct {
  double *mean, *precision, *alpha;    /* alpha = precision (z - mean) */
  double *log_precision_step, *z_step; /* the full step */
  double mean_square;                  /* of the step, in units of posterior sds */
} search_direction;

/* -2 times the evidence lower bound. Writes the expected terms to `next_terms`. */
static double compute_elbo_criterion(const context *ctx, const latent *self) {
  double bound = self->gaussian_criterion;
  for (size_t i = 0; i < self->n; i++) {
    const double residual = self->z[i] - self->mean[i];
    bound -= (residual * residual + self->predictors->determinant_weight * self->variance[i]) /
             self->noise[i];
  }
  return bound - 2 * responses_average_terms(ctx, &self->rows, self->mean, self->variance,
                                             &self->next_terms);
}

/* A site's expected deviance may exceed that of the Laplace approximation's quadratic by this much,
 * which is what one parameter explains by chance. */
static const double MAX_DEVIANCE_EXCESS = 1;

bool variational_is_needed(const context *ctx, latent *self, double variance_threshold) {
  if (variance_threshold == 0 || variance_threshold == INFINITY)
    return variance_threshold == 0;
  const size_t site_count = self->rows.site_count;
  responses_sum_terms(ctx, &self->rows, self->mean, self->variance, self->t_mean,
                      &self->current_terms);
  responses_average_terms(ctx, &self->rows, self->mean, self->variance, &self->next_terms);
  for (size_t site = 0; site < site_count; site++) {
    double max_variance = 0, excess = 2 * (self->current_terms.by_term[TERM_VALUE][site] -
                                           self->next_terms.by_term[TERM_VALUE][site]);
    for (size_t i = site; i < self->n; i += site_count) {
      max_variance = fmax(max_variance, self->variance[i]);
      excess -= self->predictors->determinant_weight * self->variance[i] / self->noise[i];
    }
    if (max_variance > variance_threshold && !(excess < MAX_DEVIANCE_EXCESS))
      return true;
  }
  return false;
}

static void compute_direction(const latent *self, search_direction *direction) {
  double squares = 0, edf = 0;
  for (size_t i = 0; i < self->n; i++) {
    const double score = self->next_terms.by_term[TERM_SCORE][i],
                 old_precision = 1 / self->noise[i];
    const double new_precision =
        compute_working_precision(score, self->next_terms.by_term[TERM_CURVATURE][i]);
    direction->mean[i] = self->mean[i], direction->precision[i] = old_precision;
    direction->alpha[i] = old_precision * (self->z[i] - self->mean[i]);
    direction->log_precision_step[i] = fmax(
        -MAX_LOG_PRECISION_STEP, fmin(MAX_LOG_PRECISION_STEP, log(new_precision / old_precision)));
    direction->z_step[i] = (score - direction->alpha[i]) / fmax(old_precision, new_precision);
    squares += (score - direction->alpha[i]) * direction->z_step[i] +
               self->variance[i] * (new_precision - old_precision) *
                   (new_precision - old_precision) / fmax(old_precision, new_precision);
    edf += self->variance[i] * old_precision;
  }
  direction->mean_square = squares / fmax(edf, 1);
}

static void apply_step(latent *self, const search_direction *direction, double step_size) {
  for (size_t i = 0; i < self->n; i++) {
    self->noise[i] = exp(-step_size * direction->log_precision_step[i]) / direction->precision[i];
    self->z[i] = direction->mean[i] + direction->alpha[i] * self->noise[i] +
                 step_size * direction->z_step[i];
  }
}

double variational_maximize_elbo(const context *ctx, latent *self, double step_tolerance) {
  const size_t n = self->n;
  double *workspace = ALLOCATE(ctx, double, 5 * n), step_size = 1;
  search_direction direction = {workspace,         workspace + n,     workspace + 2 * n,
                                workspace + 3 * n, workspace + 4 * n, INFINITY};
  double best_bound = compute_elbo_criterion(ctx, self);
  compute_direction(self, &direction);
  for (unsigned step = 0; step < MAX_STEPS && step_size > 0.01; step++) {
    ctx->poll();
    apply_step(self, &direction, step_size);
    if (direction.mean_square < step_tolerance * step_tolerance)
      return best_bound;
    const bool is_solved = latent_solve(ctx, self, true, true) == STATUS_OK;
    const double bound = is_solved ? compute_elbo_criterion(ctx, self) : INFINITY;
    if (bound < best_bound + self->tolerance) {
      const double previous_mean_square = direction.mean_square;
      best_bound = bound;
      compute_direction(self, &direction);
      step_size = direction.mean_square > previous_mean_square / 2 && step_size > 0.6
                      ? 0.6
                      : fmin(1, 1.5 * step_size);
    } else {
      step_size /= 3;
    }
  }
  apply_step(self, &direction, 0);
  return best_bound;
}
