#' Add observations to a Gaussian process
#'
#' With `newdata`, adds rows without starting over. The kernel and the variances stay as they are,
#' and the trend is estimated anew. Without `newdata`, changes arguments of the call and fits again,
#' as [update()] does for [lm()]; `NULL` restores a default. New rows are transformed as the old
#' were, and those with missing values follow the fit's `na.action`.
#'
#' If the fit's `weights`, `noise_var`, `deriv` or `offset` is an expression in the columns of
#' `data`, it is evaluated in `newdata`. Added rows are kept when the call changes, unless
#' `data`, `x` or `y` is replaced. A changed `subset` also selects among them if it is an expression
#' in their columns; row indices refer to `data` only.
#'
#' @section Accuracy and cost:
#' The result is that of a new fit at the same parameters. The dense solver extends its factor, in
#' \eqn{O(n^2)} time per row; the others factor again. Under `solver = "auto"`, a fit that has
#' outgrown its solver moves to another. A fit that averages over sets of parameters factors each
#' again, until it has rows enough to do without them.
#'
#' @param object A fit from [gp_fit()].
#' @param formula. Changes to the formula, as in [update.formula()].
#' @param ... Arguments of [gp_fit()] to change. With `newdata`, only `noise_var`, `weights`,
#'   `deriv`, `offset` and `subset`, which then describe the new rows.
#' @param newdata New inputs; for a formula fit, with the response.
#' @param newy The new responses, for a fit to `x` and `y`.
#' @param refit Logical: estimate again what was estimated, and choose again a chosen kernel?
#' @param evaluate Logical: fit, or only return the changed call?
#' @return A fit.
#' @examples
#' fit <- gp_fit(dist ~ speed, cars[1:40, ])
#' update(fit, newdata = cars[41:50, ])
#' update(fit, kernel = kernel_gaussian())
#' @export
update.rkhs_gp <- function(
  object,
  formula.,
  ...,
  newdata = NULL,
  newy = NULL,
  refit = FALSE,
  evaluate = TRUE
) {
  object <- validate_and_migrate_fit(object)
  evaluate <- check_flag(evaluate, "evaluate")
  if (is.null(newdata)) {
    if (!is.null(newy)) {
      abort("`newy` needs `newdata`.")
    }
    changes <- match.call(expand.dots = FALSE)$...
    call <- update_call_arguments(object$call, changes)
    if (!missing(formula.)) {
      call$formula <- update_model_formula(object, formula., parent.frame())
    }
    batches <- if (!any(c("data", "x", "y") %in% names(changes))) object$data$added_batches
    if ("subset" %in% names(changes) && !is.null(batches)) {
      batches <- lapply(batches, with_batch_subset, changes$subset, parent.frame())
    }
    if (!evaluate) {
      append_batch <- \(call, batch) as.call(c(quote(update), call, batch, refit = TRUE))
      return(Reduce(append_batch, batches, call))
    }
    if (is.null(batches)) {
      return(evaluate_call(call, parent.frame()))
    }
    # The fit to the original rows is intermediate, so its warnings do not describe the result.
    fit <- suppressWarnings(evaluate_call(call, parent.frame()), classes = "rkhs_warning")
    return(suppressWarnings(add_batches(fit, batches, refit = TRUE), classes = "rkhs_new_level"))
  }
  if (!missing(formula.)) {
    abort("Give `formula.` or `newdata`, not both.")
  }
  if (!evaluate) {
    abort("`evaluate` must be TRUE with `newdata`.")
  }
  batch <- list(newdata = newdata, newy = newy, ...)
  add_batches(object, list(batch), check_flag(refit, "refit"))
}

with_batch_subset <- function(batch, subset, env) {
  variables <- as_model_variables(batch$newdata)
  batch$subset <- if (any(all.vars(subset) %in% names(variables))) {
    with_error_context(eval(subset, variables, env), "Cannot evaluate `subset` in the added rows")
  }
  batch
}

# Each batch has the arguments of one update() with `newdata`; several need `refit`. They are kept
# as given, since a changed call may encode them differently or use other columns.
add_batches <- function(fit, batches, refit) {
  extended <- fit
  for (batch in batches) {
    added <- do.call(read_added_rows, c(list(extended), batch), quote = TRUE)
    extended$data <- bind_observations(extended$data, added)
  }
  data <- check_offset_scale(extended$data)
  data$added_batches <- c(data$added_batches, batches)
  if (!refit && !has_zero_variance(fit)) {
    check_response_magnitude(added, get_predictor(fit)$coding$scale)
  }
  refitted <- refit_to_rows(fit, data, refit, added)
  refitted$series <- fit$series
  refitted
}

# The likelihood divides squared responses by a noise variance as small as (epsilon `scale`)^2.
check_response_magnitude <- function(rows, scale) {
  responses <- as.matrix(get_responses(rows))
  index <- which(!is.finite((responses / scale / .Machine$double.eps)^2) & !is.na(responses))[1]
  if (!is.na(index)) {
    abort(
      "The response `{rows$response}` is {responses[index]} in row ",
      "{rows$rows[row(responses)[index]]}, which overflows at the fit's variance."
    )
  }
}

# The value in `newdata` of the fit's expression for the argument `name`. NULL if there is none, or
# if `newdata` has none of its variables.
evaluate_fitted_argument <- function(data, newdata, name) {
  reader <- data[[argument_reader_fields[[name]]]]
  is_available <- reader$variable_names %in% c(colnames(newdata), names(newdata))
  # In `d$w`, the variable `d` is the training data.
  if (any(is_available) && !any(vapply(reader$types, is.null, NA) & !is_available)) {
    columns <- evaluate_auxiliary_reader(reader, newdata, name)
    if (length(columns) == 1) columns[[1]] else do.call(cbind, unname(columns))
  }
}

# An argument set to NULL is removed from `call`, which restores its default.
update_call_arguments <- function(call, changes) {
  if (length(changes) > sum(nzchar(names(changes)))) {
    abort("Arguments to change must be named.")
  }
  arguments <- replace(as.list(call), names(changes), changes)
  removed <- names(changes)[vapply(changes, is.null, NA)]
  as.call(arguments[!names(arguments) %in% removed])
}

# The fit stores only the variables that its formula used, so new ones are looked up in `caller`.
update_model_formula <- function(fit, changes, caller) {
  if (!inherits(changes, "formula")) {
    abort("`formula.` must be a formula, not {describe_value(changes)}; name new rows `newdata`.")
  }
  formula <- with_error_context(update(formula(fit), changes), "Cannot use `formula.`")
  stored_variables <- collect_captured_variables(all.names(formula), environment(formula))
  `environment<-`(formula, list2env(stored_variables, parent = caller))
}

# The caller may not have attached the package.
evaluate_call <- function(call, caller) {
  name <- as.character(call[[1]])
  if (!identical(get0(name, caller, mode = "function"), get(name))) {
    call[[1]] <- call("::", quote(rkhs), call[[1]])
  }
  eval(call, caller)
}

# New observations in the form of `fit$data`, with the noise variance of each as `noise`.
read_added_rows <- function(
  fit,
  newdata,
  newy,
  noise_var = NULL,
  weights = NULL,
  deriv = NULL,
  offset = NULL,
  subset = NULL,
  ...
) {
  check_no_dots(...)
  old <- fit$data
  weights <- weights %||% evaluate_fitted_argument(old, newdata, "weights")
  noise_var <- noise_var %||% evaluate_fitted_argument(old, newdata, "noise_var")
  deriv <- deriv %||% evaluate_fitted_argument(old, newdata, "deriv") %||% 0
  rows <- read_query_rows(fit, newdata, deriv, offset)
  m <- nrow(rows$x)
  # A missing level is left to `na.action`.
  rows <- c(rows, if (!is.null(old$groupings)) encode_newdata_groupings(old, newdata, m))
  rows$rows <- max(old$rows, length(old$y) + length(old$na.action)) + seq_len(m)
  rows$weights <- if (!is.null(weights)) rep_len(check_per_row(weights, "weights", m), m)
  rows$noise_var <- check_per_row(noise_var, "noise_var", m)
  rows$source_variables <- read_source_variables(old, newdata, m)
  shared_fields <- c("inputs", "noise_inputs", "response", "na_rule", "family", "trend")
  shared_fields <- c(shared_fields, "classes", "pooled_labels", "observed_type")
  rows <- c(rows, old[intersect(shared_fields, names(old))], arg = "newdata")
  rows$response <- if (is.null(newy)) old$response else "newy"
  rows$inputs$types <- attr(rows$x, "types") %||% old$inputs$types
  rows$noise_x <- if (!is.null(old$noise_x)) encode_noise_inputs(old, rows)
  rows$outputs <- old$outputs[0, , drop = FALSE]
  response <- newy %||% evaluate_newdata_response(old$reader, newdata)
  rows <- with_response(rows, response, if (is.null(newy)) "newdata" else "newy")
  if (!is.null(subset)) {
    indices <- list(rows = seq_len(m), row_names = rows$row_names)
    rows <- take_rows(rows, resolve_subset_rows(subset, indices))
  }
  rows <- handle_missing_values(rows)
  check_finite_rows(rows)
  check_response_support(rows)
  get_response_layout(old)$with_added_noise(fit, rows, noise_var, weights)
}

# Unspecified `weights` and `noise_var` default to the training value, which must be constant.
with_common_noise <- function(fit, rows) {
  old <- fit$data
  if (fit$spec$estimate_noise && !is.null(rows$noise_var)) {
    abort("The noise of several outputs was estimated; give the new rows `weights` instead.")
  }
  rows$weights <- rows$weights %||% rep(get_common_value(old$weights, "weights"), length(rows$y))
  rows$noise_var <- rows$noise_var %||% get_common_value(old$noise_var, "noise_var")
  rows
}

with_added_noise <- function(fit, rows, noise_var, weights) {
  old <- fit$data
  predictor <- replace(get_predictor(fit), "data", list(old))
  rows$noise <- compute_row_noise(predictor, rows, rows$noise_var, rows$weights, floor = 0)
  if (is.null(noise_var) && is.null(weights)) {
    rows$weights <- rep(old$weights[1], length(rows$y))
  }
  if (!fit$spec$estimate_noise) {
    rows$noise_var <- rows$noise_var %||% old$noise_var[1]
  } else if (!is.null(noise_var)) {
    rows <- convert_noise_to_weights(fit, rows)
  }
  rows
}

evaluate_newdata_response <- function(reader, newdata) {
  response <- reader$response %||% abort("`newy` must give the responses of the new rows.")
  missing_names <- setdiff(all.vars(response), c(colnames(newdata), names(newdata)))
  if (length(missing_names) == length(all.vars(response))) {
    abort("`newdata` lacks the response `{missing_names[1]}`.")
  }
  variables <- as_model_variables(as.data.frame(newdata))
  for (name in intersect(names(reader$response_types), names(variables))) {
    variables[[name]] <- convert_units(variables[[name]], reader$response_types[[name]], name)
  }
  with_error_context(eval(response, variables, reader$env), "Cannot evaluate the response")
}

# If the fit estimates its noise, a given noise variance is converted to a weight. For a derivative
# order that is new to the fit, it becomes the initial estimate, in `new_groups`.
convert_noise_to_weights <- function(fit, rows) {
  keys <- format_order_keys(get_derivative_orders(rows))
  fitted_keys <- get_fitted_group_keys(get_predictor(fit))
  is_new_group <- !keys %in% fitted_keys & !duplicated(keys)
  if (any(is_new_group)) {
    rows$new_groups <- setNames(pmax(rows$noise[is_new_group], 1e-300), keys[is_new_group])
  }
  estimates <- c(fit$noise_var, rows$new_groups)[match(keys, c(fitted_keys, keys[is_new_group]))]
  rows$weights <- unname(estimates * compute_dispersion_factors(fit, rows) / rows$noise)
  rows$noise_var <- NULL
  rows
}
