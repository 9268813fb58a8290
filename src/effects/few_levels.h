#ifndef RKHS_EFFECTS_FEW_LEVELS_H
#define RKHS_EFFECTS_FEW_LEVELS_H

#include "solver/solver.h"

/* Wraps `solver`, which handles only the process, to add the problem's random effects. The wrapper
 * adds no approximation error, and each random-effect column costs as much as a trend column. */
const gp_solver *wrap_solver_with_random_effects(const context *ctx, const gp_solver *solver,
                                                 gp_problem *problem);

#endif
