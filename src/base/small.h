/* Linear algebra on matrices that fit in cache, where LAPACK spends most of its time on packing and
 * on waking its threads. At orders 100 to 300 these loops halve the time of a gradient. Only
 * linalg.c calls them, with the arguments of its corresponding functions. */
#ifndef RKHS_BASE_SMALL_H
#define RKHS_BASE_SMALL_H

#include "base/context.h"
#include "base/transposition.h"

/* Entry (i, j) is data[i row_stride + j column_stride], so transposition needs no copy. */
typedef struct {
  const double *data;
  size_t row_stride, column_stride;
} matrix_view;

/* C += alpha A B, where the columns of A are contiguous. If `lower`, entries above the diagonal may
 * be skipped. */
void small_multiply(const context *ctx, size_t m, size_t n, size_t k, double alpha, const double *a,
                    size_t lda, matrix_view b, double *c, size_t ldc, bool lower);

void small_solve_right(const context *ctx, transposition trans_l, size_t n, const double *l,
                       size_t ldl, size_t k, double *b, size_t ldb);

/* These use OpenMP threads. A non-positive pivot gives NaN. */
void small_factorize_cholesky(const context *ctx, size_t n, double *a, size_t lda);
void small_invert_cholesky(const context *ctx, size_t n, const double *l, double *out, size_t ld);
void small_compute_inverse_diagonal(const context *ctx, size_t n, const double *l, double *out);

#endif
