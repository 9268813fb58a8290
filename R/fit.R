# A fit is a plain list with a `format` number, the `call`, the `data` and `spec`, the documented
# fields, and one of:
#   predictors  the linear predictors of one likelihood: its locations, and then any dispersion
#   parts       independent fits, each to some columns of a transformed response
# With several location predictors, `loadings` map their columns to those of the link, as
# described in R/query-link.R.
#
# A `predictor` has the `coding` and `posterior` of R/model.R, its `estimate`, any
# `hyperparameter_mixture`, and its own values of the documented fields. Its `data` and `spec` are
# stored only if they differ from the fit's.

# The documented fields that a fit takes from its first predictor.
predictor_summary_fields <- c(
  "kernel",
  "variance",
  "noise_var",
  "noise_floor",
  "floor_kind",
  "solver",
  "converged",
  "limits",
  "random",
  "widening",
  "chi",
  "norm2",
  "edf",
  "shape_test"
)

new_fit_header <- function(data, spec, call) {
  list(format = gp_format, call = call, na.action = data$na.action, data = data, spec = spec)
}

new_fit <- function(predictors, call, class = NULL) {
  first <- unclass(predictors[[1]])
  data <- first$data
  family <- get_response_family(data)
  fit <- c(
    new_fit_header(data, first$spec, call),
    first[names(first) %in% predictor_summary_fields]
  )
  fit$family <- family$reported_name
  fit$dispersion <- family$dispersion(get_family_parameters(first), data)
  fit$loadings <- family$build_loadings(data)
  for (k in get_location_indices(data)) {
    predictors[[k]][c("data", "spec")] <- NULL
  }
  fit$predictors <- predictors
  structure(fit, class = c(class, "rkhs_gp"))
}

# The fit whose `parts` are independent, each fitted to its element of split_observations().
combine_fits <- function(parts, loadings, data, spec, call) {
  first <- parts[[1]]
  spec$estimate_noise <- first$spec$estimate_noise
  fields <- list(
    kernel = if (length(parts) == 1 || is.null(data$outputs)) first$kernel,
    variance = first$variance,
    solver = first$solver,
    converged = all(vapply(parts, `[[`, NA, "converged")),
    loadings = loadings,
    parts = parts
  )
  fit <- c(new_fit_header(data, spec, call), fields)
  family <- get_response_family(data)
  fit$family <- family$reported_name
  fit$dispersion <- join_named_values(lapply(get_named_parts(fit), `[[`, "dispersion"))
  fit$noise_var <- family$compute_output_noise(fit)
  structure(fit, class = "rkhs_gp")
}

get_parts <- function(fit) fit$parts %||% list(fit)

get_part_names <- function(parts) {
  unlist(lapply(parts, \(part) part$data$label %||% part$data$response))
}

# The parts of a fit, named by the prefix of their parameters.
get_named_parts <- function(fit) setNames(get_parts(fit), get_part_names(fit$parts))

# Prefixes each name with that of its element, if the elements have names.
join_names <- function(names) {
  prefixes <- rep(names(names) %||% character(length(names)), lengths(names))
  paste0(prefixes, ifelse(nzchar(prefixes), ":", ""), unlist(names), recycle0 = TRUE)
}

join_named_values <- function(values) {
  if (any(lengths(values) > 0)) setNames(unlist(values), join_names(lapply(values, names)))
}

# Predictor k of the first part, with its `data` and `spec`.
get_predictor <- function(fit, k = 1) {
  part <- fit$parts[[1]] %||% fit
  predictor <- unclass(part$predictors[[k]]) # `$` on a classed list first looks for a method
  predictor$data <- predictor$data %||% part$data
  predictor$spec <- predictor$spec %||% part$spec
  `oldClass<-`(predictor, oldClass(part$predictors[[k]]))
}

get_predictors <- function(part) lapply(seq_along(part$predictors), get_predictor, fit = part)

get_location_indices <- function(data) seq_len(get_response_family(data)$count_predictors(data))

# NULL if no predictor follows the locations.
get_dispersion_predictor <- function(part) part$predictors[-get_location_indices(part$data)][1][[1]]

# Of all parts, in the order of the rows of the loadings.
get_location_predictors <- function(fit) {
  get_locations <- \(part) lapply(get_location_indices(part$data), get_predictor, fit = part)
  unlist(lapply(get_parts(fit), get_locations), recursive = FALSE)
}

# Those that have parameters of their own, named by the prefix of these.
get_estimated_predictors <- function(part) {
  others <- part$predictors[-get_location_indices(part$data)]
  setNames(c(list(get_predictor(part)), others), c("", rep("noise", length(others))))
}

# For a `feature` that needs a single linear predictor.
get_only_predictor <- function(fit, feature) {
  if (!is.null(fit$loadings)) {
    abort("{feature} needs a fit with one linear predictor, not several classes or outputs.")
  }
  get_predictor(fit)
}

get_responses <- function(rows) rows$outputs %||% rows$y

# Whether each row has a positive weight and a finite noise variance, and is not a copy.
is_informative_row <- function(data) {
  is_finite <- is.finite((data$noise_var %||% 1) / (data$weights %||% 1))
  rep_len(is_finite & !(data$is_copy %||% FALSE), length(data$y))
}

count_observations <- function(data) {
  uses_all_rows <- is.null(data$noise_var %||% data$weights %||% data$is_copy)
  if (uses_all_rows) length(data$y) else sum(is_informative_row(data))
}

# With zero residuals nothing was estimated, so no parameter can be kept for other rows.
has_zero_variance <- function(fit) get_predictor(fit)$posterior$likelihood$variance == 0
