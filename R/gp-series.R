#' Forecast a time series
#'
#' For a `ts`, [gp_fit()] takes time as the input, and this sum as the kernel:
#'
#' | term | kernel | meaning |
#' | --- | --- | --- |
#' | `drift` | `kernel_brownian(2)` | a smooth trend, whose slope wanders |
#' | `level` | `kernel_brownian(1)` | shifts that last |
#' | `season` | `kernel_periodic(1) * kernel_brownian(1)` | a season, whose shape wanders |
#' | `short_term` | `kernel_matern(nu = 1 / 2)` | swings that die out |
#'
#' The season has the series' frequency, and is left out if that is under 2. It adds to the trend,
#' so if it grows with the level, take logarithms. Missing values are gaps, which `predict()` fills.
#'
#' @param x A time series. With `y` it is an ordinary input.
#' @param y,kernel,... As in [gp_fit()]. The input is called `time`.
#' @return A fit. `predict(fit, n.ahead = )` forecasts, and returns series.
#' @seealso `vignette("groups-and-series")`
#' @examples
#' fit <- gp_fit(USAccDeaths)
#' predict(fit, n.ahead = 6, interval = "prediction")
#' plot(fit, n.ahead = 24)
#' plot(fit, "terms")
#' @export
gp_fit.ts <- function(x, y = NULL, kernel = NULL, ...) {
  call <- normalize_call(match.call(), "gp_fit")
  if (!is.null(y)) {
    return(replace(gp_fit.default(x, y, kernel, ...), "call", list(call)))
  }
  if (!is.ts(x)) {
    abort("`x` must be a time series, not {describe_value(x)}.")
  }
  values <- if (is.matrix(x)) matrix(x, nrow(x), dimnames = dimnames(x)) else as.vector(x)
  times <- cbind(time = as.double(time(x)))
  terms <- if (is.null(kernel)) build_structural_terms(x)
  fit <- gp_fit.default(times, values, kernel %||% Reduce(`+`, terms), ...)
  fit$data$term_names <- names(terms)
  if (is.name(call$x)) {
    fit$data$response <- as.character(call$x)
  }
  replace(fit, c("call", "series"), list(call, tsp(x)))
}

# Harvey's (1989) basic structural model, plus a first-order autoregression.
build_structural_terms <- function(x) {
  has_season <- frequency(x) >= 2 && NROW(x) > frequency(x)
  c(
    list(drift = kernel_brownian(2), level = kernel_brownian(1)),
    if (has_season) list(season = kernel_periodic(1) * kernel_brownian(1)),
    list(short_term = kernel_matern(nu = 1 / 2))
  )
}

# Prediction times of a series: the next `n_ahead` steps or, if it is NULL, all observed steps.
compute_series_times <- function(fit, n_ahead) {
  series <- fit$series %||% abort("`n.ahead` requires a fit to a time series.")
  step_count <- round((max(series[2], fit$data$x) - series[1]) * series[3]) + 1
  steps <- if (is.null(n_ahead)) {
    seq_len(step_count)
  } else {
    step_count + seq_len(check_number(n_ahead, "n.ahead", 1, 1e7, whole = TRUE))
  }
  times <- series[1] + (steps - 1) / series[3]
  ts(times, times[1], frequency = series[3])
}

as_aligned_series <- function(values, times) {
  if (!is.numeric(values) || length(values) == 0 || length(dim(values)) > 2) {
    return(values)
  }
  ts(values, tsp(times)[1], frequency = frequency(times))
}
