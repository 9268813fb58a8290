# Designs that minimise the integrated mean squared error (IMSE): the posterior variance averaged
# over reference points r. With posterior covariance C, a batch b reduces it by the mean diagonal of
# C_rb (C_bb + noise)^-1 C_br.

reference_point_count <- 512

# Each evaluation needs a covariance matrix per mixture component, so only 8 components are
# retained.
subsample_mixture_components <- function(predictor) thin_mixture(predictor, Inf, min_count = 8)

# Greedily selects `n` indices of `rows` from `available`, to minimise the mean variance at the rows
# indexed by `reference`.
select_imse_candidates <- function(plan, rows, n, available, reference, allow_repeats) {
  if (length(available) > 1000 + n) {
    sd <- evaluate_posterior(plan$predictor, take_rows(rows, available), sd = TRUE)$sd
    stratified <- select_stratified_indices(length(available), 700 + n)
    available <- available[union(utils::head(order(-sd), 300), stratified)]
  }
  own <- seq_along(available)
  joint <- evaluate_posterior(plan$predictor, take_rows(rows, c(available, reference)), cov = TRUE)
  covariance <- joint$covariance[, own, drop = FALSE]
  selected <- integer()
  for (k in seq_len(n)) {
    variances <- pmax(covariance[cbind(own, own)], plan$goal$min_variance) + plan$goal$noise
    reductions <- colSums(covariance[-own, , drop = FALSE]^2) / variances
    best <- selected[k] <- which.max(replace(reductions, selected[!allow_repeats], -1))
    covariance <- covariance -
      tcrossprod(covariance[, best], covariance[own, best] / variances[best])
  }
  available[selected]
}

generate_reference_points <- function(space) {
  map_unit_cube_to_space(space, generate_halton_points(reference_point_count, length(space$lower)))
}

# The log IMSE reduction of the batch `x`, with its gradient in `free_inputs`.
build_imse_objective <- function(plan, reference, free_inputs) {
  query <- new_gradient_query(plan$predictor, plan$space, free_inputs)
  function(x) {
    value_indices <- seq_len(nrow(x))
    derivative_indices <- nrow(x) + seq_len(nrow(x) * length(free_inputs))
    batch_indices <- c(value_indices, derivative_indices)
    reference_indices <- -batch_indices
    # Covariances among the reference points are unused; chunking avoids computing most of them.
    chunks <- split_into_chunks(seq_len(nrow(reference)), max(128, 2 * length(batch_indices)))
    blocks <- lapply(chunks, \(chunk) {
      query(x, reference[chunk, , drop = FALSE])$covariance[batch_indices, ]
    })
    blocks[-1] <- lapply(blocks[-1], \(block) block[, reference_indices])
    covariance <- do.call(cbind, blocks)
    noise <- plan$goal$noise + plan$goal$min_variance
    cross_covariance <- covariance[value_indices, reference_indices, drop = FALSE]
    value_covariance <- covariance[value_indices, value_indices, drop = FALSE]
    weights <- solve_with_nugget(value_covariance, noise, cross_covariance)
    reduction <- sum(weights * cross_covariance)
    # The gradient uses the covariance of the derivatives with the reference points, conditional on
    # the batch.
    conditional_covariance <- covariance[derivative_indices, reference_indices, drop = FALSE] -
      covariance[derivative_indices, value_indices, drop = FALSE] %*% weights
    repeated_weights <- weights[rep(value_indices, length(free_inputs)), , drop = FALSE]
    gradient <- 2 * rowSums(conditional_covariance * repeated_weights) / reduction
    list(value = log(max(reduction, 0) / nrow(reference)), gradient = gradient)
  }
}

# Selects a greedy batch from Halton points, then optimises all its points jointly by L-BFGS-B.
optimize_imse_batch <- function(plan, n) {
  space <- plan$space
  reference <- generate_reference_points(space)
  u <- generate_halton_points(max(256, 2 * n), length(space$lower), seed = 1 + nrow(plan$runs))
  candidates <- unique(map_unit_cube_to_space(space, pmin(pmax(1.1 * u - 0.05, 0), 1)))
  available <- which(!is_duplicate_point(space, candidates, plan$runs))
  if (length(available) < n) {
    abort_exhausted_space()
  }
  rows <- encode_points(space, rbind(candidates, reference))
  reference_indices <- nrow(candidates) + seq_len(reference_point_count)
  selected <- select_imse_candidates(plan, rows, n, available, reference_indices, FALSE)
  x <- candidates[selected, , drop = FALSE]
  free_inputs <- setdiff(get_free_numeric_inputs(space), which(space$is_whole))
  # Joint optimisation of a larger batch is slow and improves little.
  if (n * length(free_inputs) > 1000) {
    return(x)
  }
  objective <- build_imse_objective(plan, reference, free_inputs)
  optimized <- maximize_with_lbfgsb(objective, space, x, free_inputs, max_iterations = 12)
  has_repeats <- anyDuplicated(optimized) || any(is_duplicate_point(space, optimized, plan$runs))
  if (has_repeats) x else optimized
}
