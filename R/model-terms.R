# The special terms of a model formula. Each kind is a descriptor in a file R/term-*.R; all other
# variables are plain. A `term` has its `kind` and `label`, and either
#   bar         a random effect, in lme4's syntax; or
#   inputs      the calls whose values are its inputs, for the kernel of its kind, and
#   centring    "none"; "term" for a zero mean over the rows; or "axes" for one along each input
#   multiplier  the name of any input that multiplies it
#   levels      that of any factor with a random curve for each level; `level_defaults` has one
#               value of each of its variables

term_kinds <- list()

# is_term        function(expr): whether a variable of a formula is of this kind
# build_terms    function(expr, evaluate): its terms; evaluate(call) gives a value in the data
# build_kernel   function(term, data): the kernel of a term with `inputs`
# is_additive    whether it makes the formula's plain variables linear terms instead of inputs
new_term_kind <- function(is_term, build_terms, build_kernel = NULL, is_additive = FALSE) {
  mget(names(formals()))
}

is_call_to <- function(expr, names) is.call(expr) && deparse1(expr[[1]]) %in% names

# The name of the kind of a formula's variable; NULL if it is plain.
find_term_kind <- function(expr) {
  if (is.call(expr)) Find(\(kind) term_kinds[[kind]]$is_term(expr), names(term_kinds))
}

is_special_term <- function(expr) !is.null(find_term_kind(expr))

list_summands <- function(expr) {
  if (is_call_to(expr, c("+", "("))) {
    do.call(c, lapply(as.list(expr)[-1], list_summands))
  } else if (is_call_to(expr, "-") && length(expr) == 3) {
    list_summands(expr[[2]])
  } else {
    list(expr)
  }
}

add_terms <- function(terms) Reduce(\(a, b) call("+", a, b), terms)

get_term_variables <- function(terms, which = "variables") as.list(attr(terms, which))[-1]

# Returns the `formula` with any dot expanded, its special `terms`, the calls that are its `inputs`
# and `offsets`, its `linear` terms, and whether it `has_intercept`.
parse_model_formula <- function(formula, data) {
  if (length(formula) != 3) {
    abort("`formula` must have a response, as in `y ~ x`.")
  }
  summands <- Filter(is_special_term, list_summands(formula[[3]]))
  # Grouping factors and the variables of smooth terms are excluded from the expansion of `.`.
  used_names <- unlist(lapply(summands, \(expr) {
    all.vars(if (is_bar(expr)) as_bar(expr)[[3]] else expr)
  }))
  available <- if (is.list(data) && length(used_names)) data[!names(data) %in% used_names] else data
  parsed <- with_error_context(terms(formula, data = available), "Cannot parse `formula`")
  variables <- get_term_variables(parsed)
  factors <- cbind(attr(parsed, "factors"))
  is_used <- seq_along(variables) %in% setdiff(which(rowSums(factors) > 0), 1)
  is_special <- is_used & vapply(variables, is_special_term, NA)
  is_special_column <- if (any(is_special)) colSums(factors[is_special, , drop = FALSE]) > 0
  if (any(attr(parsed, "order")[is_special_column] > 1)) {
    abort(
      "A random effect or smooth term must be a separate term of `formula`, as in ",
      "`y ~ x + (1 | g)`."
    )
  }
  terms <- do.call(c, lapply(variables[is_special], build_terms, data, environment(formula)))
  is_additive <- any(vapply(terms, \(term) term_kinds[[term$kind]]$is_additive, NA))
  inputs <- if (is_additive) {
    do.call(c, lapply(terms, `[[`, "inputs"))
  } else {
    variables[is_used & !is_special]
  }
  if (length(inputs) + length(terms) == 0) {
    abort("`formula` has no inputs.")
  }
  list(
    formula = formula(parsed),
    terms = check_distinct_terms(terms),
    inputs = unique(inputs),
    offsets = variables[attr(parsed, "offset")],
    linear = if (is_additive) lapply(attr(parsed, "term.labels")[!is_special_column], str2lang),
    has_intercept = attr(parsed, "intercept") == 1,
    is_additive = is_additive
  )
}

build_terms <- function(expr, data, env) {
  kind <- find_term_kind(expr)
  evaluate <- function(call) {
    with_error_context(eval(call, data, env), "Cannot evaluate ", format_code(deparse1(expr)))
  }
  lapply(term_kinds[[kind]]$build_terms(expr, evaluate), c, kind = kind)
}

check_distinct_terms <- function(terms) {
  labels <- unlist(lapply(select_kernel_terms(terms), `[[`, "label"))
  if (anyDuplicated(labels)) {
    abort("`formula` has the term `{labels[duplicated(labels)][1]}` twice.")
  }
  terms
}

select_kernel_terms <- function(terms) Filter(\(term) !is.null(term$inputs), terms)

# The names that model.frame() gives to the columns of these calls.
make_input_names <- function(calls) vapply(calls, deparse1, "")

# The specification whose kernel is the sum of the terms of `data`, if those have kernels.
with_term_kernels <- function(spec, data) {
  terms <- select_kernel_terms(data$formula_terms)
  if (length(terms) == 0) {
    return(spec)
  }
  if (!is.null(spec$variance) || (!is.null(spec$kernel) && is.null(spec$control$start))) {
    abort(
      "`formula` has the term `{terms[[1]]$label}`, so `kernel` and `variance` must be NULL. Give ",
      "a term its kernel as in `s(x, kernel = kernel_gaussian())`."
    )
  }
  kernels <- lapply(terms, \(term) term_kinds[[term$kind]]$build_kernel(term, data))
  # Each weight is its term's variance, so the weights are not constrained to sum to 1.
  kernel <- new_kernel("sum", terms = kernels, weights = rep(NA_real_, length(terms)))
  kernel$has_term_variances <- TRUE
  priors <- utils::modifyList(get_response_family(data)$priors, term_priors)
  replace(spec, c("kernel", "chooses_kernel", "priors"), list(kernel, FALSE, priors))
}

# The effect of one variable is smoother than a joint function of many, and it must have a slope.
term_priors <- list(lengthscale = 1, smoothness = c(lower = 1.5, centre = 3.5))

reject_special_terms <- function(terms, arg) {
  expr <- Find(is_special_term, get_term_variables(terms))
  if (!is.null(expr)) {
    noun <- if (is_bar(expr)) "random effect" else "term"
    abort("`{arg}` has the {noun} `{deparse1(expr)}`. Move it to the model formula.")
  }
}
