# Degrees of freedom for linear functionals of any fit. An estimated variance v is treated as a
# scaled chi-squared variable with 2 / var(log v) degrees of freedom (Satterthwaite 1946). That
# variance comes from the covariance of the parameters, by the delta method.
#
# `functionals` have a `mean`, a `covariance` or a vector of its diagonal, and a `sensitivity`:
#   reference   the covariance under the approximations of R/estimate-perturbation.R
#   slopes      per independent direction of the parameters, the derivatives of the `mean` and
#               `covariance` along it, and its `variance`

# `compute_moments` is a function of a fit, which gives the `mean` and `covariance`. `covariances`
# are those of the parts' parameters.
compute_sensitivity <- function(fit, compute_moments, covariances = compute_part_covariances(fit)) {
  parts <- Map(compute_part_sensitivity, split_fit(fit), covariances, list(compute_moments))
  references <- lapply(parts, `[[`, "reference")
  reference <- Reduce(`+`, references)
  slopes <- unlist(lapply(parts, `[[`, "slopes"), recursive = FALSE)
  if (isTRUE(fit$loadings$df > 0)) {
    # Estimated loadings leave the parts' cross-covariances uncertain. For a Wishart matrix, that
    # adds 2 / df times the square of the total variance, less the squares of the parts' variances.
    variance <- 2 / max(1, nobs(fit) - length(fit$data$trend$names))
    slopes <- c(slopes, list(new_scale_slope(reference, variance)))
    slopes <- c(slopes, lapply(references, new_scale_slope, -variance))
  }
  list(reference = reference, slopes = slopes)
}

compute_part_sensitivity <- function(fit, covariance, compute_moments) {
  part <- get_parts(fit)[[1]]
  evaluate <- \(part) compute_moments(replace(fit, "parts", list(list(part))))
  perturbed <- build_perturbed_fits(part, covariance)
  reference <- NULL
  slopes <- list()
  for (pair in perturbed$pairs) {
    moments <- lapply(pair$fits, evaluate)
    reference <- reference %||% ((moments[[1]]$covariance + moments[[2]]$covariance) / 2)
    slope <- Map(\(a, b) (a - b) / (2 * perturbation_step), moments[[1]], moments[[2]])
    slope$mean <- c(slope$mean) * !has_many_rows(get_predictor(part))
    slopes <- c(slopes, list(c(slope, variance = pair$variance)))
  }
  reference <- reference %||% evaluate(perturbed$mode)$covariance
  slopes <- c(slopes, list(new_scale_slope(reference, perturbed$scale_variance)))
  list(reference = reference, slopes = slopes)
}

# The slope along the logarithm of a factor that multiplies `covariance`.
new_scale_slope <- function(covariance, variance) {
  list(mean = numeric(NROW(covariance)), covariance = covariance, variance = variance)
}

# For each part, the fit that has only that part, with its rows of the loadings. Their covariances
# add up to that of `fit`.
split_fit <- function(fit) {
  parts <- get_parts(fit)
  count_columns <- \(part) length(get_location_indices(part$data)) * count_part_columns(part)
  owner <- rep(seq_along(parts), vapply(parts, count_columns, 0))
  lapply(seq_along(parts), function(k) {
    fit$loadings$weights <- fit$loadings$weights[owner == k, , drop = FALSE]
    fit$loadings$residual_variance <- NULL
    replace(fit, "parts", list(parts[k]))
  })
}

# The sum over the slopes of `compute_square(slope)` times their variance.
sum_over_slopes <- function(sensitivity, compute_square) {
  Reduce(\(sum, slope) sum + slope$variance * compute_square(slope), sensitivity$slopes, 0)
}

# `log_variance` is var(log v). `mean_variance` is the variance that the parameters' errors add to
# the estimate, relative to v, which also underestimates by as much (Kackar and Harville 1984). So
# the t statistic's variance df / (df - 2) is multiplied by 1 + 2 mean_variance. That term is 0 in a
# balanced design. Both are NaN if v is 0.
compute_df <- function(log_variance, mean_variance) {
  inverse <- log_variance + pmax(1 - log_variance, 0) * (1 - 1 / (1 + 2 * mean_variance))
  pmax(2 / pmax(inverse, 0, na.rm = TRUE), 1)
}

# The degrees of freedom of each functional alone.
compute_marginal_df <- function(sensitivity) {
  get_variances <- \(values) if (is.matrix(values)) diag(values) else values
  reference <- get_variances(sensitivity$reference)
  compute_df(
    sum_over_slopes(sensitivity, \(slope) (get_variances(slope$covariance) / reference)^2),
    sum_over_slopes(sensitivity, \(slope) slope$mean^2 / reference)
  )
}

# The denominator degrees of freedom of the Wald F statistic of the rows of `contrasts`. Both terms
# are averaged over whitened contrasts, which matches the statistic's mean to first order (Kenward
# and Roger 1997). The result depends only on the span of the contrasts.
compute_contrast_df <- function(sensitivity, contrasts) {
  whitened <- whiten_contrasts(rbind(contrasts), sensitivity$reference)
  average_squares <- \(values) sum(values^2) / nrow(whitened)
  whiten <- \(covariance) whitened %*% tcrossprod(covariance, whitened)
  compute_df(
    sum_over_slopes(sensitivity, \(slope) average_squares(whiten(slope$covariance))),
    sum_over_slopes(sensitivity, \(slope) average_squares(whitened %*% slope$mean))
  )
}

# Linear combinations of `contrasts` that have the identity as covariance, as many as its rank.
whiten_contrasts <- function(contrasts, covariance) {
  variances <- rowSums((contrasts %*% covariance) * contrasts)
  is_positive <- which(variances > 0)
  contrasts <- contrasts[is_positive, , drop = FALSE] / sqrt(variances[is_positive])
  if (nrow(contrasts) < 2) {
    return(contrasts)
  }
  spectrum <- eigen(contrasts %*% tcrossprod(covariance, contrasts), symmetric = TRUE)
  is_nonzero <- spectrum$values > 1e-12 * spectrum$values[1]
  crossprod(spectrum$vectors[, is_nonzero, drop = FALSE], contrasts) /
    sqrt(spectrum$values[is_nonzero])
}

# The Wald test that `contrasts %*% mean` is 0.
compute_wald_test <- function(functionals, contrasts) {
  whitened <- whiten_contrasts(contrasts, functionals$covariance)
  rank <- nrow(whitened)
  if (rank == 0) {
    return(c(statistic = NA, df = 0, denominator_df = NA, p.value = NA))
  }
  statistic <- mean((whitened %*% c(functionals$mean))^2)
  df <- compute_contrast_df(functionals$sensitivity, whitened)
  p_value <- pf(statistic, rank, df, lower.tail = FALSE)
  c(statistic = statistic, df = rank, denominator_df = df, p.value = p_value)
}

# The `functionals` whose moments under a fit are `compute_moments(fit)`. The mean is that of
# predict(). The covariance is the one at the mode, since the degrees of freedom take the role of
# the hyperparameter mixture.
infer_functionals <- function(
  fit,
  mean,
  compute_moments,
  covariances = compute_part_covariances(fit)
) {
  list(
    mean = mean,
    covariance = compute_moments(drop_mixtures(fit))$covariance,
    sensitivity = compute_sensitivity(fit, compute_moments, covariances)
  )
}

# Those of the link at query `rows`, which may select a `term` or derivatives.
infer_link <- function(fit, rows, ...) {
  compute_moments <- \(fit) evaluate_link(fit, rows, cov = TRUE)[c("mean", "covariance")]
  infer_functionals(fit, evaluate_link(fit, rows)$mean, compute_moments, ...)
}
