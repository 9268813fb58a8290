#' Spectral moments and their Hankel determinants
#'
#' By Bochner's theorem a stationary kernel is the Fourier transform of a symmetric spectral measure
#' \eqn{\alpha}, with moments \eqn{c_{2j} = (-1)^j k^{(2j)}(0)}. Let \eqn{H_n = \det(c_{2(i+j)})}
#' for \eqn{0 \le i, j \le n}, and \eqn{G_n} the determinant for \eqn{1 \le i, j \le n}. Their ratio
#' is the variance of the best linear unbiased estimator (BLUE) of a constant mean from
#' \eqn{y, y'', \ldots, y^{(2n)}} at one point. If it tends to 0, the reproducing kernel Hilbert
#' space (RKHS) contains no non-zero constant.
#'
#' `hankel_ratio()` uses the probability measure \eqn{t^{2m} \alpha(dt)/c_{2m}} with \eqn{m} =
#' `degree`, which determines membership of polynomials of that degree. For a measure with finite
#' support the ratio reaches the mass at 0, and keeps that value where \eqn{H_n/G_n} is 0/0.
#' `hankel_det()` does not normalise the measure.
#'
#' @section Accuracy and cost:
#' One pass of the Chebyshev algorithm (Gautschi, 2004) in MPFR gives every order up to `n`, in
#' about \eqn{2n^2} multiplications. A second pass at lower precision verifies it, and the precision
#' is increased until they agree; results are then accurate to the last one or two bits.
#'
#' The problem is ill-conditioned: rounded moments determine only the first few orders, and more if
#' the moments grow faster. In double precision the limit is `n = 6` for a uniform spectrum, 10 for
#' the Gaussian kernel and 13 for the Cauchy kernel. These orders are returned to at least seven
#' digits. A higher order raises an error that reports the largest feasible `n`. A sequence that is
#' not a moment sequence raises an error that reports the first invalid order.
#'
#' @param kernel A stationary kernel. A Matern kernel has \eqn{c_{2j}} only for \eqn{j < \nu}.
#' @param x A stationary kernel, or the even moments \eqn{c_0, c_2, c_4, \ldots} as doubles, `Rmpfr`
#'   or `gmp` numbers, or a function of `j` that returns \eqn{c_{2j}} and is called with `Rmpfr`
#'   numbers. Order `n` needs `2 * n + 1 + degree` of them.
#' @param n Integers: at most 2,000, or 20,000 for `spectral_moments()`. `hankel_ratio()` has
#'   no limit for a single Gaussian or beta kernel, which have closed forms.
#' @param degree Integer from 0 to 1,000.
#' @param log Logical: return logarithms, which do not overflow?
#' @param input For a kernel of several inputs, the name or index of the input whose marginal
#'   spectral measure is used.
#' @return A numeric vector with one value for each `n`. `hankel_det()` returns a data frame with
#'   columns `H` and `G` and one row for each.
#' @references Dette, H. and Zhigljavsky, A. (2021). Reproducing kernel Hilbert spaces, polynomials,
#'   and the classical moment problem. *SIAM/ASA Journal on Uncertainty Quantification*, 9(4).
#'   \doi{10.1137/21M1394965}
#'
#' Gautschi, W. (2004). *Orthogonal Polynomials: Computation and Approximation*. Oxford University
#' Press.
#' @seealso [moment_problem()], [blue_weights()], `vignette("polynomials-and-moments")`
#' @examples
#' spectral_moments(kernel_gaussian(1), 0:4)
#' hankel_ratio(kernel_cauchy(1), c(1, 10, 100))
#' hankel_ratio(c(1, 1, 3, 15, 105), 0:2) # the Gaussian kernel's moments
#' hankel_det(kernel_gaussian(1), 0:3, log = FALSE)
#' @export
hankel_ratio <- function(x, n, degree = 0, log = FALSE, input = NULL) {
  degree <- check_degree(degree)
  log <- check_flag(log, "log")
  source <- as_moment_source(x, input, degree, scale_free = TRUE)
  closed_form <- get_closed_form_log_ratio(source$kernel, degree)
  n <- check_numbers(n, "n", 0, if (is.null(closed_form)) max_hankel_order else Inf, whole = TRUE)
  use_recurrence <- is.null(closed_form) | n <= 50 # MPFR is fast and correctly rounded here
  ratio <- numeric(length(n))
  if (any(use_recurrence)) {
    tables <- compute_recurrence_tables(source, max(n[use_recurrence]), degree)
    ratio[use_recurrence] <- tables$ratio[n[use_recurrence] + 1, 1 + log]
  }
  if (!all(use_recurrence)) {
    log_ratio <- closed_form(n[!use_recurrence])
    ratio[!use_recurrence] <- if (log) log_ratio else exp(log_ratio)
  }
  ratio
}

check_degree <- function(degree) check_number(degree, "degree", 0, 1000, whole = TRUE)

# The leaf of a kernel with exactly one leaf; otherwise NULL.
get_single_leaf <- function(kernel) {
  leaves <- if (!is.null(kernel)) get_kernel_leaves(kernel)
  if (length(leaves) == 1) leaves[[1]]
}

get_closed_form_log_ratio <- function(kernel, degree) {
  leaf <- get_single_leaf(kernel)
  formula <- if (!is.null(leaf)) get_kernel_family(leaf)$log_ratio
  if (!is.null(formula)) function(n) formula(leaf, n, degree + 0.5)
}

#' @rdname hankel_ratio
#' @export
hankel_det <- function(x, n, log = TRUE, input = NULL) {
  n <- check_numbers(n, "n", 0, max_hankel_order, whole = TRUE)
  column <- 1 + check_flag(log, "log")
  tables <- compute_recurrence_tables(as_moment_source(x, input), max(n, 0))
  row_names <- make.unique(as.character(n))
  data.frame(H = tables$H[n + 1, column], G = tables$G[n + 1, column], row.names = row_names)
}

#' @rdname hankel_ratio
#' @export
spectral_moments <- function(kernel, n, log = FALSE, input = NULL) {
  n <- check_numbers(n, "n", 0, 10 * max_hankel_order, whole = TRUE)
  column <- 1 + check_flag(log, "log")
  compute_moment_table(as_moment_source(kernel, input, arg = "kernel"), max(n, 0))[n + 1, column]
}

# c_0, ..., c_(2 max_index) and their logarithms, as two columns.
compute_moment_table <- function(source, max_index) {
  check_moments_available(source, max_index + 1)
  encoded <- source$encode(max_index + 1, 128)
  if (is.null(source$kernel)) {
    if (length(encoded$moments) <= max_index) {
      abort("The moments overflow before c_{2 * max_index}.")
    }
    run_adaptive_recurrence(source, min(max_index + 1, 400)) # validates the moments
  }
  .Call(C_spectral_moments, c(encoded, highest = max_index))
}

#' BLUE weights and three-term recurrence coefficients
#'
#' `blue_weights()` gives the polynomial \eqn{\sum_j w_j t^{2j}} with \eqn{w_0 = 1} that minimises
#' the mean square under the spectral measure. The minimum is [hankel_ratio()], and
#' \eqn{\sum_j w_j (-1)^j y^{(2j)}} is the best linear unbiased estimator (BLUE) of a constant mean.
#' With `degree` \eqn{m}, the mean is a polynomial of that degree, and
#' \eqn{\sum_j w_j (-1)^j y^{(m + 2j)}} estimates its derivative of order \eqn{m}.
#'
#' `moment_recurrence()` gives the \eqn{\beta_k} in \eqn{p_{k+1}(t) = t p_k(t) - \beta_k p_{k-1}(t)}
#' for the measure's monic orthogonal polynomials. Those of \eqn{y = t^2} follow
#' \eqn{P_{l+1} = (y - \beta_{2l} - \beta_{2l+1}) P_l - \beta_{2l-1} \beta_{2l} P_{l-1}} with
#' \eqn{\beta_0 = 0}. If \eqn{|t| \le T} on the support, the canonical moments \eqn{p_k} of
#' \eqn{y/T^2} satisfy \eqn{\beta_k = T^2 (1 - p_{k-1}) p_k}.
#'
#' @inheritSection hankel_ratio Accuracy and cost
#' @inheritParams hankel_ratio
#' @param n Integers, at most 2,000.
#' @param radius Positive number \eqn{T}, the support radius; `NULL` derives it from the kernel.
#' @return `blue_weights()`: the vector \eqn{w_0, \ldots, w_n}; for several `n`, a matrix with one
#'   such row each, padded with zeros. `moment_recurrence()`: a data frame of `k`, `beta` and
#'   `canonical` for `k` from 1 to the largest `n`; `canonical` is `NA` without a bounded support.
#' @inherit hankel_ratio references
#' @examples
#' blue_weights(kernel_gaussian(1), 2)
#' moment_recurrence(kernel_beta(0, 1), 4)
#' @export
blue_weights <- function(x, n, input = NULL, degree = 0) {
  n <- check_numbers(n, "n", 0, max_hankel_order, whole = TRUE)
  degree <- check_degree(degree)
  max_order <- max(n, 0)
  source <- as_moment_source(x, input, degree)
  extras <- list(polynomials = n)
  weights <- compute_recurrence_tables(source, max_order, degree, extras = extras)$weights
  if (length(n) == 1) {
    return(weights[[1]])
  }
  padded <- vapply(weights, \(w) c(w, numeric(max_order + 1 - length(w))), numeric(max_order + 1))
  matrix(padded, length(n), max_order + 1, byrow = TRUE, dimnames = list(n = n, j = 0:max_order))
}

#' @rdname blue_weights
#' @export
moment_recurrence <- function(x, n, radius = NULL, input = NULL) {
  max_order <- max(check_numbers(n, "n", 0, max_hankel_order, whole = TRUE), 0)
  source <- as_moment_source(x, input)
  radius <- check_optional_number(radius, "radius", lower = 0, open = TRUE)
  radius <- radius %||% if (is.null(source$kernel)) Inf else compute_support_radius(source$kernel)
  tables <- compute_recurrence_tables(source, 0, count = max_order + 1, per_n = 1)
  computed_beta <- tables$beta[-1, 1]
  beta <- c(computed_beta, numeric(max_order - length(computed_beta)))
  canonical <- rep(NA_real_, max_order)
  if (radius > 0 && radius < Inf) {
    p <- 0
    for (k in seq_len(min(max_order, length(computed_beta) + 1))) {
      p <- canonical[k] <- beta[k] / radius^2 / (1 - p)
      if (p > 1 + 1e-7) {
        abort("The support exceeds `radius` = {radius}: canonical moment {k} is above 1.")
      }
      if (p > 1 - 1e-12) break # canonical moments terminate at 0 or 1
    }
  }
  data.frame(k = seq_len(max_order), beta = beta, canonical = pmin(canonical, 1))
}
