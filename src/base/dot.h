/* Vector operations for parallel loops and short vectors, where the BLAS is unsafe or slow. */
#ifndef RKHS_BASE_DOT_H
#define RKHS_BASE_DOT_H

#include "base/context.h"

double compute_dot_product(isa instruction_set, size_t n, const double *a, const double *b);
void add_multiple(isa instruction_set, size_t n, double c, const double *a,
                  double *out); /* out += c a */
void add_products(isa instruction_set, size_t n, double c, const double *a, const double *b,
                  double *out);
void multiply_elementwise(isa instruction_set, size_t n, const double *factors, double *out);
void scale_vector(isa instruction_set, size_t n, double factor, double *out);

void compute_negative_exp(isa instruction_set, size_t n, const double *x,
                          double *out); /* out = exp(-x) */
/* On entry `sines` holds t. On return it holds sin(2 pi t), and `cosines` holds cos(2 pi t). */
void compute_sincos_2pi(isa instruction_set, size_t n, double *cosines, double *sines);

#endif
