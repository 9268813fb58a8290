#include "gp/smoothing.h"

#include <math.h>

#include "base/minimize.h"

/* Eight ratios fill the vector lanes of one pass of the Kalman filter. D and J are analytic for |Im
 * t| < pi, so the Chebyshev interpolant has about 8 correct digits within FINE_RADIUS of its
 * centre, and 2 within COARSE_RADIUS. */
enum { NODE_COUNT = 8 };
static const double FINE_RADIUS = 0.4, COARSE_RADIUS = 2.5;
static const double GRID_SPACING = 3, GRID_DIFFERENCE = 1e-3;

typedef struct {
  const context *ctx;
  gp_model *model;
  smoothing_criterion selection;
  double within_count, within_squares;          /* constant in J; excluded to preserve precision */
  bool has_kernel_matrix;                       /* set by the first factorisation */
  double centre, radius, series[2][NODE_COUNT]; /* Chebyshev coefficients of D and J */
} profile;

/* At each t: D(t) minus its noise-only part (n - p) t, and J(t). */
static void evaluate_profile(profile *p, size_t count, const double *t, double (*out)[2]) {
  gp_model *model = p->model;
  const double dimension = (double)(model->problem.x.n - model->problem.p);
  for (size_t i = 0; model->solver->prefetch && i < count; i++) {
    model->problem.noise_ratio[0] = exp(t[i]);
    model->solver->prefetch(model->state);
  }
  for (size_t i = 0; i < count; i++) {
    model->problem.noise_ratio[0] = exp(t[i]);
    const bool is_factorized = model_factor(p->ctx, model, p->has_kernel_matrix) == STATUS_OK;
    p->has_kernel_matrix = true;
    out[i][0] = is_factorized ? model->log_determinant - dimension * t[i] : NAN;
    out[i][1] = is_factorized ? model->squares * exp(t[i]) : NAN;
    p->ctx->poll();
  }
}

static void build_interpolant(profile *p, double centre) {
  double t[NODE_COUNT], values[NODE_COUNT][2];
  p->centre = centre;
  for (size_t i = 0; i < NODE_COUNT; i++)
    t[i] = centre + p->radius * cos(M_PI * ((double)i + 0.5) / NODE_COUNT);
  evaluate_profile(p, NODE_COUNT, t, values);
  for (size_t f = 0; f < 2; f++)
    for (size_t k = 0; k < NODE_COUNT; k++) {
      double sum = 0;
      for (size_t i = 0; i < NODE_COUNT; i++)
        sum +=
            (values[i][f] - values[0][f]) * cos(M_PI * (double)k * ((double)i + 0.5) / NODE_COUNT);
      p->series[f][k] = k == 0 ? values[0][f] + sum / NODE_COUNT : 2 * sum / NODE_COUNT;
    }
}

/* D, J and their derivatives at t. The interpolant is rebuilt if t is outside its interval. */
static void evaluate_interpolant(profile *p, double t, double *values, double *derivatives) {
  if (!(fabs(t - p->centre) <= p->radius))
    build_interpolant(p, t);
  const double u = (t - p->centre) / p->radius;
  double chebyshev_t[NODE_COUNT] = {1, u},
         chebyshev_u[NODE_COUNT] = {1, 2 * u}; /* T_k, and U_k = T'_(k+1)/(k + 1) */
  for (size_t k = 2; k < NODE_COUNT; k++) {
    chebyshev_t[k] = 2 * u * chebyshev_t[k - 1] - chebyshev_t[k - 2];
    chebyshev_u[k] = 2 * u * chebyshev_u[k - 1] - chebyshev_u[k - 2];
  }
  for (size_t f = 0; f < 2; f++) {
    values[f] = p->series[f][0], derivatives[f] = 0;
    for (size_t k = 1; k < NODE_COUNT; k++) {
      values[f] += p->series[f][k] * chebyshev_t[k];
      derivatives[f] += p->series[f][k] * (double)k * chebyshev_u[k - 1] / p->radius;
    }
  }
}

/* The REML or GCV criterion, on the scale of -2 log L. */
static double compute_criterion(const profile *p, const double *values, const double *derivatives) {
  const double n = (double)p->model->problem.x.n + p->within_count;
  const double dimension = n - (double)p->model->problem.p,
               residual_df = dimension + derivatives[0];
  const double squares = values[1] + p->within_squares;
  double value = INFINITY;
  if (p->selection == SMOOTHING_REML)
    value = dimension * log(fmax(squares, 1e-300)) + values[0];
  else if (residual_df > 1e-4) /* below this, rounding error dominates RSS and n - edf */
    value = n * log(fmax(squares - derivatives[1], 1e-300) / (residual_df * residual_df));
  return isnan(value + values[1]) ? INFINITY : value;
}

static double interpolate_criterion(void *p, const double *t) {
  double values[2], derivatives[2];
  evaluate_interpolant(p, *t, values, derivatives);
  return compute_criterion(p, values, derivatives);
}

static double search_grid(profile *p, const double *limits) {
  const size_t count = round_up((size_t)((limits[1] - limits[0]) / GRID_SPACING) + 1, NODE_COUNT);
  const size_t stencil_size = p->selection == SMOOTHING_GCV ? 2 : 1;
  double *t = ALLOCATE(p->ctx, double, stencil_size *count), best_log_ratio = NAN,
         min_value = INFINITY;
  double(*values)[2] = p->ctx->allocate(p->ctx, stencil_size * count, sizeof *values);
  for (size_t offset = 0; offset < stencil_size; offset++)
    for (size_t i = 0; i < count; i++)
      t[i + offset * count] = limits[1] -
                              (limits[1] - limits[0]) * (double)i / (double)(count - 1) +
                              (double)offset * GRID_DIFFERENCE;
  evaluate_profile(p, stencil_size * count, t, values);
  for (size_t i = 0; i < count; i++) {
    const double *forward = values[i + (stencil_size - 1) * count];
    const double derivatives[] = {(forward[0] - values[i][0]) / GRID_DIFFERENCE,
                                  (forward[1] - values[i][1]) / GRID_DIFFERENCE};
    const double value = compute_criterion(p, values[i], derivatives);
    if (value < min_value)
      min_value = value, best_log_ratio = t[i];
  }
  return best_log_ratio;
}

smoother find_smoother(const context *ctx, gp_model *model, smoothing_criterion selection,
                       double log_ratio, const double *limits) {
  const bool is_global = isnan(log_ratio);
  profile p = {.ctx = ctx,
               .model = model,
               .selection = selection,
               .within_count = model->within_count[0],
               .within_squares = model->within_squares[0],
               .centre = NAN,
               .radius = is_global ? COARSE_RADIUS : FINE_RADIUS};
  static const double no_replicates = 0;
  model->within_count = model->within_squares = &no_replicates;
  double t = is_global ? search_grid(&p, limits) : log_ratio, gradient = 0, curvature = 1;
  if (selection != SMOOTHING_FIXED && !isnan(t)) {
    const objective f = {.size = 1,
                         .lower = limits,
                         .upper = limits + 1,
                         .value = interpolate_criterion,
                         .job = &p,
                         .difference_step = 0.01,
                         .tolerance = is_global ? 1e-3 : 1e-7,
                         .max_values = 100};
    t = fmin(limits[1], fmax(limits[0], t));
    minimize_trust_region(ctx, &f, &t,
                          &(quadratic_model){.gradient = &gradient, .curvature = &curvature});
  }
  double values[2], derivatives[2];
  evaluate_interpolant(&p, t, values, derivatives);
  p.selection = SMOOTHING_REML;
  return (smoother){t, (double)model->problem.p - derivatives[0], derivatives[1] * exp(-t),
                    compute_criterion(&p, values, derivatives)};
}
