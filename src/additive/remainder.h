/* A kernel term at rows beyond its knots, or of a new level. Such a row is kriged from the pivots,
 * and has a remainder that is independent of the data. */
#ifndef RKHS_ADDITIVE_REMAINDER_H
#define RKHS_ADDITIVE_REMAINDER_H

#include "additive/terms.h"

typedef struct {
  size_t *rows; /* their indices in the query, sorted by level */
  points x;
  double *kriged;  /* x.n by rank: the covariance with the pivots, whitened; 0 for a new level */
  double *weights; /* x.n by width: the entries of X */
} remainder_rows;

remainder_rows remainder_find_rows(const context *ctx, const additive_term *term, points x);

/* Adds the remainder to the requested variances and covariance, or to the draws. */
void remainder_add_covariance(const context *ctx, const additive_term *term, remainder_rows outside,
                              const gp_conditional *rows);
void remainder_add_draws(const context *ctx, const additive_term *term, remainder_rows outside,
                         size_t row_count, size_t draws, normal_source *normals, double *out);

#endif
