#' Additive models
#'
#' A formula of [gp_fit()] with `s()`, `te()` or `ti()` is a generalised additive model (Wood 2017),
#' and is read as mgcv reads it: its other variables are linear terms. It may also have random
#' effects, offsets and any [family][gp_families]. Those three names are formula syntax, not
#' functions.
#'
#' | form | meaning |
#' | --- | --- |
#' | `s(x)`, `s(a, b)` | a centred process, isotropic in its variables |
#' | `te(a, b)` | the same, with a length-scale for each variable |
#' | `ti(a, b)` | a pure interaction, centred along each variable |
#' | `by = g` | a term for each level of a factor, but the first of an ordered one |
#' | `by = z` | a coefficient of the number `z` that varies; not centred |
#' | `bs = "cc"` | cyclic, with the range of the variable as its period |
#' | `bs = "re"` | a random intercept or slope; see [gp_structure] |
#' | `s(x, id, bs = "fs")` | a random curve per level; 0 for `re.form = NA` and emmeans |
#' | `s(lat, lon, bs = "sos")` | on the sphere; see [lonlat()] |
#' | `bs = "mrf", xt = list(nb = )` | an intrinsic autoregression on the graph of neighbours |
#' | `kernel = ` | that [kernel][kernels]; numbers in its `dims` count the term's variables |
#' | `k`, `m`, `d`, `id`, and mgcv's other bases | accepted, and printed as not needed |
#'
#' By default a term has a Matern kernel, whose variance, length-scale and smoothness `nu` are
#' estimated. Their priors are those of [gp_fit()], but centred on the variable's range and on
#' `nu` = 3.5; `nu` is at least 1.5, so that every term has a slope. The variance of a term is its
#' `weight` times the fit's `variance`, which for a Gaussian response is that of the noise. The
#' prior of a weight is centred on 1 over the number of terms. A term with no effect shrinks to 0.
#'
#' Beyond the range of the data a term reverts to its mean, with a growing sd. The
#' [additive solver][gp_solvers] finds each term's resolution.
#'
#' @section Tests of terms:
#' `tidy(fit, parametric = FALSE)` gives each term's effective degrees of freedom `edf`, a
#' `statistic` and a `p.value` for the hypothesis that it is 0. `summary()` and `anova()` print
#' them. It also works for the terms of a sum of kernels, and gives `NA` if any term has over three
#' inputs. `glance()` has the `deviance_explained`.
#'
#' Given the other terms' parameters, a term's data are independent normal scores. The statistic is
#' their mean square, weighted by the posterior's shrinkage of each, so it is near 1 for no effect.
#' That is a variance component test (Wood 2013). The p-value combines four such tests, for
#' alternatives with 1 to 15 degrees of freedom, by the Cauchy rule (Liu and Xie 2020). A kernel
#' that is fitted to noise would overstate the evidence, so a term is tested with a fixed kernel
#' unless its p-value is below 1e-5. The test of random effects or curves treats their levels as
#' independent.
#'
#' @references
#' Liu, Y. and Xie, J. (2020). Cauchy combination test: a powerful test with analytic p-value
#' calculation under arbitrary dependency structures. *Journal of the American Statistical
#' Association* 115, 393-402.
#'
#' Wood, S. N. (2013). A simple test for random effects in regression models. *Biometrika* 100,
#' 1005-1010.
#'
#' Wood, S. N. (2017). *Generalized Additive Models: An Introduction with R*, 2nd edition. CRC
#' Press.
#' @seealso [gp_effects()], [predict.rkhs_gp()] with `type = "terms"`, [plot.rkhs_gp()]
#' @examples
#' fit <- gp_fit(log(Ozone) ~ s(Temp) + s(Wind) + Solar.R, airquality)
#' tidy(fit, parametric = FALSE)
#' plot(fit, type = "terms")
#' @name gp_additive
NULL
