# Columns of the classes of bit64, haven and units, which the package does not import.

# A column read by readRDS() has no methods until its package is loaded.
load_column_methods <- function(x) {
  packages <- c(bit64 = "integer64", units = "units")
  for (package in names(packages)[inherits(x, packages, which = TRUE) > 0]) {
    if (!requireNamespace(package, quietly = TRUE)) {
      abort("A column of class {packages[[package]]} needs the package {package}.")
    }
  }
}

# Converts a column to a class that model.frame() and arithmetic accept. An integer64 beyond 2^53
# may be an identifier, so it keeps its class.
as_standard_column <- function(x) {
  if (!is.object(x)) {
    return(x)
  }
  load_column_methods(x)
  if (inherits(x, "POSIXlt")) {
    as.POSIXct(x)
  } else if (inherits(x, "integer64") && all(abs(x) < 2^53, na.rm = TRUE)) {
    as.double(x)
  } else {
    x
  }
}

# model.matrix() and the functions in a trend need plain numbers.
drop_numeric_classes <- function(variables) {
  for (j in which(vapply(variables, inherits, NA, c("integer64", "units")))) {
    variables[[j]] <- `dim<-`(suppressWarnings(as.double(variables[[j]])), dim(variables[[j]]))
  }
  variables
}

has_units <- function(x) inherits(x, c("difftime", "units"))

get_units_prototype <- function(x) if (has_units(x)) get_variable_prototype(x)

# Converts `x` to the units of the prototype `type`. Plain numbers are taken to be in those units.
convert_units <- function(x, type, name) {
  if (!has_units(type)) {
    return(x)
  }
  load_column_methods(type)
  if (!has_units(x)) {
    return(if (is.numeric(x)) `attributes<-`(x, c(attributes(type), list(dim = dim(x)))) else x)
  }
  with_error_context(
    {
      if (inherits(x, "difftime") && inherits(type, "units")) {
        x <- units::as_units(x)
      }
      if (inherits(x, "units") && inherits(type, "difftime")) {
        x <- as.difftime(as.double(`units<-`(x, "s")), units = "secs")
      }
      `units<-`(x, units(type))
    },
    "Cannot convert ",
    format_code(name),
    " to the units of the fit"
  )
}

# The factor of a haven-labelled vector, as from haven::as_factor(); any other `x` is unchanged.
convert_labelled_to_factor <- function(x) {
  if (!inherits(x, "haven_labelled")) {
    return(x)
  }
  labels <- attr(x, "labels", exact = TRUE)
  values <- replace(as.vector(unclass(x)), is.na(x), NA)
  levels <- sort(unique(c(values, labels)), method = "radix")
  names <- as.character(names(labels))[match(levels, labels)]
  factor(values, levels, ifelse(is.na(names), levels, names))
}
