# A moment source has the fields
#   encode(count, bits)  C's input for `count` moments: `kernel` or `moments`, and `known_bits`
#   available            the number of moments that exist
#   support              the support size of the measure t^(2 degree) alpha(dt), if known
#   kernel               the univariate kernel that defines the moments, if any
#   exact()              the moments as rationals, if the user passed `gmp` numbers
#   arg                  the name of the argument that gave the moments

is_moment_sequence <- function(x) {
  is.function(x) || inherits(x, c("mpfr", "bigz", "bigq")) || (is.numeric(x) && !is.object(x))
}

as_moment_source <- function(x, input, degree = 0, arg = "x", scale_free = FALSE) {
  if (is_kernel(x) && !is.null(x$moments)) {
    x <- x$moments
  }
  if (is.list(x) && !is.object(x) && length(x) > 0 && all(vapply(x, is_moment_sequence, NA))) {
    x <- combine_numbers(x, arg)
  }
  source <- if (is_kernel(x)) {
    new_kernel_moment_source(prepare_spectral_kernel(x, input, arg, scale_free), degree)
  } else {
    new_sequence_moment_source(x, arg)
  }
  if (is.null(source$kernel) && !is.null(input)) {
    abort("`input` selects a marginal of a kernel, so it must be NULL when `{arg}` gives moments.")
  }
  c(source, arg = arg)
}

# Concatenates a list of numbers without loss of precision. c() dispatches on its first argument,
# and gmp's method would truncate a double to an integer.
combine_numbers <- function(elements, arg) {
  is_rational <- vapply(elements, inherits, NA, c("bigz", "bigq"))
  if (any(is_rational)) {
    is_exact_integer <- \(x) {
      is.numeric(x) && !is.object(x) && isTRUE(all(x == round(x) & abs(x) <= 2^53))
    }
    inexact <- which(!is_rational & !vapply(elements, is_exact_integer, NA))
    if (length(inexact)) {
      abort(
        "`{arg}` mixes exact `gmp` numbers with a rounded one, element {inexact[1]}. Convert it ",
        "with `gmp::as.bigq()`, or pass all as doubles or `Rmpfr` numbers."
      )
    }
    elements <- lapply(elements, gmp::as.bigq)
  }
  first_mpfr <- Find(\(element) inherits(element, "mpfr"), elements)[1]
  context <- paste(format_code(arg), "cannot be combined into one numeric vector")
  elements <- c(if (length(first_mpfr)) list(first_mpfr), elements)
  combined <- with_error_context(do.call(c, elements), context)
  if (length(first_mpfr)) combined[-1] else combined
}

new_sequence_moment_source <- function(x, arg) {
  if (!is_moment_sequence(x)) {
    abort("`{arg}` must be a kernel, moments or a function of j, not {describe_value(x)}.")
  }
  if (is.function(x)) {
    encode <- \(count, bits) evaluate_moment_function(x, count, bits, arg)
    return(list(encode = encode, available = Inf))
  }
  if (length(x) == 0) {
    abort("`{arg}` must contain at least one moment.")
  }
  list(
    encode = function(count, bits) encode_numbers_for_mpfr(x[seq_len(count)], bits, arg),
    available = length(x),
    exact = if (inherits(x, c("bigz", "bigq"))) \() gmp::as.bigq(x)
  )
}

# The marginal kernel of one `input`, checked to be stationary with every parameter set.
prepare_spectral_kernel <- function(kernel, input, arg = "kernel", scale_free = FALSE) {
  inputs <- infer_kernel_inputs(check_kernel(kernel, arg))
  used_columns <- unique(unlist(lapply(get_kernel_leaves(kernel), get_leaf_columns, inputs)))
  if (is.null(input) && length(used_columns) > 1) {
    abort("`{arg}` has {length(used_columns)} inputs; choose a marginal with `input`.")
  }
  if (is.character(input)) {
    input <- match(check_choice(input, "input", inputs$names), inputs$names)
  }
  input <- check_number(input %||% used_columns, "input", 1, length(inputs$names), whole = TRUE)
  kernel <- build_marginal_kernel(kernel, input)
  reasons <- get_leaf_properties(kernel, "no_spectrum")
  if (length(reasons)) {
    abort("{reasons[1]}")
  }
  if (scale_free && length(unlist(lapply(get_kernel_leaves(kernel), get_scale_field))) == 1) {
    kernel <- map_leaves(kernel, function(leaf) {
      for (field in get_scale_field(leaf)) {
        leaf[[field]] <- leaf[[field]] %||% 1
      }
      leaf
    })
  }
  get_univariate_program(kernel)
  kernel
}

get_univariate_program <- function(kernel) {
  get_fixed_program(kernel, list(names = "x", categorical = 0L))
}

new_kernel_moment_source <- function(kernel, degree) {
  nu <- min(Inf, unlist(lapply(get_kernel_leaves(kernel), `[[`, "nu")))
  source <- list(kernel = kernel, available = ceiling(nu), nu = nu)
  if (has_finite_rank(kernel)) {
    # Rebuilt from the merged atoms, so that the moments are consistent with `source$support`.
    atoms <- compute_spectral_atoms(kernel)
    source$support <- sum(ifelse(atoms$t > 0, 2, degree == 0))
    terms <- lapply(atoms$t, \(t) if (t > 0) kernel_cosine(1 / t) else kernel_constant())
    kernel <- new_kernel("sum", terms = terms, weights = atoms$mass)
  }
  program <- get_univariate_program(kernel)
  source$encode <- function(count, bits) list(kernel = program, known_bits = rep(Inf, count))
  source
}

check_moments_available <- function(source, count) {
  if (count <= source$available) {
    return(invisible())
  }
  last_moment <- paste0("c_", 2 * (source$available - 1))
  cause <- if (is.null(source$kernel)) {
    paste(format_code(source$arg), "ends at")
  } else {
    paste("for a Matern kernel with `nu` =", source$nu, "they exist only up to")
  }
  abort(
    "The computation requires the spectral moments up to c_{format_count(2 * (count - 1))}, but ",
    "{cause} {last_moment}."
  )
}

require_package <- function(package, purpose) {
  if (!requireNamespace(package, quietly = TRUE)) {
    abort("The package {package} is needed {purpose}; install it first.")
  }
}

# Encodes double, Rmpfr or gmp numbers losslessly for C, with the number of accurate bits of each.
encode_numbers_for_mpfr <- function(x, bits, arg) {
  known_bits <- Inf
  if (inherits(x, c("bigz", "bigq"))) {
    require_package("Rmpfr", "for gmp numbers")
    if (any(is.na(x))) {
      abort("`{arg}` must not contain NA.")
    }
    x <- Rmpfr::mpfr(gmp::numerator(x), bits + 8) / Rmpfr::mpfr(gmp::denominator(x), bits + 8)
  } else if (inherits(x, "mpfr")) {
    known_bits <- Rmpfr::getPrec(x) - 1
  } else {
    x <- check_numbers(x, arg)
    return(list(moments = x, known_bits = ifelse(x == 0, 52, pmin(52, 1074 + log2(abs(x))))))
  }
  digits <- Rmpfr::.mpfr2str(x, base = 16L)
  if (!all(digits$finite)) {
    abort("`{arg}` must be finite; element {which(!digits$finite)[1]} is not.")
  }
  text <- paste0(sub("^(-?)", "\\10.", digits$str), "@", digits$exp)
  list(moments = replace(text, digits$is.0, "0"), known_bits = rep_len(known_bits, length(text)))
}

# Calls the user's `fun` on vectors in `arguments`, or on one element of each at a time if it is not
# vectorised. The result has `count` numbers.
call_vectorised <- function(fun, arguments, count, arg) {
  values <- tryCatch(suppressWarnings(do.call(fun, arguments)), error = \(e) {
    if (is_time_limit_error(e)) stop(e)
  })
  if (length(values) != count) {
    evaluate_element <- function(i) {
      do.call(fun, lapply(arguments, \(a) if (is.null(dim(a))) a[i] else a[i, , drop = FALSE]))
    }
    context <- paste(format_code(arg), "failed")
    values <- with_error_context(lapply(seq_len(count), evaluate_element), context)
    values <- combine_numbers(values, arg)
  }
  if (length(values) != count || !is_moment_sequence(values) || is.function(values)) {
    abort("`{arg}` must return one number for each point, not {describe_value(values)}.")
  }
  values
}

# `fun` may lose accuracy by cancellation; `known_bits` is estimated by comparing two precisions.
evaluate_moment_function <- function(fun, count, bits, arg) {
  require_package("Rmpfr", "for moments given as a function")
  evaluate <- function(bits) {
    call_vectorised(fun, list(Rmpfr::mpfr(seq_len(count) - 1, bits)), count, arg)
  }
  precise_values <- evaluate(bits + 64)
  if (is.double(precise_values) && is.finite(precise_values[1])) {
    precise_values <- precise_values[is_in_true_prefix(is.finite(precise_values))]
  }
  result <- encode_numbers_for_mpfr(precise_values, bits, arg)
  if (inherits(precise_values, "mpfr")) {
    matching_bits <- -as.double(log2(abs(evaluate(bits) / precise_values - 1)))
    result$known_bits <- pmin(result$known_bits, pmax(matching_bits, 0), na.rm = TRUE)
  }
  result
}

# For each element, whether it and all earlier elements are TRUE.
is_in_true_prefix <- function(x) cumsum(!x) == 0
