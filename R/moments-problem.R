#' Determinacy of the moment problem and Carleman's condition
#'
#' The moment problem is determinate if the spectral moments determine the measure. If it is, and
#' there is no mass at 0, then [hankel_ratio()] tends to 0 and the reproducing kernel Hilbert space
#' contains no non-zero constant. `carleman_sum()` is \eqn{\sum_{j \le n} c_{2j}^{-1/(2j)}}; its
#' divergence (Carleman's condition, A.1 in Dette and Zhigljavsky, 2021) is sufficient for
#' determinacy. A.2 to A.5 are stronger, and equivalent to one another: the kernel is analytic at 0;
#' the measure has a moment generating function; \eqn{c_{2n}^{1/(2n)}/(2n)} is bounded; the tails
#' are sub-exponential.
#'
#' `moment_problem()` reports properties proved from the kernel's structure separately from
#' numerical evidence. Finitely many moments cannot decide determinacy: the Cauchy kernel is
#' determinate with a ratio of 0.466 at `n = 100`, and \eqn{c_{2j} = \exp(j^2/2)} is indeterminate
#' with a limit of 0.504.
#'
#' @inheritSection hankel_ratio Accuracy and cost
#' @inheritParams hankel_ratio
#' @param n Integers, at most 2,000 (20,000 for `carleman_sum()`). The table of `moment_problem()`
#'   extends to `max(n)`; if `n` is missing, it is truncated to the orders that the moments
#'   determine.
#' @param ... For `plot()`, graphical parameters.
#' @return `carleman_sum()`: a numeric vector. `moment_problem()`: an object to print and plot, with
#'   fields
#'   * `determinate`, `mass_at_zero`, `support_size`, `conditions`, `rate`: proved properties, or
#'     `NA`;
#'   * `suggested`: the log-log slopes `carleman_exponent` (the terms decay as \eqn{j} to this
#'     power) and `ratio_exponent`, and whether they indicate a `determinate` problem;
#'   * `table`: a data frame of `n`, `ratio`, `carleman_sum`, `growth` (the quantity in A.4) and
#'     `eigenvalue`, the smallest eigenvalue of the Hankel matrix \eqn{(c_{2(i+j)}/c_0)} for
#'     \eqn{0 \le i, j \le n}. It is at most the ratio, and tends to 0 if and only if the
#'     distribution of \eqn{t^2} is determinate (Lemma 2.7 of Dette and Zhigljavsky, 2021).
#' @inherit hankel_ratio references
#' @examples
#' carleman_sum(kernel_gaussian(1), c(10, 100))
#' problem <- moment_problem(0.25 * kernel_constant() + 0.75 * kernel_cauchy(1))
#' problem
#' plot(problem)
#' @export
moment_problem <- function(x, n = 100, input = NULL) {
  max_order <- max(check_sizes(n, 1, max_hankel_order))
  source <- as_moment_source(x, input)
  partial <- missing(n) && is.null(source$kernel)
  extras <- list(eigenvalues = TRUE)
  tables <- compute_recurrence_tables(source, max_order, extras = extras, partial = partial)
  max_order <- min(max_order, (min(tables$determined, source$available) - 1) %/% 2)
  if (max_order == 0) {
    compute_recurrence_tables(source, 1) # raises the error that says why order 1 is undetermined
  }
  orders <- seq_len(max_order)
  terms <- compute_carleman_terms(source, max_order)
  table <- data.frame(
    n = orders,
    ratio = tables$ratio[orders + 1, 1],
    carleman_sum = cumsum(terms),
    growth = 1 / (2 * orders * terms),
    eigenvalue = tables$eigenvalue[orders + 1]
  )
  in_upper_half <- orders >= max_order / 2
  fit_log_log_slope <- function(y) {
    log_n <- log(orders[in_upper_half])
    log_y <- log(y[in_upper_half])
    if (length(log_y) > 1 && all(is.finite(log_y))) cov(log_n, log_y) / var(log_n) else NA
  }
  # Terms that decay as 1/j (Cauchy kernel) give a divergent sum; convergence needs faster decay.
  carleman_exponent <- fit_log_log_slope(terms)
  is_conclusive <- isTRUE(carleman_exponent >= -1.05 || carleman_exponent < -1.3)
  suggested <- list(
    carleman_exponent = carleman_exponent,
    ratio_exponent = fit_log_log_slope(table$ratio),
    determinate = if (is_conclusive) carleman_exponent >= -1.05 else NA
  )
  has_finite_support <- tables$complete && tables$trusted < 2 * max_order + 1
  support <- source$support %||% if (has_finite_support) tables$trusted
  proved <- derive_moment_problem_properties(source$kernel, support, table$ratio[max_order])
  structure(c(proved, list(suggested = suggested, table = table)), class = "rkhs_moment_problem")
}

# Every built-in kernel that has all its moments is analytic, as are their sums and products.
derive_moment_problem_properties <- function(kernel, support, last_ratio) {
  analytic <- !is.null(support) || (!is.null(kernel) && !has_finite_smoothness(kernel))
  mass <- if (!is.null(kernel)) {
    compute_mass_at_zero(kernel) / drop(kernel_matrix(kernel, 0))
  } else if (!is.null(support)) {
    last_ratio
  }
  leaf <- get_single_leaf(kernel)
  rate <- if (!is.null(support)) {
    paste("reaches its limit at n =", support %/% 2)
  } else if (!is.null(leaf) && !is.null(get_kernel_family(leaf)$ratio_rate)) {
    get_kernel_family(leaf)$ratio_rate(leaf)
  }
  conditions_hold <- if (analytic || !is.null(kernel)) analytic else NA
  list(
    determinate = if (analytic) TRUE else NA,
    mass_at_zero = mass %||% NA_real_,
    support_size = support %||% if (is.null(kernel)) NA_real_ else Inf,
    conditions = setNames(rep(conditions_hold, 5), paste0("A.", 1:5)),
    rate = rate %||% NA_character_
  )
}

compute_mass_at_zero <- function(kernel) {
  atoms <- compute_spectral_atoms(kernel)
  sum(atoms$mass[atoms$t == 0])
}

#' @rdname moment_problem
#' @export
carleman_sum <- function(x, n, input = NULL) {
  n <- check_numbers(n, "n", 0, 10 * max_hankel_order, whole = TRUE)
  c(0, cumsum(compute_carleman_terms(as_moment_source(x, input), max(n, 0))))[n + 1]
}

compute_carleman_terms <- function(source, max_order) {
  exp(-compute_moment_table(source, max_order)[-1, 2] / (2 * seq_len(max_order)))
}

#' @export
print.rkhs_moment_problem <- function(x, ...) {
  last_row <- x$table[nrow(x$table), ]
  format_value <- function(value) format(value, digits = 4)
  proved <- c(
    if (isTRUE(x$determinate)) "The problem is determinate: conditions A.1 to A.5 hold.",
    if (isFALSE(x$conditions[[1]])) "Only finitely many moments exist, so A.1 to A.5 fail.",
    if (is.finite(x$support_size)) {
      paste0("The support has ", format_counted_noun(x$support_size, "point"), ".")
    },
    if (!is.na(x$mass_at_zero)) paste0("The mass at 0 is ", format_value(x$mass_at_zero), "."),
    if (isTRUE(x$determinate)) {
      paste0("The ratio tends to that mass", if (!is.na(x$rate)) paste(", and", x$rate), ".")
    }
  )
  numbers <- lapply(last_row, format_value)
  carleman_exponent <- round(x$suggested$carleman_exponent, 2)
  conclusion <- if (isTRUE(x$suggested$determinate)) {
    "are consistent with a determinate problem"
  } else {
    "suggest that Carleman's sum converges"
  }
  suggested <- c(
    format_message("At n = {last_row$n} the ratio is {numbers$ratio}, a bound on the mass at 0."),
    if (!is.na(x$suggested$ratio_exponent)) {
      format_message("The ratio scales locally as n^{round(x$suggested$ratio_exponent, 2)}.")
    },
    if (!is.null(last_row$eigenvalue)) {
      format_message("The Hankel matrix's smallest eigenvalue is {numbers$eigenvalue}.")
    },
    format_message("Carleman's sum is {numbers$carleman_sum}; A.4's quantity is {numbers$growth}."),
    if (!is.na(x$suggested$determinate)) {
      format_message("Its terms, of order j^{carleman_exponent}, {conclusion}.")
    }
  )
  proved <- proved %||% "Nothing: finitely many moments cannot decide determinacy."
  writeLines(c("Moment problem of a spectral measure", "Proved:", paste(" ", proved)))
  writeLines(c("Numerical evidence, not a proof:", paste(" ", suggested)))
  invisible(x)
}

#' @rdname moment_problem
#' @export
plot.rkhs_moment_problem <- function(x, ...) {
  set_local_panel_layout(2, c(3.2, 3.2, 1.6, 1), wide = TRUE)
  draw_panel <- function(y, ylab) {
    draw_sequence(x$table$n, y, list(pch = 20, cex = 0.5, xlab = "n", ylab = ylab), ...)
  }
  draw_panel(x$table$ratio, "Hankel ratio")
  if (isTRUE(x$determinate)) {
    abline(h = x$mass_at_zero, lty = 2, col = "grey30")
  }
  draw_panel(x$table$carleman_sum, "Carleman's sum")
  invisible(x)
}
