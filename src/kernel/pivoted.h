/* Cholesky factorisation of a kernel matrix in MPFR with diagonal pivoting, K ~ L L'. It stops at
 * the numerical rank, and evaluates only the pivot columns of K. */
#ifndef RKHS_KERNEL_PIVOTED_H
#define RKHS_KERNEL_PIVOTED_H

#include "kernel/evaluate.h"

typedef struct {
  mpfr_prec_t bits;
  long tolerance_bits;    /* stop when every row's variance has decreased by this many bits */
  double budget;          /* maximum number of multiplications */
  size_t extra_row_count; /* additional rows of L that `budget` must cover */
  const double *noise;    /* pivot on variance / noise; if NULL, on variance / prior variance */
} pivot_options;

/* Rows are in pivot order: position i holds point order[i], and L is lower trapezoidal. */
typedef struct {
  size_t n, rank;
  size_t *order;
  mpfr_ptr *columns; /* L(i, k) is columns[k] + order[i]; the diagonal holds its reciprocal */
  double operations;
} pivoted_factor;

/* STATUS_PRECISION if the budget is too small, STATUS_NOT_FINITE if MPFR cannot evaluate K. */
status pivoted_factorize(const context *ctx, const kernel *k, const mp_points *x,
                         pivot_options options, pivoted_factor *out);

/* Overwrites the values v of a function at the n points with its coefficients c at the pivots and
 * its residuals v - L c elsewhere. */
void pivoted_reduce(const pivoted_factor *f, mpfr_ptr v, mpfr_ptr work);

/* Multiplications for `rows` rows of L at a given rank. */
double pivoted_count_operations(const kernel *k, double rows, double rank);

#endif
