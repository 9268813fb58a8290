# Extrapolation of a Sobolev fit outside the data range, which is the kernel's domain.
#
# The mean is the tangent at the boundary, or constant for order 1. The Taylor remainder is modelled
# as one normal coefficient per input and side, times a power of the distance d in domain widths.

can_extrapolate <- function(predictor) {
  !is.null(predictor$settings) && is.null(predictor$settings$kernel$domain)
}

# The exponent of d: that of a Wiener process's sd (order 1) or its integral's (order 2); for higher
# orders 2, from the second derivative at the boundary.
get_remainder_exponent <- function(predictor) min(predictor$kernel$order - 0.5, 2)

# The sd of the remainder at d = 1 along `input`, for the boundary points `x`.
compute_remainder_sds <- function(predictor, x, input) {
  order <- predictor$kernel$order
  if (order < 3) {
    return(rep(sqrt(predictor$posterior$likelihood$variance / (2 * order - 1)), nrow(x)))
  }
  basis <- matrix(0, nrow(x), ncol(predictor$coding$transform))
  rows <- list(x = x, orders = 2L * (col(x) == input), basis = basis)
  curvature <- predict_rows(predictor$posterior, rows, sd = TRUE)
  sqrt(curvature$mean^2 + curvature$sd^2) * diff(predictor$kernel$domain[input, ])^2 / 2
}

# Derivative `orders` of |d|^power.
differentiate_absolute_power <- function(d, power, orders) {
  ifelse(d == 0, 0, choose(power, orders) * factorial(orders) * abs(d)^power / d^orders)
}

# Writes `rows` as linear combinations of the `stacked_rows`, which lie within the domain.
# `combine()` maps values at those to values at `rows`. `remainders` has one column of loadings per
# standard normal remainder coefficient.
build_tangent_expansion <- function(predictor, rows, with_remainders = TRUE) {
  domain <- predictor$kernel$domain
  boundary <- t(pmin(pmax(t(rows$x), domain[, 1]), domain[, 2]))
  displacement <- rows$x - boundary
  orders <- get_derivative_orders(rows)
  outward_order <- rowSums(orders * (displacement != 0))
  # The trend is evaluated exactly, so only the first block includes it. The second block cancels
  # the process for derivatives at which the tangent is 0.
  new_block <- \(orders, weights) list(orders = orders, weights = weights)
  blocks <- list(new_block(orders, 1), new_block(orders, -(outward_order > 1)))
  for (j in seq_len(ncol(boundary))) {
    has_slope <- displacement[, j] != 0 & outward_order == 0 & predictor$kernel$order > 1
    slope_orders <- orders + has_slope * (col(orders) == j)
    blocks[[j + 2]] <- new_block(slope_orders, has_slope * displacement[, j])
  }
  compute_remainders <- function(j) {
    width <- diff(domain[j, ])
    power <- get_remainder_exponent(predictor)
    sds <- compute_remainder_sds(predictor, boundary, j) * (rowSums(orders) == orders[, j])
    derivatives <- differentiate_absolute_power(displacement[, j] / width, power, orders[, j])
    remainder <- sds * derivatives / width^orders[, j]
    cbind(remainder * (displacement[, j] < 0), remainder * (displacement[, j] > 0))
  }
  remainders <- if (with_remainders) {
    do.call(cbind, lapply(seq_len(ncol(boundary)), compute_remainders))
  }
  blocks <- Filter(\(block) any(block$weights != 0), blocks)
  m <- nrow(boundary)
  stacked_rows <- list(
    x = boundary[rep(seq_len(m), length(blocks)), , drop = FALSE],
    orders = do.call(rbind, lapply(blocks, `[[`, "orders")),
    basis = rbind(rows$basis, matrix(0, m * (length(blocks) - 1), ncol(rows$basis)))
  )
  weights <- unlist(lapply(blocks, \(block) rep_len(block$weights, m)))
  combine <- \(values) unname(rowsum(weights * values, rep_len(seq_len(m), length(weights))))
  list(stacked_rows = stacked_rows, combine = combine, remainders = remainders)
}

# Like predict_in_chunks(), when `rows$outside` flags some rows as outside the domain.
predict_with_extrapolation <- function(predictor, rows, sd, cov) {
  is_outside <- rows$outside
  predict_tangents <- function(indices) {
    tangent <- build_tangent_expansion(predictor, take_rows(rows, indices), with_remainders = sd)
    result <- predict_rows(predictor$posterior, tangent$stacked_rows, sd, cov = sd)
    covariance <- if (sd) {
      tangent$combine(t(tangent$combine(result$covariance))) + tcrossprod(tangent$remainders)
    }
    sds <- if (sd) sqrt(pmax(diag(covariance), 0))
    list(mean = c(tangent$combine(result$mean)), sd = sds, covariance = covariance)
  }
  if (cov) {
    return(predict_tangents(seq_along(is_outside)))
  }
  # An sd needs the covariance of a row's terms, whose cost is quadratic in the chunk size.
  predictions <- lapply(split_into_chunks(which(is_outside), if (sd) 64 else 1e5), predict_tangents)
  inside_rows <- take_rows(rows, which(!is_outside))
  predictions$inside <- predict_in_chunks(list(predictor$posterior), inside_rows, sd, FALSE)
  input_order <- order(c(which(is_outside), which(!is_outside)))
  lapply(concatenate_predictions(predictions), `[`, input_order)
}

sample_with_extrapolation <- function(predictor, rows, nsim) {
  tangent <- build_tangent_expansion(predictor, rows)
  normals <- matrix(rnorm(ncol(tangent$remainders) * nsim), ncol = nsim)
  tangent$combine(sample_at_rows(predictor$posterior, tangent$stacked_rows, nsim)) +
    tangent$remainders %*% normals
}

# Derivative `orders` of constrained curves at displacement `d` from the `boundary` 0 or 1. Each
# column of `state` holds one curve's value and slope there. A remainder that violates convexity or
# concavity is set to 0. A monotone curve is constant beyond its stationary point, and a nonnegative
# one beyond its first zero.
extrapolate_constrained_curves <- function(predictor, boundary, d, orders, state, remainders) {
  get_sign <- \(derivative) get_constraint_sign(predictor$settings$shape, derivative)
  power <- get_remainder_exponent(predictor)
  slopes <- state[2, ] * (predictor$kernel$order > 1)
  remainders <- remainders %||% (0 * slopes)
  remainders[get_sign(2) * remainders < 0] <- 0
  remainder_slopes <- (2 * boundary - 1) * power * remainders
  stationary_distances <- abs(slopes / remainder_slopes)^(1 / (power - 1))
  stationary_distances[get_sign(1) * remainder_slopes >= 0] <- Inf
  broadcast_columns <- \(values) matrix(values, length(orders), length(slopes), byrow = TRUE)
  is_constant <- abs(d) > broadcast_columns(stationary_distances)
  d <- ifelse(is_constant, (2 * boundary - 1) * broadcast_columns(stationary_distances), d)
  evaluate_curves <- function(orders) {
    tangents <- broadcast_columns(slopes) * ((orders == 0) * d + (orders == 1))
    coefficients <- broadcast_columns(remainders)
    remainder_values <- coefficients * differentiate_absolute_power(d, power, orders)
    remainder_values[coefficients == 0] <- 0
    (orders == 0) * broadcast_columns(state[1, ]) + tangents + remainder_values
  }
  values <- evaluate_curves(orders)
  replace(values, (is_constant & orders > 0) | (get_sign(0) > 0 & evaluate_curves(0) < 0), 0)
}
