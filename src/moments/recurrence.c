/* Chebyshev's algorithm. With T_k[i] the integral of p_k(t) t^(2i-k), for i >= k,
 *   T_0 = T_1 = b,   T_k[i] = T_(k-1)[i] - beta_(k-1) T_(k-2)[i-1],   beta_k = T_k[k]/T_(k-1)[k-1].
 * Each step loses a few bits, which a shadow computation measures. The shadow table has 64 fewer
 * bits, and its moments are perturbed by their uncertainty with alternating signs. This is the
 * worst case to first order: T_k[k] is the integral of p_k^2, whose coefficients alternate in sign.
 * Determinants by elimination would cost O(n^3) and lose as many bits. */
#include "moments/recurrence.h"

#include <math.h>

#include "base/parallel.h"

enum { SHADOW_PRECISION_REDUCTION = 64, ROWS_PER_BATCH = 16, MIN_SIGN_BITS = 4 };

typedef struct {
  mpfr_ptr rows[2], beta, work; /* row k is rows[k % 2] */
} table;

typedef struct {
  table tables[2];
  size_t count, first, end;
} batch;

static table initialize_table(const context *ctx, const moment_sequence *s, bool is_shadow) {
  const mpfr_prec_t bits = s->bits - (is_shadow ? SHADOW_PRECISION_REDUCTION : 0);
  const table t = {{mp_allocate(ctx, s->count, bits), mp_allocate(ctx, s->count, bits)},
                   mp_allocate(ctx, s->count, bits),
                   mp_allocate(ctx, MP_THREAD_STRIDE, bits)};
  for (size_t j = 0; j < s->count; j++) {
    mpfr_set_zero(t.work, 1);
    if (is_shadow) { /* perturb exact moments too, or both tables could agree on a zero */
      const long known = (long)fmin(s->known_bits[j], (double)bits - 2);
      mpfr_mul_2si(t.work, s->moments + j, -known, MPFR_RNDN);
    }
    (j % 2 ? mpfr_sub : mpfr_add)(t.rows[0] + j, s->moments + j, t.work, MPFR_RNDN);
    mpfr_set(t.rows[1] + j, t.rows[0] + j, MPFR_RNDN);
  }
  mpfr_set(t.beta, t.rows[0], MPFR_RNDN);
  return t;
}

static void advance_table(const void *data, size_t table_index, size_t thread) {
  (void)thread;
  const batch *job = data;
  const table *t = job->tables + table_index;
  for (size_t k = max_size(job->first, 1); k < job->end; k++) {
    mpfr_ptr row = t->rows[k % 2], previous_row = t->rows[(k - 1) % 2];
    for (size_t i = job->count - 1; k > 1 && i >= k; i--) {
      mpfr_mul(t->work, t->beta + k - 1, row + i - 1, MPFR_RNDN);
      mpfr_sub(row + i, previous_row + i, t->work, MPFR_RNDN);
    }
    mpfr_div(t->beta + k, row + k, previous_row + k - 1, MPFR_RNDN);
  }
}

static double count_matching_bits(mpfr_srcptr a, mpfr_srcptr b, mpfr_ptr work) {
  if (!mpfr_regular_p(a) || !mpfr_regular_p(b))
    return 0;
  mpfr_div(work, b, a, MPFR_RNDN);
  mpfr_sub_ui(work, work, 1, MPFR_RNDN);
  return -log2(fabs(mpfr_get_d(work, MPFR_RNDN)));
}

recurrence moments_compute_recurrence(const context *ctx, const moment_sequence *s) {
  batch job = {{initialize_table(ctx, s, false), initialize_table(ctx, s, true)}, s->count, 0, 0};
  recurrence result = {.beta = job.tables[0].beta};
  for (; job.first < s->count; job.first = job.end) {
    job.end = min_size(s->count, job.first + ROWS_PER_BATCH);
    const double cost =
        (double)((s->count - job.first) * ROWS_PER_BATCH) * mp_estimate_cost(s->bits);
    parallel_for(ctx, 2, cost, advance_table, &job);
    ctx->poll();
    for (size_t k = job.first; k < job.end; k++) {
      const double bits =
          count_matching_bits(result.beta + k, job.tables[1].beta + k, job.tables[0].work);
      result.is_next_negative = bits >= MIN_SIGN_BITS && mpfr_sgn(result.beta + k) < 0;
      if (bits < MIN_SIGN_BITS || result.is_next_negative)
        return result;
      result.positive_count++;
      result.accurate_count += result.accurate_count == k && bits >= s->required_bits;
    }
  }
  return result;
}
