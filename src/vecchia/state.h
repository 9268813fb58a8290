/* The state of the Vecchia solver (vecchia.h), shared by all its modules. */
#ifndef RKHS_VECCHIA_STATE_H
#define RKHS_VECCHIA_STATE_H

#include "solver/solver.h"
#include "vecchia/cliques.h"

/* Knot nugget relative to the prior variance. Each knot adds a rounding error of about
 * epsilon/KNOT_NOISE to -2 log L. */
static const double KNOT_NOISE = 1e-11;

/* Sizes and tolerances are calibrated for this neighbour count, and scaled for other counts. */
enum { REFERENCE_NEIGHBOURS = 48 };

typedef struct {
  const gp_problem *problem;
  const store *store;
  const context *memory; /* owns the structure below; built once, reused in optimization */
  size_t n, q;
  size_t block_rows, neighbour_count; /* upper bounds */
  size_t rows_per_knot;               /* at the maximum knot density */
  double *scales;
  partition partition;
  int *excluded_terms; /* per kernel node: whether the knot kernel excludes it */
  const kernel *knot_kernel;
  const kernel *query_kernel, *query_knot_kernel; /* the kernels, or a subset of their terms */
  int *knot_rows;
  knot_assignment assignment;
  clique_tree tree;
  size_t **conditioning_sets;  /* per block cell: the size of the set, then its positions */
  double *squared_blend_radii; /* per block cell: the support of its prediction weight */
  double *means;               /* q by variable_count: posterior knot means for each column of V */
} vecchia;

#endif
