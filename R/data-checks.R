# Validation of per-row arguments.

check_response <- function(y, name, n, inputs_arg) {
  if (is.data.frame(y) && ncol(y) == 1) {
    y <- y[[1]]
  }
  if (inherits(y, "difftime")) {
    y <- as.double(y)
  }
  load_column_methods(y)
  if (!(is.numeric(y) || is.logical(y)) || NCOL(y) != 1) {
    found <- if (is.character(y)) {
      "character; convert it to numeric or a factor"
    } else {
      describe_value(y)
    }
    abort("The response `{name}` must be one numeric column, not {found}.")
  }
  if (length(y) != n) {
    abort("`{name}` has {length(y)} value{?s}, but `{inputs_arg}` has ", "{n} row{?s}.")
  }
  as.double(y)
}

# `values` must be NULL, a scalar or a vector of length `n`.
check_per_row <- function(values, arg, n, lower = 0, ...) {
  if (is.null(values)) {
    return(NULL)
  }
  values <- check_numbers(values, arg, lower, allow_na = length(values) > 1, ...)
  if (length(values) != 1 && length(values) != n) {
    abort("`{arg}` must have one value or one per row ({n}), not {length(values)}.")
  }
  values
}

is_nonconstant <- function(values) any(values != values[1])

check_offset <- function(offset, n, finite = FALSE) {
  if (!is.null(offset)) {
    rep_len(check_per_row(offset, "offset", n, lower = -Inf, finite = finite), n)
  }
}

check_covariance <- function(x, n, arg = "noise_cov") {
  if (isS4(x) || is.data.frame(x)) {
    x <- as.matrix(x)
  }
  if (!identical(dim(x), c(n, n))) {
    abort("`{arg}` must be a {n} by {n} matrix.")
  }
  x <- matrix(check_numbers(x, arg), n)
  if (!isSymmetric(x, tol = 1e-8)) {
    abort("`{arg}` must be symmetric.")
  }
  with_error_context(chol(x), format_code(arg), " must be positive definite")
  x
}

check_finite_rows <- function(data) {
  check_finite_inputs(data$x, data$arg, data$inputs, rows = data$rows)
  if (!is.finite(sum(data$y)) && !all(is.finite(data$y))) {
    row_index <- which(!is.finite(data$y))[1]
    abort("The response `{data$response}` is {data$y[row_index]} in row {data$rows[row_index]}.")
  }
  check_finite_trend(data$basis, data$rows, data$trend)
  check_finite_inputs(data$noise_x, "noise_var", data$noise_inputs, rows = data$rows)
  if (!is.finite(sum(data$offset))) {
    abort("`offset` is not finite in row {data$rows[!is.finite(data$offset)][1]}.")
  }
}

check_finite_trend <- function(basis, rows, trend = NULL) {
  if (!is.finite(sum(basis)) && !all(is.finite(basis))) {
    index <- which.min(replace(rows, rowSums(!is.finite(basis)) == 0, NA))
    is_offset <- has_offset(trend) && !is.finite(basis[index, ncol(basis)])
    label <- if (is_offset) describe_offsets(trend) else "`trend`"
    abort("{label} is not finite in row {rows[index]}.")
  }
}

describe_offsets <- function(trend, argument = NULL) {
  calls <- get_term_variables(trend$terms)[attr(trend$terms, "offset")]
  labels <- c(gsub("`", "", vapply(calls, deparse1, "")), if (!is.null(argument)) "offset")
  paste(format_code(labels), collapse = " + ")
}

# Under a log link, exposures that overflow or whose ratio exceeds 1/epsilon were not logged.
check_offset_scale <- function(data) {
  if (!has_offsets(data) || !identical(get_response_family(data)$link$name, "log")) {
    return(data)
  }
  offsets <- replace(compute_row_offsets(data), !is_informative_row(data), NA)
  index <- which.max(offsets)
  max_log_ratio <- -log(.Machine$double.eps)
  limit <- min(max(min(offsets, Inf, na.rm = TRUE), 0) + max_log_ratio, log(.Machine$double.xmax))
  if (any(offsets[index] > limit)) {
    abort(
      "{describe_offsets(data$trend, data$offset)} is {signif(offsets[index], 6)} in row ",
      "{data$rows[index]}, which is too large for a log link. Give the logarithm of the exposure."
    )
  }
  data
}
