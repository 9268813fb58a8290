# Validated observations, in one form for both interfaces. Fields with one entry per row:
#   x           the numeric inputs; `inputs` holds their metadata, see data-inputs.R
#   y, weights, noise_var, orders   `noise_var` may be a scalar, and the last three NULL
#   offset      the `offset` argument, or NULL; `given_offset_reader` evaluates it in `newdata`
#   noise_x     the variables of a dispersion predictor; see data-noise.R
#   source_index   for one of a fit's parts, the index of each row among the fit's responses
#   is_copy     whether a row repeats another and so has no weight, or NULL; see data-copies.R
#   basis       the design matrix of `trend`, see data-trend.R; NULL if the trend is constant
#   extras      the variables, other than inputs, from which the trend is computed
#   source_variables   any others from which the inputs and `offset` are; see data-variables.R
#   levels, design   of the `groupings`; see data-groupings.R
#   outputs     a matrix of multiple responses; `y` is then the row mean of the observed ones
#   frame       the model frame of a formula
#   rows        the row indices in the user's data, and `row_names` their names if any
# Other fields:
#   family, classes   see data-response.R
#   noise_cov   for a Sobolev fit; the weights are then the reciprocals of its diagonal
#   na_rule     the `na.action` function; the field `na.action` records the dropped rows
#   keeps_levels   TRUE if factor inputs keep their unused levels
#   reader      for a formula, computes the inputs and extras from `newdata`

per_row_fields <- c(
  "x",
  "y",
  "weights",
  "noise_var",
  "orders",
  "basis",
  "extras",
  "source_variables",
  "frame",
  "rows",
  "row_names",
  "offset",
  "noise_x",
  "source_index",
  "is_copy",
  "levels",
  "design",
  "outputs"
)

read_matrix_data <- function(x, y, trend, per_row, na.action, keeps_levels = FALSE) {
  row_names <- if (is.data.frame(x)) attr(x, "row.names") else rownames(x) %||% names(y)
  data <- c(read_inputs(x, "x"), list(response = "y", arg = "x", row_names = row_names))
  data$keeps_levels <- if (keeps_levels) TRUE
  data <- build_observations(data, y, per_row, na.action)
  trend <- check_trend(trend)
  if (is_constant_formula(trend)) {
    return(with_trend(data, trend))
  }
  check_formula_uses_inputs(trend, data, "trend", NROW(y))
  environment(trend) <- build_code_environment(trend, environment(trend), data$inputs$names)
  with_trend(data, trend, build_trend_frame(trend, build_input_frame(data$inputs, data$x)))
}

check_formula_uses_inputs <- function(formula, data, arg, n = nrow(data$x)) {
  for (name in setdiff(all.vars(formula), data$inputs$names)) {
    if (n > 1 && NROW(get0(name, environment(formula))) == n) {
      abort("`{arg}` must use only the inputs; for `{name}`, fit with a formula.")
    }
  }
}

# Adds `y` and the `per_row` arguments to `data`, and drops the rows that `subset` and `na.action`
# exclude.
build_observations <- function(data, y, per_row, na.action, variables = NULL) {
  n <- nrow(data$x)
  if (!is.null(per_row$weights)) {
    data$weights <- rep_len(check_per_row(per_row$weights, "weights", n), n)
  }
  data <- read_response(data, y, per_row$family)
  data$offset <- check_offset(per_row$offset, n)
  if (inherits(per_row$noise_var, "formula")) {
    data <- with_noise_inputs(data, per_row$noise_var, variables)
  } else {
    data$noise_var <- check_per_row(per_row$noise_var, "noise_var", n)
  }
  data$orders <- check_derivative_orders(per_row$deriv %||% 0, "deriv", n, ncol(data$x))
  if (!is.null(per_row$noise_cov)) {
    data$noise_cov <- check_covariance(per_row$noise_cov, n)
    data$weights <- 1 / diag(data$noise_cov)
  }
  data$rows <- seq_len(n)
  if (length(data$row_names) != n) {
    data$row_names <- NULL
  }
  if (!is.null(per_row$subset)) {
    data <- take_rows(data, resolve_subset_rows(per_row$subset, data))
  }
  check_na_action(na.action)
  data$na_rule <- if (is.function(na.action)) make_self_contained(na.action) else na.action
  data <- handle_missing_values(data)
  if (length(data$y) == 0) {
    abort("No complete rows remain after `subset` and `na.action`.")
  }
  check_finite_rows(data)
  data <- drop_unused_levels(drop_unused_levels(data, "x", "inputs"), "noise_x", "noise_inputs")
  finalize_groupings(finalize_response(with_sphere_axes(data)))
}

# NULL, as from an unset option, means na.fail().
check_na_action <- function(na.action) {
  is_name <- rlang::is_string(na.action) || is.name(na.action)
  if (!is.null(na.action) && !is.function(na.action) && !is_name) {
    abort("`na.action` must be a function or its name, not {describe_value(na.action)}.")
  }
  with_error_context(match.fun(na.action %||% na.fail), "Cannot use `na.action`")
}

resolve_subset_rows <- function(subset, data) {
  if (is.factor(subset)) {
    abort("`subset` must be logical, or row indices or names, not a factor.")
  }
  rows <- setNames(data$rows, if (is.character(subset)) data$row_names)
  if (is.logical(subset)) {
    subset <- subset & !is.na(subset)
  }
  rows <- unname(with_error_context(rows[subset], "Cannot use `subset`"))
  if (anyNA(rows)) {
    abort("`subset` selects rows that are not in the data.")
  }
  rows
}

take_rows <- function(data, rows) {
  for (name in per_row_fields) {
    value <- data[[name]]
    if (name %in% c("noise_var", "offset") && length(value) == 1) {
      next
    }
    data[[name]] <- if (is.null(dim(value))) value[rows] else value[rows, , drop = FALSE]
  }
  data$noise_cov <- data$noise_cov[rows, rows, drop = FALSE]
  data
}

# Column order: the response, the variables that define the inputs, then all others.
build_model_frame <- function(data) {
  y <- data$outputs %||% decode_response(data)
  frame <- data$frame %||% build_input_frame(data$inputs, data$x, data$extras, y, data$response)
  frame$`(weights)` <- data$weights
  frame$`(offset)` <- data$offset
  if (is.null(data$frame) && !anyDuplicated(data$row_names)) {
    rownames(frame) <- data$row_names
  }
  frame
}

# Applies `na.action` to the model frame; it may drop or impute rows.
handle_missing_values <- function(data) {
  predictor_fields <- c("x", "basis", "offset", "noise_x", "levels", "design")
  if (!anyNA(data[c("y", "weights", "noise_var", "frame", predictor_fields)], recursive = TRUE)) {
    return(data)
  }
  frame <- build_model_frame(data[names(data) != "extras"])
  frame$`(noise_var)` <- if (length(data$noise_var) > 1) data$noise_var
  frame$`(trend)` <- data$basis
  frame$`(noise)` <- data$noise_x
  frame$`(effects)` <- cbind(data$levels, data$design)
  frame$`(row)` <- seq_along(data$y)
  # With multiple outputs, keep a row if at least one is observed.
  if (!is.null(data$outputs)) {
    frame[[1]] <- data$y
  }
  complete_frame <- apply_na_action(frame, data$na_rule, data$rows)

  data <- take_rows(data, complete_frame$`(row)`)
  inputs <- if (is.null(data$frame)) 1 + seq_along(data$inputs$names) else data$reader$positions
  if (has_process(data)) {
    columns <- as_column_list(complete_frame[inputs], data$arg)
    data$x <- encode_columns(columns, data$arg, data$inputs)
  }
  complete_frame[[1]] <- data$outputs %||% complete_frame[[1]]
  data <- with_response(data, complete_frame[[1]])
  if (anyNA(data[c("y", "levels", "design")], recursive = TRUE)) {
    abort("`na.action` cannot impute a grouping, a random slope or all the outputs of a row.")
  }
  data$weights <- complete_frame$`(weights)`
  data$offset <- complete_frame$`(offset)`
  data$noise_x <- complete_frame$`(noise)`
  data$noise_var <- complete_frame$`(noise_var)` %||% data$noise_var
  data$basis <- complete_frame$`(trend)`
  if (!is.null(data$frame)) {
    data$frame[] <- complete_frame[seq_along(data$frame)]
  }
  data$na.action <- attr(complete_frame, "na.action")
  data
}

apply_na_action <- function(frame, na_action, rows) {
  describe_missing_row <- function(frame) {
    paste("Row", rows[frame$`(row)`[!complete.cases(frame)][1]], "has a missing value")
  }
  complete_frame <- with_error_context(
    match.fun(na_action %||% na.fail)(frame),
    describe_missing_row(frame),
    ", and `na.action` stopped"
  )
  if (!is.data.frame(complete_frame) || !identical(names(complete_frame), names(frame))) {
    abort("`na.action` must return a data frame with the columns that it was given.")
  }
  if (anyNA(complete_frame, recursive = TRUE)) {
    abort("{describe_missing_row(complete_frame)}, and `na.action` kept it.")
  }
  complete_frame
}

drop_unused_levels <- function(data, x, inputs) {
  for (j in which(data[[inputs]]$categorical == 1 & is.null(data$keeps_levels))) {
    used_codes <- sort(unique(data[[x]][, j]))
    data[[x]][, j] <- match(data[[x]][, j], used_codes)
    attr(data[[inputs]]$types[[j]], "levels") <- levels(data[[inputs]]$types[[j]])[used_codes]
  }
  data
}

# Appends the rows of `new` to those of `old`.
bind_observations <- function(old, new) {
  row_counts <- c(length(old$y), length(new$y))
  concatenate_field <- function(name, default) {
    if (!is.null(old[[name]]) || !is.null(new[[name]])) {
      fill <- \(rows) rep_len(rows[[name]] %||% default, length(rows$y))
      c(fill(old), fill(new))
    }
  }
  if (!is.null(old$orders) || !is.null(new$orders)) {
    old$orders <- rbind(get_derivative_orders(old), get_derivative_orders(new))
  }
  if (!identical(old$noise_var, new$noise_var) || length(old$noise_var) > 1) {
    old$noise_var <- concatenate_field("noise_var")
  }
  old$weights <- concatenate_field("weights", 1)
  old$offset <- concatenate_field("offset", 0)
  old$is_copy <- concatenate_field("is_copy", FALSE)
  old$inputs <- new$inputs
  old$groupings <- new$groupings
  matrix_fields <- c("x", "noise_x", "basis", "levels", "design", "outputs")
  for (name in c(matrix_fields, "extras", "source_variables")) {
    old[[name]] <- rbind(old[[name]], new[[name]])
  }
  old$y <- c(old$y, new$y)
  old$rows <- c(old$rows, new$rows)
  old$frame <- NULL
  if (!is.null(old$row_names)) {
    has_unique_names <- !is.null(new$row_names) && !any(new$row_names %in% old$row_names)
    old$row_names <- c(old$row_names, if (has_unique_names) new$row_names else new$rows)
  }
  if (!is.null(new$na.action)) {
    omitted_rows <- c(old$na.action, new$na.action + row_counts[1] + length(old$na.action))
    old$na.action <- structure(omitted_rows, class = class(new$na.action))
  }
  old
}

get_derivative_orders <- function(rows) rows$orders %||% array(0L, dim(rows$x))

# The noise group of each row: its output or its derivative order. NULL if there is one group.
get_noise_group_keys <- function(inputs, rows) {
  if (!is.null(inputs$output)) {
    levels(inputs$types[[inputs$output]])[rows$x[, inputs$output]]
  } else if (!is.null(rows$orders)) {
    format_order_keys(rows$orders)
  }
}

format_order_keys <- function(orders) do.call(paste, c(asplit(orders, 2), sep = ","))
