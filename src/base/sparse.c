#include "base/sparse.h"

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* LAPACK is about 60 times faster per operation, so the dense block starts at the first column with
 * a density above 1/INVERSE_DENSITY_THRESHOLD. */
enum { INVERSE_DENSITY_THRESHOLD = 8 };

static const size_t NONE = SIZE_MAX;

static size_t *allocate_filled(const context *ctx, size_t count, size_t value) {
  size_t *array = ALLOCATE(ctx, size_t, count);
  for (size_t i = 0; i < count; i++)
    array[i] = value;
  return array;
}

static int compare_sizes(const void *a, const void *b) {
  return (*(const size_t *)a > *(const size_t *)b) - (*(const size_t *)a < *(const size_t *)b);
}

/* The pattern of a column is the union of the outer products that start there and of the remaining
 * rows of its children in the elimination tree. Both kinds are in one linked list per column. */
sparse sparse_create_pattern(const context *ctx, size_t order, size_t count, size_t width,
                             const size_t *indices) {
  size_t *list_head = allocate_filled(ctx, order, NONE),
         *next = ALLOCATE(ctx, size_t, count + order);
  size_t *last_column = allocate_filled(ctx, order, NONE),
         *starts = allocate_filled(ctx, order + 1, 0);
  size_t capacity = 2 * order + count * width, *rows = ALLOCATE(ctx, size_t, capacity), j = 0;
  for (size_t k = 0; k < count; k++)
    next[k] = list_head[indices[k * width]], list_head[indices[k * width]] = k;
  for (; j < order; j++) {
    size_t end = starts[j];
    if (end + order > capacity)
      rows = memcpy(ALLOCATE(ctx, size_t, capacity *= 2), rows, end * sizeof *rows);
    rows[end++] = last_column[j] = j;
    for (size_t k = list_head[j]; k != NONE; k = next[k]) {
      const size_t *row = k < count ? indices + k * width : rows + starts[k - count] + 1;
      for (const size_t *rows_end = k < count ? row + width : rows + starts[k - count + 1];
           row < rows_end; row++)
        if (last_column[*row] != j)
          last_column[*row] = j, rows[end++] = *row;
    }
    if ((end - starts[j] - 1) * INVERSE_DENSITY_THRESHOLD > order - j)
      break;
    qsort(rows + starts[j], end - starts[j], sizeof *rows, compare_sizes);
    starts[j + 1] = end;
    if (end > starts[j] + 1)
      next[count + j] = list_head[rows[starts[j] + 1]], list_head[rows[starts[j] + 1]] = count + j;
  }
  return sparse_allocate_like(
      ctx, (sparse){.order = order, .dense_start = j, .starts = starts, .rows = rows});
}

static size_t get_dense_order(const sparse *a) { return a->order - a->dense_start; }

sparse sparse_allocate_like(const context *ctx, sparse pattern) {
  pattern.values = ALLOCATE(ctx, double, pattern.starts[pattern.dense_start]);
  pattern.dense_block =
      ALLOCATE(ctx, double, get_dense_order(&pattern) * get_dense_order(&pattern));
  return pattern;
}

void sparse_set_identity(const sparse *a) {
  memset(a->values, 0, a->starts[a->dense_start] * sizeof(double));
  memset(a->dense_block, 0, get_dense_order(a) * get_dense_order(a) * sizeof(double));
  for (size_t j = 0; j < a->order; j++)
    *sparse_get_entry(a, j, j) = 1;
}

void sparse_add_outer(const sparse *a, double c, size_t count, const size_t *indices,
                      const double *x) {
  for (size_t j = 0; j < count; j++)
    for (size_t i = j; i < count; i++)
      *sparse_get_entry(a, indices[i], indices[j]) += c * x[i] * x[j];
}

double sparse_compute_quadratic_form(const sparse *a, size_t count, const size_t *indices,
                                     const double *x) {
  double sum = 0;
  for (size_t j = 0; j < count; j++)
    for (size_t i = j; i < count; i++)
      sum += (i == j ? 1 : 2) * *sparse_get_entry(a, indices[i], indices[j]) * x[i] * x[j];
  return sum;
}

enum { COLUMNS_PER_POLL = 256 };

status sparse_factorize_cholesky(const context *ctx, const sparse *a, double *log_determinant) {
  *log_determinant = 0;
  for (size_t j = 0; j < a->dense_start; j++) {
    double *column = a->values + a->starts[j];
    const size_t subdiagonal_count = a->starts[j + 1] - a->starts[j] - 1;
    if (!(column[0] > 0))
      return STATUS_NOT_POSITIVE_DEFINITE;
    *log_determinant += log(column[0]);
    column[0] = sqrt(column[0]);
    for (size_t i = 1; i <= subdiagonal_count; i++)
      column[i] /= column[0];
    sparse_add_outer(a, -1, subdiagonal_count, a->rows + a->starts[j] + 1, column + 1);
    if (j % COLUMNS_PER_POLL == 0)
      ctx->poll();
  }
  const size_t n = get_dense_order(a);
  const status dense_status = cholesky_factorize(ctx, n, a->dense_block, n);
  *log_determinant +=
      dense_status == STATUS_OK ? cholesky_compute_log_determinant(n, a->dense_block, n) : 0;
  return dense_status;
}

static void solve_forward(const sparse *l, double *b) {
  for (size_t j = 0; j < l->dense_start; j++) {
    const double x = b[j] /= l->values[l->starts[j]];
    for (size_t k = l->starts[j] + 1; k < l->starts[j + 1]; k++)
      b[l->rows[k]] -= l->values[k] * x;
  }
}

static void solve_backward(const sparse *l, double *b) {
  for (size_t j = l->dense_start; j-- > 0;) {
    double x = b[j];
    for (size_t k = l->starts[j] + 1; k < l->starts[j + 1]; k++)
      x -= l->values[k] * b[l->rows[k]];
    b[j] = x / l->values[l->starts[j]];
  }
}

void sparse_solve(const context *ctx, transposition trans_l, const sparse *l, size_t k, double *b) {
  for (size_t c = 0; trans_l == PLAIN && c < k; c++)
    solve_forward(l, b + c * l->order);
  solve_triangular_left(ctx, trans_l, get_dense_order(l), l->dense_block, get_dense_order(l), k,
                        b + l->dense_start, l->order);
  for (size_t c = 0; trans_l == TRANSPOSED && c < k; c++)
    solve_backward(l, b + c * l->order);
}

/* With v the subdiagonal of column j of L divided by its pivot, the subdiagonal of column j of the
 * inverse Z is -Z v. */
void sparse_compute_selected_inverse(const context *ctx, const sparse *l, const sparse *inverse) {
  cholesky_invert(ctx, get_dense_order(l), l->dense_block, inverse->dense_block,
                  get_dense_order(l));
  for (size_t j = l->dense_start; j-- > 0;) {
    const size_t count = l->starts[j + 1] - l->starts[j], *rows = l->rows + l->starts[j];
    const double *column = l->values + l->starts[j];
    double *z = memset(inverse->values + l->starts[j], 0, count * sizeof *z);
    z[0] = 1 / column[0];
    for (size_t b = 1; b < count; b++) {
      double sum = z[b] + *sparse_get_entry(inverse, rows[b], rows[b]) * column[b];
      for (size_t a = b + 1; a < count; a++) {
        const double entry = *sparse_get_entry(inverse, rows[a], rows[b]);
        sum += entry * column[a], z[a] += entry * column[b];
      }
      z[b] = -sum / column[0];
      z[0] -= z[b] * column[b];
    }
    z[0] /= column[0];
    if (j % COLUMNS_PER_POLL == 0)
      ctx->poll();
  }
}

/* Eliminates the first nonzero of x until all lie in the dense block, whose inverse is complete.
 * Each step merges x with a column of L into the other half of the buffers. */
double sparse_compute_inverse_quadratic_form(const sparse *l, const sparse *inverse, size_t count,
                                             size_t *indices, double *x) {
  double sum = 0;
  size_t source = 0;
  while (count > 0 && indices[source] < l->dense_start) {
    const size_t j = indices[source], end = source + count, target = l->order - source;
    const double solved = x[source] / l->values[l->starts[j]];
    sum += solved * solved;
    count = 0;
    for (size_t i = source + 1, k = l->starts[j] + 1; i < end || k < l->starts[j + 1]; count++) {
      const size_t x_index = i < end ? indices[i] : NONE,
                   column_index = k < l->starts[j + 1] ? l->rows[k] : NONE;
      indices[target + count] = min_size(x_index, column_index);
      x[target + count] = (x_index <= column_index ? x[i++] : 0) -
                          (column_index <= x_index ? l->values[k++] * solved : 0);
    }
    source = target;
  }
  return sum + sparse_compute_quadratic_form(inverse, count, indices + source, x + source);
}
