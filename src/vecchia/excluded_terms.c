#include "vecchia/excluded_terms.h"

#include <string.h>

#include "kernel/matrix.h"

static void add_correlations(const void *job, const strip *s) {
  double *const *arrays = job; /* the rows' prior variances, and a sum per column */
  for (size_t i = 0; i < s->count; i++)
    arrays[1][s->column] +=
        arrays[0][s->first + i] > 0 ? fabs(s->values[i]) / sqrt(arrays[0][s->first + i]) : 0;
}

/* Effective number of rows correlated with a row: the sum of its absolute correlations, averaged
 * over PROBE_COUNT rows. */
static double estimate_correlated_row_count(const context *ctx, const vecchia *self,
                                            const kernel *k) {
  enum { PROBE_COUNT = 16 };
  const points x = self->problem->x;
  const size_t mark = ctx->mark(ctx);
  size_t rows[PROBE_COUNT];
  for (size_t i = 0; i < PROBE_COUNT; i++)
    rows[i] = (size_t)self->partition.embedding
                  .order[cell_sample_position(self->partition.cells[0], i, PROBE_COUNT)];
  double *prior = ALLOCATE(ctx, double, x.n), *sums = allocate_zeros(ctx, PROBE_COUNT), mean = 0;
  kernel_compute_diagonal(ctx, k, x, prior);
  kernel_traverse_matrix(ctx, k,
                         &(matrix_traversal){x, points_select(ctx, x, rows, PROBE_COUNT), false,
                                             false, add_correlations, (double *[]){prior, sums}});
  for (size_t i = 0; i < PROBE_COUNT; i++)
    mean += sums[i] > 0 ? sums[i] / sqrt(prior[rows[i]]) / PROBE_COUNT : 0;
  ctx->release(ctx, mark);
  return mean;
}

/* Flags the terms whose correlation range is below 1.5 knot spacings. Flags none if all qualify. */
int *vecchia_find_short_range_terms(const context *ctx, const vecchia *self) {
  const kernel *k = self->problem->kernel;
  size_t *terms = ALLOCATE(ctx, size_t, k->node_count), excluded_count = 0;
  const size_t term_count = kernel_list_terms(k->nodes, terms), bytes = k->node_count * sizeof(int);
  int *excluded_terms = memset(ALLOCATE(ctx, int, k->node_count), 0, bytes),
      *other_terms = memset(ALLOCATE(ctx, int, k->node_count), 0, bytes);
  for (size_t t = 0; term_count > 1 && t < term_count; t++) {
    for (size_t other = 0; other < term_count; other++)
      other_terms[terms[other]] = other != t;
    excluded_terms[terms[t]] =
        estimate_correlated_row_count(ctx, self, kernel_exclude_terms(ctx, k, other_terms)) <
        1.5 * (double)self->rows_per_knot;
    excluded_count += (size_t)excluded_terms[terms[t]];
  }
  return excluded_count < term_count ? excluded_terms : memset(excluded_terms, 0, bytes);
}
