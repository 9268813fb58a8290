#' Empirical null distribution of correlated z-scores
#'
#' Correlated null z-scores are marginally standard normal, but their empirical distribution is not.
#' This models it by the Gram-Charlier (Hermite) series
#' \deqn{\varphi(x) \left(1 + \sum_{k=1}^K w_k He_k(x)/\sqrt{k!}\right),} as in Sun and Stephens
#' (2018). The density is constrained to be non-negative on the real line, and fitted by penalised
#' maximum likelihood with a barrier method. The L1 penalty is \eqn{\sum_k \gamma_k |w_k|}, with
#' \eqn{\gamma_k = 10 \cdot 2^{k/2}} for even \eqn{k} and 0 for odd.
#'
#' **Use it only for scores known to be null,** such as negative controls. Non-null effects are
#' absorbed into the fitted density, which inflates their p-values. For a mixture of null and
#' non-null scores use [correlated_shrink()].
#'
#' Under strong correlation `order` can be too small. `summary()` reports a poor fit if the
#' Kolmogorov-Smirnov distance between the fitted and empirical cdfs exceeds both 0.01 and its 1%
#' critical value.
#'
#' @section Accuracy and cost:
#' The coefficients are accurate to about `1e-6` after about twenty passes over the scores.
#' Densities and tail probabilities keep their relative accuracy until they underflow.
#'
#' @param z Numeric vector of scores, at most `1e6` in absolute value; `NA` is omitted.
#' @param order Integer \eqn{K} from 0 to 40. An odd order is equivalent to the even order below it.
#'   At least `2 * order` scores are required.
#' @param df Degrees of freedom: positive numbers, one or one per score. If finite, the scores are t
#'   statistics, and are converted to z-scores with the same tail probability.
#' @param object A result of `correlated_null()`.
#' @param x For `predict()`, a numeric vector of scores, by default the fit's. Otherwise a result of
#'   `correlated_null()`.
#' @param what String: the density, the cdf, or the two-sided p-value \eqn{P(|Z| \ge |x|)}.
#' @param type String: a histogram with the fit and N(0, 1), a QQ plot against each, or both.
#' @param ... For `plot()`, graphical parameters.
#' @return An object of class `rkhs_null`. `coef()` gives \eqn{w}, and `logLik()` the unpenalised
#'   log-likelihood. `summary()` has the fields `distance` (Kolmogorov-Smirnov) and `poor`.
#' @references Sun, L. and Stephens, M. (2018). Solving the empirical Bayes normal means problem
#'   with correlated noise. arXiv:1812.07488.
#' @seealso `vignette("correlated-noise")`
#' @examples
#' set.seed(1)
#' z <- 0.5 * rnorm(1) + sqrt(0.75) * rnorm(2000) # correlation 0.25
#' fit <- correlated_null(z)
#' summary(fit)
#' predict(fit, 2.5, "p")
#' plot(fit)
#' @export
correlated_null <- function(z, order = 10, df = Inf) {
  scores <- check_scores(z, "z", -1e6, 1e6)
  order <- check_noise_order(order)
  df <- check_df(df, length(scores))
  z_scores <- convert_t_to_z(scores, df)
  is_observed <- !is.na(z_scores)
  check_score_count(sum(is_observed), order, "`z`")
  rows <- build_mixture_rows(z_scores[is_observed], rep(1, sum(is_observed)))
  state <- initialize_mixture_state(order, absolute = \(k) ifelse(k %% 2 == 0, 10 * 2^(k / 2), 0))
  state <- refine_mixture_fit(rows, fit_mixture(aggregate_mixture_bins(rows), state, c(4, 0.2)))
  jacobian <- sum(compute_t_to_z_log_jacobian(scores, z_scores, df)[is_observed])
  weights <- get_noise_weights(state, order)
  names(scores) <- names(z)
  new_null_fit(weights, scores, df, state$likelihood + jacobian, sum(is_observed), state$converged)
}

new_null_fit <- function(weights, scores, df, likelihood, nobs, converged, mixed = FALSE) {
  weights <- setNames(weights, sprintf("w%d", seq_along(weights)))
  fields <- mget(c("weights", "scores", "df", "likelihood", "nobs", "converged", "mixed"))
  structure(c(format = 1L, fields), class = "rkhs_null")
}

evaluate_noise_distribution <- function(weights, x, tail) {
  arguments <- list(order = length(weights), w = c(1, weights), x = x, tail = tail)
  values <- .Call(C_noise_distribution, arguments)
  if (anyNA(x)) replace(values, is.na(x), NA) else values
}

evaluate_noise_cdf <- function(weights, x) {
  evaluate_noise_distribution(weights * (-1)^seq_along(weights), -x, TRUE)
}

# The odd terms of the two tails cancel.
compute_noise_p_values <- function(weights, x) {
  pmin(1, 2 * evaluate_noise_distribution(weights * (seq_along(weights) %% 2 == 0), abs(x), TRUE))
}

#' @rdname correlated_null
#' @export
predict.rkhs_null <- function(
  object,
  x = object$scores,
  what = c("density", "cdf", "p"),
  df = object$df,
  ...
) {
  check_no_dots(...)
  what <- check_choice(what, "what", c("density", "cdf", "p"))
  weights <- check_numbers(object$weights, "object$weights")
  scores <- check_numbers(x, "x", finite = FALSE, allow_na = TRUE)
  df <- check_df(df, length(scores))
  z <- convert_t_to_z(scores, df)
  values <- switch(
    what,
    density = evaluate_noise_distribution(weights, z, FALSE),
    cdf = evaluate_noise_cdf(weights, z),
    p = compute_noise_p_values(weights, z)
  )
  if (what == "density" && !identical(df, Inf)) {
    values <- exp(log(values) + compute_t_to_z_log_jacobian(scores, z, df))
  }
  attributes(values) <- attributes(x)
  values
}

#' @export
coef.rkhs_null <- function(object, ...) object$weights

#' @export
nobs.rkhs_null <- function(object, ...) object$nobs

#' @export
logLik.rkhs_null <- function(object, ...) {
  df <- sum(abs(object$weights) > 1e-6)
  structure(object$likelihood, df = df, nobs = object$nobs, class = "logLik")
}

#' @export
tidy.rkhs_null <- function(x, ...) {
  w <- x$weights
  data.frame(term = as.character(names(w)), order = seq_along(w), estimate = unname(w))
}

compute_noise_moments <- function(weights) {
  w <- c(unname(weights), 0, 0)
  c(mean = w[1], sd = sqrt(1 + sqrt(2) * w[2] - w[1]^2))
}

#' @export
print.rkhs_null <- function(x, digits = 4, ...) {
  moments <- signif(compute_noise_moments(x$weights), digits)
  scores <- format_counted_noun(x$nobs, "score")
  template <- "Correlated noise of order %d from %s: mean %s, sd %s\n"
  cat(sprintf(template, length(x$weights), scores, moments[1], moments[2]))
  if (length(x$weights)) {
    print(round(x$weights, digits))
  }
  if (!x$converged) {
    cat("The fit did not converge.\n")
  }
  invisible(x)
}

get_sorted_z_scores <- function(fit) sort(convert_t_to_z(unname(fit$scores), fit$df))

#' @rdname correlated_null
#' @export
summary.rkhs_null <- function(object, ...) {
  z <- get_sorted_z_scores(object)
  n <- length(z)
  compute_ks_distance <- function(cdf) max(abs(cdf - (seq_len(n) - 0.5) / n)) + 0.5 / n
  fitted_distance <- compute_ks_distance(evaluate_noise_cdf(object$weights, z))
  # The 1% critical value of the Kolmogorov-Smirnov statistic, with a floor of 0.01 for large n.
  poor <- if (object$mixed) NA else fitted_distance > max(1.63 / sqrt(n), 0.01)
  distances <- list(distance = fitted_distance, normal_distance = compute_ks_distance(pnorm(z)))
  structure(c(list(fit = object), distances, poor = poor), class = "summary.rkhs_null")
}

#' @export
print.summary.rkhs_null <- function(x, digits = 4, ...) {
  print(x$fit, digits)
  order <- length(x$fit$weights)
  statistics <- sprintf(
    "Log-likelihood %s. The Kolmogorov-Smirnov distance is %s for the fit and %s for N(0, 1).",
    round(x$fit$likelihood, 2),
    signif(x$distance, 2),
    signif(x$normal_distance, 2)
  )
  verdict <- if (isTRUE(x$poor)) {
    "The fit is poor: order %d is too small for these scores, or not all of them are null."
  } else if (isFALSE(x$poor)) {
    "Order %d is sufficient for these scores."
  }
  writeLines(strwrap(c(statistics, sprintf(as.character(verdict), order))))
  invisible(x)
}

#' @rdname correlated_null
#' @export
plot.rkhs_null <- function(x, type = c("both", "histogram", "qq"), ...) {
  type <- check_choice(type, "type", c("both", "histogram", "qq"))
  z <- get_sorted_z_scores(x)
  if (type == "both") {
    set_local_panel_layout(2, c(3.2, 3.2, 1.6, 1), wide = TRUE)
  }
  if (type != "qq") {
    plot_score_histogram(z, x$weights, 1, "fitted", ...)
  }
  if (type != "histogram") {
    plot_indices <- unique(c(
      select_evenly_spaced_indices(length(z), 1000),
      utils::head(seq_along(z), 100),
      utils::tail(seq_along(z), 100)
    ))
    probabilities <- (plot_indices - 0.5) / length(z)
    grid <- seq(-12, 12, by = 0.005)
    quantiles <- cbind(
      qnorm(probabilities),
      approx(cummax(evaluate_noise_cdf(x$weights, grid)), grid, probabilities, ties = "ordered")$y
    )
    defaults <- list(x = quantiles, y = z[plot_indices], xlab = "expected", ylab = "observed z")
    style <- list(
      pch = 20,
      cex = 0.5,
      col = plot_colours[c("red", "blue")],
      ylim = add_legend_space(z)
    )
    draw_with_defaults(matplot, c(defaults, style), ...)
    lines(range(z), range(z), lty = 2)
    draw_top_legend(c("N(0, 1)", "fitted"), col = plot_colours[c("red", "blue")], pch = 20)
  }
  invisible(x)
}

# A histogram of the sorted scores with N(0, 1) and `null_proportion` times the noise density.
plot_score_histogram <- function(z, weights, null_proportion, label, ...) {
  limits <- range(-3.5, 3.5, pmin(pmax(z[c(1, length(z))], -8), 8))
  breaks <- seq(limits[1], limits[2], length.out = min(80, 12 + sqrt(length(z))))
  histogram <- hist(z[abs(z) <= 8], breaks, plot = FALSE)
  histogram$density <- histogram$counts / length(z) / diff(histogram$breaks)
  grid <- seq(limits[1], limits[2], length.out = 400)
  curves <- cbind(dnorm(grid), null_proportion * evaluate_noise_distribution(weights, grid, FALSE))
  ylim <- add_legend_space(c(0, histogram$density, curves))
  defaults <- list(x = histogram, freq = FALSE, main = "", xlab = "z", ylim = ylim)
  draw_with_defaults(plot, c(defaults, col = "grey75", border = "grey75"), ...)
  matlines(grid, curves, col = plot_colours[c("red", "blue")], lty = 2:1, lwd = 2)
  draw_top_legend(c("N(0, 1)", label), col = plot_colours[c("red", "blue")], lty = 2:1, lwd = 2)
}
