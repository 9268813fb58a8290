#include "solver/draw_order.h"

#include <limits.h>
#include <stdlib.h>

#include "base/sort.h"

/* Each pass has THINNING times as many points as the previous one, and the first has at most
 * MAX_FIRST_PASS_SIZE. With a smaller ratio, the earlier passes' points inside a block would fill
 * its conditioning set, and exclude the neighbours across its boundary. */
enum { BLOCK = 128, THINNING = 8, MAX_FIRST_PASS_SIZE = 1024 };

typedef struct {
  size_t group, cell, position;
} pass_point;

static int compare_by_group(const void *a, const void *b) {
  const pass_point *x = a, *y = b;
  return x->group != y->group ? (x->group > y->group) - (x->group < y->group)
                              : (x->position > y->position) - (x->position < y->position);
}

/* Lists the points of a pass, sorted by group: every `stride`-th position that has no rank yet. */
static size_t list_pass_points(const draw_order *o, const size_t *groups, const size_t *cells,
                               size_t cell_count, size_t stride, pass_point *pass_points) {
  size_t count = 0;
  for (size_t c = 0; c < cell_count; c++) {
    const cell current_cell = o->partition.cells[cells[c]];
    for (size_t i = round_up(current_cell.first, stride);
         i < current_cell.first + current_cell.count; i += stride)
      if (o->ranks.position_ranks[i] == INT_MAX)
        pass_points[count++] = (pass_point){groups[o->partition.embedding.order[i]], c, i};
  }
  qsort(pass_points, count, sizeof *pass_points, compare_by_group);
  return count;
}

/* A group of at most 2 * BLOCK points is one block; a larger group is split at cell boundaries.
 * Writes the block offsets and the end offset to `starts`, and returns the number of blocks. */
static size_t split_blocks(const pass_point *pass_points, size_t count, size_t *starts) {
  size_t block_count = 0;
  for (size_t first = 0, end = 0; first < count; first = end) {
    while (end < count && pass_points[end].group == pass_points[first].group)
      end++;
    for (size_t i = first; i < end; i++)
      if (i == first || (end - first > 2 * BLOCK && pass_points[i].cell != pass_points[i - 1].cell))
        starts[block_count++] = i;
  }
  starts[block_count] = count;
  return block_count;
}

/* Orders the blocks by bisection. In sequential order, each block would extrapolate the errors of
 * the previous one. */
static size_t add_blocks(draw_order *o, const pass_point *pass_points, const size_t *starts,
                         size_t count, size_t next_rank) {
  const size_t pass = o->pass_count++;
  o->pass_starts[pass] = next_rank;
  for (size_t step = (size_t)1 << 30; step > 0; step /= 2)
    for (size_t b = step - 1; b < count; b += 2 * step) {
      o->blocks[o->block_count++] =
          (draw_block){next_rank, starts[b + 1] - starts[b], pass_points[starts[b]].group, pass};
      for (size_t i = starts[b]; i < starts[b + 1]; i++) {
        o->positions[next_rank] = pass_points[i].position;
        o->ranks.position_ranks[pass_points[i].position] = (int)next_rank++;
      }
    }
  return next_rank;
}

draw_order order_draws(const context *ctx, const kernel *k, points x, const size_t *groups) {
  const metric m = {kernel_compute_scales(ctx, k, x), k->categorical};
  draw_order o = {partition_build(ctx, x, m, BLOCK, THINNING),
                  {ALLOCATE(ctx, int, x.n), NULL},
                  ALLOCATE(ctx, size_t, x.n),
                  ALLOCATE(ctx, draw_block, x.n),
                  .block_count = 0};
  const size_t mark = ctx->mark(ctx);
  size_t *cells = ALLOCATE(ctx, size_t, o.partition.cell_count),
         *starts = ALLOCATE(ctx, size_t, x.n + 1);
  pass_point *pass_points = ALLOCATE(ctx, pass_point, x.n);
  for (size_t i = 0; i < x.n; i++)
    o.ranks.position_ranks[i] = INT_MAX;
  size_t stride = 1;
  while (x.n > MAX_FIRST_PASS_SIZE * stride)
    stride *= THINNING;
  for (size_t next_rank = 0; next_rank < x.n; stride = max_size(stride / THINNING, 1)) {
    const size_t cell_count =
        partition_list_cells(&o.partition, 0, next_rank ? BLOCK * stride : x.n, cells);
    const size_t count = list_pass_points(&o, groups, cells, cell_count, stride, pass_points);
    next_rank =
        add_blocks(&o, pass_points, starts, split_blocks(pass_points, count, starts), next_rank);
  }
  ctx->release(ctx, mark);
  o.ranks = partition_rank_cells(ctx, &o.partition, o.ranks.position_ranks);
  return o;
}

typedef struct {
  double distance;
  size_t position;
} neighbour;

static int compare_by_distance(const void *a, const void *b) {
  const neighbour *x = a, *y = b;
  return x->distance != y->distance ? (x->distance > y->distance) - (x->distance < y->distance)
                                    : (x->position > y->position) - (x->position < y->position);
}

/* Sorts `positions` by their distance to the nearest point of block `b`. A point near the block's
 * bounding box may be far from all its points. */
static void sort_by_block_distance(const context *ctx, const draw_order *o, const draw_block *b,
                                   size_t count, size_t *positions) {
  const embedding *c = &o->partition.embedding;
  neighbour *neighbours = ALLOCATE(ctx, neighbour, count);
  for (size_t i = 0; i < count; i++) {
    double min_distance = INFINITY;
    for (size_t rank = b->first; rank < b->first + b->count; rank++) {
      const double distance = compute_squared_distance(c, embedding_get_point(c, positions[i]),
                                                       embedding_get_point(c, o->positions[rank]));
      min_distance = distance < min_distance ? distance : min_distance;
    }
    neighbours[i] = (neighbour){min_distance, positions[i]};
  }
  qsort(neighbours, count, sizeof *neighbours, compare_by_distance);
  for (size_t i = 0; i < count; i++)
    positions[i] = neighbours[i].position;
}

/* Appends `candidates` that are not among the `count` of `positions`, up to `max_count` in all. */
static size_t append_new_positions(size_t candidate_count, const size_t *candidates,
                                   size_t max_count, size_t count, size_t *positions) {
  for (size_t i = 0; i < candidate_count && count < max_count; i++) {
    size_t j = 0;
    while (j < count && positions[j] != candidates[i])
      j++;
    if (j == count)
      positions[count++] = candidates[i];
  }
  return count;
}

/* The conditioning set has the nearest preceding points, and shells of the next nearest points that
 * precede each of the last two passes. Its size increases with `b->count`. */
size_t draw_order_list_points(const context *ctx, const draw_order *o, const draw_block *b,
                              size_t *rows, size_t *coarse_count) {
  const embedding *c = &o->partition.embedding;
  const size_t shell_size = min_size(32 + b->count, MAX_CONDITIONING_POINTS * 3 / 5) / 3,
               shell_count = min_size(b->pass, 2);
  double *bounds = ALLOCATE(ctx, double, 4 * c->d), *point_bounds = bounds + 2 * c->d;
  for (size_t i = 0; i < b->count; i++) {
    embedding_compute_box(c, o->positions[b->first + i], 1, i ? point_bounds : bounds);
    if (i)
      embedding_merge_boxes(c, bounds, point_bounds, bounds);
  }
  size_t conditioning_count = 0, *candidates = ALLOCATE(ctx, size_t, 2 * MAX_CONDITIONING_POINTS);
  for (size_t shell = 0; shell <= shell_count; shell++) {
    const search_filter predecessors = {
        0, 0, &o->ranks, (int)(shell ? o->pass_starts[b->pass + 1 - shell] : b->first)};
    const size_t max_count = (5 - shell_count + shell) * shell_size;
    const size_t candidate_count =
        partition_find_nearest(ctx, &o->partition, (box){bounds, bounds + c->d}, predecessors,
                               shell ? max_count : 2 * max_count, candidates);
    if (shell == 0)
      sort_by_block_distance(ctx, o, b, candidate_count, candidates);
    conditioning_count =
        append_new_positions(candidate_count, candidates, max_count, conditioning_count, rows);
  }
  for (size_t i = 0; i < conditioning_count; i++)
    rows[i] = (size_t)o->ranks.position_ranks[rows[i]];
  conditioning_count = sort_unique(conditioning_count, rows);
  *coarse_count = 0;
  for (size_t i = 0; i < conditioning_count + b->count; i++) {
    const size_t rank = i < conditioning_count ? rows[i] : b->first + i - conditioning_count;
    *coarse_count += rank < o->pass_starts[b->pass];
    rows[i] = (size_t)c->order[o->positions[rank]];
  }
  return conditioning_count;
}
