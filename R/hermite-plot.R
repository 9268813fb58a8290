#' Plot the Hermite series of the Dirac delta
#'
#' Plots the truncated Hermite series [hermite_delta()] with the location of the Dirac delta, and
#' its integral [hermite_delta_cdf()] with the Heaviside step function.
#'
#' @inheritParams hermite_delta
#' @param z One finite number, the centre.
#' @param order Integer truncation orders: one curve for each.
#' @param rho One number from 0 to 1 for the Abel filter, or `NULL` for the default of each order.
#' @param xlim Two numbers. The default shows several oscillations of the lowest order.
#' @param ... Graphical parameters for [matplot()].
#' @return Invisibly, a data frame of the curves: `order`, `x`, `density` and `cdf`.
#' @inherit hermite_delta references
#' @examples
#' plot_hermite_delta(2, c(5, 20))
#' plot_hermite_delta(0, 10000, "fejer")
#' @export
plot_hermite_delta <- function(
  z = 0,
  order = 20,
  filter = c("none", "fejer", "abel"),
  rho = NULL,
  xlim = NULL,
  ...
) {
  z <- check_number(z, "z", -1000, 1000)
  order <- check_numbers(order, "order", 0, max_hermite_order, whole = TRUE)
  if (!length(order) %in% 1:100) {
    abort("`order` must have 1 to 100 elements, not {length(order)}.")
  }
  if (!is.null(rho)) {
    rho <- check_number(rho, "rho", 0, 1)
  }
  filter <- check_choice(filter, "filter", c("none", "fejer", "abel"))
  if (is.null(xlim)) {
    centres <- z * if (filter == "abel") c(1, rho %||% exp(-36 / (order + 1))) else 1
    xlim <- range(centres) + c(-1, 1) * min(4, 30 / sqrt(min(order) + 1))
  }
  xlim <- check_range(xlim, "xlim")

  # About 20 points per wavelength 2 pi / sqrt(K).
  point_count <- min(20001, 601 + round(3 * diff(xlim) * sqrt(max(order))))
  x <- seq(xlim[1], xlim[2], length.out = point_count)
  curves <- data.frame(order = rep(order, each = length(x)), x = x)
  curves$density <- hermite_delta(curves$x, z, curves$order, filter, rho)
  curves$cdf <- hermite_delta_cdf(curves$x, z, curves$order, filter, rho)

  set_local_panel_layout(2, c(3.2, 3.2, 1.6, 1), wide = TRUE)
  filter_label <- c(none = "", fejer = ", Fej\u00e9r's filter", abel = ", Abel's filter")[[filter]]
  legend_indices <- select_evenly_spaced_indices(length(order), 8)
  legend_lines <- ceiling(length(legend_indices) / 4)
  colours <- list(...)$col %||% rep_len(plot_colours, length(order))
  draw_panel <- function(values, ylab, ylim) {
    draw_with_defaults(
      matplot,
      list(
        x = x,
        y = matrix(values, length(x)),
        type = "l",
        lty = 1,
        col = colours,
        xlab = "x",
        ylab = ylab,
        ylim = ylim,
        main = paste0("z = ", format(z), filter_label)
      ),
      ...
    )
  }
  draw_panel(curves$density, "density", range(curves$density, 0, finite = TRUE))
  abline(h = 0, v = z, lty = 2, col = "grey30")
  draw_panel(curves$cdf, "cdf", add_legend_space(c(curves$cdf, 0:1), legend_lines))
  lines(c(xlim[1], z, z, xlim[2]), c(0, 0, 1, 1), lty = 2, col = "grey30")
  labels <- paste("K =", format_count(order))[legend_indices]
  legend_colours <- rep_len(colours, length(order))[legend_indices]
  draw_top_legend(labels, col = legend_colours, lty = 1, lines = legend_lines)
  invisible(curves)
}
