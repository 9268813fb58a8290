# Selects the arithmetic precision and the noise floor of a fit; see ?gp_fit. Each
# compute_*_posterior() function takes an `estimate` and returns it with its model factorised, and
# with `floor_kind` set if it has a noise floor.

compute_exact_posterior <- function(setup, estimate) {
  model <- estimate$model
  if (setup$no_residual) {
    return(with_model(estimate, build_trend_only_posterior(model, setup)))
  }
  solver <- get_solver(model)
  noise_ratio <- min(model$likelihood$noise_ratio) * mean(model$sites$relative_noise)
  estimate$model <- with_jitter(with_solver(model, setup, solver, noise_ratio), model$solver$jitter)
  result <- if (is_precise_solver_requested(setup$spec)) {
    require_precise_posterior(setup, estimate)
  } else if (setup$noise == "estimated" || has_groupings(model)) {
    with_model(estimate, factorize_with_jitter(estimate$model, setup))
  } else {
    solver$compute_posterior(setup, estimate)
  }
  result$model <- get_solver(result$model)$refine(setup, result$model)
  check_interpolates(setup, result$model)
  result
}

with_model <- function(estimate, model, floor_kind = NULL) {
  replace(estimate, c("model", "floor_kind"), list(model, floor_kind))
}

with_jitter <- function(model, jitter) {
  model$solver$jitter <- jitter
  model
}

compute_dense_posterior <- function(setup, estimate) {
  check_solver_memory(estimate$model, estimating = FALSE)
  unjittered <- factorize_model(with_jitter(estimate$model, 0))
  if (is_double_precision_sufficient(unjittered)) {
    return(with_model(estimate, unjittered))
  }
  min_eigenvalue <- unjittered$solution$min_eigenvalue %||% 0
  # If so, the estimates depend on the jitter.
  is_singular <- min_eigenvalue < 10 * estimate$model$solver$jitter
  # A floor of at most 1e-8 of the variance has no effect if all eigenvalues are larger.
  rounded_estimate <- if (min_eigenvalue < 1e-8) estimate_with_rounding_noise(setup, estimate)
  refine <- is_singular || !is.null(rounded_estimate)
  try_precise_posterior(setup, rounded_estimate %||% estimate, refine) %||%
    rounded_estimate %||%
    if (is_singular) {
      compute_jittered_posterior(setup, estimate)
    } else {
      with_model(estimate, unjittered)
    }
}

compute_jittered_posterior <- function(setup, estimate) {
  with_model(estimate, factorize_with_jitter(estimate$model, setup), "doubles")
}

# For a solver that is accurate in double precision, and so uses the precise solver's noise floor.
compute_roundoff_floor_posterior <- function(setup, estimate) {
  model <- with_jitter(estimate$model, min(estimate$model$solver$jitter, squared_roundoff_jitter))
  if (setup$noise == "known") {
    return(with_model(estimate, factorize_with_jitter(model, setup)))
  }
  rounded_estimate <- estimate_with_rounding_noise(setup, estimate)
  if (!is.null(rounded_estimate)) {
    return(rounded_estimate)
  }
  posterior <- factorize_model(with_noise_floor(model, setup))
  if (!is_factorized(posterior)) {
    abort_invalid_kernel_matrix()
  }
  with_model(estimate, posterior, "last bit")
}

compute_approximate_posterior <- function(setup, estimate) {
  model <- estimate$model
  if (compute_min_noise_ratio(model) > 10 * model$solver$jitter) {
    return(with_model(estimate, factorize_with_jitter(with_jitter(model, 0), setup)))
  }
  rounded_estimate <- estimate_with_rounding_noise(setup, estimate)
  try_precise_posterior(setup, rounded_estimate %||% estimate, refine = TRUE) %||%
    rounded_estimate %||%
    compute_jittered_posterior(setup, estimate)
}

compute_min_noise_ratio <- function(model) {
  min(model$sites$relative_noise) * min(model$likelihood$noise_ratio)
}

# The posterior variance between sites is about the smallest eigenvalue, and has a rounding error
# of sqrt(n) * epsilon.
is_double_precision_sufficient <- function(model) {
  is_factorized(model) &&
    model$solution$min_eigenvalue > 1e7 * sqrt(count_sites(model)) * .Machine$double.eps &&
    (model$solution$mean_error < 1e-12 || compute_min_noise_ratio(model) > 1e-7)
}

# The maximum noise floor, as a variance in the model's units.
compute_max_noise_floor <- function(setup) (1e-4 * setup$residual_scale)^2

# A raised noise floor must increase the log-likelihood by 20. The increase is hundreds for data
# rounded to six digits, and under 1 for exact data.
has_rounding_evidence <- function(raised_model, exact_model) {
  raised_model$solution$criterion < exact_model$solution$criterion - 40
}

# ulp(y)^2 for each site, from the largest value of its derivative order.
compute_rounding_variances <- function(sites) {
  magnitude <- abs(sites$y)
  group <- sites$group
  magnitude[] <- if (is.null(group)) max(magnitude) else ave(magnitude, group, FUN = max)
  2^(2 * (floor(log2(pmax(magnitude, 1e-100))) - 52))
}

# The model with the noise floor of src/gp/noise_floor.h. If `raised`, the floor is estimated, up to
# compute_max_noise_floor().
with_noise_floor <- function(model, setup, raised = FALSE) {
  relative_noise <- pmax(setup$model$sites$relative_noise, compute_rounding_variances(model$sites))
  model$sites$relative_noise <- relative_noise
  model$likelihood$floor <- list(
    free_variance = is.null(setup$spec$variance),
    max_multiplier = if (raised) compute_max_noise_floor(setup) / relative_noise[1] else 1
  )
  model
}

# The double-precision estimate with a raised noise floor if the data appear rounded; else NULL.
estimate_with_rounding_noise <- function(setup, estimate) {
  if (setup$noise != "none") {
    return(NULL)
  }
  estimate_with_noise <- function(relative_noise, noise) {
    setup$model$sites$relative_noise <- relative_noise
    setup$model$likelihood$profiled <- setup$model$likelihood$profiled && noise == "estimated"
    raised_estimate <- estimate_parameters(replace(setup, "noise", noise))
    with_model(raised_estimate, factorize_with_jitter(raised_estimate$model, setup), "rounding")
  }
  rounding_noise <- compute_rounding_variances(setup$model$sites)
  raised_estimate <- estimate_with_noise(rounding_noise / rounding_noise[1], "estimated")
  likelihood <- raised_estimate$model$likelihood
  if (likelihood$noise_ratio[1] * likelihood$variance > compute_max_noise_floor(setup)) {
    max_noise <- rounding_noise / rounding_noise[1] * compute_max_noise_floor(setup)
    raised_estimate <- estimate_with_noise(max_noise, "known")
  }
  if (has_rounding_evidence(raised_estimate$model, factorize_with_jitter(estimate$model, setup))) {
    is_noise <- names(raised_estimate$limits) %in% make_noise_names(setup$coding$groups)
    replace(raised_estimate, "limits", list(raised_estimate$limits[!is_noise]))
  }
}

# A finite-rank kernel cannot interpolate arbitrary data, nor can a very smooth one at any noise
# floor.
check_interpolates <- function(setup, posterior) {
  if (setup$noise != "none" || !get_solver(posterior)$needs_interpolation_check) {
    return(invisible())
  }
  sites <- posterior$sites
  max_residual <- max(abs(compute_site_weights(posterior)$residuals)[(sites$group %||% 0) == 0])
  if (max_residual <= 100 * sqrt(compute_max_noise_floor(setup)) + 1e-14 * max(abs(sites$y))) {
    return(invisible())
  }
  problem <- paste(
    "The kernel cannot interpolate these data: the maximum absolute residual is",
    signif(max_residual * setup$coding$scale, 3)
  )
  if (has_finite_rank(setup$kernel)) {
    abort(
      "{problem}, because `kernel` has finite rank. Let `noise_var` be estimated, or add another ",
      "kernel."
    )
  }
  warn(
    "{problem}, which the intervals account for. Let `noise_var` be estimated, or use a rougher ",
    "kernel."
  )
}
