/* Works on t_j = c_2j / (2j)!, where a product of kernels is a product of power series. Every term
 * is positive, so nothing cancels. */
#include "moments/spectral.h"

#include "base/parallel.h"

/* Covers the rounding error of 2^30 consecutive operations. */
enum { GUARD_BITS = 32 };

typedef struct {
  mpfr_srcptr a, b;
  mpfr_ptr product, work;
} series_product;

static void multiply_term(const void *data, size_t n, size_t thread) {
  const series_product *job = data;
  for (size_t j = 0; j <= n; j++)
    mp_add_product(job->product + n, job->a + j, job->b + n - j,
                   job->work + thread * MP_THREAD_STRIDE);
}

static mpfr_ptr compute_leaf_taylor(const context *ctx, const kernel_node *leaf, size_t count,
                                    mpfr_prec_t bits) {
  mpfr_ptr t = mp_allocate(ctx, count + 2, bits), step = t + count, scale = step + 1;
  mpfr_set_ui(t, 1, MPFR_RNDN);
  leaf->family->compute_taylor_series(ctx, leaf_get_shape(leaf), count, t);
  mpfr_set_d(step, leaf->scale_count ? leaf_get_scale(leaf, 0) : 1, MPFR_RNDN);
  mpfr_pow_si(step, step, -2, MPFR_RNDN);
  mpfr_set_ui(scale, 1, MPFR_RNDN);
  for (size_t j = 1; j < count; j++) {
    mpfr_mul(scale, scale, step, MPFR_RNDN);
    mpfr_mul(t + j, t + j, scale, MPFR_RNDN);
  }
  return t;
}

static mpfr_ptr compute_taylor(const context *ctx, const kernel_node *node, size_t count,
                               mpfr_prec_t bits) {
  if (node->kind == NODE_LEAF)
    return compute_leaf_taylor(ctx, node, count, bits);
  mpfr_ptr left = compute_taylor(ctx, node->left, count, bits);
  if (node->kind == NODE_WEIGHT) {
    for (size_t j = 0; j < count; j++)
      mpfr_mul_d(left + j, left + j, node->parameters[0], MPFR_RNDN);
    return left;
  }
  mpfr_srcptr right = compute_taylor(ctx, node->right, count, bits);
  if (node->kind == NODE_SUM) {
    for (size_t j = 0; j < count; j++)
      mpfr_add(left + j, left + j, right + j, MPFR_RNDN);
    return left;
  }
  const series_product job = {left, right, mp_allocate(ctx, count, bits),
                              mp_allocate_per_thread(ctx, bits)};
  parallel_for(ctx, count, (double)count * mp_estimate_cost(bits), multiply_term, &job);
  return job.product;
}

mpfr_ptr moments_compute_spectral(const context *ctx, const kernel *k, size_t count,
                                  mpfr_prec_t bits) {
  mpfr_ptr c = compute_taylor(ctx, k->nodes, count, bits + GUARD_BITS);
  mpfr_ptr factorial = mp_allocate(ctx, 1, bits + GUARD_BITS);
  mpfr_set_ui(factorial, 1, MPFR_RNDN);
  for (size_t j = 1; j < count; j++) {
    mpfr_mul_d(factorial, factorial, 2 * (double)j * (2 * (double)j - 1), MPFR_RNDN);
    mpfr_mul(c + j, c + j, factorial, MPFR_RNDN);
  }
  return c;
}
