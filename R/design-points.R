# Sequential point selection by an acquisition function of design-criteria.R. In a batch, each point
# is conditioned on the earlier ones, imputed at their posterior means (kriging believer). A `plan`
# has the `predictor`, its `space`, the `criterion` and its `goal`, the `runs` that must not be
# repeated, and an optional feasibility penalty.

# The log acquisition value at the `rows` not indexed by `pending`. Chunks bound the size of the
# covariance matrices.
evaluate_acquisition <- function(plan, rows, pending = integer()) {
  indices <- setdiff(seq_len(nrow(rows$x)), pending)
  goal <- plan$goal
  condition_chunk <- function(chunk) {
    joint <- evaluate_posterior(plan$predictor, take_rows(rows, c(chunk, pending)), cov = TRUE)
    pending_indices <- length(chunk) + seq_along(pending)
    covariance <- condition_on_pending(joint$covariance, pending_indices, goal$noise)
    cbind(joint$mean[seq_along(chunk)], diag(covariance))
  }
  moments <- if (length(pending) == 0) {
    posterior <- evaluate_posterior(plan$predictor, rows, sd = TRUE)
    cbind(posterior$mean, posterior$sd^2)
  } else {
    chunks <- split(indices, seq_along(indices) %/% max(100, length(pending)))
    do.call(rbind, lapply(chunks, condition_chunk))
  }
  acquisition <- plan$criterion(moments[, 1], pmax(moments[, 2], goal$min_variance), goal)$value
  if (!is.null(plan$feasibility_penalty)) {
    acquisition <- acquisition + plan$feasibility_penalty(rows$x[indices, , drop = FALSE])$value
  }
  replace(acquisition, is.na(acquisition), -Inf)
}

# The log acquisition function of one point, with its gradient in `free_inputs`.
build_acquisition_objective <- function(plan, pending, free_inputs) {
  query <- new_gradient_query(plan$predictor, plan$space, free_inputs)
  derivative_indices <- 1 + seq_along(free_inputs)
  function(x) {
    joint <- query(x, pending)
    pending_indices <- 1 + length(free_inputs) + seq_len(nrow(pending))
    covariance <- condition_on_pending(joint$covariance, pending_indices, plan$goal$noise)
    variance <- max(covariance[1], plan$goal$min_variance)
    variance_slopes <- 2 * covariance[derivative_indices] * (variance == covariance[1])
    acquisition <- plan$criterion(joint$mean[1], variance, plan$goal)
    mean_term <- acquisition$d_mean * joint$mean[derivative_indices]
    acquisition$gradient <- mean_term + acquisition$d_variance * variance_slopes
    if (!is.null(plan$feasibility_penalty)) {
      penalty <- plan$feasibility_penalty(x)
      acquisition$value <- acquisition$value + penalty$value
      acquisition$gradient <- acquisition$gradient + penalty$gradient[free_inputs]
    }
    acquisition
  }
}

# For expected improvement, a posterior mean at `row` that is better than the incumbent replaces it.
update_incumbent_level <- function(plan, row) {
  sign <- plan$goal$sign
  if (!is.null(sign)) {
    plan$goal$level <- sign *
      min(sign * c(plan$goal$level, evaluate_posterior(plan$predictor, row)$mean))
  }
  plan
}

# Greedily selects `n` indices of `rows` from `available`.
select_acquisition_candidates <- function(plan, rows, n, available, allow_repeats) {
  selected <- integer()
  for (k in seq_len(n)) {
    candidate_rows <- take_rows(rows, c(available, selected))
    pending <- length(available) + seq_along(selected)
    selected[k] <- available[which.max(evaluate_acquisition(plan, candidate_rows, pending))]
    available <- if (allow_repeats) available else setdiff(available, selected[k])
    plan <- update_incumbent_level(plan, take_rows(rows, selected[k]))
  }
  selected
}

select_acquisition_batch <- function(plan, n) {
  points <- plan$runs[0, , drop = FALSE]
  for (k in seq_len(n)) {
    point <- maximize_acquisition(plan, points)
    points <- rbind(points, point)
    plan <- if (k < n) update_incumbent_level(plan, encode_points(plan$space, point))
  }
  points
}

# The multistart search uses a few components of the hyperparameter mixture. All of them then rank
# its results and refine the best.
maximize_acquisition <- function(plan, pending) {
  space <- plan$space
  coarse <- replace(plan, "predictor", list(thin_mixture(plan$predictor, Inf, min_count = 4)))
  evaluate_points <- function(x, source = plan) {
    rows <- encode_points(space, rbind(x, pending))
    evaluate_acquisition(source, rows, nrow(x) + seq_len(nrow(pending)))
  }
  candidates <- with_fixed_seed(sample_start_candidates(plan), nrow(plan$runs) + nrow(pending))
  acquisition <- evaluate_points(rbind(candidates$global, candidates$local), coarse)
  is_global <- seq_along(acquisition) <= nrow(candidates$global)
  starts <- rbind(
    select_separated_starts(space, candidates$global, acquisition[is_global], plan$start_count),
    select_separated_starts(space, candidates$local, acquisition[!is_global], plan$start_count / 2)
  )
  maxima <- find_local_maxima(coarse, pending, starts)
  if (!is.null(plan$predictor$hyperparameter_mixture)) {
    best <- maxima[which.max(evaluate_points(maxima)), , drop = FALSE]
    maxima <- rbind(maxima, find_local_maxima(plan, pending, best))
  }
  if (any(space$is_whole)) {
    maxima <- rbind(maxima, search_discrete_inputs(plan, pending, maxima, evaluate_points))
  }
  candidates <- rbind(candidates$global, candidates$local)[order(-acquisition), , drop = FALSE]
  maxima <- rbind(maxima, utils::head(candidates, 100))
  points <- rbind(maxima[order(-evaluate_points(maxima)), , drop = FALSE], candidates)
  for (i in seq_len(nrow(points))) {
    if (!is_duplicate_point(space, points[i, , drop = FALSE], rbind(plan$runs, pending))) {
      return(points[i, , drop = FALSE])
    }
  }
  abort_exhausted_space()
}

find_local_maxima <- function(plan, pending, starts) {
  free_inputs <- get_free_numeric_inputs(plan$space)
  objective <- build_acquisition_objective(plan, pending, free_inputs)
  maxima <- lapply(seq_len(nrow(starts)), function(i) {
    maximize_with_lbfgsb(objective, plan$space, starts[i, , drop = FALSE], free_inputs)
  })
  project_onto_space(plan$space, do.call(rbind, maxima))
}

abort_exhausted_space <- function() {
  abort(
    "Too few points remain unevaluated. Widen `lower` and `upper`, or add `candidates`; ",
    "to allow replicates of a noisy response, specify `noise_var`."
  )
}

# `global` points are uniform over the space, with some on its boundary. `local` points perturb the
# best runs, where maxima are narrow; in high dimension only about 8 inputs are perturbed at once.
sample_start_candidates <- function(plan) {
  space <- plan$space
  d <- length(space$lower)
  count <- plan$start_count * min(400, 40 + 20 * d)
  u <- matrix(pmin(pmax(runif(count * d, -0.05, 1.05), 0), 1), count)
  centres <- plan$best_runs[rep_len(seq_len(nrow(plan$best_runs)), count / 2), , drop = FALSE]
  perturbations <- rnorm(length(centres)) *
    10^runif(nrow(centres), -3, -0.5) *
    (runif(length(centres)) < 8 / d)
  local <- centres + perturbations * rep(compute_space_widths(space), each = nrow(centres))
  list(global = map_unit_cube_to_space(space, u), local = project_onto_space(space, local))
}

# The `count` best points, excluding any within a tenth of the diagonal of a better one.
select_separated_starts <- function(space, x, acquisition, count) {
  x <- x[utils::head(order(acquisition, decreasing = TRUE), 60), , drop = FALSE]
  is_close <- compute_scaled_squared_distances(space, x, x) < ncol(x) / 100
  x[utils::head(which(colSums(is_close & upper.tri(is_close)) == 0), count), , drop = FALSE]
}

# Local search from the best of `local_maxima`. Alternates L-BFGS-B over the continuous inputs with
# a change to one discrete input, until no neighbour improves.
search_discrete_inputs <- function(plan, pending, local_maxima, evaluate_points) {
  space <- plan$space
  free_inputs <- setdiff(get_free_numeric_inputs(space), which(space$is_whole))
  objective <- if (length(free_inputs)) build_acquisition_objective(plan, pending, free_inputs)
  x <- local_maxima[which.max(evaluate_points(local_maxima)), , drop = FALSE]
  for (iteration in 1:20) {
    x <- maximize_with_lbfgsb(objective, space, x, free_inputs)
    neighbours <- lapply(which(space$is_whole), function(j) {
      is_factor <- space$inputs$categorical[j] == 1
      values <- if (is_factor) seq(space$lower[j], space$upper[j]) else x[j] + c(-1, 1)
      points <- x[rep(1, length(values)), , drop = FALSE]
      replace(points, col(points) == j, values)
    })
    neighbours <- project_onto_space(space, do.call(rbind, c(list(x), neighbours)))
    best_index <- which.max(evaluate_points(neighbours))
    if (all(neighbours[best_index, ] == x)) {
      break
    }
    x <- neighbours[best_index, , drop = FALSE]
  }
  neighbours
}
