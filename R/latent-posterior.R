# The posterior of each predictor of a latent model is the Gaussian one of its working data, which
# become the y and the noise of its sites. The sites' `log_noise` makes the predictors' Gaussian
# criteria add up to the Laplace criterion. Each posterior has the field `laplace`, with
#   deviance, trend_log_determinant   those parts of the criterion
#   bound           -2 times the evidence lower bound, if the variational correction was applied
#   mode, working   only in the first: the joint mode, and with several classes the working data

compute_latent_posterior <- function(setup, estimate) {
  model <- estimate$model
  model$sites$start <- estimate$optimum$mode %||% model$sites$start
  noise_ratio <- model$likelihood$noise_ratio * mean(model$sites$relative_noise)
  model <- with_jitter(
    with_solver(model, setup, get_solver(model), noise_ratio),
    model$solver$jitter
  )
  model$likelihood$tolerance <- compute_mode_tolerance(model)
  model$likelihood$correction_threshold <- get_correction_threshold(setup)
  repeat {
    check_solver_memory(model, estimating = TRUE)
    working <- find_working_data(model)
    if (working$status != "over budget") {
      break
    }
    model <- with_solver(model, setup, select_fallback_solver(setup, get_solver(model)))
  }
  if (working$status == "not converged") {
    abort(
      "Newton iteration for the latent mode did not converge at `variance = ",
      "{signif(model$likelihood$variance * setup$coding$scale^2, 3)}`. Let `kernel` and ",
      "`variance` be estimated{if (!is.null(setup$data$weights)) ', or use smaller `weights`'}."
    )
  }
  posteriors <- factorize_working_data(model, working, function(posterior, is_dispersion) {
    get_solver(posterior)$refine(if (is_dispersion) setup$dispersion_setup else setup, posterior)
  })
  c(
    with_model(estimate, posteriors[[1]] %||% abort_invalid_kernel_matrix()),
    list(posteriors = posteriors)
  )
}

# With few sites, further Newton steps cost little.
compute_mode_tolerance <- function(model) min(0.1, 1e-12 * (1 + count_sites(model) / 10)^3)

# The `variance_threshold` of variational_is_needed() in src/gp/variational.h. Methods without
# priors keep the mode, as other packages do, unless its normal contradicts the data.
get_correction_threshold <- function(setup) {
  if (!get_response_family(setup$data)$is_concave) {
    Inf
  } else if (has_prior(setup)) {
    0
  } else {
    4
  }
}

# Coupled predictors may end with the precisions of an earlier step, unless `refresh` is 1.
find_working_data <- function(model, refresh = 1) {
  threshold <- model$likelihood$correction_threshold
  .Call(C_gp_working_data, list(model = model, correction_threshold = threshold, refresh = refresh))
}

# One posterior per predictor, each passed through `refine`. NULL if any factorisation fails.
factorize_working_data <- function(model, working, refine = \(posterior, is_dispersion) posterior) {
  if (working$status != "ok") {
    return(NULL)
  }
  model$sites$start <- NULL
  location_count <- model$likelihood$location_count
  models <- c(
    rep(list(model), location_count),
    if (!is.null(model$dispersion)) list(model$dispersion)
  )
  site_counts <- vapply(models, count_sites, 0)
  posteriors <- lapply(seq_along(models), function(k) {
    model <- models[[k]]
    index <- sum(site_counts[seq_len(k - 1)]) + seq_len(site_counts[k])
    model$sites[c("y", "relative_noise")] <- list(working$y[index], working$relative_noise[index])
    model$laplace <- working[c("deviance", "trend_log_determinant", "bound", "mode"[k == 1])]
    model$laplace$working <- if (k == 1 && location_count > 1) working[c("y", "relative_noise")]
    posterior <- factorize_model(model)
    if (is_factorized(posterior)) {
      posterior$sites$log_noise <- working$criterion / length(models) - posterior$solution$criterion
      posterior <- refine(posterior, k > location_count)
      posterior$solution$change <- working$change[[k]] %||% posterior$solution$change
      posterior
    }
  })
  if (all(lengths(posteriors) > 0)) posteriors
}

count_latent_components <- function(posterior, parameter_count) {
  n <- count_sites(posterior)
  is_uncertain <- posterior$likelihood$is_discrete ||
    n < latent_mixture_sites_per_parameter * parameter_count
  # A dispersion predictor doubles each component's factorisations, and its own posterior already
  # carries most of the uncertainty in the noise.
  component_count <- small_mixture_size / (1 + !is.null(posterior$dispersion))
  if (n <= max_latent_mixture_sites && is_uncertain) component_count else 0
}

# `model` is the mode's posterior with other parameters. Variational working data start from the
# mode's, and the two are then compared by their evidence lower bounds.
factorize_latent_component <- function(model) {
  model$likelihood$tolerance <- 0.1
  model$sites$start <- model$laplace$mode
  if (is.null(model$laplace$bound)) {
    working <- find_working_data(model, refresh = 0)
  } else {
    working <- .Call(
      C_gp_corrected_data,
      list(model = model, working = model$laplace$working %||% model$sites)
    )
    working$criterion <- model$likelihood$location_count *
      get_model_criterion(model) +
      working$bound -
      model$laplace$bound
  }
  posteriors <- factorize_working_data(model, working)
  if (!is.null(posteriors)) {
    lapply(posteriors, function(posterior) {
      working <- posterior$sites[c("y", "relative_noise", "log_noise")]
      c(posterior[c("kernel", "likelihood", "solver", "solution")], list(working = working))
    })
  }
}

restore_latent_mode <- function(model, predictor, setup) {
  model$sites$start <- predictor$posterior$laplace$mode
  model$likelihood$tolerance <- compute_mode_tolerance(model) / hessian_mode_tolerance_divisor
  model
}

# The family's parameters in the user's units, by name. With a dispersion predictor, they are those
# at the mean dispersion of the training rows.
get_family_parameters <- function(predictor, model = predictor$posterior) {
  units <- predictor$coding$scale^get_response_family(predictor$data)$powers
  values <- model$likelihood$dispersion * units * predictor$dispersion_multiplier %||% 1
  setNames(values, predictor$estimate$dispersion)
}

# C omits the constants of the log densities, so R's log densities at the mode replace them.
compute_latent_log_likelihood <- function(predictors) {
  first <- predictors[[1]]
  posterior <- first$posterior
  data <- first$data
  family <- get_response_family(data)
  location_count <- posterior$likelihood$location_count
  is_location <- seq_along(posterior$laplace$mode) <= location_count * count_sites(posterior)
  mode <- matrix(posterior$laplace$mode[is_location], ncol = location_count)[first$coding$site, ]
  mu <- family$link$linkinv(compute_row_offsets(data) + first$coding$scale * mode)
  weights <- data$weights %||% 1
  size <- family$get_size(weights)
  frequency <- weights / size
  for (dispersion in predictors[-seq_len(location_count)]) {
    size <- size *
      dispersion$mean_factor /
      exp(posterior$laplace$mode[!is_location][dispersion$coding$site])
  }
  densities <- family$log_density(data$y, mu, size, get_family_parameters(first))
  trend_term <- if (is_reml_fit(first)) {
    max(1, location_count - 1) *
      ncol(posterior$sites$basis) *
      log(sqrt(2 * pi) * first$coding$scale)
  } else {
    posterior$laplace$trend_log_determinant / 2
  }
  criterion <- sum(vapply(predictors, \(predictor) get_model_criterion(predictor$posterior), 0))
  sum((frequency * densities)[!is.na(first$coding$site)]) +
    trend_term -
    (criterion - posterior$laplace$deviance) / 2
}

# The rows `index` as Gaussian observations, linearised at the `cavity`'s posterior. Each has its
# share of its site's precision, and the part of its score beyond that share of the site's. That
# part does not depend on the other classes of a softmax, so they can take this predictor's values.
linearize_family_rows <- function(predictor, index, cavity) {
  data <- predictor$data
  scale <- predictor$coding$scale
  likelihood <- predictor$posterior$likelihood
  likelihood$dispersion <- likelihood$dispersion * predictor$dispersion_multiplier %||% 1
  eta <- cavity$posterior_mean + rep_len(compute_row_offsets(data), length(data$y))[index] / scale
  variance <- if (!is.null(predictor$posterior$laplace$bound)) {
    rep(cavity$posterior_variance, likelihood$location_count)
  }
  terms <- evaluate_family_terms(
    likelihood,
    data$y[index] / scale,
    data$weights[index],
    rep(eta, likelihood$location_count),
    variance
  )
  column <- ((predictor$class_index %||% 1) - 1) * length(index) + seq_along(index)
  curvature <- terms$curvature[column] + 1e-100
  site <- predictor$coding$site[index]
  share <- curvature / ave(curvature, site, FUN = sum)
  noise <- predictor$posterior$sites$relative_noise[site] / share
  score <- terms$score[column] - share * ave(terms$score[column], site, FUN = sum)
  list(noise = noise / likelihood$variance, deviation = score * noise)
}

refit_latent_predictors <- function(fit, data, added) {
  predictors <- get_predictors(fit)
  first <- predictors[[1]]
  spec <- c(build_fixed_parameter_spec(first), is_fixed = TRUE)
  spec[c("estimate_noise", "dispersion")] <- list(
    first$spec$estimate_noise,
    get_family_parameters(first)
  )
  dispersion <- get_dispersion_predictor(fit)
  spec$dispersion_spec <- if (!is.null(dispersion)) build_fixed_parameter_spec(dispersion)
  refitted <- get_predictors(estimate_model(data, spec)$fit)
  fields <- c(
    "data",
    "solver",
    "coding",
    "posterior",
    "noise_var",
    "dispersion_multiplier",
    "mean_factor",
    "training_factors"
  )
  update_predictor <- \(old, new) {
    replace(old, intersect(fields, names(new)), new[intersect(fields, names(new))])
  }
  mixtures <- transfer_hyperparameter_mixture(predictors, refitted[[1]]$posterior)
  with_mixtures(Map(update_predictor, predictors, refitted), mixtures)
}
