/* Kernels of one input that are sums of damped sinusoids: sums and products of periodic and cosine
 * kernels, with at most one half-integer Matern factor in a product (Solin and Sarkka 2014).
 *
 * A harmonic is variance * m(rate |s - t|) * cos(frequency (s - t)), where
 * m(x) = sum_(k < size) b_k phi_k(x) and phi_k(x) = x^k exp(-x)/k!. It has `size` states for its
 * cosine and `size` for its sine. Since phi_k(x + y) = sum_l phi_l(x) phi_(k-l)(y), any times
 * s >= a >= b >= t give the semiseparable form K(s, t) = U(s, a) T(a - b) V(t, b)', where U and V
 * are row vectors and T is square. All three decay with distance, so no gap causes overflow.
 *
 * A Brownian motion may replace the Matern factor. Then phi_k(x) = x^k/k!, the states are its slope
 * (for order 2) and its level, and V is initialised with their covariances with the value. */
#ifndef RKHS_CYCLIC_HARMONICS_H
#define RKHS_CYCLIC_HARMONICS_H

#include "base/linalg.h"
#include "kernel/kernel.h"

/* Derivatives are with respect to a harmonic's log variance, log rate or frequency. U equals its
 * log-variance derivative, and V and T do not depend on the variance; so BY_VARIANCE selects the
 * undifferentiated U, V or T. */
typedef enum { BY_VARIANCE, BY_RATE, BY_FREQUENCY, BY_COUNT } derivative_kind;

typedef struct {
  double variance, rate, frequency;
  size_t size;
  double *jacobian;     /* of those three: BY_COUNT by the kernel's gradient size */
  const double *origin; /* of a Brownian motion; else NULL */
  bool is_excluded;
} harmonic;

enum { MAX_STATES_PER_WAVE = 8 };

/* A harmonic of frequency 0 has no sine states. */
static inline size_t harmonic_count_states(const harmonic *h) {
  return h->frequency == 0 ? h->size : 2 * h->size;
}

typedef struct {
  size_t count, size; /* number of harmonics, and total state dimension */
  harmonic *harmonics;
  double origin; /* of the phases */
} expansion;

bool has_harmonics(const kernel *k);

/* Drops harmonics with a relative variance below `tolerance`. Returns false if the remaining
 * harmonics have more than `max_states` states. */
bool expand_kernel(const context *ctx, const kernel *k, double tolerance, size_t max_states,
                   expansion *out);

/* Times `x` between two block boundaries. `waves` has each harmonic's cosine and sine at `x`. */
typedef struct {
  points x;
  double start, end;
  double *waves;
} span;

span span_init(const context *ctx, const expansion *e, points x, double start, double end);

/* U relative to `s->start`, and V relative to `s->end`, with one row per time. If any row observes
 * a derivative, `by` must be BY_VARIANCE. */
double *span_compute_u(const context *ctx, const expansion *e, const span *s, derivative_kind by);
double *span_compute_v(const context *ctx, const expansion *e, const span *s, derivative_kind by);

/* Sets x = x op(T) over the span, where `x` is `rows` by states. `by` selects T or its
 * derivative. */
void span_apply_transition(const context *ctx, const expansion *e, const span *s,
                           derivative_kind by, transposition operation, size_t rows, double *x);

/* Returns the derivatives of each state's quantity `by`: states by kernel `parameters`. */
double *expansion_compute_jacobian(const context *ctx, const expansion *e, size_t parameters,
                                   derivative_kind by);

#endif
