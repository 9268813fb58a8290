/* The Bessel profiles in doubles. The file includes itself for each instruction set. */
#ifdef ISA_BODY

/* The sum over nodes u = h, 2h, ... of exp(-a F(u) - b F(-u)), where F(u) = e^u - 1 - u. The
 * recurrences for F and for E = e^u - 1 add terms of one sign, so nothing cancels near u = 0. */
VEC_INLINE vec ISA(sum_half_trapezoid)(vec a, vec b, vec h, vec f_up, vec f_down) {
  const vec e_up = f_up + h, e_down = f_down - h;
  vec sum = vec_set(0), term, up = f_up, down = f_down, up_e = e_up, down_e = e_down;
  do {
    term = vec_exp(-(a * up + b * down));
    sum += term;
    up = vec_min(vec_set(1e305), up + (f_up + up_e * e_up));
    down = vec_min(vec_set(1e305), down + (f_down + down_e * e_down));
    up_e = vec_min(vec_set(1e305), up_e + (e_up + up_e * e_up));
    down_e = vec_min(vec_set(1e305), down_e + (e_down + down_e * e_down));
  } while (vec_any((vec_mask)(term > 1e-17)));
  return sum;
}

VEC_INLINE vec ISA(compute_exp_remainder)(vec h) { /* F(h) for |h| <= 1/4 */
  vec series = vec_set(1);
#pragma GCC unroll 12
  for (int k = 14; k > 2; k--)
    series = 1 + series * (h * (1. / k));
  return 0.5 * h * h * series;
}

/* A Matern kernel is a Gamma mixture of Gaussian ones: with q = nu s/2, derivative k is
 * (-nu/2)^k / Gamma(nu) times the integral of exp(mu t - e^t - q e^-t). The integrand peaks where
 * e^t = a, a - b = mu and a b = q, with curvature a + b. It is analytic for |Im t| < pi/2, so the
 * trapezoid rule with step (2.1 (a + b) + 17)^(-1/2) has error below e^-38 for any nu and s. */
ISA_TARGET void ISA(evaluate_general_matern)(profile_request p, size_t count, const void *s,
                                             void *values) {
  const double nu = p.shape, k = p.order, mu = nu - k, min_argument = matern_get_min_argument(mu);
  const double log_constant = Rf_dgamma(nu, nu, 1, true) + log(nu); /* of nu^nu e^-nu/Gamma(nu) */
  const double sign = p.order % 2 ? -1 : 1;
  double value_at_zero = 1;
  for (unsigned j = 1; j <= p.order; j++)
    value_at_zero *= -nu / 2 / (nu - j);

  for (size_t i = 0; i < count; i += LANES) {
    const vec argument = vec_max(vec_set(min_argument), vec_load((const double *)s + i));
    const vec_mask is_zero = (vec_mask)(argument == 0);
    const vec clamped = vec_select(is_zero, vec_set(1), vec_min(vec_set(1e30), argument));
    const vec q = vec_max(vec_set(1e-300), nu / 2 * clamped);
    const vec curvature = vec_sqrt(mu * mu + 4 * q), larger = 0.5 * (curvature + fabs(mu));
    const vec a = mu > 0 ? larger : q / larger, b = mu > 0 ? q / larger : larger;
    const vec h = 1 / vec_sqrt(2.1 * curvature + 17);
    const vec f_up = ISA(compute_exp_remainder)(h), f_down = ISA(compute_exp_remainder)(-h);
    const vec sum = 1 + ISA(sum_half_trapezoid)(a, b, h, f_up, f_down) +
                    ISA(sum_half_trapezoid)(b, a, h, f_up, f_down);

    /* log(a/nu), corrected for the rounding error of the quotient by a - nu = b - k. */
    const vec excess = b - k, ratio = a / nu;
    const vec rounding_correction = mu > 0 ? (excess / nu - (ratio - 1)) / ratio : vec_set(0);
    const vec log_peak = mu * (vec_log(ratio) + rounding_correction) - excess - b + log_constant;
    const vec value = sign * ldexp(1, -(int)p.order) * h * sum * vec_exp(log_peak);
    vec_store((double *)values + i, vec_select(is_zero, vec_set(value_at_zero), value));
  }
}

/* L_nu = 0F1(; nu + 1; -s/4) by Miller's algorithm: the backward recurrence L_(nu-1) = L_nu - s/(4
 * nu (nu + 1)) L_(nu+1) is stable, and the Neumann series sum_k c_k L_(nu+2k) = 1 normalises it. */
VEC_INLINE vec ISA(evaluate_lambda_recurrence)(double nu, vec s) {
  double max_argument = 0;
  for (int lane = 0; lane < LANES; lane++)
    max_argument = s[lane] > max_argument ? s[lane] : max_argument;
  const double u = sqrt(max_argument);
  const vec quarter = s / 4;
  vec current = vec_set(1), previous = vec_set(1), sum = current;
  for (int k = (int)(u / 2 + 4 * cbrt(u)) + 5; k > 0; k--) {
    const double order = nu + 2 * k;
    previous = current - quarter * (1 / (order * (order + 1))) * previous;
    current = previous - quarter * (1 / ((order - 1) * order)) * current;
    const double step = (k == 1 ? 1 : (nu + k - 1) / (order - 2)) / (k * (order - 1));
    sum = current + quarter * step * sum;
    if (k % 8 == 0) {
      const vec shift = -vec_get_exponent(vec_abs(sum) + vec_abs(current) + vec_abs(previous));
      current = vec_ldexp(current, shift), previous = vec_ldexp(previous, shift),
      sum = vec_ldexp(sum, shift);
    }
  }
  return current / sum;
}

/* Hankel's asymptotic expansion of J_nu, whose terms fall below 1e-17 for u > 25 + nu^2/2. */
VEC_INLINE vec ISA(evaluate_lambda_asymptotic)(double nu, vec u, vec amplitude) {
  vec term = vec_set(1), sums[2] = {term, vec_set(0)};
  const vec step = 0.125 / u;
  for (int k = 1; vec_any((vec_mask)(vec_abs(term) > 1e-17)); k++) {
    term *= step * ((k % 2 ? 1 : -1) * (4 * nu * nu - (2 * k - 1) * (2 * k - 1)) / k);
    sums[k % 2] += term;
  }
  const double phase = M_PI * fmod(nu / 2 + 0.25, 2), cos_phase = cos(phase),
               sin_phase = sin(phase);
  const vec sine = vec_compute_shifted_sine(u, 0), cosine = vec_compute_shifted_sine(u, 1);
  return amplitude / vec_sqrt(M_PI_2 * u) *
         (sums[0] * (cosine * cos_phase + sine * sin_phase) -
          sums[1] * (sine * cos_phase - cosine * sin_phase));
}

ISA_TARGET void ISA(evaluate_beta_profile)(profile_request p, size_t count, const void *s,
                                           void *values) {
  const double nu = p.shape + 0.5 + p.order, asymptotic_threshold = 25 + nu * nu / 2;
  const double log_gamma = Rf_lgammafn(nu + 1);
  double factor = 1;
  for (unsigned j = 0; j < p.order; j++)
    factor *= -0.25 / (p.shape + 1.5 + j);

  for (size_t i = 0; i < count; i += LANES) {
    const vec argument = vec_min(vec_set(DBL_MAX), vec_load((const double *)s + i));
    const vec u = vec_sqrt(argument);
    const vec amplitude = vec_exp(log_gamma - nu * vec_log(vec_max(vec_set(1), u / 2)));
    const vec_mask use_asymptotic = (vec_mask)(u > asymptotic_threshold),
                   use_recurrence = ~use_asymptotic & (vec_mask)(amplitude > 0);
    vec value = vec_set(0); /* where the amplitude Gamma(nu + 1) (2/u)^nu underflows */
    if (vec_any(use_recurrence))
      value = vec_select(
          use_recurrence,
          ISA(evaluate_lambda_recurrence)(nu, vec_select(use_recurrence, argument, value)), value);
    if (vec_any(use_asymptotic))
      value = vec_select(
          use_asymptotic,
          ISA(evaluate_lambda_asymptotic)(nu, vec_max(vec_set(asymptotic_threshold), u), amplitude),
          value);
    vec_store((double *)values + i, factor * value);
  }
}

#else

#include "kernel/bessel.h"

#include <float.h>

#include <Rmath.h>

#define ISA_BODY "kernel/bessel.c"
#include "base/each_isa.h" // NOLINT(bugprone-suspicious-include)

#endif
