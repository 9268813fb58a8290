#include "hermite/mixture.h"

#include <math.h>
#include <string.h>

#include "base/linalg.h"
#include "base/parallel.h"

/* Sums are stored per chunk of rows and added in order, so the thread count does not affect
 * them. */
enum { CHUNK = 1024, CHUNKS_PER_ROUND = 64, BATCH = 4 };

typedef struct {
  const mixture *m;
  const double *proportions, *w;
  double sqrt_k[MAX_NOISE_ORDER + 2], inverse_sqrt_k[MAX_NOISE_ORDER + 2];
  bool tail;
  size_t first_chunk, scratch_size;
  double *out, *scratch;
} pass;

static size_t count_sums(size_t size) { return 1 + size + size * (size + 1) / 2; }

#define ISA_BODY "hermite/mixture_body.h"
#include "base/each_isa.h"

static pass new_pass(const mixture *m, const double *proportions, const double *w) {
  pass p = {.m = m, .proportions = proportions, .w = w};
  for (size_t k = 1; k < MAX_NOISE_ORDER + 2; k++) {
    p.sqrt_k[k] = sqrt((double)k);
    p.inverse_sqrt_k[k] = 1 / p.sqrt_k[k];
  }
  return p;
}

static double estimate_chunk_cost(const mixture *m) {
  return CHUNK * (double)m->components * (2 + 0.3 * (double)m->order);
}

double mixture_compute_log_likelihood(const context *ctx, const mixture *m,
                                      const double *parameters, double *gradient,
                                      double *information) {
  static task_fn *const tasks[ISA_COUNT] = ISA_TABLE(accumulate_likelihood_chunk);
  const size_t size = mixture_count_parameters(m), count = count_sums(size), mark = ctx->mark(ctx);
  const size_t chunk_count = ceil_div(m->n, CHUNK);
  pass p = new_pass(m, parameters, parameters + m->components);
  p.scratch_size = MAX_LANES * (count + BATCH * size);
  p.scratch = ALLOCATE(ctx, double, p.scratch_size *(size_t)ctx->threads);
  p.out = ALLOCATE(ctx, double, count *min_size(chunk_count, CHUNKS_PER_ROUND));
  double *sums = allocate_zeros(ctx, count);
  for (; p.first_chunk < chunk_count; p.first_chunk += CHUNKS_PER_ROUND) {
    const size_t round_size = min_size(CHUNKS_PER_ROUND, chunk_count - p.first_chunk);
    parallel_for(ctx, round_size, estimate_chunk_cost(m), tasks[ctx->isa], &p);
    for (size_t i = 0; i < round_size * count; i += count)
      for (size_t k = 0; k < count; k++)
        sums[k] += p.out[i + k];
    ctx->poll();
  }
  const double value = sums[0], *products = sums + 1 + size;
  memcpy(gradient, sums + 1, size * sizeof *sums);
  for (size_t j = 0; j < size; j++)
    for (size_t i = j; i < size; i++)
      information[i + j * size] = *products++;
  symmetrize_from_lower(size, information, size);
  ctx->release(ctx, mark);
  return value;
}

void mixture_compute_posterior(const context *ctx, const mixture *m, const double *parameters,
                               double *out) {
  static task_fn *const tasks[ISA_COUNT] = ISA_TABLE(compute_posterior_chunk);
  pass p = new_pass(m, parameters, parameters + m->components);
  p.out = out;
  parallel_for(ctx, ceil_div(m->n, CHUNK), 3 * estimate_chunk_cost(m), tasks[ctx->isa], &p);
}

void mixture_evaluate_noise_distribution(const context *ctx, size_t order, const double *w,
                                         bool tail, size_t n, const double *x, double *out) {
  static task_fn *const tasks[ISA_COUNT] = ISA_TABLE(evaluate_distribution_chunk);
  const mixture m = {.n = n, .components = 1, .order = order, .z = x};
  pass p = new_pass(&m, NULL, w);
  p.out = out, p.tail = tail;
  parallel_for(ctx, ceil_div(n, CHUNK), estimate_chunk_cost(&m), tasks[ctx->isa], &p);
}
