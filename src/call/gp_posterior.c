/* Routines that compute and query a model's posterior. */
#include <limits.h>
#include <math.h>
#include <string.h>

#include <R_ext/Random.h>

#include "call/gp.h"
#include "call/kernel.h"
#include "gp/query.h"

static status factorize_or_append(const context *ctx, SEXP args, gp_model *model) {
  const noise_floor *floor = read_noise_floor(ctx, field_get(args, "model"));
  if (Rf_isNull(field_get(args, "previous")))
    return floor ? noise_floor_optimize(ctx, model, floor) : model_factor(ctx, model, false);
  const gp_model *previous = load_model(ctx, field_get(args, "previous"));
  if (previous->solver != model->solver || previous->problem.x.n > model->problem.x.n)
    raise_field_error("previous");
  return model_append(ctx, model, previous->state);
}

SEXP get_status_name(status outcome) {
  static const char *const names[] = {"ok", "not positive", "not finite", "not converged",
                                      "over budget"};
  return Rf_mkString(names[outcome]);
}

SEXP call_gp_factor(const context *ctx, SEXP args) {
  const char *names[] = {"state",          "status",     "change",     "trend_factor",
                         "noise_ratio",    "variance",   "count",      "criterion",
                         "min_eigenvalue", "mean_error", "operations", ""};
  SEXP result = PROTECT(Rf_mkNamed(VECSXP, names));
  gp_model *model = open_model(ctx, field_get(args, "model"), new_store(ctx, result, 0));
  const status outcome = factorize_or_append(ctx, args, model);
  SET_VECTOR_ELT(result, 1, get_status_name(outcome));
  if (outcome == STATUS_OK) {
    const size_t p = model->problem.p;
    gp_accuracy accuracy = {NAN, 0};
    if (model->solver->save)
      model->solver->save(ctx, model->state, &accuracy);
    set_doubles(result, 2, model->trend_correction, p);
    set_doubles(result, 3, model->trend_factor, p * p);
    set_doubles(result, 4, model->problem.noise_ratio, model->problem.group_count);
    const double scalars[] = {
        model->variance,         model->count,        model_compute_criterion(model),
        accuracy.min_eigenvalue, accuracy.mean_error, model->whitened.operations};
    for (size_t i = 0; i < sizeof scalars / sizeof *scalars; i++)
      set_doubles(result, 5 + (R_xlen_t)i, scalars + i, 1);
  }
  UNPROTECT(1);
  return result;
}

/* The query points. Optional flags exclude kernel nodes, which restricts the query to some
 * terms. */
static gp_conditional read_rows(const context *ctx, SEXP args, const gp_model *model) {
  const kernel *k = model->problem.kernel;
  const points x = read_points(ctx, args, k->d);
  return (gp_conditional){
      .x = x,
      .kernel = Rf_isNull(field_get(args, "excluded_terms"))
                    ? k
                    : kernel_exclude_terms(ctx, k,
                                           field_get_flags(args, "excluded_terms", k->node_count)),
      .trend = field_get_doubles(args, "basis", x.n * model->problem.p),
      .effects = Rf_isNull(field_get(args, "levels"))
                     ? (effect_rows){0}
                     : read_effect_rows(args, &model->problem.effects, x.n, 0)};
}

static moments new_moments(SEXP result, size_t m, bool sd, bool covariance) {
  return (moments){m, new_doubles(result, 0, m), sd ? new_doubles(result, 1, m) : NULL,
                   covariance ? new_matrix(result, 2, m, m) : NULL};
}

static void predict_component(const context *ctx, SEXP args, SEXP posterior, moments out) {
  const gp_model *model = load_model(ctx, posterior);
  const gp_conditional rows = read_rows(ctx, args, model);
  const double *sums = field_get_optional_doubles(args, "sums", out.m * rows.x.n);
  if (sums ? out.m == 0 || rows.x.n == 0 || out.covariance : rows.x.n != out.m)
    raise_field_error("count");
  if (sums)
    model_predict_sums(ctx, model, rows, sums, out);
  else
    model_predict(ctx, model, rows,
                  field_get_double(field_get(posterior, "solution"), "mean_error"), out);
}

/* The moments of `count` values under the mixture of the `posteriors`: the rows' values, or their
 * weighted `sums`. With `components`, also the means and sds under each posterior. */
SEXP call_gp_predict(const context *ctx, SEXP args) {
  SEXP posteriors = field_get(args, "posteriors");
  const size_t m = field_get_size(args, "count", INT_MAX);
  const size_t component_count = field_get_length(args, "posteriors");
  if (TYPEOF(posteriors) != VECSXP || component_count == 0)
    raise_field_error("posteriors");
  const bool covariance = field_get_flag(args, "covariance");
  const bool components = field_get_flag(args, "components");
  const char *names[] = {"mean", "sd", "covariance", "component_means", "component_sds", ""};
  SEXP result = PROTECT(Rf_mkNamed(VECSXP, names));
  const moments mixture =
      new_moments(result, m, covariance || components || field_get_flag(args, "sd"), covariance);
  double *means = components ? new_matrix(result, 3, m, component_count) : NULL;
  double *sds = components ? new_matrix(result, 4, m, component_count) : NULL;
  for (size_t k = 0; k < component_count; k++) {
    const size_t mark = ctx->mark(ctx);
    const moments component = k == 0 ? mixture : moments_allocate_like(ctx, mixture);
    predict_component(ctx, args, VECTOR_ELT(posteriors, (R_xlen_t)k), component);
    if (components && m > 0) {
      memcpy(means + k * m, component.mean, m * sizeof *means);
      memcpy(sds + k * m, component.sd, m * sizeof *sds);
    }
    if (k > 0)
      mixture_add_component(ctx, mixture, k, component);
    ctx->release(ctx, mark);
  }
  UNPROTECT(1);
  return result;
}

/* The same moments from the `means` and `sds` of the components, `count` values each. */
SEXP call_mixture_moments(const context *ctx, SEXP args) {
  const size_t m = field_get_size(args, "count", INT_MAX), length = field_get_length(args, "means");
  if (m > 0 && (length == 0 || length % m != 0))
    raise_field_error("means");
  const double *means = field_get_doubles(args, "means", length),
               *sds = field_get_doubles(args, "sds", length);
  SEXP result = PROTECT(Rf_mkNamed(VECSXP, (const char *[]){"mean", "sd", ""}));
  const moments mixture = new_moments(result, m, true, false);
  for (size_t i = 0; i < m; i++)
    mixture.mean[i] = means[i], mixture.sd[i] = sds[i];
  for (size_t k = 1; m > 0 && k < length / m; k++)
    mixture_add_component(ctx, mixture, k,
                          (moments){m, (double *)means + k * m, (double *)sds + k * m, NULL});
  UNPROTECT(1);
  return result;
}

static void draw_normals(size_t count, double *out) {
  GetRNGstate();
  for (size_t i = 0; i < count; i++)
    out[i] = norm_rand();
  PutRNGstate();
}

SEXP call_gp_draw(const context *ctx, SEXP args) {
  const gp_model *model = load_model(ctx, field_get(args, "posterior"));
  const gp_conditional rows = read_rows(ctx, args, model);
  const points x = rows.x;
  const size_t draws = field_get_size(args, "draws", INT_MAX);
  SEXP result = PROTECT(allocate_matrix(x.n, draws));
  model_draw(ctx, model, rows, draws, draw_normals, REAL(result));
  UNPROTECT(1);
  return result;
}

SEXP call_gp_weights(const context *ctx, SEXP args) {
  const gp_model *model = load_model(ctx, field_get(args, "posterior"));
  const size_t n = model->problem.x.n, p = model->problem.p;
  const bool diagonal = field_get_flag(args, "diagonal");
  double *columns = ALLOCATE(ctx, double, n *(p + 2));
  model_compute_residual_weights(ctx, model, diagonal, columns);
  SEXP result =
      PROTECT(Rf_mkNamed(VECSXP, (const char *[]){"alpha", "diagonal", "residuals", "noise", ""}));
  set_doubles(result, 0, columns + p * n, n);
  set_doubles(result, 1, columns + (p + 1) * n, diagonal ? n : 0);
  model_compute_residuals(ctx, model, columns + p * n, new_doubles(result, 2, n),
                          new_doubles(result, 3, n));
  UNPROTECT(1);
  return result;
}
