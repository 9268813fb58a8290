# Queries of a predictor with the hyperparameter mixture of R/posterior-mixture.R.

# The posteriors used for prediction: the mixture components or the mode, with the variance
# multiplied by the square of any `widening`.
get_component_posteriors <- function(predictor) {
  posteriors <- list(predictor$posterior)
  if (!is.null(predictor$hyperparameter_mixture)) {
    posteriors <- lapply(predictor$hyperparameter_mixture, with_mode_sites, predictor$posterior)
  }
  for (k in if (!is.null(predictor$widening)) seq_along(posteriors)) {
    posteriors[[k]]$likelihood$variance <- posteriors[[k]]$likelihood$variance *
      predictor$widening^2
  }
  posteriors
}

# Each draw uses one of `posteriors`, cycling through a random permutation of them.
sample_mixture <- function(posteriors, rows, nsim) {
  component_count <- length(posteriors)
  if (component_count == 1) {
    return(sample_at_rows(posteriors[[1]], rows, nsim))
  }
  component_index <- rep_len(sample.int(component_count), nsim)
  draws <- matrix(0, nrow(rows$x), nsim)
  for (k in unique(component_index)) {
    is_selected <- component_index == k
    draws[, is_selected] <- sample_at_rows(posteriors[[k]], rows, sum(is_selected))
  }
  draws
}

# Every `stride`-th component from `start`, but at least `min_count` of them. Strides are powers of
# two, so antithetic pairs stay together unless one component remains.
thin_mixture <- function(predictor, stride, start = 1, min_count = 1) {
  count <- length(predictor$hyperparameter_mixture)
  stride <- min(stride, count %/% min_count)
  if (stride > 1) {
    index <- seq((start - 1) %% stride + 1, count, stride)
    predictor$hyperparameter_mixture <- predictor$hyperparameter_mixture[index]
  }
  predictor
}

thin_mixtures <- function(fit, ...) {
  for (k in seq_along(fit$predictors)) {
    fit$predictors[[k]] <- thin_mixture(fit$predictors[[k]], ...)
  }
  for (k in seq_along(fit$parts)) {
    fit$parts[[k]] <- thin_mixtures(fit$parts[[k]], ...)
  }
  fit
}
