# Adds rows to a fit or removes them, at fixed or re-estimated parameters.

# The fit to `data`: a subset of its rows, or all of them followed by the rows `added`. Unless
# `refit` is TRUE, the parameters stay as they are.
refit_to_rows <- function(fit, data, refit, added = NULL) UseMethod("refit_to_rows")

#' @export
refit_to_rows.default <- function(fit, data, refit, added = NULL) {
  if (refit || has_zero_variance(fit)) {
    spec <- fit$spec
    if (is.null(added) && !is.null(spec$kernel)) {
      spec$kernel <- set_default_domains(spec$kernel, fit$data$x, data$inputs)
    }
    return((get_response_family(data)$fit %||% fit_gp)(data, spec, fit$call))
  }
  if (!is.null(fit$parts)) {
    return(refit_parts(fit, data))
  }
  refitted <- new_fit(select_inference(data)$refit(fit, data, added), fit$call)
  kept <- setdiff(names(fit), c(names(refitted), "noise_floor", "floor_kind"))
  replace(refitted, kept, fit[kept])
}

refit_exact_predictor <- function(fit, data, added) {
  predictor <- refitted <- get_predictor(fit)
  if (is.null(added)) {
    refitted$noise_var <- data$noise_var %||% predictor$noise_var
    noise <- compute_row_noise(refitted, c(data, is_training = TRUE), floor = 0)
    refitted <- refit_with_known_noise(predictor, data, noise)
  } else if (length(added$y) > 0) {
    check_in_domain(predictor$posterior$kernel, added$x, "newdata")
    refitted <- (if (can_append_rows(predictor, added)) append_rows(predictor, added)) %||%
      refit_with_known_noise(
        predictor,
        data,
        c(compute_training_noise(predictor), added$noise),
        added$new_groups
      )
  }
  refitted[c("data", "noise_var")] <- list(data, data$noise_var %||% refitted$noise_var)
  components <- transfer_hyperparameter_mixture(list(predictor), refitted$posterior)
  with_mixtures(list(refitted), components)
}

can_append_rows <- function(predictor, added) {
  get_solver(predictor$posterior)$supports_append &&
    !needs_solver_reselection(predictor, count_sites(predictor$posterior) + length(added$y)) &&
    is.null(predictor$data$inputs$sphere %||% predictor$data$groupings) &&
    identical(added$inputs, predictor$data$inputs) &&
    is_appendable_noise(predictor, added)
}

# FALSE for a new noise group, a row of zero weight, or a noise-free replicate that the jitter would
# mask.
is_appendable_noise <- function(predictor, added) {
  has_masked_replicate <- predictor$posterior$solver$jitter > 0 &&
    any(added$noise == 0) &&
    has_duplicate_site(predictor$posterior$sites, added)
  !anyNA(get_row_noise_groups(predictor, added)) &&
    all(is.finite(added$noise)) &&
    !has_masked_replicate
}

# If the number of sites more than doubles, a new fit costs little more and may select a faster
# solver.
needs_solver_reselection <- function(predictor, n) {
  is_auto_solver(predictor$spec) &&
    (n > max(1000, 2 * count_sites(predictor$posterior)) ||
      !can_use_dense_solver(n, max_dense_sites_without_estimation))
}

has_duplicate_site <- function(sites, added) {
  any(added$x[, 1] %in% sites$x[, 1] | duplicated(added$x[, 1])) &&
    anyDuplicated(rbind(sites$x, added$x)) > 0
}

# Extends the Cholesky factorisation. NULL if the result has a tiny eigenvalue, which means that the
# precision must be selected again or that noise-free replicates must be merged.
append_rows <- function(predictor, added) {
  previous <- predictor$posterior
  n <- count_sites(previous)
  extended_model <- replace(previous, "sites", list(append_sites(predictor, added)))
  check_solver_memory(extended_model, estimating = TRUE)
  posterior <- factorize_model(extended_model, previous)
  if (!is_factorized(posterior)) {
    return(NULL)
  }
  is_ill_conditioned <- posterior$solution$min_eigenvalue < compute_rounding_jitter(n) ||
    (!is_double_precision_sufficient(posterior) && is_double_precision_sufficient(previous))
  if (posterior$solver$jitter == 0 && is_ill_conditioned) {
    return(NULL)
  }
  predictor$posterior <- posterior
  predictor$coding$site <- c(predictor$coding$site, n + seq_along(added$y))
  predictor
}

append_sites <- function(predictor, added) {
  sites <- predictor$posterior$sites
  group <- get_row_noise_groups(predictor, added)
  noise_floor <- if (identical(predictor$floor_kind, "rounding")) {
    sites$relative_noise[match(group - 1L, sites$group %||% 0)]
  } else {
    0
  }
  relative_noise <- added$noise /
    (predictor$variance * predictor$posterior$likelihood$noise_ratio[group])
  trend <- compute_trend_basis(predictor$data, added)
  sites$relative_noise <- c(sites$relative_noise, noise_floor + relative_noise)
  sites$x <- rbind(sites$x, added$x)
  if (!is.null(sites$orders)) {
    sites$orders <- rbind(sites$orders, get_derivative_orders(added))
    sites$group <- c(sites$group, group - 1L)
  }
  sites$basis <- rbind(sites$basis, trend$basis %*% predictor$coding$transform)
  sites$y <- c(sites$y, (added$y - trend$offset) / predictor$coding$scale)
  sites
}

# A spec with the kernel and variance fixed at the fit's estimates, and no noise estimation.
build_fixed_parameter_spec <- function(predictor) {
  spec <- predictor$spec
  spec$skip_dense <- get_solver(predictor$posterior)$is_linear
  # With known noise "auto" could select high precision, which it never does for estimated noise.
  if (spec$estimate_noise) {
    spec$control$budget <- 0
  }
  spec[c("kernel", "variance")] <- list(predictor$kernel %||% spec$kernel, predictor$variance)
  spec$effects <- predictor$posterior$likelihood$effects
  replace(spec, c("estimate_noise", "chooses_kernel"), FALSE)
}

# The predictor with all parameters and each row's `noise` fixed. `new_groups` has the noise
# variances of any derivative orders that are not in `predictor`.
refit_with_known_noise <- function(predictor, data, noise, new_groups = NULL) {
  spec <- build_fixed_parameter_spec(predictor)
  data$noise_var <- noise
  data$weights <- NULL
  refitted <- get_predictor(estimate_model(data, spec)$fit)
  if (predictor$spec$estimate_noise) {
    known_keys <- c(get_fitted_group_keys(predictor), names(new_groups))
    index <- match(get_fitted_group_keys(refitted), known_keys)
    noise_var <- c(predictor$noise_var, new_groups)[index]
    predictor$noise_var <- setNames(noise_var, refitted$coding$groups)
  } else {
    predictor[c("noise_floor", "floor_kind")] <- refitted[c("noise_floor", "floor_kind")]
  }
  updated_fields <- c("solver", "coding", "posterior")
  replace(predictor, updated_fields, refitted[updated_fields])
}
