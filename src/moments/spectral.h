/* The even moments of a stationary kernel's spectral measure, c_2j = (-1)^j k^(2j)(0). */
#ifndef RKHS_MOMENTS_SPECTRAL_H
#define RKHS_MOMENTS_SPECTRAL_H

#include "kernel/kernel.h"

/* c_0, c_2, ..., c_2(count-1) for a kernel of one input whose families all have those moments. */
mpfr_ptr moments_compute_spectral(const context *ctx, const kernel *k, size_t count,
                                  mpfr_prec_t bits);

#endif
