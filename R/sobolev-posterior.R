# The posterior of a shape-constrained fit.
#
# If the unconstrained fit violates the constraints, the mean is `predictor$spline` and the class is
# "rkhs_shaped". Uncertainty comes from unconstrained draws, each projected onto the feasible set by
# `predictor$programme`; that is the class "rkhs_projected". Unlike draws under a truncated prior,
# projected draws can be locally constant, so their bands cover a true function that is.

# Returns one column per spline. `remainders` are used outside the domain; see
# extrapolate_constrained_curves().
evaluate_constrained_splines <- function(predictor, rows, spline, remainders = NULL) {
  domain <- predictor$kernel$domain
  width <- domain[2] - domain[1]
  t <- (c(rows$x) - domain[1]) / width
  orders <- as.integer(rows$orders %||% integer(length(t)))
  evaluate_at <- function(t, orders) {
    intercept <- spline$height * (orders == 0)
    intercept + .Call(C_spline_values, list(spline = spline, t = t, orders = orders))
  }
  values <- evaluate_at(t, orders)
  for (boundary in 0:1) {
    outside_indices <- which(if (boundary == 1) c(rows$x) > domain[2] else c(rows$x) < domain[1])
    if (length(outside_indices)) {
      state <- evaluate_at(as.double(c(boundary, boundary)), 0:1)
      values[outside_indices, ] <- extrapolate_constrained_curves(
        predictor,
        boundary,
        t[outside_indices] - boundary,
        orders[outside_indices],
        state,
        remainders[boundary + 1, ]
      )
    }
  }
  # Clamp to the constraints, which only rounding error can violate here.
  for (derivative in shape_constraints["derivative", predictor$settings$shape]) {
    sign <- get_constraint_sign(predictor$settings$shape, derivative)
    values[which(orders == derivative & sign * values < 0)] <- 0
  }
  predictor$coding$scale * values / width^orders
}

# The contribution of the covariates and the offset to the mean.
evaluate_covariate_terms <- function(predictor, rows, spline) {
  if (is.null(spline$covariates) && !has_offset(predictor$data$trend)) {
    return(0)
  }
  trend <- compute_trend_basis(predictor$data, rows)
  covariates <- if (!is.null(spline$covariates)) trend$basis %*% spline$covariates
  trend$offset + predictor$coding$scale * (covariates %||% 0)
}

evaluate_constrained_fit <- function(predictor, rows, spline, remainders = NULL) {
  values <- evaluate_constrained_splines(predictor, rows, spline, remainders) +
    evaluate_covariate_terms(predictor, rows, spline)
  values[!is_predictable_row(predictor, rows), ] <- NA
  values
}

#' @export
evaluate_posterior.rkhs_shaped <- function(predictor, rows, sd = FALSE, cov = FALSE, level = NULL) {
  posterior <- if (sd || cov) NextMethod() else list()
  compute_mean <- \() c(evaluate_constrained_fit(predictor, rows, predictor$spline))
  posterior$mean <- if (sd || cov) suppressWarnings(compute_mean()) else compute_mean()
  posterior
}

#' @export
compute_training_means.rkhs_shaped <- function(predictor) {
  evaluate_posterior(predictor, predictor$data)$mean
}

# A fit of format 1 has no `programme`, so unconstrained draws are recentred on the spline.
#' @export
sample_posterior.rkhs_shaped <- function(predictor, rows, nsim) {
  evaluate_mean <- \(evaluate) suppressWarnings(evaluate(predictor, rows)$mean)
  NextMethod() + (evaluate_mean(evaluate_posterior) - evaluate_mean(evaluate_posterior.default))
}

# Projection reduces the variance of the draws but not the bias at a slope discontinuity. So the
# draws are undersmoothed, and their sd is multiplied by this factor. Over simulated functions with
# constant segments, that raised the coverage of 95% bands from 86% to 92% at a similar interval
# score.
draw_sd_inflation <- 1.25

# Returns a function of `rows` that evaluates one projected draw per column of `normals`.
new_projected_sampler <- function(predictor, normals) {
  programme <- predictor$programme
  likelihood <- predictor$posterior$likelihood
  t_inflation <- qt(0.975, max(count_observations(predictor$data) - predictor$edf, 2)) /
    qnorm(0.975)
  noise_sd <- draw_sd_inflation * t_inflation * sqrt(likelihood$variance * likelihood$noise_ratio)
  noise_ratios <- rep(likelihood$noise_ratio / undersmoothing_factor, ncol(normals))
  noise <- noise_sd / programme$size * normals[-(1:2), ]
  solution <- solve_shape_problem(programme, noise_ratios, noise = noise)
  spline <- as_spline(programme, solution$coefficients)
  remainders <- compute_remainder_sds(predictor, t(predictor$kernel$domain), 1) *
    normals[1:2, , drop = FALSE]
  function(rows) evaluate_constrained_fit(predictor, rows, spline, remainders)
}

count_normals_per_draw <- function(programme) {
  2 + length(programme$inside) + ncol(programme$polynomials)
}

#' @export
sample_posterior.rkhs_projected <- function(predictor, rows, nsim) {
  normal_count <- count_normals_per_draw(predictor$programme)
  check_memory(5 * normal_count * nsim, "This simulation", "Lower `nsim`.")
  new_projected_sampler(predictor, matrix(rnorm(normal_count * nsim), normal_count))(rows)
}

# A deterministic sampler of 64 to 400 draws; the count decreases with the cost of a draw.
new_fixed_seed_sampler <- function(predictor, inflation = 1) {
  normal_count <- count_normals_per_draw(predictor$programme)
  draw_count <- max(64, min(400, 2e5 %/% normal_count))
  new_projected_sampler(predictor, inflation * generate_fixed_normals(normal_count, draw_count))
}

#' @export
evaluate_posterior.rkhs_projected <- function(
  predictor,
  rows,
  sd = FALSE,
  cov = FALSE,
  level = NULL
) {
  if (!sd && !cov) {
    return(NextMethod())
  }
  mean <- evaluate_posterior(predictor, rows)$mean
  sampler <- new_fixed_seed_sampler(predictor)
  compute_deviations <- \(rows) sampler(rows) - evaluate_posterior(predictor, rows)$mean
  suppressWarnings({
    compute_sds <- \(chunk) sqrt(rowMeans(compute_deviations(chunk)^2))
    posterior <- list(mean = mean, sd = c(summarize_in_chunks(predictor, rows, compute_sds)))
    if (cov) {
      check_covariance_memory(predictor$posterior, length(mean), "Use `se.fit`, or fewer rows.")
      deviations <- compute_deviations(rows)
      posterior$covariance <- tcrossprod(deviations) / ncol(deviations)
    }
    if (!is.null(level)) {
      band <- compute_projected_band(predictor, rows, level, sampler)
      posterior$band <- cbind(pmin(band[, 1], mean), pmax(band[, 2], mean))
    }
  })
  posterior
}

# Pointwise quantiles of the draws, which preserve monotonicity. A few hundred draws cannot resolve
# a `level` above 0.95, so the draws are then inflated instead.
compute_projected_band <- function(predictor, rows, level, sampler) {
  if (level > 0.95) {
    sampler <- new_fixed_seed_sampler(predictor, qnorm((1 + level) / 2) / qnorm(0.975))
  }
  summarize_in_chunks(predictor, rows, function(chunk) {
    values <- sampler(chunk)
    rank <- max(1, round((1 - min(level, 0.95)) / 2 * ncol(values)))
    sorted <- matrix(values[order(row(values), values)], ncol(values))
    ranks <- rank + seq(-(rank %/% 3), rank %/% 3) # averaged to reduce Monte Carlo error
    average_ranks <- \(ranks) colMeans(sorted[ranks, , drop = FALSE])
    cbind(average_ranks(ranks), average_ranks(ncol(values) + 1 - ranks))
  })
}

# Evaluates `summarise(rows)` in chunks. For many points on a single curve, it interpolates from a
# grid that is much finer than the knots.
summarize_in_chunks <- function(predictor, rows, summarise) {
  x <- c(rows$x)
  grid_size <- 1000 + 4 * length(predictor$programme$breaks)
  is_single_curve <- is.null(predictor$data$extras) &&
    length(unique(rows$orders)) < 2 &&
    all(is_predictable_row(predictor, rows))
  if (length(x) > 2 * grid_size && is_single_curve && min(x) < max(x)) {
    uniform_grid <- seq(min(x), max(x), length.out = grid_size)
    grid <- sort(union(sort(x)[select_evenly_spaced_indices(length(x), grid_size)], uniform_grid))
    orders <- rows$orders[rep(1, length(grid)), , drop = FALSE]
    values <- summarize_in_chunks(predictor, list(x = cbind(grid), orders = orders), summarise)
    return(apply(values, 2, \(column) approx(grid, column, x, ties = "ordered")$y))
  }
  chunks <- if (length(x) > 0) split_into_chunks(seq_along(x), 2000) else list(integer())
  do.call(rbind, lapply(chunks, \(indices) cbind(summarise(take_rows(rows, indices)))))
}

# Leverage is the variance of the fitted value divided by the noise variance. The shortcut
# residual/(1 - leverage) is exact only if the active set is unchanged, so the rows of highest
# leverage are refitted: all rows, up to about 500.
#' @export
evaluate_leave_one_out.rkhs_projected <- function(predictor, sampled) {
  unconstrained <- NextMethod()
  data <- predictor$data
  residuals <- data$y - compute_training_means(predictor)
  if (is.null(data$noise_cov)) {
    noise <- compute_training_noise(predictor)
    variance <- evaluate_posterior(predictor, data, sd = TRUE)$sd^2
  } else {
    precision <- chol2inv(chol(data$noise_cov))
    compute_conditional_residuals <- \(values) precision %*% values / diag(precision)
    noise <- predictor$noise_var / diag(precision)
    deviations <- new_fixed_seed_sampler(predictor)(data) - data$y + residuals
    variance <- rowMeans(compute_conditional_residuals(deviations)^2)
    residuals <- drop(compute_conditional_residuals(residuals))
  }
  leverage <- pmin(variance / noise, 1, na.rm = TRUE)
  unconstrained_sd <- sqrt(unconstrained$sd^2 + unconstrained$noise)
  sd <- pmin(sqrt(noise / (1 - leverage)), unconstrained_sd, na.rm = TRUE)
  error <- ifelse(noise > 0 & noise < Inf, residuals * sd^2 / noise, residuals)
  n <- count_sites(predictor$posterior)
  if (is.null(data$noise_cov) && n > 2 + ncol(predictor$programme$polynomials)) {
    fitted_indices <- which(!is.na(predictor$coding$site))
    indices <- utils::head(fitted_indices[order(-leverage[fitted_indices])], max(8, 2.5e5 %/% n))
    error[indices] <- data$y[indices] - compute_exact_loo_means(predictor, indices)
  }
  list(mean = data$y - error, sd = sd, noise = 0 * sd, error = error)
}

# The prediction at each row in `indices`, from the constrained fit without that row.
compute_exact_loo_means <- function(predictor, indices) {
  programme <- predictor$programme
  rows <- take_rows(predictor$data, indices)
  site <- predictor$coding$site[indices]
  row_precision <- (rows$weights %||% 1) / predictor$coding$mean_weight
  y <- ((rows$y - compute_row_offsets(rows)) / predictor$coding$scale - programme$height) /
    programme$size
  site_precision <- 1 / programme$variances[site]
  remaining_precision <- site_precision - row_precision
  is_site_removed <- remaining_precision <= 1e-12 * site_precision
  remaining_y <- (site_precision * programme$y[site] - row_precision * y) / remaining_precision
  solution <- solve_shape_problem(
    programme,
    rep(predictor$posterior$likelihood$noise_ratio, length(site)),
    site = site - 1L,
    site_variance = ifelse(is_site_removed, Inf, 1 / remaining_precision),
    site_y = ifelse(is_site_removed, 0, remaining_y)
  )
  unlist(lapply(split_into_chunks(seq_along(site), 100), function(chunk) {
    splines <- as_spline(programme, solution$coefficients[, chunk])
    diag(evaluate_constrained_fit(predictor, take_rows(rows, chunk), splines))
  }))
}
