# Merges rows into sites, one per distinct input. The order is canonical, so results are invariant
# to row permutations. See src/gp/sites.h.

# Copies, and rows whose `relative_noise` is not finite, have zero weight and are assigned no site.
merge_sites <- function(data, relative_noise, noise_arg = "noise_var") {
  relative_noise[data$is_copy] <- Inf
  keys <- get_noise_group_keys(data$inputs, data)
  group_rank <- if (is.null(data$orders)) data$x[, data$inputs$output] else rowSums(data$orders)
  groups <- if (!is.null(keys)) unique(keys[order(group_rank, keys, method = "radix")])
  group <- if (!is.null(keys)) match(keys, groups) - 1L
  y <- if (has_offsets(data)) data$y - compute_row_offsets(data) else data$y
  points <- as_kernel_points(data$inputs, data$x)
  x <- build_site_keys(data, points)
  row_order <- compute_canonical_order(group, x, y, relative_noise)
  if (!is.finite(sum(relative_noise))) {
    row_order <- row_order[is.finite(relative_noise[row_order])]
  }
  if (length(row_order) == 0) {
    abort("All `weights` are 0.")
  }
  rows <- list(x = x, d = ncol(x), y = y, relative_noise = relative_noise, sorted = row_order)
  sites <- .Call(C_gp_sites, c(rows, list(group = group, groups = max(length(groups), 1))))
  if (sites$conflict[1] > 0) {
    abort(
      "Rows {format_list(data$rows[sites$conflict])} have the same inputs but different values of ",
      "`{data$response}`, so they cannot be interpolated. Estimate the noise with ",
      "`{noise_arg} = NULL`."
    )
  }
  if (ncol(x) > ncol(points)) {
    sites$x <- sites$x[, seq_len(ncol(points)), drop = FALSE]
  }
  take_first_rows <- \(name) slice_rows(data[[name]], sites$first_row)
  fields <- lapply(
    setNames(nm = c("orders", "basis", "extras", "levels", "design")),
    take_first_rows
  )
  c(sites, fields, list(group = group[sites$first_row], groups = groups, sorted = row_order))
}

# Replicates with different trends or random effects, or with correlated noise, are different sites.
build_site_keys <- function(data, points) {
  if (is.null(data$extras %||% data$noise_cov %||% data$levels)) {
    return(points)
  }
  cbind(
    points,
    data$levels,
    data$design,
    data$basis[, seq_along(data$trend$names), drop = FALSE],
    if (!is.null(data$noise_cov)) rank(data$y, ties.method = "first")
  )
}

compute_canonical_order <- function(group, x, y, relative_noise) {
  primary_key <- if (ncol(x) == 1) {
    c(x)
  } else if (ncol(x) == 0) {
    y
  } else {
    x[, 1]
  }
  if (is.null(group) && !is.unsorted(primary_key, strictly = TRUE)) {
    return(seq_along(primary_key))
  }
  secondary_keys <- lapply(seq_len(ncol(x))[-1], \(j) x[, j])
  keys <- c(if (!is.null(group)) list(group), list(primary_key), secondary_keys)
  do.call(order, c(keys, list(y, relative_noise), method = "radix"))
}

# The solvers use `basis %*% transform`, which omits aliased columns. To add no rounding error, it
# centres a column only if the subtraction is exact, and scales by powers of two.
compute_trend_transform <- function(basis, has_intercept) {
  p <- ncol(basis)
  transform <- diag(p)
  if (p == has_intercept) {
    return(transform[, colSums(basis) > 0, drop = FALSE])
  }
  if (has_intercept && any(basis[, 1] == 1)) {
    limits <- apply(basis[basis[, 1] == 1, -1, drop = FALSE], 2, range)
    can_centre <- limits[1, ] * limits[2, ] > 0 & abs(log2(abs(limits[2, ] / limits[1, ]))) <= 1
    transform[1, -1] <- -ifelse(can_centre, colMeans(limits), 0)
  }
  column_scales <- apply(abs(basis %*% transform), 2, max)
  transform <- transform %*% diag(2^-round(log2(replace(column_scales, column_scales == 0, 1))), p)
  decomposition <- qr(basis %*% transform)
  independent_columns <- seq_len(decomposition$rank)
  transform <- transform[, decomposition$pivot[independent_columns], drop = FALSE]
  r <- qr.R(decomposition)[independent_columns, independent_columns, drop = FALSE]
  if (length(independent_columns) > 0 && rcond(r, triangular = TRUE) < 1e-3) {
    transform <- transform %*% backsolve(r, diag(length(independent_columns)))
  }
  transform
}

# Returns the `least_squares` coefficients of the trend and the `residual_scale`. Derivative
# observations are converted to the units of `y` using the input `ranges`.
fit_least_squares_trend <- function(basis, sites, ranges, estimate_noise) {
  y <- sites$y
  if (!is.null(sites$orders)) {
    units <- exp(drop(sites$orders %*% log(replace(ranges, ranges == 0, 1) / 3)))
    y <- y * units
    basis <- basis * units
  }
  max_abs_y <- max(-min(y), max(y), .Machine$double.xmin)
  if (ncol(basis) == 1 && min(basis) == 1 && max(basis) == 1) {
    coefficients <- mean(y)
    residual <- y - coefficients
  } else {
    coefficients <- numeric(ncol(basis))
    residual <- y
    # The second pass is iterative refinement: it removes the rounding error of an exact fit.
    for (pass in if (ncol(basis) > 0) 1:2) {
      coefficients <- coefficients + .lm.fit(basis, residual)$coefficients
      residual <- y - drop(basis %*% coefficients)
    }
  }
  dim(residual) <- c(length(y), 1)
  residual_rms <- norm(residual, "F") / sqrt(length(y))
  noise_scale <- sqrt(
    if (estimate_noise) sites$within_squares[1] / length(sites$site) else min(sites$relative_noise)
  )
  no_residual <- max(residual_rms, noise_scale) <= 2 * .Machine$double.eps * max_abs_y
  if (no_residual) {
    residual_rms <- if (max_abs_y > .Machine$double.xmin) max_abs_y else 1
  }
  list(
    least_squares = coefficients,
    residual_scale = max(residual_rms, noise_scale),
    no_residual = no_residual
  )
}
