/* Solver for format 1 fits, which have no knots and predict from the nearest rows only. Their means
 * and variances are preserved; correlations come from the current Vecchia approximation. */
#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "base/parallel.h"
#include "kernel/matrix.h"
#include "kernel/tree.h"
#include "vecchia/factors.h"
#include "vecchia/likelihood.h"
#include "vecchia/sampling.h"
#include "vecchia/vecchia.h"

typedef struct {
  const gp_problem *problem;
  const kernel *kernel;
  tree tree;
  /* State of one query; a leave-one-out query predicts the training rows: */
  points x;
  bool is_leave_one_out;
  double *explained, *variance;
} nearest_state;

static void *nearest_load(const context *ctx, const gp_problem *problem, const store *s) {
  const points x = problem->x;
  const metric m = {kernel_compute_scales(ctx, problem->kernel, x), problem->kernel->categorical};
  nearest_state *self = ALLOCATE(ctx, nearest_state, 1);
  *self = (nearest_state){problem, problem->kernel,
                          tree_create(ctx, x, m, s->indices(s, "order", x.n, x.n)), .x = x};
  return self;
}

static void predict_point(const context *ctx, const void *data, size_t i) {
  const nearest_state *job = data;
  const gp_problem *problem = job->problem;
  const size_t size = min_size(2 * problem->neighbours, problem->x.n - job->is_leave_one_out);
  const points x = points_slice(job->x, i, 1);
  double *coordinates = ALLOCATE(ctx, double, x.d), *weights = ALLOCATE(ctx, double, size);
  embedding_map_point(&job->tree.embedding, x, 0, coordinates);
  const gaussian_factor l = vecchia_build_row_factor(
      ctx, problem,
      tree_find_nearest(ctx, &job->tree, coordinates, job->is_leave_one_out ? (int)i : -1, size),
      size);
  double *variance = job->variance + i;
  kernel_fill_matrix(ctx, job->kernel, l.x, x, false, weights, size);
  kernel_compute_diagonal(ctx, job->kernel, x, variance);
  *variance += job->is_leave_one_out ? problem_compute_diagonal(problem, i, *variance)
                                     : problem->jitter * *variance;
  vecchia_compute_kriging_weights(ctx, &l, 1, weights, variance, NULL);
  for (size_t j = 0; j <= problem->p; j++)
    for (size_t k = 0; k < size; k++)
      job->explained[i + j * job->x.n] += weights[k] * problem_get_entry(problem, l.rows[k], j);
}

static nearest_state run_query(const context *ctx, nearest_state job, const kernel *k, points x,
                               bool is_leave_one_out) {
  const double size = 2 * (double)job.problem->neighbours;
  job.kernel = k, job.x = x, job.is_leave_one_out = is_leave_one_out;
  job.explained = allocate_zeros(ctx, x.n * (job.problem->p + 1));
  job.variance = ALLOCATE(ctx, double, x.n);
  parallel_run_steps(ctx, x.n, size * size * (5 + size / 50), predict_point, &job);
  return job;
}

static void nearest_solve(const context *ctx, void *state, double *weights, double *diagonal) {
  const nearest_state *self = state;
  const gp_problem *problem = self->problem;
  const size_t n = problem->x.n;
  const nearest_state job = run_query(ctx, *self, problem->kernel, problem->x, true);
  for (size_t i = 0; i < n; i++) {
    for (size_t j = 0; j <= problem->p; j++)
      weights[i + j * n] =
          (problem_get_entry(problem, i, j) - job.explained[i + j * n]) / job.variance[i];
    if (diagonal)
      diagonal[i] = 1 / job.variance[i];
  }
}

static vecchia *build_vecchia_approximation(const context *ctx, const nearest_state *self) {
  const size_t q = self->problem->p + 1;
  vecchia *approximation = vecchia_solver.open(ctx, self->problem, NULL);
  vecchia_solver.factor(ctx, approximation, false,
                        &(gp_whitened){.gram = ALLOCATE(ctx, double, q *q)});
  return approximation;
}

static void nearest_condition(const context *ctx, void *state, const gp_conditional *rows) {
  const nearest_state *self = state;
  const nearest_state job = run_query(ctx, *self, rows->kernel, rows->x, false);
  conditional_init_unexplained(self->problem, rows);
  add_multiple(ctx->isa, rows->x.n * (self->problem->p + 1), -1, job.explained, rows->unexplained);
  if (rows->variance)
    memcpy(rows->variance, job.variance, rows->x.n * sizeof(double));
  if (rows->covariance)
    vecchia_compute_covariance(ctx, build_vecchia_approximation(ctx, self), rows);
}

static void nearest_draw(const context *ctx, void *self, const gp_conditional *rows, size_t draws,
                         normal_source *normals, double *out) {
  vecchia_draw(ctx, build_vecchia_approximation(ctx, self), rows, draws, normals, out);
}

/* Load-only: it has no `open` or `factor`. */
const gp_solver nearest_solver = {.name = "nearest",
                                  .accepts = vecchia_accepts,
                                  .load = nearest_load,
                                  .solve = nearest_solve,
                                  .condition = nearest_condition,
                                  .draw = nearest_draw};
