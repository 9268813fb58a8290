/* The additive solver: A = X R R'X' + D, where X is the sparse design of terms.h and R the block
 * diagonal root of prior.h. Each term is interpolated from knots (Wilson and Nickisch 2015).
 *
 * One pass over the rows gives G, the Gram matrix of D^-1/2 [X V]. The parameters then touch only
 * G, and the standard normal "features" u, whose coefficients are R u. These are eliminated one
 * panel at a time, first each local level and then the global terms. With
 *   M = I + R'G R = U U'   and   Z = G R U^-T,
 * a panel adds log det M to log det A, and leaves the Gram matrix G - Z Z'.
 *
 * Matrices of features or coefficients have one column for each: the local levels in turn, then the
 * global terms. */
#ifndef RKHS_ADDITIVE_SYSTEM_H
#define RKHS_ADDITIVE_SYSTEM_H

#include "additive/prior.h"
#include "additive/rows.h"
#include "base/parallel.h"

typedef struct {
  additive_layout *layout;
  const store *store;
  double *gram;     /* G at a noise ratio of 1; NULL until the first factorisation */
  double log_noise; /* log det D at that ratio */
  const context *prior_memory, *memory; /* of the terms' priors; of the arrays below */
  double *reduced;                 /* G, with the local levels eliminated from its global panel */
  bool has_reduced_levels;         /* the gradient has also eliminated each from its own panel */
  double *local_factors, *local_z; /* per level: U, and Z with `height` rows */
  double *factor, *products;       /* of the global panel: U, and G R */
  double *features;                /* q rows: their posterior means given each column of V */
} additive_system;

static inline size_t layout_count_local_features(const additive_layout *layout) {
  return layout->level_count * layout->local.rank;
}

static inline size_t layout_count_features(const additive_layout *layout) {
  return layout_count_local_features(layout) + layout->global.rank;
}

static inline double *system_get_local_factor(const additive_system *self, size_t level) {
  return self->local_factors + level * self->layout->local.rank * self->layout->local.rank;
}

/* Sets the terms' loadings, and the ranks of the layout. */
void system_set_loadings(additive_system *self);

status system_factorize(const context *ctx, additive_system *self, bool same_kernel,
                        gp_whitened *out);

/* For one panel, out = a R (PLAIN: from coefficients to features) or a R' (TRANSPOSED). */
void terms_multiply_by_root(const context *ctx, term_set set, transposition trans_r, size_t rows,
                            const double *a, size_t lda, double *out, size_t ld_out);

/* Solves with the transposed Cholesky factor of the whole system, in place, for each of `rows`
 * rows of features. That maps standard normals to posterior deviations. */
void system_back_substitute(const context *ctx, const additive_system *self, size_t rows,
                            double *features);

/* The coefficients of `rows` rows of features, padded with zeros to the leading dimension `ld`. */
double *system_expand_features(const context *ctx, const additive_system *self, size_t rows,
                               const double *features, size_t ld);

/* The posterior covariance of the coefficients, in the layout of the Gram matrix. */
double *system_compute_covariance(const context *ctx, const additive_system *self);

/* The solver's functions in gradient.c and predict.c. */
void additive_compute_gradient(const context *ctx, void *self, gp_combinations c, gp_gradient *out);
void additive_condition(const context *ctx, void *self, const gp_conditional *rows);
void additive_draw(const context *ctx, void *self, const gp_conditional *rows, size_t draws,
                   normal_source *normals, double *out);

#endif
