#' Sobolev regression with shape constraints
#'
#' Penalised least squares in a Sobolev space (Pešta and Hlávka 2017), a form of smoothing spline
#' (Wahba 1990). Minimises \eqn{(y - g)' \Sigma^{-1} (y - g)/n + \chi \|f\|^2} over \eqn{g =
#' \mathrm{trend} + f}, where \eqn{\|f\|^2} is the squared norm of [kernel_sobolev()] and \eqn{\chi}
#' is the smoothing parameter. The solution is the posterior mean of a Gaussian process with noise
#' covariance \eqn{n \chi \Sigma}, so the result has all the methods of [gp_fit()]. There are no
#' knots to choose.
#'
#' @section Order selection:
#' By default `order` is selected by restricted maximum likelihood (REML) from those of 1, 2 and 3
#' that `shape` permits. It is 3 unless a lower order increases the log-likelihood by 2, as is
#' typical for functions with a discontinuous derivative and for inputs that need a log transform.
#' With `chi` or `norm_bound`, whose scale depends on the order, the default is 3.
#'
#' @section Shape constraints:
#' Constraints hold on the whole domain, not only at the observations. Monotone (isotonic)
#' regression needs an `order` of at least 2, and convex or concave regression at least 3. They
#' apply to the function of the input, including any polynomial in the input that `trend` contains.
#' Covariates, factors and offsets enter as unconstrained additive terms.
#'
#' If the unconstrained fit satisfies the constraints, it is the estimate. Otherwise \eqn{\chi} and
#' the order are selected for the constrained fit. The score is 0.8 times generalised
#' cross-validation (GCV; Craven and Wahba 1979) plus 0.2 times REML, or GCV only with `criterion =
#' "gcv"`. `edf`, `sigma()`, `logLik()` and [gp_loo()] also refer to the constrained fit.
#'
#' Posterior draws are samples from an undersmoothed unconstrained posterior, each projected onto
#' the constraint set. Standard errors and intervals are Monte Carlo estimates from 400 such draws
#' with a fixed seed. The interval limits of a monotone fit are monotone.
#'
#' The field `shape_test` is an F test of the constraints against the unconstrained fit. A `p.value`
#' below 0.01 gives a warning.
#'
#' @section Extrapolation:
#' With the default `domain`, the fit is extrapolated linearly, or as a constant if its order is 1,
#' and the standard error increases with the distance from the data. The extrapolated mean and draws
#' satisfy the constraints.
#'
#' @section Accuracy and cost:
#' With one input, time is linear in \eqn{n} and the error is about `1e-10` for any \eqn{\chi}.
#' Several inputs, or `noise_cov`, use the other [gp_solvers]. If a constraint is active, an
#' interior-point method solves a quadratic programme over splines whose knot spacing is much
#' smaller than the smoother's bandwidth. The solution is within about `1e-4 * sd(y)` of the exact
#' minimiser, and satisfies the constraints up to rounding error. Leave-one-out cross-validation
#' refits the model for each of up to 500 observations. With more, it refits for those of highest
#' leverage and applies a leverage correction to the other residuals.
#'
#' @inheritParams gp_fit
#' @inheritParams kernel_sobolev
#' @param order Integer from 1 to 8: the order of the Sobolev space. `NULL` selects it.
#' @param chi Nonnegative number: the smoothing parameter. `NULL` selects it by `criterion`.
#' @param norm_bound Positive number: an upper bound on \eqn{\|f\|^2}, instead of `chi`.
#' @param shape Any of the strings `"increasing"`, `"decreasing"`, `"convex"`, `"concave"` and
#'   `"nonnegative"`. Requires a single input.
#' @param domain Two numbers, or a matrix with one such row per input; by default the range of `x`.
#'   If `domain` is specified, predictions outside it are `NA`, with a warning.
#' @param trend One-sided formula, as in [gp_fit()]; it is not penalised. With the default, the fit
#'   is equivariant to shifts of `y`. `~0` is the estimator of Pešta and Hlávka.
#' @param weights Nonnegative numbers: the diagonal of \eqn{\Sigma^{-1}}.
#' @param noise_cov The matrix \eqn{\Sigma}, instead of `weights`. It need only be known up to a
#'   scale factor.
#' @param criterion String: restricted maximum likelihood, or generalised cross-validation.
#' @param formula,data,subset,na.action As in [lm()].
#' @param object A result of `sobolev_fit()`.
#' @param which String: as in [gp_methods], or `"representer"` for the \eqn{c_i} in \eqn{f = \sum_i
#'   c_i K(x_i, \cdot)}. These do not exist if a constraint is active.
#' @return An object of classes `rkhs_sobolev` and `rkhs_gp`, with the additional fields `chi`,
#'   `norm2` (\eqn{\|f\|^2}), `edf` (the effective degrees of freedom: the trace of the smoother
#'   matrix) and, if `shape` is specified, `shape_test`. The order is `kernel$order`.
#' @references
#' Pešta, M. and Hlávka, Z. (2017). Shape constrained regression in Sobolev spaces with application
#' to option pricing. In *Analytical Methods in Statistics*. Springer.
#'
#' Craven, P. and Wahba, G. (1979). Smoothing noisy data with spline functions. *Numerische
#' Mathematik*, 31, 377-403.
#'
#' Wahba, G. (1990). *Spline Models for Observational Data*. SIAM.
#' @seealso [sobolev_representer()], [state_price_density()], `vignette("sobolev-regression")`
#' @examples
#' fit <- sobolev_fit(dist ~ speed, cars, shape = c("increasing", "convex"))
#' fit
#' plot(fit)
#' predict(fit, data.frame(speed = 10), deriv = 1, interval = "confidence")
#' @export
sobolev_fit <- function(x, ...) UseMethod("sobolev_fit")

#' @rdname sobolev_fit
#' @export
sobolev_fit.default <- function(
  x,
  y,
  order = NULL,
  chi = NULL,
  norm_bound = NULL,
  shape = NULL,
  domain = NULL,
  trend = ~1,
  weights = NULL,
  noise_cov = NULL,
  criterion = c("reml", "gcv"),
  na.action = getOption("na.action"),
  ...
) {
  check_no_dots(...)
  if (missing(x) || missing(y)) {
    abort("`sobolev_fit()` needs `x` and `y`, or a formula.")
  }
  settings <- new_sobolev_settings(order, chi, norm_bound, shape, domain, criterion)
  row_arguments <- combine_noise_arguments(list(weights = weights), noise_cov)
  data <- read_matrix_data(x, y, trend, row_arguments, na.action)
  fit_sobolev(data, settings, normalize_call(match.call(), "sobolev_fit"))
}

#' @rdname sobolev_fit
#' @export
sobolev_fit.formula <- function(
  formula,
  data = NULL,
  order = NULL,
  chi = NULL,
  norm_bound = NULL,
  shape = NULL,
  domain = NULL,
  trend = ~1,
  weights = NULL,
  noise_cov = NULL,
  criterion = c("reml", "gcv"),
  ...,
  subset = NULL,
  na.action = getOption("na.action")
) {
  check_no_dots(...)
  settings <- new_sobolev_settings(order, chi, norm_bound, shape, domain, criterion)
  row_arguments <- evaluate_arguments_in_data(c("weights", "subset"), data)

  row_arguments <- combine_noise_arguments(row_arguments, noise_cov)
  data <- read_formula_data(formula, data, trend, row_arguments, na.action)
  if (!is.null(data$groupings %||% data$formula_terms)) {
    term <- if (is.null(data$groupings)) "smooth term" else "random effect"
    abort("`formula` has a {term}, which `sobolev_fit()` does not support; use `gp_fit()`.")
  }
  fit_sobolev(data, settings, normalize_call(match.call(), "sobolev_fit"))
}

combine_noise_arguments <- function(row_arguments, noise_cov) {
  if (!is.null(row_arguments$weights) && !is.null(noise_cov)) {
    abort("Give `weights` or `noise_cov`, not both.")
  }
  c(row_arguments, list(noise_cov = noise_cov))
}

# `orders` lists the candidate orders. It is NULL if `order` is specified, or `chi` or `norm_bound`,
# whose scale depends on the order.
new_sobolev_settings <- function(order, chi, norm_bound, shape, domain, criterion) {
  kernel <- kernel_sobolev(order %||% 3, domain)
  if (!is.null(chi) && !is.null(norm_bound)) {
    abort("Give `chi` or `norm_bound`, not both.")
  }
  shape <- check_shape(shape, kernel$order)
  list(
    kernel = kernel,
    orders = if (is.null(c(order, chi, norm_bound))) c(3, 2, 1),
    chi = check_optional_number(chi, "chi", 0, 1e100),
    norm_bound = check_optional_number(norm_bound, "norm_bound", 0, open = TRUE),
    shape = shape,
    criterion = check_choice(criterion, "criterion", c("reml", "gcv"))
  )
}

fit_sobolev <- function(data, settings, call) {
  if (length(settings$shape) && ncol(data$x) > 1) {
    abort("`shape` requires exactly one input, not {ncol(data$x)}.")
  }
  data <- if (is_chi_estimated(settings)) mark_copies(data) else data
  setup <- build_gp_setup(data, new_gp_spec(settings$kernel, NULL, NULL, "reml", "auto", list()))
  choice <- choose_smoother(setup, settings)
  predictor <- if (length(settings$shape)) {
    new_shaped_predictor(choice, settings)
  } else {
    new_sobolev_predictor(choice$setup, choice$smoother, settings)
  }
  new_fit(list(predictor), call, "rkhs_sobolev")
}

new_sobolev_predictor <- function(setup, smoother, settings) {
  is_estimated <- is_chi_estimated(settings)
  estimate <- list(
    model = compute_smoother_posterior(setup, smoother),
    values = setup$model$kernel$parameters$value,
    converged = TRUE,
    limits = if (is_estimated && !is.null(smoother$limit)) c(chi = smoother$limit) else character(),
    count = 1 + is_estimated
  )
  predictor <- new_predictor(setup, estimate)
  predictor$chi <- settings$chi %||% (smoother$noise_ratio / compute_noise_ratio_per_chi(setup))
  replace(predictor, c("norm2", "edf", "settings"), list(smoother$norm2, smoother$edf, settings))
}

new_shaped_predictor <- function(choice, settings) {
  setup <- choice$setup
  smoother <- choice$smoother
  unconstrained <- choice$unconstrained %||%
    if (setup$no_residual) smoother else approximate_best_smoothers(list(setup), "reml")[[1]]
  programme <- choice$programme %||% build_shape_problem(setup, settings$shape)
  solve_with <- \(smoother) solve_constrained_fit(setup, programme, smoother, unconstrained)
  constrained <- solve_with(smoother)
  if (constrained$active && !is.null(settings$norm_bound)) {
    compute_norm2 <- \(ratio) solve_with(replace(smoother, "noise_ratio", ratio))$norm2
    ratio <- find_ratio_at_norm_bound(smoother$model, settings$norm_bound, compute_norm2)
    smoother <- evaluate_smoother(setup, smoother$model, ratio)
    constrained <- solve_with(smoother)
  }
  if (constrained$active) {
    smoother$model$sites$within_squares <- smoother$model$sites$within_squares + constrained$excess
    smoother$model$likelihood$profiled <- FALSE
    smoother$model$likelihood$variance <- constrained$noise / smoother$noise_ratio
    setup$no_residual <- setup$no_residual && constrained$excess < 1e-12
  }
  predictor <- new_sobolev_predictor(setup, smoother, settings)
  if (constrained$active || !is_strictly_feasible_fit(predictor, constrained$spline)) {
    constrained_fields <- c("spline", "edf", "norm2", "converged")
    predictor[constrained_fields] <- constrained[constrained_fields]
    class(predictor) <- c("rkhs_shaped", class(predictor))
  }
  predictor$programme <- with_coarse_knots(programme, smoother)
  predictor$shape_test <- constrained$test
  for (warning_text in format_shape_warnings(predictor)) {
    warn("{warning_text}")
  }
  `class<-`(predictor, c("rkhs_projected", class(predictor)))
}

format_shape_warnings <- function(predictor) {
  c(
    if (is_shape_rejected(predictor)) describe_shape_rejection(predictor),
    if (!predictor$converged) "The quadratic programme for `shape` did not converge."
  )
}

is_shape_rejected <- function(predictor) isTRUE(predictor$shape_test$p.value < 0.01)

describe_shape_rejection <- function(predictor) {
  p_value <- format.pval(predictor$shape_test$p.value, 2)
  shape <- format_list(predictor$settings$shape)
  format_message("The data contradict the `shape`, {shape} (p-value {p_value}).")
}

is_chi_estimated <- function(settings) is.null(settings$chi) && is.null(settings$norm_bound)

# noise_ratio = n chi / mean_weight.
compute_noise_ratio_per_chi <- function(setup) {
  site <- setup$coding$site
  (if (anyNA(site)) sum(!is.na(site)) else length(site)) / setup$coding$mean_weight
}

#' @rdname sobolev_fit
#' @export
coef.rkhs_sobolev <- function(object, which = c("trend", "kernel", "representer"), ...) {
  object <- validate_and_migrate_fit(object)
  which <- check_choice(which, "which", c("trend", "kernel", "representer"))
  if (which != "representer") {
    return(coef.rkhs_gp(object, which))
  }
  compute_representer_weights(get_predictor(object))
}

compute_representer_weights <- function(predictor) UseMethod("compute_representer_weights")

#' @export
compute_representer_weights.rkhs_shaped <- function(predictor) {
  abort(
    "`which = \"representer\"` is undefined when a `shape` constraint is active: ",
    "the fit is not a linear combination of the representers at the observations."
  )
}

# A replicate's coefficient is its weighted fraction of the site's coefficient, plus a term in its
# deviation from the site mean.
#' @export
compute_representer_weights.default <- function(predictor) {
  data <- predictor$data
  posterior <- predictor$posterior
  site <- predictor$coding$site
  scale <- predictor$coding$scale
  weights <- data$weights %||% 1
  site_term <- (compute_site_weights(posterior)$alpha * posterior$sites$relative_noise)[site]
  deviation <- (data$y - compute_row_offsets(data)) / scale - posterior$sites$y[site]
  precisions <- weights / predictor$coding$mean_weight
  values <- scale * precisions * (site_term + deviation / posterior$likelihood$noise_ratio)
  setNames(replace(values, is.na(site), 0), data$row_names)
}

# If `refit` is FALSE, the order and the amount of smoothing are fixed. A default domain is
# recomputed from `data`.
#' @export
refit_to_rows.rkhs_sobolev <- function(fit, data, refit, added = NULL) {
  if (!is.null(added) && !is.null(data$noise_cov)) {
    abort("Cannot append rows to a fit with `noise_cov`; call `sobolev_fit()` on all the data.")
  }
  if (!is.null(added) && (!is.null(data$orders) || any(data$weights == Inf))) {
    abort("A Sobolev fit does not support derivative observations or noise-free observations.")
  }
  predictor <- get_predictor(fit)
  settings <- predictor$settings
  if (!refit) {
    kernel <- fit$kernel
    if (can_extrapolate(predictor)) {
      kernel["domain"] <- list(NULL)
    }
    settings$kernel <- set_default_domains(kernel, data$x, data$inputs)
    # The norm's highest-derivative term scales as the domain width to the power 2 order - 1.
    width_ratio <- prod((fit$kernel$domain %*% c(-1, 1)) / (settings$kernel$domain %*% c(-1, 1)))
    row_ratio <- nobs(fit) / count_observations(data)
    settings$chi <- fit$chi * row_ratio * width_ratio^(2 * kernel$order - 1)
    settings[c("orders", "norm_bound")] <- list(NULL)
  }
  refitted <- fit_sobolev(data, settings, fit$call)
  refitted$predictors[[1]]$settings <- predictor$settings
  refitted
}

# Unless chi was selected by REML, the noise and process variances are multiples of one estimate.
#' @export
compute_log_parameter_covariance.rkhs_sobolev <- function(fit) {
  predictor <- get_predictor(fit)
  settings <- predictor$settings
  if (is_chi_estimated(settings) && settings$criterion == "reml") {
    return(NextMethod())
  }
  matrix(2 / predictor$posterior$solution$count, 2, 2)
}

#' @export
print_header.rkhs_sobolev <- function(x, digits) {
  predictor <- get_predictor(x)
  settings <- predictor$settings
  format_numbers <- \(values) toString(signif(values, digits))
  chi_source <- if (!is.null(settings$chi)) {
    "given"
  } else if (is.null(settings$norm_bound)) {
    is_constrained <- !is.null(predictor$spline) && !is.null(predictor$programme)
    paste("by", format_list(unique(c(if (is_constrained) "GCV", toupper(settings$criterion)))))
  } else {
    "from norm_bound"
  }
  shapes <- format_list(settings$shape)
  shape_note <- if (is.null(predictor$spline)) {
    "(holds without constraint)"
  } else if (!is.null(x$shape_test)) {
    format_message("(p-value {format.pval(x$shape_test$p.value, 2)} against the unconstrained fit)")
  }
  intervals <- apply(x$kernel$domain, 1, \(bounds) toString(signif(bounds, digits + 3)))
  rows <- format_counted_noun(nobs(x), "row")
  print_message("Sobolev regression of order {x$kernel$order} for {x$data$response}: {rows}")
  print_fields(c(
    Domain = paste0("[", intervals, "]", collapse = " x "),
    Shape = if (length(settings$shape)) paste(c(shapes, shape_note), collapse = " "),
    Smoothing = format_message(
      "chi {format_numbers(x$chi)} ({chi_source}); {format_numbers(x$edf)} degrees of freedom; ",
      "squared norm {format_numbers(x$norm2)}"
    ),
    Noise = paste("sd", format_numbers(sigma(x))),
    Solver = describe_solver(predictor)
  ))
}

#' @export
get_model_advice.rkhs_sobolev <- function(fit) {
  list(other_models = "For a `kernel`, `family` or `noise_var`, turn to `gp_fit()`.")
}
