#' @rdname gp_methods
#' @export
print.rkhs_gp <- function(x, digits = 4, ...) {
  x <- validate_and_migrate_fit(x, "x")
  if (!is.null(x$parts)) {
    return(print_parts(x, x$parts, digits))
  }
  print_header(x, digits)
  table <- tabulate_fit_parameters(x)
  if (any(table$block == "kernel")) {
    rows <- which(table$block == "kernel")
    print_parameters(label_fit_parameters(x), cbind(estimate = table$value), digits, rows)
  }
  print_notes(x)
}

# `parts` are those of the fit `x`, or their summaries.
print_parts <- function(x, parts, digits) {
  weights <- x$loadings$weights
  names <- colnames(x$data$outputs) %||% x$data$classes
  shown <- utils::head(parts, if (nrow(weights) < ncol(weights)) 1 else max_stacked_outputs)
  count <- format_counted_noun(length(names), if (is.null(x$data$outputs)) "level" else "output")
  heading <- format_message(
    "{count} ({format_list(names)}) in {format_counted_noun(nobs(x), 'row')}, ",
    "{x$loadings$description}; {format_log_likelihood(x, digits)}"
  )
  is_shortened <- length(shown) < length(parts)
  suffix <- if (is_shortened) format_message(". Showing {length(shown)} of {length(parts)} parts.")
  print_notes(x, paste0(heading, suffix))
  for (part in shown) {
    cat("\n")
    print(part, digits = digits)
  }
  print_notes(x, c(character(), describe_missing_rows(x)))
}

format_log_likelihood <- function(x, digits) {
  paste("log-likelihood", format(c(logLik(x)), digits = digits + 2))
}

describe_missing_rows <- function(x) {
  if (!is.null(x$na.action)) paste0("(", naprint(x$na.action), ")")
}

label_fit_parameters <- function(fit) {
  predictors <- get_estimated_predictors(fit)
  do.call(
    rbind,
    Map(predictors, names(predictors), f = function(predictor, prefix) {
      labels <- build_parameter_labels(predictor)
      labels[, 1] <- trimws(paste(prefix, labels[, 1], recycle0 = TRUE))
      labels
    })
  )
}

print_header <- function(x, digits) UseMethod("print_header")

#' @export
print_header.default <- function(x, digits) {
  format_value <- function(values) toString(signif(values, digits))
  predictor <- get_predictor(x)
  distinct_count <- count_sites(predictor$posterior)
  has_replicates <- distinct_count < nobs(x) && is.null(x$random)
  sites <- if (has_replicates) paste(" at", format_counted_noun(distinct_count, "distinct input"))
  process <- describe_process(x, digits)
  rows <- format_counted_noun(nobs(x), "row")
  writeLines(format_message("{process$title} for {x$data$response}: {rows}{sites}"))
  estimates <- coef(x)
  component_count <- length(predictor$hyperparameter_mixture)
  mixture <- if (component_count > 0) paste(", averaged over", component_count, "parameter sets")
  method <- estimation_methods[[x$spec$method]]$label
  groupings <- vapply(names(x$random), describe_grouping, "", x, format_value)
  print_fields(c(
    process$kernel,
    Family = if (length(x$family)) describe_dispersion(x, digits),
    process$variance,
    Noise = if (!is.null(x$data$noise_x)) {
      describe_heteroscedastic_noise(x, format_value)
    } else if (length(x$noise_var)) {
      describe_noise(predictor, format_value)
    },
    Random = if (length(groupings)) paste(groupings, collapse = ". "),
    Trend = if (length(estimates)) {
      toString(paste(names(estimates), signif(estimates, digits)))
    } else {
      "none"
    },
    Solver = describe_solver(predictor),
    Method = paste0(method, mixture, "; ", format_log_likelihood(x, digits))
  ))
}

# The model's `title`, and its printed fields on the `kernel` and the `variance`.
describe_process <- function(x, digits) {
  terms <- select_kernel_terms(x$data$formula_terms)
  if (length(terms)) {
    labels <- format_list(vapply(terms, `[[`, "", "label"), max_items = 12)
    options <- unlist(lapply(terms, \(term) term$spec$unused_options))
    note <- if (length(options)) paste0("; not needed: ", toString(unique(options)))
    list(title = "Additive model", kernel = c(Terms = paste0(labels, note)))
  } else if (has_process(x$data)) {
    kernel <- paste0(format(x$spec$kernel, digits), if (!is.null(x$candidates)) " (chosen)")
    variance <- paste0(signif(x$variance, digits), if (!is.null(x$spec$variance)) " (given)")
    list(title = "Gaussian process", kernel = c(Kernel = kernel), variance = c(Variance = variance))
  } else {
    list(title = "Mixed model")
  }
}

# Prints the given `rows` of `numbers`, between the label columns and the unit column.
print_parameters <- function(labels, numbers, digits, rows = seq_len(nrow(labels))) {
  table <- cbind(labels[, -4, drop = FALSE], format_numbers(numbers, digits), unit = labels[, 4])
  table <- table[rows, , drop = FALSE]
  print_table(table[, colSums(table != "") > 0, drop = FALSE], colnames(numbers))
}

format_numbers <- function(numbers, digits) formatC(numbers, digits = digits, format = "g")

# Prints a character matrix, with the `numeric` columns right-aligned.
print_table <- function(table, numeric) {
  columns <- lapply(colnames(table), function(name) {
    format(c(name, trimws(table[, name])), justify = if (name %in% numeric) "right" else "left")
  })
  writeLines(trimws(do.call(paste, c(list(""), columns, sep = "  ")), "right"))
}

# The last step of a print method: writes `notes` and returns `x` invisibly.
print_notes <- function(x, notes = format_fit_notes(x)) {
  writeLines(strwrap(notes, exdent = 2))
  invisible(x)
}

print_fields <- function(fields) {
  labels <- format(paste0(names(fields), ":"))
  for (i in seq_along(fields)) {
    lines <- strwrap(fields[[i]], max(30, getOption("width") - nchar(labels[i]) - 2))
    cat(paste(format(c(labels[i], character(length(lines) - 1))), lines), sep = "\n")
  }
}

describe_grouping <- function(name, x, format_value) {
  covariance <- x$random[[name]]
  sd <- sqrt(diag(covariance))
  correlations <- (covariance / tcrossprod(sd))[lower.tri(covariance)]
  labels <- x$data$groupings[[match(name, get_grouping_names(x$data))]]$labels
  sds <- toString(paste(rownames(covariance), vapply(sd, format_value, "")))
  is_correlated <- isTRUE(any(correlations != 0))
  suffix <- if (is_correlated) paste0("; correlation ", toString(round(correlations, 2)))
  format_message("{name} ({format_counted_noun(length(labels), 'level')}): sd of {sds}{suffix}")
}

describe_dispersion <- function(x, digits) {
  values <- toString(paste(names(x$dispersion), signif(x$dispersion %||% numeric(), digits)))
  paste0(describe_family(get_response_family(x$data)), if (nzchar(values)) "; ", values)
}

describe_heteroscedastic_noise <- function(x, format_value) {
  unit <- get_noise_unit(x)
  format_sd <- \(factors) vapply(sqrt(unit * factors), format_value, "")
  inputs <- x$data$noise_inputs
  levels <- if (all(is_factor_input(inputs))) build_noise_levels(x)
  description <- if (length(levels$labels) %in% seq_len(max_printed_noise_levels)) {
    factors <- predict_dispersion_factors(get_dispersion_predictor(x), levels$x)
    toString(paste0(format_sd(factors), " (", levels$labels, ")"))
  } else {
    limits <- unique(format_sd(range(get_training_factors(x))))
    paste0(paste(limits, collapse = " to "), ", changing with ", format_list(inputs$names))
  }
  paste(c(noise_var = "sd", relative_dispersion = "relative sd")[[names(unit)]], description)
}

# More levels than this take over two lines, and are left to summary().
max_printed_noise_levels <- 6

describe_noise <- function(x, format_value) {
  if (x$spec$estimate_noise) {
    orders <- if (!is.null(x$coding$groups)) {
      paste0(" (", if (is.null(x$data$inputs$output)) "derivative ", x$coding$groups, ")")
    }
    sds <- vapply(sqrt(x$noise_var + diag(x$shared_noise %||% matrix(0))), format_value, "")
    return(paste("sd", toString(paste0(sds, orders))))
  }
  sd_range <- unique(sqrt(range(x$noise_var)))
  description <- if (all(sd_range == 0)) {
    "none"
  } else {
    paste("sd", paste(vapply(sd_range, format_value, ""), collapse = " to "), "(given)")
  }
  if (is.null(x$floor_kind)) {
    return(description)
  }
  reason <- c(
    `last bit` = "for the last bit of the data",
    rounding = "raised because the data look rounded",
    doubles = "the least jitter on the diagonal that doubles need"
  )
  floor <- signif(sqrt(x$noise_floor), 2)
  format_message("{description}; a floor of sd {floor}, {reason[[x$floor_kind]]}")
}

describe_solver <- function(x) {
  paste0(x$solver, " (", get_solver(x$posterior)$describe(x$posterior), ")")
}

format_fit_notes <- function(x) {
  describe_limit <- function(side) {
    names <- names(x$limits)[x$limits == side]
    if (length(names)) paste0("At the ", side, " limit: ", format_list(names, max_items = 12), ".")
  }
  c(
    if (has_zero_variance(x)) {
      "The trend fits the data exactly, so nothing else could be estimated."
    },
    if (any(x$data$is_copy)) {
      paste0("Rows that repeat another row, and are not counted: ", sum(x$data$is_copy), ".")
    },
    if (!x$converged) "The search for the parameters did not converge.",
    if (!is.null(x$widening)) {
      paste("Intervals are", signif(x$widening, 3), "times wider, so as to hold in leave-one-out.")
    },
    describe_limit("lower"),
    describe_limit("upper"),
    describe_missing_rows(x)
  )
}

#' @rdname gp_methods
#' @export
summary.rkhs_gp <- function(object, ...) {
  summary <- build_summary_tables(validate_and_migrate_fit(object))
  summary$check <- check_fit(summary$fit, sampled = TRUE)
  summary
}

build_summary_tables <- function(fit, covariances = compute_part_covariances(fit)) {
  tables <- tabulate_estimates(fit, covariances = covariances)
  columns <- c(
    estimate = "Estimate",
    std.error = "Std. Error",
    conf.low = "2.5 %",
    conf.high = "97.5 %"
  )
  test_columns <- c(df = "df", statistic = "t value", p.value = "Pr(>|t|)")
  as_matrix <- function(table, columns) {
    values <- as.double(unlist(table[names(columns)]))
    matrix(values, nrow(table), length(columns), dimnames = list(table$term, unname(columns)))
  }
  summary <- list(
    fit = fit,
    coefficients = as_matrix(tables$trend, c(columns, test_columns)),
    parameters = as_matrix(tables$kernel, columns),
    noise = as_matrix(tables$noise, columns),
    candidates = fit$candidates,
    terms = if (length(fit$predictors)) tabulate_formula_term_tests(fit)
  )
  summary$parts <- if (!is.null(fit$parts)) {
    Map(build_summary_tables, fit$parts, lapply(covariances, list))
  }
  structure(summary, class = "summary.rkhs_gp")
}

#' @export
print.summary.rkhs_gp <- function(x, digits = 4, ...) {
  if (is.null(x$parts)) {
    print_summary_tables(x, digits)
  } else {
    print_parts(x$fit, x$parts, digits)
  }
  if (!is.null(x$check)) {
    cat("\n")
    print(x$check)
  }
  invisible(x)
}

print_summary_tables <- function(x, digits) {
  print_header(x$fit, digits)
  print_notes(x$fit)
  print_estimates(x$coefficients, "Trend", digits)
  print_estimates(x$terms, "Smooth terms", digits)
  if (nrow(x$parameters) > 0) {
    cat("\nEstimated parameters:\n")
    print_parameters(label_fit_parameters(x$fit), x$parameters, digits)
  }
  print_estimates(x$noise, "Noise by level", digits)
  if (!is.null(x$candidates)) {
    cat("\nCandidate kernels, with their scores on so many distinct rows (lower is better):\n")
    table <- cbind(
      kernel = x$candidates$kernel,
      score = format(round(x$candidates$score, 1), nsmall = 1),
      rows = format_count(x$candidates$rows)
    )
    print_table(table, c("score", "rows"))
  }
}

print_estimates <- function(table, heading, digits) {
  if (NROW(table) > 0) {
    cat("\n", heading, ":\n", sep = "")
    print(noquote(format_numbers(table, digits)), right = TRUE)
  }
}
