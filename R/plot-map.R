# Maps of a fit, on a grid that spans the data or at the rows of `newdata`.

# The indices of the two coordinates on the map's axes; NULL if there are no two suitable ones.
select_map_columns <- function(variables) {
  is_varying <- apply(variables$x, 2, \(x) is_nonconstant(na.omit(x)))
  numeric <- which(variables$inputs$categorical == 0 & is_varying)
  sphere <- variables$inputs$sphere$columns
  if (length(sphere) && !anyNA(sphere)) {
    sphere
  } else if (length(numeric) >= 2) {
    numeric[1:2]
  }
}

is_mappable <- function(variables) {
  ncol(variables$x) == 2 && ncol(variables$data$x) >= 2 && !is.null(select_map_columns(variables))
}

# The query `rows` of a map and their coordinates `x`, with the `variables` and its title's `label`.
build_map_points <- function(fit, variables, newdata, deriv) {
  if (is.null(select_map_columns(variables)) || (is.null(newdata) && ncol(variables$x) != 2)) {
    abort(
      "`type = \"map\"` needs two numeric inputs; with other inputs or variables of the trend, it ",
      "needs their values in `newdata` too."
    )
  }
  if (is.null(newdata)) {
    axes <- lapply(1:2, build_coordinate_grid, variables = variables, size = 80)
    x <- unname(as.matrix(expand.grid(axes)))
    rows <- build_plot_rows(fit, variables, x, deriv)
    label <- format_response_label(fit, rows$orders, variables)
  } else {
    rows <- build_query_rows(fit, newdata, deriv, random = FALSE)
    variables <- get_joint_variables(fit$data, rows, newdata, has_derivative(deriv))
    x <- variables$x[-seq_along(fit$data$y), , drop = FALSE]
    label <- format_response_label(fit, rows$orders, variables["omits_offset"])
  }
  list(rows = rows, x = x, variables = variables, label = label)
}

# The panels of a map. Each has a `title`, and either `values`, a `palette` and any `limits` of its
# scale, or `classes` that index its `labels`.
build_map_layers <- function(fit, rows, label) {
  curves <- compute_plot_curves(fit, rows, sd = ncol(get_loading_weights(fit)) == 1)
  new_layer <- \(values, palette, title) list(values = values, palette = palette, title = title)
  if (has_classes(fit)) {
    classes <- max.col(curves$mean, "first")
    return(list(
      list(classes = classes, labels = colnames(curves$mean), title = ""),
      new_layer(curves$mean[cbind(seq_along(classes), classes)], "YlOrBr", "Class probability")
    ))
  }
  if (ncol(curves$mean) == 1) {
    return(list(
      new_layer(curves$mean, "YlGnBu", label),
      new_layer(curves$sd, "YlOrBr", "Posterior sd")
    ))
  }
  lapply(select_evenly_spaced_indices(ncol(curves$mean), 6), \(k) {
    new_layer(curves$mean[, k], "YlGnBu", colnames(curves$mean)[k])
  })
}

# Opacity is 0 where the posterior variance of the linear predictor equals its variance over the
# data, and rises to 1 at half that variance.
compute_map_opacity <- function(fit, rows) {
  training <- take_rows(fit$data, select_evenly_spaced_indices(length(fit$data$y), 500))
  training$offset <- NULL
  training <- with_derivative(fit, training, rows$orders[1, ] %||% 0)
  evaluate_first_column <- function(rows) {
    lapply(evaluate_link(fit, rows, sd = TRUE)[c("mean", "sd")], \(x) as.matrix(x)[, 1])
  }
  link <- evaluate_first_column(training)
  total_variance <- mean((link$mean - mean(link$mean))^2) + 2 * max(link$sd)^2
  explained_fraction <- 1 - evaluate_first_column(rows)$sd^2 / max(total_variance, 1e-300)
  pmin(pmax(2 * explained_fraction, 0), 1)
}

plot_map <- function(fit, variables, newdata, deriv, ...) {
  # The colours cannot resolve what further components of the mixture would change.
  fit <- thin_mixtures(fit, Inf, min_count = 4)
  data <- fit$data
  map <- build_map_points(fit, variables, newdata, deriv)
  columns <- select_map_columns(variables)
  variables <- map$variables
  layers <- build_map_layers(fit, map$rows, map$label)
  # Opacity is at least 0.15, so that the mean remains visible.
  opacity <- 0.15 + 0.85 * compute_map_opacity(thin_mixtures(fit, Inf), map$rows)
  coordinates <- map$x[, columns, drop = FALSE]
  ranges <- diff(apply(coordinates, 2, range, finite = TRUE))
  extent <- c(ranges[1], ranges[2] * compute_map_aspect(variables, columns, coordinates))
  margins <- c(3.2, 3.2, 1.6, 3.5)
  # compute_scale() gives inches per map unit for a layout of `panels` = c(columns, rows).
  margin_inches <- par("cin")[2] * (margins[2:1] + margins[4:3])
  compute_scale <- \(panels) min((par("din") / panels - margin_inches) / extent)
  is_stacked <- isTRUE(compute_scale(c(1, length(layers))) > compute_scale(c(length(layers), 1)))
  set_local_panel_layout(length(layers), margins, wide = TRUE, tall = is_stacked)
  plotted_rows <- select_evenly_spaced_indices(nrow(data$x), 500)
  point_colours <- if (is.null(data$classes)) {
    "grey15"
  } else {
    get_curve_colours(length(data$classes))[data$y[plotted_rows] + 1]
  }
  for (k in seq_along(layers)) {
    draw_map_panel(variables, columns, coordinates, layers[[k]]$title, ...)
    draw_layer(coordinates, layers[[k]], if (k == 1) opacity else 1)
    points(
      variables$x[plotted_rows, columns, drop = FALSE],
      pch = 20,
      col = point_colours,
      cex = if (length(plotted_rows) > 200) 0.25 else 0.45
    )
  }
}

# Equal scales on both axes, unless the ratio of the ranges suggests different units (then NA).
compute_map_aspect <- function(variables, columns, coordinates) {
  limits <- apply(coordinates, 2, range, finite = TRUE)
  ratio <- diff(limits[, 1]) / diff(limits[, 2])
  aspect <- if (!is.null(variables$inputs$sphere)) {
    1 / cospi(min(abs(mean(limits[, 2])), 80) / 180)
  } else {
    1
  }
  is_plane <- all(vapply(variables$inputs$types[columns], get_value_kind, "") == "numeric") &&
    (!is.null(c(variables$inputs$sphere, variables$data$reader$crs)) ||
      isTRUE(abs(log(ratio)) < log(5)))
  if (is_plane) aspect else NA
}

draw_map_panel <- function(variables, columns, coordinates, title, ...) {
  limits <- apply(coordinates, 2, range, finite = TRUE)
  draw_with_defaults(
    plot,
    list(
      x = decode_axis_values(variables, columns[1], limits[, 1]),
      y = decode_axis_values(variables, columns[2], limits[, 2]),
      type = "n",
      xlab = variables$inputs$names[columns[1]],
      ylab = variables$inputs$names[columns[2]],
      main = title,
      font.main = 1,
      cex.main = 1,
      asp = compute_map_aspect(variables, columns, coordinates)
    ),
    ...
  )
}

draw_layer <- function(coordinates, layer, opacity = 1) {
  if (is.null(layer$classes)) {
    palette <- grDevices::hcl.colors(80, layer$palette, rev = TRUE)[8:71]
    limits <- layer$limits %||% range(layer$values, 0[all(is.na(layer$values))], finite = TRUE)
    colours <- palette[1 + round(63 * (layer$values - limits[1]) / max(diff(limits), 1e-300))]
    draw_colour_bar(palette, limits)
  } else {
    colours <- get_curve_colours(length(layer$labels))[layer$classes]
    colours <- grDevices::adjustcolor(
      colours,
      transform = diag(c(0.35, 0.35, 0.35, 1)),
      offset = c(0.65, 0.65, 0.65, 0)
    )
    draw_class_legend(layer$labels, pch = 19)
  }
  indices <- which(!is.na(colours) & complete.cases(coordinates))
  opacity <- rep_len(opacity, length(colours))[indices]
  # Blend with grey, since white resembles the low end of the palette.
  blended <- 220 - opacity * (220 - t(grDevices::col2rgb(colours[indices])))
  draw_cells(coordinates[indices, , drop = FALSE], grDevices::rgb(blended, maxColorValue = 255))
}

# Gridded points fill their cells. For scattered points, the cell width is about their spacing.
draw_cells <- function(coordinates, colours) {
  if (length(colours) == 0) {
    return(invisible())
  }
  axes <- lapply(1:2, function(j) {
    x <- coordinates[, j]
    range <- max(x) - min(x)
    gap_count <- if (range > 0) round(range / compute_spacing_quantile(x)) else 0
    step_count <- if (gap_count <= 30 * sqrt(length(x))) {
      min(gap_count, 1000)
    } else {
      ceiling(sqrt(length(x)))
    }
    step <- if (step_count > 0) range / step_count else 1
    list(cell = round((x - min(x)) / step) + 1, limits = range(x) + c(-0.5, 0.5) * step)
  })
  raster <- matrix(NA_character_, max(axes[[2]]$cell), max(axes[[1]]$cell))
  raster[cbind(nrow(raster) + 1 - axes[[2]]$cell, axes[[1]]$cell)] <- colours
  limits <- c(axes[[1]]$limits, axes[[2]]$limits)
  image <- grDevices::as.raster(raster)
  rasterImage(image, limits[1], limits[3], limits[2], limits[4], interpolate = FALSE)
  box()
}

# Draws the colour scale in the right margin.
draw_colour_bar <- function(palette, limits) {
  plot_region <- par("usr")
  x <- plot_region[2] + c(0.4, 1) * par("cxy")[2] * xinch(1) / yinch(1)
  edges <- seq(plot_region[3], plot_region[4], length.out = length(palette) + 1)
  rect(x[1], edges[-1], x[2], edges[-length(edges)], col = palette, border = palette, xpd = NA)
  ticks <- if (limits[2] > limits[1]) pretty(limits) else limits[1]
  ticks <- ticks[ticks >= limits[1] & ticks <= limits[2]]
  heights <- plot_region[3] +
    (ticks - limits[1]) / max(diff(limits), 1e-300) * (plot_region[4] - plot_region[3])
  labels <- format(ticks, trim = TRUE, digits = 3)
  text(x[2], heights, labels, pos = 4, offset = 0.2, cex = 0.8, xpd = NA)
}
