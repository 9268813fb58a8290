#' Partial dependence of a fit on its variables
#'
#' The effect of a variable at some value is the mean prediction when every row of the data is given
#' that value, and keeps its other columns. Everything computed from the variable changes with it,
#' such as `I(x^2)`, `factor(x)`, the trend and an offset. Random effects and random curves are 0.
#' `plot(fit, "effects")` draws the result.
#'
#' Rows of weight 0 are excluded. With a discrete family, a row counts as often as its weight.
#' Effects, their derivatives and their differences are all on the scale of the response.
#'
#' @section Accuracy and cost:
#' Above 500 rows, the mean is over a fixed sample of that size. With a family, the limits come
#' from the delta method. If the fit averages over hyperparameters, large queries distribute the
#' mixture's components over the rows.
#'
#' Derivatives are second-order finite differences, so their sd is lost to rounding where it is
#' under about 0.1% of the prior's, as it may be without noise. The sd of a derivative or a
#' difference, and the correlations along a curve, use a smaller sample of the rows.
#'
#' A simultaneous band is the pointwise one with a larger multiple of the sd: the `level` quantile
#' of the largest standardised deviation over the curve's values, under a normal posterior. It is
#' deterministic, and does not change the state of the random number generator.
#'
#' @param fit A fit from [gp_fit()] or [sobolev_fit()].
#' @param inputs Names of variables of the inputs or the trend; by default all but `by`, or with
#'   `deriv` all continuous ones. The name of a derived input, such as `"log(x)"`, varies that
#'   column alone.
#' @param level Number between 0 and 1.
#' @param deriv 0, 1 or 2: the order of the effect's derivative with respect to its variable. That
#'   is per day for a date, and per second for a time.
#' @param by Name of a factor, or of another variable with at most 30 values. There is one curve for
#'   each of its levels, with every row set to that level. Any random curves of `by` are included.
#' @param simultaneous `TRUE` for bands that each contain their whole curve with probability
#'   `level`.
#' @param reference A level of `by`. Its curve is subtracted from those of the other levels, and the
#'   limits are those of the differences.
#' @return A data frame of `input`, `value`, `fit`, `lwr` and `upr`, with 30 values of each numeric
#'   variable, and the observed values of one that is used as a factor. `value` is text if any
#'   variable is a factor. Several classes or outputs add the column `response`, and `by` adds the
#'   column `by`, with its level.
#' @seealso `type = "terms"` and `average` in [predict.rkhs_gp()]
#' @examples
#' fit <- gp_fit(Ozone ~ Wind + Temp, airquality, family = Gamma("log"))
#' head(gp_effects(fit, "Wind"))
#' plot(fit, "effects")
#'
#' # Where does uptake still rise, and where do the two types differ?
#' fit <- gp_fit(uptake ~ Type + Treatment + s(log(conc), by = Type), CO2)
#' subset(gp_effects(fit, "conc", deriv = 1, simultaneous = TRUE), lwr > 0)
#' head(gp_effects(fit, "conc", by = "Type", reference = "Quebec", simultaneous = TRUE))
#' @export
gp_effects <- function(
  fit,
  inputs = NULL,
  level = 0.95,
  deriv = 0,
  by = NULL,
  simultaneous = FALSE,
  reference = NULL
) {
  fit <- validate_and_migrate_fit(fit, "fit")
  variables <- get_user_variables(fit$data)
  request <- new_effect_request(variables, inputs, level, deriv, by, simultaneous, reference)
  effects <- compute_partial_dependence(fit, variables, request)
  values <- lapply(effects, `[[`, "value")
  if (any(vapply(values, is_categorical_value, NA))) {
    values <- lapply(values, as.character)
  } else if (length(unique(lapply(values, \(x) list(class(x), attr(x, "units"))))) > 1) {
    values <- lapply(values, as.double)
  }
  tables <- Map(effects, values, f = function(effect, value) {
    table <- data.frame(input = effect$input, value = rep(value, ncol(effect$mean)))
    table[c("fit", "lwr", "upr")] <- split_matrix_columns(matrix(
      c(effect$mean, effect$limits),
      ncol = 3
    ))
    table$response <- rep(colnames(effect$mean), each = length(value))
    table$by <- effect$by
    table
  })
  do.call(rbind, unname(tables))
}

# The checked arguments of gp_effects(). `by` is a column of `variables$x`; its `codes` there each
# get a curve, and `reference` is another.
new_effect_request <- function(
  variables,
  inputs = NULL,
  level = 0.95,
  deriv = 0,
  by = NULL,
  simultaneous = FALSE,
  reference = NULL
) {
  deriv <- check_number(deriv, "deriv", 0, 2, whole = TRUE)
  request <- list(
    level = check_number(level, "level", 0, 1, open = TRUE),
    deriv = deriv,
    simultaneous = check_flag(simultaneous, "simultaneous")
  )
  request <- c(request, check_effect_groups(variables, by, reference))
  names <- variables$inputs$names
  is_continuous <- vapply(seq_along(names), \(j) is.null(get_axis_labels(variables, j)), NA)
  names <- setdiff(names[is_continuous | deriv == 0], c(by, list_random_only_names(variables$data)))
  # A derived input varies alone, so the other inputs would not follow `by`.
  derived_names <- if (is.null(by)) setdiff(variables$data$inputs$names, variables$inputs$names)
  if (length(names) == 0) {
    abort("`fit` has no {if (deriv > 0) 'continuous ' else ''}variable that has an effect.")
  }
  inputs <- inputs %||% names
  if (!is.character(inputs) || length(inputs) == 0 || !all(inputs %in% c(names, derived_names))) {
    condition <- if (deriv > 0) {
      "With `deriv`, "
    } else if (length(by)) {
      "With `by`, "
    } else {
      ""
    }
    abort("{condition}`inputs` must be a subset of: {format_list(format_code(names))}.")
  }
  c(request, list(inputs = inputs))
}

check_effect_groups <- function(variables, by, reference) {
  if (is.null(by)) {
    return(if (!is.null(reference)) abort("`reference` needs `by`."))
  }
  names <- variables$inputs$names
  if (!rlang::is_string(by) || !by %in% names) {
    abort("`by` must be one of {format_list(format_code(names), 'or')}, not {describe_value(by)}.")
  }
  j <- match(by, names)
  codes <- sort(unique(variables$x[is_informative_row(variables$data), j]))
  if (is.null(get_axis_labels(variables, j)) && length(codes) > effect_grid_size) {
    abort("`by` must be a factor or have at most {effect_grid_size} values; `{by}` has more.")
  }
  labels <- as.character(decode_coordinate(variables, j, codes))
  is_reference <- labels %in% if (is.atomic(reference)) as.character(reference)
  if (!is.null(reference) && (length(reference) != 1 || !any(is_reference) || all(is_reference))) {
    abort("`reference` must be one of two or more levels of `{by}`: {format_list(labels, 'or')}.")
  }
  list(by = j, codes = codes[!is_reference], reference = codes[is_reference])
}

# The variables that only select a random curve.
list_random_only_names <- function(data) {
  terms <- data$formula_terms
  list_level_names <- \(term) names(term$level_defaults)
  list_other_names <- \(term) setdiff(unlist(lapply(term$inputs, all.vars)), list_level_names(term))
  setdiff(
    unlist(lapply(terms, list_level_names)),
    c(unlist(lapply(terms, list_other_names)), all.vars(data$trend$terms))
  )
}

# For each `input` and level of `by`: the `grid` of coordinates and their `value`, the partial
# dependence `mean` with one column per response, and the interval `limits`.
compute_partial_dependence <- function(fit, own, request) {
  background <- select_background_rows(fit$data, own)
  curve_count <- length(request$inputs) * max(1, length(request$codes))
  stride <- select_mixture_stride(fit, effect_grid_size * curve_count, length(background$index))
  effects <- lapply(request$inputs, function(name) {
    variables <- if (name %in% own$inputs$names) own else get_user_variables(fit$data, TRUE)
    j <- match(name, variables$inputs$names)
    grid <- build_coordinate_grid(variables, j, effect_grid_size)
    axis <- list(input = name, grid = grid, value = decode_coordinate(variables, j, grid))
    lapply(request$codes %||% list(NULL), function(code) {
      stencil <- new_effect_stencil(variables, j, grid, code, request)
      check_effect_derivative(fit, stencil, background, request$deriv)
      curve <- compute_effect_curve(fit, stencil, background, stride, request)
      c(axis, curve, list(by = if (length(code)) decode_coordinate(variables, request$by, code)))
    })
  })
  unlist(effects, recursive = FALSE)
}

effect_grid_size <- 30
