# Effective degrees of freedom and a test for each term of an additive model; see ?gp_additive.

# One row for each term of the kernel's sum and each grouping, of each location predictor.
tabulate_term_tests <- function(fit) {
  predictors <- get_location_predictors(fit)
  tables <- lapply(predictors, test_predictor_terms)
  names(tables) <- if (length(tables) > 1) vapply(predictors, get_predictor_label, "")
  table <- do.call(rbind, unname(tables))
  replace(table, "term", list(join_names(lapply(tables, `[[`, "term"))))
}

# The same as a matrix, for a formula with smooth terms; otherwise NULL.
tabulate_formula_term_tests <- function(fit) {
  if (length(fit$data$formula_terms)) {
    table <- tabulate_term_tests(fit)
    `rownames<-`(as.matrix(table[-1]), table$term)
  }
}

get_predictor_label <- function(predictor) {
  data <- predictor$data
  if (is.null(predictor$class_index)) {
    data$label %||% data$response
  } else {
    as.character(data$classes[predictor$class_index])
  }
}

test_predictor_terms <- function(predictor) {
  labels <- make_term_names(predictor)[-1]
  posterior <- build_additive_posterior(predictor)
  if (is.null(posterior)) {
    return(data.frame(term = labels, edf = NA_real_, statistic = NA_real_, p.value = NA_real_))
  }
  names <- get_grouping_names(predictor$data)
  kernel_count <- length(posterior$solver$terms)
  term_index <- c(seq_len(kernel_count), kernel_count + match(names, unique(names)))
  summaries <- summarize_additive_terms(posterior)
  edf <- ncol(posterior$sites$basis) + sum(vapply(summaries, `[[`, 0, "edf"))
  residual_df <- max(1, count_observations(predictor$data) - edf)
  residual_df <- if (predictor$spec$estimate_noise) residual_df else Inf
  tests <- vapply(split(summaries, term_index), test_term, numeric(3), residual_df)
  # A kernel fitted to noise favours the noise's shape, so such terms are tested with a fixed one.
  has_levels <- vapply(posterior$solver$terms, `[[`, 0, "level_count") > 1
  weak_terms <- which(!has_levels & !tests[3, seq_len(kernel_count)] < clear_term_p_value)
  if (length(weak_terms)) {
    reference <- factorize_model(with_reference_kernels(posterior, predictor, weak_terms))
    summaries <- summarize_additive_terms(reference)[weak_terms]
    tests[-1, weak_terms] <- vapply(
      summaries,
      \(term) test_term(list(term), residual_df)[-1],
      c(0, 0)
    )
  }
  tests <- unname(tests)
  data.frame(term = labels, edf = tests[1, ], statistic = tests[2, ], p.value = tests[3, ])
}

clear_term_p_value <- 1e-5 # fitting a kernel to noise lowers a p-value by a far smaller factor

# The prior against which a weak term is tested: rough, so that it spans many degrees of freedom,
# and small beside the noise, so that it hardly affects the other terms. Its length-scale is a
# multiple of the input's range, and its variance one of that of the mean of all rows.
reference_term_parameters <- c(scale = 0.5, periodic_lengthscale = 1, smoothness = 1.5, weight = 20)

with_reference_kernels <- function(posterior, predictor, terms) {
  program <- posterior$kernel
  parameters <- program$parameters
  kind <- replace(parameters$kind, parameters$field == "weights", "weight")
  ranges <- compute_kernel_point_ranges(predictor$data$inputs, posterior$sites$x)
  units <- rep(1, length(kind))
  units[kind == "scale"] <- vapply(parameters$columns[kind == "scale"], \(j) max(ranges[j]), 0)
  units[kind == "weight"] <- posterior$likelihood$noise_ratio /
    sum(1 / posterior$sites$relative_noise)
  is_changed <- find_parameter_terms(predictor$kernel, parameters) %in%
    terms &
    kind %in% names(reference_term_parameters) &
    (kind != "weight" | parameters$owner == 1) &
    units > 0
  values <- (units * reference_term_parameters[kind])[program$source]
  posterior$kernel$values[is_changed[program$source]] <- values[is_changed[program$source]]
  posterior
}

# The predictor's posterior on the additive solver, at the same parameters and working data. NULL
# if that solver does not apply.
build_additive_posterior <- function(predictor) {
  posterior <- predictor$posterior
  if (!is.null(posterior$solver$terms)) {
    return(posterior)
  }
  setup <- list(
    data = predictor$data,
    spec = predictor$spec,
    kernel = predictor$kernel %||% predictor$spec$kernel,
    model = posterior
  )
  setup$spec$solver <- solvers$additive$label
  if (!is_additive_model(setup)) {
    return(NULL)
  }
  while (!is.null(setup)) {
    setup$model <- posterior <- factorize_with_jitter(
      with_solver(setup$model, setup, solvers$additive),
      setup
    )
    setup <- refine_additive_terms(setup, list(model = posterior))
  }
  posterior
}

# In the eigenbasis of its features' posterior covariance, a term's data are independent scores z,
# which are standard normal if the term is 0. The posterior mean multiplies each by a `shrinkage`
# in (0, 1). The levels of a term with levels are treated as independent.
compute_term_scores <- function(summary) {
  means <- c(summary$means)
  variances <- c(summary$variances)
  if (length(summary$covariance) > 1) {
    spectrum <- eigen(summary$covariance, symmetric = TRUE)
    means <- c(crossprod(spectrum$vectors, means))
    variances <- pmax(spectrum$values, .Machine$double.eps)
  }
  is_informed <- 1 - variances > min_term_shrinkage
  variances <- variances[is_informed]
  cbind(shrinkage = 1 - variances, square = means[is_informed]^2 / variances / (1 - variances))
}

min_term_shrinkage <- 1e-9 # below this, rounding dominates a score

# The tests' alternatives, as effective degrees of freedom. Each has good power for about twice and
# half its own.
term_test_edfs <- c(1, 2.5, 6, 15)

# sum(shrinkage * z^2) is the most powerful statistic against the prior with that shrinkage. The
# fitted variance depends on z, so the test instead rescales the prior to several fixed sizes.
test_term <- function(summaries, residual_df) {
  scores <- do.call(rbind, lapply(summaries, compute_term_scores))
  edf <- sum(scores[, "shrinkage"])
  if (nrow(scores) == 0) {
    return(c(0, 0, 1))
  }
  log_ratios <- qlogis(scores[, "shrinkage"])
  level_count <- ncol(summaries[[1]]$means)
  sizes <- unique(pmin(term_test_edfs * level_count, 0.9 * nrow(scores)))
  p_values <- vapply(sizes, FUN.VALUE = 0, function(size) {
    shift <- uniroot(\(shift) sum(plogis(log_ratios + shift)) - size, c(-50, 50), tol = 1e-3)$root
    weights <- plogis(log_ratios + shift)
    compute_quadratic_form_tail(sum(weights * scores[, "square"]), weights, residual_df)
  })
  c(edf, sum(scores[, "shrinkage"] * scores[, "square"]) / edf, combine_p_values(p_values))
}

# P(sum(weights * z^2) / s^2 > value), where s^2 is a mean square on `df` degrees of freedom. The
# numerator is approximated by a shifted chi-square with its first three cumulants (Imhof 1961).
compute_quadratic_form_tail <- function(value, weights, df) {
  sums <- c(sum(weights), sum(weights^2), sum(weights^3))
  numerator_df <- sums[2]^3 / sums[3]^2
  ratio <- 1 + (value - sums[1]) / sqrt(sums[2] * numerator_df)
  pf(ratio, numerator_df, df, lower.tail = FALSE)
}

# The Cauchy combination, which holds its size for dependent tests (Liu and Xie 2020).
combine_p_values <- function(p_values) {
  quantiles <- qcauchy(pmin(p_values, max_combined_p_value), lower.tail = FALSE)
  pcauchy(mean(quantiles), lower.tail = FALSE)
}

max_combined_p_value <- 0.99 # a p-value near 1 would otherwise cancel any other
