#include "sobolev/spline.h"

#include <math.h>

/* Newton's method on the Legendre polynomial of degree `count`. */
void compute_gauss_legendre_rule(size_t count, double *nodes, double *weights) {
  for (size_t i = 0; i < count; i++) {
    double x = cos(M_PI * ((double)i + 0.75) / ((double)count + 0.5)), derivative = 1;
    for (unsigned iteration = 0; iteration < 6; iteration++) {
      double value = 1, previous = 0;
      for (size_t k = 1; k <= count; k++) {
        const double next =
            ((double)(2 * k - 1) * x * value - (double)(k - 1) * previous) / (double)k;
        previous = value, value = next;
      }
      derivative = (double)count * (x * value - previous) / (x * x - 1);
      x -= value / derivative;
    }
    nodes[i] = (1 - x) / 2;
    weights[i] = 1 / ((1 - x * x) * derivative * derivative);
  }
}

size_t spline_find_interval(const spline_space *s, double t) {
  size_t low = 0, high = s->intervals - 1;
  while (low < high) {
    const size_t middle = (low + high + 1) / 2;
    if (s->breaks[middle] <= t)
      low = middle;
    else
      high = middle - 1;
  }
  return low;
}

/* De Boor's recurrence with a separate argument per level, which gives the blossom:
 * `first_argument` for the first `split` levels, then `second_argument`. The last `order` levels
 * differentiate instead. */
static void evaluate_blossom(const spline_space *s, size_t interval, double first_argument,
                             double second_argument, size_t split, size_t order, double *out) {
  out[0] = order <= s->degree;
  for (size_t level = 1; level <= s->degree; level++) {
    const double t = level <= split ? first_argument : second_argument;
    const bool is_derivative = level + order > s->degree;
    double carry = 0;
    for (size_t k = 0; k < level; k++) {
      const double left = s->breaks[interval + k + 1 > level ? interval + k + 1 - level : 0];
      const double right = s->breaks[min_size(interval + k + 1, s->intervals)];
      const double ratio = out[k] / (right - left);
      out[k] = carry + (is_derivative ? -(double)level : right - t) * ratio;
      carry = (is_derivative ? (double)level : t - left) * ratio;
    }
    out[level] = carry;
  }
}

void spline_evaluate_basis(const spline_space *s, size_t interval, double t, size_t order,
                           double *out) {
  evaluate_blossom(s, interval, t, t, 0, order, out);
}

void spline_compute_bernstein(const spline_space *s, size_t interval, size_t order, size_t index,
                              double *out) {
  evaluate_blossom(s, interval, s->breaks[interval + 1], s->breaks[interval], index, order, out);
}

void spline_evaluate(const spline_space *s, size_t count, const double *coefficients, double t,
                     size_t order, double *out, size_t stride) {
  const size_t interval = spline_find_interval(s, t);
  double basis[MAX_DEGREE + 1];
  spline_evaluate_basis(s, interval, t, order, basis);
  for (size_t j = 0; j < count; j++) {
    const double *local_coefficients = coefficients + interval + j * (s->intervals + s->degree);
    /* The weights of a derivative sum to 0, so subtracting an offset reduces cancellation. */
    const double offset = order > 0 ? local_coefficients[0] : 0;
    double sum = 0;
    for (size_t k = 0; k <= s->degree; k++)
      sum += basis[k] * (local_coefficients[k] - offset);
    out[j * stride] = sum;
  }
}