# Solver descriptors; no other code compares solver names. "auto" selects the first preferred
# solver, in the order below. The linear algebra is in src/solver/.

solvers <- list()

# label                      the user-facing name; the first applicable solver with it is used
# unsupported_message        the error for a model that the solver's C code does not accept
# over_budget_message        the error for a model that exceeds the budget; NULL without a budget
# is_preferred               function(setup): whether "auto" should select it, if it is applicable
# is_applicable              function(setup): replaces the C code's test for that, if not NULL
# settings                     function(model, setup, noise_ratio): its jitter and other C settings
# memory                     function(model, estimating): the number of doubles that it needs
# memory_advice              how to reduce that, for the error message
# step_seconds               function(model, gradient_size): time for the likelihood and gradient
# row_seconds                function(posterior, sd): time to predict one row; both are approximate
# row_doubles                function(posterior): workspace per row of a posterior covariance matrix
# describe                   function(posterior): a description of its accuracy
# compute_posterior          function(setup, estimate): the posterior for zero or known noise
# refine                     function(setup, posterior): a more accurate posterior, with its `error`
# refine_setup               function(setup, estimate): a setup to estimate again, or NULL
# supports_centring          whether it centres the terms of a formula
# max_sum_points               the maximum number of points in one regional average
# sum_batch_size             the number of points per call when averages are batched
# min_noise_ratio            the lower bound of the noise ratio, unless the jitter implies a higher
# supports_random_effects    whether it handles random effects natively
# has_kernel                 whether it handles a Gaussian process
# is_linear                  whether its time is linear in the number of sites
# supports_estimation        whether it supports parameter estimation
# supports_early_stages      whether it may run the non-final stages of another solver's search
# stage_ratio                the ratio of the numbers of sites of consecutive stages
# freezes_approximation      whether a local search keeps the approximation built at its start
# supports_append            whether it can append rows to a factorisation
# scans                      whether many noise ratios cost little more than one
# rounds                     whether rounding is its only error, so that more precision would help
# needs_interpolation_check  whether it can fail to interpolate if the kernel is too smooth
new_solver <- function(name, ...) {
  defaults <- list(
    name = name,
    label = name,
    is_preferred = function(setup) FALSE,
    refine_setup = function(setup, estimate) NULL,
    supports_centring = FALSE,
    memory = function(model, estimating) 0,
    row_doubles = function(posterior) 8 * (posterior$solution$state$rank %||% 0),
    compute_posterior = function(setup, estimate) compute_approximate_posterior(setup, estimate),
    refine = function(setup, posterior) posterior,
    max_sum_points = 2000,
    sum_batch_size = 256,
    min_noise_ratio = 0,
    supports_random_effects = FALSE,
    has_kernel = TRUE,
    is_linear = TRUE,
    supports_estimation = TRUE,
    supports_early_stages = FALSE,
    stage_ratio = 6,
    freezes_approximation = FALSE,
    supports_append = FALSE,
    supports_noise_scan = FALSE,
    is_rounding_limited = FALSE,
    needs_interpolation_check = TRUE
  )
  overrides <- list(...)
  replace(defaults, names(overrides), overrides)
}

# A solver without native support treats each random effect as one more dense column;
# see src/effects/few_levels.h.
wrap_solver_with_random_effects <- function(solver) {
  inner_solver <- solver
  solver$memory <- function(model, estimating) {
    inner_solver$memory(model, estimating) +
      count_random_effects(model) * (6 * count_sites(model) + 8 * count_random_effects(model))
  }
  solver$step_seconds <- function(model, gradient_size) {
    column_count <- count_random_effects(model)
    inner_solver$step_seconds(model, gradient_size) *
      (1 + column_count / 200) +
      3e-10 * column_count^2 * (count_sites(model) + column_count)
  }
  solver$row_doubles <- \(posterior) {
    inner_solver$row_doubles(posterior) + 2 * count_random_effects(posterior)
  }
  solver$memory_advice <- paste(
    "Use `solver = \"sparse\"`,",
    "with a smoother `kernel` or a higher `tolerance`."
  )
  replace(
    solver,
    c("max_sum_points", "sum_batch_size"),
    solvers$levels[c("max_sum_points", "sum_batch_size")]
  )
}

estimate_sparse_memory <- function(model, rank) {
  2 * model$likelihood$crossed^2 + count_sites(model) * (4 * rank + 6 * ncol(model$sites$design))
}

solvers$levels <- new_solver(
  "levels",
  label = "sparse",
  settings = \(model, setup, noise_ratio) list(jitter = 0),
  memory = \(model, estimating) estimate_sparse_memory(model, ncol(model$sites$basis)),
  memory_advice = "Use crossed groupings with fewer levels.",
  row_seconds = \(posterior, sd) 0,
  describe = \(posterior) {
    paste("exact;", format_counted_noun(count_random_effects(posterior), "random effect"))
  },
  supports_random_effects = TRUE,
  has_kernel = FALSE
)

solvers$diagonal <- new_solver(
  "diagonal",
  label = "sparse",
  settings = solvers$levels$settings,
  row_seconds = solvers$levels$row_seconds,
  describe = \(posterior) "exact",
  has_kernel = FALSE
)

solvers$additive <- new_solver(
  "additive",
  unsupported_message = paste(
    "The additive solver needs noise, no `deriv`, and a sum of compiled kernels with at most three",
    "inputs each."
  ),
  is_preferred = \(setup) is_additive_solver_preferred(setup),
  is_applicable = \(setup) is_additive_model(setup),
  settings = function(model, setup, noise_ratio) {
    list(jitter = 0, terms = model$solver$terms %||% build_additive_terms(setup))
  },
  memory = function(model, estimating) {
    counts <- c(count_term_coefficients(model), model$likelihood$widths * model$likelihood$counts)
    levels <- c(vapply(model$solver$terms, `[[`, 0, "level_count"), model$likelihood$counts)
    local <- which.max(counts * (levels > 1))
    8 * sum(counts) * (sum(counts[-local]) + counts[local] / levels[local])
  },
  memory_advice = "Use fewer terms, or crossed groupings with fewer levels.",
  step_seconds = \(model, gradient_size) 1e-10 * sum(count_term_coefficients(model))^3,
  row_seconds = \(posterior, sd) 1e-6 + sd * 3e-11 * length(posterior$solution$state$factor),
  row_doubles = \(posterior) 3 * sqrt(length(posterior$solution$state$factor)),
  describe = \(posterior) describe_additive_solver(posterior),
  compute_posterior = function(setup, estimate) {
    with_model(estimate, factorize_with_jitter(estimate$model, setup))
  },
  refine_setup = \(setup, estimate) refine_additive_terms(setup, estimate),
  min_noise_ratio = min_sparse_noise_ratio,
  supports_random_effects = TRUE,
  supports_centring = TRUE
)

solvers$sparse <- new_solver(
  "sparse",
  unsupported_message = "The sparse solver is for a formula with random effects.",
  is_preferred = function(setup) {
    min_sites <- if (ncol(setup$model$sites$x) == 1) {
      min_sparse_sites_one_input
    } else {
      max_dense_sites_for_search
    }
    count_random_effects(setup$model) > min_sparse_effects && count_sites(setup$model) > min_sites
  },
  settings = function(model, setup, noise_ratio) {
    n <- count_sites(model)
    user_tolerance <- setup$spec$control$tolerance
    # The log-likelihood error is at most n * tolerance / noise_ratio, and typically a tenth of
    # that.
    default_tolerance <- min(
      max_sparse_tolerance,
      max(min_sparse_tolerance, noise_ratio * min(1 / n, max_sparse_noise_fraction))
    )
    is_large <- count_sites(setup$model) > max_dense_sites_for_search
    max_rank <- if (!is_auto_solver(setup$spec)) {
      max_requested_rank
    } else if (is_large) {
      max_auto_sparse_rank
    } else {
      max_auto_small_sparse_rank
    }
    list(
      jitter = 0,
      tolerance = max(
        if (is.na(user_tolerance)) default_tolerance else user_tolerance,
        min_solver_tolerance
      ),
      max_rank = max_rank
    )
  },
  over_budget_message = "The kernel's rank is above 4,000 at this `tolerance`; increase it.",
  memory = \(model, estimating) estimate_sparse_memory(model, 100),
  memory_advice = solvers$levels$memory_advice,
  step_seconds = function(model, gradient_size) {
    1e-3 + 1e-6 * count_sites(model) + 3e-11 * min(model$likelihood$crossed, count_sites(model))^3
  },
  row_seconds = \(posterior, sd) 0,
  describe = \(posterior) solvers$low_rank$describe(posterior),
  min_noise_ratio = min_sparse_noise_ratio,
  supports_random_effects = TRUE
)

solvers$state_space <- new_solver(
  "state_space",
  unsupported_message = paste(
    "The state-space solver needs one numeric input, and a sum of half-integer Matern kernels,",
    "Brownian ones and constants with either Sobolev kernels or cycles.",
    "Use `solver = \"dense\"` or `\"vecchia\"`."
  ),
  is_preferred = \(setup) {
    count_sites(setup$model) > min_state_space_sites && ncol(setup$model$sites$x) == 1
  },
  # A Sobolev kernel has no length-scale and represents rough functions by a very large variance.
  settings = function(model, setup, noise_ratio) {
    parameters <- model$kernel$parameters
    order <- max(0, parameters$value[parameters$kind == "order"])
    list(
      jitter = min(
        max_state_space_jitter,
        max(min_state_space_jitter, sobolev_jitter_factor * count_sites(model)^(1 - 2 * order))
      )
    )
  },
  step_seconds = \(model, gradient_size) 1e-8 * count_sites(model) * gradient_size^2,
  row_seconds = \(posterior, sd) 3e-7,
  describe = \(posterior) "exact, in linear time",
  compute_posterior = \(setup, estimate) compute_roundoff_floor_posterior(setup, estimate),
  supports_noise_scan = TRUE,
  needs_interpolation_check = FALSE
)

solvers$cyclic <- new_solver(
  "cyclic",
  label = "state_space",
  unsupported_message = solvers$state_space$unsupported_message,
  # It needs more jitter than the dense solver, which matters for noise-free data.
  is_preferred = function(setup) {
    count_sites(setup$model) >
      if (setup$noise == "none") max_dense_sites_for_posterior else min_cyclic_sites
  },
  settings = function(model, setup, noise_ratio) {
    n <- count_sites(model)
    tolerance <- min(
      if (n > large_cyclic_sites) max_large_cyclic_tolerance else max_cyclic_tolerance,
      cyclic_likelihood_error * noise_ratio / n
    )
    list(
      jitter = cyclic_jitter,
      tolerance = max(tolerance, min_solver_tolerance),
      max_rank = if (is_auto_solver(setup$spec)) {
        max_auto_cyclic_states
      } else {
        max_requested_cyclic_states
      }
    )
  },
  over_budget_message = "The kernel's cycles need over 1,000 states. Use `solver = \"vecchia\"`.",
  memory = \(model, estimating) 150 * count_sites(model),
  memory_advice = "Use fewer rows.",
  step_seconds = \(model, gradient_size) 3e-6 * count_sites(model),
  row_seconds = \(posterior, sd) 1e-9 * (200 + posterior$solution$state$states^2),
  row_doubles = \(posterior) 12 * posterior$solution$state$states,
  describe = function(posterior) {
    paste("exact, in linear time;", format_counted_noun(posterior$solution$state$states, "state"))
  }
)

solvers$dense <- new_solver(
  "dense",
  is_preferred = function(setup) {
    max_sites <- if (needs_search(setup)) {
      max_dense_sites_for_search
    } else {
      max_dense_sites_without_estimation
    }
    n <- count_sites(setup$model)
    # Vecchia's solver is faster from a much smaller n for a latent model, whose iterations need
    # several inverses, and for stacked outputs, whose iterations all use every site.
    output_count <- length(c(setup$data$inputs$output, setup$data$inputs$row))
    has_costly_steps <- get_inference(setup$model)$is_iterative || output_count > 0
    is_slow <- has_costly_steps &&
      needs_search(setup) &&
      ncol(setup$data$x) - output_count <= max_low_dimension &&
      n > max_costly_dense_sites
    !isTRUE(setup$spec$skip_dense) && !is_slow && can_use_dense_solver(n, max_sites)
  },
  settings = \(model, setup, noise_ratio) {
    list(jitter = compute_rounding_jitter(count_sites(model)))
  },
  memory = \(model, estimating) (1 + estimating) * count_sites(model)^2,
  memory_advice = "Use `solver = \"vecchia\"`, or fewer rows.",
  step_seconds = function(model, gradient_size) {
    n <- count_sites(model)
    1e-9 * n^2 * (n / 60 + 3 + gradient_size / 2)
  },
  row_seconds = \(posterior, sd) {
    1e-9 * (count_sites(posterior) + sd * count_sites(posterior)^2 / 80)
  },
  row_doubles = \(posterior) count_sites(posterior),
  describe = \(posterior) "exact, in double precision",
  compute_posterior = \(setup, estimate) compute_dense_posterior(setup, estimate),
  is_linear = FALSE,
  supports_early_stages = TRUE,
  stage_ratio = 2.7,
  supports_append = TRUE,
  is_rounding_limited = TRUE
)

solvers$low_rank <- new_solver(
  "low_rank",
  is_preferred = function(setup) {
    # Each Newton step for a latent mode would recompute all the features.
    !has_finite_smoothness(setup$kernel) &&
      !get_inference(setup$model)$is_iterative &&
      !can_use_dense_solver(count_sites(setup$model), max_dense_sites_for_posterior)
  },
  settings = function(model, setup, noise_ratio) {
    default_tolerance <- min(
      max_low_rank_tolerance,
      max(min_low_rank_tolerance, low_rank_likelihood_error * noise_ratio / count_sites(model))
    )
    user_tolerance <- setup$spec$control$tolerance
    list(
      jitter = low_rank_jitter,
      tolerance = max(
        if (is.na(user_tolerance)) default_tolerance else user_tolerance,
        min_solver_tolerance
      ),
      max_rank = if (is_auto_solver(setup$spec)) max_auto_low_rank else max_requested_rank,
      likely_rank = if (has_finite_smoothness(setup$kernel)) max_requested_rank else 100
    )
  },
  over_budget_message = paste(
    "The kernel's rank is above 4,000 at this `tolerance`.",
    "Use `solver = \"vecchia\"`."
  ),
  step_seconds = function(model, gradient_size) {
    5e-3 + 5e-11 * count_sites(model) * model$solver$likely_rank^2
  },
  row_seconds = function(posterior, sd) {
    rank <- posterior$solution$state$rank
    1e-9 * rank * (1 + rank / 40)
  },
  describe = function(posterior) {
    paste0(
      "approximate; rank ",
      posterior$solution$state$rank,
      " leaves at most ",
      signif(posterior$solver$tolerance, 2),
      " of any row's prior variance"
    )
  }
)

solvers$vecchia <- new_solver(
  "vecchia",
  unsupported_message = paste(
    "Vecchia's solver cannot use a custom kernel;",
    "use `solver = \"dense\"` or `\"low_rank\"`."
  ),
  is_preferred = \(setup) TRUE,
  settings = function(model, setup, noise_ratio) {
    user_neighbours <- setup$spec$control$neighbours
    default_neighbours <- if (ncol(setup$data$x) > max_low_dimension) {
      high_dimension_neighbours
    } else {
      low_dimension_neighbours
    }
    neighbours <- min(
      count_sites(model),
      if (is.na(user_neighbours)) default_neighbours else user_neighbours
    )
    list(jitter = compute_rounding_jitter(8 * neighbours), neighbours = neighbours)
  },
  memory = function(model, estimating) {
    n <- count_sites(model)
    doubles_per_site <- 50 + 3 * ncol(model$sites$x) + (100 + ncol(model$sites$basis))^2 / 200
    n * doubles_per_site + 16 * min(n, 9 * model$solver$neighbours)^2
  },
  memory_advice = "Use fewer `neighbours`.",
  step_seconds = function(model, gradient_size) {
    m <- model$solver$neighbours
    1e-9 * count_sites(model) * m * (4 * m + 8 * gradient_size)
  },
  # Each chunk would factorise the same regions again, so only very large queries are split.
  row_seconds = function(posterior, sd) {
    1e-9 * posterior$solver$neighbours * (40 + sd * 3 * posterior$solver$neighbours)
  },
  row_doubles = \(posterior) count_knots(posterior),
  describe = \(posterior) describe_vecchia(posterior),
  refine = \(setup, posterior) refine_vecchia(setup, posterior),
  max_sum_points = 5e4,
  sum_batch_size = 1e4,
  supports_early_stages = TRUE,
  freezes_approximation = TRUE,
  needs_interpolation_check = FALSE
)

# The Vecchia solver of format 1 fits. New fits never use it.
solvers$nearest <- new_solver(
  "nearest",
  label = "vecchia",
  unsupported_message = solvers$vecchia$unsupported_message,
  settings = solvers$vecchia$settings,
  row_seconds = function(posterior, sd) {
    1e-9 * (200 * posterior$solver$neighbours + posterior$solver$neighbours^3 / 5)
  },
  row_doubles = \(posterior) count_sites(posterior) / 20,
  describe = function(posterior) {
    paste(
      "approximate;",
      format_counted_noun(2 * posterior$solver$neighbours, "neighbour"),
      "per prediction"
    )
  }
)

solvers$precise <- new_solver(
  "precise",
  unsupported_message = "The precise solver cannot use a custom kernel; use `solver = \"dense\"`.",
  settings = function(model, setup, noise_ratio) {
    budget <- if (is_auto_solver(setup$spec)) setup$spec$control$budget else Inf
    list(jitter = squared_roundoff_jitter, budget = budget)
  },
  row_seconds = function(posterior, sd) {
    rank <- posterior$solution$state$rank
    1e-9 * rank * (1500 + sd * 12 * rank)
  },
  describe = function(posterior) {
    paste("exact, in 191 bits; numerical rank", posterior$solution$state$rank)
  },
  is_linear = FALSE,
  supports_estimation = FALSE,
  supports_noise_scan = TRUE
)


can_use_dense_solver <- function(n, max_sites) {
  n < min_sites_for_memory_check || (n <= max_sites && 16 * n^2 <= get_memory_limit())
}

compute_rounding_jitter <- function(n) rounding_jitter_factor * sqrt(n) * .Machine$double.eps
