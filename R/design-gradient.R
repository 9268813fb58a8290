# Gradient-based maximisation of a design criterion, using derivatives of the posterior.

# Indices of the numeric inputs whose range has a positive width.
get_free_numeric_inputs <- function(space) {
  which(space$inputs$categorical == 0 & compute_space_widths(space) > 0)
}

# Returns a function of the points `x` and `other_points`. It computes the joint posterior of the
# values at `x`, their partial derivatives in each of `free_inputs`, and the values at
# `other_points`. Central differences are used if the kernel is not differentiable, or if the inputs
# or the trend are R code.
new_gradient_query <- function(predictor, space, free_inputs) {
  unit_orders <- diag(length(space$lower))[free_inputs, , drop = FALSE]
  storage.mode(unit_orders) <- "integer"
  is_smooth <- space$is_plain &&
    is.null(predictor$data$trend$terms %||% predictor$data$inputs$sphere) &&
    is.null(describe_missing_derivative(predictor$posterior$kernel, unit_orders, unit_orders))
  function(x, other_points) {
    batch_size <- nrow(x)
    repeated_x <- x[rep(seq_len(batch_size), length(free_inputs)), , drop = FALSE]
    orders <- unit_orders[rep(seq_along(free_inputs), each = batch_size), , drop = FALSE]
    if (is_smooth) {
      build_zero_orders <- \(points) array(0L, dim(points))
      rows <- encode_points(space, rbind(x, repeated_x, other_points))
      rows$orders <- rbind(build_zero_orders(x), orders, build_zero_orders(other_points))
      return(evaluate_posterior(predictor, rows, cov = TRUE))
    }
    steps <- t(t(orders) * 1e-5 * compute_space_widths(space))
    shifted_x <- lapply(c(1, -1), \(direction) {
      t(pmin(pmax(t(repeated_x + direction * steps), space$lower), space$upper))
    })
    rows <- encode_points(space, rbind(x, shifted_x[[1]], other_points, shifted_x[[2]]))
    joint <- evaluate_posterior(predictor, rows, cov = TRUE)
    forward_indices <- batch_size + seq_len(nrow(repeated_x))
    output_indices <- seq_len(batch_size + nrow(repeated_x) + nrow(other_points))
    apply_differences <- function(values) {
      values[forward_indices, ] <- (values[forward_indices, ] - values[-output_indices, ]) /
        rowSums(shifted_x[[1]] - shifted_x[[2]])
      values[output_indices, , drop = FALSE]
    }
    list(
      mean = c(apply_differences(cbind(joint$mean))),
      covariance = apply_differences(t(apply_differences(joint$covariance)))
    )
  }
}

# Runs L-BFGS-B from the points `x` over `free_inputs`. `objective(x)` returns a `value` and a
# `gradient`.
maximize_with_lbfgsb <- function(objective, space, x, free_inputs, max_iterations = 40) {
  if (length(free_inputs) == 0) {
    return(x)
  }
  lower <- rep(space$lower[free_inputs], each = nrow(x))
  upper <- rep(space$upper[free_inputs], each = nrow(x))
  # The first L-BFGS-B step has length 1, so scale each range to 30 to remain near the start.
  unit <- (upper - lower) / 30
  unscale_points <- function(u) {
    x[, free_inputs] <- pmin.int(lower + unit * u, upper)
    x
  }
  last_evaluation <- NULL
  compute_value <- function(u) {
    last_evaluation <<- objective(unscale_points(u))
    if (is.finite(last_evaluation$value)) -last_evaluation$value else 1e100
  }
  get_gradient <- \(u) {
    -unit * replace(last_evaluation$gradient, !is.finite(last_evaluation$gradient), 0)
  }
  # Stop when the log criterion increases by less than about 1e-4, relative to its size if large.
  control <- list(maxit = max_iterations, factr = 1e-5 / .Machine$double.eps)
  start <- (c(x[, free_inputs]) - lower) / unit
  minimize <- \(...) optim(..., method = "L-BFGS-B", lower = 0, upper = 30, control = control)
  unscale_points(minimize(start, compute_value, get_gradient)$par)
}

# The covariance of the other variables, conditional on observing those indexed by `pending` with
# variance `noise`.
condition_on_pending <- function(covariance, pending, noise) {
  if (length(pending) == 0) {
    return(covariance)
  }
  cross_covariance <- covariance[-pending, pending, drop = FALSE]
  weights <- solve_with_nugget(
    covariance[pending, pending, drop = FALSE],
    noise,
    t(cross_covariance)
  )
  covariance[-pending, -pending, drop = FALSE] - cross_covariance %*% weights
}

# A relative nugget of 1e-9 regularises nearly coincident points.
solve_with_nugget <- function(covariance, noise, right_hand_side) {
  nugget <- diag(noise + 1e-9 * abs(diag(covariance)), nrow(covariance))
  solve(covariance + nugget, right_hand_side, tol = 0)
}
