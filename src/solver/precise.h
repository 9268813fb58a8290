/* The precise solver's state, shared by precise.c and precise_predict.c. */
#ifndef RKHS_SOLVER_PRECISE_H
#define RKHS_SOLVER_PRECISE_H

#include "kernel/pivoted.h"
#include "solver/solver.h"

/* The noise is at least 2^-106 of the variance, and pivots below 2^-130 are dropped; 191 bits leave
 * 61 significant bits in the smallest retained pivot. MPFR is fastest below three full limbs. */
enum { PRECISE_BITS = 191, PIVOT_TOLERANCE_BITS = 130, DOUBLES_PER_NUMBER = 4 };

/* The arrays saved in a fit. Each MPFR number is stored as a sum of DOUBLES_PER_NUMBER doubles. */
typedef struct {
  size_t rank;
  int *pivots;
  double *packed_factor; /* the pivots' rows of L, packed row by row, in MPFR */
  double *coefficients;  /* rank by q, in MPFR: the fit to V is k(x, pivots) times these */
  double *posterior;     /* the Cholesky factor of M = I + L'D^-1 L */
  double *weights, *inverse_diagonal;
} precise_fit;

typedef struct {
  const gp_problem *problem;
  const store *store;
  const context *memory; /* owns the kernel-dependent arrays */
  size_t n, q;
  precise_fit fit;
  /* Dependent on the kernel only, with rows in pivot order: */
  pivoted_factor factor;
  mpfr_ptr reduced;         /* n by q in the points' order, from pivoted_reduce() */
  double *features, *prior; /* L rounded, n by rank; the diagonal of K */
  double *reduced_rounded;  /* n by q */
  double *correlation;      /* the Cholesky factor of the noise correlation matrix, or NULL */
  /* Dependent on the noise too: */
  size_t interpolated_count;   /* leading pivots that exceed their noise variance */
  double *root_noise, *scaled; /* sqrt(D), and L divided by it */
  double *posterior, *residuals, *correction;
} precise;

void precise_condition(const context *ctx, void *self, const gp_conditional *rows);

#endif
