/* The sampling order for large point sets: passes from a coarse subsample to all points, and within
 * a pass blocks of nearby points. A point's rank is its index in that order. */
#ifndef RKHS_SOLVER_DRAW_ORDER_H
#define RKHS_SOLVER_DRAW_ORDER_H

#include "kernel/partition.h"

enum { MAX_PASSES = 10, MAX_CONDITIONING_POINTS = 160 };

typedef struct {
  size_t first, count; /* range of ranks */
  size_t group, pass;
} draw_block;

typedef struct {
  partition partition;
  ranking ranks;
  size_t *positions; /* by rank */
  draw_block *blocks;
  size_t block_count, pass_count, pass_starts[MAX_PASSES];
} draw_order;

/* All points of a block have the same label in `groups`. */
draw_order order_draws(const context *ctx, const kernel *k, points x, const size_t *groups);

/* Writes to `rows` the conditioning set of block `b`, followed by the block's points. Returns the
 * size of the conditioning set, whose first `coarse_count` points belong to earlier passes. */
size_t draw_order_list_points(const context *ctx, const draw_order *o, const draw_block *b,
                              size_t *rows, size_t *coarse_count);

#endif
