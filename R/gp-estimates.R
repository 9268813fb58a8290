# The tables of estimates that summary(), tidy() and confint() share.

# A data frame for each of `components`, with intervals at `level`.
tabulate_estimates <- function(
  fit,
  level = 0.95,
  components = c("trend", "kernel", "noise"),
  covariances = compute_part_covariances(fit)
) {
  p <- (1 + check_number(level, "level", 0, 1, open = TRUE)) / 2
  lapply(setNames(nm = components), function(component) {
    switch(
      component,
      trend = tabulate_trend_estimates(fit, p, covariances),
      kernel = tabulate_parameter_estimates(fit, p, covariances),
      noise = tabulate_noise_estimates(fit, p)
    )
  })
}

# `compute_limit` is a function of the sign. Estimates without `df` get no test: for a variance, 0
# is on the boundary, where the Wald test is invalid.
new_estimate_table <- function(term, estimate, std_error, compute_limit, df = NA_real_) {
  df <- rep_len(df, length(estimate))
  statistic <- replace(estimate / std_error, is.na(df), NA)
  columns <- list(
    estimate = estimate,
    std.error = std_error,
    statistic = statistic,
    df = df,
    p.value = 2 * pt(-abs(statistic), df),
    conf.low = compute_limit(-1),
    conf.high = compute_limit(1)
  )
  new_frame(c(list(term = as.character(term)), lapply(columns, as.double)))
}

tabulate_trend_estimates <- function(fit, p, covariances) {
  trend <- infer_trend(fit, compute_trend_variances, covariances)
  estimate <- c(compute_trend_coefficients(fit))
  std_error <- replace(sqrt(trend$covariance), is.na(estimate), NA)
  df <- replace(compute_marginal_df(trend$sensitivity), is.na(estimate), NA)
  compute_limit <- \(sign) estimate + sign * qt(p, df) * std_error
  new_estimate_table(make_coefficient_names(fit), estimate, std_error, compute_limit, df)
}

tabulate_parameter_estimates <- function(fit, p, covariances) {
  table <- tabulate_fit_parameters(fit)
  std_error <- sqrt(diag(compute_parameter_covariance(table, covariances)))
  compute_limit <- \(sign) shift_parameters(table, sign * qnorm(p) * std_error)
  new_estimate_table(names(table$value), table$value, std_error, compute_limit)
}

# Moves each parameter by `step` to first order, on a scale that keeps it within its domain.
shift_parameters <- function(table, step) {
  value <- table$value
  excess <- value - table$floor
  shifted <- ifelse(table$floor > -Inf, table$floor + excess * exp(step / excess), value + step)
  r <- value[table$is_correlation]
  shifted[table$is_correlation] <- tanh(atanh(r) + step[table$is_correlation] / (1 - r^2))
  p <- value[table$is_proportion]
  shifted[table$is_proportion] <- plogis(qlogis(p) + step[table$is_proportion] / (p * (1 - p)))
  shifted
}

# The noise variance at each level of the factors of a formula for `noise_var`.
tabulate_noise_estimates <- function(fit, p) {
  tables <- lapply(get_named_parts(fit), function(part) {
    levels <- build_noise_levels(part)
    if (!is.null(levels)) {
      dispersion <- get_dispersion_predictor(part)
      unit <- get_noise_unit(part)
      rows <- encode_dispersion_rows(dispersion$data$trend, levels$x)
      list(
        term = paste0(names(unit), "[", levels$labels, "]"),
        estimate = unit * predict_dispersion_factors(dispersion, levels$x),
        log_sd = evaluate_posterior(dispersion, rows, sd = TRUE)$sd
      )
    }
  })
  collect <- \(name) lapply(tables, `[[`, name)
  estimate <- as.double(unlist(collect("estimate")))
  log_sd <- unlist(collect("log_sd"))
  compute_limit <- \(sign) estimate * exp(sign * qnorm(p) * log_sd)
  new_estimate_table(join_names(collect("term")), estimate, estimate * log_sd, compute_limit)
}

# What the factors of the dispersion predictor multiply, with its name.
get_noise_unit <- function(part) {
  if (length(part$noise_var)) c(noise_var = part$noise_var[[1]]) else c(relative_dispersion = 1)
}

is_factor_input <- function(inputs) {
  inputs$categorical == 1 | vapply(seq_along(inputs$names), \(j) is.logical(inputs$types[[j]]), NA)
}

# The noise inputs `x` at each observed combination of their factors' levels, with the others at
# their medians, and its `labels`. NULL if there is no such factor.
build_noise_levels <- function(part) {
  inputs <- part$data$noise_inputs
  is_factor <- is_factor_input(inputs)
  if (!any(is_factor)) {
    return(NULL)
  }
  x <- part$data$noise_x[is_informative_row(part$data), , drop = FALSE]
  x[, !is_factor] <- rep(apply(x[, !is_factor, drop = FALSE], 2, median), each = nrow(x))
  x <- x[do.call(order, split_matrix_columns(x)), , drop = FALSE]
  x <- x[c(TRUE, rowSums(x[-1, , drop = FALSE] != x[-nrow(x), , drop = FALSE]) > 0), , drop = FALSE]
  frame <- build_input_frame(inputs, x)[is_factor]
  list(x = x, labels = do.call(paste, c(unname(Map(paste, names(frame), "=", frame)), sep = ", ")))
}
