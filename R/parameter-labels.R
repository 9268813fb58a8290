# Parameter names and labels, for coef() and print().

# For each node of the kernel, in the order of `owner` in kernel-program.R: its `kernel` and its
# `path` (the index of its term, of its factor within that term, and so on).
list_kernel_nodes <- function(kernel, path = integer()) {
  terms <- if (is_composite(kernel)) kernel$terms
  descendants <- lapply(seq_along(terms), \(i) {
    list_kernel_nodes(terms[[i]], c(path, i[length(terms) > 1]))
  })
  c(list(list(kernel = kernel, path = path)), unlist(descendants, recursive = FALSE))
}

# Names such as "lengthscale" and "lengthscale[age]". With several parts, "2.period" belongs to the
# second term, as does "weight[2]"; if two of its factors have the name, it is "2.1.period".
make_parameter_names <- function(kernel, parameters, input_names) {
  owner <- parameters$owner
  if (length(owner) == 0) {
    return(character())
  }
  is_weight <- parameters$field == "weights"
  field <- replace(parameters$field, is_weight, "weight")
  key <- paste(owner, field)
  first_input <- input_names[vapply(parameters$columns, \(columns) c(columns, 0)[1], 0)[!is_weight]]
  index <- replace(index_within_owner(owner), !is_weight, first_input)
  is_per_level <- parameters$kind %in% c("sd", "loading")
  index[is_per_level] <- index_within_owner(key)[is_per_level]
  names <- ifelse(is_weight | key %in% key[duplicated(key)], paste0(field, "[", index, "]"), field)

  paths <- lapply(list_kernel_nodes(kernel), `[[`, "path")[owner]
  if (length(unique(owner[!is_weight])) == 1) {
    paths[!is_weight] <- list(integer())
  }
  term_key <- paste(vapply(paths, `[`, 0L, 1), field)
  is_ambiguous <- term_key %in% term_key[duplicated(term_key) & !duplicated(key)]
  paths[!is_ambiguous] <- lapply(paths[!is_ambiguous], utils::head, 1)
  unlist(Map(\(path, name) paste(c(path, name), collapse = "."), paths, names), use.names = FALSE)
}

index_within_owner <- function(owner) seq_along(owner) - match(owner, owner) + 1

make_theta_names <- function(table, setup) {
  if (!is.null(table$tables)) {
    names <- Map(make_theta_names, table$tables, list(setup, setup$dispersion_setup))
    return(join_names(setNames(names, c("", "noise"))))
  }
  parameters <- setup$model$kernel$parameters
  names <- list(
    kernel = make_parameter_names(setup$kernel, parameters, setup$data$inputs$names)[table$free],
    noise_ratio = make_noise_names(setup$coding$groups),
    effects = make_random_effect_names(setup$data$groupings),
    dispersion = names(setup$family_parameters$unit),
    variance = "variance"
  )
  unlist(names[unique(table$block)], use.names = FALSE)[table$row]
}

# For each of tabulate_parameters(): its `term`, `parameter`, `input` and `unit`.
build_parameter_labels <- function(predictor) {
  parameters <- predictor$posterior$kernel$parameters
  owners <- list_kernel_nodes(predictor$kernel %||% predictor$spec$kernel)
  inputs <- predictor$data$inputs
  names <- make_parameter_names(predictor$kernel, parameters, inputs$names)
  terms <- select_kernel_terms(predictor$data$formula_terms)

  kernel_labels <- vapply(predictor$estimate$free, FUN.VALUE = character(4), function(i) {
    owner <- owners[[parameters$owner[i]]]
    kind <- parameter_kinds[[parameters$kind[i]]]
    if (is_sum(owner$kernel)) {
      term_index <- index_within_owner(parameters$owner)[i]
      term <- format_term_label(owner$kernel$terms[[term_index]], c(owner$path, term_index))
      unit <- if (length(terms)) paste("times", signif(predictor$variance, 4)) else "variances"
      return(c(term, "weight", "", if (parameters$shared[i]) "share of variance" else unit))
    }
    columns <- if (kind$per_input) parameters$columns[[i]]
    units <- unique(vapply(columns[kind$is_length], get_input_unit, "", inputs = inputs))
    name <- sub("^[0-9.]+", "", names[i])
    c(
      format_term_label(owner$kernel, owner$path),
      if (kind$per_input) parameters$field[i] else name,
      toString(format_list(inputs$names[columns], max_items = 3)),
      kind$unit %||% toString(utils::head(units, 3))
    )
  })
  if (length(terms)) {
    term_index <- find_parameter_terms(predictor$kernel, parameters)[predictor$estimate$free]
    kernel_labels[1, ] <- vapply(terms, `[[`, "", "label")[term_index]
  }
  likelihood_names <- utils::tail(
    names(tabulate_parameters(predictor)$value),
    if (ncol(kernel_labels)) -ncol(kernel_labels) else Inf
  )
  labels <- cbind(
    kernel_labels,
    vapply(likelihood_names, FUN.VALUE = character(4), function(name) {
      c("", name, "", get_likelihood_parameter_unit(predictor, name))
    })
  )
  array(t(labels), rev(dim(labels)), list(NULL, c("term", "parameter", "input", "unit")))
}

get_likelihood_parameter_unit <- function(predictor, name) {
  powers <- get_response_family(predictor$data)$powers
  unit <- if (any(powers != 0)) predictor$data$response else "link"
  if (name %in% make_random_effect_names(predictor$data$groupings)) {
    return("")
  }
  dispersion_index <- match(name, predictor$estimate$dispersion)
  if (is.na(dispersion_index)) {
    paste(unit, "squared")
  } else if (isTRUE(powers[dispersion_index] == 1)) {
    unit
  } else {
    ""
  }
}

format_term_label <- function(kernel, path) {
  trimws(paste(paste(path, collapse = "."), kernel$family))
}

get_input_unit <- function(j, inputs) {
  if (j %in% inputs$sphere$columns) {
    return("km")
  }
  type <- inputs$types[[j]] %||% numeric()
  switch(
    get_value_kind(type),
    Date = "days",
    POSIXct = "seconds",
    difftime = units(type),
    factor = "changes of level",
    paste("units of", inputs$names[j])
  )
}

# For each of the program's `parameters`, the index of its term in the kernel's outermost sum.
find_parameter_terms <- function(kernel, parameters) {
  paths <- lapply(list_kernel_nodes(kernel), `[[`, "path")[parameters$owner]
  is_outer_weight <- parameters$owner == 1 & parameters$field == "weights"
  has_terms <- length(list_sum_terms(kernel)) > 1
  terms <- vapply(paths, \(path) if (has_terms) path[1] else 1L, 0L)
  replace(terms, is_outer_weight, seq_len(sum(is_outer_weight)))
}
