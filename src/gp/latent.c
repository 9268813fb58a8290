#include "gp/latent.h"

#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"

static latent_predictor open_predictor(const context *ctx, const latent *self, gp_model *model,
                                       size_t first) {
  gp_problem *problem = &model->problem;
  const size_t n = problem->x.n, p = problem->p;
  double *trend = allocate_zeros(ctx, n * (p + 1)), *centre = allocate_zeros(ctx, p + 1);
  memcpy(trend, problem->trend, n * p * sizeof *trend);
  memcpy(centre, problem->least_squares, p * sizeof *centre);
  problem->p++;
  problem->has_working_data = true;
  problem->trend = trend, problem->least_squares = centre;
  problem->y = memcpy(self->z + first, problem->y, n * sizeof(double));
  problem->relative_noise =
      memcpy(self->noise + first, problem->relative_noise, n * sizeof(double));
  model_open(ctx, model, NULL);
  const size_t class_count = self->rows.location_count;
  return (latent_predictor){.model = model,
                            .first = first,
                            .n = n,
                            .p = p,
                            .determinant_weight =
                                self->rows.family->is_softmax ? 1 - 1 / (double)class_count : 1,
                            .is_dispersion = first == class_count * self->rows.site_count,
                            .t = trend + n * p,
                            .weights = ALLOCATE(ctx, double, n *(p + 3)),
                            .z_coefficients = allocate_zeros(ctx, p + 2),
                            .t_coefficients = allocate_zeros(ctx, p + 2),
                            .start_coefficients = allocate_zeros(ctx, p)};
}

latent *latent_create(const context *ctx, gp_model **models, responses rows) {
  const size_t n = responses_count_sites(&rows);
  const size_t count = rows.location_count + (rows.dispersion_site != NULL);
  latent *self = ALLOCATE(ctx, latent, 1);
  *self = (latent){.predictors = ALLOCATE(ctx, latent_predictor, count),
                   .predictor_count = count,
                   .n = n,
                   .rows = rows,
                   .z = ALLOCATE(ctx, double, n),
                   .noise = ALLOCATE(ctx, double, n),
                   .mean = allocate_zeros(ctx, 2 * n),
                   .variance = allocate_zeros(ctx, n),
                   .eta = ALLOCATE(ctx, double, 2 * n),
                   .current_terms = new_site_terms(ctx, &rows),
                   .next_terms = new_site_terms(ctx, &rows)};
  self->t_mean = self->mean + n;
  if (rows.location_count > 1)
    self->conjugate = (conjugate_state){allocate_zeros(ctx, 2 * n), allocate_zeros(ctx, 2 * n),
                                        allocate_zeros(ctx, 2 * n), false};
  else if (count > 1)
    self->history = anderson_create(ctx, 2 * n);
  for (size_t k = 0; k < count; k++) {
    self->predictors[k] = open_predictor(ctx, self, models[k], k * rows.site_count);
    self->rows.alternates_with_blas |=
        models[k]->solver->uses_threaded_blas && !cholesky_uses_openmp(self->predictors[k].n);
  }
  self->start = copy_doubles(ctx, n, self->z);
  return self;
}

size_t latent_count_slots(const latent *self) {
  size_t count = self->rows.parameter_count;
  for (size_t k = 0; k < self->predictor_count; k++)
    count += problem_count_parameters(&self->predictors[k].model->problem) + 1;
  return count;
}

/* Sets the first p entries of `out` to -(H'A^-1 H + prior)^-1 H'A^-1 (t_weight t + z_weight z). */
static void solve_trend(const context *ctx, const latent_predictor *predictor, double t_weight,
                        double z_weight, double *out) {
  const size_t p = predictor->p, q = p + 2;
  const double *gram = predictor->model->whitened.gram, *factor = predictor->model->trend_factor;
  for (size_t j = 0; j < p; j++)
    out[j] = -t_weight * gram[p + j * q] - z_weight * gram[p + 1 + j * q];
  solve_triangular_left(ctx, PLAIN, p, factor, p, 1, out, p);
  solve_triangular_left(ctx, TRANSPOSED, p, factor, p, 1, out, p);
}

void predictor_estimate_trend(const context *ctx, const latent_predictor *predictor, double *out) {
  solve_trend(ctx, predictor, -0.5, 1, out);
}

/* The estimate from z - t/2 overshoots, because t depends on the trend. With J = D A^-1 H, the
 * Jacobian of the linear predictor in the trend, half the log determinant has approximately the
 * Hessian J' diag(v w'^2/w (1 - v w)) J/2. Including it in the Newton step damps the update. */
static void correct_trend_step(const context *ctx, latent *self, const latent_predictor *predictor,
                               const double *previous) {
  const gp_model *model = predictor->model;
  const size_t n = predictor->n, p = predictor->p, first = predictor->first;
  double *hessian = allocate_zeros(ctx, p * (p + 1)), *correction = hessian + p * p;
  double *hessian_weights = self->mean + first, *column = self->t_mean + first;
  for (size_t i = first; i < first + n; i++) {
    const double noise = self->noise[i];
    const double slope = noise * self->current_terms.by_term[TERM_CURVATURE_SLOPE][i];
    hessian_weights[i - first] =
        self->variance[i] * slope * slope * (noise - self->variance[i]) / 2 / model->variance;
  }
  trend_compute_precision(model, p, hessian);
  for (size_t j = 0; j < p; j++) {
    memcpy(column, predictor->weights + j * n, n * sizeof *column);
    multiply_elementwise(ctx->isa, n, hessian_weights, column);
    for (size_t i = 0; i < p; i++) {
      const double entry = compute_dot_product(ctx->isa, n, column, predictor->weights + i * n);
      hessian[i + j * p] += entry;
      correction[i] += entry * (previous[j] - predictor->z_coefficients[j]);
    }
  }
  const double *right_side = copy_doubles(ctx, p, correction);
  if (cholesky_factorize(ctx, p, hessian, p) == STATUS_OK) {
    solve_triangular_left(ctx, PLAIN, p, hessian, p, 1, correction, p);
    solve_triangular_left(ctx, TRANSPOSED, p, hessian, p, 1, correction, p);
    add_multiple(ctx->isa, p, 1, correction, predictor->z_coefficients);
    self->trend_decrement +=
        compute_dot_product(ctx->isa, p, right_side, correction) / model->variance;
  }
}

static void update_trend(const context *ctx, latent *self, const latent_predictor *predictor,
                         bool integrated) {
  const size_t p = predictor->p, mark = ctx->mark(ctx);
  if (integrated) {
    solve_trend(ctx, predictor, 0, 1, predictor->z_coefficients);
  } else if (!self->has_fixed_trends) {
    const double *previous = copy_doubles(ctx, p, predictor->z_coefficients);
    predictor_estimate_trend(ctx, predictor, predictor->z_coefficients);
    correct_trend_step(ctx, self, predictor, previous);
  }
  solve_trend(ctx, predictor, integrated, 0, predictor->t_coefficients);
  predictor->z_coefficients[p + 1] = predictor->t_coefficients[p] = 1;
  ctx->release(ctx, mark);
}

double predictor_compute_log_determinant(const latent_predictor *predictor, bool integrated) {
  const gp_model *model = predictor->model;
  const size_t p = integrated ? predictor->p : 0;
  return model->whitened.log_determinant +
         cholesky_compute_log_determinant(p, model->trend_factor, p) +
         (double)(predictor->n - p) * log(model->variance);
}

/* D - D^2 diag(A^-1). Integrating out the trend subtracts Z Z' from A^-1, where Z = A^-1 H L^-T. */
static void compute_variances(const context *ctx, const latent_predictor *predictor,
                              bool integrated, const double *noise, double *out) {
  const size_t n = predictor->n, p = predictor->p, mark = ctx->mark(ctx);
  memcpy(out, predictor->weights + n * (p + 2), n * sizeof *out);
  if (integrated) {
    double *z = copy_doubles(ctx, n * p, predictor->weights);
    solve_triangular_right(ctx, TRANSPOSED, p, predictor->model->trend_factor, p, n, z, n);
    for (size_t j = 0; j < p; j++)
      add_products(ctx->isa, n, -1, z + j * n, z + j * n, out);
  }
  for (size_t i = 0; i < n; i++)
    out[i] = noise[i] * fmin(fmax(1 - noise[i] / predictor->model->variance * out[i], 0), 1);
  ctx->release(ctx, mark);
}

static void add_marginals(const context *ctx, latent *self, const latent_predictor *predictor,
                          bool integrated) {
  const gp_model *model = predictor->model;
  const size_t n = predictor->n, p = predictor->p, q = p + 2, first = predictor->first;
  const double *z = self->z + first, *noise = self->noise + first;
  if (predictor->has_variance)
    compute_variances(ctx, predictor, integrated, noise, self->variance + first);
  update_trend(ctx, self, predictor, integrated || self->rows.location_count > 1);
  double *mean = memset(self->mean + first, 0, n * sizeof(double));
  double *t_mean = memset(self->t_mean + first, 0, n * sizeof(double));
  for (size_t j = 0; j < q; j++) {
    add_multiple(ctx->isa, n, predictor->z_coefficients[j], predictor->weights + j * n, mean);
    add_multiple(ctx->isa, n, predictor->t_coefficients[j], predictor->weights + j * n, t_mean);
  }
  for (size_t i = 0; i < n; i++) {
    const double ratio = noise[i] / model->variance;
    mean[i] = z[i] - ratio * mean[i];
    t_mean[i] = predictor->t[i] - ratio * t_mean[i];
  }
  const double penalty =
      compute_quadratic_form(p, model->trend_prior, p, predictor->z_coefficients);
  self->penalty += penalty;
  self->gaussian_criterion +=
      predictor->determinant_weight *
          (predictor_compute_log_determinant(predictor, integrated) - sum_logs(n, noise)) +
      compute_quadratic_form(q, model->whitened.gram, q, predictor->z_coefficients) /
          model->variance +
      penalty;
}

void latent_compute_marginals(const context *ctx, latent *self, bool integrates_all) {
  self->gaussian_criterion = self->penalty = self->trend_decrement = 0;
  for (size_t k = 0; k < self->predictor_count; k++)
    add_marginals(ctx, self, self->predictors + k,
                  integrates_all || predictor_is_reml(self->predictors + k));
}

static status solve_predictor(const context *ctx, latent_predictor *predictor, bool same_kernel) {
  gp_model *model = predictor->model;
  const gp_solver *solver = model->solver;
  double *diagonal = predictor->weights + predictor->n * (predictor->p + 2);
  if (predictor->keeps_factor) {
    const bool needs_diagonal = !predictor->has_variance && !predictor->defers_variance;
    predictor->keeps_factor = false, predictor->has_variance |= needs_diagonal;
    solver->whiten(ctx, model->state, &model->whitened);
    solver->solve(ctx, model->state, predictor->weights, needs_diagonal ? diagonal : NULL);
    return STATUS_OK;
  }
  const status outcome = solver->factor(ctx, model->state, same_kernel, &model->whitened);
  if (outcome != STATUS_OK || trend_factorize(ctx, model, predictor->p) != STATUS_OK)
    return outcome != STATUS_OK ? outcome : STATUS_NOT_POSITIVE_DEFINITE;
  predictor->defers_variance &= !same_kernel;
  predictor->has_variance = !predictor->defers_variance;
  (solver->solve_approximate ? solver->solve_approximate : solver->solve)(
      ctx, model->state, predictor->weights, predictor->has_variance ? diagonal : NULL);
  return STATUS_OK;
}

status latent_solve(const context *ctx, latent *self, bool same_kernel, bool integrates_all) {
  for (size_t k = 0; k < self->predictor_count; k++) {
    const status outcome = solve_predictor(ctx, self->predictors + k, same_kernel);
    if (outcome != STATUS_OK)
      return outcome;
  }
  latent_compute_marginals(ctx, self, integrates_all);
  return isfinite(self->gaussian_criterion) ? STATUS_OK : STATUS_NOT_FINITE;
}

void latent_prefetch(const latent *self) {
  for (size_t k = 0; k < self->predictor_count; k++) {
    const gp_model *model = self->predictors[k].model;
    if (model->solver->prefetch)
      model->solver->prefetch(model->state);
  }
}
