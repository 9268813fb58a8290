# The distribution of the price at expiry, whose log density is a spline.
#
# A `distribution` has the spline's `degree`, `breaks` and `coefficients` in t on [0, 1], where
# log(S/`unit`) = `origin` + `rate` t. After a fit, `root` is a square root of the coefficients'
# covariance matrix.

# The knot spacing is 0.28 `sd` of the log price near the forward, and proportional to the distance
# far from it. The knots extend far enough beyond `strikes` that the truncated mass is negligible.
new_distribution <- function(unit, sd, strikes, degree) {
  extent <- pmin(25 + 1.5 * pmax(c(-1, 1) * log(range(strikes) / unit) / sd, 0), 300 / sd)
  knot_counts <- ceiling(asinh(extent / 2) / 0.14)
  u <- 2 * sinh(0.14 * (-knot_counts[1]:knot_counts[2]))
  width <- u[length(u)] - u[1]
  breaks <- (u - u[1]) / width
  scale <- list(unit = unit, origin = sd * u[1], rate = sd * width, sd = sd)
  c(list(degree = degree, breaks = breaks), scale)
}

map_strikes_to_unit_interval <- function(distribution, strikes) {
  (log(pmax(strikes, 0) / distribution$unit) - distribution$origin) / distribution$rate
}

map_unit_interval_to_strikes <- function(distribution, t) {
  distribution$unit * exp(distribution$origin + distribution$rate * t)
}

# Derivative `order` at `t` of the distribution's spline, or of one per column of `coefficients`.
evaluate_log_density_spline <- function(distribution, t, order = 0, coefficients = NULL) {
  spline <- distribution[c("degree", "breaks")]
  spline$coefficients <- coefficients %||% distribution$coefficients
  .Call(C_spline_values, list(spline = spline, t = t, orders = rep(as.integer(order), length(t))))
}

# The partial `mass` and first `moment` of S/unit below each `t`, or above it where `is_upper_tail`.
# Each has one row per point: the value and, if `gradient`, its gradient in the coefficients.
compute_partial_moments <- function(distribution, t, is_upper_tail, gradient = FALSE) {
  column_count <- 1 + gradient * length(distribution$coefficients)
  tails <- list(mass = matrix(NA_real_, length(t), column_count))
  tails$moment <- tails$mass
  for (from_above in unique(is_upper_tail[!is.na(t)])) {
    indices <- which(is_upper_tail == from_above & !is.na(t))
    indices <- indices[order(t[indices], decreasing = from_above)]
    query <- list(t = t[indices], from_above = from_above, gradient = gradient)
    sums <- .Call(C_partial_moments, c(distribution, query))
    tails$mass[indices, ] <- t(sums$mass)
    tails$moment[indices, ] <- t(sums$moment)
  }
  tails
}

# Expected payoffs in units of `unit`, of calls where `use_call` and otherwise of puts. The layout
# is that of compute_partial_moments().
compute_expected_payoffs <- function(distribution, strikes, use_call, gradient = FALSE) {
  t <- map_strikes_to_unit_interval(distribution, strikes)
  tails <- compute_partial_moments(distribution, t, use_call, gradient)
  (2 * use_call - 1) * (tails$moment - strikes / distribution$unit * tails$mass)
}

# Normalises the mass to 1 and, if `match_mean`, shifts the distribution to have the mean `unit`.
# `constraint_gradients` has one row for each of these equality constraints.
normalize_distribution <- function(distribution, match_mean) {
  max_log_density <- max(evaluate_log_density_spline(distribution, distribution$breaks))
  distribution$coefficients <- distribution$coefficients - max_log_density
  total <- compute_partial_moments(distribution, 1, FALSE, gradient = TRUE)
  distribution$coefficients <- distribution$coefficients - log(total$mass[1])
  if (match_mean) {
    distribution$origin <- distribution$origin - log(total$moment[1] / total$mass[1])
  }
  distribution$constraint_gradients <- rbind(
    total$mass[-1] / total$mass[1],
    if (match_mean) total$moment[-1] / total$moment[1]
  )
  distribution
}

# Returns positive `values` as one column. Given `z`, adds delta-method limits at `z` standard
# errors on the log scale.
compute_delta_method_limits <- function(values, gradients, distribution, z) {
  values <- pmax(values, 0)
  if (is.null(z)) {
    return(cbind(values))
  }
  standard_error <- sqrt(rowSums((gradients %*% distribution$root)^2))
  # If the half-width exceeds the value, the log-scale approximation fails, so the upper limit
  # becomes linear in the standard error.
  relative_half_width <- ifelse(values > 0, z * standard_error / values, 0)
  upper_factor <- pmin(exp(relative_half_width), exp(1) * pmax(relative_half_width, 1))
  cbind(values, values * exp(-relative_half_width), values * upper_factor)
}

# The functions below return the matrix of compute_delta_method_limits().

evaluate_distribution_density <- function(distribution, strikes, z) {
  t <- map_strikes_to_unit_interval(distribution, strikes)
  clamped_t <- pmin(pmax(t, 0), 1)
  values <- c(exp(evaluate_log_density_spline(distribution, clamped_t))) /
    (distribution$rate * strikes)
  values[which(t != clamped_t)] <- 0
  basis_coefficients <- diag(length(distribution$coefficients))
  gradients <- if (!is.null(z)) {
    values * evaluate_log_density_spline(distribution, clamped_t, 0, basis_coefficients)
  }
  compute_delta_method_limits(values, gradients, distribution, z)
}

evaluate_distribution_cdf <- function(distribution, strikes, z) {
  upper_tail <- strikes >= distribution$unit
  t <- map_strikes_to_unit_interval(distribution, strikes)
  tails <- compute_partial_moments(distribution, t, upper_tail, !is.null(z))$mass
  limits <- compute_delta_method_limits(tails[, 1], tails[, -1, drop = FALSE], distribution, z)
  limits <- pmin(limits, 1)
  upper_tail <- which(upper_tail)
  limits[upper_tail, ] <- 1 - limits[upper_tail, c(1, if (!is.null(z)) 3:2)]
  limits
}

evaluate_option_prices <- function(distribution, strikes, use_call, z) {
  values <- distribution$unit *
    compute_expected_payoffs(distribution, strikes, use_call, !is.null(z))
  compute_delta_method_limits(values[, 1], values[, -1, drop = FALSE], distribution, z)
}
