# Shape constraints, and the quadratic programme of src/sobolev/shape.h that imposes them.
#
# A `programme` uses the input t = (x - lower)/width and the response (y/scale - height)/size. Its
# solutions are splines.

# Each shape constrains the sign of one derivative.
shape_constraints <- rbind(
  derivative = c(increasing = 1, decreasing = 1, convex = 2, concave = 2, nonnegative = 0),
  sign = c(1, -1, 1, -1, 1)
)

check_shape <- function(shape, order) {
  if (is.null(shape) || identical(shape, character())) {
    return(NULL)
  }
  elements <- if (length(shape) > 0) as.list(shape) else list(shape)
  shape <- unique(vapply(elements, check_choice, "", "shape", colnames(shape_constraints)))
  derivative <- shape_constraints["derivative", shape]
  if (anyDuplicated(derivative)) {
    is_conflicting <- derivative == derivative[duplicated(derivative)][1]
    curve <- c("constant", "straight line")[derivative[is_conflicting][1]]
    abort("`shape` is contradictory: only a {curve} is both {format_list(shape[is_conflicting])}.")
  }
  if (max(derivative) >= order) {
    abort(
      "The `shape` \"{shape[which.max(derivative)]}\" constrains derivative {max(derivative)}, so ",
      "it needs an `order` of at least {max(derivative) + 1}, not {order}."
    )
  }
  shape
}

# The sign that `shape` imposes on `derivative`, or 0 if it is unconstrained.
get_constraint_sign <- function(shape, derivative) {
  sum(shape_constraints["sign", shape][shape_constraints["derivative", shape] == derivative])
}

# Builds the quadratic programme; with_knots() adds the knots.
build_shape_problem <- function(setup, shape) {
  sites <- setup$model$sites
  order <- setup$kernel$order
  domain <- setup$kernel$domain
  degree <- min(2 * order - 1, order + 3)
  height <- if (has_intercept(setup$data$trend)) mean(range(sites$y)) else 0
  # Scale by the magnitude of y itself: `setup$residual_scale` is that of the detrended response,
  # which may be much smaller.
  size <- max(abs(sites$y - height), setup$residual_scale)
  constraints <- shape_constraints[, shape, drop = FALSE]
  programme <- list(
    shape = shape,
    order = order,
    degree = degree,
    height = height,
    size = size,
    t = (c(sites$x) - domain[1]) / (domain[2] - domain[1]),
    y = (sites$y - height) / size,
    variances = sites$relative_noise,
    covariance = sites$noise_cov,
    shapes = rbind(constraints, -height / size * (constraints["derivative", ] == 0))
  )
  c(split_trend(setup, degree), programme)
}

# Adds knots for a smoother with this `edf` and `noise_ratio`. `fine` knots are for the estimate;
# coarse ones suffice for selecting chi and for draws.
with_knots <- function(programme, noise_ratio, edf, fine = FALSE) {
  order <- programme$order
  degree <- programme$degree
  fine_count <- max(c(400, 200, 100, 100, 50, 50, 30, 30)[order], 8 * edf)
  knot_count <- if (fine) min(fine_count, 2e4) else min(12 + 3 * edf, 3000)
  knot_count <- ceiling(min(knot_count, if (!is.null(programme$covariance)) 300))
  # The bandwidth is chi^(1/(2 order)). A much smaller knot spacing only worsens the conditioning.
  chi <- noise_ratio / sum(1 / programme$variances)
  min_spacing <- max(min(chi, 1)^(1 / (2 * order)) * 10^(-6 / order), 1e-6)
  breaks <- choose_spline_breaks(programme$t, knot_count, min_spacing, edf, fine)
  # Schoenberg's approximation: a function's values at the Greville abscissae are the coefficients
  # of a spline with the same shape. This gives the interior-point method a strictly feasible start.
  knot_sums <- cumsum(c(numeric(degree), breaks, rep(1, degree - 1)))
  abscissae <- diff(knot_sums, lag = degree) / degree
  programme$breaks <- breaks
  programme$inside <- evaluate_strictly_feasible_curve(abscissae, programme)
  replace(programme, "tolerance", if (fine) 1e-8 else 1e-7)
}

evaluate_strictly_feasible_curve <- function(t, programme) {
  get_sign <- \(derivative) get_constraint_sign(programme$shape, derivative)
  values <- get_sign(1) * (t - 0.5) + get_sign(2) * (t - 0.5)^2 / 2
  if (get_sign(0) > 0) values + max(1 - programme$height / programme$size, 0) else values
}

# Trend columns that depend only on the input are part of the constrained curve; `polynomials` holds
# their monomial coefficients. The others are `covariates`, and `of_covariates` maps the trend
# coefficients to theirs.
split_trend <- function(setup, degree) {
  data <- setup$data
  transform <- setup$coding$transform
  if (is.null(data$trend$terms)) {
    return(list(polynomials = diag(1, degree + 1, ncol(transform))))
  }
  t <- (1 + cospi(0:24 / 24)) / 2
  compute_basis <- function(x) {
    extras <- data$extras[rep(1, length(x)), , drop = FALSE]
    compute_trend_basis(data, list(x = cbind(x), extras = extras))$basis
  }
  curve_basis <- compute_basis(scale_to_domain(t, setup$kernel$domain))
  if (is.null(data$extras)) {
    return(list(polynomials = as_polynomials(t, curve_basis %*% transform, degree)))
  }
  basis <- compute_trend_basis(data, data)$basis
  is_curve_column <- colSums(basis != compute_basis(c(data$x))) == 0
  covariate_transform <- transform * !is_curve_column
  site_rows <- match(seq_along(setup$model$sites$y), setup$coding$site)
  list(
    polynomials = as_polynomials(t, curve_basis %*% (transform * is_curve_column), degree),
    covariates = t(basis[site_rows, , drop = FALSE] %*% covariate_transform),
    of_covariates = covariate_transform
  )
}

scale_to_domain <- function(t, domain) domain[1] + t * (domain[2] - domain[1])

# The monomial coefficients in t of each column of `values`.
as_polynomials <- function(t, values, degree) {
  for (term_count in seq_len(degree + 1)) {
    vandermonde_qr <- qr(outer(t, seq_len(term_count) - 1, `^`), tol = 1e-14)
    if (isTRUE(all(abs(qr.resid(vandermonde_qr, values)) <= 1e-9 * max(abs(values), 0)))) {
      padding <- matrix(0, degree + 1 - term_count, ncol(values))
      return(rbind(qr.coef(vandermonde_qr, values), padding))
    }
  }
  abort("With a `shape`, `trend` must be a polynomial in the input, of degree at most {degree}.")
}

# The statistics of a solution, each with the power of `programme$size` that is its unit.
shape_statistic_exponents <- c(
  squares = 2,
  norm2 = 2,
  edf = 0,
  free_squares = 2,
  free_norm2 = 2,
  free_edf = 0,
  log_determinant = 0,
  active = 0,
  converged = 0
)

# Returns the `coefficients` at each of the `noise_ratios`. Except for draws and leave-one-out
# variants, it also returns the statistics above, with sums of squares in the model's units.
solve_shape_problem <- function(programme, penalty_weights, ...) {
  solution <- .Call(C_fit_shapes, list(problem = programme, levels = penalty_weights, ...))
  if (is.null(solution$measures)) {
    return(solution)
  }
  units <- programme$size^shape_statistic_exponents
  statistics <- lapply(seq_along(units), \(k) units[[k]] * solution$measures[, k])
  c(setNames(statistics, names(units)), solution["coefficients"])
}

# Converts solution columns to splines in t for y/scale - height, with their trend coefficients.
as_spline <- function(programme, coefficients) {
  coefficients <- programme$size * cbind(coefficients)
  spline_rows <- seq_len(length(programme$breaks) - 1 + programme$degree)
  trend <- coefficients[-spline_rows, , drop = FALSE]
  covariates <- if (!is.null(programme$of_covariates)) programme$of_covariates %*% trend
  spline <- list(coefficients = coefficients[spline_rows, , drop = FALSE], trend = trend)
  c(programme[c("degree", "breaks", "height")], spline, list(covariates = covariates))
}
