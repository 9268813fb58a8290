# The design space. A `space` is a `variables` object (data-variables.R) with, for each coordinate,
# its `lower` and `upper` bounds and `is_whole`, which is TRUE for factor codes and integers.

# The default bounds are the range of the points `x`.
new_design_space <- function(variables, lower, upper, x = variables$x) {
  inputs <- variables$inputs
  limits <- apply(x, 2, range, na.rm = TRUE)
  lower <- resolve_space_bounds(variables, lower, "lower")
  upper <- resolve_space_bounds(variables, upper, "upper")
  for (j in variables$longitude$column) {
    # The region runs east from `lower`, in the turn of the circle that is nearest to the data.
    width <- wrap_longitudes(upper[j] - lower[j], 0)
    west <- mean(limits[, j]) - 180
    lower[j] <- wrap_longitudes(lower[j], west - if (is.na(width)) 0 else width / 2)
    upper[j] <- if (is.na(width)) wrap_longitudes(upper[j], west) else lower[j] + width
  }
  lower <- ifelse(is.na(lower), limits[1, ], lower)
  upper <- ifelse(is.na(upper), limits[2, ], upper)
  if (any(lower > upper)) {
    abort("`lower` is above `upper` for `{inputs$names[lower > upper][1]}`.")
  }
  if (!all(is.finite(upper - lower))) {
    abort("The range from `lower` to `upper` overflows double precision.")
  }
  is_whole <- inputs$categorical == 1 |
    (inputs$is_whole %||% FALSE & lower %% 1 == 0 & upper %% 1 == 0)
  c(variables, list(lower = lower, upper = upper, is_whole = is_whole))
}

# NA for a coordinate without a bound. Named `bounds` may cover a subset. Those on labels are
# ignored, and those on a finite set of numbers become indices into it.
resolve_space_bounds <- function(variables, bounds, arg) {
  inputs <- variables$inputs
  resolved <- rep(NA_real_, length(inputs$names))
  if (is.null(bounds)) {
    return(resolved)
  }
  continuous <- which(inputs$categorical == 0)
  indices <- if (!is.null(names(bounds)) && inputs$named) {
    match(names(bounds), inputs$names)
  } else if (length(bounds) == length(resolved)) {
    seq_along(resolved)
  } else if (length(bounds) %in% c(1, length(continuous))) {
    continuous
  }
  if (length(indices) == 0 || anyNA(indices) || !(is.atomic(bounds) || is.list(bounds))) {
    abort(
      "`{arg}` must have one value for each input, or named values for a subset of: ",
      "{format_list(format_code(inputs$names))}."
    )
  }
  for (k in seq_along(indices)) {
    bound <- bounds[[min(k, length(bounds))]]
    resolved[indices[k]] <- resolve_coordinate_bound(variables, indices[k], bound, arg)
  }
  resolved
}

resolve_coordinate_bound <- function(variables, j, bound, arg) {
  name <- variables$inputs$names[j]
  finite_set <- variables$values[[j]]
  type <- get_variable_prototype(finite_set %||% variables$inputs$types[[j]] %||% numeric())
  if (is_categorical_value(type)) {
    return(NA_real_)
  }
  if (is.logical(bound) && !is.logical(type)) {
    abort("`{arg}` must not be logical for the input `{name}`.")
  }
  value <- check_number(as.double(cast_to_prototype(bound, type, name, arg)), arg)
  is_lower <- arg == "lower"
  if (is.null(finite_set)) {
    value
  } else {
    findInterval(value, as.double(finite_set), left.open = is_lower) + is_lower
  }
}

# The design space of a predictor, which also spans any `candidates`, whose query rows are `rows`.
# Bounds that name a derived input, such as log(x), make the inputs the coordinates.
get_design_space <- function(predictor, lower, upper, rows = NULL, candidates = NULL) {
  data <- predictor$data
  if (!has_process(data)) {
    abort("`fit` must have at least one input.")
  }
  variables <- get_joint_variables(data, rows, candidates)
  derived_names <- setdiff(data$inputs$names, variables$inputs$names)
  if (any(c(names(lower), names(upper)) %in% derived_names)) {
    variables <- get_joint_variables(data, rows, candidates, as_inputs = TRUE)
  }
  is_outside <- \(x) is_outside_domain(predictor$posterior$kernel, x)
  is_valid <- complete.cases(variables$data$x) & !is_outside(variables$data$x)
  is_valid[which(!is_informative_row(data))] <- FALSE
  space <- new_design_space(variables, lower, upper, variables$x[is_valid, , drop = FALSE])
  corners <- suppressWarnings(encode_points(space, rbind(space$lower, space$upper)))
  check_finite_inputs(corners$x, "rbind(lower, upper)", data$inputs)
  if (any(is_outside(corners$x))) {
    abort("`lower` and `upper` must lie within the fit's `domain`.")
  }
  space
}

compute_space_widths <- function(space) space$upper - space$lower

# Maps uniform points `u` in the unit cube to uniform points in `space`.
map_unit_cube_to_space <- function(space, u) {
  x <- space$lower + t(u) * (compute_space_widths(space) + space$is_whole)
  x[space$is_whole, ] <- floor(x[space$is_whole, ])
  t(pmin(x, space$upper))
}

project_onto_space <- function(space, x) {
  x[, space$is_whole] <- round(x[, space$is_whole])
  t(pmin(pmax(t(x), space$lower), space$upper))
}

# All points of a discrete space with at most 2,000 points; otherwise NULL.
enumerate_space_points <- function(space) {
  widths <- compute_space_widths(space)
  if (all(space$is_whole | widths == 0) && prod(widths + 1) <= 2000) {
    unname(as.matrix(expand.grid(Map(seq, space$lower, space$upper)))) + 0
  }
}

# Squared distances between the rows of `a` and `b`, with each input scaled by its range. Distinct
# factor levels are at distance 1.
compute_scaled_squared_distances <- function(space, a, b) {
  widths <- compute_space_widths(space)
  squares <- matrix(0, nrow(a), nrow(b))
  for (j in seq_len(ncol(a))) {
    differences <- a[, j] - rep(b[, j], each = nrow(a))
    is_nominal <- space$inputs$categorical[j] == 1 || widths[j] == 0
    squares <- squares + if (is_nominal) differences != 0 else (differences / widths[j])^2
  }
  squares
}

# Whether each row of `x` equals one of `runs` after rounding to 1e-7 of each range, the typical
# precision of a simulator's input file.
is_duplicate_point <- function(space, x, runs) {
  widths <- compute_space_widths(space)
  resolution <- ifelse(space$is_whole | widths == 0, 2^-20, 1e-7 * widths)
  cells <- round(t((t(rbind(x, runs)) - space$lower) / resolution)) + 0
  keys <- do.call(paste, split_matrix_columns(cells))
  keys[seq_len(nrow(x))] %in% keys[-seq_len(nrow(x))]
}

# The points `x` in the user's classes.
build_design_frame <- function(space, x, index = NULL) {
  frame <- decode_points(space, x, index)
  for (j in which(space$is_whole & space$inputs$categorical == 0)) {
    column <- frame[[space$owners[j]]]
    frame[[space$owners[j]]] <- if (is.object(column)) column else restore_integer(column)
  }
  frame
}

# The best of 30 Latin hypercubes by the maximin distance criterion, including distances to `runs`.
generate_maximin_design <- function(space, n, runs) {
  d <- length(space$lower)
  designs <- lapply(seq_len(if (n * (n + nrow(runs)) * d > 1e6) 1 else 30), function(attempt) {
    map_unit_cube_to_space(space, matrix(replicate(d, sample.int(n) - runif(n)) / n, n))
  })
  compute_min_distance <- function(x) {
    squares <- compute_scaled_squared_distances(space, x, rbind(x, runs))
    min(Inf, squares[row(squares) < col(squares)])
  }
  designs[[if (length(designs) > 1) which.max(vapply(designs, compute_min_distance, 0)) else 1]]
}
