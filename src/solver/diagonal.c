/* The solver for a predictor with only a trend: K = 0, so A is the diagonal noise covariance. */
#include <math.h>
#include <string.h>

#include "base/linalg.h"
#include "solver/solver.h"

typedef struct {
  const gp_problem *problem;
  const double *gram; /* from the last factorisation */
} diagonal;

static void *diagonal_open(const context *ctx, const gp_problem *problem, const store *s) {
  (void)s;
  diagonal *self = ALLOCATE(ctx, diagonal, 1);
  self->problem = problem;
  return self;
}

static status diagonal_factorize(const context *ctx, void *state, bool same_kernel,
                                 gp_whitened *out) {
  (void)same_kernel;
  diagonal *self = state;
  const gp_problem *problem = self->problem;
  self->gram = out->gram;
  const size_t n = problem->x.n, q = problem->p + 1, mark = ctx->mark(ctx);
  double *whitened = ALLOCATE(ctx, double, n *q);
  out->log_determinant = 0;
  for (size_t i = 0; i < n; i++) {
    const double noise = problem_get_noise(problem, i);
    out->log_determinant += log(noise);
    for (size_t j = 0; j < q; j++)
      whitened[i + j * n] = problem_get_entry(problem, i, j) / sqrt(noise);
  }
  update_symmetric_rank_k(ctx, TRANSPOSED, q, n, 1, whitened, n, 0, out->gram, q);
  ctx->release(ctx, mark);
  return isfinite(out->log_determinant) ? STATUS_OK : STATUS_NOT_POSITIVE_DEFINITE;
}

static void diagonal_solve(const context *ctx, void *state, double *weights, double *inverse) {
  (void)ctx;
  const gp_problem *problem = ((const diagonal *)state)->problem;
  const size_t n = problem->x.n;
  for (size_t i = 0; i < n; i++) {
    const double precision = 1 / problem_get_noise(problem, i);
    for (size_t j = 0; j <= problem->p; j++)
      weights[i + j * n] = precision * problem_get_entry(problem, i, j);
    if (inverse)
      inverse[i] = precision;
  }
}

static void diagonal_condition(const context *ctx, void *state, const gp_conditional *rows) {
  (void)ctx;
  const size_t m = rows->x.n;
  conditional_init_unexplained(((const diagonal *)state)->problem, rows);
  if (rows->variance)
    memset(rows->variance, 0, m * sizeof(double));
  if (rows->covariance)
    memset(rows->covariance, 0, m * m * sizeof(double));
}

/* A is proportional to the noise ratio, and does not depend on the kernel's parameters. */
static void diagonal_compute_gradient(const context *ctx, void *state, gp_combinations c,
                                      gp_gradient *out) {
  (void)ctx;
  const diagonal *self = state;
  const size_t q = self->problem->p + 1, count = problem_count_parameters(self->problem);
  memset(out->gradient, 0, count * sizeof(double));
  memset(out->information, 0, (count + 1) * (count + 1) * sizeof(double));
  out->gradient[count - 1] = (double)self->problem->x.n;
  for (size_t k = 0; k < c.count; k++)
    out->gradient[count - 1] -=
        combination_get_sign(c, k) * compute_quadratic_form(q, self->gram, q, c.b + k * q);
  for (size_t j = count - 1; j <= count; j++)
    for (size_t i = count - 1; i <= count; i++)
      out->information[i + j * (count + 1)] = compute_quadratic_form(q, self->gram, q, c.b);
  out->rounding = 0;
}

static bool diagonal_accepts(const gp_problem *problem) {
  return problem->group_count == 1 && problem->effects.count == 0 && !problem->noise_cov;
}

const gp_solver diagonal_solver = {.name = "diagonal",
                                   .accepts = diagonal_accepts,
                                   .gradient = diagonal_compute_gradient,
                                   .open = diagonal_open,
                                   .factor = diagonal_factorize,
                                   .load = diagonal_open,
                                   .solve = diagonal_solve,
                                   .condition = diagonal_condition};
