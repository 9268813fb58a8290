/* B-splines on [0, 1], with simple interior knots and boundary knots of full multiplicity. */
#ifndef RKHS_SOBOLEV_SPLINE_H
#define RKHS_SOBOLEV_SPLINE_H

#include "base/context.h"

enum { MAX_DEGREE = 11 };

/* B-splines i, ..., i + degree are those that do not vanish on interval i. */
typedef struct {
  size_t degree, intervals;
  const double *breaks; /* intervals + 1 */
} spline_space;

/* Gauss-Legendre quadrature rule on [0, 1]. */
void compute_gauss_legendre_rule(size_t count, double *nodes, double *weights);

size_t spline_find_interval(const spline_space *s, double t);

/* Derivative `order` at t of the B-splines that are nonzero on `interval`. */
void spline_evaluate_basis(const spline_space *s, size_t interval, double t, size_t order,
                           double *out);

/* Bernstein coefficient `index` of derivative `order` of the B-splines on `interval`. A polynomial
 * lies between its minimum and maximum coefficients, and equals the first and last at the
 * endpoints. */
void spline_compute_bernstein(const spline_space *s, size_t interval, size_t order, size_t index,
                              double *out);

/* Derivative `order` at t of `count` splines, with one column of `coefficients` per spline. */
void spline_evaluate(const spline_space *s, size_t count, const double *coefficients, double t,
                     size_t order, double *out, size_t stride);

#endif
