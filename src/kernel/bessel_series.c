/* The Bessel profiles in MPFR, as hypergeometric series with guard bits against cancellation.
 * Nothing here calls the host, so memory allocated by MPFR cannot leak. */
#include "kernel/bessel.h"

static const double LOG2_E = 1.4426950408889634;

/* sum = 0F1(; b; q) = sum_k q^k / (k! (b)_k). Small terms may grow again until k = `min_terms`. */
static void sum_hypergeometric_series(mpfr_ptr sum, mpfr_srcptr b, mpfr_srcptr q,
                                      double min_terms) {
  const mpfr_prec_t bits = mpfr_get_prec(sum);
  mpfr_t term, divisor;
  mpfr_inits2(bits, term, divisor, (mpfr_ptr)NULL);
  mpfr_set_ui(term, 1, MPFR_RNDN);
  mpfr_set_ui(sum, 1, MPFR_RNDN);
  for (unsigned long k = 1;
       mpfr_regular_p(term) && ((double)k <= min_terms || mpfr_get_exp(term) > -bits); k++) {
    mpfr_add_ui(divisor, b, k - 1, MPFR_RNDN);
    mpfr_mul_ui(divisor, divisor, k, MPFR_RNDN);
    mpfr_mul(term, term, q, MPFR_RNDN);
    mpfr_div(term, term, divisor, MPFR_RNDN);
    mpfr_add(sum, sum, term, MPFR_RNDN);
  }
  mpfr_clears(term, divisor, (mpfr_ptr)NULL);
}

/* The terms reach e^u, so for u > 2000 the series is too slow and the result is NaN. */
void evaluate_beta_profile_mp(profile_request p, size_t count, const void *s, void *values) {
  (void)count;
  mpfr_ptr value = values;
  const double u = sqrt(mpfr_get_d(s, MPFR_RNDN));
  if (!(u <= 2000)) {
    mpfr_set_nan(value);
    return;
  }
  mpfr_t b, q, sum;
  mpfr_inits2(mpfr_get_prec(value) + 32 + (mpfr_prec_t)(LOG2_E * u), b, q, sum, (mpfr_ptr)NULL);
  mpfr_div_si(q, s, -4, MPFR_RNDN);
  mpfr_set_d(b, p.shape, MPFR_RNDN);
  mpfr_add_d(b, b, 1.5 + p.order, MPFR_RNDN);
  sum_hypergeometric_series(sum, b, q, 0);
  for (unsigned j = 0; j < p.order; j++) {
    mpfr_sub_ui(b, b, 1, MPFR_RNDN);
    mpfr_div(sum, sum, b, MPFR_RNDN);
    mpfr_div_si(sum, sum, -4, MPFR_RNDN);
  }
  mpfr_set(value, sum, MPFR_RNDN);
  mpfr_clears(b, q, sum, (mpfr_ptr)NULL);
}

/* With q = nu s/2 the Matern profile is
 *   0F1(; 1 - nu; q) - G q^nu 0F1(; 1 + nu; q),   G = Gamma(1 - nu)/Gamma(1 + nu).
 * Both parts have poles at integer nu, which is therefore perturbed by 2^-bits. Values below
 * 2^-(bits + 100) are flushed to 0; otherwise cancellation is under 4.1 (bits + 100) bits. */
static mpfr_prec_t get_pole_guard_bits(double nu, mpfr_prec_t bits) {
  return nu == floor(nu) ? bits : 53;
}

/* The table holds nu, G and log2 |G|. */
mpfr_srcptr matern_prepare(const context *ctx, double nu, mpfr_prec_t bits) {
  if (nu <= 10.5 && nu - floor(nu) == 0.5)
    return NULL;
  mpfr_ptr table = mp_allocate(ctx, 3, 6 * bits + get_pole_guard_bits(nu, bits) + 600);
  int sign;
  mpfr_set_ui_2exp(table, nu == floor(nu), -bits, MPFR_RNDN);
  mpfr_add_d(table, table, nu, MPFR_RNDN);
  mpfr_add_ui(table + 1, table, 1, MPFR_RNDN);
  mpfr_lngamma(table + 1, table + 1, MPFR_RNDN);
  mpfr_ui_sub(table + 2, 1, table, MPFR_RNDN);
  mpfr_lgamma(table + 2, &sign, table + 2, MPFR_RNDN);
  mpfr_sub(table + 2, table + 2, table + 1, MPFR_RNDN);
  mpfr_exp(table + 1, table + 2, MPFR_RNDN);
  mpfr_mul_si(table + 1, table + 1, sign, MPFR_RNDN);
  mpfr_mul_d(table + 2, table + 2, LOG2_E, MPFR_RNDN);
  return table;
}

void evaluate_general_matern_mp(profile_request p, size_t count, const void *s, void *values) {
  (void)count;
  mpfr_ptr value = values;
  mpfr_srcptr exact_nu = p.table, gamma_ratio = exact_nu + 1;
  const mpfr_prec_t bits = mpfr_get_prec(value);
  const double nu = p.shape, min_argument = matern_get_min_argument(nu - p.order);
  const double approximate_q = nu / 2 * fmax(mpfr_get_d(s, MPFR_RNDN), 1e-300);

  /* Saddle-point estimates of log2 of the value, and of the second part relative to it. */
  const double excess = 2 * approximate_q / (nu + sqrt(nu * nu + 4 * approximate_q));
  const double log2_value = LOG2_E * (nu * log1p(excess / nu) - 2 * excess);
  const double log2_second_part =
      mpfr_get_d(exact_nu + 2, MPFR_RNDN) + (nu - p.order) * log2(approximate_q) - log2_value;
  if (!(log2_value > -(double)bits - 100)) {
    mpfr_set_zero(value, 1);
    return;
  }
  const bool needs_second_part = log2_second_part + 64.0 * (p.order + 1) > -(double)bits;
  const double cancelled_bits =
      fmax(log2_second_part, (double)get_pole_guard_bits(nu, bits) - log2_value);

  mpfr_t q, b, first_part, second_part;
  mpfr_inits2(bits + 64 + (mpfr_prec_t)cancelled_bits, q, b, first_part, second_part,
              (mpfr_ptr)NULL);
  mpfr_set_d(q, min_argument, MPFR_RNDN);
  mpfr_max(q, q, s, MPFR_RNDN);
  mpfr_mul_d(q, q, nu / 2, MPFR_RNDN);
  mpfr_ui_sub(b, p.order + 1, exact_nu, MPFR_RNDN);
  sum_hypergeometric_series(first_part, b, q, needs_second_part ? nu + 2 : 0);
  mpfr_set_zero(second_part, 1);
  if (needs_second_part) {
    mpfr_ui_sub(b, 2, b, MPFR_RNDN);
    sum_hypergeometric_series(second_part, b, q, p.order + 2);
    mpfr_sub_ui(b, b, 1, MPFR_RNDN);
    mpfr_pow(b, q, b, MPFR_RNDN);
    mpfr_mul(second_part, second_part, b, MPFR_RNDN);
    mpfr_mul(second_part, second_part, gamma_ratio, MPFR_RNDN);
  }
  for (unsigned j = 0; j < p.order; j++) { /* factors from differentiating the series */
    mpfr_ui_sub(b, j + 1, exact_nu, MPFR_RNDN);
    mpfr_div(first_part, first_part, b, MPFR_RNDN);
    mpfr_ui_sub(b, 1, b, MPFR_RNDN);
    mpfr_mul(second_part, second_part, b, MPFR_RNDN);
  }
  mpfr_sub(value, first_part, second_part, MPFR_RNDN);
  for (unsigned j = 0; j < p.order; j++)
    mpfr_mul_d(value, value, nu / 2, MPFR_RNDN);
  mpfr_clears(q, b, first_part, second_part, (mpfr_ptr)NULL);
}
