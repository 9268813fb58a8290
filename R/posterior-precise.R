# The posterior of the precise solver, from a double-precision estimate.

is_precise_solver_requested <- function(spec) {
  !is_auto_solver(spec) && !solvers[[spec$solver]]$supports_estimation
}

require_precise_posterior <- function(setup, estimate) {
  n <- count_sites(setup$model)
  # The numerical rank of a smooth kernel is not known in advance, and seldom exceeds 1,000.
  rank <- if (has_finite_smoothness(setup$kernel)) n else min(n, 1000)
  check_memory(12 * n * rank, "The precise solver", "Use `solver = \"auto\"`.")
  estimate <- estimate_with_rounding_noise(setup, estimate) %||% estimate
  compute_precise_posterior(setup, estimate, refine = TRUE) %||%
    abort("The precise solver cannot evaluate this kernel here; use `solver = \"dense\"`.")
}

# NULL if the user specified another solver, or if the cost exceeds `control$budget`.
try_precise_posterior <- function(setup, estimate, refine) {
  n <- count_sites(setup$model)
  # A kernel of finite smoothness has full rank, so its cost is known beforehand.
  exceeds_budget <- has_finite_smoothness(setup$kernel) &&
    n^3 / 6 + 500 * n^2 > setup$spec$control$budget
  if (is_auto_solver(setup$spec) && is_compiled(setup$kernel) && !exceeds_budget) {
    compute_precise_posterior(setup, estimate, refine) %||%
      try_precise_posterior_from_subsample(setup, estimate)
  }
}

# With more sites, the jitter biases the length-scales further down, which raises the rank. So the
# estimate from a subsample may be both within budget and of higher likelihood.
try_precise_posterior_from_subsample <- function(setup, estimate) {
  subsample_size <- 300
  if (count_sites(setup$model) <= subsample_size || !anyNA(setup$model$kernel$values)) {
    return(NULL)
  }
  site_order <- order_sites_by_proximity(setup$model$sites, setup$ranges)
  subsample_setup <- setup
  subsample_setup$model <- subsample_sites(setup$model, site_order, subsample_size)
  result <- compute_precise_posterior(setup, estimate_parameters(subsample_setup), refine = FALSE)
  compute_double_criterion <- function() {
    factorize_with_jitter(estimate$model, setup)$solution$criterion
  }
  if (!is.null(result) && result$model$solution$criterion < compute_double_criterion()) result
}

# The setup's model for the precise solver, with its parameters unset.
build_precise_model <- function(setup, raised = FALSE) {
  model <- with_solver(setup$model, setup, solvers$precise)
  if (setup$noise == "estimated") model else with_noise_floor(model, setup, raised)
}

# NULL if the solver fails or is over its budget.
compute_precise_posterior <- function(setup, estimate, refine) {
  exact_estimate <- factorize_precise_estimate(setup, estimate, raised = FALSE, refine)
  if (is.null(exact_estimate) || setup$noise != "none") {
    return(exact_estimate)
  }
  raised_estimate <- factorize_precise_estimate(setup, estimate, raised = TRUE, refine = FALSE)
  if (
    is.null(raised_estimate) || !has_rounding_evidence(raised_estimate$model, exact_estimate$model)
  ) {
    return(replace(exact_estimate, "floor_kind", "last bit"))
  }
  raised_estimate <- factorize_precise_estimate(setup, estimate, raised = TRUE, refine)
  replace(raised_estimate, "floor_kind", "rounding")
}

factorize_precise_estimate <- function(setup, estimate, raised, refine) {
  model <- build_precise_model(setup, raised)
  factorize_estimate <- function(estimate) {
    model$kernel <- estimate$model$kernel
    if (setup$noise != "none") {
      fields <- c("noise_ratio", "variance")
      model$likelihood[fields] <- estimate$model$likelihood[fields]
    }
    with_model(estimate, factorize_model(model))
  }
  initial <- factorize_estimate(estimate)
  if (!is_factorized(initial$model)) {
    return(NULL)
  }
  refined <- if (refine && setup$noise != "estimated") {
    refine_precise_estimate(setup, model, initial)
  }
  if (is.null(refined)) initial else factorize_estimate(refined)
}

# Re-optimises the kernel's parameters in high precision, if the budget allows at least 6
# iterations. Skipped with a period, which is already accurate and too sharply determined for finite
# differences.
refine_precise_estimate <- function(setup, model, estimate) {
  model$likelihood$profiled <- TRUE # the noise floor's search determines the variance
  table <- get_method_table(setup, build_parameter_table(setup, model, "none"))
  parameter_count <- length(table$lower)
  evaluations_per_step <- 1 + parameter_count * (parameter_count + 1)
  evaluations <- setup$spec$control$budget / estimate$model$solution$operations
  steps_in_budget <- floor(evaluations / evaluations_per_step)
  if (parameter_count == 0 || any(table$periodic) || steps_in_budget < 6) {
    return(NULL)
  }
  start <- encode_theta(table, estimate$values, model$likelihood)
  max_steps <- min(steps_in_budget, setup$spec$control$maxit)
  optimum <- minimize_objective(
    model,
    table,
    start,
    tolerance = 0.1,
    max_steps,
    difference_step = 0.02
  )
  if (is.finite(optimum$value) && (has_converged(optimum) || !estimate$converged)) {
    replace(new_estimate(setup, model, table, optimum), "count", estimate$count)
  }
}
