# Likelihoods of one number per row. For the fields, see R/family-protocol.R.

# `phi` is the sd. Only a model with a dispersion predictor has it as a parameter of the family.
response_families$gaussian <- new_response_family(
  "gaussian",
  "identity",
  reported_name = NULL,
  as_stats_family = \() gaussian(),
  is_conjugate = TRUE,
  is_linear = TRUE,
  outlier_advice = "Or use `family = \"student\"`.",
  suggest_estimation = \(spec) suggest_variance_estimation(spec),
  suggest_noise_model = \(data, name) suggest_noise_formula(data, name),
  detect_mismatch = \(...) detect_bounded_response(...),
  get_size = identity,
  log_density = \(y, mu, size, phi) dnorm(y, mu, phi / sqrt(size), log = TRUE),
  pearson_variance = \(mu, size, phi) 1 / size,
  deviance = \(y, mu, size, phi) size * (y - mu)^2,
  restrict_spec = identity,
  initialize = \(data) list(link = data$y, noise = 0),
  parameters = \(data, residual_scale) list(kind = "noise_scale", unit = c(sd = residual_scale)),
  powers = 1,
  dispersion_power = 1 / 2,
  priors = list(variance = "variance", bounds = c(-30, 60, 2), lengthscale = 1 / 2),
  dispersion = \(phi, data) NULL,
  get_reported_parameters = \(predictor) NULL,
  compute_output_noise = \(fit) fit$data$noise_var %||% compute_output_noise(fit),
  with_added_noise = \(...) with_added_noise(...),
  link_intervals = c("none", "confidence", "prediction"),
  build_forecasts = build_normal_forecasts,
  build_fitted_forecast = build_fitted_normal_forecast,
  predict_noise_variance = \(fit, rows, noise) compute_expected_noise(fit, rows, noise),
  sample = sample_normal_response,
  compute_sigma = \(fit) sqrt(if (fit$spec$estimate_noise) fit$noise_var else mean(fit$noise_var))
)

# Half a success and half a failure are added to keep the initial link finite.
new_binomial_family <- function(link) {
  new_response_family(
    "binomial",
    link,
    native = link,
    takes_labels = TRUE,
    boundaries = 0:1,
    classify = \(mean) 1 * (mean > 0.5),
    get_size = \(weights) ifelse(is_fractional(weights), 1, pmax(round(weights), 1)),
    find_invalid_responses = function(y, weights) {
      is_whole <- !is_fractional(weights) & abs(y * weights - round(y * weights)) <= 0.1
      lacks_trials <- y > 0 & y < 1 & !is_whole
      list(
        "a count cannot be negative" = weights < 0,
        "a proportion lies between 0 and 1" = y < 0 | y > 1,
        "a proportion needs its trials as `weights`, or else `family = \"beta\"`" = lacks_trials
      )
    },
    log_density = \(y, mu, size, phi) {
      dbinom(round(y * size), size, clamp_probability(mu), log = TRUE)
    },
    cdf = function(y, mu, size, phi) {
      if (all(size == 1)) (y > -0.5) - (abs(y) < 0.5) * mu else pbinom(round(y * size), size, mu)
    },
    quantile = \(p, mu, size, phi) qbinom(p, size, mu) / size,
    random = \(mu, size, phi) rbinom(length(mu), size, mu) / size,
    variance = \(mu, size, phi) mu * (1 - mu) / size,
    spacing = \(size) 1 / size,
    approximate = function(y, size, phi) {
      mu <- clamp_probability((size * y + 0.5) / (size + 1))
      eta <- link_functions[[link]]$linkfun(mu)
      list(link = eta, noise = mu * (1 - mu) / size / link_functions[[link]]$mu.eta(eta)^2)
    },
    overdispersion_advice = "The rows are overdispersed; look for a missing input."
  )
}

binomial_links <- c("logit", "probit", "cloglog")
response_families[binomial_links] <- lapply(binomial_links, new_binomial_family)

find_invalid_counts <- function(y, weights) {
  list(
    "a count cannot be negative" = y < 0,
    "a count is a whole number; for a rate, give the count and an `offset`" = is_fractional(y)
  )
}

response_families$poisson <- new_response_family(
  "poisson",
  "log",
  find_invalid_responses = find_invalid_counts,
  boundaries = 0,
  log_density = \(y, mu, size, phi) dpois(round(y), mu, log = TRUE),
  cdf = \(y, mu, size, phi) ppois(y, mu),
  quantile = \(p, mu, size, phi) qpois(p, mu),
  random = \(mu, size, phi) rpois(length(mu), mu),
  variance = \(mu, size, phi) mu,
  spacing = \(size) 1,
  approximate = \(y, size, phi) list(link = log(y + 0.5), noise = 1 / (y + 0.5) / size),
  overdispersion_advice = "Use `family = \"negative_binomial\"`."
)

# A parameter at whose unit the noise sd on the link scale equals `residual_scale`.
new_concentration_parameter <- function(name, noise = 1) {
  \(data, residual_scale) {
    list(kind = "concentration", unit = setNames(noise / residual_scale^2, name))
  }
}

response_families$negative_binomial <- new_response_family(
  "negative_binomial",
  "log",
  find_invalid_responses = find_invalid_counts,
  boundaries = 0,
  log_density = \(y, mu, size, phi) dnbinom(round(y), phi, mu = mu, log = TRUE),
  cdf = \(y, mu, size, phi) pnbinom(y, phi, mu = mu),
  quantile = \(p, mu, size, phi) qnbinom(p, phi, mu = mu),
  random = \(mu, size, phi) rnbinom(length(mu), phi, mu = mu),
  variance = \(mu, size, phi) mu + mu^2 / phi,
  spacing = \(size) 1,
  approximate = \(y, size, phi) list(link = log(y + 0.5), noise = (1 / (y + 0.5) + 1 / phi) / size),
  parameters = new_concentration_parameter("size")
)

response_families$gamma <- new_response_family(
  "Gamma",
  "log",
  native = "gamma",
  get_size = identity,
  find_invalid_responses = \(y, weights) list("a Gamma response is above 0" = y <= 0),
  log_density = \(y, mu, size, phi) dgamma(y, size * phi, scale = mu / size / phi, log = TRUE),
  cdf = \(y, mu, size, phi) pgamma(y / mu, size * phi, size * phi),
  quantile = \(p, mu, size, phi) mu * qgamma(p, size * phi, size * phi),
  random = \(mu, size, phi) mu * rgamma(length(mu), size * phi, size * phi),
  variance = \(mu, size, phi) mu^2 / size / phi,
  approximate = \(y, size, phi) list(link = log(y), noise = 1 / size / phi),
  parameters = new_concentration_parameter("shape"),
  dispersion_power = -1,
  sigma = \(phi) 1 / sqrt(phi[[1]]),
  overdispersion_advice = "Fit the `log()` of the response with `family = \"student\"`."
)

response_families$beta <- new_response_family(
  "beta",
  "logit",
  get_size = identity,
  find_invalid_responses = function(y, weights) {
    list("a beta response lies above 0 and below 1; with trials, use `binomial`" = y <= 0 | y >= 1)
  },
  log_density = function(y, mu, size, phi) {
    mu <- clamp_probability(mu)
    dbeta(y, mu * size * phi, (1 - mu) * size * phi, log = TRUE)
  },
  cdf = \(y, mu, size, phi) pbeta(y, mu * size * phi, (1 - mu) * size * phi),
  quantile = \(p, mu, size, phi) suppressWarnings(qbeta(p, mu * size * phi, (1 - mu) * size * phi)),
  random = \(mu, size, phi) rbeta(length(mu), mu * size * phi, (1 - mu) * size * phi),
  variance = \(mu, size, phi) mu * (1 - mu) / (1 + size * phi),
  # Shrunk towards 1/2, since a mean far below 1/precision gives responses far smaller still.
  approximate = function(y, size, phi) {
    mu <- (size * y + 0.5 / phi) / (size + 1 / phi)
    list(link = qlogis(mu), noise = 1 / (mu * (1 - mu) * size * phi))
  },
  initialize = \(data) list(link = qlogis(pmin(pmax(data$y, 1e-4), 1 - 1e-4)), noise = 0),
  parameters = new_concentration_parameter("precision", noise = 4),
  dispersion_power = -1,
  is_concave = FALSE,
  overdispersion_advice = "Fit the `qlogis()` of the response with `family = \"student\"`."
)

response_families$student <- new_response_family(
  "student",
  "identity",
  get_size = identity,
  log_density = function(y, mu, size, phi) {
    dt((y - mu) * sqrt(size) / phi[1], phi[2], log = TRUE) - log(phi[1] / sqrt(size))
  },
  cdf = \(y, mu, size, phi) pt((y - mu) * sqrt(size) / phi[1], phi[2]),
  quantile = \(p, mu, size, phi) mu + phi[1] / sqrt(size) * qt(p, phi[2]),
  random = \(mu, size, phi) mu + phi[1] / sqrt(size) * rt(length(mu), phi[2]),
  variance = \(mu, size, phi) 0 * mu + phi[1]^2 / size * phi[2] / (phi[2] - 2),
  approximate = \(y, size, phi) list(link = y, noise = phi[1]^2 / size),
  initialize = \(data) list(link = replace_outliers_with_median(data), noise = 0),
  parameters = \(data, residual_scale) {
    list(kind = c("noise_scale", "degrees_of_freedom"), unit = c(scale = residual_scale, df = 2))
  },
  powers = c(1, 0),
  dispersion_power = 1 / 2,
  is_linear = TRUE,
  link_intervals = c("none", "confidence"),
  max_noise = Inf,
  pearson_variance = \(mu, size, phi) phi[1]^2 / size,
  sigma = \(phi) phi[[1]],
  is_concave = FALSE
)

# The response, with each outlier replaced by the running median of five neighbouring rows.
replace_outliers_with_median <- function(data) {
  offset <- compute_row_offsets(data)
  y <- data$y - offset
  if (length(y) >= 5 && ncol(data$x) > 0) {
    row_order <- compute_canonical_order(NULL, data$x, y, y)
    sorted_x <- data$x[row_order, , drop = FALSE]
    row_order <- row_order[compute_spatial_order(sorted_x, compute_input_ranges(data$x))]
    medians <- runmed(y[row_order], 5, endrule = "constant")
    is_outlier <- abs(y[row_order] - medians) >
      4 * quantile(abs(diff(y[row_order])), 0.7, names = FALSE)
    y[row_order[is_outlier]] <- medians[is_outlier]
  }
  y + offset
}
