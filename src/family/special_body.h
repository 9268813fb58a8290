/* The special functions that the families need, for one instruction set. */

/* log(a/b), accurate near 0 too, given `difference` = a - b. */
VEC_INLINE vec ISA(log_ratio)(vec a, vec b, vec difference) {
  const vec ratio = a / b;
  return vec_log(ratio) + vec_select((vec_mask)(vec_abs(ratio - 1) < 0.5),
                                     (difference / b - (ratio - 1)) / ratio, vec_set(0));
}

VEC_INLINE vec ISA(log1p)(vec x) { return ISA(log_ratio)(1 + x, vec_set(1), x); }

/* The relative error is 1e-15 for the series (|x| < 1/64) and 1e-14 for exp(x) - 1. */
VEC_INLINE vec ISA(expm1)(vec x) {
  const vec series =
      x * (1 + x * (1. / 2 + x * (1. / 6 + x * (1. / 24 + x * (1. / 120 + x * (1. / 720))))));
  return vec_select((vec_mask)(vec_abs(x) < 1. / 64), series, vec_exp(x) - 1);
}

/* exp(x) with x clamped to [-200, 200], which keeps products of such values finite. */
VEC_INLINE vec ISA(bounded_exp)(vec x) {
  return vec_exp(vec_min(vec_set(200), vec_max(vec_set(-200), x)));
}

/* p = 1/(1 + exp(-x)), q = 1 - p and their logarithms, each accurate in both tails. */
typedef struct {
  vec p, q, log_p, log_q;
} ISA(probabilities);

VEC_INLINE ISA(probabilities) ISA(logistic)(vec x) {
  const vec small = vec_exp(-vec_abs(x)), large = 1 / (1 + small),
            log_normalizer = ISA(log1p)(small);
  const vec_mask is_positive = (vec_mask)(x > 0);
  return (ISA(probabilities)){
      vec_select(is_positive, large, small * large), vec_select(is_positive, small * large, large),
      vec_min(x, vec_set(0)) - log_normalizer, vec_min(-x, vec_set(0)) - log_normalizer};
}

/* The remainder of log Gamma(x) after Stirling's formula (x - 1/2) log x - x + log(2 pi)/2, which
 * avoids cancellation for large x; and the first three derivatives of log Gamma. */
typedef struct {
  vec remainder, digamma, trigamma, tetragamma;
} ISA(log_gamma_terms);

/* The recurrence shifts x to at least 12, where the asymptotic series have an error of 3e-15. */
VEC_INLINE ISA(log_gamma_terms) ISA(stirling)(vec x) {
  vec z = x, product = vec_set(1), first = vec_set(0), second = first, third = first;
  for (vec_mask is_small; vec_any(is_small = (vec_mask)(z < 12));
       z = vec_select(is_small, z + 1, z)) {
    const vec r = vec_select(is_small, 1 / z, vec_set(0));
    product *= vec_select(is_small, z, vec_set(1));
    first += r, second += r * r, third += r * r * r;
  }
  const vec r = 1 / z, s = r * r, log_z = vec_log(z);
  const vec recurrence_term =
      (z - 0.5) * log_z - (z - x) - vec_log(product) - (x - 0.5) * vec_log(x);
  return (ISA(log_gamma_terms)){
      r * (1. / 12 - s * (1. / 360 - s * (1. / 1260 - s * (1. / 1680 - s * (1. / 1188))))) +
          vec_select((vec_mask)(z > x), recurrence_term, vec_set(0)),
      log_z - r / 2 - first -
          s * (1. / 12 - s * (1. / 120 - s * (1. / 252 - s * (1. / 240 - s * (1. / 132))))),
      second + r + s / 2 +
          r * s * (1. / 6 - s * (1. / 30 - s * (1. / 42 - s * (1. / 30 - s * (5. / 66))))),
      -2 * third - s - r * s -
          s * s * (1. / 2 - s * (1. / 6 - s * (1. / 6 - s * (3. / 10 - s * (5. / 6)))))};
}
