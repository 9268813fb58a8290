/* The precise solver, for matrices that are too ill-conditioned for double precision.
 *
 * Only K ~ L L' and the divided differences of V need MPFR. The remainder is a ridge regression on
 * the columns of L, which is stable in double precision for two reasons. Pivoting puts the largest
 * entry of each column of D^-1/2 L on the diagonal, so M = I + L'D^-1 L is well conditioned after
 * scaling. And the regression only corrects the interpolant at the pivots that exceed the noise, so
 * there is no cancellation. A new noise ratio therefore needs no MPFR operations. */
#include "solver/precise.h"

#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "kernel/matrix.h"

/* The operation budget includes predicting the mean and sd at this many rows. */
enum { BUDGETED_PREDICTIONS = 1000 };

static bool precise_accepts(const gp_problem *problem) {
  return problem->kernel->custom_count == 0;
}

static void *precise_open(const context *ctx, const gp_problem *problem, const store *s) {
  precise *self = ALLOCATE(ctx, precise, 1);
  *self = (precise){.problem = problem, .store = s, .n = problem->x.n, .q = problem->p + 1};
  self->memory = ctx->create_child(ctx);
  return self;
}

static void attach_fit(precise *self, const store *s) {
  precise_fit *fit = &self->fit;
  int *rank = s->indices(s, "rank", 1, self->n + 1);
  if (self->features)
    *rank = (int)self->factor.rank;
  const size_t r = fit->rank = (size_t)*rank;
  fit->pivots = s->indices(s, "pivots", r, self->n);
  fit->packed_factor = s->doubles(s, "triangle", r * (r + 1) / 2 * DOUBLES_PER_NUMBER);
  fit->coefficients = s->doubles(s, "coefficients", r * self->q * DOUBLES_PER_NUMBER);
  fit->posterior = s->doubles(s, "posterior", r * r);
  fit->weights = s->doubles(s, "weights", self->n * self->q);
  fit->inverse_diagonal = s->doubles(s, "inverse_diagonal", self->n);
}

static void *precise_load(const context *ctx, const gp_problem *problem, const store *s) {
  precise *self = precise_open(ctx, problem, s);
  attach_fit(self, s);
  return self;
}

static void reduce_columns(const context *ctx, precise *self) {
  const gp_problem *problem = self->problem;
  const size_t n = self->n, p = problem->p;
  mpfr_ptr v = self->reduced = mp_allocate(ctx, n * self->q + 1, PRECISE_BITS);
  mpfr_ptr work = v + n * self->q;
  for (size_t i = 0; i < n; i++) {
    mpfr_set_d(v + i + p * n, problem->y[i], MPFR_RNDN);
    for (size_t j = 0; j < p; j++) {
      mpfr_set_d(v + i + j * n, problem->trend[i + j * n], MPFR_RNDN);
      mpfr_mul_d(work, v + i + j * n, problem->least_squares[j], MPFR_RNDN);
      mpfr_sub(v + i + p * n, v + i + p * n, work, MPFR_RNDN);
    }
  }
  self->reduced_rounded = ALLOCATE(ctx, double, n * self->q);
  for (size_t j = 0; j < self->q; j++) {
    pivoted_reduce(&self->factor, v + j * n, work);
    for (size_t i = 0; i < n; i++)
      self->reduced_rounded[i + j * n] = mpfr_get_d(v + self->factor.order[i] + j * n, MPFR_RNDN);
    ctx->poll();
  }
}

static status factor_correlation(const context *ctx, precise *self) {
  const gp_problem *problem = self->problem;
  const size_t n = self->n, *order = self->factor.order;
  self->correlation = ALLOCATE(ctx, double, n *n);
  for (size_t j = 0; j < n; j++)
    for (size_t i = j; i < n; i++)
      self->correlation[i + j * n] = problem->noise_cov[order[i] + order[j] * n] /
                                     sqrt(problem->relative_noise[order[i]]) /
                                     sqrt(problem->relative_noise[order[j]]);
  return cholesky_factorize(ctx, n, self->correlation, n);
}

static void whiten_columns(const context *ctx, const precise *self, transposition operation,
                           size_t k, double *v) {
  if (self->correlation)
    solve_triangular_left(ctx, operation, self->n, self->correlation, self->n, k, v, self->n);
}

static status factor_kernel(precise *self) {
  const context *ctx = self->memory;
  const gp_problem *problem = self->problem;
  const size_t n = self->n;
  ctx->release(ctx, 0);
  self->features = NULL;
  self->prior = ALLOCATE(ctx, double, n);
  self->root_noise = ALLOCATE(ctx, double, n);
  kernel_compute_diagonal(ctx, problem->kernel, problem->x, self->prior);
  double *noise = ALLOCATE(ctx, double, n);
  for (size_t i = 0; i < n; i++)
    noise[i] = problem_compute_diagonal(problem, i, self->prior[i]);
  const mp_points x = mp_points_create(ctx, problem->x, PRECISE_BITS);
  const pivot_options options = {PRECISE_BITS, PIVOT_TOLERANCE_BITS, problem->budget,
                                 BUDGETED_PREDICTIONS, noise};
  const status factor_status = pivoted_factorize(ctx, problem->kernel, &x, options, &self->factor);
  if (factor_status != STATUS_OK)
    return factor_status;

  const size_t r = self->factor.rank;
  self->features = allocate_zeros(ctx, n * r);
  for (size_t k = 0; k < r; k++) {
    double *column = self->features + k * n;
    for (size_t i = k; i < n; i++)
      column[i] = mpfr_get_d(self->factor.columns[k] + self->factor.order[i], MPFR_RNDN);
    column[k] = 1 / column[k];
  }
  reduce_columns(ctx, self);
  self->scaled = ALLOCATE(ctx, double, n *r);
  self->posterior = allocate_zeros(ctx, r * r);
  self->residuals = ALLOCATE(ctx, double, n * self->q);
  self->correction = ALLOCATE(ctx, double, r * self->q);
  return problem->noise_cov ? factor_correlation(ctx, self) : STATUS_OK;
}

/* Minimises |D^-1/2 (v - L c)|^2 + |c|^2 for `k` columns v. On entry the first `interpolated_count`
 * rows of `v` hold the interpolant's coefficients and the others its residuals. On exit `v` holds
 * the weighted residuals, `correction` the increment of the coefficients, and `coefficients` the
 * corrected coefficients. */
static void solve_ridge_regression(const context *ctx, const precise *self, size_t k, double *v,
                                   double *correction, double *coefficients) {
  const size_t n = self->n, r = self->factor.rank, interpolated_count = self->interpolated_count;
  for (size_t j = 0; j < k; j++) {
    for (size_t i = 0; i < r; i++)
      correction[i + j * r] = coefficients[i + j * r] = i < interpolated_count ? v[i + j * n] : 0;
    for (size_t i = 0; i < n; i++)
      v[i + j * n] = i < interpolated_count ? 0 : v[i + j * n] / self->root_noise[i];
  }
  whiten_columns(ctx, self, PLAIN, k, v);
  multiply_matrices(ctx, TRANSPOSED, PLAIN, r, k, n, 1, self->scaled, n, v, n, -1, correction, r);
  solve_triangular_left(ctx, PLAIN, r, self->posterior, r, k, correction, r);
  solve_triangular_left(ctx, TRANSPOSED, r, self->posterior, r, k, correction, r);
  multiply_matrices(ctx, PLAIN, PLAIN, n, k, r, -1, self->scaled, n, correction, r, 1, v, n);
  for (size_t i = 0; i < r * k; i++)
    coefficients[i] += correction[i];
}

static status factor_noise(const context *ctx, precise *self, gp_whitened *out) {
  const gp_problem *problem = self->problem;
  const size_t n = self->n, q = self->q, r = self->factor.rank;
  out->log_determinant = 0;
  for (size_t i = 0; i < n; i++) {
    const size_t row = self->factor.order[i];
    self->root_noise[i] = sqrt(problem_compute_diagonal(problem, row, self->prior[row]));
    out->log_determinant += 2 * log(self->root_noise[i]);
  }
  self->interpolated_count = 0;
  for (size_t k = 0; k < r; k++) {
    for (size_t i = 0; i < n; i++)
      self->scaled[i + k * n] = i < k ? 0 : self->features[i + k * n] / self->root_noise[i];
    self->interpolated_count += self->interpolated_count == k && self->scaled[k + k * n] > 1;
  }
  whiten_columns(ctx, self, PLAIN, r, self->scaled);
  if (self->correlation)
    out->log_determinant += cholesky_compute_log_determinant(n, self->correlation, n);
  update_symmetric_rank_k(ctx, TRANSPOSED, r, n, 1, self->scaled, n, 0, self->posterior, r);
  for (size_t k = 0; k < r; k++)
    self->posterior[k + k * r] += 1;
  if (cholesky_factorize(ctx, r, self->posterior, r) != STATUS_OK)
    return STATUS_NOT_POSITIVE_DEFINITE;
  out->log_determinant += cholesky_compute_log_determinant(r, self->posterior, r);

  /* Undo the reduction of the residuals by the pivots that are below the noise. */
  const size_t interpolated_count = self->interpolated_count, mark = ctx->mark(ctx);
  double *v = self->residuals, *coefficients = ALLOCATE(ctx, double, r *q);
  for (size_t j = 0; j < q; j++)
    for (size_t i = 0; i < n; i++)
      v[i + j * n] = i < interpolated_count || i >= r ? self->reduced_rounded[i + j * n] : 0;
  multiply_matrices(ctx, PLAIN, PLAIN, n - interpolated_count, q, r - interpolated_count, 1,
                    self->features + interpolated_count + interpolated_count * n, n,
                    self->reduced_rounded + interpolated_count, n, 1, v + interpolated_count, n);
  solve_ridge_regression(ctx, self, q, v, self->correction, coefficients);
  update_symmetric_rank_k(ctx, TRANSPOSED, q, n, 1, v, n, 0, out->gram, q);
  update_symmetric_rank_k(ctx, TRANSPOSED, q, r, 1, coefficients, r, 1, out->gram, q);
  ctx->release(ctx, mark);
  return STATUS_OK;
}

static status precise_factor(const context *ctx, void *state, bool same_kernel, gp_whitened *out) {
  precise *self = state;
  const status factor_status = same_kernel && self->features ? STATUS_OK : factor_kernel(self);
  out->operations = self->factor.operations;
  return factor_status == STATUS_OK ? factor_noise(ctx, self, out) : factor_status;
}

/* (1 - leverage)/D_i suffers cancellation at an interpolated pivot, so those entries are computed
 * by regressing unit vectors. */
static void compute_inverse_diagonal(const context *ctx, const precise *self, double *out) {
  const size_t n = self->n, r = self->factor.rank, interpolated_count = self->interpolated_count,
               mark = ctx->mark(ctx);
  const size_t unit_count = self->correlation ? n : interpolated_count;
  double *v = allocate_zeros(ctx, n * max_size(r, unit_count)),
         *correction = ALLOCATE(ctx, double, 2 * r * unit_count);
  double *coefficients = correction + r * unit_count;
  for (size_t k = 0; k < unit_count; k++)
    v[k + k * n] = 1;
  solve_triangular_left(ctx, PLAIN, interpolated_count, self->features, n, interpolated_count, v,
                        n);
  multiply_matrices(ctx, PLAIN, PLAIN, n - interpolated_count, interpolated_count,
                    interpolated_count, -1, self->features + interpolated_count, n, v, n, 0,
                    v + interpolated_count, n);
  solve_ridge_regression(ctx, self, unit_count, v, correction, coefficients);
  for (size_t k = 0; k < unit_count; k++)
    out[self->factor.order[k]] =
        compute_dot_product(ctx->isa, n, v + k * n, v + k * n) +
        compute_dot_product(ctx->isa, r, coefficients + k * r, coefficients + k * r);

  memcpy(v, self->scaled, n * r * sizeof *v);
  solve_triangular_right(ctx, TRANSPOSED, r, self->posterior, r, n - unit_count, v + unit_count, n);
  for (size_t i = unit_count; i < n; i++) {
    double leverage_complement = 1;
    for (size_t k = 0; k < r; k++)
      leverage_complement -= v[i + k * n] * v[i + k * n];
    out[self->factor.order[i]] = leverage_complement / (self->root_noise[i] * self->root_noise[i]);
  }
  ctx->release(ctx, mark);
}

static void precise_solve(const context *ctx, void *state, double *weights, double *diagonal) {
  const precise *self = state;
  const size_t n = self->n;
  if (!self->features) {
    memcpy(weights, self->fit.weights, n * self->q * sizeof *weights);
    if (diagonal)
      memcpy(diagonal, self->fit.inverse_diagonal, n * sizeof *diagonal);
    return;
  }
  const size_t mark = ctx->mark(ctx);
  double *residuals =
      memcpy(ALLOCATE(ctx, double, n * self->q), self->residuals, n * self->q * sizeof(double));
  whiten_columns(ctx, self, TRANSPOSED, self->q, residuals);
  for (size_t j = 0; j < self->q; j++)
    for (size_t i = 0; i < n; i++)
      weights[self->factor.order[i] + j * n] = residuals[i + j * n] / self->root_noise[i];
  ctx->release(ctx, mark);
  if (diagonal)
    compute_inverse_diagonal(ctx, self, diagonal);
}

static void precise_save(const context *ctx, void *state, gp_accuracy *out) {
  precise *self = state;
  const pivoted_factor *f = &self->factor;
  const size_t r = f->rank;
  attach_fit(self, self->store);
  const precise_fit *fit = &self->fit;
  memcpy(fit->posterior, self->posterior, r * r * sizeof(double));
  precise_solve(ctx, self, fit->weights, fit->inverse_diagonal);

  mpfr_ptr c = mp_allocate(ctx, r + 1, PRECISE_BITS), work = c + r;
  for (size_t i = 0, offset = 0; i < r; i++) {
    fit->pivots[i] = (int)f->order[i];
    for (size_t k = 0; k <= i; k++, offset += DOUBLES_PER_NUMBER)
      mp_split(f->columns[k] + f->order[i], DOUBLES_PER_NUMBER, fit->packed_factor + offset, work);
  }
  for (size_t j = 0; j < self->q; j++)
    for (size_t k = r; k-- > 0;) { /* back-substitute for the coefficients of k(x, pivots) */
      mpfr_set_d(c + k, self->correction[k + j * r], MPFR_RNDN);
      if (k < self->interpolated_count)
        mpfr_add(c + k, c + k, self->reduced + f->order[k] + j * self->n, MPFR_RNDN);
      for (size_t i = k + 1; i < r; i++)
        mp_subtract_product(c + k, f->columns[k] + f->order[i], c + i, work);
      mpfr_mul(c + k, c + k, f->columns[k] + f->order[k], MPFR_RNDN);
      mp_split(c + k, DOUBLES_PER_NUMBER, fit->coefficients + (k + j * r) * DOUBLES_PER_NUMBER,
               work);
    }
  (void)out;
}

const gp_solver precise_solver = {.name = "precise",
                                  .accepts = precise_accepts,
                                  .open = precise_open,
                                  .factor = precise_factor,
                                  .save = precise_save,
                                  .load = precise_load,
                                  .solve = precise_solve,
                                  .condition = precise_condition};
