# The predictive distribution of a new response, for predict() with `type = "quantile"` or `"cdf"`.

# One column for each of `values`; with several outputs, a third dimension.
predict_distribution <- function(fit, rows, noise, type, values) {
  check_ordered_response(fit$data, paste("type =", dQuote(type, FALSE)))
  evaluate <- if (type == "quantile") compute_forecast_quantile else compute_cumulative_probability
  forecasts <- predict_forecasts(fit, rows, noise)
  columns <- lapply(values, \(value) lapply(forecasts, evaluate, value))

  labels <- if (type == "quantile") paste0(100 * values, "%") else as.character(values)
  template <- bind_outputs(fit, rep(list(numeric(nrow(rows$x))), length(forecasts)))
  shape <- c(dim(template) %||% length(template), length(values))
  array(as.double(unlist(columns)), shape, c(dimnames(template) %||% list(NULL), list(labels)))
}

# The argument `p` or `q` that `type` needs; NULL for other types.
check_distribution_values <- function(type, p, q) {
  if (is.null(p) == (type == "quantile") || is.null(q) == (type == "cdf")) {
    abort(
      "`type = \"quantile\"` needs `p`, `type = \"cdf\"` needs `q`, and other types take neither."
    )
  }
  if (!is.null(p) && !all(check_numbers(p, "p") > 0 & p < 1)) {
    abort("`p` must be above 0 and below 1.")
  }
  if (is.null(q)) p else check_numbers(q, "q")
}

# P(Y <= q) for any number q, whether or not it is a possible response.
compute_cumulative_probability <- function(forecast, q) UseMethod("compute_cumulative_probability")

#' @export
compute_cumulative_probability.rkhs_normal_forecast <- function(forecast, q) {
  pnorm(q, forecast$mean, forecast$sd)
}

#' @export
compute_cumulative_probability.rkhs_class_forecast <- function(forecast, q) {
  rowSums(forecast$probabilities * (col(forecast$probabilities) <= q))
}

#' @export
compute_cumulative_probability.rkhs_family_forecast <- function(forecast, q) {
  family <- forecast$family
  spacing <- rep_len(family$spacing(forecast$size), length(forecast$mean))
  y <- ifelse(spacing > 0, floor(q / spacing + 1e-7) * spacing, q)
  support <- family$quantile(0:1, family$link$linkinv(0), 1, forecast$phi)
  index <- which(y + spacing / 2 > support[1] & y < support[2])
  probabilities <- (y >= support[2]) + 0 * forecast$mean
  replace(probabilities, index, compute_forecast_expectation(forecast, family$cdf, y[index], index))
}
