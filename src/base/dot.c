/* The file includes itself for each instruction set. */
#ifdef ISA_BODY

ISA_TARGET static double ISA(compute_dot_product)(size_t n, const double *a, const double *b) {
  vec even = vec_set(0), odd = even;
  size_t i = 0;
  for (; i + 2 * (size_t)LANES <= n; i += 2 * (size_t)LANES) {
    even += vec_load(a + i) * vec_load(b + i);
    odd += vec_load(a + i + LANES) * vec_load(b + i + LANES);
  }
  double sum = vec_sum(even + odd);
  for (; i < n; i++)
    sum += a[i] * b[i];
  return sum;
}

/* Assigns `vector_value` to the full vectors of `out`, and `scalar_value` to the remainder. */
#define EACH_ENTRY(vector_value, scalar_value)                                                     \
  size_t i = 0;                                                                                    \
  for (; i + LANES <= n; i += LANES)                                                               \
    vec_store(out + i, vector_value);                                                              \
  for (; i < n; i++)                                                                               \
  out[i] = (scalar_value)

ISA_TARGET static void ISA(add_multiple)(size_t n, double c, const double *a, double *out) {
  EACH_ENTRY(vec_load(out + i) + c * vec_load(a + i), out[i] + c * a[i]);
}

ISA_TARGET static void ISA(add_products)(size_t n, double c, const double *a, const double *b,
                                         double *out) {
  EACH_ENTRY(vec_load(out + i) + c * vec_load(a + i) * vec_load(b + i), out[i] + c * a[i] * b[i]);
}

ISA_TARGET static void ISA(multiply_elementwise)(size_t n, const double *factors, double *out) {
  EACH_ENTRY(vec_load(out + i) * vec_load(factors + i), out[i] * factors[i]);
}

ISA_TARGET static void ISA(scale_vector)(size_t n, double factor, double *out) {
  EACH_ENTRY(vec_load(out + i) * factor, out[i] * factor);
}

ISA_TARGET static void ISA(compute_negative_exp)(size_t n, const double *x, double *out) {
  for (size_t i = 0; i < n; i += LANES) {
    const size_t count = min_size(LANES, n - i);
    vec_store_first(out + i, vec_exp(-vec_load_first(x + i, count)), count);
  }
}

ISA_TARGET static void ISA(compute_sincos_2pi)(size_t n, double *cosines, double *sines) {
  for (size_t i = 0; i < n; i += LANES) {
    const size_t count = min_size(LANES, n - i);
    const vec clamped =
        vec_max(vec_set(-0x1p50), vec_min(vec_set(0x1p50), vec_load_first(sines + i, count)));
    const vec angle = 2 * M_PI * (clamped - vec_round(clamped));
    vec_store_first(cosines + i, vec_compute_shifted_sine(angle, 1), count);
    vec_store_first(sines + i, vec_compute_shifted_sine(angle, 0), count);
  }
}

#else

#include "base/dot.h"

#define ISA_BODY "base/dot.c"
#include "base/each_isa.h"

double compute_dot_product(isa instruction_set, size_t n, const double *a, const double *b) {
  static double (*const loops[ISA_COUNT])(size_t, const double *, const double *) =
      ISA_TABLE(compute_dot_product);
  return loops[instruction_set](n, a, b);
}

void add_multiple(isa instruction_set, size_t n, double c, const double *a, double *out) {
  static void (*const loops[ISA_COUNT])(size_t, double, const double *, double *) =
      ISA_TABLE(add_multiple);
  loops[instruction_set](n, c, a, out);
}

void add_products(isa instruction_set, size_t n, double c, const double *a, const double *b,
                  double *out) {
  static void (*const loops[ISA_COUNT])(size_t, double, const double *, const double *, double *) =
      ISA_TABLE(add_products);
  loops[instruction_set](n, c, a, b, out);
}

void multiply_elementwise(isa instruction_set, size_t n, const double *factors, double *out) {
  static void (*const loops[ISA_COUNT])(size_t, const double *, double *) =
      ISA_TABLE(multiply_elementwise);
  loops[instruction_set](n, factors, out);
}

void scale_vector(isa instruction_set, size_t n, double factor, double *out) {
  static void (*const loops[ISA_COUNT])(size_t, double, double *) = ISA_TABLE(scale_vector);
  loops[instruction_set](n, factor, out);
}

void compute_negative_exp(isa instruction_set, size_t n, const double *x, double *out) {
  static void (*const loops[ISA_COUNT])(size_t, const double *, double *) =
      ISA_TABLE(compute_negative_exp);
  loops[instruction_set](n, x, out);
}

void compute_sincos_2pi(isa instruction_set, size_t n, double *cosines, double *sines) {
  static void (*const loops[ISA_COUNT])(size_t, double *, double *) = ISA_TABLE(compute_sincos_2pi);
  loops[instruction_set](n, cosines, sines);
}

#endif
