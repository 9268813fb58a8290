/* Shape constraints as linear inequalities on the Bernstein coefficients of every interval. This is
 * a sufficient condition, so the constraints also hold between the data points. */
#ifndef RKHS_SOBOLEV_CONSTRAINTS_H
#define RKHS_SOBOLEV_CONSTRAINTS_H

#include "sobolev/spline.h"

/* a'x >= bound for each row. Rows have unit norm and `width` entries, and are sorted by their
 * `first` column. */
typedef struct {
  size_t count, width;
  size_t *first;
  double *entries, *bounds;
} inequalities;

/* `shapes` has rows of (derivative, sign, bound): sign g^(derivative) >= bound everywhere. */
inequalities shape_build_inequalities(const context *ctx, const spline_space *s, size_t count,
                                      const double *shapes);

#endif
