# Many Gaussian outputs that are observed together, by the principal components of their
# standardised values (Higdon et al. 2008).

# The arrangement; NULL if it needs more than half as many components as there are outputs.
fit_principal_components <- function(data, spec, call) {
  scales <- compute_output_scales(data, spec)
  offset <- rep_len(get_output_offsets(data), length(data$y))
  index <- which(!is.na(data$outputs[, 1]))
  values <- (data$outputs - offset)[index, , drop = FALSE]
  centre <- unname(colMeans(values)) * has_intercept(data$trend)
  standardized <- (t(values) - centre) / scales
  spec$control$budget <- spec$control$budget / length(scales)
  fit_direction <- function(direction, k, like) {
    # `%*%` would start BLAS threads, which then compete with the threads of the fit.
    scores <- cbind(replace(offset, index, offset[index] + colSums(standardized * direction)))
    part <- build_part_data(data, scores, index, sum((direction / scales)^2), paste("component", k))
    fit <- estimate_component(part, spec, call, like)$fit
    errors <- evaluate_leave_one_out(get_predictor(fit), sampled = TRUE)$error
    list(fit = fit, loo_squares = mean(errors^2, na.rm = TRUE) * length(errors))
  }
  selection <- select_components(compute_principal_axes(t(standardized)), fit_direction, data)
  if (selection$count > length(scales) / 2) {
    return(NULL)
  }
  selection <- rotate_components(selection, fit_direction)
  directions <- selection$directions
  description <- format_message("fitted through {ncol(directions)} principal component{?s}")
  df <- length(directions) + length(scales)
  inverse <- t(directions * scales)
  loadings <- new_loadings(data, directions / scales, description, inverse, log(scales), df)
  residuals <- scales * (standardized - directions %*% crossprod(directions, standardized))
  weights <- rep_len(data$weights %||% 1, length(offset))[index]
  residual_df <- max(length(index) - ncol(directions) - has_intercept(data$trend), 1)
  loadings$centre <- centre
  loadings$residual_variance <- colSums(t(residuals^2) * weights) / residual_df
  list(parts = lapply(selection$components, `[[`, "fit"), loadings = loadings)
}

# The `directions` above rounding error, signed by their skewness, and their sums of `squares`.
compute_principal_axes <- function(values) {
  axes <- svd(values, nu = 0)
  index <- seq_len(max(1, sum(axes$d > 1e-12 * axes$d[1])))
  directions <- axes$v[, index, drop = FALSE]
  signs <- ifelse(colSums(directions^3) < 0, -1, 1)
  list(directions = t(t(directions) * signs), squares = axes$d[index]^2)
}

# Fits components until what the later ones could explain is under 1% of the leave-one-out squared
# error so far, which sets their `count`. Noise-free data need the others too, to be interpolated.
select_components <- function(axes, fit_direction, data) {
  squares <- axes$squares
  remaining <- c(rev(cumsum(rev(squares)))[-1], 0)
  is_exact <- !is.null(data$noise_var) && all(data$noise_var == 0)
  components <- list()
  count <- NULL
  explained <- 1
  for (k in seq_along(squares)) {
    components[[k]] <- fit_direction(axes$directions[, k], k, components[k - 1][1][[1]]$fit)
    explained <- max(1 - components[[k]]$loo_squares / squares[k], explained / 2, na.rm = TRUE)
    loo_squares <- sum(vapply(components, `[[`, 0, "loo_squares"))
    if (!isTRUE(explained * remaining[k] > 0.01 * loo_squares)) {
      count <- count %||% k
      if (!is_exact) break
    }
  }
  directions <- axes$directions[, seq_len(k), drop = FALSE]
  list(components = components, directions = directions, count = count)
}

# A principal component mixes outputs that are easy to predict with hard ones. The varimax rotation
# concentrates each on similar outputs, so that one kernel suits them.
rotate_components <- function(selection, fit_direction) {
  index <- seq_len(selection$count)
  if (length(index) < 2) {
    return(selection)
  }
  rotation <- varimax(selection$directions[, index], normalize = FALSE, eps = 1e-3)
  directions <- unclass(rotation$loadings)
  like <- selection$components[[1]]$fit
  selection$components[index] <- lapply(index, \(k) fit_direction(directions[, k], k, like))
  selection$directions[, index] <- directions
  selection
}
