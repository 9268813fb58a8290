#include "gp/estimate.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"

typedef struct {
  const context *ctx;
  estimation *task;
  local_search *search;
  const double *start;
  const quadratic_model *quadratic;
  double *theta; /* of the latest value */
  double *values, *jacobian, *product;
  gp_gradient slot_gradient;
  surrogate_scope surrogate; /* of laplace_evaluate_surrogate(), in place of the criterion */
} objective_state;

static objective_state new_objective_state(const context *ctx, estimation *task, bool gradients) {
  if (task->latent)
    task->latent->needs_gradient = gradients;
  const size_t slots = task->map.slot_count, size = task->map.size;
  return (objective_state){
      .ctx = ctx,
      .task = task,
      .theta = ALLOCATE(ctx, double, size),
      .values = ALLOCATE(ctx, double, task->map.count),
      .jacobian = ALLOCATE(ctx, double, slots *size),
      .product = ALLOCATE(ctx, double, slots *size),
      .slot_gradient = {ALLOCATE(ctx, double, slots), allocate_zeros(ctx, slots * slots), 0, 0}};
}

static void set_theta(objective_state *job, const double *theta) {
  memmove(job->theta, theta, job->task->map.size * sizeof *theta);
  parameters_compute_values(&job->task->map, theta, job->values);
  const latent *joint = job->task->latent;
  const int *slot = job->task->map.slots;
  if (!joint) {
    parameters_set_model(slot, job->values, job->task->model);
    return;
  }
  for (size_t k = 0; k < joint->predictor_count; k++)
    slot = parameters_set_model(slot, job->values, joint->predictors[k].model);
  for (size_t i = 0; i < joint->rows.parameter_count; i++)
    joint->rows.parameters[i] = job->values[slot[i]];
}

static double get_criterion(const estimation *task) {
  return task->latent ? task->latent->criterion : model_compute_criterion(task->model);
}

static double evaluate_objective(void *data, const double *theta) {
  objective_state *job = data;
  estimation *task = job->task;
  job->ctx->poll();
  if (task->report)
    task->report(task->host);
  set_theta(job, theta);
  if (job->surrogate != SURROGATE_NONE)
    return laplace_evaluate_surrogate(job->ctx, task->latent, job->surrogate) +
           prior_compute_penalty(&task->prior, theta, NULL, NULL);
  const status outcome = task->latent  ? laplace_find_mode(job->ctx, task->latent)
                         : task->floor ? noise_floor_optimize(job->ctx, task->model, task->floor)
                                       : model_factor(job->ctx, task->model, false);
  task->over_budget |= outcome == STATUS_PRECISION;
  if (outcome != STATUS_OK)
    return INFINITY;
  const double value = get_criterion(task) + prior_compute_penalty(&task->prior, theta, NULL, NULL);
  return isfinite(value) ? value : INFINITY;
}

static bool can_prefetch(const estimation *task) {
  return task->model->solver->prefetch && !task->floor && !task->latent &&
         task->model->method != METHOD_LOO;
}

static void prefetch_objective(void *data, const double *theta) {
  objective_state *job = data;
  set_theta(job, theta);
  if (job->task->latent)
    latent_prefetch(job->task->latent);
  else
    job->task->model->solver->prefetch(job->task->model->state);
}

/* J'I J, the information in theta. A profiled variance is first eliminated by a Schur
 * complement. */
static void transform_information(const objective_state *job, double *out) {
  const size_t slots = job->task->map.slot_count, size = job->task->map.size, last = slots - 1;
  double *information = job->slot_gradient.information;
  const double *variance_column = information + last * slots;
  for (size_t j = 0; job->task->model->profiled && j < last; j++)
    for (size_t i = 0; i < last; i++)
      information[i + j * slots] -= variance_column[i] * variance_column[j] / variance_column[last];
  if (job->search && job->task->model->profiled)
    multiply_matrices(job->ctx, TRANSPOSED, PLAIN, size, 1, slots, -1 / variance_column[last],
                      job->jacobian, slots, variance_column, slots, 0, job->search->variance_slope,
                      size);
  multiply_matrices(job->ctx, PLAIN, PLAIN, slots, size, slots, 1, information, slots,
                    job->jacobian, slots, 0, job->product, slots);
  multiply_matrices(job->ctx, TRANSPOSED, PLAIN, size, size, slots, 1, job->jacobian, slots,
                    job->product, slots, 0, out, size);
}

/* The information omits the Hessian's term in the second derivative of A. Where A is linear in
 * exp(c theta), with c = `saturation_exponent`, that term is c times the gradient, and on a plateau
 * it is the entire curvature. Elsewhere other omitted terms cancel it, so it is weighted by its
 * fraction of the total curvature. */
static void add_saturation_curvature(const estimation *task, quadratic_model *model) {
  const size_t size = task->map.size;
  for (size_t t = 0; t < size; t++) {
    double *diagonal = model->curvature + t + t * size;
    const double term = task->saturation_exponent[t] * model->gradient[t];
    if (term > 0)
      *diagonal += term * term / (term + fmax(*diagonal, 0));
  }
}

/* Central differences in period t, with a step of at most half a standard error or 1/50 of a cycle.
 * A period is so precisely determined that its mixed second derivatives are negligible. */
static void compute_period_differences(objective_state *job, size_t t, double value,
                                       quadratic_model *model) {
  const size_t size = job->task->map.size;
  double *curvature = model->curvature;
  const double original = job->theta[t];
  const double step =
      fmin(0.5 / sqrt(fabs(curvature[t + t * size])), 0.02 * exp(fmin(original, 0)));
  job->theta[t] = original + step;
  const double forward_value = evaluate_objective(job, job->theta);
  job->theta[t] = original - step;
  const double backward_value = evaluate_objective(job, job->theta);
  job->theta[t] = original;
  for (size_t s = 0; s < size; s++)
    curvature[s + t * size] = curvature[t + s * size] = 0;
  model->gradient[t] = (forward_value - backward_value) / (2 * step);
  curvature[t + t * size] = fabs(forward_value - 2 * value + backward_value) / (step * step);
}

/* For a solver without `gradient`: adds the solver's part of the Laplace gradient, and the prior's,
 * by finite differences of the surrogate. */
static void add_surrogate_differences(objective_state *job, quadratic_model *out) {
  const estimation *task = job->task;
  const context *ctx = job->ctx;
  const size_t size = task->map.size, mark = ctx->mark(ctx);
  quadratic_model differences = {.gradient = allocate_zeros(ctx, size),
                                 .curvature = allocate_zeros(ctx, size * size)};
  const objective surrogate = {.size = size,
                               .value = evaluate_objective,
                               .prefetch = prefetch_objective,
                               .job = job,
                               .difference_step = 0.002};
  job->surrogate = SURROGATE_WITHOUT_GRADIENT;
  const double *centre = copy_doubles(ctx, size, job->theta);
  if (!compute_finite_difference_model(&surrogate, copy_doubles(ctx, size, centre), &differences))
    differences.gradient[0] = NAN;
  set_theta(job, centre);
  job->surrogate = SURROGATE_NONE;
  add_multiple(ctx->isa, size, 1, differences.gradient, out->gradient);
  add_multiple(ctx->isa, size * size, 1, differences.curvature, out->curvature);
  ctx->release(ctx, mark);
}

static bool lacks_period_gradient(const estimation *task) {
  bool is_lacking = task->model->solver->lacks_period_gradient;
  for (size_t k = 0; task->latent && k < task->latent->predictor_count; k++)
    is_lacking |= task->latent->predictors[k].model->solver->lacks_period_gradient;
  return is_lacking;
}

static void add_period_differences(objective_state *job, quadratic_model *out) {
  const estimation *task = job->task;
  double value = get_criterion(task) + prior_compute_penalty(&task->prior, job->theta, NULL, NULL);
  job->surrogate = task->latent ? SURROGATE_ALL : SURROGATE_NONE;
  for (size_t t = 0; t < task->map.size; t++)
    if (task->periodic[t]) {
      value = task->latent ? evaluate_objective(job, job->theta) : value;
      compute_period_differences(job, t, value, out);
    }
  job->surrogate = SURROGATE_NONE;
}

static bool compute_derivatives(void *data, quadratic_model *out) {
  objective_state *job = data;
  const estimation *task = job->task;
  const size_t slots = task->map.slot_count, size = task->map.size;
  const bool is_analytic =
      task->latent
          ? laplace_compute_gradient(job->ctx, task->latent, &job->slot_gradient)
          : !task->floor && model_compute_gradient(job->ctx, task->model, &job->slot_gradient);
  if (task->latent)
    laplace_set_warm_start(task->latent);
  else if (!is_analytic)
    return false;
  for (size_t s = 0; s < slots; s++)
    parameters_compute_jacobian_row(&task->map, job->values, (size_t)task->map.slots[s],
                                    job->jacobian + s, slots);
  multiply_matrices(job->ctx, TRANSPOSED, PLAIN, size, 1, slots, 1, job->jacobian, slots,
                    job->slot_gradient.gradient, slots, 0, out->gradient, size);
  out->rounding = job->slot_gradient.rounding + job->slot_gradient.discontinuity +
                  DBL_EPSILON * fabs(get_criterion(task));
  for (size_t t = 0; t < size; t++) /* rounding of the period causes a phase error */
    if (task->periodic[t])
      out->rounding += job->slot_gradient.rounding * 2 * M_PI * exp(-job->theta[t]);
  out->is_approximate = true;
  /* Leave-one-out uses only secant updates of the initial curvature. */
  if (task->model->method != METHOD_LOO) {
    transform_information(job, out->curvature);
    add_saturation_curvature(task, out);
  }
  if (is_analytic)
    prior_compute_penalty(&task->prior, job->theta, out->gradient, out->curvature);
  else
    add_surrogate_differences(job, out);
  if (lacks_period_gradient(task))
    add_period_differences(job, out);
  return true;
}

/* Whether theta + step has every parameter within a factor e of that known optimum, or at least 25%
 * closer to it than the start was; and every period within 1/4 cycle of it over the input range. */
static bool is_approaching_optimum(const objective_state *job, const double *theta,
                                   const double *step, size_t optimum_index) {
  const size_t size = job->task->map.size;
  const double *optimum = job->search->known_optima + optimum_index * size;
  bool is_near = true;
  for (size_t t = 0; t < size; t++) {
    const double proposal = theta[t] + step[t];
    is_near &= job->task->periodic[t]
                   ? fabs(exp(-proposal) - exp(-optimum[t])) < 0.25
                   : fabs(proposal - optimum[t]) < fmax(1, 0.75 * fabs(job->start[t] - optimum[t]));
  }
  return is_near;
}

/* Until a period has converged, its error is fitted as noise, so the predicted decrease
 * underestimates the attainable one. */
static bool has_converged_periods(const objective_state *job, const double *step) {
  const size_t size = job->task->map.size;
  bool converged = true;
  for (size_t t = 0; t < size; t++)
    converged &=
        !job->task->periodic[t] || step[t] * step[t] * job->quadratic->curvature[t + t * size] < 2;
  return converged;
}

/* Far from an optimum, the total decrease often exceeds 10 times the predicted decrease of the next
 * step. */
static const double MAX_DECREASE_RATIO = 25;

static bool should_prune(void *data, const double *theta, const double *step,
                         const minimization_result *progress) {
  const objective_state *job = data;
  local_search *search = job->search;
  search->is_pruned = progress->value - MAX_DECREASE_RATIO * progress->predicted_decrease >
                          search->objective_cutoff &&
                      has_converged_periods(job, step);
  for (size_t k = 0; k < search->known_count; k++)
    search->is_pruned |=
        progress->value > search->known_values[k] && is_approaching_optimum(job, theta, step, k);
  return search->is_pruned;
}

void objective_evaluate(const context *ctx, estimation *task, const double *thetas, size_t count,
                        double *out, double *gradients) {
  const size_t size = task->map.size;
  objective_state job = new_objective_state(ctx, task, gradients);
  for (size_t k = 0; can_prefetch(task) && k < count; k++)
    prefetch_objective(&job, thetas + k * size);
  double *curvature = allocate_zeros(ctx, size * size);
  for (size_t k = 0; k < count; k++) {
    out[k] = evaluate_objective(&job, thetas + k * size);
    if (gradients && isfinite(out[k]))
      compute_derivatives(
          &job, &(quadratic_model){.gradient = gradients + k * size, .curvature = curvature});
  }
}

minimization_result objective_minimize(const context *ctx, estimation *task, local_search *search,
                                       double *theta, quadratic_model *model) {
  objective_state job = new_objective_state(ctx, task, true);
  job.search = search, job.quadratic = model;
  job.start = memcpy(ALLOCATE(ctx, double, task->map.size), theta, task->map.size * sizeof *theta);
  const objective f = {.size = task->map.size,
                       .lower = task->lower,
                       .upper = task->upper,
                       .is_oscillatory = task->periodic,
                       .value = evaluate_objective,
                       .derivatives = compute_derivatives,
                       .prefetch = can_prefetch(task) ? prefetch_objective : NULL,
                       .should_stop = should_prune,
                       .job = &job,
                       .difference_step = search->difference_step,
                       .tolerance = search->tolerance,
                       .max_values = search->max_values};
  return minimize_trust_region(ctx, &f, theta, model);
}
