# Covariance of the estimated parameters, from the Hessian of the objective.

# The estimated parameters of a predictor, as coef() reports them: their named `value`, their
# `block` in the parameter table, the `floor` of their domain (-Inf if signed), and whether each
# `is_proportion` or `is_correlation`.
tabulate_parameters <- function(predictor) {
  parameters <- predictor$posterior$kernel$parameters
  free <- predictor$estimate$free
  names <- make_parameter_names(predictor$kernel, parameters, predictor$data$inputs$names)
  family <- get_response_family(predictor$data)
  has_variance <- is.null(predictor$spec$variance) && has_process_variance(predictor)

  values <- list(
    kernel = setNames(as.double(predictor$estimate$values), names)[free],
    variance = if (has_variance) c(variance = predictor$variance),
    noise_ratio = if (predictor$spec$estimate_noise) {
      setNames(predictor$noise_var, make_noise_names(predictor$coding$groups))
    },
    effects = compute_random_effect_parameters(predictor),
    dispersion = if (is.null(predictor$is_dispersion)) family$get_reported_parameters(predictor)
  )
  block <- rep(names(values), lengths(values))
  kind <- rep("variance", length(block))
  kind[block == "kernel"] <- parameters$kind[free]
  kind[block == "effects"] <- get_effect_kinds(predictor$posterior$likelihood$widths)
  kind[block == "dispersion"] <- as.character(predictor$estimate$dispersion_kinds)
  is_proportion <- logical(length(block))
  is_proportion[block == "kernel"] <- as.logical(parameters$shared[free])
  list(
    value = c(numeric(), unlist(unname(values))),
    block = block,
    floor = ifelse(is_signed(kind), -Inf, get_kind_property(kind, "floor")),
    is_proportion = is_proportion,
    is_correlation = block == "effects" & is_signed(kind)
  )
}

# For a fit without parts, the covariance of log(value - floor) for each of tabulate_parameters().
# Signed parameters are not transformed. If it comes from a Hessian, its attribute `objective` has
# the `model`, `table`, `theta`, which entries are `is_interior`, and their `hessian`. Without that
# attribute, only a common factor of all variances was estimated.
compute_log_parameter_covariance <- function(fit) UseMethod("compute_log_parameter_covariance")

compute_part_covariances <- function(fit) lapply(get_parts(fit), compute_log_parameter_covariance)

#' @export
compute_log_parameter_covariance.default <- function(fit) {
  predictors <- get_estimated_predictors(fit)
  first <- predictors[[1]]
  names <- names(tabulate_fit_parameters(fit)$value)
  setup <- build_gp_setup(first$data, first$spec)
  if (setup$no_residual || length(names) == 0) {
    return(matrix(NA_real_, length(names), length(names)))
  }
  # The model whose objective the search minimised, with the variance as an explicit parameter.
  model <- setup$model
  model$solver <- replace(first$estimate$solver %||% first$posterior$solver, "budget", Inf)
  model$likelihood$profiled <- FALSE
  if (has_prior(setup)) {
    model <- with_criterion(model, first$posterior$likelihood$criterion)
  }
  model <- get_inference(model)$restore_objective(model, first, setup)
  table <- get_method_table(setup, build_parameter_table(setup, model))
  theta <- encode_estimates(table, setup, predictors, get_family_parameters(first))
  is_interior <- !make_theta_names(table, setup) %in% names(fit$limits)
  information <- first$estimate$information
  hessian <- if (length(theta) == 0) {
    diag(0)
  } else if (NROW(information) == length(theta)) {
    correct_information_matrix(model, table, theta, is_interior, information)
  } else {
    compute_objective_hessian(model, table, theta, is_interior)
  }
  theta_covariance <- tryCatch(chol2inv(chol(hessian / 2)), error = \(e) hessian * NA)

  tables <- table$tables %||% list(table)
  owner <- rep(seq_along(tables), lengths(lapply(tables, `[[`, "lower")))
  compute_block <- function(k) {
    compute_parameter_jacobian(predictors[[k]], tables[[k]], theta[owner == k]) %*%
      diag(length(theta))[owner == k, , drop = FALSE]
  }
  jacobian <- do.call(rbind, lapply(seq_along(tables), compute_block))
  is_constant <- rowSums(jacobian != 0) == 0
  jacobian <- jacobian[, is_interior, drop = FALSE]
  covariance <- jacobian %*% theta_covariance %*% t(jacobian)
  # With a dispersion predictor, its mean over n rows has a log with a variance near 2/n.
  powers <- c(noise_var = 1, get_response_family(first$data)$dispersion_power %||% 0)
  power <- powers[match(names, c("noise_var", first$estimate$dispersion[1]))]
  is_mean <- length(tables) > 1 & !is.na(power)
  covariance[is_mean, is_mean] <- 2 * power[is_mean]^2 / count_observations(first$data)
  is_fixed <- (is_constant & !is_mean) | names %in% names(fit$limits)
  objective <- mget(c("model", "table", "theta", "is_interior", "hessian"))
  structure(covariance + ifelse(outer(is_fixed, is_fixed, "|"), NA, 0), objective = objective)
}

# The derivatives of those logarithms in theta. The variance of the noise or of a random effect is
# its ratio times the process variance.
compute_parameter_jacobian <- function(predictor, table, theta) {
  jacobian <- decode_theta(table, theta)$jacobian
  is_effect <- table$block == "effects"
  is_ratio <- table$block == "noise_ratio"
  if (any(is_effect)) {
    jacobian[is_effect, ] <- compute_random_effect_jacobian(predictor) %*%
      jacobian[is_effect, , drop = FALSE]
    is_ratio[is_effect] <- get_effect_kinds(predictor$posterior$likelihood$widths) == "effect"
  }
  jacobian <- jacobian + outer(is_ratio, jacobian[table$block == "variance", ])
  rows <- lapply(setdiff(tabulate_parameters(predictor)$block, "kernel"), \(block) {
    which(table$block == block)
  })
  jacobian[c(match(predictor$estimate$free, table$free), unlist(rows)), , drop = FALSE]
}

# The search used the noise floor of R/posterior-exact.R, if there is one.
restore_noise_floor <- function(model, predictor, setup) {
  rounding_noise <- compute_rounding_variances(model$sites)
  if (identical(predictor$floor_kind, "rounding")) {
    floor <- predictor$noise_floor / setup$coding$scale^2
    model$sites$relative_noise <- rounding_noise / rounding_noise[1] * floor
  } else if (!get_solver(model)$supports_estimation && setup$noise != "estimated") {
    model$sites$relative_noise <- pmax(model$sites$relative_noise, rounding_noise)
  }
  model
}

# Second differences with step h err by about n h^2 for n sites. This limits that error beside the
# curvature of a flat direction, which is near 1.
max_hessian_truncation_error <- 0.02

# Central differences of the gradient or, if the solver has none, of the objective.
compute_objective_hessian <- function(model, table, theta, is_interior) {
  step <- min(curvature_difference_step, sqrt(max_hessian_truncation_error / count_sites(model)))
  quadratic_model <- minimize_objective(model, table, theta, 0, 0, difference_step = step)
  if (quadratic_model$differenced) {
    return(quadratic_model$curvature[is_interior, is_interior, drop = FALSE])
  }
  if (model$likelihood$criterion == "loo") {
    quadratic_model <- compute_quadratic_model(with_criterion(model, "ml"), table, theta)
  }
  curvatures <- abs(diag(quadratic_model$curvature))
  steps <- pmin(max_hessian_step, hessian_relative_step / sqrt(curvatures))
  perturbations <- diag(steps, length(theta))[, is_interior, drop = FALSE]
  points <- cbind(theta + perturbations, theta - perturbations)
  gradients <- evaluate_objective(model, table, points, gradients = TRUE)
  forward_columns <- seq_len(sum(is_interior))
  hessian <- t(gradients[is_interior, forward_columns] - gradients[is_interior, -forward_columns]) /
    (2 * steps[is_interior])
  (hessian + t(hessian)) / 2
}

# The optimiser's last curvature, with a row and column for the variance. NULL for few sites.
extract_information_matrix <- function(model, optimum) {
  if (count_sites(model) <= max_sites_for_hessian || model$likelihood$criterion == "loo") {
    return(NULL)
  }
  if (!model$likelihood$profiled) {
    return(optimum$curvature)
  }
  if (!optimum$differenced) {
    observation_count <- count_sites(model) + sum(model$sites$within_count)
    rbind(cbind(optimum$curvature, 0), 0) +
      observation_count * tcrossprod(c(optimum$variance_slope, -1))
  }
}

# The information matrix approximates the Hessian well in directions with many degrees of freedom.
# Along the eigenvectors of least curvature (such as a length-scale jointly with the variance) the
# error can reach 50%, so those eigenvalues are replaced by second differences with steps of 0.25
# standard errors.
correct_information_matrix <- function(model, table, theta, is_interior, information) {
  spectrum <- eigen(information[is_interior, is_interior, drop = FALSE], symmetric = TRUE)
  flat_count <- min(max_corrected_directions, ceiling(sum(is_interior) / 4))
  flat_indices <- utils::tail(which(spectrum$values > 0), flat_count)
  steps <- pmin(max_correction_step, sqrt(2 / spectrum$values[flat_indices]) / 4)
  perturbations <- matrix(0, length(theta), length(flat_indices))
  perturbations[is_interior, ] <- spectrum$vectors[, flat_indices] %*%
    diag(steps, length(flat_indices))
  points <- cbind(theta, theta + perturbations, theta - perturbations)
  values <- evaluate_objective(model, table, points)
  second_differences <- rowSums(matrix(values[-1] - values[1], ncol = 2)) / steps^2
  is_valid <- is.finite(second_differences) & second_differences > 0
  spectrum$values[flat_indices[is_valid]] <- second_differences[is_valid]
  spectrum$vectors %*% (spectrum$values * t(spectrum$vectors))
}
