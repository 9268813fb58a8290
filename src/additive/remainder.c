#include "additive/remainder.h"

#include <string.h>

#include "additive/prior.h"
#include "base/dot.h"
#include "base/sort.h"
#include "kernel/matrix.h"

static double get_level_code(const additive_term *term, points x, size_t i) {
  return term->level_input == NO_INPUT ? 1 : x.x[i + (size_t)term->level_input * x.stride];
}

static bool is_interpolated(const additive_term *term, points x, size_t i) {
  bool is_inside = term_get_level(term, x, (effect_rows){0}, i) > 0;
  for (const axis *a = term->axes; a < term->axes + term->axis_count; a++)
    is_inside &= axis_contains(a, x.x[i + a->input * x.stride]);
  return is_inside;
}

static void krige_from_pivots(const context *ctx, const additive_term *term, remainder_rows *out) {
  const size_t count = out->x.n, rank = term->rank;
  out->kriged = ALLOCATE(ctx, double, count *rank);
  out->weights = allocate_zeros(ctx, count * term->width);
  const size_t mark = ctx->mark(ctx);
  size_t *pivots = ALLOCATE(ctx, size_t, rank);
  double *factor = ALLOCATE(ctx, double, rank *rank);
  for (size_t j = 0; j < rank; j++) {
    pivots[j] = (size_t)term->pivots[j];
    transpose_matrix(rank, 1, term->cholesky + pivots[j] * rank, rank, factor + j, rank);
  }
  const points x = points_select(ctx, out->x, NULL, count);
  for (size_t i = 0; term->level_input != NO_INPUT && i < count; i++)
    if (term_get_level(term, x, (effect_rows){0}, i) > 0) /* the knots have the first level */
      ((double *)x.x)[i + (size_t)term->level_input * x.stride] = 1;
  kernel_fill_matrix(ctx, term->kernel, x, points_select(ctx, term->knots, pivots, rank), false,
                     out->kriged, count);
  solve_triangular_right(ctx, TRANSPOSED, rank, factor, rank, count, out->kriged, count);
  double *weights = copy_doubles(ctx, count * rank, out->kriged);
  solve_triangular_right(ctx, PLAIN, rank, factor, rank, count, weights, count);
  scatter_columns(count, weights, pivots, rank, out->weights);
  prior_convert_to_coefficients(ctx, term, count, out->weights);
  ctx->release(ctx, mark);
}

remainder_rows remainder_find_rows(const context *ctx, const additive_term *term, points x) {
  size_t count = 0;
  for (size_t i = 0; i < x.n; i++)
    count += !is_interpolated(term, x, i);
  if (count == 0)
    return (remainder_rows){0};
  size_t *rows = ALLOCATE(ctx, size_t, count);
  double *codes = ALLOCATE(ctx, double, count);
  for (size_t i = 0, k = 0; i < x.n; i++)
    if (!is_interpolated(term, x, i))
      rows[k] = i, codes[k++] = get_level_code(term, x, i);
  remainder_rows outside = {.rows = compute_sort_order(ctx, count, codes)};
  for (size_t k = 0; k < count; k++)
    outside.rows[k] = rows[outside.rows[k]];
  outside.x = points_select(ctx, x, outside.rows, count);
  krige_from_pivots(ctx, term, &outside);
  return outside;
}

/* The number of rows from `first` on that have its level. */
static size_t count_level_rows(const additive_term *term, points x, size_t first) {
  size_t end = first + 1;
  while (end < x.n && get_level_code(term, x, end) == get_level_code(term, x, first))
    end++;
  return end - first;
}

/* The lower triangle, for `count` rows of one level. */
static double *compute_remainder_covariance(const context *ctx, const additive_term *term,
                                            remainder_rows outside, size_t first, size_t count) {
  const points x = points_slice(outside.x, first, count);
  double *covariance = allocate_zeros(ctx, count * count);
  kernel_fill_matrix(ctx, term->kernel, x, x, true, covariance, count);
  update_symmetric_rank_k(ctx, PLAIN, count, term->rank, -1, outside.kriged + first, outside.x.n, 1,
                          covariance, count);
  return covariance;
}

void remainder_add_covariance(const context *ctx, const additive_term *term, remainder_rows outside,
                              const gp_conditional *rows) {
  const size_t n = outside.x.n, mark = ctx->mark(ctx);
  if (n == 0 || !rows->variance)
    return;
  double *variance = ALLOCATE(ctx, double, n);
  kernel_compute_diagonal(ctx, term->kernel, outside.x, variance);
  for (size_t j = 0; j < term->rank; j++)
    add_products(ctx->isa, n, -1, outside.kriged + j * n, outside.kriged + j * n, variance);
  for (size_t k = 0; k < n; k++)
    rows->variance[outside.rows[k]] += variance[k];
  for (size_t first = 0, count = 0; rows->covariance && first < n; first += count) {
    count = count_level_rows(term, outside.x, first);
    const double *covariance = compute_remainder_covariance(ctx, term, outside, first, count);
    const size_t *index = outside.rows + first;
    for (size_t j = 0; j < count; j++)
      for (size_t i = j; i < count; i++)
        rows->covariance[index[i] + index[j] * rows->x.n] += covariance[i + j * count];
  }
  ctx->release(ctx, mark);
}

void remainder_add_draws(const context *ctx, const additive_term *term, remainder_rows outside,
                         size_t row_count, size_t draws, normal_source *normals, double *out) {
  for (size_t first = 0, count = 0; first < outside.x.n; first += count) {
    const size_t mark = ctx->mark(ctx);
    count = count_level_rows(term, outside.x, first);
    double *root = ALLOCATE(ctx, double, count *count);
    const size_t rank = compute_semidefinite_root(
        ctx, count, compute_remainder_covariance(ctx, term, outside, first, count), root);
    double *z = ALLOCATE(ctx, double, (rank + count) * draws), *values = z + rank * draws;
    normals(rank * draws, z);
    multiply_matrices(ctx, PLAIN, PLAIN, count, draws, rank, 1, root, count, z, rank, 0, values,
                      count);
    for (size_t j = 0; j < draws; j++)
      for (size_t i = 0; i < count; i++)
        out[outside.rows[first + i] + j * row_count] += values[i + j * count];
    ctx->release(ctx, mark);
  }
}
