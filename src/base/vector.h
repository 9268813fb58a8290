/* A vector of LANES doubles and its elementary functions; each_isa.h includes this once per
 * instruction set. C's operators work lane by lane, and a comparison gives a mask of 0 or -1. */
#ifndef VEC_INLINE
#define VEC_INLINE ISA_TARGET static inline __attribute__((always_inline, unused))
#define UNROLLED _Pragma("GCC unroll 8")
#define vec ISA(vec)
#define vec_mask ISA(vec_mask)
#define vec_bits ISA(vec_bits)
#define vec_set ISA(vec_set)
#define vec_load ISA(vec_load)
#define vec_store ISA(vec_store)
#define vec_load_first ISA(vec_load_first)
#define vec_store_first ISA(vec_store_first)
#define vec_select ISA(vec_select)
#define vec_any ISA(vec_any)
#define vec_sum ISA(vec_sum)
#define vec_abs ISA(vec_abs)
#define vec_min ISA(vec_min)
#define vec_max ISA(vec_max)
#define vec_sqrt ISA(vec_sqrt)
#define vec_round ISA(vec_round)
#define vec_exp2_integer ISA(vec_exp2_integer)
#define vec_ldexp ISA(vec_ldexp)
#define vec_get_exponent ISA(vec_get_exponent)
#define vec_exp ISA(vec_exp)
#define vec_log ISA(vec_log)
#define vec_compute_mills_ratio ISA(vec_compute_mills_ratio)
#define vec_compute_scaled_gaussian ISA(vec_compute_scaled_gaussian)
#define vec_compute_shifted_sine ISA(vec_compute_shifted_sine)

/* Adding 1.5 * 2^52 rounds |x| < 2^51 to an integer and leaves it in the low bits. */
#define VEC_ROUNDING_CONSTANT 0x1.8p52
#define VEC_INV_SQRT_2PI 0.39894228040143268 /* phi(0) */
/* log 2 in two parts; the first has 32 bits, so its product with an exponent is exact. */
#define VEC_LOG2_HIGH 0x1.62e42feep-1
#define VEC_LOG2_LOW 0x1.a39ef35793c76p-33
#endif

typedef double vec __attribute__((vector_size(8 * LANES)));
typedef int64_t vec_mask __attribute__((vector_size(8 * LANES)));
typedef uint64_t vec_bits __attribute__((vector_size(8 * LANES)));

VEC_INLINE vec vec_set(double x) { return x - (vec){0}; }

VEC_INLINE vec vec_load(const double *source) {
  vec x;
  memcpy(&x, source, sizeof x);
  return x;
}

VEC_INLINE void vec_store(double *destination, vec x) { memcpy(destination, &x, sizeof x); }

/* Only the first `count` lanes, at least one, access memory; the others load as 0. */
VEC_INLINE vec vec_load_first(const double *source, size_t count) {
  if (__builtin_constant_p(count) && count == LANES)
    return vec_load(source);
#if LANES == 8
  return _mm512_maskz_loadu_pd((__mmask8)((1U << count) - 1), source);
#elif LANES == 4
  return _mm256_maskload_pd(source, (__m256i)((vec_mask){0, 1, 2, 3} < (int64_t)count));
#else
  return (vec){source[0], count > 1 ? source[1] : 0};
#endif
}

VEC_INLINE void vec_store_first(double *destination, vec x, size_t count) {
  if (count == LANES) {
    vec_store(destination, x);
    return;
  }
#if LANES == 8
  _mm512_mask_storeu_pd(destination, (__mmask8)((1U << count) - 1), x);
#else
  for (size_t lane = 0; lane < count; lane++)
    destination[lane] = x[lane];
#endif
}

VEC_INLINE vec vec_select(vec_mask mask, vec if_true, vec if_false) {
  return (vec)((mask & (vec_mask)if_true) | (~mask & (vec_mask)if_false));
}

VEC_INLINE bool vec_any(vec_mask mask) {
#if LANES == 8
  return _mm512_movepi64_mask((__m512i)mask) != 0;
#elif LANES == 4
  return _mm256_movemask_pd((__m256d)mask) != 0;
#else
  return (mask[0] | mask[1]) != 0;
#endif
}

VEC_INLINE double vec_sum(vec x) {
  double sum = 0;
  for (int lane = 0; lane < LANES; lane++)
    sum += x[lane];
  return sum;
}

VEC_INLINE vec vec_abs(vec x) { return (vec)((vec_mask)x & INT64_MAX); }

/* vec_min and vec_max return `b` where either argument is NaN. */
#if LANES == 8
VEC_INLINE vec vec_min(vec a, vec b) { return _mm512_min_pd(a, b); }
VEC_INLINE vec vec_max(vec a, vec b) { return _mm512_max_pd(a, b); }
VEC_INLINE vec vec_sqrt(vec x) { return _mm512_sqrt_pd(x); }
#elif LANES == 4
VEC_INLINE vec vec_min(vec a, vec b) { return _mm256_min_pd(a, b); }
VEC_INLINE vec vec_max(vec a, vec b) { return _mm256_max_pd(a, b); }
VEC_INLINE vec vec_sqrt(vec x) { return _mm256_sqrt_pd(x); }
#else
VEC_INLINE vec vec_min(vec a, vec b) { return vec_select((vec_mask)(a < b), a, b); }
VEC_INLINE vec vec_max(vec a, vec b) { return vec_select((vec_mask)(a > b), a, b); }
VEC_INLINE vec vec_sqrt(vec x) { return (vec){sqrt(x[0]), sqrt(x[1])}; }
#endif

/* The nearest integer, for |x| < 2^51. */
VEC_INLINE vec vec_round(vec x) { return (x + VEC_ROUNDING_CONSTANT) - VEC_ROUNDING_CONSTANT; }

/* 2^k for integer k in [-1022, 1023]. */
VEC_INLINE vec vec_exp2_integer(vec k) {
  return (vec)((vec_bits)(k + (VEC_ROUNDING_CONSTANT + 1023)) << 52);
}

/* x 2^k for integer k. Two factors cover the subnormals and infinity; |k| is clamped to 2044. */
VEC_INLINE vec vec_ldexp(vec x, vec k) {
#if LANES == 8
  return _mm512_scalef_pd(x, k);
#else
  k = vec_min(vec_set(2044), vec_max(vec_set(-2044), k));
  const vec half = vec_round(0.5 * k);
  return x * vec_exp2_integer(half) * vec_exp2_integer(k - half);
#endif
}

/* floor(log2 |x|); -1023 for zero and the subnormals. */
VEC_INLINE vec vec_get_exponent(vec x) {
  return (vec)(((vec_bits)vec_abs(x) >> 52) | (vec_bits)vec_set(0x1p52)) - (0x1p52 + 1023);
}

/* exp(x) = 2^k exp(r) with |r| <= log(2)/2, where the Taylor series to r^13 has error 4e-18. */
VEC_INLINE vec vec_exp(vec x) {
  x = vec_min(vec_set(710), vec_max(vec_set(-746), x));
  const vec k = vec_round(x * 0x1.71547652b82fep0);
  const vec r = (x - k * VEC_LOG2_HIGH) - k * VEC_LOG2_LOW;
  const vec r2 = r * r, r4 = r2 * r2;
  const vec low = (1. / 2 + r * (1. / 6)) + r2 * (1. / 24 + r * (1. / 120));
  const vec middle = (1. / 720 + r * (1. / 5040)) + r2 * (1. / 40320 + r * (1. / 362880));
  const vec high =
      (1. / 3628800 + r * (1. / 39916800)) + r2 * (1. / 479001600 + r * (1. / 6227020800));
  return vec_ldexp(1 + (r + r2 * (low + r4 * (middle + r4 * high))), k);
}

/* log(x) for finite x >= DBL_MIN. With x = 2^k m, m in [1/sqrt 2, sqrt 2) and s = (m-1)/(m+1),
 * log m = 2 (s + s^3/3 + ...); |s| < 0.172, so the terms after s^21 are below 1e-18 s. */
VEC_INLINE vec vec_log(vec x) {
  const uint64_t sqrt_half = 0x3fe6a09e667f3bcd, one = 0x3ff0000000000000;
  const vec_bits shifted = (vec_bits)x + (one - sqrt_half);
  const vec k = vec_get_exponent((vec)shifted);
  const vec f = (vec)((shifted & 0x000fffffffffffff) + sqrt_half) - 1;
  const vec s = f / (2 + f), s2 = s * s, s4 = s2 * s2;
  const vec even = 2. / 3 + s4 * (2. / 7 + s4 * (2. / 11 + s4 * (2. / 15 + s4 * (2. / 19))));
  const vec odd = 2. / 5 + s4 * (2. / 9 + s4 * (2. / 13 + s4 * (2. / 17 + s4 * (2. / 21))));
  const vec log_m = f - s * (f - s2 * (even + s2 * odd)); /* 2s = f - s f */
  return k * VEC_LOG2_HIGH + (log_m + k * VEC_LOG2_LOW);
}

/* m 2^e exp(-c x^2) for integer e, |x| < 2^25 and c zero or a power of two, without intermediate
 * overflow. The high 26 bits of x square exactly, so the tails lose no accuracy. */
VEC_INLINE vec vec_compute_scaled_gaussian(vec m, vec e, vec x, double c) {
  const vec x_high = (vec)((vec_mask)x & ~(int64_t)0x7ffffff), square = c * x_high * x_high;
  const vec k = vec_round(square * 0x1.71547652b82fep0);
  const vec reduced =
      (k * VEC_LOG2_HIGH - square) + (k * VEC_LOG2_LOW - c * (x - x_high) * (x + x_high));
  return vec_ldexp(m * vec_exp(reduced), e - k);
}

/* Mills's ratio (1 - Phi(x))/phi(x) for finite x >= 0; see tools/mills-coefficients.R. */
VEC_INLINE vec vec_compute_mills_ratio(vec x) {
  static const double c[25] = {
      1.1568486282918946,      -0.22948753825211318,    0.077781598868735577,
      0.025072179301639779,    -0.066177600778995815,   0.061505045840161206,
      -0.038026592187718318,   0.016348231281331425,    -0.0042012903110784164,
      1.9530636365484052e-05,  0.00045704382051160779,  -0.00013437427041945409,
      -2.4805466630979408e-05, 2.2709591493592911e-05,  -1.7721527238693433e-07,
      -3.2772513658038686e-06, 3.2194150125726876e-07,  4.9195580079427622e-07,
      -6.7352467072358908e-08, -7.7556892823196662e-08, 1.006273629203449e-08,
      1.1020770424653135e-08,  -1.0770966817867951e-09, -9.5452158844568583e-10,
      6.1630471986551671e-11};
  const vec t = (x - 5) / (x + 5), t2 = t * t;
  vec even = vec_set(c[24]), odd = vec_set(0);
#pragma GCC unroll 12
  for (int k = 22; k >= 0; k -= 2) {
    even = even * t2 + c[k];
    odd = odd * t2 + c[k + 1];
  }
  return (even + t * odd) / (x + 1);
}

/* sin(x + quadrants pi/2), by Cody-Waite reduction: pi/2 is split into parts of 33 bits, whose
 * products with k < 2^20 are exact. Larger arguments use the C library. On |r| <= pi/4 the
 * truncation error of the series is below 1e-17. */
VEC_INLINE vec vec_compute_shifted_sine(vec x, unsigned quadrants) {
  if (vec_any((vec_mask)(vec_abs(x) > 0x1p20))) {
    double values[LANES];
    vec_store(values, x);
    for (int lane = 0; lane < LANES; lane++)
      values[lane] = quadrants & 1 ? cos(values[lane]) : sin(values[lane]);
    return (quadrants & 2 ? -1 : 1) * vec_load(values);
  }
  const vec rounded = x * 0x1.45f306dc9c883p-1 + VEC_ROUNDING_CONSTANT,
            k = rounded - VEC_ROUNDING_CONSTANT;
  const vec r = ((x - k * 0x1.921fb544p0) - k * 0x1.0b4611a6p-34) - k * 0x1.3198a2e037073p-69;
  const vec r2 = r * r;
  vec sine = vec_set(1), cosine = vec_set(1);
#pragma GCC unroll 8
  for (int j = 16; j > 0; j -= 2) {
    sine = 1 - sine * (r2 * (1. / (j * (j + 1))));
    cosine = 1 - cosine * (r2 * (1. / (j * (j - 1))));
  }
  const vec_bits quadrant = (vec_bits)rounded + quadrants;
  const vec value = vec_select(-(vec_mask)(quadrant & 1), cosine, r * sine);
  return (vec)((vec_bits)value ^ ((quadrant & 2) << 62));
}
