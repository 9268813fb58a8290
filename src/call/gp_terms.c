/* The terms of the additive solver, as R/solver-additive.R describes them. */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "additive/diagnostics.h"
#include "call/gp.h"

enum { MAX_TERM_WIDTH = 1 << 14 };

static SEXP get_element(SEXP list, const char *name, size_t index) {
  SEXP elements = field_get(list, name);
  if (TYPEOF(elements) != VECSXP)
    raise_field_error(name);
  return VECTOR_ELT(elements, (R_xlen_t)index);
}

static axis read_axis(SEXP list, size_t d) {
  axis a = {.input = field_get_size(list, "input", d - 1),
            .size = field_get_size(list, "size", MAX_TERM_WIDTH)};
  a.knots = field_get_optional_doubles(list, "knots", a.size);
  bool is_valid = a.size >= (a.knots ? SPLINE_ORDER : 1);
  for (size_t j = 1; a.knots && j < a.size; j++)
    is_valid &= a.knots[j] > a.knots[j - 1] && isfinite(a.knots[j] - a.knots[0]);
  if (!is_valid)
    raise_field_error("knots");
  return a;
}

static int read_optional_input(SEXP list, const char *name, size_t d) {
  return Rf_isNull(field_get(list, name)) ? NO_INPUT : (int)field_get_size(list, name, d - 1);
}

static additive_term read_term(SEXP list, const kernel *k, double *coefficient_count) {
  static const char *const centrings[CENTRING_COUNT] = {"none", "term", "axes"};
  additive_term term = {.node = field_get_size(list, "node", k->node_count - 1),
                        .axis_count = field_get_length(list, "axes"),
                        .multiplier_input = read_optional_input(list, "multiplier_input", k->d),
                        .level_input = read_optional_input(list, "level_input", k->d),
                        .level_count = field_get_size(list, "level_count", INT_MAX),
                        .centring = field_get_choice(list, "centring", centrings, CENTRING_COUNT)};
  if (term.axis_count == 0 || term.axis_count > MAX_AXES || term.level_count == 0 ||
      (term.level_count > 1 && term.level_input == NO_INPUT) || k->custom_count > 0)
    raise_field_error("axes");
  double width = 1;
  for (size_t j = 0; j < term.axis_count; j++) {
    term.axes[j] = read_axis(get_element(list, "axes", j), k->d);
    width *= (double)term.axes[j].size;
  }
  *coefficient_count += width * (double)term.level_count;
  if (width > MAX_TERM_WIDTH || *coefficient_count > INT_MAX)
    raise_field_error("axes");
  return term;
}

void read_additive_terms(const context *ctx, SEXP solver, gp_problem *problem) {
  problem->term_count = field_get_length(solver, "terms");
  additive_term *terms = ALLOCATE(ctx, additive_term, problem->term_count);
  size_t gradient_size = 0;
  double coefficient_count = 0;
  for (size_t t = 0; t < problem->term_count; t++) {
    terms[t] = read_term(get_element(solver, "terms", t), problem->kernel, &coefficient_count);
    gradient_size += problem->kernel->nodes[terms[t].node].gradient_size;
  }
  if (problem->term_count > 0 && gradient_size != kernel_get_gradient_size(problem->kernel))
    raise_field_error("terms");
  problem->terms = terms;
}

/* The features' `means` and `variances`, with one column per level, and their `covariance` if the
 * term has no levels. `first` indexes its first feature. */
static void set_term_posterior(SEXP result, const additive_layout *layout,
                               const additive_term *term, feature_posterior posterior,
                               size_t first) {
  const size_t rank = term->rank, step = term->is_local ? layout->local.rank : rank;
  copy_rows(rank, term->level_count, posterior.means + first, step, NULL,
            new_matrix(result, 0, rank, term->level_count));
  copy_rows(rank, term->level_count, posterior.variances + first, step, NULL,
            new_matrix(result, 1, rank, term->level_count));
  const size_t order = layout->global.rank, offset = first - layout_count_local_features(layout);
  if (term->level_count == 1)
    copy_rows(rank, rank, posterior.covariance + offset * (order + 1), order, NULL,
              new_matrix(result, 2, rank, rank));
}

static void set_term_errors(const context *ctx, SEXP result, const additive_layout *layout,
                            const additive_term *term, const double *alpha) {
  double *omitted = new_doubles(result, 3, term->axis_count);
  double *scores = new_matrix(result, 4, RESOLUTION_COUNT, term->axis_count);
  memset(scores, 0, RESOLUTION_COUNT * term->axis_count * sizeof *scores);
  for (size_t j = 0; j < term->axis_count; j++) {
    const axis *a = term->axes + j;
    omitted[j] = a->knots ? additive_compute_omitted_edf(ctx, term, a) : 0;
    if (a->knots && alpha)
      additive_compute_residual_scores(ctx, layout, term, a, alpha, scores + j * RESOLUTION_COUNT);
  }
}

/* One list per term of the kernel, and then per grouping; see additive/diagnostics.h. */
SEXP call_additive_terms(const context *ctx, SEXP args) {
  const gp_model *model = load_model(ctx, field_get(args, "posterior"));
  if (model->solver != solver_find_by_name("additive"))
    raise_field_error("solver");
  const additive_layout *layout = ((const additive_system *)model->state)->layout;
  const size_t n = model->problem.x.n, p = model->problem.p;
  double *alpha = NULL;
  if (field_get_flag(args, "scores")) {
    alpha = ALLOCATE(ctx, double, n *(p + 1));
    model_compute_residual_weights(ctx, model, false, alpha);
    alpha += n * p;
  }
  const feature_posterior posterior = additive_compute_feature_posterior(
      ctx, model->state, model->trend_correction, model->trend_factor, model->variance);
  const char *names[] = {"means", "variances", "covariance", "omitted_edf", "scores", ""};
  SEXP result = PROTECT(Rf_allocVector(VECSXP, (R_xlen_t)layout->all.count));
  size_t first = 0;
  EACH_TERM (term, layout->all) {
    SEXP entry = SET_VECTOR_ELT(result, (R_xlen_t)term->index, Rf_mkNamed(VECSXP, names));
    first = term == layout->global.terms ? layout_count_local_features(layout) : first;
    set_term_posterior(entry, layout, term, posterior, first);
    set_term_errors(ctx, entry, layout, term, alpha);
    first += term->rank * term_count_blocks(term);
  }
  UNPROTECT(1);
  return result;
}
