#' Hermite polynomials and derivatives of the normal density
#'
#' The probabilists' Hermite polynomials \eqn{He_k}, and the derivatives
#' \eqn{\varphi^{(k)}(x) = (-1)^k He_k(x) \varphi(x)}.
#'
#' @section Accuracy and cost:
#' The three-term recurrence is rescaled by powers of two, so the result overflows or underflows
#' only if it is not representable as a double. The error is below `1e-12` of the local amplitude up
#' to order 100,000. Time is proportional to the number of points times the order.
#'
#' @param x Numeric vector. `NA` gives `NA`.
#' @param order Integers from 0 to 10 million. The arguments recycle as in [dnorm()].
#' @param type String: `"polynomial"` for \eqn{He_k(x)}, `"normalized"` for
#'   \eqn{He_k(x)/\sqrt{k!}}, or `"function"` for that times \eqn{\sqrt{\varphi(x)}}.
#' @return A numeric vector, with the names and dimensions of the longest argument.
#' @references Gautschi, W. (2004). *Orthogonal Polynomials: Computation and Approximation*. Oxford
#'   University Press.
#' @seealso [hermite_delta()]
#' @examples
#' hermite_poly(2, 0:4)
#' hermite_poly(600, 1e5, "function") # He_k and phi overflow and underflow here
#' gaussian_derivative(c(-1, 0, 1), 2)
#' @export
hermite_poly <- function(x, order, type = c("polynomial", "normalized", "function")) {
  type <- check_choice(type, "type", c("polynomial", "normalized", "function"))
  evaluate_hermite_series(type, x, 0, order)
}

#' @rdname hermite_poly
#' @export
gaussian_derivative <- function(x, order) evaluate_hermite_series("derivative", x, 0, order)

#' The Dirac delta as a Hermite series
#'
#' `hermite_delta()` is the expansion of a unit mass at `z` in derivatives of the normal density,
#' truncated at order \eqn{K}:
#' \deqn{f_K(x) = \varphi(x) \sum_{k=0}^{K} w_k He_k(z) He_k(x) / k!.}
#' `hermite_delta_cdf()` is its integral up to `x`. Neither need be positive or monotone:
#' \eqn{f_K} converges only weakly, and its integral overshoots the step by 8.95% in the limit
#' (the Gibbs phenomenon).
#'
#' @section Accuracy and cost:
#' The error is below `1e-12` of the sum of the terms' absolute values up to order 100,000, however
#' far `x` and `z` lie in the tails. Time is proportional to the number of points times the order.
#'
#' @inheritParams hermite_poly
#' @param z Numeric vector of finite centres.
#' @param filter String, the summation method: `"none"` for \eqn{w_k = 1}, `"fejer"` (Cesaro means)
#'   for \eqn{1 - k/(K + 1)}, or `"abel"` for \eqn{\rho^k}. Abel summation removes the overshoot
#'   and, by Mehler's formula, gives \eqn{N(\rho z, 1 - \rho^2)}, whose mean is \eqn{\rho z}, not
#'   \eqn{z}.
#' @param rho Numbers from 0 to 1 for the Abel filter. The default \eqn{\exp(-36/(K + 1))} makes the
#'   first omitted weight about machine epsilon.
#' @inherit hermite_poly return
#' @references Sun, L. Can K be too small? A note on the Dirac delta as a series of Gaussian
#'   derivatives.
#' @seealso [plot_hermite_delta()], `vignette("dirac-delta")`
#' @examples
#' hermite_delta(c(-1, 0, 1), z = 0, order = 20)
#' hermite_delta_cdf(pi / 100, z = 0, order = 10000) - 1 # Gibbs overshoot
#' hermite_delta(2, z = 2, order = 1000, filter = "abel")
#' @export
hermite_delta <- function(x, z, order, filter = c("none", "fejer", "abel"), rho = NULL) {
  evaluate_hermite_series("delta", x, z, order, filter, rho)
}

#' @rdname hermite_delta
#' @export
hermite_delta_cdf <- function(x, z, order, filter = c("none", "fejer", "abel"), rho = NULL) {
  evaluate_hermite_series("cdf", x, z, order, filter, rho)
}

max_hermite_order <- 1e7

evaluate_hermite_series <- function(kind, x, z, order, filter = "none", rho = NULL) {
  filter <- check_choice(filter, "filter", c("none", "fejer", "abel"))
  if (filter != "abel" && !is.null(rho)) {
    abort("`rho` needs `filter = \"abel\"`, not \"{filter}\".")
  }
  values <- list(
    x = check_numbers(x, "x", finite = FALSE, allow_na = TRUE),
    z = check_numbers(z, "z", allow_na = TRUE),
    order = check_numbers(order, "order", 0, max_hermite_order, whole = TRUE, allow_na = TRUE),
    rho = if (is.null(rho)) 1 else check_numbers(rho, "rho", 0, 1, allow_na = TRUE)
  )
  if (filter == "abel" && is.null(rho)) {
    values$rho <- exp(-36 / (values$order + 1))
  }
  argument_lengths <- lengths(values)
  n <- max(argument_lengths)
  if (min(argument_lengths) == 0) {
    return(numeric())
  }
  permutation <- if (argument_lengths[["order"]] > 1) sort.list(rep_len(values$order, n))
  if (!is.null(permutation)) {
    values <- lapply(values, function(v) rep_len(v, n)[permutation])
  }
  result <- .Call(C_hermite, c(values, kind = kind, fejer = filter == "fejer", n = n))
  if (!is.null(permutation)) {
    result[permutation] <- result
  }
  attributes(result) <- attributes(list(x, z, order, rho)[[which.max(argument_lengths)]])
  result
}
