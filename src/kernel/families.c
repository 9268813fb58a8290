/* The kernel families. A new one needs a profile, a Taylor series and an entry in `families`. The
 * file includes itself to compile the profiles for every arithmetic. */
#ifdef ARITHMETIC_BODY

#define PROFILE(family)                                                                            \
  TARGET static void NAME(family)(evaluator * m, profile_request p, size_t count,                  \
                                  const void *arguments, void *values)
#define ARGUMENT(i) load((const number *)arguments + (i))
#define RESULT(i, value) store((number *)values + (i), value)

PROFILE(evaluate_gaussian) { /* exp(-s/2) */
  const double factor = power(-0.5, p.order);
  EACH (i, count)
    RESULT(i, mul_scalar(apply_exp(mul_scalar(ARGUMENT(i), -0.5)), factor));
}

PROFILE(evaluate_cauchy) { /* 1/(1 + s) */
  EACH (i, count) {
    real reciprocal = divide(constant(1), add_scalar(ARGUMENT(i), 1)),
         value = mul_scalar(reciprocal, 1);
    for (unsigned k = 1; k <= p.order; k++)
      ASSIGN(value, mul(value, mul_scalar(reciprocal, -(double)k)));
    RESULT(i, value);
  }
}

/* With z = sqrt(2 nu s), derivative k is (-nu)^k z^mu K_mu(z) for mu = nu - k, up to a constant.
 * For half-integers that is exp(-z) theta(z), times z^(2 mu) if mu < 0, where theta is the reverse
 * Bessel polynomial of degree |mu| - 1/2. */
INLINE void NAME(evaluate_half_integer_matern)(evaluator *m, profile_request p, unsigned degree,
                                               unsigned pole_order, size_t count,
                                               const void *arguments, void *values) {
  const double nu = p.shape, factor = power(-nu, p.order);
  const double min_argument = pole_order > 0 ? matern_get_min_argument(nu - p.order) : 0;
  double theta[MAX_CLOSED_FORM_DEGREE + 1], value_at_zero = 1;
  compute_reverse_bessel_polynomial(degree, theta);
  for (unsigned k = 1; k <= (unsigned)nu; k++)
    value_at_zero *= 2 * k - 1;
  EACH (i, count) {
    real z = apply_sqrt(
        mul_scalar(pole_order > 0 ? clamp_below(ARGUMENT(i), min_argument) : ARGUMENT(i), 2 * nu));
    real half_exponential = apply_exp(mul_scalar(z, -0.5)),
         value = constant(1); /* exp(-z) would underflow early */
    z = clamp_above(z, 1e6);
    UNROLLED for (unsigned k = 0; k < degree; k++)
        ASSIGN(value, add_scalar(mul(value, z), theta[degree - 1 - k]));
    for (unsigned k = 0; k < pole_order; k++)
      ASSIGN(value, divide(value, z));
    RESULT(i, mul(mul(mul_scalar(div_scalar(value, value_at_zero), factor), half_exponential),
                  half_exponential));
  }
}

PROFILE(evaluate_matern) {
  const double nu = p.shape, mu = nu - p.order;
  if (nu > MAX_CLOSED_FORM_NU || nu - (int)nu != 0.5)
    NAME(evaluate_general_matern)(p, count, arguments, values);
  else if (mu == 2.5) /* specialised loops for the common cases */
    NAME(evaluate_half_integer_matern)(m, p, 2, 0, count, arguments, values);
  else if (mu == 1.5)
    NAME(evaluate_half_integer_matern)(m, p, 1, 0, count, arguments, values);
  else
    NAME(evaluate_half_integer_matern)(m, p, (unsigned)fabs(mu), mu < 0 ? (unsigned)(-2 * mu) : 0,
                                       count, arguments, values);
}

PROFILE(evaluate_beta) { /* 0F1(; a + 3/2; -s/4) */
  (void)m;
  NAME(evaluate_beta_profile)(p, count, arguments, values);
}

PROFILE(evaluate_cosine) {
  EACH (i, count)
    RESULT(i, apply_shifted_sine(ARGUMENT(i), p.order + 1));
}

/* k = exp(q) with q = -2 sin^2(pi u)/l^2, so k^(n+1) = sum_j choose(n, j) q^(j+1) k^(n-j). */
PROFILE(evaluate_periodic) {
  EACH (i, count) {
    real u = clamp_below(clamp_above(ARGUMENT(i), 0x1p50), -0x1p50);
    real angle = mul(pi(), sub(u, round_nearest(u))),
         sine = div_scalar(apply_shifted_sine(angle, 0), p.shape);
    real k[2 * MAX_DERIVATIVE + 2], q[2 * MAX_DERIVATIVE + 2];
    k[0] = apply_exp(mul_scalar(mul(sine, sine), -2));
    real factor = div_scalar(div_scalar(constant(1), p.shape), p.shape);
    for (unsigned n = 0; n < p.order; n++) {
      q[n] = constant(0), k[n + 1] = constant(0);
      ASSIGN(factor, mul(factor, mul_scalar(pi(), 2)));
      ASSIGN(q[n], mul(factor, apply_shifted_sine(mul_scalar(angle, 2), n + 2)));
      for (unsigned j = 0; j <= n; j++)
        ASSIGN(k[n + 1], add(k[n + 1], mul_scalar(mul(q[j], k[n - j]), binomial(n, j))));
    }
    RESULT(i, k[p.order]);
  }
}

PROFILE(evaluate_constant) { /* it has no inputs, so s = 0 */
  EACH (i, count)
    RESULT(i, add_scalar(ARGUMENT(i), p.order == 0));
}

#undef PROFILE
#undef ARGUMENT
#undef RESULT
#else

#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "kernel/bessel.h"

/* Up to this nu, the polynomial coefficients are exact in doubles. */
static const double MAX_CLOSED_FORM_NU = 10.5;
enum { MAX_CLOSED_FORM_DEGREE = 2 * MAX_DERIVATIVE + 1 };

static inline void compute_reverse_bessel_polynomial(unsigned degree, double *theta) {
  theta[degree] = 1;
#pragma GCC unroll 2
  for (unsigned k = degree; k > 0; k--)
    theta[k - 1] = theta[k] * k * (2 * degree - k + 1) / (2 * (degree - k + 1));
}

#define ARITHMETIC_BODY "kernel/families.c"
#include "kernel/arithmetic.h" // NOLINT(bugprone-suspicious-include)

/* t_j = t_(j-1) numerator / (j (offset + shift + step j)), where `offset` is added in MPFR. */
static void compute_hypergeometric_taylor(const context *ctx, double numerator, double offset,
                                          double shift, double step, size_t count, mpfr_ptr t) {
  mpfr_ptr denominator = mp_allocate(ctx, 1, mpfr_get_prec(t));
  for (size_t j = 1; j < count; j++) {
    mpfr_set_d(denominator, offset, MPFR_RNDN);
    mpfr_add_d(denominator, denominator, shift + step * (double)j, MPFR_RNDN);
    mpfr_mul_d(t + j, t + j - 1, numerator, MPFR_RNDN);
    mpfr_div_ui(t + j, t + j, j, MPFR_RNDN);
    mpfr_div(t + j, t + j, denominator, MPFR_RNDN);
  }
}

static void compute_gaussian_taylor(const context *ctx, double shape, size_t count, mpfr_ptr t) {
  (void)shape;
  compute_hypergeometric_taylor(ctx, 0.5, 1, 0, 0, count, t);
}

static void compute_cauchy_taylor(const context *ctx, double shape, size_t count, mpfr_ptr t) {
  (void)ctx, (void)shape;
  for (size_t j = 1; j < count; j++)
    mpfr_set_ui(t + j, 1, MPFR_RNDN);
}

static void compute_matern_taylor(const context *ctx, double nu, size_t count,
                                  mpfr_ptr t) { /* j < nu */
  compute_hypergeometric_taylor(ctx, nu / 2, nu, 0, -1, count, t);
}

static void compute_beta_taylor(const context *ctx, double a, size_t count, mpfr_ptr t) {
  compute_hypergeometric_taylor(ctx, 0.25, a, 0.5, 1, count, t);
}

static void compute_cosine_taylor(const context *ctx, double shape, size_t count, mpfr_ptr t) {
  (void)shape;
  compute_hypergeometric_taylor(ctx, 0.25, 0, -0.5, 1, count, t);
}

/* The series of exp(q), q = (cosh(2 pi u) - 1)/l^2, in u^2: n t_n = sum_j j q_j t_(n-j). */
static void compute_periodic_taylor(const context *ctx, double l, size_t count, mpfr_ptr t) {
  mpfr_ptr q = mp_allocate(ctx, count + 1, mpfr_get_prec(t)), work = q + count;
  mpfr_const_pi(work, MPFR_RNDN);
  mpfr_sqr(work, work, MPFR_RNDN);
  mpfr_set_d(q, l, MPFR_RNDN);
  mpfr_pow_si(q, q, -2, MPFR_RNDN);
  for (size_t j = 1; j < count; j++) { /* q[j] holds j q_j */
    mpfr_mul(q + j, q + j - 1, work, MPFR_RNDN);
    mpfr_div_d(q + j, q + j, ((double)j - 0.5) * fmax((double)j - 1, 1), MPFR_RNDN);
  }
  for (size_t n = 1; n < count; n++) {
    ctx->poll();
    mpfr_set_zero(t + n, 1);
    for (size_t j = 1; j <= n; j++)
      mp_add_product(t + n, q + j, t + n - j, work);
    mpfr_div_ui(t + n, t + n, n, MPFR_RNDN);
  }
}

static void compute_constant_taylor(const context *ctx, double shape, size_t count, mpfr_ptr t) {
  (void)shape;
  compute_hypergeometric_taylor(ctx, 0, 1, 0, 0, count, t);
}

static double get_matern_markov_size(double nu, double *rate) {
  *rate = sqrt(2 * nu);
  return nu + 0.5;
}

static double get_constant_markov_size(double shape, double *rate) {
  (void)shape;
  *rate = 0;
  return 1;
}

static size_t list_cosine_waves(double shape, double tolerance, size_t capacity, wave *out) {
  (void)shape, (void)tolerance, (void)capacity;
  *out = (wave){1, 1, 0};
  return 1;
}

/* With z = 1/l^2 the variances are I_0(z), 2 I_1(z), 2 I_2(z), ... divided by their sum, exp(z).
 * The ratios I_(j+1)/I_j are computed by backward recurrence from the index at which I_j has
 * decayed by exp(-50), and I_j'/I_j is that ratio plus j/z. */
static size_t list_periodic_waves(double l, double tolerance, size_t capacity, wave *out) {
  const double z = 1 / (l * l), start_index = 20 + 10 / l;
  if (!(start_index < (double)capacity))
    return capacity;
  double ratio = 0, sum = 0;
  for (size_t j = (size_t)start_index; j-- > 0;) {
    ratio = 1 / (2 * (double)(j + 1) / z + ratio);
    out[j] = (wave){2 * M_PI * (double)j, ratio, 2 * (z * (1 - ratio) - (double)j)};
    sum = ratio * (2 + sum);
  }
  size_t count = 0;
  for (double variance = 1 / (1 + sum); count < (size_t)start_index && variance > tolerance;
       count++) {
    ratio = out[count].variance;
    out[count].variance = variance;
    variance *= count == 0 ? 2 * ratio : ratio;
  }
  return count;
}

static const kernel_family families[] = {
    {.name = "gaussian",
     .form = FORM_RADIAL,
     .cost = 0.6,
     .profile = ARITHMETIC_TABLE(evaluate_gaussian),
     .compute_taylor_series = compute_gaussian_taylor},
    {.name = "cauchy",
     .form = FORM_RADIAL,
     .cost = 0.3,
     .profile = ARITHMETIC_TABLE(evaluate_cauchy),
     .compute_taylor_series = compute_cauchy_taylor},
    {.name = "matern",
     .form = FORM_RADIAL,
     .has_shape = true,
     .cost = 1,
     .profile = ARITHMETIC_TABLE(evaluate_matern),
     .prepare = matern_prepare,
     .compute_taylor_series = compute_matern_taylor,
     .get_markov_size = get_matern_markov_size},
    {.name = "beta",
     .form = FORM_RADIAL,
     .has_shape = true,
     .shape_lower_bound = -1,
     .cost = 20,
     .profile = ARITHMETIC_TABLE(evaluate_beta),
     .compute_taylor_series = compute_beta_taylor},
    {.name = "cosine",
     .form = FORM_UNIVARIATE,
     .cost = 1,
     .profile = ARITHMETIC_TABLE(evaluate_cosine),
     .compute_taylor_series = compute_cosine_taylor,
     .waves = list_cosine_waves},
    {.name = "periodic",
     .form = FORM_UNIVARIATE,
     .has_shape = true,
     .cost = 2,
     .profile = ARITHMETIC_TABLE(evaluate_periodic),
     .compute_taylor_series = compute_periodic_taylor,
     .waves = list_periodic_waves},
    {.name = "constant",
     .form = FORM_RADIAL,
     .cost = 0.1,
     .profile = ARITHMETIC_TABLE(evaluate_constant),
     .compute_taylor_series = compute_constant_taylor,
     .get_markov_size = get_constant_markov_size},
    {.name = "sobolev", .form = FORM_SOBOLEV, .has_shape = true, .cost = 10},
    {.name = "linear", .form = FORM_BROWNIAN, .cost = 0.2},
    {.name = "brownian", .form = FORM_BROWNIAN, .has_shape = true, .cost = 0.5},
    {.name = "factor", .form = FORM_LEVELS, .has_shape = true, .cost = 3},
    {.name = "custom", .form = FORM_CUSTOM, .cost = 20}};

const kernel_family *kernel_find_family(const char *name) {
  for (size_t i = 0; i < sizeof families / sizeof *families; i++)
    if (strcmp(name, families[i].name) == 0)
      return families + i;
  return NULL;
}

#endif
