# The Gaussian likelihood in the user's units: its parameters, its value and the noise variance of a
# row. src/gp/likelihood.c computes it.

# The objective of each `method`: a criterion of src/gp/likelihood.h, with or without the priors.
# With them, the inference method selects the criterion.
estimation_methods <- list(
  bayes = list(criterion = NULL, prior = TRUE, label = "posterior mode"),
  ml = list(criterion = "ml", prior = FALSE, label = "maximum likelihood"),
  reml = list(criterion = "reml", prior = FALSE, label = "REML"),
  loo = list(criterion = "loo", prior = FALSE, label = "leave-one-out")
)

# Tests of covariates, groups and smooth terms need the trend integrated out. A lone intercept is
# confounded with the process's longest scales, and integrating it out predicts less well.
select_gaussian_criterion <- function(data, sites) {
  if (ncol(sites$basis) > 1 || length(c(data$groupings, data$formula_terms))) "reml" else "ml"
}

classify_noise <- function(spec, relative_noise) {
  if (spec$estimate_noise) {
    "estimated"
  } else if (any(relative_noise > 0 & relative_noise < Inf, na.rm = TRUE)) {
    "known"
  } else {
    "none"
  }
}

new_likelihood <- function(spec, noise, scale, group_count) {
  variance <- if (is.null(spec$variance)) 1 else spec$variance / scale / scale
  list(
    criterion = estimation_methods[[spec$method]]$criterion,
    profiled = is.null(spec$variance) && noise != "known",
    variance = variance,
    noise_ratio = rep(1 / variance, group_count)
  )
}

compute_exact_log_likelihood <- function(predictors) {
  posterior <- predictors[[1]]$posterior
  criterion <- get_model_criterion(posterior)
  count <- posterior$solution$count
  if (posterior$likelihood$criterion == "reml" && !is_reml_fit(predictors[[1]])) {
    # The restricted criterion exceeds the full one by the log determinant of the trend's precision.
    pivots <- diag(get_trend_factor(posterior))
    criterion <- criterion - sum(log(pivots^2 / posterior$likelihood$variance))
    count <- count + length(pivots)
  }
  -criterion / 2 - count * log(sqrt(2 * pi) * predictors[[1]]$coding$scale)
}

# For a fit without parts: the log-likelihood `value`, its degrees of freedom `df`, and the number
# of trend coefficients that it has `integrated` out.
compute_log_likelihood <- function(fit) {
  predictors <- get_predictors(fit)
  first <- predictors[[1]]
  transform <- first$coding$transform
  link_count <- ncol(fit$loadings$weights) %||% 1
  value <- if (has_zero_variance(fit)) {
    Inf
  } else {
    get_inference(first$posterior)$compute_log_likelihood(predictors)
  }
  if (is_reml_fit(fit)) {
    value <- value +
      link_count * c(determinant(transform[rowSums(transform != 0) > 0, , drop = FALSE])$modulus)
  }
  count <- link_count * ncol(transform)
  df <- count + first$estimate$count + get_dispersion_predictor(fit)$extra_df %||% 0
  c(value = value, df = df, integrated = count * is_reml_fit(fit))
}

is_reml_fit <- function(fit) fit$spec$method == "reml"

# The documented fields on the noise of a Gaussian predictor with this process `variance`.
describe_gaussian_noise <- function(setup, estimate, posterior, variance) {
  noise <- variance * posterior$likelihood$noise_ratio
  prior_variances <- compute_prior_variances(posterior$kernel, posterior$sites)
  noise_floor <- variance * posterior$solver$jitter * prior_variances
  if (setup$noise == "none") {
    noise_floor <- noise_floor + noise * posterior$sites$relative_noise[1]
  }
  list(
    noise_var = setup$data$noise_var %||%
      setNames((noise + noise_floor) * setup$coding$mean_weight, setup$coding$groups),
    noise_floor = if (setup$spec$estimate_noise) 0 else noise_floor[1],
    floor_kind = estimate$floor_kind
  )
}

# The noise variance of each of `rows`, in the user's units.
compute_row_noise <- function(
  fit,
  rows,
  noise_var = NULL,
  weights = NULL,
  floor = fit$noise_floor %||% 0
) {
  row_count <- nrow(rows$x)
  is_training <- isTRUE(rows$is_training)
  noise_var <- check_per_row(noise_var, "noise_var", row_count)
  weights <- check_per_row(weights, "weights", row_count) %||% if (is_training) rows$weights
  if (is.null(noise_var)) {
    weights <- weights %||% get_common_value(fit$data$weights, "weights")
    noise_var <- if (fit$spec$estimate_noise) {
      get_estimated_noise(fit, rows)
    } else if (is_training) {
      fit$noise_var
    } else {
      get_common_value(fit$noise_var, "noise_var")
    }
  }
  rep_len(noise_var / (weights %||% 1) + floor, row_count)
}

get_training_rows <- function(fit) c(fit$data, is_training = TRUE)

compute_training_noise <- function(fit) compute_row_noise(fit, get_training_rows(fit), floor = 0)

get_common_value <- function(values, arg) {
  if (is_nonconstant(values)) {
    abort("The fit's `{arg}` varies by row, so supply `{arg}` for the new rows too.")
  }
  values[1]
}

get_estimated_noise <- function(predictor, rows) {
  noise_var <- unname(predictor$noise_var[get_row_noise_groups(predictor, rows)])
  if (anyNA(noise_var)) {
    abort("The fit has no noise estimate for this `deriv`; supply `noise_var`.")
  }
  noise_var
}

# The index of each row's noise group in the fit, or NA; a scalar if there is only one group.
get_row_noise_groups <- function(predictor, rows) {
  if (is.null(rows$orders) && is.null(predictor$coding$groups)) {
    return(1L)
  }
  rows <- list(x = rows$x, orders = get_derivative_orders(rows))
  match(get_noise_group_keys(predictor$data$inputs, rows), get_fitted_group_keys(predictor))
}

get_fitted_group_keys <- function(predictor) {
  predictor$coding$groups %||% paste(integer(ncol(predictor$data$x)), collapse = ",")
}

make_noise_names <- function(groups) {
  if (is.null(groups)) "noise_var" else paste0("noise_var[", groups, "]")
}
