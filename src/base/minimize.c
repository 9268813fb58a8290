#include "base/minimize.h"

#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"

/* The variables are logarithms, so one step changes a parameter by at most a factor of e^3. */
static const double INITIAL_RADIUS = 2, MAX_RADIUS = 3, MIN_RADIUS = 1e-14;
/* Stop when rejected steps have reduced the predicted decrease to this fraction of the
 * tolerance. */
static const double MIN_TOLERANCE_FRACTION = 0.1;

/* Solves B_ff direction_f = -(g + B step)_f for the free variables f, adding a ridge until B_ff is
 * positive definite. The ridge is equal for all variables, so that slightly negative curvature in a
 * flat variable does not damp the steps in those with high curvature. */
static void compute_newton_direction(const context *ctx, size_t size, const double *b,
                                     const double *gradient, const bool *is_active, double *factor,
                                     double *direction) {
  double ridge = 1e-15;
  for (;; ridge = fmax(1e-8, 5 * ridge)) {
    for (size_t j = 0; j < size; j++) {
      for (size_t i = j; i < size; i++)
        factor[i + j * size] =
            is_active[i] || is_active[j] || ridge > 1e20 ? i == j : b[i + j * size];
      factor[j + j * size] += ridge + 1e-12 * fabs(factor[j + j * size]);
      direction[j] = is_active[j] ? 0 : -gradient[j];
    }
    if (cholesky_factorize(ctx, size, factor, size) == STATUS_OK)
      break;
  }
  solve_triangular_left(ctx, PLAIN, size, factor, size, 1, direction, size);
  solve_triangular_left(ctx, TRANSPOSED, size, factor, size, 1, direction, size);
}

/* Minimises g'step + step'B step/2 over the box [low, high], which contains 0, by an active-set
 * method. Returns the predicted decrease. */
static double solve_box_subproblem(const context *ctx, size_t size, const quadratic_model *model,
                                   const double *low, const double *high, double *step) {
  const size_t mark = ctx->mark(ctx);
  const double *g = model->gradient, *b = model->curvature;
  double *gradient = ALLOCATE(ctx, double, size *(size + 2)), *direction = gradient + size;
  bool *is_active = ALLOCATE(ctx, bool, size);
  for (size_t i = 0; i < size; i++) {
    step[i] = 0, gradient[i] = g[i];
    is_active[i] = g[i] > 0 ? low[i] == 0 : high[i] == 0;
  }
  for (size_t iteration = 0; iteration < 4 * size + 4; iteration++) {
    compute_newton_direction(ctx, size, b, gradient, is_active, direction + size, direction);
    double step_fraction = 1;
    size_t blocking = size;
    for (size_t i = 0; i < size; i++) {
      const double slack = (direction[i] > 0 ? high[i] : low[i]) - step[i];
      if (direction[i] != 0 && slack / direction[i] < step_fraction)
        step_fraction = slack / direction[i], blocking = i;
    }
    for (size_t i = 0; i < size; i++)
      step[i] = fmin(high[i], fmax(low[i], step[i] + step_fraction * direction[i]));
    for (size_t i = 0; i < size; i++)
      gradient[i] = g[i] + compute_dot_product(ctx->isa, size, b + i * size, step);
    if (blocking < size) {
      step[blocking] = direction[blocking] > 0 ? high[blocking] : low[blocking];
      is_active[blocking] = true;
      continue;
    }
    size_t released = size;
    double best_slope = 0;
    for (size_t i = 0; i < size; i++) {
      const double inward_slope = gradient[i] * ((gradient[i] > 0 ? low[i] : high[i]) - step[i]);
      if (is_active[i] && inward_slope < best_slope)
        best_slope = inward_slope, released = i;
    }
    if (released == size)
      break;
    is_active[released] = false;
  }
  const double decrease = -(compute_dot_product(ctx->isa, size, g, step) +
                            compute_dot_product(ctx->isa, size, gradient, step)) /
                          2;
  ctx->release(ctx, mark);
  return decrease;
}

static double get_difference_step(const objective *f, const double *x, size_t i) {
  return f->difference_step * (f->is_oscillatory && f->is_oscillatory[i] ? exp(fmin(x[i], 0)) : 1);
}

/* The central-difference stencil has, for each i, the steps +-e_i and +-(e_i + e_j) for j < i.
 * Moves x to the stencil point (i, j, sign), with j = i for the first kind, and calls f->value
 * there if `should_evaluate`, else f->prefetch. */
static double visit_stencil_point(const objective *f, double *x, size_t i, size_t j, double sign,
                                  bool should_evaluate) {
  const double xi = x[i], xj = x[j];
  const double hi = get_difference_step(f, x, i), hj = get_difference_step(f, x, j);
  x[i] = xi + sign * hi;
  x[j] = xj + sign * hj;
  const double result = should_evaluate ? f->value(f->job, x) : (f->prefetch(f->job, x), 0);
  x[i] = xi, x[j] = xj;
  return result;
}

static bool compute_central_differences(const objective *f, double *x, double value,
                                        quadratic_model *out) {
  const size_t size = f->size;
  double *b = out->curvature, total = 0;
  for (size_t i = 0; i < size; i++)
    for (size_t j = i + 1; j-- > 0;) {
      const double forward = visit_stencil_point(f, x, i, j, 1, true),
                   backward = visit_stencil_point(f, x, i, j, -1, true);
      const double hi = get_difference_step(f, x, i), hj = get_difference_step(f, x, j);
      const double second_difference = forward - 2 * value + backward;
      if (j == i)
        out->gradient[i] = (forward - backward) / (2 * hi);
      total += b[i + j * size] = b[j + i * size] =
          j == i ? second_difference / (hi * hi)
                 : (second_difference - b[i + i * size] * hi * hi - b[j + j * size] * hj * hj) /
                       (2 * hi * hj);
    }
  out->is_approximate = false;
  return isfinite(total);
}

/* Returns the value at x, and prefetches the stencil that is needed if the step is accepted. */
static double evaluate_and_prefetch(const objective *f, double *x) {
  if (f->prefetch)
    f->prefetch(f->job, x);
  for (size_t i = 0; f->prefetch && i < f->size; i++)
    for (size_t j = i + 1; j-- > 0;) {
      visit_stencil_point(f, x, i, j, 1, false);
      visit_stencil_point(f, x, i, j, -1, false);
    }
  return f->value(f->job, x);
}

bool compute_finite_difference_model(const objective *f, double *x, quadratic_model *out) {
  return compute_central_differences(f, x, evaluate_and_prefetch(f, x), out);
}

/* The BFGS update, which enforces B step = gradient_change. Powell's damping keeps B positive
 * definite. */
static void apply_bfgs_update(const context *ctx, size_t size, double *b, const double *step,
                              const double *gradient_change) {
  const size_t mark = ctx->mark(ctx);
  double *b_step = ALLOCATE(ctx, double, 2 * size), *damped_change = b_step + size;
  for (size_t i = 0; i < size; i++)
    b_step[i] = compute_dot_product(ctx->isa, size, b + i * size, step);
  const double model_curvature = compute_dot_product(ctx->isa, size, step, b_step),
               observed_curvature = compute_dot_product(ctx->isa, size, step, gradient_change);
  const double damping = observed_curvature < model_curvature / 2
                             ? model_curvature / 2 / (model_curvature - observed_curvature)
                             : 1;
  for (size_t i = 0; i < size; i++)
    damped_change[i] = b_step[i] + damping * (gradient_change[i] - b_step[i]);
  for (size_t j = 0; model_curvature > 1e-12 && j < size; j++)
    for (size_t i = 0; i < size; i++)
      b[i + j * size] +=
          damped_change[i] * damped_change[j] / fmax(observed_curvature, model_curvature / 2) -
          b_step[i] * b_step[j] / model_curvature;
  ctx->release(ctx, mark);
}

/* The scale of variable i in the trust-region norm. */
static double get_step_scale(const objective *f, const quadratic_model *model, size_t i) {
  const double curvature = model->curvature[i + i * f->size];
  return f->is_oscillatory && f->is_oscillatory[i] && curvature > 4 ? 2 / sqrt(curvature) : 1;
}

static double compute_step_length(const objective *f, const quadratic_model *model,
                                  const double *step) {
  double length = 0;
  for (size_t i = 0; i < f->size; i++)
    length = fmax(length, fabs(step[i]) / get_step_scale(f, model, i));
  return length;
}

/* The most recent secant pairs, oldest first: a step, then the change in the gradient along it. */
enum { MAX_SECANTS = 6 };
typedef struct {
  size_t count;
  double *pairs;
} secant_history;

/* A longer step changes the curvature too much for earlier secant pairs to remain valid. */
static const double MAX_SECANT_STEP = 1;

static double *append_secant(const objective *f, const quadratic_model *model, secant_history *s,
                             const double *step) {
  const size_t pair_size = 2 * f->size;
  if (s->count > 0 &&
      fmax(compute_step_length(f, model, step),
           compute_step_length(f, model, s->pairs + (s->count - 1) * pair_size)) > MAX_SECANT_STEP)
    s->count = 0;
  if (s->count == MAX_SECANTS)
    memmove(s->pairs, s->pairs + pair_size, --s->count * pair_size * sizeof *step);
  return (double *)memcpy(s->pairs + s->count++ * pair_size, step, f->size * sizeof *step) +
         f->size;
}

/* Computes the model at x, which was reached by `accepted_step` unless that is NULL. An approximate
 * Hessian is corrected by the secant pairs. */
static bool update_model(const context *ctx, const objective *f, double *x,
                         const double *accepted_step, secant_history *s, quadratic_model *model,
                         minimization_result *result) {
  const size_t size = f->size;
  double *gradient_change = accepted_step ? append_secant(f, model, s, accepted_step) : NULL;
  if (gradient_change)
    memcpy(gradient_change, model->gradient, size * sizeof *gradient_change);
  result->gradients++;
  if (!f->derivatives || !f->derivatives(f->job, model))
    return compute_central_differences(f, x, result->value, model);
  for (size_t i = 0; gradient_change && i < size; i++)
    gradient_change[i] = model->gradient[i] - gradient_change[i];
  for (const double *pair = s->pairs; pair < s->pairs + 2 * size * s->count; pair += 2 * size)
    apply_bfgs_update(ctx, size, model->curvature, pair, pair + size);
  return isfinite(compute_dot_product(ctx->isa, size, model->gradient, model->gradient));
}

/* Solves the trust-region subproblem at x within `radius` and the bounds. Returns the predicted
 * decrease. */
static double compute_step(const context *ctx, const objective *f, const quadratic_model *model,
                           const double *x, double radius, double *step) {
  const size_t size = f->size, mark = ctx->mark(ctx);
  double *low = ALLOCATE(ctx, double, 2 * size), *high = low + size;
  for (size_t i = 0; i < size; i++) {
    low[i] = fmax(f->lower[i] - x[i], -radius * get_step_scale(f, model, i));
    high[i] = fmin(f->upper[i] - x[i], radius * get_step_scale(f, model, i));
  }
  const double predicted_decrease = solve_box_subproblem(ctx, size, model, low, high, step);
  ctx->release(ctx, mark);
  return predicted_decrease;
}

/* `ratio` is the actual over the predicted decrease for a step of length `length`. */
static double update_radius(double radius, double length, double ratio) {
  if (!(ratio > 0.25)) /* shrink to the minimum of the interpolating parabola */
    return length * fmax(0.1, fmin(0.5, isfinite(ratio) ? 1 / (2 - ratio) : 0));
  const double growth = fabs(ratio - 1) < 0.15 ? 5 : 2;
  return ratio > 0.6 ? fmin(MAX_RADIUS, fmax(radius, growth * length)) : radius;
}

minimization_result minimize_trust_region(const context *ctx, const objective *f, double *x,
                                          quadratic_model *model) {
  const size_t size = f->size;
  double *step = allocate_zeros(ctx, 2 * size), *trial = step + size, radius = INITIAL_RADIUS;
  secant_history s = {0, ALLOCATE(ctx, double, 2 * size * MAX_SECANTS)};
  minimization_result result = {
      .value = evaluate_and_prefetch(f, x), .predicted_decrease = INFINITY, .values = 1};
  result.initial_value = result.value;
  bool is_valid = isfinite(result.value) && update_model(ctx, f, x, NULL, &s, model, &result);
  while (is_valid) {
    /* Computed for a fixed radius, so that rejected steps cannot cause false convergence. */
    result.predicted_decrease = compute_step(ctx, f, model, x, 1, step);
    if (result.predicted_decrease < fmax(f->tolerance, model->rounding) ||
        result.values >= f->max_values ||
        (f->should_stop && f->should_stop(f->job, x, step, &result)))
      break;
    const double predicted_decrease = compute_step(ctx, f, model, x, radius, step);
    if (predicted_decrease < fmax(MIN_TOLERANCE_FRACTION * f->tolerance, model->rounding) ||
        radius < MIN_RADIUS)
      break;
    for (size_t i = 0; i < size; i++)
      trial[i] = fmin(f->upper[i], fmax(f->lower[i], x[i] + step[i]));
    const double value = evaluate_and_prefetch(f, trial);
    const double ratio = (result.value - value) / predicted_decrease;
    result.values++;
    radius = update_radius(radius, compute_step_length(f, model, step), ratio);
    if (ratio > 0) {
      memcpy(x, trial, size * sizeof *x);
      result.value = value;
      is_valid = update_model(ctx, f, x, step, &s, model, &result);
    }
  }
  return result;
}

double minimize_on_interval(double (*f)(void *job, double x), void *job, double lower, double upper,
                            unsigned grid, double tolerance) {
  const double spacing = (upper - lower) / grid, golden = 0.381966011250105;
  double x = lower, fx = INFINITY;
  for (unsigned i = 0; i <= grid; i++) {
    const double value = f(job, lower + i * spacing);
    if (value < fx)
      x = lower + i * spacing, fx = value;
  }
  /* x is the best point in [a, b], w the second best and v the third. */
  double a = fmax(lower, x - spacing), b = fmin(upper, x + spacing);
  double w = x, v = x, fw = fx, fv = fx, step = 0, previous_step = 0;
  for (unsigned iteration = 0; iteration < 100 && fmax(x - a, b - x) > 2 * tolerance; iteration++) {
    const double r = (x - w) * (fx - fv), q = (x - v) * (fx - fw);
    const double vertex = ((x - w) * r - (x - v) * q) / (2 * (q - r));
    const double larger_segment = x - a > b - x ? a - x : b - x;
    const bool is_parabolic =
        fabs(vertex) < fabs(previous_step) / 2 && x + vertex > a && x + vertex < b;
    previous_step = is_parabolic ? step : larger_segment;
    step = is_parabolic ? vertex : golden * larger_segment;
    const double u = x + (fabs(step) >= tolerance ? step : copysign(tolerance, larger_segment));
    const double fu = f(job, u);
    if (fu < fx) {
      *(u < x ? &b : &a) = x;
      v = w, fv = fw, w = x, fw = fx, x = u, fx = fu;
    } else {
      *(u < x ? &a : &b) = u;
      if (fu <= fw || w == x)
        v = w, fv = fw, w = u, fw = fu;
      else if (fu <= fv || v == x || v == w)
        v = u, fv = fu;
    }
  }
  return x;
}
