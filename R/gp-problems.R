# The diagnostic tests of gp_check(). Each takes the `fit`, its leave-one-out results `loo` and the
# interval `level`, and returns a message or NULL. A finding must be statistically significant and
# exceed a minimum effect size.

# The significance level of each of the four tests that can give a false positive.
diagnostic_significance <- 0.005

# Leave-one-out results for the rows with positive sd: the row `index`, the `mean`, `sd` and
# standardised residual `z`, and `is_value`, which is FALSE for a derivative observation.
compute_loo_diagnostics <- function(fit, sampled) {
  table <- predict_leave_one_out(fit, sampled)
  index <- setdiff(which(table[, "sd"] > 0 & is_informative_row(fit$data)), fit$data$remainder)
  orders <- fit$data$orders
  sd_inflation <- fit$widening %||% 1
  list(
    index = index,
    mean = table[index, "mean"],
    sd = table[index, "sd"] * sd_inflation,
    z = table[index, "residual"] / sd_inflation,
    is_value = if (is.null(orders)) rep(TRUE, length(index)) else rowSums(orders)[index] == 0
  )
}

# The ratio of out-of-sample errors to leave-one-out errors, whose hyperparameters use all rows: the
# square root of Akaike's final prediction error factor. Hyperparameter averaging widens the
# intervals by about the same factor.
compute_optimism_factor <- function(fit) {
  predictor <- get_predictor(fit)
  parameter_ratio <- min(predictor$estimate$count / nobs(fit), 0.8)
  if (is.null(predictor$hyperparameter_mixture)) {
    sqrt((1 + parameter_ratio) / (1 - parameter_ratio))
  } else {
    1
  }
}

# The fraction of rows outside their intervals if a one-sided binomial test rejects; else NULL.
test_undercoverage <- function(abs_z, level, alpha) {
  miss_count <- sum(abs_z > qnorm((1 + level) / 2))
  p <- pbinom(miss_count - 1, length(abs_z), 1 - level, lower.tail = FALSE)
  if (p < alpha) miss_count / length(abs_z)
}

# If every candidate kernel is misspecified, the selected one can be overconfident. For a default
# fit whose 95% leave-one-out intervals undercover significantly, returns the sd multiplier that
# restores coverage; else NULL. The test has too little power under 100 rows.
compute_sd_inflation <- function(fit) {
  spec <- fit$spec
  is_default <- !is.null(fit$candidates) && estimation_methods[[spec$method]]$prior
  is_exact <- !get_inference(get_predictor(fit)$posterior)$is_iterative
  if (is_default && is.null(spec$variance) && is_exact && nobs(fit) >= 100) {
    abs_z <- compute_optimism_factor(fit) * abs(compute_loo_diagnostics(fit, sampled = TRUE)$z)
    if (!is.null(test_undercoverage(abs_z, 0.95, 0.02))) {
      quantile(abs_z, 0.95, names = FALSE) / qnorm(0.975)
    }
  }
}

detect_undercoverage <- function(fit, loo, level) {
  abs_z <- compute_optimism_factor(fit) * abs(loo$z)
  miss_rate <- test_undercoverage(abs_z, level, diagnostic_significance)
  if (isTRUE(miss_rate > 1.5 * (1 - level))) {
    family <- get_response_family(fit$data)
    advice <- family$suggest_estimation(fit$spec) %||% ""
    message <- format_message(
      "The intervals are too narrow: expect them to hold {format_percent(1 - miss_rate)} of new ",
      "rows. Try a rougher `kernel`{advice}."
    )
    paste(c(message, family$overdispersion_advice), collapse = " ")
  }
}

suggest_variance_estimation <- function(spec) {
  if (!spec$estimate_noise || !is.null(spec$variance)) {
    ", and let `noise_var` and `variance` be estimated"
  }
}

suggest_noise_formula <- function(data, name) {
  if (!name %in% data$noise_inputs$names) {
    format_message(
      "Let the noise change, with `noise_var = ~{if (is.na(name)) '.' else name}`; or use ",
      "another `family`, `weights` or a transformed response."
    )
  }
}

# The Fligner-Killeen test, which is robust to heavy tails, across the levels of each factor and the
# quintile bins of each other input and of the mean.
detect_heteroscedasticity <- function(fit, loo, level) {
  abs_z <- abs(loo$z[loo$is_value])
  n <- length(abs_z)
  if (n < 20 || min(abs_z) == max(abs_z)) {
    return(NULL)
  }
  inputs <- fit$data$inputs
  # For unordered classes the mean is that of the observed class, so it depends on the residual.
  # Replicates' means depend on the omitted response too, so they are averaged by site.
  site <- get_predictor(fit)$coding$site[loo$index]
  mean <- if (is.null(fit$data$class_order)) average_by_site(loo$mean, site)
  covariates <- cbind(fit$data$x[loo$index, , drop = FALSE], mean)[loo$is_value, , drop = FALSE]
  scores <- qnorm((1 + rank(abs_z) / (n + 1)) / 2)
  scores <- (scores - mean(scores)) / sd(scores)
  tests <- vapply(seq_len(ncol(covariates)), FUN.VALUE = c(0, 0), function(j) {
    values <- covariates[, j]
    if (!isTRUE(inputs$categorical[j] == 1)) {
      values <- findInterval(values, quantile(values, 1:4 / 5, names = FALSE))
    }
    sums <- rowsum(cbind(1, scores, abs_z), values)
    p <- pchisq(sum(sums[, 2]^2 / sums[, 1]), max(1, nrow(sums) - 1), lower.tail = FALSE)
    c(p, exp(diff(range(log(sums[, 3] / sums[, 1])))))
  })
  # Adjacent residuals of noise-free data are strongly dependent, hence the stricter level.
  alpha <- diagnostic_significance / 10 / ncol(covariates)
  significant <- which(tests[1, ] < alpha & tests[2, ] > 1.5)
  if (length(significant)) {
    min_p_index <- significant[which.min(tests[1, significant])]
    name <- inputs$names[min_p_index]
    advice <- get_response_family(fit$data)$suggest_noise_model(fit$data, name) %||%
      "Try another `family`, or give those rows lower `weights`."
    format_message(
      "The errors are {signif(tests[2, min_p_index], 2)} times larger at some values of ",
      "{if (is.na(name)) 'the mean' else format_code(name)} than at others. {advice}"
    )
  }
}

average_by_site <- function(values, site) {
  group <- match(site, unique(site))
  (sum_by_group(values, group) / tabulate(group))[group]
}

# Tests the largest absolute residual (Bonferroni) and the count beyond 3.5 (binomial).
detect_outliers <- function(fit, loo, level) {
  abs_z <- abs(loo$z)
  n <- length(abs_z)
  tail_probability <- 2 * pnorm(-3.5)
  outlier_count <- sum(abs_z > 3.5)
  has_excess <- outlier_count > 3 * tail_probability * n &&
    pbinom(outlier_count - 1, n, tail_probability, lower.tail = FALSE) < diagnostic_significance / 5
  has_extreme <- outlier_count > 0 && 2 * n * pnorm(-max(abs_z)) < diagnostic_significance / 5
  if (has_excess || has_extreme) {
    rows <- unique(fit$data$rows[loo$index[order(-abs_z)[seq_len(outlier_count)]]])
    family <- get_response_family(fit$data)
    message <- format_message(
      "{cli::qty(length(rows))}Row{?s} {format_list(rows)} {cli::qty(length(rows))}",
      "{?is/are up to} {round(max(abs_z), 1)} sds from the prediction. ",
      "Leave out any mistakes with `subset`."
    )
    paste(c(message, family$outlier_advice %||% family$overdispersion_advice), collapse = " ")
  }
}

detect_family_mismatch <- function(fit, loo, level) {
  y <- fit$data$y[loo$index[loo$is_value]]
  if (length(y) >= 10 && min(y) >= 0 && min(y) < max(y)) {
    get_response_family(fit$data)$detect_mismatch(fit, loo, y)
  }
}

# For a Gaussian fit to the non-negative responses `y`.
detect_bounded_response <- function(fit, loo, y) {
  mean <- loo$mean[loo$is_value]
  sd <- loo$sd[loo$is_value]
  # The expected number of predictions outside the bounds of a bounded response.
  upper_tails <- if (max(y) <= 1) pnorm(1, mean, sd, lower.tail = FALSE)
  out_of_bounds_count <- sum(pnorm(0, mean, sd), upper_tails)
  # Counts have zeros or near-Poisson dispersion. Over a narrow range a Gaussian model suffices.
  is_count <- all(y == round(y)) &&
    max(y) > 2 * min(y) &&
    (sum(y == 0) > 1 || abs(log(mean((y - mean)^2) / mean(y))) < 0.6)
  if (all(y == 0 | y == 1)) {
    "The response is 0 or 1, so the intervals mean little. Use `family = binomial`."
  } else if (is_count) {
    paste(
      "The response looks like a count, whose spread grows with its mean.",
      "Use `family = poisson` or `\"negative_binomial\"`."
    )
  } else if (out_of_bounds_count > max(-log(diagnostic_significance / 5), 0.02 * length(y))) {
    advice <- "Use `family = Gamma(\"log\")` or `\"beta\"`, or put its `log()` in the formula."
    advice <- if (min(y) == 0) two_part_advice else advice
    paste("The response is bounded, and the intervals cross the bound.", advice)
  }
}

two_part_advice <- "Fit whether it is 0 with `family = binomial`, and its other rows separately."

# Compares the number of zero counts among the rows `index` with its predictive distribution.
detect_excess_zeros <- function(fit, index) {
  family <- get_response_family(fit$data)
  if (!identical(family$boundaries, 0) || !is.null(fit$data$inputs$output)) {
    return(NULL)
  }
  rows <- take_rows(fit$data, index[select_evenly_spaced_indices(length(index), 5000)])
  forecasts <- predict_forecasts(fit, c(rows, is_training = TRUE), list())
  p <- compute_cumulative_probability(forecasts[[1]], 0)
  weights <- rows$weights %||% rep(1, length(p))
  observed <- weighted.mean(rows$y == 0, weights)
  expected <- weighted.mean(p, weights)
  sd <- sqrt(sum(weights^2 * p * (1 - p))) / sum(weights)
  if (observed - expected > max(qnorm(1 - diagnostic_significance / 5) * sd, 0.05)) {
    format_message(
      "{format_percent(observed)} of the counts are 0, where the fit expects ",
      "{format_percent(expected)}. {family$overdispersion_advice %||% two_part_advice}"
    )
  }
}

detect_shape_violation <- function(fit, loo, level) {
  if (is_shape_rejected(fit)) {
    paste(describe_shape_rejection(get_predictor(fit)), "Change `shape`, or leave it out.")
  }
}

# Tests lag-1 autocorrelation along each input and in spatial order; with one input, up to lag 60.
detect_residual_correlation <- function(fit, loo, level) {
  predictor <- get_predictor(fit)
  site <- predictor$coding$site[loo$index[loo$is_value]]
  sums <- rowsum(cbind(1, loo$z)[loo$is_value, , drop = FALSE], site)
  n <- nrow(sums)
  if (n < 20 || min(sums[, 2]) == max(sums[, 2]) || !has_process(fit$data)) {
    return(NULL)
  }
  scores <- qnorm(rank(sums[, 2] / sqrt(sums[, 1])) / (n + 1))
  x <- predictor$posterior$sites$x[sort(unique(site)), , drop = FALSE]
  orderings <- lapply(seq_len(ncol(x)), \(j) order(x[, j]))
  if (ncol(x) > 1) {
    orderings <- c(orderings, list(compute_spatial_order(x, compute_input_ranges(x))))
  }
  lags <- if (ncol(x) == 1) min(60, n %/% 5) else 1
  excess <- vapply(orderings, FUN.VALUE = 0, function(permutation) {
    r <- acf(scores[permutation], lags, plot = FALSE)$acf[-1]
    # Under the model the lag-1 correlation is negative, and induces its square at lag 2.
    max(r) - min(r[1], 0)^2
  })
  critical_value <- qnorm(diagnostic_significance / length(orderings) / lags, lower.tail = FALSE) /
    sqrt(n)
  if (max(excess) > max(critical_value, 0.15)) {
    input_name <- format_code(fit$data$inputs$names)[which.max(excess)]
    direction <- if (is.na(input_name)) "between neighbours" else paste("along", input_name)
    is_chosen <- isTRUE(fit$spec$chooses_kernel)
    advice <- if (is_chosen) "Give a `kernel` with" else "Let `kernel` be chosen, or add"
    format_message(
      "The residuals are correlated ({signif(max(excess), 2)}) {direction}, so the fit misses ",
      "structure. {advice} a short or periodic term."
    )
  }
}

# The same at lag 1 within the levels of each grouping, along each numeric variable.
detect_grouped_correlation <- function(fit, loo, level) {
  data <- fit$data
  if (is.null(data$groupings)) {
    return(NULL)
  }
  variables <- get_user_variables(data)
  scores <- qnorm(rank(loo$z) / (length(loo$z) + 1))
  tie_breaks <- generate_fixed_uniforms(data)[loo$index]
  cases <- expand.grid(j = which(variables$inputs$categorical == 0), k = seq_along(data$groupings))
  for (i in seq_len(nrow(cases))) {
    group <- data$levels[loo$index, cases$k[i]]
    permutation <- order(group, variables$x[loo$index, cases$j[i]], tie_breaks)
    sorted <- scores[permutation]
    products <- (sorted[-1] * utils::head(sorted, -1))[diff(group[permutation]) == 0]
    critical_value <- qnorm(1 - diagnostic_significance / nrow(cases)) / sqrt(length(products))
    if (isTRUE(mean(products) > max(critical_value, 0.15))) {
      return(format_message(
        "The residuals are correlated ({signif(mean(products), 2)}) along ",
        "`{variables$inputs$names[cases$j[i]]}` within the levels of ",
        "`{get_grouping_names(data)[cases$k[i]]}`. Make both inputs of the formula, so that each ",
        "level has its own curve."
      ))
    }
  }
}

detect_small_sample <- function(fit, loo, level) {
  n <- nobs(fit)
  predictor <- get_predictor(fit)
  parameter_count <- predictor$estimate$count
  if (n < max(10, parameter_count * if (is.null(predictor$hyperparameter_mixture)) 10 else 2)) {
    advice <- paste0(
      "",
      if (parameter_count > 3) ", or give a `kernel` with fewer parameters",
      if (fit$spec$method != "bayes") get_model_advice(fit)$averaging
    )
    format_message(
      "There are too few rows to judge the intervals: {n} for ",
      "{format_counted_noun(parameter_count, 'parameter')}. Add rows{advice}."
    )
  }
}

diagnostic_tests <- list(
  coverage = detect_undercoverage,
  spread = detect_heteroscedasticity,
  outliers = detect_outliers,
  family = detect_family_mismatch,
  shape = detect_shape_violation,
  correlation = \(...) detect_grouped_correlation(...) %||% detect_residual_correlation(...),
  few_rows = detect_small_sample
)
