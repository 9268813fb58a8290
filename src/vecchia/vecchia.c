#include "vecchia/vecchia.h"

#include "vecchia/gradient.h"
#include "vecchia/inverse.h"
#include "vecchia/likelihood.h"
#include "vecchia/predict.h"
#include "vecchia/sampling.h"

const gp_solver vecchia_solver = {.name = "vecchia",
                                  .accepts = vecchia_accepts,
                                  .open = vecchia_open,
                                  .factor = vecchia_factorize,
                                  .save = vecchia_save,
                                  .load = vecchia_load,
                                  .solve = vecchia_solve,
                                  .solve_approximate = vecchia_solve_approximate,
                                  .condition = vecchia_condition,
                                  .draw = vecchia_draw,
                                  .compute_sum_variances = vecchia_compute_sum_variances,
                                  .gradient = vecchia_compute_gradient};
