/* Kernel matrices in doubles, on all threads. */
#ifndef RKHS_KERNEL_MATRIX_H
#define RKHS_KERNEL_MATRIX_H

#include "kernel/evaluate.h"

/* Rows first, ..., first + count - 1 of one column. Partial derivative k starts at gradient + k *
 * STRIP_LENGTH. */
typedef struct {
  size_t first, count, column;
  const double *values, *gradient;
  size_t lane; /* worker index, less than ctx->threads; deterministic for each column */
} strip;

typedef struct {
  points rows, columns;
  bool lower; /* only the rows from the diagonal down */
  bool gradient;
  void (*visit)(const void *job, const strip *s);
  const void *job;
} matrix_traversal;

/* Calls `visit` on each strip of the matrix, without storing the matrix. */
void kernel_traverse_matrix(const context *ctx, const kernel *k, const matrix_traversal *traversal);

void kernel_fill_matrix(const context *ctx, const kernel *k, points rows, points columns,
                        bool lower, double *out, size_t leading_dimension);

/* k(x_i, x_i) for each row. */
void kernel_compute_diagonal(const context *ctx, const kernel *k, points x, double *out);

#endif
