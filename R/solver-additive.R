# The knots of the additive solver; see src/additive/system.h. Its settings have one element of
# `terms` for each term of the kernel's sum, with the fields that src/call/gp_terms.c reads.

list_sum_terms <- function(kernel) if (is_sum(kernel)) kernel$terms else list(kernel)

# For each term of the kernel's sum: the formula's term, if any, with its `columns` of the sites.
describe_kernel_terms <- function(setup) {
  inputs <- setup$data$inputs
  kernels <- if (has_process(setup$data)) list_sum_terms(setup$kernel)
  terms <- if (isTRUE(setup$kernel$has_term_variances)) {
    select_kernel_terms(setup$data$formula_terms)
  }
  lapply(seq_along(kernels), function(i) {
    term <- terms[[i]] %||% list(centring = "none")
    columns <- unlist(lapply(get_kernel_leaves(kernels[[i]]), get_leaf_input_columns, inputs))
    columns <- unique(unlist(lapply(columns, get_kernel_point_columns, inputs = inputs)))
    columns <- setdiff(columns %||% 1L, match(c(term$multiplier, term$levels), inputs$names))
    c(term, list(columns = columns[order(setup$model$kernel$categorical[columns], columns)]))
  })
}

get_leaf_input_columns <- function(leaf, inputs) {
  family <- get_kernel_family(leaf)
  if (length(family$parameters) > 0 || !family$compiled) {
    columns <- (family$columns %||% get_leaf_columns)(leaf, inputs)
    c(columns, if (any(inputs$sphere$columns %in% columns)) inputs$sphere$columns[2])
  }
}

is_additive_model <- function(setup) {
  sites <- setup$model$sites
  is_compiled(setup$kernel) &&
    is.null(sites$orders %||% sites$group %||% sites$noise_cov) &&
    min(sites$relative_noise) > 0 &&
    all(lengths(lapply(describe_kernel_terms(setup), `[[`, "columns")) <= max_additive_inputs)
}

# A formula's terms always start on this solver. For a kernel, its time must beat the dense
# solver's, and the knots must be able to resolve each term.
is_additive_solver_preferred <- function(setup) {
  kernel <- setup$kernel
  if (isTRUE(setup$spec$skip_additive) || isTRUE(kernel$has_term_variances)) {
    return(!isTRUE(setup$spec$skip_additive))
  }
  count_sites(setup$model) > min_additive_sites &&
    length(list_sum_terms(kernel)) > 1 &&
    !isTRUE(setup$spec$chooses_kernel) &&
    ncol(setup$data$x) > 1 &&
    !any(is_period(setup$model$kernel$parameters$kind)) &&
    all(lengths(lapply(describe_kernel_terms(setup), `[[`, "columns")) <= 2)
}

build_additive_terms <- function(setup) {
  program <- setup$model$kernel
  inputs <- setup$data$inputs
  x <- setup$model$sites$x
  sample <- x[select_stratified_indices(nrow(x), min(nrow(x), knot_sample_size)), , drop = FALSE]
  node_terms <- vapply(program$nodes, \(node) if (identical(node$owner, 1L)) node$term else 0L, 0L)
  terms <- describe_kernel_terms(setup)
  lapply(seq_along(terms), function(i) {
    term <- terms[[i]]
    level_input <- match(term$levels, inputs$names)
    level_count <- max(1, if (length(level_input)) nlevels(inputs$types[[level_input]]))
    dimension <- max(1, sum(program$categorical[term$columns] == 0))
    size <- initial_knot_factors[dimension] * (nrow(x) / level_count)^initial_knot_exponent
    max_size <- max_knot_counts[min(dimension + (level_count > 1), max_additive_inputs)]
    axes <- lapply(term$columns, function(j) {
      if (program$categorical[j] == 1) {
        list(input = j - 1, size = nlevels(inputs$types[[j]]))
      } else {
        new_spline_axis(j, x, sample[, j], min(size, max_knot_counts[dimension] / 2))
      }
    })
    list(
      node = match(i, node_terms, 1) - 1,
      axes = axes,
      multiplier_input = if (!is.null(term$multiplier)) match(term$multiplier, inputs$names) - 1,
      level_input = if (length(level_input)) level_input - 1,
      level_count = level_count,
      centring = term$centring,
      max_size = min(max_size, (max_coefficients_per_site * nrow(x) / level_count)^(1 / dimension))
    )
  })
}

# Knots are quantiles of a mixture of the input's distribution with a uniform one, so that they
# follow the data and leave no wide gap.
new_spline_axis <- function(column, x, sample, size) {
  limits <- compute_input_limits(x, column)
  limits[2] <- max(
    limits[2],
    limits[1] + min_relative_axis_range * max(abs(limits), all(limits == 0))
  )
  values <- sort.int(c(limits, sample), method = "quick")
  positions <- (values - limits[1]) / diff(limits)
  is_distinct <- c(
    TRUE,
    diff(positions) > min_relative_knot_gap * max(1, abs(limits) / diff(limits))
  )
  values <- replace(values[is_distinct], sum(is_distinct), limits[2])
  probabilities <- (seq(0, 1, length.out = length(values)) + (values - limits[1]) / diff(limits)) /
    2
  index <- select_evenly_spaced_indices(length(values), 256)
  axis <- list(input = column - 1, quantiles = cbind(values, probabilities)[index, ])
  with_knot_count(c(axis, sample_size = length(values)), min(size, 2 * length(values)))
}

with_knot_count <- function(axis, size) {
  size <- max(4, round(size))
  probabilities <- seq(0, 1, length.out = size)
  knots <- approx(
    axis$quantiles[, 2],
    axis$quantiles[, 1],
    probabilities,
    rule = 2,
    ties = "ordered"
  )$y
  replace(axis, c("size", "knots"), list(size, knots))
}

count_term_coefficients <- function(model) {
  vapply(model$solver$terms, \(term) prod(vapply(term$axes, `[[`, 0, "size")) * term$level_count, 0)
}

# For each term of the kernel and then each grouping: the posterior of its features, its `edf`, and
# the diagnostics of src/additive/diagnostics.h.
summarize_additive_terms <- function(posterior, scores = FALSE) {
  terms <- .Call(C_additive_terms, list(posterior = posterior, scores = scores))
  lapply(terms, \(term) c(term, edf = sum(1 - term$variances)))
}

# The variance that interpolation omits, as a fraction of the posterior variance, for each axis.
compute_interpolation_errors <- function(summary) summary$omitted_edf / max(1, summary$edf)

describe_additive_solver <- function(posterior) {
  terms <- summarize_additive_terms(posterior)
  error <- max(vapply(terms, \(term) sum(compute_interpolation_errors(term)), 0))
  format_message(
    "approximate; {format_count(sum(count_term_coefficients(posterior)))} coefficients omit ",
    "at most {format_percent(signif(error, 2))} of a term's posterior variance"
  )
}

# The setup with more knots wherever the posterior calls for them; NULL if none does. An axis whose
# residuals vary at a finer scale than its knots also gets that scale as `short_scale`.
refine_additive_terms <- function(setup, estimate) {
  terms <- estimate$model$solver$terms
  summaries <- summarize_additive_terms(estimate$model, scores = TRUE)[seq_along(terms)]
  tolerance <- setup$spec$control$tolerance
  tolerance <- if (is.na(tolerance)) additive_variance_tolerance else tolerance
  refined <- Map(terms, summaries, f = function(term, summary) {
    errors <- compute_interpolation_errors(summary) * length(term$axes) / tolerance
    term$axes <- Map(refine_axis, term$axes, errors, asplit(summary$scores, 2), term$max_size)
    term
  })
  get_sizes <- \(terms) unlist(lapply(terms, \(term) lapply(term$axes, `[[`, "size")))
  if (!identical(get_sizes(refined), get_sizes(terms))) {
    setup$model$solver$terms <- refined
    setup$previous_optimum <- estimate$optimum
    return(setup)
  }
  errors <- vapply(summaries, \(summary) sum(compute_interpolation_errors(summary)), 0)

  limit <- if (isTRUE(setup$kernel$has_term_variances)) max_smooth_variance_error else 2 * tolerance
  if (
    any(errors > limit) && is_auto_solver(setup$spec) && is.null(find_essential_centring(setup))
  ) {
    setup$spec$skip_additive <- TRUE
    setup$model$solver <- setup$previous_optimum <- NULL
    setup
  }
}

# `error` is relative to the tolerance. It falls at least as the cube of the spacing for a process
# that has a derivative.
refine_axis <- function(axis, error, scores, max_size) {
  axis$short_scale <- NULL
  if (is.null(axis$knots)) {
    return(axis)
  }
  factor <- if (error > 1) min(4, 1.3 * error^(1 / 3)) else 1
  if (max(scores) > residual_score_threshold) {
    cycles <- 2^(which.max(scores) - 3) # per interval
    factor <- max(factor, 1.5, knots_per_cycle * cycles)
    axis$short_scale <- 1 / (axis$size * cycles * knots_per_cycle)
  }
  size <- round(min(factor * axis$size, max_size, 4 * axis$sample_size))
  if (size > axis$size) with_knot_count(axis, size) else replace(axis, "short_scale", list(NULL))
}

# Other solvers do not centre the terms, which changes the fit unless the trend absorbs the means.
find_essential_centring <- function(setup) {
  basis <- setup$model$sites$basis
  is_essential <- function(term) {
    column <- match(term$multiplier, setup$data$inputs$names)
    mean <- if (length(column)) setup$model$sites$x[, column] else rep(1, nrow(basis))
    is_interaction <- term$centring == "axes" && length(term$spec$bs) > 1
    term$centring != "none" && (is_interaction || max(abs(qr.resid(qr(basis), mean))) > 1e-8)
  }
  Find(is_essential, select_kernel_terms(setup$data$formula_terms))
}
