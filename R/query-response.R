# Queries on the scale of the response. R/query-link.R gives the link.

# One link of R/family-links.R for each column of the predictors' `links`.
split_links <- function(fit, links) {
  count <- nrow(fit$loadings$weights) %||% 1
  if (length(links) == count) {
    return(links)
  }
  row_count <- sum(vapply(links, \(link) length(link$mean), 0)) / count
  split_link <- function(link, column_count) {
    offsets <- (seq_len(column_count) - 1) * row_count
    lapply(offsets, \(offset) take_link_rows(link, offset + seq_len(row_count)))
  }
  unlist(Map(split_link, links, vapply(get_parts(fit), count_part_columns, 0)), recursive = FALSE)
}

evaluate_columns <- function(fit, rows) {
  split_links(fit, query_locations(fit, rows, evaluate_components))
}

# For each output, the `mean` and `sd` of the expected response, with a column for each class if
# there are classes.
summarize_links <- function(fit, rows, links) {
  columns <- get_output_columns(fit)
  lapply(seq_along(columns), function(k) {
    predictor <- get_predictor(get_output_part(fit, k))
    own <- links[columns[k] - 1 + seq_len(length(links) / length(columns))]
    own[[1]]$limit <- compute_link_limit(fit, rows, k, own[[1]]$mean)
    is_mixture <- ncol(own[[1]]$component_means) == length(predictor$hyperparameter_mixture)
    models <- if (is_mixture) predictor$hyperparameter_mixture else list(predictor$posterior)
    phis <- lapply(models, get_family_parameters, predictor = predictor)
    get_response_family(fit$data)$summarize(own, phis, fit$data)
  })
}

# The value at which the link of output k, which has this `mean`, is winsorised.
compute_link_limit <- function(fit, rows, k, mean) {
  get_response_family(fit$data)$link$compute_limit(
    mean,
    compute_shared_trend_basis(fit$data, rows)$offset +
      unlist(lapply(get_parts(fit), find_max_fitted_links))[get_output_columns(fit)[k]]
  )
}

# For each column of `part`, the largest value of its mode, which omits the offset.
find_max_fitted_links <- function(part) {
  predictor <- get_predictor(part)
  mode <- predictor$posterior$laplace$mode[seq_len(count_sites(predictor$posterior))]
  if (count_part_columns(part) == 1) {
    return(max(mode))
  }
  tapply(mode[predictor$coding$site], part$data$x[, part$data$inputs$output], max, na.rm = TRUE)
}

# A list with a vector for each output becomes a matrix; that of a single response stays as it is.
bind_outputs <- function(fit, values) get_response_layout(fit$data)$bind(values, fit$data)

evaluate_response <- function(fit, rows, links = evaluate_columns(fit, rows)) {
  responses <- summarize_links(fit, rows, links)
  lapply(c(mean = "mean", sd = "sd"), \(name) bind_outputs(fit, lapply(responses, `[[`, name)))
}

compute_fitted_values <- function(fit) get_response_family(fit$data)$compute_fitted_values(fit)

compute_residuals <- function(fit, type) {
  get_response_family(fit$data)$compute_residuals(fit, compute_fitted_values(fit), type)
}

# A `request` has the `interval`, `level`, `sd`, `cov` and `noise` of predict(). The result has the
# `posterior`, and as `fit` its mean with any interval limits.
predict_link <- function(fit, rows, request) {
  interval <- request$interval
  level <- if (interval == "confidence") request$level
  posterior <- evaluate_link(fit, rows, request$sd || interval != "none", request$cov, level)
  mean <- posterior$mean
  if (interval == "none") {
    return(list(fit = mean, posterior = posterior))
  }
  sd <- if (interval == "prediction") {
    sqrt(posterior$sd^2 + compute_expected_noise(fit, rows, request$noise))
  } else {
    posterior$sd
  }
  limits <- posterior$band %||% compute_normal_limits(mean, sd, request$level)
  list(fit = with_interval(mean, limits), posterior = posterior)
}

compute_normal_limits <- function(mean, sd, level) {
  half_width <- qnorm((1 + level) / 2) * sd
  c(mean - half_width, mean + half_width)
}

# Appends a dimension with the names `fit`, `lwr` and `upr`.
with_interval <- function(mean, limits) {
  names <- c(dimnames(mean) %||% list(NULL), list(c("fit", "lwr", "upr")))
  array(c(mean, limits), c(dim(mean) %||% length(mean), 3), names)
}

predict_response <- function(fit, rows, request) {
  family <- get_response_family(fit$data)
  if (any(request$interval == family$link_intervals)) {
    return(predict_link(fit, rows, request))
  }
  if (request$cov) {
    abort("For this `family`, `cov` needs `type = \"link\"`.")
  }
  check_no_derivative(rows)
  check_no_noise_variance(request$noise)
  links <- evaluate_columns(fit, rows)
  response <- evaluate_response(fit, rows, links)
  tails <- (1 + c(-1, 1) * request$level) / 2
  table <- switch(
    request$interval,
    none = response$mean,
    confidence = {
      limits <- family$compute_confidence_limits(links[get_output_columns(fit)], response, tails)
      with_interval(response$mean, limits)
    },
    prediction = {
      compute_prediction_limits(fit, predict_forecasts(fit, rows, request$noise, links), tails)
    }
  )
  list(fit = table, posterior = response)
}

compute_prediction_limits <- function(fit, forecasts, tails) {
  check_ordered_response(fit$data, "interval = \"prediction\"")
  means <- lapply(forecasts, \(forecast) compute_forecast_moments(forecast, 0)$mean)
  limits <- unlist(lapply(tails, \(p) lapply(forecasts, compute_forecast_quantile, p)))
  with_interval(bind_outputs(fit, means), limits)
}

check_ordered_response <- function(data, argument) {
  if (!is.null(data$class_order)) {
    abort("Classes with no order have no `{argument}`; use their probabilities.")
  }
}

predict_classes <- function(fit, rows) {
  codes <- get_response_family(fit$data)$classify(evaluate_response(fit, rows)$mean)
  decode_response(fit$data, codes)
}

sample_response <- function(fit, rows, nsim, noise = NULL) {
  get_response_family(fit$data)$sample(fit, rows, nsim, noise)
}

split_matrix_columns <- function(x) lapply(seq_len(ncol(x)), \(k) x[, k])

# One element for each draw.
split_draws <- function(draws, nsim) {
  m <- NROW(draws) / nsim
  lapply(seq_len(nsim) - 1, \(k) {
    if (is.matrix(draws)) draws[k * m + seq_len(m), , drop = FALSE] else draws[k * m + seq_len(m)]
  })
}
