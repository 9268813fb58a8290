# The additive terms of the linear predictor. `rows$term` selects some: 0 is the trend with any
# offset, followed by the terms of the kernel's sum and then the random effects of each grouping.

get_kernel_terms <- function(predictor) {
  if (has_process(predictor$data)) list_sum_terms(predictor$kernel) else list()
}

make_term_names <- function(predictor) {
  data <- predictor$data
  inputs <- data$inputs
  format_term <- function(term) {
    format_leaf <- function(leaf) {
      input_names <- if (!is.null(leaf$dims)) inputs$names[get_leaf_columns(leaf, inputs)]
      paste0(leaf$family, if (length(input_names)) paste0("(", toString(input_names), ")"))
    }
    format_sum <- \(parts, weights) paste0("(", paste(parts, collapse = " + "), ")")
    reduce_kernel(term, format_leaf, format_sum, \(a, b) paste(a, "*", b))
  }
  labels <- unlist(lapply(select_kernel_terms(data$formula_terms), `[[`, "label"))
  labels <- labels %||% data$term_names %||% vapply(get_kernel_terms(predictor), format_term, "")
  groupings <- data$groupings[!duplicated(get_grouping_names(data))]
  make.unique(c("trend", labels, vapply(groupings, \(g) g$term_label %||% g$name, "")), " ")
}

# For each node of the kernel's program, whether it is one of these `terms` of the outermost sum.
flag_kernel_terms <- function(predictor, terms) {
  vapply(
    predictor$posterior$kernel$nodes,
    \(node) identical(node$owner, 1L) && node$term %in% terms,
    NA
  )
}

# Restricts the result of prepare_solver_rows() to the sum of some `terms`.
restrict_rows_to_terms <- function(predictor, rows, terms) {
  kernel_terms <- seq_along(get_kernel_terms(predictor))
  rows$excluded_terms <- flag_kernel_terms(predictor, setdiff(kernel_terms, terms))
  rows$excluded_terms[1] <- !any(terms %in% kernel_terms)
  if (!0 %in% terms) {
    rows$basis[] <- rows$offset <- 0
  }
  if (!is.null(rows$levels)) {
    names <- get_grouping_names(predictor$data)
    rows$levels[, !(length(kernel_terms) + match(names, unique(names))) %in% terms] <- 0L
  }
  rows
}

# The kernel's terms whose mean over the rows a query must move to the trend. The additive solver
# has centred a formula's terms, except those that have a meaningful mean.
find_uncentred_terms <- function(predictor) {
  terms <- select_kernel_terms(predictor$data$formula_terms)
  if (length(terms) == 0) {
    return(seq_along(get_kernel_terms(predictor)))
  }
  needs_centring <- \(term) term$centring == "term" && is.null(term$multiplier)
  which(vapply(terms, needs_centring, NA) & !get_solver(predictor$posterior)$supports_centring)
}

# The training rows that have a weight and observe a value, with only the fields of a query.
get_centring_rows <- function(predictor, max_count = Inf) {
  data <- predictor$data
  index <- which(is_informative_row(data) & rowSums(get_derivative_orders(data)) == 0)
  index <- if (length(index)) index else seq_along(data$y)
  index <- index[order(predictor$coding$site[index])][select_evenly_spaced_indices(
    length(index),
    max_count
  )]
  take_rows(data[intersect(c("x", "extras", "basis"), names(data))], index)
}

# The covariance of a term with its mean comes from at most this many rows.
max_centring_rows <- 300

# Like evaluate_posterior(), for one term minus its mean over the training rows.
evaluate_centred_term <- function(predictor, rows, term, sd = FALSE, cov = FALSE) {
  rows$term <- term
  if (!term %in% find_uncentred_terms(predictor)) {
    return(evaluate_posterior(predictor, rows, sd, cov))
  }
  is_value <- rowSums(get_derivative_orders(rows)) == 0
  result <- evaluate_posterior(predictor, rows)
  result$mean <- result$mean - is_value * compute_term_mean(predictor, term)
  m <- nrow(rows$x)
  chunks <- if (cov) {
    list(seq_len(m))
  } else if (sd) {
    split_into_chunks(seq_len(m), max_centring_rows)
  }
  reference <- get_centring_rows(predictor, max_centring_rows)
  for (index in chunks) {
    chunk <- take_rows(rows, index)
    joint <- list(x = rbind(chunk$x, reference$x), term = term)
    joint$basis <- matrix(0, nrow(joint$x), length(predictor$data$trend$names) + 1)
    joint$orders <- if (!is.null(chunk$orders)) {
      rbind(chunk$orders, get_derivative_orders(reference))
    }
    covariance <- evaluate_posterior(predictor, joint, TRUE, TRUE)$covariance
    own <- seq_along(index)
    cross <- outer(rowMeans(covariance[own, -own, drop = FALSE]), is_value[index])
    result$covariance <- covariance[own, own, drop = FALSE] -
      cross -
      t(cross) +
      mean(covariance[-own, -own]) * tcrossprod(is_value[index])
    result$sd[index] <- sqrt(pmax(diag(result$covariance), 0))
  }
  result[c("mean", "sd"[sd || cov], "covariance"[cov])]
}

compute_term_mean <- function(predictor, terms) {
  mean(evaluate_posterior(predictor, c(get_centring_rows(predictor), list(term = terms)))$mean)
}

# The trend plus the means that evaluate_centred_term() subtracts. That is linear in the mean of
# those terms and the trend's coefficients, whose covariance one query gives.
evaluate_centred_trend <- function(predictor, rows, sd = FALSE) {
  terms <- find_uncentred_terms(predictor)
  result <- evaluate_posterior(predictor, replace(rows, "term", 0), sd)
  if (length(terms) == 0) {
    return(result)
  }
  is_value <- rowSums(get_derivative_orders(rows)) == 0
  result$mean <- result$mean + is_value * compute_term_mean(predictor, terms)
  if (sd) {
    x <- get_centring_rows(predictor, max_centring_rows)$x
    count <- nrow(x)
    p <- length(predictor$data$trend$names)
    # The reference rows without a trend; then the first of them with each coefficient.
    joint <- list(x = x[c(seq_len(count), rep(1, p)), , drop = FALSE], term = c(0, terms))
    joint$basis <- rbind(matrix(0, count, p + 1), diag(1, p, p + 1))
    contrasts <- rbind(
      rep(c(1 / count, 0), c(count, p)),
      cbind(rep(-1, p), matrix(0, p, count - 1), diag(p))
    )
    covariance <- evaluate_posterior(predictor, joint, TRUE, TRUE)$covariance
    weights <- cbind(is_value, compute_trend_basis(predictor$data, rows)$basis)
    covariance <- contrasts %*% tcrossprod(covariance, contrasts)
    result$sd <- sqrt(pmax(rowSums((weights %*% covariance) * weights), 0))
  }
  result
}

predict_terms <- function(fit, rows, request) {
  if (request$interval == "prediction") {
    abort("`type = \"terms\"` has no `interval = \"prediction\"`.")
  }
  predictor <- get_decomposable_predictor(fit, rows)
  names <- make_term_names(predictor)
  sd <- request$sd || request$interval != "none"
  terms <- lapply(seq_along(names[-1]), function(term) {
    if (term %in% (rows[["term"]] %||% term)) {
      evaluate_centred_term(predictor, rows, term, sd)
    } else {
      list(mean = numeric(nrow(rows$x)), sd = numeric(nrow(rows$x) * sd))
    }
  })
  terms <- c(list(evaluate_centred_trend(predictor, rows, sd)), terms)
  posterior <- bind_moment_columns(terms, names)
  mean <- posterior$mean
  if (request$interval != "none") {
    mean <- with_interval(mean, compute_normal_limits(mean, posterior$sd, request$level))
  }
  list(fit = mean, posterior = posterior)
}

get_decomposable_predictor <- function(fit, rows) {
  predictor <- get_only_predictor(fit, "`type = \"terms\"`")
  if (!has_normal_posterior(predictor, rows)) {
    abort("Terms need a Sobolev fit with no `shape`, and rows within its domain.")
  }
  predictor
}

# With a shape constraint, or outside a Sobolev fit's domain, the posterior is not the solver's.
has_normal_posterior <- function(predictor, rows) {
  is_outside <- can_extrapolate(predictor) &&
    any(is_outside_domain(predictor$posterior$kernel, rows$x), na.rm = TRUE)
  is.null(predictor$spline) && !is_outside
}
