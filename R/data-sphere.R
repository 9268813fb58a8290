#' Points on the globe
#'
#' In the formula of [gp_fit()], `lonlat(lon, lat)` makes two variables one point on a sphere of
#' radius 6,371 km. Distances are chords, and the two share one length-scale, in km. So longitudes
#' 330 and -30 are the same, and turning the globe changes nothing.
#'
#' Either name in a kernel's `dims` stands for both. The kernel must be radial, or a product of
#' radial ones, and has no derivatives in them.
#'
#' An `sf` data frame of points needs no `lonlat()`: put its `geometry` in the formula. Projected
#' points are two plain inputs, and a Z coordinate that varies is one more. New points are
#' transformed to the reference system that their column had in the fit; it is an error if only one
#' of the two has a system. New polygons, such as the cells of a grid, stand for their centroids.
#' `newdata` may name its geometry differently, or be a bare geometry. A column that the formula
#' only passes to functions, as in `st_area(geometry)`, stays a geometry.
#'
#' @param lon,lat Numbers: degrees east and north.
#' @return A matrix of two columns, with the class `rkhs_lonlat`.
#' @seealso `vignette("spatial")`
#' @examples
#' gp_fit(depth ~ lonlat(long, lat), quakes[1:200, ])
#' @export
lonlat <- function(lon, lat) {
  names <- make.unique(c(deparse1(substitute(lon)), deparse1(substitute(lat))))
  lon <- check_numbers(lon, "lon", -720, 720, allow_na = TRUE)
  lat <- check_numbers(lat, "lat", -90, 90, allow_na = TRUE)
  if (length(lon) != length(lat)) {
    abort("`lon` and `lat` must have the same length.")
  }
  structure(matrix(c(lon, lat), ncol = 2, dimnames = list(NULL, names)), class = lonlat_class)
}

lonlat_class <- c("rkhs_lonlat", "matrix", "array")

earth_radius <- 6371

# The `sphere` field of `inputs`: its two `columns`, the `label` of its term and, in a fit, the
# rotation matrix `axes`. NULL if there is no lonlat() input.
find_sphere_input <- function(x) {
  parts <- if (is.list(x)) x else list(x)
  sphere_index <- which(vapply(parts, inherits, NA, "rkhs_lonlat"))
  if (length(sphere_index) > 1) {
    abort("The inputs may have only one `lonlat()`.")
  }
  if (length(sphere_index)) {
    offset <- sum(vapply(parts[seq_len(sphere_index - 1)], NCOL, 0L))
    list(columns = offset + 1:2, label = names(parts)[sphere_index])
  }
}

# sinpi() and cospi() are exact at the poles, where all longitudes must map to one point.
convert_to_unit_vectors <- function(degrees) {
  lon <- degrees[, 1] %% 360 / 180
  lat <- degrees[, 2] / 180
  if (any(abs(lat) > 0.5, na.rm = TRUE)) {
    abort("A latitude must lie between -90 and 90.")
  }
  cbind(cospi(lat) * cospi(lon), cospi(lat) * sinpi(lon), sinpi(lat))
}

# Stores the principal axes of the points, signed so that the skewness is positive. Subsamples,
# priors and neighbour sets then do not depend on the orientation of the coordinate system.
with_sphere_axes <- function(data) {
  if (!is.null(data$inputs$sphere)) {
    vectors <- convert_to_unit_vectors(data$x[, data$inputs$sphere$columns, drop = FALSE])
    centred <- scale(vectors, scale = FALSE)
    axes <- eigen(crossprod(centred), symmetric = TRUE)$vectors
    data$inputs$sphere$axes <- t(t(axes) * ifelse(colSums((centred %*% axes)^3) < 0, -1, 1))
  }
  data
}

# The points passed to the kernel: two Cartesian coordinates replace the sphere's columns, and the
# third is appended. With no inputs, all points are 0.
as_kernel_points <- function(inputs, x) {
  sphere <- inputs$sphere
  if (is.null(sphere)) {
    return(if (ncol(x) > 0) x else matrix(0, nrow(x), 1))
  }
  vectors <- convert_to_unit_vectors(x[, sphere$columns, drop = FALSE])
  axes <- earth_radius * (sphere$axes %||% diag(3))
  x <- cbind(x, numeric(nrow(x)))
  # BLAS may round equal rows differently, so the matrix product is expanded.
  x[, c(sphere$columns, ncol(x))] <- outer(vectors[, 1], axes[1, ]) +
    outer(vectors[, 2], axes[2, ]) +
    outer(vectors[, 3], axes[3, ])
  x
}

as_kernel_orders <- function(inputs, orders) {
  if (is.null(orders) || is.null(inputs$sphere)) orders else cbind(orders, integer(nrow(orders)))
}

# The columns of as_kernel_points() for input `column`; all three for the sphere's first column.
get_kernel_point_columns <- function(inputs, column) {
  is_sphere <- isTRUE(column == inputs$sphere$columns[1])
  if (is_sphere) c(inputs$sphere$columns, length(inputs$names) + 1L) else column
}

# The ranges of the kernel's columns. The three sphere coordinates share their maximum range.
compute_kernel_point_ranges <- function(inputs, x) {
  ranges <- compute_input_ranges(x)
  sphere_columns <- get_kernel_point_columns(inputs, inputs$sphere$columns[1])
  replace(ranges, sphere_columns, max(ranges[sphere_columns], 0))
}

# Returns a suggestion if two plain inputs look like degrees that span more than 20; else NULL.
suggest_lonlat <- function(data) {
  names <- data$inputs$names
  lon <- grep("^(lon|lng)", names, ignore.case = TRUE)[1]
  lat <- grep("^lat", names, ignore.case = TRUE)[1]
  if (!is.null(data$inputs$sphere) || anyNA(c(lon, lat))) {
    return(NULL)
  }
  are_degrees <- max(abs(data$x[, lon])) <= 360 && max(abs(data$x[, lat])) <= 90
  if (are_degrees && max(compute_input_ranges(data$x)[c(lon, lat)]) > 20) {
    format_message(
      "If `{names[lon]}` and `{names[lat]}` are degrees, put `lonlat({names[lon]}, {names[lat]})` ",
      "in the formula, so that distances are those on the globe."
    )
  }
}
