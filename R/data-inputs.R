# Converts user inputs to a double matrix. `inputs` holds the metadata needed to encode further
# points in the same way:
#   names        for messages and `dims`
#   named        whether the user supplied the names, so that new columns are matched by name
#   categorical  1 for a factor, whose column holds its codes
#   is_whole     per input, whether it is integer, logical or Date; NULL if none is
#   output       see outputs-fit.R
#   sphere       see data-sphere.R
#   types        a zero-length prototype of each column; NULL if all are plain numeric

read_inputs <- function(x, arg) {
  is_plain <- is_plain_numeric(x)
  columns <- if (!is_plain) as_column_list(x, arg)
  d <- if (is_plain) NCOL(x) else length(columns)
  if (d == 0) {
    abort("`{arg}` has no columns.")
  }
  names <- if (is_plain) colnames(x) else names(columns)
  named <- !is.null(names) && !anyNA(names) && all(nzchar(names)) && !anyDuplicated(names)
  if (!named) {
    names <- if (d == 1) "x" else paste0("x", seq_len(d))
  }
  inputs <- list(names = names, named = named, categorical = integer(d))
  is_whole <- if (is_plain) {
    rep(is.integer(x), d)
  } else {
    unname(vapply(columns, is_integer_valued, NA))
  }
  inputs$is_whole <- if (any(is_whole)) is_whole
  inputs$sphere <- if (!is_plain) find_sphere_input(x)
  if (is_plain) {
    return(list(x = as_double_matrix(x, d), inputs = inputs))
  }
  inputs$types <- Map(get_column_prototype, columns, names, arg)
  inputs$categorical <- as.integer(vapply(inputs$types, is.factor, NA))
  list(x = encode_columns(columns, arg, inputs), inputs = inputs)
}

is_integer_valued <- function(column) {
  is.integer(column) || is.logical(column) || inherits(column, "Date")
}

new_empty_inputs <- function(n) {
  inputs <- list(names = character(), named = TRUE, categorical = integer())
  list(x = matrix(0, n, 0), inputs = inputs)
}

# Encodes `x` according to `inputs`. New factor levels get additional codes, except in the inputs
# named in `closed`, where they are an error.
match_inputs <- function(x, arg, inputs, closed = NULL) {
  d <- length(inputs$names)
  is_plain <- is_plain_numeric(x)
  # A vector of length d is a single point.
  if (is_plain && d > 1 && length(x) == d && !is.matrix(x)) {
    x <- rbind(x)
  }
  columns <- if (!is_plain) as_column_list(x, arg)
  column_names <- if (is_plain) colnames(x) else names(columns)
  column_count <- if (is_plain) NCOL(x) else length(columns)
  column_indices <- match_input_columns(column_names, column_count, arg, inputs)
  if (!is_plain) {
    return(encode_columns(columns[column_indices], arg, inputs, closed))
  }
  x <- as_double_matrix(x, column_count)
  if (!identical(column_indices, seq_len(column_count))) {
    x <- x[, column_indices, drop = FALSE]
  }
  if (is.null(inputs$types)) x else encode_columns(split_matrix_columns(x), arg, inputs, closed)
}

match_input_columns <- function(column_names, column_count, arg, inputs) {
  d <- length(inputs$names)
  column_indices <- match(inputs$names, column_names)
  if (!anyNA(column_indices)) {
    duplicate_names <- if (anyDuplicated(column_names)) {
      intersect(inputs$names, column_names[duplicated(column_names)])
    }
    if (length(duplicate_names)) {
      abort("`{arg}` has two columns named `{duplicate_names[1]}`.")
    }
    return(column_indices)
  }
  if (inputs$named && !is.null(column_names)) {
    abort(
      "`{arg}` lacks the column {format_list(format_code(inputs$names[is.na(column_indices)]))}."
    )
  }
  if (column_count != d) {
    abort("`{arg}` must have {d} column{?s}, not {column_count}.")
  }
  seq_len(d)
}

is_plain_numeric <- function(x) is.numeric(x) && !is.object(x) && length(dim(x)) <= 2

as_double_matrix <- function(x, d) {
  if (is.matrix(x) && is.double(x) && length(attributes(x)) == 1) {
    return(x)
  }
  x <- as.double(x)
  dim(x) <- c(length(x) %/% max(d, 1), d)
  x
}

# Returns a list of vectors. A matrix column of a data frame, as from poly(), is split by column.
as_column_list <- function(x, arg) {
  split_matrix <- function(x) {
    x <- if (has_units(x)) x else unclass(x)
    setNames(lapply(seq_len(ncol(x)), \(j) x[, j]), colnames(x))
  }
  if (!is.data.frame(x)) {
    x <- as_standard_column(x)
  }
  if (is.null(x) || length(dim(x)) > 2 || !(is.atomic(x) || is.list(x))) {
    abort("`{arg}` must be a vector, matrix or data frame, not {describe_value(x)}.")
  }
  if (!is.list(x)) {
    return(if (is.matrix(x)) split_matrix(x) else list(x))
  }
  flatten_columns <- function() {
    parts <- lapply(x, function(column) {
      parts <- if (is.matrix(column)) split_matrix(column) else list(as_standard_column(column))
      if (length(parts) == 1) unname(parts) else parts
    })
    prefixes <- ifelse(vapply(x, inherits, NA, "rkhs_lonlat"), "", names(x) %||% "")
    do.call(c, c(list(list()), unname(Map(label_matrix_columns, parts, prefixes))))
  }
  columns <- if (any(vapply(x, is.matrix, NA))) flatten_columns() else lapply(x, as_standard_column)
  if (length(unique(lengths(columns))) > 1) {
    abort("The columns of `{arg}` differ in length.")
  }
  if (is.null(names(x))) unname(columns) else columns
}

label_matrix_columns <- function(parts, name) {
  suffix <- if (length(parts) > 1) names(parts) %||% seq_along(parts)
  setNames(parts, paste0(name, suffix)[seq_along(parts)])
}

get_column_prototype <- function(column, name, arg) {
  if (!get_value_kind(column) %in% c("factor", "Date", "POSIXct", "difftime", "numeric")) {
    reject_column(column, name, arg)
  }
  get_variable_prototype(column)
}

get_value_kind <- function(x) {
  kinds <- c("factor", "Date", "POSIXct", "difftime")
  matching_kinds <- if (is.object(x)) kinds[inherits(x, kinds, which = TRUE) > 0]
  if (length(matching_kinds)) {
    matching_kinds[1]
  } else if (is.numeric(x) || is.logical(x)) {
    "numeric"
  } else {
    class(x)[1]
  }
}

# A zero-length vector with the type and attributes of `x`; NULL unless `x` is a vector or matrix.
get_variable_prototype <- function(x) {
  if (get_value_kind(x) == "numeric" && !has_units(x)) {
    if (is.logical(x)) logical() else numeric()
  } else if (is.atomic(x)) {
    `attr<-`(unname(x[0]), "contrasts", NULL)
  }
}

# Casts `column` to the prototype `type`. Factor labels may have any atomic type. Other columns must
# match the kind of `type`: a number for a date, or a string for a number, would be misread.
cast_to_prototype <- function(column, type, name, arg) {
  if (is.object(column) && !is.factor(column)) {
    column <- as_standard_column(column)
  }
  if (is.null(type)) {
    column
  } else if (is.logical(column) && is.null(dim(column)) && all(is.na(column))) {
    type[rep(NA_integer_, length(column))]
  } else if (is.factor(type) && is.atomic(column)) {
    encode_factor(column, levels(type), class(type))
  } else if (is.character(type) && is.factor(column)) {
    as.character(column)
  } else {
    cast_numeric_column(column, type, name, arg)
  }
}

cast_numeric_column <- function(column, type, name, arg) {
  if (get_value_kind(column) != get_value_kind(type)) {
    abort(
      "Column `{name}` of `{arg}` must be {get_value_kind(type)} as before, not ",
      "{get_value_kind(column)}."
    )
  }
  if (is.object(type) && has_units(type)) {
    column <- convert_units(column, type, name)
  } else if (inherits(type, "POSIXct")) {
    attr(column, "tzone") <- attr(type, "tzone")
  } else if (!is.object(column) && (is.double(type) || all(column %in% c(0, 1, NA)))) {
    storage.mode(column) <- typeof(type)
  }
  column
}

reject_column <- function(column, name, arg) {
  example <- if (is.character(column)) paste(", such as", describe_value(column[1]))
  abort(
    "Column `{name}` of `{arg}` is {class(column)[1]}{example}; convert it to numeric or a factor."
  )
}

# If there are new levels, the result has an attribute `types` with the extended prototypes.
encode_columns <- function(columns, arg, inputs, closed = NULL) {
  x <- matrix(0, length(columns[[1]]), length(columns))
  for (j in seq_along(columns)) {
    type <- inputs$types[[j]] %||% numeric()
    name <- inputs$names[j]
    if (is.character(columns[[j]]) && !is.factor(type)) {
      reject_column(columns[[j]], name, arg)
    }
    column <- cast_to_prototype(columns[[j]], type, name, arg)
    x[, j] <- as.double(column)
    if (nlevels(column) > nlevels(type)) {
      if (name %in% closed) {
        abort(
          "Column `{name}` of `{arg}` has the new level ",
          "{describe_value(levels(column)[nlevels(type) + 1])}, for which `trend` has no ",
          "coefficient."
        )
      }
      attr(x, "types") <- replace(attr(x, "types") %||% inputs$types, j, list(column[0]))
    }
  }
  x
}

# The inverse of encode_columns(), for one column. A new level becomes NA.
decode_column <- function(values, type) {
  if (is.factor(type)) {
    values <- as.integer(replace(values, values > nlevels(type), NA))
  } else if (is.logical(type)) {
    values <- as.logical(values)
  }
  attributes(values) <- attributes(type)
  values
}

# A data frame whose columns may be matrices, with the row names of `template`.
new_frame <- function(columns, template = NULL, n = NROW(columns[[1]])) {
  row_names <- if (is.data.frame(template)) .row_names_info(template, 0)
  structure(columns, class = "data.frame", row.names = row_names %||% .set_row_names(n))
}

# A data frame of the response `y`, if any, the inputs in their original classes, and `extras`.
build_input_frame <- function(inputs, x, extras = NULL, y = NULL, response = NULL) {
  columns <- lapply(seq_along(inputs$names), \(j) decode_column(x[, j], inputs$types[[j]]))
  columns <- c(setNames(columns, inputs$names), extras)
  if (is.null(y)) {
    return(new_frame(columns, n = nrow(x)))
  }
  name <- make.unique(c(names(columns), response))[length(columns) + 1]
  new_frame(c(setNames(list(y), name), columns))
}

check_finite_inputs <- function(x, arg, inputs, allow_na = FALSE, rows = seq_len(nrow(x))) {
  if (is.finite(sum(x, na.rm = allow_na))) {
    return(invisible())
  }
  invalid_cells <- which(if (allow_na) is.infinite(x) else !is.finite(x), arr.ind = TRUE)
  if (length(invalid_cells)) {
    abort(
      "Column `{inputs$names[invalid_cells[1, 2]]}` of `{arg}` is ",
      "{x[invalid_cells[1, , drop = FALSE]]} in row {rows[invalid_cells[1, 1]]}."
    )
  }
}

# Avoids a copy if `x` has one column.
get_input_column <- function(x, j) if (ncol(x) == 1) x else x[, j]

compute_input_limits <- function(x, j) {
  column <- get_input_column(x, j)
  c(min(column), max(column))
}

compute_input_ranges <- function(x) {
  vapply(seq_len(ncol(x)), \(j) sum(c(-1, 1) * compute_input_limits(x, j)), 0)
}
