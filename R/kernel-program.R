# Compiles a kernel, for given `inputs`, to the program that src/call/kernel.c reads.
#
# `nodes` lists the tree in prefix order, and `values` the nodes' numeric arguments. Several
# values may share one parameter of the user's kernel, as in an isotropic product: `source` indexes
# the table `parameters`, whose columns are
#   value    NA if it is to be estimated
#   field    its name in the kernel
#   kind     its entry in `parameter_kinds`
#   owner    the pre-order index of its leaf or sum in the user's kernel
#   columns  the inputs that it belongs to
#   shared   whether it is one of a sum's weights that are constrained to sum to 1
#   alone    whether its leaf is an additive term rather than a factor of a product
compile_kernel_program <- function(kernel, inputs) {
  table <- new.env(parent = emptyenv(), size = 8)
  table$inputs <- inputs
  table$owner <- 0L
  fragment <- compile_kernel_node(table, kernel, is_additive_term = TRUE)
  values <- as.double(table$parameters$value[fragment$source])
  has_extra_column <- !is.null(inputs$sphere) || length(inputs$names) == 0
  list(
    nodes = fragment$nodes,
    values = values,
    free = as.integer(is.na(values)),
    categorical = c(inputs$categorical, if (has_extra_column) 0L),
    source = fragment$source,
    parameters = table$parameters
  )
}

# Appends parameters to `table` and returns their row indices.
add_parameters <- function(table, value, field, kind, columns, shared = FALSE, alone = FALSE) {
  count <- length(value)
  existing <- table$parameters
  columns <- if (count == length(columns)) as.list(columns) else rep(list(unlist(columns)), count)
  table$parameters <- list(
    value = c(existing$value, value),
    field = c(existing$field, rep(field, count)),
    kind = c(existing$kind, rep(kind, count)),
    owner = c(existing$owner, rep(table$owner, count)),
    columns = c(existing$columns, columns),
    shared = c(existing$shared, rep(shared, count)),
    alone = c(existing$alone, rep(alone, count))
  )
  length(existing$value) + seq_len(count)
}

# A fragment holds the `nodes` and `source` indices of a subtree, in prefix order.
new_program_fragment <- function(node, source = NULL, left = NULL, right = NULL) {
  nodes <- c(list(node), left$nodes, right$nodes)
  list(nodes = nodes, source = c(source, left$source, right$source))
}

# Joins `fragments` in a balanced tree of binary `op` nodes.
join_program_fragments <- function(op, fragments) {
  if (length(fragments) == 1) {
    return(fragments[[1]])
  }
  is_left <- seq_along(fragments) <= length(fragments) %/% 2
  left <- join_program_fragments(op, fragments[is_left])
  new_program_fragment(list(op = op), NULL, left, join_program_fragments(op, fragments[!is_left]))
}

# Terms and factors are sorted canonically, so that a fit is invariant to their order.
compile_kernel_node <- function(table, kernel, is_additive_term) {
  node_index <- table$owner <- table$owner + 1L
  if (!is_composite(kernel)) {
    return(compile_leaf(table, kernel, is_additive_term))
  }
  weights <- if (is_sum(kernel)) {
    kind <- if (isTRUE(kernel$has_term_variances)) "term_variance" else "weight"
    is_shared <- kind == "weight" && all(is.na(kernel$weights))
    add_parameters(table, kernel$weights, "weights", kind, NULL, is_shared)
  }
  fragments <- lapply(seq_along(kernel$terms), function(i) {
    fragment <- compile_kernel_node(table, kernel$terms[[i]], is_additive_term && is_sum(kernel))
    node <- list(op = "weight", owner = node_index, term = i)
    if (is.null(weights)) fragment else new_program_fragment(node, weights[i], fragment)
  })
  get_sort_key <- function(fragment) {
    nodes <- lapply(fragment$nodes, `[`, c("op", "inputs"))
    paste(c(unlist(nodes), table$parameters$value[fragment$source]), collapse = " ")
  }
  sorted <- fragments[order(vapply(fragments, get_sort_key, ""), method = "radix")]
  join_program_fragments(kernel$family, sorted)
}

compile_leaf <- function(table, leaf, is_additive_term) {
  family <- get_kernel_family(leaf)
  if (!is.null(family$compile_leaf)) {
    return(family$compile_leaf(table, leaf, is_additive_term))
  }
  inputs <- table$inputs
  columns <- get_leaf_columns(leaf, inputs)
  points <- columns
  if (!is.null(inputs$sphere)) {
    points <- lapply(columns, get_kernel_point_columns, inputs = inputs)
  }
  new_node <- \(columns, scales) list(op = family$name, inputs = columns - 1L, scales = scales)
  if (!family$compiled) {
    indices <- unlist(points)
    node <- c(new_node(indices, 0L), list(fun = leaf$fun, names = c(inputs$names, "z")[indices]))
    return(new_program_fragment(node))
  }
  if (length(family$parameters) == 0) {
    return(new_program_fragment(new_node(integer(), 0L)))
  }
  check_leaf_inputs(leaf, family, columns, inputs)
  source <- add_leaf_parameters(table, leaf, family, columns, is_additive_term)
  # Compiles the leaf's inputs `indices`: their scales first, then the other parameters.
  compile_inputs <- function(indices) {
    node_columns <- unlist(points[indices])
    permutation <- if (is.unsorted(node_columns)) order(node_columns) else TRUE
    scales <- source[[1]]
    if (length(scales) != 1) {
      scales <- rep(scales[indices], lengths(points[indices]))[permutation]
    }
    other_rows <- vapply(source[-1], \(rows) rows[min(indices[1], length(rows))], 0L)
    rows <- c(scales, other_rows)
    new_program_fragment(new_node(node_columns[permutation], length(rows) - family$has_shape), rows)
  }
  if (!family$radial || isTRUE(leaf$product)) {
    return(join_program_fragments(family$join, lapply(seq_along(columns), compile_inputs)))
  }
  if (is.null(leaf$rotate)) {
    return(compile_inputs(seq_along(columns)))
  }
  angle <- if (isTRUE(leaf$rotate)) NA_real_ else leaf$rotate
  angle_row <- add_parameters(table, angle, "rotate", "angle", columns)
  new_program_fragment(list(op = "rotation"), angle_row, compile_inputs(1:2))
}

check_leaf_inputs <- function(leaf, family, columns, inputs) {
  factor_columns <- columns[inputs$categorical[columns] == 1]
  special_columns <- c(factor_columns, intersect(columns, inputs$sphere$columns))
  if (!family$radial && length(special_columns)) {
    owner <- if (length(factor_columns)) "the factor" else "the sphere's"
    name <- inputs$names[special_columns[1]]
    abort(
      "`kernel_{family$name}()` cannot use {owner} `{name}`; select the other inputs with `dims`."
    )
  }
  is_plane <- length(columns) == 2 && !is.unsorted(columns) && length(special_columns) == 0
  if (!is.null(leaf$rotate) && !is_plane) {
    abort("`rotate` needs two plain numeric inputs; select them with `dims`, in column order.")
  }
}

# Appends a leaf's parameters in the nodes' argument order; returns a list of their row indices.
add_leaf_parameters <- function(table, leaf, family, columns, is_additive_term) {
  source <- list()
  sphere <- table$inputs$sphere$columns
  column_sets <- if (is.null(sphere)) {
    columns
  } else {
    lapply(columns, \(j) if (j == sphere[1]) sphere else j)
  }
  for (field in names(family$parameters)) {
    kind <- family$parameters[[field]]
    value_sets <- if (kind == "domain") {
      get_domain_columns(leaf, field, columns)
    } else if (parameter_kinds[[kind]]$per_input) {
      list(get_per_input_values(leaf, field, columns, table$inputs))
    } else {
      list(leaf[[field]] %||% NA_real_)
    }
    for (values in value_sets) {
      rows <- add_parameters(table, values, field, kind, column_sets, alone = is_additive_term)
      source <- c(source, list(rows))
    }
  }
  source
}

get_domain_columns <- function(leaf, field, columns) {
  domain <- leaf[[field]] %||% if (field == "anchor") cbind(0, 1)
  if (is.null(domain)) {
    abort("`kernel_{leaf$family}()` requires `domain` when there are no data to infer it from.")
  }
  check_input_count(nrow(domain), field, "row", length(columns))
  list(domain[, 1], domain[, 2])
}

get_per_input_fields <- function(leaf) {
  kinds <- get_kernel_family(leaf)$parameters
  names(kinds)[vapply(parameter_kinds[kinds], `[[`, NA, "per_input")]
}

# The indices of a leaf's inputs. A longitude-latitude pair is represented by its first column.
get_leaf_columns <- function(leaf, inputs) {
  dims <- leaf$dims
  all_columns <- seq_along(inputs$categorical)
  sphere <- inputs$sphere$columns
  if (is.null(dims)) {
    return(if (is.null(sphere)) all_columns else all_columns[-sphere[2]])
  }
  columns <- match(dims, if (is.character(dims)) inputs$names else all_columns)
  is_on_sphere <- columns %in% sphere[2] | dims %in% inputs$sphere$label
  columns <- unique(replace(columns, is_on_sphere, sphere[1] %||% NA))
  if (anyNA(columns)) {
    abort(
      "`dims` refers to input `{dims[is.na(columns)][1]}`, but the inputs are ",
      "{format_list(format_code(inputs$names))}."
    )
  }
  columns
}

# A scale parameter in the order of `columns`, or one value for all; NA where it is not set.
get_per_input_values <- function(leaf, name, columns, inputs) {
  values <- leaf[[name]]
  if (is.null(values)) {
    return(rep(NA_real_, if (leaf$isotropic) 1 else length(columns)))
  }
  check_input_count(length(values), name, "value", length(columns))
  name_index <- match(inputs$names[columns], names(values))
  unname(if (anyNA(name_index) || anyDuplicated(name_index)) values else values[name_index])
}

check_input_count <- function(value_count, arg, noun, input_count) {
  if (value_count != 1 && value_count != input_count) {
    abort("`{arg}` has {format_counted_noun(value_count, noun)} for {input_count} input{?s}.")
  }
}

# The program with every parameter set, from one value per row of its table.
set_program_values <- function(program, values) {
  program$values <- as.double(values[program$source])
  program$free[] <- 0L
  program
}

# The program for evaluation: unspecified weights are 1, and all other parameters must be set. The
# most recent program is cached, since compiling takes as long as evaluating 50,000 entries.
get_fixed_program <- function(kernel, inputs) {
  key <- list(kernel, inputs)
  if (!identical(process$latest$key, key, num.eq = FALSE)) {
    process$latest <- list(key = key, program = compile_fixed_program(kernel, inputs))
  }
  process$latest$program
}

compile_fixed_program <- function(kernel, inputs) {
  program <- compile_kernel_program(kernel, inputs)
  values <- program$parameters$value
  unset <- is.na(values) & program$parameters$kind != "weight"
  if (any(unset)) {
    abort(
      "The kernel's `{program$parameters$field[unset][1]}` is NULL or NA, and only `gp_fit()` can ",
      "estimate it. Specify a value."
    )
  }
  set_program_values(program, replace(values, is.na(values), 1))
}

# Called from C for one block of a custom leaf.
evaluate_custom_kernel_block <- function(node, x, y) {
  colnames(x) <- colnames(y) <- node$names
  values <- with_error_context(node$fun(x, y), "The custom kernel's `fun` failed")
  block_dim <- c(nrow(x), nrow(y))
  # outer() of two one-column matrices has extra dimensions of length 1.
  has_expected_shape <- length(values) == prod(block_dim) &&
    (NROW(values) == block_dim[1] || min(block_dim) == 1)
  if (!is.numeric(values) || !has_expected_shape) {
    abort(
      "The custom kernel's `fun` must return a numeric {block_dim[1]} by {block_dim[2]} matrix ",
      "for these points, not {describe_value(values)}."
    )
  }
  if (!all(is.finite(values))) {
    abort("The custom kernel's `fun` returned a value that is not finite.")
  }
  as.double(values)
}
