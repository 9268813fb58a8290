/* Only products and sums of positive numbers occur, so 128 bits are sufficient. */
#include "moments/hankel.h"

#include <math.h>
#include <string.h>

#include "base/dot.h"

enum { BITS = 128 };

static void multiply_by_coefficient(mpfr_ptr x, mpfr_srcptr beta, size_t count, size_t k) {
  if (k < count)
    mpfr_mul(x, x, beta + k, MPFR_RNDN);
  else
    mpfr_set_zero(x, 1);
}

/* With h_n = beta_0 ... beta_2n the squared norm of p_2n, and |p_2n(0)| = beta_1 beta_3 ...,
 *   H_n = h_0 ... h_n,   G_n/H_n = S_n = sum_(k <= n) p_2k(0)^2/h_k,
 * the reciprocal Christoffel function at 0. G_n = H_(n-1) (h_n S_(n-1) + p_2n(0)^2) also serves
 * where h_n = 0. */
hankel_table hankel_compute_determinants(const context *ctx, mpfr_srcptr beta, size_t count,
                                         size_t max_order) {
  const hankel_table out = {mp_allocate(ctx, max_order + 1, BITS),
                            mp_allocate(ctx, max_order + 1, BITS),
                            mp_allocate(ctx, max_order + 1, BITS)};
  mpfr_ptr norm = mp_allocate(ctx, 5, BITS), value_at_zero = norm + 1, sum = norm + 2,
           square = norm + 3;
  mpfr_ptr work = norm + 4;
  mpfr_set(norm, beta, MPFR_RNDN);
  mpfr_set_ui(value_at_zero, 1, MPFR_RNDN);
  mpfr_ui_div(sum, 1, norm, MPFR_RNDN);
  mpfr_set_ui(out.ratio, 1, MPFR_RNDN);
  mpfr_log(out.h, norm, MPFR_RNDN);
  for (size_t n = 1; n <= max_order; n++) {
    multiply_by_coefficient(norm, beta, count, 2 * n - 1);
    multiply_by_coefficient(norm, beta, count, 2 * n);
    multiply_by_coefficient(value_at_zero, beta, count, 2 * n - 1);
    mpfr_sqr(square, value_at_zero, MPFR_RNDN);
    mpfr_fma(work, norm, sum, square, MPFR_RNDN);
    mpfr_log(work, work, MPFR_RNDN);
    mpfr_add(out.g + n, out.h + n - 1, work, MPFR_RNDN);
    mpfr_log(work, norm, MPFR_RNDN);
    mpfr_add(out.h + n, out.h + n - 1, work, MPFR_RNDN);
    if (mpfr_zero_p(norm)) { /* 0, or 0/0 with the mass at 0 as its limit */
      mpfr_mul_ui(out.ratio + n, out.ratio + n - 1, count % 2, MPFR_RNDN);
      continue;
    }
    mpfr_div(work, square, norm, MPFR_RNDN);
    mpfr_add(sum, sum, work, MPFR_RNDN);
    mpfr_mul(work, sum, beta, MPFR_RNDN);
    mpfr_ui_div(out.ratio + n, 1, work, MPFR_RNDN);
  }
  return out;
}

/* With y = t^2, write p_2k = E_k(y) and p_(2k+1) = t O_k(y). Their coefficients alternate, so the
 * recurrence runs on the magnitudes. This is its step from k - 1 to k. */
static void increment_degree(mpfr_srcptr beta, size_t count, size_t k, mpfr_ptr even,
                             mpfr_ptr odd) {
  for (size_t j = k + 1; j-- > 0;) {
    multiply_by_coefficient(even + j, beta, count, 2 * k - 1);
    if (j > 0)
      mpfr_add(even + j, even + j, odd + j - 1, MPFR_RNDN);
    multiply_by_coefficient(odd + j, beta, count, 2 * k);
    mpfr_add(odd + j, odd + j, even + j, MPFR_RNDN);
  }
}

/* By the Christoffel-Darboux formula, the polynomial is proportional to p_(2n+1)(t)/t. */
void hankel_compute_optimal_polynomial(const context *ctx, mpfr_srcptr beta, size_t count, size_t n,
                                       double *out) {
  const size_t mark = ctx->mark(ctx), degree = min_size(n, count / 2);
  mpfr_ptr even = mp_allocate(ctx, 2 * (n + 1), BITS), odd = even + n + 1;
  mpfr_set_ui(even, 1, MPFR_RNDN);
  mpfr_set_ui(odd, 1, MPFR_RNDN);
  for (size_t k = 1; k <= degree; k++) {
    ctx->poll();
    increment_degree(beta, count, k, even, odd);
  }
  for (size_t j = 0; j <= n; j++) {
    mpfr_div(even, odd + j, odd, MPFR_RNDN);
    out[j] = (j % 2 && j <= degree ? -1 : 1) * mpfr_get_d(even, MPFR_RNDN);
  }
  ctx->release(ctx, mark);
}

/* Power iteration for a symmetric non-negative matrix, updating v in place. The estimates are
 * non-decreasing, so it stops when they no longer increase. */
static double compute_max_eigenvalue(const context *ctx, size_t n, const double *a, size_t lda,
                                     double *v, double *product) {
  double previous_estimate = 0;
  for (;;) {
    const double v_norm = sqrt(compute_dot_product(ctx->isa, n, v, v));
    for (size_t j = 0; j < n; j++)
      product[j] = compute_dot_product(ctx->isa, n, a + j * lda, v) / v_norm;
    memcpy(v, product, n * sizeof *v);
    const double estimate = sqrt(compute_dot_product(ctx->isa, n, v, v));
    if (!(estimate > previous_estimate * (1 + 1e-15)))
      return estimate;
    previous_estimate = estimate;
    ctx->poll();
  }
}

/* The inverse of the Hankel matrix is the sum of e_k e_k'/h_k, for the coefficients e_k of E_k.
 * Taking absolute values preserves its eigenvalues and avoids cancellation, so double precision
 * suffices after scaling by 4^-exponent. */
void hankel_compute_min_eigenvalues(const context *ctx, mpfr_srcptr beta, size_t count,
                                    size_t max_order, double *out) {
  const size_t mark = ctx->mark(ctx), size = max_order + 1;
  mpfr_ptr even = mp_allocate(ctx, 2 * size + 3, BITS), odd = even + size, norm = odd + size;
  mpfr_ptr root = norm + 1, entry = norm + 2;
  double *inverse = allocate_zeros(ctx, size * (size + 2)), *v = inverse + size * size;
  double *row = v + size;
  mpfr_exp_t exponent = 0;
  mpfr_set_ui(even, 1, MPFR_RNDN);
  mpfr_set_ui(odd, 1, MPFR_RNDN);
  mpfr_set_ui(norm, 1, MPFR_RNDN);
  memset(out, 0, size * sizeof *out);
  out[0] = inverse[0] = v[0] = 1;
  for (size_t n = 1; n <= max_order && 2 * n < count; n++) {
    increment_degree(beta, count, n, even, odd);
    mpfr_mul(norm, norm, beta + 2 * n - 1, MPFR_RNDN);
    mpfr_mul(norm, norm, beta + 2 * n, MPFR_RNDN);
    mpfr_rec_sqrt(root, norm, MPFR_RNDN);
    const mpfr_exp_t previous_exponent = exponent;
    for (size_t j = 0; j <= n; j++)
      if (mpfr_get_exp(even + j) + mpfr_get_exp(root) > exponent)
        exponent = mpfr_get_exp(even + j) + mpfr_get_exp(root);
    for (size_t j = 0; j <= n; j++) {
      mpfr_mul(entry, even + j, root, MPFR_RNDN);
      mpfr_mul_2si(entry, entry, -exponent, MPFR_RNDN);
      v[j] += row[j] = mpfr_get_d(entry, MPFR_RNDN);
    }
    const double rescaling = exp2(2 * (double)(previous_exponent - exponent));
    for (size_t j = 0; j <= n; j++)
      for (size_t i = 0; i <= n; i++)
        inverse[i + j * size] = rescaling * inverse[i + j * size] + row[i] * row[j];
    mpfr_set_d(entry, 1 / compute_max_eigenvalue(ctx, n + 1, inverse, size, v, row), MPFR_RNDN);
    mpfr_mul_2si(entry, entry, -2 * exponent, MPFR_RNDN);
    if ((out[n] = mpfr_get_d(entry, MPFR_RNDN)) == 0)
      break; /* the remaining eigenvalues underflow too */
  }
  ctx->release(ctx, mark);
}