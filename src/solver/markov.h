/* Kernels of one input that are covariances of Gauss-Markov processes: half-integer Matern kernels,
 * the Sobolev kernel, Brownian motions, constants, and their weighted sums.
 *
 * In the scaled time tau = rate x, a part of size m has the state z = (f, ..., f^(m-1)), and
 * sum_k a_k f^(k) is white noise. A Matern part is stationary. A Sobolev part has
 *   |f|^2 = int (sum_k a_k f^(k))^2 + z(0)'S z(0) - z(1)'S z(1),
 * so its initial state is N(0, S^-1), and it has the weight exp(z'S z/2) at the upper end.
 * In a Brownian part only a_m is nonzero. It is 0 at its origin, and is reversible with respect to
 * a flat density. */
#ifndef RKHS_SOLVER_MARKOV_H
#define RKHS_SOLVER_MARKOV_H

#include "kernel/kernel.h"

/* With SERIES_TERMS terms, the truncation error is below the rounding error for tau <= 1/2. */
enum { MAX_STATE_SIZE = 16, MAX_PART_SIZE = MAX_SOBOLEV_ORDER, SERIES_TERMS = 24 };

/* Over a time tau, z becomes Phi z plus noise of covariance Q. Entry (i, j) of each is a power of
 * tau times a series, so it keeps its relative accuracy however small tau is. Coefficient k is at
 * [(i size + j) SERIES_TERMS + k]. */
typedef struct {
  size_t offset, size;
  bool is_sobolev, is_brownian, is_excluded;
  const double *phi;   /* times tau^max(j - i, 0) */
  const double *noise; /* times tau^(2 size - 1 - i - j) */
  const double *start; /* Sobolev only: the Cholesky factor of S^-1, by columns */
} markov_part;

typedef struct {
  size_t count, size; /* number of parts, and total state dimension */
  markov_part parts[MAX_STATE_SIZE];
  bool is_bounded; /* by a Sobolev domain, or by the origin of a Brownian part */
  double ends[2];  /* of that domain, or infinite */
} markov_chain;

typedef struct {
  double rate[MAX_STATE_SIZE], weight[MAX_STATE_SIZE];
} markov_parameters;

/* Returns false if `k` has no such representation, or if a smoothness parameter is free. */
bool markov_read(const kernel *k, markov_chain *chain, markov_parameters *parameters);

/* Computes the series coefficients for a `chain` from markov_read(). */
void markov_expand(const context *ctx, markov_chain *chain);

#endif
