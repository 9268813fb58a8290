# Queries of one predictor: the mean, sd, covariance or draws of its value or of a derivative.
# Results are in the user's units, and NA for rows that cannot be predicted. Shape-constrained
# predictors have separate methods.

# The training rows, or those of `newdata`, with the requested derivative `orders`. A caller
# without an `offset` argument leaves the default, which omits an unknown offset silently.
build_query_rows <- function(
  fit,
  newdata,
  deriv = 0,
  as_observed = TRUE,
  offset = quote(optional),
  random = TRUE
) {
  data <- fit$data
  needs_offset <- !identical(offset, quote(optional))
  offset <- if (needs_offset) offset
  if (is.null(newdata)) {
    rows <- get_training_rows(fit)
    rows <- if (random) rows else drop_random_terms(data, rows)
    rows$offset <- check_offset(offset, nrow(rows$x), finite = TRUE) %||% rows$offset
    return(if (as_observed) rows else with_derivative(fit, rows, deriv))
  }
  newdata <- if (random) newdata else fill_random_curve_levels(data, newdata)
  rows <- read_query_rows(fit, newdata, deriv, offset, needs_offset)
  if (!random) {
    drop_random_terms(data, rows)
  } else if (is.null(data$groupings)) {
    rows
  } else {
    c(rows, zero_missing_groupings(encode_newdata_groupings(data, newdata, nrow(rows$x))))
  }
}

# The rows of `newdata`, without their groupings.
read_query_rows <- function(fit, newdata, deriv, offset, needs_offset = TRUE) {
  data <- fit$data
  rows <- with_derivative(fit, read_newdata_rows(data, newdata), deriv)
  check_finite_inputs(rows$x, "newdata", data$inputs, allow_na = TRUE)
  rows$basis <- evaluate_trend(data$trend, data$inputs, rows$x, rows$extras)
  offset <- offset %||% if (!is.null(fit$series)) find_series_offsets(data, rows$x)
  rows$offset <- resolve_newdata_offset(data, newdata, offset, nrow(rows$x), needs_offset)
  warn_about_new_levels(rows$x, data$inputs)
  # The noise model's variables are read from `newdata` only when the noise is needed.
  rows$newdata <- if (!is.null(data$noise_reader) && !is.null(data$reader)) newdata
  rows
}

# Sets the random effects of `rows` to 0, and any random curves of the formula.
drop_random_terms <- function(data, rows) {
  is_fixed <- vapply(select_kernel_terms(data$formula_terms), \(term) is.null(term$levels), NA)
  rows[c("levels", "design")] <- NULL
  rows$term <- if (!all(is_fixed)) c(0, which(is_fixed))
  rows
}

# Rows without random curves need no levels for them, so absent variables get a training value.
fill_random_curve_levels <- function(data, newdata) {
  defaults <- do.call(c, lapply(data$formula_terms, `[[`, "level_defaults"))
  for (name in setdiff(names(defaults), names(newdata))) {
    newdata[[name]] <- rep(defaults[[name]], NROW(newdata[[1]]))
  }
  newdata
}

# The offsets of a series at the times `x`; NULL unless all of those were observed.
find_series_offsets <- function(data, x) {
  if (!is.null(data$offset)) {
    indices <- match(round(x[, 1], 8), round(data$x[, 1], 8))
    if (!anyNA(indices)) data$offset[indices]
  }
}

with_derivative <- function(fit, rows, deriv) {
  orders <- check_derivative_orders(deriv, "deriv", nrow(rows$x), ncol(rows$x))
  if (!is.null(orders) && has_random_slope_on_input(fit$data)) {
    abort("`deriv` must be 0 when an input also has a random slope.")
  }
  rows$orders <- orders
  for (predictor in if (!is.null(orders)) get_location_predictors(fit)) {
    orders <- expand_predictor_rows(predictor, rows)$orders
    advice <- if (isTRUE(predictor$spec$chooses_kernel)) {
      paste0(
        " That kernel was chosen from the data; fit with `kernel = kernel_matern(nu = ",
        2 * max(rowSums(orders)) + 1,
        " / 2)`, or a smoother one."
      )
    }
    check_differentiable(
      predictor$posterior$kernel,
      predictor$data$inputs,
      orders,
      orders,
      "`deriv` asks",
      advice = advice
    )
  }
  rows
}

# Whether each row is complete and within the domain; a single TRUE if all are.
is_predictable_row <- function(predictor, rows) {
  is_outside <- if (can_extrapolate(predictor)) {
    FALSE
  } else {
    is_outside_domain(predictor$posterior$kernel, rows$x)
  }
  if (any(is_outside, na.rm = TRUE)) {
    warn("Predictions outside `domain` are NA: ", "{sum(is_outside, na.rm = TRUE)} row{?s}.")
  }
  required_fields <- rows[c("x", "basis", "offset", "levels", "design")]
  if (anyNA(required_fields, recursive = TRUE) || any(is_outside)) {
    complete.cases(cbind(rows$x, rows$basis, rows$offset, rows$levels, rows$design)) & !is_outside
  } else {
    rep(TRUE, nrow(rows$x) > 0)
  }
}

# The predictable rows in the solver's format, with their `offset` and whether they lie `outside`
# the domain. If any are dropped, `row_index` has the index of each input row in the result, or NA.
prepare_solver_rows <- function(predictor, rows) {
  is_predictable <- is_predictable_row(predictor, rows)
  row_index <- NULL
  if (!all(is_predictable)) {
    rows <- take_rows(rows, which(is_predictable))
    row_index <- ifelse(is_predictable, cumsum(is_predictable), NA_integer_)
  }
  trend <- compute_trend_basis(predictor$data, rows)
  # For one column, `%*%` would start BLAS threads that compete with the threads of the query.
  transform <- predictor$coding$transform
  solver_rows <- list(
    x = as_kernel_points(predictor$data$inputs, rows$x),
    orders = as_kernel_orders(predictor$data$inputs, rows$orders),
    basis = if (length(transform) == 1) trend$basis * c(transform) else trend$basis %*% transform,
    offset = trend$offset,
    outside = if (can_extrapolate(predictor)) is_outside_domain(predictor$posterior$kernel, rows$x),
    levels = rows$levels,
    design = if (!is.null(rows$design)) {
      rows$design * (if (is.null(rows$orders)) 1 else rowSums(rows$orders) == 0)
    },
    row_index = row_index
  )
  if (is.null(rows[["term"]])) {
    solver_rows
  } else {
    restrict_rows_to_terms(predictor, solver_rows, rows$term)
  }
}

# Given a `level`, a non-normal posterior also returns its credible `band`, with two columns.
evaluate_posterior <- function(predictor, rows, sd = FALSE, cov = FALSE, level = NULL) {
  UseMethod("evaluate_posterior")
}

#' @export
evaluate_posterior.default <- function(predictor, rows, sd = FALSE, cov = FALSE, level = NULL) {
  if (cov) {
    check_covariance_memory(predictor$posterior, nrow(rows$x), "Use `se.fit`, or fewer rows.")
  }
  if (is.null(level) || get_response_family(predictor$data)$is_linear) {
    return(query_predictor(predictor, rows, sd, cov))
  }
  link <- query_predictor(predictor, rows, TRUE, cov, components = TRUE)
  c(
    link,
    list(
      band = c(
        compute_mixture_quantile(link, (1 - level) / 2),
        compute_mixture_quantile(link, (1 + level) / 2)
      )
    )
  )
}

# A `link` of R/family-links.R.
evaluate_components <- function(predictor, rows) {
  query_predictor(predictor, rows, TRUE, components = TRUE)
}

query_predictor <- function(predictor, rows, sd, cov = FALSE, components = FALSE) {
  predictor <- unclass(predictor) # `$` on a classed list first looks for a method
  rows <- prepare_solver_rows(predictor, rows)
  result <- if (any(rows$outside)) {
    predict_with_extrapolation(predictor, rows, sd, cov)
  } else {
    predict_in_chunks(get_component_posteriors(predictor), rows, sd, cov, components)
  }
  scale <- predictor$coding$scale
  result <- list(
    mean = rows$offset + scale * result$mean,
    sd = if (sd) scale * result$sd,
    covariance = if (cov) scale * scale * result$covariance,
    component_means = if (components) rows$offset + scale * result$component_means,
    component_sds = if (components) scale * result$component_sds
  )
  if (!is.null(rows$row_index)) {
    result <- take_link_rows(result, rows$row_index)
    result$covariance <- result$covariance[, rows$row_index, drop = FALSE]
  }
  result
}

take_link_rows <- function(link, index) {
  lapply(link, \(values) if (is.matrix(values)) values[index, , drop = FALSE] else values[index])
}

check_covariance_memory <- function(posterior, row_count, advice) {
  doubles <- row_count * (3 * row_count + get_solver(posterior)$row_doubles(posterior))
  check_memory(doubles, paste("The covariance of", format_counted_noun(row_count, "row")), advice)
}

sample_posterior <- function(predictor, rows, nsim) UseMethod("sample_posterior")

#' @export
sample_posterior.default <- function(predictor, rows, nsim) {
  rows <- prepare_solver_rows(predictor, rows)
  draws <- if (any(rows$outside)) {
    sample_with_extrapolation(predictor, rows, nsim)
  } else {
    sample_mixture(get_component_posteriors(predictor), rows, nsim)
  }
  draws <- rows$offset + predictor$coding$scale * draws
  if (is.null(rows$row_index)) draws else draws[rows$row_index, , drop = FALSE]
}

sample_at_rows <- function(posterior, rows, nsim) {
  .Call(C_gp_draw, c(rows, list(posterior = posterior, draws = nsim)))
}

# The posterior mean at the training rows.
compute_training_means <- function(predictor) UseMethod("compute_training_means")

#' @export
compute_training_means.default <- function(predictor) {
  site <- predictor$coding$site
  posteriors <- get_component_posteriors(predictor)
  means <- lapply(posteriors, \(posterior) {
    posterior$sites$y - compute_site_weights(posterior)$residuals
  })
  site_means <- Reduce(`+`, means) / length(means)
  means <- compute_row_offsets(predictor$data) + predictor$coding$scale * site_means[site]
  rows_without_site <- which(is.na(site))
  if (length(rows_without_site)) {
    means[rows_without_site] <- evaluate_posterior(
      predictor,
      take_rows(predictor$data, rows_without_site)
    )$mean
  }
  means
}
