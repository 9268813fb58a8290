/* Cholesky factorisation of a symmetric matrix whose leading columns are sparse. From column
 * `dense_start` on the factor fills in, and is a dense trailing block for LAPACK. Only the lower
 * triangle is stored. */
#ifndef RKHS_BASE_SPARSE_H
#define RKHS_BASE_SPARSE_H

#include "base/linalg.h"

/* Compressed sparse columns: column j has the increasing row indices rows[starts[j]], ...,
 * rows[starts[j + 1] - 1], the first of which is j. */
typedef struct {
  size_t order, dense_start;
  const size_t *starts, *rows;
  double *values, *dense_block;
} sparse;

/* Symbolic factorisation: allocates a sum of `count` outer products with its fill-in. Each vector
 * has `width` increasing nonzero `indices`. */
sparse sparse_create_pattern(const context *ctx, size_t order, size_t count, size_t width,
                             const size_t *indices);
sparse sparse_allocate_like(const context *ctx, sparse pattern);
void sparse_set_identity(const sparse *a);

static inline sparse sparse_wrap_dense(size_t order, double *entries) {
  return (sparse){.order = order, .dense_block = entries};
}

/* For i >= j, within the pattern. */
static inline double *sparse_get_entry(const sparse *a, size_t i, size_t j) {
  if (j >= a->dense_start)
    return a->dense_block + (i - a->dense_start) +
           (j - a->dense_start) * (a->order - a->dense_start);
  size_t low = a->starts[j];
  for (size_t remaining = a->starts[j + 1] - low; remaining > 1; remaining -= remaining / 2)
    low += a->rows[low + remaining / 2] <= i ? remaining / 2 : 0;
  return a->values + low;
}

/* A += c x x' and x'A x, for a sparse x with `count` increasing `indices`. */
void sparse_add_outer(const sparse *a, double c, size_t count, const size_t *indices,
                      const double *x);
double sparse_compute_quadratic_form(const sparse *a, size_t count, const size_t *indices,
                                     const double *x);

status sparse_factorize_cholesky(const context *ctx, const sparse *a, double *log_determinant);

/* B = op(L)^-1 B, for k contiguous columns. */
void sparse_solve(const context *ctx, transposition trans_l, const sparse *l, size_t k, double *b);

/* The entries of A^-1 that lie in the pattern (Takahashi, Fagan and Chin 1973). */
void sparse_compute_selected_inverse(const context *ctx, const sparse *l, const sparse *inverse);

/* x'A^-1 x, for a sparse x whose `indices` need not lie in the pattern. `indices` and `x` are
 * overwritten, and must have a capacity of twice the order. */
double sparse_compute_inverse_quadratic_form(const sparse *l, const sparse *inverse, size_t count,
                                             size_t *indices, double *x);

#endif
