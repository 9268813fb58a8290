# A latent Gaussian model, for the Laplace approximation; see src/gp/latent.h. It is a model of
# R/model.R with known noise, and in addition:
#   sites       `rows`, with the y, weight, offset and site of each; the `trend_prior`; and any
#               `start` for the mode. Their own y and noise are only initial approximations.
#   likelihood  the `family` as C names it, its `dispersion` parameters, its `location_count`, the
#               `tolerance` for the mode, the prior's `trend_sd`, and whether it `is_discrete`
#   dispersion  the model of any dispersion predictor; see R/dispersion.R

build_latent_setup <- function(data, spec) {
  family <- get_response_family(data)
  check_latent_spec(data, spec)
  initial <- family$initialize(data)
  noise <- 1 / mean(rep_len(1 / initial$noise, length(data$y))[(data$weights %||% 1) > 0])
  # The sites and the scales of the parameters come from the initial pseudo-observations.
  has_unit <- any(family$powers != 0)
  pseudo_data <- replace(data, "y", list(initial$link))
  setup <- build_gaussian_setup(pseudo_data, replace(spec, "estimate_noise", TRUE), has_unit)
  setup[c("data", "spec", "noise", "no_residual")] <- list(data, spec, "known", FALSE)
  # Small counts and classes understate the variation of the linear predictor.
  setup$residual_scale <- max(setup$residual_scale, sqrt(min(noise, 1)), na.rm = TRUE)
  setup$family_parameters <- family$parameters(data, setup$residual_scale)
  likelihood <- build_latent_likelihood(setup, family, has_unit)

  scale <- setup$coding$scale
  sites <- setup$model$sites
  sites$relative_noise <- sites$relative_noise *
    if (isTRUE(noise > 0)) noise else setup$residual_scale^2 / 10
  sites$least_squares <- sites$least_squares * (likelihood$location_count == 1)
  # Stacked outputs have no noise parameters of their own.
  sites[c("group", "within_count", "within_squares")] <- list(
    NULL,
    sum(sites$within_count),
    sum(sites$within_squares)
  )
  setup$coding$groups <- NULL
  sites$trend_prior <- compute_trend_prior_precision(sites$basis, likelihood$trend_sd)
  sites$rows <- list(
    y = data$y[setup$sorted] / scale,
    weight = data$weights[setup$sorted],
    offset = if (has_offsets(data)) compute_row_offsets(data)[setup$sorted] / scale,
    site = setup$coding$site[setup$sorted]
  )
  setup$model[c("sites", "likelihood")] <- list(sites, likelihood)
  if (is.null(data$noise_x)) setup else with_dispersion_setup(setup)
}

# `spec$dispersion` fixes the first parameters of the family, or all of them.
build_latent_likelihood <- function(setup, family, has_unit) {
  scale <- setup$coding$scale
  given <- setup$spec$dispersion / scale^family$powers[seq_along(setup$spec$dispersion)]
  likelihood <- new_likelihood(setup$spec, "known", scale, 1)
  if (has_prior(setup)) {
    likelihood$criterion <- new_laplace_inference()$select_criterion()
  }
  trend_sd <- if (family$is_conjugate) {
    Inf
  } else if (has_prior(setup) && !has_unit) {
    5
  } else {
    50
  }
  c(
    likelihood,
    list(
      family = family$native,
      dispersion = unname(replace(
        as.double(setup$family_parameters$unit),
        seq_along(given),
        given
      )),
      location_count = family$count_predictors(setup$data),
      is_discrete = is_discrete_family(family),
      tolerance = 1e-9,
      trend_sd = max(1, setup$residual_scale) * trend_sd
    )
  )
}

check_latent_spec <- function(data, spec) {
  family <- get_response_family(data)
  is_unsupported <- c(
    "`noise_var`" = !is.null(data$noise_var),
    "A formula for `noise_var`" = !is.null(data$noise_x) && is.null(family$dispersion_power),
    "`deriv`" = !is.null(data$orders),
    "An infinite value of `weights`" = any(data$weights == Inf),
    "`method = \"loo\"`" = spec$method == "loo",
    "`solver = \"precise\"`" = is_precise_solver_requested(spec),
    "An `offset`" = family$count_predictors(data) > 1 && has_offsets(data)
  )
  if (any(is_unsupported)) {
    model <- if (family$is_conjugate) {
      "a formula for `noise_var`"
    } else {
      paste("the", family$name, "`family`")
    }
    abort("{names(which(is_unsupported))[1]} cannot be used with {model}.")
  }
}

# The precision that gives the trend this `sd` at a typical site, and for each level of a factor.
# Sites are weighted by their leverage, so the prior does not depend on the trend's parametrisation.
compute_trend_prior_precision <- function(basis, sd) {
  leverage <- if (ncol(basis) > 1) rowSums(qr.Q(qr(basis))^2) else c(basis^2) / sum(basis^2)
  crossprod(basis, leverage * basis) / sd^2
}

build_family_parameter_rows <- function(setup) {
  kind <- setup$family_parameters$kind %||% character()
  limits <- vapply(parameter_kinds[kind], `[[`, numeric(3), "limits", USE.NAMES = FALSE)
  is_free <- seq_along(kind) > length(setup$spec$dispersion)
  unit <- as.double(setup$model$likelihood$dispersion) -
    (!is_free) * get_kind_property(kind, "floor")
  new_parameter_rows(kind, unit, is_free * limits[1, ], is_free * limits[2, ], limits[3, ])
}

# Moves the rows of `model` to the sites of `reduced`. `site_index` has the new site of each old
# one, or NA. The least-squares trend, which with_sites() subtracts, becomes an offset.
with_reassigned_rows <- function(reduced, model, site_index) {
  rows <- model$sites$rows
  offset <- drop(model$sites$basis %*% model$sites$least_squares)[rows$site]
  rows$offset <- if (is.null(rows$offset)) offset else rows$offset + offset
  rows$site <- site_index[rows$site]
  if (anyNA(rows$site) || is.unsorted(rows$site)) {
    rows <- lapply(rows, `[`, order(rows$site, na.last = NA, method = "radix"))
  }
  trend_prior <- compute_trend_prior_precision(reduced$sites$basis, model$likelihood$trend_sd)
  reduced$sites[c("rows", "trend_prior", "site_index")] <- list(rows, trend_prior, site_index)
  reduced
}

# The mode is found more accurately than the parameters. Exact inference ignores both fields.
with_mode_tolerance <- function(model, tolerance, is_coarse = NULL) {
  model$likelihood$tolerance <- tolerance / 3
  model$likelihood$is_coarse <- is_coarse
  model
}

# Starts the Newton iteration of `stage` from the mode of the best of `optima`.
set_warm_start <- function(stage, optima) {
  stage$model$sites$start <- optima[1][[1]]$mode %||% stage$model$sites$start
  stage
}

# The same for the `model` of a new stage, if the previous stage had cells: each site starts from
# the mode of its cell.
transfer_latent_mode <- function(model, search, final) {
  mode <- search$optima[1][[1]]$mode
  if (is.null(mode) || !search$stage$merged) {
    return(model)
  }
  previous <- search$stage$model
  mode <- matrix(mode, count_sites(previous))[previous$sites$site_index, , drop = FALSE]
  sites <- model$sites
  model$sites$start <- if (final) {
    c(mode) + drop(sites$basis %*% sites$least_squares)
  } else {
    c(mode[match(seq_along(sites$y), sites$site_index), ])
  }
  model
}

has_low_explained_deviance <- function(setup, stage, optimum, z_threshold) {
  optimum$explained < 2 * optimum_retention_margin ||
    has_correlated_residuals(setup, stage, optimum, z_threshold)
}

# Tests the lag-1 autocorrelation of the residuals of neighbouring sites. Their products have a
# variance near 1, or less where the responses are certain, which must not count as evidence.
has_correlated_residuals <- function(setup, stage, optimum, z_threshold) {
  sites <- stage$model$sites
  site_order <- (if (stage$final) setup$neighbours) %||%
    order_sites_by_proximity(sites, setup$ranges)
  residuals <- matrix(optimum$residuals, length(sites$y))[site_order, , drop = FALSE]
  products <- rowMeans(residuals[-1, , drop = FALSE] * residuals[-nrow(residuals), , drop = FALSE])
  isTRUE(
    sum(products) > z_threshold * sqrt(max(sum(products^2), length(products) / ncol(residuals)))
  )
}

# The terms of src/family/family.h at `eta`, or their expectations given a `variance`.
evaluate_family_terms <- function(likelihood, y, weights, eta, variance = NULL) {
  rows <- list(y = y, weight = weights, site = seq_along(y))
  .Call(
    C_family_terms,
    list(rows = rows, likelihood = likelihood, eta = c(eta), variance = c(variance))
  )
}
