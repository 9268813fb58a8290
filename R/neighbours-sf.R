# Converts the geometry columns of the package sf to coordinates.

# For each geometry column of `data`, how its points are read: in which `crs`, and whether with the
# Z coordinate. A column of other geometries has `is_point = FALSE`. One that `expressions` only
# pass to functions, as in st_area(geometry), has `keeps_geometry = TRUE`.
get_crs <- function(data, expressions) {
  columns <- if (is.list(data)) Filter(\(column) inherits(column, "sfc"), unclass(data))
  if (length(columns) == 0) {
    return(NULL)
  }
  argument_names <- setdiff(
    unlist(lapply(expressions, all.vars)),
    unlist(lapply(expressions, find_bare_variables))
  )
  Map(describe_geometry, columns, names(columns), names(columns) %in% argument_names)
}

# The variables of a formula that are not inside a function call.
find_bare_variables <- function(expr) {
  if (is.name(expr)) {
    as.character(expr)
  } else if (is.call(expr) && deparse1(expr[[1]]) %in% c("~", "+", "-", "*", ":", "/", "^", "(")) {
    unlist(lapply(as.list(expr)[-1], find_bare_variables))
  }
}

# Drops the geometry columns that `reader` does not use. If it lacks one, the active geometry of
# `newdata`, or `newdata` itself, takes that name.
match_geometry_columns <- function(newdata, reader) {
  if (inherits(newdata, "sfc")) {
    newdata <- new_frame(list(geometry = newdata))
  }
  is_geometry <- if (is.list(newdata)) vapply(newdata, inherits, NA, "sfc")
  unused_names <- if (any(is_geometry)) setdiff(names(newdata)[is_geometry], reader$variable_names)
  if (length(unused_names) == 0) {
    return(newdata)
  }
  columns <- unclass(newdata)
  missing_names <- setdiff(intersect(reader$variable_names, names(reader$crs)), names(columns))
  candidates <- intersect(unused_names, attr(newdata, "sf_column") %||% unused_names)
  if (length(missing_names) == 1 && length(candidates) == 1) {
    columns[[missing_names]] <- columns[[candidates]]
  }
  new_frame(columns[!names(columns) %in% unused_names], newdata, length(columns[[unused_names[1]]]))
}

describe_geometry <- function(geometry, name, keeps_geometry = FALSE) {
  check_sf_installed(name)
  crs <- sf::st_crs(geometry)
  if (keeps_geometry) {
    return(list(crs = crs, keeps_geometry = TRUE))
  }
  # lonlat() takes degrees, but some systems have other angular units.
  if (isTRUE(sf::st_is_longlat(crs)) && !grepl("^degree", crs$units_gdal, ignore.case = TRUE)) {
    crs <- sf::st_crs("OGC:CRS84")
  }
  is_point <- inherits(geometry, "sfc_POINT")
  z <- if (is_point) extract_coordinates(geometry)[, 3]
  list(crs = crs, is_point = is_point, has_z = length(unique(z[!is.na(z)])) > 1)
}

check_sf_installed <- function(name) {
  if (!requireNamespace("sf", quietly = TRUE)) {
    abort("Reading `{name}` needs the package sf.")
  }
}

# Converts an `sf` data frame to a plain one with coordinate matrices. `crs` is the result of
# get_crs() for the training data, and becomes the attribute `geometry_formats`.
convert_geometry_columns <- function(data, crs = NULL) {
  for (name in names(which(vapply(data, inherits, NA, "sfc")))) {
    check_sf_installed(name)
    # A fit saved by version 0.2.0 has one system for all columns.
    format <- if (inherits(crs, "crs")) {
      list(crs = crs, is_point = TRUE, has_z = FALSE)
    } else {
      crs[[name]] %||% describe_geometry(data[[name]], name)
    }
    column <- if (isTRUE(format$keeps_geometry)) {
      transform_geometry(data[[name]], format$crs, name)
    } else {
      as_coordinate_matrix(data[[name]], name, format)
    }
    data <- new_frame(replace(unclass(data), name, list(column)), data)
    attr(data, "geometry_formats") <- crs
  }
  data
}

# Other geometries become a placeholder of their class, which is rejected if the formula uses it.
as_coordinate_matrix <- function(geometry, name, format) {
  is_readable <- length(geometry) == 0 ||
    all(sf::st_is(geometry, c("POINT", "POLYGON", "MULTIPOLYGON")))
  if (!format$is_point || !is_readable) {
    return(structure(raw(length(geometry)), class = class(geometry)[1]))
  }
  if (length(geometry) > 0 && !inherits(geometry, "sfc_POINT")) {
    geometry <- sf::st_centroid(geometry)
  }
  x <- extract_coordinates(transform_geometry(geometry, format$crs, name))
  if (format$has_z && any(is.na(x[, 3]) & !is.na(x[, 1]))) {
    abort("The points of `{name}` need a Z coordinate, which is an input.")
  }
  if (sf::st_axis_order() && has_northing_first(format$crs)) {
    x[, 1:2] <- x[, 2:1]
  }
  columns <- seq_len(2 + format$has_z)
  if (!isTRUE(sf::st_is_longlat(format$crs))) {
    return(`colnames<-`(x, c(".x", ".y", ".z"))[, columns, drop = FALSE])
  }
  x <- cbind(lonlat(x[, 1], x[, 2]), x[, 3])
  colnames(x) <- paste0(name, c(".lon", ".lat", ".z"))
  structure(x[, columns, drop = FALSE], class = lonlat_class)
}

transform_geometry <- function(geometry, crs, name) {
  if (length(geometry) == 0 || sf::st_crs(geometry) == crs) {
    return(geometry)
  }
  if (is.na(crs) || is.na(sf::st_crs(geometry))) {
    side <- if (is.na(crs)) "`newdata` but not in the fit" else "the fit but not in `newdata`"
    abort("`{name}` has a coordinate reference system in {side}; set it with `sf::st_set_crs()`.")
  }
  with_error_context(sf::st_transform(geometry, crs), "Cannot transform ", format_code(name))
}

# The first two coordinates and Z, which is NA if absent. A measure M is not a coordinate.
extract_coordinates <- function(points) {
  coordinates <- sf::st_coordinates(points)
  z <- if ("Z" %in% colnames(coordinates)) coordinates[, "Z"] else rep(NA_real_, length(points))
  matrix(as.double(c(coordinates[, 1:2], z)), ncol = 3)
}

# Under st_axis_order(TRUE), coordinates follow the order of the axes in the system's WKT.
has_northing_first <- function(crs) {
  axes <- regmatches(crs$wkt, gregexpr('AXIS\\["[^"]*",\\w+', crs$wkt))[[1]]
  isTRUE(endsWith(axes[1], ",north") && endsWith(axes[2], ",east")) ||
    grepl('"northing', axes[1], ignore.case = TRUE)
}
