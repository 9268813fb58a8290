# A `forecast` is the predictive distribution of the responses at some rows. It has one of three
# classes, which implement the generics below:
#   rkhs_normal_forecast   a `mean` and `sd`, and optionally the `error` of the mean
#   rkhs_family_forecast   a `family` with its `phi`, each row's `size`, the `mean` and `sd` of a
#                          normal linear predictor, and the moments of the expected `response`
#   rkhs_class_forecast    a matrix of `probabilities`; unordered classes also have an `order`

new_forecast <- function(type, ...) structure(list(...), class = paste0("rkhs_", type, "_forecast"))

# A list with the forecast of each output. `noise` has the arguments `noise_var` and `weights` of
# predict(), or the `variances` of each predictor's noise.
predict_forecasts <- function(fit, rows, noise, links = evaluate_columns(fit, rows)) {
  get_response_family(fit$data)$build_forecasts(fit, rows, links, noise)
}

new_family_forecast <- function(family, phi, link, size, response = NULL) {
  size <- rep_len(size, length(link$mean))
  new_forecast(
    "family",
    family = family,
    phi = phi,
    mean = link$mean,
    sd = link$sd,
    size = size,
    response = response
  )
}

# The expectation over the linear predictor of `f`, such as the family's cdf, at each row's y.
compute_forecast_expectation <- function(forecast, f, y, rows = seq_along(y)) {
  family <- forecast$family
  size <- forecast$size[rows]
  approximation <- family$approximate(pmax(y, family$boundaries[1] %||% -Inf), size, forecast$phi)
  compute_normal_expectation(
    \(link, index) f(y[index], family$link$linkinv(link), size[index], forecast$phi),
    forecast$mean[rows],
    forecast$sd[rows],
    approximation$link,
    sqrt(pmin(approximation$noise, family$max_noise))
  )
}

# The `mean` and `sd` of each row, and its `observed` y on their scale.
compute_forecast_moments <- function(forecast, y) UseMethod("compute_forecast_moments")

#' @export
compute_forecast_moments.rkhs_family_forecast <- function(forecast, y) {
  response <- forecast$response
  sd <- sqrt(response$sd^2 + compute_forecast_noise_variance(forecast))
  list(mean = response$mean, sd = sd, observed = y)
}

# Every family's variance is quadratic in its mean, so a two-point rule is exact.
compute_forecast_noise_variance <- function(forecast) {
  response <- forecast$response
  variance <- \(mu) forecast$family$variance(mu, forecast$size, forecast$phi)
  pmax((variance(response$mean + response$sd) + variance(response$mean - response$sd)) / 2, 0)
}

# Ordered classes are scored from 1. For others, the score is the indicator of the observed class.
#' @export
compute_forecast_moments.rkhs_class_forecast <- function(forecast, y) {
  probabilities <- forecast$probabilities
  if (!is.null(forecast$order)) {
    probability <- probabilities[cbind(seq_along(y), y + 1)]
    sd <- sqrt(probability * (1 - probability))
    return(list(mean = probability, sd = sd, observed = 1 + 0 * y))
  }
  mean <- drop(probabilities %*% seq_len(ncol(probabilities)))
  sd <- sqrt(rowSums(probabilities * (col(probabilities) - mean)^2))
  list(mean = mean, sd = sd, observed = y + 1)
}

# Two columns: P(Y < y) and P(Y <= y).
compute_forecast_cdf <- function(forecast, y) UseMethod("compute_forecast_cdf")

#' @export
compute_forecast_cdf.rkhs_family_forecast <- function(forecast, y) {
  spacing <- forecast$family$spacing(forecast$size)
  compute_cdf <- \(y) compute_forecast_expectation(forecast, forecast$family$cdf, y)
  inclusive <- compute_cdf(y)
  cbind(if (all(spacing == 0)) inclusive else compute_cdf(y - spacing), inclusive)
}

#' @export
compute_forecast_cdf.rkhs_class_forecast <- function(forecast, y) {
  rank <- order(forecast$order %||% seq_len(ncol(forecast$probabilities)))
  exclusive <- rowSums(forecast$probabilities * outer(rank[y + 1], rank, ">"))
  cbind(exclusive, exclusive + forecast$probabilities[cbind(seq_along(y), y + 1)])
}

compute_forecast_log_density <- function(forecast, y) UseMethod("compute_forecast_log_density")

#' @export
compute_forecast_log_density.rkhs_family_forecast <- function(forecast, y) {
  family <- forecast$family
  # Far in a tail the expectation underflows, and is replaced by the term of the nearest node.
  nearest <- family$approximate(y, forecast$size, forecast$phi)$link
  nearest <- pmin(pmax(nearest, forecast$mean - 6 * forecast$sd), forecast$mean + 6 * forecast$sd)
  tail_value <- family$log_density(y, family$link$linkinv(nearest), forecast$size, forecast$phi) -
    20
  means <- compute_forecast_expectation(forecast, \(...) exp(family$log_density(...)), y)
  ifelse(means > 0, log(means), tail_value)
}

#' @export
compute_forecast_log_density.rkhs_class_forecast <- function(forecast, y) {
  log(forecast$probabilities[cbind(seq_along(y), y + 1)])
}

# The smallest value whose cdf is at least p.
compute_forecast_quantile <- function(forecast, p) UseMethod("compute_forecast_quantile")

#' @export
compute_forecast_quantile.rkhs_normal_forecast <- function(forecast, p) {
  qnorm(p, forecast$mean, forecast$sd)
}

#' @export
compute_forecast_quantile.rkhs_class_forecast <- function(forecast, p) {
  cumulative <- compute_row_cumsums(forecast$probabilities)
  1 + rowSums(cumulative[, -ncol(cumulative), drop = FALSE] < p)
}

compute_row_cumsums <- function(probabilities) {
  probabilities %*% upper.tri(diag(ncol(probabilities)), diag = TRUE)
}

# With the linear predictor and the noise both at their quantile sqrt(p), the cdf is at least p; and
# likewise from below. The regula falsi runs between those bounds, on the normal scores of the cdf.
#' @export
compute_forecast_quantile.rkhs_family_forecast <- function(forecast, p) {
  family <- forecast$family
  spacing <- rep_len(family$spacing(forecast$size), length(forecast$mean))
  bound <- function(p) {
    mu <- family$link$linkinv(forecast$mean + qnorm(p) * forecast$sd)
    family$quantile(p, pmin(mu, 1e100), forecast$size, forecast$phi)
  }
  score <- function(y, index) {
    cdf <- compute_forecast_expectation(forecast, family$cdf, y, index)
    qnorm(clamp_values(cdf, 1e-12, 1 - 1e-12)) - qnorm(p)
  }
  bracket <- cbind(bound(1 - sqrt(1 - p)) - spacing, bound(sqrt(p)))
  is_open <- \(index) {
    bracket[index, 2] - bracket[index, 1] >
      pmax(1.5 * spacing[index], 1e-12 * abs(bracket[index, 2]))
  }
  index <- which(is_open(seq_along(spacing)))
  scores <- bracket
  scores[index, ] <- c(score(bracket[index, 1], index), score(bracket[index, 2], index))
  while (length(index) > 0) {
    fraction <- scores[index, 1] / (scores[index, 1] - scores[index, 2])
    width <- bracket[index, 2] - bracket[index, 1]
    gap <- pmin(pmax(fraction, 0.01, na.rm = TRUE), 0.99) * width
    steps <- clamp_values(round(gap / spacing[index]), 1, round(width / spacing[index]) - 1)
    y <- bracket[index, 1] + ifelse(spacing[index] > 0, steps * spacing[index], gap)
    new_score <- score(y, index)
    is_found <- spacing[index] < 1e-5 * gap & abs(new_score) < 1e-5
    side <- cbind(index, 1 + (new_score >= 0 | is_found))
    bracket[side] <- y
    scores[side] <- new_score
    index <- index[!is_found & is_open(index)]
  }
  bracket[, 2]
}

# The continuous ranked probability score of each row.
compute_forecast_crps <- function(forecast, y) UseMethod("compute_forecast_crps")

# For ordered classes the ranked probability score, and for others half the Brier score.
#' @export
compute_forecast_crps.rkhs_class_forecast <- function(forecast, y) {
  errors <- forecast$probabilities - (col(forecast$probabilities) == y + 1)
  if (is.null(forecast$order)) rowSums(compute_row_cumsums(errors)^2) else rowSums(errors^2) / 2
}

# E|Y - y| - E|Y - Y'|/2. Unless the response is binary, by Monte Carlo with a fixed seed,
# to a relative error of about 0.3% in the mean over the rows.
#' @export
compute_forecast_crps.rkhs_family_forecast <- function(forecast, y) {
  family <- forecast$family
  if (length(family$boundaries) == 2 && all(forecast$size == 1)) {
    return((forecast$response$mean - y)^2)
  }
  count <- max(10, ceiling(1e5 / length(y)))
  draw <- function() {
    link <- forecast$mean + forecast$sd * rnorm(length(y) * count)
    matrix(family$random(family$link$linkinv(link), forecast$size, forecast$phi), length(y))
  }
  draws <- with_fixed_seed(list(draw(), draw()), independent_seed)
  rowMeans(abs(draws[[1]] - y) + abs(draws[[2]] - y) - abs(draws[[1]] - draws[[2]])) / 2
}

# Randomised quantile residuals (Dunn and Smyth 1996): the normal scores of the cdf, at the fraction
# `u` of its jump.
compute_quantile_residuals <- function(forecast, y, u) UseMethod("compute_quantile_residuals")

#' @export
compute_quantile_residuals.default <- function(forecast, y, u) {
  cdf <- compute_forecast_cdf(forecast, y)
  qnorm(pmin(pmax(cdf[, 1] + u * (cdf[, 2] - cdf[, 1]), 1e-15), 1 - 1e-15))
}

#' @export
compute_quantile_residuals.rkhs_normal_forecast <- function(forecast, y, u) {
  error <- forecast$error %||% (y - forecast$mean)
  ifelse(error == 0, 0, error / forecast$sd)
}

#' @export
compute_forecast_moments.rkhs_normal_forecast <- function(forecast, y) {
  list(mean = forecast$mean, sd = forecast$sd, observed = y)
}

#' @export
compute_forecast_log_density.rkhs_normal_forecast <- function(forecast, y) {
  dnorm(y - forecast$mean, 0, forecast$sd, log = TRUE)
}

#' @export
compute_forecast_crps.rkhs_normal_forecast <- function(forecast, y) {
  z <- compute_quantile_residuals(forecast, y)
  (y - forecast$mean) * (2 * pnorm(z) - 1) + forecast$sd * (2 * dnorm(z) - 1 / sqrt(pi))
}

# One block of rows per output, with the `observed` response, the predictive `mean` and `sd`, and
# the quantile `residual`. With `scores`, also the `crps` and the `log_score`.
tabulate_forecasts <- function(forecasts, rows, u, scores = FALSE) {
  responses <- as.matrix(get_responses(rows))
  tables <- lapply(seq_along(forecasts), function(k) {
    forecast <- forecasts[[k]]
    y <- responses[, k]
    moments <- compute_forecast_moments(forecast, y)
    cbind(
      observed = moments$observed,
      mean = moments$mean,
      sd = moments$sd,
      residual = compute_quantile_residuals(forecast, y, u),
      crps = if (scores) compute_forecast_crps(forecast, y),
      log_score = if (scores) compute_forecast_log_density(forecast, y)
    )
  })
  do.call(rbind, tables)
}

# Uniform numbers for quantile residuals. They are the same in every call and row order.
generate_fixed_uniforms <- function(data) {
  n <- length(data$y)
  row_order <- compute_canonical_order(NULL, data$x, data$y, rep_len(data$weights %||% 1, n))
  replace(numeric(n), row_order, with_fixed_seed(runif(n), independent_seed))
}
