# Gaussian outputs that are observed together, as an invertible linear mixture of independent
# processes, each with its own kernel and noise. The outputs then have correlated signals and
# correlated noise, and q outputs cost q separate fits on any solver. With one kernel for all, this
# is the intrinsic coregionalisation model with an unstructured noise covariance (Rakitsch et al.
# 2013).

# The mixing matrix has q (q - 1) parameters, which are taken as known once they are estimated.
min_rows_per_mixed_output <- 5

max_mixing_rounds <- 5


can_mix_outputs <- function(data, spec) {
  count <- ncol(data$outputs)
  observed <- rowSums(!is.na(data$outputs))[is_informative_row(data)]
  count > 1 &&
    all(observed %in% c(0, count)) &&
    sum(observed > 0) >= min_rows_per_mixed_output * count &&
    is.null(spec$variance) &&
    all(data$noise_var == 0)
}

# Block coordinate descent on the joint likelihood alternates between the mixing matrix and the
# kernels. NULL if the outputs are linearly dependent or noise-free.
fit_mixed_outputs <- function(data, spec, call, separate) {
  first <- separate[[1]]$fit$data
  values <- (data$outputs - get_output_offsets(data))[first$source_index, , drop = FALSE]
  projection <- initialize_projection(values, lapply(separate, `[[`, "fit"))
  best <- NULL
  for (round in seq_len(max_mixing_rounds)) {
    if (is.null(projection)) {
      break
    }
    count <- ncol(projection)
    projection <- t(t(projection) / apply(values %*% projection, 2, sd))
    description <- "fitted as linear combinations of independent components"
    loadings <- new_loadings(data, projection, description, df = count * (count - 1))
    parts <- split_outputs(data, loadings, paste("component", seq_len(count)))
    estimates <- lapply(seq_len(count), \(k) {
      estimate_component(parts[[k]], spec, call, best$estimates[[k]]$fit)
    })
    previous_score <- best$score %||% Inf
    arrangement <- score_arrangement(estimates, loadings, data)
    if (isTRUE(arrangement$score < previous_score)) {
      best <- arrangement
    }
    if (!isTRUE(arrangement$score < previous_score - min_score_improvement)) {
      break
    }
    projection <- update_projection(projection, lapply(estimates, compute_output_gram, values))
  }
  best
}

# Starts from the kernel of the fit `like`, if there is one. A component may well be pure noise, so
# its parameters' bounds need no warning.
estimate_component <- function(data, spec, call, like = NULL) {
  if (!is.null(like$kernel)) {
    spec[c("kernel", "chooses_kernel")] <- list(like$spec$kernel, FALSE)
    spec$control$start <- like$kernel
  }
  estimated <- estimate_model(data, spec, call)
  estimated$estimate$boundary_warning <- NULL
  estimated
}

# The maximum noise fraction transform (Green et al. 1988), which decorrelates both the outputs and
# their leave-one-out errors. The component with the least noise comes first.
#
# Noise-free outputs that are observed together learn little from each other, and mixing would
# spread the interpolation error of the roughest over all. So some output must have noise that is
# comparable to the uncertainty of its mean.
initialize_projection <- function(values, fits) {
  links <- lapply(fits, \(fit) evaluate_leave_one_out(get_predictor(fit), TRUE))
  is_noisy <- vapply(links, \(link) isTRUE(median(link$noise / link$sd^2, na.rm = TRUE) > 1), NA)
  errors <- vapply(links, `[[`, values[, 1], "error")
  errors <- errors[complete.cases(errors), , drop = FALSE]
  centred <- qr(scale(values, scale = FALSE))
  if (!any(is_noisy) || centred$rank < ncol(values) || nrow(errors) < ncol(values)) {
    return(NULL)
  }
  whitening <- backsolve(qr.R(centred), diag(ncol(values)))
  whitening %*% svd(errors %*% whitening, nu = 0)$v[, rev(seq_len(ncol(values)))]
}

# Y'Q Y for the outputs Y, where Q is the precision of a component with its trend projected out. A
# solver computes that for trend columns, as the trailing block of their Cholesky factor.
compute_output_gram <- function(estimated, values) {
  predictor <- get_predictor(estimated$fit)
  model <- predictor$posterior
  index <- which(!is.na(predictor$coding$site))
  site <- predictor$coding$site[index]
  weights <- rep_len(predictor$data$weights %||% 1, nrow(values))[index] /
    predictor$coding$mean_weight
  means <- rowsum(weights * values[index, , drop = FALSE], site) / c(rowsum(weights, site))
  within <- crossprod(sqrt(weights) * (values[index, , drop = FALSE] - means[site, , drop = FALSE]))
  basis <- model$sites$basis
  model$sites$basis <- cbind(basis, if (ncol(basis) > 0) qr.resid(qr(basis), means) else means)
  model$sites$least_squares <- c(model$sites$least_squares, numeric(ncol(values)))
  root <- factorize_model(model)$solution$trend_factor
  if (!is.null(root)) {
    root <- matrix(root, ncol(model$sites$basis))
    trailing <- ncol(basis) + seq_len(ncol(values))
    root <- (root * lower.tri(root, diag = TRUE))[trailing, trailing]
    tcrossprod(root) + predictor$spec$estimate_noise * within / model$likelihood$noise_ratio
  }
}

# Iterative projection (Ono 2011): given the others, column k minimises
# log(u'G u) - 2 log |det projection| at u = (projection' G)^-1 e_k. NULL if that is singular.
update_projection <- function(projection, grams) {
  columns <- diag(ncol(projection))
  for (k in rep(seq_along(grams), 20)) {
    system <- if (!is.null(grams[[k]])) crossprod(projection, grams[[k]])
    if (!isTRUE(all(is.finite(system)) && length(system) > 0 && rcond(system) > 0)) {
      return(NULL)
    }
    direction <- solve(system, columns[, k], tol = 0)
    projection[, k] <- direction * sqrt(sum(projection[, k]^2) / sum(direction^2))
  }
  if (rcond(projection / sqrt(rowSums(projection^2))) > 1e-12) projection
}
