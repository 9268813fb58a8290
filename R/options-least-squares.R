# The two linear subproblems of a Gauss-Newton step in options-regression.R.

# Ridge regression of `y` on the `unpenalised` and `penalised` columns, with penalty `ratio` times
# the squared norm of the latter's coefficients. A NULL `ratio` is estimated by REML, for `n` rows
# with a noise sd of at least `min_noise_sd`. It is at least `last_ratio`/30, since the
# linearisation is only local. `root` is a square root of the coefficients' covariance, and
# `conservative_root` is that at the smallest ratio whose criterion is within 2 of the optimum.
fit_ridge_regression <- function(unpenalised, penalised, y, n, min_noise_sd, ratio, last_ratio) {
  unpenalised_qr <- qr(unpenalised)
  decomposition <- svd(qr.resid(unpenalised_qr, penalised), nv = ncol(penalised))
  y_residual <- qr.resid(unpenalised_qr, y)
  projections <- c(crossprod(decomposition$u, y_residual))
  orthogonal_rss <- sum((y_residual - decomposition$u %*% projections)^2)
  eigenvalues <- decomposition$d^2
  residual_df <- max(n - ncol(unpenalised), 1)
  evaluate_reml <- function(ratios) {
    variance_factors <- 1 + outer(eigenvalues, 1 / ratios)
    rss <- orthogonal_rss + colSums(projections^2 / variance_factors)
    noise <- pmax(rss / residual_df, min_noise_sd^2)
    criterion <- residual_df * log(noise) + colSums(log(variance_factors)) + rss / noise
    list(sd = sqrt(noise), criterion = criterion)
  }
  max_ratio <- 1e4 * max(eigenvalues, min_noise_sd^2)
  min_ratio <- max(1e-28 * max_ratio, min(last_ratio, max_ratio / 1e3) / 30)
  conservative_ratio <- ratio
  if (is.null(ratio)) {
    grid <- seq(log(max_ratio), log(min_ratio) - 10, by = -0.25)
    criterion <- evaluate_reml(exp(grid))$criterion
    is_admissible <- grid >= log(min_ratio)
    ratio <- exp(interpolate_parabolic_minimum(grid[is_admissible], criterion[is_admissible]))
    conservative_ratio <- exp(min(grid[criterion <= min(criterion[is_admissible]) + 2]))
  }
  # Below 1e-4 times the noise variance, the log density could vary faster than the knots resolve.
  resolution_ratio <- 1e-4 * evaluate_reml(max(ratio, min_ratio))$sd^2
  ratio <- max(ratio, min_ratio, resolution_ratio)
  sd <- evaluate_reml(ratio)$sd
  compute_covariance_root <- function(ratio) {
    precisions <- c(eigenvalues, numeric(ncol(penalised) - length(eigenvalues))) + ratio
    penalised_root <- t(t(decomposition$v) / sqrt(precisions))
    responses <- cbind(qr.Q(unpenalised_qr), -penalised %*% penalised_root)
    zeros <- matrix(0, nrow(penalised_root), ncol(unpenalised))
    sd * rbind(qr.coef(unpenalised_qr, responses), cbind(zeros, penalised_root))
  }
  ridge_coefficients <- decomposition$v[, seq_along(projections), drop = FALSE] %*%
    (decomposition$d * projections / (eigenvalues + ratio))
  unpenalised_coefficients <- qr.coef(unpenalised_qr, y - penalised %*% ridge_coefficients)
  list(
    coefficients = c(unpenalised_coefficients, ridge_coefficients),
    root = compute_covariance_root(ratio),
    conservative_root = compute_covariance_root(max(conservative_ratio, resolution_ratio)),
    ratio = ratio,
    sd = sd,
    edf = ncol(unpenalised) + sum(eigenvalues / (eigenvalues + ratio))
  )
}

# Least distance programming: minimises |z| subject to `rows` z <= `bounds`, through the dual.
solve_least_distance <- function(rows, bounds) {
  row_norms <- sqrt(rowSums(rows^2))
  rows <- rows / row_norms
  -crossprod(rows, solve_nonnegative_qp(tcrossprod(rows), -c(bounds) / row_norms, 1e-7))
}
