# The variables of a `noise_var` formula, for training rows and new rows.

# `data` with the `noise_x` that `formula` names among its inputs or else the `variables`, their
# `noise_inputs`, and the `noise_reader` for new rows.
with_noise_inputs <- function(data, formula, variables = NULL) {
  if (length(formula) != 2) {
    abort("`noise_var` must be a one-sided formula, such as `~x`.")
  }
  if (identical(formula[[2]], quote(.))) {
    return(c(data, list(noise_x = data$x, noise_inputs = data$inputs)))
  }
  inputs <- build_input_frame(data$inputs, data$x)
  available <- if (is.null(data$reader)) inputs else variables
  if (is.null(data$reader)) {
    check_formula_uses_inputs(formula, data, "noise_var")
  }
  frame <- with_error_context(
    {
      terms <- terms(formula, data = inputs)
      reject_special_terms(terms, "noise_var")
      model.frame(terms, available, na.action = na.pass)
    },
    "Cannot evaluate `noise_var`"
  )
  used_indices <- which(rowSums(cbind(attr(terms, "factors"))) > 0)
  if (length(used_indices) == 0) {
    return(data)
  }
  if (nrow(frame) != nrow(data$x)) {
    abort("The variables of `noise_var` must have one value per row.")
  }
  calls <- setNames(get_term_variables(attr(frame, "terms"), "predvars"), names(frame))
  encoded <- read_inputs(as_column_list(frame[used_indices], "noise_var"), "noise_var")
  reader <- new_auxiliary_reader(calls[used_indices], available, formula, nrow(frame))
  c(data, list(noise_x = encoded$x, noise_inputs = encoded$inputs, noise_reader = reader))
}

encode_noise_inputs <- function(data, rows) {
  inputs <- data$noise_inputs
  variables <- build_input_frame(data$inputs, rows$x, rows$extras)
  if (!all(inputs$names %in% data$inputs$names)) {
    newdata <- rows$newdata %||% variables
    variables <- evaluate_auxiliary_reader(data$noise_reader, newdata, "noise_var")
  }
  x <- match_inputs(variables[inputs$names], "newdata", inputs)
  check_finite_inputs(x, "newdata", inputs, allow_na = TRUE)
  warn_about_new_levels(x, inputs, except = data$inputs$names)
  x
}
