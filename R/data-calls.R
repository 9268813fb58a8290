# Rewrites the calls in a formula so that a row's value does not depend on the other rows of
# `newdata`. makepredictcall() does so only for functions with a method, such as poly().
# Saved fits refer to restore_integer() and evaluate_with_training_rows() by name.

with_predict_calls <- function(terms, variables) {
  calls <- get_term_variables(terms, "predvars")
  calls <- lapply(calls, build_predict_call, variables, environment(terms))
  `attr<-`(terms, "predvars", as.call(c(quote(list), calls)))
}

# `variables` has the training values of the per-row variables.
build_predict_call <- function(call, variables, env) {
  variables <- as.list(variables)[intersect(all.vars(call), names(variables))]
  if (!is.call(call) || length(variables) == 0 || !all(vapply(variables, is.atomic, NA))) {
    return(call)
  }
  value <- try_evaluate(call, variables, env)
  if (!is.atomic(value) || NROW(value) != NROW(variables[[1]]) || NROW(value) < 2) {
    return(call)
  }
  inlined <- substitute_training_summaries(call, variables, env)
  is_row_wise <- is_row_wise_call(inlined, variables, env, value)
  if (is_row_wise) {
    call <- inlined
  }
  is_labelled <- is_categorical_value(value)
  cast_call <- if (is_labelled) insert_integer_casts(call, variables) else call
  if (is_row_wise) {
    return(cast_call)
  }
  training <- list(call = cast_call, label = deparse1(call), variables = variables, value = value)
  symbols <- lapply(names(variables), as.name)
  build_internal_call("evaluate_with_training_rows", c(list(training), symbols))
}

# Labels depend on the storage mode: as.character() writes 1e5 and 100000L differently.
insert_integer_casts <- function(call, variables) {
  integer_names <- names(Filter(\(x) is.integer(x) && !is.object(x), variables))
  casts <- lapply(setNames(nm = integer_names), \(name) {
    build_internal_call("restore_integer", list(as.name(name)))
  })
  do.call(substitute, list(call, casts))
}

build_internal_call <- function(name, arguments) {
  as.call(c(call(":::", quote(rkhs), as.name(name)), arguments))
}

try_evaluate <- function(call, variables, env) {
  tryCatch(suppressWarnings(eval(call, variables, env)), error = function(e) {
    if (is_time_limit_error(e)) stop(e)
  })
}

# Replaces each summary of the `variables`, such as mean(x), by its training value.
substitute_training_summaries <- function(call, variables, env) {
  for (i in seq_along(call)[-1]) {
    is_candidate <- is.call(call[[i]]) &&
      !identical(call[[i]][[1]], quote(`function`)) &&
      any(all.vars(call[[i]]) %in% names(variables))
    if (is_candidate) {
      value <- try_evaluate(call[[i]], variables, env)
      is_summary <- length(value) > 0 && is.atomic(value) && NROW(value) != NROW(variables[[1]])
      call[[i]] <- if (is_summary) {
        value
      } else {
        substitute_training_summaries(call[[i]], variables, env)
      }
    }
  }
  call
}

# Whether `call` reproduces `value` on single rows, including the extreme ones.
is_row_wise_call <- function(call, variables, env, value) {
  extremes <- if (is.numeric(unclass(value)) && NCOL(value) == 1) {
    c(which.min(unclass(value)), which.max(unclass(value)))
  }
  for (index in unique(c(1, NROW(value), extremes))) {
    row_value <- try_evaluate(call, lapply(variables, slice_rows, index), env)
    if (!has_equal_values(row_value, slice_rows(value, index))) {
      return(FALSE)
    }
  }
  TRUE
}

slice_rows <- function(x, rows) if (is.null(dim(x))) x[rows] else x[rows, , drop = FALSE]

has_equal_values <- function(a, b) {
  strip <- \(x) if (is.factor(x)) as.character(x) else as.vector(unclass(x))
  isTRUE(all.equal(strip(a), strip(b), tolerance = 1e-10))
}

restore_integer <- function(x) {
  is_whole <- is.double(x) && all(x == round(x) & abs(x) < 2^31, na.rm = TRUE)
  if (is_whole) `storage.mode<-`(x, "integer") else x
}

# Evaluates a call such as cut(x, 3) on the new rows `...` together with the training rows. The
# result is comparable with the fit only if the training rows keep their values.
evaluate_with_training_rows <- function(training, ...) {
  new <- setNames(list(...), names(training$variables))
  if (all(mapply(has_equal_values, new, training$variables))) {
    return(training$value)
  }
  combined <- Map(\(a, b) if (is.matrix(b)) rbind(a, b) else c(a, b), new, training$variables)
  value <- eval(training$call, combined, parent.frame())
  new_rows <- seq_len(NROW(new[[1]]))
  training_rows <- length(new_rows) + seq_len(NROW(training$value))
  if (!has_equal_values(slice_rows(value, training_rows), training$value)) {
    abort(
      "`{training$label}` depends on all rows, and `newdata` changes its values in the training ",
      "rows. Give it fixed parameters, such as breaks, or compute it as a column of `data`."
    )
  }
  slice_rows(value, new_rows)
}
