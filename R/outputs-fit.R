# Several responses, which are the `outputs` of the observations. Their fit has independent `parts`,
# whose predictors have the latent columns (outputs - centre) projection. The `loadings` have
#   weights, centre   the inverse map; see R/query-link.R
#   projection        one row per output, and one column per latent column
#   log_scales        per output, its share of the log Jacobian determinant of `weights`
#   residual_variance per output, the variance that the latent columns leave
#   df, description   the number of parameters of all these, and what print() calls them
#
# An `arrangement` is a list of `parts` and `loadings`, with a `score` if it competes with others:
#   separate     one part for each output
#   mixed        one part for each of as many linear combinations; see R/outputs-mixing.R
#   stacked      one part, with the output as an input; see R/outputs-stacked.R
#   components   one part for each leading principal component; see R/outputs-components.R

# A stacked model has about as many parameters as the square of the number of outputs.
max_stacked_outputs <- 6

fit_outputs <- function(data, spec, call) {
  check_outputs(data)
  groups <- list(seq_len(ncol(data$outputs)))
  if (ncol(data$outputs) > max_stacked_outputs && anyNA(data$outputs)) {
    # Outputs with the same missing rows are fitted together, so nothing has to be imputed.
    patterns <- apply(is.na(data$outputs), 2, \(is_missing) toString(which(is_missing)))
    groups <- unname(split(groups[[1]], match(patterns, patterns)))
  }
  arrangements <- with_unique_warnings(lapply(groups, function(columns) {
    data$outputs <- data$outputs[, columns, drop = FALSE]
    select_output_arrangement(data, spec, call)
  }))
  parts <- unlist(lapply(arrangements, `[[`, "parts"), recursive = FALSE)
  names <- make.unique(vapply(parts, \(part) part$data$response, ""), " of group ")
  for (k in seq_along(parts)) {
    parts[[k]]$data$response <- names[k]
  }
  loadings <- bind_loadings(lapply(arrangements, `[[`, "loadings"), order(unlist(groups)))
  combine_fits(parts, loadings, data, spec, call)
}

check_outputs <- function(data) {
  if (!is.null(data$orders)) {
    abort("`deriv` must be 0 when there are several outputs.")
  }
  counts <- count_observed_outputs(data)
  if (any(counts == 0)) {
    rows <- if (is.null(data$weights)) "row" else "row that has positive `weights`"
    abort("The output `{names(which(counts == 0))[1]}` is missing in every {rows}.")
  }
}

# The arrangement with the most evidence among those that apply.
select_output_arrangement <- function(data, spec, call) {
  count <- ncol(data$outputs)
  family <- get_response_family(data)
  is_transformable <- family$is_conjugate && is.null(data$noise_x)
  components <- if (count > max_stacked_outputs && is_transformable) {
    fit_principal_components(data, spec, call)
  }
  if (!is.null(components)) {
    return(components)
  }
  loadings <- new_loadings(data, diag(count), "each fitted alone")
  separate <- lapply(split_outputs(data, loadings), estimate_model, spec, call)
  candidates <- list(score_arrangement(separate, loadings, data))
  shares_parameters <- family$is_conjugate || length(family$parameters(data, 1)$kind) == 0
  is_stackable <- count > 1 && count <= max_stacked_outputs && shares_parameters
  if (is_transformable && can_mix_outputs(data, spec)) {
    candidates[[2]] <- fit_mixed_outputs(data, spec, call, separate)
  } else if (is_stackable && is.null(data$groupings %||% data$noise_x %||% data$formula_terms)) {
    candidates[[2]] <- arrange_stacked_outputs(data, spec, call, separate)
  }
  best <- candidates[[which.min(vapply(candidates, `[[`, 0, "score"))]]
  list(parts = lapply(best$estimates, finalize_fit), loadings = best$loadings)
}

# The `projection` has one row per output. By default it is square, and `weights` is its inverse.
new_loadings <- function(
  data,
  projection,
  description,
  weights = solve(projection),
  log_scales = NULL,
  df = 0
) {
  count <- nrow(projection)
  list(
    weights = `dimnames<-`(weights, list(NULL, colnames(data$outputs))),
    projection = unname(projection),
    centre = numeric(count),
    residual_variance = numeric(count),
    log_scales = rep_len(log_scales %||% (c(determinant(weights)$modulus) / count), count),
    df = df,
    description = description
  )
}

# Block-diagonal loadings, with the outputs in the given `output_order`.
bind_loadings <- function(groups, output_order) {
  collect <- \(name) lapply(groups, `[[`, name)
  weights <- build_block_diagonal(collect("weights"))
  colnames(weights) <- unlist(lapply(collect("weights"), colnames))
  per_output <- lapply(setNames(nm = c("centre", "residual_variance", "log_scales")), \(name) {
    unlist(collect(name))[output_order]
  })
  joined <- list(
    weights = weights[, output_order, drop = FALSE],
    projection = build_block_diagonal(collect("projection"))[output_order, , drop = FALSE],
    df = sum(unlist(collect("df"))),
    description = paste(unique(unlist(collect("description"))), collapse = " or ")
  )
  c(per_output, joined)
}

# -2 log of the evidence, by the Laplace approximation. Each parameter of the loadings costs log(n),
# as in the Bayesian information criterion.
score_arrangement <- function(estimates, loadings, data) {
  scores <- vapply(estimates, FUN.VALUE = 0, function(estimated) {
    curvature <- estimated$estimate$optimum$curvature
    root <- if (length(curvature)) factorize_precision(curvature, 1) else diag(0)
    occam_factor <- 2 * sum(log(diag(root)))
    profiled <- estimated$setup$model$likelihood$profiled * log1p(nobs(estimated$fit) / 2)
    occam_factor + profiled - 2 * compute_log_likelihood(estimated$fit)[["value"]]
  })
  counts <- count_observed_outputs(data)
  score <- sum(scores) + 2 * sum(counts * loadings$log_scales) + loadings$df * log(max(counts))
  list(estimates = estimates, loadings = loadings, score = score)
}

count_observed_outputs <- function(data) {
  colSums(!is.na(as.matrix(get_responses(data))) & is_informative_row(data))
}

# What the loadings add to the parts' log-likelihood: the Jacobian, and the density of what the
# latent columns leave, as white noise in the standardised outputs.
compute_loadings_log_likelihood <- function(fit) {
  loadings <- fit$loadings
  if (is.null(loadings$log_scales)) {
    return(0)
  }
  counts <- count_observed_outputs(fit$data)
  remaining <- sum(counts) - sum(vapply(fit$parts, nobs, 0))
  squares <- (counts - colSums(loadings$weights != 0)) *
    loadings$residual_variance /
    exp(2 * loadings$log_scales)
  residual <- if (remaining > 0) log(2 * pi * max(sum(squares), 0) / remaining) + 1 else 0
  -sum(counts * loadings$log_scales) - remaining / 2 * residual
}

# The offset of a linear link is not transformed.
get_output_offsets <- function(data) get_response_family(data)$get_output_offsets(data)

# Each output's root mean square about its mean; 1 if the variance or the link fixes the units.
compute_output_scales <- function(data, spec) {
  values <- data$outputs - get_output_offsets(data)
  centred <- t(values) - if (has_intercept(data$trend)) colMeans(values, na.rm = TRUE) else 0
  scales <- unname(sqrt(rowMeans(centred^2, na.rm = TRUE)))
  has_fixed_units <- !is.null(spec$variance) || !get_response_family(data)$is_conjugate
  replace(scales, !(scales > 0) | has_fixed_units, 1)
}

# The latent columns, with NA where an output that they need is missing.
project_outputs <- function(data, loadings) {
  offset <- get_output_offsets(data)
  multiply_loadings(t(t(data$outputs - offset) - loadings$centre), loadings$projection) + offset
}

# The observations of the cells `index` of the latent columns `values`. If the outputs have a known
# noise variance, that of each column is `noise_factors` times larger.
build_part_data <- function(data, values, index, noise_factors, name) {
  data[c("outputs", "frame", "na.action")] <- NULL
  part <- take_rows(data, (index - 1) %% nrow(values) + 1)
  part[c("y", "source_index", "response")] <- list(values[index], index, name)
  if (!is.null(part$noise_var)) {
    part$noise_var <- part$noise_var *
      if (ncol(values) == 1) noise_factors else noise_factors[col(values)[index]]
  }
  part
}

# The observations of one part for each latent column.
split_outputs <- function(data, loadings, names = colnames(data$outputs)) {
  values <- project_outputs(data, loadings)
  noise_factors <- colSums(loadings$projection^2)
  lapply(seq_along(names), \(k) {
    index <- which(!is.na(values[, k]))
    build_part_data(data, values[, k, drop = FALSE], index, noise_factors[k], names[k])
  })
}

# The observations of the existing parts of `fit`; NULL if they would lose an observed output.
split_fitted_outputs <- function(fit, data) {
  check_outputs(data)
  loadings <- fit$loadings
  inputs <- fit$parts[[1]]$data$inputs
  if (!is.null(inputs$output)) {
    return(list(stack_outputs(data, loadings, !is.null(inputs$row))))
  }
  is_needed <- (!is.na(data$outputs)) %*% (loadings$projection != 0) > 0
  is_lost <- anyNA(data$outputs) && any(is.na(project_outputs(data, loadings)) & is_needed)
  if (!is_lost) split_outputs(data, loadings, get_part_names(fit$parts))
}

# The fit to `data` at fixed parameters and loadings, if the missing outputs allow that.
refit_parts <- function(fit, data) {
  observations <- (get_response_family(data)$split %||% split_fitted_outputs)(fit, data)
  if (is.null(observations)) {
    return(refit_to_rows(fit, data, refit = TRUE))
  }
  parts <- Map(refit_to_rows, fit$parts, observations, FALSE)
  refitted <- combine_fits(parts, fit$loadings, data, fit$spec, fit$call)
  replace(refitted, "series", list(fit$series))
}
