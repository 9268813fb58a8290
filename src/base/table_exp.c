/* With x = (k + r) log(2)/2^24 for integer k, exp(x) is a power of two, times one table entry for
 * each byte of k, times a Taylor series in |r| <= 1. Terms after the seventh are below 2^-211. */
#include "base/table_exp.h"

#include <math.h>

enum {
  BYTE_COUNT = 3,
  SERIES_DEGREE = 7,
  MAX_BITS = 200,
  SERIES_OFFSET = 256 * BYTE_COUNT,
  SCALE_INDEX = SERIES_OFFSET + SERIES_DEGREE + 1
};

mpfr_srcptr exp_table_create(const context *ctx, mpfr_prec_t bits) {
  if (bits > MAX_BITS)
    return NULL;
  mpfr_ptr table = mp_allocate(ctx, SCALE_INDEX + 1, bits);
  mpfr_ptr unit = mp_allocate(ctx, 3, bits + 48), step = unit + 1, power = unit + 2;
  mpfr_const_log2(unit, MPFR_RNDN);
  mpfr_div_2ui(unit, unit, 8UL * BYTE_COUNT, MPFR_RNDN);
  mpfr_ui_div(table + SCALE_INDEX, 1, unit, MPFR_RNDN);
  mpfr_exp(step, unit, MPFR_RNDN);
  for (mpfr_ptr entries = table; entries < table + SERIES_OFFSET; entries += 256) {
    mpfr_set_ui(power, 1, MPFR_RNDN);
    for (size_t i = 0; i < 256; i++) {
      mpfr_set(entries + i, power, MPFR_RNDN);
      mpfr_mul(power, power, step, MPFR_RNDN);
    }
    mpfr_set(step, power, MPFR_RNDN);
  }
  mpfr_set_ui(power, 1, MPFR_RNDN);
  for (unsigned long k = 0; k <= SERIES_DEGREE; k++) {
    mpfr_set(table + SERIES_OFFSET + k, power, MPFR_RNDN);
    mpfr_mul(power, power, unit, MPFR_RNDN);
    mpfr_div_ui(power, power, k + 1, MPFR_RNDN);
  }
  return table;
}

void exp_table_evaluate(mpfr_ptr result, mpfr_srcptr x, mpfr_srcptr table, mpfr_ptr work) {
  if (!table || !mpfr_regular_p(x) || mpfr_get_exp(x) > 16) {
    mpfr_exp(result, x, MPFR_RNDN);
    return;
  }
  mpfr_mul(work, x, table + SCALE_INDEX, MPFR_RNDN);
  const double k = rint(mpfr_get_d(work, MPFR_RNDN)), binary_exponent = floor(k * 0x1p-24);
  mpfr_set_d(result, k, MPFR_RNDN);
  mpfr_sub(work, work, result, MPFR_RNDN);
  mpfr_set(result, table + SERIES_OFFSET + SERIES_DEGREE, MPFR_RNDN);
  for (size_t term = SERIES_DEGREE; term-- > 0;) {
    mpfr_mul(result, result, work, MPFR_RNDN);
    mpfr_add(result, result, table + SERIES_OFFSET + term, MPFR_RNDN);
  }
  for (size_t byte = 0, digits = (size_t)(k - binary_exponent * 0x1p24); byte < BYTE_COUNT;
       byte++, digits /= 256)
    mpfr_mul(result, result, table + 256 * byte + digits % 256, MPFR_RNDN);
  mpfr_mul_2si(result, result, (long)binary_exponent, MPFR_RNDN);
}
