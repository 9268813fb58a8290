# Partial restarts from an optimum `theta`. Each set of starts resets one part of theta and keeps
# the other entries.

# The sets of starts for `scope`, a result of select_restart_scope().
build_partial_restarts <- function(setup, table, theta, scope) {
  scale_indices <- which(table$kind == "scale")
  scales_by_leaf <- lapply(unique(table$owner[scale_indices]), \(owner) {
    scale_indices[table$owner[scale_indices] == owner]
  })
  clamped_theta <- clamp_theta_entries(theta, table$kind == "weight", max_restart_log_weight)
  build_period_sets <- \(period) {
    restart_period(period, clamped_theta, table, if (scope$all) period_restart_set_count else 1)
  }
  sets <- c(
    if (scope$inputs && scope$parts) lapply(scales_by_leaf, restart_single_inputs, theta),
    if (scope$inputs) lapply(scales_by_leaf, restart_inactive_inputs, theta),
    if (scope$parts && table$parts > 1) {
      ranges <- compute_start_ranges(setup, table)
      lapply(scales_by_leaf, restart_leaf_lengthscales, clamped_theta, ranges)
    },
    if (scope$parts) unlist(lapply(setup$periods, build_period_sets), recursive = FALSE)
  )
  lapply(sets[lengths(sets) > 0], clamp_to_bounds, table = table)
}

# Starts from the previous stage's optimum. More sites may reveal noise that a subsample did not,
# and the gradient does not lead away from zero noise if some replicates agree exactly. So a very
# small noise ratio is also tried at higher values.
build_warm_starts <- function(table, theta) {
  noise_indices <- which(table$kind == "noise")
  is_tiny <- length(noise_indices) && max(theta[noise_indices]) < min(warm_start_log_noise_ratios)
  cbind(theta, if (is_tiny) build_theta_variants(theta, noise_indices, warm_start_log_noise_ratios))
}

clamp_theta_entries <- function(theta, entries, max_magnitude) {
  replace(theta, entries, pmin.int(pmax.int(theta[entries], -max_magnitude), max_magnitude))
}

# One start per element of `values`, with all of `theta[entries]` set to that element.
build_theta_variants <- function(theta, entries, values) {
  starts <- matrix(theta, length(theta), length(values))
  starts[entries, ] <- rep(values, each = length(entries))
  starts
}

# At a long length-scale an input acts only linearly, so the gradient does not reveal curvature or
# interactions. Among `scale_indices`, the length-scales of one leaf, the inactive ones are reset
# together.
restart_inactive_inputs <- function(scale_indices, theta) {
  shortest <- min(theta[scale_indices])
  inactive_indices <- scale_indices[theta[scale_indices] > shortest + inactive_log_scale_gap]
  if (length(inactive_indices)) {
    build_theta_variants(theta, inactive_indices, shortest + reactivated_log_scale_gap)
  }
}

# One start per length-scale well above the shortest, with it alone reset to the shortest.
restart_single_inputs <- function(scale_indices, theta) {
  shortest <- min(theta[scale_indices])
  long_indices <- scale_indices[theta[scale_indices] > shortest + single_restart_log_scale_gap]
  do.call(cbind, lapply(long_indices, \(index) replace(theta, index, shortest)))
}

restart_leaf_lengthscales <- function(scale_indices, theta, ranges) {
  ends <- ranges[scale_indices[1], ]
  build_theta_variants(theta, scale_indices, seq(ends[1], ends[2], length.out = leaf_restart_count))
}

# Starts at the other periodogram peaks, in `set_count` sets.
restart_period <- function(period, theta, table, set_count) {
  log_periods <- unique(unlist(period$sets))
  cycle_gaps <- abs(exp(-log_periods) - exp(-theta[period$entry]))
  log_periods <- log_periods[cycle_gaps > min_restart_cycle_gap]
  is_scale <- table$kind == "periodic_lengthscale" & table$owner == table$owner[period$entry]
  theta <- clamp_theta_entries(theta, is_scale, max_restart_log_periodic_scale)
  theta[table$kind == "noise"] <- pmax(theta[table$kind == "noise"], period_restart_log_noise_ratio)
  sets <- split(log_periods, seq_along(log_periods) %% set_count)
  lapply(sets, build_theta_variants, theta = theta, entries = period$entry)
}
