#include "base/linalg.h"

#include <math.h>

#include <string.h>

#include <R_ext/BLAS.h>
#include <R_ext/Lapack.h>

#include "base/dot.h"
#include "base/small.h"

/* Limits on the multiplications in one BLAS call and on the order of one LAPACK call. A call then
 * takes about 0.1 to 0.3 seconds with a tuned BLAS. */
static const double MAX_BLOCK_OPERATIONS = 1e10;
enum { MAX_BLOCK_ORDER = 3072 };

/* Up to this order and this number of multiplications, small.h is faster than the BLAS. */
enum { MAX_SMALL_ORDER = 400 };
static const double MAX_SMALL_OPERATIONS = 2e7;

/* Without the BLAS, larger matrices are split recursively down to this order. */
enum { MAX_CACHED_ORDER = 192 };

static bool is_small(const context *ctx, size_t order, double operations) {
  return ctx->without_blas || (order <= MAX_SMALL_ORDER && operations <= MAX_SMALL_OPERATIONS);
}

static bool should_split(const context *ctx, size_t order) {
  return order > (ctx->without_blas ? MAX_CACHED_ORDER : MAX_BLOCK_ORDER);
}

bool cholesky_uses_openmp(size_t n) { return n <= MAX_SMALL_ORDER; }

void transpose_matrix(size_t rows, size_t columns, const double *source, size_t ld_source,
                      double *destination, size_t ld_destination) {
  for (size_t i = 0; i < rows; i++)
    for (size_t j = 0; j < columns; j++)
      destination[j + i * ld_destination] = source[i + j * ld_source];
}

static void multiply_in_cache(const context *ctx, transposition trans_a, size_t m, size_t n,
                              size_t k, double alpha, const double *a, size_t lda, matrix_view b,
                              double beta, double *c, size_t ldc, bool lower) {
  for (size_t j = 0; beta != 1 && j < n; j++)
    for (size_t i = 0; i < m; i++)
      c[i + j * ldc] = beta == 0 || (lower && i < j) ? 0 : beta * c[i + j * ldc];
  if (trans_a == PLAIN) {
    small_multiply(ctx, m, n, k, alpha, a, lda, b, c, ldc, lower);
    return;
  }
  for (size_t j = 0; j < n; j++)
    for (size_t i = lower ? j : 0; i < m; i++)
      c[i + j * ldc] +=
          alpha * compute_dot_product(ctx->isa, k, a + i * lda, b.data + j * b.column_stride);
}

/* Fortran takes scalar arguments by address. */
#define INT(value) (&(int){(int)(value)})
#define FLAG(value) (&(char){(char)(value)})

static size_t compute_block_length(double operations_per_column) {
  return round_up((size_t)(MAX_BLOCK_OPERATIONS / fmax(operations_per_column, 1e3)) + 1, 64);
}

void multiply_matrices(const context *ctx, transposition trans_a, transposition trans_b, size_t m,
                       size_t n, size_t k, double alpha, const double *a, size_t lda,
                       const double *b, size_t ldb, double beta, double *c, size_t ldc) {
  const double operations = (double)m * (double)n * (double)k;
  if (is_small(ctx, 0, trans_a == PLAIN ? operations : 20 * operations)) {
    const matrix_view right_operand = {b, trans_b == PLAIN ? 1 : ldb, trans_b == PLAIN ? ldb : 1};
    multiply_in_cache(ctx, trans_a, m, n, k, alpha, a, lda, right_operand, beta, c, ldc, false);
    return;
  }
  const size_t block_length = compute_block_length((double)m * (double)k);
  for (size_t j = 0; j < n && m > 0; j += block_length) {
    if (j > 0)
      ctx->poll();
    F77_CALL(dgemm)
    (FLAG(trans_a), FLAG(trans_b), INT(m), INT(min_size(block_length, n - j)), INT(k), &alpha, a,
     INT(max_size(lda, 1)), b + j * (trans_b == PLAIN ? ldb : 1), INT(max_size(ldb, 1)), &beta,
     c + j * ldc, INT(ldc) FCONE FCONE);
  }
}

void update_symmetric_rank_k(const context *ctx, transposition trans_a, size_t n, size_t k,
                             double alpha, const double *a, size_t lda, double beta, double *c,
                             size_t ldc) {
  const double operations = (double)n * (double)n * (double)k / 2;
  if (is_small(ctx, n, trans_a == PLAIN ? operations : 20 * operations)) {
    const matrix_view right_operand = {a, trans_a == PLAIN ? lda : 1, trans_a == PLAIN ? 1 : lda};
    multiply_in_cache(ctx, trans_a, n, n, k, alpha, a, lda, right_operand, beta, c, ldc, true);
    return;
  }
  const size_t block_length = compute_block_length((double)n * (double)n / 2);
  for (size_t j = 0; (j < k || j == 0) && n > 0; j += block_length, beta = 1) {
    if (j > 0)
      ctx->poll();
    F77_CALL(dsyrk)
    ("L", FLAG(trans_a), INT(n), INT(min_size(block_length, k - j)), &alpha,
     a + j * (trans_a == PLAIN ? lda : 1), INT(max_size(lda, 1)), &beta, c, INT(ldc) FCONE FCONE);
  }
}

/* dtrsm or dtrmm, from the left ('L') or the right ('R'). */
static void apply_triangular(const context *ctx, bool solve, char side, transposition trans_l,
                             size_t n, const double *l, size_t ldl, size_t k, double alpha,
                             double *b, size_t ldb) {
  const size_t block_length = compute_block_length((double)n * (double)n / 2);
  for (size_t j = 0; j < k && n > 0; j += block_length) {
    const size_t count = min_size(block_length, k - j);
    const int rows = (int)(side == 'L' ? n : count), columns = (int)(side == 'L' ? count : n);
    double *block = b + j * (side == 'L' ? ldb : 1);
    if (j > 0)
      ctx->poll();
    if (solve)
      F77_CALL(dtrsm)
    (&side, "L", FLAG(trans_l), "N", &rows, &columns, &alpha, l, INT(ldl), block,
     INT(ldb) FCONE FCONE FCONE FCONE);
    else F77_CALL(dtrmm)(&side, "L", FLAG(trans_l), "N", &rows, &columns, &alpha, l, INT(ldl),
                         block, INT(ldb) FCONE FCONE FCONE FCONE);
  }
}

void solve_triangular_left(const context *ctx, transposition trans_l, size_t n, const double *l,
                           size_t ldl, size_t k, double *b, size_t ldb) {
  if (ctx->without_blas || (k > 3 && is_small(ctx, n, (double)n * (double)n * (double)k))) {
    const size_t mark = ctx->mark(ctx);
    double *transposed = ALLOCATE(ctx, double, k *n);
    transpose_matrix(n, k, b, ldb, transposed, k);
    solve_triangular_right(ctx, trans_l == PLAIN ? TRANSPOSED : PLAIN, n, l, ldl, k, transposed, k);
    transpose_matrix(k, n, transposed, k, b, ldb);
    ctx->release(ctx, mark);
    return;
  }
  if ((k > 3 && n > 64) || k > 64 || n == 0) {
    apply_triangular(ctx, true, 'L', trans_l, n, l, ldl, k, 1, b, ldb);
    return;
  }
  for (size_t j = 0; j < k; j++) /* dtrsm would first copy all of L */
    F77_CALL(dtrsv)("L", FLAG(trans_l), "N", INT(n), l, INT(ldl), b + j * ldb,
                    INT(1) FCONE FCONE FCONE);
}

/* The functions below partition a large matrix as [A 0; B C], with A of order `leading_order`. */

void solve_triangular_right(const context *ctx, transposition trans_l, size_t n, const double *l,
                            size_t ldl, size_t k, double *b, size_t ldb) {
  if (!is_small(ctx, n, (double)n * (double)n * (double)k / 2)) {
    apply_triangular(ctx, true, 'R', trans_l, n, l, ldl, k, 1, b, ldb);
    return;
  }
  if (!should_split(ctx, n)) {
    small_solve_right(ctx, trans_l, n, l, ldl, k, b, ldb);
    return;
  }
  const size_t leading_order = round_up(n / 2, 8), trailing_order = n - leading_order;
  const double *l21 = l + leading_order, *l22 = l21 + leading_order * ldl;
  double *b2 = b + leading_order * ldb;
  if (trans_l == TRANSPOSED) {
    solve_triangular_right(ctx, trans_l, leading_order, l, ldl, k, b, ldb);
    multiply_matrices(ctx, PLAIN, trans_l, k, trailing_order, leading_order, -1, b, ldb, l21, ldl,
                      1, b2, ldb);
  }
  solve_triangular_right(ctx, trans_l, trailing_order, l22, ldl, k, b2, ldb);
  if (trans_l == PLAIN) {
    multiply_matrices(ctx, PLAIN, trans_l, k, leading_order, trailing_order, -1, b2, ldb, l21, ldl,
                      1, b, ldb);
    solve_triangular_right(ctx, trans_l, leading_order, l, ldl, k, b, ldb);
  }
}

status cholesky_factorize(const context *ctx, size_t n, double *a, size_t lda) {
  if (!should_split(ctx, n)) {
    int info = 0;
    if (is_small(ctx, n, 0))
      small_factorize_cholesky(ctx, n, a, lda);
    else
      F77_CALL(dpotrf)("L", INT(n), a, INT(lda), &info FCONE);
    for (size_t i = 0; i < n; i++)
      info |= !(a[i + i * lda] > 0 && a[i + i * lda] < INFINITY);
    return info == 0 ? STATUS_OK : STATUS_NOT_POSITIVE_DEFINITE;
  }
  const size_t leading_order = round_up(n / 2, 64), trailing_order = n - leading_order;
  double *b = a + leading_order, *c = b + leading_order * lda;
  if (cholesky_factorize(ctx, leading_order, a, lda) != STATUS_OK)
    return STATUS_NOT_POSITIVE_DEFINITE;
  ctx->poll();
  solve_triangular_right(ctx, TRANSPOSED, leading_order, a, lda, trailing_order, b, lda);
  update_symmetric_rank_k(ctx, PLAIN, trailing_order, leading_order, -1, b, lda, 1, c, lda);
  ctx->poll();
  return cholesky_factorize(ctx, trailing_order, c, lda);
}

/* A posterior covariance is a difference, so its error can far exceed epsilon times its norm.
 * Pivots smaller than the largest violation of |a_ij|^2 <= a_ii a_jj would only amplify that
 * error. */
double estimate_covariance_rounding_error(size_t n, const double *a) {
  double max_diagonal = 0, max_violation = 0;
  for (size_t j = 0; j < n; j++) {
    const double diagonal = fmax(a[j + j * n], 0);
    max_diagonal = fmax(max_diagonal, diagonal);
    for (size_t i = j; i < n; i++) {
      const double excess =
          fabs(a[i + j * n]) - sqrt(diagonal * (a[i + i * n] > 0 ? a[i + i * n] : 0));
      max_violation = excess > max_violation ? excess : max_violation;
    }
  }
  return fmax(16 * max_violation, 1e-14 * max_diagonal);
}

size_t compute_semidefinite_root(const context *ctx, size_t n, double *a, double *root) {
  int rank = 0, info = 0, *pivots = ALLOCATE(ctx, int, n);
  double tolerance = estimate_covariance_rounding_error(n, a), max_diagonal = 0;
  for (size_t j = 0; j < n; j++)
    max_diagonal = fmax(max_diagonal, a[j + j * n]);
  if (max_diagonal > tolerance)
    F77_CALL(dpstrf)("L", INT(n), a, INT(n), pivots, &rank, &tolerance,
                     ALLOCATE(ctx, double, 2 * n), &info FCONE);
  for (size_t j = 0; j < (size_t)rank; j++)
    for (size_t i = 0; i < n; i++)
      root[(size_t)pivots[i] - 1 + j * n] = i < j ? 0 : a[i + j * n];
  return (size_t)rank;
}

/* Above this order the recursion is faster than dtrtri, whose diagonal blocks use level-2 BLAS. */
enum { MAX_INVERTED_ORDER = 64 };

void invert_triangular(const context *ctx, size_t n, double *l, size_t ldl) {
  if (n <= MAX_INVERTED_ORDER) {
    int info = 0;
    if (n > 0)
      F77_CALL(dtrtri)("L", "N", INT(n), l, INT(ldl), &info FCONE FCONE);
    return;
  }
  const size_t leading_order = round_up(n / 2, 64), trailing_order = n - leading_order;
  double *b = l + leading_order, *c = b + leading_order * ldl;
  apply_triangular(ctx, true, 'R', PLAIN, leading_order, l, ldl, trailing_order, -1, b, ldl);
  solve_triangular_left(ctx, PLAIN, trailing_order, c, ldl, leading_order, b, ldl);
  ctx->poll();
  invert_triangular(ctx, leading_order, l, ldl);
  ctx->poll();
  invert_triangular(ctx, trailing_order, c, ldl);
}

static void compute_triangular_gram(const context *ctx, size_t n, double *l, size_t ldl) { /* L'L */
  ctx->poll();
  if (n <= MAX_BLOCK_ORDER) {
    int info = 0;
    if (n > 0)
      F77_CALL(dlauum)("L", INT(n), l, INT(ldl), &info FCONE);
    return;
  }
  const size_t leading_order = round_up(n / 2, 64), trailing_order = n - leading_order;
  double *b = l + leading_order, *c = b + leading_order * ldl;
  compute_triangular_gram(ctx, leading_order, l, ldl);
  update_symmetric_rank_k(ctx, TRANSPOSED, leading_order, trailing_order, 1, b, ldl, 1, l, ldl);
  apply_triangular(ctx, false, 'L', TRANSPOSED, trailing_order, c, ldl, leading_order, 1, b, ldl);
  compute_triangular_gram(ctx, trailing_order, c, ldl);
}

void cholesky_invert(const context *ctx, size_t n, const double *l, double *out, size_t ld) {
  if (is_small(ctx, n, 0)) {
    small_invert_cholesky(ctx, n, l, out, ld);
    return;
  }
  if (out != l)
    copy_lower_triangle(n, l, ld, out, ld);
  invert_triangular(ctx, n, out, ld);
  compute_triangular_gram(ctx, n, out, ld);
}

void cholesky_compute_inverse_diagonal(const context *ctx, size_t n, const double *l,
                                       double *workspace, double *out) {
  if (is_small(ctx, n, 0)) {
    small_compute_inverse_diagonal(ctx, n, l, out);
    return;
  }
  copy_lower_triangle(n, l, n, workspace, n);
  invert_triangular(ctx, n, workspace, n);
  for (size_t i = 0; i < n; i++)
    out[i] = compute_dot_product(ctx->isa, n - i, workspace + i + i * n, workspace + i + i * n);
}

double cholesky_compute_log_determinant(size_t n, const double *l, size_t ldl) {
  double sum = 0;
  for (size_t i = 0; i < n; i++)
    sum += 2 * log(l[i + i * ldl]);
  return sum;
}

double compute_quadratic_form(size_t n, const double *a, size_t lda, const double *x) {
  double sum = 0;
  for (size_t j = 0; j < n; j++)
    for (size_t i = j; i < n; i++)
      sum += (i == j ? 1 : 2) * x[i] * a[i + j * lda] * x[j];
  return sum;
}

double sum_logs(size_t n, const double *x) {
  double sum = 0, product = 1;
  for (size_t i = 0; i < n; i++) {
    product *= x[i];
    if (product > 1e100 || product < 1e-100)
      sum += log(product), product = 1;
  }
  return sum + log(product);
}

double *create_identity_rows(const context *ctx, size_t rows, size_t order) {
  double *matrix = allocate_zeros(ctx, rows * order);
  for (size_t i = 0; i < rows; i++)
    matrix[i + (order - rows + i) * rows] = 1;
  return matrix;
}

void copy_rows(size_t rows, size_t columns, const double *source, size_t ld_source,
               const size_t *indices, double *destination) {
  for (size_t j = 0; j < columns; j++)
    for (size_t i = 0; i < rows; i++)
      destination[i + j * rows] = source[(indices ? indices[i] : i) + j * ld_source];
}

double *gather_columns(const context *ctx, size_t rows, const double *source, const size_t *indices,
                       size_t count) {
  double *packed = ALLOCATE(ctx, double, rows *count);
  for (size_t j = 0; j < count; j++)
    memcpy(packed + j * rows, source + indices[j] * rows, rows * sizeof *packed);
  return packed;
}

void scatter_columns(size_t rows, const double *packed, const size_t *indices, size_t count,
                     double *destination) {
  for (size_t j = 0; j < count; j++)
    memcpy(destination + indices[j] * rows, packed + j * rows, rows * sizeof *packed);
}

void copy_lower_triangle(size_t n, const double *source, size_t ld_source, double *destination,
                         size_t ld_destination) {
  for (size_t j = 0; j < n; j++)
    memcpy(destination + j + j * ld_destination, source + j + j * ld_source,
           (n - j) * sizeof *destination);
}

void symmetrize_from_lower(size_t n, double *a, size_t lda) {
  enum { TILE = 16 };
  for (size_t first = 0; first < n; first += TILE)
    for (size_t i = first; i < n; i++)
      for (size_t j = first; j < min_size(first + TILE, i); j++)
        a[j + i * lda] = a[i + j * lda];
}
