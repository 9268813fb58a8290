/* The families of family.h. Log densities are expressed relative to their maxima, which avoids
 * cancellation for large counts and shape parameters. The file includes itself once per instruction
 * set. */
#ifdef ISA_BODY
#include "family/special_body.h"

#define row_terms ISA(row_terms)

typedef struct {
  vec value, score, curvature, slope, excess;
} row_terms;

/* Sets the block's terms to an expression in the vectors `y`, `weight` and `eta`. */
#define EACH_ROW(expression)                                                                       \
  (void)parameters, (void)parameter_count;                                                         \
  for (size_t i = 0; i < rows->count; i += LANES) {                                                \
    const vec y = vec_load(rows->y + i), weight = vec_load(rows->weight + i);                      \
    const vec eta = vec_load(rows->eta + i);                                                       \
    ISA(store_terms)(rows, i, expression);                                                         \
  }

#define FAMILY(name)                                                                               \
  ISA_TARGET static void ISA(name)(const double *parameters, size_t parameter_count,               \
                                   family_block *rows)

VEC_INLINE void ISA(store_terms)(family_block *rows, size_t i, row_terms t) {
  vec_store(rows->terms[TERM_VALUE] + i, t.value);
  vec_store(rows->terms[TERM_SCORE] + i, t.score);
  vec_store(rows->terms[TERM_CURVATURE] + i, t.curvature);
  vec_store(rows->terms[TERM_CURVATURE_SLOPE] + i, t.slope);
  vec_store(rows->terms[TERM_CURVATURE_EXCESS] + i, t.excess);
}

VEC_INLINE row_terms ISA(scale_terms)(vec c, row_terms t) {
  return (row_terms){c * t.value, c * t.score, c * t.curvature, c * t.slope, c * t.excess};
}

VEC_INLINE row_terms ISA(add_terms)(row_terms a, row_terms b) {
  return (row_terms){a.value + b.value, a.score + b.score, a.curvature + b.curvature,
                     a.slope + b.slope, a.excess + b.excess};
}

/* The terms of f(-eta), from those of f at -eta. */
VEC_INLINE row_terms ISA(reflect_terms)(row_terms t) {
  return (row_terms){t.value, -t.score, t.curvature, -t.slope, t.excess};
}

/* successes log p + failures log(1 - p), where p is the logistic function of x. */
VEC_INLINE row_terms ISA(logit_row)(vec successes, vec failures, vec x) {
  const ISA(probabilities) c = ISA(logistic)(x);
  const vec curvature = (successes + failures) * c.p * c.q;
  return (row_terms){successes * c.log_p + failures * c.log_q, successes * c.q - failures * c.p,
                     curvature, curvature * (c.q - c.p), vec_set(0)};
}

FAMILY(logit){EACH_ROW(ISA(logit_row)(weight * y, weight *(1 - y), eta))}

/* log Phi(x), whose score is r = phi/Phi. */
VEC_INLINE row_terms ISA(log_normal_cdf)(vec x) {
  const vec mills = vec_compute_mills_ratio(vec_abs(x)),
            density = VEC_INV_SQRT_2PI * vec_exp(-x * x / 2);
  const vec_mask is_positive = (vec_mask)(x > 0);
  const vec r = vec_select(is_positive, density / (1 - density * mills), 1 / mills),
            w = r * (r + x);
  const vec log_term =
      vec_log(vec_select(is_positive, 1 - density * mills, VEC_INV_SQRT_2PI * mills));
  return (row_terms){log_term - vec_select(is_positive, vec_set(0), x * x / 2), r, w,
                     r - w * (2 * r + x), vec_set(0)};
}

FAMILY(probit){
    EACH_ROW(ISA(add_terms)(ISA(scale_terms)(weight * y, ISA(log_normal_cdf)(eta)),
                            ISA(scale_terms)(weight *(1 - y),
                                             ISA(reflect_terms)(ISA(log_normal_cdf)(-eta)))))}

/* With m = exp(eta), a failure has the log probability -m, and a success has the score r = m/(e^m -
 * 1). */
VEC_INLINE row_terms ISA(cloglog_row)(vec y, vec eta) {
  const vec m = ISA(bounded_exp)(eta), p = -ISA(expm1)(-m), r = m * vec_exp(-m) / p;
  const vec w = r * (m + r - 1), zero = vec_set(0);
  const row_terms success = {vec_log(p), r, w, r * (m - w) - w * (m + r - 1), zero};
  return ISA(add_terms)(ISA(scale_terms)(y, success),
                        ISA(scale_terms)(1 - y, (row_terms){-m, -m, m, m, zero}));
}

FAMILY(cloglog){EACH_ROW(ISA(scale_terms)(weight, ISA(cloglog_row)(y, eta)))}

/* y log(y/mu), which is 0 at y = 0. */
VEC_INLINE vec ISA(compute_relative_entropy)(vec y, vec mu, vec difference) {
  const vec_mask is_zero = (vec_mask)(y == 0);
  return y * ISA(log_ratio)(vec_select(is_zero, mu, y), mu, vec_select(is_zero, y, difference));
}

VEC_INLINE row_terms ISA(poisson_row)(vec y, vec mu) {
  return (row_terms){y - mu - ISA(compute_relative_entropy)(y, mu, y - mu), y - mu, mu, mu,
                     vec_set(0)};
}

FAMILY(poisson){EACH_ROW(ISA(scale_terms)(weight, ISA(poisson_row)(y, ISA(bounded_exp)(eta))))}

/* The variance is mu + mu^2/k. */
VEC_INLINE row_terms ISA(negative_binomial_row)(vec y, vec mu, vec k, vec k_remainder) {
  const vec p = mu / (mu + k), q = k / (mu + k), score = (y - mu) * q;
  const vec curvature = (y + k) * p * q;
  const vec value = k * ISA(log_ratio)(y + k, mu + k, y - mu) -
                    ISA(compute_relative_entropy)(y, (y + k) * p, score) - vec_log(1 + y / k) / 2 +
                    ISA(stirling)(y + k).remainder - k_remainder;
  return (row_terms){value, score, curvature, curvature * (q - p), vec_set(0)};
}

FAMILY(negative_binomial) {
  const vec k = vec_set(parameters[0]), remainder = ISA(stirling)(k).remainder;
  EACH_ROW(
      ISA(scale_terms)(weight, ISA(negative_binomial_row)(y, ISA(bounded_exp)(eta), k, remainder)))
}

/* d is log(y/mu). */
VEC_INLINE row_terms ISA(gamma_row)(vec d, vec shape) {
  const vec relative_residual = ISA(expm1)(vec_min(vec_set(200), d)),
            curvature = shape * (1 + relative_residual);
  return (row_terms){shape * (d - relative_residual) + vec_log(shape) / 2 -
                         ISA(stirling)(shape).remainder,
                     shape * relative_residual, curvature, -curvature, vec_set(0)};
}

FAMILY(gamma){EACH_ROW(ISA(gamma_row)(vec_log(y) - eta, weight *parameters[0]))}

/* The shape parameters are p and q times `precision`. The Fisher information is the surrogate
 * curvature. */
VEC_INLINE row_terms ISA(beta_row)(vec y, vec eta, vec precision) {
  const ISA(probabilities) c = ISA(logistic)(vec_min(vec_set(100), vec_max(vec_set(-100), eta)));
  const ISA(log_gamma_terms) a = ISA(stirling)(precision * c.p), b = ISA(stirling)(precision * c.q);
  const vec log_y = vec_log(y), log_complement = ISA(log1p)(-y), rate = precision * c.p * c.q;
  const vec score = rate * (log_y - log_complement - a.digamma + b.digamma);
  const vec curvature = rate * rate * (a.trigamma + b.trigamma);
  return (row_terms){
      precision * (c.p * (log_y - c.log_p) + c.q * (log_complement - c.log_q)) + vec_log(rate) / 2 +
          ISA(stirling)(precision).remainder - a.remainder - b.remainder,
      score, curvature,
      2 * curvature * (c.q - c.p) + rate * rate * rate * (a.tetragamma - b.tetragamma),
      score * (c.q - c.p)};
}

FAMILY(beta){EACH_ROW(ISA(beta_row)(y, eta, weight *parameters[0]))}

VEC_INLINE row_terms ISA(gaussian_row)(vec r, vec precision) {
  return (row_terms){(vec_log(precision) - precision * r * r) / 2, precision * r, precision,
                     vec_set(0), vec_set(0)};
}

/* The parameter is the sd. With constant noise, gp/likelihood.h needs no iteration instead. */
FAMILY(gaussian){EACH_ROW(ISA(gaussian_row)(y - eta, weight / (parameters[0] * parameters[0])))}

/* With u = 1/(1 + r^2/width), the curvature is peak u (2 u - 1). The surrogate peak u^4 equals it
 * at r = 0, and has the same expectation to within 5% for df >= 2, which is the lower bound. Adding
 * 0.01 peak u (1 - u)^2 bounds an outlier's score/curvature by 100 r. */
VEC_INLINE row_terms ISA(student_row)(vec r, vec width, double df, double constant) {
  const vec square = r * r / width, u = 1 / (1 + square), v = 1 - u, peak = (df + 1) / width;
  const vec curvature = peak * u * (u * u * u + 0.01 * v * v);
  const vec derivative = 4 * u * u * u + 0.01 * v * (1 - 3 * u);
  return (row_terms){constant - (df + 1) / 2 * ISA(log1p)(square) - vec_log(width) / 2,
                     peak * u * r, curvature, peak * derivative * 2 * r / width * u * u,
                     curvature - peak * u * (2 * u - 1)};
}

/* The parameters are the scale and the degrees of freedom. */
FAMILY(student) {
  const double df = parameters[1], width = df * parameters[0] * parameters[0], half = df / 2;
  const vec remainders =
      ISA(stirling)(vec_set(half + 0.5)).remainder - ISA(stirling)(vec_set(half)).remainder;
  const double constant = half * log1p(1 / df) + log(half) / 2 - 0.5 + remainders[0];
  EACH_ROW(ISA(student_row)(y - eta, width / weight, df, constant))
}

/* Class y lies between two thresholds. Its probability is logistic(eta - lower) logistic(upper -
 * eta) (1 - exp(lower - upper)). */
VEC_INLINE row_terms ISA(ordinal_row)(vec y, vec eta, size_t last, const double *thresholds,
                                      const double *constants) {
  vec lower = y, upper = y, constant = y;
  for (int lane = 0; lane < LANES; lane++) {
    const size_t k = y[lane] > 0 ? (size_t)fmin(y[lane], (double)last) : 0;
    lower[lane] = thresholds[k], upper[lane] = thresholds[k + 1], constant[lane] = constants[k];
  }
  const vec one = vec_set(1), zero = vec_set(0);
  row_terms t = ISA(add_terms)(
      ISA(logit_row)(vec_select((vec_mask)(y > 0), one, zero), zero, eta - lower),
      ISA(logit_row)(zero, vec_select((vec_mask)(y < (double)last), one, zero), eta - upper));
  t.value += constant;
  return t;
}

/* The parameters are the differences between adjacent thresholds. The thresholds have mean zero. */
FAMILY(ordinal) {
  const size_t last = parameter_count + 1;
  double thresholds[MAX_CLASSES + 1] = {0}, constants[MAX_CLASSES] = {0}, mean = 0;
  for (size_t k = 1; k < last; k++) {
    thresholds[k + 1] = thresholds[k] + parameters[k - 1];
    constants[k] = log(-expm1(-parameters[k - 1]));
    mean += thresholds[k + 1] / (double)last;
  }
  EACH_ROW(ISA(scale_terms)(weight, ISA(ordinal_row)(y, eta + mean, last, thresholds, constants)))
}

#undef row_terms
#else

#include "family/family.h"

#define ISA_BODY "family/families.c"
#include "base/each_isa.h"

const response_family *family_find_by_name(const char *name) {
  static const response_family families[] = {
      {"gaussian", .min_parameter_count = 1, .cost = 3, ISA_TABLE(gaussian)},
      {"logit", .cost = 4, ISA_TABLE(logit)},
      {"probit", .cost = 8, ISA_TABLE(probit)},
      {"cloglog", .cost = 6, ISA_TABLE(cloglog)},
      {"poisson", .cost = 4, ISA_TABLE(poisson)},
      {"negative_binomial", .min_parameter_count = 1, .cost = 20, ISA_TABLE(negative_binomial)},
      {"gamma", .min_parameter_count = 1, .cost = 20, ISA_TABLE(gamma)},
      {"beta", .min_parameter_count = 1, .cost = 50, ISA_TABLE(beta)},
      {"student", .min_parameter_count = 2, .last_lower_bound = 2, .cost = 6, ISA_TABLE(student)},
      {"ordinal", .cost = 10, ISA_TABLE(ordinal)}};
  for (size_t i = 0; i < sizeof families / sizeof *families; i++)
    if (strcmp(name, families[i].name) == 0)
      return families + i;
  return strcmp(name, softmax_family.name) == 0 ? &softmax_family : NULL;
}

#endif
