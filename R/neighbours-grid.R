# The structure of a fit on the reference grid of emmeans: its terms, its design matrix and the
# linear functions that the data do not determine.

# The inverse of replace_calls_with_input_names().
replace_input_names_with_calls <- function(calls, reader) {
  lapply(calls, \(call) do.call(substitute, list(call, as.list(reader$inputs))))
}

# emmeans keeps all values of a variable that a call converts to a factor, adds the offset() terms
# itself, and tests only the interactions that the terms contain.
build_reference_grid_terms <- function(fit, mode) {
  data <- fit$data
  reader <- data$reader
  get_factor_calls <- function(terms, indices = TRUE) {
    is_factor <- attr(terms, "dataClasses") %in% c("factor", "ordered")
    get_term_variables(terms, "predvars")[indices][is_factor[indices]]
  }
  trend_calls <- c(
    get_factor_calls(data$trend$terms),
    get_term_variables(data$trend$terms, "predvars")[attr(data$trend$terms, "offset")]
  )
  variable_sets <- c(find_process_variable_sets(fit, mode), find_trend_variable_sets(data))
  calls <- c(
    lapply(get_grid_variables(data), as.name),
    get_factor_calls(
      reader$terms,
      reader$positions[!names(reader$inputs) %in% get_random_curve_inputs(data)]
    ),
    replace_input_names_with_calls(trend_calls, reader),
    lapply(Filter(length, variable_sets), \(names) {
      Reduce(\(a, b) call(":", a, b), lapply(names, as.name))
    })
  )
  terms(as_one_sided_formula(add_terms(unique(calls)) %||% 1, reader$env %||% globalenv()))
}

# The levels of random curves are not on the grid, as those of random effects are not.
get_grid_variables <- function(data) {
  random_names <- unlist(lapply(data$formula_terms, \(term) names(term$level_defaults)))
  fixed_inputs <- data$reader$inputs[!names(data$reader$inputs) %in% get_random_curve_inputs(data)]
  fixed_names <- c(
    names(data$extras),
    all.vars(data$trend$terms),
    unlist(lapply(fixed_inputs, all.vars))
  )
  setdiff(data$reader$variable_names %||% data$inputs$names, setdiff(random_names, fixed_names))
}

get_random_curve_inputs <- function(data) unlist(lapply(data$formula_terms, `[[`, "levels"))

# The variables of each term of the trend.
find_trend_variable_sets <- function(data) {
  terms <- data$trend$terms
  calls <- replace_input_names_with_calls(get_term_variables(terms), data$reader)
  lapply(seq_along(attr(terms, "term.labels")), function(j) {
    names <- unlist(lapply(calls[attr(terms, "factors")[, j] > 0], all.vars))
    intersect(get_grid_variables(data), names)
  })
}

# The variables of each additive term of the processes. Probabilities are not additive in any.
find_process_variable_sets <- function(fit, mode) {
  data <- fit$data
  if (uses_class_probabilities(fit, mode)) {
    return(list(get_grid_variables(data)))
  }
  calls <- data$reader$inputs
  get_variables <- function(columns) {
    if (is.null(data$reader)) {
      return(intersect(data$inputs$names, columns))
    }
    # A column that has no input's name belongs to one of the matrix inputs.
    is_matrix <- !names(calls) %in% data$inputs$names
    is_used <- names(calls) %in% columns | (is_matrix & !all(columns %in% names(calls)))
    intersect(get_grid_variables(data), unlist(lapply(calls[is_used], all.vars)))
  }
  find_predictor_sets <- function(predictor) {
    inputs <- predictor$data$inputs
    reduce_kernel(
      predictor$kernel,
      \(leaf) list(get_variables(inputs$names[get_leaf_columns(leaf, inputs)])),
      \(sets, weights) do.call(c, sets),
      \(a, b) Map(union, rep(a, each = length(b)), rep(b, length(a)))
    )
  }
  if (has_process(data)) {
    unique(do.call(c, unname(lapply(get_location_predictors(fit), find_predictor_sets))))
  }
}

# A matrix `x` of full rank that spans the model's values on `grid`, and a function to `solve` for
# their coefficients. emmeans takes the degrees of freedom of joint tests from that rank, and needs
# separate columns for each additive term to average over `nuisance` factors.
build_grid_design <- function(grid, variable_sets, trend_basis) {
  build_indicators <- function(names) {
    codes <- lapply(as_column_list(grid[names], "grid"), \(column) match(column, column))
    keys <- do.call(paste, c(list(character(nrow(grid))), unname(codes)))
    1 * outer(keys, unique(keys), `==`)
  }
  blocks <- lapply(variable_sets, build_indicators)
  # A term that separates all rows spans everything, which saves a cubic factorisation.
  if (any(vapply(blocks, ncol, 0L) == nrow(grid)) || anyNA(trend_basis)) {
    return(list(x = diag(nrow(grid)), solve = identity))
  }
  # emmeans applies absolute tolerances to `x`, so the trend's columns are standardised.
  centred <- sweep(trend_basis, 2, trend_basis[1, ])
  scaled <- sweep(centred, 2, pmax(apply(abs(centred), 2, max), .Machine$double.xmin), `/`)
  x <- unname(do.call(cbind, c(list(rep(1, nrow(grid))), blocks, list(scaled))))
  decomposition <- qr(x, tol = 1e-10)
  independent <- decomposition$pivot[seq_len(decomposition$rank)]
  list(x = x[, independent, drop = FALSE], solve = \(values) {
    qr.coef(decomposition, values)[independent, , drop = FALSE]
  })
}

# The same for `count` outputs, one after another.
repeat_design <- function(design, count) {
  list(x = kronecker(diag(count), design$x), solve = \(values) {
    matrix(design$solve(matrix(values, nrow(design$x))), ncol(design$x) * count)
  })
}

# The same for the probabilities of `class_count` classes. The first coefficient is the constant
# total of each row, and the others are the probabilities of all classes but the first. So a
# contrast of totals has no coefficients, and is not tested.
build_simplex_design <- function(row_count, class_count) {
  is_first <- seq_len(row_count * class_count) <= row_count
  list(
    x = cbind(
      is_first,
      kronecker(rbind(-1, diag(class_count - 1)), diag(row_count)),
      deparse.level = 0
    ),
    solve = function(values) {
      values <- as.matrix(values)
      rbind(colSums(values) / row_count, values[!is_first, , drop = FALSE])
    }
  )
}

# Columns that span the changes of the values on the grid, one output after another, that aliased
# trend coefficients can make without changing the fit.
find_nonestimable_directions <- function(fit, grid_basis, output_count, is_nonlinear) {
  aliased <- find_aliased_directions(fit)
  if (ncol(aliased) == 0) {
    return(aliased)
  }
  basis <- kronecker(diag(nrow(aliased) / ncol(grid_basis)), grid_basis)
  directions <- basis %*% aliased
  rounding_error <- aliasing_tolerance * abs(basis) %*% abs(aliased)
  directions[is.na(directions) | abs(directions) <= rounding_error] <- 0
  if (is_nonlinear) {
    is_affected <- rowSums(matrix(directions != 0, nrow(grid_basis))) > 0
    changes <- rbind(-1, diag(output_count - 1))
    directions <- kronecker(changes, diag(nrow(grid_basis))[, is_affected, drop = FALSE])
  }
  directions[, colSums(directions != 0) > 0, drop = FALSE]
}

orthonormalize <- function(x) {
  decomposition <- qr(x)
  qr.Q(decomposition)[, seq_len(decomposition$rank), drop = FALSE]
}
