/* The gradient and average information of the Vecchia likelihood. */
#ifndef RKHS_VECCHIA_GRADIENT_H
#define RKHS_VECCHIA_GRADIENT_H

#include "vecchia/state.h"

void vecchia_compute_gradient(const context *ctx, void *self, gp_combinations c, gp_gradient *out);

#endif
