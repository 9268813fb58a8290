/* F'K^-1 F, the squared norm of the interpolant of values F. */
#ifndef RKHS_MOMENTS_NORM_H
#define RKHS_MOMENTS_NORM_H

#include "kernel/pivoted.h"

typedef struct {
  double norm2;
  double uncertainty; /* in norm2, from the rounding of F */
  size_t rank;        /* numerical rank at the working precision */
  double residual;    /* maximum residual at non-pivot points, relative to max |F| */
  double *weights;    /* caller-allocated: K^-1 F/norm2 at the pivots, and 0 elsewhere */
} interpolant_norm;

/* Overwrites `values`. Each has an absolute error of at most 2^-known_bits max |values|. */
status moments_compute_interpolant_norm(const context *ctx, const kernel *k, const mp_points *x,
                                        mpfr_ptr values, double known_bits, interpolant_norm *out);

#endif
