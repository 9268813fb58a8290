#' @rdname state_price_density
#' @export
predict.rkhs_spd <- function(
  object,
  newdata = NULL,
  what = c("price", "density", "cdf", "iv"),
  ...,
  interval = c("none", "confidence"),
  level = 0.95,
  maturity = NULL
) {
  check_no_dots(...)
  what <- check_choice(what, "what", c("price", "density", "cdf", "iv"))
  level <- check_number(level, "level", 0, 1, open = TRUE)
  if (check_choice(interval, "interval", c("none", "confidence")) == "none") {
    level <- NULL
  }
  maturity <- check_optional_number(maturity, "maturity", 0, open = TRUE)
  options <- if (is.null(newdata)) get_quotes_in_input_order(object) else read_options(newdata)
  needs_forward <- what == "iv" || (what == "price" && !all(options$is_call, na.rm = TRUE))
  if (needs_forward && is.na(object$forward)) {
    abort("A put price or an implied volatility needs `forward`, which is NA in this fit.")
  }
  values <- evaluate_spd(object, options$strike, sub("iv", "price", what), level)
  if (what == "price") {
    values <- values + compute_parity_offset(object, options, is_call_side(object, options$strike))
  } else if (what == "iv") {
    years <- maturity %||% abort("An implied volatility needs `maturity`, in years.")
    k <- pmax(options$strike, 0) / object$forward
    values[] <- compute_implied_sd(k, values / (object$discount * object$forward)) / sqrt(years)
  }
  if (is.null(level)) c(values) else `dimnames<-`(values, list(NULL, c("fit", "lwr", "upr")))
}

# Returns one column, or three given a `level`. Prices are those of out-of-the-money options.
evaluate_spd <- function(fit, strikes, what, level = NULL) {
  if (is.null(fit$distribution)) {
    return(evaluate_format_1_call_curve(fit, strikes, what, level))
  }
  z <- if (!is.null(level)) qt((1 + level) / 2, max(nrow(fit$quotes) - fit$edf, 2))
  use_call <- is_call_side(fit, strikes)
  switch(
    what,
    price = fit$discount * evaluate_option_prices(fit$distribution, strikes, use_call, z),
    density = evaluate_distribution_density(fit$distribution, strikes, z),
    cdf = evaluate_distribution_cdf(fit$distribution, strikes, z)
  )
}

# A grid over the distribution's support, fine enough for linear interpolation of the cdf.
build_strike_grid <- function(fit) {
  if (is.null(fit$distribution)) {
    return(seq(fit$domain[1], fit$domain[2], length.out = 20001))
  }
  breaks <- fit$distribution$breaks
  map_unit_interval_to_strikes(fit$distribution, approx(breaks, n = 200 * length(breaks) - 199)$y)
}

#' @rdname state_price_density
#' @export
quantile.rkhs_spd <- function(x, probs = seq(0, 1, 0.25), ...) {
  check_no_dots(...)
  probs <- check_numbers(probs, "probs", 0, 1, allow_na = TRUE)
  setNames(compute_spd_quantiles(x, probs), paste0(signif(100 * probs, 7), "%")[seq_along(probs)])
}

compute_spd_quantiles <- function(fit, probs) {
  grid <- build_strike_grid(fit)
  cdf <- cummax(c(evaluate_spd(fit, grid, "cdf")))
  if (!any(diff(cdf) > 0)) {
    return(NA * probs)
  }
  quantiles <- approx(cdf, grid, probs, ties = list("ordered", min))$y
  replace(replace(quantiles, probs == 0, 0), probs == 1, Inf)
}

#' @rdname state_price_density
#' @export
simulate.rkhs_spd <- function(object, nsim = 1, seed = NULL, ...) {
  check_no_dots(...)
  nsim <- check_number(nsim, "nsim", 1, 1e8, whole = TRUE)
  with_seed(seed, compute_spd_quantiles(object, runif(nsim)))
}

# One row per input quote; NA for dropped quotes.
get_quotes_in_input_order <- function(fit) {
  fit$quotes[match(seq_len(fit$quote_count), fit$quotes$row), ]
}

read_options <- function(newdata) {
  is_table <- is.list(newdata)
  table <- if (is_table) newdata else list2DF(list(strike = newdata))
  get_column <- new_column_getter(table, "newdata")
  arg <- if (is_table) "newdata$strike" else "newdata"
  strike <- check_numbers(get_column("strike"), arg, allow_na = TRUE)
  is_call <- read_types(get_column("type") %||% "call", "newdata")
  list(strike = strike, is_call = rep_len(is_call, length(strike)))
}

#' @export
fitted.rkhs_spd <- function(object, ...) {
  check_no_dots(...)
  predict(object)
}

#' @export
residuals.rkhs_spd <- function(object, ...) {
  get_quotes_in_input_order(object)$price - fitted(object, ...)
}

#' @export
print.rkhs_spd <- function(x, digits = 4, ...) {
  calls <- format_counted_noun(sum(x$quotes$is_call), "call")
  puts <- format_counted_noun(sum(!x$quotes$is_call), "put")
  outside <- signif(x$outside, 2)
  print_message("State price density from {calls} and {puts}")
  print_fields(c(
    Strikes = paste(signif(x$domain, digits + 2), collapse = " to "),
    Parity = format_message(
      "forward {signif(x$forward, digits + 2)}, discount {signif(x$discount, digits + 1)}"
    ),
    Smoothing = format_message(
      "chi {signif(x$chi, digits)}; {signif(x$edf, digits)} degrees of freedom"
    ),
    Outside = format_message("mass {outside[1]} below the strikes, {outside[2]} above")
  ))
  dropped_note <- if (NROW(x$dropped) > 0) describe_dropped_quotes(x$dropped)
  print_notes(x, c(dropped_note, if (isFALSE(x$converged)) "The fit did not converge."))
}

#' @rdname state_price_density
#' @export
summary.rkhs_spd <- function(object, ...) {
  edges <- build_strike_grid(object)
  cdf <- cummax(predict(object, edges, "cdf"))
  mass <- diff(cdf) / sum(diff(cdf))
  midpoints <- (edges[-1] + edges[-length(edges)]) / 2
  mean <- sum(mass * midpoints)
  central_moments <- vapply(2:4, \(k) sum(mass * (midpoints - mean)^k), 0)
  probabilities <- c(0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
  quotes <- object$quotes
  fitted <- predict(object)[quotes$row]
  moments <- c(
    mean = mean,
    sd = sqrt(central_moments[1]),
    skewness = central_moments[2] / central_moments[1]^1.5,
    kurtosis = central_moments[3] / central_moments[1]^2
  )
  quantiles <- quantile(object, probabilities)
  inside <- if (!is.null(quotes$ask)) mean(fitted >= quotes$bid & fitted <= quotes$ask)
  summary <- list(fit = object, quantiles = quantiles, moments = moments, inside = inside)
  structure(summary, class = "summary.rkhs_spd")
}

#' @export
print.summary.rkhs_spd <- function(x, digits = 4, ...) {
  print(x$fit, digits)
  if (!is.null(x$inside)) {
    cat(signif(100 * x$inside, 3), "% of the fitted prices lie inside their spreads.\n", sep = "")
  }
  cat("\nMoments:\n")
  print(signif(x$moments, digits))
  cat("Quantiles:\n")
  print(signif(x$quantiles, digits))
  invisible(x)
}
