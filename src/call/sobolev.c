#include "call/sobolev.h"

#include "sobolev/density.h"
#include "sobolev/shape.h"

static spline_space read_space(SEXP spline) {
  const size_t count = max_size(field_get_length(spline, "breaks"), 2);
  return (spline_space){field_get_size(spline, "degree", MAX_DEGREE), count - 1,
                        field_get_doubles(spline, "breaks", count)};
}

static shape_problem read_shape_problem(const context *ctx, SEXP args) {
  const spline_space space = read_space(args);
  const size_t n = max_size(field_get_length(args, "t"), 1), width = space.degree + 1;
  const size_t p = field_get_length(args, "polynomials") / width,
               shapes = field_get_length(args, "shapes") / 3;
  const double *constraints = field_get_doubles(args, "shapes", 3 * shapes);
  for (size_t i = 0; i < shapes; i++)
    if (!(constraints[3 * i] >= 0 && constraints[3 * i] <= (double)space.degree))
      raise_field_error("shapes");
  return (shape_problem){.space = space,
                         .order = field_get_size(args, "order", space.degree),
                         .n = n,
                         .p = p,
                         .t = field_get_doubles(args, "t", n),
                         .y = field_get_doubles(args, "y", n),
                         .variances = field_get_doubles(args, "variances", n),
                         .covariance = field_get_optional_doubles(args, "covariance", n * n),
                         .polynomials = field_get_doubles(args, "polynomials", p * width),
                         .covariates = field_get_optional_doubles(args, "covariates", p * n),
                         .shapes = shape_build_inequalities(ctx, &space, shapes, constraints),
                         .interior_point =
                             field_get_doubles(args, "inside", space.intervals + space.degree),
                         .tolerance = field_get_double(args, "tolerance")};
}

SEXP call_fit_shapes(const context *ctx, SEXP args) {
  const shape_problem problem = read_shape_problem(ctx, field_get(args, "problem"));
  const size_t count = max_size(field_get_length(args, "levels"), 1);
  const size_t unknowns = problem.space.intervals + problem.space.degree + problem.p;
  const bool is_loo = !Rf_isNull(field_get(args, "site"));
  if (is_loo && problem.covariance)
    raise_field_error("site");
  const shape_variants variants = {
      .count = count,
      .penalty_weights = field_get_doubles(args, "levels", count),
      .noise = field_get_optional_doubles(args, "noise", unknowns * count),
      .site = is_loo ? field_get_ints(args, "site", count, 0, (int)problem.n - 1) : NULL,
      .site_y = is_loo ? field_get_doubles(args, "site_y", count) : NULL,
      .site_variance = is_loo ? field_get_doubles(args, "site_variance", count) : NULL};
  SEXP result = PROTECT(Rf_mkNamed(VECSXP, (const char *[]){"coefficients", "measures", ""}));
  fit_shapes(ctx, &problem, &variants, new_matrix(result, 0, unknowns, count),
             variants.noise || is_loo ? NULL : new_matrix(result, 1, count, MEASURE_COUNT));
  UNPROTECT(1);
  return result;
}

/* One column of values for each column of coefficients. */
SEXP call_spline_values(const context *ctx, SEXP args) {
  SEXP spline = field_get(args, "spline");
  const spline_space space = read_space(spline);
  const size_t n = field_get_length(args, "t"), size = space.intervals + space.degree;
  const size_t count = max_size(field_get_length(spline, "coefficients") / size, 1);
  const double *coefficients = field_get_doubles(spline, "coefficients", size * count);
  const double *t = field_get_doubles(args, "t", n);
  const int *orders = field_get_ints(args, "orders", n, 0, MAX_DEGREE);
  SEXP values = PROTECT(allocate_matrix(n, count));
  for (size_t i = 0; i < n; i++) {
    spline_evaluate(&space, count, coefficients, t[i], (size_t)orders[i], REAL(values) + i, n);
    if (i % (1 + 1048576 / count) == 0)
      ctx->poll();
  }
  UNPROTECT(1);
  return values;
}

SEXP call_partial_moments(const context *ctx, SEXP args) {
  const spline_space space = read_space(args);
  const size_t n = field_get_length(args, "t"), size = space.intervals + space.degree;
  const size_t rows = field_get_flag(args, "gradient") ? 1 + size : 1;
  const log_density density = {space, field_get_doubles(args, "coefficients", size),
                               field_get_double(args, "origin"), field_get_double(args, "rate")};
  SEXP result = PROTECT(Rf_mkNamed(VECSXP, (const char *[]){"mass", "moment", ""}));
  density_integrate_moments(ctx, &density, field_get_flag(args, "from_above"), n,
                            field_get_doubles(args, "t", n), rows, new_matrix(result, 0, rows, n),
                            new_matrix(result, 1, rows, n));
  UNPROTECT(1);
  return result;
}
