/* Random effects as columns U with independent standard normal coefficients, which add U U' to A.
 * Each level observed at the sites has one column per effect of its grouping. A row's entries in
 * these columns are its design times `root` R, where R R' is the covariance of the effects. */
#ifndef RKHS_EFFECTS_LAYOUT_H
#define RKHS_EFFECTS_LAYOUT_H

#include "base/sparse.h"
#include "solver/solver.h"

typedef struct {
  size_t width, index, first_design, first_parameter; /* offsets into `gp_effects` */
  size_t first_column, observed_count, max_level;
  size_t *level_indices; /* per level: 1-based index among the observed levels, or 0 */
  double *root;
} grouping;

/* Groupings are sorted by decreasing column count, which minimizes fill-in. */
typedef struct {
  const gp_effects *effects;
  grouping *groupings;
  size_t columns, width; /* column count of U, and nonzero count per row */
} effect_layout;

effect_layout effects_build_layout(const context *ctx, const gp_problem *problem);

/* The 1-based index of the level of row i among the observed levels, or 0. */
size_t effects_get_level_index(const grouping *g, effect_rows rows, size_t i);

/* Recomputes each `root` from the current parameters. */
void effects_update_roots(const effect_layout *layout);

/* Writes the nonzero entries of row i of U in increasing column order. Returns their count. */
size_t effects_get_row_entries(const effect_layout *layout, effect_rows rows, size_t i,
                               size_t *columns, double *values);

/* The posterior of an unobserved level equals its prior. These add it to the requested variances
 * and covariance, or to the draws. */
void effects_add_new_levels(const effect_layout *layout, const gp_conditional *rows);
void effects_draw_new_levels(const context *ctx, const effect_layout *layout,
                             const gp_conditional *rows, size_t draws, normal_source *normals,
                             double *out);

/* Terms of the gradient for columns U, where A = B + U U' and M = I + U'B^-1 U. Each derivative of
 * A has the form U E U'. The derivative of the criterion is then tr(E - M^-1 E) minus the signed
 * sum of c'E c, where c = U'A^-1 V b. */
typedef struct {
  const sparse *factor, *inverse; /* of M */
  gp_combinations combinations;
  double *c;      /* a column for each combination */
  double *images; /* E c per parameter, for the first c; then c itself */
} column_gradient;

/* `coefficients` is U'A^-1 V, with q columns. Allocates images for `count` parameters. */
column_gradient new_column_gradient(const context *ctx, const sparse *factor, const sparse *inverse,
                                    const double *coefficients, size_t q, gp_combinations c,
                                    size_t count);

/* Computes the gradient with respect to the random-effect parameters, and terms->images. */
void effects_compute_gradient(const context *ctx, const effect_layout *layout,
                              const column_gradient *terms, double *gradient);

/* Returns the full symmetric average information (E c)'(I - M^-1) E c for `count` images.
 * Overwrites terms->images. */
double *effects_compute_information(const context *ctx, const column_gradient *terms, size_t count);

#endif
