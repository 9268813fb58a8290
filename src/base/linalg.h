/* BLAS and LAPACK on column-major matrices, each given by its first entry and leading dimension.
 * Large operations run in blocks, with an interrupt poll between them. Symmetric and triangular
 * matrices are stored in the lower triangle; the strict upper triangle may be overwritten. */
#ifndef RKHS_BASE_LINALG_H
#define RKHS_BASE_LINALG_H

#include "base/context.h"
#include "base/transposition.h"

/* C = alpha op(A) op(B) + beta C, where C is m by n and the inner dimension is k. At most one of A
 * and B is transposed. */
void multiply_matrices(const context *ctx, transposition trans_a, transposition trans_b, size_t m,
                       size_t n, size_t k, double alpha, const double *a, size_t lda,
                       const double *b, size_t ldb, double beta, double *c, size_t ldc);

/* C = alpha op(A) op(A)' + beta C, where op(A) is n by k. */
void update_symmetric_rank_k(const context *ctx, transposition trans_a, size_t n, size_t k,
                             double alpha, const double *a, size_t lda, double beta, double *c,
                             size_t ldc);

/* B = op(L)^-1 B for B of n by k, and B = B op(L)^-1 for B of k by n. */
void solve_triangular_left(const context *ctx, transposition trans_l, size_t n, const double *l,
                           size_t ldl, size_t k, double *b, size_t ldb);
void solve_triangular_right(const context *ctx, transposition trans_l, size_t n, const double *l,
                            size_t ldl, size_t k, double *b, size_t ldb);

/* Whether cholesky_factorize() and cholesky_invert() use OpenMP instead of the BLAS at order n. */
bool cholesky_uses_openmp(size_t n);

/* A = L L' in place. A NaN pivot counts as not positive definite. */
status cholesky_factorize(const context *ctx, size_t n, double *a, size_t lda);
double cholesky_compute_log_determinant(size_t n, const double *l, size_t ldl);

/* x'A x, for a small symmetric A. */
double compute_quadratic_form(size_t n, const double *a, size_t lda, const double *x);

double sum_logs(size_t n, const double *x); /* for x between 1e-100 and 1e100 */

/* The smallest variance distinguishable from the rounding error of a posterior covariance
 * matrix. */
double estimate_covariance_rounding_error(size_t n, const double *a);

/* Pivoted Cholesky factorisation of a covariance matrix, which is overwritten. Returns the rank r.
 * The first r columns of `root` satisfy root root' = A up to the rounding error of A. */
size_t compute_semidefinite_root(const context *ctx, size_t n, double *a, double *root);

/* L^-1 in place, and A^-1 from the Cholesky factor of A; `out` may be `l`. */
void invert_triangular(const context *ctx, size_t n, double *l, size_t ldl);
void cholesky_invert(const context *ctx, size_t n, const double *l, double *out, size_t ld);

/* The diagonal of A^-1, from an n by n factor with leading dimension n and an n by n
 * `workspace`. */
void cholesky_compute_inverse_diagonal(const context *ctx, size_t n, const double *l,
                                       double *workspace, double *out);

/* The last `rows` rows of the identity matrix of order `order`. */
double *create_identity_rows(const context *ctx, size_t rows, size_t order);

/* Copies the rows `indices` to a contiguous matrix; the first `rows` rows if `indices` is NULL. */
void copy_rows(size_t rows, size_t columns, const double *source, size_t ld_source,
               const size_t *indices, double *destination);

/* Copies the columns `indices` of a matrix with `rows` rows to a contiguous matrix, and back. */
double *gather_columns(const context *ctx, size_t rows, const double *source, const size_t *indices,
                       size_t count);
void scatter_columns(size_t rows, const double *packed, const size_t *indices, size_t count,
                     double *destination);

void transpose_matrix(size_t rows, size_t columns, const double *source, size_t ld_source,
                      double *destination, size_t ld_destination);
void copy_lower_triangle(size_t n, const double *source, size_t ld_source, double *destination,
                         size_t ld_destination);
void symmetrize_from_lower(size_t n, double *a, size_t lda);

#endif
