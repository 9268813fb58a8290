/* Sampling at any number of points in linear time and memory, by a Vecchia approximation of the
 * posterior. Points are ordered from coarse to fine, in blocks. Each block is sampled from its
 * posterior conditional on the nearest preceding points. Errors are therefore relative to the
 * posterior sd and not the prior sd, however small the posterior sd is. */
#ifndef RKHS_SOLVER_DRAWS_H
#define RKHS_SOLVER_DRAWS_H

#include "base/linalg.h"
#include "solver/solver.h"

/* The deviations of a set of points from their posterior mean are `weights` (points by `count`)
 * times the latent `variables`, plus a residual with covariance `covariance` (lower triangle). */
typedef struct {
  double *covariance;
  size_t count;
  const size_t *variables;
  double *weights;
} local_posterior;

typedef struct {
  const void *state;
  const gp_problem *problem;
  size_t latent_count, max_local_latent_count; /* in total, and per local posterior */
  double cost; /* nanoseconds per `compute_local` call; an expensive call uses all threads */
  /* Optional: returns a point's label, which is constant in a block and passed to
   * `compute_local`. */
  size_t (*group)(const context *ctx, const void *state, points x, size_t point);
  local_posterior (*compute_local)(const context *ctx, const void *state, size_t group, points x);
} draw_source;

/* Each of the `width` rows of `values` has the latent variables, followed by one entry per point.
 * With `map` = PLAIN, transforms independent normals to posterior deviations in place; with
 * TRANSPOSED, applies the transpose of that linear map. */
void draw_in_blocks(const context *ctx, const draw_source *source, points x, transposition map,
                    size_t width, double *values);

/* Calls `solver->draw` if it is set, and otherwise samples from the conditional covariances. */
void solver_draw(const context *ctx, const gp_solver *solver, void *state,
                 const gp_problem *problem, const gp_conditional *rows, size_t draws,
                 normal_source *normals, double *out);

#endif
