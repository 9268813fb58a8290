# The formula interface: builds observations from a formula and `data`, and rows from `newdata`.
#
# A `reader` holds the `formula`, its `terms` and `env`, the calls that compute the `response` and
# the `inputs`, the `positions` of the inputs in the model frame, the `variable_names` that
# `newdata` must have, and a zero-length prototype of each as `types`.

# Evaluates the caller's arguments `names` in `data`, as lm() evaluates `weights`. The element
# `calls` has the expressions of those that new rows also need.
evaluate_arguments_in_data <- function(names, data) {
  if (!is.null(data) && !is.list(data) && !is.environment(data) && !is.matrix(data)) {
    abort("`data` must be a data frame, not {describe_value(data)}.")
  }
  frame <- parent.frame()
  if (is.matrix(data)) {
    data <- as.data.frame(data)
  }
  calls <- lapply(setNames(nm = names), \(name) eval(call("substitute", as.name(name)), frame))
  values <- Map(names, calls, f = function(name, expr) {
    with_error_context(
      # A formula object inlined in the call may be a quosure, which only the caller can evaluate.
      if (!inherits(expr, "formula") && any(all.vars(expr) %in% names(data))) {
        eval(expr, data, environment(frame$formula))
      } else {
        frame[[name]]
      },
      "Cannot evaluate ",
      format_code(name)
    )
  })
  c(values, list(calls = calls[names %in% names(argument_reader_fields)]))
}

read_formula_data <- function(formula, data, trend, per_row, na.action) {
  trend <- check_trend(trend)
  crs <- get_crs(data, c(list(formula, trend), per_row$calls))
  data <- as_model_variables(data, crs)
  formula <- with_exact_factors(formula)
  model <- parse_model_formula(formula, data)
  env <- environment(formula)
  # The caller may not have attached the package.
  if ("lonlat" %in% all.names(add_terms(model$inputs)) && !exists("lonlat", env)) {
    env <- environment(formula) <- environment(model$formula) <- list2env(
      list(lonlat = lonlat),
      parent = env
    )
  }
  # The frame omits the variables that the formula only removes, as in `y ~ . - id`: they may be
  # incomplete, or absent from `newdata`.
  frame_formula <- as.formula(
    call("~", formula[[2]], add_terms(c(model$inputs, model$offsets)) %||% 1),
    env
  )
  frame <- with_error_context(
    model.frame(frame_formula, data, na.action = na.pass),
    "Cannot evaluate `formula`"
  )
  reader <- new_reader(model$formula, attr(frame, "terms"), names(data))
  find_variables <- function(names) {
    find_per_row_variables(names, data, list(formula, trend), nrow(frame))
  }
  attr(frame, "terms") <- reader$terms
  columns <- as_column_list(frame[reader$positions], "data")
  model_data <- if (length(columns)) {
    read_inputs(frame[reader$positions], "data")
  } else {
    new_empty_inputs(nrow(frame))
  }
  reader$crs <- crs
  reader <- with_reader_calls(reader, find_variables(all.vars(reader$terms)))

  if (length(model$linear)) {
    trend <- as_one_sided_formula(add_terms(c(trend[[2]], model$linear)), env)
  }
  if (!model$has_intercept) {
    trend[[2]] <- if (is_constant_formula(trend)) 0 else call("-", trend[[2]], 1)
  }
  trend <- build_trend_formula(trend, frame, reader, names(data))
  extras <- find_variables(setdiff(all.vars(trend), model_data$inputs$names))
  required_variables <- c(find_variables(unlist(lapply(reader$inputs, all.vars))), extras)
  reader$variable_names <- as.character(unique(names(required_variables)))
  reader$types <- lapply(required_variables[reader$variable_names], get_variable_prototype)
  covariates <- if (!is_constant_formula(trend)) {
    variables <- new_frame(c(setNames(columns, model_data$inputs$names), extras), n = nrow(frame))
    build_trend_frame(trend, variables, names(extras))
  }
  for (name in setdiff(names(covariates), names(frame))) {
    frame[[name]] <- covariates[[name]]
  }

  model_data[c("frame", "reader", "response", "arg", "row_names")] <- list(
    frame,
    reader,
    names(frame)[1],
    "data",
    attr(frame, "row.names")
  )
  model_data$extras <- if (length(extras)) new_frame(extras)
  for (name in names(per_row$calls)) {
    if (is.numeric(per_row[[name]])) {
      model_data[[argument_reader_fields[[name]]]] <- new_auxiliary_reader(
        unname(per_row$calls[name]),
        data,
        formula,
        nrow(frame)
      )
    }
  }
  model_data$source_variables <- collect_source_variables(model_data, find_variables)
  model_data$formula_terms <- if (model$is_additive) model$terms
  random_terms <- Filter(\(term) !is.null(term$bar), model$terms)
  if (length(random_terms)) {
    model_data <- with_groupings(model_data, random_terms, data, formula)
  }
  model_data <- build_observations(model_data, frame[[1]], per_row, na.action, data)
  if (!is.null(covariates)) {
    model_data$frame[] <- lapply(model_data$frame, drop_empty_factor_levels)
    covariates <- structure(model_data$frame[names(covariates)], terms = attr(covariates, "terms"))
  }
  with_trend(model_data, trend, covariates)
}

# The fields of the observations that hold a reader for the expression of each per-row argument.
argument_reader_fields <- c(
  offset = "given_offset_reader",
  weights = "given_weights_reader",
  noise_var = "given_noise_reader",
  deriv = "given_deriv_reader"
)

# Converts a matrix and the columns that model.frame() does not accept.
as_model_variables <- function(data, crs = NULL) {
  if (is.matrix(data)) {
    return(as.data.frame(data))
  }
  for (j in if (is.list(data)) {
    which(vapply(data, inherits, NA, c("POSIXlt", "integer64", "units")))
  }) {
    data[[j]] <- as_standard_column(data[[j]])
  }
  if (is.list(data)) convert_geometry_columns(data, crs) else data
}

new_reader <- function(formula, terms, data_names) {
  code <- call("+", formula, attr(terms, "variables"))
  env <- build_code_environment(code, environment(formula), data_names)
  environment(formula) <- environment(terms) <- env
  calls <- get_term_variables(terms, "predvars")
  positions <- setdiff(seq_along(calls)[-1], attr(terms, "offset"))
  list(
    formula = formula,
    terms = terms,
    env = env,
    response = calls[[1]],
    inputs = setNames(calls[positions], names(attr(terms, "dataClasses"))[positions]),
    positions = positions
  )
}

# Adapts the reader's calls to new rows, given the training values of the `variables`.
with_reader_calls <- function(reader, variables) {
  reader$inputs <- lapply(reader$inputs, build_predict_call, variables, reader$env)
  response_variables <- variables[intersect(all.vars(reader$response), names(variables))]
  reader$response <- build_predict_call(reader$response, variables, reader$env)
  reader$response_types <- lapply(Filter(has_units, response_variables), get_variable_prototype)
  reader
}

# The variables among `names` with one value per row, from `data` or else from the environments of
# `formulas`.
find_per_row_variables <- function(names, data, formulas, n) {
  find_variable <- function(name) {
    if (name %in% names(data)) {
      return(data[[name]])
    }
    value <- get0(name, environment(formulas[[1]])) %||% get0(name, environment(formulas[[2]]))
    if (n > 1 && NROW(value) == n && !is.function(value)) as_standard_column(value)
  }
  variables <- lapply(setNames(nm = as.character(names)), find_variable)
  variables[!vapply(variables, is.null, NA)]
}

# A reader for `calls` that only some queries evaluate; NULL if they use no per-row variable.
new_auxiliary_reader <- function(calls, data, formula, n) {
  names <- unique(unlist(lapply(calls, all.vars)))
  required_variables <- find_per_row_variables(names, data, list(formula, formula), n)
  if (length(required_variables)) {
    env <- build_code_environment(add_terms(calls), environment(formula), names(required_variables))
    list(
      inputs = lapply(calls, \(call) {
        if (is_bar(call)) call else build_predict_call(call, required_variables, env)
      }),
      env = env,
      variable_names = names(required_variables),
      crs = attr(data, "geometry_formats"),
      types = lapply(required_variables, get_variable_prototype)
    )
  }
}

evaluate_auxiliary_reader <- function(reader, newdata, arg) {
  variables <- read_newdata_variables(reader, newdata, paste(", which", format_code(arg), "uses"))
  columns <- with_error_context(
    lapply(reader$inputs, eval, variables, reader$env),
    "Cannot evaluate `newdata`"
  )
  as_column_list(columns, "newdata")
}

# The offset of `m` new rows: `offset_values`, else the fit's `offset` expression evaluated in
# `newdata`, else the training offset if it is constant. Else it is NULL, unless `is_required`.
resolve_newdata_offset <- function(data, newdata, offset_values, m, is_required = FALSE) {
  if (is.null(offset_values) && !is.null(data$given_offset_reader)) {
    offset_values <- evaluate_auxiliary_reader(data$given_offset_reader, newdata, "offset")[[1]]
  }
  if (is.null(offset_values) && is_required && is_nonconstant(data$offset)) {
    abort("The fit's `offset` varies by row, so give `offset` for the new rows.")
  }
  check_offset(
    offset_values %||% if (!is_nonconstant(data$offset)) data$offset[1],
    m,
    finite = TRUE
  )
}

# Rewrites `trend` in the input names and appends the formula's offsets (terms with coefficient 1).
build_trend_formula <- function(trend, frame, reader, data_names) {
  variables <- get_term_variables(reader$terms)
  offsets <- variables[attr(reader$terms, "offset")]
  if (is_constant_formula(trend) && length(offsets) == 0) {
    return(trend)
  }
  env <- build_code_environment(trend, environment(trend), data_names)
  if (length(offsets)) {
    trend[[2]] <- add_terms(c(trend[[2]], offsets))
    offset_variables <- collect_captured_variables(all.names(add_terms(offsets)), reader$env)
    env <- list2env(offset_variables, parent = env)
  }
  scalar_inputs <- reader$positions[vapply(frame[reader$positions], NCOL, 0L) == 1]
  `environment<-`(replace_calls_with_input_names(trend, variables[scalar_inputs]), env)
}

# Replaces each input's expression, such as log(x), by the name of its column.
replace_calls_with_input_names <- function(expr, inputs) {
  if (!is.call(expr)) {
    return(expr)
  }
  if (any(vapply(inputs, identical, NA, expr))) {
    return(as.name(deparse1(expr)))
  }
  for (i in seq_along(expr)[-1]) {
    if (is.call(expr[[i]])) expr[[i]] <- replace_calls_with_input_names(expr[[i]], inputs)
  }
  expr
}

drop_empty_factor_levels <- function(column) {
  if (is.factor(column) && !all(tabulate(column, nlevels(column)) > 0)) {
    return(column[, drop = TRUE])
  }
  column
}

# Returns the inputs `x`, the trend variables `extras` and the `row_names` of `newdata`.
read_newdata_rows <- function(data, newdata) {
  reader <- data$reader
  row_names <- if (is.data.frame(newdata)) attr(newdata, "row.names") else rownames(newdata)
  trend_variables <- all.vars(data$trend$terms)
  if (is.null(reader)) {
    return(list(
      x = match_inputs(newdata, "newdata", data$inputs, trend_variables),
      row_names = row_names
    ))
  }
  variables <- read_newdata_variables(reader, newdata)
  columns <- with_error_context(
    lapply(reader$inputs, eval, variables, reader$env),
    "Cannot evaluate `newdata`"
  )
  x <- if (has_process(data)) {
    match_inputs(columns, "newdata", data$inputs, trend_variables)
  } else {
    new_empty_inputs(max(length(row_names), vapply(variables, NROW, 0L)))$x
  }
  rows <- list(x = x, row_names = row_names)
  if (!is.null(data$extras)) {
    rows$extras <- new_frame(variables[names(data$extras)])
    if (any(vapply(rows$extras, NROW, 0L) != nrow(rows$x))) {
      abort("The columns of `newdata` differ in length.")
    }
  }
  rows
}

# The variables of `newdata`, each cast to its type in the training data.
read_newdata_variables <- function(reader, newdata, message_suffix = NULL) {
  newdata <- match_geometry_columns(newdata, reader)
  if (!is.list(newdata) || inherits(newdata, "POSIXlt")) {
    newdata <- as_column_list(newdata, "newdata")
    if (is.null(names(newdata)) && length(newdata) == length(reader$variable_names)) {
      names(newdata) <- reader$variable_names
    }
  }
  missing_names <- reader$variable_names[!reader$variable_names %in% names(newdata)]
  if (length(missing_names)) {
    abort("`newdata` lacks the column {format_list(format_code(missing_names))}{message_suffix}.")
  }
  variables <- unclass(convert_geometry_columns(newdata, reader$crs))
  for (name in names(reader$types)) {
    variables[[name]] <- cast_to_prototype(variables[[name]], reader$types[[name]], name, "newdata")
  }
  variables
}
