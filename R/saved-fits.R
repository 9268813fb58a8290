# Fits are saved as plain lists with a `format` number. Every method calls
# validate_and_migrate_fit(), which converts an earlier format to the current one.

gp_format <- 3L

validate_and_migrate_fit <- function(fit, arg = "object") {
  if (!inherits(fit, "rkhs_gp") || !is.list(fit)) {
    abort("`{arg}` must be a fit from `gp_fit()`, not {describe_value(fit)}.")
  }
  fields <- unclass(fit) # `$` on a classed list first looks for a method
  if (!identical(fields$format, gp_format)) {
    fit <- with_error_context(migrate_fit(fit), format_code(arg), " is damaged")
    fields <- unclass(fit)
  }
  predictor <- unclass((fields$parts[[1]] %||% fields)$predictors[[1]])
  posterior <- predictor$posterior
  solver_name <- posterior$solver$name
  variance <- posterior$likelihood$variance
  scalars <- list(fields$variance, variance, fields$solver, predictor$coding$scale, solver_name)
  is_valid <- all(lengths(scalars) == 1) && !anyNA(scalars) && any(solver_name == names(solvers))
  if (!identical(fields$format, gp_format) || !is_valid) {
    abort("`{arg}` is damaged, or was saved by a later version of rkhs.")
  }
  fit
}

migrate_fit <- function(fit) {
  if (identical(fit$format, 1L)) {
    fit <- migrate_format_1_fit(fit)
  }
  if (identical(fit$format, 2L)) migrate_format_2_fit(fit) else fit
}
