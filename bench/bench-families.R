source("bench/harness.R")

# Coverage of the default 95% intervals for the linear predictor, on draws from the model.
thresholds <- c(-1.2, 0, 1.2)
families <- list(
  logit = list(binomial, \(f) rbinom(f, 1, plogis(f))),
  probit = list(binomial("probit"), \(f) rbinom(f, 1, pnorm(f))),
  cloglog = list(binomial("cloglog"), \(f) rbinom(f, 1, 1 - exp(-exp(f)))),
  poisson = list(poisson, \(f) rpois(f, exp(f))),
  negative_binomial = list("negative_binomial", \(f) rnbinom(f, 2, mu = exp(f))),
  Gamma = list(Gamma("log"), \(f) rgamma(f, 2, 2 / exp(f))),
  beta = list("beta", \(f) pmin(rbeta(f, 20 * plogis(f), 20 * plogis(-f)), 1 - 1e-12)),
  student = list("student", \(f) f + 0.3 * rt(f, 3)),
  ordinal = list("ordinal", \(f) findInterval(f + rlogis(f), thresholds))
)
settings <- expand.grid(n = c(60, 250), d = 1:2, variance = c(1, 4), copy = 1:25)

set.seed(1)
for (name in names(families)) {
  covered <- vapply(seq_len(nrow(settings)), FUN.VALUE = 0, function(i) {
    n <- settings$n[i]
    x <- matrix(runif((n + 100) * settings$d[i]), n + 100)
    covariance <- settings$variance[i] * kernel_matrix(kernel_matern(0.25), x)
    f <- drop(rnorm(n + 100) %*% chol(covariance + diag(1e-8, n + 100)))
    y <- families[[name]][[2]](f[1:n])
    # An ordinal fit centres its linear predictor on the thresholds of the observed classes.
    if (length(unique(y)) < if (name == "ordinal") 4 else 2) {
      return(NA)
    }
    fit <- suppressWarnings(gp_fit(x[1:n, ], y, family = families[[name]][[1]]))
    band <- predict(fit, x[-(1:n), ], type = "link", interval = "confidence")
    mean(f[-(1:n)] > band[, "lwr"] & f[-(1:n)] < band[, "upr"])
  })
  by_size <- tapply(covered, settings$n, mean, na.rm = TRUE)
  report_metric(
    paste("Coverage of the link,", name),
    mean(covered, na.rm = TRUE),
    0.92,
    0.98,
    detail = toString(paste0("n = ", names(by_size), ": ", signif(by_size, 3)))
  )
}
