/* The map from the optimiser's vector theta to the parameters of a model.
 *
 * The slots of a model are, for each predictor, the kernel's free parameters, the noise ratios, any
 * random-effect parameters and the variance; and then the family's parameters. Parameter i is
 *   floor[i] + unit[i] exp(sign[i] theta[theta_index[i]]),
 * with a sign of 0 if it is fixed; or unit[i] theta[theta_index[i]] if `is_signed`. Parameters with
 * the same positive `simplex_group` are then divided by their sum. Slots are in the order of the
 * gradient, and may share a parameter: an isotropic product uses one length-scale several times,
 * and the classes of a softmax share their kernel. */
#ifndef RKHS_GP_PARAMETERS_H
#define RKHS_GP_PARAMETERS_H

#include "gp/likelihood.h"

typedef struct {
  size_t count, size, slot_count; /* parameters, entries of theta, slots */
  const double *unit, *floor;
  const int *theta_index, *sign, *simplex_group, *is_signed;
  const int *slots; /* the parameter index of each slot */
} parameter_map;

void parameters_compute_values(const parameter_map *map, const double *theta, double *values);

/* Row i of d log(value - floor)/d theta, or of d value/d theta if `is_signed`, written to `row`
 * with the given `stride`. */
void parameters_compute_jacobian_row(const parameter_map *map, const double *values, size_t i,
                                     double *row, size_t stride);

/* Sets one predictor's parameters from its slots, which start at `slot`. Returns the next slot. */
const int *parameters_set_model(const int *slot, const double *values, gp_model *model);

#endif
