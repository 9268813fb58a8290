/* Hermite polynomials and the series of the Dirac delta, by the three-term recurrence.
 * He_k are the probabilists' polynomials and h_k = He_k / sqrt(k!). */
#ifndef RKHS_HERMITE_SERIES_H
#define RKHS_HERMITE_SERIES_H

#include "base/context.h"

typedef enum {
  HERMITE_POLYNOMIAL, /* He_K(x) */
  HERMITE_NORMALIZED, /* h_K(x) */
  HERMITE_FUNCTION,   /* h_K(x) sqrt(phi(x)) */
  HERMITE_DERIVATIVE, /* (-1)^K He_K(x) phi(x) */
  HERMITE_DELTA,      /* phi(x) sum_{k <= K} w_k rho^k h_k(z) h_k(x) */
  HERMITE_DELTA_CDF,  /* Phi(x) - phi(x) sum_{1 <= k <= K} w_k rho^k h_k(z) h_{k-1}(x) / sqrt(k) */
  HERMITE_KINDS
} hermite_kind;

/* Values that repeat with period `length`, as R's arguments do. */
typedef struct {
  const double *values;
  size_t length;
} recycled;

typedef struct {
  hermite_kind kind;
  bool fejer; /* w_k = 1 - k/(K + 1) instead of 1 */
  size_t n;
  recycled x, z, order, rho; /* z finite or NaN; order an integer <= 1e7, or NaN */
} hermite_request;

/* Writes n values. Adjacent points share a loop, so sort by `order` if the orders differ. */
void hermite_evaluate(const context *ctx, const hermite_request *request, double *out);

#endif
