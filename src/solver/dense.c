/* The dense solver: Cholesky factorisation of A with LAPACK. */
#include "solver/dense.h"

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "kernel/matrix.h"

/* A block of prediction rows has at most BLOCK_DOUBLES entries, but may always have MIN_BLOCK
 * rows. */
enum { BLOCK_DOUBLES = 1 << 22, MIN_BLOCK = 512 };

static void *dense_load(const context *ctx, const gp_problem *problem, const store *s) {
  const size_t n = problem->x.n, q = problem->p + 1;
  dense *self = ALLOCATE(ctx, dense, 1);
  *self = (dense){.problem = problem, .n = n, .q = q};
  self->factor = s ? s->doubles(s, "factor", n * n) : ALLOCATE(ctx, double, n *n);
  self->weights = s ? s->doubles(s, "weights", n * q) : ALLOCATE(ctx, double, n *q);
  return self;
}

static void *dense_open(const context *ctx, const gp_problem *problem, const store *s) {
  dense *self = dense_load(ctx, problem, s);
  self->diagonal = ALLOCATE(ctx, double, self->n);
  self->memory = ctx->create_child(ctx);
  self->inverse = s ? NULL : ALLOCATE(ctx, double, self->n * self->n);
  return self;
}

/* K is cached up to this order. Above it, filling K is cheap relative to factorising it. */
enum { MAX_CACHED_ORDER = 2000 };

static void fill_trailing_block(const context *ctx, dense *self, size_t factored_count,
                                bool same_kernel) {
  const size_t n = self->n;
  const points added = points_slice(self->problem->x, factored_count, n - factored_count);
  if (same_kernel && self->kernel) {
    copy_lower_triangle(n, self->kernel, n, self->factor, n);
    return;
  }
  kernel_fill_matrix(ctx, self->problem->kernel, added, added, true,
                     self->factor + factored_count * (n + 1), n);
  if (same_kernel && !self->kernel && n <= MAX_CACHED_ORDER)
    self->kernel = ALLOCATE(self->memory, double, n *n);
  if (self->kernel)
    copy_lower_triangle(n, self->factor, n, self->kernel, n);
}

static void dense_whiten(const context *ctx, void *state, gp_whitened *out) {
  const dense *self = state;
  const size_t n = self->n, q = self->q;
  for (size_t j = 0; j < q; j++)
    for (size_t i = 0; i < n; i++)
      self->weights[i + j * n] = problem_get_entry(self->problem, i, j);
  solve_triangular_left(ctx, PLAIN, n, self->factor, n, q, self->weights, n);
  update_symmetric_rank_k(ctx, TRANSPOSED, q, n, 1, self->weights, n, 0, out->gram, q);
  solve_triangular_left(ctx, TRANSPOSED, n, self->factor, n, q, self->weights, n);
}

/* Completes L, given its first `factored_count` rows, and whitens V. */
static status factorize_new_rows(const context *ctx, dense *self, size_t factored_count,
                                 bool same_kernel, gp_whitened *out) {
  const gp_problem *problem = self->problem;
  const size_t n = self->n, added_count = n - factored_count;
  const points added = points_slice(problem->x, factored_count, added_count);
  double *l = self->factor, *cross_block = l + factored_count,
         *trailing_block = cross_block + factored_count * n;
  const context loop_ctx = dense_select_context(
      ctx, self, (double)added_count * ((double)factored_count + (double)added_count / 2));
  fill_trailing_block(&loop_ctx, self, factored_count, same_kernel);
  for (size_t i = factored_count; i < n; i++)
    self->diagonal[i] = l[i + i * n] += problem_compute_diagonal(problem, i, l[i + i * n]);
  for (size_t j = 0; problem->noise_cov && j < n; j++) /* never with `append` */
    add_multiple(ctx->isa, n - j - 1, problem->noise_ratio[0], problem->noise_cov + j + 1 + j * n,
                 l + j + 1 + j * n);
  if (factored_count > 0) {
    double *cross = ALLOCATE(ctx, double, factored_count *added_count);
    kernel_fill_matrix(&loop_ctx, problem->kernel, points_slice(problem->x, 0, factored_count),
                       added, false, cross, factored_count);
    solve_triangular_left(ctx, PLAIN, factored_count, l, n, added_count, cross, factored_count);
    update_symmetric_rank_k(ctx, TRANSPOSED, added_count, factored_count, -1, cross, factored_count,
                            1, trailing_block, n);
    for (size_t j = 0; j < factored_count; j++)
      for (size_t i = 0; i < added_count; i++)
        cross_block[i + j * n] = cross[j + i * factored_count];
  }
  if (cholesky_factorize(ctx, added_count, trailing_block, n) != STATUS_OK)
    return STATUS_NOT_POSITIVE_DEFINITE;
  out->log_determinant = cholesky_compute_log_determinant(n, l, n);
  dense_whiten(ctx, self, out);
  return STATUS_OK;
}

static status dense_factor(const context *ctx, void *self, bool same_kernel, gp_whitened *out) {
  return factorize_new_rows(ctx, self, 0, same_kernel, out);
}

static status dense_append(const context *ctx, void *state, const void *previous_state,
                           gp_whitened *out) {
  dense *self = state;
  const dense *previous = previous_state;
  const gp_problem *problem = self->problem;
  copy_lower_triangle(previous->n, previous->factor, previous->n, self->factor, self->n);
  kernel_compute_diagonal(ctx, problem->kernel, points_slice(problem->x, 0, previous->n),
                          self->diagonal);
  for (size_t i = 0; i < previous->n; i++)
    self->diagonal[i] += problem_compute_diagonal(problem, i, self->diagonal[i]);
  return factorize_new_rows(ctx, self, previous->n, false, out);
}

/* One step of inverse iteration from a fixed pseudo-random vector, at a tenth of the cost of
 * dpocon. The smallest pivot is a second upper bound, which detects nearly duplicate rows. */
static double estimate_min_eigenvalue(const context *ctx, const dense *self) {
  const size_t n = self->n;
  double *z = ALLOCATE(ctx, double, n), min_pivot = 1, min_noise = INFINITY, squared_norm = 0;
  for (size_t i = 0; i < n; i++) {
    const double pivot = self->factor[i + i * n];
    const uint32_t hash = (uint32_t)(i * i + i + 1) * UINT32_C(2654435761);
    min_pivot = fmin(min_pivot, pivot * pivot / self->diagonal[i]);
    min_noise = fmin(min_noise, problem_get_noise(self->problem, i) / self->diagonal[i]);
    z[i] = sqrt(self->diagonal[i]) * (hash / 0x1p31 - 1);
  }
  if (min_noise > 1e-6) /* a lower bound that is sufficiently large */
    return min_noise;
  solve_triangular_left(ctx, PLAIN, n, self->factor, n, 1, z, n);
  const double inner_product = compute_dot_product(ctx->isa, n, z, z);
  solve_triangular_left(ctx, TRANSPOSED, n, self->factor, n, 1, z, n);
  for (size_t i = 0; i < n; i++)
    squared_norm += self->diagonal[i] * z[i] * z[i];
  return fmin(min_pivot, inner_product / squared_norm);
}

static void dense_save(const context *ctx, void *state, gp_accuracy *out) {
  const dense *self = state;
  const size_t n = self->n;
  double absolute_sum = 0;
  for (size_t j = 0; j < n; j++) {
    memset(self->factor + j * n, 0, j * sizeof(double));
    absolute_sum += sqrt(self->diagonal[j]) * sqrt(self->diagonal[0]) *
                    fabs(self->weights[j + (self->q - 1) * n]);
  }
  *out = (gp_accuracy){estimate_min_eigenvalue(ctx, self), DBL_EPSILON * absolute_sum};
}

static void dense_solve(const context *ctx, void *state, double *weights, double *diagonal) {
  const dense *self = state;
  const size_t n = self->n;
  memcpy(weights, self->weights, n * self->q * sizeof *weights);
  if (diagonal)
    cholesky_compute_inverse_diagonal(ctx, n, self->factor,
                                      self->inverse ? self->inverse : ALLOCATE(ctx, double, n *n),
                                      diagonal);
}

typedef struct {
  const dense *self;
  isa instruction_set;
  double *unexplained, *cross; /* for this block; `cross` may be NULL */
  size_t m;
} projection;

static void project_strip(const void *data, const strip *s) {
  const projection *job = data;
  const size_t n = job->self->n;
  for (size_t j = 0; j < job->self->q; j++)
    job->unexplained[s->column + j * job->m] -= compute_dot_product(
        job->instruction_set, s->count, s->values, job->self->weights + s->first + j * n);
  if (job->cross)
    memcpy(job->cross + s->first + s->column * n, s->values, s->count * sizeof(double));
}

static void dense_condition(const context *ctx, void *state, const gp_conditional *rows) {
  const dense *self = state;
  const kernel *k = rows->kernel;
  const size_t n = self->n, m = rows->x.n;
  const size_t max_block_size = max_size(MIN_BLOCK, BLOCK_DOUBLES / n);
  const size_t block =
      rows->variance && !rows->covariance ? ceil_div(m, ceil_div(m, max_block_size)) : m;
  double *cross = rows->variance ? ALLOCATE(ctx, double, n *block) : NULL;
  const context loop_ctx =
      cross ? with_blas_interleaving(ctx, (double)(n * block) * k->cost) : *ctx;
  conditional_init_unexplained(self->problem, rows);
  if (rows->variance)
    kernel_compute_diagonal(ctx, k, rows->x, rows->variance);

  for (size_t first = 0; first < m; first += block) {
    const size_t count = min_size(block, m - first);
    const projection job = {self, ctx->isa, rows->unexplained + first, cross, m};
    const points columns = points_slice(rows->x, first, count);
    kernel_traverse_matrix(
        &loop_ctx, k,
        &(matrix_traversal){self->problem->x, columns, false, false, project_strip, &job});
    if (!cross)
      continue;
    solve_triangular_left(ctx, PLAIN, n, self->factor, n, count, cross, n);
    for (size_t i = 0; i < count; i++)
      rows->variance[first + i] -= compute_dot_product(ctx->isa, n, cross + i * n, cross + i * n);
    ctx->poll();
  }
  if (rows->covariance) {
    kernel_fill_matrix(&loop_ctx, k, rows->x, rows->x, true, rows->covariance, m);
    update_symmetric_rank_k(ctx, TRANSPOSED, m, n, -1, cross, n, 1, rows->covariance, m);
  }
}

typedef struct {
  isa instruction_set;
  const double *weights; /* m by count */
  size_t m, count, column_count;
  bool is_lower;
  double *sums; /* column_count by count */
} weighted_sums;

/* In a lower triangle the diagonal counts half, so that twice the result is the quadratic form. */
static void sum_strip(const void *data, const strip *s) {
  const weighted_sums *job = data;
  for (size_t k = 0; k < job->count; k++) {
    const double *weights = job->weights + s->first + k * job->m;
    double sum = compute_dot_product(job->instruction_set, s->count, s->values, weights);
    if (job->is_lower && s->first == s->column)
      sum -= s->values[0] * weights[0] / 2;
    job->sums[s->column + k * job->column_count] += sum;
  }
}

/* w'K w - |L^-1 k w|^2: one triangular solve for each sum, instead of one for each row. */
static void dense_compute_sum_variances(const context *ctx, void *state, const gp_conditional *rows,
                                        size_t count, const double *weights, double *out) {
  const dense *self = state;
  const size_t n = self->n, m = rows->x.n;
  double *columns = ALLOCATE(ctx, double, m *count);
  transpose_matrix(count, m, weights, count, columns, m);
  const weighted_sums cross = {
      ctx->isa, columns, m, count, n, false, allocate_zeros(ctx, n * count)};
  const weighted_sums prior = {
      ctx->isa, columns, m, count, m, true, allocate_zeros(ctx, m * count)};
  kernel_traverse_matrix(
      ctx, rows->kernel,
      &(matrix_traversal){rows->x, self->problem->x, false, false, sum_strip, &cross});
  kernel_traverse_matrix(ctx, rows->kernel,
                         &(matrix_traversal){rows->x, rows->x, true, false, sum_strip, &prior});
  const context serial = with_single_thread(ctx);
  solve_triangular_left(&serial, PLAIN, n, self->factor, n, count, cross.sums, n);
  for (size_t k = 0; k < count; k++)
    out[k] = 2 * compute_dot_product(ctx->isa, m, prior.sums + k * m, columns + k * m) -
             compute_dot_product(ctx->isa, n, cross.sums + k * n, cross.sums + k * n);
}

static double dense_estimate_row_cost(const void *state) {
  const double n = (double)((const dense *)state)->n;
  return n * n / 25;
}

const gp_solver dense_solver = {.name = "dense",
                                .open = dense_open,
                                .factor = dense_factor,
                                .whiten = dense_whiten,
                                .append = dense_append,
                                .save = dense_save,
                                .load = dense_load,
                                .solve = dense_solve,
                                .condition = dense_condition,
                                .compute_sum_variances = dense_compute_sum_variances,
                                .row_cost = dense_estimate_row_cost,
                                .uses_threaded_blas = true,
                                .gradient = dense_compute_gradient,
                                .loo_gradient = dense_compute_loo_gradient};
