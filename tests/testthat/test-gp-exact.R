grid <- seq(0, 1, length.out = 201)

test_that("posteriors match the reference table", {
  ref <- read_reference("gp_posterior")
  solvers <- lapply(split(ref, ref[c("kernel", "f", "n")], drop = TRUE), function(case) {
    x <- (0:(case$n[1] - 1)) / (case$n[1] - 1)
    fit <- gp_fit(x, eval(str2lang(case$f[1])), eval(str2lang(case$kernel[1])), ~0, noise_var = 0)
    predicted <- predict(fit, case$x, se.fit = TRUE)
    expect_within(predicted$fit, case$mean, 1e-10)
    expect_relative(predicted$se.fit, case$sd, 1e-5)
    expect_relative(fit$variance, case$variance[1], 1e-5)
    expect_within(logLik(fit), case$loglik[1], 1e-4)
    fit$solver
  })
  expect_setequal(unlist(solvers), c("dense", "precise"))
})

test_that("smooth functions are interpolated to rounding error, inside their bands", {
  cases <- list(
    list(\(x) sin(7 * x) + x, kernel_gaussian(), 100),
    list(\(x) x^2, kernel_gaussian(), 40),
    list(\(x) exp(x) * cos(3 * x), kernel_gaussian(0.4), 30),
    list(\(x) 1 / (2 + x), kernel_cauchy(0.5), 300),
    list(\(x) sin(7 * x) + x, kernel_cauchy(), 120),
    list(\(x) cos(9 * x), kernel_beta(1, 0.05), 60)
  )
  for (case in cases) {
    x <- seq(0, 1, length.out = case[[3]])
    fit <- gp_fit(x, case[[1]](x), case[[2]], noise_var = 0)
    predicted <- predict(fit, grid, se.fit = TRUE)
    error <- abs(predicted$fit - case[[1]](grid))
    expect_lt(max(error), 1e-12)
    expect_lt(max(error - 3 * predicted$se.fit), 1e-15)
  }
  expect_output(print(fit), "precise \\(exact, in 191 bits")
})

test_that("extended precision supports several inputs, trends, sums and derivatives", {
  f <- \(x) sin(x[, 1] + 2 * x[, 2]) + 3 * x[, 1]
  x <- as.matrix(expand.grid(a = 0:13 / 13, b = 0:13 / 13))
  new <- simulate_toy_data()$new
  fit <- gp_fit(x, f(x), kernel_gaussian(c(1.5, 1)) + 0.1 * kernel_constant(), ~a, noise_var = 0)
  expect_within(predict(fit, new), f(new), 1e-13)
  expect_within(predict(fit, new, deriv = c(0, 1)), 2 * cos(new[, 1] + 2 * new[, 2]), 1e-11)
  x <- 0:14 / 14
  fit <- gp_fit(
    c(x, x),
    c(sin(5 * x), 5 * cos(5 * x)),
    kernel_gaussian(0.7),
    noise_var = 0,
    deriv = rep(0:1, each = 15)
  )
  expect_within(predict(fit, grid), sin(5 * grid), 1e-13)
})

test_that("leave-one-out is correct where double precision is insufficient", {
  x <- 0:13 / 13
  fit_rows <- function(rows) {
    gp_fit(x[rows], exp(x[rows]), kernel_gaussian(0.6), noise_var = 0, variance = 3)
  }
  refitted <- sapply(1:14, \(i) unlist(predict(fit_rows(-i), x[i], se.fit = TRUE)[1:2]))
  loo <- gp_loo(fit_rows(1:14))
  expect_within(loo$mean, refitted[1, ], 1e-14)
  expect_relative(loo$sd, refitted[2, ], 1e-6)
})

test_that("the error for rounded or shifted data is proportional to their rounding error", {
  f <- \(x) sin(7 * x) + x
  x <- seq(0, 1, length.out = 60)
  error <- function(y, ...) {
    max(abs(predict(gp_fit(x, y, ..., noise_var = 0), grid) - f(grid) - round(y[1])))
  }
  for (kernel in list(kernel_gaussian(), kernel_gaussian(0.3), kernel_cauchy())) {
    expect_lt(error(signif(f(x), 6), kernel), 1e-5)
    expect_lt(error(round(f(x), 11), kernel), 1e-10)
    expect_lt(error(f(x) + 1e6, kernel), 2e-9)
  }
  expect_lt(error(round(f(x), 4), kernel_gaussian(), solver = "dense"), 2e-4)
  expect_output(
    print(gp_fit(x, signif(f(x), 6), kernel_gaussian(0.3), noise_var = 0)),
    "look\\s+rounded"
  )
})

test_that("when `budget` is exceeded, the minimum jitter is added, recorded and printed", {
  x <- seq(0, 1, length.out = 100)
  fit <- gp_fit(x, sin(7 * x), kernel_gaussian(0.3), noise_var = 0, control = list(budget = 0))
  predicted <- predict(fit, grid, se.fit = TRUE)
  expect_identical(fit$solver, "dense")
  expect_within(fit$noise_floor / fit$variance, 1e-13, 1e-13)
  expect_true(all(abs(predicted$fit - sin(7 * grid)) < pmin(1e-6, 3 * predicted$se.fit)))
  expect_output(print(fit), "jitter")
  expect_identical(gp_fit(x, sin(7 * x), kernel_gaussian())$solver, "dense")
})

test_that("finite-rank kernels interpolate data in their span and reject other data", {
  x <- seq(0, 9, length.out = 25)
  fit <- gp_fit(x, 2 + cos(x / 2 + 1), kernel_cosine(2) + kernel_constant(), ~0, noise_var = 0)
  expect_within(predict(fit, 30), 2 + cos(16), 1e-14)
  expect_within(
    predict(gp_fit(x, cos(x / 0.7), kernel_cosine(), noise_var = 0), 4),
    cos(4 / 0.7),
    1e-5
  )
  expect_equal(predict(gp_fit(x, x^0, kernel_constant(), ~0, noise_var = 0), 30), 1)
  expect_rkhs_error(
    gp_fit(x, x, kernel_cosine(2), noise_var = 0),
    "cannot interpolate.*finite rank"
  )
  expect_rkhs_error(gp_fit(x, x, kernel_constant(), noise_var = 0), "cannot interpolate")
  expect_warning(
    gp_fit(0:99, abs(0:99 - 50), kernel_gaussian(100), noise_var = 0),
    "cannot interpolate"
  )
})

test_that("noise-free fits interpolate the data, including nearly coincident points", {
  x <- c(0:6, 3 + 1e-11, 3 + 1e-13)
  for (kernel in list(kernel_matern(), kernel_gaussian(), kernel_matern(3, 0.5))) {
    fit <- gp_fit(x, sin(x / 2), kernel, noise_var = 0)
    predicted <- predict(fit, x, se.fit = TRUE)
    expect_within(predicted$fit, sin(x / 2), 1e-12)
    expect_within(predicted$se.fit, 0, 1e-6)
    expect_within(as.matrix(simulate(fit, 2, seed = 1)), cbind(sin(x / 2), sin(x / 2)), 1e-6)
    expect_within(predict(fit, 2.5), sin(1.25), 0.05)
  }
})
