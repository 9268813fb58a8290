# Detects estimates at a bound, and warns when that degrades the fit.

# Per entry of theta: "lower", "upper" or NA. The optimiser stops before a bound where the objective
# is flat, so a bound also counts as active if the entry is far from its centre and has a
# large standard error.
find_active_bounds <- function(table, optimum) {
  theta <- optimum$theta
  # With a prior the objective has no flat regions.
  is_on_plateau <- is.null(table$prior) &
    table$kind != "angle" &
    abs(theta - table$centre) > plateau_theta_distance
  if (any(is_on_plateau)) {
    is_on_plateau <- is_on_plateau &
      approximate_standard_errors(table, optimum) > plateau_standard_error
  }
  is_lower <- theta < table$lower + active_bound_distance | (is_on_plateau & theta < table$centre)
  is_upper <- theta > table$upper - active_bound_distance | (is_on_plateau & theta > table$centre)
  ifelse(is_upper, "upper", ifelse(is_lower, "lower", NA_character_))
}

# Approximate standard errors of theta. The noise ratio varies along any likelihood ridge of the
# variance while the noise variance stays constant, so its standard error is conditional on the
# other entries. The others are marginal.
approximate_standard_errors <- function(table, optimum) {
  curvature <- optimum$curvature
  spectrum <- eigen(curvature, symmetric = TRUE)
  eigenvalues <- pmax(abs(spectrum$values), min_curvature_eigenvalue)
  marginal_variances <- drop(spectrum$vectors^2 %*% (2 / eigenvalues))
  sqrt(ifelse(table$kind == "noise", 2 / abs(diag(curvature)), marginal_variances))
}

# The warning message, or NULL. `degenerate_names` names the result of
# find_degenerate_lengthscales().
build_boundary_warning <- function(setup, table, theta, degenerate_names) {
  # With few rows, a negligible process variance may only mean that the rows are too far apart.
  has_few_rows <- length(setup$data$y) < min_rows_per_input * max(table$inputs)
  if (length(degenerate_names)) {
    message <- format_message(
      "The length-scale ({format_list(format_code(degenerate_names))}) reached its lower limit, ",
      "so the fit treats neighbouring rows as uncorrelated."
    )
    paste(c(message, get_response_family(setup$data)$overdispersion_advice), collapse = " ")
  } else if (has_few_rows && any(theta[table$kind == "noise"] > log(weak_process_noise_ratio))) {
    paste(
      "The process variance is near its lower limit relative to the noise, so predictions are",
      "close to the trend. There are too few rows (under 10 per input) to rule out a signal."
    )
  }
}

# Indices in theta of degenerate length-scales: the process has most of the variance, but the
# likelihood is no higher than with uncorrelated sites. The posterior mean then has a spike at each
# site and is flat between sites. Inputs with only two distinct values are exempt.
find_degenerate_lengthscales <- function(setup, model, table, optimum) {
  theta <- optimum$theta
  scale_indices <- which(table$kind == "scale")
  # If a length-scale exceeds the mean spacing, some sites are correlated with a neighbour.
  log_spacing <- -log(count_sites(model)) / length(scale_indices)
  short_indices <- scale_indices[theta[scale_indices] < log_spacing]
  # The terms of a formula are refined by R/solver-additive.R instead.
  is_exempt <- c(theta[table$kind == "noise"] > 0, table$kind == "term_variance")
  is_weak_process <- any(is_exempt, optimum$explained < 2 * count_sites(model))
  if (length(short_indices) == 0 || is_weak_process || any(table$periodic)) {
    return(integer())
  }
  uncorrelated_theta <- replace(theta, scale_indices, table$lower[scale_indices])
  values <- evaluate_objective(model, drop_prior(table), cbind(theta, uncorrelated_theta))
  if (values[2] > values[1] + degenerate_objective_margin) {
    return(integer())
  }
  has_interior_values <- function(t) {
    columns <- get_parameter_columns(setup, table$free[table$row[t]])
    numeric_columns <- columns[setup$data$inputs$categorical[columns] == 0]
    any(vapply(numeric_columns, \(j) length(unique(model$sites$x[, j])) > 2, NA))
  }
  Filter(has_interior_values, short_indices)
}
