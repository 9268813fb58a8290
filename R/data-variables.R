# The user's variables of a fit, as coordinates for effects, plots, designs and Sobol indices. A
# point is a row of a double matrix, and encode_points() reads it as predict() reads `newdata`, so
# that `x` moves `I(x^2)`, the trend and the offsets. A `variables` object has
#   inputs, x   the metadata (data-inputs.R) and training values of the coordinates
#   values      for each coordinate that indexes a finite set of values, that set
#   frame       the training values of the variables, a matrix variable being several coordinates
#   owners      the column of `frame` of each coordinate. The other columns are those that only
#               offsets use; by default they are as in the `reference` row, of median offset
#   omits_offset   TRUE if the `offset` argument varies and has no variables; by default it is 0
#   is_plain    TRUE if the coordinates are the kernel's inputs, and no offset depends on them
#   longitude   the `column` of a longitude, and the `origin` of its 360 degrees in the user's data
#   data        the fit's observations

# Of the variables that the readers of `data` need, those that it stores in no other field.
collect_source_variables <- function(data, find_variables) {
  names <- union(data$reader$variable_names, data$given_offset_reader$variable_names)
  names <- setdiff(names, c(data$inputs$names, names(data$extras)))
  variables <- Filter(is.atomic, find_variables(names))
  if (length(variables)) new_frame(variables)
}

# The same for `m` new rows, which may lack the variables of the `offset` argument.
read_source_variables <- function(data, newdata, m) {
  if (!is.null(data$source_variables)) {
    variables <- read_newdata_variables(data$reader, newdata)
    types <- c(data$reader$types, data$given_offset_reader$types)
    new_frame(lapply(setNames(nm = names(data$source_variables)), \(name) {
      column <- cast_to_prototype(variables[[name]] %||% rep(NA, m), types[[name]], name, "newdata")
      if (is.integer(data$source_variables[[name]])) restore_integer(column) else column
    }))
  }
}

# With `as_inputs`, or if a variable is not stored, derived inputs such as log(x) are coordinates.
get_user_variables <- function(data, as_inputs = FALSE, reference = find_median_offset_row(data)) {
  force(reference)
  frame <- build_input_frame(data$inputs, data$x, c(data$extras, data$source_variables))
  if (as_inputs || !all(data$reader$variable_names %in% names(frame))) {
    data$reader <- NULL
  }
  for (name in intersect(data$inputs$sphere$label, names(frame))) {
    class(frame[[name]]) <- lonlat_class
  }
  required_names <- data$reader$variable_names %||% c(data$inputs$names, names(data$extras))
  offset_names <- data$given_offset_reader$variable_names
  frame <- frame[intersect(c(required_names, offset_names), names(frame))]
  term_names <- intersect(names(Filter(is.atomic, frame)), list_term_variables(data))
  has_offset_variables <- length(offset_names) > 0 && all(offset_names %in% names(frame))
  omits_offset <- !has_offset_variables && is_nonconstant(data$offset)
  if (!has_offset_variables || !any(offset_names %in% term_names)) {
    data$given_offset_reader <- NULL
  }
  columns <- as_column_list(frame[term_names], "data")
  has_plain_inputs <- identical(names(columns), data$inputs$names)
  variables <- list(
    inputs = data$inputs,
    x = data$x,
    values = vector("list", length(columns)),
    frame = frame,
    owners = rep(term_names, vapply(frame[term_names], NCOL, 0L)),
    reference = reference,
    omits_offset = omits_offset,
    is_plain = has_plain_inputs &&
      is.null(data$extras %||% data$given_offset_reader) &&
      length(data$trend$levels) == 0,
    data = data
  )
  if (!variables$is_plain && length(columns)) {
    variables <- with_coordinates(variables, columns)
  }
  with_contiguous_longitudes(variables)
}

# The names that the inputs and the trend use, other than in offsets.
list_term_variables <- function(data) {
  terms <- data$trend$terms
  is_term <- rowSums(cbind(attr(terms, "factors"), 0)) > 0
  calls <- c(data$reader$inputs, get_term_variables(terms)[which(is_term)])
  c(data$inputs$names, unlist(lapply(calls, all.vars)))
}

find_median_offset_row <- function(data) {
  offsets <- compute_row_offsets(data)
  indices <- which(rep_len(is_informative_row(data), length(offsets)))
  if (length(offsets) > 1) indices[order(offsets[indices])][(length(indices) + 1) %/% 2] else 1
}

with_coordinates <- function(variables, columns) {
  inputs <- variables$data$inputs
  is_whole <- vapply(columns, is_integer_valued, NA) |
    names(columns) %in% inputs$names[inputs$is_whole]
  read_coordinates <- function(is_finite_set) {
    for (j in which(is_finite_set)) {
      variables$values[[j]] <- sort(unique(columns[[j]]))
      labels <- format_level_values(variables$values[[j]])
      columns[[j]] <- factor(format_level_values(columns[[j]]), unique(labels))
      variables$values[[j]] <- variables$values[[j]][!duplicated(labels)]
    }
    variables[c("x", "inputs")] <- read_inputs(columns, "data")[c("x", "inputs")]
    variables$inputs[c("named", "is_whole")] <- list(inputs$named, unname(is_whole))
    variables
  }
  is_label <- vapply(columns, \(x) is.character(x) || inherits(x, c("factor", "integer64")), NA)
  continuous <- read_coordinates(is_label)
  is_scalar <- names(columns) %in% variables$owners
  is_code <- vapply(seq_along(columns), FUN.VALUE = NA, \(j) {
    is_scalar[j] && !is_label[j] && !accepts_intermediate_values(continuous, j)
  })
  if (any(is_code)) read_coordinates(is_label | is_code) else continuous
}

# Whether the encoder accepts values between the observed ones of coordinate `j`. It does not for
# `dose` in factor(dose), or in any other call that makes the value a label.
accepts_intermediate_values <- function(variables, j) {
  index <- find_complete_rows(variables)
  index <- index[order(variables$x[index, j])]
  gaps <- diff(variables$x[index, j])
  selected <- which(gaps > 0)[select_evenly_spaced_indices(sum(gaps > 0), 200)]
  x <- variables$x[index[selected], , drop = FALSE]
  x[, j] <- x[, j] + gaps[selected] / 2
  length(selected) == 0 || is_encodable(variables, x, index[selected])
}

is_encodable <- function(variables, x, index = NULL) {
  rows <- tryCatch(suppressWarnings(encode_points(variables, x, index)), rkhs_error = \(e) NULL)
  !is.null(rows) && is.null(attr(rows$x, "types")) && is.finite(sum(rows$x, rows$basis))
}

# An `na.action` may impute an input without imputing its variables.
find_complete_rows <- function(variables) which(!is.na(rowSums(variables$x)))

# Data with no wider gap in longitude cover the globe, so their own convention is kept.
max_global_longitude_gap <- 90

# Moves the cut of the circle of longitudes into the widest gap of the data.
with_contiguous_longitudes <- function(variables) {
  inputs <- variables$data$inputs
  j <- match(inputs$names[inputs$sphere$columns[1]], variables$inputs$names)
  if (length(j) == 0 || is.na(j)) {
    return(variables)
  }
  sphere_names <- inputs$names[inputs$sphere$columns]
  variables$inputs$sphere$columns <- match(sphere_names, variables$inputs$names)
  lon <- variables$x[, j]
  origin <- if (min(lon, na.rm = TRUE) < 0) -180 else 0
  sorted <- sort(wrap_longitudes(lon, origin))
  gaps <- diff(c(sorted, sorted[1] + 360))
  if (max(gaps) > max(max_global_longitude_gap, 360 - diff(range(lon, na.rm = TRUE)))) {
    cut <- sorted[which.max(gaps)] + max(gaps) / 2
    variables$x[, j] <- wrap_longitudes(lon, if (cut > 180) cut - 360 else cut)
  }
  c(variables, list(longitude = list(column = j, origin = origin)))
}

# Adds multiples of 360, so that the result is in [origin, origin + 360].
wrap_longitudes <- function(lon, origin) {
  lon - 360 * floor((lon - origin) / 360) * (lon != origin + 360)
}

# The variables of the fit's rows followed by any query `rows` of `newdata`.
get_joint_variables <- function(data, rows, newdata, as_inputs = FALSE) {
  if (is.null(rows)) {
    return(get_user_variables(data, as_inputs))
  }
  rows$source_variables <- read_source_variables(data, newdata, nrow(rows$x))
  data$inputs$types <- attr(rows$x, "types") %||% data$inputs$types
  reference <- find_median_offset_row(data)
  for (name in c("x", "extras", "source_variables")) {
    data[[name]] <- rbind(data[[name]], rows[[name]])
  }
  get_user_variables(data, as_inputs, reference)
}

decode_coordinate <- function(variables, j, values) {
  finite_set <- variables$values[[j]]
  finite_set[values] %||% decode_column(values, variables$inputs$types[[j]])
}

restore_longitudes <- function(variables, x) {
  for (j in variables$longitude$column) {
    x[, j] <- wrap_longitudes(x[, j], variables$longitude$origin)
  }
  x
}

# The points `x` as `newdata`. The offsets' variables are those of the training rows `index`.
decode_points <- function(variables, x, index = NULL) {
  x <- restore_longitudes(variables, x)
  index <- index %||% rep(variables$reference, nrow(x))
  frame <- lapply(variables$frame, slice_rows, index)
  for (name in unique(variables$owners)) {
    j <- which(variables$owners == name)
    frame[[name]] <- if (is.matrix(frame[[name]])) {
      layout <- attributes(variables$frame[[name]])
      layout[c("dim", "dimnames")] <- list(c(nrow(x), length(j)), list(NULL, layout$dimnames[[2]]))
      `attributes<-`(x[, j], layout)
    } else {
      decode_coordinate(variables, j, x[, j])
    }
  }
  new_frame(frame, n = nrow(x))
}

# Query rows at the points `x`, with random effects of 0. Offsets are those of the training rows
# `index`, if given.
encode_points <- function(variables, x, index = NULL) {
  data <- variables$data
  if (variables$is_plain) {
    rows <- list(x = restore_longitudes(variables, x))
  } else {
    frame <- decode_points(variables, x, index)
    rows <- read_newdata_rows(data, frame)["x"]
    rows$extras <- if (!is.null(data$extras)) frame[names(data$extras)]
    rows$basis <- evaluate_trend(data$trend, data$inputs, rows$x, rows$extras)
  }
  rows$offset <- if (!is.null(data$given_offset_reader)) {
    resolve_newdata_offset(data, frame, NULL, nrow(x))
  } else if (!is.null(index) || !variables$omits_offset) {
    data$offset[index %||% rep(variables$reference, nrow(x))]
  }
  rows
}

# The variables that only offsets use, in the reference row.
get_offset_variables <- function(variables) {
  frame <- variables$frame
  lapply(frame[setdiff(names(frame), variables$owners)], slice_rows, variables$reference)
}

# `size` values of coordinate `j` between its `limits`, or the observed ones of a discrete one.
build_coordinate_grid <- function(variables, j, size, limits = NULL) {
  observed <- variables$x[is_informative_row(variables$data), j]
  if (variables$inputs$categorical[j] == 1 || is.logical(variables$inputs$types[[j]])) {
    return(sort(unique(observed)))
  }
  limits <- limits %||% range(observed, na.rm = TRUE)
  unique(replace(seq(limits[1], limits[2], length.out = size), size, limits[2]))
}
