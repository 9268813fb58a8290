# Descriptors of the kinds of kernel and likelihood parameter.
#   bounds     function(setup, i, input_count): c(unit, lower, upper, prior centre) for kernel
#              parameter i, whose leaf has `input_count` non-constant inputs. The last three are
#              multiples of the unit; for a signed parameter they are exp(theta). Equal bounds fix
#              the parameter at its unit.
#   prior      the sd of its logarithm, and the lower and upper tail slopes; see src/gp/prior.h
#   per_input  whether there may be one for each input
#   is_length  whether it has the unit of its input
#   is_signed  whether it equals unit * theta, with no log transform
#   floor      the lower end of its domain: theta = log((value - floor) / unit)
#   saturation_exponent
#              c such that the covariance becomes linear in exp(c theta) as that tends to 0, or 0;
#              see src/gp/estimate.h
#   limits     for a family's parameter, on the scale of theta: its bounds and its prior's centre
#   starts     the endpoints of its starting values; for a family's, from low to high noise
#   harmonics  for a period, the weights of its harmonics in the periodogram score
new_parameter_kind <- function(
  bounds = NULL,
  prior = NULL,
  per_input = FALSE,
  is_length = per_input,
  floor = 0,
  saturation_exponent = 0,
  is_signed = FALSE,
  ...
) {
  list(
    bounds = bounds,
    prior = prior,
    per_input = per_input,
    is_length = is_length,
    floor = floor,
    saturation_exponent = saturation_exponent,
    is_signed = is_signed,
    ...
  )
}

parameter_kinds <- list(
  # The upper tail is heavy: an input may have no effect, or an almost linear one.
  scale = new_parameter_kind(
    \(setup, i, input_count) compute_lengthscale_bounds(setup, i, input_count),
    c(1, 4, 0.5),
    per_input = TRUE,
    saturation_exponent = -2
  ),
  # Of two periods with equal likelihood, such as aliases on a grid, the prior favours the longer.
  period = new_parameter_kind(
    \(setup, i, input_count) compute_period_bounds(setup, i, 1),
    c(1, 1, 1),
    per_input = TRUE,
    harmonics = c(1, 0.7, 0.4, 0.3)
  ),
  cosine_lengthscale = new_parameter_kind(
    \(setup, i, input_count) compute_period_bounds(setup, i, 2 * pi),
    c(1, 1, 1),
    per_input = TRUE,
    harmonics = 1
  ),
  periodic_lengthscale = new_parameter_kind(
    \(setup, i, input_count) {
      if (get_parameter_input_range(setup, i) > 0) c(1, 0.02, 1000, 1) else new_fixed_bounds(1)
    },
    c(1, 2, 1),
    per_input = TRUE,
    is_length = FALSE,
    saturation_exponent = -2
  ),
  smoothness = new_parameter_kind(
    \(setup, i, input_count) compute_smoothness_bounds(setup, i),
    c(1, 2, 1)
  ),
  exponent = new_parameter_kind(
    \(setup, i, input_count) c(1, 0.01, 100, 1),
    c(1, 1, 1),
    floor = -1
  ),
  # The tail slopes are equal, since any weight of a sum may be the reference for the others.
  weight = new_parameter_kind(
    \(setup, i, input_count) compute_weight_bounds(setup, i),
    c(2, 0.5, 0.5)
  ),
  # The variance of a formula's term. Above 1e10 times the noise, rounding would hide the residuals.
  term_variance = new_parameter_kind(
    \(setup, i, input_count) {
      c(1 / length(setup$kernel$terms), 1e-12, 1e10, 1)
    },
    c(2, 0.5, 0.3),
    saturation_exponent = 1
  ),
  angle = new_parameter_kind(
    \(setup, i, input_count) c(30, exp(c(-99, 99, 0))),
    starts = c(0, 3.5),
    is_signed = TRUE,
    unit = "degrees"
  ),
  # Standard deviations of a factor's levels; see src/kernel/levels.h.
  sd = new_parameter_kind(\(setup, i, input_count) c(1, 1e-6, 1e6, 1), c(1, 1, 1)),
  loading = new_parameter_kind(
    \(setup, i, input_count) exp(c(0, -9, 9, 0)),
    c(1.5, 0.7, 0.7),
    starts = c(-0.5, 1.5),
    is_signed = TRUE
  ),
  levels = new_parameter_kind(),
  # Both tails are heavy: noise-free data need the lower bound, and pure noise the upper.
  noise = new_parameter_kind(prior = c(4, 0.3, 0.3), saturation_exponent = 1),
  variance = new_parameter_kind(prior = c(4, 1, 0.3)),
  # Variances of random effects. A lower tail slope of 1 compensates for the degree of freedom that
  # the intercept uses.
  effect = new_parameter_kind(prior = c(2, 1, 0.3), saturation_exponent = 1),
  # Off-diagonal entries of L in the LDL' factorisation of a grouping's covariance.
  ldl_offdiagonal = new_parameter_kind(prior = c(1, 1, 1), starts = c(0, 0), is_signed = TRUE),
  # The linear predictor has a natural scale, and weakly informative rows must not shrink its
  # variance to 0.
  link_variance = new_parameter_kind(prior = c(1.2, 3, 1)),
  dispersion_variance = new_parameter_kind(
    prior = c(2, 0.5, 1),
    starts = c(1.5, -3),
    saturation_exponent = 1
  ),
  concentration = new_parameter_kind(
    prior = c(3, 0.5, 0.3),
    limits = c(-10, 25, 2),
    starts = c(7, -0.5),
    saturation_exponent = -1
  ),
  noise_scale = new_parameter_kind(
    prior = c(2, 0.6, 0.6),
    limits = c(-12, 5, -1.5),
    starts = c(-4, 0)
  ),
  # With at most 2 degrees of freedom, Student's t has no finite variance.
  degrees_of_freedom = new_parameter_kind(
    prior = c(1.5, 1.5, 1),
    limits = c(-5, 7, 0.5),
    starts = c(0, 0),
    floor = 2
  ),
  width = new_parameter_kind(prior = c(1.5, 1, 1), limits = c(-8, 8, 0.3), starts = c(1.2, 0)),
  domain = new_parameter_kind(),
  order = new_parameter_kind()
)

get_kind_property <- function(kinds, property) {
  vapply(parameter_kinds[kinds], `[[`, 0, property, USE.NAMES = FALSE)
}

period_kinds <- names(Filter(\(kind) !is.null(kind$harmonics), parameter_kinds))

is_period <- function(kinds) kinds %in% period_kinds

new_fixed_bounds <- function(value) c(value, 1, 1, 1)

is_signed <- function(kinds) get_kind_property(kinds, "is_signed") == 1

get_parameter_columns <- function(setup, i) setup$model$kernel$parameters$columns[[i]]

# The largest range among a parameter's inputs. The distance between factor levels is 1.
get_parameter_input_range <- function(setup, i) {
  parameters <- setup$model$kernel$parameters
  # A rotated length-scale may lie along either input.
  angle_index <- which(parameters$kind == "angle" & parameters$owner == parameters$owner[i])
  columns <- get_parameter_columns(setup, c(angle_index, i)[1])
  ranges <- setup$ranges[columns]
  is_categorical <- setup$data$inputs$categorical[columns] == 1
  max(ranges[!is_categorical], ranges[is_categorical] > 0)
}

compute_lengthscale_bounds <- function(setup, i, input_count) {
  input_range <- get_parameter_input_range(setup, i)
  if (input_range == 0) {
    return(new_fixed_bounds(1))
  }
  is_categorical <- all(setup$data$inputs$categorical[get_parameter_columns(setup, i)] == 1)
  # On one factor a kernel is rho + (1 - rho) delta, and rho is unidentified given an intercept.
  is_single_factor <- is_categorical && input_count == 1 && setup$model$kernel$parameters$alone[i]
  if (is_single_factor && has_intercept(setup$data$trend)) {
    return(new_fixed_bounds(uncorrelated_levels_lengthscale))
  }
  lower_bound <- if (is_categorical) {
    uncorrelated_levels_lengthscale
  } else {
    compute_median_spacing(setup) / 10
  }
  # Distances grow as sqrt(input_count), and so does the prior's centre.
  c(input_range, lower_bound, 1e6, sqrt(input_count) * setup$priors$lengthscale)
}

# A length-scale at which factor levels are effectively uncorrelated, even for the Cauchy kernel.
uncorrelated_levels_lengthscale <- 0.01

# The median gap between consecutive values of the input, relative to its range. With several inputs
# a lower bound is used, which avoids sorting each.
compute_median_spacing <- function(setup) {
  x <- setup$model$sites$x
  n <- nrow(x)
  if (ncol(x) > 1) {
    return(0.05 / n)
  }
  pair_indices <- select_evenly_spaced_indices(n - 1, 1000)
  gaps <- abs(x[pair_indices + 1] - x[pair_indices])
  gaps <- gaps[gaps > 0]
  median_index <- ceiling(length(gaps) / 2)
  if (median_index == 0) {
    1 / n
  } else {
    sort.int(gaps, partial = median_index)[median_index] / setup$ranges
  }
}

# `unit_period` is the period when the parameter equals 1.
compute_period_bounds <- function(setup, i, unit_period) {
  input_range <- get_parameter_input_range(setup, i)
  if (input_range == 0) {
    return(new_fixed_bounds(1))
  }
  c(
    input_range / unit_period,
    compute_period_resolution(setup$model$sites$x[, select_period_column(setup, i)]) / input_range,
    100,
    1
  )
}

# The input for the periodogram of period `i`: that of largest range, if it has several.
select_period_column <- function(setup, i) {
  columns <- get_parameter_columns(setup, i)
  columns[which.max(setup$ranges[columns])]
}

compute_smoothness_bounds <- function(setup, i) {
  orders <- setup$model$sites$orders[, get_parameter_columns(setup, i), drop = FALSE]
  max_order <- max(0, if (!is.null(orders)) rowSums(orders))
  prior <- setup$priors$smoothness %||% c(lower = 0.05, centre = 1.4)
  unit <- max_order + prior[["centre"]]
  c(unit, c(max_order + prior[["lower"]], 50) / unit, 1)
}

compute_weight_bounds <- function(setup, i) {
  parameters <- setup$model$kernel$parameters
  weights <- parameters$value[parameters$owner == parameters$owner[i]]
  c(if (parameters$shared[i]) 1 else mean(weights, na.rm = TRUE), 1e-14, 1e14, 1)
}
