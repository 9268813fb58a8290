/* Exact joint Gaussian distributions of a clique's knots and a set of rows. */
#ifndef RKHS_VECCHIA_FACTORS_H
#define RKHS_VECCHIA_FACTORS_H

#include "vecchia/state.h"

/* Joint Gaussian of knots followed by rows, with the Cholesky factor of its covariance. */
typedef struct {
  size_t size, knot_count;
  size_t cell;  /* cell index; set for block factors only */
  size_t *rows; /* row indices in the problem, including those of the knots */
  points x;
  const kernel *row_kernel, *knot_kernel; /* the latter for any pair that includes a knot */
  double *factor;
  bool is_positive_definite;
} gaussian_factor;

gaussian_factor vecchia_build_row_factor(const context *ctx, const gp_problem *problem,
                                         const size_t *rows, size_t count);
gaussian_factor vecchia_build_clique_factor(const context *ctx, const vecchia *self,
                                            const clique *c);

/* Extends `knot_factor` with the rows at `count` positions, followed by the rows of cell
 * `index`. */
gaussian_factor vecchia_build_block_factor(const context *ctx, const vecchia *self,
                                           const gaussian_factor *knot_factor,
                                           const size_t *positions, size_t count, size_t index);

/* Maximum size of the conditioning set of a prediction region. */
size_t vecchia_count_region_neighbours(const vecchia *self);

/* Factor for a prediction region: block `index` and a larger, two-sided conditioning set. */
gaussian_factor vecchia_build_region_factor(const context *ctx, const vecchia *self,
                                            const gaussian_factor *knot_factor, size_t index);

/* Returns a shallow copy of `self` that uses kernel `k` for prediction points. */
vecchia vecchia_with_query_kernel(const context *ctx, const vecchia *self, const kernel *k);

/* Covariances between the points `x` and the factor's variables: x.n by size. */
double *vecchia_compute_cross_covariance(const context *ctx, const vecchia *self,
                                         const gaussian_factor *l, points x);

/* Returns q by size: for each column of V, the posterior knot means and the row values. */
double *vecchia_gather_values(const context *ctx, const vecchia *self, const clique *c,
                              const gaussian_factor *l);

/* The last `count` rows of L^-1, which whiten those variables conditionally on the preceding
 * ones. */
double *vecchia_compute_whitener(const context *ctx, const gaussian_factor *l, size_t count);

/* Overwrites `cross`, the covariances of `count` values with the factor's variables, by the kriging
 * weights. Subtracts the explained part from `variance` and `covariance`; either may be NULL. */
void vecchia_compute_kriging_weights(const context *ctx, const gaussian_factor *l, size_t count,
                                     double *cross, double *variance, double *covariance);

/* Calls `callback` on the factor of each block of leaf clique `c`, and accumulates its `sums`. */
typedef struct {
  const vecchia *self;
  const clique *c;
  const gaussian_factor *knot_factor;
  void (*callback)(const context *ctx, const void *job, const gaussian_factor *l,
                   size_t target_count, double *sums);
  const void *job;
  size_t sum_count;
} block_reduction;
void vecchia_sum_over_blocks(const context *ctx, const block_reduction *b, double *sums);

/* Estimated time in nanoseconds to build a factor with `size` variables. */
double vecchia_estimate_factor_cost(const vecchia *self, size_t size);

#endif
