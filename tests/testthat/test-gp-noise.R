simulate_noisy_rows <- function(n, replicates = 1, seed = 1, sd = \(x) 0.05 + x^2 / 2) {
  withr::with_seed(seed, {
    rows <- data.frame(x = rep(runif(n), replicates), g = gl(3, 1, n * replicates))
    cbind(rows, y = rnorm(n * replicates, sin(6 * rows$x), sd(rows$x)))
  })
}

test_that("input-dependent noise is recovered, with or without replicates", {
  new <- data.frame(x = c(0.15, 0.5, 0.85))
  for (rows in list(
    simulate_noisy_rows(600),
    simulate_noisy_rows(30, 20),
    simulate_noisy_rows(5000)
  )) {
    fit <- gp_fit(y ~ x, rows, noise_var = ~x)
    noise <- predict(fit, new, type = "noise")
    expect_relative(noise, 0.05 + new$x^2 / 2, 0.2)
    intervals <- predict(fit, new, se.fit = TRUE, interval = "prediction")
    expect_equal(
      intervals$fit[, 3] - intervals$fit[, 1],
      qnorm(0.975) * sqrt(intervals$se.fit^2 + noise^2)
    )
    expect_true(gp_check(fit)$trusted)
  }
  expect_output(print(fit), "sd 0.0.* to 0.5.*, changing with x")
})

# The nested Laplace approximation for y ~ N(basis beta, covariance + diag(exp(g)/weights)), where
# the log variance g is a constant plus a process with `noise_covariance`. Fisher scoring finds the
# mode of g, with curvature 1/2 per row.
compute_reference_dispersion <- function(y, basis, covariance, noise_covariance, weights) {
  n <- length(y)
  alpha <- numeric(n)
  intercept <- log(var(y))
  system <- diag(n) + noise_covariance / 2
  for (iteration in 1:1000) {
    process <- drop(noise_covariance %*% alpha)
    noise <- exp(intercept + process) / weights
    precision <- solve(covariance + diag(noise))
    beta <- solve(crossprod(basis, precision %*% basis), crossprod(basis, precision %*% y))
    residuals <- drop(y - basis %*% beta)
    score <- noise * (drop(precision %*% residuals)^2 - diag(precision)) / 2
    step <- solve(rbind(cbind(system, 1 / 2), c(rep(1, n), 0)), c(score - alpha, 0)) / 2
    if (max(abs(step)) < 1e-9) {
      break
    }
    alpha <- alpha + step[1:n]
    intercept <- intercept + step[n + 1]
  }
  stopifnot(max(abs(step)) < 1e-9)
  deviance <- n *
    log(2 * pi) -
    c(determinant(precision)$modulus) +
    sum(residuals * precision %*% residuals)
  list(
    noise = noise,
    mean = y - noise * drop(precision %*% residuals),
    log_likelihood = -(deviance + sum(alpha * process) + c(determinant(system)$modulus)) / 2
  )
}

test_that("a dispersion predictor matches a dense Laplace approximation at its optimum", {
  rows <- transform(simulate_noisy_rows(30, 2), w = rep(1:3, each = 20))
  compute_reference <- function(parameters) {
    compute_covariance <- function(prefix) {
      kernel <- kernel_matern(parameters[[paste0(prefix, "lengthscale")]])
      parameters[[paste0(prefix, "variance")]] * kernel_matrix(kernel, rows$x)
    }
    compute_reference_dispersion(
      rows$y,
      cbind(1, rows$x),
      compute_covariance(""),
      compute_covariance("noise:"),
      rows$w
    )
  }
  for (solver in c("state_space", "dense")) {
    fit <- gp_fit(y ~ x, rows, kernel_matern(), ~x, ~x, weights = w, method = "ml", solver = solver)
    parameters <- coef(fit, "kernel")
    expected <- compute_reference(parameters)
    # The reference omits the prior of the intercept of g, which has sd 50.
    expect_relative(predict(fit, type = "noise")^2, expected$noise, 1e-3)
    expect_within(fitted(fit), expected$mean, 1e-4)
    expect_within(c(logLik(fit)), expected$log_likelihood, 1e-5)
  }
  for (name in setdiff(names(parameters), "noise_var")) {
    for (multiplier in c(0.8, 1.25)) {
      perturbed <- compute_reference(replace(parameters, name, parameters[[name]] * multiplier))
      expect_lt(perturbed$log_likelihood, expected$log_likelihood, label = name)
    }
  }
})

test_that("a factor in `noise_var` matches nlme::gls() with varIdent()", {
  for (seed in 1:2) {
    rows <- withr::with_seed(seed, data.frame(x = runif(24), g = gl(2, 12), error = rnorm(24)))
    rows$y <- 2 * rows$x + c(1, 3)[rows$g] * rows$error
    for (method in c("ml", "reml")) {
      fit <- gp_fit(y ~ x, rows, kernel_matern(1), ~x, ~g, 1e-10, method = method)
      peer <- nlme::gls(y ~ x, rows, NULL, nlme::varIdent(form = ~ 1 | g), method = toupper(method))
      expected_sd <- attr(residuals(peer), "std")
      expect_relative(predict(fit, type = "noise"), expected_sd, 1e-3)
      expect_within(coef(fit), coef(peer), 1e-3)
      # gls() scales the covariance by n/(n - p) under maximum likelihood.
      expect_relative(vcov(fit), vcov(peer) * if (method == "ml") 22 / 24 else 1, 2e-3)
      expect_within(c(logLik(fit)), c(logLik(peer)), 2e-3)
      expect_equal(attr(logLik(fit), "df"), attr(logLik(peer), "df"))
    }
    noise <- predict(gp_fit(y ~ x, rows, noise_var = ~g), rows[c(1, 24), ], type = "noise")
    expect_relative(noise, expected_sd[c(1, 24)], 0.25)
  }
})

test_that("input-dependent dispersion is recovered for Student and Gamma responses", {
  x <- seq(0, 1, length.out = 800)
  new <- data.frame(x = c(0.15, 0.5, 0.85))
  compute_scale <- \(x) 0.1 * exp(2 * x)
  quantile_functions <- list(
    student = \(p, x) sin(4 * x) + compute_scale(x) * qt(p, 4),
    gamma = \(p, x) exp(sin(4 * x)) * qgamma(p, compute_scale(x)^-2, compute_scale(x)^-2)
  )
  for (name in names(quantile_functions)) {
    compute_quantile <- quantile_functions[[name]]
    rows <- data.frame(x, y = compute_quantile(withr::with_seed(1, runif(800)), x))
    family <- if (name == "gamma") Gamma("log") else name
    fit <- gp_fit(y ~ x, rows, kernel_matern(), noise_var = ~x, family = family)
    intervals <- predict(fit, new, interval = "prediction", level = 0.8)
    widths <- compute_quantile(0.9, new$x) - compute_quantile(0.1, new$x)
    expect_relative(intervals[, "upr"] - intervals[, "lwr"], widths, 0.2)
    expect_within(intervals[, "lwr"], compute_quantile(0.1, new$x), 0.15, widths)
    expect_within(tapply(gp_loo(fit)$residual, cut(x, 3), sd), 1, 0.12)
    expect_output(print(fit), "relative sd .* changing with x")
  }
})

test_that("the location is the exact posterior at the predicted noise", {
  rows <- transform(simulate_noisy_rows(120, 2), w = rep(1:2, 120))
  fit <- gp_fit(y ~ x, rows, noise_var = ~., weights = w, method = "ml")
  noise <- predict(fit, type = "noise")^2
  expect_equal(noise, predict(fit, rows, type = "noise", weights = rows$w)^2)
  known <- gp_fit(y ~ x, rows, fit$kernel, noise_var = noise, variance = fit$variance)
  expect_same_posterior(fit, known, 1:9 / 10, 1e-6)
  # The evidence also integrates over the log variance.
  expect_lt(c(logLik(fit)), c(logLik(known)))
  # Each predictor has an intercept, a length-scale and a variance.
  expect_equal(attr(logLik(fit), "df"), 6)
  expect_equal(gp_loo(fit), gp_loo(known), tolerance = 1e-4)
  expect_equal(residuals(fit, "quantile"), residuals(fit) / sqrt(noise), tolerance = 1e-6)
  added <- simulate_noisy_rows(10, seed = 2)
  updated <- update(fit, newdata = added, weights = 1)
  expect_equal(coef(updated, "kernel")[-3], coef(fit, "kernel")[-3])
  noise <- predict(updated, type = "noise")^2
  known <- gp_fit(y ~ x, rbind(rows[1:3], added), fit$kernel, ~1, noise, fit$variance)
  expect_same_posterior(updated, known, 1:9 / 10, 1e-6)
  expect_true(all(is.finite(vcov(fit, "kernel"))))
})

test_that("`noise_var` accepts a factor and a variable that is not an input", {
  rows <- simulate_noisy_rows(450, sd = \(x) c(0.05, 0.2, 0.6))
  rows$g[5] <- NA
  fit <- gp_fit(y ~ x, rows, noise_var = ~g)
  expect_identical(nobs(fit), 449L)
  new <- data.frame(x = 0.5, g = c("1", "2", "3", NA))
  expect_equal(
    predict(fit, new, type = "noise"),
    c(0.05, 0.2, 0.6, NA),
    tolerance = 0.15,
    ignore_attr = TRUE
  )
  expect_length(predict(fit, new["x"]), 4)
  expect_rkhs_error(predict(fit, new["x"], interval = "prediction"), "`g`, which `noise_var` uses")
  expect_gt(gp_cv(fit, 3)$log_score, gp_cv(update(fit, noise_var = NULL), 3)$log_score + 0.3)
  by_matrix <- gp_fit(rows$x, simulate_noisy_rows(450)$y, noise_var = ~ sqrt(x))
  expect_relative(predict(by_matrix, 0.8, type = "noise"), 0.37, 0.2)
  expect_plot_output(plot(by_matrix, interval = "prediction"))
  batch <- rows$g
  expect_rkhs_error(
    gp_fit(rows$x, rows$y, noise_var = ~batch),
    "`noise_var` must use only the inputs"
  )
  expect_rkhs_error(gp_fit(y ~ x, rows, noise_var = y ~ x), "one-sided")
})

test_that("constant noise is estimated as nearly constant", {
  errors <- vapply(1:8, FUN.VALUE = 0, function(seed) {
    rows <- simulate_noisy_rows(100, seed = seed, sd = \(x) 0.2)
    predict_noise <- \(...) predict(gp_fit(y ~ x, rows, ...), 1:3 / 4, type = "noise")
    max(abs(log(predict_noise(noise_var = ~x) / predict_noise())))
  })
  expect_lt(median(errors), 0.08)
  expect_lt(max(errors), 0.25)
})

test_that("`noise_var` accepts a formula for noise-free data", {
  fit <- gp_fit(1:20, sin(1:20 / 3), noise_var = ~x)
  expect_within(predict(fit, 10.5), sin(3.5), 1e-3)
  expect_lt(max(predict(fit, type = "noise")), 0.01)
})

test_that("a `noise_var` formula converges where the likelihood is flat in a vanishing noise", {
  rows <- data.frame(x = 1:20, y = sin(1:20))
  for (method in c("bayes", "ml")) {
    fit <- expect_silent(gp_fit(y ~ log(x), rows, noise_var = ~x, method = method))
    expect_within(fitted(fit), rows$y, 0.01, 1)
    expect_within(predict(fit, data.frame(x = 15.5)), sin(15.5), 0.02, 1)
  }
})
