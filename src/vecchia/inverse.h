/* A^-1 V and diag(A^-1) for the A of the approximate likelihood, as sums over the block factors.
 * Partition a factor's whitener as Z = [Z_k Z_r] for knots and rows. The factor contributes Z_r'Z
 * times its values, and the diagonal of Z_r'(I - Z_k Cov(knots) Z_k') Z_r. */
#ifndef RKHS_VECCHIA_INVERSE_H
#define RKHS_VECCHIA_INVERSE_H

#include "vecchia/state.h"

void vecchia_solve_approximate(const context *ctx, void *self, double *weights, double *diagonal);

#endif
