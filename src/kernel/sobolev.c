/* K(x, y) = sum_ij L_i(x) C_ij L_j(1 - y) for x <= y. The L_i, i < m, are the solutions that meet
 * the natural boundary conditions at 0 with L_i^(k)(0) = [i = k] for k < m. Reproducing the
 * derivatives at 0 makes C the inverse of W_jl = sum_{l < k <= m} (-1)^(k-1) L_j^(2k-l-1)(1). */
#include "kernel/sobolev.h"

#include <math.h>

enum { MAX_PERIOD = 2 * MAX_SOBOLEV_ORDER + 2 };

unsigned sobolev_count_terms(mpfr_prec_t bits) {
  unsigned term_count = 1;
  double accurate_bits = 0;
  while (accurate_bits < (double)bits + 4)
    accurate_bits += log2(++term_count);
  return term_count;
}

/* One period of the derivatives of L_i at 0. */
static void compute_left_solution(unsigned m, unsigned i, int derivatives_at_zero[MAX_PERIOD]) {
  for (unsigned k = 0; k < MAX_PERIOD; k++)
    derivatives_at_zero[k] = k == i;
  if (i > 0) /* f^(m+j) = -(-1)^j f^(m-j) */
    derivatives_at_zero[2 * m - i] = (m - i) % 2 ? 1 : -1;
  for (unsigned order = 2 * m; order < 2 * m + 2; order++) /* the differential equation */
    for (unsigned k = 1; k <= m; k++)
      derivatives_at_zero[order] += (k % 2 ? 1 : -1) * derivatives_at_zero[order - 2 * k];
}

/* sum += sign L^(derivative_order)(1), from the Taylor series. */
static void add_derivative_at_one(mpfr_ptr sum, int sign, unsigned m,
                                  const int *derivatives_at_zero, unsigned derivative_order,
                                  mpfr_ptr term, mpfr_ptr work) {
  const unsigned term_count = sobolev_count_terms(mpfr_get_prec(sum));
  mpfr_set_si(term, sign, MPFR_RNDN);
  for (unsigned p = 0; p < term_count; p++) {
    const unsigned k = p + derivative_order;
    mpfr_mul_si(work, term, sobolev_get_sign(m, k) * derivatives_at_zero[k % sobolev_get_period(m)],
                MPFR_RNDN);
    mpfr_add(sum, sum, work, MPFR_RNDN);
    mpfr_div_ui(term, term, p + 1, MPFR_RNDN);
  }
}

/* Gauss-Jordan elimination with partial pivoting on m rows of the given width. */
static void solve_gauss_jordan(mpfr_ptr rows, unsigned m, unsigned width, mpfr_ptr work) {
  for (unsigned k = 0; k < m; k++) {
    mpfr_ptr pivot = rows + k * width;
    for (unsigned i = k + 1; i < m; i++)
      if (mpfr_cmpabs(rows + i * width + k, pivot + k) > 0)
        for (unsigned j = 0; j < width; j++)
          mpfr_swap(rows + i * width + j, pivot + j);
    for (unsigned j = width; j-- > k;)
      mpfr_div(pivot + j, pivot + j, pivot + k, MPFR_RNDN);
    for (unsigned i = 0; i < m; i++)
      for (unsigned j = width; i != k && j-- > k;)
        mp_subtract_product(rows + i * width + j, rows + i * width + k, pivot + j, work);
  }
}

mpfr_srcptr sobolev_create_table(const context *ctx, unsigned m, mpfr_prec_t bits) {
  const unsigned period = sobolev_get_period(m), width = m + period;
  mpfr_ptr system = mp_allocate(ctx, m * width + 2, bits + 64), work = system + m * width;
  int left_solutions[MAX_SOBOLEV_ORDER][MAX_PERIOD];
  for (unsigned j = 0; j < m; j++) { /* row j is [W_j. | derivatives of L_j] */
    compute_left_solution(m, j, left_solutions[j]);
    for (unsigned l = 0; l < m; l++)
      for (unsigned k = l + 1; k <= m; k++)
        add_derivative_at_one(system + j * width + l, k % 2 ? 1 : -1, m, left_solutions[j],
                              2 * k - l - 1, work, work + 1);
    for (unsigned s = 0; s < period; s++)
      mpfr_set_si(system + j * width + m + s, left_solutions[j][s], MPFR_RNDN);
  }
  solve_gauss_jordan(system, m, width, work);

  mpfr_ptr table = mp_allocate(ctx, period * period, bits + 64);
  for (unsigned s = 0; s < period; s++)
    for (unsigned r = 0; r < period; r++)
      for (unsigned i = 0; i < m; i++) {
        mpfr_set_si(work, left_solutions[i][r], MPFR_RNDN);
        mp_add_product(table + r + s * period, work, system + i * width + m + s, work + 1);
      }
  return table;
}
