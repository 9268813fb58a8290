# The trend. It has the `names` of its coefficients and, unless it is ~0 or ~1, the `terms`,
# `levels` and `contrasts` that compute its basis from the inputs and extras. If the terms have an
# offset, it is the last column of `basis`.

check_trend <- function(trend) {
  if (!inherits(trend, "formula") || length(trend) != 2) {
    abort("`trend` must be a one-sided formula such as `~1`, not {describe_value(trend)}.")
  }
  environment(trend) <- environment(trend) %||% globalenv()
  with_exact_factors(trend)
}

is_constant_formula <- function(formula) identical(formula[[2]], 1) || identical(formula[[2]], 0)

has_offset <- function(trend) !is.null(attr(trend$terms, "offset"))

has_intercept <- function(trend) identical(trend$names[1], "(Intercept)")

# The trend's model frame, in which `.` expands to the `variables` other than `extras`.
build_trend_frame <- function(formula, variables, extras = NULL) {
  variables <- drop_numeric_classes(variables)
  with_error_context(
    {
      terms <- terms(formula, data = variables[!names(variables) %in% extras])
      reject_special_terms(terms, "trend")
      if (anyNA(variables, recursive = TRUE)) {
        attr(terms, "predvars") <- compute_complete_case_predvars(terms, variables)
      }
      frame <- model.frame(terms, variables, na.action = na.pass)
    },
    "Cannot evaluate `trend`"
  )
  if (nrow(frame) != nrow(variables)) {
    abort("`trend` must use only the inputs and, with a formula, the variables of `data`.")
  }
  `attr<-`(frame, "terms", with_predict_calls(attr(frame, "terms"), variables))
}

# poly() rejects missing values when it computes its coefficients, but not in prediction.
compute_complete_case_predvars <- function(terms, variables) {
  make_predict_call <- function(call) {
    call_variables <- variables[intersect(all.vars(call), names(variables))]
    if (length(call_variables)) {
      call_variables <- call_variables[complete.cases(call_variables), , drop = FALSE]
    }
    makepredictcall(eval(call, call_variables, environment(terms)), call)
  }
  as.call(c(quote(list), lapply(get_term_variables(terms), make_predict_call)))
}

# Adds `trend` and `basis` to `data`, from the trend's model `frame` at the training rows.
with_trend <- function(data, formula, frame = NULL) {
  if (is.null(frame)) {
    data$trend <- list(names = rep("(Intercept)", formula[[2]]))
    return(check_offset_scale(data))
  }
  terms <- attr(frame, "terms")
  basis <- with_error_context(model.matrix(terms, frame), "Cannot evaluate `trend`")
  names <- colnames(basis) %||% character()
  for (name in grep("(", data$inputs$names, fixed = TRUE, value = TRUE)) {
    names <- gsub(format_code(name), name, names, fixed = TRUE)
  }
  data$trend <- list(
    names = names,
    terms = terms,
    levels = .getXlevels(terms, frame),
    contrasts = attr(basis, "contrasts")
  )
  data$basis <- with_offset(basis, frame)
  check_finite_trend(data$basis, data$rows, data$trend)
  check_offset_scale(data)
}

with_offset <- function(basis, frame) {
  offset <- with_error_context(model.offset(frame), "Cannot use the offset")
  if (NCOL(offset) > 1) {
    abort("An offset must be one numeric column.")
  }
  matrix(c(basis, offset), nrow(frame))
}

# The `basis` at the inputs `x` and `extras`; NULL for a constant trend.
evaluate_trend <- function(trend, inputs, x, extras) {
  if (is.null(trend$terms)) {
    return(NULL)
  }
  basis <- matrix(NA_real_, nrow(x), length(trend$names) + has_offset(trend))
  complete_rows <- which(!is.na(rowSums(x)))
  if (length(complete_rows) == 0) {
    return(basis)
  }
  x <- slice_rows(x, complete_rows)
  variables <- build_input_frame(inputs, x, slice_rows(extras, complete_rows))
  design <- with_error_context(build_trend_design(trend, variables), "Cannot evaluate `trend`")
  basis[complete_rows, ] <- with_offset(design$matrix, design$frame)
  basis
}

build_trend_design <- function(trend, variables) {
  frame <- build_matched_frame(trend$terms, drop_numeric_classes(variables), trend$levels)
  .checkMFClasses(attr(trend$terms, "dataClasses"), frame)
  list(frame = frame, matrix = model.matrix(trend$terms, frame, trend$contrasts))
}

# A factor that maps each coefficient to its term.
get_coefficient_terms <- function(data) {
  trend <- data$trend
  if (is.null(trend$terms)) {
    return(factor(trend$names))
  }
  labels <- c("(Intercept)", gsub("`", "", attr(trend$terms, "term.labels"), fixed = TRUE))
  design <- build_trend_design(trend, build_input_frame(data$inputs, data$x, data$extras))$matrix
  factor(labels, labels)[attr(design, "assign") + 1, drop = TRUE]
}

# The trend at `rows`, differentiated to each row's order: the `basis`, with one column per
# coefficient, and the `offset`. Stacked outputs have separate coefficients.
compute_trend_basis <- function(data, rows) {
  trend <- compute_shared_trend_basis(data, rows)
  j <- data$inputs$output
  if (!is.null(j)) {
    mask_basis <- \(output) trend$basis * (rows$x[, j] == output)
    trend$basis <- do.call(cbind, lapply(seq_len(nlevels(data$inputs$types[[j]])), mask_basis))
  }
  trend
}

get_trend_names <- function(data) {
  j <- data$inputs$output
  if (is.null(j)) {
    data$trend$names
  } else {
    join_names(lapply(setNames(nm = levels(data$inputs$types[[j]])), \(output) data$trend$names))
  }
}

compute_shared_trend_basis <- function(data, rows) {
  trend <- data$trend
  p <- length(trend$names)
  is_value <- if (is.null(rows$orders)) 1 else as.double(rowSums(rows$orders) == 0)
  row_offset <- if (is.null(rows$offset)) 0 else rows$offset * is_value
  if (is.null(trend$terms) && is.null(rows$basis)) {
    row_count <- nrow(rows$x)
    basis <- `dim<-`(rep_len(is_value, row_count * p), c(row_count, p))
    return(list(basis = basis, offset = row_offset))
  }
  basis <- rows$basis %||% evaluate_trend(trend, data$inputs, rows$x, rows$extras)
  if (!is.null(rows$orders)) {
    basis <- differentiate_trend(data, rows, basis)
  }
  offset <- if (has_offset(trend)) basis[, p + 1] + row_offset else row_offset
  list(basis = basis[, seq_len(p), drop = FALSE], offset = offset)
}

has_offsets <- function(data) has_offset(data$trend) || !is.null(data$offset)

compute_row_offsets <- function(data) {
  if (has_offsets(data)) compute_trend_basis(data, data)$offset else 0
}

differentiate_trend <- function(data, rows, basis) {
  # Match the identifiers within the input names, such as "x" in "log(x)".
  input_symbols <- unlist(strsplit(data$inputs$names, "[^[:alnum:]._]+"))
  for (name in intersect(names(rows$extras), input_symbols)) {
    abort("Derivatives need `trend` written in the inputs themselves, not in `{name}`.")
  }
  ranges <- compute_input_ranges(data$x)
  for (row_indices in split(seq_len(nrow(basis)), format_order_keys(rows$orders))) {
    order <- rows$orders[row_indices[1], ]
    extras <- rows$extras[row_indices, , drop = FALSE]
    evaluate_shifted <- function(shift) {
      x <- t(t(rows$x[row_indices, , drop = FALSE]) + shift)
      suppressWarnings(evaluate_trend(data$trend, data$inputs, x, extras))
    }
    if (any(order > 0)) {
      basis[row_indices, ] <- differentiate_richardson(evaluate_shifted, order, ranges)
    }
  }
  basis
}

# A partial derivative at 0 of the matrix-valued f(shift), by Richardson extrapolation of central
# differences. Trends are arbitrary R code, so symbolic differentiation is impossible. Each entry
# keeps the estimate with the smallest error estimate; a polynomial is exact after a few steps.
differentiate_richardson <- function(f, order, ranges) {
  grid <- as.matrix(expand.grid(lapply(order, \(k) 0:k)))
  signs <- apply(grid, 1, \(i) prod((-1)^i * choose(order, i)))
  # Steps have 20 significant bits, so additions are exact and no simple period is aliased.
  step <- 648055 / 2^20 * 2^floor(log2(replace(ranges, ranges == 0, 1) / 4))
  best <- error <- previous_row <- NULL
  for (level in 1:24) {
    values <- lapply(seq_along(signs), \(i) f((order / 2 - grid[i, ]) * step) / prod(step^order))
    rounding_error <- .Machine$double.eps * Reduce(`+`, Map(\(v, s) abs(s * v), values, signs))
    row <- list(Reduce(`+`, Map(`*`, values, signs)))
    best <- best %||% row[[1]]
    error <- error %||% array(Inf, dim(best))
    for (k in seq_len(min(level - 1, 6))) {
      row[[k + 1]] <- row[[k]] + (row[[k]] - previous_row[[k]]) / (4^k - 1)
      error_estimate <- abs(row[[k + 1]] - previous_row[[k]]) + 4 * rounding_error
      improved <- which(error_estimate < error)
      best[improved] <- row[[k + 1]][improved]
      error[improved] <- error_estimate[improved]
    }
    if (isTRUE(all(error <= 16 * rounding_error))) {
      break
    }
    previous_row <- row
    step <- step / 2
  }
  best
}
