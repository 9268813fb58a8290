# The likelihood descriptor. No other code looks at a family's name. The log densities that
# estimation needs are in src/family/. Below, `mu` is the inverse link, `phi` has the family's
# parameters, and `size` is from `get_size`.
#
#   name, link      as users give them; `link_name` overrides the link's; `native` is the name in C
#   reported_name   the fit's field `family`; `as_stats_family` is function(), for family()
#   is_conjugate    whether inference is exact, unless there is a dispersion predictor
#   is_linear       whether the expected response is the linear predictor, and so it has the fields
#                   of `linear_family_fields`
#   is_concave      whether the log density is, so that src/gp/variational.h applies
#   has_classes     whether it predicts the probability of each class, and so has the fields of
#                   `class_family_fields`; and whether the classes `is_ordered`
#   takes_labels    whether it takes two labels, or successes beside failures
#   boundaries      the responses that only an infinite linear predictor makes certain
#   find_invalid_responses   function(y, weights): the rows that break each named constraint;
#                   NULL if every number is a valid response
#
# Diagnostics; see R/gp-problems.R:
#   overdispersion_advice    for data that vary more than the family allows
#   outlier_advice           replaces it for outliers
#   suggest_estimation       function(spec): advice for intervals that are too narrow
#   suggest_noise_model      function(data, name): advice for errors that grow with that input
#   detect_mismatch          function(fit, loo, y): a message if the responses suit another family
#
# The distribution of a row:
#   get_size        function(weights): the part of a weight that changes the distribution, as trials
#                   do. The rest is a frequency
#   log_density, cdf   function(y, mu, size, phi)
#   quantile        function(p, mu, size, phi)
#   random, variance   function(mu, size, phi); `pearson_variance` replaces it in those residuals
#   deviance        function(y, mu, size, phi): twice the log-likelihood ratio of mu = y
#   spacing         function(size): the distance between adjacent responses; 0 if continuous
#   approximate     function(y, size, phi): the likelihood of y as a normal `link` with a `noise`
#   max_noise       the cdf changes within the square root of this, on the scale of the link
#
# Estimation:
#   restrict_spec   function(spec): without the estimation of a noise that the family lacks
#   initialize      function(data): like `approximate`, before any parameter is estimated
#   order_classes   function(data): the `class_order`, if the classes have none of their own
#   count_predictors   function(data); `build_loadings` is function(data) if there are several
#   join_trend_factors function(roots, predictors): their trends' joint Cholesky factor
#   parameters      function(data, residual_scale): their `kind` and named `unit`
#   powers          for each parameter, the power of the response's unit that it has
#   dispersion_power   a weight w acts as the first parameter times w^-power; NULL if it does not
#   priors          the `variance` kind, its `bounds`, and the `lengthscale` centre over sqrt(d)
#   dispersion      function(phi, data): the fit's field of that name; `sigma` is function(phi)
#   get_reported_parameters   function(predictor): those of its `phi` that coef() reports
#   compute_output_noise      function(fit): the field `noise_var` of a fit with parts
#   get_output_offsets        function(data): the part of several outputs that is not transformed
#   with_added_noise          see `get_response_layout()`
#
# Prediction, from a list of `links` (R/family-links.R) and of each mixture component's `phi`:
#   summarize       function(links, phis, data): the `mean` and `sd` of the expected response
#   invert_links    function(eta, phi, data): the expected response for a matrix of predictors
#   differentiate   function(mean, class, data): how the predictors change that column
#   classify        function(mean): the code of the most probable class
#   link_intervals  the values of `interval` for which the response is predicted as the link
#   compute_confidence_limits   function(links, response, tails)
#
# Queries of a fit, where `noise` is as in R/query-noise.R. R/family-queries.R has the defaults:
#   build_forecasts function(fit, rows, links, noise): see R/forecast.R
#   build_fitted_forecast   function(fit, k, mean, size): that of output k, given its fitted `mean`
#   predict_noise_variance  function(fit, rows, noise)
#   sample          function(fit, rows, nsim, noise): draws of the expected response or, given
#                   `noise`, of new responses. The rows are those of one draw after another
#   compute_fitted_values, compute_sigma   function(fit)
#   compute_residuals   function(fit, fitted, type)
#
# A family that only saved fits have `is_retired`, and has `split` and `fit`; see
# R/saved-format-2.R.
new_response_family <- function(name, link, ...) {
  family <- list(
    name = name,
    link = link_functions[[link]],
    native = name,
    reported_name = name,
    as_stats_family = function() {
      names <- list(family = name, link = get_link_name(family))
      structure(c(names, family$link[c("linkfun", "linkinv", "mu.eta")]), class = "family")
    },
    is_conjugate = FALSE,
    is_linear = FALSE,
    is_concave = TRUE,
    has_classes = FALSE,
    is_ordered = FALSE,
    takes_labels = FALSE,
    suggest_estimation = \(spec) NULL,
    suggest_noise_model = \(data, name) NULL,
    detect_mismatch = \(fit, loo, y) detect_excess_zeros(fit, loo$index),
    get_size = \(weights) 1,
    deviance = \(y, mu, ...) 2 * (family$log_density(y, y, ...) - family$log_density(y, mu, ...)),
    spacing = \(size) 0,
    max_noise = 1,
    restrict_spec = \(spec) replace(spec, "estimate_noise", FALSE),
    initialize = \(data) family$approximate(data$y, data$weights %||% 1, Inf),
    order_classes = \(data) NULL,
    count_predictors = \(data) 1,
    build_loadings = \(data) NULL,
    join_trend_factors = \(roots, predictors) roots[[1]],
    parameters = \(data, residual_scale) list(kind = character(), unit = numeric()),
    powers = 0,
    # Unmodelled variation cannot pass for noise, so short length-scales are the cautious guess.
    priors = list(variance = "link_variance", bounds = c(-16, 20, 0.5), lengthscale = 1 / 6),
    dispersion = \(phi, data) if (length(phi)) phi,
    sigma = \(phi) 1,
    get_reported_parameters = \(predictor) get_family_parameters(predictor),
    compute_output_noise = \(fit) NULL,
    get_output_offsets = \(data) 0,
    with_added_noise = \(fit, rows, ...) with_common_noise(fit, rows),
    summarize = \(links, phis, data) family$link$summarize(links[[1]]),
    invert_links = \(eta, phi, data) family$link$linkinv(c(eta)),
    differentiate = \(mean, class, data) 1,
    classify = function(mean) {
      abort("`type = \"class\"` needs a binomial, ordinal or multinomial `family`.")
    },
    link_intervals = character(),
    compute_confidence_limits = function(links, response, tails) {
      family$link$linkinv(unlist(lapply(tails, \(p) lapply(links, compute_mixture_quantile, p))))
    },
    build_forecasts = build_family_forecasts,
    build_fitted_forecast = build_fitted_family_forecast,
    predict_noise_variance = predict_family_noise_variance,
    sample = sample_family_response,
    compute_fitted_values = \(fit) evaluate_response(fit, fit$data)$mean,
    compute_sigma = compute_family_sigma,
    compute_residuals = compute_scalar_residuals
  )
  fields <- list(...)
  fields <- c(if (isTRUE(fields$has_classes)) class_family_fields, fields)
  fields <- c(if (isTRUE(fields$is_linear)) linear_family_fields, fields)
  family[names(fields)] <- fields
  family
}

linear_family_fields <- list(
  get_output_offsets = \(data) compute_row_offsets(data),
  compute_fitted_values = \(fit) get_link_layout(fit)$compute_training_means(fit)
)

response_families <- list()

get_response_family <- function(data) response_families[[data$family %||% "gaussian"]]

get_link_name <- function(family) family$link_name %||% family$link$name

describe_family <- function(family) paste0(family$name, ", ", get_link_name(family), " link")

is_discrete_family <- function(family) family$has_classes || family$spacing(1) > 0

is_fractional <- function(x) abs(x - round(x)) > 1e-7 * pmax(1, abs(x))

# A probability that has rounded to 0 or 1 would have an infinite link.
clamp_probability <- function(mu) pmin(pmax(mu, 1e-300), 1 - 2^-53)
