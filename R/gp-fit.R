#' Fit a Gaussian process
#'
#' Fits \eqn{y = \mathrm{trend} + f + \mathrm{noise}}, where \eqn{f} is a Gaussian process whose
#' covariance is `variance` times `kernel`: Gaussian process regression, or kriging (Rasmussen and
#' Williams 2006). Whatever is `NULL`, here or in the kernel, is estimated, and so is an `NA` among
#' a kernel's parameters. No scaling, bounds or starting values are needed, and the result does not
#' depend on units, offsets, row order or the random seed. For counts, classes, outliers and
#' changing noise, see [gp_families]; for groups, the globe, several outputs and series, see
#' [gp_structure]; for formulas with `s()`, `te()` or `ti()`, see [gp_additive].
#'
#' @section Data:
#' Inputs may be numbers, logicals, dates, times or factors. The levels of a factor are equally far
#' apart and share one length-scale. Every variable on the right of a formula is an input, so
#' `a * b` is the same as `a + b`. Rows with equal inputs cost no more than one row.
#'
#' `trend`, `offset()` terms, contrasts, `subset` and `na.action` work as in [lm()]. `0 +` or `- 1`
#' in the formula removes the intercept from `trend`. A fit keeps copies of the local variables and
#' functions that its formulas use, and nothing else from where it was made.
#'
#' New data must have the classes of the old; time zones, `difftime` and `units` are converted.
#' Levels match by value, and a label that differs from exactly one level only in case or outer
#' spaces is that level. Any other level of a factor input is new, and gives a warning. Summaries in
#' a formula, such as `mean(x)`, keep their training values. Any other term that depends on all
#' rows, such as `cut(x, 3)`, is evaluated together with the training rows; it is an error if that
#' changes their values.
#'
#' @section The choice of kernel:
#' With `kernel = NULL` the data choose: a Matern kernel with `nu` = 1/2, 3/2 or 5/2, radial or as a
#' product over the inputs; the Gaussian kernel; or a sum of two radial Matern kernels, which start
#' at a short and a long scale and may also divide the inputs. The score is -2 log of the
#' marginal likelihood, by the Laplace approximation. Matern 5/2 stays unless another scores 3 less.
#' `fit$kernel` holds the choice, and `summary()` lists the candidates.
#'
#' Candidates are compared on growing subsamples, which include close neighbours; only the best are
#' fitted to all rows. A rough kernel lacks derivatives; if you need those, give the kernel.
#'
#' The best candidate may still be misspecified. If its 95% leave-one-out intervals clearly cover
#' too few rows, `method = "bayes"` multiplies the sds of predictions and draws by the `widening`
#' that restores their coverage, and prints it. A kernel that you give is never widened.
#'
#' @section Estimation:
#' The default, `method = "bayes"`, takes the posterior mode (MAP) under weakly informative priors,
#' with any trend but a lone intercept integrated out, as in REML.
#' The priors matter only where the likelihood is nearly flat. `logLik()` is the ordinary
#' log-likelihood at that mode. `"ml"` and `"reml"` have no priors, and start from the mode; so does
#' `"loo"`, which maximises the leave-one-out log predictive density. If only `variance` is free,
#' `"bayes"` and `"ml"` agree for a constant trend.
#'
#' With under 30 distinct rows per parameter, and at most 1,000, `"bayes"` also averages over the
#' parameters: 8 to 32 fixed sets from the normal approximation at the mode. Predictions, fitted
#' values, intervals and draws are those of that mixture, and take that many times longer. The
#' fields, `coef()` and [gp_loo()] are the mode's. Exact data that determine the function beyond
#' double precision are not averaged.
#'
#' The priors are on logarithms, in units that follow the data. The length-scales of one kernel lie
#' around a common level, and that level around the centre below; so does any other parameter,
#' alone. A deviation \eqn{z} adds \eqn{p (\sqrt{w^2 + z^2} - w)} to \eqn{-2 \log L}, with
#' \eqn{w = p s^2/2}: a pseudo-Huber penalty, normal with sd \eqn{s} near 0 and of asymptotic slope
#' \eqn{p}.
#'
#' | parameter | centre | \eqn{s} | \eqn{p} below, above |
#' | --- | --- | --- | --- |
#' | length-scale, in \eqn{d} inputs | \eqn{\sqrt{d}/2} of the input's range | 1 | 4, 0.5 |
#' | noise over the variance | \eqn{e^{-3}} | 4 | 0.3, 0.3 |
#' | weight in a sum | that of the others | 2 | 0.5, 0.5 |
#' | period | the input's range | 1 | 1, 1 |
#' | periodic length-scale; `nu` | 1; 1.4 | 1 | 2, 1 |
#' | `a` + 1; the sd of a factor's level | 1 | 1 | 1, 1 |
#' | a random effect over the variance | \eqn{e^{-2}} | 2 | 1, 0.3 |
#' | variance, if the noise is given | \eqn{e^2} of the data's | 4 | 1, 0.3 |
#'
#' A trust-region Newton method, with the average information matrix (Gilmour et al. 1995), runs
#' from several starts on a subsample. It continues the best optima on larger ones, and restarts
#' where diagnostics suggest a local optimum. Periods start from a periodogram, which resolves
#' periods down to two steps of a regular grid, or else 1/50 of the mean gap. `converged` means
#' that a Newton step would gain under 0.05 in log-likelihood, or less than rounding can show;
#' otherwise there is a warning.
#'
#' Estimates at a bound are mostly harmless, and only printed. Without priors, a length-scale at its
#' upper limit means that the input has no effect, and noise at its lower limit that the data are
#' exact. There is one warning if the fit treats all distinct inputs as unrelated, or if it finds a
#' negligible process in fewer than ten rows per input. A kernel on one factor alone, beside an
#' intercept, holds its levels unrelated, since the data cannot tell their correlation from the
#' intercept.
#'
#' @section Copies of rows:
#' A copy of a row shares its noise, so it is not a replicate. If a process is fitted to a
#' continuous response and the noise is estimated, rows with equal inputs and responses count once,
#' unless rounding or an atom (such as a detection limit) explains that many ties. Copies have
#' weight 0, and [gp_loo()] gives them the result of their original. To weight a row, use `weights`.
#'
#' If all replicates agree, the function may be deterministic. A Gaussian fit then interpolates,
#' unless the distinct rows put the noise over a standard error above 0. If you know that it is
#' deterministic, give `noise_var = 0`.
#'
#' @section Exact data:
#' With `noise_var = 0` the data are taken as known to their last bit, and no jitter is hidden.
#' * If doubles cannot give the mean to about 12 digits and the sd to 5, the precise solver takes
#'   over, in 191 bits. Its noise floor is one ulp of `y`, plus \eqn{2^{-106}} of the variance.
#' * If the data look rounded, the floor is raised, to at most `1e-4 * sd(y)`. That must gain 20 in
#'   log-likelihood.
#' * If the precise solver would exceed `budget`, the least jitter that doubles need is added.
#'
#' Each floor is printed, recorded in `noise_floor` and carried into the intervals.
#'
#' @section Solvers:
#' See [gp_solvers] for their cost and accuracy, and for how `"auto"` chooses.
#'
#' @param x Inputs: a vector, or a matrix or data frame with one row per observation.
#' @param y The responses: numbers, a matrix of several outputs, or whatever `family` takes.
#' @param kernel A kernel: see [kernels] and [kernel_algebra]. `NULL` chooses one.
#' @param trend One-sided formula in the inputs (`x`, or `x1`, `x2`, ... if they have no names) or,
#'   for the formula method, in any variables of `data`. `~0` is simple kriging.
#' @param noise_var `NULL` to estimate it, 0 to interpolate, or known variances: one, or one per
#'   row. A one-sided formula lets the dispersion change with those variables; see [gp_families].
#' @param variance `NULL` or one positive number.
#' @param weights Numbers, at least 0. The noise variance of a row is divided by its weight.
#' @param deriv Whole numbers: which derivative each row observes. A vector for one input, a matrix
#'   with one column per input for several. Each order has its own estimated noise.
#' @param method String: the posterior mode, maximum likelihood, restricted maximum likelihood, or
#'   leave-one-out.
#' @param solver String: `"auto"`, `"dense"`, `"precise"`, `"state_space"`, `"low_rank"`,
#'   `"vecchia"`, `"sparse"` or `"additive"`.
#' @param control List of any of
#'   * `start`: a kernel with the terms of `kernel`, such as that of an earlier fit. There is
#'     then one local search from its parameters, with no restarts. If `kernel` is `NULL`, the fit
#'     takes the form of `start`;
#'   * `maxit`: the maximum number of steps of one local search, by default 200;
#'   * `budget`: the multiplications that `"auto"` may spend in high precision, including 1,000
#'     predictions; the default `1e8` takes about a second;
#'   * `tolerance`: of the low-rank, sparse and additive solvers;
#'   * `neighbours`: of Vecchia's approximation, in place of as many as its error calls for.
#' @param formula,data,subset,na.action As in [lm()]. `weights`, `noise_var`, `deriv` and `offset`
#'   are looked up in `data` too.
#' @param family As in [glm()], or a string: see [gp_families]. `NULL` selects by the class of the
#'   response.
#' @param offset Numbers to add to the link: one, or one per row. For a log link, give the logarithm
#'   of the exposure.
#' @param ... For the formula method, the other arguments above.
#' @return An object of class `rkhs_gp`, which is a plain list that can be saved. Its fields are
#'   `kernel` (with the estimates filled in), `variance`, `noise_var`, `noise_floor` (a variance),
#'   `solver`, `converged`, `limits` (which estimates reached which limit) and, after a choice of
#'   kernel, `candidates` and any `widening`. With a `family` other than Gaussian, that and its
#'   `dispersion` replace the noise. Random effects add `random`, and several outputs `parts`. Other
#'   fields are internal.
#' @references
#' Gilmour, A. R., Thompson, R. and Cullis, B. R. (1995). Average information REML: an efficient
#' algorithm for variance parameter estimation in linear mixed models. *Biometrics* 51, 1440-1450.
#'
#' Rasmussen, C. E. and Williams, C. K. I. (2006). *Gaussian Processes for Machine Learning*. MIT
#' Press.
#' @seealso [predict.rkhs_gp()], [gp_methods], [update.rkhs_gp()], [gp_check()], [gp_cv()],
#'   `vignette("rkhs")`
#' @examples
#' fit <- gp_fit(dist ~ speed, cars)
#' fit
#' plot(fit)
#'
#' # Interpolation that doubles cannot do
#' x <- seq(0, 1, length.out = 40)
#' exact <- gp_fit(x, sin(7 * x), kernel_gaussian(), noise_var = 0)
#' predict(exact, 0.33) - sin(7 * 0.33)
#' @export
gp_fit <- function(x, ...) UseMethod("gp_fit")

#' @rdname gp_fit
#' @export
gp_fit.default <- function(
  x,
  y,
  kernel = NULL,
  trend = ~1,
  noise_var = NULL,
  variance = NULL,
  weights = NULL,
  deriv = 0,
  method = c("bayes", "ml", "reml", "loo"),
  solver = "auto",
  control = list(),
  na.action = getOption("na.action"),
  ...,
  family = NULL,
  offset = NULL
) {
  check_no_dots(...)
  if (missing(x) || missing(y)) {
    abort("`gp_fit()` needs `x` and `y`, or a formula.")
  }
  spec <- new_gp_spec(kernel, noise_var, variance, method, solver, control)
  per_row <- list(
    weights = weights,
    noise_var = noise_var,
    deriv = deriv,
    offset = offset,
    family = check_family(family)
  )
  fit_gp(
    read_matrix_data(x, y, trend, per_row, na.action),
    spec,
    normalize_call(match.call(), "gp_fit")
  )
}

#' @rdname gp_fit
#' @export
gp_fit.formula <- function(
  formula,
  data = NULL,
  kernel = NULL,
  trend = ~1,
  noise_var = NULL,
  variance = NULL,
  weights = NULL,
  deriv = 0,
  method = c("bayes", "ml", "reml", "loo"),
  solver = "auto",
  control = list(),
  ...,
  subset = NULL,
  na.action = getOption("na.action"),
  family = NULL,
  offset = NULL
) {
  check_no_dots(...)
  per_row <- evaluate_arguments_in_data(
    c("weights", "noise_var", "deriv", "subset", "offset"),
    data
  )
  per_row$family <- check_family(family)
  spec <- new_gp_spec(kernel, per_row$noise_var, variance, method, solver, control)
  data <- read_formula_data(formula, data, trend, per_row, na.action)
  fit_gp(data, with_term_kernels(spec, data), normalize_call(match.call(), "gp_fit"))
}

# do.call() and update() inline formula objects in a call; keep only what they use of their
# environments.
normalize_call <- function(call, name) {
  call[[1]] <- as.name(name)
  for (i in which(vapply(call, inherits, NA, "formula"))) {
    environment(call[[i]]) <- build_code_environment(call[[i]], environment(call[[i]]))
  }
  call
}

# The validated model specification: all arguments other than the data.
new_gp_spec <- function(kernel, noise_var, variance, method, solver, control) {
  if (!is.null(variance)) {
    variance <- check_number(variance, "variance", lower = 0, open = TRUE)
  }
  control <- check_gp_control(control)
  if (is.null(kernel) && !is.null(control$start)) {
    kernel <- clear_kernel_scales(control$start)
  }
  list(
    kernel = if (!is.null(kernel)) make_kernel_self_contained(check_kernel(kernel)),
    chooses_kernel = is.null(kernel),
    estimate_noise = is.null(noise_var) || inherits(noise_var, "formula"),
    variance = variance,
    method = check_choice(method, "method", names(estimation_methods)),
    solver = check_choice(solver, "solver", c("auto", unique(vapply(solvers, `[[`, "", "label")))),
    control = control
  )
}

check_gp_control <- function(control) {
  defaults <- list(neighbours = NA_real_, tolerance = NA_real_, budget = 1e8, maxit = 200)
  valid_names <- c(names(defaults), "start")
  if (!is.list(control) || sum(names(control) %in% valid_names) < length(control)) {
    abort("`control` must be a list with any of {format_list(format_code(valid_names))}.")
  }
  for (name in names(control)) {
    check_entry <- function(...) check_number(control[[name]], paste0("control$", name), ...)
    defaults[[name]] <- switch(
      name,
      neighbours = check_entry(1, 1e9, whole = TRUE),
      tolerance = check_entry(0, 1, open = TRUE),
      budget = check_entry(0, finite = FALSE),
      maxit = check_entry(0, 1e6, whole = TRUE),
      start = if (!is.null(control$start)) {
        make_kernel_self_contained(check_kernel(control$start, "control$start"))
      }
    )
  }
  defaults
}
