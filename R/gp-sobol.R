#' Sobol sensitivity indices
#'
#' Variance-based global sensitivity analysis of the fitted function, for independent inputs that
#' are uniform over a region. The first-order index, `first`, is the proportion of the function's
#' variance due to an input's main effect. The total-effect index, `total`, adds all its
#' interactions, so an input whose total index is near 0 can be fixed at any value. With a `family`,
#' the function is the linear predictor. The inputs here are the user's variables, including those
#' of the trend: `y ~ x + I(x^2)` has one, and `y ~ log(x)` is analysed for a uniform `x`.
#'
#' @section Method:
#' The indices are those of the posterior mean. If the kernel is separable (a product over the
#' inputs, as the Gaussian kernel is) in plain variables, with a constant trend, they have closed
#' forms in one-dimensional integrals (Oakley and O'Hagan 2004). Otherwise, or if rounding error
#' would be too large, they are quasi-Monte Carlo estimates from up to 32,768 scrambled Halton
#' points, accurate to about 0.003. The pick-freeze estimators are those of Saltelli et al. (2010)
#' for first-order indices and Jansen (1999) for total indices.
#'
#' The credible intervals come from 320 posterior draws of the function, so they show how much more
#' observations could change the indices. They include the quasi-Monte Carlo error, and
#' hyperparameter uncertainty if the fit averages over hyperparameters. Results do not depend on the
#' random seed.
#'
#' @param fit A fit from [gp_fit()], with one response.
#' @inheritParams gp_suggest
#' @param level Number between 0 and 1: the probability of the credible intervals.
#' @param x A result of `gp_sobol()`.
#' @param ... Graphical parameters.
#' @return A data frame of class `rkhs_sobol`, with the columns `input`, `first`, `first_lwr`,
#'   `first_upr`, `total`, `total_lwr` and `total_upr`.
#' @references
#' Jansen, M. J. W. (1999). Analysis of variance designs for model output. *Computer Physics
#' Communications*, 117, 35-43.
#'
#' Oakley, J. E. and O'Hagan, A. (2004). Probabilistic sensitivity analysis of complex models: a
#' Bayesian approach. *Journal of the Royal Statistical Society B*, 66(3), 751-769.
#'
#' Saltelli, A., Annoni, P., Azzini, I., Campolongo, F., Ratto, M. and Tarantola, S. (2010).
#' Variance based sensitivity analysis of model output. Design and estimator for the total
#' sensitivity index. *Computer Physics Communications*, 181(2), 259-270.
#' @seealso [gp_effects()] for the effect of each input; `vignette("computer-experiments")`
#' @examples
#' set.seed(1)
#' x <- data.frame(a = runif(40), b = runif(40), c = runif(40))
#' indices <- gp_sobol(gp_fit(x, sin(6 * x$a) * x$b), lower = 0, upper = 1)
#' indices
#' plot(indices)
#' @export
gp_sobol <- function(fit, lower = NULL, upper = NULL, level = 0.95) {
  predictor <- get_only_predictor(validate_and_migrate_fit(fit, "fit"), "`gp_sobol()`")
  level <- check_number(level, "level", 0, 1, open = TRUE)
  space <- get_design_space(predictor, lower, upper)
  components <- subsample_mixture_components(predictor)$hyperparameter_mixture
  predictors <- lapply(components, \(component) {
    replace(predictor, "hyperparameter_mixture", list(list(component)))
  })
  predictors <- if (length(predictors)) predictors else list(predictor)
  exact_variances <- rep_len(lapply(predictors, compute_separable_sobol_variances, space), 8)
  predictors <- rep_len(predictors, 8)
  seeds <- seq_along(predictors)
  variances_of_means <- Map(predictors, exact_variances, seeds, f = \(predictor, exact, seed) {
    exact %||% estimate_sobol_variances(predictor, seed, space)
  })
  sample_variances <- \(...) sample_sobol_variances(..., space = space)
  variances_of_draws <- Map(sample_variances, predictors, variances_of_means, seeds)
  compute_indices <- function(variances) {
    variances[-1, , drop = FALSE] / rep(variances[1, ], each = nrow(variances) - 1)
  }
  variances <- Reduce(`+`, variances_of_means)
  if (!isTRUE(variances[1] > (1e-12 * predictor$coding$scale)^2)) {
    abort("`fit` is constant between `lower` and `upper`, so its Sobol indices are undefined.")
  }
  draws <- compute_indices(do.call(cbind, variances_of_draws))
  limits <- apply(draws, 1, quantile, (1 + c(-1, 1) * level) / 2, names = FALSE, na.rm = TRUE)
  indices <- c(compute_indices(variances))
  table <- pmin(pmax(cbind(indices, pmin(limits[1, ], indices), pmax(limits[2, ], indices)), 0), 1)
  is_first <- seq_along(indices) <= length(space$lower)
  table <- cbind(table[is_first, , drop = FALSE], table[!is_first, , drop = FALSE])
  table <- data.frame(space$inputs$names, table, row.names = NULL)
  names(table) <- c("input", paste0(rep(c("first", "total"), each = 3), c("", "_lwr", "_upr")))
  structure(table, class = c("rkhs_sobol", "data.frame"))
}

# Pick-freeze estimates of the Sobol variances of the posterior mean.
estimate_sobol_variances <- function(predictor, seed, space) {
  d <- length(space$lower)
  row_seconds <- get_solver(predictor$posterior)$row_seconds(predictor$posterior, FALSE)
  count <- floor(min(4096, max(512, min(0.2 / (d + 2) / row_seconds, 2e7 / d^2))))
  design <- build_pick_freeze_design(space, count, seed)
  estimate_pick_freeze_variances(cbind(evaluate_posterior(predictor, design)$mean), d)
}

# The Sobol variances of 40 posterior draws. Joint draws are feasible only on a small design, so the
# posterior mean is a control variate, with the known variances `control_variances`.
sample_sobol_variances <- function(predictor, control_variances, seed, space) {
  d <- length(space$lower)
  design <- build_pick_freeze_design(space, max(40, 480 %/% (d + 2)), seed)
  draws <- with_fixed_seed(sample_posterior(predictor, design, 40), seed)
  means <- evaluate_posterior(predictor, design)$mean
  variances <- estimate_pick_freeze_variances(cbind(means, draws), d)
  c(control_variances) + variances[, -1] - variances[, 1]
}

# The pick-freeze design: matrices A and B, then for each input j, A with column j from B.
build_pick_freeze_design <- function(space, count, seed) {
  d <- length(space$lower)
  u <- generate_halton_points(count, 2 * d, seed)
  a <- map_unit_cube_to_space(space, u[, seq_len(d), drop = FALSE])
  b <- map_unit_cube_to_space(space, u[, d + seq_len(d), drop = FALSE])
  hybrids <- lapply(seq_len(d), \(j) replace(a, col(a) == j, b[, j]))
  encode_points(space, do.call(rbind, c(list(a, b), hybrids)))
}

# For each column of `values` on that design: the total variance, the first-order variances
# (Saltelli et al. 2010) and the total-effect variances (Jansen 1999).
estimate_pick_freeze_variances <- function(values, d) {
  count <- nrow(values) / (d + 2)
  get_block <- \(k) values[k * count + seq_len(count), , drop = FALSE]
  centre <- rep(colMeans(values), each = count)
  a <- get_block(0) - centre
  b <- get_block(1) - centre
  differences <- lapply(1 + seq_len(d), \(k) get_block(k) - get_block(0))
  first_order <- lapply(differences, `*`, b)
  total <- lapply(differences, \(difference) difference^2 / 2)
  do.call(rbind, lapply(c(list((a^2 + b^2) / 2), first_order, total), colMeans))
}

#' @rdname gp_sobol
#' @export
plot.rkhs_sobol <- function(x, ...) {
  top_inputs <- x[utils::tail(order(x$total), 40), , drop = FALSE]
  positions <- seq_len(nrow(top_inputs))
  set_local_panel_layout(1, c(3.2, 1.2 + min(12, 0.55 * max(nchar(top_inputs$input))), 1.8, 1))
  limits <- list(x = c(0, max(x$total_upr, x$first_upr)), y = range(positions) + c(-0.5, 0.5))
  draw_with_defaults(plot, c(limits, type = "n", yaxt = "n", xlab = "Sobol index", ylab = ""), ...)
  axis(2, positions, top_inputs$input, las = 1, tick = FALSE)
  abline(h = positions[-1] - 0.5, col = "grey90")
  for (k in 1:2) {
    columns <- top_inputs[paste0(c("first", "total")[k], c("", "_lwr", "_upr"))]
    heights <- positions + c(0.15, -0.15)[k]
    segments(columns[[2]], heights, columns[[3]], col = plot_colours[k], lwd = 2)
    points(columns[[1]], heights, pch = 19, col = plot_colours[k])
  }
  draw_class_legend(c("first-order", "total"), pch = 19)
  invisible(x)
}
