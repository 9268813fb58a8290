#' @rdname state_price_density
#' @export
plot.rkhs_spd <- function(x, ...) {
  set_local_panel_layout(3, c(3.2, 3.2, 1.6, 1), wide = TRUE)
  colours <- plot_colours[c("red", "blue")][1 + x$quotes$is_call]
  plot_prices(x, colours, ...)
  plot_quote_errors(x, colours, ...)
  plot_density(x, ...)
  invisible(x)
}

draw_strike_panel <- function(.strikes, .y, .ylab, .main, ...) {
  limits <- list(x = range(.strikes), y = range(.y, finite = TRUE))
  draw_with_defaults(plot, c(limits, type = "n", xlab = "strike", ylab = .ylab), ...)
  if (!"main" %in% ...names()) title(.main)
}

plot_prices <- function(fit, colours, ...) {
  quotes <- fit$quotes
  grid <- seq(fit$domain[1], fit$domain[2], length.out = 400)
  draw_strike_panel(grid, add_legend_space(quotes$price), "price", "Prices", ...)
  for (type in unique(ifelse(quotes$is_call, "call", "put"))) {
    lines(grid, predict(fit, data.frame(strike = grid, type = type)), col = "grey40")
  }
  points(quotes$strike, quotes$price, pch = 20, cex = 0.5, col = colours)
  draw_top_legend(c("calls", "puts"), col = plot_colours[c("blue", "red")], pch = 20)
}

# Spreads vary a hundredfold along a chain, so each residual is divided by its half spread. The
# shaded band then contains the quotes whose fitted price is between bid and ask.
plot_quote_errors <- function(fit, colours, ...) {
  quotes <- fit$quotes
  errors <- quotes$price - predict(fit)[quotes$row]
  half_spread <- (quotes$ask - quotes$bid) / 2
  if (any(half_spread > 0, na.rm = TRUE)) {
    errors <- errors /
      pmax(half_spread, min(half_spread[half_spread > 0], na.rm = TRUE), na.rm = TRUE)
    draw_strike_panel(fit$domain, c(-1.2, 1.2, errors), "residual / half spread", "Spreads", ...)
    rect(fit$domain[1], -1, fit$domain[2], 1, col = "grey90", border = NA)
  } else {
    draw_strike_panel(fit$domain, c(0, errors), "residual", "Residuals", ...)
  }
  abline(h = 0, col = "grey40")
  points(quotes$strike, errors, pch = 20, cex = 0.6, col = colours)
}

plot_density <- function(fit, ...) {
  strike_range <- compute_spd_quantiles(fit, c(0.005, 0.9995))
  strike_range <- if (isTRUE(strike_range[2] > strike_range[1])) strike_range else fit$domain
  grid <- seq(strike_range[1], strike_range[2], length.out = 400)
  density <- predict(fit, grid, "density", interval = "confidence")
  draw_strike_panel(grid, c(0, density), "density", "State price density", ...)
  draw_curves(grid, density[, "fit", drop = FALSE], density[, -1], FALSE)
  abline(v = fit$forward, lty = 2)
}
