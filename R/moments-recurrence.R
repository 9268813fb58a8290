# Verified recurrence coefficients from a moment source, by the Chebyshev algorithm in adaptive
# precision.

max_hankel_order <- 2000
max_mpfr_bits <- 2^16

# The tables of C_moment_recurrence up to `max_order`, for the measure t^(2 degree) alpha(dt). They
# require `count` coefficients. If the moments determine fewer, this raises an error, or with
# `partial` returns those; the field `determined` counts them. `extras` may request the optimal
# `polynomials` of given orders, and the smallest `eigenvalues`. `per_n` is the number of
# coefficients per order.
compute_recurrence_tables <- function(
  source,
  max_order,
  degree = 0,
  count = 2 * max_order + 1,
  extras = list(),
  partial = FALSE,
  per_n = 2
) {
  if (isTRUE(source$support == 0)) {
    abort("A constant kernel has no spectral mass away from 0, so `degree` must be 0.")
  }
  if (is.null(source$kernel) && (degree > 0 || is.finite(source$available))) {
    # Validate the whole moment sequence, including moments that the result does not use.
    validated_count <- min(source$available, if (is.finite(source$available)) 400 else degree + 2)
    if (degree > 0 || validated_count > count) {
      run_adaptive_recurrence(source, validated_count)
    }
  }
  if (partial) {
    count <- min(count, source$available - degree)
  }
  count <- min(count, source$support)
  check_moments_available(source, degree + count)
  tables <- run_adaptive_recurrence(source, count, degree, max_order, extras)
  tables$determined <- if (tables$complete) Inf else tables$trusted
  if (!tables$complete && (!partial || tables$trusted == 0)) {
    largest_n <- (tables$trusted - 1) %/% per_n
    extent <- if (largest_n < 0) "for no `n`" else paste("only up to n =", largest_n)
    cause <- if (tables$rounded) {
      paste(
        "their rounding errors, or a finite support, leave higher orders undetermined. Pass them",
        "as `Rmpfr` or `gmp` numbers, or as a function"
      )
    } else {
      paste(format_count(max_mpfr_bits), "bits were not enough, or the support is finite")
    }
    abort(
      "The moments of `{source$arg}` determine the result {extent}: {cause}.",
      data = list(largest_n = largest_n)
    )
  }
  tables
}

run_adaptive_recurrence <- function(source, count, degree = 0, max_order = 0, extras = list()) {
  bits <- 192 + 64 * ceiling(count / 36) # most measures lose 1 to 3 bits per coefficient
  repeat {
    encoded <- source$encode(degree + count, bits)
    known_bits <- get_accurate_bits(encoded, degree)
    min_known_bits <- min(known_bits)
    # With exact moments, the result has 64 more accurate bits than the verification requires.
    is_exact <- min_known_bits >= bits - 66
    arguments <- list(
      kernel = encoded$kernel,
      moments = encoded$moments,
      known_bits = known_bits,
      skip = degree,
      required_bits = if (is_exact) 20 else max(23, min(50, min_known_bits / 2 - 3)),
      bits = bits,
      last = max_order,
      polynomials = as.integer(extras$polynomials),
      eigenvalues = isTRUE(extras$eigenvalues)
    )
    tables <- .Call(C_moment_recurrence, arguments)
    if (tables$negative) {
      abort_invalid_moments(source, degree + tables$signs)
    }
    tables$complete <- tables$trusted == count
    tables$rounded <- min_known_bits < bits / 2
    if (tables$complete || tables$rounded || bits >= max_mpfr_bits) {
      break
    }
    if (!is.null(source$exact)) {
      support <- compute_exact_support_size(source, degree, tables$signs + 1)
      if (support < count) {
        source$exact <- NULL
        return(run_adaptive_recurrence(source, support, degree, max_order, extras))
      }
    }
    bits <- min(max_mpfr_bits, ceiling(bits * max(1.3, min(4, 1.05 * count / tables$trusted))))
  }
  if (!tables$complete && is.double(encoded$moments) && any(encoded$moments < 0)) {
    abort_invalid_moments(source, which(encoded$moments < 0)[1] - 1)
  }
  tables
}

abort_invalid_moments <- function(source, j) {
  abort(
    "No measure has the moments of `{source$arg}`: they first fail at order {2 * j}, where ",
    "c_{2 * j} (element {j + 1}) is inconsistent with the lower moments."
  )
}

# Floating-point arithmetic cannot certify a zero, so this runs `step_count` rows of the Chebyshev
# algorithm in rationals. Returns the support size if the recurrence terminates, and otherwise Inf.
compute_exact_support_size <- function(source, degree, step_count) {
  moments <- source$exact()
  previous_row <- row <- moments[seq_along(moments) > degree]
  beta <- 0
  for (k in seq_len(min(step_count, length(row))) - 1) {
    if (k > 0) {
      next_row <- row[-1] - beta * previous_row[seq_along(row)[-1]]
      beta <- next_row[1] / row[1]
      previous_row <- row
      row <- next_row
    }
    if (row[1] == 0) {
      # Then p_k vanishes on the support, so every mixed moment in `row` must be 0.
      if (any(row != 0)) {
        abort_invalid_moments(source, degree + k + which(row != 0)[1] - 1)
      }
      return(if (k == 0) abort_invalid_moments(source, degree) else k)
    }
  }
  Inf
}

# The number of accurate bits of each moment in `encoded`, from c_(2 degree) on.
get_accurate_bits <- function(encoded, degree) {
  known_bits <- encoded$known_bits[seq_along(encoded$known_bits) > degree]
  if (length(known_bits) == 0) {
    abort("The moments overflow before c_{2 * degree}.")
  }
  known_bits
}
