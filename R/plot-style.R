# Colours and layout shared by all plots.

# The Okabe-Ito palette, which is colour-blind safe.
plot_colours <- c(
  blue = "#0072B2",
  red = "#D55E00",
  green = "#009E73",
  orange = "#E69F00",
  purple = "#CC79A7",
  sky = "#56B4E9"
)
band_colour <- "#CCE3F0"

# The maximum number of panels per page.
max_panel_count <- 30

draw_rug <- function(x) {
  rug(x[select_evenly_spaced_indices(length(x), 200)], col = "grey50", quiet = TRUE)
}

# Calls `fun` with the arguments `defaults`, overridden by those in `...`.
draw_with_defaults <- function(fun, defaults, ...) {
  do.call(fun, utils::modifyList(defaults, list(...)), quote = TRUE)
}

# Sets a layout of `panel_count` panels until `frame` exits. For a single panel, the user's layout
# is unchanged.
set_local_panel_layout <- function(
  panel_count,
  margins,
  wide = FALSE,
  tall = FALSE,
  frame = parent.frame()
) {
  # Setting `mfrow` resets `cex` and `mex`, so they are restored after it.
  saved_par <- par(c(if (panel_count > 1) c("mfrow", "cex", "mex"), "mar", "mgp"))
  do.call(on.exit, list(call("par", saved_par), add = TRUE), envir = frame)
  if (panel_count > 1) {
    row_count <- if (tall && panel_count <= 4) {
      panel_count
    } else if (wide && panel_count <= 3) {
      1
    } else {
      floor(sqrt(panel_count))
    }
    par(mfrow = c(row_count, ceiling(panel_count / row_count)))
  }
  par(
    mar = margins * if (panel_count > 16) 0.8 else 1,
    mgp = c(2, 0.6, 0) * if (panel_count > 16) 0.8 else 1
  )
}

# A y range that reserves `lines` lines at the top of the next panel for draw_top_legend().
add_legend_space <- function(y, lines = 1) {
  limits <- range(y, finite = TRUE)
  legend_fraction <- min(0.5, (lines + 0.3) * par("csi") / par("pin")[2])
  c(limits[1], limits[1] + diff(limits) / (1 - legend_fraction))
}

# Draws a legend at the top of the panel, or `above` it, scaled to fit the panel's width.
draw_top_legend <- function(labels, ..., lines = 1, above = FALSE) {
  draw_legend <- function(cex, plot) {
    legend(
      if (above) "bottom" else "top",
      legend = labels,
      ...,
      ncol = ceiling(length(labels) / lines),
      inset = c(0, above),
      bty = "n",
      xpd = NA,
      cex = cex,
      seg.len = 1.5,
      x.intersp = 0.6,
      plot = plot
    )
  }
  draw_legend(0.85 * min(1, diff(par("usr")[1:2]) / draw_legend(0.85, FALSE)$rect$w), TRUE)
}
