simulate_gp_response <- function(kernel, x, noise = 0.05) {
  root <- chol(kernel_matrix(kernel, x) + diag(noise^2, NROW(x)))
  drop(crossprod(root, rnorm(NROW(x))))
}
get_selected_kernel <- function(fit) fit$candidates$kernel[1]

test_that("kernel selection recovers the generating kernel", {
  withr::local_seed(1)
  x <- matrix(runif(1000), 500)
  truths <- list(
    `Matern 1/2` = kernel_matern(0.5, 1 / 2),
    `Matern 3/2` = kernel_matern(0.2, 3 / 2),
    `Matern 5/2` = kernel_matern(0.15),
    Gaussian = kernel_gaussian(0.1),
    `product Matern 1/2` = kernel_matern(0.5, 1 / 2, product = TRUE)
  )
  for (name in names(truths)) {
    expect_identical(
      get_selected_kernel(gp_fit(x, simulate_gp_response(truths[[name]], x, 0.01))),
      name
    )
  }
  expect_identical(get_selected_kernel(gp_fit(x[1:30, 1], sin(6 * x[1:30, 1]))), "Gaussian")
  fit <- gp_fit(
    x,
    simulate_gp_response(1 * kernel_matern(0.7) + 0.02 * kernel_matern(0.04), x, 0.01)
  )
  scales <- sort(vapply(fit$kernel$terms, \(term) exp(mean(log(term$lengthscale))), 0))
  expect_within(log(scales), log(c(0.04, 0.7)), 0.6)
})

test_that("selection defaults to Matern 5/2 on uninformative data and returns a reusable kernel", {
  withr::local_seed(2)
  is_default <- replicate(
    20,
    get_selected_kernel(suppressWarnings(gp_fit(runif(30), rnorm(30)))) == "Matern 5/2"
  )
  expect_gte(sum(is_default), 17)

  x <- runif(300)
  y <- cumsum(rnorm(300, 0, sqrt(diff(c(0, sort(x))))))[rank(x)]
  fit <- gp_fit(x, y, method = "ml")
  fixed_fit <- gp_fit(x, y, kernel_matern(nu = 1 / 2), method = "ml")
  expect_within(c(logLik(fit)), c(logLik(fixed_fit)), 0.05)
  expect_same_posterior(fit, gp_fit(x, y, fit$kernel, ~1, fit$noise_var, fit$variance), 0.5, 1e-8)
  expect_null(fixed_fit$candidates)
  expect_output(print(summary(fit)), "Candidate.*Matern 1/2 +0.0.*Matern 5/2")
  expect_rkhs_error(predict(fit, 0.5, deriv = 1), "kernel = kernel_matern\\(nu = 3 / 2\\)")
  expect_identical(gp_fit(x, y, control = list(start = fit$kernel))$kernel$nu, 0.5)
})

test_that("a short length-scale that subsamples cannot resolve is detected", {
  withr::local_seed(3)
  x <- matrix(runif(4e4), ncol = 2)
  new <- matrix(runif(2000), ncol = 2)
  f <- \(x) sin(4 * x[, 1]) + cos(3 * x[, 2]) + 0.2 * sin(140 * x[, 1]) * sin(120 * x[, 2])
  fit <- gp_fit(x, f(x) + rnorm(2e4, 0, 0.1))
  # Omitting the high-frequency term would give an RMSE of 0.1.
  expect_lt(sqrt(mean((predict(fit, new) - f(new))^2)), 0.07)
  expect_lt(min(fit$candidates$rows), 5000)
})

test_that("candidate kernels support the observed derivatives and the requested solver", {
  withr::local_seed(4)
  x <- runif(150)
  y <- simulate_gp_response(kernel_matern(0.3, 1 / 2), x, 0.01)
  with_slopes <- gp_fit(c(x, 0.2, 0.7), c(y, 0, 1), deriv = rep(0:1, c(150, 2)))
  expect_false(any(grepl("1/2", with_slopes$candidates$kernel)))
  expect_identical(gp_fit(x, sin(9 * x), solver = "state_space")$kernel$family, "matern")
  expect_identical(gp_fit(x, y, solver = "low_rank")$solver, "low_rank")
})

test_that("kernel selection and the mixture are invariant to units, ordering and the seed", {
  data <- simulate_toy_data(30, 3)
  fit <- gp_fit(data$x, data$y)
  expected <- predict(fit, data$new, se.fit = TRUE)
  withr::local_seed(5)
  rows <- sample(30)
  initial_seed <- .Random.seed
  other <- gp_fit(1000 * data$x[rows, 3:1] + 7, 50 * data$y[rows] - 3)
  expect_identical(.Random.seed, initial_seed)
  actual <- predict(other, 1000 * data$new + 7, se.fit = TRUE)
  expect_within((actual$fit + 3) / 50, expected$fit, 0.01, expected$se.fit)
  expect_relative(actual$se.fit / 50, expected$se.fit, 0.01)
})

test_that("undercoverage of a selected kernel inflates the sd, and print() reports it", {
  withr::local_seed(6)
  x <- runif(3000)
  y <- sin(6 * x) + sample(c(-0.3, 0, 0.3), 3000, TRUE, c(0.07, 0.86, 0.07)) + rnorm(3000, 0, 0.03)
  train_index <- 1:1000
  fit <- gp_fit(x[train_index], y[train_index])
  fixed_fit <- gp_fit(x[train_index], y[train_index], fit$kernel, ~1, fit$noise_var, fit$variance)
  compute_coverage <- function(fit) {
    band <- predict(fit, x[-train_index], interval = "prediction")
    mean(band[, "lwr"] <= y[-train_index] & y[-train_index] <= band[, "upr"])
  }
  expect_lt(compute_coverage(fixed_fit), 0.89)
  expect_within(compute_coverage(fit), 0.95, 0.02)
  expect_output(print(fit), "times wider")
  joint <- predict(fit, 1:3 / 4, cov = TRUE)
  expect_relative(joint$cov, predict(fixed_fit, 1:3 / 4, cov = TRUE)$cov * fit$widening^2, 1e-6)
  draws <- simulate(fit, 4000, seed = 1, newdata = 1:3 / 4)
  expect_relative(apply(draws, 1, sd), joint$se.fit, 0.05)
  expect_null(gp_fit(x[train_index], y[train_index], kernel_matern())$widening)
})
