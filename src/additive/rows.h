/* Passes over the rows of the sparse design matrix X. A row is a list of segments, each of four
 * consecutive entries, so that every operation is one on vectors of four. */
#ifndef RKHS_ADDITIVE_ROWS_H
#define RKHS_ADDITIVE_ROWS_H

#include "additive/terms.h"

enum { ROW_BLOCK = 256 };

/* One segment of each row of a block. It starts at `rows` and `columns` of the Gram matrix, and
 * may end in zeros beyond its term. */
typedef struct {
  double values[ROW_BLOCK][SPLINE_ORDER];
  size_t rows[ROW_BLOCK], columns[ROW_BLOCK];
} segment;

/* Writes a term's segments for at most ROW_BLOCK points, with their derivative orders. The entries
 * are 0 if the level has no coefficients, and unspecified outside the axes. `effects` starts at the
 * same row as `x`. */
void rows_fill_term(const context *ctx, const additive_layout *layout, const additive_term *term,
                    points x, effect_rows effects, segment *out);

static inline effect_rows effect_rows_slice(effect_rows rows, size_t first) {
  return rows.levels ? (effect_rows){rows.levels + first, rows.design + first, rows.stride} : rows;
}

/* Sets the `means` of each kernel term to the mean of its basis functions over the rows. */
void rows_compute_means(const context *ctx, const additive_layout *layout);

/* The Gram matrix of [X V] with the weights 1/relative_noise. */
void rows_accumulate_gram(const context *ctx, const additive_layout *layout, double *gram);

/* The leading dimension of a matrix of coefficients, which has one row per column of V and is
 * padded with zeros. */
static inline size_t layout_get_coefficient_stride(const additive_layout *layout) {
  return round_up(layout->q, SPLINE_ORDER);
}

/* D^-1 (V - X coefficients'), and unless `diagonal` is NULL, the diagonal of
 * D^-1 - D^-1 X covariance X'D^-1. `covariance` has the layout of the Gram matrix. */
void rows_solve(const context *ctx, const additive_layout *layout, const double *coefficients,
                const double *covariance, double *weights, double *diagonal);

#endif
