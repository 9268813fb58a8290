/* Evaluates a kernel on one strip of pairs, in doubles or in MPFR. Safe inside a parallel loop. */
#ifndef RKHS_KERNEL_EVALUATE_H
#define RKHS_KERNEL_EVALUATE_H

#include "kernel/evaluator.h"

/* Pair i is row i of x with row i of y, or with the only row of y if `broadcast_y`. `count` is at
 * most STRIP_LENGTH for doubles, and 1 for MPFR. */
typedef struct {
  size_t count;
  const void *x, *y;
  size_t x_stride, y_stride; /* between inputs */
  bool broadcast_y;
  const double *const *custom; /* per node, a custom leaf's values from `custom_offset` on */
  size_t custom_offset;
} pairs;

/* One evaluator per thread. Each evaluation reads the kernel's current scales and weights. */
evaluator *evaluators_create_double(const context *ctx, const kernel *k);
evaluator *evaluators_create_mp(const context *ctx, const kernel *k, mpfr_prec_t bits);

/* Fills m->value and, if `gradient` is true, m->gradient. The gradient is for doubles only. */
void kernel_evaluate(evaluator *m, const pairs *p, const derivative *requested, bool gradient);

/* Points with MPFR coordinates. */
typedef struct {
  points rounded;
  mpfr_ptr x; /* n by d */
} mp_points;

mp_points mp_points_create(const context *ctx, points source, mpfr_prec_t bits);

/* The covariance of row i of x and row j of y; valid until the evaluator's next use. */
mpfr_srcptr kernel_evaluate_mp(evaluator *m, const mp_points *x, size_t i, const mp_points *y,
                               size_t j);

/* The approximate cost of kernel_evaluate_mp(), in multiplications. */
double kernel_estimate_operations_mp(const kernel *k);

#endif
