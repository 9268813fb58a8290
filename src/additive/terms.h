/* The terms of an additive model, and the columns of its design matrix X.
 *
 * A term is a term of the kernel's sum, or a grouping of random effects. It has `width`
 * coefficients for each of its levels, with the same prior. Those of a kernel term belong to the
 * tensor product of its axes, whose first index varies fastest.
 *
 * The terms that share the levels with most coefficients are local; the others are global. A row
 * has one local level, so the Gram matrix of [X V] is an arrow. It is stored with `height` rows,
 * and one panel of columns per local level, followed by the global panel:
 *
 *   local_width    | G_11 | G_22 | ... |            |
 *   global_width   | G_g1 | G_g2 | ... | G_gg  G_gV |
 *   q              | G_V1 | G_V2 | ... | G_Vg  G_VV |
 */
#ifndef RKHS_ADDITIVE_TERMS_H
#define RKHS_ADDITIVE_TERMS_H

#include "additive/axis.h"
#include "effects/layout.h"

enum { MAX_AXES = 4, NO_INPUT = -1 };

/* The mean over the rows is subtracted from the whole term, or along each axis in turn. */
typedef enum { CENTRING_NONE, CENTRING_TERM, CENTRING_AXES, CENTRING_COUNT } centring;

typedef struct additive_term {
  size_t node; /* the root of its subtree in the problem's kernel */
  axis axes[MAX_AXES];
  size_t axis_count;
  /* The kernel is proportional to `multiplier_input`, and zero between different levels of
   * `level_input`. Either may be NO_INPUT. */
  int multiplier_input, level_input;
  size_t level_count;
  centring centring;

  /* Set by terms_build_layout(): */
  const kernel *kernel; /* the subtree; NULL for a grouping */
  const grouping *grouping;
  points knots;
  size_t index; /* in the problem's terms, which are followed by its groupings */
  size_t width, segment_count;
  size_t first_row; /* in the Gram matrix */
  size_t first_parameter, parameter_count;
  bool is_local;
  double *means; /* the weights of the values at the knots in the mean over the rows */

  /* Set by the functions of prior.h: */
  double precision; /* the sum over the rows of multiplier^2 / D */
  size_t rank;
  int *pivots;
  double *cholesky; /* rank by width: the pivoted factor of the kernel at the knots, transposed */
  double *loadings; /* rank by width: R', where the coefficients are R times standard normals */
} additive_term;

/* The terms of one panel. `width` and `rank` count one local level, or all global ones. */
typedef struct {
  additive_term *terms;
  size_t count, width, rank;
} term_set;

typedef struct {
  const gp_problem *problem;
  effect_layout effects;
  term_set all, local, global; /* `all` is the local terms followed by the global ones */
  size_t level_count, q;       /* of the local terms; the number of columns of V */
  size_t height, column_count; /* of the Gram matrix */
  size_t stride;               /* its leading dimension, with room for a segment's padding */
  size_t segment_count;        /* of a row of X */
} additive_layout;

#define EACH_TERM(term, set)                                                                       \
  for (additive_term * (term) = (set).terms; (term) < (set).terms + (set).count; (term)++)

additive_layout *terms_build_layout(const context *ctx, const gp_problem *problem);

/* The number of levels that a term has in one panel. */
static inline size_t term_count_blocks(const additive_term *term) {
  return term->is_local ? 1 : term->level_count;
}

/* The first column of the global panel. */
static inline size_t layout_get_global_column(const additive_layout *layout) {
  return layout->level_count * layout->local.width;
}

/* The first row and column of one level of a term, counted from 0. */
static inline size_t term_get_row(const additive_term *term, size_t level) {
  return term->first_row + (term->is_local ? 0 : level * term->width);
}

static inline size_t term_get_column(const additive_layout *layout, const additive_term *term,
                                     size_t level) {
  return term->is_local
             ? level * layout->local.width + term->first_row
             : layout_get_global_column(layout) + term_get_row(term, level) - layout->local.width;
}

/* The number of doubles of a matrix in the layout of the Gram matrix. */
static inline size_t layout_get_arrow_size(const additive_layout *layout) {
  return layout->stride * (layout->column_count + SPLINE_ORDER);
}

/* The first entry of G_gg in such a matrix. */
static inline double *layout_get_global_panel(const additive_layout *layout, double *matrix) {
  return matrix + layout->local.width + layout_get_global_column(layout) * layout->stride;
}

/* The factor of a kernel term at row i: its multiplier, differentiated as the row asks, and 0 for
 * a derivative in an input that the term does not use. */
static inline double term_compute_multiplier(const additive_term *term, points x, size_t i) {
  double multiplier =
      term->multiplier_input == NO_INPUT ? 1 : x.x[i + (size_t)term->multiplier_input * x.stride];
  for (size_t j = 0; x.orders && j < x.d; j++) {
    const int order = x.orders[i + j * x.stride];
    if (order > 0 && !term->kernel->nodes->uses[j])
      return 0;
    if (order > 0 && (int)j == term->multiplier_input)
      multiplier = order == 1;
  }
  return multiplier;
}

/* The level of row i, counted from 1; or 0 if it has none, or one without coefficients. */
size_t term_get_level(const additive_term *term, points x, effect_rows effects, size_t i);

#endif
