# Selection of the order and of the noise ratio n chi; see src/gp/smoothing.h for the method. A
# `smoother` has the `model`, its `noise_ratio`, `edf` and `norm2`, and the REML `criterion`.

# On the scale of -2 log L: a lower order must exceed the highest order's log-likelihood by 2.
order_margin <- 4

# Returns the `setup` with the selected order, and its `smoother`. A constrained search also returns
# its `programme` and the `unconstrained` smoother.
choose_smoother <- function(setup, settings) {
  if (!is_chi_estimated(settings) || setup$no_residual) {
    return(compute_final_smoother(with_order(setup, setup$kernel$order), settings))
  }
  setups <- lapply(settings$orders %||% setup$kernel$order, with_order, setup = setup)
  criterion <- if (length(setups) > 1) "reml" else settings$criterion
  candidates <- Map(list, setup = setups, smoother = approximate_best_smoothers(setups, criterion))
  scores <- vapply(candidates, \(candidate) candidate$smoother$criterion, 0)
  unconstrained_index <- select_best_order(scores, order_margin)
  best <- candidates[[unconstrained_index]]
  if (length(settings$shape)) {
    best <- select_constrained_order(candidates, unconstrained_index, settings$shape, criterion)
  }
  if (criterion != settings$criterion) {
    return(choose_smoother(best$setup, replace(settings, "orders", list(NULL))))
  }
  if (!is.null(best$constrained)) {
    settings$criterion <- "none"
  }
  start_ratio <- (best$constrained %||% best$smoother)$noise_ratio
  choice <- compute_final_smoother(best$setup, settings, start_ratio)
  c(choice, list(programme = best$programme, unconstrained = best$smoother))
}

select_best_order <- function(scores, margin) which.min(scores + margin * (seq_along(scores) > 1))

# Returns the best unconstrained candidate if it satisfies the constraints. Otherwise runs the
# constrained search for every order that `shape` permits.
select_constrained_order <- function(candidates, unconstrained_index, shape, criterion) {
  orders <- vapply(candidates, \(candidate) candidate$setup$kernel$order, 0)
  is_eligible_order <- orders > max(shape_constraints["derivative", shape])
  for (k in intersect(c(unconstrained_index, seq_along(candidates)), which(is_eligible_order))) {
    programme <- build_shape_problem(candidates[[k]]$setup, shape)
    smoother <- candidates[[k]]$smoother
    skip_if_feasible <- k == unconstrained_index
    constrained <- search_constrained_noise_ratio(programme, smoother, criterion, skip_if_feasible)
    candidates[[k]] <- c(candidates[[k]], list(programme = programme, constrained = constrained))
    if (is.null(constrained)) {
      return(candidates[[k]])
    }
  }
  candidates <- candidates[is_eligible_order]
  # GCV dominates these scores, and its differences are about half those of the likelihood.
  scores <- vapply(candidates, \(candidate) candidate$constrained$score, 0)
  candidates[[select_best_order(scores, order_margin / 2)]]
}

with_order <- function(setup, order) {
  setup$kernel$order <- setup$spec$kernel$order <- order
  program <- setup$model$kernel
  program$parameters$value[program$parameters$kind == "order"] <- order
  program$values <- program$parameters$value[program$source]
  setup$model$kernel <- program
  solver <- if (!is.null(setup$model$sites$noise_cov)) {
    solvers$dense
  } else if (ncol(setup$model$sites$x) == 1) {
    solvers$state_space
  } else {
    select_initial_solver(setup)
  }
  setup$model <- with_solver(setup$model, setup, solver)
  check_solver_memory(setup$model, estimating = TRUE)
  setup
}

# Returns `setup` and its exact `smoother`. If chi is estimated, the search begins at `start_ratio`.
compute_final_smoother <- function(setup, settings, start_ratio = NULL) {
  model <- setup$model
  smoother <- find_smoother(setup, model, settings, start_ratio)
  # Added to a kernel matrix in double precision, a ratio this small retains only about five digits.
  is_ratio_tiny <- smoother$noise_ratio * min(model$sites$relative_noise) < 1e-9
  if (get_solver(model)$is_rounding_limited && is_ratio_tiny) {
    mpfr_model <- build_precise_model(setup)
    if (is_factorized(factorize_model(mpfr_model))) {
      if (!is.null(start_ratio) && settings$criterion != "none") {
        global_optimum <- evaluate_smoother(setup, mpfr_model, NA_real_, settings$criterion)
        start_ratio <- global_optimum$noise_ratio
      }
      smoother <- find_smoother(setup, mpfr_model, settings, start_ratio)
    }
  }
  list(setup = setup, smoother = smoother)
}

compute_smoother_posterior <- function(setup, smoother) {
  model <- smoother$model
  model$likelihood$noise_ratio <- smoother$noise_ratio
  if (setup$no_residual) {
    build_trend_only_posterior(model, setup)
  } else {
    factorize_with_jitter(model, setup)
  }
}

# Bounds of the search for the log noise ratio; outside them the fit no longer changes.
compute_log_ratio_bounds <- function(model) {
  log(c(model$solver$jitter * 10, 1e6 * count_sites(model)))
}

find_smoother <- function(setup, model, settings, start_ratio) {
  if (!is.null(settings$chi)) {
    if (settings$chi == 0) {
      merge_sites(setup$data, numeric(length(setup$data$y)), "chi") # rejects conflicting replicates
    }
    ratio <- max(settings$chi * compute_noise_ratio_per_chi(setup), model$solver$jitter)
    # A jitter below machine epsilon is needed only for finite differences during estimation.
    if (get_solver(model)$supports_estimation && model$solver$jitter < .Machine$double.eps) {
      model <- with_jitter(model, 0)
    }
    return(evaluate_smoother(setup, model, ratio))
  }
  bounds <- compute_log_ratio_bounds(model)
  if (setup$no_residual) {
    return(evaluate_smoother(setup, model, exp(bounds[2])))
  }
  if (!is.null(settings$norm_bound)) {
    compute_norm2 <- function(ratio) evaluate_smoother(setup, model, ratio)$norm2
    ratio <- find_ratio_at_norm_bound(model, settings$norm_bound, compute_norm2)
    return(evaluate_smoother(setup, model, ratio))
  }
  optimum <- evaluate_smoother(setup, model, start_ratio, settings$criterion)
  active_bounds <- c("lower", "upper")[abs(log(optimum$noise_ratio) - bounds) < 0.5]
  c(optimum, list(limit = if (length(active_bounds)) active_bounds[1]))
}

# The smoother at `ratio` or, given a `criterion`, at the local optimum near it. `ratio = NA`
# requests the global optimum, at a lower accuracy.
evaluate_smoother <- function(setup, model, ratio, criterion = "none", limits = NULL) {
  limits <- limits %||% compute_log_ratio_bounds(model)
  arguments <- list(model = model, log_ratio = log(ratio), criterion = criterion, limits = limits)
  smoother <- .Call(C_gp_smoother, arguments)
  if (anyNA(smoother[1:3])) {
    abort("Factorisation of the Sobolev kernel matrix failed; increase `chi`.")
  }
  list(
    model = model,
    noise_ratio = if (criterion == "none") ratio else exp(smoother[1]),
    edf = smoother[2],
    norm2 = max(smoother[3], 0) * setup$coding$scale^2,
    criterion = smoother[4]
  )
}

# An approximately optimal smoother for each of the `setups`, with comparable criteria. Large data
# with one input are first binned into cells, which must be much narrower than the bandwidth of the
# best smoother.
approximate_best_smoothers <- function(setups, criterion) {
  model <- setups[[1]]$model
  if (!get_solver(model)$supports_noise_scan && is.null(model$sites$noise_cov)) {
    return(lapply(setups, function(setup) {
      posterior <- factorize_with_jitter(estimate_parameters(setup)$model, setup)
      list(noise_ratio = posterior$likelihood$noise_ratio, criterion = posterior$solution$criterion)
    }))
  }
  cell_count <- if (ncol(model$sites$x) == 1 && is.null(model$sites$noise_cov)) 1024 else Inf
  repeat {
    is_binned <- count_sites(model) > 3 * cell_count
    sites <- if (is_binned) aggregate_sites_into_cells(model, cell_count)$sites else model$sites
    smoothers <- lapply(setups, function(setup) {
      binned_model <- replace(setup$model, "sites", list(sites))
      limits <- compute_log_ratio_bounds(setup$model)
      smoother <- evaluate_smoother(setup, binned_model, NA_real_, criterion, limits)
      replace(smoother, "model", list(setup$model))
    })
    best_smoother <- smoothers[[which.min(vapply(smoothers, `[[`, 0, "criterion"))]]
    if (!is_binned || is_binning_adequate(model$sites, sites, best_smoother$edf)) {
      return(smoothers)
    }
    cell_count <- 8 * cell_count
  }
}

# The cell with the largest weight must be narrow, which matters on a skewed design. Also, the
# within-cell variance must not exceed the difference-based noise estimate, as it does if the
# function varies within cells.
is_binning_adequate <- function(sites, cells, edf) {
  noise_estimate <- estimate_noise_from_differences(sites, seq_along(sites$y))
  8 * edf < min(cells$relative_noise) * sum(1 / cells$relative_noise) &&
    compute_within_cell_variance(sites, cells) <
      (1 + 3 * sqrt(3 / noise_estimate$count)) * noise_estimate$noise
}

# Solves `compute_norm2(ratio) = bound` for a decreasing `compute_norm2`. Returns the minimum ratio
# if the norm is below `bound` everywhere.
find_ratio_at_norm_bound <- function(model, bound, compute_norm2) {
  compute_log_excess <- function(t) log(max(compute_norm2(exp(t)), 1e-300) / bound)
  min_log_ratio <- compute_log_ratio_bounds(model)[1]
  upper <- compute_log_ratio_bounds(model)[2]
  upper_excess <- compute_log_excess(upper)
  if (upper_excess > 0) {
    # Above the upper bound, the norm is proportional to 1/ratio.
    tail_excess <- compute_log_excess(upper + 20)
    if (!is.finite(tail_excess) || tail_excess > upper_excess - 1) {
      abort("`shape` is infeasible with `norm_bound` = {signif(bound, 4)}.")
    }
    return(exp(upper + upper_excess / 2))
  }
  repeat {
    lower <- max(upper - 8, min_log_ratio)
    if (compute_log_excess(lower) > 0) {
      break
    }
    if (lower == min_log_ratio) {
      return(exp(min_log_ratio))
    }
    upper <- lower
  }
  exp(uniroot(compute_log_excess, c(lower, upper), tol = 1e-10)$root + 1e-9)
}
