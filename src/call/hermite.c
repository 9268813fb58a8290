#include "call/hermite.h"

#include "hermite/barrier.h"
#include "hermite/series.h"

static recycled read_recycled(SEXP args, const char *name) {
  const size_t length = max_size(field_get_length(args, name), 1);
  return (recycled){field_get_doubles(args, name, length), length};
}

SEXP call_hermite(const context *ctx, SEXP args) {
  static const char *const kinds[HERMITE_KINDS] = {"polynomial", "normalized", "function",
                                                   "derivative", "delta",      "cdf"};
  const hermite_request request = {.kind = field_get_choice(args, "kind", kinds, HERMITE_KINDS),
                                   .fejer = field_get_flag(args, "fejer"),
                                   .n = field_get_size(args, "n", R_XLEN_T_MAX),
                                   .x = read_recycled(args, "x"),
                                   .z = read_recycled(args, "z"),
                                   .order = read_recycled(args, "order"),
                                   .rho = read_recycled(args, "rho")};
  SEXP result = PROTECT(allocate_doubles(request.n));
  hermite_evaluate(ctx, &request, REAL(result));
  UNPROTECT(1);
  return result;
}

static mixture read_mixture(SEXP args) {
  SEXP rows = field_get(args, "rows"), prior = field_get(args, "prior");
  const size_t n = field_get_length(rows, "z"), components = field_get_length(prior, "sd");
  const size_t order = field_get_length(args, "w") - 1;
  if (components == 0 || components > MAX_COMPONENTS)
    raise_field_error("sd");
  if (order > MAX_NOISE_ORDER)
    raise_field_error("w");
  return (mixture){.n = n,
                   .components = components,
                   .order = order,
                   .z = field_get_doubles(rows, "z", n),
                   .s = field_get_doubles(rows, "s", n),
                   .counts = field_get_doubles(rows, "counts", n),
                   .means = field_get_doubles(prior, "mean", components),
                   .sds = field_get_doubles(prior, "sd", components)};
}

static double *read_parameters(const context *ctx, SEXP args, const mixture *m) {
  const double *proportions = field_get_doubles(args, "shares", m->components);
  const double *w = field_get_doubles(args, "w", m->order + 1);
  double *parameters = ALLOCATE(ctx, double, mixture_count_parameters(m));
  for (size_t k = 0; k < mixture_count_parameters(m); k++)
    parameters[k] = k < m->components ? proportions[k] : w[k - m->components];
  return parameters;
}

/* If args$root is empty, the weights `w` are fixed. */
SEXP call_fit_mixture(const context *ctx, SEXP args) {
  const mixture m = read_mixture(args);
  const size_t root_order = field_get_length(args, "root") > 0 ? m.order / 2 + 1 : 0;
  if (root_order > 0 && m.order % 2 == 1)
    raise_field_error("w");
  const barrier_problem problem = {.m = &m,
                                   .penalty = {field_get_double(args, "null_count"),
                                               field_get_doubles(args, "costs", m.components),
                                               field_get_doubles(args, "absolute", m.order + 1),
                                               field_get_doubles(args, "precisions", m.order + 1)},
                                   .root_order = root_order,
                                   .log_det_weight = field_get_double(args, "root_count"),
                                   .update_proportions = field_get_flag(args, "update_proportions"),
                                   .initial_barrier = field_get_double(args, "first_barrier"),
                                   .final_barrier = field_get_double(args, "last_barrier")};
  SEXP result = PROTECT(Rf_mkNamed(
      VECSXP, (const char *[]){"root", "shares", "w", "likelihood", "converged", "penalty", ""}));
  set_doubles(result, 0, field_get_doubles(args, "root", root_order * root_order),
              root_order * root_order);
  mixture_fit fit = {read_parameters(ctx, args, &m), REAL(VECTOR_ELT(result, 0)), 0};
  const status outcome = mixture_maximize_likelihood(ctx, &problem, &fit);
  set_doubles(result, 1, fit.parameters, m.components);
  set_doubles(result, 2, fit.parameters + m.components, m.order + 1);
  set_doubles(result, 3, &fit.likelihood, 1);
  const double penalty =
      mixture_evaluate_penalty(&problem.penalty, &m, fit.parameters, 1, NULL, NULL);
  set_doubles(result, 5, &penalty, 1);
  SET_VECTOR_ELT(result, 4, Rf_ScalarLogical(outcome == STATUS_OK));
  UNPROTECT(1);
  return result;
}

SEXP call_mixture_posterior(const context *ctx, SEXP args) {
  const mixture m = read_mixture(args);
  SEXP result = PROTECT(allocate_matrix(m.n, 4));
  mixture_compute_posterior(ctx, &m, read_parameters(ctx, args, &m), REAL(result));
  UNPROTECT(1);
  return result;
}

SEXP call_noise_distribution(const context *ctx, SEXP args) {
  const size_t n = field_get_length(args, "x"),
               order = field_get_size(args, "order", MAX_NOISE_ORDER);
  SEXP result = PROTECT(allocate_doubles(n));
  mixture_evaluate_noise_distribution(ctx, order, field_get_doubles(args, "w", order + 1),
                                      field_get_flag(args, "tail"), n,
                                      field_get_doubles(args, "x", n), REAL(result));
  UNPROTECT(1);
  return result;
}
