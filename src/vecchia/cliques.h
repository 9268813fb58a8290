/* Multifrontal elimination for a Gaussian whose precision is a sum of dense blocks, one per clique
 * of a junction tree. Each variable belongs to a connected subtree and is eliminated in its topmost
 * clique. Elimination from the leaves therefore causes no fill-in and uses only dense algebra.
 *
 * Variables 0, ..., q - 1 are the coefficients of the columns of V. They come first in every clique
 * and are never eliminated, so the Schur complement at the root is V'A^-1 V. Variable q + k is knot
 * k. */
#ifndef RKHS_VECCHIA_CLIQUES_H
#define RKHS_VECCHIA_CLIQUES_H

#include "kernel/partition.h"

typedef struct {
  size_t cell, parent, child; /* children are `child` and `child + 1`; 0 for a leaf */
  size_t size, eliminated_count;
  size_t *variables;      /* the separator, then the eliminated variables */
  size_t *parent_indices; /* of the separator variables, in the parent clique */
  double *panel;          /* size by eliminated_count: columns of the precision's Cholesky factor */
} clique;

typedef struct {
  const partition *partition;
  size_t q, variable_count, count, panel_size;
  clique *cliques; /* by depth, the root first */
} clique_tree;

/* The knots on which the rows of each leaf cell are conditioned. These cells partition the rows and
 * are the leaves of the clique tree. */
typedef struct {
  size_t knot_count, total;
  int *counts; /* per cell: 1 + its knot count for a leaf cell, otherwise 0 */
  int *knots;  /* `total` knot indices, concatenated in cell order */
} knot_assignment;

/* Builds the minimal cliques that cover `assignment`. The panels are left unset. */
clique_tree cliques_build_tree(const context *ctx, const partition *p, size_t q,
                               const knot_assignment *assignment);
void cliques_assign_panels(clique_tree *t, double *panels);

size_t cliques_find_leaf(const clique_tree *t,
                         size_t position); /* the leaf that contains `position` */

/* `cost` is the time of one step in nanoseconds, per leaf row and per squared clique size. */
typedef struct {
  const void *job;
  double cost;
  /* Adds the clique's block to the lower triangle of `precision`. Returns the log determinant of
   * the corresponding conditional covariance, or NaN. */
  double (*add_precision)(const context *ctx, const void *job, const clique *c, double *precision);
  /* Receives the posterior covariance of the clique's knots. */
  void (*visit)(const context *ctx, const void *job, const clique *c, const double *covariance);
  bool skips_covariance; /* if true, `visit` receives NULL instead */
} clique_callbacks;

/* Fills the panels and the q by q `gram`. Returns the sum of all log determinants, or NaN. */
double cliques_eliminate(const context *ctx, const clique_tree *t,
                         const clique_callbacks *callbacks, double *gram);

/* Visits the cliques top-down: those marked in `requested` and their ancestors, or all if NULL. */
void cliques_visit(const context *ctx, const clique_tree *t, const clique_callbacks *callbacks,
                   bool *requested);

/* `x` is `width` by variable_count. The backward solve maps column coefficients and independent
 * normals to a draw of the knots, or to their mean if the normals are 0. The forward solve is its
 * transpose. */
void cliques_solve_backward(const context *ctx, const clique_tree *t, size_t width, double *x);
void cliques_solve_forward(const context *ctx, const clique_tree *t, size_t width, double *x);

#endif
