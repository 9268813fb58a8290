/* Solver for random effects only: A = U U' + D, and the kernel is ignored. It factors the sparse
 * matrix M = I + U'D^-1 U. With the coefficients C = M^-1 U'D^-1 V,
 *   A^-1 V = D^-1 (V - U C),   V'A^-1 V = |D^-1/2 (V - U C)|^2 + |C|^2.
 * Nothing is stored, since refactorizing is about as fast as loading. The number of trend columns
 * may change between factorizations. */
#include "effects/levels.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/parallel.h"
#include "effects/layout.h"

typedef struct {
  const gp_problem *problem;
  const context *memory; /* owns the arrays that depend on the trend */
  effect_layout layout;
  size_t n, q, *column_indices; /* of U, row by row */
  double *entries;              /* of D^-1/2 U, likewise */
  double *weight;               /* D^-1/2 */
  sparse factor, inverse;
  bool is_inverted;
  double *coefficients, *residuals, *squares; /* C, D^-1/2 (V - U C) and its Gram matrix */
} levels;

bool levels_accepts(const gp_problem *problem) {
  return problem->effects.count > 0 && problem->group_count == 1 && !problem->x.orders &&
         !problem->noise_cov;
}

static void fill_entries(const levels *self) {
  const size_t width = self->layout.width;
  effects_update_roots(&self->layout);
  for (size_t i = 0; i < self->n; i++) {
    effects_get_row_entries(&self->layout, self->problem->effects.rows, i,
                            self->column_indices + i * width, self->entries + i * width);
    self->weight[i] = 1 / sqrt(problem_get_noise(self->problem, i));
    for (size_t k = 0; k < width; k++)
      self->entries[k + i * width] *= self->weight[i];
  }
}

static void *levels_open(const context *ctx, const gp_problem *problem, const store *s) {
  (void)s;
  const effect_layout layout = effects_build_layout(ctx, problem);
  const size_t n = problem->x.n;
  levels *self = ALLOCATE(ctx, levels, 1);
  *self = (levels){problem,
                   ctx->create_child(ctx),
                   layout,
                   n,
                   .column_indices = ALLOCATE(ctx, size_t, n * layout.width),
                   .entries = ALLOCATE(ctx, double, n *layout.width),
                   .weight = ALLOCATE(ctx, double, n)};
  fill_entries(self);
  self->factor = sparse_create_pattern(ctx, layout.columns, n, layout.width, self->column_indices);
  self->inverse = sparse_allocate_like(ctx, self->factor);
  return self;
}

static void project_column(const void *state, size_t j, size_t thread) {
  (void)thread;
  const levels *self = state;
  const size_t width = self->layout.width;
  double *column = self->residuals + j * self->n,
         *c = self->coefficients + j * self->layout.columns;
  for (size_t i = 0; i < self->n; i++) {
    const double value = column[i] = self->weight[i] * problem_get_entry(self->problem, i, j);
    for (size_t k = i * width; k < (i + 1) * width; k++)
      c[self->column_indices[k]] += self->entries[k] * value;
  }
}

static void subtract_effects(const void *state, size_t j, size_t thread) {
  (void)thread;
  const levels *self = state;
  const size_t width = self->layout.width;
  const double *c = self->coefficients + j * self->layout.columns;
  for (size_t i = 0; i < self->n; i++) {
    double sum = 0;
    for (size_t k = i * width; k < (i + 1) * width; k++)
      sum += self->entries[k] * c[self->column_indices[k]];
    self->residuals[i + j * self->n] -= sum;
  }
}

static status levels_factorize(const context *ctx, void *state, bool same_kernel,
                               gp_whitened *out) {
  (void)same_kernel;
  levels *self = state;
  const size_t n = self->n, q = self->q = self->problem->p + 1;
  const size_t width = self->layout.width, order = self->layout.columns;
  self->memory->release(self->memory, 0);
  self->coefficients = allocate_zeros(self->memory, order * q);
  self->residuals = ALLOCATE(self->memory, double, n *q);
  self->squares = allocate_zeros(self->memory, q * q);
  self->is_inverted = false;
  fill_entries(self);
  sparse_set_identity(&self->factor);
  for (size_t i = 0; i < n; i++)
    sparse_add_outer(&self->factor, 1, width, self->column_indices + i * width,
                     self->entries + i * width);
  if (sparse_factorize_cholesky(ctx, &self->factor, &out->log_determinant) != STATUS_OK)
    return STATUS_NOT_POSITIVE_DEFINITE;
  out->log_determinant -= 2 * sum_logs(n, self->weight);

  const double cost = 2 * (double)(n * width);
  const context loop_context = with_blas_interleaving(ctx, cost * (double)q);
  parallel_for(&loop_context, q, cost, project_column, self);
  sparse_solve(ctx, PLAIN, &self->factor, q, self->coefficients);
  sparse_solve(ctx, TRANSPOSED, &self->factor, q, self->coefficients);
  parallel_for(&loop_context, q, cost, subtract_effects, self);
  update_symmetric_rank_k(ctx, TRANSPOSED, q, n, 1, self->residuals, n, 0, self->squares, q);
  copy_lower_triangle(q, self->squares, q, out->gram, q);
  update_symmetric_rank_k(ctx, TRANSPOSED, q, order, 1, self->coefficients, order, 1, out->gram, q);
  return STATUS_OK;
}

static void *levels_load(const context *ctx, const gp_problem *problem, const store *s) {
  void *self = levels_open(ctx, problem, s);
  const size_t q = problem->p + 1;
  levels_factorize(ctx, self, false, &(gp_whitened){.gram = allocate_zeros(ctx, q * q)});
  return self;
}

static const sparse *get_inverse(const context *ctx, levels *self) {
  if (!self->is_inverted)
    sparse_compute_selected_inverse(ctx, &self->factor, &self->inverse);
  self->is_inverted = true;
  return &self->inverse;
}

static void levels_solve(const context *ctx, void *state, double *weights, double *diagonal) {
  levels *self = state;
  const size_t n = self->n, width = self->layout.width;
  memcpy(weights, self->residuals, n * self->q * sizeof *weights);
  for (size_t j = 0; j < self->q; j++)
    multiply_elementwise(ctx->isa, n, self->weight, weights + j * n);
  for (size_t i = 0; diagonal && i < n; i++)
    diagonal[i] = self->weight[i] * self->weight[i] *
                  (1 - sparse_compute_quadratic_form(get_inverse(ctx, self), width,
                                                     self->column_indices + i * width,
                                                     self->entries + i * width));
}

/* out += sign U B for the rows from `first` on. B has k columns, and `out` is rows->x.n by k. */
static void add_effects(const context *ctx, const levels *self, const gp_conditional *rows,
                        size_t first, double sign, const double *b, size_t k, double *out) {
  size_t *column_indices = ALLOCATE(ctx, size_t, self->layout.width);
  double *entries = ALLOCATE(ctx, double, self->layout.width);
  for (size_t i = first; i < rows->x.n; i++) {
    const size_t count =
        effects_get_row_entries(&self->layout, rows->effects, i, column_indices, entries);
    for (size_t j = 0; j < k; j++)
      for (size_t e = 0; e < count; e++)
        out[i + j * rows->x.n] +=
            sign * entries[e] * b[column_indices[e] + j * self->layout.columns];
  }
  ctx->poll();
}

/* Number of right-hand sides per solve. */
enum { RHS_BLOCK_SIZE = 64 };

static void fill_covariance(const context *ctx, const levels *self, const gp_conditional *rows,
                            size_t *column_indices, double *entries) {
  const size_t m = rows->x.n, order = self->layout.columns;
  double *b = ALLOCATE(ctx, double, order *RHS_BLOCK_SIZE);
  memset(rows->covariance, 0, m * m * sizeof(double));
  for (size_t first = 0; first < m; first += RHS_BLOCK_SIZE) {
    const size_t k = min_size(RHS_BLOCK_SIZE, m - first);
    memset(b, 0, order * k * sizeof *b);
    for (size_t j = 0; j < k; j++)
      for (size_t e = effects_get_row_entries(&self->layout, rows->effects, first + j,
                                              column_indices, entries);
           e-- > 0;)
        b[column_indices[e] + j * order] = entries[e];
    sparse_solve(ctx, PLAIN, &self->factor, k, b);
    sparse_solve(ctx, TRANSPOSED, &self->factor, k, b);
    add_effects(ctx, self, rows, first, 1, b, k, rows->covariance + first * m);
  }
}

static void levels_condition(const context *ctx, void *state, const gp_conditional *rows) {
  levels *self = state;
  size_t *column_indices = ALLOCATE(ctx, size_t, 2 * self->layout.columns);
  double *entries = ALLOCATE(ctx, double, 2 * self->layout.columns);
  conditional_init_unexplained(self->problem, rows);
  add_effects(ctx, self, rows, 0, -1, self->coefficients, self->q, rows->unexplained);
  for (size_t i = 0; rows->variance && i < rows->x.n; i++) {
    const size_t count =
        effects_get_row_entries(&self->layout, rows->effects, i, column_indices, entries);
    rows->variance[i] = sparse_compute_inverse_quadratic_form(&self->factor, get_inverse(ctx, self),
                                                              count, column_indices, entries);
    if (i % 4096 == 0)
      ctx->poll();
  }
  if (rows->covariance)
    fill_covariance(ctx, self, rows, column_indices, entries);
  effects_add_new_levels(&self->layout, rows);
}

static void levels_draw(const context *ctx, void *state, const gp_conditional *rows, size_t draws,
                        normal_source *normals, double *out) {
  const levels *self = state;
  const size_t m = rows->x.n, order = self->layout.columns;
  double *b = ALLOCATE(ctx, double, order *RHS_BLOCK_SIZE);
  memset(out, 0, m * draws * sizeof *out);
  for (size_t first = 0; first < draws; first += RHS_BLOCK_SIZE) {
    const size_t k = min_size(RHS_BLOCK_SIZE, draws - first);
    normals(order * k, b);
    sparse_solve(ctx, TRANSPOSED, &self->factor, k, b);
    add_effects(ctx, self, rows, 0, 1, b, k, out + first * m);
  }
  effects_draw_new_levels(ctx, &self->layout, rows, draws, normals, out);
}

/* The derivative of A in the log noise ratio is A - U U', where A is that in the log variance. */
static void add_information(const context *ctx, const levels *self, const column_gradient *terms,
                            double *out) {
  const size_t count = self->problem->effects.parameter_count, order = self->layout.columns;
  const size_t variance_index = problem_count_parameters(self->problem), size = variance_index + 1,
               noise_index = variance_index - count - 1;
  memset(out, 0, size * size * sizeof *out);
  for (size_t k = 0; k < count; k++)
    out[variance_index + (noise_index + 1 + k) * size] =
        compute_dot_product(ctx->isa, order, terms->images + k * order, terms->c);
  const double *effect_information = effects_compute_information(ctx, terms, count + 1),
               *last_column = effect_information + count * (count + 1);
  copy_lower_triangle(count, effect_information, count + 1, out + (noise_index + 1) * (size + 1),
                      size);
  for (size_t k = 0; k < count; k++)
    out[noise_index + 1 + k + noise_index * size] =
        out[variance_index + (noise_index + 1 + k) * size] - last_column[k];
  const double noise_squares =
      compute_quadratic_form(self->q, self->squares, self->q, terms->combinations.b);
  const double effect_squares = compute_dot_product(ctx->isa, order, terms->c, terms->c);
  out[noise_index + noise_index * size] = noise_squares - effect_squares + last_column[count];
  out[variance_index + noise_index * size] = noise_squares;
  out[variance_index + variance_index * size] = noise_squares + effect_squares;
  symmetrize_from_lower(size, out, size);
}

static void levels_compute_gradient(const context *ctx, void *state, gp_combinations c,
                                    gp_gradient *out) {
  levels *self = state;
  const size_t count = self->problem->effects.parameter_count, order = self->layout.columns;
  const size_t noise_index = kernel_get_gradient_size(self->problem->kernel), q = self->q;
  const column_gradient terms = new_column_gradient(ctx, &self->factor, get_inverse(ctx, self),
                                                    self->coefficients, q, c, count);
  memset(out->gradient, 0, noise_index * sizeof(double));
  effects_compute_gradient(ctx, &self->layout, &terms, out->gradient + noise_index + 1);
  out->gradient[noise_index] = (double)self->n - (double)order;
  for (size_t j = 0; j < order; j++)
    out->gradient[noise_index] += *sparse_get_entry(&self->inverse, j, j);
  for (size_t k = 0; k < c.count; k++)
    out->gradient[noise_index] -=
        combination_get_sign(c, k) * compute_quadratic_form(q, self->squares, q, c.b + k * q);
  add_information(ctx, self, &terms, out->information);
  /* The pivots of M are obtained by subtraction from its diagonal. */
  const size_t entry_count = self->n * self->layout.width;
  out->rounding =
      DBL_EPSILON *
      ((double)self->n + compute_dot_product(ctx->isa, entry_count, self->entries, self->entries));
}

const gp_solver levels_solver = {.name = "levels",
                                 .accepts = levels_accepts,
                                 .open = levels_open,
                                 .factor = levels_factorize,
                                 .load = levels_load,
                                 .solve = levels_solve,
                                 .condition = levels_condition,
                                 .draw = levels_draw,
                                 .gradient = levels_compute_gradient,
                                 .uses_threaded_blas = true,
                                 .supports_effects = true};
