# Curves and axis labels shared by the plots of a fit.

# Curves on the response scale, or of the linear predictor for a derivative. `mean` and `sd` have
# one column per curve, and `limits` has two.
compute_plot_curves <- function(fit, rows, interval = "none", level = NULL, sd = FALSE) {
  request <- list(interval = interval, level = level, sd = sd, cov = FALSE)
  table <- (if (is.null(rows$orders)) predict_response else predict_link)(fit, rows, request)
  list(
    mean = as.matrix(table$posterior$mean),
    sd = table$posterior$sd,
    limits = if (interval != "none") {
      matrix(utils::tail(c(table$fit), 2 * length(table$fit) / 3), nrow(rows$x))
    }
  )
}

get_curve_colours <- function(count) {
  if (count <= length(plot_colours)) {
    plot_colours[seq_len(count)]
  } else {
    grDevices::hcl.colors(count, "Dark 3")
  }
}

has_classes <- function(fit) get_response_family(fit$data)$has_classes

# Given the `variables`, it also names the offset at which encode_points() puts the curves.
format_response_label <- function(fit, orders = NULL, variables = NULL) {
  data <- fit$data
  if (!is.null(orders)) {
    prefix <- if (get_response_family(data)$link$name != "identity") "link of "
    return(paste0(prefix, data$response, ", derivative ", toString(orders[1, ])))
  }
  label <- if (has_classes(fit)) {
    paste("probability of", data$response)
  } else if (!is.null(data$classes)) {
    paste("probability that", data$response, "is", data$classes[2])
  } else {
    data$response
  }
  offsets <- Filter(is.atomic, get_offset_variables(variables))
  settings <- c(
    sprintf("%s = %s", names(offsets), vapply(offsets, \(x) toString(format(x, digits = 3)), "")),
    if (isTRUE(variables$omits_offset)) "offset 0"
  )
  if (length(settings)) paste0(label, ", at ", toString(settings)) else label
}

# The responses of the rows `index`, adjusted to the offset at which the curves are evaluated.
adjust_responses_to_offset <- function(variables, index) {
  data <- variables$data
  y <- as.matrix(get_responses(data))[index, , drop = FALSE]
  if (!has_offsets(data) || length(index) == 0) {
    return(y)
  }
  compute_offsets <- \(rows) compute_shared_trend_basis(data, rows)$offset
  rows <- encode_points(variables, variables$x[index, , drop = FALSE])
  rows$orders <- data$orders[index, , drop = FALSE]
  shift <- compute_offsets(rows) - compute_offsets(take_rows(data, index))
  family <- get_response_family(data)
  adjusted <- family$link$linkinv(family$link$linkfun(y) + shift)
  replace(y, !y %in% family$boundaries, adjusted[!y %in% family$boundaries])
}

build_plot_rows <- function(fit, variables, x, deriv) {
  rows <- with_derivative(fit, drop_random_terms(fit$data, encode_points(variables, x)), deriv)
  # The noise model reads its own variables.
  rows$newdata <- if (!is.null(fit$data$noise_reader)) decode_points(variables, x)
  rows
}

draw_class_legend <- function(labels, ...) {
  indices <- select_evenly_spaced_indices(length(labels), 12)
  colours <- get_curve_colours(length(labels))[indices]
  lines <- ceiling(length(indices) / 6)
  draw_top_legend(labels[indices], col = colours, ..., lines = lines, above = TRUE)
}
