# The candidate kernels for `kernel = NULL`. A `candidate` has the smoothness `nu` of each of its
# one or two terms, and whether it is a `product` over the inputs.

new_candidate <- function(nu, product = FALSE) {
  terms <- ifelse(nu == Inf, "Gaussian", paste0("Matern ", 2 * nu, "/2"))
  name <- paste0(if (product) "product ", paste(terms, collapse = " + "))
  list(nu = nu, product = product, is_sum = length(nu) == 2, name = name)
}

default_candidate <- new_candidate(5 / 2)

default_sum_candidate <- new_candidate(c(5 / 2, 5 / 2))

build_candidate_kernel <- function(candidate) {
  build_term <- \(nu) {
    if (nu == Inf) kernel_gaussian() else kernel_matern(NULL, nu, candidate$product)
  }
  Reduce(`+`, lapply(candidate$nu, build_term))
}

# The candidates that differ by one step in smoothness or structure, lower `nu` first. The Gaussian
# kernel is both radial and a product.
list_adjacent_candidates <- function(candidate, input_count) {
  nu <- candidate$nu
  product <- candidate$product
  if (identical(nu, Inf)) {
    return(c(if (input_count > 1) list(new_candidate(5 / 2, TRUE)), list(default_candidate)))
  }
  shift_smoothness <- \(term, increment) {
    new_candidate(replace(nu, term, nu[term] + increment), product)
  }
  c(
    lapply(which(nu > 1 / 2), shift_smoothness, -1),
    lapply(which(nu < 5 / 2), shift_smoothness, 1),
    if (identical(nu, 5 / 2)) list(new_candidate(Inf)),
    if (!candidate$is_sum && input_count > 1) list(new_candidate(nu, !product))
  )
}

# A candidate must be differentiable to the observed orders. Unless "auto" can use the dense solver,
# it must also be supported by `solver`, that of the default candidate, and be at least as smooth as
# the default if `solver` has a budget.
is_eligible_candidate <- function(candidate, setup, solver) {
  orders <- setup$data$orders
  can_use_dense <- is_auto_solver(setup$spec) &&
    count_sites(setup$model) <= max_dense_sites_for_search
  is_smooth_enough <- is.null(solver$over_budget_message) ||
    min(candidate$nu) >= default_candidate$nu
  is.null(describe_missing_derivative(setup$model$kernel, orders, orders)) &&
    (can_use_dense || (is_smooth_enough && is_solver_applicable(solver, setup)))
}

# Starts for the candidate of `search`, from the best optimum of `source_search`.
transfer_candidate_starts <- function(search, source_search) {
  source_theta <- source_search$optima[[1]]$theta
  source_estimate <- set_model_theta(source_search$model, source_search$table, source_theta)
  if (search$candidate$is_sum && !source_search$candidate$is_sum) {
    return(build_sum_starts(search, source_search, source_estimate))
  }
  table <- search$table
  theta <- encode_theta(table, source_estimate$values, source_estimate$model$likelihood)
  is_gaussian <- search$candidate$nu[1] == Inf
  shorten_lengthscales(table, theta, if (is_gaussian) shortening_log_factors else 0)
}

# A sum starts with a short-range term and a long-range one. The short-range term represents either
# the high frequencies of the single kernel, or half of its noise (length-scales of twice the
# site spacing).
build_sum_starts <- function(search, source_search, source_estimate) {
  is_scale <- source_search$model$kernel$parameters$kind == "scale"
  decode_lengthscales <- \(theta) {
    set_model_theta(source_search$model, source_search$table, theta)$values[is_scale]
  }
  scales <- source_estimate$values[is_scale]
  centre_scales <- decode_lengthscales(source_search$table$centre)
  long_scales <- pmax(long_term_start_factor * scales, centre_scales)
  likelihood <- source_estimate$model$likelihood
  build_start <- function(short_scales, weight, long_scales, noise_ratio) {
    parameters <- search$model$kernel$parameters
    values <- replace(parameters$value, parameters$kind == "weight", c(weight, 1))
    values[parameters$kind == "scale"] <- c(short_scales, long_scales)
    encode_theta(search$table, values, replace(likelihood, "noise_ratio", list(noise_ratio)))
  }
  noise_ratio <- likelihood$noise_ratio
  ranges <- compute_start_ranges(source_search$setup, source_search$table)
  spacing <- decode_lengthscales(ranges[, 2])
  short_scales <- scales / short_term_start_divisor
  cbind(
    build_start(short_scales, short_term_start_weight, long_scales, noise_ratio),
    if (search$setup$noise == "estimated" && all(2 * spacing < scales)) {
      build_start(2 * spacing, noise_ratio[1] / 2, scales, noise_ratio / 2)
    } else if (get_inference(search$model)$is_iterative && all(2 * spacing < scales)) {
      build_start(2 * spacing, latent_short_term_start_weight, scales, noise_ratio)
    }
  )
}
