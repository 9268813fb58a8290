#include "effects/columns.h"

#include <float.h>
#include <string.h>

#include "base/dot.h"
#include "solver/draws.h"

columns *columns_create(const context *ctx, columns initial) {
  initial.memory = ctx->create_child(ctx);
  return memcpy(ALLOCATE(ctx, columns, 1), &initial, sizeof initial);
}

void columns_allocate(columns *self, size_t rank) {
  const context *memory = self->memory;
  const size_t n = self->problem->x.n, p = self->problem->p, augmented_count = rank + p + 1;
  memory->release(memory, 0);
  double *least_squares = allocate_zeros(memory, rank + p);
  memcpy(least_squares + rank, self->problem->least_squares, p * sizeof(double));
  self->rank = rank;
  self->u = ALLOCATE(memory, double, n *(rank + p));
  self->whitened = (gp_whitened){.gram = allocate_zeros(memory, augmented_count * augmented_count)};
  self->factor = sparse_wrap_dense(rank, allocate_zeros(memory, rank * rank));
  self->coefficients = ALLOCATE(memory, double, rank *(p + 1));
  self->inner.p = rank + p, self->inner.trend = self->u, self->inner.least_squares = least_squares;
}

static void copy_trend(const columns *self) {
  const size_t n = self->problem->x.n;
  memcpy(self->u + n * self->rank, self->problem->trend, n * self->problem->p * sizeof(double));
}

static void exchange_columns(columns *self, bool is_saving) {
  const size_t r = self->rank;
  exchange_doubles(self->store, is_saving, "column_factor", r * r, &self->factor.dense_block);
  exchange_doubles(self->store, is_saving, "column_coefficients", r * (self->problem->p + 1),
                   &self->coefficients);
}

void *columns_load(const context *ctx, columns *self) {
  copy_trend(self);
  exchange_columns(self, false);
  self->state = self->solver->load(ctx, &self->inner, self->store);
  return self;
}

void columns_save(const context *ctx, void *state, gp_accuracy *out) {
  columns *self = state;
  if (self->solver->save)
    self->solver->save(ctx, self->state, out);
  exchange_columns(self, true);
}

status columns_factor(const context *ctx, void *state, bool same_kernel, gp_whitened *out) {
  columns *self = state;
  status outcome = self->source->refresh(ctx, self, same_kernel);
  if (outcome != STATUS_OK)
    return outcome;
  copy_trend(self);
  outcome = self->solver->factor(ctx, self->state, same_kernel, &self->whitened);
  if (outcome != STATUS_OK)
    return outcome;
  const size_t r = self->rank, q = self->problem->p + 1, augmented_count = r + q;
  const double *gram = self->whitened.gram;
  copy_lower_triangle(r, gram, augmented_count, self->factor.dense_block, r);
  for (size_t j = 0; j < r; j++)
    self->factor.dense_block[j + j * r] += 1;
  if (sparse_factorize_cholesky(ctx, &self->factor, &out->log_determinant) != STATUS_OK)
    return STATUS_NOT_POSITIVE_DEFINITE;
  out->log_determinant += self->whitened.log_determinant;
  transpose_matrix(q, r, gram + r, augmented_count, self->coefficients, r);
  sparse_solve(ctx, PLAIN, &self->factor, q, self->coefficients);
  copy_lower_triangle(q, gram + r * (augmented_count + 1), augmented_count, out->gram, q);
  update_symmetric_rank_k(ctx, TRANSPOSED, q, r, -1, self->coefficients, r, 1, out->gram, q);
  sparse_solve(ctx, TRANSPOSED, &self->factor, q, self->coefficients);
  return STATUS_OK;
}

/* Sets `out` to X_V - X_U C, where `augmented` = [X_U X_V] has m rows from the inner solver. Unless
 * `squares` is NULL, overwrites X_U with X_U L^-T and adds `sign` times its squared row norms to
 * `squares`. */
static void eliminate_columns(const context *ctx, const columns *self, size_t m, double *augmented,
                              double *out, size_t out_stride, double sign, double *squares) {
  const size_t r = self->rank, q = self->problem->p + 1;
  for (size_t j = 0; j < q; j++)
    memcpy(out + j * out_stride, augmented + (r + j) * m, m * sizeof *out);
  multiply_matrices(ctx, PLAIN, PLAIN, m, q, r, -1, augmented, m, self->coefficients, r, 1, out,
                    out_stride);
  if (!squares)
    return;
  solve_triangular_right(ctx, TRANSPOSED, r, self->factor.dense_block, r, m, augmented, m);
  for (size_t j = 0; j < r; j++)
    add_products(ctx->isa, m, sign, augmented + j * m, augmented + j * m, squares);
}

static void solve_with(const context *ctx, const columns *self, solve_fn *solve, double *weights,
                       double *diagonal) {
  const size_t n = self->problem->x.n, mark = ctx->mark(ctx);
  double *augmented = ALLOCATE(ctx, double, n *(self->inner.p + 1));
  solve(ctx, self->state, augmented, diagonal);
  eliminate_columns(ctx, self, n, augmented, weights, n, -1, diagonal);
  ctx->release(ctx, mark);
}

void columns_solve(const context *ctx, void *self, double *weights, double *diagonal) {
  solve_with(ctx, self, ((const columns *)self)->solver->solve, weights, diagonal);
}

void columns_solve_approximate(const context *ctx, void *self, double *weights, double *diagonal) {
  solve_with(ctx, self, ((const columns *)self)->solver->solve_approximate, weights, diagonal);
}

/* New rows are processed in blocks of about this many doubles. */
enum { BLOCK_DOUBLES = 1 << 23 };

static size_t compute_block_size(const columns *self) {
  return ceil_div(BLOCK_DOUBLES, self->inner.p + 1);
}

/* Builds the inner solver's query for `count` rows starting at `first`. */
static gp_conditional build_inner_rows(const context *ctx, const columns *self, gp_conditional rows,
                                       size_t first, size_t count) {
  const size_t m = rows.x.n, r = self->rank, p = self->problem->p;
  double *trend = ALLOCATE(ctx, double, count *(r + p));
  copy_rows(count, p, rows.trend + first, m, NULL, trend + r * count);
  rows.x = points_slice(rows.x, first, count);
  if (rows.effects.levels)
    rows.effects.levels += first, rows.effects.design += first;
  rows.trend = trend, rows.unexplained = ALLOCATE(ctx, double, count *(r + p + 1));
  rows.variance = rows.variance ? rows.variance + first : NULL;
  self->source->fill(ctx, self, &rows, trend);
  return rows;
}

void columns_condition(const context *ctx, void *state, const gp_conditional *rows) {
  const columns *self = state;
  const size_t m = rows->x.n, max_block_rows = rows->covariance ? m : compute_block_size(self),
               mark = ctx->mark(ctx);
  for (size_t first = 0; first < m; first += max_block_rows) {
    const size_t count = min_size(max_block_rows, m - first);
    const gp_conditional block = build_inner_rows(ctx, self, *rows, first, count);
    self->solver->condition(ctx, self->state, &block);
    eliminate_columns(ctx, self, count, block.unexplained, rows->unexplained + first, m, 1,
                      block.variance);
    if (rows->covariance)
      update_symmetric_rank_k(ctx, PLAIN, m, self->rank, 1, block.unexplained, m, 1,
                              rows->covariance, m);
    if (rows->variance)
      self->source->add_remainder(ctx, self, &block, block.trend);
    ctx->release(ctx, mark);
  }
}

void columns_draw(const context *ctx, void *state, const gp_conditional *rows, size_t draws,
                  normal_source *normals, double *out) {
  const columns *self = state;
  const size_t m = rows->x.n, r = self->rank, max_block_rows = compute_block_size(self);
  solver_draw(ctx, self->solver, self->state, &self->inner, rows, draws, normals, out);
  self->source->draw_remainder(ctx, self, rows, draws, normals, out);
  double *effects = ALLOCATE(ctx, double, r *draws);
  normals(r * draws, effects);
  sparse_solve(ctx, TRANSPOSED, &self->factor, draws, effects);
  for (size_t first = 0, mark = ctx->mark(ctx); first < m; first += max_block_rows) {
    const gp_conditional block =
        build_inner_rows(ctx, self, *rows, first, min_size(max_block_rows, m - first));
    self->solver->condition(ctx, self->state, &block);
    multiply_matrices(ctx, PLAIN, PLAIN, block.x.n, draws, r, 1, block.unexplained, block.x.n,
                      effects, r, 1, out + first, m);
    ctx->release(ctx, mark);
  }
}

/* Subtracts the fit U c from each combination, and appends the columns of L^-T for the derivative
 * of log det M, as REML does for the trend. */
static gp_combinations build_inner_combinations(const context *ctx, const columns *self,
                                                const column_gradient *terms) {
  const gp_combinations c = terms->combinations;
  const size_t r = self->rank, q = self->problem->p + 1, augmented_count = r + q,
               positive_count = c.count - c.negated;
  const gp_combinations inner = {allocate_zeros(ctx, augmented_count * (c.count + r)), c.count + r,
                                 c.negated};
  for (size_t k = 0; k < c.count; k++) {
    double *b = inner.b + (k < positive_count ? k : k + r) * augmented_count;
    add_multiple(ctx->isa, r, -1, terms->c + k * r, b);
    memcpy(b + r, c.b + k * q, q * sizeof *b);
  }
  for (size_t j = 0; j < r; j++)
    inner.b[j + (positive_count + j) * augmented_count] = 1;
  solve_triangular_left(ctx, TRANSPOSED, r, self->factor.dense_block, r, r,
                        inner.b + positive_count * augmented_count, augmented_count);
  return inner;
}

/* Adds the information `block` for `count` parameters starting at `first`, and the log variance. */
static void add_information(const double *block, size_t first, size_t count, size_t size,
                            double *out) {
  for (size_t j = 0; j <= count; j++)
    for (size_t i = 0; i <= count; i++)
      out[(i < count ? first + i : size - 1) + (j < count ? first + j : size - 1) * size] +=
          block[i + j * (count + 1)];
}

/* The information omits the cross terms of U and B, which keeps it positive semidefinite. */
void columns_compute_gradient(const context *ctx, void *state, gp_combinations c,
                              gp_gradient *out) {
  const columns *self = state;
  const size_t r = self->rank, q = self->problem->p + 1, mark = ctx->mark(ctx);
  const size_t inner_count = problem_count_parameters(&self->inner),
               size = problem_count_parameters(self->problem) + 1;
  const sparse inverse = sparse_wrap_dense(r, ALLOCATE(ctx, double, r *r));
  sparse_compute_selected_inverse(ctx, &self->factor, &inverse);
  const column_gradient terms = new_column_gradient(
      ctx, &self->factor, &inverse, self->coefficients, q, c, self->parameter_count);
  gp_gradient inner = {out->gradient, allocate_zeros(ctx, (inner_count + 1) * (inner_count + 1)), 0,
                       0};
  self->solver->gradient(ctx, self->state, build_inner_combinations(ctx, self, &terms), &inner);
  self->source->differentiate(ctx, self, &terms, out->gradient + self->first_parameter);
  memset(out->information, 0, size * size * sizeof(double));
  add_information(inner.information, 0, inner_count, size, out->information);
  add_information(effects_compute_information(ctx, &terms, self->parameter_count + 1),
                  self->first_parameter, self->parameter_count, size, out->information);
  /* The residual sum of squares is obtained by subtraction from that under B alone. */
  const double inner_squares =
      compute_quadratic_form(q, self->whitened.gram + r * (r + q + 1), r + q, c.b);
  out->rounding = inner.rounding + 4 * DBL_EPSILON * inner_squares;
  out->discontinuity = inner.discontinuity;
  ctx->release(ctx, mark);
}
