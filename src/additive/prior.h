/* The prior of a term's coefficients. With K its kernel at the knots, P its centring and B its
 * basis at the knots, their covariance is R R' = B^-1 P K P'B^-T. A grouping has P = B = I.
 * Matrices here have one column per coefficient. */
#ifndef RKHS_ADDITIVE_PRIOR_H
#define RKHS_ADDITIVE_PRIOR_H

#include "additive/terms.h"

/* The truncation of each K changes the log-likelihood by at most this. */
static const double MAX_TRUNCATION_ERROR = 1e-4;

/* Sets `rank`, `pivots` and `cholesky` at the current parameters, in `memory`. */
status prior_factorize_kernel(const context *ctx, const context *memory, additive_term *term);

/* Sets `loadings` from `cholesky`, or from the root of a grouping. */
void prior_set_loadings(const context *memory, additive_term *term);

/* Multiplies `rows` linear functionals of the coefficients by B^-1, or by B^-1 P. They are then
 * functionals of the values at the knots. */
void prior_convert_to_values(const context *ctx, const additive_term *term, bool is_centred,
                             size_t rows, double *functionals);

/* Multiplies functionals of the values by B. */
void prior_convert_to_coefficients(const context *ctx, const additive_term *term, size_t rows,
                                   double *functionals);

/* The derivatives of K in the term's parameters, as consecutive symmetric matrices. */
double *prior_compute_derivatives(const context *ctx, const additive_term *term);

/* Multiplies `rows` vectors of values at the knots by (B^-1 P)', which gives coefficients. */
void prior_interpolate_values(const context *ctx, const additive_term *term, size_t rows,
                              double *values);

#endif
