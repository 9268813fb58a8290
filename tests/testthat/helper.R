read_reference <- function(name) read.csv(test_path("reference", paste0(name, ".csv")))

# Every element within `tolerance * scale`; expect_equal() would average the differences.
expect_within <- function(actual, expected, tolerance, scale = 1) {
  stopifnot(length(actual) > 0, length(expected) %in% c(1, length(actual)))
  error <- ifelse(actual == expected, 0, abs(actual - expected) / scale)
  expect_lte(max(error), tolerance, label = paste("The error of", deparse1(substitute(actual))))
}

expect_relative <- function(actual, expected, tolerance) {
  expect_within(actual, expected, tolerance, scale = abs(expected))
}

expect_rkhs_error <- function(code, pattern) expect_error(code, pattern, class = "rkhs_error")

# The result of simulate() as a matrix; as.matrix() is slow on a data frame with many columns.
simulate_matrix <- function(...) do.call(cbind, simulate(...))

# Evaluates `fun()` with each supported instruction set, starting with the portable one.
map_instruction_sets <- function(fun) {
  lapply(instruction_sets(), function(set) withr::with_options(list(rkhs.isa = set), fun()))
}

# The coordinates of the data that one display list entry draws; NULL for axes, text and the like.
get_drawn_coordinates <- function(routine, arguments) {
  switch(
    routine,
    C_plotXY = if (arguments[[2]] != "n") arguments[[1]][c("x", "y")],
    C_polygon = ,
    C_path = list(x = arguments[[1]], y = arguments[[2]]),
    C_segments = ,
    C_arrows = ,
    C_rect = list(
      x = (arguments[[1]] + arguments[[3]]) / 2,
      y = (arguments[[2]] + arguments[[4]]) / 2
    ),
    C_raster = if (!all(is.na(arguments[[1]]))) get_drawn_coordinates("C_rect", arguments[-1]),
    C_image = if (!all(is.na(arguments[[3]]))) {
      list(x = mean(arguments[[1]]), y = mean(arguments[[2]]))
    }
  )
}

# For each panel of a recorded plot, the number of finite data points within its axis limits.
count_drawn_points <- function(recording) {
  counts <- integer()
  is_legend <- FALSE
  is_within <- function(values, limits) {
    limits <- grDevices::extendrange(limits, f = 0.04)
    is.finite(values) & values >= limits[1] & values <= limits[2]
  }
  for (entry in recording[[1]]) {
    arguments <- as.list(entry[[2]])[-1]
    routine <- if (is.list(entry[[2]][[1]])) entry[[2]][[1]]$name else ""
    if (routine == "C_plot_new") {
      counts <- c(counts, 0L)
      limits <- list(0:1, 0:1)
    } else if (routine == "C_plot_window") {
      limits <- arguments[1:2]
    }
    # legend() measures its labels, draws its symbols and then draws its labels.
    is_legend <- routine == "C_strWidth" || (is_legend && !routine %in% c("C_text", "C_plot_new"))
    drawn <- get_drawn_coordinates(routine, arguments)
    if (!is.null(drawn) && !is_legend) {
      is_visible <- is_within(drawn$x, limits[[1]]) & is_within(drawn$y, limits[[2]])
      counts[length(counts)] <- counts[length(counts)] + sum(is_visible)
    }
  }
  counts
}

# `code` must draw data in every panel of its last page, and restore the layout.
expect_plot_output <- function(code) {
  label <- deparse1(substitute(code))
  withr::local_pdf(NULL)
  grDevices::dev.control("enable")
  initial_par <- par("mfrow", "mar")
  force(code)
  counts <- count_drawn_points(grDevices::recordPlot())
  problem <- if (!identical(par("mfrow", "mar"), initial_par)) {
    "did not restore `mfrow` and `mar`"
  } else if (length(counts) == 0) {
    "drew no panel"
  } else if (any(counts == 0)) {
    paste("drew no data in panel", toString(which(counts == 0)))
  }
  expect(is.null(problem), paste0("`", label, "` ", problem, "."))
}
