/* Knot selection for the Vecchia solver. */
#ifndef RKHS_VECCHIA_KNOTS_H
#define RKHS_VECCHIA_KNOTS_H

#include "vecchia/state.h"

/* Sets self->knot_rows and self->assignment. Requires the partition and the knot kernel. */
void vecchia_select_knots(const context *ctx, vecchia *self);

#endif
