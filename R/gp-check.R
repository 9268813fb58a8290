#' Leave-one-out checks of a Gaussian process
#'
#' `gp_loo()` predicts each row from all the others, in closed form: with \eqn{Q} the inverse
#' covariance after the trend is projected out, the error is \eqn{(Qy)_i/Q_{ii}} and its variance
#' \eqn{1/Q_{ii}}. The trend is re-estimated; the kernel and the variances stay at the fit's
#' estimates. `gp_check()` tests those residuals, and suggests a remedy for each problem.
#'
#' With a [family][gp_families], the row is left out of the normal approximation of the link, and
#' the `residual` is the normal score of its predictive distribution. For ordered classes `mean` and
#' `sd` count them from 1; for others they describe whether the observed class occurs.
#'
#' With a discrete family, `gp_check()` counts a row as often as its weight, unless that is the
#' number of trials of a proportion. `gp_loo()` leaves out whole rows.
#'
#' | problem | found when |
#' | --- | --- |
#' | `coverage` | too many rows lie outside their intervals |
#' | `spread` | the residuals' size changes with an input or with the mean |
#' | `outliers` | the largest residuals are too large for a normal distribution |
#' | `family` | the response is binary, a count, bounded within its intervals, or 0 too often |
#' | `shape` | the data contradict the `shape` of a [sobolev_fit()] |
#' | `correlation` | residuals resemble their neighbours, overall or in a group, or a season away |
#' | `few_rows` | there are under 10 rows per parameter, or under 2 if the fit averages over them |
#'
#' A problem must be both significant and large enough to matter, so a right model has one in under
#' one fit in fifty. The hyperparameters use all rows, so the residuals are biased downward.
#' With \eqn{k} parameters, their variance is taken as \eqn{(n + k)/(n - k)} times larger, unless
#' the fit widens its own intervals by averaging. [gp_cv()] measures that by refits.
#'
#' Leave-one-out cannot see between the data. A kernel that is analytic, such as the Gaussian, has
#' a light spectral tail and a small space of functions. For exact data from a function outside that
#' space its intervals can be far too narrow. `gp_check()` says so if you gave such a kernel.
#'
#' @section Accuracy and cost:
#' `gp_loo()` equals refitting without each row at the same estimates, and costs about one more
#' factorisation.
#'
#' @param fit A fit from [gp_fit()] or [sobolev_fit()].
#' @param level Number between 0 and 1.
#' @return `gp_loo()`: a data frame of `mean`, `sd` (noise included) and the standardised
#'   `residual`. `gp_check()`: an object to print, with the fields `problems` (advice, named by
#'   kind), `trusted` (`TRUE`, `FALSE`, or `NA` for light tails), `coverage`, `light_tails` and
#'   `messages`.
#' @examples
#' fit <- gp_fit(dist ~ speed, cars)
#' head(gp_loo(fit))
#' gp_check(fit)
#' gp_check(gp_fit(Ozone ~ Wind + Temp, airquality))$problems
#' @export
gp_loo <- function(fit) {
  fit <- validate_and_migrate_fit(fit, "fit")
  table <- predict_leave_one_out(fit)[, c("mean", "sd", "residual"), drop = FALSE]
  get_response_layout(fit$data)$label_table(table, fit$data)
}

#' @rdname gp_loo
#' @export
gp_check <- function(fit, level = 0.95) {
  check_fit(validate_and_migrate_fit(fit, "fit"), check_number(level, "level", 0, 1, open = TRUE))
}

check_fit <- function(fit, level = 0.95, sampled = FALSE) {
  force(level)
  fit <- expand_frequencies(fit)
  loo <- compute_loo_diagnostics(fit, sampled)
  n <- length(loo$z)
  problems <- get_response_layout(fit$data)$diagnose(fit, loo, level)
  light_tails <- has_light_tails(get_predictor(fit))
  # An automatically selected kernel has already been compared with Matern kernels.
  is_inconclusive <- light_tails && !isTRUE(fit$spec$chooses_kernel)
  check <- list(
    coverage = if (n > 0) mean(abs(loo$z) <= qnorm((1 + level) / 2)) else NA_real_,
    level = level,
    trusted = length(problems) == 0 && fit$converged && (if (is_inconclusive) NA else TRUE),
    light_tails = light_tails,
    problems = problems
  )
  check$messages <- c(
    if (n > 0) {
      format_message(
        "Leave-one-out coverage: {format_percent(check$coverage)} of ",
        "{format_counted_noun(n, 'row')} lie in their {format_percent(level)} intervals."
      )
    },
    if (length(problems)) paste0("Problem (", names(problems), "): ", problems),
    if (!all(names(problems) %in% c("shape", "few_rows"))) get_model_advice(fit)$other_models,
    format_check_summary(fit, loo, check$trusted, is_inconclusive),
    suggest_lonlat(fit$data)
  )
  structure(check, class = "rkhs_check")
}


run_diagnostic_tests <- function(fit, loo, level) {
  c(character(), unlist(lapply(diagnostic_tests, \(test) test(fit, loo, level))))
}

# Of many outputs, only the leading `parts` are tested.
diagnose_parts <- function(parts, level) {
  problems <- unlist(lapply(utils::head(parts, max_stacked_outputs), function(part) {
    part_problems <- run_diagnostic_tests(part, compute_loo_diagnostics(part, TRUE), level)
    prefix <- if (length(parts) > 1) paste0("For ", part$data$response, ". ") else ""
    setNames(paste0(prefix, part_problems, recycle0 = TRUE), names(part_problems))
  }))
  problems[!duplicated(names(problems))]
}

# The advice that depends on the fitting function: on `averaging`, and on `other_models`.
get_model_advice <- function(fit) UseMethod("get_model_advice")

#' @export
get_model_advice.default <- function(fit) {
  list(averaging = ", or average over them with `method = \"bayes\"`")
}

has_light_tails <- function(predictor) {
  resolve_kernel <- \() resolve_kernel_inputs(predictor$kernel, predictor$data$inputs)
  has_process(predictor$data) &&
    any(predictor$noise_var <= 1e-8 * predictor$variance) &&
    isFALSE(c(contains_polynomial(resolve_kernel(), 1)))
}

format_check_summary <- function(fit, loo, trusted, is_inconclusive) {
  c(
    if (isTRUE(trusted)) "The intervals can be trusted on average, near the data.",
    if (isTRUE(trusted) && median(abs(loo$z)) / qnorm(0.75) < 0.4) {
      "They are cautious: most errors are far smaller than their sd."
    },
    if (is_inconclusive) {
      paste(
        "Caution: the kernel's spectral tails are light and the data are exact.",
        "If the function is not in the kernel's space, the intervals between the data may be too",
        "narrow. Compare a Matern fit."
      )
    },
    if (!fit$converged) "The search for the parameters did not converge."
  )
}

#' @export
print.rkhs_check <- function(x, ...) print_notes(x, x$messages)
