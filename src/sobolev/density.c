#include "sobolev/density.h"

#include <math.h>
#include <string.h>

/* Accurate to ten digits if the log density changes by 3 over an interval. */
enum { QUADRATURE_NODES = 6 };

typedef struct {
  const log_density *density;
  size_t rows;
  double nodes[QUADRATURE_NODES], weights[QUADRATURE_NODES];
  double *mass, *moment; /* running totals */
} integration;

static void integrate_segment(const integration *sum, size_t interval, double from, double to) {
  const log_density *density = sum->density;
  const size_t width = density->space.degree + 1;
  double basis[MAX_DEGREE + 1];
  for (size_t node = 0; node < QUADRATURE_NODES; node++) {
    const double t = from + (to - from) * sum->nodes[node];
    double s = 0;
    spline_evaluate_basis(&density->space, interval, t, 0, basis);
    for (size_t k = 0; k < width; k++)
      s += basis[k] * density->coefficients[interval + k];
    const double weight = fabs(to - from) * sum->weights[node];
    const double mass = weight * exp(s),
                 moment = weight * exp(s + density->origin + density->rate * t);
    sum->mass[0] += mass, sum->moment[0] += moment;
    for (size_t k = 0; sum->rows > 1 && k < width; k++) {
      sum->mass[1 + interval + k] += mass * basis[k];
      sum->moment[1 + interval + k] += moment * basis[k];
    }
  }
}

void density_integrate_moments(const context *ctx, const log_density *density, bool from_above,
                               size_t n, const double *t, size_t rows, double *mass,
                               double *moment) {
  const spline_space *s = &density->space;
  integration sum = {density, rows, .mass = allocate_zeros(ctx, rows),
                     .moment = allocate_zeros(ctx, rows)};
  compute_gauss_legendre_rule(QUADRATURE_NODES, sum.nodes, sum.weights);
  double position = from_above;
  for (size_t i = 0, completed_count = 0; i < n; i++) {
    for (; completed_count < s->intervals; completed_count++) {
      const size_t interval = from_above ? s->intervals - 1 - completed_count : completed_count;
      const double end = s->breaks[interval + !from_above];
      const double to = from_above ? fmax(end, t[i]) : fmin(end, t[i]);
      if (from_above ? to < position : to > position) {
        integrate_segment(&sum, interval, position, to);
        position = to;
      }
      if (to != end)
        break;
    }
    memcpy(mass + i * rows, sum.mass, rows * sizeof *mass);
    memcpy(moment + i * rows, sum.moment, rows * sizeof *moment);
    if (i % 65536 == 0)
      ctx->poll();
  }
}
