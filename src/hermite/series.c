/* The three-term recurrence is stable for every x. Alternatives are not: factorials overflow at
 * order 171, monomial coefficients cancel from order 100, and the Christoffel-Darboux form cancels
 * near x = z. */
#include "hermite/series.h"

#include <float.h>
#include <math.h>

#include "base/parallel.h"

/* Four vectors of points advance together, which hides the latency of the recurrence. */
enum { CHAINS = 4, BLOCK = CHAINS * MAX_LANES };

/* Past this |x|, exp(-x^2/4) = 2^(-1.5e12) outweighs (x z)^K < 2^(1045 K) at any allowed order. */
static const double MAX_ABS_X = 0x1p21;

typedef struct {
  double x[BLOCK], z[BLOCK], order[BLOCK], rho[BLOCK], value[BLOCK];
  size_t max_order;
  size_t stride;   /* steps between rescalings */
  bool is_uniform; /* z, order and rho are constant over the block */
} block;

/* p_{k+1} = a_k x p_k - b_k p_{k-1}, and the factor exp(-gauss x^2) constant in front. */
typedef struct series {
  const hermite_request *request;
  const double *a, *b;
  double gauss, constant;
  void (*sum)(const struct series *, block *);
  double *out;
} series;

#define ISA_BODY "hermite/series_body.h"
#include "base/each_isa.h"

/* Copies BLOCK values clamped to `bound`, padding with the last. A NaN is replaced by 0 and
 * recorded in `missing`, to be restored in the output. Returns the largest magnitude. */
static double gather_block(recycled from, size_t first, size_t count, double bound, double *to,
                           double *missing) {
  double max_magnitude = 0;
  for (size_t i = 0, source_index = first % from.length; i < BLOCK; i++) {
    const double value = from.values[source_index], magnitude = fabs(value);
    to[i] = magnitude <= bound ? value : isnan(value) ? 0 : copysign(bound, value);
    if (isnan(value))
      missing[i] += value;
    max_magnitude = fabs(to[i]) > max_magnitude ? fabs(to[i]) : max_magnitude;
    if (i + 1 < count && ++source_index == from.length)
      source_index = 0;
  }
  return max_magnitude;
}

static void evaluate_block(const void *data, size_t index, size_t thread) {
  (void)thread;
  const series *job = data;
  const hermite_request *request = job->request;
  const size_t first = index * BLOCK, count = min_size(BLOCK, request->n - first);
  double missing[BLOCK] = {0};
  block b;
  b.is_uniform = request->z.length == 1 && request->order.length == 1 && request->rho.length == 1;
  const double x_bound = job->gauss > 0 ? MAX_ABS_X : DBL_MAX;
  const double x = gather_block(request->x, first, count, x_bound, b.x, missing);
  const double z = gather_block(request->z, first, count, DBL_MAX, b.z, missing);
  const double order = gather_block(request->order, first, count, DBL_MAX, b.order, missing);
  gather_block(request->rho, first, count, 1, b.rho, missing);

  /* A step multiplies by at most |x| + b_k. Growth up to 2^400 keeps a product of two finite. */
  b.max_order = (size_t)order;
  b.stride = max_size(1, 400 / (size_t)(ilogb(fmax(fmax(x, z), job->b[b.max_order]) + 2) + 2));
  job->sum(job, &b);

  for (size_t i = 0; i < count; i++) {
    /* h_1(DBL_MAX) is finite, but the limit at infinity is not. */
    const bool is_infinite = fabs(b.x[i]) == DBL_MAX && b.order[i] > 0 &&
                             isinf(request->x.values[(first + i) % request->x.length]);
    job->out[first + i] =
        isnan(missing[i]) ? missing[i] : b.value[i] * (is_infinite ? INFINITY : 1);
  }
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the job writes to `out`. */
void hermite_evaluate(const context *ctx, const hermite_request *request, double *out) {
  static void (*const sums[ISA_COUNT])(const series *, block *) = ISA_TABLE(sum_block);
  size_t max_order = 0;
  for (size_t i = 0; i < request->order.length; i++)
    if (request->order.values[i] > (double)max_order)
      max_order = (size_t)request->order.values[i];

  /* The monic recurrence keeps He_k of a small integer exact. */
  const hermite_kind kind = request->kind;
  const bool monic = kind == HERMITE_POLYNOMIAL || kind == HERMITE_DERIVATIVE;
  double *a = ALLOCATE(ctx, double, max_order + 1), *b = ALLOCATE(ctx, double, max_order + 1);
  for (size_t k = 0; k <= max_order; k++) {
    a[k] = monic ? 1 : 1 / sqrt((double)k + 1);
    b[k] = monic ? (double)k : sqrt((double)k / ((double)k + 1));
  }
  const double power = kind <= HERMITE_NORMALIZED ? 0 : kind == HERMITE_FUNCTION ? 0.5 : 1;
  const series job = {request, a, b, power / 2, pow(VEC_INV_SQRT_2PI, power), sums[ctx->isa], out};
  parallel_for(ctx, ceil_div(request->n, BLOCK), 150 + 6 * (double)max_order, evaluate_block, &job);
}
