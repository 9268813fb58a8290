/* Structure selection, likelihood evaluation and serialization for the Vecchia solver. */
#ifndef RKHS_VECCHIA_LIKELIHOOD_H
#define RKHS_VECCHIA_LIKELIHOOD_H

#include "vecchia/state.h"

bool vecchia_accepts(const gp_problem *problem);
void *vecchia_open(const context *ctx, const gp_problem *problem, const store *s);
status vecchia_factorize(const context *ctx, void *state, bool same_kernel, gp_whitened *out);
void vecchia_save(const context *ctx, void *self, gp_accuracy *out);
void *vecchia_load(const context *ctx, const gp_problem *problem, const store *s);

#endif
