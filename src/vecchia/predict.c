#include "vecchia/predict.h"

#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "base/parallel.h"
#include "kernel/matrix.h"
#include "vecchia/factors.h"
#include "vecchia/sampling.h"

enum { MAX_BLENDED_REGIONS = 6, POINT_BATCH_SIZE = 96 };

/* The contribution of one region to the prediction at one point. */
typedef struct {
  size_t cell, point;
  double weight;
} contribution;

typedef struct {
  const vecchia *self;
  points x;
  const size_t *row_cells; /* the block of each point, if the points are the training rows */
  bool needs_variance;
  contribution *contributions; /* sorted by cell */
  size_t *offsets;             /* per cell: index of its first contribution */
  double *predictions;         /* q + 1 per contribution: k'A^-1 V and the variance */
  /* State for the current clique: */
  const clique *c;
  const gaussian_factor *knot_factor;
  const double *covariance;
  size_t *regions;
} query;

/* The weight decreases smoothly with the squared distance in excess of the nearest block's. It is 0
 * at the region's blend radius, which grows with distance from the data, and at the nearest block
 * beyond the first MAX_BLENDED_REGIONS. */
static void compute_blend_weights(const context *ctx, const void *data, size_t point) {
  const query *job = data;
  const vecchia *self = job->self;
  const partition *p = &self->partition;
  double *coordinates = ALLOCATE(ctx, double, p->embedding.d), distances[MAX_BLENDED_REGIONS + 1];
  size_t cells[MAX_BLENDED_REGIONS + 1];
  embedding_map_point(&p->embedding, job->x, point, coordinates);
  const size_t found_count =
      partition_find_nearest_cells(ctx, p, (box){coordinates, coordinates}, self->block_rows,
                                   MAX_BLENDED_REGIONS + 1, cells, distances);
  const double max_width =
      found_count > MAX_BLENDED_REGIONS ? distances[MAX_BLENDED_REGIONS] - distances[0] : INFINITY;
  contribution *contributions = job->contributions + point * MAX_BLENDED_REGIONS;
  bool includes_row_cell = !job->row_cells;
  for (size_t i = 0; i < min_size(found_count, MAX_BLENDED_REGIONS); i++) {
    const double width = fmin(self->squared_blend_radii[cells[i]] + distances[0] / 2, max_width);
    const double excess = distances[i] - distances[0];
    const double taper = excess < width ? 1 - excess / width : excess == 0;
    contributions[i] = (contribution){cells[i], point, taper * taper};
    includes_row_cell = includes_row_cell || cells[i] == job->row_cells[point];
  }
  for (size_t i = found_count; i < MAX_BLENDED_REGIONS; i++)
    contributions[i].weight = 0;
  if (!includes_row_cell) /* many blocks have the same coordinates */
    contributions[0].cell = job->row_cells[point];
}

/* Collects the contributions with positive weight, by a counting sort on the cell. */
static void collect_contributions(const context *ctx, query *job) {
  const size_t m = job->x.n, cell_count = job->self->partition.cell_count;
  const context *scratch = ctx->create_child(ctx);
  const contribution *candidates = job->contributions =
      ALLOCATE(scratch, contribution, m * MAX_BLENDED_REGIONS);
  parallel_run_steps(ctx, m, 500 * (double)job->x.d, compute_blend_weights, job);
  size_t *offsets =
      memset(ALLOCATE(ctx, size_t, cell_count + 2), 0, (cell_count + 2) * sizeof *offsets);
  for (const contribution *entry = candidates; entry < candidates + m * MAX_BLENDED_REGIONS;
       entry++)
    if (entry->weight > 0)
      offsets[entry->cell + 2]++;
  for (size_t i = 2; i < cell_count + 2; i++)
    offsets[i] += offsets[i - 1];
  job->contributions = ALLOCATE(ctx, contribution, offsets[cell_count + 1]);
  for (const contribution *entry = candidates; entry < candidates + m * MAX_BLENDED_REGIONS;
       entry++)
    if (entry->weight > 0)
      job->contributions[offsets[entry->cell + 1]++] = *entry;
  job->offsets = offsets;
  scratch->release(scratch, 0);
}

/* Row i of A^-1 V and -(A^-1)_ii are the conditional mean and variance of a pseudo-variable with
 * prior variance 0 and cross-covariance e_i. A region that does not contain row i gets weight 0. */
static double *build_row_indicators(const context *ctx, const gaussian_factor *l,
                                    contribution *contributions, size_t count) {
  double *cross = allocate_zeros(ctx, count * l->size);
  for (size_t i = 0; i < count; i++) {
    size_t position = l->size;
    while (position > l->knot_count && l->rows[position - 1] != contributions[i].point)
      position--;
    if (position > l->knot_count)
      cross[i + (position - 1) * count] = 1;
    else
      contributions[i].weight = 0;
  }
  return cross;
}

static void predict_batch(const context *ctx, const query *job, const gaussian_factor *l,
                          const double *weights, size_t first, size_t count) {
  const kernel *k = job->self->query_kernel;
  const size_t q = job->self->q, mark = ctx->mark(ctx), knot_count = l->knot_count;
  double *cross;
  double *predictions = allocate_zeros(ctx, count * (q + 1)), *variance = predictions + count * q;
  if (job->row_cells) {
    cross = build_row_indicators(ctx, l, job->contributions + first, count);
  } else {
    size_t *rows = ALLOCATE(ctx, size_t, count);
    for (size_t i = 0; i < count; i++)
      rows[i] = job->contributions[first + i].point;
    const points x = points_select(ctx, job->x, rows, count);
    cross = vecchia_compute_cross_covariance(ctx, job->self, l, x);
    kernel_compute_diagonal(ctx, k, x, variance);
  }
  multiply_matrices(ctx, PLAIN, TRANSPOSED, count, q, l->size, 1, cross, count, weights, q, 0,
                    predictions, count);
  if (job->needs_variance) {
    vecchia_compute_kriging_weights(ctx, l, count, cross, variance, NULL);
    double *product = ALLOCATE(ctx, double, count *knot_count);
    multiply_matrices(ctx, PLAIN, PLAIN, count, knot_count, knot_count, 1, cross, count,
                      job->covariance, knot_count, 0, product, count);
    for (size_t j = 0; j < knot_count; j++)
      add_products(ctx->isa, count, 1, cross + j * count, product + j * count, variance);
  }
  transpose_matrix(count, q + 1, predictions, count, job->predictions + first * (q + 1), q + 1);
  ctx->release(ctx, mark);
}

static void predict_region(const context *ctx, const void *data, size_t region) {
  const query *job = data;
  const size_t index = job->regions[region], end = job->offsets[index + 1], q = job->self->q;
  const gaussian_factor l = vecchia_build_region_factor(ctx, job->self, job->knot_factor, index);
  double *weights = vecchia_gather_values(ctx, job->self, job->c, &l);
  vecchia_compute_kriging_weights(ctx, &l, q, weights, NULL, NULL);
  for (size_t first = job->offsets[index]; first < end; first += POINT_BATCH_SIZE)
    predict_batch(ctx, job, &l, weights, first, min_size(POINT_BATCH_SIZE, end - first));
}

static void predict_clique(const context *ctx, const void *data, const clique *c,
                           const double *covariance) {
  query job = *(const query *)data;
  const vecchia *self = job.self;
  if (c->child)
    return;
  const size_t block_count =
      partition_list_cells(&self->partition, c->cell, self->block_rows, NULL);
  job.regions = ALLOCATE(ctx, size_t, block_count);
  partition_list_cells(&self->partition, c->cell, self->block_rows, job.regions);
  size_t count = 0;
  for (size_t i = 0; i < block_count; i++)
    if (job.offsets[job.regions[i]] < job.offsets[job.regions[i] + 1])
      job.regions[count++] = job.regions[i];
  const gaussian_factor knot_factor = vecchia_build_clique_factor(ctx, self, c);
  job.c = c, job.knot_factor = &knot_factor, job.covariance = covariance;
  const size_t size = knot_factor.size + vecchia_count_region_neighbours(self) + self->block_rows;
  parallel_run_steps(ctx, count, 2 * vecchia_estimate_factor_cost(self, size), predict_region,
                     &job);
}

/* Sets m by q `explained`, and `variance` unless it is NULL. */
static void run_query(const context *ctx, query job, double *explained, double *variance) {
  const vecchia *self = job.self;
  const size_t m = job.x.n, q = self->q, cell_count = self->partition.cell_count,
               mark = ctx->mark(ctx);
  job.needs_variance = variance;
  collect_contributions(ctx, &job);
  const size_t count = job.offsets[cell_count];
  job.predictions = allocate_zeros(ctx, count * (q + 1));
  bool *requested =
      memset(ALLOCATE(ctx, bool, self->tree.count), 0, self->tree.count * sizeof(bool));
  for (size_t index = 0; index < cell_count; index++)
    if (job.offsets[index] < job.offsets[index + 1])
      requested[cliques_find_leaf(&self->tree, self->partition.cells[index].first)] = true;
  cliques_visit(ctx, &self->tree,
                &(clique_callbacks){&job, 1, NULL, predict_clique, !job.needs_variance}, requested);

  double *sums = allocate_zeros(ctx, m * (q + 2));
  for (size_t i = 0; i < count; i++) {
    double *sum = sums + job.contributions[i].point * (q + 2);
    for (size_t j = 0; j <= q + 1; j++)
      sum[j] += job.contributions[i].weight * (j <= q ? job.predictions[j + i * (q + 1)] : 1);
  }
  for (size_t i = 0; i < m; i++) {
    const double *sum = sums + i * (q + 2);
    for (size_t j = 0; j < q; j++)
      explained[i + j * m] = sum[j] / sum[q + 1];
    if (variance)
      variance[i] = sum[q] / sum[q + 1];
  }
  ctx->release(ctx, mark);
}

void vecchia_solve(const context *ctx, void *state, double *weights, double *diagonal) {
  const vecchia *self = state;
  const partition *p = &self->partition;
  const size_t mark = ctx->mark(ctx);
  size_t *blocks = ALLOCATE(ctx, size_t, p->cell_count),
         *row_cells = ALLOCATE(ctx, size_t, self->n);
  memset(row_cells, 0, self->n * sizeof *row_cells);
  for (size_t i = partition_list_cells(p, 0, self->block_rows, blocks); i-- > 0;)
    for (size_t j = 0; j < p->cells[blocks[i]].count; j++)
      row_cells[p->embedding.order[p->cells[blocks[i]].first + j]] = blocks[i];
  run_query(ctx, (query){self, self->problem->x, row_cells, .needs_variance = false}, weights,
            diagonal);
  for (size_t i = 0; diagonal && i < self->n; i++)
    diagonal[i] = -diagonal[i];
  ctx->release(ctx, mark);
}

void vecchia_condition(const context *ctx, void *state, const gp_conditional *rows) {
  const vecchia query_state = vecchia_with_query_kernel(ctx, state, rows->kernel),
                *self = &query_state;
  const size_t count = rows->x.n * self->q;
  double *explained = ALLOCATE(ctx, double, count);
  run_query(ctx, (query){self, rows->x, .row_cells = NULL}, explained, rows->variance);
  conditional_init_unexplained(self->problem, rows);
  add_multiple(ctx->isa, count, -1, explained, rows->unexplained);
  if (rows->covariance)
    vecchia_compute_covariance(ctx, self, rows);
}
