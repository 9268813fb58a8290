#' Methods for Gaussian-process fits
#'
#' The usual accessors, with the meaning that they have for [lm()].
#'
#' `which = "kernel"` gives the estimated parameters of the kernel, the variance, and the noise
#' or the family.
#' `2.period` and `weight[2]` belong to the kernel's second term, and `2.1.lengthscale` to the first
#' factor of that term. `print()` and `summary()` list them by term and input, with their units.
#'
#' Their covariance is the inverse Hessian of the criterion that was optimised, with any priors. It
#' is `NA` for an estimate at a limit. Their intervals are symmetric in the logarithm or, for
#' weights that add up to 1, in the logit.
#'
#' `vcov()` of the trend is conditional on those parameters. Its tests and intervals allow for their
#' uncertainty by Satterthwaite's degrees of freedom, for every model. With `method = "reml"` they
#' are those of [lm()] and [aov()] in a balanced design. `"ml"` underestimates variances when rows
#' or groups are few. Degrees of freedom above 1,000 are lower bounds. An aliased coefficient is
#' `NA`.
#'
#' If a formula for `noise_var` has factors, `summary()` and `tidy()` give the noise variance of
#' each combination of their levels, at the medians of its other variables. For a `family`, they
#' give the dispersion relative to its mean.
#'
#' `logLik()` is the restricted log-likelihood for `method = "reml"`, and the full one otherwise. It
#' is infinite if the trend alone fits the data exactly.
#'
#' @param object,x,formula A fit from [gp_fit()].
#' @param type String, as for [glm()]. `"quantile"` residuals are the normal scores of the fitted
#'   distribution, and for counts and classes lie at a random place in its jump.
#' @param which String: the trend's coefficients, or the other parameters.
#' @param parm Names or positions of parameters; by default all.
#' @param level,conf.level Number between 0 and 1.
#' @param conf.int Logical: add intervals?
#' @param exponentiate Logical: exponentiate the trend's estimates and limits, to give odds or rate
#'   ratios? Standard errors and tests stay on the scale of the link.
#' @param parametric Logical: `FALSE` gives the tests of the terms; see [gp_additive].
#' @param data,newdata Data frames to add columns to: that of the fit, or new rows. New rows get
#'   `.resid` if they have the response.
#' @param se_fit Logical: add the column `.se.fit`?
#' @param interval String, as in [predict.rkhs_gp()]; adds `.lower` and `.upper`.
#' @param digits Whole number of significant digits.
#' @param ... Passed to [predict.rkhs_gp()] by `augment()`; otherwise not used.
#' @return What the generic does. `sigma()` is the noise sd, one per derivative order; for a
#'   family, its scale or coefficient of variation if it has one, and else 1. `tidy()`,
#'   `glance()` and `augment()` return data frames with one row per parameter, fit and observation.
#'   `tidy()` has the t `statistic`, its `df` and `p.value` for the trend's coefficients.
#' @seealso [anova.rkhs_gp()], [rkhs_neighbours]
#' @examples
#' fit <- gp_fit(dist ~ speed, cars, trend = ~speed)
#' summary(fit)
#' confint(fit, which = "kernel")
#' AIC(fit)
#' head(augment(fit, se_fit = TRUE))
#' @name gp_methods
NULL

check_which <- function(which) check_choice(which, "which", c("trend", "kernel"))


# The table of tabulate_parameters() for all predictors of a fit.
tabulate_fit_parameters <- function(fit) {
  tabulate_part <- \(part) {
    bind_parameter_tables(lapply(get_estimated_predictors(part), tabulate_parameters))
  }
  bind_parameter_tables(lapply(get_named_parts(fit), tabulate_part))
}

bind_parameter_tables <- function(tables) {
  table <- do.call(Map, c(list(c), unname(tables)))
  names(table$value) <- join_names(lapply(tables, \(table) names(table$value)))
  table
}

#' @rdname gp_methods
#' @export
coef.rkhs_gp <- function(object, which = c("trend", "kernel"), ...) {
  fit <- validate_and_migrate_fit(object)
  if (check_which(which) == "kernel") {
    tabulate_fit_parameters(fit)$value
  } else {
    compute_trend_coefficients(fit)
  }
}

#' @rdname gp_methods
#' @export
vcov.rkhs_gp <- function(object, which = c("trend", "kernel"), ...) {
  fit <- validate_and_migrate_fit(object)
  if (check_which(which) == "kernel") {
    table <- tabulate_fit_parameters(fit)
    return(compute_parameter_covariance(table, compute_part_covariances(fit)))
  }
  covariance <- compute_trend_covariance(fit) + 0 * tcrossprod(c(compute_trend_coefficients(fit)))
  `dimnames<-`(covariance, rep(list(make_coefficient_names(fit)), 2))
}

# In the units of the `table` of tabulate_fit_parameters(), from the parts' log `covariances`.
compute_parameter_covariance <- function(table, covariances) {
  derivatives <- ifelse(table$floor > -Inf, table$value - table$floor, 1)
  build_block_diagonal(covariances, as.character(names(table$value))) * tcrossprod(derivatives)
}

#' @rdname gp_methods
#' @export
confint.rkhs_gp <- function(object, parm = NULL, level = 0.95, which = c("trend", "kernel"), ...) {
  table <- tabulate_estimates(validate_and_migrate_fit(object), level, check_which(which))[[1]]
  limits <- as.matrix(table[c("conf.low", "conf.high")])
  dimnames(limits) <- list(table$term, paste(signif(50 * (1 + c(-level, level)), 4), "%"))
  if (is.numeric(parm) || (is.logical(parm) && anyNA(parm))) {
    check_numbers(parm, "parm", -nrow(limits), nrow(limits), whole = TRUE)
  }
  with_error_context(limits[parm %||% seq_len(nrow(limits)), , drop = FALSE], "Cannot use `parm`")
}

#' @rdname gp_methods
#' @export
fitted.rkhs_gp <- function(object, ...) {
  fit <- validate_and_migrate_fit(object)
  label_rows(compute_fitted_values(fit), fit$data)
}

#' @rdname gp_methods
#' @export
residuals.rkhs_gp <- function(
  object,
  type = c("response", "working", "pearson", "deviance", "quantile"),
  ...
) {
  fit <- validate_and_migrate_fit(object)
  type <- check_choice(type, "type", c("response", "working", "pearson", "deviance", "quantile"))
  label_rows(compute_residuals(fit, type), fit$data)
}

#' @rdname gp_methods
#' @export
weights.rkhs_gp <- function(object, ...) {
  weights <- validate_and_migrate_fit(object)$data$weights
  if (!is.null(weights)) napredict(object$na.action, weights)
}

#' @rdname gp_methods
#' @export
logLik.rkhs_gp <- function(object, ...) {
  fit <- validate_and_migrate_fit(object)
  total <- Reduce(`+`, lapply(get_parts(fit), compute_log_likelihood))
  n <- sum(count_observed_outputs(fit$data))
  structure(
    total[["value"]] + compute_loadings_log_likelihood(fit),
    df = total[["df"]] + fit$loadings$df %||% 0,
    nall = as.integer(n),
    nobs = as.integer(n - total[["integrated"]]),
    class = "logLik"
  )
}

#' @rdname gp_methods
#' @export
nobs.rkhs_gp <- function(object, ...) count_observations(validate_and_migrate_fit(object)$data)

#' @rdname gp_methods
#' @export
sigma.rkhs_gp <- function(object, ...) {
  fit <- validate_and_migrate_fit(object)
  get_response_family(fit$data)$compute_sigma(fit)
}

#' @rdname gp_methods
#' @export
family.rkhs_gp <- function(object, ...) {
  get_response_family(validate_and_migrate_fit(object)$data)$as_stats_family()
}

#' @rdname gp_methods
#' @export
formula.rkhs_gp <- function(x, ...) {
  x$data$reader$formula %||% abort("This fit was made from `x` and `y`, so it has no formula.")
}

#' @rdname gp_methods
#' @export
terms.rkhs_gp <- function(x, ...) {
  data <- validate_and_migrate_fit(x, "x")$data
  if (!is.null(data$reader)) {
    return(data$reader$terms)
  }
  names <- lapply(names(build_model_frame(take_rows(data, 1))), as.name)
  inputs <- names[1 + seq_along(data$inputs$names)]
  terms(as.formula(call("~", names[[1]], add_terms(inputs)), globalenv()))
}

#' @rdname gp_methods
#' @export
model.frame.rkhs_gp <- function(formula, ...) {
  fit <- validate_and_migrate_fit(formula, "formula")
  structure(build_model_frame(fit$data), terms = terms(fit), na.action = fit$na.action)
}
