/* Low-rank update of an inner solver: A = B + U U'. The inner solver factors B and treats the dense
 * columns U as additional trend columns. With M = I + U'B^-1 U and C = M^-1 U'B^-1 V,
 *   log det A = log det B + log det M,   A^-1 V = B^-1 (V - U C).
 * Either U holds the random effects and B the process (few_levels.c), or the reverse
 * (many_levels.c). */
#ifndef RKHS_EFFECTS_COLUMNS_H
#define RKHS_EFFECTS_COLUMNS_H

#include "effects/layout.h"

typedef struct columns columns;

typedef struct {
  /* Writes U at the current parameters, after columns_allocate() if the rank may change. */
  status (*refresh)(const context *ctx, columns *self, bool same_kernel);
  /* Writes U for new rows. */
  void (*fill)(const context *ctx, const columns *self, const gp_conditional *rows, double *u);
  /* The prior covariance not represented by U or B is independent of the data. These two callbacks
   * add it to the variances and to the draws. */
  void (*add_remainder)(const context *ctx, const columns *self, const gp_conditional *rows,
                        const double *u);
  void (*draw_remainder)(const context *ctx, const columns *self, const gp_conditional *rows,
                         size_t draws, normal_source *normals, double *out);
  /* Computes the gradient with respect to the parameters of U, and terms->images. */
  void (*differentiate)(const context *ctx, const columns *self, const column_gradient *terms,
                        double *gradient);
} column_source;

struct columns {
  const column_source *source;
  void *source_state;
  size_t first_parameter, parameter_count; /* the range of U's parameters in the gradient */
  const gp_problem *problem;
  const store *store;
  gp_problem inner;
  const gp_solver *solver;
  void *state;
  /* Set by columns_allocate(): */
  const context *memory;
  size_t rank;
  double *u; /* n by rank, followed by the trend */
  gp_whitened whitened;
  sparse factor; /* of M */
  double *coefficients;
};

/* Copies the fields set in `initial`. Does not open or load the inner solver. */
columns *columns_create(const context *ctx, columns initial);
void columns_allocate(columns *self, size_t rank);

/* Loads the inner solver and the arrays stored by columns_save(). Call after `refresh`. */
void *columns_load(const context *ctx, columns *self);

status columns_factor(const context *ctx, void *self, bool same_kernel, gp_whitened *out);
void columns_save(const context *ctx, void *self, gp_accuracy *out);
void columns_solve(const context *ctx, void *self, double *weights, double *diagonal);
void columns_solve_approximate(const context *ctx, void *self, double *weights, double *diagonal);
void columns_condition(const context *ctx, void *self, const gp_conditional *rows);
void columns_draw(const context *ctx, void *self, const gp_conditional *rows, size_t draws,
                  normal_source *normals, double *out);
void columns_compute_gradient(const context *ctx, void *self, gp_combinations c, gp_gradient *out);

#endif
