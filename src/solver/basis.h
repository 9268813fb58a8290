/* A low-rank basis for a kernel: K(x, y) ~ phi(x)'phi(y), where phi(x) = L^-1 k(pivots, x) and L L'
 * is the kernel matrix of the pivots. */
#ifndef RKHS_SOLVER_BASIS_H
#define RKHS_SOLVER_BASIS_H

#include "solver/solver.h"

typedef struct {
  size_t rank;
  size_t *rows; /* indices of the pivots in the candidate points */
  points pivots;
  double *factor; /* L, rank by rank */
} basis;

/* The state of an incremental pivoted Cholesky factorisation of the kernel matrix of `x`. */
typedef struct {
  const context *memory;
  const kernel *kernel;
  points x;
  size_t rank, *pivots;
  double **columns;
  double *prior, *schur_diagonal; /* per point: prior variance, and variance given the pivots */
} pivoting;

pivoting pivoting_init(const context *memory, const kernel *k, points x);
void add_pivot(pivoting *p, size_t pivot);

/* Returns the index of the largest relative residual variance among the first `count` points, or
 * `count` if none exceeds `tolerance`. */
size_t pivoting_select_pivot(const pivoting *p, size_t count, double tolerance);

/* Evaluates the basis on all rows, and appends to `candidates` at most MAX_ADDED_PER_ROUND rows
 * that exceed the tolerance. */
typedef void basis_check(const context *ctx, void *job, size_t *candidates, size_t *count);
enum { MAX_ADDED_PER_ROUND = 1024 };

/* Selects pivots from a sample, and then from the rows that `check` appends, until every relative
 * residual variance is at most `problem->tolerance`. Returns STATUS_PRECISION if the rank exceeds
 * `problem->max_rank`, or is predicted to. */
status basis_select_pivots(const context *ctx, const context *memory, const gp_problem *problem,
                           basis_check *check, void *job, basis *out);

/* Writes phi(x)' to `features` (x.n by rank), and k(x, x) - phi'phi to `schur_diagonal` unless that
 * is NULL. */
void basis_compute_features(const context *ctx, const kernel *k, const basis *b, points x,
                            double *features, size_t leading, const double *prior,
                            double *schur_diagonal);

/* Within the tolerance, a derivative of K is Phi E Phi', with E = L^-1 dK L^-T at the pivots.
 * Writes E for each parameter. The derivative with respect to a period grows with x, so the basis
 * does not span it. */
void basis_compute_derivatives(const context *ctx, const kernel *k, const basis *b, double *out);

/* Like exchange_doubles(), for a basis whose pivots were selected from `x`. */
void exchange_basis(const context *ctx, const store *s, bool save, points x, basis *b);

#endif
