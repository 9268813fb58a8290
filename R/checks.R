# Argument checks. Each returns the value in the form that the C code takes, or stops with an error
# that names the argument and the cause.

# Numbers in [lower, upper], or in (lower, upper) if `open`, as plain doubles.
check_numbers <- function(
  x,
  arg,
  lower = -Inf,
  upper = Inf,
  open = FALSE,
  whole = FALSE,
  finite = TRUE,
  allow_na = FALSE
) {
  if (!is.numeric(x) && !(is.logical(x) && all(is.na(x)))) {
    abort("`{arg}` must be numeric, not {describe_value(x)}.")
  }
  x <- as.double(x)
  is_valid <- is_within_limits(x, lower, upper, open, whole, finite)
  if (!all(is_valid, na.rm = TRUE) || (!allow_na && anyNA(x))) {
    invalid_index <- which(!is_valid | (!allow_na & is.na(x)))[1]
    location_text <- if (length(x) > 1) paste0("; element ", invalid_index, " is ") else ", not "
    requirement <- describe_limits(lower, upper, open, whole, finite)
    abort("`{arg}` must be {requirement}{location_text}{describe_value(x[invalid_index])}.")
  }
  x
}

is_within_limits <- function(x, lower, upper, open, whole, finite) {
  is_valid <- if (finite) abs(x) < Inf else TRUE
  if (lower > -Inf) {
    is_valid <- is_valid & if (open) x > lower else x >= lower
  }
  if (upper < Inf) {
    is_valid <- is_valid & if (open) x < upper else x <= upper
  }
  if (whole) {
    is_valid <- is_valid & x == trunc(x)
  }
  is_valid
}

describe_limits <- function(lower, upper, open, whole, finite) {
  comparisons <- if (open) c("above", "below") else c("at least", "at most")
  limits <- paste(comparisons, c(format_limit(lower), format_limit(upper)))
  limits <- limits[is.finite(c(lower, upper))]
  kind <- if (whole) "a whole number" else paste0("a ", if (finite) "finite ", "number")
  toString(c(kind, if (length(limits)) format_list(limits)))
}

check_number <- function(x, arg, ...) {
  if (length(x) != 1) {
    abort("`{arg}` must be a single number, not {describe_value(x)}.")
  }
  check_numbers(x, arg, ...)
}

check_optional_number <- function(x, arg, ...) if (!is.null(x)) check_number(x, arg, ...)

check_flag <- function(x, arg) {
  if (!is.logical(x) || length(x) != 1 || is.na(x)) {
    abort("`{arg}` must be TRUE or FALSE, not {describe_value(x)}.")
  }
  x[[1]]
}

# As match.arg(): the first choice by default, and abbreviations work.
check_choice <- function(x, arg, choices) {
  if (identical(x, choices)) {
    return(choices[1])
  }
  choice_index <- if (is.character(x) && length(x) == 1) pmatch(x, choices) else NA
  if (is.na(choice_index)) {
    quoted <- format_list(dQuote(choices, FALSE), "or", max_items = Inf)
    abort("`{arg}` must be one of {quoted}, not {describe_value(x)}.")
  }
  choices[choice_index]
}

# Raises an error for arguments in `...`, so that a misspelt name is not silently ignored.
check_no_dots <- function(...) {
  if (...length() > 0) {
    argument_names <- ...names() %||% character(...length())
    is_unnamed <- argument_names %in% c(NA, "")
    labels <- replace(format_code(argument_names), is_unnamed, "an unnamed one")
    abort("Unknown argument: {format_list(labels)}.")
  }
}

check_function <- function(x, arg) {
  if (!is.function(x)) abort("`{arg}` must be a function, not {describe_value(x)}.")
}

check_range <- function(x, arg) {
  x <- check_numbers(x, arg)
  if (length(x) != 2 || x[1] >= x[2]) {
    abort("`{arg}` must be two numbers in increasing order.")
  }
  x
}

format_limit <- function(x) if (x == trunc(x) && abs(x) < 1e15) format_count(x) else format(x)
