# The stages of a search. All but the last use a reduced model: a subsample of the sites, or the
# means of grid cells.

compute_stage_sizes <- function(model, table) {
  n <- count_sites(model)

  part_size <- min(max_part_stage_size, first_stage_sites_per_part * table$parts)
  first_size <- max(
    if (table$parts == 1) single_part_stage_size else part_size,
    first_stage_sites_per_parameter * length(table$lower),
    2 * ncol(model$sites$basis)
  )
  stage_ratio <- get_solver(model)$stage_ratio
  first_size <- if (all(table$owner == 0) && has_groupings(model)) n else first_size
  round(n / stage_ratio^(max(0, floor(log(n / first_size, stage_ratio) + stage_count_rounding)):0))
}

# The next stage of a search, with `size` sites.
build_next_stage <- function(search, size) {
  setup <- search$setup
  model <- search$model
  table <- search$table
  previous_optimum <- search$optima[1][[1]]
  is_final <- size == count_sites(model)
  noise <- if (is.null(previous_optimum)) {
    0
  } else {
    compute_noise_variance_at_optimum(table, previous_optimum)
  }
  cell_model <- if (!is_final) try_cell_aggregation(model, size, setup$local_noise %||% noise)
  stage_model <- cell_model %||%
    if (is_final) model else subsample_sites(model, setup$neighbours, size)
  noise_ratio <- noise / (previous_optimum$variance %||% 1) * mean(stage_model$sites$relative_noise)
  stage_model <- with_solver(stage_model, setup, get_solver(model), noise_ratio)
  if (!is_final) {
    stage_model <- with_fastest_solver(stage_model, setup, length(table$lower))
  }
  if (any(table$periodic)) {
    stage_model <- with_jitter(stage_model, period_search_jitter)
  }
  check_solver_memory(stage_model, estimating = TRUE)
  if (is_final || !is.null(cell_model)) {
    stage_model <- transfer_latent_mode(stage_model, search, is_final)
  }
  new_stage(setup, stage_model, table, is_final, !is.null(cell_model))
}

with_fastest_solver <- function(model, setup, gradient_size) {
  setup$model <- model
  is_applicable <- \(solver) solver$supports_early_stages && is_solver_applicable(solver, setup)
  is_small <- count_sites(model) <= max_dense_only_stage_size
  alternatives <- if (is_small) list(solvers$dense) else Filter(is_applicable, solvers)
  models <- c(list(model), lapply(alternatives, \(solver) with_solver(model, setup, solver)))
  estimate_step_seconds <- \(model) get_solver(model)$step_seconds(model, gradient_size)
  models[[which.min(vapply(models, estimate_step_seconds, 0))]]
}

compute_final_tolerance <- function(setup, model, table) {
  n <- count_sites(model)
  is_iterative <- get_inference(model)$is_iterative
  site_scale <- if (is_iterative) latent_tolerance_site_scale else tolerance_site_scale
  tolerance <- min(max_final_tolerance, min_final_tolerance * (1 + (n / site_scale)^3))
  # For an approximate likelihood that tolerance need only hold per parameter, and the approximation
  # error grows with the number of sites.
  if (get_solver(model)$freezes_approximation && !is_single_block(model)) {
    growth <- min(max_approximate_tolerance_factor, sqrt(max(1, n / approximate_tolerance_sites)))
    tolerance <- tolerance * length(table$lower) * growth
  }
  if (has_process(setup$data)) tolerance else min(tolerance, mixed_model_tolerance)
}

new_stage <- function(setup, model, table, final = TRUE, merged = FALSE) {
  final_tolerance <- compute_final_tolerance(setup, model, table)
  # Methods without priors continue from the final stage's optima and may rank them differently.
  is_last_search <- final && has_prior(setup) == !is.null(table$prior)
  early_tolerance <- if (merged) {
    cell_stage_tolerance
  } else {
    max(subsample_stage_tolerance, final_tolerance)
  }
  tolerance <- if (final) final_tolerance else early_tolerance
  list(
    model = with_mode_tolerance(model, tolerance),
    table = table,
    final = final,
    merged = merged,
    tolerance = tolerance,
    margin = if (is_last_search) 0 else optimum_retention_margin,
    max_steps = setup$spec$control$maxit,
    report = setup$report
  )
}

# A permutation that keeps nearby sites adjacent, within each level of the finest grouping.
order_sites_by_proximity <- function(sites, ranges) {
  if (!is.null(sites$levels)) {
    permutation <- compute_spatial_order(sites$x, ranges)
    finest <- which.max(apply(sites$levels, 2, max))
    return(permutation[order(sites$levels[permutation, finest], method = "radix")])
  }
  is_sorted <- ncol(sites$x) == 1 && is.null(sites$group)
  if (is_sorted) seq_along(sites$y) else compute_spatial_order(sites$x, ranges)
}

compute_spatial_order <- function(x, ranges) {
  1L + .Call(C_spatial_order, list(x = x, scales = pmax(ranges, 1e-300)))
}

# The model on about `size` sites. Half are spread evenly over `site_order`. The others form
# clusters of 2 to 16 neighbours, which have the density of the full data and so distinguish a short
# length-scale from noise.
subsample_sites <- function(model, site_order, size) {
  n <- count_sites(model)
  cluster_size <- min(max_cluster_size, max(2, size %/% subsample_cluster_divisor))
  cluster_count <- ceiling(size / 2 / cluster_size)
  even_positions <- select_stratified_indices(n, ceiling(size / 2) + cluster_count)
  cluster_starts <- even_positions[select_stratified_indices(length(even_positions), cluster_count)]
  cluster_starts <- pmin(cluster_starts, n - cluster_size + 1)
  selected <- unique(c(even_positions, outer(cluster_starts, seq_len(cluster_size) - 1, "+")))
  select_sites(model, sort.int(site_order[selected], method = "quick"))
}

select_sites <- function(model, selected) {
  sites <- model$sites
  n <- length(sites$y)
  fraction <- length(selected) / length(sites$y)
  fields <- c("x", "orders", "group", "levels", "design", "basis", "relative_noise")
  subsample <- lapply(setNames(nm = fields), \(name) slice_rows(sites[[name]], selected))
  subsample$y <- compute_detrended_response(sites, selected)
  subsample$within_count <- fraction * sites$within_count
  subsample$within_squares <- fraction * sites$within_squares
  with_sites(model, replace(rep(NA_integer_, n), selected, seq_along(selected)), subsample)
}

# The model at the means of about `size` cells of a grid.
aggregate_sites_into_cells <- function(model, size) {
  sites <- model$sites
  d <- ncol(sites$x)
  grid <- .Call(C_gp_cells, list(model = model, per_input = floor(size^(1 / d))))
  precision_column <- nrow(grid$cells)
  is_nonempty <- grid$cells[precision_column, ] > 0
  cells <- t(grid$cells[, is_nonempty, drop = FALSE])
  cell_sites <- list(
    x = cells[, seq_len(d), drop = FALSE],
    y = cells[, precision_column - 1],
    basis = cells[, d + seq_along(sites$least_squares), drop = FALSE],
    relative_noise = 1 / cells[, precision_column],
    within_count = sites$within_count + length(sites$y) - nrow(cells),
    within_squares = sites$within_squares + max(grid$squares, 0)
  )
  with_sites(model, cumsum(is_nonempty)[grid$cell_index], cell_sites)
}

# `sites$y` must be the residual from the least-squares trend, since the basis may be rank deficient
# on fewer sites.
with_sites <- function(model, site_index, sites) {
  basis <- sites$basis
  if (ncol(basis) > 1 || !any(basis != 0)) {
    decomposition <- qr(basis)
    sites$basis <- basis[, decomposition$pivot[seq_len(decomposition$rank)], drop = FALSE]
  }
  sites$least_squares <- numeric(ncol(sites$basis))
  reduced_model <- replace(model, "sites", list(sites))
  get_inference(model)$reduce_sites(reduced_model, model, site_index)
}

# In one or two inputs, cell means are nearly sufficient statistics if the within-cell variance is
# mostly noise. Returns NULL if it is not, or if the model cannot be aggregated. `noise` is the
# variance of a site whose relative noise is 1.
try_cell_aggregation <- function(model, size, noise) {
  sites <- model$sites
  can_aggregate <- ncol(sites$x) <= 2 &&
    is.null(sites$group %||% sites$levels) &&
    all(model$kernel$categorical == 0) &&
    min(sites$relative_noise) > 0
  if (!can_aggregate || !isTRUE(noise > 0) || count_sites(model) < min_sites_for_cells) {
    return(NULL)
  }
  cell_model <- aggregate_sites_into_cells(model, size)
  variance <- compute_within_cell_variance(sites, cell_model$sites)
  if (isTRUE(variance < max_cell_variance_ratio * noise)) cell_model
}

# The variance of the sites about the means of their cells.
compute_within_cell_variance <- function(sites, cells) {
  (cells$within_squares - sites$within_squares) / (length(sites$y) - length(cells$y))
}
