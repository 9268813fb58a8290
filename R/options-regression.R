# Penalised regression of a log density on option prices, by the Gauss-Newton method.
#
# A `chain` has for each quote its `strike`; `use_call`, whether it is valued as the call or as the
# put at that strike; that `value` and its relative `variance`; and whether it `is_upper_bound`.
# Values are in units of the discounted forward. The chain also has `min_noise_sd`, any `noise_cov`,
# and `has_forward`, whether the distribution's mean is constrained to the forward.
#
# Each step selects the smoothing parameter by REML on the linearised problem. Under the prior, the
# spline is a polynomial in the penalty's null space plus `penalised_basis` times independent
# normals, whose variance is the noise variance divided by `ratio`.

# The prior of the log density s(u), where u = log(S/forward)/sd. It penalises derivative `order` of
# s, so order 3 leaves log-normals unpenalised. The weight increases in the tails, where prices are
# uninformative.
build_log_density_prior <- function(distribution, order, informative_range) {
  basis_size <- length(distribution$breaks) - 1 + distribution$degree
  evaluate_basis <- \(t, order) {
    evaluate_log_density_spline(distribution, t, order, diag(basis_size))
  }
  scale <- distribution$rate / distribution$sd
  standardize <- \(t) distribution$origin / distribution$sd + scale * t
  # Two-point Gauss-Legendre quadrature is exact for the square of a linear derivative.
  gaps <- rep(diff(distribution$breaks), each = 2)
  t <- rep(utils::head(distribution$breaks, -1), each = 2) + gaps * (0.5 + c(-0.5, 0.5) / sqrt(3))
  weights <- scale * gaps / 2 * (1 + (standardize(t) / 3)^2)^2
  penalty <- svd(sqrt(weights) * evaluate_basis(t, order) / scale^order, 0)
  penalised_indices <- seq_len(basis_size - order)
  monomials <- qr.solve(evaluate_basis(t, 0), outer(standardize(t), 0:max(order - 1, 2), `^`))
  # Outside `informative_range` and beyond two sds from the mode, the density of S must decay: at
  # least as S in the lower tail, and as S^-4 in the upper tail so that the variance is finite.
  central_range <- c(-2, 2) + c(-2.5, 3) * distribution$sd
  informative_t <- map_strikes_to_unit_interval(distribution, informative_range)
  tail_thresholds <- range(standardize(informative_t), central_range)
  tail_sign <- (standardize(distribution$breaks) > tail_thresholds[2]) -
    (standardize(distribution$breaks) < tail_thresholds[1])
  slopes <- evaluate_basis(distribution$breaks[tail_sign != 0], 1) / distribution$rate
  tail_sign <- tail_sign[tail_sign != 0]
  list(
    null_basis = monomials[, seq_len(order)],
    penalised_basis = t(t(penalty$v[, penalised_indices]) / penalty$d[penalised_indices]),
    penalty_root = t(penalty$v[, penalised_indices]) * penalty$d[penalised_indices],
    normal_coefficients = -monomials[, 3] / 2,
    outward_slopes = tail_sign * slopes,
    max_outward_slopes = ifelse(tail_sign > 0, -3, -2)
  )
}

# A `state` has the `distribution` and the fitted `values` of the quotes with their `jacobian`. A
# step adds the `ratio`, the noise `sd`, the `edf` and the covariance `root`.
new_density_state <- function(chain, distribution, coefficients) {
  distribution$coefficients <- c(coefficients)
  distribution <- normalize_distribution(distribution, chain$has_forward)
  values <- compute_expected_payoffs(distribution, chain$strike, chain$use_call, gradient = TRUE)
  list(distribution = distribution, values = values[, 1], jacobian = values[, -1, drop = FALSE])
}

# A quote with no bid is censored: its residual is 0 if the fitted price is below it.
compute_quote_residuals <- function(chain, state) {
  errors <- chain$value - state$values
  replace(errors, chain$is_upper_bound & errors > 0, 0)
}

# Returns a function that whitens the errors of the rows `is_used`.
new_whitening_transform <- function(chain, is_used) {
  if (is.null(chain$noise_cov)) {
    return(\(values) cbind(values)[is_used, , drop = FALSE] / sqrt(chain$variance[is_used]))
  }
  root <- chol(chain$noise_cov[is_used, is_used])
  \(values) backsolve(root, cbind(values)[is_used, , drop = FALSE], transpose = TRUE)
}

# Returns the optimal state for the quotes `is_inlier`, with a backtracking line search. A NULL
# `ratio` is estimated.
fit_density <- function(chain, prior, state, is_inlier, ratio) {
  whiten <- new_whitening_transform(chain, is_inlier)
  is_nearly_linear <- TRUE
  for (iteration in seq_len(200)) {
    # The linearised likelihood is unreliable until full steps are accepted, so fix the ratio until
    # then.
    step_ratio <- if (is_nearly_linear) ratio else state$ratio
    step <- compute_gauss_newton_step(chain, prior, state, is_inlier, step_ratio)
    compute_objective <- function(state) {
      roughness <- prior$penalty_root %*% state$distribution$coefficients
      (sum(whiten(compute_quote_residuals(chain, state))^2) + step$ratio * sum(roughness^2)) /
        step$sd^2
    }
    current_objective <- compute_objective(state)
    for (step_size in 2^-(0:20)) {
      coefficients <- state$distribution$coefficients + step_size * step$change
      trial <- new_density_state(chain, state$distribution, coefficients)
      decrease <- current_objective - compute_objective(trial)
      if (isTRUE(decrease > 0)) break
    }
    is_stalled <- !isTRUE(decrease > 1e-3)
    converged <- is_stalled && is_nearly_linear
    is_nearly_linear <- is_stalled || (step_size == 1 && decrease < 100)
    state[names(step)] <- step
    if (isTRUE(decrease > 0)) {
      state[names(trial)] <- trial
    }
    if (converged) break
  }
  c(state, converged = converged)
}

compute_gauss_newton_step <- function(chain, prior, state, is_inlier, ratio) {
  coefficients <- state$distribution$coefficients
  errors <- compute_quote_residuals(chain, state)
  is_used <- is_inlier & !(chain$is_upper_bound & errors == 0)
  whiten <- new_whitening_transform(chain, is_used)
  # The constant term enforces unit mass, and the linear term the mean.
  constraint_gradients <- state$distribution$constraint_gradients
  fixed_indices <- seq_len(nrow(constraint_gradients))
  constraint_basis <- prior$null_basis[, fixed_indices, drop = FALSE]
  correction <- constraint_basis %*% solve(constraint_gradients %*% constraint_basis)
  project_onto_constraints <- \(x) x - correction %*% (constraint_gradients %*% x)
  null_basis <- project_onto_constraints(prior$null_basis[, -fixed_indices, drop = FALSE])
  penalised_basis <- project_onto_constraints(prior$penalised_basis)

  jacobian <- whiten(state$jacobian)
  penalised_coefficients <- prior$penalty_root %*% coefficients
  design <- jacobian %*% penalised_basis
  response <- whiten(errors) + design %*% penalised_coefficients
  ridge <- fit_ridge_regression(
    jacobian %*% null_basis,
    design,
    response,
    sum(is_used),
    chain$min_noise_sd,
    ratio,
    state$ratio
  )
  basis <- cbind(null_basis, penalised_basis)
  change <- basis %*% ridge$coefficients - penalised_basis %*% penalised_coefficients
  root <- basis %*% ridge$root
  slack <- prior$max_outward_slopes - prior$outward_slopes %*% (coefficients + change)
  change <- change + root %*% solve_least_distance(prior$outward_slopes %*% root, slack)
  c(ridge[c("ratio", "sd", "edf")], list(change = change, root = basis %*% ridge$conservative_root))
}
