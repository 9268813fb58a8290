# Link functions, and the moments of the inverse link of a linear predictor. The posterior of a
# linear predictor at m rows is a `link`: its `mean` and `sd`, and the `component_means` and
# `component_sds` of the hyperparameter mixture, with one column per component.

# As from make.link(), but with no lower bound on the mean, so that results do not depend on units.
#   moments      function(mean, sd, limit): those of the inverse link of a normal variable, which is
#                winsorised from above at `limit`
#   compute_limit   function(mean, max_fitted): that limit, given the largest fitted link
#   approximate  function(link): the normal `mean` and `sd` that replace the mixture in a forecast
#   summarize    function(link): the `mean` and `sd` of the inverse link under the mixture, with the
#                `limit` of `link`
new_link <- function(
  name,
  linkfun,
  linkinv,
  slope,
  moments = \(mean, sd, limit) compute_normal_moments(linkinv, mean, sd),
  approximate = \(link) match_mixture_quantiles(link),
  compute_limit = \(mean, max_fitted) Inf
) {
  summarize <- function(link) {
    components <- moments(c(link$component_means), c(link$component_sds), link$limit)
    mix_moments(components, length(link$mean))
  }
  list(
    name = name,
    linkfun = linkfun,
    linkinv = linkinv,
    mu.eta = slope,
    compute_limit = compute_limit,
    approximate = approximate,
    summarize = summarize
  )
}

# Where the link's sd is large, the mean of exp(eta) comes from a tail far above all data. So eta is
# winsorised at the largest fitted link, or this far above its own mean if that is higher. Up to an
# sd of 1 that leaves the 95% interval whole, and lowers the mean by under 5%.
winsorization_margin <- 2

# With z = (limit - mean)/sd, moment k of exp(min(eta, limit)) is the log-normal one times
# Phi(z - k sd) + exp(k (limit - mean) - (k sd)^2/2) Phi(-z).
compute_winsorized_lognormal_moments <- function(mean, sd, limit) {
  z <- (limit - mean) / sd
  compute_log_factor <- function(k) {
    below <- pnorm(z - k * sd, log.p = TRUE)
    above <- k * (limit - mean) - (k * sd)^2 / 2 + pnorm(-z, log.p = TRUE)
    pmax.int(below, above) + log1p(exp(-abs(below - above)))
  }
  first <- compute_log_factor(1)
  expectation <- exp(mean + sd^2 / 2 + first)
  relative_variance <- expm1(sd^2 + compute_log_factor(2) - 2 * first)
  list(mean = expectation, sd = expectation * sqrt(pmax.int(relative_variance, 0)))
}

link_functions <- list(
  identity = new_link(
    "identity",
    identity,
    identity,
    \(eta) 1,
    \(mean, sd, limit) list(mean = mean, sd = sd),
    \(link) link[c("mean", "sd")]
  ),
  log = new_link(
    "log",
    log,
    \(eta) exp(pmin(pmax(eta, -690), 690)),
    exp,
    compute_winsorized_lognormal_moments,
    \(link) match_upper_quantile(link),
    \(mean, max_fitted) pmax.int(mean + winsorization_margin, max_fitted)
  ),
  logit = new_link("logit", qlogis, plogis, dlogis),
  probit = new_link("probit", qnorm, pnorm, dnorm),
  cloglog = new_link("cloglog", \(mu) log(-log1p(-mu)), \(eta) -expm1(-exp(eta)), \(eta) {
    exp(eta - exp(eta))
  })
)

# The `mean` and `sd` of an equally weighted mixture of `count` values, from those of its
# components, one component after another.
mix_moments <- function(components, count) {
  arguments <- list(count = count, means = c(components$mean), sds = c(components$sd))
  .Call(C_mixture_moments, arguments)
}

# Newton's method on the normal score of the mixture's cdf, which is nearly linear. The quantile
# lies between those of the components.
compute_mixture_quantile <- function(link, p) {
  quantile <- link$mean + qnorm(p) * link$sd
  if (ncol(link$component_means) == 1 || length(quantile) == 0) {
    return(quantile)
  }
  sds <- pmax(link$component_sds, 1e-100)
  quantiles <- link$component_means + qnorm(p) * sds
  select <- \(values) quantiles[cbind(seq_along(quantile), max.col(values, "first"))]
  lower <- select(-quantiles)
  upper <- select(quantiles)
  quantile <- pmin.int(pmax.int(quantile, lower), upper)
  for (iteration in 1:50) {
    z <- (quantile - link$component_means) / sds
    score <- qnorm(rowMeans(pnorm(z)))
    if (!any(abs(score - qnorm(p)) > 1e-9, na.rm = TRUE)) {
      break
    }
    lower <- ifelse(score < qnorm(p), quantile, lower)
    upper <- ifelse(score < qnorm(p), upper, quantile)
    quantile <- quantile - (score - qnorm(p)) * dnorm(score) / rowMeans(dnorm(z) / sds)
    is_bracketed <- quantile >= lower & quantile <= upper & !is.nan(quantile)
    quantile <- ifelse(is_bracketed, quantile, (lower + upper) / 2)
  }
  quantile
}

# The normal distribution with the mixture's central 95% interval. Where the data only bound the
# linear predictor on one side, a normal with the mixture's moments would cross that bound.
match_mixture_quantiles <- function(link) {
  if (ncol(link$component_means) == 1) {
    return(link[c("mean", "sd")])
  }
  lower <- compute_mixture_quantile(link, 0.025)
  upper <- compute_mixture_quantile(link, 0.975)
  list(mean = (lower + upper) / 2, sd = (upper - lower) / (2 * qnorm(0.975)))
}

# For exp(), only the upper tail matters. So this keeps the mixture's mean, and its sd unless that
# would exceed its upper 97.5% quantile.
match_upper_quantile <- function(link) {
  if (ncol(link$component_means) > 1) {
    upper_width <- pmax(compute_mixture_quantile(link, 0.975) - link$mean, 0)
    link$sd <- pmin(link$sd, upper_width / qnorm(0.975))
  }
  link[c("mean", "sd")]
}

# For each row, the expectation of f(eta, index) for normal eta, where `index` has the row of each
# element of `eta`. f varies on the scale `width` around `centre`.
#
# Both rules are trapezoidal. A narrow normal has equally spaced nodes. For a wide one they are
# concentrated around `centre` by a sinh transformation.
compute_normal_expectation <- function(f, mean, sd, centre = 0, width = 1) {
  centre <- rep_len(centre, length(mean))
  width <- rep_len(pmin(width, sd), length(mean))
  expectations <- rep(NA_real_, length(mean))
  is_narrow <- sd <= width
  for (index in split_into_chunks(which(is_narrow), 1e4)) {
    z <- seq(-6, 6, 0.75)
    values <- f(mean[index] + outer(sd[index], z), index)
    expectations[index] <- matrix(values, length(index)) %*% (dnorm(z) / sum(dnorm(z)))
  }
  wide <- which(!is_narrow)
  for (index in split_into_chunks(wide[order(sd[wide] / width[wide])], 500)) {
    middle <- pmin(pmax((centre[index] - mean[index]) / sd[index], -7), 7)
    unit <- width[index] / sd[index]
    limits <- asinh((cbind(pmin(middle - 1, -6), pmax(middle + 1, 6)) - middle) / unit)
    lengths <- limits[, 2] - limits[, 1]
    u <- limits[, 1] + outer(lengths, seq(0, 1, length.out = max(lengths) / 0.16))
    z <- middle + unit * sinh(u)
    weights <- exp(-z^2 / 2) * cosh(u)
    values <- f(mean[index] + sd[index] * z, index)
    expectations[index] <- rowSums(weights * values) / rowSums(weights)
  }
  expectations
}

split_into_chunks <- function(index, size) {
  offsets <- seq_len(ceiling(length(index) / size)) * size - size
  lapply(offsets, \(offset) index[(offset + 1):min(offset + size, length(index))])
}

# The mean and sd of a bounded function of a normal variable.
compute_normal_moments <- function(f, mean, sd, centre = 0) {
  first <- compute_normal_expectation(\(eta, index) f(eta), mean, sd, centre)
  squares <- \(eta, index) (f(eta) - first[index])^2
  list(mean = first, sd = sqrt(compute_normal_expectation(squares, mean, sd, centre)))
}
