#include "hermite/penalty.h"

#include <math.h>

/* The Hermite series of a normal density diverges for variance >= 2, whereas correlated noise has
 * bounded weights at any variance. The reference normal's variance is therefore bounded by 1 +
 * MAX_EXCESS_VARIANCE, and its weights have the relative uncertainty RELATIVE_SD. */
static const double MAX_EXCESS_VARIANCE = 0.8, RELATIVE_SD = 0.35;

/* The weights that have the generating function exp(mean t + excess t^2/2). */
static void compute_normal_weights(size_t order, double mean, double excess, double *out) {
  out[0] = 1, out[1] = mean;
  for (size_t k = 1; k < order; k++)
    out[k + 1] = (mean * out[k] + sqrt((double)k) * excess * out[k - 1]) / sqrt((double)k + 1);
}

static double evaluate_quadratic_penalty(const double *precisions, const mixture *m,
                                         const double *w, double *gradient, double *curvature) {
  const size_t size = mixture_count_parameters(m);
  const double excess_fraction = tanh((sqrt(2) * w[2] - w[1] * w[1]) / MAX_EXCESS_VARIANCE);
  double normal[MAX_NOISE_ORDER + 1], sum = 0;
  compute_normal_weights(m->order, w[1], MAX_EXCESS_VARIANCE * excess_fraction, normal);
  for (size_t k = 1; k <= m->order; k++) {
    const double centre = k > 2 ? normal[k] : 0, r = w[k] - centre,
                 centre_sd = RELATIVE_SD * centre;
    const double precision = precisions[k] / (1 + precisions[k] * centre_sd * centre_sd);
    sum += precision * r * r / 2;
    if (!gradient)
      continue;
    const size_t indices[] = {m->components + k, m->components + 1, m->components + 2};
    double partial[] = {1, 0, 0}; /* d(r sqrt(precision))/d(w_k, w_1, w_2) / sqrt(precision) */
    if (k > 2) {
      const double d_centre = -1 - r * precision * RELATIVE_SD * centre_sd;
      const double d_variance =
          (1 - excess_fraction * excess_fraction) * sqrt((double)(k * (k - 1))) * normal[k - 2] / 2;
      partial[1] = d_centre * (sqrt((double)k) * normal[k - 1] - 2 * w[1] * d_variance);
      partial[2] = d_centre * sqrt(2) * d_variance;
    }
    for (size_t i = 0; i < 3; i++) {
      gradient[indices[i]] += precision * r * partial[i];
      for (size_t j = 0; j < 3; j++)
        curvature[indices[i] + indices[j] * size] += precision * partial[i] * partial[j];
    }
  }
  return sum;
}

/* Minimizing the penalty c t with a log barrier for -t <= w <= t over t gives
 * r - barrier log(barrier + r), where r^2 = barrier^2 + (c w)^2. */
static double evaluate_l1_penalty(const double *absolute, const mixture *m,
                                  const double *parameters, double barrier, double *gradient,
                                  double *curvature) {
  const size_t size = mixture_count_parameters(m);
  double sum = 0;
  for (size_t k = m->components; k < size; k++) {
    const double c = absolute[k - m->components], r = hypot(barrier, c * parameters[k]);
    sum += r - barrier * log(barrier + r);
    if (gradient) {
      gradient[k] += c * c * parameters[k] / (barrier + r);
      curvature[k + k * size] += c * c * barrier / (r * (barrier + r));
    }
  }
  return sum;
}

double mixture_evaluate_penalty(const mixture_penalty *penalty, const mixture *m,
                                const double *parameters, double barrier, double *gradient,
                                double *curvature) {
  const double null_proportion = parameters[0], *w = parameters + m->components;
  if (gradient) {
    gradient[0] -= penalty->null_count / null_proportion;
    curvature[0] += penalty->null_count / (null_proportion * null_proportion);
  }
  double cost = 0;
  for (size_t l = 0; l < m->components; l++) {
    cost += penalty->costs[l] * parameters[l];
    if (gradient)
      gradient[l] += penalty->costs[l];
  }
  return cost - penalty->null_count * log(null_proportion) +
         evaluate_l1_penalty(penalty->absolute, m, parameters, barrier, gradient, curvature) +
         (m->order < 2
              ? 0
              : evaluate_quadratic_penalty(penalty->precisions, m, w, gradient, curvature));
}
