#include "moments/norm.h"

#include <math.h>

/* Pivoting bounds the elimination multipliers, so a pivot this many bits above the rounding level
 * has more than 53 correct bits. */
enum { PIVOT_MARGIN_BITS = 96 };

status moments_compute_interpolant_norm(const context *ctx, const kernel *k, const mp_points *x,
                                        mpfr_ptr values, double known_bits, interpolant_norm *out) {
  const size_t n = x->rounded.n;
  const mpfr_prec_t bits = mpfr_get_prec(values);
  pivoted_factor f;
  const status outcome = pivoted_factorize(
      ctx, k, x, (pivot_options){bits, bits - PIVOT_MARGIN_BITS, INFINITY, 0, NULL}, &f);
  if (outcome != STATUS_OK)
    return outcome;

  /* A perturbation of alternating sign has the highest frequency, and so the largest norm. */
  mpfr_ptr errors = mp_allocate(ctx, n + 4, bits), max_magnitude = errors + n;
  mpfr_ptr sum = max_magnitude + 1, uncertainty = max_magnitude + 2, work = max_magnitude + 3;
  for (size_t i = 0; i < n; i++)
    if (mpfr_cmpabs(values + i, max_magnitude) > 0)
      mpfr_abs(max_magnitude, values + i, MPFR_RNDN);
  for (size_t i = 0; i < n; i++) {
    mpfr_mul_2si(errors + i, max_magnitude, -(long)fmin(known_bits, (double)bits), MPFR_RNDN);
    mpfr_mul_si(errors + i, errors + i, i % 2 ? -1 : 1, MPFR_RNDN);
  }
  pivoted_reduce(&f, values, work);
  pivoted_reduce(&f, errors, work);

  *out = (interpolant_norm){.rank = f.rank, .weights = out->weights};
  mpfr_ptr solution = mp_allocate(ctx, n, bits); /* L^-T c */
  for (size_t k = f.rank; k-- > 0;) {
    mpfr_ptr entry = solution + f.order[k];
    mpfr_set(entry, values + f.order[k], MPFR_RNDN);
    for (size_t i = k + 1; i < f.rank; i++)
      mp_subtract_product(entry, f.columns[k] + f.order[i], solution + f.order[i], work);
    mpfr_mul(entry, entry, f.columns[k] + f.order[k], MPFR_RNDN);
  }
  for (size_t i = 0; i < n; i++) {
    mpfr_ptr c = values + f.order[i], e = errors + f.order[i];
    mpfr_abs(c, c, MPFR_RNDN);
    mpfr_abs(e, e, MPFR_RNDN);
    if (i < f.rank) { /* (c + e)^2 - c^2 = (2c + e) e */
      mp_add_product(sum, c, c, work);
      mpfr_mul_2si(c, c, 1, MPFR_RNDN);
      mpfr_add(c, c, e, MPFR_RNDN);
      mp_add_product(uncertainty, c, e, work);
    } else if (!mpfr_zero_p(c)) {
      mpfr_div(c, c, max_magnitude, MPFR_RNDN);
      out->residual = fmax(out->residual, mpfr_get_d(c, MPFR_RNDN));
    }
  }
  for (size_t i = 0; i < n; i++) {
    mpfr_div(work, solution + i, sum, MPFR_RNDN);
    out->weights[i] = mpfr_get_d(work, MPFR_RNDN);
  }
  out->norm2 = mpfr_get_d(sum, MPFR_RNDN);
  out->uncertainty = mpfr_get_d(uncertainty, MPFR_RNDN);
  return STATUS_OK;
}
