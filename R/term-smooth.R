# mgcv's smooth terms s(), te() and ti(); see ?gp_additive.

# Each basis is a function(spec, data) that gives the kernel of the term's `variables`. mgcv's other
# bases only choose a spline for the same purpose as the default.
smooth_bases <- list(
  cc = \(spec, name, data) build_cyclic_kernel(name, data),
  cp = \(spec, name, data) build_cyclic_kernel(name, data),
  mrf = \(spec, name, data) build_graph_kernel(spec, name, data)
)

default_smooth_bases <- c("tp", "ts", "ds", "cr", "cs", "bs", "ps", "gp", "ad")

# mgcv's options for the size of a basis and the form of its penalty.
unused_smooth_options <- c("k", "m", "np", "d", "id")

# The arguments of a call of s(), te() or ti(), with its `variables` and `by` unevaluated.
read_smooth_spec <- function(expr, evaluate) {
  arguments <- as.list(expr)[-1]
  is_option <- rlang::have_name(arguments)
  options <- arguments[is_option]
  type <- deparse1(expr[[1]])
  label <- paste0(type, "(", paste(make_input_names(arguments[!is_option]), collapse = ","), ")")
  unknown <- setdiff(names(options), c(unused_smooth_options, "bs", "by", "kernel", "xt", "fx"))
  if (length(unknown)) {
    abort("The term `{label}` cannot use the argument `{unknown[1]}`.")
  }
  if (all(is_option)) {
    abort("The term `{deparse1(expr)}` has no variable.")
  }
  spec <- lapply(options[names(options) != "by"], evaluate)
  splines <- setdiff(intersect(spec$bs, default_smooth_bases), "tp")
  spec$bs <- if (length(spec$d) == length(spec$bs)) rep(spec$bs, spec$d %||% 1) else spec$bs
  unused <- intersect(names(options), unused_smooth_options)
  spec <- c(
    spec[!names(spec) %in% unused],
    list(unused_options = c(unused, sprintf("bs = \"%s\"", splines)))
  )
  spec$bs <- rep_len(spec$bs %||% "tp", sum(!is_option))
  valid_bases <- c(default_smooth_bases, names(smooth_bases), "re", "fs", "sos")
  if (!all(spec$bs %in% valid_bases) || any(spec$fx %in% TRUE)) {
    cause <- if (any(spec$fx %in% TRUE)) {
      "`fx = TRUE`"
    } else {
      describe_value(setdiff(spec$bs, valid_bases)[1])
    }
    abort(
      "The term `{label}` cannot use {cause}; it is always penalised, and `bs` must be one of ",
      "{format_list(dQuote(valid_bases, FALSE), 'or', Inf)}."
    )
  }
  spec$kernel <- if (!is.null(spec$kernel)) make_kernel_self_contained(check_kernel(spec$kernel))
  variables <- lapply(unname(arguments[!is_option]), protect_formula_operators)
  c(spec, list(type = type, label = label, variables = variables, by = options$by))
}

protect_formula_operators <- function(expr) {
  operators <- c("+", "-", "*", "/", "^", ":", "(", "|", "==", "<", ">", "<=", ">=", "!=", "%in%")
  if (is_call_to(expr, operators)) call("I", expr) else expr
}

build_smooth_terms <- function(expr, evaluate) {
  spec <- read_smooth_spec(expr, evaluate)
  is_factor <- vapply(spec$variables, \(call) is_categorical_value(evaluate(call)), NA)
  by <- if (!is.null(spec$by)) evaluate(spec$by)
  if (spec$bs[1] == "re") {
    return(list(list(label = spec$label, bar = build_smooth_bar(spec, is_factor, by))))
  }
  spec$variables[is_factor] <- lapply(spec$variables[is_factor], as_factor_call, evaluate)
  term <- list(label = spec$label, centring = if (spec$type == "ti") "axes" else "term")
  if (spec$bs[1] == "sos") {
    check_smooth_variables(
      spec,
      identical(is_factor, c(FALSE, FALSE)),
      "a latitude and a longitude"
    )
    spec$variables <- list(call("lonlat", spec$variables[[2]], spec$variables[[1]]))
  } else if (spec$bs[1] == "fs") {
    check_smooth_variables(spec, sum(is_factor) == 1 && !all(is_factor), "numbers and one factor")
    term[c("centring", "levels")] <- list("none", make_input_names(spec$variables[is_factor]))
    names <- all.vars(spec$variables[is_factor][[1]])
    term$level_defaults <- lapply(setNames(nm = names), \(name) na.omit(evaluate(as.name(name)))[1])
  }
  term$inputs <- spec$variables
  term$spec <- spec[!names(spec) %in% c("variables", "by", "label")]

  if (is.null(spec$by)) list(term) else multiply_smooth_term(term, spec$by, by, evaluate)
}

is_categorical_value <- function(value) is.factor(value) || is.character(value)

as_factor_call <- function(expr, evaluate) {
  if (is.factor(evaluate(expr))) expr else call("factor", expr)
}

check_smooth_variables <- function(spec, is_valid, requirement) {
  if (!is_valid) {
    abort("The term `{spec$label}` has `bs = \"{spec$bs[1]}\"`, which needs {requirement}.")
  }
}

# The product of the numeric variables has a random coefficient for each combination of the factors.
build_smooth_bar <- function(spec, is_factor, by) {
  variables <- c(spec$variables, spec$by)
  is_factor <- c(is_factor, if (!is.null(by)) is_categorical_value(by))
  check_smooth_variables(spec, any(is_factor), "a factor")
  interact <- \(calls) Reduce(\(a, b) call(":", a, b), calls)
  design <- if (all(is_factor)) 1 else call("+", 0, interact(variables[!is_factor]))
  call("|", design, interact(variables[is_factor]))
}

# As in mgcv, a number multiplies an uncentred term. A factor has one term for each level, except
# the first level of an ordered factor.
multiply_smooth_term <- function(term, expr, value, evaluate) {
  multiply <- function(multiplier, suffix, extra_inputs = NULL) {
    replace(
      term,
      c("label", "multiplier", "inputs"),
      list(
        paste0(term$label, ":", deparse1(expr), suffix),
        deparse1(multiplier),
        c(term$inputs, multiplier, extra_inputs)
      )
    )
  }
  if (!is_categorical_value(value)) {
    return(list(replace(multiply(protect_formula_operators(expr), ""), "centring", "none")))
  }
  labels <- levels(factor(value))
  lapply(labels[seq_along(labels) > is.ordered(value)], function(label) {
    multiply(call("I", call("==", expr, label)), label, as_factor_call(expr, evaluate))
  })
}

build_smooth_kernel <- function(term, data) {
  spec <- term$spec
  names <- setdiff(make_input_names(utils::head(term$inputs, length(spec$bs))), term$levels)
  names <- if (spec$bs[1] == "sos") data$inputs$sphere$label else names
  check_smooth_inputs(term, setdiff(names, data$inputs$sphere$label), data)
  is_plain <- !spec$bs[seq_along(names)] %in% names(smooth_bases)
  factors <- if (!is.null(spec$kernel)) {
    list(restrict_kernel_inputs(spec$kernel, names))
  } else {
    c(
      if (any(is_plain)) list(build_default_smooth_kernel(spec$type, names[is_plain])),
      Map(
        \(bs, name) smooth_bases[[bs]](spec, name, data),
        spec$bs[which(!is_plain)],
        names[!is_plain]
      )
    )
  }
  if (!is.null(term$levels)) {
    independent <- kernel_matern(uncorrelated_levels_lengthscale, 1 / 2, dims = term$levels)
    factors <- list(kernel_constant() + Reduce(`*`, factors), independent)
  }
  if (!is.null(term$multiplier)) {
    values <- data$x[, match(term$multiplier, data$inputs$names)]
    unit <- sqrt(mean(values[values != 0]^2))
    anchor <- c(0, if (is.finite(unit)) unit else 1)
    factors <- c(factors, list(kernel_linear(term$multiplier, anchor)))
  }
  Reduce(`*`, unname(factors))
}

check_smooth_inputs <- function(term, names, data) {
  for (name in names) {
    column <- match(name, data$inputs$names)
    if (is.na(column)) {
      abort("The variable `{name}` of the term `{term$label}` must be one column.")
    }
    if (!is_nonconstant(data$x[, column])) {
      abort("The variable `{name}` of the term `{term$label}` is constant.")
    }
  }
}

# s() is isotropic; te() and ti() have a length-scale for each input.
build_default_smooth_kernel <- function(type, names) {
  kernel_matern(
    nu = NULL,
    isotropic = type == "s" && length(names) > 1,
    product = type == "ti",
    dims = names
  )
}

# The kernel on the inputs `names`, to which any numbers in its `dims` refer.
restrict_kernel_inputs <- function(kernel, names) {
  map_leaves(kernel, function(leaf) {
    replace(
      leaf,
      "dims",
      list(if (is.character(leaf$dims)) leaf$dims else names[leaf$dims %||% TRUE])
    )
  })
}

# As in mgcv, the ends of the variable's range are the same point of the cycle.
build_cyclic_kernel <- function(name, data) {
  period <- diff(compute_input_limits(data$x, match(name, data$inputs$names)))
  kernel_periodic(period, dims = name)
}

# The intrinsic autoregression on a graph: the covariance is the pseudo-inverse of its Laplacian,
# scaled to a mean variance of 1, plus an independent mean for each connected component.
build_graph_kernel <- function(spec, name, data) {
  neighbours <- spec$xt$nb
  labels <- names(neighbours) %||% levels(data$inputs$types[[match(name, data$inputs$names)]])
  if (!is.list(neighbours) || length(labels) != length(neighbours)) {
    abort("`bs = \"mrf\"` needs `xt = list(nb = )`, with the neighbours of each level of `{name}`.")
  }
  indices <- lapply(neighbours, \(x) if (is.numeric(x)) x[x != 0] else match(x, labels))
  if (!all(unlist(indices) %in% seq_along(labels))) {
    abort("`xt$nb` has a neighbour that is not a level of `{name}`.")
  }
  adjacency <- t(vapply(indices, tabulate, integer(length(labels)), length(labels))) > 0
  adjacency <- adjacency | t(adjacency)
  spectrum <- eigen(diag(rowSums(adjacency)) - adjacency, symmetric = TRUE)
  is_null <- spectrum$values < sqrt(.Machine$double.eps)
  variances <- replace(1 / spectrum$values, is_null, 0)
  variances <- replace(variances / mean(variances), is_null, max(1, length(labels) / sum(is_null)))
  covariance <- tcrossprod(spectrum$vectors %*% diag(sqrt(variances), length(labels)))
  kernel_factor(name, covariance = `dimnames<-`(covariance, list(labels, labels)))
}

term_kinds$smooth <- new_term_kind(
  \(expr) is_call_to(expr, c("s", "te", "ti")),
  build_smooth_terms,
  build_smooth_kernel,
  is_additive = TRUE
)
