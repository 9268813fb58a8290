# Starting values. They are deterministic, and invariant to units and to the order of the rows. A
# set of starts is a matrix with one theta per column.

# A list of sets of starts; the search minimises from the best of each. The length-scales of one
# part vary together, from the prior's centre down to the spacing of the sites.
build_cold_starts <- function(setup, table) {
  ranges <- compute_start_ranges(setup, table)
  unit_to_theta <- function(u) ranges[, 1] + (ranges[, 2] - ranges[, 1]) * u
  sets <- if (table$parts == 1) {
    build_grid_starts(table, unit_to_theta)
  } else {
    build_low_discrepancy_starts(table, unit_to_theta, setup$periods)
  }
  lapply(sets, clamp_to_bounds, table = table)
}

# A sum contains each of its terms as a limit, which moderate weights may not lead to. So each term
# gets a set, in which the others have negligible weights. The term that has no entry in theta is
# the reference for the weights.
build_single_term_starts <- function(table, theta) {
  starts <- build_theta_variants(theta, which(table$kind == "noise"), single_term_log_noise_ratios)
  weight_indices <- which(table$kind == "weight")
  sets_by_sum <- lapply(split(weight_indices, table$owner[weight_indices]), function(entries) {
    log_weights <- dominant_term_log_weight * cbind(-1, diag(length(entries)))
    lapply(split_matrix_columns(log_weights), function(values) {
      starts[entries, ] <- values
      unique(clamp_to_bounds(table, starts), MARGIN = 2)
    })
  })
  unlist(sets_by_sum, recursive = FALSE, use.names = FALSE)
}

# One start per element of `log_factors`, which is subtracted from all log length-scales.
shorten_lengthscales <- function(table, theta, log_factors) {
  clamp_to_bounds(table, theta - outer(table$kind == "scale", log_factors))
}

# For a single kernel: a set of long length-scales and a set of short ones, each at several noise
# ratios. Many length-scales are shortened one at a time.
build_grid_starts <- function(table, unit_to_theta) {
  scale_indices <- which(table$kind == "scale")
  build_grid <- function(scales, noise) {
    u <- rbind(scales, noise, 0.5, deparse.level = 0)
    axis <- ifelse(table$kind %in% c("scale", "angle"), 1, ifelse(table$owner == 0, 2, 3))
    unit_to_theta(u[axis, , drop = FALSE])
  }
  long_starts <- build_grid(long_start_scales, long_start_noise)
  if (length(scale_indices) > max_joint_short_scales) {
    short_starts <- build_grid(numeric(length(scale_indices)), single_input_start_noise)
    short_starts[scale_indices, ] <- other_input_start_log_scale
    short_starts[cbind(scale_indices, seq_along(scale_indices))] <- log(single_input_start_scale)
    list(long_starts, short_starts)
  } else if (length(scale_indices) > 0) {
    list(long_starts, build_grid(short_start_scales, short_start_noise))
  } else {
    list(long_starts)
  }
}

# For a kernel with several parts: a Kronecker sequence.
build_low_discrepancy_starts <- function(table, unit_to_theta, periods) {
  axes <- ifelse(table$kind == "scale", -table$owner, seq_along(table$kind))
  axis <- match(axes, unique(axes))
  start_count <- min(max_start_count, starts_per_part * table$parts)
  u <- (0.5 + outer(sqrt(generate_primes(max(axis)))[axis], seq_len(start_count))) %% 1
  starts <- unit_to_theta(u)
  set_index <- seq_len(start_count) %% min(max_start_set_count, 1 + table$parts)
  for (k in seq_along(periods)) {
    # Set 0 has only the top-ranked periods, so a local search always starts from those.
    entry <- periods[[k]]$entry
    starts[entry, ] <- sample_period_starts(periods[[k]]$sets, k, u[entry, ] * (set_index > 0))
  }
  lapply(split(seq_len(start_count), set_index), \(columns) starts[, columns, drop = FALSE])
}

# Period `k` cycles through `sets` with offset `k`, so different periods start from different sets.
sample_period_starts <- function(sets, k, u) {
  set_index <- 1 + (k + seq_along(u) %/% period_start_run_length) %% length(sets)
  mapply(\(set, u) set[1 + floor(length(set) * u^period_rank_exponent)], sets[set_index], u)
}

# A two-column matrix: per entry of theta, the endpoints of its starting values.
compute_start_ranges <- function(setup, table) {
  kind <- table$kind
  ranges <- table$centre + outer(ifelse(kind == "weight", log_weight_start_radius, 1), c(-1, 1))
  is_scale <- kind == "scale"
  # In d inputs, n sites lie about n^(-1/d) apart.
  log_spacing <- -log(count_sites(setup$model)) / table$inputs[is_scale]
  ranges[is_scale, ] <- table$centre[is_scale] +
    c(rep(log_scale_start_offset, sum(is_scale)), log_spacing)
  ranges[kind == "noise", ] <- rep(log_noise_start_range, each = sum(kind == "noise"))
  effect_range <- if (any(kind == "noise")) {
    log_effect_start_range
  } else {
    noiseless_log_effect_start_range
  }
  ranges[kind == "effect", ] <- rep(effect_range, each = sum(kind == "effect"))
  ranges[kind == "variance", ] <- log_variance_start_range
  ranges[kind == "link_variance", ] <- log_link_variance_start_range
  for (t in which(table$owner == 0 | is_signed(kind))) {
    ranges[t, ] <- parameter_kinds[[kind[t]]]$starts %||% ranges[t, ]
  }
  ranges
}

# For each period: its `entry` of theta, the `column` of its input, and the `sets` of candidate log
# periods.
find_period_starts <- function(setup, table) {
  entries <- which(table$periodic)
  if (length(entries) == 0) {
    return(list())
  }
  columns <- vapply(table$free[table$row[entries]], \(i) select_period_column(setup, i), 0)
  key <- paste(columns, table$kind[entries])
  sets <- lapply(setNames(which(!duplicated(key)), unique(key)), function(k) {
    harmonics <- parameter_kinds[[table$kind[entries[k]]]]$harmonics
    set_count <- sum(columns == columns[k])
    lapply(find_candidate_periods(setup$model$sites, columns[k], harmonics, set_count), log)
  })
  Map(list, entry = entries, column = columns, sets = sets[key])
}

# `control$start` as theta, with the noise on a grid. Unset parameters start at the prior's centre.
build_user_starts <- function(setup, table) {
  parameters <- setup$model$kernel$parameters
  kernel <- set_default_domains(setup$spec$control$start, setup$data$x, setup$data$inputs)
  start_parameters <- compile_kernel_program(kernel, setup$data$inputs)$parameters
  required_keys <- paste(parameters$owner, parameters$field)
  start_keys <- paste(start_parameters$owner, start_parameters$field)
  values <- parameters$value
  for (key in unique(required_keys[table$free])) {
    if (!sum(start_keys == key) %in% c(1, sum(required_keys == key))) {
      abort("`control$start` must have the terms of `kernel`, in the same order.")
    }
    values[required_keys == key] <- start_parameters$value[start_keys == key]
  }
  theta <- encode_theta(table, values, setup$model$likelihood)
  theta <- ifelse(is.na(theta), table$centre, theta)
  is_kernel_entry <- table$owner > 0
  ranges <- compute_start_ranges(setup, table)
  starts <- ranges[, 1] +
    outer(ranges[, 2] - ranges[, 1], if (all(is_kernel_entry)) 0 else user_start_noise_grid)
  starts[is_kernel_entry, ] <- theta[is_kernel_entry]
  clamp_to_bounds(table, starts)
}
