# For each shape: the constrained derivative order and its sign.
shape_definitions <- cbind(
  nonnegative = c(0, 1),
  increasing = c(1, 1),
  decreasing = c(1, -1),
  convex = c(2, 1),
  concave = c(2, -1)
)

# Bounds the maximum violation of each shape, in units of sd(y)/range^k. It also checks finite
# differences of the predictions, so that clamping in predict() cannot mask a violation.
expect_shape <- function(fit, x, y, shape) {
  grid <- seq(min(x), max(x), length.out = 20001)
  for (name in shape) {
    constraint <- shape_definitions[, name]
    unclamped <- fit
    unclamped$predictors[[1]]$settings$shape <- NULL
    raw <- predict(unclamped, grid, deriv = constraint[1])
    expect_gte(min(constraint[2] * raw) * diff(range(x))^constraint[1] / sd(y), -1e-8)
    values <- predict(fit, grid[seq(1, 20001, by = 100)])
    if (constraint[1] > 0) {
      values <- diff(values, differences = constraint[1]) * 200^constraint[1]
    }
    expect_gte(min(constraint[2] * values) / sd(y), -1e-8)
  }
  expect_true(fit$converged)
}

# Suppresses the warning for data that contradict `shape`.
fit_sobolev_quietly <- function(...) suppressWarnings(sobolev_fit(...), classes = "rkhs_warning")

test_that("small fits agree with a dense quadratic programme on representers", {
  skip_if_not_installed("quadprog")
  x <- c(0, 0.13, 0.3, 0.42, 0.55, 0.8, 0.9, 1)
  y <- c(0.3, -0.2, -0.4, 0.1, 1, 0.8, 1.6, 1.4)
  noise_cov <- 0.4^abs(outer(1:8, 1:8, "-"))
  cases <- list(
    list(1, "nonnegative"),
    list(2, "increasing"),
    list(3, c("convex", "increasing")),
    list(3, "concave", noise_cov)
  )
  for (case in cases) {
    kernel <- kernel_sobolev(case[[1]], 0:1)
    constraints <- shape_definitions[, case[[2]], drop = FALSE]
    sigma <- if (length(case) > 2) case[[3]] else diag(8)
    # The dual: the values at x, and each constrained derivative on a grid, are functionals.
    sets <- c(
      list(list(x, 0, 1)),
      lapply(seq_len(ncol(constraints)), \(j) {
        list(0:400 / 400, constraints[1, j], constraints[2, j])
      })
    )
    gram <- do.call(
      rbind,
      lapply(sets, \(a) {
        do.call(
          cbind,
          lapply(sets, \(b) a[[3]] * b[[3]] * kernel_matrix(kernel, a[[1]], b[[1]], a[[2]], b[[2]]))
        )
      })
    )
    size <- nrow(gram)
    hessian <- gram + diag(1e-11, size)
    hessian[1:8, 1:8] <- hessian[1:8, 1:8] + 8 * 1e-4 * sigma
    weights <- quadprog::solve.QP(hessian, c(y, numeric(size - 8)), diag(size)[, -(1:8)])$solution

    fit <- fit_sobolev_quietly(
      x,
      y,
      case[[1]],
      1e-4,
      shape = case[[2]],
      trend = ~0,
      noise_cov = if (length(case) > 2) sigma
    )
    expect_within(fitted(fit), drop(gram[1:8, ] %*% weights), 1e-4)
    expect_relative(fit$norm2, sum(weights * gram %*% weights), 2e-3)
    expect_shape(fit, x, y, case[[2]])
  }
})

test_that("shapes hold everywhere, for random data, orders and smoothing", {
  withr::local_seed(1)
  shapes <- list(
    "increasing",
    "decreasing",
    "nonnegative",
    "convex",
    c("concave", "increasing"),
    c("convex", "decreasing", "nonnegative")
  )
  for (trial in 1:24) {
    shape <- shapes[[1 + trial %% 6]]
    n <- sample(c(6, 30, 400), 1)
    x <- 10^runif(1, -3, 3) * runif(n)^sample(c(1, 3), 1)
    y <- 10^runif(1, -3, 3) *
      (pmax(x / max(x) - 0.5, 0) +
        0.2 * sin(9 * x / max(x)) +
        rnorm(n, 0, sample(c(0, 0.01, 0.3), 1)))
    order <- sample(max(shape_definitions[1, shape] + 1):6, 1)
    fit <- fit_sobolev_quietly(
      x,
      y,
      order,
      if (trial %% 4 == 0) 10^runif(1, -14, 0),
      shape = shape,
      trend = list(~1, ~0, ~x)[[1 + trial %% 5 %% 3]]
    )
    expect_shape(fit, x, y, shape)
  }
})

test_that("fits handle constant segments, and intervals respect the constraint", {
  steps <- c(0, 0, 0, 1, 1, 1)
  expect_shape(sobolev_fit(1:6, steps, shape = "increasing"), 1:6, steps, "increasing")
  withr::local_seed(2)
  x <- runif(5000)
  y <- pmax(x - 0.6, 0)^2 * 6 + rnorm(5000, 0, 0.1)
  fit <- sobolev_fit(x, y, shape = "increasing")
  expect_shape(fit, x, y, "increasing")
  slope <- predict(fit, 1:9 / 10, deriv = 1, interval = "confidence")
  expect_within(min(slope), 5e-5, 5e-5)
  expect_true(all(
    slope[, "lwr"] <= 12 * pmax(1:9 / 10 - 0.6, 0) + 0.3 & slope[, "upr"] > slope[, "fit"]
  ))
  expect_equal(fitted(fit), predict(fit, x))
  expect_within(fitted(sobolev_fit(x, y + 1e6, shape = "increasing")) - 1e6, fitted(fit), 1e-6)
  expect_within(fitted(fit_sobolev_quietly(x, -x, shape = "increasing")), mean(-x), 1e-6)
})

test_that("an inactive shape constraint does not change the fit", {
  unconstrained <- sobolev_fit(dist ~ speed, cars)
  expect_identical(fitted(update(unconstrained, shape = "increasing")), fitted(unconstrained))
})

test_that("draws satisfy the shape, also in extrapolation, and monotone fits have monotone bands", {
  withr::local_seed(3)
  x <- rlnorm(60)
  y <- pmax(1 - x, 0) + rnorm(60, 0, 0.1)
  grid <- seq(-3, 2 * max(x), length.out = 500)
  shapes <- list("nonnegative", "decreasing", "convex", c("convex", "decreasing", "nonnegative"))
  for (shape in shapes) {
    fit <- sobolev_fit(x, y, shape = shape)
    band <- predict(fit, grid, interval = "confidence", se.fit = TRUE)
    draws <- map_instruction_sets(\() as.matrix(simulate(fit, 41, 1, grid)))
    expect_within(draws[[1]], draws[[length(draws)]], 0.01, band$se.fit + 1e-4)
    for (name in shape) {
      constraint <- shape_definitions[, name]
      curves <- cbind(draws[[1]], band$fit[, if (name == "convex") 1 else 1:3])
      expect_gte(
        min(constraint[2] * if (constraint[1] > 0) diff(curves, 1, constraint[1]) else curves),
        -1e-9
      )
    }
    expect_true(all(diff(band$se.fit[grid < 0]) < 0))
  }
  initial_seed <- .Random.seed
  expect_identical(predict(fit, grid, interval = "confidence"), band$fit)
  expect_identical(.Random.seed, initial_seed)
  repeated_band <- predict(fit, rep(grid, 20), interval = "confidence")
  expect_within(repeated_band[1:500, ], band$fit, 0.01, band$se.fit + 1e-3)
  widths <- sapply(c(0.5, 0.95, 0.999), \(level) {
    diff(predict(fit, 0.5, interval = "c", level = level)[2:3])
  })
  expect_true(all(diff(widths) > 0))
})

test_that("bands cover constant segments, and the shape test controls its type I error", {
  withr::local_seed(4)
  runs <- replicate(40, {
    x <- rlnorm(80)
    fit <- fit_sobolev_quietly(x, pmin(x, 1) + rnorm(80, 0, 0.1), shape = "increasing")
    band <- predict(fit, interval = "confidence")
    c(mean(band[, 2] <= pmin(x, 1) & pmin(x, 1) <= band[, 3]), fit$shape_test$p.value < 0.05)
  })
  expect_gt(mean(runs[1, ]), 0.9)
  expect_lte(mean(runs[2, ]), 0.1)
})

test_that("fits are accurate with one outlying input and with log-spaced inputs", {
  withr::local_seed(5)
  error <- \(values, truth) sqrt(mean((values - truth)^2))
  runs <- replicate(40, {
    x <- c(runif(99), 100)
    y <- pmin(x, 1) + rnorm(100, 0, 0.02)
    doses <- rep(c(0, 0.1, 1, 10, 100), each = 5)
    response <- doses / (1 + doses) + rnorm(25, 0, 0.05)
    c(
      error(fitted(sobolev_fit(x, y, shape = "increasing")), pmin(x, 1)),
      error(fitted(sobolev_fit(doses, response, shape = "increasing")), doses / (1 + doses)),
      error(isoreg(doses, response)$yf, doses / (1 + doses))
    )
  })
  expect_lt(mean(runs[1, ]), 0.008)
  expect_lt(mean(runs[2, ]), 1.1 * mean(runs[3, ]))
})

test_that("a rejected shape warns and reports the constrained noise variance and likelihood", {
  expect_warning(
    fit <- sobolev_fit(dist ~ speed, cars, shape = "decreasing"),
    "contradict the `shape`, decreasing"
  )
  constant <- lm(dist ~ 1, cars)
  expect_within(c(sigma(fit), fit$edf), c(sigma(constant), 1), 1e-3)
  expect_within(logLik(fit), logLik(constant, REML = TRUE), 1e-3)
  expect_relative(gp_loo(fit)$mean, cars$dist - rstandard(constant, type = "predictive"), 1e-4)
  expect_lt(fit$shape_test$p.value, 1e-6)
  expect_output(print(fit), "decreasing \\(p-value")
})

test_that("leave-one-out matches refitting without each row", {
  withr::local_seed(6)
  x <- round(runif(25), 1)
  y <- pmax(x - 0.5, 0) + rnorm(25, 0, 0.1)
  weights <- runif(25, 0.5, 2)
  fit_rows <- function(rows, ...) {
    fit_sobolev_quietly(
      x[rows],
      y[rows],
      2,
      1e-3 / length(x[rows]),
      shape = "increasing",
      domain = 0:1,
      ...
    )
  }
  refitted <- sapply(1:25, \(i) predict(fit_rows(-i, weights = weights[-i]), x[i]))
  expect_within(gp_loo(fit_rows(1:25, weights = weights))$mean, refitted, 2e-3)
  # With correlated noise, leave-one-out is approximated from leverages.
  by_covariance <- gp_loo(fit_rows(1:25, noise_cov = diag(1 / weights)))
  expect_lt(mean(abs(by_covariance$mean - refitted)), 0.02)
})

test_that("shape constraints support covariates and an offset", {
  withr::local_seed(7)
  data <- data.frame(x = runif(300), z = rnorm(300), g = gl(3, 100), known = rnorm(300))
  data$y <- with(data, pmax(x - 0.5, 0) + 2 * z + c(0, -3, 1)[g] + known + rnorm(300, 0, 0.05))
  fit <- sobolev_fit(y ~ x + offset(known), data, trend = ~ z + g, shape = "increasing")
  expect_within(coef(fit)[-1], c(2, -3, 1), 0.02)
  # Given the covariate coefficients, the curve equals the fit to the partial residuals.
  partial_residuals <- data$y -
    data$known -
    drop(model.matrix(~ z + g, data)[, -1] %*% coef(fit)[-1])
  curve_fit <- sobolev_fit(
    data$x,
    partial_residuals,
    fit$kernel$order,
    fit$chi,
    shape = "increasing"
  )
  expect_within(residuals(fit), residuals(curve_fit), 1e-4)
  new <- data.frame(x = -10:110 / 100, z = 1, g = "2", known = 5)
  expect_within(predict(fit, new), predict(curve_fit, new$x) + sum(coef(fit)[2:3]) + 5, 1e-3)
  expect_gte(min(diff(as.matrix(simulate(fit, 20, 1, new)))), -1e-9)
  expect_within(mean(abs(gp_loo(fit)$residual) < 1.96), 0.95, 0.04)
  expect_plot_output(plot(fit))
})
