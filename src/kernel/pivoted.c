#include "kernel/pivoted.h"

#include <math.h>

#include "base/parallel.h"

typedef struct {
  const mp_points *x;
  pivoted_factor *factor;
  evaluator *evaluators;
  mpfr_ptr residual_variance; /* per point: the Schur complement's diagonal */
  mpfr_ptr work;
} elimination;

static void eliminate_row(const void *data, size_t index, size_t thread) {
  const elimination *job = data;
  const pivoted_factor *f = job->factor;
  const size_t k = f->rank, pivot = f->order[k], row = f->order[k + 1 + index];
  mpfr_ptr work = job->work + thread * MP_THREAD_STRIDE, sum = work + 1;
  mpfr_set(sum, kernel_evaluate_mp(job->evaluators + thread, job->x, row, job->x, pivot),
           MPFR_RNDN);
  for (size_t j = 0; j < k; j++)
    mp_subtract_product(sum, f->columns[j] + row, f->columns[j] + pivot, work);
  mpfr_mul(f->columns[k] + row, sum, f->columns[k] + pivot, MPFR_RNDN);
  mp_subtract_product(job->residual_variance + row, f->columns[k] + row, f->columns[k] + row, work);
}

double pivoted_count_operations(const kernel *k, double rows, double rank) {
  return rows * rank * (rank / 2 + kernel_estimate_operations_mp(k));
}

static double count_total_operations(const kernel *k, size_t n, size_t extra_row_count,
                                     double rank) {
  return pivoted_count_operations(k, (double)(n + extra_row_count) - 2 * rank / 3, rank);
}

status pivoted_factorize(const context *ctx, const kernel *k, const mp_points *x,
                         pivot_options options, pivoted_factor *out) {
  const size_t n = x->rounded.n;
  *out = (pivoted_factor){n, 0, ALLOCATE(ctx, size_t, n), ALLOCATE(ctx, mpfr_ptr, n), 0};
  const elimination job = {x, out, evaluators_create_mp(ctx, k, options.bits),
                           mp_allocate(ctx, n, options.bits),
                           mp_allocate_per_thread(ctx, options.bits)};
  double *log2_prior = ALLOCATE(ctx, double, 2 * n), *log2_reference = log2_prior + n;
  for (size_t i = 0; i < n; i++) {
    out->order[i] = i;
    mpfr_set(job.residual_variance + i, kernel_evaluate_mp(job.evaluators, x, i, x, i), MPFR_RNDN);
    log2_prior[i] = mp_log2(job.residual_variance + i);
    log2_reference[i] = options.noise ? log2(options.noise[i]) : log2_prior[i];
  }

  for (; out->rank < n; out->rank++) {
    const size_t rank = out->rank;
    size_t best = n;
    double min_decrease_bits = INFINITY,
           best_score = -INFINITY; /* near ties select the first row */
    for (size_t i = rank; i < n; i++) {
      const size_t row = out->order[i];
      if (!mpfr_number_p(job.residual_variance + row))
        return STATUS_NOT_FINITE;
      const double log2_residual = mpfr_sgn(job.residual_variance + row) > 0
                                       ? mp_log2(job.residual_variance + row)
                                       : -INFINITY;
      if (!(log2_prior[row] - log2_residual <= (double)options.tolerance_bits))
        continue;
      min_decrease_bits = fmin(min_decrease_bits, log2_prior[row] - log2_residual);
      if (log2_residual - log2_reference[row] > best_score + 1e-6)
        best_score = log2_residual - log2_reference[row], best = i;
    }
    if (best == n)
      break;

    /* Even for a Gaussian kernel, the decrease in log variance is at most quadratic in the rank. */
    const double growth =
        min_decrease_bits > 8 ? sqrt((double)options.tolerance_bits / min_decrease_bits) : 1;
    const double min_final_rank = fmin((double)n, growth * (double)rank + 1);
    if (count_total_operations(k, n, options.extra_row_count, min_final_rank) > options.budget)
      return STATUS_PRECISION;

    const size_t pivot = out->order[best];
    out->order[best] = out->order[rank];
    out->order[rank] = pivot;
    out->columns[rank] = mp_allocate(ctx, n, options.bits);
    mpfr_rec_sqrt(out->columns[rank] + pivot, job.residual_variance + pivot, MPFR_RNDN);
    const double cost =
        ((double)rank + kernel_estimate_operations_mp(k)) * mp_estimate_cost(options.bits);
    parallel_for(ctx, n - rank - 1, cost, eliminate_row, &job);
    ctx->poll();
  }
  out->operations = count_total_operations(k, n, 0, (double)out->rank);
  return STATUS_OK;
}

void pivoted_reduce(const pivoted_factor *f, mpfr_ptr v, mpfr_ptr work) {
  for (size_t k = 0; k < f->rank; k++) {
    mpfr_ptr coefficient = v + f->order[k];
    mpfr_mul(coefficient, coefficient, f->columns[k] + f->order[k], MPFR_RNDN);
    for (size_t i = k + 1; i < f->n; i++)
      mp_subtract_product(v + f->order[i], f->columns[k] + f->order[i], coefficient, work);
  }
}
