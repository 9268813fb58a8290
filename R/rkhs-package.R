#' @section Where to start:
#' * Gaussian processes: [gp_fit()], [predict.rkhs_gp()], [gp_check()], [gp_cv()] and
#'   `vignette("rkhs")`. For many rows, [gp_solvers] and `vignette("large-data")`.
#' * Counts, classes, outliers and changing noise: [gp_families] and
#'   `vignette("counts-and-classes")`.
#' * Groups, maps, several outputs and series: [gp_structure], `vignette("spatial")` and
#'   `vignette("groups-and-series")`.
#' * Simulators: [gp_suggest()], [gp_optimize()], [gp_sobol()] and
#'   `vignette("computer-experiments")`.
#' * Kernels: [kernels], [kernel_algebra] and [kernel_matrix()].
#' * Membership of a reproducing kernel Hilbert space: [hankel_ratio()], [moment_problem()],
#'   [rkhs_norm()] and `vignette("polynomials-and-moments")`.
#' * Shape-constrained smoothing: [sobolev_fit()], [state_price_density()] and
#'   `vignette("sobolev-regression")`.
#' * Hermite series: [hermite_delta()] and `vignette("dirac-delta")`.
#' * Correlated tests: [correlated_shrink()], [correlated_null()] and
#'   `vignette("correlated-noise")`.
#' * With emmeans, tidymodels and ggplot2: [rkhs_neighbours].
#' * [rkhs_limits] lists the largest sizes and orders.
#'
#' @section Options:
#' * `rkhs.threads`: the number of OpenMP threads. The default is OpenMP's own; a forked child
#'   always uses one. The BLAS has its own setting.
#' * `rkhs.isa`: `"portable"`, `"avx2"` or `"avx512"` forces an instruction set. The default is the
#'   widest that the processor has. Threads and instruction sets change rounding only.
#' * `rkhs.memory`: the bytes that one call may plan to use, by default `16e9`, or the machine's
#'   memory, the process's cap or its container's quota if that is less. A larger job is refused
#'   before it starts.
#'
#' @section Conditions:
#' Errors inherit from `rkhs_error` and warnings from `rkhs_warning`.
#'
#' @useDynLib rkhs, .registration = TRUE, .fixes = "C_"
#' @import graphics
#' @importFrom rlang %||%
#' @import stats
"_PACKAGE"

#' @importFrom generics tidy
#' @export
generics::tidy

#' @importFrom generics glance
#' @export
generics::glance

#' @importFrom generics augment
#' @export
generics::augment

# The vector paths that this processor can run, from "portable" up.
instruction_sets <- function() .Call(C_instruction_sets, list())

# All that is kept between calls: the container's `quota`, and the `latest` compiled kernel.
process <- new.env(parent = emptyenv())

.onLoad <- function(libname, pkgname) {
  process$quota <- read_cgroup_memory_limit()
  setHook(packageEvent("parsnip", "onLoad"), \(...) register_engines())
  if (isNamespaceLoaded("parsnip")) register_engines()
}
