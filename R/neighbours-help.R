#' With emmeans, tidymodels and ggplot2
#'
#' Fits from [gp_fit()] work with these packages as those from [glm()] do. None of them is needed to
#' use rkhs.
#'
#' @section emmeans:
#' `emmeans()` and `emtrends()` compute estimated marginal means and slopes from the joint posterior
#' of trend + \eqn{f} on the reference grid, on the scale of the link, with random effects at 0. So
#' an input's means and contrasts follow the curve, and two factor inputs may interact. Several
#' outputs add the factor `rep.meas`. A multinomial fit, or an ordinal one with `mode = "prob"`,
#' gives the probabilities of the classes, whose covariance comes from 4,000 fixed draws.
#'
#' Tests and intervals have Satterthwaite's degrees of freedom; see [gp_methods]. Those allow for
#' the uncertainty of the hyperparameters, so standard errors are conditional on their estimates.
#' Where a fit averages over hyperparameters, the standard errors of `predict()` are larger.
#'
#' `joint_tests()` has the interactions that the trend or a term of the kernel allows. A mean that
#' depends on an aliased coefficient of the trend, as in an empty cell of `a * b`, is not estimable.
#' `weights = "proportional"` counts the fit's `weights`, or its binomial trials. The `offset`
#' argument of a fit is held at its mean; an `offset()` term is evaluated on the grid.
#'
#' If the formula transforms an input, emmeans looks for the `data` of the call; pass them unless
#' they are global. Do not use `qdrg()`, which would take the trend for the whole model.
#'
#' @section tidymodels:
#' Once rkhs is loaded, `"rkhs"` is an engine of parsnip's `linear_reg()`, `poisson_reg()`,
#' `logistic_reg()`, `multinom_reg()` and `gen_additive_mod()`. `set_engine()` takes the arguments
#' of [gp_fit()], and nothing needs tuning. Factors reach the fit as they are, and character
#' columns as factors. Case weights are its `weights`, and a new row has weight 1. Predictions have
#' the types `"numeric"` and `"pred_int"`, or `"class"` and `"prob"`, and also `"conf_int"` and
#' `"raw"`.
#'
#' @section ggplot2:
#' `geom_smooth(method = gp_fit)` draws the mean and its confidence band, on the scale of the
#' response. `method.args` takes a `family` or a `kernel`. With `method = sobolev_fit`, it takes a
#' `shape`.
#'
#' @name rkhs_neighbours
#' @seealso [anova.rkhs_gp()]; [gp_methods] for broom's generics
#' @examplesIf requireNamespace("emmeans", quietly = TRUE)
#' fit <- gp_fit(len ~ dose + supp, ToothGrowth)
#' pairs(emmeans::emmeans(fit, ~ supp | dose, at = list(dose = c(0.5, 2))))
#' @examplesIf requireNamespace("parsnip", quietly = TRUE)
#' model <- parsnip::set_engine(parsnip::logistic_reg(), "rkhs")
#' predict(parsnip::fit(model, factor(am) ~ wt, mtcars), data.frame(wt = 2:4), type = "prob")
#' @examplesIf requireNamespace("ggplot2", quietly = TRUE)
#' ggplot2::ggplot(mtcars, ggplot2::aes(wt, am)) +
#'   ggplot2::geom_smooth(method = gp_fit, method.args = list(family = binomial))
NULL
