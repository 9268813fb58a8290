# A `posterior` is a model at given parameters with its `solution`: the solver's state, the trend's
# estimate and the criterion. It is plain data.

# The model with its solution; `solution$status` reports failure. `previous` is an optional
# posterior whose factorisation covers the leading sites.
factorize_model <- function(model, previous = NULL) {
  model$solution <- NULL
  solution <- .Call(C_gp_factor, list(model = model, previous = previous))
  if (solution$status != "ok") {
    return(c(model, list(solution = solution["status"])))
  }
  solution$state <- solution$state[names(solution$state) != ""]
  likelihood_fields <- c("noise_ratio", "variance")
  model$likelihood[likelihood_fields] <- solution[likelihood_fields]
  model$likelihood$profiled <- FALSE
  model$likelihood$floor <- NULL
  if (model$likelihood$criterion == "loo") {
    # Leave-one-out has set the variance, but a fit reports the likelihood.
    model$likelihood$criterion <- "ml"
    return(factorize_model(model))
  }
  c(model, list(solution = solution[!names(solution) %in% likelihood_fields]))
}

is_factorized <- function(model) identical(model$solution$status, "ok")

is_over_budget <- function(model) identical(model$solution$status, "over budget")

# Raises the jitter tenfold until the factorisation succeeds, and replaces a solver that exceeds its
# budget.
factorize_with_jitter <- function(model, setup) {
  repeat {
    check_solver_memory(model, estimating = FALSE)
    posterior <- factorize_model(model)
    if (is_factorized(posterior)) {
      return(posterior)
    }
    if (is_over_budget(posterior)) {
      model <- with_solver(model, setup, select_fallback_solver(setup, get_solver(model)))
    } else {
      min_jitter <- compute_rounding_jitter(count_sites(model))
      model$solver$jitter <- max(10 * model$solver$jitter, min_jitter)
      if (model$solver$jitter > 1e-7) abort_invalid_kernel_matrix()
    }
  }
}

abort_invalid_kernel_matrix <- function() {
  abort(
    "The kernel matrix is not positive definite or not finite. A custom `kernel` must be ",
    "symmetric and positive semidefinite. Otherwise the scale of the response, `variance`, ",
    "`noise_var`, `weights` or `offset` is extreme."
  )
}

# For data that the trend fits exactly, the process variance is 0.
build_trend_only_posterior <- function(model, setup) {
  model$likelihood$profiled <- FALSE
  posterior <- factorize_with_jitter(model, setup)
  posterior$likelihood$variance <- posterior$solution$mean_error <- 0
  posterior
}

# Per site, with Q the inverse covariance after the trend is projected out: `alpha` = Q y, the
# `diagonal` of Q if requested, the `residuals` from the posterior mean, and the `noise`.
compute_site_weights <- function(posterior, diagonal = FALSE) {
  .Call(C_gp_weights, list(posterior = posterior, diagonal = diagonal))
}
