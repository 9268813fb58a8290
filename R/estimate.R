# Parameter estimation. An `estimate` has these fields:
#   model        the model at the estimated parameters
#   values       the values of all kernel parameters
#   count        the number of estimated parameters
#   converged    whether the optimiser converged
#   solver       the solver that the search used
#   information  the information matrix at the optimum
#   limits       the active bounds
#   boundary_warning   the warning about the active bounds, or NULL
# After a search it also has the parameter `table` and the `optimum`, and after kernel selection the
# `choice`.

estimate_parameters <- function(setup) {
  model <- with_solver(setup$model, setup)
  if (!needs_search(setup)) {
    return(new_fixed_estimate(list(model = model, values = model$kernel$parameters$value), 0))
  }
  search <- new_search(setup, model)
  table <- search$table
  if (length(table$lower) == 0 || setup$no_residual) {
    # With zero residuals the parameters are unidentified; put the noise at its lower bound.
    theta <- ifelse(table$kind == "noise", table$lower, pmax(table$lower, -1))
    return(new_fixed_estimate(set_model_theta(model, table, as.double(theta)), length(theta)))
  }
  check_solver_memory(model, estimating = TRUE)
  is_slow <- count_sites(model) > min_sites_for_progress
  search$setup$report <- new_progress_reporter("Estimating", is_slow)
  search <- search_modes(search)
  setup <- search$setup
  model <- with_criterion(search$model, model$likelihood$criterion)
  table <- get_method_table(setup, search$table)
  optimum <- if (has_prior(setup)) {
    search$optima[[1]]
  } else {
    optimize_without_prior(setup, model, table, search)
  }
  if (has_only_equal_replicates(setup)) {
    optimum <- try_noise_free_optimum(setup, model, table, optimum) %||% optimum
  }
  c(new_estimate(setup, model, table, optimum), list(choice = summarize_kernel_selection(search)))
}

new_fixed_estimate <- function(estimate, parameter_count) {
  parameter_count <- parameter_count + estimate$model$likelihood$profiled
  c(estimate, list(count = parameter_count, converged = TRUE, limits = character()))
}

has_prior <- function(setup) estimation_methods[[setup$spec$method]]$prior

get_method_table <- function(setup, table) if (has_prior(setup)) table else drop_prior(table)

with_criterion <- function(model, criterion) {
  model$likelihood$criterion <- criterion
  model
}

# Starts from the posterior modes, which avoid flat regions of the likelihood, and from
# `control$start`. The leave-one-out criterion has no information matrix, so it uses the mode's.
optimize_without_prior <- function(setup, model, table, search) {
  stage <- new_stage(setup, model, table)
  stage$curvature <- search$optima[[1]]$curvature
  starts <- lapply(c(lapply(search$optima, `[[`, "theta"), search$start), cbind)
  optima <- run_restarts(stage, list(), starts)
  get_best_optimum(if (is.null(search$start)) restart_single_terms(stage, optima) else optima)
}

has_only_equal_replicates <- function(setup) {
  setup$noise == "estimated" && any(setup$data$is_copy) && all(setup$model$sites$within_count == 0)
}

# Replicates that all agree are either copies of noisy rows, or runs of a deterministic function.
# Returns the optimum at the least noise, unless the distinct rows are evidence against it. That
# point has a prior mass, so neither objective has the prior density of the noise.
try_noise_free_optimum <- function(setup, model, table, optimum) {
  is_noise <- table$kind == "noise"
  if (has_prior(setup)) {
    table$prior$pool[is_noise] <- -1L
  }
  cutoff <- evaluate_objective(model, table, cbind(optimum$theta)) + min_noise_evidence
  table$upper[is_noise] <- table$lower[is_noise]
  stage <- new_stage(setup, model, table)
  noise_free <- minimize_objective(
    stage$model,
    table,
    select_best_start(stage, shorten_lengthscales(table, optimum$theta, shortening_log_factors)),
    stage$tolerance,
    stage$max_steps,
    objective_cutoff = cutoff,
    curvature = optimum$curvature
  )
  if (noise_free$value < cutoff) noise_free
}

# Trust-region Newton minimisation from `theta`, on the scale of -2 log L. Returns an `optimum`:
# theta, value, gradient, curvature, the decrease that a further Newton step predicts
# (`predicted_decrease`) and the number of `steps`. The run stops early (`is_pruned`) if it
# approaches one of `known_optima` or cannot get below `objective_cutoff`.
minimize_objective <- function(
  model,
  table,
  theta,
  tolerance,
  max_steps,
  known_optima = list(),
  objective_cutoff = Inf,
  curvature = NULL,
  difference_step = curvature_difference_step,
  report = NULL
) {
  arguments <- list(
    model = model,
    table = table,
    theta = theta,
    tolerance = tolerance,
    max_values = max_steps + 1,
    known = as.double(unlist(lapply(known_optima, `[[`, "theta"))),
    known_values = get_objective_values(known_optima),
    objective_cutoff = objective_cutoff,
    curvature = curvature %||% diag(length(theta)),
    difference_step = difference_step,
    report = report
  )
  c(.Call(C_gp_descend, arguments), tolerance = tolerance)
}

get_objective_values <- function(optima) vapply(optima, `[[`, 0, "value")

# The value, gradient and curvature at theta.
compute_quadratic_model <- function(model, table, theta) {
  minimize_objective(model, table, theta, 0, max_steps = 0)
}

evaluate_objective <- function(model, table, thetas, report = NULL, gradients = FALSE) {
  arguments <- list(model = model, table = table, thetas = thetas, report = report)
  .Call(C_gp_objective, c(arguments, gradients = gradients))[[
    if (gradients) "gradients" else "values"
  ]]
}

# Cholesky factor of the precision matrix `curvature / 2`, where `curvature` is that of -2 log p.
# `ridge` is added to the diagonal, and quadrupled until the factorisation succeeds. eigen() would
# start the BLAS threads, which takes longer than a small fit.
factorize_precision <- function(curvature, ridge) {
  precision <- replace(curvature / 2, !is.finite(curvature), 0)
  tryCatch(chol(precision + diag(ridge, nrow(precision))), error = \(e) {
    if (is_time_limit_error(e)) stop(e) else factorize_precision(curvature, 4 * ridge)
  })
}

has_converged <- function(optimum) {
  error <- max(2 * optimum$tolerance, convergence_rounding_factor * optimum$rounding)
  optimum$predicted_decrease < max(convergence_threshold, error)
}

new_estimate <- function(setup, model, table, optimum) {
  degenerate_indices <- find_degenerate_lengthscales(setup, model, table, optimum)
  active_bounds <- replace(find_active_bounds(table, optimum), degenerate_indices, "lower")
  entry_names <- if (!all(is.na(active_bounds))) make_theta_names(table, setup)
  degenerate_names <- entry_names[degenerate_indices]
  summary <- list(
    count = length(active_bounds) + model$likelihood$profiled,
    converged = has_converged(optimum),
    solver = model$solver,
    table = table,
    optimum = optimum,
    information = extract_information_matrix(model, optimum),
    limits = setNames(active_bounds[!is.na(active_bounds)], entry_names[!is.na(active_bounds)]),
    boundary_warning = build_boundary_warning(setup, table, optimum$theta, degenerate_names)
  )
  c(set_model_theta(model, table, optimum$theta), summary)
}
