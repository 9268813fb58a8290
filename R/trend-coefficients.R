# The coefficients of a fit's trend, on the scale of its link and in the user's units.

compute_predictor_trend <- function(predictor) {
  transform <- predictor$coding$transform
  posterior <- predictor$posterior
  coefficients <- predictor$spline$trend %||%
    (posterior$sites$least_squares + posterior$solution$change)
  is_aliased <- rowSums(transform != 0) == 0
  replace(predictor$coding$scale * drop(transform %*% coefficients), is_aliased, NA)
}

# A named vector; for several outputs, a matrix with one column each.
compute_trend_coefficients <- function(fit) {
  values <- as.double(unlist(lapply(get_location_predictors(fit), compute_predictor_trend)))
  values <- get_link_layout(fit)$combine_trends(fit, values)
  get_response_layout(fit$data)$label_coefficients(values, fit)
}

apply_loadings_to_trends <- function(fit, values) {
  values <- multiply_loadings(values, fit$loadings$weights)
  is_intercept <- seq_len(nrow(values)) == has_intercept(fit$data$trend)
  values + outer(is_intercept, rep_len(fit$loadings$centre %||% 0, ncol(values)))
}

make_coefficient_names <- function(fit) get_link_layout(fit)$make_coefficient_names(fit)

# The Cholesky factor of the trend's precision, times the process sd.
get_trend_factor <- function(posterior) {
  root <- matrix(as.double(posterior$solution$trend_factor), ncol(posterior$sites$basis))
  root * lower.tri(root, diag = TRUE)
}

# The covariance of the location predictors' coefficients, one predictor after another. Unless
# `is_joint`, the predictors of one likelihood are taken as independent, which costs nothing.
compute_predictor_trend_covariance <- function(fit, is_joint) {
  build_block_diagonal(lapply(get_parts(fit), function(part) {
    predictors <- get_location_predictors(part)
    first <- predictors[[1]]
    roots <- lapply(predictors, \(predictor) get_trend_factor(predictor$posterior))
    root <- if (is_joint) {
      get_response_family(part$data)$join_trend_factors(roots, predictors)
    } else {
      build_block_diagonal(roots)
    }
    whitened <- kronecker(diag(length(predictors)), t(first$coding$transform))
    variance <- first$posterior$likelihood$variance * first$coding$scale * first$coding$scale
    variance * crossprod(if (length(root) > 0) forwardsolve(root, whitened) else whitened)
  }))
}

# The covariance of the trend's coefficients, in which the aliased ones are 0.
compute_trend_covariance <- function(fit, is_joint = TRUE) {
  covariance <- compute_predictor_trend_covariance(fit, is_joint)
  weights <- fit$loadings$weights %||% matrix(1)
  term_count <- nrow(covariance) / nrow(weights)
  size <- ncol(weights) * term_count
  check_memory(3 * size^2, "The covariance of the trends", "Use `confint()`.")
  map <- kronecker(unname(weights), diag(term_count))
  crossprod(map, covariance %*% map)
}

# The diagonal of that matrix, which for many outputs is too large to form.
compute_trend_variances <- function(fit, is_joint = TRUE) {
  covariance <- compute_predictor_trend_covariance(fit, is_joint)
  weights <- fit$loadings$weights %||% matrix(1)
  terms <- rep_len(seq_len(nrow(covariance) / nrow(weights)), nrow(covariance))
  variances <- vapply(unique(terms), FUN.VALUE = numeric(ncol(weights)), function(j) {
    colSums(weights * (covariance[terms == j, terms == j, drop = FALSE] %*% weights))
  })
  c(t(variances))
}

# The coefficients as the `functionals` of R/satterthwaite.R, with 0 for the aliased ones.
# `compute_covariance` is either of the two functions above.
infer_trend <- function(fit, compute_covariance, covariances = compute_part_covariances(fit)) {
  compute_moments <- function(fit, is_joint = FALSE) {
    mean <- c(compute_trend_coefficients(fit))
    list(mean = replace(mean, is.na(mean), 0), covariance = compute_covariance(fit, is_joint))
  }
  sensitivity <- compute_sensitivity(fit, compute_moments, covariances)
  c(compute_moments(fit, TRUE), list(sensitivity = sensitivity))
}

# Columns that span the changes of the coefficients, one output after another, that leave the trend
# unchanged at the observations. A linear function is estimable if it is orthogonal to them.
find_aliased_directions <- function(fit) {
  data <- fit$data
  is_aliased <- matrix(is.na(compute_trend_coefficients(fit)), length(data$trend$names))
  if (!any(is_aliased)) {
    return(matrix(0, length(is_aliased), 0))
  }
  basis <- compute_shared_trend_basis(data, data)$basis
  is_observed <- !is.na(get_responses(data)) & is_informative_row(data)
  is_observed <- matrix(is_observed, nrow(basis), ncol(is_aliased))
  build_block_diagonal(lapply(seq_len(ncol(is_aliased)), function(k) {
    observed <- basis[is_observed[, k], , drop = FALSE]
    aliased <- observed[, is_aliased[, k], drop = FALSE]
    directions <- diag(ncol(basis))[, is_aliased[, k], drop = FALSE]
    decomposition <- qr(observed[, !is_aliased[, k], drop = FALSE], tol = 0)
    directions[!is_aliased[, k], ] <- -qr.coef(decomposition, aliased)
    magnitudes <- sqrt(colSums(observed^2))
    sizes <- magnitudes * abs(directions)
    directions * (magnitudes == 0 | sizes > aliasing_tolerance * colSums(sizes)[col(sizes)])
  }))
}

# In a linear dependence among the trend's columns, smaller relative terms are rounding error.
aliasing_tolerance <- 1e-9
