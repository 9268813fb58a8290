#include "vecchia/inverse.h"

#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "vecchia/factors.h"

typedef struct {
  const vecchia *self;
  double **contributions; /* per block cell: (conditioning set + block rows) by (q + 1) */
  const clique *c;
  const double *covariance;
} inversion;

static void
accumulate_factor(const context *ctx, const void *data, const gaussian_factor *l,
                  size_t target_count,
                  double *sums) { /* NOLINT(readability-non-const-parameter): a callback */
  (void)sums;
  const inversion *job = data;
  const size_t q = job->self->q, knot_count = l->knot_count, row_count = l->size - knot_count;
  const double *whitener = vecchia_compute_whitener(ctx, l, target_count);
  double *contribution = job->contributions[l->cell],
         *row_whitener_transposed = ALLOCATE(ctx, double, row_count *target_count);
  double *residuals = ALLOCATE(ctx, double, target_count *q),
         *resolution = create_identity_rows(ctx, target_count, target_count);
  double *product = ALLOCATE(ctx, double, target_count *max_size(knot_count, row_count));
  transpose_matrix(target_count, row_count, whitener + knot_count * target_count, target_count,
                   row_whitener_transposed, row_count);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, target_count, q, l->size, 1, whitener, target_count,
                    vecchia_gather_values(ctx, job->self, job->c, l), q, 0, residuals,
                    target_count);
  multiply_matrices(ctx, PLAIN, PLAIN, row_count, q, target_count, 1, row_whitener_transposed,
                    row_count, residuals, target_count, 0, contribution, row_count);

  multiply_matrices(ctx, PLAIN, PLAIN, target_count, knot_count, knot_count, 1, whitener,
                    target_count, job->covariance, knot_count, 0, product, target_count);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, target_count, target_count, knot_count, -1, product,
                    target_count, whitener, target_count, 1, resolution, target_count);
  multiply_matrices(ctx, PLAIN, PLAIN, row_count, target_count, target_count, 1,
                    row_whitener_transposed, row_count, resolution, target_count, 0, product,
                    row_count);
  for (size_t j = 0; j < target_count; j++)
    add_products(ctx->isa, row_count, 1, row_whitener_transposed + j * row_count,
                 product + j * row_count, contribution + q * row_count);
}

static void accumulate_clique(const context *ctx, const void *data, const clique *c,
                              const double *covariance) {
  inversion job = *(const inversion *)data;
  if (c->child)
    return;
  job.c = c, job.covariance = covariance;
  const gaussian_factor knot_factor = vecchia_build_clique_factor(ctx, job.self, c);
  vecchia_sum_over_blocks(
      ctx, &(block_reduction){job.self, c, &knot_factor, accumulate_factor, &job, 0}, NULL);
}

void vecchia_solve_approximate(const context *ctx, void *state, double *weights, double *diagonal) {
  const vecchia *self = state;
  const partition *p = &self->partition;
  const size_t n = self->n, q = self->q, mark = ctx->mark(ctx);
  size_t *blocks = ALLOCATE(ctx, size_t, p->cell_count);
  const size_t block_count = partition_list_cells(p, 0, self->block_rows, blocks);
  const inversion job = {self, ALLOCATE(ctx, double *, p->cell_count), NULL, NULL};
  double *buffer = allocate_zeros(ctx, (n + block_count * self->neighbour_count) * (q + 1));
  for (const size_t *index = blocks; index < blocks + block_count; index++) {
    job.contributions[*index] = buffer;
    buffer += (*self->conditioning_sets[*index] + p->cells[*index].count) * (q + 1);
  }
  cliques_visit(ctx, &self->tree, &(clique_callbacks){&job, 0.5, NULL, accumulate_clique, false},
                NULL);

  memset(weights, 0, n * q * sizeof *weights);
  memset(diagonal, 0, n * sizeof *diagonal);
  for (const size_t *index = blocks; index < blocks + block_count; index++) {
    const cell block = p->cells[*index];
    const size_t *conditioning_set = self->conditioning_sets[*index],
                 row_count = *conditioning_set + block.count;
    for (size_t i = 0; i < row_count; i++) {
      const size_t row =
          (size_t)p->embedding.order[i < *conditioning_set ? conditioning_set[i + 1]
                                                           : block.first + i - *conditioning_set];
      for (size_t j = 0; j < q; j++)
        weights[row + j * n] += job.contributions[*index][i + j * row_count];
      diagonal[row] += job.contributions[*index][i + q * row_count];
    }
  }
  ctx->release(ctx, mark);
}
