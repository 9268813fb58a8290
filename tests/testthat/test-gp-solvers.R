# The contract of every solver: at equal parameters it agrees with the dense one.
expect_solver_contract <- function(
  solver,
  x,
  y,
  kernel,
  new,
  tolerance,
  control = list(),
  deriv = 0,
  differentiable = TRUE,
  ...
) {
  weights <- 1 + cos(seq_along(y))^2
  fit_with_solver <- function(solver) {
    gp_fit(x, y, kernel, ~a, 0.02, 1.5, weights, deriv, solver = solver, control = control, ...)
  }
  dense <- fit_with_solver("dense")
  slope <- replace(numeric(ncol(x)), 1, 1)
  map_instruction_sets(function() {
    fit <- fit_with_solver(solver)
    expect_identical(fit$solver, solver)
    expect_within(logLik(fit), logLik(dense), tolerance)
    expect_within(c(coef(fit), vcov(fit)), c(coef(dense), vcov(dense)), tolerance)
    expect_same_posterior(fit, dense, new, tolerance)
    if (differentiable) {
      expect_same_posterior(fit, dense, new, 10 * tolerance, deriv = slope)
    } else {
      expect_rkhs_error(predict(fit, new, deriv = slope), "derivative that does not exist")
    }
    expect_within(predict(fit, new, cov = TRUE)$cov, predict(dense, new, cov = TRUE)$cov, tolerance)
    expect_within(fitted(fit), fitted(dense), tolerance)
    expect_within(as.matrix(gp_loo(fit)), as.matrix(gp_loo(dense)), 10 * tolerance)
  })
  fit <- fit_with_solver(solver)
  add_row <- function(fit) update(fit, newdata = new[1, , drop = FALSE], newy = 2, weights = 1)
  expect_same_posterior(add_row(fit), add_row(dense), new, tolerance)
  expect_identical(predict(unserialize(serialize(fit, NULL)), new), predict(fit, new))
  expect_output(print(fit), solver)

  posterior <- predict(dense, new, cov = TRUE)
  draws <- simulate_matrix(fit, 20000, seed = 1, newdata = new)
  expect_within(rowMeans(draws), posterior$fit, 0.04, posterior$se.fit)
  expect_within(cov(t(draws)), posterior$cov, 0.05, tcrossprod(posterior$se.fit))
}

data_1d <- simulate_toy_data(70, 1)
data_1d$x[2:4] <- data_1d$x[1] + c(0, 1e-12, 1e-7)
data_1d$new <- rbind(data_1d$new, data_1d$x[c(5, 5, 1), , drop = FALSE], -0.5, 2)
data_2d <- simulate_toy_data(45)
data_2d$new <- rbind(data_2d$new, data_2d$x[3, ], c(1.4, -0.2))

test_that("the state-space solver matches the dense solver", {
  kernels <- list(
    kernel_matern(0.002, 1.5),
    kernel_matern(0.4),
    kernel_matern(1, 5.5),
    0.5 * kernel_matern(0.1, 1.5) + 2 * kernel_matern(3) + 1 * kernel_constant(),
    kernel_sobolev(4, c(-0.5, 2)),
    kernel_sobolev(8, c(-0.5, 2)),
    1 * kernel_sobolev(3, c(-1, 3)) + 0.1 * kernel_matern(0.2, 1.5)
  )
  for (kernel in kernels) {
    expect_solver_contract("state_space", data_1d$x, data_1d$y, kernel, data_1d$new, 1e-8)
  }
  for (kernel in list(kernel_matern(0.3, 0.5), kernel_sobolev(1, c(-1, 2)))) {
    expect_solver_contract(
      "state_space",
      data_1d$x,
      data_1d$y,
      kernel,
      data_1d$new,
      1e-8,
      differentiable = FALSE
    )
  }
  expect_solver_contract(
    "state_space",
    data_1d$x,
    data_1d$y,
    kernel_matern(0.4),
    data_1d$new,
    1e-8,
    deriv = rep(0:2, c(50, 15, 5)),
    method = "reml"
  )
})

test_that("the state-space solver matches the dense solver for periodic kernels", {
  kernels <- list(
    kernel_periodic(0.3, 0.7),
    1 * kernel_periodic(0.25, 1.5) * kernel_matern(0.8) + 0.3 * kernel_matern(0.1, 1.5),
    kernel_cosine(0.05) * (1 * kernel_matern(0.3, 3.5) + 2 * kernel_constant()),
    kernel_periodic(0.4, 3) * kernel_cosine(0.2) * kernel_matern(2, 1.5)
  )
  long_series <- simulate_toy_data(400, 1)
  for (kernel in kernels) {
    expect_solver_contract("state_space", long_series$x, long_series$y, kernel, data_1d$new, 1e-7)
  }
  deriv <- rep(0:2, c(50, 15, 5))
  expect_solver_contract(
    "state_space",
    data_1d$x,
    data_1d$y,
    kernels[[3]],
    data_1d$new,
    1e-6,
    deriv = deriv
  )
  rough <- kernel_periodic(0.3, 1) * kernel_matern(1, 0.5)
  expect_solver_contract(
    "state_space",
    data_1d$x,
    data_1d$y,
    rough,
    data_1d$new,
    1e-7,
    differentiable = FALSE
  )
  for (kernel in list(rough * kernel_matern(1), kernel_periodic(1, 1) * kernel_gaussian(1))) {
    expect_rkhs_error(gp_fit(data_1d$x, data_1d$y, kernel, solver = "state_space"), "or cycles")
  }
  narrow_periodic <- kernel_periodic(0.3, 0.002)
  expect_rkhs_error(
    gp_fit(data_1d$x, data_1d$y, narrow_periodic, solver = "state_space"),
    "over 1,000 states"
  )
})

test_that("the low-rank solver matches the dense solver within `tolerance`", {
  control <- list(tolerance = 1e-13)
  expect_solver_contract(
    "low_rank",
    data_1d$x,
    data_1d$y,
    kernel_gaussian(0.3),
    data_1d$new[1:10, , drop = FALSE],
    1e-7,
    control
  )
  expect_solver_contract(
    "low_rank",
    data_2d$x,
    data_2d$y,
    kernel_cauchy(c(1, 2)),
    data_2d$new,
    1e-7,
    control,
    deriv = cbind(0, rep(0:1, c(40, 5)))
  )

  toy <- simulate_toy_data(3000)
  errors <- sapply(c(1e-4, 1e-7, 1e-10), function(tolerance) {
    fit <- gp_fit(
      toy$x,
      toy$y,
      kernel_gaussian(0.3),
      ~1,
      0.01,
      1,
      solver = "low_rank",
      control = list(tolerance = tolerance)
    )
    posterior <- get_predictor(fit)$posterior
    pivots <- posterior$sites$x[posterior$solution$state$pivots + 1, ]
    features <- backsolve(
      chol(kernel_matrix(fit$kernel, pivots)),
      kernel_matrix(fit$kernel, pivots, toy$x),
      transpose = TRUE
    )
    max(1 - colSums(features^2)) / tolerance
  })
  expect_within(errors, 0.51, 0.5)
})

test_that("the low-rank variance estimate is accurate for noise-free data", {
  x <- seq(0, 1, length.out = 600)
  kernel <- kernel_gaussian(0.1)
  control <- list(tolerance = 1e-14, budget = 0)
  fit <- gp_fit(x, sin(6 * x), kernel, ~0, 0, solver = "low_rank", control = control)
  root <- chol(kernel_matrix(kernel, x) + diag(1e-10, 600))
  expect_relative(fit$variance, mean(backsolve(root, sin(6 * x), transpose = TRUE)^2), 1e-5)
})

test_that("the Vecchia solver is exact when each row conditions on all previous rows", {
  control <- list(neighbours = 45)
  expect_solver_contract(
    "vecchia",
    data_2d$x,
    data_2d$y,
    kernel_matern(c(0.3, 0.6), 1.5),
    data_2d$new,
    1e-9,
    control
  )
  kernel <- 1 * kernel_gaussian(0.5) * kernel_periodic(1, 2, dims = 1) + 1 * kernel_matern(1, 2.2)
  expect_solver_contract(
    "vecchia",
    data_2d$x,
    data_2d$y,
    kernel,
    data_2d$new,
    1e-9,
    control,
    deriv = cbind(0, rep(0:1, c(40, 5))),
    method = "reml"
  )
})

test_that("every solver finds the dense solver's estimates", {
  for (method in c("bayes", "ml", "reml", "loo")) {
    expect_same_estimates <- function(solver, data, kernel, ...) {
      fit_with_solver <- \(solver) {
        gp_fit(data$x, data$y, kernel, ~a, method = method, solver = solver, ...)
      }
      fit <- fit_with_solver(solver)
      dense <- fit_with_solver("dense")
      expect_within(
        coef(fit, "kernel"),
        coef(dense, "kernel"),
        0.02,
        sqrt(diag(vcov(dense, "kernel")))
      )
      if (method != "loo") {
        expect_relative(diag(vcov(fit, "kernel")), diag(vcov(dense, "kernel")), 0.1)
      }
    }
    expect_same_estimates(
      "state_space",
      replace(data_1d, "y", list(c(data_1d$y + sin(20 * data_1d$x) + cos(97 * 1:70) / 5))),
      kernel_matern(nu = 1.5)
    )
    seasons <- replace(data_1d, "y", list(c(exp(sin(10 * pi * data_1d$x)) + cos(97 * 1:70) / 5)))
    expect_same_estimates("state_space", seasons, kernel_periodic(0.2) * kernel_matern(1, 1.5))
    expect_same_estimates("low_rank", data_2d, kernel_gaussian())
    expect_same_estimates("vecchia", data_2d, kernel_matern(), control = list(neighbours = 44))
  }
})

test_that("the Kalman filter is accurate with zero noise, near ties and long length-scales", {
  withr::local_seed(3)
  x <- sample(c(runif(60), 0.5, 0.5 + 1e-6))
  for (kernel in list(
    kernel_matern(0.2),
    kernel_matern(300),
    kernel_matern(1e4, 1.5),
    kernel_sobolev(4, 0:1)
  )) {
    fit_with_solver <- \(solver) gp_fit(x, sin(3 * x), kernel, noise_var = 0, solver = solver)
    fit <- fit_with_solver("state_space")
    precise <- fit_with_solver("precise")
    new <- c(0.013, 0.4999, 0.77)
    expect_within(predict(fit, c(x, new)), predict(precise, c(x, new)), 1e-10)
    expect_relative(
      predict(fit, new, se.fit = TRUE)$se.fit,
      predict(precise, new, se.fit = TRUE)$se.fit,
      1e-3
    )
    expect_within(logLik(fit), logLik(precise), 0.05)
    expect_within(simulate(fit, seed = 1)$sim_1, sin(3 * x), 1e-9)
  }
})

test_that("automatic solver selection prefers exact solvers and is accurate on large data", {
  withr::local_seed(1)
  x <- matrix(runif(24000), ncol = 2)
  f <- \(x) sin(6 * x[, 1]) * cos(3 * x[, ncol(x)])
  expect_accurate_fit <- function(x, kernel, solver, noise = 0.2, error = 0.03, ...) {
    fit <- gp_fit(x, f(x) + rnorm(nrow(x), 0, noise), kernel, ...)
    expect_identical(list(fit$solver, fit$converged), list(solver, TRUE))
    expect_lt(
      sqrt(mean(
        (predict(fit, x[1:500, , drop = FALSE] * 0.99) - f(x[1:500, , drop = FALSE] * 0.99))^2
      )),
      error
    )
    if (noise > 0) expect_relative(sigma(fit), noise, 0.03)
  }
  expect_accurate_fit(x[, 1, drop = FALSE], kernel_matern(), "state_space")
  expect_accurate_fit(x[, 1, drop = FALSE], kernel_matern(), "state_space", 0, 1e-8)
  expect_accurate_fit(cbind(x[1:2500, 1]), kernel_gaussian(), "precise", 0, 1e-14, noise_var = 0)
  expect_accurate_fit(x, kernel_gaussian(), "low_rank")
  expect_accurate_fit(x, kernel_matern(), "vecchia")
  expect_identical(gp_fit(x, x[, 1], kernel_gaussian(0.01), ~1, 0.1, 1)$solver, "vecchia")
  expect_rkhs_error(gp_fit(x, x[, 1], solver = "state_space"), "one numeric input.*\"dense\"")
  expect_rkhs_error(
    gp_fit(x, x[, 1], kernel_custom(tcrossprod), solver = "vecchia"),
    "\"low_rank\""
  )
})

test_that("a large prediction is distributed over single-threaded workers", {
  skip_if_not_installed("future")
  skip_on_cran()
  fit <- gp_fit(data_2d$x, data_2d$y, kernel_matern(1), ~a, 0.01, 1, solver = "vecchia")
  new <- data_2d$new[rep(1:9, 15000), ]
  expected <- predict(fit, data_2d$new, se.fit = TRUE)
  withr::local_envvar(OPENBLAS_NUM_THREADS = 1)
  previous_plan <- future::plan(future::multisession, workers = 2)
  withr::defer(future::plan(previous_plan))
  get_worker_state <- \() {
    future::value(future::future(c(isNamespaceLoaded("rkhs"), future::availableCores())))
  }
  expect_equal(get_worker_state(), c(0, 1), ignore_attr = TRUE)
  predicted <- predict(fit, new, se.fit = TRUE)
  expect_equal(get_worker_state(), c(1, 1), ignore_attr = TRUE)
  expect_equal(unname(predicted$se.fit), rep(unname(expected$se.fit), 15000))
  worker_fit <- future::value(future::future(
    update(fit, newdata = data_2d$new[1, ], newy = 0),
    packages = "rkhs"
  ))
  expect_identical(nobs(worker_fit), 46L)
})
