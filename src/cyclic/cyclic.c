/* The forward and backward passes of the filter in cyclic.h. */
#include "cyclic/cyclic.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "base/dot.h"
#include "base/parallel.h"
#include "base/sort.h"
#include "kernel/matrix.h"

static bool cyclic_accepts(const gp_problem *problem) { return has_harmonics(problem->kernel); }

static void *cyclic_open(const context *ctx, const gp_problem *problem, const store *s) {
  const size_t n = problem->x.n;
  cyclic *self = ALLOCATE(ctx, cyclic, 1);
  *self = (cyclic){problem,
                   s,
                   ctx->create_child(ctx),
                   n,
                   problem->p + 1,
                   compute_sort_order(ctx, n, problem->x.x),
                   .forward_states = NULL};
  self->x = points_select(ctx, problem->x, self->rows, n);
  return self;
}

double cyclic_estimate_block_cost(const cyclic *self) {
  const double size = (double)(self->block_rows + 2 * self->expansion.size);
  return (double)self->block_rows * size * (self->problem->kernel->cost + size / 20);
}

filtered_rows filter_rows(const context *ctx, const cyclic *self, size_t index, points x) {
  const expansion *e = &self->expansion;
  const size_t m = x.n, size = e->size, first = index * self->block_rows;
  const double *times = self->x.x;
  filtered_rows f = {
      span_init(ctx, e, x, times[first], times[min_size(first + self->block_rows, self->n - 1)]),
      .predicted = ALLOCATE(ctx, double, m *(self->q + size))};
  f.u = span_compute_u(ctx, e, &f.span, BY_VARIANCE),
  f.cross_covariance = span_compute_v(ctx, e, &f.span, BY_VARIANCE);
  multiply_matrices(ctx, PLAIN, PLAIN, m, self->q + size, size, 1, f.u, m,
                    self->forward_states + index * cyclic_get_boundary_size(self), size, 0,
                    f.predicted, m);
  double *propagated_rows = copy_doubles(ctx, m * size, f.predicted + self->q * m);
  span_apply_transition(ctx, e, &f.span, BY_VARIANCE, TRANSPOSED, m, propagated_rows);
  add_multiple(ctx->isa, m * size, -1, propagated_rows, f.cross_covariance);
  return f;
}

points cyclic_get_block_times(const cyclic *self, size_t index) {
  const size_t first = index * self->block_rows;
  return points_slice(self->x, first, min_size(self->block_rows, self->n - first));
}

static double *fill_matrix(const context *ctx, const cyclic *self, size_t index, double *matrix) {
  const points x = cyclic_get_block_times(self, index);
  memset(matrix, 0, x.n * x.n * sizeof *matrix);
  kernel_fill_matrix(ctx, self->problem->kernel, x, x, true, matrix, x.n);
  for (size_t i = 0; i < x.n; i++)
    matrix[i + i * x.n] += problem_compute_diagonal(
        self->problem, self->rows[index * self->block_rows + i], matrix[i + i * x.n]);
  return matrix;
}

/* `matrix` holds L if `is_factored` is true; otherwise it holds A_block and is overwritten with
 * L. */
static block whiten_block(const context *ctx, const cyclic *self, size_t index, double *matrix,
                          bool is_factored) {
  const points x = cyclic_get_block_times(self, index);
  const size_t m = x.n, q = self->q, size = self->expansion.size, column_count = q + size;
  block b = {index * self->block_rows,
             m,
             filter_rows(ctx, self, index, x),
             matrix,
             ALLOCATE(ctx, double, column_count *m),
             true};
  if (!is_factored) {
    multiply_matrices(ctx, PLAIN, TRANSPOSED, m, m, size, -1, b.rows.predicted + q * m, m, b.rows.u,
                      m, 1, matrix, m);
    b.is_positive_definite = cholesky_factorize(ctx, m, matrix, m) == STATUS_OK;
  }
  for (size_t i = 0; i < m; i++)
    for (size_t j = 0; j < q; j++)
      b.whitened[j + i * column_count] =
          problem_get_entry(self->problem, self->rows[b.first + i], j) -
          b.rows.predicted[i + j * m];
  transpose_matrix(m, size, b.rows.cross_covariance, m, b.whitened + q, column_count);
  solve_triangular_right(ctx, TRANSPOSED, m, matrix, m, column_count, b.whitened, column_count);
  return b;
}

block cyclic_load_block(const context *ctx, const cyclic *self, size_t index) {
  const size_t matrix_size = cyclic_get_block_matrix_size(self);
  double *matrix = self->factors
                       ? self->factors + index * matrix_size
                       : fill_matrix(ctx, self, index, ALLOCATE(ctx, double, matrix_size));
  return whiten_block(ctx, self, index, matrix, self->factors);
}

/* Prevents rounding errors from accumulating as asymmetry in Delta or N. */
static void symmetrize_boundary(const cyclic *self, double *boundary) {
  const size_t size = self->expansion.size;
  symmetrize_from_lower(size, boundary + self->q * size, size);
}

static void step_forward(const context *ctx, const cyclic *self, const block *b,
                         double *forward_states) {
  const size_t q = self->q, size = self->expansion.size, column_count = q + size;
  double *next = forward_states + cyclic_get_boundary_size(self),
         *transposed = ALLOCATE(ctx, double, column_count *size);
  transpose_matrix(size, column_count, forward_states, size, transposed, column_count);
  span_apply_transition(ctx, &self->expansion, &b->rows.span, BY_VARIANCE, TRANSPOSED, column_count,
                        transposed);
  transpose_matrix(column_count, size, transposed, column_count, next, size);
  span_apply_transition(ctx, &self->expansion, &b->rows.span, BY_VARIANCE, TRANSPOSED, size,
                        next + q * size);
  const double *c = b->whitened + q;
  multiply_matrices(ctx, PLAIN, TRANSPOSED, size, q, b->size, 1, c, column_count, b->whitened,
                    column_count, 1, next, size);
  update_symmetric_rank_k(ctx, PLAIN, size, b->size, 1, c, column_count, 1, next + q * size, size);
  symmetrize_boundary(self, next);
}

/* With at least as many rows per block as states, the cost at the boundaries is a small fraction of
 * the total. A saved fit has longer blocks, and so fewer boundaries to store. */
static bool build_layout(cyclic *self) {
  const gp_problem *problem = self->problem;
  self->memory->release(self->memory, 0);
  if (!expand_kernel(self->memory, problem->kernel, problem->tolerance, problem->max_rank,
                     &self->expansion))
    return false;
  self->expansion.origin = self->x.x[self->n / 2];
  self->block_rows = round_up(max_size((self->store ? 3 : 1) * self->expansion.size, 24), 12);
  self->block_count = ceil_div(self->n, self->block_rows);
  self->backward_states = self->factors = NULL;
  return true;
}

static double *get_boundary_array(const cyclic *self, const char *name) {
  const size_t count = (self->block_count + 1) * cyclic_get_boundary_size(self);
  return self->store ? self->store->doubles(self->store, name, count)
                     : ALLOCATE(self->memory, double, count);
}

typedef struct {
  const cyclic *self;
  size_t first;
  double *matrices;
} batch;

static void fill_batch(const context *ctx, const void *data, size_t i) {
  const batch *job = data;
  fill_matrix(ctx, job->self, job->first + i,
              job->matrices + i * cyclic_get_block_matrix_size(job->self));
}

/* Kernel evaluation takes half of the time and is independent between blocks, so each batch of
 * matrices is filled in parallel first. */
static status cyclic_factor(const context *parallel_ctx, void *state, bool same_kernel,
                            gp_whitened *out) {
  (void)same_kernel;
  cyclic *self = state;
  const context serial_ctx = with_single_thread(parallel_ctx), *ctx = &serial_ctx;
  if (!build_layout(self))
    return STATUS_PRECISION;
  const size_t q = self->q, matrix_size = cyclic_get_block_matrix_size(self),
               count = self->block_count, batch_size = cyclic_get_batch_size(self);
  batch job = {self, 0,
               ALLOCATE(self->memory, double, (self->store ? batch_size : count) * matrix_size)};
  self->factors = self->store ? NULL : job.matrices;
  self->forward_states =
      memset(get_boundary_array(self, "past"), 0, cyclic_get_boundary_size(self) * sizeof(double));
  memset(out->gram, 0, q * q * sizeof(double));
  out->log_determinant = 0;
  const size_t mark = ctx->mark(ctx);
  for (size_t index = 0; index < count; index++) {
    if (index % batch_size == 0) {
      job.first = index,
      job.matrices = self->factors ? self->factors + index * matrix_size : job.matrices;
      parallel_run_steps(parallel_ctx, min_size(batch_size, count - index),
                         cyclic_estimate_block_cost(self), fill_batch, &job);
    }
    const block b =
        whiten_block(ctx, self, index, job.matrices + index % batch_size * matrix_size, false);
    out->log_determinant +=
        b.is_positive_definite ? cholesky_compute_log_determinant(b.size, b.factor, b.size) : NAN;
    update_symmetric_rank_k(ctx, PLAIN, q, b.size, 1, b.whitened, q + self->expansion.size, 1,
                            out->gram, q);
    step_forward(ctx, self, &b, self->forward_states + index * cyclic_get_boundary_size(self));
    ctx->release(ctx, mark);
    ctx->poll();
  }
  return isfinite(out->log_determinant) ? STATUS_OK : STATUS_NOT_POSITIVE_DEFINITE;
}

smoothed_block smooth_block(const context *ctx, const cyclic *self, const block *b,
                            const double *end_state) {
  const size_t m = b->size, q = self->q, size = self->expansion.size, column_count = q + size;
  const smoothed_block s = {
      copy_doubles(ctx, m * size, b->rows.u), create_identity_rows(ctx, size, size),
      ALLOCATE(ctx, double, size *column_count), ALLOCATE(ctx, double, m *column_count),
      ALLOCATE(ctx, double, m *column_count)};
  double *transposed = ALLOCATE(ctx, double, size *m);
  transpose_matrix(m, size, s.whitened_u, m, transposed, size);
  solve_triangular_right(ctx, TRANSPOSED, m, b->factor, m, size, transposed, size);
  transpose_matrix(size, m, transposed, size, s.whitened_u, m);
  span_apply_transition(ctx, &self->expansion, &b->rows.span, BY_VARIANCE, TRANSPOSED, size,
                        s.transition);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, size, size, m, -1, transposed, size, b->whitened + q,
                    column_count, 1, s.transition, size);
  multiply_matrices(ctx, PLAIN, PLAIN, size, column_count, size, 1, s.transition, size, end_state,
                    size, 0, s.propagated, size);
  transpose_matrix(column_count, m, b->whitened, column_count, s.errors, m);
  multiply_matrices(ctx, PLAIN, PLAIN, m, column_count, size, 1, s.errors + q * m, m, end_state,
                    size, 0, s.projected, m);
  add_multiple(ctx->isa, m * q, -1, s.projected, s.errors);
  return s;
}

/* r = W'e' + Lambda'r and N = W'W + Lambda'N Lambda. */
void cyclic_step_backward(const context *ctx, const cyclic *self, const block *b,
                          const smoothed_block *s, double *start_state) {
  const size_t m = b->size, q = self->q, size = self->expansion.size;
  double *transposed = ALLOCATE(ctx, double, size *m), *information = start_state + q * size;
  transpose_matrix(m, size, s->whitened_u, m, transposed, size);
  memcpy(start_state, s->propagated, size * q * sizeof *start_state);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, size, q, m, 1, transposed, size, b->whitened, q + size,
                    1, start_state, size);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, size, size, size, 1, s->propagated + q * size, size,
                    s->transition, size, 0, information, size);
  update_symmetric_rank_k(ctx, PLAIN, size, m, 1, transposed, size, 1, information, size);
  symmetrize_boundary(self, start_state);
}

/* L^-T (I + C'N C) L^-1 */
double *cyclic_compute_inverse_block(const context *ctx, const cyclic *self, const block *b,
                                     const smoothed_block *s) {
  const size_t m = b->size, q = self->q, size = self->expansion.size;
  double *inner = create_identity_rows(ctx, m, m);
  multiply_matrices(ctx, PLAIN, PLAIN, m, m, size, 1, s->projected + q * m, m, b->whitened + q,
                    q + size, 1, inner, m);
  solve_triangular_right(ctx, PLAIN, m, b->factor, m, m, inner, m);
  solve_triangular_left(ctx, TRANSPOSED, m, b->factor, m, m, inner, m);
  return inner;
}

void cyclic_run_backward_pass(const context *parallel_ctx, cyclic *self) {
  const context serial_ctx = with_single_thread(parallel_ctx), *ctx = &serial_ctx;
  const size_t boundary_length = cyclic_get_boundary_size(self), mark = ctx->mark(ctx);
  self->backward_states = get_boundary_array(self, "future");
  memset(self->backward_states + self->block_count * boundary_length, 0,
         boundary_length * sizeof(double));
  for (size_t index = self->block_count; index-- > 0;) {
    const block b = cyclic_load_block(ctx, self, index);
    const smoothed_block s =
        smooth_block(ctx, self, &b, self->backward_states + (index + 1) * boundary_length);
    cyclic_step_backward(ctx, self, &b, &s, self->backward_states + index * boundary_length);
    ctx->release(ctx, mark);
    ctx->poll();
  }
}

static void cyclic_save(const context *ctx, void *state, gp_accuracy *out) {
  (void)out;
  cyclic *self = state;
  *self->store->indices(self->store, "states", 1, self->problem->max_rank + 1) =
      (int)self->expansion.size;
  cyclic_run_backward_pass(ctx, self);
}

static void *cyclic_load(const context *ctx, const gp_problem *problem, const store *s) {
  cyclic *self = cyclic_open(ctx, problem, s);
  if (!build_layout(self)) /* the invalid length makes the store raise an error */
    s->doubles(s, "past", SIZE_MAX);
  self->forward_states = get_boundary_array(self, "past"),
  self->backward_states = get_boundary_array(self, "future");
  return self;
}

/* In the worst case each row is in a different block. */
static double cyclic_estimate_row_cost(const void *self) {
  return cyclic_estimate_block_cost(self);
}

const gp_solver cyclic_solver = {.name = "cyclic",
                                 .accepts = cyclic_accepts,
                                 .open = cyclic_open,
                                 .factor = cyclic_factor,
                                 .save = cyclic_save,
                                 .load = cyclic_load,
                                 .solve = cyclic_solve,
                                 .condition = cyclic_condition,
                                 .row_cost = cyclic_estimate_row_cost,
                                 .gradient = cyclic_compute_gradient,
                                 .lacks_derivative_gradient = true};
