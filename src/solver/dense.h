/* The dense solver's state, shared by dense.c and dense_gradient.c. */
#ifndef RKHS_SOLVER_DENSE_H
#define RKHS_SOLVER_DENSE_H

#include "base/linalg.h"
#include "base/parallel.h"
#include "solver/solver.h"

typedef struct {
  const gp_problem *problem;
  size_t n, q;
  double *factor;   /* L with A = L L', n by n */
  double *weights;  /* A^-1 V, n by q */
  double *diagonal; /* the diagonal of A */
  double *inverse;  /* n by n workspace */
  const context *memory;
  double *kernel; /* cached K; NULL until the kernel is reused */
} dense;

/* Returns the context for filling `entries` kernel entries between two factorisations. */
static inline context dense_select_context(const context *ctx, const dense *self, double entries) {
  return cholesky_uses_openmp(self->n)
             ? *ctx
             : with_blas_interleaving(ctx, entries * self->problem->kernel->cost);
}

void dense_compute_gradient(const context *ctx, void *self, gp_combinations c, gp_gradient *out);
void dense_compute_loo_gradient(const context *ctx, void *self, const loo_adjoint *adjoint,
                                gp_gradient *out);

#endif
