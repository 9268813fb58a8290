# tools/test.R runs the other files on one thread. These sizes are large enough to be parallelized.
test_that("every solver gives the same results on one and two threads", {
  toy <- simulate_toy_data(600)
  rows <- data.frame(toy$x, y = toy$y, count = round(exp(toy$y)), g = 1:6, h = 1:150)
  series <- simulate_toy_data(30000, 1)
  series <- data.frame(series$x, y = series$y)
  new <- withr::with_seed(2, data.frame(a = runif(400), b = runif(400), g = 1, h = 1))
  cases <- list(
    list(y ~ a + b, rows, kernel_matern(), solver = "dense"),
    list(y ~ a + b, rows, kernel_matern(), solver = "vecchia"),
    list(y ~ a + b, rows, kernel_gaussian(), solver = "low_rank"),
    list(y ~ a, rows[1:60, ], kernel_gaussian(0.3), noise_var = 0.01, solver = "precise"),
    list(y ~ a, series, kernel_matern(), solver = "state_space"),
    list(y ~ a, rows, kernel_periodic(2, 1) * kernel_matern(), solver = "state_space"),
    list(count ~ a + b, rows[1:300, ], kernel_matern(), family = poisson),
    list(y ~ a + (1 | g), rows, kernel_matern()),
    list(y ~ (1 | g) + (1 | h), rows)
  )
  for (case in cases) {
    results <- lapply(1:2, function(threads) {
      withr::local_options(rkhs.threads = threads)
      fit <- do.call(gp_fit, c(case, method = "ml"))
      prediction <- predict(fit, new, se.fit = TRUE)
      c(logLik(fit), prediction$fit, prediction$se.fit, gp_loo(fit)$residual)
    })
    expect_within(results[[2]], results[[1]], 1e-4)
  }
})

test_that("draws in blocks are the same on one and two threads", {
  toy <- simulate_toy_data(100)
  fit <- gp_fit(toy$x, toy$y, kernel_matern(0.3, 1.5), ~1, 0.1, 1)
  new <- simulate_toy_data(1600, seed = 2)$x
  draws <- lapply(1:2, function(threads) {
    withr::with_options(list(rkhs.threads = threads), simulate_matrix(fit, 2, 1, new))
  })
  expect_within(draws[[2]], draws[[1]], 1e-6)
})
