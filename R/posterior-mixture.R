# With few rows, a fit averages over the posterior of the hyperparameters. Each predictor's
# `hyperparameter_mixture` is then a list of equally weighted components: posteriors at other
# parameter values, stored without the sites, which they share. Until with_mixtures() distributes
# them, a component is a list with one such posterior per predictor.

count_exact_components <- function(posterior, parameter_count) {
  n <- count_sites(posterior)
  if (n >= mixture_sites_per_parameter * parameter_count || n > max_mixture_sites) {
    0
  } else if (n < large_mixture_sites_per_parameter * parameter_count) {
    large_mixture_size
  } else {
    small_mixture_size
  }
}

# The components are antithetic pairs from the Laplace approximation at the mode. NULL if the fit
# needs no mixture or a component fails.
build_hyperparameter_mixture <- function(setup, estimate) {
  component_count <- if (length(estimate$table$prior$centre)) {
    get_inference(estimate$model)$count_components(estimate$model, estimate$count)
  }
  if (!isTRUE(component_count > 0)) {
    return(NULL)
  }
  theta <- estimate$optimum$theta
  normals <- generate_fixed_normals(length(theta), component_count / 2)
  normals <- cbind(normals, -normals)
  # Ordering and signing the normals by theta makes the result invariant to the order of terms and
  # inputs.
  permutation <- order(abs(theta))
  signs <- ifelse(theta < 0, -1, 1)
  curvature <- estimate$optimum$curvature * tcrossprod(signs)
  curvature <- curvature[permutation, permutation, drop = FALSE]
  displacements <- backsolve(factorize_precision(curvature, mixture_precision_ridge), normals)
  displacements <- signs * displacements[order(permutation), , drop = FALSE]
  components <- vector("list", component_count)
  for (k in seq_len(component_count)) {
    component <- build_mixture_component(setup, estimate, displacements[, k], sum(normals[, k]^2))
    if (is.null(component)) {
      return(NULL)
    }
    components[[k]] <- component
  }
  components
}

# `expected_increase` is the increase of the criterion under a normal posterior. The actual one can
# be far larger at the edge of a flat region, so halve `step` until the criterion increases by
# little more than twice that. NULL if even the shortest step fails in double precision.
build_mixture_component <- function(setup, estimate, displacement, expected_increase) {
  mode <- estimate$model
  modes <- estimate$posteriors %||% list(mode)
  sum_criteria <- \(posteriors) sum(vapply(posteriors, get_model_criterion, 0))
  model <- replace(mode, "kernel", setup$model["kernel"])
  is_profiled <- setup$model$likelihood$profiled
  max_criterion <- sum_criteria(modes) + 2 * expected_increase + mixture_criterion_margin
  for (step in mixture_step_fractions) {
    theta <- clamp_to_bounds(estimate$table, estimate$optimum$theta + step * displacement)
    component <- set_model_theta(model, estimate$table, theta)$model
    if (setup$noise == "none") {
      component$likelihood <- mode$likelihood
    }
    component$likelihood$profiled <- is_profiled
    component <- get_inference(mode)$factorize_component(component)
    if (
      length(component) &&
        isTRUE(sum_criteria(Map(with_mode_sites, component, modes)) < max_criterion)
    ) {
      return(if (is_profiled) lapply(component, with_mean_variance) else component)
    }
  }
}

# Components need accuracy only relative to their sd, so they always use double precision. NULL if
# the factorisation fails.
factorize_exact_component <- function(model) {
  if (!get_solver(model)$supports_estimation) {
    model$solver[c("name", "jitter")] <- list(solvers$dense$name, 0)
  }
  component <- factorize_model(model)
  eigenvalue_threshold <- if (model$solver$jitter == 0) {
    compute_rounding_jitter(count_sites(model))
  } else {
    -Inf
  }
  if (
    is_factorized(component) && !isTRUE(component$solution$min_eigenvalue < eigenvalue_threshold)
  ) {
    list(component[c("kernel", "likelihood", "solver", "solution")])
  }
}

# Given the other parameters, the variance has posterior mean S/(n - p - 2). Its mode is S over the
# criterion's `count`: n - p for REML, and otherwise n.
with_mean_variance <- function(component) {
  count <- component$solution$count
  df <- count - (component$likelihood$criterion != "reml") * length(component$solution$change)
  component$likelihood$variance <- component$likelihood$variance * count / max(1, df - 2)
  component
}

with_mixtures <- function(predictors, components) {
  for (k in seq_along(predictors)) {
    predictors[[k]]$hyperparameter_mixture <- if (!is.null(components)) lapply(components, `[[`, k)
  }
  predictors
}

# The mixture components of `predictors` for new sites, on which the mode is `posterior`.
transfer_hyperparameter_mixture <- function(predictors, posterior) {
  first <- predictors[[1]]
  last <- predictors[[length(predictors)]]
  inference <- get_inference(posterior)
  count <- length(first$hyperparameter_mixture)
  if (count == 0 || inference$count_components(posterior, first$estimate$count) == 0) {
    return(NULL)
  }
  # The model of `predictors` at component k, or at the mode for k = 0.
  get_model <- function(k) {
    get_posterior <- \(predictor) {
      predictor$hyperparameter_mixture[k][1][[1]] %||% predictor$posterior
    }
    replace(get_posterior(first), "dispersion", list(get_posterior(last)))
  }
  components <- lapply(seq_len(count), function(k) {
    inference$factorize_component(transfer_parameters(posterior, get_model(0), get_model(k)))
  })
  if (all(lengths(components) > 0)) components
}

# Changes the parameters of `model` as they change between the models `origin` and `target`, whose
# units may differ from its own.
transfer_parameters <- function(model, origin, target) {
  for (name in intersect(c("variance", "noise_ratio", "dispersion"), names(target$likelihood))) {
    ratios <- target$likelihood[[name]] / origin$likelihood[[name]]
    values <- model$likelihood[[name]]
    model$likelihood[[name]] <- values * if (length(ratios) == length(values)) ratios else ratios[1]
  }
  model$likelihood$effects <- target$likelihood$effects
  model$dispersion <- if (!is.null(model$dispersion)) {
    transfer_parameters(model$dispersion, origin$dispersion, target$dispersion)
  }
  replace(model, "kernel", target["kernel"])
}

with_mode_sites <- function(component, mode) {
  component$sites <- replace(mode$sites, names(component$working), component$working)
  component
}

drop_mixtures <- function(fit) {
  fit$parts <- if (!is.null(fit$parts)) lapply(fit$parts, drop_mixtures)
  fit$predictors <- with_mixtures(fit$predictors, NULL)
  fit
}
