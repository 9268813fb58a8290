/* The state-space solver for periodic kernels, which need dozens of states.
 *
 * It is a Kalman filter on blocks of rows, so all its work is in matrix products. At the start of a
 * block, Delta is the state covariance explained by the preceding rows, and a is the state mean for
 * each data column. With U, V and T as in harmonics.h,
 *   L L' = A_block - U Delta U',   C = (V - U Delta T')' L^-T,   e = (Y - U a)' L^-T,
 * and the next block starts with T Delta T' + C C' and T a + C e'. The backward pass accumulates
 * the information N and the score r of the subsequent rows. Within a block the kernel is not
 * truncated. */
#ifndef RKHS_CYCLIC_CYCLIC_H
#define RKHS_CYCLIC_CYCLIC_H

#include "cyclic/harmonics.h"
#include "solver/solver.h"

typedef struct {
  const gp_problem *problem;
  const store *store;
  const context *memory; /* owns the parameter-dependent arrays */
  size_t n, q;
  size_t *rows; /* row indices in time order */
  points x;     /* in that order */
  expansion expansion;
  size_t block_rows, block_count;
  /* Per block boundary, states by q + states: [a Delta] and [r N]. The latter is NULL until
   * needed. */
  double *forward_states, *backward_states;
  double *factors; /* L for each block; only during estimation */
} cyclic;

static inline size_t cyclic_get_boundary_size(const cyclic *self) {
  return self->expansion.size * (self->q + self->expansion.size);
}

static inline size_t cyclic_get_block_matrix_size(const cyclic *self) {
  return self->block_rows * self->block_rows;
}

/* The number of blocks whose matrices occupy about 2 MB, and so stay in cache between two
 * passes. */
static inline size_t cyclic_get_batch_size(const cyclic *self) {
  return (1 << 18) / cyclic_get_block_matrix_size(self) + 2;
}

points cyclic_get_block_times(const cyclic *self, size_t index);

/* Rows at given times within a block, conditional on the preceding blocks. */
typedef struct {
  span span;
  double *u;                /* U */
  double *predicted;        /* U [a Delta] */
  double *cross_covariance; /* V - U Delta T' */
} filtered_rows;

filtered_rows filter_rows(const context *ctx, const cyclic *self, size_t index, points x);

typedef struct {
  size_t first, size;
  filtered_rows rows;
  double *factor;   /* L */
  double *whitened; /* e stacked on C: q + states by size */
  bool is_positive_definite;
} block;

block cyclic_load_block(const context *ctx, const cyclic *self, size_t index);

/* Smoother quantities for a block, given [r N] at its end. With W = L^-1 U, the closed-loop
 * transition Lambda = T - C W maps the mean at the block's start to its end. */
typedef struct {
  double *whitened_u; /* W */
  double *transition; /* Lambda' */
  double *propagated; /* Lambda'[r N] */
  double *projected;  /* C'[r N] */
  double *errors;     /* e' - C'r, which is L'A^-1 Y: size by q */
} smoothed_block;

smoothed_block smooth_block(const context *ctx, const cyclic *self, const block *b,
                            const double *end_state);

/* Writes [r N] at the block's start to `start_state`. */
void cyclic_step_backward(const context *ctx, const cyclic *self, const block *b,
                          const smoothed_block *s, double *start_state);

/* Returns the block's diagonal block of A^-1. */
double *cyclic_compute_inverse_block(const context *ctx, const cyclic *self, const block *b,
                                     const smoothed_block *s);

double cyclic_estimate_block_cost(const cyclic *self); /* nanoseconds */
void cyclic_run_backward_pass(const context *ctx, cyclic *self);

void cyclic_compute_gradient(const context *ctx, void *self, gp_combinations c, gp_gradient *out);
void cyclic_solve(const context *ctx, void *self, double *weights, double *diagonal);
void cyclic_condition(const context *ctx, void *self, const gp_conditional *rows);

#endif
