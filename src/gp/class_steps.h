/* Accelerates the block Newton steps of a softmax. Their diagonal curvature B exceeds the true one,
 * W, wherever some classes move together, so they are only preconditioned gradient steps. After
 * each, this maximises the log posterior over that step and the previous one, which for a quadratic
 * is the conjugate gradient method. The prior needs no solve, since K^-1 mean = B (z - mean).
 *
 * `t_mean` solves a linear system with the same matrix K^-1 + W, and is updated likewise. */
#ifndef RKHS_GP_CLASS_STEPS_H
#define RKHS_GP_CLASS_STEPS_H

#include "gp/latent.h"

/* Moves `eta` and `t_mean` on from a block step of this `step_size`, whose terms are `next_terms`.
 * It overwrites `current_terms`. */
void accelerate_class_step(const context *ctx, latent *self, double step_size);

#endif
