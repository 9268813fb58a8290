# Transformations of a kernel before and after fitting.

# The name of the parameter that locates a leaf's inputs, `domain` or `anchor`, if it has one.
get_domain_field <- function(leaf) names(which(get_kernel_family(leaf)$parameters == "domain"))

# Sets each unset `domain` or `anchor` to the family's default for the points `x`.
set_default_domains <- function(kernel, x, inputs) {
  map_leaves(kernel, function(leaf) {
    for (name in get_domain_field(leaf)) {
      get_default <- \(j) get_kernel_family(leaf)$default_domain(get_input_column(x, j))
      leaf[[name]] <- leaf[[name]] %||%
        t(vapply(get_leaf_columns(leaf, inputs), get_default, numeric(2)))
    }
    leaf
  })
}

# Copies the variables that custom kernel functions reference, so later assignments have no effect.
make_kernel_self_contained <- function(kernel) {
  map_leaves(kernel, function(leaf) {
    if (!get_kernel_family(leaf)$compiled) {
      leaf$fun <- make_self_contained(leaf$fun, fallback_variables = leaf$spare)
      leaf$spare <- NULL
    }
    leaf
  })
}

# Resolves `dims` and named scales to column indices, so the kernel is usable without the data.
resolve_kernel_inputs <- function(kernel, inputs) {
  map_leaves(kernel, function(leaf) {
    columns <- get_leaf_columns(leaf, inputs)
    for (name in get_per_input_fields(leaf)) {
      leaf[[name]] <- get_per_input_values(leaf, name, columns, inputs)
    }
    replace(leaf, "dims", list(columns))
  })
}

# Writes the estimated `values` into the user's kernel; `parameters` is the program's table.
set_kernel_estimates <- function(kernel, parameters, values, inputs) {
  estimated <- is.na(parameters$value)
  node_index <- 0L
  update_node <- function(kernel) {
    node_index <<- node_index + 1L
    in_node <- parameters$owner == node_index
    set_estimates <- if (!is_composite(kernel)) get_kernel_family(kernel)$set_estimates
    if (!is.null(set_estimates)) {
      is_changed <- any(in_node & estimated) || !is.null(kernel$signs)
      return(if (is_changed) set_estimates(kernel, values[in_node], inputs) else kernel)
    }
    for (field in unique(parameters$field[in_node & estimated])) {
      in_field <- in_node & parameters$field == field
      kernel[[field]] <- values[in_field]
      if (field != "weights" && sum(in_field) > 1) {
        names(kernel[[field]]) <- inputs$names[vapply(parameters$columns[in_field], `[`, 0, 1)]
      }
    }
    if (is_composite(kernel)) {
      kernel$terms <- lapply(kernel$terms, update_node)
    }
    kernel
  }
  update_node(kernel)
}

# Unsets length-scales, periods, angles and weights, so that they are estimated.
clear_kernel_scales <- function(kernel) {
  if (is_composite(kernel)) {
    kernel$terms <- lapply(kernel$terms, clear_kernel_scales)
    if (is_sum(kernel)) {
      kernel$weights[] <- NA
    }
    return(kernel)
  }
  fields <- get_per_input_fields(kernel)
  kernel$rotate <- if (!is.null(kernel$rotate)) TRUE
  replace(kernel, fields, list(NULL))
}
