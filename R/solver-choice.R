#' The solvers behind `gp_fit()`
#'
#' Seven solvers share one interface, so estimation, trends, weights, derivatives, prediction,
#' simulation, leave-one-out, `update()` and saving work on each. Below, \eqn{n} counts the distinct
#' rows, \eqn{r} is the numerical rank, \eqn{s} the number of states and \eqn{m} of neighbours.
#'
#' | solver | kernels | fit | sd of one row | accuracy |
#' | --- | --- | --- | --- | --- |
#' | `"dense"` | any | \eqn{n^3/3} | \eqn{n^2} | exact |
#' | `"precise"` | all but custom | \eqn{n r^2} in 191 bits | \eqn{r^2} | exact |
#' | `"state_space"` | see below | \eqn{n s^2} | \eqn{s^2} | exact |
#' | `"low_rank"` | smooth, few inputs | \eqn{n r^2} | \eqn{r^2} | `tolerance` |
#' | `"vecchia"` | all but custom | \eqn{16 n m^2} | \eqn{100 m^2} | estimated and printed |
#' | `"sparse"` | low rank, with random effects | \eqn{n r^2 + c^3} | \eqn{r^2} | `tolerance` |
#' | `"additive"` | \eqn{t} terms of 1 to 3 inputs | \eqn{n t^2 + r^3} | \eqn{r^2} | `tolerance` |
#'
#' @section The automatic choice:
#' `"auto"` selects the additive solver for a formula with [smooth terms][gp_additive], and above
#' 400 rows for a sum of aperiodic kernels in one or two inputs each. If its knots cannot resolve a
#' term, another solver takes over.
#'
#' For other models it selects the state-space solver where it applies: above 200 rows, or above
#' 1,000 for cycles of up to 200 states. Otherwise it selects the dense solver up to 5,000 rows, or
#' 10,000 if there is nothing to estimate; above 2,000 rows the parameters are estimated with
#' Vecchia's approximation. For more rows it selects the low-rank solver if the kernel is smooth and
#' needs a rank of at most 800, and otherwise Vecchia's. It switches to the precise solver as
#' [gp_fit()] describes. With a [family][gp_families] it skips the low-rank solver. With a family or
#' a joint model of outputs, in up to three inputs, it estimates the parameters with Vecchia's
#' approximation above 600 values.
#'
#' @section State space:
#' For one numeric input and sums of Matern kernels with `nu` = 1/2, 3/2, ..., 15/2, Sobolev kernels
#' on one domain or Brownian ones, and constants. The `nu + 1/2` and the orders may add up to 16. A
#' square-root Kalman filter keeps tied inputs, zero noise and very long length-scales accurate.
#'
#' Instead of Sobolev kernels the sum may contain cycles: periodic and cosine kernels, their
#' products, and their products with one such Matern or Brownian kernel (quasi-periodic kernels).
#' Each harmonic needs `2 * nu + 1` states, and a periodic kernel has about `5 + 5 / lengthscale`
#' harmonics. Truncating the harmonics changes the log-likelihood by about 0.01 or less. The noise
#' variance is at least `1e-11` of the prior variance.
#'
#' @section Additive:
#' Each term is a cubic spline that interpolates its process at knots, which follow the quantiles of
#' its inputs. One threaded pass over the rows gives their Gram matrix, and the parameters then
#' touch only that. A [family][gp_families] takes two passes for each Newton step. Random effects
#' and curves are eliminated level by level, except those that are crossed with the largest.
#'
#' Knots are added while interpolation omits over `control$tolerance` of a term's posterior
#' variance, by default 0.05, or while the residuals vary between them. That fraction is printed. An
#' input has at most 512 knots, 36 in a term of two inputs, and 12 in one of three. Beyond the knots
#' a term is kriged from them. Every row needs some noise, and none may observe a derivative.
#'
#' @section Low rank:
#' Pivoted Cholesky factorisation stops when the residual variance of every row is at most
#' `control$tolerance` of its prior variance. The default is `1e-8`, or less if the noise is small.
#' The noise variance is at least `1e-10` of the prior variance. A kernel is rejected once the first
#' pivots indicate a rank above 4,000.
#'
#' @section Vecchia:
#' The latent process is represented at knots (inducing points), which pool the information of many
#' noisy rows. The rows are partitioned into blocks, with distances scaled by the estimated
#' length-scales. Each block is conditioned on its `control$neighbours` nearest preceding rows and
#' on the surrounding knots. Predictions use up to four times as many rows, and are blended between
#' blocks for continuity. With `neighbours = n - 1` the solver is exact.
#'
#' The printed error is the change in the posterior mean, in posterior standard deviations, when the
#' number of neighbours is halved. That is two or three times the true error in few inputs, and
#' about equal to it in many. An error of 0.1 adds 1% to the mean squared error, and the standard
#' deviations account for it.
#'
#' By default the parameters are estimated with 48 neighbours, or 96 in four or more inputs. Then
#' the neighbours are doubled while the error is above 0.1, up to 192, or up to 96 past 50,000 rows.
#'
#' @section Random effects:
#' The sparse solver eliminates the grouping with most effects, and those that it is nested in,
#' level by level. Only the \eqn{c} effects that are crossed with it need a dense matrix. With no
#' inputs it is exact. A Gaussian process in the same model uses the low-rank solver's basis, with a
#' `tolerance` that changes the log-likelihood by about 0.05.
#'
#' `"auto"` selects it for over 20 effects in over 2,000 rows, or 200 with one input, unless the
#' rank exceeds 1,000 (200 up to 2,000 rows). Every other solver except the precise one handles
#' \eqn{q} effects as accurately as trend columns, at an extra cost of about \eqn{n q^2}. So a model
#' with thousands of levels and a rough process on many distinct inputs is slow.
#'
#' @section Draws:
#' Time and memory grow linearly with the number of points. The state-space solver without cycles
#' samples exactly, as do the others, except Vecchia's, up to 1,500 points. More points are sampled
#' in blocks, in coarse-to-fine order, each conditional on the nearest preceding points. Their
#' standard deviations are then accurate to a few percent, except at rare points under a very smooth
#' kernel. Under a rough product kernel, the correlation of rare pairs of points has an error of up
#' to 0.15.
#'
#' @section Several processes:
#' Under a `future::plan()` with several workers, a prediction that would take over a second or so
#' is split among them. Each worker uses as many threads as `future::availableCores()` gives it; a
#' threaded BLAS must be limited separately, such as by `OPENBLAS_NUM_THREADS=1`.
#'
#' @seealso `vignette("large-data")`
#' @examples
#' x <- seq(0, 100, length.out = 20000)
#' gp_fit(x, sin(x) + cos(97 * seq_along(x)))
#' @name gp_solvers
NULL

is_auto_solver <- function(spec) spec$solver == "auto"

get_solver <- function(model) {
  solver <- solvers[[model$solver$name]]
  if (has_groupings(model) && !solver$supports_random_effects) {
    wrap_solver_with_random_effects(solver)
  } else {
    solver
  }
}

# Sets `model$solver` to the settings of `solver`, with the jitter that a search needs.
# `noise_ratio` is an estimate of the noise variance divided by the process variance.
with_solver <- function(model, setup, solver = select_initial_solver(setup), noise_ratio = 0) {
  settings <- solver$settings(model, setup, noise_ratio)
  kinds <- model$kernel$parameters$kind[model$kernel$source[model$kernel$free == 1]]
  if (solver$supports_estimation && any(is_period(kinds))) {
    settings$jitter <- max(settings$jitter, min_period_jitter)
  }
  defaults <- list(name = solver$name, tolerance = 0, neighbours = 0, max_rank = 0, budget = 0)
  model$solver <- replace(defaults, names(settings), settings)
  model
}

is_solver_applicable <- function(solver, setup) {
  if (!is.null(solver$is_applicable)) {
    return(solver$is_applicable(setup))
  }
  is.null(solver$unsupported_message) ||
    .Call(C_solver_accepts, list(model = with_solver(setup$model, setup, solver)))
}

# The solver that estimation starts on.
select_initial_solver <- function(setup) {
  if (!has_process(setup$data)) {
    return(if (has_groupings(setup$model)) solvers$levels else solvers$diagonal)
  }
  requested <- Filter(\(solver) solver$label == setup$spec$solver && solver$has_kernel, solvers)
  applicable <- if (length(requested)) {
    Find(\(solver) is_solver_applicable(solver, setup), requested) %||%
      abort("{requested[[1]]$unsupported_message}")
  }
  solver <- if (isTRUE(applicable$supports_estimation)) {
    applicable
  } else {
    find_suitable_solver(solvers, setup)
  }
  term <- if (!solver$supports_centring) find_essential_centring(setup)
  if (!is.null(term)) {
    abort(
      "The term `{term$label}` is centred only by `solver = \"additive\"`. ",
      "{solvers$additive$unsupported_message}"
    )
  }
  solver
}

# The replacement for a solver that exceeded its budget.
select_fallback_solver <- function(setup, solver) {
  if (solver$label == setup$spec$solver) {
    abort("{solver$over_budget_message}")
  }
  find_suitable_solver(solvers[-seq_len(match(solver$name, names(solvers)))], setup)
}

# Falls back to the dense solver, which supports any kernel within the memory limit.
find_suitable_solver <- function(candidates, setup) {
  Find(\(solver) solver$is_preferred(setup) && is_solver_applicable(solver, setup), candidates) %||%
    solvers$dense
}

needs_search <- function(setup) {
  anyNA(setup$model$kernel$values) ||
    setup$noise == "estimated" ||
    length(setup$model$likelihood$effects) > length(setup$spec$effects) ||
    length(setup$family_parameters$kind) > length(setup$spec$dispersion) ||
    (is.null(setup$spec$variance) && !setup$model$likelihood$profiled)
}

check_solver_memory <- function(model, estimating) {
  solver <- get_solver(model)
  check_memory(
    solver$memory(model, estimating),
    paste(
      "The",
      solver$label,
      "solver on",
      format_counted_noun(count_sites(model), "distinct row")
    ),
    solver$memory_advice
  )
}
