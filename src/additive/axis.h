/* One input of an additive term, and its basis. A numeric input has the cubic B-splines that
 * interpolate at `size` knots, with not-a-knot end conditions (de Boor 1978). A factor has one
 * indicator per level. Either basis sums to 1. */
#ifndef RKHS_ADDITIVE_AXIS_H
#define RKHS_ADDITIVE_AXIS_H

#include "base/transposition.h"
#include "sobolev/spline.h"

enum { SPLINE_ORDER = 4 }; /* the number of B-splines that are nonzero at a point */

typedef struct {
  size_t input, size;
  const double *knots; /* increasing; NULL for a factor */
  /* Set by axis_prepare(): */
  spline_space spline;
  double scale;        /* 1 over the range; it multiplies the polynomials' argument, so they cannot
                          overflow */
  double *polynomials; /* per interval, 4 by 4: column k has the B-splines' Taylor coefficients k */
  unsigned *cell_intervals; /* the interval at the start of each cell of a uniform grid */
  double *band;             /* the LU factors of B, the matrix of the B-splines at the knots */
} axis;

void axis_prepare(const context *ctx, axis *a);

static inline double axis_get_knot(const axis *a, size_t j) {
  return a->knots ? a->knots[j] : (double)(j + 1);
}

static inline bool axis_contains(const axis *a, double x) {
  return x >= axis_get_knot(a, 0) && x <= axis_get_knot(a, a->size - 1);
}

/* The interval of each x, or the nearest one. */
void axis_find_intervals(const axis *a, size_t count, const double *x, size_t *intervals);

/* These transform each fibre of an array with dimensions (inner, size, outer) in place, by
 * op(B)^-1 or by B'. B^-1 maps values at the knots to coefficients. */
void axis_solve(isa instruction_set, const axis *a, transposition trans_b, size_t inner,
                size_t outer, double *array);
void axis_multiply_transposed(isa instruction_set, const axis *a, size_t inner, size_t outer,
                              double *array);

#endif
