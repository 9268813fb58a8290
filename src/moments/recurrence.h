/* From the even moments b_j = c_2j of a symmetric measure to the recurrence of its monic orthogonal
 * polynomials, p_(k+1) = t p_k - beta_k p_(k-1), with beta_0 = c_0. */
#ifndef RKHS_MOMENTS_RECURRENCE_H
#define RKHS_MOMENTS_RECURRENCE_H

#include "base/multiprecision.h"

typedef struct {
  size_t count; /* of moments, and so of coefficients */
  mpfr_srcptr moments;
  const double *known_bits; /* relative accuracy of each moment; infinite if exact */
  double required_bits;     /* required relative accuracy of each coefficient */
  mpfr_prec_t bits;         /* working precision */
} moment_sequence;

typedef struct {
  mpfr_ptr beta;
  size_t accurate_count; /* beta_k has `required_bits` correct bits for k < accurate_count */
  size_t positive_count; /* beta_k is verified positive for k < positive_count */
  bool is_next_negative; /* the next beta is verified negative: no measure has these moments */
} recurrence;

recurrence moments_compute_recurrence(const context *ctx, const moment_sequence *sequence);

#endif
