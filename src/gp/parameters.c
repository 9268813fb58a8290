#include "gp/parameters.h"

#include <math.h>

static bool is_same_simplex(const parameter_map *map, size_t i, size_t other) {
  return map->simplex_group[i] > 0 && map->simplex_group[i] == map->simplex_group[other];
}

static double compute_unnormalized(const parameter_map *map, const double *theta, size_t i) {
  if (map->is_signed[i])
    return map->sign[i] ? map->unit[i] * theta[map->theta_index[i]] : 0;
  return map->unit[i] * (map->sign[i] ? exp(map->sign[i] * theta[map->theta_index[i]]) : 1);
}

void parameters_compute_values(const parameter_map *map, const double *theta, double *values) {
  for (size_t i = 0; i < map->count; i++) {
    double total = map->simplex_group[i] == 0;
    for (size_t other = 0; map->simplex_group[i] && other < map->count; other++)
      total += is_same_simplex(map, i, other) ? compute_unnormalized(map, theta, other) : 0;
    values[i] = map->floor[i] + compute_unnormalized(map, theta, i) / total;
  }
}

void parameters_compute_jacobian_row(const parameter_map *map, const double *values, size_t i,
                                     double *row, size_t stride) {
  for (size_t t = 0; t < map->size; t++)
    row[t * stride] = t == (size_t)map->theta_index[i]
                          ? map->sign[i] * (map->is_signed[i] ? map->unit[i] : 1)
                          : 0;
  for (size_t other = 0; map->simplex_group[i] && other < map->count; other++)
    if (is_same_simplex(map, i, other) && map->sign[other])
      row[(size_t)map->theta_index[other] * stride] -= map->sign[other] * values[other];
}

const int *parameters_set_model(const int *slot, const double *values, gp_model *model) {
  const gp_problem *problem = &model->problem;
  for (size_t i = 0; i < problem->kernel->parameter_count; i++)
    if (problem->kernel->free[i])
      problem->kernel->parameters[i] = values[*slot++];
  for (size_t g = 0; g < problem->group_count; g++)
    problem->noise_ratio[g] = values[*slot++];
  for (size_t i = 0; i < problem->effects.parameter_count; i++)
    problem->effects.parameters[i] = values[*slot++];
  model->variance = values[*slot++];
  return slot;
}
