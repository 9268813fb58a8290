# Selects the restarts of a stage, given the `optima` reached from the previous stage's optima:
#   all     restart all parameters from cold starts
#   parts   restart each term, period and input separately
#   inputs  restart inactive inputs (those with very long length-scales)
select_restart_scope <- function(setup, stage, optima) {
  if (length(optima) == 0) {
    return(list(all = TRUE, parts = TRUE, inputs = TRUE))
  }
  best <- optima[[1]]
  parameter_count <- length(best$theta)
  stage_ratio <- get_solver(stage$model)$stage_ratio
  restart_all <- is_underfitted(setup, stage, best)
  if (isTRUE(stage$skips_restarts) && !restart_all) {
    return(list(all = FALSE, parts = FALSE, inputs = FALSE))
  }
  # If the subsample was representative, re-optimising on r times as many sites lowers the objective
  # by about r - 1 per parameter.
  sampling_decrease <- large_decrease_factor *
    (stage_ratio - 1) *
    parameter_count +
    large_decrease_margin
  site_decrease <- count_sites(stage$model) / large_decrease_site_divisor
  has_large_decrease <- best$first_value - best$value > max(sampling_decrease, site_decrease)
  list(
    all = restart_all,
    # Always run partial restarts on a subsample, where they are cheap, and for periods, which even
    # the largest subsample may rank wrongly.
    parts = restart_all || has_large_decrease || !stage$final || any(stage$table$periodic),
    # No diagnostic detects a wrongly inactive input.
    inputs = restart_all ||
      !stage$final ||
      count_sites(stage$model) / stage_ratio < input_restart_sites_per_parameter * parameter_count
  )
}

# Whether the optimum is barely better than a white-noise model, or has excess noise.
is_underfitted <- function(setup, stage, optimum, z_threshold = underfit_z_threshold) {
  get_inference(stage$model)$is_underfitted(setup, stage, optimum, z_threshold)
}

is_near_white_noise <- function(setup, stage, optimum, z_threshold) {
  if (!has_single_estimated_noise(setup, stage)) {
    return(!stage$final)
  }
  optimum$value > compute_white_noise_criterion(stage$model$sites) - optimum_retention_margin ||
    has_excess_noise_variance(setup, stage, optimum, z_threshold)
}

has_single_estimated_noise <- function(setup, stage) {
  sites <- stage$model$sites
  setup$noise == "estimated" && is.null(sites$group) && min(sites$relative_noise) > 0
}

# Whether the estimated noise exceeds the difference-based estimate by `z_threshold` standard
# errors.
has_excess_noise_variance <- function(setup, stage, optimum, z_threshold) {
  if (!has_single_estimated_noise(setup, stage)) {
    return(FALSE)
  }
  difference_estimate <- estimate_noise_from_differences(setup$model$sites, setup$neighbours)
  relative_error <- sqrt(2 / count_sites(stage$model) + 2 / difference_estimate$count)
  compute_noise_variance_at_optimum(stage$table, optimum) >
    (1 + z_threshold * relative_error) * difference_estimate$noise
}

compute_white_noise_criterion <- function(sites) {
  observation_count <- length(sites$y) + sites$within_count
  sum_of_squares <- sum(compute_detrended_response(sites)^2 / sites$relative_noise) +
    sites$within_squares
  observation_count * (log(sum_of_squares / observation_count) + 1) + sum(log(sites$relative_noise))
}

# Difference-based noise estimate: half the mean squared difference between consecutive sites of
# `site_order`. The signal biases it slightly upward.
estimate_noise_from_differences <- function(sites, site_order) {
  pair_indices <- select_evenly_spaced_indices(length(site_order) - 1, max_difference_pairs)
  first_sites <- site_order[pair_indices]
  second_sites <- site_order[pair_indices + 1]
  squared_differences <- (compute_detrended_response(sites, first_sites) -
    compute_detrended_response(sites, second_sites))^2
  pair_relative_noise <- sites$relative_noise[first_sites] + sites$relative_noise[second_sites]
  list(noise = mean(squared_differences / pair_relative_noise), count = length(pair_indices))
}

# The noise variance of a site of the first group whose relative noise is 1.
compute_noise_variance_at_optimum <- function(table, optimum) {
  optimum$variance * decode_theta(table, optimum$theta)$values[length(table$free) + 1]
}
