# The Student-t log density is not concave, so the package replaces its negative second derivative
# with a positive surrogate curvature. No reference here uses the formula of that surrogate.
student <- test_families$student

compute_exact_curvature <- function(y, eta, w, phi) {
  step <- 1e-3 * phi[1] / sqrt(w)
  compute_density <- \(shift) student$density(y, eta + shift * step, w, phi)
  (2 * compute_density(0) - compute_density(1) - compute_density(-1)) / step^2
}

test_that("the surrogate curvature is positive, and exceeds that of dt() by `excess`", {
  residuals <- c(0, c(-1, 1) %o% 10^seq(-2, 7, 0.25))
  for (df in c(1, 2.5, 4, 30, 300)) {
    phi <- c(0.3, df)
    terms <- compute_family_terms("student", 0, -residuals, 2, phi)
    exact <- compute_exact_curvature(0, -residuals, 2, phi)
    expect_within(terms$curvature - terms$excess, exact, 1e-5, exact[1])
    expect_gt(min(terms$curvature), 0)
    expect_relative(terms$curvature[1], exact[1], 1e-5)
  }
})

test_that("the expected surrogate curvature is within 5% of the Fisher information", {
  # At df = 1 it is 10% above.
  for (df in c(2, 2.5, 4, 30, 300)) {
    integrand <- \(t) {
      compute_family_terms("student", 0, 0.3 * t, 1, c(0.3, df))$curvature * dt(t, df)
    }
    information <- (df + 1) / (df + 3) / 0.3^2
    expect_relative(integrate(integrand, -Inf, Inf)$value, information, 0.05)
  }
})

test_that("the Student-t posterior matches the exact Hessian and importance sampling", {
  for (seed in 1:3) {
    rows <- simulate_family_data(student, seed = seed)
    kernel <- kernel_matern(0.3)
    fit <- gp_fit(
      y ~ a,
      rows,
      kernel,
      ~0,
      variance = 0.8,
      weights = w,
      offset = o,
      family = "student",
      method = "ml"
    )
    phi <- unname(coef(fit, "kernel"))
    link <- predict(fit, type = "link", se.fit = TRUE)

    # The linear predictor is `rows$o + root %*% z`, with a standard normal prior on `z`.
    spectrum <- eigen(0.8 * kernel_matrix(kernel, rows$a), symmetric = TRUE)
    root <- spectrum$vectors[, 1:30] %*% diag(sqrt(spectrum$values[1:30]))
    compute_log_joint <- function(z) {
      z <- as.matrix(z)
      colSums(student$density(rows$y, rows$o + root %*% z, rows$w, phi)) - colSums(z^2) / 2
    }
    mode <- optim(
      numeric(30),
      compute_log_joint,
      method = "BFGS",
      control = list(fnscale = -1, reltol = 1e-13)
    )
    eta <- rows$o + drop(root %*% mode$par)
    factor <- chol(
      diag(30) + crossprod(root, compute_exact_curvature(rows$y, eta, rows$w, phi) * root)
    )
    expect_within(link$fit, eta, 1e-3)
    expect_within(c(logLik(fit)), mode$value - sum(log(diag(factor))), 0.5)

    # The proposal is the exact-Hessian approximation, with its sd inflated by 10%.
    normals <- withr::with_seed(1, matrix(rnorm(30 * 10000), 30))
    draws <- mode$par + 1.1 * backsolve(factor, normals)
    weights <- exp(compute_log_joint(draws) + colSums(normals^2) / 2 - mode$value)
    expect_gt(sum(weights)^2 / sum(weights^2), 500)
    log_lik <- mode$value + log(mean(weights)) - sum(log(diag(factor) / 1.1))
    expect_within(c(logLik(fit)), log_lik, 0.5)
    moments <- cov.wt(t(rows$o + root %*% draws), weights)
    sd <- sqrt(diag(moments$cov))
    expect_within(link$fit, moments$center, 0.3, sd)
    expect_relative(link$se.fit, sd, 0.25)
  }
})
