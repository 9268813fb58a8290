/* The Sobolev fit under shape constraints, on [0, 1]: minimizes
 *   (y - g - Z b)'Sigma^-1 (y - g - Z b) + penalty_weight |g - P b|^2
 * over splines g and the trend coefficients b. P holds the trend's polynomials in t, and Z its
 * covariates. Many variants of one problem are solved together: for different penalty weights, for
 * posterior draws, or with one row left out. */
#ifndef RKHS_SOBOLEV_SHAPE_H
#define RKHS_SOBOLEV_SHAPE_H

#include "sobolev/constraints.h"

typedef struct {
  spline_space space;
  size_t order, n, p;
  const double *t, *y, *variances; /* t is increasing */
  const double *covariance;        /* n by n, replaces `variances`; may be NULL */
  const double *polynomials;       /* degree + 1 monomial coefficients for each of p columns */
  const double *covariates;        /* p by n; may be NULL */
  inequalities shapes;
  const double *interior_point; /* coefficients of a strictly feasible spline */
  double tolerance;
} shape_problem;

typedef struct {
  size_t count;
  const double *penalty_weights;
  /* Unless NULL, one normal deviate per unknown and variant, scaled by the noise sd. The
   * unconstrained solution is then a draw from the unconstrained posterior, and the solution is its
   * projection onto the feasible set. */
  const double *noise;
  /* Unless NULL, each variant replaces the value and variance of one site. */
  const int *site;
  const double *site_y, *site_variance;
} shape_variants;

/* Summary statistics of each solution. SQUARES is the minimum of the objective above; EDF, the
 * effective degrees of freedom, treats active constraints as equalities; LOG_DETERMINANT is that of
 * REML, up to a constant. */
typedef enum {
  MEASURE_SQUARES,
  MEASURE_NORM2,
  MEASURE_EDF,
  MEASURE_UNCONSTRAINED_SQUARES,
  MEASURE_UNCONSTRAINED_NORM2,
  MEASURE_UNCONSTRAINED_EDF,
  MEASURE_LOG_DETERMINANT,
  MEASURE_ACTIVE,
  MEASURE_CONVERGED,
  MEASURE_COUNT
} shape_measure;

/* Writes one column of `coefficients` per variant: the B-spline coefficients, then the trend's.
 * Unless `measures` is NULL, also writes one row of it per variant. */
void fit_shapes(const context *ctx, const shape_problem *problem, const shape_variants *variants,
                double *coefficients, double *measures);

#endif
