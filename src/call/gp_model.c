/* Conversion between R lists and C models and stores. */
#include <limits.h>

#include "call/gp.h"
#include "call/kernel.h"
#include "effects/few_levels.h"

enum { MAX_STORED_ARRAYS = 20, MAX_EFFECTS = 100 };

static double *copy_field(const context *ctx, SEXP list, const char *name, size_t length) {
  return copy_doubles(ctx, length, field_get_doubles(list, name, length));
}

effect_rows read_effect_rows(SEXP list, const gp_effects *effects, size_t n, int min_level) {
  size_t width = 0;
  for (size_t k = 0; k < effects->count; k++)
    width += (size_t)effects->widths[k];
  return (effect_rows){field_get_ints(list, "levels", n * effects->count, min_level, INT_MAX),
                       field_get_doubles(list, "design", n * width), n};
}

static gp_effects read_effects(const context *ctx, SEXP sites, SEXP likelihood, size_t n) {
  gp_effects effects = {.count = field_get_length(likelihood, "widths")};
  if (effects.count == 0)
    return effects;
  effects.widths = field_get_ints(likelihood, "widths", effects.count, 1, MAX_EFFECTS);
  for (size_t k = 0; k < effects.count; k++)
    effects.parameter_count += effects_count_parameters((size_t)effects.widths[k]);
  effects.parameters = copy_field(ctx, likelihood, "effects", effects.parameter_count);
  effects.rows = read_effect_rows(sites, &effects, n, 1);
  return effects;
}

static gp_problem read_problem(const context *ctx, SEXP list) {
  SEXP sites = field_get(list, "sites"), likelihood = field_get(list, "likelihood");
  SEXP solver = field_get(list, "solver");
  kernel *k = read_kernel(ctx, field_get(list, "kernel"));
  const points x = read_points(ctx, sites, k->d);
  const size_t n = x.n, p = field_get_length(sites, "least_squares");
  const size_t groups = field_get_length(likelihood, "noise_ratio");
  if (n == 0 || n > INT_MAX || groups == 0 || groups > INT_MAX)
    raise_field_error("x");
  gp_problem problem = {.kernel = k,
                        .x = x,
                        .p = p,
                        .trend = field_get_doubles(sites, "basis", n * p),
                        .y = field_get_doubles(sites, "y", n),
                        .least_squares = field_get_doubles(sites, "least_squares", p),
                        .relative_noise = field_get_doubles(sites, "relative_noise", n),
                        .group = groups > 1 ? field_get_ints(sites, "group", n, 0, (int)groups - 1)
                                            : NULL,
                        .group_count = groups,
                        .noise_ratio = copy_field(ctx, likelihood, "noise_ratio", groups),
                        .noise_cov = field_get_optional_doubles(sites, "noise_cov", n * n),
                        .effects = read_effects(ctx, sites, likelihood, n),
                        .row_counts = field_get_optional_doubles(sites, "row_counts", n),
                        .jitter = field_get_double(solver, "jitter"),
                        .budget = field_get_double(solver, "budget"),
                        .tolerance = field_get_double(solver, "tolerance"),
                        .neighbours = field_get_size(solver, "neighbours", INT_MAX),
                        .max_rank = field_get_size(solver, "max_rank", INT_MAX)};
  read_additive_terms(ctx, solver, &problem);
  return problem;
}

static const gp_solver *read_solver(SEXP list) {
  const gp_solver *solver =
      solver_find_by_name(field_get_string(field_get(list, "solver"), "name"));
  if (!solver)
    raise_field_error("solver");
  return solver;
}

static bool supports_problem(const gp_solver *solver, const gp_problem *problem) {
  return !solver->accepts || solver->accepts(problem);
}

SEXP call_solver_accepts(const context *ctx, SEXP args) {
  const gp_problem problem = read_problem(ctx, field_get(args, "model"));
  return Rf_ScalarLogical(supports_problem(read_solver(field_get(args, "model")), &problem));
}

gp_model *read_model(const context *ctx, SEXP list) {
  static const char *const methods[METHOD_COUNT] = {"ml", "reml", "loo"};
  SEXP sites = field_get(list, "sites"), likelihood = field_get(list, "likelihood");
  const gp_problem problem = read_problem(ctx, list);
  gp_model *model = ALLOCATE(ctx, gp_model, 1);
  *model = (gp_model){
      .problem = problem,
      .solver = read_solver(list),
      .method = field_get_choice(likelihood, "criterion", methods, METHOD_COUNT),
      .profiled = field_get_flag(likelihood, "profiled"),
      .variance = field_get_double(likelihood, "variance"),
      .within_count = field_get_doubles(sites, "within_count", problem.group_count),
      .within_squares = field_get_doubles(sites, "within_squares", problem.group_count),
      .trend_prior = field_get_optional_doubles(sites, "trend_prior", problem.p * problem.p)};
  if (!supports_problem(model->solver, &model->problem))
    raise_field_error("solver");
  if (problem.effects.count > 0 && !model->solver->supports_effects)
    model->solver = wrap_solver_with_random_effects(ctx, model->solver, &model->problem);
  return model;
}

gp_model *open_model(const context *ctx, SEXP list, const store *s) {
  gp_model *model = read_model(ctx, list);
  if (!model->solver->open)
    raise_field_error("solver");
  model_open(ctx, model, s);
  return model;
}

const noise_floor *read_noise_floor(const context *ctx, SEXP list) {
  SEXP likelihood = field_get(list, "likelihood"), floor = field_get(likelihood, "floor");
  if (Rf_isNull(floor))
    return NULL;
  noise_floor *settings = ALLOCATE(ctx, noise_floor, 1);
  *settings = (noise_floor){field_get_flag(floor, "free_variance"),
                            field_get_double(likelihood, "variance"),
                            field_get_double(floor, "max_multiplier")};
  return settings;
}

/* The casts discard const: the store interface forbids writes to loaded arrays. */
static double *load_doubles(const store *s, const char *name, size_t count) {
  return (double *)field_get_doubles(s->host, name, count);
}

static int *load_indices(const store *s, const char *name, size_t count, size_t bound) {
  return (int *)field_get_ints(s->host, name, count, 0, (int)min_size(bound - 1, INT_MAX));
}

gp_model *load_model(const context *ctx, SEXP list) {
  gp_model *model = read_model(ctx, list);
  SEXP solution = field_get(list, "solution");
  const size_t p = model->problem.p;
  store *s = ALLOCATE(ctx, store, 1);
  *s = (store){load_doubles, load_indices, field_get(solution, "state")};
  model->trend_correction = copy_field(ctx, solution, "change", p);
  model->trend_factor = copy_field(ctx, solution, "trend_factor", p * p);
  model->state = model->solver->load(ctx, &model->problem, s);
  return model;
}

/* Names the first unused element of the store's list, and returns its index. */
static R_xlen_t reserve_element(const store *s, const char *name) {
  R_xlen_t index = 0;
  while (!Rf_isNull(VECTOR_ELT(s->host, index)))
    index++;
  SEXP text = PROTECT(Rf_mkChar(name));
  SET_STRING_ELT(Rf_getAttrib(s->host, R_NamesSymbol), index, text);
  UNPROTECT(1);
  return index;
}

static double *create_doubles(const store *s, const char *name, size_t count) {
  return new_doubles(s->host, reserve_element(s, name), count);
}

static int *create_indices(const store *s, const char *name, size_t count, size_t bound) {
  (void)bound;
  return new_ints(s->host, reserve_element(s, name), count);
}

const store *new_store(const context *ctx, SEXP list, R_xlen_t index) {
  SEXP arrays = SET_VECTOR_ELT(list, index, Rf_allocVector(VECSXP, MAX_STORED_ARRAYS));
  Rf_setAttrib(arrays, R_NamesSymbol, PROTECT(Rf_allocVector(STRSXP, MAX_STORED_ARRAYS)));
  UNPROTECT(1);
  store *s = ALLOCATE(ctx, store, 1);
  *s = (store){create_doubles, create_indices, arrays};
  return s;
}
