#' Plot a Gaussian process
#'
#' Plots are on the scale of the response, with one curve for each of several classes. Their axes
#' are the user's variables, such as `x` for `log(x)`. A derivative is that of the link with respect
#' to the inputs, which are then the axes.
#'
#' If the offset varies, bands and maps are for the one value that their label gives, and the data
#' in a band are adjusted to it.
#'
#' @section Terms:
#' Terms are centred and on the scale of the link. They share one y-axis and one colour scale, so a
#' negligible term looks flat. A curve has its pointwise band, a rug, and the partial residuals of
#' about 1,000 rows at most. With a numeric `by`, the curve is the coefficient. A surface is blank
#' far from the data, and a term of three or more variables is a histogram over the rows. At most 50
#' random curves are drawn. Several outputs or classes need smooth terms; up to six get their own
#' panels. A page has at most 30 panels.
#'
#' @param x A fit from [gp_fit()].
#' @param type String. `"auto"` is `"terms"` for a formula with smooth terms, unless another
#'   argument asks for a band or a map. Otherwise it is `"band"` for one variable, `"map"` for two
#'   numeric inputs or with `newdata`, and `"effects"` for the rest.
#'   * `"band"`: the data, the mean and its interval.
#'   * `"map"`: the mean and the sd, with the data's locations. The mean fades where the sd is
#'     large.
#'   * `"effects"`: what [gp_effects()] gives, for up to 30 inputs.
#'   * `"terms"`: each smooth term or term of the kernel, and each grouping's effects; see below.
#'   * `"variogram"`: that of the residuals from the trend, beside the model's for the same pairs.
#'     Distances are on the sphere, or in the first two numeric inputs.
#'   * `"diagnostics"`: the leave-one-out predictions, residuals and their normal quantiles.
#' @param interval String: `"confidence"` or `"prediction"`, as in [predict.rkhs_gp()].
#' @param level Number between 0 and 1.
#' @param deriv Whole numbers: the derivative to show in a band or a map. For `"effects"`, one
#'   number, as in [gp_effects()].
#' @param xlim Two numbers, dates or times: the range of a band.
#' @param ... Graphical parameters.
#' @param newdata The points of a map, best on a grid. It needs them if the fit has more than two
#'   variables in its inputs and trend.
#' @param n.ahead Whole number: so many steps past the end of a series to add to its band.
#' @return `x`, invisibly.
#' @examples
#' plot(gp_fit(dist ~ speed, cars), interval = "prediction")
#' plot(gp_fit(Volume ~ Girth + Height, trees))
#' plot(gp_fit(log(Ozone) ~ s(Wind) + s(Temp) + s(Solar.R), airquality))
#' plot(gp_fit(stack.loss ~ ., stackloss), "diagnostics")
#' @export
plot.rkhs_gp <- function(
  x,
  type = c("auto", "band", "map", "effects", "diagnostics", "terms", "variogram"),
  interval = c("confidence", "prediction"),
  level = 0.95,
  deriv = 0,
  xlim = NULL,
  ...,
  newdata = NULL,
  n.ahead = NULL
) {
  x <- validate_and_migrate_fit(x, "x")
  type <- check_choice(type, "type", eval(formals(plot.rkhs_gp)$type))
  interval <- check_choice(interval, "interval", c("confidence", "prediction"))
  level <- check_number(level, "level", 0, 1, open = TRUE)
  if (!is.null(n.ahead)) {
    xlim <- xlim %||% range(x$data$x, compute_series_times(x, n.ahead))
  }
  # Terms use only a sample of the rows, so they must not evaluate this.
  delayedAssign("variables", get_user_variables(x$data, as_inputs = has_derivative(deriv)))
  if (type == "auto") {
    is_plain <- is.null(newdata %||% xlim) && !has_derivative(deriv) && interval == "confidence"
    is_additive <- is_plain && has_smooth_terms(x$data)
    type <- if (is_additive) "terms" else select_default_plot_type(variables, newdata, deriv)
  }
  if (has_derivative(deriv) && !type %in% c("band", "map", "effects")) {
    abort("`deriv` must be 0 for `type = \"{type}\"`.")
  }
  switch(
    type,
    band = plot_band(x, variables, interval, level, deriv, xlim, ...),
    map = plot_map(x, variables, newdata, deriv, ...),
    effects = plot_effects(x, get_user_variables(x$data), level, deriv, ...),
    terms = plot_terms(x, level, ...),
    variogram = plot_variogram(x, ...),
    diagnostics = plot_diagnostics(x, ...)
  )
  invisible(x)
}

has_derivative <- function(deriv) is.numeric(deriv) && any(deriv != 0, na.rm = TRUE)

select_default_plot_type <- function(variables, newdata, deriv) {
  if (!has_process(variables$data)) {
    "terms"
  } else if (is_mappable(variables) || !is.null(newdata)) {
    "map"
  } else if (ncol(variables$x) == 1 || has_derivative(deriv)) {
    "band"
  } else {
    "effects"
  }
}

decode_axis_values <- function(variables, j, values) {
  type <- variables$inputs$types[[j]]
  if (inherits(type, c("Date", "POSIXct"))) decode_column(values, type) else values
}

# The labels of coordinate `j`; NULL if it is continuous.
get_axis_labels <- function(variables, j) {
  type <- variables$inputs$types[[j]]
  if (is.logical(type)) {
    c(`FALSE` = 0, `TRUE` = 1)
  } else if (is.factor(type)) {
    setNames(seq_along(levels(type)), levels(type))
  }
}

# Draws an empty panel whose x axis is coordinate `.j`. The dots keep `...` from partial matching.
draw_variable_panel <- function(.variables, .j, .x, .y, .ylab, ...) {
  labels <- get_axis_labels(.variables, .j)
  defaults <- list(
    x = decode_axis_values(.variables, .j, range(.x) + if (length(labels)) c(-0.5, 0.5) else 0),
    y = range(.y, finite = TRUE),
    type = "n",
    xlab = .variables$inputs$names[.j],
    ylab = .ylab,
    xaxt = if (length(labels)) "n" else "s"
  )
  draw_with_defaults(plot, defaults, ...)
  if (length(labels)) axis(1, labels, names(labels))
}

plot_band <- function(fit, variables, interval, level, deriv, xlim, ...) {
  data <- fit$data
  if (!has_process(data) || min(ncol(data$x), ncol(variables$x)) != 1) {
    abort("`type = \"band\"` needs a fit with one input.")
  }
  x <- variables$x[, 1]
  limits <- if (is.null(xlim)) range(x, na.rm = TRUE) else check_range(unclass(xlim), "xlim")
  # Further variables of the trend are available only at the training rows.
  grid <- if (ncol(variables$x) == 1) {
    size <- min(2000, max(400, 2 * length(x)))
    cbind(build_coordinate_grid(variables, 1, size, limits))
  } else {
    variables$x[order(x)[select_evenly_spaced_indices(length(x))], , drop = FALSE]
  }
  rows <- build_plot_rows(fit, variables, grid, deriv)
  has_classes <- has_classes(fit)
  curves <- compute_plot_curves(fit, rows, if (has_classes) "confidence" else interval, level)
  if (all(is.na(curves$mean))) {
    abort("`xlim` lies outside the fit's `domain`.")
  }
  is_same_order <- (data$orders %||% 0) == (rows$orders[1] %||% 0)
  index <- which(is_same_order & x >= limits[1] & x <= limits[2] & is_informative_row(data))
  index <- index[select_evenly_spaced_indices(length(index))]
  curve_count <- ncol(curves$mean)
  y <- if (has_classes) {
    cbind(1.02 + 0.1 * data$y[index] / curve_count)
  } else {
    adjust_responses_to_offset(variables, index)
  }
  label <- format_response_label(fit, rows$orders, variables)
  draw_variable_panel(variables, 1, grid[, 1], c(curves$limits, y), label, ...)
  colours <- get_curve_colours(curve_count)[if (has_classes) data$y[index] + 1 else col(y)]
  draw_points <- function() {
    size <- if (length(y) > 300) 0.3 else 0.8
    colours <- if (curve_count == 1) "grey25" else colours
    points(rep(x[index], ncol(y)), y, pch = 20, cex = size, col = colours)
  }
  is_discrete <- !is.null(get_axis_labels(variables, 1))
  draw_curves(grid[, 1], curves$mean, curves$limits, is_discrete, draw_points)
  if (curve_count > 1) draw_class_legend(colnames(curves$mean), lwd = 2)
}

# Draws the bands, calls `draw_points`, then draws the columns of `mean`. `limits` has the lower
# limits of all curves, followed by the upper limits.
draw_curves <- function(x, mean, limits, is_factor, draw_points = list) {
  curve_count <- ncol(mean)
  colours <- get_curve_colours(curve_count)
  for (k in seq_len(curve_count)) {
    colour <- if (curve_count == 1) band_colour else grDevices::adjustcolor(colours[k], 0.2)
    indices <- which(!is.na(limits[, k]))
    lower <- limits[indices, k]
    upper <- limits[indices, curve_count + k]
    if (is_factor) {
      rect(x[indices] - 0.25, lower, x[indices] + 0.25, upper, col = colour, border = NA)
    } else {
      polygon(c(x[indices], rev(x[indices])), c(lower, rev(upper)), col = colour, border = NA)
    }
  }
  draw_points()
  matlines(x, mean, type = if (is_factor) "p" else "l", pch = 3, lty = 1, lwd = 2, col = colours)
}

plot_diagnostics <- function(fit, ...) {
  table <- predict_leave_one_out(fit)
  plot_residuals(table, "leave-one-out mean", fit$data$response, ...)
}

# `table` has, per row, the `observed` value and the held-out `mean` and standardised `residual`.
plot_residuals <- function(table, mean_label, response, ...) {
  table <- table[is.finite(table[, "residual"]), , drop = FALSE]
  if (nrow(table) == 0) {
    abort("The fit has too few rows for diagnostics.")
  }
  plotted_rows <- select_evenly_spaced_indices(nrow(table))
  set_local_panel_layout(3, c(3.5, 3.5, 1, 1), wide = TRUE)
  draw_panel <- function(x, y, xlab, ylab) {
    defaults <- list(x = x[plotted_rows], y = y[plotted_rows], xlab = xlab, ylab = ylab)
    draw_with_defaults(plot, c(defaults, pch = 20, col = plot_colours[["blue"]]), ...)
  }
  draw_panel(table[, "mean"], table[, "observed"], mean_label, response)
  abline(0, 1, lty = 2)
  draw_panel(table[, "mean"], table[, "residual"], mean_label, "standardised residual")
  abline(h = c(-1.96, 0, 1.96), lty = 2)
  quantiles <- qnorm(ppoints(nrow(table)))
  draw_panel(quantiles, sort(table[, "residual"]), "normal quantile", "standardised residual")
  abline(0, 1, lty = 2)
}
