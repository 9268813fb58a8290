evaluate_response_surface <- function(x) sin(5 * x[, 1]) + x[, 2]^2 + x[, 1] * x[, 3]

simulate_noisy_surface <- function(n = 100) {
  x <- matrix(runif(3 * n), n)
  data.frame(x, y = evaluate_response_surface(x) + rnorm(n, 0, 0.3))
}

test_that("copies of rows do not change the fit, its cross-validation or its diagnostics", {
  withr::local_seed(1)
  rows <- simulate_noisy_surface()
  for (index in list(c(1:100, 1:15), sample(100, replace = TRUE))) {
    fit <- gp_fit(y ~ ., rows[index, ])
    expected <- gp_fit(y ~ ., rows[unique(index), ])
    originals <- match(index, unique(index))
    expect_relative(sigma(fit), 0.3, 0.25)
    expect_equal(logLik(fit), logLik(expected))
    expect_equal(predict(fit, rows, se.fit = TRUE), predict(expected, rows, se.fit = TRUE))
    expect_within(fitted(fit), fitted(expected)[originals], 1e-8)
    expect_equal(gp_loo(fit), gp_loo(expected)[originals, ], ignore_attr = TRUE)
    expect_equal(gp_check(fit), gp_check(expected))
    expect_gt(gp_cv(fit, 3, refit = FALSE)$rmse, 0.25)
    expect_output(print(fit), paste("not counted:", sum(duplicated(index))))
    expect_equal(
      predict(update(fit, newdata = rows[1:2, ] + 0.01), rows),
      predict(update(expected, newdata = rows[1:2, ] + 0.01), rows)
    )
  }
})

test_that("copies count once in every continuous model", {
  withr::local_seed(2)
  rows <- data.frame(x = runif(40), g = gl(2, 1, 40))
  rows$y <- exp(sin(5 * rows$x) + rnorm(40, 0, 0.2))
  rows$other <- 100 * rows$x + rnorm(40)
  fitters <- list(
    \(data) gp_fit(y ~ x, data, kernel_matern(), family = "student"),
    \(data) gp_fit(y ~ x, data, kernel_matern(), family = "Gamma"),
    \(data) gp_fit(y ~ x, data, kernel_matern(), noise_var = ~g),
    \(data) gp_fit(cbind(y, other) ~ x, data, kernel_matern()),
    \(data) sobolev_fit(y ~ x, data)
  )
  for (fit_model in fitters) {
    fit <- fit_model(rows[c(1:40, 1:10), ])
    expected <- fit_model(rows)
    expect_relative(logLik(fit), logLik(expected), 1e-4)
    expect_relative(predict(fit, rows), predict(expected, rows), 1e-3)
  }
})

test_that("copies are found beside independent replicates", {
  withr::local_seed(3)
  rows <- data.frame(x = rep(1:20, 3))
  rows$y <- round(sin(rows$x / 3) + rnorm(60, 0, 0.3), 3)
  expect_equal(nobs(gp_fit(y ~ x, rows[c(1:60, 1:20), ], kernel_matern())), 60)
})

test_that("ties from rounding, atoms or counts are independent observations", {
  withr::local_seed(4)
  for (replicate_count in c(2, 5, 50)) {
    x <- rep(1:30, replicate_count)
    for (noise_sd in c(0.4, 1, 5)) {
      fit <- gp_fit(x, round(x + rnorm(length(x), 0, noise_sd)), kernel_matern())
      expect_equal(nobs(fit), length(x))
      expect_relative(sigma(fit), sqrt(noise_sd^2 + 1 / 12), 0.25)
    }
    censored <- pmax(0, x / 30 - 1 + rnorm(length(x)))
    expect_equal(nobs(gp_fit(x, censored, kernel_matern())), length(x))
  }
  expect_equal(nobs(gp_fit(rep(1:10, 2), rep(1:10, 2), family = "poisson")), 20)
})

test_that("a deterministic function with repeated runs is interpolated", {
  withr::local_seed(5)
  functions <- list(evaluate_response_surface, \(x) abs(x[, 1] - 0.4) + abs(x[, 2] - x[, 3]), \(x) {
    sin(12 * x[, 1] * x[, 2]) + x[, 3]
  })
  x <- matrix(runif(90), 30)[c(1:30, 1:4), ]
  for (f in functions) {
    expect_within(fitted(gp_fit(x, f(x))), f(x), 1e-4)
  }
})
