#include "gp/trend_search.h"

#include <string.h>

#include "base/linalg.h"
#include "base/minimize.h"

enum { MAX_EVALUATIONS = 100 };

typedef struct {
  const context *ctx;
  latent *latent;
  conditional_mode_fn *find_mode;
  size_t size;
  double *start; /* the mode at the best trends so far */
  status outcome;
} trend_job;

static size_t count_free_coefficients(const latent_predictor *predictor) {
  return predictor_is_reml(predictor) ? 0 : predictor->p;
}

/* The unit of the search's variables: a trend is uncertain by about the sd of its process. */
static double compute_coefficient_unit(const latent_predictor *predictor) {
  return sqrt(1 + predictor->model->variance);
}

size_t trend_search_count_coefficients(const latent *self) {
  size_t count = 0;
  for (size_t k = 0; self->rows.location_count == 1 && k < self->predictor_count; k++)
    count += count_free_coefficients(self->predictors + k);
  return count;
}

static double evaluate_criterion(void *data, const double *x) {
  trend_job *job = data;
  for (size_t k = 0; k < job->latent->predictor_count; k++) {
    const latent_predictor *predictor = job->latent->predictors + k;
    for (size_t j = 0; j < count_free_coefficients(predictor); j++)
      predictor->z_coefficients[j] = *x++ * compute_coefficient_unit(predictor);
  }
  job->outcome = job->find_mode(job->ctx, job->latent, job->start);
  return job->outcome == STATUS_OK ? job->latent->criterion : INFINITY;
}

/* With M the precision of a trend c, and e its estimate from z - t/2, the gradient is 2 M (c - e).
 * The curvature is 2 M, which secant updates correct. */
static bool compute_derivatives(void *data, quadratic_model *out) {
  const trend_job *job = data;
  const context *ctx = job->ctx;
  const latent *self = job->latent;
  const size_t size = job->size, mark = ctx->mark(ctx);
  memcpy(job->start, self->mean, self->n * sizeof(double));
  memset(out->curvature, 0, size * size * sizeof(double));
  memset(out->gradient, 0, size * sizeof(double));
  for (size_t k = 0, first = 0; k < self->predictor_count; k++) {
    const latent_predictor *predictor = self->predictors + k;
    const size_t p = count_free_coefficients(predictor);
    const double unit = compute_coefficient_unit(predictor);
    double *estimate = ALLOCATE(ctx, double, predictor->p),
           *precision = ALLOCATE(ctx, double, p *p);
    predictor_estimate_trend(ctx, predictor, estimate);
    trend_compute_precision(predictor->model, p, precision);
    symmetrize_from_lower(p, precision, p);
    for (size_t j = 0; j < p; j++)
      for (size_t i = 0; i < p; i++) {
        const double entry = 2 * unit * precision[i + j * p] / predictor->model->variance;
        out->gradient[first + i] += entry * (predictor->z_coefficients[j] - estimate[j]);
        out->curvature[first + i + (first + j) * size] = entry * unit;
      }
    first += p;
  }
  out->is_approximate = true, out->rounding = self->effective_tolerance;
  ctx->release(ctx, mark);
  return true;
}

status trend_search_minimize(const context *ctx, latent *self, conditional_mode_fn *find_mode) {
  const size_t size = trend_search_count_coefficients(self), mark = ctx->mark(ctx);
  trend_job job = {ctx, self, find_mode, size, copy_doubles(ctx, self->n, self->start), STATUS_OK};
  double *x = ALLOCATE(ctx, double, 3 * size), *lower = x + size, *upper = lower + size;
  for (size_t k = 0, i = 0; k < self->predictor_count; k++) {
    const latent_predictor *predictor = self->predictors + k;
    for (size_t j = 0; j < count_free_coefficients(predictor); j++, i++) {
      x[i] = predictor->start_coefficients[j] / compute_coefficient_unit(predictor);
      lower[i] = -INFINITY, upper[i] = INFINITY;
    }
  }
  const objective f = {.size = size,
                       .lower = lower,
                       .upper = upper,
                       .value = evaluate_criterion,
                       .derivatives = compute_derivatives,
                       .job = &job,
                       .tolerance = self->tolerance,
                       .max_values = MAX_EVALUATIONS};
  quadratic_model model = {.gradient = ALLOCATE(ctx, double, size),
                           .curvature = ALLOCATE(ctx, double, size *size)};
  if (isfinite(minimize_trust_region(ctx, &f, x, &model).value))
    evaluate_criterion(&job, x);
  ctx->release(ctx, mark);
  return job.outcome;
}
