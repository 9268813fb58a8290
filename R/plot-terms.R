# Plots of the centred terms of the link. A `panel` has one term for one column of the link:
#   label, title   the term's name, and any name of that column
#   columns        its coordinates of the user's variables, continuous ones first
#   axes           their values on a grid; NULL if it has none, or too many to draw
#   mean, limits   the term on that grid, or else at the rows, and any band
#   index          the rows of the sample to which it applies
#   residuals      any partial residuals of those rows
#   draw           function(panel, variables, scale, ...); see compute_panel_scale()

plot_terms <- function(fit, level, ...) {
  if (!has_smooth_terms(fit$data)) {
    get_decomposable_predictor(fit, get_training_rows(fit))
  }
  variables <- get_user_variables(take_rows(fit$data, select_plotted_rows(fit$data)))
  links <- build_term_panels(fit, variables, level)
  panels <- unlist(links, recursive = FALSE)
  scales <- rep(lapply(links, compute_panel_scale), lengths(links))
  effects <- if (!is.null(fit$data$groupings)) ranef.rkhs_gp(fit)
  panel_count <- length(panels) + sum(lengths(effects))
  page_count <- ceiling(panel_count / max_panel_count)
  has_colour_bar <- any(vapply(panels, \(panel) identical(panel$draw, draw_term_surface), NA))
  set_local_panel_layout(
    ceiling(panel_count / page_count),
    c(3.2, 3.2, 1.6, if (has_colour_bar) 3.5 else 0.8),
    wide = TRUE,
    tall = ncol(variables$x) == 1 && is.null(effects)
  )
  if (page_count > 1 && grDevices::dev.interactive()) {
    was_asking <- grDevices::devAskNewPage(TRUE)
    on.exit(grDevices::devAskNewPage(was_asking), add = TRUE)
  }
  for (k in seq_along(panels)) {
    panels[[k]]$draw(panels[[k]], variables, scales[[k]], ...)
  }
  # Only an intercept has the unit of the link, and only one link has one scale.
  y_limits <- if (length(links) == 1) scales[1][[1]]$y
  for (name in names(effects)) {
    for (column in names(effects[[name]])) {
      limits <- if (column == "(Intercept)") y_limits
      draw_grouping_effect(effects[[name]], column, name, level, limits)
    }
  }
}

has_smooth_terms <- function(data) length(select_kernel_terms(data$formula_terms)) > 0

# More points than this would hide the bands.
max_partial_residuals <- 1000

# A sample of the informative rows that has each input's extremes and every level.
select_plotted_rows <- function(data) {
  index <- which(is_informative_row(data))
  if (length(index) <= max_partial_residuals) {
    return(index)
  }
  required <- lapply(seq_len(ncol(data$x)), function(j) {
    x <- data$x[index, j]
    if (data$inputs$categorical[j] == 1) which(!duplicated(x)) else c(which.min(x), which.max(x))
  })
  index[sort(union(
    select_stratified_indices(length(index), max_partial_residuals),
    unlist(required)
  ))]
}

# For each of at most six columns of the link, the list of its panels.
build_term_panels <- function(fit, variables, level) {
  data <- variables$data
  predictor <- get_predictor(fit)
  names <- make_term_names(predictor)
  sources <- find_input_sources(variables)
  shows_trend <- ncol(variables$x) == 1 &&
    has_process(data) &&
    !is.null(data$trend$terms) &&
    !has_smooth_terms(data)
  terms <- lapply(c(0[shows_trend], seq_along(get_kernel_terms(predictor))), function(term) {
    grid <- build_term_grid(predictor, variables, sources, term, length(fit$data$y))
    # The colours cannot resolve what further components of the mixture would change.
    thinned <- thin_mixtures(fit, if (length(grid$axes) == 2) Inf else 1, min_count = 4)
    links <- query_locations(thinned, grid$rows, function(predictor, rows) {
      if (term == 0) {
        evaluate_centred_trend(predictor, rows, grid$has_band)
      } else {
        evaluate_centred_term(predictor, rows, term, grid$has_band)
      }
    })
    c(
      grid,
      list(label = names[term + 1], is_trend = term == 0, moments = bind_moment_columns(links))
    )
  })
  weights <- get_loading_weights(fit)
  residuals <- compute_working_residuals(fit, data)
  lapply(select_evenly_spaced_indices(ncol(weights), 6), function(k) {
    lapply(terms, function(panel) {
      panel$title <- colnames(weights)[k]
      panel$mean <- c(panel$moments$mean %*% weights[, k])
      sd <- sqrt(c(panel$moments$sd^2 %*% weights[, k]^2))
      panel$limits <- if (panel$has_band) compute_normal_limits(panel$mean, sd, level)
      panel$residuals <- if (panel$has_residuals && !is.null(residuals)) {
        x <- variables$x[panel$index, panel$columns]
        approx(panel$axes[[1]], panel$mean, x)$y + residuals[panel$index, k]
      }
      panel
    })
  })
}

# Whether each input (row) depends on each of the user's coordinates (column).
find_input_sources <- function(variables) {
  if (variables$is_plain) {
    return(diag(ncol(variables$x)) == 1)
  }
  index <- find_complete_rows(variables)
  sources <- lapply(seq_len(ncol(variables$x)), function(j) {
    sorted <- index[order(variables$x[index, j])][select_evenly_spaced_indices(length(index), 50)]
    x <- variables$x[sorted, , drop = FALSE]
    x[, j] <- rev(x[, j])
    original <- variables$data$x[sorted, , drop = FALSE]
    change <- colSums(abs(encode_points(variables, x, sorted)$x - original))
    is.na(change) |
      change > sqrt(.Machine$double.eps) * colSums(abs(sweep(original, 2, original[1, ])))
  })
  matrix(as.logical(unlist(sources)), ncol(variables$data$x))
}

# (y - mu)/mu' at the `rows`, with one column per output; NULL for classes, which have no such link.
compute_working_residuals <- function(fit, rows) {
  family <- get_response_family(fit$data)
  if (!family$has_classes) {
    eta <- evaluate_link(thin_mixtures(fit, Inf, min_count = 4), rows)$mean
    residuals <- as.matrix(
      (get_responses(rows) - family$link$linkinv(eta)) / family$link$mu.eta(eta)
    )
    replace(residuals, rowSums(get_derivative_orders(rows)) > 0, NA)
  }
}

# The geometry of a panel, with the query `rows` and whether it `has_band` and `has_residuals`. Any
# multiplier of the term is 1, so it shows a varying coefficient, or the curve of a level of `by`.
build_term_grid <- function(predictor, variables, sources, term, row_count) {
  data <- variables$data
  spec <- select_kernel_terms(data$formula_terms)[term][1][[1]]
  leaves <- if (term > 0) get_kernel_leaves(get_kernel_terms(predictor)[[term]])
  inputs <- unlist(lapply(leaves, get_leaf_input_columns, data$inputs))
  multiplier <- if (length(unique(inputs)) > 1) match(spec$multiplier, data$inputs$names)
  is_source <- colSums(sources[setdiff(inputs, multiplier), , drop = FALSE]) > 0 | term == 0
  columns <- which(is_source)
  is_factor <- vapply(columns, \(j) !is.null(get_axis_labels(variables, j)), NA)
  columns <- columns[order(is_factor, !columns %in% variables$longitude$column)]
  multipliers <- data$x[, multiplier, drop = FALSE]
  panel <- list(columns = columns, index = which(rowSums(multipliers == 0) == 0))
  if (!length(columns) %in% 1:2 || sum(is_factor) == 2) {
    rows <- take_rows(data[intersect(c("x", "extras", "basis"), names(data))], panel$index)
    panel[c("has_band", "has_residuals", "draw")] <- list(FALSE, FALSE, draw_term_histogram)
  } else {
    is_surface <- length(columns) == 2 && !any(is_factor)
    # A kernel's term may be the season of a long series, which needs more points.
    curve_size <- if (is.null(spec)) min(1000, max(200, 2 * row_count)) else 200
    size <- if (length(columns) == 1) curve_size else 50
    axes <- lapply(columns, build_coordinate_grid, variables = variables, size = size)
    axes[-1] <- lapply(axes[-1], \(axis) axis[select_evenly_spaced_indices(length(axis), size)])
    grid <- as.matrix(expand.grid(axes))
    panel$grid <- if (is_surface) {
      drop_remote_points(grid, variables$x[panel$index, columns, drop = FALSE])
    } else {
      grid
    }
    x <- variables$x[rep(find_complete_rows(variables)[1], nrow(panel$grid)), , drop = FALSE]
    x[, columns] <- panel$grid
    rows <- encode_points(variables, x)
    panel$axes <- axes
    panel$has_band <- is_surface || prod(lengths(axes[-1])) <= length(plot_colours)
    panel$has_residuals <- length(columns) == 1 && nrow(grid) > 1 && all(multipliers %in% 0:1)
    panel$draw <- if (is_surface) draw_term_surface else draw_term_curves
  }
  rows$x[, multiplier] <- 1
  c(panel, list(rows = rows))
}

# The points of `grid` within a tenth of its width of a row of `x`, or within the mean spacing of
# sparse rows. The others are extrapolation, and would stretch the shared scale.
drop_remote_points <- function(grid, x) {
  x <- na.omit(x)
  widths <- pmax(apply(grid, 2, \(axis) diff(range(axis))), .Machine$double.xmin)
  square_gaps <- \(j) (outer(grid[, j], x[, j], "-") / widths[j])^2
  grid[rowSums(square_gaps(1) + square_gaps(2) <= max(0.1^2, 1 / nrow(x))) > 0, , drop = FALSE]
}

# The limits that `panels` share. `colour` is symmetric, and covers the bands, so that a surface
# that is negligible beside another term or its own sd is nearly white. `y` also covers most
# residuals: a binary response has a few huge ones.
compute_panel_scale <- function(panels) {
  panels <- Filter(\(panel) !panel$is_trend, panels)
  collect <- \(fields) unlist(lapply(panels, `[`, fields), use.names = FALSE)
  limits <- range(0, collect(c("mean", "limits")), finite = TRUE)
  tails <- quantile(c(0, collect("residuals")), c(0.01, 0.99), na.rm = TRUE)
  list(y = range(limits, tails, finite = TRUE), colour = c(-1, 1) * max(abs(limits)))
}

# One curve, or one for each level of a second coordinate.
draw_term_curves <- function(.panel, .variables, .scale, ...) {
  j <- .panel$columns[1]
  axis <- .panel$axes[[1]]
  x <- .variables$x[.panel$index, j]
  is_discrete <- !is.null(get_axis_labels(.variables, j))
  y_limits <- if (.panel$is_trend) c(.panel$limits, .panel$residuals) else .scale$y
  draw_variable_panel(.variables, j, axis, y_limits, .panel$label, ...)
  mean <- matrix(.panel$mean, length(axis))
  draw_points <- function() {
    abline(h = 0, col = "grey70", lty = 3)
    if (!is.null(.panel$residuals)) {
      points(x, .panel$residuals, pch = 20, cex = if (length(x) > 300) 0.2 else 0.5, col = "grey45")
    }
  }
  if (.panel$has_band) {
    draw_curves(axis, mean, matrix(.panel$limits, length(axis)), is_discrete, draw_points)
  } else {
    draw_points()
    matlines(axis, mean, lty = 1, col = get_curve_colours(ncol(mean)))
  }
  if (!is_discrete) {
    draw_rug(x)
  }
  if (ncol(mean) %in% 2:12) {
    labels <- get_axis_labels(.variables, .panel$columns[2])
    draw_class_legend(names(labels)[match(.panel$axes[[2]], labels)], lwd = 2)
  }
  mtext(.panel$title %||% "", line = if (ncol(mean) > 1) -1.2 else 0.3, cex = par("cex"))
}

draw_term_surface <- function(.panel, .variables, .scale, ...) {
  defaults <- list(variables = .variables, columns = .panel$columns, coordinates = .panel$grid)
  title <- paste(c(.panel$title, .panel$label), collapse = ": ")
  draw_with_defaults(draw_map_panel, c(defaults, title = title, asp = NA), ...)
  draw_layer(.panel$grid, list(values = .panel$mean, palette = "RdBu", limits = .scale$colour))
  index <- .panel$index[select_evenly_spaced_indices(length(.panel$index), 300)]
  points(.variables$x[index, .panel$columns, drop = FALSE], pch = 20, cex = 0.2, col = "grey30")
}

draw_term_histogram <- function(.panel, .variables, .scale, ...) {
  histogram <- hist(.panel$mean, plot = FALSE)
  defaults <- list(x = histogram, xlim = range(.scale$y, histogram$breaks), xlab = .panel$label)
  draw_with_defaults(plot, c(defaults, main = .panel$title %||% "", col = band_colour), ...)
}

# A caterpillar plot: the levels of the grouping `name` sorted by one `column` of its `effects`.
draw_grouping_effect <- function(effects, column, name, level, y_limits) {
  index <- order(effects[[column]])[select_evenly_spaced_indices(nrow(effects), 200)]
  mean <- effects[index, column]
  limits <- matrix(compute_normal_limits(mean, attr(effects, "sd")[index, column], level), ncol = 2)
  plot(mean, type = "n", ylim = range(limits, y_limits), xaxt = "n", xlab = name, ylab = column)
  axis(1, seq_along(index), rownames(effects)[index], tick = length(index) <= 30)
  abline(h = 0, col = "grey70", lty = 3)
  segments(seq_along(index), limits[, 1], y1 = limits[, 2], col = band_colour, lwd = 3)
  points(mean, pch = 20, col = plot_colours[["blue"]])
}
