#include "kernel/levels.h"

#include <math.h>

struct level_table {
  const kernel_node *leaf;
  size_t levels, rank;
  size_t *loading_offsets;  /* per level: parameter index of its first loading */
  size_t *gradient_indices; /* per parameter: its index in the gradient, if it is free */
  double *rows;             /* `rank` per level, omitting a 1 that has a separate column */
  double *row_derivatives;  /* per parameter: derivative of its row entry, at fixed norm */
  double mean_variance;
};

static size_t count_loadings(size_t level, size_t levels, size_t rank) {
  return rank == levels ? level : min_size(level + 1, rank);
}

size_t levels_count_parameters(size_t levels, size_t rank) {
  size_t count = levels;
  for (size_t a = 0; a < levels; a++)
    count += count_loadings(a, levels, rank);
  return count;
}

static void fill_row(level_table *t, size_t a) {
  const size_t count = count_loadings(a, t->levels, t->rank);
  const double *loadings = t->leaf->parameters + t->loading_offsets[a], sd = t->leaf->parameters[a];
  double *row = t->rows + a * t->rank, squared_norm = 1;
  for (size_t j = 0; j < count; j++) {
    row[j] = sinh(loadings[j]);
    squared_norm += row[j] * row[j];
  }
  const double factor = sd / sqrt(squared_norm);
  for (size_t j = 0; j < count; j++) {
    t->row_derivatives[t->loading_offsets[a] + j] = factor * sqrt(1 + row[j] * row[j]);
    row[j] *= factor;
  }
  if (t->rank == t->levels)
    row[a] = factor;
  t->mean_variance += sd * sd / (double)t->levels;
}

const level_table *levels_create_table(const context *ctx, const kernel_node *leaf) {
  const size_t levels = leaf->levels, rank = (size_t)leaf_get_shape(leaf),
               count = leaf->scale_count;
  level_table *t = ALLOCATE(ctx, level_table, 1);
  *t = (level_table){leaf,
                     levels,
                     rank,
                     ALLOCATE(ctx, size_t, levels),
                     ALLOCATE(ctx, size_t, count),
                     allocate_zeros(ctx, levels * rank),
                     ALLOCATE(ctx, double, count),
                     0};
  for (size_t i = 0, gradient_index = 0; i < count; gradient_index += leaf->free[i++] != 0)
    t->gradient_indices[i] = gradient_index;
  for (size_t a = 0, offset = levels; a < levels; offset += count_loadings(a++, levels, rank)) {
    t->loading_offsets[a] = offset;
    fill_row(t, a);
  }
  return t;
}

/* The derivatives of r_a'r_b in the parameters of a. */
static void add_partials(const level_table *t, size_t a, size_t b, double value, double *partials,
                         size_t stride) {
  const double *row_a = t->rows + a * t->rank, *row_b = t->rows + b * t->rank;
  const double sd = t->leaf->parameters[a];
  if (t->leaf->free[a])
    partials[t->gradient_indices[a] * stride] += value;
  for (size_t j = 0, i = t->loading_offsets[a]; a != b && j < count_loadings(a, t->levels, t->rank);
       j++, i++)
    if (t->leaf->free[i])
      partials[t->gradient_indices[i] * stride] +=
          t->row_derivatives[i] * (row_b[j] - value * row_a[j] / (sd * sd));
}

double levels_compute_covariance(const level_table *t, double a, double b, double *partials,
                                 size_t stride) {
  if (!(a >= 1 && a <= (double)t->levels && b >= 1 && b <= (double)t->levels))
    return a == b ? t->mean_variance : 0;
  const size_t i = (size_t)a - 1, k = (size_t)b - 1;
  double value = i == k ? t->leaf->parameters[i] * t->leaf->parameters[i] : 0;
  for (size_t j = 0; i != k && j < t->rank; j++)
    value += t->rows[j + i * t->rank] * t->rows[j + k * t->rank];
  if (partials) {
    add_partials(t, i, k, value, partials, stride);
    add_partials(t, k, i, value, partials, stride);
  }
  return value;
}
