# The queries of R/family-protocol.R for one number per row and output: by default, and for a
# Gaussian response, whose outputs may be linear combinations of the predictors.

build_family_forecasts <- function(fit, rows, links, noise) {
  family <- get_response_family(fit$data)
  responses <- summarize_links(fit, rows, links)
  links <- links[get_output_columns(fit)]
  lapply(seq_along(responses), function(k) {
    link <- family$link$approximate(links[[k]])
    size <- compute_row_sizes(fit, rows, noise, k)
    new_family_forecast(family, get_output_parameters(fit, k), link, size, responses[[k]])
  })
}

build_normal_forecasts <- function(fit, rows, links, noise) {
  link <- combine_links(fit, links, rows)
  sd <- as.matrix(sqrt(link$sd^2 + compute_expected_noise(fit, rows, noise)))
  mean <- as.matrix(link$mean)
  lapply(seq_len(ncol(mean)), \(k) {
    new_forecast("normal", mean = mean[, k], sd = sd[, k], error = link$error)
  })
}

build_fitted_family_forecast <- function(fit, k, mean, size) {
  family <- get_response_family(fit$data)
  link <- list(mean = family$link$linkfun(mean), sd = 0 * mean)
  new_family_forecast(family, get_output_parameters(fit, k), link, size)
}

build_fitted_normal_forecast <- function(fit, k, mean, size) {
  noise_var <- if (fit$spec$estimate_noise && !is.null(fit$parts)) fit$noise_var[[k]]
  noise <- compute_row_noise(fit, get_training_rows(fit), noise_var) *
    compute_dispersion_factors(get_output_part(fit, k), fit$data)
  new_forecast("normal", mean = mean, sd = sqrt(noise))
}

predict_family_noise_variance <- function(fit, rows, noise) {
  bind_outputs(fit, lapply(predict_forecasts(fit, rows, noise), compute_forecast_noise_variance))
}

sample_family_response <- function(fit, rows, nsim, noise) {
  family <- get_response_family(fit$data)
  check_no_derivative(rows)
  draws <- sample_columns(fit, rows, nsim)
  columns <- get_output_columns(fit)
  sample_output <- function(k) {
    limit <- compute_link_limit(fit, rows, k, as.matrix(evaluate_link(fit, rows)$mean)[, k])
    phi <- get_output_parameters(fit, k)
    values <- family$invert_links(pmin.int(draws[, columns[k]], limit), phi, fit$data)
    if (is.null(noise)) {
      return(values)
    }
    size <- rep_len(compute_row_sizes(fit, rows, noise, k), length(values))
    index <- which(!is.na(values + size))
    values[index] <- family$random(values[index], size[index], phi)
    # Several trials give a proportion, which has no label.
    if (all(size[index] == 1)) decode_response(fit$data, values) else values
  }
  bind_outputs(fit, lapply(seq_along(columns), sample_output))
}

sample_normal_response <- function(fit, rows, nsim, noise) {
  draws <- sample_link(fit, rows, nsim)
  if (is.null(noise)) draws else draws + sample_noise(fit, rows, noise, nsim)
}

compute_family_sigma <- function(fit) {
  sigma <- get_response_family(fit$data)$sigma
  values <- vapply(seq_along(get_output_columns(fit)), \(k) sigma(get_output_parameters(fit, k)), 0)
  setNames(values, colnames(fit$data$outputs))
}

check_no_derivative <- function(rows) {
  if (!is.null(rows$orders)) {
    abort("For this `family`, `deriv` needs `type = \"link\"`.")
  }
}

# As for glm(), Pearson and deviance residuals are not divided by sigma().
compute_scalar_residuals <- function(fit, fitted, type) {
  responses <- get_responses(fit$data)
  if (type == "response") {
    return(responses - fitted)
  }
  scale_output <- \(k) scale_residuals(fit, k, cbind(responses)[, k], cbind(fitted)[, k], type)
  bind_outputs(fit, lapply(seq_len(NCOL(fitted)), scale_output))
}

scale_residuals <- function(fit, k, y, mean, type) {
  family <- get_response_family(fit$data)
  phi <- get_output_parameters(fit, k)
  weights <- rep_len(fit$data$weights %||% 1, length(y))
  size <- rep_len(family$get_size(weights), length(y))
  frequency <- ifelse(size == weights, weights > 0, weights / size) * family$sigma(phi)^2
  factors <- compute_dispersion_factors(get_output_part(fit, k), fit$data)
  size <- replace(size, size == 0, 1) / factors
  variance <- family$pearson_variance %||% family$variance
  switch(
    type,
    working = (y - mean) / family$link$mu.eta(family$link$linkfun(mean)),
    pearson = (y - mean) * sqrt(frequency / variance(mean, size, phi)),
    deviance = sign(y - mean) * sqrt(frequency * pmax(family$deviance(y, mean, size, phi), 0)),
    quantile = {
      forecast <- family$build_fitted_forecast(fit, k, mean, size)
      compute_quantile_residuals(forecast, y, runif(length(y)))
    }
  )
}
