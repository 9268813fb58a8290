#' Counts, classes, outliers and changing noise
#'
#' With a `family`, [gp_fit()] fits a latent Gaussian model: trend + \eqn{f} + offset is the linear
#' predictor, called the link below. Every family runs on the dense, state-space, low-rank and
#' Vecchia solvers, and has all the methods of a fit.
#'
#' | `family` | response | link | `dispersion` |
#' | --- | --- | --- | --- |
#' | `binomial` | 0 or 1, two labels, or a proportion | logit, probit, cloglog | |
#' | `poisson` | counts | log | |
#' | `"negative_binomial"` | counts of variance \eqn{\mu + \mu^2/k} | log | `size`, \eqn{k} |
#' | `Gamma("log")` | above 0 | log | `shape` |
#' | `"beta"` | between 0 and 1 | logit | `precision` |
#' | `"student"` | numbers, with outliers | identity | `scale`; `df`, above 2 |
#' | `"ordinal"` | ordered classes | cumulative logit | the thresholds |
#' | `"multinomial"` | classes | softmax | |
#'
#' The weights of a proportion are its trials, or the response is `cbind(successes, failures)`. For
#' a continuous family a weight multiplies the shape, the precision or the inverse of the squared
#' scale. Otherwise it is a frequency.
#'
#' `family = NULL` is binomial for a logical or a factor with two levels in use, ordinal or
#' multinomial for other factors, and else Gaussian.
#'
#' @section Classes:
#' `"ordinal"` is the proportional odds model (McCullagh 1980): a row lies in class \eqn{k} or below
#' with probability `plogis(threshold[k] - link)`. The thresholds have mean 0, and
#' `coef(fit, "kernel")` has the widths between them.
#'
#' `"multinomial"` is a softmax of one linear predictor per class, all with the same kernel
#' (Williams and Barber 1998). The probabilities do not depend on the order of the levels. The link
#' and the coefficients are log odds against the first level: the link has a column for each other
#' class, and a coefficient is named `"class:term"`. `predict(type = "link", cov = TRUE)` gives the
#' covariance of all those columns. There is no `offset`.
#'
#' @section Method:
#' Parameters and `logLik()` come from the Laplace approximation (Rasmussen and Williams 2006,
#' chapter 3). The Student and beta log densities are not concave, so their curvature is replaced by
#' a positive one with about the same expectation. That of the softmax is approximated by a
#' diagonal, which ignores the coupling of the classes; its mode is exact.
#'
#' With small counts or classes the posterior is skewed, and its mode lies too close to 0. So under
#' `method = "bayes"`, families other than Student and beta predict from the variational Gaussian
#' approximation, which minimises the Kullback-Leibler divergence (Opper and Archambeau 2009).
#' `"ml"` and `"reml"` keep the mode, as `lme4::glmer()` does, unless at some row the link's sd is
#' above 2 and the likelihood is far from normal over that range, as under complete separation.
#'
#' The Laplace approximation cannot be used with `deriv`, `method = "loo"`, `solver = "precise"`,
#' infinite `weights` or a numeric `noise_var`.
#'
#' Under a log link, the mean of the response is \eqn{\exp(m + s^2/2)} for a link with mean \eqn{m}
#' and sd \eqn{s}. For large \eqn{s} that would come from a tail far above all data. So the mean, sd
#' and draws of the response winsorise the link from above, at its largest fitted value with the
#' row's offset, or at \eqn{m + 2} if that is higher. Intervals and quantiles use the whole tail.
#'
#' The priors are those of [gp_fit()], except as below. The trend has a normal prior around a
#' least-squares fit, with sd 5 on the link at a typical row, or 50 without `"bayes"`; so complete
#' separation gives finite coefficients. `"bayes"` integrates the trend out, and averages over 16
#' sets of parameters up to 400 distinct rows; for continuous families, only under 50 rows per
#' parameter.
#'
#' | parameter | centre | \eqn{s} | \eqn{p} below, above |
#' | --- | --- | --- | --- |
#' | length-scale | \eqn{\sqrt{d}/6} of the input's range | 1 | 4, 0.5 |
#' | variance | \eqn{e^{1/2}} of the data's on the link | 1.2 | 3, 1 |
#' | `size`, `shape`, `precision` | noise of \eqn{e^{-2}} times that | 3 | 0.5, 0.3 |
#' | `scale` | \eqn{e^{-3/2}} of the data's sd | 2 | 0.6, 0.6 |
#' | `df` - 2 | 3.3 | 1.5 | 1.5, 1 |
#' | width of a class | \eqn{e^{0.3}} of that without a process | 1.5 | 1, 1 |
#'
#' @section Changing noise:
#' `noise_var = ~ a + b` adds a dispersion predictor \eqn{g} in those variables; `~ .` means all
#' inputs. For a Gaussian response, \eqn{g} is the log noise variance: heteroscedastic regression
#' (Goldberg et al. 1998). For the Student, Gamma and beta families, \eqn{e^g} divides each row's
#' weight, and so changes its scale, shape or precision. Replicates help, but are not needed.
#'
#' In \eqn{g}, logicals and factors with up to 5 levels are fixed effects; under `"ml"` or `"reml"`,
#' all factors are. Other variables are the inputs of a Matern 5/2 process. Both predictors are
#' estimated jointly by the Laplace approximation, so its limits above apply to a Gaussian response
#' too. The location is integrated out when \eqn{g} is estimated, as in REML.
#'
#' `coef(fit, "kernel")` lists the parameters of that process with the prefix `"noise:"`. The field
#' `noise_var` or `dispersion` is the value at the mean of \eqn{e^g} over the rows, and
#' `predict(type = "noise")` gives the sd at any row.
#'
#' @references
#' Goldberg, P. W., Williams, C. K. I. and Bishop, C. M. (1998). Regression with input-dependent
#' noise: a Gaussian process treatment. *Advances in Neural Information Processing Systems* 10.
#'
#' McCullagh, P. (1980). Regression models for ordinal data. *Journal of the Royal Statistical
#' Society B* 42, 109-142.
#'
#' Opper, M. and Archambeau, C. (2009). The variational Gaussian approximation revisited. *Neural
#' Computation* 21, 786-792.
#'
#' Rasmussen, C. E. and Williams, C. K. I. (2006). *Gaussian Processes for Machine Learning*. MIT
#' Press.
#'
#' Williams, C. K. I. and Barber, D. (1998). Bayesian classification with Gaussian processes. *IEEE
#' Transactions on Pattern Analysis and Machine Intelligence* 20, 1342-1351.
#'
#' @seealso [predict.rkhs_gp()], `vignette("counts-and-classes")`
#' @examples
#' counts <- gp_fit(stations ~ mag, quakes, family = "negative_binomial")
#' predict(counts, data.frame(mag = 4:6), interval = "prediction")
#'
#' flowers <- gp_fit(Species ~ Petal.Length + Petal.Width, iris)
#' predict(flowers, iris[c(1, 71), ])
#'
#' ozone <- gp_fit(Ozone ~ Temp, airquality, noise_var = ~Temp)
#' predict(ozone, data.frame(Temp = c(60, 85)), type = "noise")
#' @name gp_families
NULL
