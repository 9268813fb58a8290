# Designs for rkhs_norm() in multiple precision, and function values on them. A design has the sizes
# `n`, the `domain`, the name `arg` of the argument that defined it, the `inputs`, and
# `get_columns(n, bits)`, which returns one Rmpfr vector per input.

max_design_size <- 1000

build_space_filling_design <- function(domain, n, kernel) {
  d <- nrow(domain)
  inputs <- infer_kernel_inputs(kernel)
  if (length(inputs$names) != d) {
    inputs <- list(names = paste0("x", seq_len(d)), categorical = integer(d))
  }
  list(
    n = check_sizes(n, 2, max_design_size),
    domain = domain,
    arg = "domain",
    inputs = inputs,
    get_columns = \(n, bits) generate_design_columns(domain, n, bits)
  )
}

read_user_design <- function(design, domain, n) {
  parsed <- read_inputs(design, "design")
  x <- parsed$x
  check_finite_inputs(x, "design", parsed$inputs)
  if (any(parsed$inputs$categorical == 1) || !nrow(x) %in% seq_len(max_design_size)) {
    abort("`design` must be numeric, with 1 to {format_count(max_design_size)} rows.")
  }
  duplicate_row <- anyDuplicated(asplit(x, 1))
  if (duplicate_row > 0) {
    abort("Row {duplicate_row} of `design` repeats an earlier row; the points must be distinct.")
  }
  bounding_box <- t(apply(x, 2, range))
  domain_covers_design <- \() {
    all(domain[, 1] <= bounding_box[, 1] & bounding_box[, 2] <= domain[, 2])
  }
  if (!is.null(domain) && !(nrow(domain) == ncol(x) && domain_covers_design())) {
    abort("`domain` must have one row per column of `design`, and cover its points.")
  }
  n <- check_sizes(n %||% nrow(x), 1, max_design_size)
  if (max(n) > nrow(x)) {
    abort("`n` must be at most {nrow(x)}, the row count of `design`, not {max(n)}.")
  }
  list(
    n = n,
    domain = domain %||% bounding_box,
    arg = if (is.null(domain)) "design" else "domain",
    inputs = parsed$inputs,
    get_columns = \(n, bits) lapply(seq_len(ncol(x)), \(j) Rmpfr::mpfr(x[seq_len(n), j], bits))
  )
}

check_sizes <- function(n, min_size, max_size) {
  if (length(n) == 0) {
    abort("`n` is empty.")
  }
  sort(unique(check_numbers(n, "n", min_size, max_size, whole = TRUE)))
}

# Equally spaced points for one input, and the Halton sequence for several.
generate_design_columns <- function(domain, n, bits) {
  d <- nrow(domain)
  lapply(seq_len(d), function(j) {
    fraction <- if (d == 1) {
      list(seq_len(n) - 1, n - 1)
    } else {
      compute_radical_inverse(seq_len(n), generate_primes(d)[j])
    }
    width <- Rmpfr::mpfr(domain[j, 2], bits) - domain[j, 1]
    width * fraction[[1]] / fraction[[2]] + domain[j, 1]
  })
}

# Encodes the points and the values of `f` for C. If `constant`, double values count as exact.
evaluate_function_on_design <- function(f, columns, bits, constant = FALSE) {
  d <- length(columns)
  evaluate <- function(columns, bind) {
    has_argument_per_input <- d == 1 || length(setdiff(names(formals(f)), "...")) == d
    arguments <- if (has_argument_per_input) columns else list(do.call(bind, columns))
    call_vectorised(f, arguments, length(columns[[1]]), "f")
  }
  values <- tryCatch(evaluate(columns, Rmpfr::cbind), rkhs_error = \(e) NULL)
  if (!inherits(values, "mpfr")) {
    columns <- lapply(columns, as.double)
    values <- evaluate(columns, cbind)
  }
  values <- encode_numbers_for_mpfr(values, bits, "f(x)")
  list(
    x = encode_numbers_for_mpfr(do.call(c, columns), bits, "domain")$moments,
    values = values$moments,
    known_bits = if (constant) Inf else min(values$known_bits)
  )
}
