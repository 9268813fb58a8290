/* Knot selection, and the assignment of knots to leaf cells.
 *
 * The local plan, for low dimensions, puts knots at the centres of small cells. Each leaf is
 * assigned the knots inside it, a surrounding shell, and progressively sparser knots farther away.
 * In high dimensions every shell is large, and for sums and periodic kernels distance predicts
 * correlation poorly. The global plan therefore assigns the same pivoted Cholesky pivots to all
 * rows. The plan with the smaller residual variance is selected. */
#include "vecchia/knots.h"

#include <limits.h>
#include <stdint.h>
#include <string.h>

#include "base/parallel.h"
#include "base/sort.h"
#include "kernel/matrix.h"
#include "solver/basis.h"

/* A leaf cell of the clique tree contains about KNOTS_PER_LEAF knots. */
enum { KNOTS_PER_LEAF = 16, PROBED_CELLS = 16, MAX_PIVOTS = 1000 };

/* The mean of the rows around a knot has about the posterior variance. The knots are sufficient
 * when the residual variance is below this fraction of it: a tenth of the sd, before conditioning
 * on neighbours. */
static const double TOLERANCE = 0.01;

/* If the rank limit allows, knots are added until the residual variance is smaller by this factor.
 * This covers the gaps between clusters, where errors are amplified. */
static const double OVERSAMPLING_FACTOR = 100;

/* Below this residual fraction, a new knot's contribution is dominated by its nugget. */
static const double MIN_RESIDUAL_FRACTION = 10 * KNOT_NOISE;

typedef struct {
  int *rows;
  knot_assignment assignment;
  /* Set for a global plan only: */
  double residual_fraction; /* mean fraction of a row's variance unexplained by the knots */
  bool is_sufficient;       /* the residual is below the tolerance */
} knot_plan;

typedef struct {
  const vecchia *self;
  const partition *partition;
  const context *memory;
  double *cumulative_snr, tolerance;
  /* For a local plan: */
  size_t min_rows_per_knot;
  int *depths; /* per position: depth of the largest cell its knot represents, or INT_MAX */
  ranking ranks;
  size_t *leaves, leaf_count; /* of the clique tree */
  size_t list_stride, *lists; /* per leaf: its knot count, then the knot positions */
} planner;

static double sum_cell_snr(const planner *p, cell current_cell) {
  return p->cumulative_snr[current_cell.first + current_cell.count] -
         p->cumulative_snr[current_cell.first];
}

static pivoting start_pivoting_at_positions(const context *ctx, const planner *p,
                                            const size_t *positions, size_t count) {
  const gp_problem *problem = p->self->problem;
  size_t *rows = ALLOCATE(ctx, size_t, count);
  for (size_t i = 0; i < count; i++)
    rows[i] = (size_t)p->partition->embedding.order[positions[i]];
  return pivoting_init(ctx, p->self->knot_kernel, points_select(ctx, problem->x, rows, count));
}

static double compute_mean_residual_fraction(const pivoting *f, size_t first) {
  double sum = 0;
  for (size_t i = first; i < f->x.n; i++)
    sum += f->prior[i] > 0 ? fmax(f->schur_diagonal[i], 0) / f->prior[i] : 0;
  return sum / (double)(f->x.n - first);
}

/* Returns the element of `positions` nearest to the centre of cell `index`. If `positions` is NULL,
 * searches the cell's positions. */
static size_t find_central_position(const planner *p, size_t index, const size_t *positions,
                                    size_t count) {
  const embedding *c = &p->partition->embedding;
  const box bounds = partition_get_box(p->partition, index);
  size_t best = SIZE_MAX;
  double min_distance = INFINITY;
  for (size_t i = 0; i < count; i++) {
    const size_t position = positions ? positions[i] : p->partition->cells[index].first + i;
    double sum = 0;
    for (size_t j = 0; position != SIZE_MAX && j < c->d; j++) {
      const double offset =
          2 * c->coordinates[j + position * c->d] - bounds.low[j] - bounds.high[j];
      sum += offset * offset;
    }
    if (position != SIZE_MAX && sum < min_distance)
      min_distance = sum, best = position;
  }
  return best;
}

/* Makes cell `index` a leaf if knots at the centres of its subcells meet the tolerance, or if the
 * maximum knot density is reached. */
static bool try_make_leaf(planner *p, size_t index) {
  const context *ctx = p->memory;
  const cell current_cell = p->partition->cells[index];
  const size_t mark = ctx->mark(ctx),
               max_subcell_rows =
                   max_size(3 * current_cell.count / KNOTS_PER_LEAF / 2, p->min_rows_per_knot);
  const size_t count = partition_list_cells(p->partition, index, max_subcell_rows, NULL);
  size_t *subcells = ALLOCATE(ctx, size_t, 2 * count + KNOTS_PER_LEAF),
         *positions = subcells + count;
  partition_list_cells(p->partition, index, max_subcell_rows, subcells);
  for (size_t i = 0; i < count; i++)
    positions[i] =
        find_central_position(p, subcells[i], NULL, p->partition->cells[subcells[i]].count);
  for (size_t i = 0; i < KNOTS_PER_LEAF; i++)
    positions[count + i] = cell_sample_position(current_cell, i, KNOTS_PER_LEAF);
  const double threshold = p->tolerance * (double)count / sum_cell_snr(p, current_cell);
  pivoting f = start_pivoting_at_positions(ctx, p, positions, count + KNOTS_PER_LEAF);
  for (size_t i;
       (i = pivoting_select_pivot(
            &f, count, fmax(threshold / OVERSAMPLING_FACTOR, MIN_RESIDUAL_FRACTION))) < count;)
    add_pivot(&f, i);
  const bool is_sufficient =
      compute_mean_residual_fraction(&f, count) < fmax(threshold, MIN_RESIDUAL_FRACTION);
  const bool is_leaf =
      is_sufficient || !current_cell.child ||
      current_cell.count <= max_size(KNOTS_PER_LEAF * p->min_rows_per_knot, p->self->block_rows);
  for (size_t i = 0; is_leaf && i < f.rank; i++)
    p->depths[positions[f.pivots[i]]] = (int)p->partition->cells[subcells[f.pivots[i]]].depth;
  ctx->release(ctx, mark);
  return is_leaf;
}

/* Represents each cell by the more central of its children's knots. Returns its position, or
 * SIZE_MAX. */
static size_t promote_knots(const planner *p, size_t index) {
  const cell current_cell = p->partition->cells[index];
  size_t best = SIZE_MAX;
  if (current_cell.child) {
    const size_t child_knots[] = {promote_knots(p, current_cell.child),
                                  promote_knots(p, current_cell.child + 1)};
    best = find_central_position(p, index, child_knots, 2);
  }
  for (size_t i = current_cell.first;
       !current_cell.child && i < current_cell.first + current_cell.count; i++)
    best = p->depths[i] < INT_MAX ? i : best;
  if (best != SIZE_MAX && p->depths[best] > (int)current_cell.depth)
    p->depths[best] = (int)current_cell.depth;
  return best;
}

static void select_leaf_cells(planner *p, size_t index) {
  if (try_make_leaf(p, index)) {
    p->leaves[p->leaf_count++] = index;
    return;
  }
  select_leaf_cells(p, p->partition->cells[index].child);
  select_leaf_cells(p, p->partition->cells[index].child + 1);
}

/* The knots of each successive shell are four times sparser. */
static void assign_leaf_knots(const context *ctx, const void *data, size_t leaf) {
  const planner *p = data;
  const size_t index = p->leaves[leaf], shell_size = p->self->neighbour_count;
  const box leaf_box = partition_get_box(p->partition, index);
  const int depth = (int)p->partition->cells[index].depth;
  size_t *candidates = ALLOCATE(ctx, size_t, KNOTS_PER_LEAF + shell_size * (size_t)(depth + 4));
  size_t count =
      partition_find_nearest(ctx, p->partition, leaf_box, (search_filter){0, 0, &p->ranks, INT_MAX},
                             KNOTS_PER_LEAF + shell_size, candidates);
  for (int depth_limit = depth + 3; depth_limit > 1; depth_limit -= 2)
    count += partition_find_nearest(ctx, p->partition, leaf_box,
                                    (search_filter){0, 0, &p->ranks, depth_limit}, shell_size / 4,
                                    candidates + count);
  size_t *list = p->lists + leaf * p->list_stride;
  *list = min_size(sort_unique(count, candidates), p->list_stride - 1);
  memcpy(list + 1, candidates, *list * sizeof *list);
}

static double estimate_local_residual_fraction(const planner *p) {
  const context *ctx = p->memory;
  const size_t mark = ctx->mark(ctx), n = p->self->n;
  double sum = 0;
  for (size_t probe = 0, leaf = 0; probe < PROBED_CELLS; probe++) {
    const size_t position = cell_sample_position((cell){.count = n}, probe, PROBED_CELLS);
    while (leaf + 1 < p->leaf_count && p->partition->cells[p->leaves[leaf + 1]].first <= position)
      leaf++;
    const size_t *list = p->lists + leaf * p->list_stride, count = *list;
    size_t *positions =
        memcpy(ALLOCATE(ctx, size_t, count + KNOTS_PER_LEAF), list + 1, count * sizeof *list);
    for (size_t i = 0; i < KNOTS_PER_LEAF; i++)
      positions[count + i] =
          cell_sample_position(p->partition->cells[p->leaves[leaf]], i, KNOTS_PER_LEAF);
    pivoting f = start_pivoting_at_positions(ctx, p, positions, count + KNOTS_PER_LEAF);
    for (size_t i; (i = pivoting_select_pivot(&f, count, KNOT_NOISE)) < count;)
      add_pivot(&f, i);
    sum += compute_mean_residual_fraction(&f, count);
    ctx->release(ctx, mark);
  }
  return sum / PROBED_CELLS;
}

/* The cost of the cliques is superlinear in n, especially in high dimensions. Limiting it to half
 * the cost of the rows keeps the total time linear. */
static bool is_within_cost_limit(const planner *p, const knot_plan *plan) {
  const size_t mark = p->memory->mark(p->memory);
  const clique_tree t = cliques_build_tree(p->memory, p->partition, 0, &plan->assignment);
  double clique_cost = 0, row_cost = 0; /* multiplications */
  for (const clique *c = t.cliques; c < t.cliques + t.count; c++) {
    const double size = (double)c->size,
                 factor_size = size + (double)(p->self->neighbour_count + p->self->block_rows);
    clique_cost += size * size * (size / 6 + 1.5 * (double)c->eliminated_count);
    row_cost +=
        c->child ? 0 : (double)p->partition->cells[c->cell].count * factor_size * factor_size;
  }
  p->memory->release(p->memory, mark);
  return clique_cost < row_cost / 2;
}

static knot_plan new_plan(const planner *p, size_t knot_count, size_t total) {
  const size_t cell_count = p->partition->cell_count;
  int *counts = memset(ALLOCATE(p->memory, int, cell_count), 0, cell_count * sizeof(int));
  return (knot_plan){ALLOCATE(p->memory, int, knot_count),
                     {knot_count, total, counts, ALLOCATE(p->memory, int, total)},
                     .residual_fraction = 1};
}

static knot_plan build_local_plan(const context *ctx, planner *p) {
  const size_t n = p->self->n, cell_count = p->partition->cell_count;
  p->depths = ALLOCATE(p->memory, int, n), p->leaves = ALLOCATE(p->memory, size_t, cell_count);
  for (size_t i = 0; i < n; i++)
    p->depths[i] = INT_MAX;
  p->leaf_count = 0;
  select_leaf_cells(p, 0);
  promote_knots(p, 0);
  p->ranks = partition_rank_cells(p->memory, p->partition, p->depths);
  p->list_stride = 2 * KNOTS_PER_LEAF + 8 * p->self->neighbour_count;
  p->lists = ALLOCATE(p->memory, size_t, p->leaf_count * p->list_stride);
  parallel_run_steps(ctx, p->leaf_count, 1e3 * (double)p->list_stride, assign_leaf_knots, p);

  size_t knot_count = 0, total = 0, *leaf_indices = ALLOCATE(p->memory, size_t, cell_count);
  int *knot_indices = ALLOCATE(p->memory, int, n);
  for (size_t i = 0; i < n; i++)
    knot_indices[i] = p->depths[i] < INT_MAX ? (int)knot_count++ : -1;
  for (size_t leaf = 0; leaf < p->leaf_count; leaf++)
    total += p->lists[leaf * p->list_stride], leaf_indices[p->leaves[leaf]] = leaf;
  knot_plan plan = new_plan(p, knot_count, total);
  for (size_t i = 0; i < n; i++)
    if (knot_indices[i] >= 0)
      plan.rows[knot_indices[i]] = p->partition->embedding.order[i];
  for (size_t leaf = 0; leaf < p->leaf_count; leaf++)
    plan.assignment.counts[p->leaves[leaf]] = (int)p->lists[leaf * p->list_stride] + 1;
  for (size_t index = 0, next = 0; index < cell_count; index++)
    for (int i = 1; i < plan.assignment.counts[index]; i++)
      plan.assignment.knots[next++] =
          knot_indices[p->lists[leaf_indices[index] * p->list_stride + (size_t)i]];
  return plan;
}

/* The point with the largest residual is usually an outlier. The pivot is instead sampled
 * quasi-randomly, with probability proportional to the residual variance (randomly pivoted
 * Cholesky; Chen, Epperly, Tropp and Webber 2022). */
static size_t sample_pivot(const pivoting *f) {
  double remaining_mass = fmod((double)(f->rank + 1) * 0.7548776662466927, 1) *
                          compute_mean_residual_fraction(f, 0) * (double)f->x.n;
  size_t pivot = 0;
  for (size_t i = 0; i < f->x.n && remaining_mass >= 0; i++)
    if (f->schur_diagonal[i] > KNOT_NOISE * f->prior[i])
      pivot = i, remaining_mass -= f->schur_diagonal[i] / f->prior[i];
  return pivot;
}

static knot_plan build_global_plan(const planner *p, size_t max_rank) {
  const cell root = p->partition->cells[0];
  const size_t count = min_size(root.count, 6 * max_rank + 1);
  size_t *positions = ALLOCATE(p->memory, size_t, count);
  for (size_t i = 0; i < count; i++)
    positions[i] = cell_sample_position(root, i, count);
  pivoting f = start_pivoting_at_positions(p->memory, p, positions, count);
  double residual_fraction, threshold;
  for (;; add_pivot(&f, sample_pivot(&f))) {
    residual_fraction =
        compute_mean_residual_fraction(&f, 0) * (double)count / (double)max_size(count - f.rank, 1);
    threshold = p->tolerance * (double)(f.rank + 1) / sum_cell_snr(p, root);
    if (!(residual_fraction > fmax(threshold / OVERSAMPLING_FACTOR, MIN_RESIDUAL_FRACTION)) ||
        f.rank == max_rank)
      break;
  }
  knot_plan plan = new_plan(p, f.rank, f.rank);
  for (size_t i = 0; i < f.rank; i++)
    plan.rows[i] = p->partition->embedding.order[positions[f.pivots[i]]],
    plan.assignment.knots[i] = (int)i;
  plan.assignment.counts[0] = (int)f.rank + 1;
  plan.residual_fraction = residual_fraction,
  plan.is_sufficient = !(residual_fraction > fmax(threshold, MIN_RESIDUAL_FRACTION));
  return plan;
}

static int *copy_indices(const context *ctx, const int *from, size_t count) {
  return memcpy(ALLOCATE(ctx, int, count), from, count * sizeof *from);
}

/* Prefix sums over positions of the signal-to-noise ratio: a row's variance under the knot kernel,
 * divided by its remaining variance. */
static double *compute_cumulative_snr(const context *ctx, const vecchia *self) {
  const gp_problem *problem = self->problem;
  double *prior = ALLOCATE(ctx, double, 2 * self->n), *knot_variance = prior + self->n,
         *cumulative_snr = allocate_zeros(ctx, self->n + 1);
  kernel_compute_diagonal(ctx, problem->kernel, problem->x, prior);
  kernel_compute_diagonal(ctx, self->knot_kernel, problem->x, knot_variance);
  for (size_t i = 0; i < self->n; i++) {
    const size_t row = (size_t)self->partition.embedding.order[i];
    const double noise_variance = problem_get_noise(problem, row) +
                                  (prior[row] - knot_variance[row]) + KNOT_NOISE * prior[row];
    cumulative_snr[i + 1] =
        cumulative_snr[i] + (knot_variance[row] > 0 ? knot_variance[row] / noise_variance : 0);
  }
  return cumulative_snr;
}

void vecchia_select_knots(const context *ctx, vecchia *self) {
  const size_t n = self->n;
  const double neighbour_ratio = (double)self->neighbour_count / REFERENCE_NEIGHBOURS;
  planner p = {self, &self->partition, ctx->create_child(ctx),
               .tolerance = TOLERANCE / neighbour_ratio / neighbour_ratio,
               .min_rows_per_knot = self->rows_per_knot};
  p.cumulative_snr = compute_cumulative_snr(p.memory, self);
  /* A single block needs no knots. At this rank limit, the cost is about that of a local plan. */
  knot_plan plan = build_global_plan(
      &p, n > self->block_rows ? min_size(5 * self->neighbour_count / 2, MAX_PIVOTS) : 0);
  for (;
       !plan.is_sufficient && n > max_size(KNOTS_PER_LEAF * p.min_rows_per_knot, self->block_rows);
       p.min_rows_per_knot *= 2) {
    const knot_plan local = build_local_plan(ctx, &p);
    if (!is_within_cost_limit(&p, &local))
      continue;
    /* The local plan has more knots in total, which offsets a factor of about 2 in the residual. */
    if (estimate_local_residual_fraction(&p) < 2 * plan.residual_fraction)
      plan = local;
    break;
  }
  self->knot_rows = copy_indices(self->memory, plan.rows, plan.assignment.knot_count);
  self->assignment = plan.assignment;
  self->assignment.counts =
      copy_indices(self->memory, plan.assignment.counts, self->partition.cell_count);
  self->assignment.knots = copy_indices(self->memory, plan.assignment.knots, plan.assignment.total);
  p.memory->release(p.memory, 0);
}
