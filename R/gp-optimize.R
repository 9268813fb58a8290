#' Bayesian optimisation of an expensive function
#'
#' Efficient global optimisation (Jones et al. 1998). Evaluates `f` on an initial maximin Latin
#' hypercube design, of a third of the budget or five runs per input, whichever is smaller. It then
#' repeatedly fits a Gaussian process surrogate and evaluates `f` where the expected improvement is
#' largest (see [gp_suggest()]), until `budget` is reached. The design is random, so use
#' [set.seed()] for reproducible results.
#'
#' Every evaluation is recorded. One that signals an error, or returns anything but one finite
#' number, is recorded as failed, with the reason. A maximum-margin classifier of successes and
#' failures then penalises the acquisition function near failures. After an interrupt or any other
#' error, the completed runs are returned with a warning; pass that result as `start` to resume.
#'
#' The runs of a batch are evaluated in parallel if a `future::plan()` is set.
#'
#' @section Noise:
#' The noise variance is estimated unless `noise_var` is specified. If there is clear evidence of
#' noise, `par` is the run with the best posterior mean and `value` is that mean, since the best
#' observed value has selection bias. Surrogates of noise-free results use double precision.
#'
#' @param f The objective: a function of one point that returns one number. The point is a vector
#'   with the names of `lower`, or a list if there are factors.
#' @param lower,upper The bounds of the search region: vectors, or lists with one element per input.
#'   In a list, an input whose bounds are both integers is integer-valued, and a factor in `lower`
#'   ranges over its levels.
#' @param budget Integer up to 10,000: the total number of runs, including those of `start`.
#' @param batch Integer: the number of runs per iteration.
#' @param start A previous result, or a data frame or matrix of the inputs. An additional column,
#'   `value` or otherwise the last, holds their objective values; without one, the points are
#'   evaluated as the initial design.
#' @param maximum Logical: maximise instead of minimise?
#' @param ... Further arguments for `f`, or these of [gp_fit()]: `kernel`, `trend`, `noise_var`,
#'   `variance`, `method`, `solver` and `control`. For `plot()`, graphical parameters.
#' @param x A result of `gp_optimize()`.
#' @param digits Integer: the number of significant digits.
#' @return An object of class `rkhs_optimum`, with the best run's `par` and `value`, the final
#'   surrogate `fit`, and the `history`. That data frame has each run's inputs, its `value`, its
#'   `batch` (0 for the initial design and `start`) and the `error` of a failed run. `stopped` is
#'   the reason for early termination, if any.
#' @references Jones, D. R., Schonlau, M. and Welch, W. J. (1998). Efficient global optimization of
#'   expensive black-box functions. *Journal of Global Optimization*, 13(4), 455-492.
#' @seealso `vignette("computer-experiments")`
#' @examples
#' set.seed(1)
#' objective <- function(x) (x[1] - 0.3)^2 + sin(5 * x[2])^2 + x[2]
#' best <- gp_optimize(objective, lower = c(a = -1, b = -1), upper = c(1, 1), budget = 25)
#' best
#' plot(best)
#' @export
gp_optimize <- function(f, lower, upper, budget, batch = 1, start = NULL, maximum = FALSE, ...) {
  if (missing(f) || missing(lower) || missing(upper) || missing(budget)) {
    abort("`gp_optimize()` needs `f`, `lower`, `upper` and `budget`.")
  }
  job <- new_job(f, lower, upper, budget, batch, maximum, list(...))
  log <- new_run_log(job$space, start)
  run_count <- max(1, job$budget - length(log$value))
  job$report <- new_progress_reporter("Optimising", TRUE, run_count) %||% invisible
  stop_reason <- tryCatch(
    run_optimization_loop(job, log),
    interrupt = \(condition) "Evaluation was interrupted.",
    error = \(e) if (any(!is.na(log$value))) conditionMessage(e) else stop(e)
  )
  result <- build_optimization_result(job, log, stop_reason)
  if (!is.null(stop_reason)) {
    sentence <- sub("([^.])$", "\\1.", stop_reason)
    warn(
      "The search ended after {length(log$value)} run{?s}. {sentence} Pass its result as `start` ",
      "to resume.",
      class = "rkhs_stopped"
    )
  }
  result
}

# The validated settings, which are constant during a search.
new_job <- function(f, lower, upper, budget, batch, maximum, dots) {
  check_function(f, "f")
  spec_names <- c("kernel", "noise_var", "variance", "method", "solver", "control")
  fit_argument_names <- setdiff(c(spec_names, "trend"), names(formals(f)))
  is_fit_argument <- (names(dots) %||% character(length(dots))) %in% fit_argument_names
  settings <- list(trend = ~1, method = "bayes", solver = "auto", control = list())
  settings[names(dots)[is_fit_argument]] <- dots[is_fit_argument]
  spec <- do.call(new_gp_spec, setNames(settings[spec_names], spec_names), quote = TRUE)
  spec$control$budget <- 0
  if (!is.null(settings$noise_var) && !inherits(settings$noise_var, "formula")) {
    check_number(settings$noise_var, "noise_var", 0)
  }
  list(
    f = f,
    arguments = dots[!is_fit_argument],
    space = parse_search_space(lower, upper),
    spec = spec,
    trend = check_trend(settings$trend),
    noise_var = settings$noise_var,
    budget = check_number(budget, "budget", 1, 1e4, whole = TRUE),
    batch = check_number(batch, "batch", 1, 500, whole = TRUE),
    maximum = check_flag(maximum, "maximum")
  )
}

# Evaluates batches until `log` has `job$budget` runs. Returns NULL, meaning no early termination.
run_optimization_loop <- function(job, log) {
  count_remaining_runs <- \() job$budget - length(log$value)
  run_batch(job, log, utils::head(log$pending, max(0, count_remaining_runs())), 0L)
  initial_size <- min(max(3, ceiling(min(job$budget / 3, 5 * length(job$space$lower)))), job$budget)
  last_selection_size <- 0
  while (count_remaining_runs() > 0) {
    success_count <- sum(!is.na(log$value))
    missing_count <- initial_size - length(log$value)
    can_fit <- success_count >= min(3, initial_size) && is_nonconstant(na.omit(log$value))
    if (missing_count > 0 || !can_fit) {
      count <- min(count_remaining_runs(), job$batch * ceiling(max(1, missing_count) / job$batch))
      run_batch(job, log, generate_space_filling_points(job$space, count, log$x), 0L)
      check_objective_has_returned(log)
      next
    }
    # Repeat kernel selection from a cold start whenever the successful runs have increased by a
    # third.
    is_cold_start <- success_count >= 4 / 3 * last_selection_size
    last_selection_size <- if (is_cold_start) success_count else last_selection_size
    log$fit <- fit_surrogate(job, log, if (!is_cold_start) log$fit)
    x <- propose_next_batch(job, log, count_remaining_runs())
    run_batch(job, log, x, max(log$batch) + 1L)
  }
}

# Fits the surrogate, by default as an intermediate fit. `previous_fit` supplies the kernel and a
# warm start.
fit_surrogate <- function(
  job,
  log,
  previous_fit = NULL,
  is_intermediate = TRUE,
  noise_var = job$noise_var
) {
  is_success <- !is.na(log$value)
  spec <- job$spec
  spec[c("is_intermediate", "estimate_noise")] <- list(is_intermediate, !is.numeric(noise_var))
  if (!is.null(previous_fit)) {
    spec[c("kernel", "chooses_kernel")] <- list(previous_fit$spec$kernel, FALSE)
    spec$control$start <- previous_fit$kernel
  }
  frame <- build_design_frame(job$space, log$x[is_success, , drop = FALSE])
  y <- log$value[is_success]
  per_row <- list(noise_var = noise_var)
  data <- read_matrix_data(frame, y, job$trend, per_row, na.omit, keeps_levels = TRUE)
  fit_gp(replace(data, "response", "value"), spec, quote(gp_fit()))
}

propose_next_batch <- function(job, log, remaining_runs) {
  predictor <- get_predictor(log$fit)
  space <- replace(job$space, "x", list(predictor$data$x))
  plan <- new_acquisition_plan(predictor, space, "improvement", NULL, job$maximum)
  plan[c("runs", "start_count")] <- list(log$x, 2)
  plan$goal$exploration_weight <- compute_exploration_weight(
    plan$goal$noise / predictor$coding$scale^2,
    remaining_runs / job$batch
  )
  # Failures may be random, so every eighth batch exploits the posterior mean without the
  # feasibility penalty.
  if (anyNA(log$value) && max(log$batch) %% 8 == 7) {
    plan$goal$exploration_weight <- plan$goal$exploration_weight / 10
  } else if (anyNA(log$value)) {
    failures <- log$x[is.na(log$value), , drop = FALSE]
    plan$feasibility_penalty <- build_feasibility_penalty(space, space$x, failures)
  }
  suggest_points(plan, min(job$batch, remaining_runs))
}

# A multiplier of the sd in the expected improvement. Under noise one run is weakly informative, so
# a one-step lookahead undervalues exploration (Frazier and Powell 2010). Once the noise sd is a few
# percent of the response sd, 3 finds better optima than 1 or 2. The weight decays over the last 5
# batches, whose exploration could no longer be exploited.
compute_exploration_weight <- function(relative_noise_variance, remaining_batches) {
  (1 + 2 * relative_noise_variance / (relative_noise_variance + 0.03^2)) *
    min(1, remaining_batches / 5)^2
}

build_optimization_result <- function(job, log, stop_reason) {
  success_indices <- which(!is.na(log$value))
  if (length(success_indices) == 0 && is.null(stop_reason)) {
    warn("No run of `f` returned a finite number. First error: {log$error[1]}")
  }
  # The cause of early termination may recur in this fit; the runs must be returned regardless.
  surrogate <- if (length(success_indices) && is.null(stop_reason)) {
    tryCatch(fit_final_surrogate(job, log), error = \(e) NULL, interrupt = \(condition) NULL)
  }
  values <- surrogate$values %||% log$value[success_indices]
  best_index <- which.max(if (job$maximum) values else -values)[1]
  result <- list(
    par = as_objective_argument(job$space, log$x[success_indices[best_index], , drop = FALSE]),
    value = values[best_index],
    history = build_history_frame(job$space, log),
    fit = surrogate$fit %||% log$fit,
    is_noisy = !is.null(surrogate$values),
    maximum = job$maximum,
    stopped = stop_reason
  )
  structure(result, class = "rkhs_optimum")
}

# Returns the final `fit` and, for a noisy objective, its posterior mean `values` at the runs.
# Estimated noise must increase the log-likelihood by 5 over a noise-free fit.
fit_final_surrogate <- function(job, log) {
  fit <- suppressWarnings(fit_surrogate(job, log, is_intermediate = FALSE))
  is_noisy <- if (!fit$spec$estimate_noise) {
    job$noise_var > 0
  } else if (anyDuplicated(fit$data$x)) {
    any(get_predictor(fit)$posterior$sites$within_squares > 0)
  } else {
    fit$noise_var > 1e-6 * var(fit$data$y) &&
      logLik(fit) > 5 + logLik(suppressWarnings(fit_surrogate(job, log, noise_var = 0)))
  }
  list(fit = fit, values = if (isTRUE(is_noisy)) compute_fitted_values(fit))
}

#' @rdname gp_optimize
#' @export
print.rkhs_optimum <- function(x, digits = 4, ...) {
  failure_count <- sum(is.na(x$history$value))
  failures <- if (failure_count > 0) paste(", of which", failure_count, "failed") else ""
  noise <- if (x$is_noisy) {
    format_message(" (the posterior mean, under noise of sd {signif(sigma(x$fit), 2)})")
  }
  print_message(
    "{if (x$maximum) 'Maximum' else 'Minimum'} after {format_counted_noun(nrow(x$history), 'run')}",
    "{failures}: {format(x$value, digits = digits)}{noise %||% ''}"
  )
  par <- new_frame(setNames(as.list(x$par), utils::head(names(x$history), length(x$par))))
  print(par, digits = digits, row.names = FALSE)
  print_notes(x, paste("The search ended early.", x$stopped, recycle0 = TRUE))
}

#' @rdname gp_optimize
#' @export
plot.rkhs_optimum <- function(x, ...) {
  values <- x$history$value
  if (all(is.na(values))) {
    abort("`x` has no run that succeeded.")
  }
  sign <- if (x$maximum) -1 else 1
  colours <- ifelse(x$history$batch == 0, "grey60", plot_colours[["blue"]])
  defaults <- list(x = values, pch = 20, col = colours, xlab = "run", ylab = "value")
  draw_with_defaults(plot, defaults, ...)
  lines(sign * cummin(replace(sign * values, is.na(values), Inf)), type = "s", col = "grey25")
  rug(which(is.na(values)), side = 3, lwd = 2, col = plot_colours[["red"]])
  legend_indices <- seq_len(3 + anyNA(values))
  draw_top_legend(
    c("initial design", "suggested", "best so far", "failed")[legend_indices],
    pch = c(20, 20, NA, 124)[legend_indices],
    lty = c(NA, NA, 1, NA)[legend_indices],
    col = c("grey60", plot_colours[["blue"]], "grey25", plot_colours[["red"]])[legend_indices],
    above = TRUE
  )
  invisible(x)
}
