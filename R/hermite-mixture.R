# The mixture model of src/hermite/mixture.h, shared by correlated_null() and correlated_shrink(). A
# `state` has the component means and sds (`prior`), the mixing proportions, the Hermite
# coefficients `w` of the noise from w_0, the factor `root` of the sum-of-squares polynomial (empty
# if the noise is fixed), and the penalty terms. Fitting adds the values `likelihood` and `penalty`.

check_noise_order <- function(order) check_number(order, "order", 0, 40, whole = TRUE)

check_df <- function(df, n) {
  df <- check_numbers(df, "df", 0, open = TRUE, finite = FALSE, allow_na = length(df) > 1)
  if (!length(df) %in% c(1, n)) {
    abort("`df` must have one value or one per score ({n}), not {length(df)}.")
  }
  df
}

check_scores <- function(x, arg, ...) {
  if (NCOL(x) != 1) {
    abort("`{arg}` must be one column of numbers, not {NCOL(x)}.")
  }
  check_numbers(if (is.data.frame(x)) x[[1]] else x, arg, ..., allow_na = TRUE)
}

check_score_count <- function(n, order, label) {
  min_count <- max(2, 2 * order)
  if (n < min_count) {
    abort(
      "{label} has too few values for `order` {order}: {n} are not missing, and {min_count} are ",
      "needed."
    )
  }
}

# The z-score with the same tail probability as `t`. Log probabilities preserve order in the tails.
convert_t_to_z <- function(t, df) {
  if (all(df == Inf, na.rm = TRUE) && !anyNA(df)) {
    return(t)
  }
  z <- -sign(t) * qnorm(pt(-abs(t), df, log.p = TRUE), log.p = TRUE)
  ifelse(rep_len(df, length(t)) == Inf, t, ifelse(abs(t) < 1e-5, t * dt(0, df) / dnorm(0), z))
}

compute_t_to_z_log_jacobian <- function(t, z, df) {
  if (identical(df, Inf)) {
    return(numeric(length(t)))
  }
  is_zero <- rep_len(df, length(t)) == Inf | is.infinite(t)
  ifelse(is_zero, 0, dt(t, df, log = TRUE) - dnorm(z, log = TRUE))
}

# Sorted, so that the fit does not depend on the order of the rows.
build_mixture_rows <- function(z, s) {
  permutation <- order(z, s)
  list(z = z[permutation], s = s[permutation], counts = rep(1, length(z)))
}

# Aggregates `rows` to bin means. Bins are 1/6 of the noise sd wide near 0 and wider in the tails.
# Binning loses 0.2% of the noise variance, so the binned fit is a few Newton steps from the full
# fit.
aggregate_mixture_bins <- function(rows) {
  bin_index <- floor(30 * asinh(rows$z / 5)) + 1e5 * floor(1.5 * log2(rows$s / rows$s[1]) + 0.5)
  sums <- rowsum(cbind(rows$z, rows$s, 1), bin_index, reorder = FALSE)
  list(z = sums[, 1] / sums[, 3], s = sums[, 2] / sums[, 3], counts = sums[, 3])
}

# The initial state, with nearly normal noise. An odd `order` is rounded down, since non-negativity
# forces its last coefficient to 0. `absolute` and `precisions` are functions of k that give the L1
# and quadratic penalty weights of src/hermite/penalty.h.
initialize_mixture_state <- function(order, absolute = \(k) 0, precisions = \(k) 0) {
  half_order <- order %/% 2
  k <- seq_len(2 * half_order)
  tabulate_penalty <- \(f) c(0, rep_len(f(k), 2 * half_order))
  list(
    prior = list(mean = 0, sd = 0),
    shares = 1,
    w = c(1, 0 * k),
    root = diag(10^(-1.25 * (0:half_order)), half_order + 1),
    absolute = tabulate_penalty(absolute),
    precisions = tabulate_penalty(precisions),
    null_count = 0,
    costs = 0,
    root_count = 0
  )
}

get_noise_weights <- function(state, order) c(state$w[-1], numeric(order))[seq_len(order)]

# `barriers` holds the first and last barrier multipliers. The number of Newton steps is
# proportional to the log-likelihood gain divided by the multiplier, so both scale with the row
# count above 5000.
fit_mixture <- function(rows, state, barriers, update_proportions = length(state$shares) > 1) {
  barriers <- barriers * max(1, sum(rows$counts) / 5000)
  settings <- list(first_barrier = barriers[1], last_barrier = barriers[2], rows = rows)
  fit <- .Call(C_fit_mixture, c(state, settings, update_proportions = update_proportions))
  replace(state, names(fit), fit)
}

# Runs the final barrier iterations from a `state` near the optimum.
refine_mixture_fit <- function(rows, state) {
  state <- fit_mixture(rows, state, c(0.01, 1e-6))
  if (!state$converged) {
    warn("The barrier method for the noise distribution did not converge.")
  }
  state
}
