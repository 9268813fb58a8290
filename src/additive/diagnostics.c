#include "additive/diagnostics.h"

#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "kernel/matrix.h"

/* Adds the squares of each column of `root`, which has `rows` rows, to `variances`. */
static void add_column_squares(const context *ctx, size_t rows, size_t columns, const double *root,
                               double *variances) {
  for (size_t j = 0; j < columns; j++)
    variances[j] += compute_dot_product(ctx->isa, rows, root + j * rows, root + j * rows);
}

/* The features are linear in independent normals: those of the global panel, of the trend, and of
 * their own level. */
feature_posterior additive_compute_feature_posterior(const context *ctx,
                                                     const additive_system *self,
                                                     const double *trend_correction,
                                                     const double *trend_factor, double variance) {
  const additive_layout *layout = self->layout;
  const size_t count = layout_count_features(layout), rank = layout->global.rank;
  const size_t local_count = count - rank, local_rank = layout->local.rank, q = layout->q,
               p = q - 1;
  const feature_posterior out = {ALLOCATE(ctx, double, count), allocate_zeros(ctx, count),
                                 ALLOCATE(ctx, double, rank *rank)};
  for (size_t j = 0; j < count; j++)
    out.means[j] = (self->features[p + j * q] -
                    compute_dot_product(ctx->isa, p, self->features + j * q, trend_correction)) /
                   sqrt(variance);
  const size_t rows = rank + p;
  double *root = allocate_zeros(ctx, rows * count), *global = root + rows * local_count;
  for (size_t j = 0; j < rank; j++)
    global[j + j * rows] = 1;
  system_back_substitute(ctx, self, rows, root);
  for (size_t j = 0; j < count; j++)
    memcpy(root + rank + j * rows, self->features + j * q, p * sizeof *root);
  solve_triangular_left(ctx, PLAIN, p, trend_factor, p, count, root + rank, rows);
  add_column_squares(ctx, rows, count, root, out.variances);
  update_symmetric_rank_k(ctx, TRANSPOSED, rank, rows, 1, global, rows, 0, out.covariance, rank);
  symmetrize_from_lower(rank, out.covariance, rank);
  const context serial = with_single_thread(ctx);
  double *inverse = ALLOCATE(ctx, double, local_rank *local_rank);
  for (size_t level = 0; level < layout->level_count; level++) {
    cholesky_invert(&serial, local_rank, system_get_local_factor(self, level), inverse, local_rank);
    for (size_t j = 0; j < local_rank; j++)
      out.variances[level * local_rank + j] += inverse[j + j * local_rank];
  }
  return out;
}

/* The error is evaluated midway between the knots, on a line through the grid. Between two knots
 * its mean square is about half of that. */
double additive_compute_omitted_edf(const context *ctx, const additive_term *term, const axis *a) {
  const size_t m = max_size(a->size, SPLINE_ORDER), count = 2 * m - 1, mark = ctx->mark(ctx);
  size_t *rows = ALLOCATE(ctx, size_t, count), inner = 1;
  for (size_t i = 0; i < count; i++)
    rows[i] = term->width - 1;
  const points line = points_select(ctx, term->knots, rows, count);
  double *x = (double *)line.x + a->input * line.stride;
  /* One row per midpoint: minus the interpolation weights of the knots, then its own weight 1. */
  double *errors = allocate_zeros(ctx, (m - 1) * count), basis[SPLINE_ORDER];
  memcpy(x, a->knots, m * sizeof *x);
  for (size_t i = 0; i + 1 < m; i++) {
    x[m + i] = (x[i] + x[i + 1]) / 2;
    const size_t interval = spline_find_interval(&a->spline, x[m + i]);
    spline_evaluate_basis(&a->spline, interval, x[m + i], 0, basis);
    for (size_t k = 0; k < SPLINE_ORDER; k++)
      errors[i + (interval + k) * (m - 1)] = -basis[k];
    errors[i + (m + i) * (m - 1)] = 1;
  }
  axis_solve(ctx->isa, a, TRANSPOSED, m - 1, 1, errors);
  double *covariance = ALLOCATE(ctx, double, count *count);
  double *product = ALLOCATE(ctx, double, (m - 1) * count), *variances = allocate_zeros(ctx, m);
  kernel_fill_matrix(ctx, term->kernel, line, line, false, covariance, count);
  multiply_matrices(ctx, PLAIN, PLAIN, m - 1, count, count, 1, errors, m - 1, covariance, count, 0,
                    product, m - 1);
  for (size_t j = 0; j < count; j++)
    add_products(ctx->isa, m - 1, 1, errors + j * (m - 1), product + j * (m - 1), variances);
  for (const axis *earlier = term->axes; earlier < a; earlier++)
    inner *= earlier->size;
  double sum = 0;
  for (size_t i = 0; i < term->width; i++) {
    const size_t knot = i / inner % m;
    sum += term->means[i] * (variances[knot - (knot > 0)] + variances[min_size(knot, m - 2)]) / 4;
  }
  ctx->release(ctx, mark);
  return fmax(sum, 0) * term->precision;
}

/* Per bin, the sums of the first, second and fourth powers of the residuals. */
typedef struct {
  double first, second, fourth;
} power_sums;

/* The sum of squares of the Haar coefficients that span `length` bins, without the squares of
 * single residuals. That has mean 0, and this estimate of its variance holds for unequal variances.
 */
static double compute_haar_score(const power_sums *bins, size_t count, size_t length) {
  double statistic = 0, variance = 0;
  for (size_t j = 0; j + length <= count; j += length) {
    power_sums sums = {0, 0, 0};
    for (size_t k = 0; k < length; k++) {
      sums.first += 2 * k < length ? bins[j + k].first : -bins[j + k].first;
      sums.second += bins[j + k].second, sums.fourth += bins[j + k].fourth;
    }
    statistic += sums.first * sums.first - sums.second;
    variance += 2 * (sums.second * sums.second - sums.fourth);
  }
  return variance > 0 ? statistic / sqrt(variance) : 0;
}

void additive_compute_residual_scores(const context *ctx, const additive_layout *layout,
                                      const additive_term *term, const axis *a, const double *alpha,
                                      double *scores) {
  enum { BINS = 1 << (RESOLUTION_COUNT - 2) };
  const points x = layout->problem->x;
  const size_t count = a->spline.intervals * BINS, mark = ctx->mark(ctx);
  power_sums *bins = memset(ALLOCATE(ctx, power_sums, count), 0, count * sizeof *bins);
  size_t intervals[ROW_BLOCK];
  for (size_t first = 0; first < x.n; first += ROW_BLOCK) {
    const points block = points_slice(x, first, min_size(ROW_BLOCK, x.n - first));
    const double *values = block.x + a->input * x.stride;
    axis_find_intervals(a, block.n, values, intervals);
    for (size_t i = 0; i < block.n; i++) {
      const double *ends = a->spline.breaks + intervals[i];
      const double position = BINS * (values[i] - ends[0]) / (ends[1] - ends[0]);
      const double residual = alpha[first + i] * term_compute_multiplier(term, block, i);
      power_sums *bin = bins + intervals[i] * BINS +
                        (position > 0 ? position < BINS ? (size_t)position : BINS - 1 : 0);
      bin->first += residual, bin->second += residual * residual;
      bin->fourth += residual * residual * residual * residual;
    }
  }
  for (size_t k = 0; k < RESOLUTION_COUNT; k++)
    scores[k] = compute_haar_score(bins, count, 4 * BINS >> k);
  ctx->release(ctx, mark);
}
