#include "effects/layout.h"

#include <math.h>
#include <string.h>

static size_t get_level(const grouping *g, effect_rows rows, size_t i) {
  return rows.levels ? (size_t)rows.levels[i + g->index * rows.stride] : 0;
}

static size_t get_level_index(const grouping *g, size_t level) {
  return level <= g->max_level ? g->level_indices[level] : 0;
}

static bool is_new_level(const grouping *g, size_t level) {
  return level > 0 && !get_level_index(g, level);
}

/* Assigns 1-based indices to the levels of n rows. Unless `known` is NULL, skips its levels. */
static void index_levels(const context *ctx, grouping *g, effect_rows rows, size_t n,
                         const grouping *known) {
  g->observed_count = g->max_level = 0;
  for (size_t i = 0; i < n; i++)
    g->max_level = max_size(g->max_level, get_level(g, rows, i));
  g->level_indices =
      memset(ALLOCATE(ctx, size_t, g->max_level + 1), 0, (g->max_level + 1) * sizeof(size_t));
  for (size_t i = 0; i < n; i++)
    g->level_indices[get_level(g, rows, i)] = !known || is_new_level(known, get_level(g, rows, i));
  for (size_t level = 1; level <= g->max_level; level++)
    g->level_indices[level] = g->level_indices[level] ? ++g->observed_count : 0;
}

effect_layout effects_build_layout(const context *ctx, const gp_problem *problem) {
  const gp_effects *effects = &problem->effects;
  effect_layout layout = {effects, ALLOCATE(ctx, grouping, effects->count), 0, 0};
  for (size_t k = 0, parameter = 0; k < effects->count; k++) {
    const size_t width = (size_t)effects->widths[k];
    grouping g = {width, k, layout.width, parameter, .root = allocate_zeros(ctx, width * width)};
    index_levels(ctx, &g, effects->rows, problem->x.n, NULL);
    layout.width += width, parameter += effects_count_parameters(width);
    grouping *slot = layout.groupings + k;
    for (; slot > layout.groupings &&
           slot[-1].observed_count * slot[-1].width < g.observed_count * width;
         slot--)
      *slot = slot[-1];
    *slot = g;
  }
  for (grouping *g = layout.groupings; g < layout.groupings + effects->count; g++)
    g->first_column = layout.columns, layout.columns += g->observed_count * g->width;
  return layout;
}

#define EACH_GROUPING(g, layout)                                                                   \
  for (const grouping *(g) = (layout)->groupings;                                                  \
       (g) < (layout)->groupings + (layout)->effects->count; (g)++)

size_t effects_get_level_index(const grouping *g, effect_rows rows, size_t i) {
  return get_level_index(g, get_level(g, rows, i));
}

void effects_update_roots(const effect_layout *layout) {
  EACH_GROUPING (g, layout) {
    const double *variances = layout->effects->parameters + g->first_parameter;
    const double *subdiagonal = variances + g->width;
    for (size_t j = 0; j < g->width; j++)
      for (size_t i = j; i < g->width; i++)
        g->root[i + j * g->width] = sqrt(variances[j]) * (i == j ? 1 : *subdiagonal++);
  }
}

static double compute_entry(const grouping *g, effect_rows rows, size_t i, size_t j) {
  double sum = 0;
  for (size_t k = j; k < g->width; k++)
    sum += rows.design[i + (g->first_design + k) * rows.stride] * g->root[k + j * g->width];
  return sum;
}

size_t effects_get_row_entries(const effect_layout *layout, effect_rows rows, size_t i,
                               size_t *columns, double *values) {
  size_t count = 0;
  EACH_GROUPING (g, layout) {
    const size_t level_index = effects_get_level_index(g, rows, i);
    for (size_t j = 0; level_index && j < g->width; j++, count++)
      columns[count] = g->first_column + (level_index - 1) * g->width + j,
      values[count] = compute_entry(g, rows, i, j);
  }
  return count;
}

static double compute_prior_covariance(const grouping *g, effect_rows rows, size_t a, size_t b) {
  double sum = 0;
  for (size_t j = 0; get_level(g, rows, a) == get_level(g, rows, b) && j < g->width; j++)
    sum += compute_entry(g, rows, a, j) * compute_entry(g, rows, b, j);
  return sum;
}

void effects_add_new_levels(const effect_layout *layout, const gp_conditional *rows) {
  const size_t m = rows->x.n;
  EACH_GROUPING (g, layout)
    for (size_t b = 0; rows->variance && b < m; b++) {
      if (!is_new_level(g, get_level(g, rows->effects, b)))
        continue;
      rows->variance[b] += compute_prior_covariance(g, rows->effects, b, b);
      for (size_t a = b; rows->covariance && a < m; a++)
        rows->covariance[a + b * m] += compute_prior_covariance(g, rows->effects, a, b);
    }
}

void effects_draw_new_levels(const context *ctx, const effect_layout *layout,
                             const gp_conditional *rows, size_t draws, normal_source *normals,
                             double *out) {
  const size_t m = rows->x.n;
  EACH_GROUPING (g, layout) {
    grouping new_levels = *g;
    index_levels(ctx, &new_levels, rows->effects, m, g);
    double *effects = ALLOCATE(ctx, double, new_levels.observed_count * g->width);
    for (size_t k = 0; new_levels.observed_count > 0 && k < draws; k++) {
      normals(new_levels.observed_count * g->width, effects);
      for (size_t i = 0; i < m; i++) {
        const size_t level_index = new_levels.level_indices[get_level(g, rows->effects, i)];
        for (size_t j = 0; level_index && j < g->width; j++)
          out[i + k * m] +=
              compute_entry(g, rows->effects, i, j) * effects[(level_index - 1) * g->width + j];
      }
      ctx->poll();
    }
  }
}

column_gradient new_column_gradient(const context *ctx, const sparse *factor, const sparse *inverse,
                                    const double *coefficients, size_t q, gp_combinations c,
                                    size_t count) {
  const size_t r = factor->order;
  const column_gradient terms = {factor, inverse, c, ALLOCATE(ctx, double, r *c.count),
                                 allocate_zeros(ctx, r * (count + 1))};
  multiply_matrices(ctx, PLAIN, PLAIN, r, c.count, q, 1, coefficients, r, c.b, q, 0, terms.c, r);
  memcpy(terms.images + r * count, terms.c, r * sizeof(double));
  return terms;
}

/* Derivative of the criterion for E = a e_j' + e_j a' in each level of the grouping. */
static double compute_directional_derivative(const grouping *g, const double *a, size_t j,
                                             const column_gradient *terms, double *image) {
  const size_t order = terms->factor->order;
  double sum = 0;
  for (size_t first = g->first_column; first < g->first_column + g->observed_count * g->width;
       first += g->width)
    for (size_t i = 0; i < g->width; i++) {
      const size_t row = first + i, column = first + j;
      double entry = (i == j) - *sparse_get_entry(terms->inverse, max_size(row, column),
                                                  min_size(row, column));
      for (size_t k = 0; k < terms->combinations.count; k++)
        entry -= combination_get_sign(terms->combinations, k) * terms->c[row + k * order] *
                 terms->c[column + k * order];
      sum += 2 * a[i] * entry;
      image[row] += a[i] * terms->c[column], image[column] += a[i] * terms->c[row];
    }
  return sum;
}

/* A log variance has a = e_j/2, and entry (i, j) of L has a = R_jj R^-1 e_i. */
void effects_compute_gradient(const context *ctx, const effect_layout *layout,
                              const column_gradient *terms, double *gradient) {
  EACH_GROUPING (g, layout) {
    const size_t width = g->width;
    double *a = ALLOCATE(ctx, double, width);
    for (size_t j = 0, subdiagonal_index = width; j < width; j++)
      for (size_t i = j; i < width; i++) {
        const size_t k = g->first_parameter + (i == j ? j : subdiagonal_index++);
        memset(a, 0, width * sizeof *a);
        a[i] = i == j ? 0.5 : g->root[j + j * width];
        solve_triangular_left(ctx, PLAIN, width, g->root, width, i != j, a, width);
        gradient[k] =
            compute_directional_derivative(g, a, j, terms, terms->images + k * layout->columns);
      }
  }
}

double *effects_compute_information(const context *ctx, const column_gradient *terms,
                                    size_t count) {
  const size_t order = terms->factor->order;
  double *information = allocate_zeros(ctx, count * count);
  update_symmetric_rank_k(ctx, TRANSPOSED, count, order, 1, terms->images, order, 0, information,
                          count);
  sparse_solve(ctx, PLAIN, terms->factor, count, terms->images);
  update_symmetric_rank_k(ctx, TRANSPOSED, count, order, -1, terms->images, order, 1, information,
                          count);
  symmetrize_from_lower(count, information, count);
  return information;
}
