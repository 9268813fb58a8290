#' RKHS norm of the interpolant and numerical membership test
#'
#' For values \eqn{F} of `f` at \eqn{n} points with kernel matrix \eqn{K}, \eqn{F'K^{-1}F} is the
#' squared norm of the minimum-norm interpolant in the reproducing kernel Hilbert space (RKHS). As
#' the points become dense in the domain it increases to \eqn{\|f\|^2} if `f` is in the RKHS, and
#' diverges otherwise. Its reciprocal is the variance of the best linear unbiased estimator (BLUE)
#' of \eqn{\theta} in \eqn{\theta f + \epsilon}, and divided by \eqn{n} it is the maximum-likelihood
#' estimate of the process variance.
#'
#' By default the points are equally spaced for one input, and the first \eqn{n} points of the
#' Halton sequence for several. The `verdict` is a heuristic based on finitely many points, not a
#' proof. It is `"member"` if the squared norm has converged, or if geometric extrapolation of its
#' increments leaves a remainder below 5%, and `"not a member"` if the increments grow and the last
#' exceeds 3%. For a constant `f` it is the result of [contains_polynomial()].
#'
#' @section Accuracy and cost:
#' Rounding `f` to double precision can change a norm of 2 to `1e79`, so the points, `f` and the
#' Cholesky factorisation are computed in MPFR, at the precision that the smallest pivot requires.
#' This gives full double accuracy in \eqn{n^3/6} multiplications. If `f` can only return doubles,
#' the table is truncated, with a warning, at the last `n` that they determine to seven digits.
#'
#' @param f Function that is called with `Rmpfr` numbers: a vector for one input; for several, a
#'   matrix with one column each, or one vector each if it has that many arguments.
#' @param kernel A built-in kernel with all its parameters set.
#' @param domain Two numbers, or a matrix with one such row per input.
#' @param n Integers, the design sizes, from 2 to 1,000.
#' @param design Up to 1,000 design points: a numeric vector, matrix or data frame. Each `n` then
#'   selects the first `n` rows, by default all, and `domain` defaults to their range.
#' @param x A result of `rkhs_norm()`.
#' @param ... For `plot()`, graphical parameters.
#' @return An object of class `rkhs_norm`, with `print()` and `plot()` methods and the fields
#'   `verdict` and `weights`. The latter are the BLUE weights \eqn{K^{-1}F/F'K^{-1}F} at the points
#'   of the largest `n`. `as.data.frame()` gives `n`, `norm2`, `blue_variance` and `variance_mle`.
#' @references Dette, H. and Zhigljavsky, A. (2021). Reproducing kernel Hilbert spaces, polynomials,
#'   and the classical moment problem. *SIAM/ASA Journal on Uncertainty Quantification*, 9(4).
#'   \doi{10.1137/21M1394965}
#' @examplesIf requireNamespace("Rmpfr", quietly = TRUE)
#' rkhs_norm(function(x) exp(-2 * (x - 1 / 3)^2), kernel_gaussian(0.2))
#' plot(rkhs_norm(function(x) 1 - 2 * (x - 1 / 3)^2, kernel_gaussian(0.2)))
#' rkhs_norm(function(x) 1, kernel_matern(1), design = c(0, 0.1, 0.5, 1))$weights
#' @export
rkhs_norm <- function(f, kernel, domain = c(0, 1), n = c(10, 20, 40, 80), design = NULL) {
  check_function(f, "f")
  if (!is_compiled(check_kernel(kernel))) {
    abort("`kernel` contains a custom kernel, which cannot be evaluated in high precision.")
  }
  points <- if (is.null(design)) {
    build_space_filling_design(check_domain(domain), n, kernel)
  } else {
    read_user_design(design, if (!missing(domain)) check_domain(domain), if (!missing(n)) n)
  }
  require_package("Rmpfr", "to evaluate `f` in high precision")
  located_kernel <- set_default_domains(kernel, t(points$domain), points$inputs)
  program <- get_fixed_program(located_kernel, points$inputs)
  check_in_domain(program, t(points$domain), points$arg)

  constant <- is_constant_function(f, points$domain)
  norms <- list()
  for (size in points$n) {
    bits <- max(256, vapply(norms, `[[`, 0, "bits"))
    evaluate_design <- \(bits) {
      evaluate_function_on_design(f, points$get_columns(size, bits), bits, constant)
    }
    norm <- compute_interpolant_norm(evaluate_design, program, bits, has_finite_rank(kernel))
    if (is.na(norm$norm2)) {
      break
    }
    norms <- c(norms, list(norm))
  }
  new_rkhs_norm(points$n, norms, kernel, if (constant) contains_polynomial(kernel))
}

# `proof` is the result of contains_polynomial() for a constant f, and otherwise NULL.
new_rkhs_norm <- function(n, norms, kernel, proof) {
  norm_count <- length(norms)
  truncation_note <- if (norm_count < length(n)) {
    size <- n[norm_count + 1]
    format_message("`f` returns rounded numbers, which do not determine the norm at n = {size}.")
  }
  if (norm_count == 0) {
    abort("{truncation_note} Write `f` so that it works on `Rmpfr` numbers, or reduce `n`.")
  }
  n <- n[seq_len(norm_count)]
  if (!is.null(truncation_note)) {
    warn("{truncation_note} The table stops at n = {max(n)}.")
  }
  norm2 <- vapply(norms, `[[`, 0, "norm2")
  proved <- isTRUE(!is.na(proof))
  verdict <- if (proved) c("not a member", "member")[1 + proof]
  result <- list(
    table = data.frame(n = n, norm2 = norm2, blue_variance = 1 / norm2, variance_mle = norm2 / n),
    verdict = verdict %||% classify_rkhs_membership(n, norm2),
    weights = norms[[norm_count]]$weights,
    kernel = kernel,
    note = truncation_note,
    proof = if (proved) attr(proof, "reason")
  )
  structure(result, class = "rkhs_norm")
}

# Whether `f` has the same non-zero value at 3 and at 100 design points in `domain`.
is_constant_function <- function(f, domain) {
  is_constant_on_design <- function(n) {
    values <- evaluate_function_on_design(f, generate_design_columns(domain, n, 256), 256)$values
    all(values == values[1]) && !values[1] %in% "0"
  }
  all(domain[, 1] < domain[, 2]) && is_constant_on_design(3) && is_constant_on_design(100)
}

# Increases `bits` until every Cholesky pivot is resolved. `evaluate_design(bits)` returns the
# points and values; `norm2` is NA if their precision is insufficient.
compute_interpolant_norm <- function(evaluate_design, program, bits, finite_rank) {
  repeat {
    norm <- .Call(C_interpolant_norm, c(evaluate_design(bits), list(kernel = program, bits = bits)))
    n <- length(norm$weights)
    if (norm[["rank"]] == n || (finite_rank && bits >= 1024)) {
      break
    }
    if (bits >= max_mpfr_bits) {
      abort("The kernel matrix at n = {n} is singular to {format_count(bits)} bits.")
    }
    # The loss of precision grows slightly faster than linearly in the rank.
    growth <- min(4, 1.1 * n / norm[["rank"]])
    bits <- if (finite_rank) 1024 else min(max_mpfr_bits, ceiling(bits * growth))
  }
  norm2 <- norm[["norm2"]]
  if (norm[["uncertainty"]] > 1e-7 * norm2) {
    norm2 <- NA
  }
  # Kernel parameters are doubles, so only a residual above 1e-11 shows that f is outside the span.
  if (norm[["residual"]] > 1e-11) {
    norm2 <- Inf
  }
  weights <- if (is.finite(norm2)) norm$weights else rep(NA_real_, n)
  list(norm2 = norm2, bits = bits, weights = weights)
}

classify_rkhs_membership <- function(n, norm2) {
  last <- length(n)
  if (norm2[last] == Inf) {
    return("not a member")
  }
  increments <- utils::tail(diff(norm2) / diff(log2(n)), 3) # per doubling of n
  ratios <- increments[-1] / increments[-length(increments)]
  relative_increment <- utils::tail(increments, 1) / max(norm2[last], .Machine$double.xmin)
  last_ratio <- utils::tail(ratios, 1)
  is_regular <- length(ratios) > 0 && all(is.finite(ratios) & ratios > 0)
  remainder <- relative_increment * last_ratio / (1 - last_ratio) # of a geometric series
  if (isTRUE(abs(relative_increment) < 1e-8)) {
    "member"
  } else if (is_regular && all(ratios < 0.75) && remainder < 0.05) {
    "member"
  } else if (is_regular && all(ratios >= 1) && relative_increment > 0.03) {
    "not a member"
  } else {
    "undecided"
  }
}

#' @rdname rkhs_norm
#' @export
as.data.frame.rkhs_norm <- function(x, ...) x$table

#' @export
print.rkhs_norm <- function(x, digits = 7, ...) {
  cat("Squared norm of the interpolant under ", format(x$kernel), "\n", sep = "")
  print(x$table, digits = digits, row.names = FALSE)
  conclusion <- switch(
    x$verdict,
    member = "the norm converges, which suggests that f is a member of the space",
    `not a member` = "the norm diverges, which suggests that f is not a member of the space",
    "membership is undecided"
  )
  statement <- if (is.null(x$proof)) {
    paste0("Evidence up to n = ", max(x$table$n), ", not a proof: ", conclusion, ".")
  } else {
    paste0("f is constant, and is ", sub("^m", "a m", x$verdict), " of the space. ", x$proof)
  }
  writeLines(strwrap(c(statement, x$note)))
  invisible(x)
}

#' @rdname rkhs_norm
#' @export
plot.rkhs_norm <- function(x, ...) {
  main <- paste(if (is.null(x$proof)) "Evidence:" else "Proved:", x$verdict)
  defaults <- list(pch = 19, xlab = "points", ylab = "squared norm", main = main)
  draw_sequence(x$table$n, x$table$norm2, defaults, ...)
  invisible(x)
}

# Plots `.y` against `.n` on a log scale. `...` overrides the graphical parameters `.defaults`.
draw_sequence <- function(.n, .y, .defaults, ...) {
  axes <- list(x = .n, y = .y, log = "x", ylim = range(0, .y, finite = TRUE))
  draw_with_defaults(plot, c(axes, type = "o", col = plot_colours[["blue"]], .defaults), ...)
}
