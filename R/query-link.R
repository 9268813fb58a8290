# Queries of a fit's link. Its location predictors have one column each, or one per output if they
# are stacked. Without `loadings` the link is the only column. Otherwise
#   link = offset + centre + (columns - offset) weights,
# where `weights` has one named column per column of the link. R/outputs-fit.R has the other fields.

# The rows as `predictor` takes them: for stacked outputs, all of them for each output in turn,
# unless they already have the output as an input.
expand_predictor_rows <- function(predictor, rows) {
  inputs <- predictor$data$inputs
  if (is.null(inputs$output) || ncol(rows$x) == length(inputs$names)) {
    return(rows)
  }
  m <- nrow(rows$x)
  count <- nlevels(inputs$types[[inputs$output]])
  repeated <- take_rows(rows, rep(seq_len(m), count))
  build_stacked_rows(predictor, repeated, rep(seq_len(count), each = m))
}

count_part_columns <- function(part) {
  inputs <- part$data$inputs
  max(1, lengths(lapply(inputs$types[inputs$output], levels)))
}

# For each output, its first column, or that with the largest loading. The loadings of outputs with
# a family only permute the columns.
get_output_columns <- function(fit) {
  count <- NCOL(get_responses(fit$data))
  if (count == 1) 1 else max.col(t(abs(fit$loadings$weights)), "first")
}

# The results of query(predictor, rows, ...) for each location predictor.
query_locations <- function(fit, rows, query, ...) {
  lapply(get_location_predictors(fit), \(predictor) {
    query(predictor, expand_predictor_rows(predictor, rows), ...)
  })
}

bind_moment_columns <- function(links, names = NULL) {
  lapply(c(mean = "mean", sd = "sd"), function(name) {
    values <- as.double(unlist(lapply(links, `[[`, name), use.names = FALSE))
    matrix(values, ncol = length(links), dimnames = list(NULL, names))
  })
}

# A matrix product in which a missing value times 0 is 0.
multiply_loadings <- function(values, weights) {
  values <- matrix(values, ncol = nrow(weights))
  if (!anyNA(values)) {
    return(values %*% weights)
  }
  replace(replace(values, is.na(values), 0) %*% weights, is.na(values) %*% (weights != 0) > 0, NA)
}

# A matrix with one of `constants` in each column, and 0 in the rows of derivatives.
broadcast_constants <- function(constants, rows, weights) {
  is_value <- rowSums(get_derivative_orders(rows)) == 0
  outer(is_value, rep_len(constants %||% 0, ncol(weights)))
}

# Variance that the loadings leave unexplained is noise, unless the noise was given.
get_truncation_variance <- function(fit) {
  variance <- fit$loadings$residual_variance %||% 0
  if (fit$spec$estimate_noise) 0 else pmax(variance - mean(fit$data$noise_var %||% 0), 0)
}

apply_loadings <- function(fit, values, rows) {
  weights <- fit$loadings$weights
  offset <- if (has_offsets(fit$data)) compute_shared_trend_basis(fit$data, rows)$offset else 0
  multiply_loadings(values - offset, weights) +
    offset +
    broadcast_constants(fit$loadings$centre, rows, weights)
}

# The `mean` and `sd` of the link, from those of the independent `links` of the predictors.
combine_links <- function(fit, links, rows) get_link_layout(fit)$combine_links(fit, links, rows)

apply_loadings_to_links <- function(fit, links, rows) {
  weights <- fit$loadings$weights
  collect <- \(name) unlist(lapply(links, `[[`, name), use.names = FALSE)
  truncation <- broadcast_constants(get_truncation_variance(fit), rows, weights)
  list(
    mean = apply_loadings(fit, collect("mean"), rows),
    sd = if (!is.null(links[[1]]$sd)) {
      sqrt(multiply_loadings(collect("sd")^2, weights^2) + truncation)
    }
  )
}

# Like evaluate_posterior(). With loadings, the covariance is that of c(mean).
evaluate_link <- function(fit, rows, sd = FALSE, cov = FALSE, level = NULL) {
  get_link_layout(fit)$evaluate(fit, rows, sd, cov, level)
}

evaluate_link_with_loadings <- function(fit, rows, sd, cov, level) {
  weights <- fit$loadings$weights
  m <- nrow(rows$x)
  size <- m * ncol(weights)
  check_memory(if (cov) 3 * size^2 else 4 * size, "This prediction", "Ask for fewer rows.")
  # Bands that are not normal belong to outputs of a family, whose loadings are the identity.
  level <- if (!is.null(fit$data$outputs)) level
  links <- query_locations(fit, rows, evaluate_posterior, sd || cov, cov, level)
  link <- apply_loadings_to_links(fit, links, rows)
  bands <- lapply(links, \(link) if (length(link$band)) matrix(link$band, ncol = 2))
  link$band <- c(do.call(rbind, bands))
  if (cov) {
    link$covariance <- if (length(links) < nrow(weights)) {
      links[[1]]$covariance * tcrossprod(rep(diag(weights), each = m))
    } else {
      add_link <- \(sum, k) sum + kronecker(tcrossprod(weights[k, ]), links[[k]]$covariance)
      Reduce(add_link, seq_along(links), 0)
    }
    diag(link$covariance) <- link$sd^2
  }
  link
}

# Joint draws of the predictors' columns, with the rows of one draw after another.
sample_columns <- function(fit, rows, nsim) {
  m <- nrow(rows$x)
  columns <- lapply(query_locations(fit, rows, sample_posterior, nsim), function(draws) {
    if (nrow(draws) == m) draws else aperm(array(draws, c(m, nrow(draws) / m, nsim)), c(1, 3, 2))
  })
  matrix(unlist(columns, use.names = FALSE), m * nsim, nrow(fit$loadings$weights) %||% 1)
}

# The same for the link, which is a vector without loadings.
sample_link <- function(fit, rows, nsim) {
  get_link_layout(fit)$combine_draws(fit, sample_columns(fit, rows, nsim), rows, nsim)
}

apply_loadings_to_draws <- function(fit, draws, rows, nsim) {
  weights <- fit$loadings$weights
  rows <- take_rows(rows, rep(seq_len(nrow(rows$x)), nsim))
  draws <- apply_loadings(fit, c(draws), rows)
  sd <- broadcast_constants(sqrt(get_truncation_variance(fit)), rows, weights)
  if (any(sd > 0)) draws + sd * rnorm(length(draws)) else draws
}
