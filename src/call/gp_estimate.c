/* The parameter map and the objective, for the table of R/parameters.R. */
#include <limits.h>
#include <string.h>

#include "base/parallel.h"
#include "call/gp.h"
#include "gp/estimate.h"
#include "gp/smoothing.h"

static parameter_map read_map(SEXP table) {
  SEXP map = field_get(table, "map");
  const size_t count = field_get_length(map, "unit"), size = field_get_length(table, "lower");
  const size_t slots = field_get_length(map, "slots");
  if (count == 0 || count > INT_MAX || size > count)
    raise_field_error("map");
  return (parameter_map){.count = count,
                         .size = size,
                         .slot_count = slots,
                         .unit = field_get_doubles(map, "unit", count),
                         .floor = field_get_doubles(map, "floor", count),
                         .theta_index =
                             field_get_ints(map, "entry", count, 0, (int)max_size(size, 1) - 1),
                         .sign = field_get_ints(map, "sign", count, -(size > 0), size > 0),
                         .simplex_group = field_get_ints(map, "share", count, 0, INT_MAX),
                         .is_signed = field_get_flags(map, "is_signed", count),
                         .slots = field_get_ints(map, "slots", slots, 0, (int)count - 1)};
}

static gp_prior read_prior(SEXP prior, size_t size) {
  if (Rf_isNull(prior))
    return (gp_prior){.size = size};
  const size_t pools = field_get_length(prior, "centre");
  return (gp_prior){.size = size,
                    .pool_count = pools,
                    .pool = field_get_ints(prior, "pool", size, -1, INT_MAX),
                    .centre = field_get_doubles(prior, "centre", pools),
                    .sd = field_get_doubles(prior, "sd", pools),
                    .lower_tail_slope = field_get_doubles(prior, "lower_tail_slope", pools),
                    .upper_tail_slope = field_get_doubles(prior, "upper_tail_slope", pools)};
}

static void call_r_function(void *function) {
  Rf_eval(PROTECT(Rf_lang1(function)), R_BaseEnv);
  UNPROTECT(1);
}

static estimation open_estimation(const context *ctx, SEXP args) {
  SEXP table = field_get(args, "table"), report = field_get(args, "report");
  latent *latent_model = read_latent_model(ctx, field_get(args, "model"));
  gp_model *model = latent_model ? latent_model->predictors->model
                                 : open_model(ctx, field_get(args, "model"), NULL);
  const parameter_map map = read_map(table);
  const size_t slot_count = latent_model ? latent_count_slots(latent_model)
                                         : problem_count_parameters(&model->problem) + 1;
  if (map.size == 0 || map.slot_count != slot_count)
    raise_field_error("map");
  return (estimation){.model = model,
                      .latent = latent_model,
                      .map = map,
                      .prior = read_prior(field_get(table, "prior"), map.size),
                      .lower = field_get_doubles(table, "lower", map.size),
                      .upper = field_get_doubles(table, "upper", map.size),
                      .saturation_exponent =
                          field_get_doubles(table, "saturation_exponent", map.size),
                      .periodic = field_get_flags(table, "periodic", map.size),
                      .floor = read_noise_floor(ctx, field_get(args, "model")),
                      .report = Rf_isFunction(report) ? call_r_function : NULL,
                      .host = report};
}

SEXP call_gp_parameters(const context *ctx, SEXP args) {
  (void)ctx;
  const parameter_map map = read_map(field_get(args, "table"));
  SEXP result = PROTECT(Rf_mkNamed(VECSXP, (const char *[]){"values", "jacobian", ""}));
  double *values = new_doubles(result, 0, map.count);
  double *jacobian = new_matrix(result, 1, map.count, map.size);
  parameters_compute_values(&map, field_get_doubles(args, "theta", map.size), values);
  for (size_t i = 0; i < map.count; i++)
    parameters_compute_jacobian_row(&map, values, i, jacobian + i, map.count);
  UNPROTECT(1);
  return result;
}

SEXP call_gp_objective(const context *ctx, SEXP args) {
  estimation task = open_estimation(ctx, args);
  const size_t count = field_get_length(args, "thetas") / task.map.size;
  SEXP result = PROTECT(Rf_mkNamed(VECSXP, (const char *[]){"values", "gradients", ""}));
  double *gradients =
      field_get_flag(args, "gradients") ? new_matrix(result, 1, task.map.size, count) : NULL;
  for (size_t i = 0; gradients && i < task.map.size * count; i++)
    gradients[i] = NAN;
  const context spinning = with_spinning_threads(ctx);
  objective_evaluate(&spinning, &task, field_get_doubles(args, "thetas", count * task.map.size),
                     count, new_doubles(result, 0, count), gradients);
  UNPROTECT(1);
  return result;
}

SEXP call_gp_descend(const context *ctx, SEXP args) {
  estimation task = open_estimation(ctx, args);
  const size_t size = task.map.size, known_count = field_get_length(args, "known_values");
  local_search search = {.tolerance = field_get_double(args, "tolerance"),
                         .difference_step = field_get_double(args, "difference_step"),
                         .max_values = field_get_size(args, "max_values", INT_MAX),
                         .known_optima = field_get_doubles(args, "known", size * known_count),
                         .known_values = field_get_doubles(args, "known_values", known_count),
                         .known_count = known_count,
                         .objective_cutoff = field_get_double(args, "objective_cutoff")};
  const char *names[] = {"theta",
                         "gradient",
                         "curvature",
                         "value",
                         "first_value",
                         "predicted_decrease",
                         "rounding",
                         "variance",
                         "steps",
                         "differenced",
                         "is_pruned",
                         "over_budget",
                         "variance_slope",
                         "mode",
                         "residuals",
                         "explained",
                         ""};
  SEXP result = PROTECT(Rf_mkNamed(VECSXP, names));
  set_doubles(result, 0, field_get_doubles(args, "theta", size), size);
  set_doubles(result, 1, allocate_zeros(ctx, size), size);
  quadratic_model quadratic = {.gradient = REAL(VECTOR_ELT(result, 1)),
                               .curvature = new_matrix(result, 2, size, size)};
  memcpy(quadratic.curvature, field_get_doubles(args, "curvature", size * size),
         size * size * sizeof(double));

  search.variance_slope = allocate_zeros(ctx, size);
  const context spinning = with_spinning_threads(ctx);
  const minimization_result optimum =
      objective_minimize(&spinning, &task, &search, REAL(VECTOR_ELT(result, 0)), &quadratic);
  /* The variance is from the last evaluation, which is close to the optimum. */
  const double scalars[] = {
      optimum.value,      optimum.initial_value, optimum.predicted_decrease,
      quadratic.rounding, task.model->variance,  (double)(optimum.values - 1)};
  const bool flags[] = {!quadratic.is_approximate, search.is_pruned, task.over_budget};
  R_xlen_t index = 3;
  for (size_t i = 0; i < sizeof scalars / sizeof *scalars; i++)
    set_doubles(result, index++, scalars + i, 1);
  for (size_t i = 0; i < sizeof flags / sizeof *flags; i++)
    SET_VECTOR_ELT(result, index++, Rf_ScalarLogical(flags[i]));
  set_doubles(result, index++, search.variance_slope, size);
  if (task.latent) {
    set_doubles(result, index++, task.latent->start, task.latent->n);
    const double explained =
        laplace_compute_residuals(ctx, task.latent, new_doubles(result, index++, task.latent->n));
    set_doubles(result, index, &explained, 1);
  }
  UNPROTECT(1);
  return result;
}

SEXP call_gp_smoother(const context *ctx, SEXP args) {
  static const char *const choices[SMOOTHING_CRITERION_COUNT] = {"none", "reml", "gcv"};
  gp_model *model = open_model(ctx, field_get(args, "model"), NULL);
  const smoother optimum = find_smoother(
      ctx, model, field_get_choice(args, "criterion", choices, SMOOTHING_CRITERION_COUNT),
      field_get_double(args, "log_ratio"), field_get_doubles(args, "limits", 2));
  SEXP result = PROTECT(allocate_doubles(4));
  memcpy(REAL(result), (double[]){optimum.log_ratio, optimum.edf, optimum.norm2, optimum.criterion},
         4 * sizeof(double));
  UNPROTECT(1);
  return result;
}
