# Copies of a fit at perturbed parameters, for the central differences of R/satterthwaite.R. A copy
# is valid only for queries of covariances and, unless it has many rows, of means.

# Above this many degrees of freedom, the 97.5% quantile of t is within 0.13% of the normal one.
max_resolved_df <- 1000

# In log parameters. It gives a relative error near 1e-3 in the degrees of freedom, and is large
# beside the discontinuities of an approximate solver.
perturbation_step <- 1 / 32

# Above this many rows, perturbed copies keep the mode's working data, at about half as many sites.
max_rows_for_exact_perturbation <- 4000

# The size of the covariance matrix from which the dispersion predictor's directions are taken.
max_dispersion_representatives <- 100

# For a fit without parts, and its `covariance` from compute_log_parameter_covariance():
#   mode             the fit at the mode
#   pairs            per principal direction of the parameters' covariance, the `fits` one
#                    `perturbation_step` to either side, and the `variance` along it
#   scale_variance   the variance along the directions that have no pair
# A variance is homogeneous of degree 1 in the variance components, so its logarithm has slopes
# between 0 and 1 in theirs. So well-determined directions are not differenced: they are bounded by
# one that scales all variances.
build_perturbed_fits <- function(fit, covariance) {
  predictors <- lapply(get_predictors(fit), drop_non_normal_posterior)
  locations <- predictors[get_location_indices(fit$data)]
  fit$predictors <- locations
  objective <- attr(covariance, "objective")
  if (is.null(objective)) {
    return(list(mode = fit, scale_variance = max(0, diag(covariance), na.rm = TRUE)))
  }
  perturbations <- c(
    build_parameter_perturbations(locations, objective),
    do.call(
      c,
      lapply(predictors[-seq_along(locations)], build_dispersion_perturbations, locations[[1]])
    )
  )
  pairs <- lapply(perturbations, function(perturbation) {
    steps <- if (perturbation$variance > 2 / max_resolved_df) c(1, -1) * perturbation_step
    posteriors <- Filter(length, lapply(steps, perturbation$factorize))
    list(fits = lapply(posteriors, with_posteriors, fit = fit), variance = perturbation$variance)
  })
  is_complete <- lengths(lapply(pairs, `[[`, "fits")) == 2
  scale_variance <- max(0, vapply(pairs[!is_complete], `[[`, 0, "variance"))
  list(mode = fit, pairs = pairs[is_complete], scale_variance = scale_variance)
}

has_many_rows <- function(predictor) length(predictor$coding$site) > max_rows_for_exact_perturbation

# The predictor at the mode of its parameters, and without any shape constraint.
drop_non_normal_posterior <- function(predictor) {
  predictor[c("hyperparameter_mixture", "spline")] <- NULL
  `class<-`(predictor, "rkhs_predictor")
}

with_posteriors <- function(fit, posteriors) {
  for (k in seq_along(fit$predictors)) {
    fit$predictors[[k]]$posterior <- posteriors[[k]]
  }
  fit
}

# Per eigenvector of the objective's Hessian: the `variance` of theta along it, and a function to
# `factorize` the location predictors at a step along it, which returns NULL on failure.
build_parameter_perturbations <- function(locations, objective) {
  hessian <- objective$hessian
  if (length(hessian) == 0 || !all(is.finite(hessian))) {
    return(NULL)
  }
  spectrum <- eigen(hessian / 2, symmetric = TRUE)
  set_theta <- \(theta) set_model_theta(objective$model, objective$table, theta)$model
  origin <- set_theta(objective$theta)
  mode <- locations[[1]]$posterior
  inference <- get_inference(mode)
  delayedAssign(
    "thinned",
    lapply(locations, \(predictor) sample_sites_by_leverage(predictor$posterior))
  )
  lapply(seq_len(nrow(hessian)), function(j) {
    direction <- replace(0 * objective$theta, objective$is_interior, spectrum$vectors[, j])
    factorize <- function(step) {
      target <- set_theta(objective$theta + step * direction)
      move <- \(model) {
        replace(transfer_parameters(model, origin, target), "solver", origin["solver"])
      }
      if (!inference$is_iterative || has_many_rows(locations[[1]])) {
        return(factorize_each(lapply(thinned, move)))
      }
      lapply(inference$factorize_component(move(mode)), with_mode_sites, mode)
    }
    variance <- 1 / max(abs(spectrum$values[j]), mixture_precision_ridge)
    list(variance = variance, factorize = factorize)
  })
}

factorize_each <- function(models) {
  posteriors <- lapply(models, factorize_model)
  if (all(vapply(posteriors, is_factorized, NA))) posteriors
}

# Like build_parameter_perturbations(), along the eigenvectors of the posterior covariance of the
# `dispersion` predictor g, which multiplies the noise of each row by exp(g). Each run of
# neighbouring sites takes the value of g at its first.
build_dispersion_perturbations <- function(dispersion, location) {
  sites <- dispersion$posterior$sites
  site_count <- length(sites$y)
  spatial_order <- compute_spatial_order(sites$x, compute_input_ranges(sites$x))
  levels <- split_matrix_columns(sites$basis[spatial_order, , drop = FALSE])
  site_order <- spatial_order[do.call(order, levels)]
  run <- ceiling(seq_len(site_count) * min(1, max_dispersion_representatives / site_count) - 1e-9)
  first <- site_order[!duplicated(run)]
  rows <- list(x = sites$x[first, , drop = FALSE], basis = sites$basis[first, , drop = FALSE])
  spectrum <- eigen(predict_rows(dispersion$posterior, rows, TRUE, TRUE)$covariance, TRUE)

  index <- which(!is.na(location$coding$site))
  row_run <- run[match(dispersion$coding$site[index], site_order)]
  precision <- ((location$data$weights %||% 1) / dispersion$training_factors)[index]
  sum_by_site <- \(values) c(rowsum(values, location$coding$site[index]))
  lapply(seq_along(first), function(j) {
    size <- max(abs(spectrum$vectors[, j]))
    factorize <- function(step) {
      factors <- exp(step * spectrum$vectors[row_run, j] / size)
      model <- location$posterior
      model$sites$relative_noise <- model$sites$relative_noise *
        sum_by_site(precision) /
        sum_by_site(precision / factors)
      factorize_each(list(sample_sites_by_leverage(model)))
    }
    list(variance = spectrum$values[j] * size^2, factorize = factorize)
  })
}

# A Gaussian model with fewer sites and nearly the same information about large scales, which are
# the ones that many rows leave uncertain. Sites are sampled systematically, with probabilities that
# grow with their leverage in the trend, and their noise is multiplied by those probabilities.
sample_sites_by_leverage <- function(model) {
  sites <- model$sites
  n <- count_sites(model)
  if (n <= max_rows_for_exact_perturbation) {
    return(model)
  }
  leverage <- compute_leverages(sites$basis)
  share <- 1 / n + leverage / max(1, ncol(sites$basis))
  probability <- pmin(share * (max_rows_for_exact_perturbation / 4), 1)
  total <- floor(cumsum(probability))
  index <- which(total > c(0, total[-n]))
  for (name in intersect(c("x", "orders", "basis", "levels", "design"), names(sites))) {
    sites[[name]] <- sites[[name]][index, , drop = FALSE]
  }
  for (name in intersect(c("y", "relative_noise", "group", "row_counts"), names(sites))) {
    sites[[name]] <- sites[[name]][index]
  }
  sites$relative_noise <- sites$relative_noise * probability[index]
  sites$noise_cov <- if (!is.null(sites$noise_cov)) {
    sites$noise_cov[index, index] * tcrossprod(sqrt(probability[index]))
  }
  sites$rows <- NULL
  replace(model, "sites", list(sites))
}

# The diagonal of the hat matrix. compute_trend_transform() leaves `basis` well conditioned.
compute_leverages <- function(basis) {
  rowSums((if (ncol(basis) > 0) basis %*% chol2inv(chol(crossprod(basis))) else basis) * basis)
}
