/* The semiseparable generators U, V and T of harmonics.h. */
#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/numbers.h"
#include "cyclic/harmonics.h"

span span_init(const context *ctx, const expansion *e, points x, double start, double end) {
  const span s = {x, start, end, ALLOCATE(ctx, double, 2 * x.n * e->count)};
  for (size_t c = 0; c < e->count; c++) {
    double *cosines = s.waves + 2 * c * x.n, *sines = cosines + x.n;
    for (size_t i = 0; i < x.n; i++)
      sines[i] = (x.x[i] - e->origin) * (e->harmonics[c].frequency / (2 * M_PI));
    compute_sincos_2pi(ctx->isa, x.n, cosines, sines);
  }
  return s;
}

/* Writes phi_0, ..., phi_(size-1) at `n` distances, or their log-rate derivatives
 * k phi_k - (k + 1) phi_(k+1). `phi` must have size + 1 columns. All underflow to 0 for x >=
 * 1000. */
static void fill_decays(const context *ctx, const harmonic *h, size_t n, const double *distances,
                        derivative_kind by, double *phi) {
  double *x = phi + h->size * n;
  for (size_t i = 0; i < n; i++)
    x[i] = h->origin || h->rate * distances[i] < 1000 ? h->rate * distances[i] : 1000;
  compute_negative_exp(ctx->isa, n, x, phi);
  for (size_t i = 0; h->origin && i < n; i++)
    phi[i] = 1;
  for (size_t k = 1; k < h->size + (by == BY_RATE); k++)
    for (size_t i = 0; i < n; i++)
      phi[i + k * n] = phi[i + (k - 1) * n] * x[i] * (1 / (double)k);
  for (size_t k = 0; by == BY_RATE && k < h->size; k++)
    for (size_t i = 0; i < n; i++)
      phi[i + k * n] = (double)k * phi[i + k * n] - (double)(k + 1) * phi[i + (k + 1) * n];
}

/* The coefficient of state k in a value is sum_l b_l phi_(l-k), where
 * b_l = 2^l choose(q, l)/choose(2q, l) and q = size - 1. */
static void combine_decays(const context *ctx, size_t size, size_t n, const double *phi,
                           double *out) {
  const unsigned q = (unsigned)size - 1;
  memset(out, 0, size * n * sizeof *out);
  for (unsigned l = 0; l <= q; l++)
    for (size_t k = 0; k <= l; k++)
      add_multiple(ctx->isa, n, power(2, l) * binomial(q, l) / binomial(2 * q, l),
                   phi + (l - k) * n, out + k * n);
}

static double compute_brownian_time(const harmonic *h, double time) {
  return fmax(time - *h->origin, 0) * h->rate;
}

/* A Brownian motion's U or V, from its phi. */
static void fill_brownian_generator(const harmonic *h, points x, bool is_u, const double *phi,
                                    double *out) {
  for (size_t i = 0; i < x.n; i++) {
    const double s = compute_brownian_time(h, x.x[i]), increment = h->size == 2 ? phi[i + x.n] : 1;
    out[i] = is_u ? increment : h->size == 2 ? s * s / 2 : s;
    if (h->size == 2)
      out[i + x.n] = is_u ? 1 : s * s * (s / 3 + increment / 2);
  }
}

static bool has_same_decays(const harmonic *a, const harmonic *b) {
  return a->rate == b->rate && a->size == b->size && a->origin == b->origin;
}

/* The time derivative of a decay term, from the entries adjacent to `entry`. A Brownian motion of
 * order 2 has V = (s^2/2, s^3/3 + h s^2/2), where dh/ds = -1. */
static double differentiate_decay(const harmonic *h, bool is_u, double time, const double *entry,
                                  size_t k) {
  if (!h->origin)
    return is_u ? entry[1] - entry[0] : entry[0] - entry[-1];
  const double s = compute_brownian_time(h, time);
  return is_u     ? entry[1]
         : s == 0 ? 0
         : k == 0 ? 2 * entry[0] / s
                  : 2 * entry[0] / s - entry[-1] / 3;
}

/* Overwrites `row`, whose entries have stride `n`, with its time derivative. The derivative for
 * state k involves state k + 1 in U, and state k - 1 in V. */
static void differentiate_row(const harmonic *h, bool is_u, double time, size_t n, double *row) {
  const size_t size = h->size;
  double original[2][MAX_STATES_PER_WAVE + 2] = {{0}};
  for (size_t j = 0; j < harmonic_count_states(h); j++)
    original[j / size][1 + j % size] = row[j * n];
  for (size_t j = 0; j < harmonic_count_states(h); j++) {
    const double *entry = original[j / size] + 1 + j % size,
                 *quadrature = original[j < size] + 1 + j % size;
    row[j * n] = h->rate * differentiate_decay(h, is_u, time, entry, j % size) +
                 (j < size ? -1 : 1) * h->frequency * *quadrature;
  }
}

static double *compute_generator(const context *ctx, const expansion *e, const span *s, bool is_u,
                                 derivative_kind by) {
  const size_t n = s->x.n, decay_capacity = (MAX_STATES_PER_WAVE + 1) * n;
  double *out = allocate_zeros(ctx, n * e->size), *column = out;
  const size_t mark = ctx->mark(ctx);
  double *distances = ALLOCATE(ctx, double, 2 * (n + decay_capacity)),
         *wave_derivative = distances + n, *phi = wave_derivative + n;
  double *decays = is_u ? phi + decay_capacity : phi;
  for (size_t i = 0; i < n; i++) /* outside the data range the state is zero */
    distances[i] = fmax(is_u ? s->x.x[i] - s->start : s->end - s->x.x[i], 0);
  for (size_t c = 0; c < e->count; c++) {
    const harmonic *h = e->harmonics + c;
    if (c == 0 || !has_same_decays(h, h - 1)) {
      fill_decays(ctx, h, n, distances, by, phi);
      if (h->origin)
        fill_brownian_generator(h, s->x, is_u, phi, decays);
      else if (is_u)
        combine_decays(ctx, h->size, n, phi, decays);
    }
    for (size_t sine = 0; sine * h->size < harmonic_count_states(h); sine++) {
      const double *wave = s->waves + (2 * c + sine) * n,
                   *quadrature = s->waves + (2 * c + !sine) * n;
      for (size_t i = 0; by == BY_FREQUENCY && i < n; i++)
        wave_derivative[i] = (sine ? 1 : -1) * (s->x.x[i] - e->origin) * quadrature[i];
      for (size_t k = 0; k < h->size; k++, column += n)
        add_products(ctx->isa, n,
                     h->is_excluded ? 0
                     : is_u         ? h->variance
                                    : 1,
                     by == BY_FREQUENCY ? wave_derivative : wave, decays + k * n, column);
    }
    for (size_t i = 0; s->x.orders && i < n; i++)
      for (int order = 0; order < s->x.orders[i]; order++)
        differentiate_row(h, is_u, s->x.x[i], n, column - harmonic_count_states(h) * n + i);
  }
  ctx->release(ctx, mark);
  return out;
}

double *span_compute_u(const context *ctx, const expansion *e, const span *s, derivative_kind by) {
  return compute_generator(ctx, e, s, true, by);
}

double *span_compute_v(const context *ctx, const expansion *e, const span *s, derivative_kind by) {
  return compute_generator(ctx, e, s, false, by);
}

/* For each sinusoid T_kl = phi_(k-l) is triangular, so the product is computed in place, starting
 * with the column that depends on all others. */
void span_apply_transition(const context *ctx, const expansion *e, const span *s,
                           derivative_kind by, transposition operation, size_t rows, double *x) {
  const double gap = s->end - s->start;
  double phi[MAX_STATES_PER_WAVE + 1];
  for (const harmonic *h = e->harmonics; h < e->harmonics + e->count; h++) {
    if (h == e->harmonics || !has_same_decays(h, h - 1))
      fill_decays(ctx, h, 1, &gap, by, phi);
    for (size_t first_state = 0; first_state < harmonic_count_states(h);
         first_state += h->size, x += h->size * rows)
      for (size_t step = 0; step < h->size; step++) {
        const size_t k = operation == PLAIN ? step : h->size - 1 - step;
        scale_vector(ctx->isa, rows, phi[0], x + k * rows);
        for (size_t lag = 1; lag < h->size - step; lag++)
          add_multiple(ctx->isa, rows, phi[lag],
                       x + (operation == PLAIN ? k + lag : k - lag) * rows, x + k * rows);
      }
  }
}
