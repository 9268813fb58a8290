/* Prediction for the precise solver. A new row's features are phi = L^-1 k(pivots, x). Its variance
 * is k(x, x) - phi'phi, computed in MPFR because of cancellation, plus phi'M^-1 phi in doubles. */
#include "base/dot.h"
#include "base/linalg.h"
#include "base/parallel.h"
#include "solver/precise.h"

enum { BLOCK = 2048 };

typedef struct {
  const precise *self;
  const gp_conditional *rows;
  evaluator *machines;
  mp_points pivots, block;
  size_t first; /* index of the block's first row */
  mpfr_srcptr packed_factor, coefficients;
  mpfr_ptr work, features; /* per row for a covariance, else per thread */
  double *rounded;         /* rank by the block's rows */
} prediction;

static void compute_unexplained_row(const prediction *job, size_t row, mpfr_srcptr kernel_values,
                                    mpfr_ptr work) {
  const gp_problem *problem = job->self->problem;
  const size_t m = job->rows->x.n, p = problem->p, r = job->self->fit.rank;
  mpfr_ptr sum = work + 1;
  for (size_t j = 0; j <= p; j++) {
    mpfr_set_d(sum, j < p ? job->rows->trend[row + j * m] : 0, MPFR_RNDN);
    for (size_t l = 0; j == p && l < p; l++) {
      mpfr_set_d(work, job->rows->trend[row + l * m], MPFR_RNDN);
      mpfr_mul_d(work, work, problem->least_squares[l], MPFR_RNDN);
      mpfr_sub(sum, sum, work, MPFR_RNDN);
    }
    for (size_t k = 0; k < r; k++)
      mp_subtract_product(sum, kernel_values + k, job->coefficients + k + j * r, work);
    job->rows->unexplained[row + j * m] = mpfr_get_d(sum, MPFR_RNDN);
  }
}

/* k(x_i, x_j) - phi_i'phi_j */
static double compute_residual_covariance(const prediction *job, size_t i, mpfr_srcptr phi_i,
                                          size_t j, mpfr_srcptr phi_j, size_t thread) {
  mpfr_ptr work = job->work + thread * MP_THREAD_STRIDE, sum = work + 1;
  mpfr_set(sum, kernel_evaluate_mp(job->machines + thread, &job->block, i, &job->block, j),
           MPFR_RNDN);
  for (size_t k = 0; k < job->self->fit.rank; k++)
    mp_subtract_product(sum, phi_i + k, phi_j + k, work);
  return mpfr_get_d(sum, MPFR_RNDN);
}

static void predict_row(const void *data, size_t i, size_t thread) {
  const prediction *job = data;
  const size_t r = job->self->fit.rank;
  mpfr_ptr phi = job->features + (job->rows->covariance ? i * r : thread * (r + MP_THREAD_STRIDE));
  mpfr_ptr work = job->work + thread * MP_THREAD_STRIDE;
  for (size_t k = 0; k < r; k++)
    mpfr_set(phi + k, kernel_evaluate_mp(job->machines + thread, &job->pivots, k, &job->block, i),
             MPFR_RNDN);
  compute_unexplained_row(job, job->first + i, phi, work);
  if (!job->rows->variance)
    return;
  mpfr_srcptr entry = job->packed_factor;
  for (size_t k = 0; k < r; k++) {
    for (size_t l = 0; l < k; l++)
      mp_subtract_product(phi + k, entry++, phi + l, work);
    mpfr_mul(phi + k, phi + k, entry++, MPFR_RNDN);
    job->rounded[k + i * r] = mpfr_get_d(phi + k, MPFR_RNDN);
  }
  job->rows->variance[job->first + i] = compute_residual_covariance(job, i, phi, i, phi, thread);
}

static void fill_covariance_column(const void *data, size_t j, size_t thread) {
  const prediction *job = data;
  const size_t m = job->rows->x.n, r = job->self->fit.rank;
  for (size_t i = j; i < m; i++)
    job->rows->covariance[i + j * m] = compute_residual_covariance(job, i, job->features + i * r, j,
                                                                   job->features + j * r, thread);
}

void precise_condition(const context *ctx, void *state, const gp_conditional *rows) {
  const precise *self = state;
  const precise_fit *fit = &self->fit;
  const kernel *k = rows->kernel;
  const size_t m = rows->x.n, r = fit->rank, block = rows->covariance ? m : min_size(m, BLOCK);
  size_t *pivots = ALLOCATE(ctx, size_t, r);
  for (size_t i = 0; i < r; i++)
    pivots[i] = (size_t)fit->pivots[i];
  prediction job = {
      .self = self,
      .rows = rows,
      .machines = evaluators_create_mp(ctx, k, PRECISE_BITS),
      .pivots =
          mp_points_create(ctx, points_select(ctx, self->problem->x, pivots, r), PRECISE_BITS),
      .packed_factor = mp_join(ctx, rows->variance ? r * (r + 1) / 2 : 0, DOUBLES_PER_NUMBER,
                               fit->packed_factor, PRECISE_BITS),
      .coefficients =
          mp_join(ctx, r * self->q, DOUBLES_PER_NUMBER, fit->coefficients, PRECISE_BITS),
      .work = mp_allocate_per_thread(ctx, PRECISE_BITS),
      .features =
          mp_allocate(ctx, rows->covariance ? m * r : (size_t)ctx->threads * (r + MP_THREAD_STRIDE),
                      PRECISE_BITS),
      .rounded = ALLOCATE(ctx, double, r *block)};

  const double step_cost = mp_estimate_cost(PRECISE_BITS);
  for (; job.first < m; job.first += block) {
    const size_t count = min_size(block, m - job.first), mark = ctx->mark(ctx);
    job.block = mp_points_create(ctx, points_slice(rows->x, job.first, count), PRECISE_BITS);
    parallel_for(ctx, count, pivoted_count_operations(k, 1, (double)r) * step_cost, predict_row,
                 &job);
    if (rows->variance) {
      solve_triangular_left(ctx, PLAIN, r, fit->posterior, r, count, job.rounded, r);
      for (size_t i = 0; i < count; i++)
        rows->variance[job.first + i] +=
            compute_dot_product(ctx->isa, r, job.rounded + i * r, job.rounded + i * r);
    }
    if (rows->covariance) {
      const double cost = (double)m * ((double)r + kernel_estimate_operations_mp(k)) * step_cost;
      parallel_for(ctx, m, cost, fill_covariance_column, &job);
      update_symmetric_rank_k(ctx, TRANSPOSED, m, r, 1, job.rounded, r, 1, rows->covariance, m);
    }
    ctx->release(ctx, mark);
    ctx->poll();
  }
}
