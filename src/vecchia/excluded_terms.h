/* Selects the kernel terms to exclude from the knot kernel. */
#ifndef RKHS_VECCHIA_EXCLUDED_TERMS_H
#define RKHS_VECCHIA_EXCLUDED_TERMS_H

#include "vecchia/state.h"

/* Returns one flag per kernel node. Requires self->partition. */
int *vecchia_find_short_range_terms(const context *ctx, const vecchia *self);

#endif
