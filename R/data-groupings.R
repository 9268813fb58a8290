# Random effects, from the bar terms of a formula. Each element of `data$groupings` has
#   name, factors   the calls whose values jointly define a level
#   term_label      that of its term in the formula, if it is not a bar
#   labels            the observed levels
#   terms, xlev, contrasts   specify its design matrix, whose column names are `columns`
#   transform       the right factor that makes the columns of the design matrix orthonormal
# Each row has `levels`, one per grouping, and `design`, the concatenated design matrices of all
# groupings. `grouping_reader` extracts the variables from `newdata`.

has_process <- function(data) ncol(data$x) > 0

as_one_sided_formula <- function(expr, env) as.formula(call("~", expr), env)

# As in lme4, g/h expands to g and h:g, and each term before `||` is a separate grouping.
expand_bar_term <- function(term, env) {
  bar <- term$bar
  label <- term$label
  if (length(all.vars(bar[[3]])) == 0) {
    abort("The random effect `{deparse1(bar)}` has no grouping factor.")
  }
  groupings <- lapply(reformulas::findbars(call("(", bar)), function(term) {
    factors <- get_term_variables(terms(as_one_sided_formula(term[[3]], env)))
    list(
      name = paste(vapply(factors, deparse1, ""), collapse = ":"),
      term_label = label,
      factors = lapply(factors, unwrap_factor_call),
      terms = terms(as_one_sided_formula(term[[2]], env))
    )
  })
  groupings[order(lengths(lapply(groupings, `[[`, "factors")))]
}

# factor() merges numbers that agree to 15 digits, and a grouping needs only the values.
unwrap_factor_call <- function(expr) {
  if (is_call_to(expr, c("factor", "as.factor")) && length(expr) == 2) expr[[2]] else expr
}

# Adds the groupings of the formula's `terms` to `data`, before any rows are dropped.
with_groupings <- function(data, terms, variables, formula) {
  bars <- lapply(terms, `[[`, "bar")
  reader <- new_auxiliary_reader(bars, variables, formula, nrow(data$x)) %||%
    abort("The random effect `{deparse1(bars[[1]])}` uses no variable of `data`.")
  names <- reader$variable_names
  variables <- new_frame(find_per_row_variables(
    names,
    variables,
    list(formula, formula),
    nrow(data$x)
  ))
  expand_terms <- \() do.call(c, lapply(terms[!duplicated(bars)], expand_bar_term, reader$env))
  data$groupings <- lapply(expand_terms(), init_grouping_design, variables) |>
    with_error_context("Cannot evaluate the random effects")
  # A level may be numeric in one data set and character in another, so only slope variables and
  # those with units or a time zone keep their types.
  is_slope <- reader$variable_names %in% unlist(lapply(bars, \(bar) all.vars(bar[[2]])))
  has_scale <- vapply(reader$types, \(type) has_units(type) || inherits(type, "POSIXct"), NA)
  reader$types <- reader$types[is_slope | has_scale]
  new_names <- setdiff(names(variables), names(data$frame))
  data$frame[new_names] <- variables[new_names]
  rows <- encode_grouping_rows(data$groupings, variables, reader$env)
  replace(data, c(names(rows), "grouping_reader"), c(rows, list(reader)))
}

init_grouping_design <- function(grouping, variables) {
  env <- environment(grouping$terms)
  grouping$factors <- lapply(grouping$factors, build_predict_call, variables, env)
  variables <- drop_numeric_classes(variables)
  frame <- model.frame(grouping$terms, variables, na.action = na.pass, drop.unused.levels = TRUE)
  grouping$terms <- with_predict_calls(attr(frame, "terms"), variables)
  design <- model.matrix(grouping$terms, frame)
  if (!ncol(design) %in% seq_len(max_effects_per_level)) {
    abort(
      "Each level of `{grouping$name}` must have 1 to {max_effects_per_level} random effects, not ",
      "{ncol(design)}."
    )
  }
  coding <- list(xlev = .getXlevels(grouping$terms, frame), contrasts = attr(design, "contrasts"))
  columns <- list(columns = colnames(design), transform = diag(ncol(design)))
  c(grouping, coding, columns, list(labels = character()))
}

max_effects_per_level <- 20

# Returns the `levels` and `design` of `variables`, and `groupings` with any new labels appended.
encode_grouping_rows <- function(groupings, variables, env) {
  levels <- design <- NULL
  for (k in seq_along(groupings)) {
    grouping <- groupings[[k]]
    with_error_context(
      {
        factors <- lapply(grouping$factors, eval, variables, env)
        frame <- build_matched_frame(grouping$terms, drop_numeric_classes(variables), grouping$xlev)
        grouping_design <- model.matrix(grouping$terms, frame, grouping$contrasts) %*%
          grouping$transform
      },
      "Cannot evaluate the random effects of ",
      format_code(grouping$name)
    )
    keys <- build_level_keys(factors, grouping$name, nrow(variables))
    indices <- match_levels(keys, grouping$labels)
    is_new <- is.na(indices) & !is.na(keys)
    if (any(is_new)) {
      sort_keys <- lapply(factors, \(x) {
        if (inherits(x, "integer64")) bit64::rank.integer64(x) else x
      })
      row_order <- do.call(order, c(sort_keys, method = "radix"))
      groupings[[k]]$labels <- c(grouping$labels, unique(keys[row_order[is_new[row_order]]]))
      indices[is_new] <- match(keys[is_new], groupings[[k]]$labels)
    }
    levels <- cbind(levels, indices, deparse.level = 0)
    design <- cbind(design, unname(grouping_design))
  }
  list(levels = levels, design = design, groupings = groupings)
}

# Joins the labels with a control character, because a label may contain a colon.
build_level_keys <- function(factors, name, n) {
  format_labels <- function(values) {
    if (!is.atomic(values) || !is.null(dim(values)) || length(values) != n) {
      abort("The grouping `{name}` must have one label for each row.")
    }
    if (inherits(values, "integer64")) {
      return(as.character(values))
    }
    unique_values <- values[!is.na(values) & !duplicated(values)]
    format_level_values(unique_values)[match(unclass(values), unclass(unique_values))]
  }
  labels <- lapply(factors, format_labels)
  if (length(labels) == 1) {
    return(labels[[1]])
  }
  replace(do.call(paste, c(labels, sep = "\037")), !do.call(complete.cases, labels), NA)
}

format_level_labels <- function(grouping) make.unique(chartr("\037", ":", grouping$labels))

count_grouping_columns <- function(groupings) lengths(lapply(groupings, `[[`, "columns"))

get_grouping_names <- function(data) vapply(data$groupings, `[[`, "", "name")

# The columns of `design` that belong to grouping k.
get_design_columns <- function(groupings, k) {
  which(rep(seq_along(groupings), count_grouping_columns(groupings)) == k)
}

# After row selection: drops unused levels, and orthonormalises each design matrix, which removes
# the dependence on the location and scale of the slope variables.
finalize_groupings <- function(data) {
  for (k in seq_along(data$groupings)) {
    grouping <- data$groupings[[k]]
    used_levels <- sort(unique(data$levels[, k]))
    design_indices <- get_design_columns(data$groupings, k)
    design <- data$design[, design_indices, drop = FALSE]
    transform <- compute_design_transform(design, grouping, data$rows)
    data$levels[, k] <- match(data$levels[, k], used_levels)
    data$design[, design_indices] <- transform_rows(design, transform)
    data$groupings[[k]][c("labels", "transform")] <- list(grouping$labels[used_levels], transform)
    check_level_count(data, k)
  }
  data
}

compute_design_transform <- function(design, grouping, rows) {
  if (!all(is.finite(design))) {
    abort(
      "A random slope of `{grouping$name}` is not finite in row ",
      "{rows[!is.finite(rowSums(design))][1]}."
    )
  }
  decomposition <- qr(design, tol = 1e-10)
  if (decomposition$rank < ncol(design)) {
    abort(
      "The random effect `{grouping$columns[decomposition$pivot[ncol(design)]]}` of ",
      "`{grouping$name}` is 0, or collinear with the others."
    )
  }
  r_factor <- qr.R(decomposition)
  backsolve(r_factor * sign(diag(r_factor)), diag(sqrt(nrow(design)), ncol(design)))
}

# `x %*% transform`. BLAS may round equal rows differently, which would prevent merging replicates.
transform_rows <- function(x, transform) {
  Reduce(`+`, lapply(seq_len(ncol(x)), \(j) outer(x[, j], transform[j, ])))
}

check_level_count <- function(data, k) {
  grouping <- data$groupings[[k]]
  level_count <- length(grouping$labels)
  if (level_count < 2) {
    abort("The grouping `{grouping$name}` needs at least two levels.")
  }
  is_confounded_with_noise <- is.null(c(data$family, data$noise_var, data$weights)) &&
    level_count == length(data$y) &&
    grouping$columns[1] == "(Intercept)"
  if (is_confounded_with_noise) {
    abort(
      "Each level of `{grouping$name}` has one row, so its effects are confounded with the noise. ",
      "Remove the term, or specify `noise_var`."
    )
  }
}

encode_newdata_groupings <- function(data, newdata, m) {
  reader <- data$grouping_reader
  variables <- read_newdata_variables(reader, newdata, ", which a random effect uses")
  variables <- lapply(variables[reader$variable_names], as_standard_column)
  if (any(vapply(variables, NROW, 0L) != m)) {
    abort("The columns of `newdata` differ in length.")
  }
  rows <- encode_grouping_rows(data$groupings, new_frame(variables), reader$env)
  for (index in which(rowSums(is.infinite(rows$design)) > 0)) {
    abort("A random slope is not finite in row {index} of `newdata`.")
  }
  rows
}

has_random_slope_on_input <- function(data) {
  slope_names <- unlist(lapply(data$groupings, \(grouping) all.vars(grouping$terms)))
  any(slope_names %in% unlist(lapply(data$reader$inputs, all.vars)))
}
