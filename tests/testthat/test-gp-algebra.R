test_that("posterior, trend and likelihoods match the dense reference", {
  toy <- simulate_toy_data()
  x <- rbind(toy$x, toy$x[c(1, 1, 5), ])
  y <- c(toy$y, 0.3, -0.2, 1)
  weights <- seq(0.5, 3, length.out = 43)
  kernel <- 1 * kernel_matern(c(0.4, 0.9)) + 0.3 * kernel_cosine(0.2, dims = "b")
  k <- function(a, b) 1.7 * kernel_matrix(kernel, a, b)
  basis <- function(x) cbind(1, x[, 1], x[, 2]^2)
  expected <- compute_reference_posterior(
    k(x, x) + diag(0.02 / weights),
    k(x, toy$new),
    k(toy$new, toy$new),
    y,
    basis(x),
    basis(toy$new)
  )
  map_instruction_sets(function() {
    for (solver in c("dense", "precise")) {
      fit <- gp_fit(x, y, kernel, ~ a + I(b^2), 0.02, 1.7, weights, solver = solver)
      predicted <- predict(fit, toy$new, cov = TRUE)
      expect_within(predicted$fit, expected$mean, 1e-11)
      expect_within(predicted$cov, expected$cov, 1e-11)
      expect_within(predict(fit, toy$new, se.fit = TRUE)$se.fit^2, diag(expected$cov), 1e-11)
      expect_within(coef(fit), expected$beta, 1e-10)
      expect_within(vcov(fit), expected$trend_cov, 1e-10)
      expect_within(logLik(fit), expected$ml, 1e-9)
      expect_within(logLik(update(fit, method = "reml")), expected$reml, 1e-9)
      expect_within(fitted(fit), predict(fit, x), 1e-11)
    }
  })
})

test_that("fits agree with DiceKriging and hetGP at equal parameters", {
  skip_if_not_installed("DiceKriging")
  skip_if_not_installed("hetGP")
  toy <- simulate_toy_data(60, 3)
  scale <- c(0.5, 1.1, 0.8)
  kernel <- kernel_matern(scale, product = TRUE)
  actual <- gp_fit(toy$x, toy$y, kernel, ~., noise_var = 0.01, variance = 2)
  km <- DiceKriging::km(~., toy$x, toy$y, coef.cov = scale, coef.var = 2, noise.var = rep(0.01, 60))
  reference <- predict(km, toy$new, "UK")
  expect_within(
    unlist(predict(actual, toy$new, se.fit = TRUE)[1:2]),
    c(reference$mean, reference$sd),
    1e-8
  )
  km@case <- "LLconcentration_beta"
  km@method <- "MLE"
  expect_within(logLik(actual), DiceKriging::logLikFun(c(scale, 2), km), 1e-8)

  het <- hetGP::mleHomGP(
    toy$x,
    toy$y,
    covtype = "Matern5_2",
    known = list(theta = scale, g = 0.01),
    eps = 0
  )
  actual <- gp_fit(toy$x, toy$y, kernel, noise_var = 0.01 * het$nu_hat, variance = het$nu_hat)
  reference <- predict(het, toy$new)
  expect_within(
    unlist(predict(actual, toy$new, se.fit = TRUE)[1:2]),
    c(reference$mean, sqrt(reference$sd2)),
    1e-8
  )
  expect_within(logLik(actual), het$ll, 1e-8)
})

test_that("derivative observations and predictions match the dense reference, with a trend", {
  toy <- simulate_toy_data(12)
  kernel <- kernel_gaussian(c(0.5, 0.8)) * kernel_matern(2, 3.2)
  orders <- list(c(0, 0), c(1, 0), c(0, 1))
  block <- function(a, b, dx, dy) kernel_matrix(kernel, a, b, dx, dy)
  gram <- do.call(
    rbind,
    lapply(orders, \(dx) do.call(cbind, lapply(orders, \(dy) block(toy$x, toy$x, dx, dy))))
  )
  a <- toy$x[, 1]
  b <- toy$x[, 2]
  y <- c(toy$y, 5 * cos(5 * a), 2 * b)
  basis <- rbind(cbind(1, exp(a), a * b), cbind(0, exp(a), b), cbind(0, 0, a))
  expected <- compute_reference_posterior(
    gram + diag(0.01, 36),
    do.call(rbind, lapply(orders, \(dx) block(toy$x, toy$new, dx, c(1, 1)))),
    block(toy$new, toy$new, c(1, 1), c(1, 1)),
    y,
    basis,
    cbind(0, 0, rep(1, 7))
  )
  for (solver in c("dense", "precise")) {
    fit <- gp_fit(
      toy$x[rep(1:12, 3), ],
      y,
      kernel,
      ~ exp(a) + a:b,
      0.01,
      1,
      deriv = do.call(rbind, rep(orders, each = 12)),
      solver = solver
    )
    predicted <- predict(fit, toy$new, deriv = c(1, 1), cov = TRUE)
    expect_within(predicted$fit, expected$mean, 1e-8)
    expect_within(predicted$cov, expected$cov, 1e-8)
    expect_within(logLik(fit), expected$ml, 1e-8)
  }
})

test_that("trend derivatives are correct for any basis", {
  x <- seq(1960, 1990, length.out = 77)
  y <- sin(2 * pi * x) + (x - 1975)^2 / 50 + log(x - 1959)
  fit <- gp_fit(x, y, kernel_gaussian(1), ~ sin(2 * pi * x) + poly(x, 2) + log(x - 1959), 1, 1)
  new <- c(1960, 1971.3)
  expect_within(
    predict(fit, new, deriv = 1),
    2 * pi * cos(2 * pi * new) + (new - 1975) / 25 + 1 / (new - 1959),
    1e-8
  )
  expect_within(
    predict(fit, new, deriv = 2),
    -4 * pi^2 * sin(2 * pi * new) + 1 / 25 - 1 / (new - 1959)^2,
    1e-6
  )
})

test_that("leave-one-out equals refitting without each row", {
  toy <- simulate_toy_data(12)
  x <- rbind(toy$x, toy$x[c(1, 1, 2), ])
  y <- c(toy$y, 0.3, -0.2, 1)
  noise <- c(0.1, 0, 0, rep(0.02, 12))
  for (solver in c("dense", "precise")) {
    fit_rows <- function(rows) {
      gp_fit(x[rows, ], y[rows], kernel_cauchy(0.6), ~a, noise[rows], 2, solver = solver)
    }
    refitted <- sapply(1:15, \(i) unlist(predict(fit_rows(-i), x[i, ], se.fit = TRUE)[1:2]))
    loo <- gp_loo(fit_rows(1:15))
    expect_within(loo$mean, refitted[1, ], 1e-9)
    expect_within(loo$sd, sqrt(refitted[2, ]^2 + noise), 1e-9)
    expect_equal(loo$residual, (y - loo$mean) / loo$sd)
  }
})

test_that("update() equals a new fit at the same parameters", {
  toy <- simulate_toy_data(30)
  for (solver in c("dense", "precise")) {
    initial_fit <- gp_fit(toy$x[1:25, ], toy$y[1:25], trend = ~a, method = "ml", solver = solver)
    fit <- update(initial_fit, newdata = toy$x[26, ], newy = toy$y[26])
    fit <- update(fit, newdata = toy$x[c(27:30, 1), ], newy = c(toy$y[27:30], 0), noise_var = 0.5)
    noise <- rep(c(initial_fit$noise_var, 0.5), c(26, 5))
    expected_fit <- gp_fit(
      toy$x[c(1:30, 1), ],
      c(toy$y, 0),
      initial_fit$kernel,
      ~a,
      noise,
      initial_fit$variance
    )
    expect_same_posterior(fit, expected_fit, toy$new, 1e-8)
    expect_within(logLik(fit), logLik(expected_fit), 1e-7)
    expect_within(as.matrix(gp_loo(fit)), as.matrix(gp_loo(expected_fit)), 1e-7)
    expect_identical(
      fit[c("kernel", "variance", "noise_var")],
      initial_fit[c("kernel", "variance", "noise_var")]
    )
  }
  refitted <- update(initial_fit, newdata = toy$x[26:30, ], newy = toy$y[26:30], refit = TRUE)
  new_fit <- gp_fit(toy$x, toy$y, trend = ~a, method = "ml", solver = "precise")
  expect_equal(refitted$kernel, new_fit$kernel)
})

test_that("update() accepts formulas, derivatives and noise-free replicates", {
  fit <- gp_fit(log(dist) ~ speed, cars[1:40, ])
  updated <- update(fit, newdata = cars[41:50, ])
  expect_equal(residuals(updated), log(cars$dist) - predict(updated, cars))
  expect_identical(update(fit, . ~ sqrt(speed), method = "reml")$data$inputs$names, "sqrt(speed)")
  expect_rkhs_error(update(fit, newdata = cars["speed"]), "lacks the response `dist`")
  expect_rkhs_error(update(fit, newdata = cars[1, ], deriv = 1), "supply `noise_var`")
  with_derivative <- update(
    fit,
    newdata = data.frame(speed = 10),
    newy = -1,
    deriv = 1,
    noise_var = 1e-12
  )
  expect_within(predict(with_derivative, 10, deriv = 1), -1, 1e-6)

  exact <- gp_fit(1:5, c(1, 3, 2, 5, 4), kernel_matern(2), noise_var = 0)
  expect_same_posterior(update(exact, newdata = 2, newy = 3), exact, 0:5 + 0.5, 1e-12)
  expect_rkhs_error(update(exact, newdata = 2, newy = 4), "Rows 2 and 6")
  expect_identical(update(exact, newdata = 2 + 1e-7, newy = 3)$solver, "precise")
})

test_that("draws match the posterior moments and preserve .Random.seed", {
  toy <- simulate_toy_data()
  fit <- gp_fit(toy$x, toy$y, trend = ~a, method = "ml")
  withr::local_seed(1)
  initial_seed <- .Random.seed
  draws <- simulate(fit, 20000, seed = 3, newdata = toy$new, noise = TRUE)
  expect_identical(.Random.seed, initial_seed)
  expect_identical(draws, simulate(fit, 20000, seed = 3, newdata = toy$new, noise = TRUE))
  posterior <- predict(fit, toy$new, cov = TRUE)
  expect_within(rowMeans(draws), posterior$fit, 0.005)
  expect_within(cov(t(draws)), posterior$cov + diag(fit$noise_var, 7), 0.001)
  expect_named(simulate(fit, 2), c("sim_1", "sim_2"))
})

test_that("blocked computation on a large matrix matches the closed form", {
  x <- seq(0, 30, length.out = 3200)
  fit <- gp_fit(x, sin(x), kernel_matern(1, 0.5), ~0, 0, 1, solver = "dense")
  # An exponential kernel is Markov.
  rho <- exp(-x[2])
  steps <- dnorm(sin(x[-1]), rho * sin(x[-3200]), sqrt(1 - rho^2), log = TRUE)
  expect_within(logLik(fit), dnorm(0, log = TRUE) + sum(steps), 1e-7)
  expect_relative(gp_loo(fit)$sd[2:3199], sqrt((1 - rho^2) / (1 + rho^2)), 1e-9)
})
