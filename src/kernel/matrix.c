#include "kernel/matrix.h"

#include <math.h>
#include <string.h>

#include "base/parallel.h"

/* Columns are processed in panels, between which the host is polled and custom leaves are
 * evaluated. Within a panel, groups of columns are assigned to lanes round-robin, and the columns
 * of a group reuse each block of rows in cache. */
enum { COLUMN_GROUP_SIZE = 16, ROW_BLOCK_SIZE = 8 * STRIP_LENGTH, CUSTOM_PANEL_VALUES = 1 << 18 };
static const double PANEL_COST = 2e7;

typedef struct {
  const matrix_traversal *traversal;
  evaluator *evaluators;
  const double *const *custom;
  size_t lane_count, first_row, first_column, end_column;
} panel;

/* The number of consecutive rows from `first`, at most `max_count`, with equal derivative
 * orders. */
static size_t count_equal_order_rows(points x, size_t first, size_t max_count) {
  for (size_t j = 0; x.orders && j < x.d; j++) {
    const int *orders = x.orders + j * x.stride + first;
    for (size_t i = 1; i < max_count; i++)
      if (orders[i] != orders[0])
        max_count = i;
  }
  return max_count;
}

static void traverse_column(const panel *job, size_t lane, size_t column, size_t first,
                            size_t end) {
  const matrix_traversal *traversal = job->traversal;
  const points x = traversal->rows, y = traversal->columns;
  evaluator *m = job->evaluators + lane;
  const size_t custom_start = (column - job->first_column) * (x.n - job->first_row);
  while (first < end) {
    const size_t count = count_equal_order_rows(x, first, min_size(STRIP_LENGTH, end - first));
    const pairs p = {count,    x.x + first, y.x + column, x.stride,
                     y.stride, true,        job->custom,  custom_start + first - job->first_row};
    const derivative requested = get_pair_derivative(x, first, y, column);
    kernel_evaluate(m, &p, &requested, traversal->gradient);
    traversal->visit(traversal->job, &(strip){first, count, column, m->value, m->gradient, lane});
    first += count;
  }
}

static void traverse_lane(const void *data, size_t lane, size_t thread) {
  (void)thread;
  const panel *job = data;
  const size_t n = job->traversal->rows.n;
  for (size_t group = job->first_column + lane * COLUMN_GROUP_SIZE; group < job->end_column;
       group += job->lane_count * COLUMN_GROUP_SIZE)
    for (size_t row = 0; row < n; row += ROW_BLOCK_SIZE)
      for (size_t column = group; column < min_size(group + COLUMN_GROUP_SIZE, job->end_column);
           column++)
        traverse_column(job, lane, column, job->traversal->lower ? max_size(row, column) : row,
                        min_size(n, row + ROW_BLOCK_SIZE));
}

/* Per node, a custom leaf's matrix for these rows and columns. */
static double **evaluate_custom_leaves(const context *ctx, const kernel *k, points rows,
                                       points columns) {
  double **values = ALLOCATE(ctx, double *, k->node_count);
  for (size_t i = 0; i < k->node_count; i++) {
    values[i] = NULL;
    if (k->nodes[i].kind == NODE_LEAF && k->nodes[i].family->form == FORM_CUSTOM) {
      values[i] = allocate_zeros(ctx, rows.n * columns.n + MAX_LANES);
      k->evaluate_custom(k->nodes + i, rows, columns, values[i]);
    }
  }
  return values;
}

void kernel_traverse_matrix(const context *ctx, const kernel *k,
                            const matrix_traversal *traversal) {
  const size_t n = traversal->rows.n, lane_count = (size_t)ctx->threads;
  if (n == 0)
    return;
  const size_t mark = ctx->mark(ctx);
  const double partial_cost =
      traversal->gradient ? k->cost + 0.3 * (double)kernel_get_gradient_size(k) : 0;
  const double column_cost = 50 + (double)n * (k->cost + partial_cost + 0.3);
  const size_t panel_width =
      k->custom_count
          ? ceil_div(CUSTOM_PANEL_VALUES, n)
          : round_up((size_t)(PANEL_COST / column_cost) + 1, COLUMN_GROUP_SIZE) * lane_count;
  panel job = {.traversal = traversal,
               .evaluators = evaluators_create_double(ctx, k),
               .lane_count = lane_count};
  for (; job.first_column < traversal->columns.n; job.first_column += panel_width) {
    const size_t panel_mark = ctx->mark(ctx);
    const size_t count = min_size(panel_width, traversal->columns.n - job.first_column);
    if (job.first_column > 0)
      ctx->poll();
    job.end_column = job.first_column + count;
    job.first_row = traversal->lower ? job.first_column : 0;
    if (k->custom_count)
      job.custom = (const double *const *)evaluate_custom_leaves(
          ctx, k, points_slice(traversal->rows, job.first_row, n - job.first_row),
          points_slice(traversal->columns, job.first_column, count));
    const size_t active_lane_count = min_size(lane_count, ceil_div(count, COLUMN_GROUP_SIZE));
    const double cost = column_cost * (double)count * (traversal->lower ? 0.5 : 1);
    parallel_for(ctx, active_lane_count, cost / (double)active_lane_count, traverse_lane, &job);
    ctx->release(ctx, panel_mark);
  }
  ctx->release(ctx, mark);
}

typedef struct {
  double *out;
  size_t leading_dimension;
} destination;

static void copy_strip(const void *job, const strip *s) {
  const destination *target = job;
  memcpy(target->out + s->first + s->column * target->leading_dimension, s->values,
         s->count * sizeof(double));
}

void kernel_fill_matrix(const context *ctx, const kernel *k, points rows, points columns,
                        bool lower, double *out, size_t leading_dimension) {
  destination target = {.leading_dimension = leading_dimension};
  target.out = out;
  kernel_traverse_matrix(ctx, k,
                         &(matrix_traversal){rows, columns, lower, false, copy_strip, &target});
}

void kernel_compute_diagonal(const context *ctx, const kernel *k, points x, double *out) {
  const size_t mark = ctx->mark(ctx);
  evaluator *m = evaluators_create_double(ctx, k);
  for (size_t first = 0, count = 0; first < x.n; first += count) {
    const size_t strip_mark = ctx->mark(ctx);
    count = count_equal_order_rows(x, first, min_size(STRIP_LENGTH, x.n - first));
    const points strip_points = points_slice(x, first, count);
    double **custom =
        k->custom_count ? evaluate_custom_leaves(ctx, k, strip_points, strip_points) : NULL;
    for (size_t node = 0; custom && node < k->node_count; node++)
      for (size_t i = 0; custom[node] && i < count; i++)
        custom[node][i] = custom[node][i * (count + 1)];

    const pairs p = {count,
                     strip_points.x,
                     strip_points.x,
                     x.stride,
                     x.stride,
                     false,
                     (const double *const *)custom,
                     0};
    const derivative requested = get_pair_derivative(x, first, x, first);
    kernel_evaluate(m, &p, &requested, false);
    memcpy(out + first, m->value, count * sizeof *out);
    ctx->release(ctx, strip_mark);
  }
  ctx->release(ctx, mark);
}
