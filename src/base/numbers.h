/* Integer powers, binomial coefficients and factorials, cheap enough for inner loops. */
#ifndef RKHS_BASE_NUMBERS_H
#define RKHS_BASE_NUMBERS_H

static inline double power(double x, unsigned n) {
  double result = 1;
  for (unsigned k = 0; k < n; k++)
    result *= x;
  return result;
}

static inline double binomial(unsigned n, unsigned k) {
  double result = 1;
  for (unsigned j = 1; j <= k; j++)
    result = result * (n - k + j) / j;
  return result;
}

static inline double factorial(unsigned n) {
  double result = 1;
  for (unsigned k = 2; k <= n; k++)
    result *= k;
  return result;
}

#endif
