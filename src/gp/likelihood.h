/* The Gaussian likelihood, and the criteria that estimation minimises, on the scale of -2 log L and
 * without constants. */
#ifndef RKHS_GP_LIKELIHOOD_H
#define RKHS_GP_LIKELIHOOD_H

#include "solver/solver.h"

typedef enum { METHOD_ML, METHOD_REML, METHOD_LOO, METHOD_COUNT } gp_method;

typedef struct {
  gp_problem problem;
  const gp_solver *solver;
  gp_method method;
  bool profiled; /* `variance` is profiled out instead of fixed */
  double variance;
  /* Per group, the within-site degrees of freedom and weighted sum of squares of the merged
   * replicates. */
  const double *within_count, *within_squares;
  const double *trend_prior; /* NULL, or the precision of the trend around `least_squares` */

  /* Set by model_open() and model_factor(): */
  void *state;
  gp_whitened whitened;
  double *trend_factor;     /* p by p: the Cholesky factor of H'A^-1 H */
  double *trend_correction; /* the estimated trend coefficients minus `least_squares` */
  double *loo;              /* n by p + 2: Z, Q y and the diagonal of Q, where Q = A^-1 - Z Z' */
  double count, log_determinant, squares;
} gp_model;

void model_open(const context *ctx, gp_model *model, const store *s);

/* Factorises at the current parameters, and estimates the trend. */
status model_factor(const context *ctx, gp_model *model, bool same_kernel);
status model_append(const context *ctx, gp_model *model, const void *previous);

/* H'A^-1 H plus any prior precision for the first p columns, and its Cholesky factor, which is
 * written to `trend_factor`. */
void trend_compute_precision(const gp_model *model, size_t p, double *out);
status trend_factorize(const context *ctx, const gp_model *model, size_t p);

/* Allocates the residual combination (first) and `negated` negated ones (last). For REML, those of
 * log det H'A^-1 H for p columns are set between them: the columns of the inverse of its factor. */
gp_combinations new_combinations(const context *ctx, const gp_model *model, size_t p,
                                 size_t negated);

/* count log(variance) + log_determinant + squares/variance */
double model_compute_criterion(const gp_model *model);

/* The criterion's gradient in the solver's parameters and then in the log variance. Returns false
 * if the solver has none. `information` is not modified for leave-one-out. */
bool model_compute_gradient(const context *ctx, const gp_model *model, gp_gradient *out);

/* y minus the posterior mean at each site, which is D alpha, and the diagonal of D. */
void model_compute_residuals(const context *ctx, const gp_model *model, const double *alpha,
                             double *residuals, double *noise);

/* Fills `out` in the layout of `loo`; the diagonal of Q only if `diagonal` is true. */
void model_compute_residual_weights(const context *ctx, const gp_model *model, bool diagonal,
                                    double *out);

#endif
