# Multi-stage, multi-start search for the posterior modes.
#
# The stages use growing subsamples of the sites, and each starts from the best optima of the
# previous one, so only the last few iterations use all the data. A subsample only supplies starting
# values: a later stage can restart any parameter.
#
# Each stage runs the restarts that select_restart_scope() selects, and repeats them while the
# objective decreases. A restart stops early if it approaches a known optimum or cannot reach the
# cutoff.

# A `search` has its setup and table, the `model` with the search's solver, its latest `stage` and
# that stage's `optima`, best first.
new_search <- function(setup, model = with_solver(setup$model, setup)) {
  table <- build_parameter_table(setup, model)
  list(
    setup = setup,
    table = table,
    model = with_criterion(model, get_inference(model)$select_criterion(setup$data, model$sites)),
    optima = list()
  )
}

# With kernel selection it returns the search of the selected candidate, with the `comparison` of
# choice-comparison.R.
search_modes <- function(search) {
  setup <- search$setup
  table <- search$table
  if (!is.null(setup$spec$control$start)) {
    return(search_from_starts(search, build_user_starts(setup, table)))
  }
  has_terms <- isTRUE(setup$kernel$has_term_variances) && !any(table$periodic)
  if (has_terms || length(setup$previous_optimum)) {
    search_term_modes(search)
  } else {
    search_in_stages(search)
  }
}

search_in_stages <- function(search) {
  setup <- search$setup
  table <- search$table
  sizes <- compute_stage_sizes(search$model, table)
  search$setup$periods <- find_period_starts(setup, table)
  if (length(sizes) > 1 || setup$is_choosing) {
    search$setup$neighbours <- order_sites_by_proximity(setup$model$sites, setup$ranges)
  }
  if (length(sizes) > 1 && get_inference(search$model)$is_iterative) {
    differences <- estimate_noise_from_differences(setup$model$sites, search$setup$neighbours)
    search$setup$local_noise <- differences$noise
  }
  while (length(sizes) > 0) {
    search <- advance_search(search, sizes[1])
    if (setup$is_choosing) {
      search <- compare_kernel_candidates(search)
    }
    # If finer cells did not move the optimum, skip to the final stage.
    is_unchanged <- search$stage$merged && isTRUE(search$optima[1][[1]]$steps == 0)
    sizes <- if (is_unchanged) sizes[length(sizes)] else sizes[-1]
  }
  best <- get_best_optimum(search$optima)
  if (!any(table$periodic)) {
    return(replace(search, "model", list(search$stage$model)))
  }
  # Periods were compared with a noise floor, and the selected ones are kept for every `method`.
  for (period in search$setup$periods) {
    best <- resolve_period_alias(search$stage, best, period)
  }
  noise_ratio <- compute_noise_variance_at_optimum(table, best) / best$variance
  search$model <- with_solver(search$model, setup, get_solver(search$model), noise_ratio)
  replace(search_from_starts(search, cbind(best$theta)), "start", NULL)
}

advance_search <- function(search, stage_size) {
  repeat {
    stage <- build_next_stage(search, stage_size)
    stage$skips_restarts <- stage$final && isTRUE(search$skips_restarts)
    stage_optima <- search_stage(search$setup, stage, search$optima)
    if (!needs_fallback_solver(search$setup, stage, stage_optima)) {
      optima <- select_top_optima(stage_optima, 1 + search$table$parts)
      return(replace(search, c("stage", "optima"), list(set_warm_start(stage, optima), optima)))
    }
    search <- with_fallback_solver(search)
  }
}

# One local search on all the data, from the best of `starts`.
search_from_starts <- function(search, starts) {
  repeat {
    stage <- new_stage(search$setup, search$model, search$table)
    start <- select_best_start(stage, starts)
    optima <- run_local_search(stage, list(), start)
    if (!needs_fallback_solver(search$setup, stage, optima)) {
      search[c("optima", "start")] <- list(list(get_best_optimum(optima)), list(start))
      return(search)
    }
    search <- with_fallback_solver(search)
  }
}

with_fallback_solver <- function(search) {
  solver <- select_fallback_solver(search$setup, get_solver(search$model))
  replace(search, "model", list(with_solver(search$model, search$setup, solver)))
}

search_stage <- function(setup, stage, previous_optima) {
  warm_starts <- lapply(previous_optima, \(optimum) build_warm_starts(stage$table, optimum$theta))
  optima <- run_restarts(stage, list(), warm_starts)
  has_budget <- !is.null(get_solver(stage$model)$over_budget_message)
  if (has_budget && length(previous_optima) > 0 && length(optima) == 0) {
    return(optima)
  }
  scope <- select_restart_scope(setup, stage, optima)
  if (scope$all) {
    optima <- run_restarts(stage, optima, build_cold_starts(setup, stage$table))
    optima <- restart_single_terms(stage, optima)
  }
  while (length(optima) > 0) {
    best <- optima[[1]]
    stage <- set_warm_start(stage, optima)
    sets <- build_partial_restarts(setup, stage$table, best$theta, scope)
    optima <- run_restarts(stage, optima, sets)
    error <- max(
      restart_rounding_factor * best$rounding,
      restart_tolerance_factor * stage$tolerance
    )
    if (best$value - optima[[1]]$value < max(min_restart_decrease, error)) {
      break
    }
    scope$parts <- TRUE
  }
  optima
}

# Runs a local search from the best start of each set.
run_restarts <- function(stage, optima, sets) {
  for (starts in sets) {
    optima <- run_local_search(stage, optima, select_best_start(stage, starts))
  }
  optima
}

# Restarts a sum from each of its terms alone, unless that term is far worse than the best optimum.
restart_single_terms <- function(stage, optima) {
  for (starts in if (length(optima)) build_single_term_starts(stage$table, optima[[1]]$theta)) {
    values <- evaluate_starts(stage, starts)
    if (min(values) < optima[[1]]$value + single_term_margin) {
      optima <- run_local_search(stage, optima, starts[, which.min(values)])
    }
  }
  optima
}

select_best_start <- function(stage, starts) {
  if (ncol(starts) == 1) {
    return(starts[, 1])
  }
  starts[, which.min(evaluate_starts(stage, starts))]
}

evaluate_starts <- function(stage, starts) {
  model <- with_mode_tolerance(stage$model, start_ranking_tolerance, is_coarse = TRUE)
  evaluate_objective(model, stage$table, starts, stage$report)
}

# Minimises from `theta`, and returns `optima`, best first, with the result inserted if it is new.
run_local_search <- function(stage, optima, theta, allow_rerun = TRUE) {
  values <- get_objective_values(optima)
  optimum <- minimize_objective(
    stage$model,
    stage$table,
    theta,
    stage$tolerance,
    stage$max_steps,
    optima,
    objective_cutoff = min(Inf, values) + stage$margin,
    curvature = stage$curvature,
    report = stage$report
  )
  if (optimum$is_pruned || !is.finite(optimum$value)) {
    return(optima)
  }
  if (allow_rerun && is_approximation_stale(stage, theta, optimum$theta)) {
    return(run_local_search(set_warm_start(stage, list(optimum)), optima, optimum$theta, FALSE))
  }
  # Two runs that converge to one optimum differ by about the tolerance.
  is_duplicate <- abs(values - optimum$value) < 2 * max(stage$tolerance, optimum$rounding) &
    vapply(optima, \(other) max(abs(other$theta - optimum$theta)) < duplicate_theta_distance, NA)
  if (any(is_duplicate & values <= optimum$value)) {
    return(optima)
  }
  # A new optimum precedes an existing one only if it is better by more than the tolerance.
  position <- sum(values[!is_duplicate] < optimum$value + stage$tolerance)
  append(optima[!is_duplicate], list(optimum), position)
}

# Whether `theta` is far from `start`, for which the solver built its fixed approximation.
# Length-scales are capped at e^2 times the shortest, since longer ones add under 2% to a distance.
# The knot spacing varies at most as the cube root of the noise.
is_approximation_stale <- function(stage, start, theta) {
  kind <- stage$table$kind
  is_scale <- kind == "scale"
  to_effective_theta <- function(theta) {
    longest <- min(Inf, theta[is_scale]) + effective_log_scale_range
    theta[is_scale] <- pmin.int(theta[is_scale], longest)
    ifelse(kind == "noise", theta / 3, theta)
  }
  get_solver(stage$model)$freezes_approximation &&
    any(abs(to_effective_theta(theta) - to_effective_theta(start)) > stale_theta_distance)
}

select_top_optima <- function(optima, max_count) {
  values <- get_objective_values(optima)
  utils::head(optima[values < values[1] + optimum_retention_margin], max_count)
}

get_best_optimum <- function(optima) {
  if (length(optima)) optima[[1]] else abort_invalid_kernel_matrix()
}

# A user-specified solver fails only if it reaches no optimum. "auto" also replaces a solver if its
# budget stopped the best run from converging, or may have caused a clear underfit.
needs_fallback_solver <- function(setup, stage, optima) {
  if (is.null(get_solver(stage$model)$over_budget_message)) {
    return(FALSE)
  }
  if (length(optima) == 0) {
    return(TRUE)
  }
  can_test_fit <- stage$final && !is.null(setup$neighbours)
  best <- optima[[1]]
  is_budget_limited <- best$over_budget && !has_converged(best)
  is_auto_solver(setup$spec) &&
    (is_budget_limited ||
      (can_test_fit && is_underfitted(setup, stage, best, fallback_z_threshold)))
}
