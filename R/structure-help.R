#' Random effects, coordinates, several outputs and series
#'
#' The forms of [gp_fit()] for data with structure. They combine with each other and with
#' [gp_families], except as noted. Below, `k` is a kernel on other inputs, such as
#' `kernel_matern(dims = "x")`.
#'
#' | form | meaning |
#' | --- | --- |
#' | a term with a bar, as in lme4 | random effects |
#' | `y ~ lonlat(lon, lat)` | locations on the sphere; see [lonlat()] |
#' | `kernel_matern(rotate = TRUE)` | anisotropy at any angle; see [kernels] |
#' | `kernel_linear("z") * k` | a coefficient of `z` that varies with them |
#' | `kernel_factor("g") * k` | a curve for each level |
#' | `cbind(a, b) ~ x`, or a matrix `y` | several outputs |
#' | `gp_fit(series)` | trend and season; see [gp_fit.ts()] |
#'
#' @section Random effects:
#' The bars are those of lme4 (Bates et al. 2015): `(1 | g)`, `(x | g)`, `(0 + x | g)`, `(x || g)`,
#' `(1 | g/h)` and `(1 | g:h)`. Other variables of the formula are smooth inputs, so a straight line
#' goes in `trend`: lme4's `y ~ x + (x | g)` is `gp_fit(y ~ (x | g), trend = ~x)`. With
#' `method = "reml"` or `"ml"` the two then agree. The default has a weak prior, which keeps
#' variances away from 0 and correlations away from -1 and 1.
#'
#' The field `random` has a covariance matrix for each grouping, `coef(fit, "kernel")` its variances
#' and correlations, and [ranef()] the effects. A new level is predicted from the prior, so its mean
#' is that of the population. With no inputs, `kernel` is `NULL` and `variance` is only a unit.
#'
#' Every row needs some noise, and none may observe a derivative. [gp_solvers] has the costs.
#'
#' @section Several outputs:
#' The outputs share one `family`, which may be any but ordinal and multinomial, and any `offset`.
#' Two numeric columns of a binomial response are its successes and failures. Each output has its
#' own trend and noise or dispersion. `NA` marks a value that was not observed; the fit imputes
#' nothing. A prediction at the inputs of a missing value uses the rest of its row, any shared noise
#' included.

#' There is no `deriv` among the observations.
#'
#' Predictions, draws, residuals and the trend's coefficients have a column for each output. An
#' interval adds a third dimension, and `cov` is that of the columns in turn. Leave-one-out drops
#' all outputs of a row; only stacked outputs with negligible noise are left out one at a time.
#'
#' The first of these arrangements that applies is fitted:
#'
#' 1. **Principal components** (Higdon et al. 2008), for more than six Gaussian outputs with no
#'    formula for `noise_var`. The leading components of the standardised outputs are fitted one by
#'    one, until further ones would cut the squared error by under 1%. They must be at most half as
#'    many as the outputs, and are then rotated by [varimax()]. The remainder counts as noise. The
#'    parameters are not averaged over.
#' 2. **A linear mixture** of independent processes, each with its own kernel and noise, so that
#'    both the signals and the noise are correlated. It needs Gaussian outputs that are observed
#'    together, in at least five rows per output. `variance` must be `NULL`, and `noise_var` `NULL`
#'    or 0. If no output is noisy, they are fitted separately.
#' 3. **Stacked outputs**, for two to six Gaussian, binomial or Poisson outputs with no random
#'    effects or formula for `noise_var`. Each term of the kernel is multiplied by a
#'    [kernel_factor()] between them, as in the linear model of coregionalisation, or in the
#'    autoregressive model of Kennedy and O'Hagan (2000). Gaussian noise is correlated if the data
#'    support that.
#' 4. **Separate fits**. They also replace 2 or 3 if their approximate marginal likelihood is
#'    higher.
#'
#' More than six outputs are first grouped by their missing rows, and each group is arranged alone.
#' Intervals take the components or the mixing matrix as known. The field `parts` holds the fits,
#' and `print()` names the arrangement.
#'
#' @references
#' Bates, D., Maechler, M., Bolker, B. and Walker, S. (2015). Fitting linear mixed-effects models
#' using lme4. *Journal of Statistical Software* 67(1), 1-48.
#'
#' Higdon, D., Gattiker, J., Williams, B. and Rightley, M. (2008). Computer model calibration using
#' high-dimensional output. *Journal of the American Statistical Association* 103, 570-583.
#'
#' Kennedy, M. C. and O'Hagan, A. (2000). Predicting the output from a complex computer code when
#' fast approximations are available. *Biometrika* 87, 1-13.
#'
#' @seealso `vignette("groups-and-series")`, `vignette("spatial")`
#' @examples
#' gp_fit(weight ~ Time + (Time | Chick), ChickWeight)
#' both <- gp_fit(cbind(Ozone, Solar.R) ~ Temp, airquality)
#' predict(both, data.frame(Temp = c(60, 90)))
#' @name gp_structure
NULL
