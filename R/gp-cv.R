#' Cross-validate a Gaussian process
#'
#' Predicts each fold from a fit to the other rows. Unlike [gp_loo()], it estimates everything
#' again, the choice of kernel included, so the scores are those to expect on new data.
#'
#' Choose folds like the predictions that you need. For new subjects, give each subject a label; for
#' gaps or forecasts, give blocks, such as `cut(year, 8)`. A count assigns the rows at random, but
#' in the same way on every call and for any order of the rows.
#'
#' With a discrete family, a row counts as often as its weight, unless that is the number of trials
#' of a proportion. A count of folds then divides such a row's observations among the folds, and
#' the result has a row for each part.
#'
#' The folds run on the workers of a `future::plan()`, if there is one.
#'
#' @param fit A fit from [gp_fit()] or [sobolev_fit()].
#' @param folds A whole number of folds, or one label for each row of the fit or of its data.
#' @param refit Logical: estimate again? Otherwise the fit's parameters are kept.
#' @param level Number between 0 and 1, for the prediction intervals.
#' @param x A result of `gp_cv()`.
#' @param digits Whole number of significant digits.
#' @param ... For `plot()`, graphical parameters; otherwise not used.
#' @return An object of class `rkhs_cv`. Its fields are means over the rows that have weight:
#'   `rmse`; `crps`, the continuous ranked probability score, which is lower for a better fit;
#'   `log_score`, the log predictive density, which is higher; and `coverage`. `as.data.frame()`
#'   gives each row's `fold`, `observed` value, predictive `mean` and `sd`, and standardised
#'   `residual`; see [gp_loo()] for what they are with a family. For classes the `crps` is the
#'   ranked probability score, or half of Brier's if they have no order.
#' @seealso [gp_check()]
#' @examples
#' fit <- gp_fit(weight ~ Time + Diet, ChickWeight)
#' gp_cv(fit, folds = 5)
#' by_chick <- gp_cv(fit, folds = as.integer(ChickWeight$Chick) %% 5)
#' plot(by_chick)
#' @export
gp_cv <- function(fit, folds = 10, refit = TRUE, level = 0.95) {
  fit <- validate_and_migrate_fit(fit, "fit")
  refit <- check_flag(refit, "refit")
  level <- check_number(level, "level", 0, 1, open = TRUE)
  assignment <- assign_folds(fit, folds)
  data <- assignment$data
  fold <- assignment$fold
  fold_rows <- split(seq_along(fold), match(fold, fold))
  refit <- refit || has_zero_variance(fit)
  frequencies <- get_frequencies(data)
  job <- list(
    fit = fit,
    data = data,
    refit = refit,
    has_frequencies = !is.null(frequencies),
    aliased_count = sum(is.na(coef(fit))),
    uniforms = generate_fixed_uniforms(data)
  )
  fold_tables <- with_unique_warnings(predict_folds(fold_rows, job))
  # With multiple outputs, the table has one block of rows per output.
  outputs <- colnames(data$outputs)
  block_offsets <- length(fold) * (seq_len(max(1, length(outputs))) - 1)
  table_indices <- lapply(fold_rows, outer, block_offsets, "+")
  table <- do.call(rbind, fold_tables)[order(unlist(table_indices)), , drop = FALSE]
  rows <- data.frame(
    fold,
    table[, c("observed", "mean", "sd", "residual"), drop = FALSE],
    row.names = if (is.null(outputs) && !anyDuplicated(data$row_names)) data$row_names
  )
  rows$output <- rep(outputs, each = length(fold))
  weights <- is_informative_row(data) * (frequencies %||% 1) * !is.na(table[, "observed"])
  average <- \(values) weighted.mean(values, weights)
  result <- list(
    rmse = sqrt(average((table[, "observed"] - table[, "mean"])^2)),
    crps = average(table[, "crps"]),
    log_score = average(table[, "log_score"]),
    coverage = average(compute_row_coverage(table, level, job)),
    rows = rows,
    level = level,
    refit = refit,
    response = data$response
  )
  structure(result, class = "rkhs_cv")
}

# Whether each row is in its interval. A row with a frequency gets the probability of that, since
# each of its observations has its own quantile residual, uniform on a step of the cdf.
compute_row_coverage <- function(table, level, job) {
  if (!job$has_frequencies) {
    return(abs(table[, "residual"]) <= qnorm((1 + level) / 2))
  }
  step <- pmax(exp(table[, "log_score"]), .Machine$double.eps)
  start <- pnorm(table[, "residual"]) - job$uniforms * step
  compute_fraction_below <- \(p) pmin(pmax((p - start) / step, 0), 1)
  compute_fraction_below((1 + level) / 2) - compute_fraction_below((1 - level) / 2)
}

# The `fold` of each row of `data`, which is the fit's unless rows were divided.
assign_folds <- function(fit, folds) {
  data <- fit$data
  n <- length(data$y)
  if (n < 2) {
    abort("`fit` has too few rows to cross-validate.")
  }
  if (length(folds) == 1) {
    return(assign_random_folds(data, check_number(folds, "folds", 2, whole = TRUE)))
  }
  if (!is.atomic(folds) || !is.null(dim(folds))) {
    abort("`folds` must be a number or a vector of labels, not {describe_value(folds)}.")
  }
  if (length(folds) != n) {
    has_dropped_rows <- !is.null(data$na.action) || !is.null(fit$call$subset)
    if (!has_dropped_rows || length(folds) < max(data$rows)) {
      abort("`folds` has {length(folds)} label{?s} for ", "{n} row{?s}.")
    }
    folds <- folds[data$rows]
  }
  if (anyNA(folds)) {
    abort("`folds` is missing in row {data$rows[is.na(folds)][1]}.")
  }
  if (all(folds == folds[1])) {
    abort("`folds` must have at least two different labels.")
  }
  list(data = data, fold = unname(folds))
}

assign_random_folds <- function(data, fold_count) {
  n <- length(data$y)
  row_order <- compute_canonical_order(NULL, data$x, data$y, rep_len(data$weights %||% 1, n))
  fold <- integer(n)
  fold[row_order[order(generate_fixed_normals(1, n))]] <- rep_len(seq_len(min(n, fold_count)), n)
  counts <- count_row_copies(get_frequencies(data) %||% rep(1, n))
  divided <- row_order[counts[row_order] > 1]
  if (length(divided) == 0) {
    return(list(data = data, fold = fold))
  }
  # Each observation of a divided row gets a uniformly random fold.
  probabilities <- rep(1, min(n, fold_count))
  shares <- with_fixed_seed(sapply(counts[divided], rmultinom, n = 1, prob = probabilities))
  parts <- which(shares > 0, arr.ind = TRUE)
  index <- c(seq_len(n)[-divided], divided[parts[, 2]])
  weights <- c(data$weights[-divided], shares[parts])
  data <- replace(take_rows(data, sort(index)), "weights", list(weights[order(index)]))
  list(data = data, fold = c(fold[-divided], parts[, 1])[order(index)])
}

predict_folds <- function(fold_rows, job) {
  if (count_workers() > 1) {
    return(map_on_workers(fold_rows, predict_held_out, job = job))
  }
  report_progress <- new_progress_reporter("Cross-validating", TRUE, length(fold_rows))
  lapply(fold_rows, function(indices) {
    (report_progress %||% invisible)()
    predict_held_out(indices, job)
  })
}

# The table of tabulate_forecasts() for `test_indices`, from a fit to the remaining rows.
predict_held_out <- function(test_indices, job) {
  rows <- c(take_rows(job$data, test_indices), is_training = TRUE)
  error_context <- paste("Without the fold of row", rows$rows[1])
  training_data <- take_rows(job$data, -test_indices)
  fit <- with_error_context(refit_to_rows(job$fit, training_data, job$refit), error_context)
  if (sum(is.na(coef(fit))) > job$aliased_count) {
    abort("{error_context}, some coefficient of `trend` cannot be estimated. Choose other `folds`.")
  }
  if (job$has_frequencies) {
    rows$weights[] <- 1
  }
  forecasts <- predict_forecasts(fit, rows, list(noise_var = rows$noise_var))
  tabulate_forecasts(forecasts, rows, job$uniforms[test_indices], scores = TRUE)
}

#' @rdname gp_cv
#' @export
print.rkhs_cv <- function(x, digits = 4, ...) {
  parameters <- if (x$refit) "with refits" else "at the fit's parameters"
  print_message(
    "Cross-validation of {x$response}: {format_counted_noun(nrow(x$rows), 'row')} in ",
    "{format_counted_noun(length(unique(x$rows$fold)), 'fold')}, {parameters}"
  )
  print_fields(c(
    signif(c(RMSE = x$rmse, CRPS = x$crps, `Log score` = x$log_score), digits),
    Coverage = paste(format_percent(x$coverage), "of the", format_percent(x$level), "intervals")
  ))
  invisible(x)
}

#' @rdname gp_cv
#' @export
as.data.frame.rkhs_cv <- function(x, ...) x$rows

#' @rdname gp_cv
#' @export
plot.rkhs_cv <- function(x, ...) {
  plot_residuals(x$rows, "cross-validated mean", x$response, ...)
  invisible(x)
}
