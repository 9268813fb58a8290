/* Given both filters' states at its boundaries, each block predicts its time range independently.
 * For a new row, let z be its covariance with the block's whitened innovations, and c its
 * `cross_covariance` conditional on them. Its mean is U a + z e' + c r, and its prior variance is
 * reduced by U Delta U' + z z' + c N c'. */
#include <string.h>

#include "base/dot.h"
#include "base/parallel.h"
#include "base/sort.h"
#include "cyclic/cyclic.h"
#include "kernel/matrix.h"

enum { POINTS_PER_BATCH = 96 };

typedef struct {
  const cyclic *self;
  double *weights, *diagonal;
} solution;

static const double *get_backward_state_after(const cyclic *self, size_t index) {
  return self->backward_states + (index + 1) * cyclic_get_boundary_size(self);
}

static void solve_block(const context *ctx, const void *data, size_t index) {
  const solution *job = data;
  const cyclic *self = job->self;
  const block b = cyclic_load_block(ctx, self, index);
  const smoothed_block s = smooth_block(ctx, self, &b, get_backward_state_after(self, index));
  const double *inverse = job->diagonal ? cyclic_compute_inverse_block(ctx, self, &b, &s) : NULL;
  solve_triangular_left(ctx, TRANSPOSED, b.size, b.factor, b.size, self->q, s.errors, b.size);
  for (size_t i = 0; i < b.size; i++) {
    const size_t row = self->rows[b.first + i];
    for (size_t j = 0; j < self->q; j++)
      job->weights[row + j * self->n] = s.errors[i + j * b.size];
    if (inverse)
      job->diagonal[row] = inverse[i + i * b.size];
  }
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the steps write to both. */
void cyclic_solve(const context *ctx, void *state, double *weights, double *diagonal) {
  cyclic *self = state;
  if (!self->backward_states)
    cyclic_run_backward_pass(ctx, self);
  parallel_run_steps(ctx, self->block_count, 3 * cyclic_estimate_block_cost(self), solve_block,
                     &(solution){self, weights, diagonal});
}

typedef struct {
  const cyclic *self, *query_model; /* `query_model` has the harmonics of `rows->kernel` */
  const gp_conditional *rows;
  size_t *order;           /* indices of the new rows in time order */
  size_t *starts;          /* per block: the offset into `order` */
  size_t *blocks;          /* indices of the blocks that contain new rows */
  double *propagated_rows; /* covariance only: c of the preceding rows, at this block */
} query;

/* `rows.cross_covariance` holds c, and `projected` is c [r N]. */
typedef struct {
  filtered_rows rows;
  double *z, *projected;
} conditioned_rows;

static conditioned_rows condition_rows(const context *ctx, const query *job, size_t index,
                                       const block *b, size_t first, size_t m) {
  const cyclic *self = job->self;
  const gp_conditional *out = job->rows;
  const size_t q = self->q, size = self->expansion.size, column_count = q + size,
               *order = job->order + first;
  const points x = points_select(ctx, out->x, order, m);
  const conditioned_rows c = {filter_rows(ctx, job->query_model, index, x),
                              ALLOCATE(ctx, double, m * b->size),
                              ALLOCATE(ctx, double, m *column_count)};
  double *predicted = c.rows.predicted, *variance = ALLOCATE(ctx, double, m);
  kernel_fill_matrix(ctx, out->kernel, x, b->rows.span.x, false, c.z, m);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, m, b->size, size, -1, predicted + q * m, m, b->rows.u,
                    b->size, 1, c.z, m);
  solve_triangular_right(ctx, TRANSPOSED, b->size, b->factor, b->size, m, c.z, m);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, m, q, b->size, 1, c.z, m, b->whitened, column_count, 1,
                    predicted, m);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, m, size, b->size, -1, c.z, m, b->whitened + q,
                    column_count, 1, c.rows.cross_covariance, m);
  multiply_matrices(ctx, PLAIN, PLAIN, m, column_count, size, 1, c.rows.cross_covariance, m,
                    get_backward_state_after(self, index), size, 0, c.projected, m);

  kernel_compute_diagonal(ctx, out->kernel, x, variance);
  for (size_t j = 0; j < size; j++) {
    add_products(ctx->isa, m, -1, predicted + (q + j) * m, c.rows.u + j * m, variance);
    add_products(ctx->isa, m, -1, c.projected + (q + j) * m, c.rows.cross_covariance + j * m,
                 variance);
  }
  for (size_t j = 0; j < b->size; j++)
    add_products(ctx->isa, m, -1, c.z + j * m, c.z + j * m, variance);
  for (size_t i = 0; i < m; i++) {
    for (size_t j = 0; j < q; j++)
      out->unexplained[order[i] + j * out->x.n] -= predicted[i + j * m] + c.projected[i + j * m];
    if (out->variance)
      out->variance[order[i]] = variance[i];
  }
  return c;
}

static void predict_block(const context *ctx, const void *data, size_t task_index) {
  const query *job = data;
  const size_t index = job->blocks[task_index], end = job->starts[index + 1];
  const block b = cyclic_load_block(ctx, job->self, index);
  const size_t mark = ctx->mark(ctx);
  for (size_t first = job->starts[index]; first < end; first += POINTS_PER_BATCH) {
    condition_rows(ctx, job, index, &b, first, min_size(POINTS_PER_BATCH, end - first));
    ctx->release(ctx, mark);
    ctx->poll();
  }
}

/* A row's covariance with the rows of preceding blocks is (U - z W - c N Lambda) times their
 * propagated c. */
static void add_covariances(const context *ctx, const query *job, size_t index) {
  const cyclic *self = job->self;
  const size_t q = self->q, size = self->expansion.size, total_rows = job->rows->x.n;
  const size_t first = job->starts[index], m = job->starts[index + 1] - first;
  const block b = cyclic_load_block(ctx, self, index);
  const smoothed_block s = smooth_block(ctx, self, &b, get_backward_state_after(self, index));
  const conditioned_rows c = condition_rows(ctx, job, index, &b, first, m);
  double *strip = ALLOCATE(ctx, double, m *(first + m)), *diagonal_block = strip + m * first,
         *u = c.rows.u;
  kernel_fill_matrix(ctx, job->rows->kernel, c.rows.span.x, c.rows.span.x, false, diagonal_block,
                     m);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, m, m, size, -1, c.rows.predicted + q * m, m, u, m, 1,
                    diagonal_block, m);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, m, m, size, -1, c.projected + q * m, m,
                    c.rows.cross_covariance, m, 1, diagonal_block, m);
  update_symmetric_rank_k(ctx, PLAIN, m, b.size, -1, c.z, m, 1, diagonal_block, m);
  multiply_matrices(ctx, PLAIN, PLAIN, m, size, b.size, -1, c.z, m, s.whitened_u, b.size, 1, u, m);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, m, size, size, -1, c.projected + q * m, m, s.transition,
                    size, 1, u, m);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, m, first, size, 1, u, m, job->propagated_rows,
                    total_rows, 0, strip, m);
  for (size_t j = 0; j < first + m; j++)
    for (size_t i = max_size(first, j); i < first + m; i++) {
      const size_t row = job->order[i], column = job->order[j];
      job->rows->covariance[max_size(row, column) + min_size(row, column) * total_rows] =
          strip[i - first + j * m];
    }

  double *previous_rows = ALLOCATE(ctx, double, first *size);
  copy_rows(first, size, job->propagated_rows, total_rows, NULL, previous_rows);
  multiply_matrices(ctx, PLAIN, PLAIN, first, size, size, 1, previous_rows, first, s.transition,
                    size, 0, job->propagated_rows, total_rows);
  for (size_t j = 0; j < size; j++)
    memcpy(job->propagated_rows + first + j * total_rows, c.rows.cross_covariance + j * m,
           m * sizeof(double));
}

void cyclic_condition(const context *ctx, void *state, const gp_conditional *rows) {
  const cyclic *self = state;
  const size_t m = rows->x.n, block_count = self->block_count;
  cyclic query_model = *self;
  expand_kernel(ctx, rows->kernel, self->problem->tolerance, self->expansion.size,
                &query_model.expansion);
  query_model.expansion.origin = self->expansion.origin;
  query job = {self,
               &query_model,
               rows,
               compute_sort_order(ctx, m, rows->x.x),
               ALLOCATE(ctx, size_t, block_count + 1),
               ALLOCATE(ctx, size_t, block_count),
               NULL};
  size_t count = 0, next = 0;
  for (size_t index = 0; index < block_count; index++) {
    job.starts[index] = next;
    while (next < m && (index + 1 == block_count ||
                        rows->x.x[job.order[next]] < self->x.x[(index + 1) * self->block_rows]))
      next++;
    if (next > job.starts[index])
      job.blocks[count++] = index;
  }
  job.starts[block_count] = m;
  conditional_init_unexplained(self->problem, rows);
  if (!rows->covariance) {
    parallel_run_steps(ctx, count,
                       cyclic_estimate_block_cost(self) *
                           (1 + (double)m / (double)(count * self->block_rows)),
                       predict_block, &job);
    return;
  }
  job.propagated_rows = allocate_zeros(ctx, m * self->expansion.size);
  const size_t mark = ctx->mark(ctx);
  const context serial_ctx = with_single_thread(ctx);
  for (size_t index = job.blocks[0]; index <= job.blocks[count - 1]; index++) {
    add_covariances(&serial_ctx, &job, index);
    ctx->release(ctx, mark);
    ctx->poll();
  }
}
