/* A k-d tree for the neighbours of single points. It is balanced and implicit: node k has children
 * 2k and 2k + 1, which split its range of positions at the middle. */
#ifndef RKHS_KERNEL_TREE_H
#define RKHS_KERNEL_TREE_H

#include "kernel/embedding.h"

typedef struct {
  embedding embedding;
  double *boxes; /* per node */
} tree;

/* Computes the leaf order of a k-d tree. Rows that are close in `order` are close in space, and
 * evenly spaced rows cover the data. */
void tree_compute_order(const context *ctx, points x, metric m, int *order);

/* Builds the tree for an `order` from tree_compute_order(). */
tree tree_create(const context *ctx, points x, metric m, const int *order);

/* The k rows nearest to `point`, other than `excluded_row`. At least k such rows must exist. */
size_t *tree_find_nearest(const context *ctx, const tree *t, const double *point, int excluded_row,
                          size_t k);

#endif
