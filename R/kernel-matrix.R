#' Evaluate a kernel matrix
#'
#' The Gram or cross-covariance matrix \eqn{k(x_i, y_j)}, or its partial derivatives, in the units
#' of `x` and `y`. These are the covariances between the corresponding derivatives of a Gaussian
#' process.
#'
#' @section Accuracy and cost:
#' Derivatives are analytic, and as accurate as the values: see [kernels]. Time is about a
#' nanosecond per entry, and no memory is needed beyond the result.
#'
#' @param kernel A kernel with all its parameters set.
#' @param x,y Points: a numeric vector for one input, or a matrix or data frame with one row per
#'   point. Named columns of `y` are matched to those of `x`.
#' @param dx,dy Integers, one per input: the order of the derivative in `x` and in `y`. The total
#'   order of each is at most 8.
#' @return A numeric matrix with a row for each point of `x` and a column for each of `y`.
#' @inherit kernel_algebra references
#' @examples
#' kernel_matrix(kernel_gaussian(1), c(0, 1, 2))
#' kernel_matrix(kernel_matern(c(1, 2)), diag(2), dx = c(1, 0), dy = c(1, 0))
#' @export
kernel_matrix <- function(kernel, x, y = x, dx = 0, dy = 0) {
  check_kernel(kernel)
  rows <- read_inputs(x, "x")
  inputs <- rows$inputs
  columns <- if (missing(y)) rows$x else match_inputs(y, "y", inputs)
  check_finite_inputs(rows$x, "x", inputs)
  check_finite_inputs(columns, "y", inputs)
  program <- get_fixed_program(kernel, inputs)
  d <- length(inputs$names)
  dx <- check_derivative_orders(dx, "dx", 1, d)
  dy <- check_derivative_orders(dy, "dy", 1, d)
  check_differentiable(program, inputs, dx, dy, "`dx` and `dy` ask")
  if ("domain" %in% program$parameters$field) {
    check_in_domain(program, rows$x, "x")
    check_in_domain(program, columns, "y")
  }
  entry_count <- as.double(nrow(rows$x)) * nrow(columns)
  check_memory(entry_count, "This matrix", "Compute it in blocks of rows.")
  as_points <- function(x, orders) {
    orders <- as_kernel_orders(inputs, orders)
    orders <- if (!is.null(orders)) rep(orders, each = nrow(x))
    list(x = as_kernel_points(inputs, x), orders = orders)
  }
  points <- list(rows = as_points(rows$x, dx), columns = as_points(columns, dy))
  .Call(C_kernel_matrix, c(list(kernel = program), points))
}

# Derivative orders as an n by d integer matrix, or NULL if all are zero.
check_derivative_orders <- function(orders, arg, n, d) {
  if (identical(orders, 0)) {
    return(NULL)
  }
  if (is.data.frame(orders)) {
    orders <- as.matrix(orders)
  }
  values <- as.integer(check_numbers(orders, arg, 0, 8, whole = TRUE))
  if (identical(values, 0L)) {
    return(NULL)
  }
  per_row <- length(values) == n * d && (d == 1 || identical(ncol(orders), as.integer(d)))
  if (!per_row && length(values) != d) {
    alternative <- if (n != 1) paste(", or a row of them for each of the", n, "rows")
    abort("`{arg}` must give one order for each input ({d}){alternative}.")
  }
  orders <- matrix(if (per_row) values else rep(values, each = n), n, d)
  if (any(rowSums(orders) > 8)) {
    abort("`{arg}` must have a total order of at most 8, not {max(rowSums(orders))}.")
  }
  if (any(orders > 0L)) orders
}

# The leaves of a program, each with its `values`.
get_program_leaves <- function(program) {
  leaves <- list()
  offset <- 0
  for (node in program$nodes) {
    if (is.null(node$scales)) {
      offset <- offset + node$op %in% c("weight", "rotation")
    } else {
      node$values <- program$values[offset + seq_len(node$scales + families[[node$op]]$has_shape)]
      offset <- offset + length(node$values)
      leaves <- c(leaves, list(node))
    }
  }
  leaves
}

# Raises an error unless the derivative of order dx[i, ] in x and dy[i, ] in y exists for each i.
# `message_prefix` starts the message and `advice` ends it.
check_differentiable <- function(program, inputs, dx, dy, message_prefix, advice = NULL) {
  if (is.null(dx) && is.null(dy)) {
    return(invisible())
  }
  dx <- dx %||% (0L * dy)
  dy <- dy %||% (0L * dx)
  abort_derivative <- function(...) {
    cause <- paste0(...)
    abort("{message_prefix} for a derivative that does not exist: {cause}")
  }
  is_factor_derivative <- inputs$categorical == 1 & colSums(dx + dy) > 0
  if (any(is_factor_derivative)) {
    abort_derivative(format_code(inputs$names[is_factor_derivative][1]), " is a factor.")
  }
  if (any((dx + dy)[, inputs$sphere$columns] > 0)) {
    abort_derivative("derivatives in coordinates on the sphere are not supported.")
  }
  dx <- as_kernel_orders(inputs, dx)
  reason <- describe_missing_derivative(program, dx, as_kernel_orders(inputs, dy))
  if (!is.null(reason)) abort_derivative(reason, ".", advice)
}

# The reason that the derivatives of orders `dx` and `dy` do not exist, or NULL if they do.
describe_missing_derivative <- function(program, dx, dy) {
  for (leaf in if (!is.null(dx)) get_program_leaves(program)) {
    x_order <- rowSums(dx[, leaf$inputs + 1, drop = FALSE])
    y_order <- rowSums(dy[, leaf$inputs + 1, drop = FALSE])
    shape <- leaf$values[length(leaf$values)]
    reason <- families[[leaf$op]]$derivative_error(shape, x_order, y_order)
    if (!is.null(reason)) {
      return(reason)
    }
  }
}

# For each row of `x`, whether it is outside the valid range of any leaf; FALSE if no row is.
is_outside_domain <- function(program, x) {
  outside <- FALSE
  if ("domain" %in% program$parameters$kind && nrow(x) > 0) {
    has_range <- \(leaf) !is.null(families[[leaf$op]]$valid_range)
    for (leaf in Filter(has_range, get_program_leaves(program))) {
      column <- get_input_column(x, leaf$inputs + 1)
      bounds <- families[[leaf$op]]$valid_range(leaf$values)
      if (!isTRUE(min(column) >= bounds[1] && max(column) <= bounds[2])) {
        outside <- outside | c(column < bounds[1] | column > bounds[2])
      }
    }
  }
  outside
}

check_in_domain <- function(program, x, arg) {
  outside <- which(is_outside_domain(program, x))
  if (length(outside)) {
    abort("Row {outside[1]} of `{arg}` lies outside the kernel's `domain`, or before its `anchor`.")
  }
}
