# The noise of a fit's rows. `noise` is a list with the arguments `noise_var` and `weights` of
# predict().

# New rows need weights only if those change the family's distribution.
resolve_row_weights <- function(fit, rows, noise) {
  get_size <- get_response_family(fit$data)$get_size
  check_per_row(noise$weights, "weights", nrow(rows$x)) %||%
    (if (isTRUE(rows$is_training)) rows$weights) %||%
    (if (!is.null(fit$data$weights)) get_common_value(get_size(fit$data$weights), "weights")) %||%
    1
}

# The fit without parts that has the family's parameters of output k.
get_output_part <- function(fit, k) {
  parts <- get_parts(fit)
  parts[[rep(seq_along(parts), vapply(parts, count_part_columns, 0))[get_output_columns(fit)[k]]]]
}

get_output_parameters <- function(fit, k) {
  get_family_parameters(get_predictor(get_output_part(fit, k)))
}

check_no_noise_variance <- function(noise) {
  if (!is.null(noise$noise_var)) {
    abort("`noise_var` needs a Gaussian `family`.")
  }
}

# The `size` of R/family-protocol.R for output k of a family.
compute_row_sizes <- function(fit, rows, noise, k) {
  check_no_noise_variance(noise)
  size <- get_response_family(fit$data)$get_size(resolve_row_weights(fit, rows, noise))
  size / compute_dispersion_factors(get_output_part(fit, k), rows)
}

# The estimated noise variance of a Gaussian fit without parts at weight 1, for each of the expanded
# rows. It is averaged over the hyperparameter mixture.
predict_part_noise <- function(part, rows) {
  predictor <- get_predictor(part)
  jitter <- predictor$posterior$solver$jitter
  get_noise <- \(model) model$likelihood$variance * (model$likelihood$noise_ratio + jitter)
  if (length(c(predictor$hyperparameter_mixture, predictor$widening)) > 0) {
    noises <- lapply(get_component_posteriors(predictor), get_noise)
    mean_noise <- Reduce(`+`, noises) / length(noises)
    predictor$noise_var <- predictor$noise_var * mean_noise / get_noise(predictor$posterior)
  }
  expanded <- expand_predictor_rows(predictor, rows)
  noise <- get_estimated_noise(predictor, expanded) * compute_dispersion_factors(part, rows)
  rep_len(noise + compute_shared_noise(predictor, expanded), nrow(expanded$x))
}

# The noise variance of a Gaussian fit at `rows`, with one column per output if there are several.
# `noise$variances` replaces that of each predictor, at the rows' weights.
compute_expected_noise <- function(fit, rows, noise = list()) {
  is_given <- !is.null(noise$noise_var) || !fit$spec$estimate_noise
  if (is_given && is.null(noise$variances)) {
    variance <- compute_row_noise(fit, rows, noise$noise_var, noise$weights)
    return(bind_outputs(fit, rep(list(variance), NCOL(get_responses(fit$data)))))
  }
  weights <- rep_len(resolve_row_weights(fit, rows, noise), nrow(rows$x))
  variances <- unlist(noise$variances) %||% unlist(lapply(get_parts(fit), predict_part_noise, rows))
  variances <- get_link_layout(fit)$combine_noise(fit, variances)
  residual <- (fit$loadings$residual_variance %||% 0) - get_truncation_variance(fit)
  residual <- rep(residual, each = length(weights))
  if (is.null(noise$variances)) (variances + residual) / weights else variances + residual / weights
}

# R such that R'R is the covariance of the estimated noise of several outputs, apart from the
# `residual_variance` of each.
compute_noise_root <- function(fit) {
  weights <- fit$loadings$weights
  shared <- get_predictor(fit)$shared_noise
  sds <- sqrt(unlist(lapply(fit$parts, `[[`, "noise_var"), use.names = FALSE))
  rbind(sds * weights, if (!is.null(shared)) chol(shared) %*% weights)
}

compute_output_noise <- function(fit) {
  colSums(compute_noise_root(fit)^2) + fit$loadings$residual_variance
}

# Gaussian noise for the rows of sample_link().
sample_noise <- function(fit, rows, noise, nsim) {
  sd <- sqrt(as.matrix(compute_expected_noise(fit, rows, noise)))
  sd <- sd[rep(seq_len(nrow(sd)), nsim), , drop = FALSE]
  is_estimated <- is.null(noise$noise_var) && fit$spec$estimate_noise
  if (is_estimated) get_link_layout(fit)$sample_noise(fit, sd) else sample_independent_noise(sd)
}

sample_independent_noise <- function(sd) c(sd) * rnorm(length(sd))

sample_correlated_noise <- function(fit, sd) {
  residual <- fit$loadings$residual_variance
  root <- rbind(compute_noise_root(fit), if (any(residual > 0)) diag(sqrt(residual)))

  root <- t(t(root) / sqrt(pmax(colSums(root^2), .Machine$double.xmin)))
  sd * (matrix(rnorm(nrow(sd) * nrow(root)), ncol = nrow(root)) %*% root)
}

# The result of predict() with `type = "noise"`.
predict_noise_sd <- function(fit, rows, noise) {
  variance <- get_response_family(fit$data)$predict_noise_variance(fit, rows, noise)
  sqrt(variance) + 0 * rowSums(rows$x)
}
