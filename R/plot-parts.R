# Plots of a fit's partial dependence and variogram.

plot_effects <- function(fit, variables, level, deriv, ...) {
  request <- new_effect_request(variables, level = level, deriv = deriv)
  effects <- compute_partial_dependence(fit, variables, request)
  compute_range <- \(effect) max(apply(effect$mean, 2, \(mean) diff(range(mean))))
  ranks <- rank(-vapply(effects, compute_range, 0), ties.method = "first")
  effects <- effects[ranks <= max_panel_count]
  labels <- colnames(effects[[1]]$mean)
  set_local_panel_layout(length(effects), c(3.2, 3.2, 0.8 + !is.null(labels), 0.8))
  y_values <- unlist(lapply(effects, `[[`, "limits"))
  y_label <- paste0(format_response_label(fit), if (deriv > 0) paste(", derivative", deriv))
  for (effect in effects) {
    j <- match(effect$input, variables$inputs$names)
    is_discrete <- !is.null(get_axis_labels(variables, j))
    draw_variable_panel(variables, j, effect$grid, y_values, y_label, ...)
    draw_curves(effect$grid, effect$mean, matrix(effect$limits, length(effect$grid)), is_discrete)
    if (!is_discrete) {
      draw_rug(variables$x[, j])
    }
    if (effect$input == effects[[1]]$input && !is.null(labels)) draw_class_legend(labels, lwd = 2)
  }
}

# The empirical semivariance of the trend residuals over pairs of at most 1,500 sites, and its model
# expectation over the same pairs. Non-Gaussian families use working residuals.
compute_variogram <- function(fit) {
  predictor <- get_only_predictor(fit, "`type = \"variogram\"`")
  posterior <- predictor$posterior
  sites <- posterior$sites
  inputs <- fit$data$inputs
  columns <- get_kernel_point_columns(inputs, inputs$sphere$columns[1]) %||%
    utils::head(which(inputs$categorical == 0), 2)
  value_sites <- which((sites$group %||% integer(length(sites$y))) == 0)
  if (length(columns) == 0 || length(value_sites) < 3) {
    abort("`type = \"variogram\"` needs a numeric input and at least three rows.")
  }
  site_count <- length(value_sites)
  site_indices <- value_sites[select_stratified_indices(site_count, min(1500, site_count))]
  x <- list(x = sites$x[site_indices, , drop = FALSE])
  residuals <- compute_detrended_response(sites, site_indices) -
    drop(sites$basis[site_indices, , drop = FALSE] %*% posterior$solution$change)
  covariance <- .Call(C_kernel_matrix, list(kernel = posterior$kernel, rows = x, columns = x))
  noise <- posterior$likelihood$noise_ratio[1] * sites$relative_noise[site_indices]
  covariance <- covariance +
    diag(noise) +
    compute_random_effect_site_covariance(posterior, site_indices)
  expected <- outer(diag(covariance), diag(covariance), "+") / 2 - covariance
  expected <- expected[lower.tri(covariance)]
  distance <- c(dist(x$x[, columns, drop = FALSE]))
  bin <- ceiling(15 * distance / max(max(distance) / 2, 1e-300))
  # Weight pairs by precision; otherwise a few noisy working responses dominate.
  pair_noise <- outer(noise, noise, "+")[lower.tri(covariance)]
  weight <- 1 /
    pmax(pair_noise, mean(expected[order(pair_noise)[seq_len(length(bin) %/% 2)]]), 1e-100)^2
  sums <- rowsum(weight * cbind(1, distance, c(dist(residuals))^2 / 2, expected), bin)
  is_shown <- sort(unique(bin)) <= max(15, min(bin))
  means <- (sums[, -1, drop = FALSE] / sums[, 1])[is_shown, , drop = FALSE]
  data.frame(
    distance = means[, 1],
    empirical = predictor$coding$scale^2 * means[, 2],
    model = fit$variance * means[, 3]
  )
}

plot_variogram <- function(fit, ...) {
  table <- compute_variogram(fit)
  draw_with_defaults(
    plot,
    list(
      x = table$distance,
      y = table$empirical,
      pch = 19,
      col = "grey25",
      xlim = c(0, max(table$distance)),
      ylim = add_legend_space(c(0, max(table[-1]))),
      xlab = paste("distance", if (!is.null(fit$data$inputs$sphere)) "(km)"),
      ylab = "semivariance"
    ),
    ...
  )
  lines(table$distance, table$model, lwd = 2, col = plot_colours[["blue"]])
  colours <- c("grey25", plot_colours[["blue"]])
  draw_top_legend(c("data", "model"), pch = c(19, NA), lwd = c(NA, 2), col = colours)
}
