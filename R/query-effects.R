# Curves of partial dependence. Each value of a curve is a linear combination of averages over the
# `background` rows: one average for an effect, and several for a derivative or a difference. A
# `stencil` has
#   variables, columns   the coordinates that it sets: the effect's own, then any `by`
#   points, weights      one row per value of the curve, and one column per average
#   codes                the value of `by` for each average

new_effect_stencil <- function(variables, j, grid, code, request) {
  stencil <- build_difference_stencil(grid, request$deriv)
  codes <- rep(c(code, request$reference), each = ncol(stencil$points))
  if (length(request$reference)) {
    stencil$points <- cbind(stencil$points, stencil$points)
    stencil$weights <- cbind(stencil$weights, -stencil$weights)
  }
  c(stencil, list(variables = variables, columns = c(j, request$by), codes = codes))
}

# Second-order finite differences that stay within the range of `grid`. The rounding error of a
# variance is eps/step^(2 deriv), which this step makes equal to the truncation error, step^2.
build_difference_stencil <- function(grid, deriv) {
  if (deriv == 0) {
    return(list(points = cbind(grid), weights = matrix(1, length(grid))))
  }
  if (length(grid) == 1) {
    abort("`deriv` must be 0 for a constant variable.")
  }
  step <- diff(range(grid)) * .Machine$double.eps^(1 / (2 * deriv + 2))
  powers <- 0:(deriv + 1)
  offsets <- outer(-(deriv + 1) * c(0, rep(0.5, length(grid) - 2), 1), powers, "+")
  solve_weights <- \(offset) {
    solve(t(outer(offset, powers, "^")), factorial(deriv) * (powers == deriv))
  }
  list(points = grid + step * offsets, weights = t(apply(offsets, 1, solve_weights)) / step^deriv)
}

# The `rows`, `group` and `weight` of R/query-regions.R, for a submatrix of the stencil's points.
encode_stencil <- function(stencil, background, values = TRUE, averages = TRUE) {
  variables <- stencil$variables
  points <- stencil$points[values, averages, drop = FALSE]
  group <- rep(seq_along(points), each = length(background$index))
  index <- rep(background$index, length(points))
  x <- variables$x[index, , drop = FALSE]
  x[, stencil$columns] <- cbind(c(points), stencil$codes[averages][col(points)])[group, ]
  # Random curves of `by` count as fixed terms.
  data <- variables$data
  data$formula_terms <- lapply(data$formula_terms, function(term) {
    is_selected <- any(names(term$level_defaults) %in% variables$inputs$names[stencil$columns[-1]])
    replace(term, "levels"[is_selected], list(NULL))
  })
  rows <- drop_random_terms(data, encode_points(variables, x, index))
  list(rows = rows, group = group, weight = rep(background$weights, length(points)))
}

# A finite difference has a value even if the derivative does not exist, so ask for the derivative
# in each input that the stencil moves.
check_effect_derivative <- function(fit, stencil, background, deriv) {
  if (deriv > 0) {
    encode_average <- \(k) encode_stencil(stencil, thin_background(background, 10), TRUE, k)$rows$x
    x <- encode_average(1)
    fit$data$groupings <- NULL
    for (j in which(colSums(x != encode_average(2), na.rm = TRUE) > 0)) {
      with_derivative(fit, list(x = x[1, , drop = FALSE]), deriv * (seq_len(ncol(x)) == j))
    }
  }
}

# The `mean` of a curve, with one column per response, and its `limits`.
compute_effect_curve <- function(fit, stencil, background, stride, request) {
  is_contrast <- ncol(stencil$points) > 1
  # One query per column gives a row the same mixture components in each, so that they cancel.
  averages <- lapply(seq_len(ncol(stencil$points)), function(k) {
    query <- encode_stencil(stencil, background, TRUE, k)
    compute_region_moments(
      fit,
      query$rows,
      query$group,
      query$weight,
      "response",
      !is_contrast,
      stride
    )
  })
  weight_mean <- \(average, weights) weights * as.matrix(average$mean)
  mean <- Reduce(`+`, Map(weight_mean, averages, split_matrix_columns(stencil$weights)))
  fit <- thin_mixtures(fit, stride, min_count = 4)
  background <- merge_background_rows(background, stencil)
  sd <- if (is_contrast) compute_contrast_sd(fit, stencil, background) else averages[[1]]$sd
  multiples <- if (request$simultaneous) {
    covariances <- compute_curve_covariances(fit, stencil, background, TRUE, max_curve_rows)
    vapply(covariances, compute_simultaneous_quantile, 0, request$level)[col(mean)]
  } else {
    qnorm((1 + request$level) / 2)
  }
  type <- if (is_contrast) "link" else "response"
  list(mean = mean, limits = compute_region_interval(fit, type, mean, multiples * sd))
}

# A covariance costs the square of its rows. These are their maximum numbers for one value of a
# contrast, and for a whole curve, of which only the correlations are used.
max_contrast_rows <- 400
max_curve_rows <- 1500

compute_contrast_sd <- function(fit, stencil, background) {
  batch_size <- max(1, max_contrast_rows %/% (ncol(stencil$points) * length(background$index)))
  batches <- split_into_chunks(seq_len(nrow(stencil$points)), batch_size)
  variances <- lapply(batches, function(values) {
    covariances <- compute_curve_covariances(fit, stencil, background, values, max_contrast_rows)
    do.call(cbind, lapply(covariances, diag))
  })
  sqrt(pmax(do.call(rbind, variances), 0))
}

# For each response, the covariance of some `values` of the curve, from at most `max_rows` rows.
compute_curve_covariances <- function(fit, stencil, background, values, max_rows) {
  weights <- stencil$weights[values, , drop = FALSE]
  query <- encode_stencil(stencil, thin_background(background, max_rows / length(weights)), values)
  weight <- query$weight * weights[query$group]
  compute_region_covariances(fit, query$rows, row(weights)[query$group], weight)
}

# Merges the rows that differ only in the coordinates that the stencil sets.
merge_background_rows <- function(background, stencil) {
  index <- background$index
  x <- stencil$variables$x[index, -stencil$columns, drop = FALSE]
  keys <- cbind(x, index * has_offsets(stencil$variables$data))
  keys <- do.call(paste, lapply(split_matrix_columns(keys), \(key) match(key, key)))
  first <- match(keys, keys)
  list(index = index[unique(first)], weights = sum_by_group(background$weights, first))
}

# At most `max_count` rows, by systematic sampling in proportion to their weights.
thin_background <- function(background, max_count) {
  count <- max(1, floor(max_count))
  if (length(background$index) <= count) {
    return(background)
  }
  selected <- findInterval((seq_len(count) - 0.5) / count, cumsum(background$weights)) + 1
  list(index = background$index[unique(selected)], weights = rle(selected)$lengths / count)
}

# The `level` quantile of max |z|, for standardised normal variables with this `covariance`. With
# this many draws, the probability that it attains at a level of 95% has an sd of 0.15%.
compute_simultaneous_quantile <- function(covariance, level, draw_count = 20000) {
  index <- which(diag(covariance) > 0)
  pointwise <- qnorm((1 + level) / 2)
  if (length(index) < 2) {
    return(pointwise)
  }
  spectrum <- eigen(cov2cor(covariance[index, index]), symmetric = TRUE)
  # The symmetric root does not depend on the signs of the eigenvectors.
  root <- spectrum$vectors %*% (sqrt(pmax(spectrum$values, 0)) * t(spectrum$vectors))
  z <- abs(crossprod(generate_fixed_normals(length(index), draw_count), root))
  max(pointwise, quantile(z[cbind(seq_len(draw_count), max.col(z, "first"))], level))
}

# The `index` of the rows over which an effect is averaged, and `weights` that sum to 1. Only in a
# discrete family does a weight count observations.
select_background_rows <- function(data, variables) {
  counts <- is_informative_row(data) *
    (if (is_discrete_family(get_response_family(data))) data$weights) %||% 1
  index <- compute_canonical_order(NULL, variables$x, data$y, counts)
  index <- intersect(index[counts[index] > 0], find_complete_rows(variables))
  index <- index[select_stratified_indices(length(index), min(max_background_rows, length(index)))]
  list(index = index, weights = counts[index] / sum(counts[index]))
}

max_background_rows <- 500

# The number of kernel terms that effects evaluate before they thin the hyperparameter mixture.
max_effect_kernel_evaluations <- 1e7

# For compute_region_moments(): a power of two that keeps the cost of `group_count` averages within
# that number, if each component still gets several of the `row_count` rows.
select_mixture_stride <- function(fit, group_count, row_count) {
  predictors <- get_location_predictors(fit)
  counts <- vapply(predictors, \(predictor) length(predictor$hyperparameter_mixture), 0)
  count_terms <- \(predictor) count_sites(predictor$posterior) * length(get_kernel_terms(predictor))
  # A stacked predictor evaluates each row once per output.
  copies <- (nrow(fit$loadings$weights) %||% 1) / length(predictors)
  row_cost <- copies * sum(counts * vapply(predictors, count_terms, 0))
  excess <- group_count * row_count * row_cost / max_effect_kernel_evaluations
  2^floor(log2(max(1, min(2 * excess, max(counts), row_count / 4))))
}
