#include "gp/noise_floor.h"

#include <math.h>

#include "base/minimize.h"

typedef struct {
  const context *ctx;
  gp_model *model;
  const noise_floor *settings;
  double max_multiplier; /* for the current phase of the search */
  status last_status;
} floor_search;

static status factorize_at_ratio(const floor_search *job, double ratio, bool same_kernel) {
  for (size_t g = 0; g < job->model->problem.group_count; g++)
    job->model->problem.noise_ratio[g] = ratio;
  return model_factor(job->ctx, job->model, same_kernel);
}

/* The criterion at `log_ratio`, at the optimal variance subject to 1 <= multiplier <=
 * max_multiplier. */
static double evaluate_log_ratio(void *data, double log_ratio) {
  floor_search *job = data;
  gp_model *model = job->model;
  const double ratio = exp(log_ratio);
  job->last_status = factorize_at_ratio(job, ratio, true);
  job->ctx->poll();
  if (job->last_status != STATUS_OK)
    return INFINITY;
  model->variance =
      job->settings->free_variance
          ? fmax(1 / ratio, fmin(job->max_multiplier / ratio, model->squares / model->count))
          : job->settings->variance;
  return model_compute_criterion(model);
}

/* The optimal log noise ratio with a multiplier of 1. A noise floor can only lower the variance
 * from its estimate with the jitter alone or, for noisy data, bring it within a few orders of
 * magnitude of the data's variance. */
static double optimize_at_unit_multiplier(floor_search *job) {
  /* y is scaled so that the variance lies between 1e-12 and 2^106 times 1e12. */
  const double min_log_ratio = -log(1e12) - 106 * log(2), max_log_ratio = log(1e12);
  if (!job->settings->free_variance)
    return -log(job->settings->variance);
  const gp_model *model = job->model;
  evaluate_log_ratio(job, min_log_ratio);
  const double initial = -log(model->squares / model->count),
               initial_log_determinant = model->log_determinant;
  evaluate_log_ratio(job, initial);
  if (fabs(model->log_determinant - initial_log_determinant) +
          fabs(initial + log(model->squares / model->count)) <
      1e-9)
    return initial;
  return minimize_on_interval(evaluate_log_ratio, job, initial - 1,
                              fmax(max_log_ratio, initial + 5), 8, 1e-6);
}

status noise_floor_optimize(const context *ctx, gp_model *model, const noise_floor *settings) {
  floor_search job = {ctx, model, settings, 1, STATUS_OK};
  model->profiled = false;
  job.last_status = factorize_at_ratio(&job, 1 / settings->variance, false);
  if (job.last_status != STATUS_OK)
    return job.last_status;
  double log_ratio = optimize_at_unit_multiplier(&job);
  if (settings->max_multiplier > 1) {
    job.max_multiplier = settings->max_multiplier;
    const double max_log_ratio =
        log(settings->max_multiplier) + (settings->free_variance ? fmax(log_ratio, 5) : log_ratio);
    log_ratio = minimize_on_interval(evaluate_log_ratio, &job, log_ratio, max_log_ratio, 12, 1e-3);
  }
  evaluate_log_ratio(&job, log_ratio);
  return job.last_status;
}
