# From observations and a specification to a fit; see R/fit.R for the result.

fit_gp <- function(data, spec, call) get_response_layout(data)$fit(mark_copies(data), spec, call)

fit_one_response <- function(data, spec, call) {
  estimated <- estimate_model(data, spec, call)
  if (isTRUE(spec$is_intermediate)) estimated$fit else finalize_fit(estimated)
}

# Returns the `fit` with its `setup` and `estimate`. The fit may be an intermediate result, so
# warnings and hyperparameter averaging are left to finalize_fit().
estimate_model <- function(data, spec, call = NULL) {
  if (!has_process(data)) {
    spec <- drop_kernel_from_spec(spec)
  }
  estimated <- select_inference(data)$search(data, get_response_family(data)$restrict_spec(spec))
  repeat {
    setup <- estimated$setup
    estimate <- get_inference(setup$model)$compute_posterior(setup, estimated$estimate)
    refined <- get_solver(estimate$model)$refine_setup(setup, estimate)
    if (is.null(refined)) {
      break
    }

    estimated <- list(setup = refined, estimate = estimate_parameters(refined))
  }
  fit <- new_fit(build_predictors(setup, estimate), call)
  fit$candidates <- estimate$choice$candidates
  list(fit = fit, setup = setup, estimate = estimate)
}

# The `estimate` of the parameters, and the `setup` with any chosen kernel.
search_parameters <- function(data, spec) {
  is_choosing <- isTRUE(spec$chooses_kernel)
  if (is_choosing) {
    spec$kernel <- build_candidate_kernel(default_candidate)
  }
  setup <- build_gp_setup(data, spec)
  estimate <- estimate_parameters(replace(setup, "is_choosing", is_choosing))
  if (!is.null(estimate$choice)) {
    setup <- with_kernel(setup, estimate$choice$kernel)
  }
  list(setup = setup, estimate = estimate)
}

finalize_fit <- function(estimated) {
  warn_about_estimate(estimated$setup, estimated$estimate)
  fit <- estimated$fit
  components <- build_hyperparameter_mixture(estimated$setup, estimated$estimate)
  fit$predictors <- with_mixtures(fit$predictors, components)
  fit$widening <- fit$predictors[[1]]$widening <- compute_sd_inflation(fit)
  fit
}

warn_about_estimate <- function(setup, estimate) {
  for (name in find_constant_inputs(setup)) {
    warn("The input `{name}` is constant, so its length-scale cannot be estimated.")
  }
  if (!estimate$converged) {
    warn("Hyperparameter optimisation did not converge; see `maxit` in `control`.")
  }
  if (!is.null(estimate$boundary_warning)) {
    warn("{estimate$boundary_warning}")
  }
}

find_constant_inputs <- function(setup) {
  if (count_sites(setup$model) > 1 && any(setup$ranges == 0)) {
    parameters <- setup$model$kernel$parameters
    estimated_columns <- unlist(parameters$columns[is.na(parameters$value)])
    na.omit(setup$data$inputs$names[intersect(which(setup$ranges == 0), estimated_columns)])
  }
}

# One predictor for each posterior. All but a dispersion predictor have the model's own setup.
build_predictors <- function(setup, estimate) {
  posteriors <- estimate$posteriors %||% list(estimate$model)
  count <- get_response_family(setup$data)$count_predictors(setup$data)
  predictors <- lapply(seq_len(count), function(k) {
    predictor <- new_predictor(setup, estimate, posteriors[[k]])
    predictor$class_index <- if (count > 1) k
    predictor
  })
  select_inference(setup$data)$complete_predictors(predictors, setup, estimate)
}

new_predictor <- function(setup, estimate, posterior = estimate$model) {
  data <- setup$data
  parameters <- posterior$kernel$parameters
  variance <- posterior$likelihood$variance * setup$coding$scale * setup$coding$scale
  predictor <- list(
    kernel = if (has_process(data)) {
      set_kernel_estimates(setup$kernel, parameters, estimate$values, data$inputs)
    },
    variance = setup$spec$variance %||% variance,
    solver = get_solver(posterior)$label,
    converged = estimate$converged,
    limits = estimate$limits,
    spec = setup$spec,
    data = data,
    coding = setup$coding,
    estimate = list(
      values = estimate$values,
      free = which(is.na(parameters$value)),
      count = estimate$count,
      solver = estimate$solver,
      information = estimate$information,
      dispersion = names(setup$family_parameters$unit),
      dispersion_kinds = setup$family_parameters$kind
    ),
    posterior = posterior
  )
  predictor$random <- if (has_groupings(posterior)) {
    build_named_covariances(data, posterior$likelihood$effects, variance)
  }
  noise <- select_inference(data)$describe_noise(setup, estimate, posterior, variance)
  structure(c(predictor, noise), class = "rkhs_predictor")
}
