/* A k-d tree whose cells are used as blocks: splits fall between distinct values, and searches find
 * the neighbours of a box. */
#ifndef RKHS_KERNEL_PARTITION_H
#define RKHS_KERNEL_PARTITION_H

#include "kernel/embedding.h"

/* A range of positions. Its children are the cells `child` and `child + 1`; a leaf has child 0. */
typedef struct {
  size_t first, count, child, depth;
} cell;

typedef struct {
  embedding embedding;
  size_t cell_count;
  cell *cells; /* by depth, the root first */
  double *boxes;
} partition;

/* Splits the rows into cells of about `block_size` rows and no more, then bisects those down to
 * `leaf_size`. */
partition partition_build(const context *ctx, points x, metric m, size_t block_size,
                          size_t leaf_size);

/* Rebuilds a partition from its `order` and `left_sizes`, the size of each cell's left child or 0
 * for a leaf. */
partition partition_restore(const context *ctx, points x, metric m, const int *order,
                            const int *left_sizes, size_t cell_count);

static inline box partition_get_box(const partition *p, size_t index) {
  const double *low = p->boxes + 2 * p->embedding.d * index;
  return (box){low, low + p->embedding.d};
}

/* The i-th of `count` stratified positions in a cell, with golden-ratio jitter to avoid aliasing
 * with a period. */
static inline size_t cell_sample_position(cell current_cell, size_t i, size_t count) {
  const double jitter = fmod((double)(i + 1) * 0.6180339887498949, 1);
  const size_t first = i * current_cell.count / count, end = (i + 1) * current_cell.count / count;
  return current_cell.first + first + (size_t)(jitter * (double)(end - first));
}

/* Lists the largest cells within cell `index` that have at most `max_rows` rows or are leaves, in
 * order of position. Returns their number; `out` may be NULL. */
size_t partition_list_cells(const partition *p, size_t index, size_t max_rows, size_t *out);

/* A rank for each position, and the minimum rank in each cell. */
typedef struct {
  int *position_ranks, *cell_ranks;
} ranking;

ranking partition_rank_cells(const context *ctx, const partition *p, int *position_ranks);

/* Which positions a search may return. */
typedef struct {
  size_t skip_first, skip_end; /* excluded range of positions */
  const ranking *ranks;        /* if not NULL, only ranks less than `rank_limit` */
  int rank_limit;
} search_filter;

/* Finds up to k positions nearest to the box `query`, nearest first. Returns their number. */
size_t partition_find_nearest(const context *ctx, const partition *p, box query,
                              search_filter filter, size_t k, size_t *positions);

/* Like partition_find_nearest(), for the cells that partition_list_cells() lists for the root. Also
 * writes their squared distances. */
size_t partition_find_nearest_cells(const context *ctx, const partition *p, box query,
                                    size_t max_rows, size_t k, size_t *cells, double *distances);

#endif
