/* Routines for latent Gaussian models, in the layout of R/latent-model.R. */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/parallel.h"
#include "call/gp.h"
#include "gp/laplace.h"
#include "gp/variational.h"

static int get_max_index(size_t count) { return (int)min_size(count, INT_MAX); }

static responses read_responses(const context *ctx, SEXP rows, SEXP likelihood, size_t site_count) {
  const response_family *family = family_find_by_name(field_get_string(likelihood, "family"));
  const size_t count = field_get_length(rows, "y");
  const size_t parameter_count = field_get_length(likelihood, "dispersion");
  if (!family || parameter_count < family->min_parameter_count || parameter_count + 2 > MAX_CLASSES)
    raise_field_error("family");
  const size_t location_count =
      family->is_softmax ? field_get_size(likelihood, "location_count", MAX_CLASSES) : 1;
  if (family->is_softmax && location_count < 2)
    raise_field_error("location_count");
  const int *site = field_get_ints(rows, "site", count, 1, get_max_index(site_count));
  for (size_t i = 1; i < count; i++)
    if (site[i] < site[i - 1])
      raise_field_error("site");
  const double *parameters = field_get_doubles(likelihood, "dispersion", parameter_count);
  return (responses){.family = family,
                     .parameters = copy_doubles(ctx, parameter_count, parameters),
                     .parameter_count = parameter_count,
                     .count = count,
                     .location_count = location_count,
                     .site_count = site_count,
                     .y = field_get_doubles(rows, "y", count),
                     .weight = field_get_optional_doubles(rows, "weight", count),
                     .offset = field_get_optional_doubles(rows, "offset", count),
                     .site = site};
}

static gp_model *read_predictor(const context *ctx, SEXP list) {
  gp_model *model = read_model(ctx, list);
  if (!model->solver->open || !model->trend_prior || model->problem.group_count != 1)
    raise_field_error("rows");
  return model;
}

/* Overwrites `out` with the field, unless that is absent. */
static void copy_optional_field(SEXP list, const char *name, size_t length, double *out) {
  const double *values = field_get_optional_doubles(list, name, length);
  if (values)
    memcpy(out, values, length * sizeof *out);
}

latent *read_latent_model(const context *ctx, SEXP list) {
  SEXP sites = field_get(list, "sites"), likelihood = field_get(list, "likelihood");
  SEXP row_list = field_get(sites, "rows"), dispersion = field_get(list, "dispersion");
  if (Rf_isNull(row_list))
    return NULL;
  gp_model *models[MAX_CLASSES + 1] = {read_predictor(ctx, list)};
  responses rows = read_responses(ctx, row_list, likelihood, models[0]->problem.x.n);
  for (size_t k = 1; k < rows.location_count; k++)
    models[k] = read_predictor(ctx, list);
  if (!Rf_isNull(dispersion)) {
    models[rows.location_count] = read_predictor(ctx, dispersion);
    rows.dispersion_site_count = models[rows.location_count]->problem.x.n;
    rows.dispersion_site = field_get_ints(row_list, "dispersion_site", rows.count, 1,
                                          get_max_index(rows.dispersion_site_count));
  }
  latent *self = latent_create(ctx, models, rows);
  copy_optional_field(sites, "start", self->n, self->start);
  self->tolerance = field_get_double(likelihood, "tolerance");
  self->is_coarse = !Rf_isNull(field_get(likelihood, "is_coarse"));
  return self;
}

enum {
  STATUS,
  Y,
  NOISE,
  BOUND,
  MODE,
  CRITERION,
  DEVIANCE,
  TREND_LOG_DETERMINANT,
  TREND_CORRECTION
};

static latent *open_working_data(const context *ctx, SEXP args, SEXP *result) {
  latent *self = read_latent_model(ctx, field_get(args, "model"));
  if (!self)
    raise_field_error("rows");
  *result = Rf_mkNamed(VECSXP, (const char *[]){"status", "y", "relative_noise", "bound", "mode",
                                                "criterion", "deviance", "trend_log_determinant",
                                                "change", ""});
  return self;
}

static void store_working_data(const latent *self, status outcome, SEXP result) {
  SET_VECTOR_ELT(result, STATUS, get_status_name(outcome));
  set_doubles(result, Y, self->z, self->n);
  set_doubles(result, NOISE, self->noise, self->n);
}

/* Each predictor's trend correction, and the part of the criterion from integrating the trends. */
static void store_trends(const latent *self, SEXP result) {
  SEXP corrections = SET_VECTOR_ELT(result, TREND_CORRECTION,
                                    Rf_allocVector(VECSXP, (R_xlen_t)self->predictor_count));
  double log_determinant = 0;
  for (size_t k = 0; k < self->predictor_count; k++) {
    const latent_predictor *predictor = self->predictors + k;
    log_determinant += predictor->determinant_weight *
                       (predictor_compute_log_determinant(predictor, predictor_is_reml(predictor)) -
                        predictor_compute_log_determinant(predictor, false));
    double *correction = new_doubles(corrections, (R_xlen_t)k, predictor->p);
    for (size_t j = 0; j < predictor->p; j++)
      correction[j] = -predictor->z_coefficients[j];
  }
  set_doubles(result, TREND_LOG_DETERMINANT, &log_determinant, 1);
}

/* The working data at the mode with the trend correction or, if variational_is_needed(), those of
 * the variational correction. */
SEXP call_gp_working_data(const context *ctx, SEXP args) {
  SEXP result;
  latent *self = open_working_data(ctx, args, &result);
  PROTECT(result);
  const context spinning = with_spinning_threads(ctx);
  status outcome = laplace_find_mode(&spinning, self);
  if (outcome == STATUS_OK && self->predictor_count > 1 && field_get_double(args, "refresh") > 0) {
    laplace_set_warm_start(self);
    outcome = laplace_find_mode(&spinning, self);
  }
  if (outcome == STATUS_OK) {
    set_doubles(result, MODE, self->mean, self->n);
    *new_doubles(result, CRITERION, 1) = self->criterion - self->penalty;
    *new_doubles(result, DEVIANCE, 1) = self->deviance;
    store_trends(self, result);
    latent_compute_marginals(&spinning, self, true);
    if (!self->rows.dispersion_site &&
        variational_is_needed(&spinning, self, field_get_double(args, "correction_threshold"))) {
      const double bound = variational_maximize_elbo(&spinning, self, FINE_STEP_TOLERANCE);
      set_doubles(result, BOUND, &bound, 1);
      SET_VECTOR_ELT(result, TREND_CORRECTION, R_NilValue);
    }
  }
  store_working_data(self, outcome, result);
  UNPROTECT(1);
  return result;
}

/* The variational working data, starting from the `working` data for other parameters. */
SEXP call_gp_corrected_data(const context *ctx, SEXP args) {
  SEXP result;
  latent *self = open_working_data(ctx, args, &result);
  PROTECT(result);
  const context spinning = with_spinning_threads(ctx);
  copy_optional_field(field_get(args, "working"), "y", self->n, self->z);
  copy_optional_field(field_get(args, "working"), "relative_noise", self->n, self->noise);
  const status outcome = latent_solve(&spinning, self, true, true);
  const double bound = outcome == STATUS_OK
                           ? variational_maximize_elbo(&spinning, self, COARSE_STEP_TOLERANCE)
                           : INFINITY;
  set_doubles(result, BOUND, &bound, 1);
  store_working_data(self, outcome, result);
  UNPROTECT(1);
  return result;
}

/* The terms at `eta` or, given a `variance`, their expectations. Each row is a site. */
SEXP call_family_terms(const context *ctx, SEXP args) {
  SEXP row_list = field_get(args, "rows");
  const responses rows =
      read_responses(ctx, row_list, field_get(args, "likelihood"), field_get_length(row_list, "y"));
  const size_t n = responses_count_sites(&rows);
  const site_terms terms = new_site_terms(ctx, &rows);
  const double *eta = field_get_doubles(args, "eta", n), *zeros = allocate_zeros(ctx, n);
  const double *variance = field_get_optional_doubles(args, "variance", n);
  if (variance)
    responses_average_terms(ctx, &rows, eta, variance, &terms);
  else
    responses_sum_terms(ctx, &rows, eta, zeros, zeros, &terms);
  const char *names[] = {"value", "score", "curvature", "slope", "excess", ""};
  SEXP result = PROTECT(Rf_mkNamed(VECSXP, names));
  for (family_term t = 0; t < TERM_COUPLING; t++)
    set_doubles(result, t, terms.by_term[t], n);
  UNPROTECT(1);
  return result;
}
