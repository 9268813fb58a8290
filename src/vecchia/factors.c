#include "vecchia/factors.h"

#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "base/parallel.h"
#include "kernel/matrix.h"

double vecchia_estimate_factor_cost(const vecchia *self, size_t size) {
  return (double)(size * size) * (self->problem->kernel->cost + 0.015 * (double)size);
}

/* Completes the Cholesky factor, given its first `factored_count` rows (knot_count or 0). */
static void complete_cholesky(const context *ctx, const gp_problem *problem, gaussian_factor *l,
                              size_t factored_count) {
  const size_t size = l->size, remaining_count = size - factored_count;
  double *cross_block = l->factor + factored_count,
         *trailing_block = cross_block + factored_count * size;
  l->x = points_select(ctx, problem->x, l->rows, size);
  const points added = points_slice(l->x, factored_count, remaining_count);
  kernel_fill_matrix(ctx, l->knot_kernel, added, points_slice(l->x, 0, factored_count), false,
                     cross_block, size);
  kernel_fill_matrix(ctx, factored_count < l->knot_count ? l->knot_kernel : l->row_kernel, added,
                     added, true, trailing_block, size);
  for (size_t i = factored_count; i < size; i++) {
    double *prior = l->factor + i + i * size;
    *prior += i < l->knot_count ? KNOT_NOISE * *prior
                                : problem_compute_diagonal(problem, l->rows[i], *prior);
  }
  solve_triangular_right(ctx, TRANSPOSED, factored_count, l->factor, size, remaining_count,
                         cross_block, size);
  update_symmetric_rank_k(ctx, PLAIN, remaining_count, factored_count, -1, cross_block, size, 1,
                          trailing_block, size);
  l->is_positive_definite &=
      cholesky_factorize(ctx, remaining_count, trailing_block, size) == STATUS_OK;
}

static gaussian_factor allocate_factor(const context *ctx, const gp_problem *problem,
                                       const kernel *knot_kernel, size_t knot_count, size_t size) {
  return (gaussian_factor){size,
                           knot_count,
                           .rows = ALLOCATE(ctx, size_t, size),
                           .row_kernel = problem->kernel,
                           .knot_kernel = knot_kernel,
                           .factor = ALLOCATE(ctx, double, size *size),
                           .is_positive_definite = true};
}

gaussian_factor vecchia_build_row_factor(const context *ctx, const gp_problem *problem,
                                         const size_t *rows, size_t count) {
  gaussian_factor l = allocate_factor(ctx, problem, problem->kernel, 0, count);
  memcpy(l.rows, rows, count * sizeof *rows);
  complete_cholesky(ctx, problem, &l, 0);
  return l;
}

gaussian_factor vecchia_build_clique_factor(const context *ctx, const vecchia *self,
                                            const clique *c) {
  gaussian_factor l =
      allocate_factor(ctx, self->problem, self->knot_kernel, c->size - self->q, c->size - self->q);
  for (size_t i = 0; i < l.size; i++)
    l.rows[i] = (size_t)self->knot_rows[c->variables[self->q + i] - self->q];
  complete_cholesky(ctx, self->problem, &l, 0);
  return l;
}

gaussian_factor vecchia_build_block_factor(const context *ctx, const vecchia *self,
                                           const gaussian_factor *knot_factor,
                                           const size_t *positions, size_t count, size_t index) {
  const cell block = self->partition.cells[index];
  const size_t knot_count = knot_factor->size;
  gaussian_factor l = allocate_factor(ctx, self->problem, self->knot_kernel, knot_count,
                                      knot_count + count + block.count);
  l.cell = index;
  memcpy(l.rows, knot_factor->rows, knot_count * sizeof *l.rows);
  for (size_t i = 0; i < count + block.count; i++)
    l.rows[knot_count + i] =
        (size_t)self->partition.embedding.order[i < count ? positions[i] : block.first + i - count];
  copy_lower_triangle(knot_count, knot_factor->factor, knot_count, l.factor, l.size);
  complete_cholesky(ctx, self->problem, &l, knot_count);
  return l;
}

/* A shell of a given width contains more rows in higher dimensions. */
size_t vecchia_count_region_neighbours(const vecchia *self) {
  return min_size(min_size(self->problem->x.d + 1, 4) * self->neighbour_count, self->n);
}

gaussian_factor vecchia_build_region_factor(const context *ctx, const vecchia *self,
                                            const gaussian_factor *knot_factor, size_t index) {
  const partition *p = &self->partition;
  const cell block = p->cells[index];
  const size_t max_count = vecchia_count_region_neighbours(self);
  size_t *conditioning_set = ALLOCATE(ctx, size_t, max_count);
  const size_t count =
      partition_find_nearest(ctx, p, partition_get_box(p, index),
                             (search_filter){block.first, block.first + block.count, NULL, 0},
                             max_count, conditioning_set);
  return vecchia_build_block_factor(ctx, self, knot_factor, conditioning_set, count, index);
}

vecchia vecchia_with_query_kernel(const context *ctx, const vecchia *self, const kernel *k) {
  vecchia copy = *self;
  copy.query_kernel = k,
  copy.query_knot_kernel = kernel_exclude_terms(ctx, k, self->excluded_terms);
  return copy;
}

double *vecchia_compute_cross_covariance(const context *ctx, const vecchia *self,
                                         const gaussian_factor *l, points x) {
  double *cross = ALLOCATE(ctx, double, x.n * l->size);
  kernel_fill_matrix(ctx, self->query_knot_kernel, x, points_slice(l->x, 0, l->knot_count), false,
                     cross, x.n);
  kernel_fill_matrix(ctx, self->query_kernel, x,
                     points_slice(l->x, l->knot_count, l->size - l->knot_count), false,
                     cross + x.n * l->knot_count, x.n);
  return cross;
}

double *vecchia_gather_values(const context *ctx, const vecchia *self, const clique *c,
                              const gaussian_factor *l) {
  const size_t q = self->q;
  double *values = ALLOCATE(ctx, double, q * l->size);
  for (size_t i = 0; i < l->size; i++)
    for (size_t j = 0; j < q; j++)
      values[j + i * q] = i < l->knot_count ? self->means[j + c->variables[q + i] * q]
                                            : problem_get_entry(self->problem, l->rows[i], j);
  return values;
}

double *vecchia_compute_whitener(const context *ctx, const gaussian_factor *l, size_t count) {
  double *rows = create_identity_rows(ctx, count, l->size);
  solve_triangular_right(ctx, PLAIN, l->size, l->factor, l->size, count, rows, count);
  return rows;
}

void vecchia_compute_kriging_weights(const context *ctx, const gaussian_factor *l, size_t count,
                                     double *cross, double *variance, double *covariance) {
  solve_triangular_right(ctx, TRANSPOSED, l->size, l->factor, l->size, count, cross, count);
  for (size_t j = 0; variance && j < l->size; j++)
    add_products(ctx->isa, count, -1, cross + j * count, cross + j * count, variance);
  if (covariance)
    update_symmetric_rank_k(ctx, PLAIN, count, l->size, -1, cross, count, 1, covariance, count);
  solve_triangular_right(ctx, PLAIN, l->size, l->factor, l->size, count, cross, count);
}

/* Each stripe processes every stripe_count-th block of a batch and has separate sums, so the result
 * does not depend on thread scheduling. */
typedef struct {
  const block_reduction *b;
  const size_t *blocks;
  size_t count, stripe_count;
  double *sums;
} block_batch;

static void process_stripe(const context *ctx, const void *data, size_t stripe) {
  const block_batch *batch = data;
  const block_reduction *b = batch->b;
  const size_t mark = ctx->mark(ctx);
  for (size_t i = stripe; i < batch->count; i += batch->stripe_count) {
    const size_t index = batch->blocks[i], *conditioning_set = b->self->conditioning_sets[index];
    const gaussian_factor l = vecchia_build_block_factor(
        ctx, b->self, b->knot_factor, conditioning_set + 1, *conditioning_set, index);
    b->callback(ctx, b->job, &l, b->self->partition.cells[index].count,
                batch->sums + stripe * b->sum_count);
    ctx->release(ctx, mark);
  }
}

void vecchia_sum_over_blocks(const context *ctx, const block_reduction *b, double *sums) {
  const vecchia *self = b->self;
  const size_t mark = ctx->mark(ctx);
  const size_t count = partition_list_cells(&self->partition, b->c->cell, self->block_rows, NULL);
  const size_t stripe_count = min_size(count, (size_t)ctx->threads);
  size_t *blocks = ALLOCATE(ctx, size_t, count);
  partition_list_cells(&self->partition, b->c->cell, self->block_rows, blocks);
  const double cost = vecchia_estimate_factor_cost(
      self, b->knot_factor->size + self->neighbour_count + self->block_rows);
  const size_t blocks_per_stripe = (size_t)(3e7 / cost) + 1;
  block_batch batch = {b, blocks, 0, stripe_count,
                       allocate_zeros(ctx, stripe_count * b->sum_count)};
  for (; batch.blocks < blocks + count; batch.blocks += batch.count) {
    batch.count =
        min_size(stripe_count * blocks_per_stripe, (size_t)(blocks + count - batch.blocks));
    parallel_run_steps(ctx, stripe_count, cost * (double)ceil_div(batch.count, stripe_count),
                       process_stripe, &batch);
  }
  for (size_t stripe = 0; stripe < stripe_count; stripe++)
    add_multiple(ctx->isa, b->sum_count, 1, batch.sums + stripe * b->sum_count, sums);
  ctx->release(ctx, mark);
}
