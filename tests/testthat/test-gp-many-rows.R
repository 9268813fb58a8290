# Compares the approximate solvers with the dense solver at sizes where they are inexact.

sample_unit_cube <- function(n, d = 2) matrix(runif(n * d), n)
evaluate_smooth_surface <- function(x) sin(6 * x[, 1]) + cos(5 * x[, 2])
evaluate_oscillatory_surface <- function(x) sin(40 * x[, 1] * x[, 2]) + abs(x[, 1] - 0.4)
compute_rms <- function(x) sqrt(mean(x^2))

fit_approximate_and_dense <- function(x, y, kernel, noise_var, solver = "vecchia", ...) {
  lapply(c(approximate = solver, exact = "dense"), function(solver) {
    gp_fit(x, y, kernel, noise_var = noise_var, variance = 1, solver = solver, ...)
  })
}

# Returns the RMS error of the posterior means, in units of the posterior sd.
expect_close_to_dense <- function(fits, new, error = 0.1) {
  approximate <- predict(fits$approximate, new, se.fit = TRUE)
  exact <- predict(fits$exact, new, se.fit = TRUE)
  measured <- compute_rms((approximate$fit - exact$fit) / exact$se.fit)
  expect_lt(measured, error)
  expect_within(approximate$se.fit, exact$se.fit, error, exact$se.fit)
  expect_within(logLik(fits$approximate), logLik(fits$exact), 50 * error)
  expect_relative(vcov(fits$approximate), vcov(fits$exact), error)
  invisible(measured)
}

test_that("Vecchia matches the dense solver at any noise level and estimates its error", {
  withr::local_seed(1)
  x <- sample_unit_cube(1800)
  new <- sample_unit_cube(200)
  for (noise in c(2, 0.3, 0.01)) {
    y <- evaluate_oscillatory_surface(x) + rnorm(1800, 0, noise)
    fits <- fit_approximate_and_dense(x, y, kernel_matern(c(0.1, 0.15), 1.5), noise^2)
    measured <- expect_close_to_dense(fits, new)
    expect_gt(measured, 1e-5)
    expect_within(log(get_predictor(fits$approximate)$posterior$error / measured), log(3), log(6))
    expect_output(print(fits$approximate), "error\\s+about\\s+0")
  }
})

test_that("Vecchia is accurate for clusters, grids, sums, periods, factors and per-row noise", {
  withr::local_seed(2)
  n <- 1200
  add_noise <- \(values) values + rnorm(n, 0, 0.5)
  stations <- sample_unit_cube(60)[sample(60, n, TRUE), ] + rnorm(2 * n, 0, 1e-6)
  expect_close_to_dense(
    fit_approximate_and_dense(
      stations,
      add_noise(evaluate_smooth_surface(stations)),
      kernel_matern(0.5),
      0.25
    ),
    sample_unit_cube(100)
  )
  grid <- as.matrix(expand.grid(x1 = 1:40 / 40, x2 = 1:30 / 30))
  expect_close_to_dense(
    fit_approximate_and_dense(
      grid,
      add_noise(evaluate_smooth_surface(grid)),
      kernel_matern(0.2, 0.5),
      0.25
    ),
    sample_unit_cube(100)
  )

  x <- sample_unit_cube(n, 3)
  y <- add_noise(evaluate_smooth_surface(x))
  additive <- Reduce(`+`, lapply(1:3, \(j) 0.3 * kernel_matern(0.3, dims = j)))
  seasonal <- kernel_periodic(0.2, 1, dims = 1) * kernel_matern(c(2, 1, 3))
  two_scales <- 0.9 * kernel_gaussian(0.5) + 0.1 * kernel_matern(0.05, 0.5)
  for (kernel in list(additive, seasonal, two_scales)) {
    expect_close_to_dense(fit_approximate_and_dense(x, y, kernel, 0.25), sample_unit_cube(100, 3))
  }
  expect_close_to_dense(
    fit_approximate_and_dense(x, y, kernel_matern(0.5), exp(rnorm(n, -2, 2))),
    sample_unit_cube(100, 3)
  )

  simulate_grouped_inputs <- \(n) data.frame(t = runif(n), g = factor(sample(100, n, TRUE), 1:100))
  kernel <- 1 * kernel_matern(0.3, dims = "t") + 0.2 * kernel_gaussian(0.01, dims = "g")
  expect_close_to_dense(
    fit_approximate_and_dense(simulate_grouped_inputs(n), y, kernel, 0.25),
    simulate_grouped_inputs(100)
  )
})

test_that("the low-rank solver matches the dense solver at high noise, for sums and periods", {
  withr::local_seed(3)
  x <- sample_unit_cube(1500)
  kernel <- 1 * kernel_periodic(0.3, 2, dims = 1) + 1 * kernel_gaussian(0.4)
  fits <- fit_approximate_and_dense(
    x,
    evaluate_smooth_surface(x) + rnorm(1500, 0, 2),
    kernel,
    4,
    "low_rank",
    control = list(tolerance = 1e-4)
  )
  expect_gt(expect_close_to_dense(fits, sample_unit_cube(100), 0.02), 1e-6)
})

test_that("means, derivatives, covariances, draws and leave-one-out are mutually consistent", {
  withr::local_seed(4)
  x <- sample_unit_cube(1200)
  y <- evaluate_oscillatory_surface(x) + rnorm(1200, 0, 0.5)
  fits <- fit_approximate_and_dense(x, y, kernel_matern(0.15), 0.25)
  fit <- fits$approximate
  at_training <- predict(fit, x, se.fit = TRUE)
  loo <- gp_loo(fit)
  expect_within(fitted(fit), at_training$fit, 1e-9)
  expect_relative(loo$sd^2, 0.25^2 / (0.25 - at_training$se.fit^2), 0.01)
  expect_within(loo$residual, gp_loo(fits$exact)$residual, 0.05)

  # A discontinuity of 0.01 sd would give a slope of 25; the mean's slopes are below 40.
  path <- cbind(seq(0.4, 0.65, length.out = 5001), 0.37)
  slopes <- diff(predict(fit, path)) * 20000
  midpoints <- path[-1, ] - rep(c(1 / 40000, 0), each = 5000)
  slope_sds <- predict(fit, midpoints[seq(10, 5000, 20), ], c(1, 0), se.fit = TRUE)$se.fit
  expect_within(slopes, predict(fit, midpoints, c(1, 0)), 0.25, rep(slope_sds, each = 20))

  new <- 1.2 * sample_unit_cube(400) - 0.1
  joint <- predict(fit, new, cov = TRUE)
  expect_within(cov2cor(joint$cov), cov2cor(predict(fits$exact, new, cov = TRUE)$cov), 0.15)
  draws <- simulate_matrix(fit, 2000, seed = 1, newdata = new)[1:100, ]
  sds <- joint$se.fit[1:100]
  expect_within(rowMeans(draws), joint$fit[1:100], 0.1, sds)
  expect_within(cov(t(draws)), joint$cov[1:100, 1:100], 0.13, tcrossprod(sds))
})

test_that("noise-free data are interpolated on every instruction set and thread count", {
  withr::local_seed(5)
  x <- sample_unit_cube(1200)
  fit_vecchia <- \() {
    gp_fit(x, evaluate_smooth_surface(x), kernel_matern(0.3), ~1, 0, 1, solver = "vecchia")
  }
  new <- sample_unit_cube(50)
  fit <- fit_vecchia()
  expected <- predict(fit, new, se.fit = TRUE)
  expect_within(expected$fit, evaluate_smooth_surface(new), 1e-3)
  expect_within(predict(fit, x), evaluate_smooth_surface(x), 1e-8)
  # A knot at a noise-free row amplifies rounding error by 1/jitter, to a few 1e-3 sd.
  expect_same <- \() {
    expect_within(predict(fit_vecchia(), new), expected$fit, 0.005, expected$se.fit)
  }
  map_instruction_sets(expect_same)
  withr::with_options(list(rkhs.threads = 2), expect_same())
})

test_that("estimates and standard errors match the dense solver", {
  withr::local_seed(6)
  for (n in c(500, 1050)) {
    x <- sample_unit_cube(n)
    y <- evaluate_smooth_surface(x) + rnorm(n)
    approximate <- gp_fit(x, y, kernel_matern(), solver = "vecchia")
    exact <- gp_fit(x, y, kernel_matern(), solver = "dense")
    exact$predictors[[1]]$estimate$information <- NULL # forces the full Hessian
    errors <- \(fit) sqrt(c(diag(vcov(fit)), diag(vcov(fit, "kernel"))))
    expect_within(
      c(coef(approximate), coef(approximate, "kernel")),
      c(coef(exact), coef(exact, "kernel")),
      0.2,
      errors(exact)
    )
    expect_relative(errors(approximate), errors(exact), 0.2)
  }
})

test_that("the error decreases with row count beyond the dense solver's size limit", {
  skip_on_cran()
  withr::local_seed(7)
  x <- sample_unit_cube(6e4)
  y <- evaluate_smooth_surface(x) + rnorm(6e4, 0, 0.2)
  new <- sample_unit_cube(500)
  fits <- lapply(c(5000, 5001, 6e4), \(n) gp_fit(x[1:n, ], y[1:n], kernel_matern()))
  errors <- sapply(fits, \(fit) compute_rms(predict(fit, new) - evaluate_smooth_surface(new)))
  expect_identical(sapply(fits, `[[`, "solver"), c("dense", "vecchia", "vecchia"))
  expect_relative(errors[2], errors[1], 0.03)
  expect_lt(errors[3], 0.008)
  check <- summary(fits[[3]])$check
  expect_match(check$messages[1], "of 2,000 rows")
  expect_within(check$coverage, 0.95, 0.015)
})

test_that("subsampled leave-one-out matches the full computation", {
  withr::local_seed(8)
  x <- round(runif(3e4), 5)
  fit <- gp_fit(x, sin(9 * x) + rnorm(3e4), weights = rexp(3e4))
  sampled <- predict_leave_one_out(fit, sampled = TRUE)
  sampled_index <- which(!is.na(sampled[, "sd"]))
  expect_within(length(sampled_index), 2300, 300)
  expect_within(sampled[sampled_index, ], predict_leave_one_out(fit)[sampled_index, ], 1e-7)
})

test_that("update() switches to an approximate solver as rows are added, and keeps it", {
  withr::local_seed(9)
  x <- sample_unit_cube(12101)
  y <- evaluate_smooth_surface(x) + rnorm(12101, 0, 0.5)
  add_rows <- \(fit, rows) update(fit, newdata = x[rows, , drop = FALSE], newy = y[rows])
  small <- gp_fit(x[1:100, ], y[1:100], kernel_matern())
  large <- add_rows(small, 101:12101)
  expect_identical(
    large[c("solver", "kernel", "noise_var")],
    c(solver = "vecchia", small[c("kernel", "noise_var")])
  )
  expect_within(predict(large, x[1:50, ]), evaluate_smooth_surface(x[1:50, ]), 0.15)
  expect_identical(
    add_rows(gp_fit(x[1:6000, ], y[1:6000], kernel_matern()), 6001)$solver,
    "vecchia"
  )
  withr::local_options(rkhs.memory = 1e9)
  expect_rkhs_error(add_rows(update(small, solver = "dense"), 101:12101), "dense solver on 12,101")
})

test_that("draws at many points have the posterior's covariance on every solver", {
  withr::local_seed(10)
  x <- sample_unit_cube(200)
  y <- evaluate_smooth_surface(x) + rnorm(200, 0, 0.3)
  custom <- kernel_custom(\(a, b) {
    exp(-sqrt(outer(a[, 1], b[, 1], "-")^2 + outer(a[, 2], b[, 2], "-")^2))
  })
  additive <- 1 * kernel_matern(0.2, dims = 1) + 1 * kernel_matern(0.2, dims = 2)
  fits <- list(
    gp_fit(x, y, kernel_matern(0.2, 0.5), ~1, 0.1, 1),
    gp_fit(x, y, additive, ~1, 0.1, 1),
    gp_fit(x, y, custom, ~1, 0.1, 1),
    gp_fit(x, y, kernel_gaussian(0.15), ~1, 0.1, 1, solver = "low_rank"),
    gp_fit(
      x[, 1],
      y,
      kernel_periodic(0.1, 1) * kernel_matern(0.5, 1.5),
      ~1,
      0.1,
      1,
      solver = "state_space"
    ),
    gp_fit(x[1:25, 1], sin(x[1:25, 1]), kernel_gaussian(0.3), noise_var = 0)
  )
  for (fit in fits) {
    # Draws at more than 1,500 points are generated in blocks.
    new <- 1.4 * sample_unit_cube(3000, ncol(fit$data$x)) - 0.2
    joint <- predict(fit, new[1:150, , drop = FALSE], cov = TRUE)
    draws <- simulate_matrix(fit, 1500, seed = 1, newdata = new)[1:150, ]
    # Double precision cannot represent a covariance with a much wider range of sds.
    is_resolved <- joint$se.fit > 1e-4 * max(joint$se.fit)
    expect_within(
      cov(t(draws[is_resolved, ])),
      joint$cov[is_resolved, is_resolved],
      0.16,
      tcrossprod(joint$se.fit[is_resolved])
    )
  }
})

test_that("blocked draws keep the correlation of every point with its nearest neighbour", {
  withr::local_seed(10)
  for (input_count in 2:3) {
    x <- sample_unit_cube(200, input_count)
    fit <- gp_fit(x, sin(5 * x[, 1]), kernel_matern(0.2, 0.5), ~1, 0.1, 1)
    new <- 1.4 * sample_unit_cube(1600, input_count) - 0.2
    expected <- cov2cor(predict(fit, new, cov = TRUE)$cov) - diag(1600)
    nearest <- max.col(expected, "first")
    draws <- simulate_matrix(fit, 1000, seed = 1, newdata = new)
    draws <- draws - rowMeans(draws)
    draws <- draws / sqrt(rowSums(draws^2))
    # A sample correlation has a standard error of at most 0.032.
    expect_within(rowSums(draws * draws[nearest, ]), expected[cbind(1:1600, nearest)], 0.13, 1)
  }
})

test_that("draws are accurate for a rough product kernel, which has a weak screening effect", {
  withr::local_seed(10)
  x <- sample_unit_cube(200)
  fit <- gp_fit(x, evaluate_smooth_surface(x), kernel_matern(1, 0.5, product = TRUE), ~1, 0.1, 1)
  new <- sample_unit_cube(1800)
  joint <- predict(fit, new[1:150, ], cov = TRUE)
  draws <- simulate_matrix(fit, 4000, seed = 1, newdata = new)[1:150, ]
  expect_relative(apply(draws, 1, sd), joint$se.fit, 0.07)
  expect_lt(sd(cor(t(draws)) - cov2cor(joint$cov)), 1.2 / sqrt(4000))
})

test_that("draws on a fine grid match the derivative's posterior sd, under a memory limit", {
  withr::local_seed(11)
  x <- runif(100)
  fit <- gp_fit(x, sin(6 * x) + rnorm(100), kernel_matern(0.2), ~1, 1, 1)
  withr::local_options(rkhs.memory = 1e8)
  draws <- simulate_matrix(fit, 300, seed = 1, newdata = 0:6000 / 6000)
  slope <- predict(fit, (1:6000 - 0.5) / 6000, deriv = 1, se.fit = TRUE)
  expect_relative(apply(diff(draws) * 6000, 1, sd), slope$se.fit, 0.25)
})

test_that("the low-rank solver rejects a rough kernel after its first pivots", {
  withr::local_seed(12)
  x <- sample_unit_cube(2e4)
  expect_rkhs_error(
    gp_fit(
      x,
      evaluate_oscillatory_surface(x),
      kernel_matern(0.1, 0.5),
      ~1,
      0.1,
      1,
      solver = "low_rank"
    ),
    "rank is above 4,000"
  )
})

test_that("a site subsample has no duplicates", {
  for (n in c(8000, 8001, 12000, 15999)) {
    expect_false(is.unsorted(c(0, select_stratified_indices(n, 8000), n + 1), strictly = TRUE))
  }
})
