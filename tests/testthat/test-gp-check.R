expect_problem <- function(fit, kind, advice) {
  check <- gp_check(fit)
  expect_false(check$trusted)
  expect_match(check$problems[[kind]], advice)
  expect_output(print(check), paste0("Problem \\(", kind))
}

test_that("gp_check() reports each problem type and an argument that corrects it", {
  skip_if_not_installed("MASS")
  withr::local_seed(1)
  expect_problem(gp_fit(accel ~ times, MASS::mcycle), "spread", "`weights`")
  expect_problem(gp_fit(GAG ~ Age, MASS::GAGurine), "spread", "`noise_var = ~")
  expect_match(gp_check(sobolev_fit(GAG ~ Age, MASS::GAGurine))$messages, "gp_fit", all = FALSE)
  x <- runif(200)
  expect_problem(gp_fit(x, rbinom(200, 1, plogis(3 * sin(6 * x)))), "family", "binomial")
  for (level in c(0, 3)) {
    expect_problem(gp_fit(x, rpois(200, exp(level + sin(6 * x)))), "family", "poisson")
  }
  expect_problem(gp_fit(x, rexp(200) * (1 + x)), "family", "bound")
  y <- sin(6 * x) + rnorm(200, 0, 0.1)
  expect_problem(gp_fit(x, replace(y, 17, 3)), "outliers", "Row 17 .*`subset`")
  expect_problem(gp_fit(x, y, noise_var = 0.002, kernel_matern(0.5)), "coverage", "`noise_var`")
  wide <- matrix(runif(1000), 20)
  small_sample_fit <- suppressWarnings(gp_fit(
    wide,
    sin(6 * wide[, 1]) + rnorm(20, 0, 0.2),
    method = "ml"
  ))
  expect_problem(small_sample_fit, "few_rows", "`method = \"bayes\"`")
  misspecified_fit <- suppressWarnings(sobolev_fit(x, x + rnorm(200, 0, 0.1), shape = "decreasing"))
  expect_problem(misspecified_fit, "shape", "`shape`")
  for (series in list(nottem, log(UKgas))) {
    expect_problem(gp_fit(c(time(series)), c(series), kernel_matern(30)), "correlation", "`kernel`")
  }
  plane <- cbind(a = x, b = runif(200))
  expect_problem(gp_fit(plane, y, kernel_gaussian(c(50, 1)), variance = 1), "correlation", "`a`")
})

test_that("gp_check() has a low false positive rate on draws from the model", {
  withr::local_seed(2)
  cases <- expand.grid(d = c(1, 2, 5), nu = c(0.5, 2.5), noise = c(1e-4, 0.3), repeats = 1:4)
  trusted <- mapply(cases$d, cases$nu, cases$noise, FUN = function(d, nu, noise) {
    x <- matrix(runif(200 * d), 200)
    root <- chol(kernel_matrix(kernel_matern(0.2 * d, nu), x) + diag(noise^2, 200))
    gp_check(gp_fit(x, drop(crossprod(root, rnorm(200)))))$trusted
  })
  expect_gte(mean(trusted), 0.9)
})

test_that("gp_cv() matches explicit refits for given fold labels", {
  frame <- na.omit(airquality)
  fit <- gp_fit(log(Ozone) ~ Wind + Temp, airquality, weights = Month - 4, trend = ~Solar.R)
  by_month <- gp_cv(fit, airquality$Month)
  band <- do.call(
    rbind,
    lapply(5:9, function(month) {
      held_out <- frame[frame$Month == month, ]
      training_fit <- update(fit, data = frame[frame$Month != month, ])
      predict(training_fit, held_out, interval = "prediction", weights = held_out$Month - 4)
    })
  )
  y <- log(frame$Ozone)
  sd <- (band[, "upr"] - band[, "fit"]) / qnorm(0.975)
  rows <- as.data.frame(by_month)
  expect_identical(rownames(rows), rownames(frame))
  expect_within(cbind(rows$mean, rows$sd), cbind(band[, "fit"], sd), 1e-5)
  expect_within(by_month$rmse, sqrt(mean((y - band[, "fit"])^2)), 1e-5)
  expect_within(by_month$log_score, mean(dnorm(y, band[, "fit"], sd, log = TRUE)), 1e-4)
  expect_identical(by_month$coverage, mean(band[, "lwr"] <= y & y <= band[, "upr"]))
  crps <- mapply(y, band[, "fit"], sd, FUN = function(y, mean, sd) {
    integrate(\(t) pnorm(t, mean, sd)^2, -Inf, y)$value +
      integrate(\(t) pnorm(t, mean, sd, lower.tail = FALSE)^2, y, Inf)$value
  })
  expect_within(by_month$crps, mean(crps), 1e-4)
  expect_identical(gp_cv(fit, frame$Month)$rmse, by_month$rmse)
  expect_output(print(by_month), "111 rows in 5 folds, with refits")
  expect_plot_output(plot(by_month))
})

test_that("gp_cv() without refits and with a fold per row is leave-one-out", {
  data <- simulate_toy_data(25)
  fits <- list(
    gp_fit(data$x, data$y, method = "ml"),
    gp_fit(data$x, data$y, kernel_matern(), noise_var = 1:25 / 1000, method = "reml"),
    gp_fit(dist ~ speed, cars, method = "ml")
  )
  for (fit in fits) {
    rows <- as.data.frame(gp_cv(fit, 100, refit = FALSE))
    expect_within(as.matrix(rows[c("mean", "sd", "residual")]), as.matrix(gp_loo(fit)), 1e-7)
  }
})

test_that("gp_cv() is invariant to row order, accepts Sobolev fits, and runs on workers", {
  withr::local_seed(3)
  rows <- sample(50)
  initial_seed <- .Random.seed
  expected <- gp_cv(gp_fit(dist ~ speed, cars), 5)
  expect_identical(.Random.seed, initial_seed)
  expect_identical(c(table(expected$rows$fold)), setNames(rep(10L, 5), 1:5))
  expect_equal(gp_cv(gp_fit(dist ~ speed, cars[rows, ]), 5)$rmse, expected$rmse)
  constrained_fit <- sobolev_fit(dist ~ speed, cars, shape = "increasing")
  for (refit in c(TRUE, FALSE)) {
    expect_within(gp_cv(constrained_fit, 5, refit)$rmse, sigma(lm(dist ~ speed, cars)), 1.5)
  }
  skip_if_not_installed("future")
  skip_on_cran()
  previous_plan <- future::plan(future::multisession, workers = 2)
  withr::defer(future::plan(previous_plan))
  expect_equal(gp_cv(gp_fit(dist ~ speed, cars), 5), expected, tolerance = 1e-6)
})

test_that("gp_cv() rejects invalid `folds`", {
  fit <- gp_fit(len ~ dose, ToothGrowth, trend = ~supp)
  expect_rkhs_error(gp_cv(fit, 1), "`folds`")
  expect_rkhs_error(gp_cv(fit, 1:7), "7 labels for 60 rows")
  expect_rkhs_error(gp_cv(fit, replace(1:60, 4, NA)), "missing in row 4")
  expect_rkhs_error(gp_cv(fit, rep("a", 60)), "two different")
  expect_rkhs_error(gp_cv(fit, ToothGrowth$supp, refit = FALSE), "`trend` cannot be estimated")
})

test_that("parameters are named and printed by their term and input, with units", {
  withr::local_seed(4)
  frame <- data.frame(day = as.Date("2020-01-01") + 0:119, dose = runif(120))
  frame$y <- sin(2 * pi * 0:119 / 7) + frame$dose^2 + rnorm(120, 0, 0.1)
  cycle <- kernel_periodic(dims = "day") * kernel_matern(dims = "day")
  fit <- gp_fit(y ~ day + dose, frame, cycle + kernel_gaussian(dims = "dose"))
  expect_setequal(
    names(coef(fit, "kernel")),
    c(
      "weight[1]",
      "1.period",
      "1.1.lengthscale",
      "1.2.lengthscale",
      "weight[2]",
      "2.lengthscale",
      "variance",
      "noise_var"
    )
  )
  for (object in list(fit, summary(fit))) {
    expect_output(print(object), "1.1 periodic +period +day +(6\\.99|7).* days")
    expect_output(print(object), "2 gaussian +lengthscale +dose .* units of dose")
  }
  weights <- confint(fit, c("weight[1]", "weight[2]"), which = "kernel")
  expect_true(all(weights > 0 & weights < 1))
  expect_within(weights[1, ], 1 - rev(weights[2, ]), 1e-8)
})

test_that("kernels with a domain, a shape or no parameters print and cross-validate", {
  data <- simulate_toy_data(30, 1)
  custom <- kernel_custom(\(a, b) exp(-4 * outer(a[, 1], b[, 1], "-")^2))
  for (kernel in list(kernel_sobolev(2), kernel_matern(nu = NULL), custom)) {
    fit <- gp_fit(data$x, data$y, kernel)
    expect_output(print(summary(fit)), "noise_var .* y squared")
    expect_lt(gp_cv(fit, 3)$rmse, 0.2)
  }
})

test_that("correlation within groups is found", {
  fit <- gp_fit(protein ~ Time + (1 | Cow), nlme::Milk, kernel_matern(), method = "ml")
  expect_match(gp_check(fit)$problems[["correlation"]], "along `Time` within the levels of `Cow`")
  rows <- withr::with_seed(1, transform(nlme::Milk, protein = rnorm(79)[Cow] + rnorm(1337)))
  expect_false("correlation" %in% names(gp_check(update(fit, data = rows))$problems))
})

test_that("advice about zeros can be followed", {
  withr::local_seed(1)
  x <- runif(300)
  is_positive <- runif(300) < 0.3
  counts <- rpois(300, 6)
  check <- \(y, ...) gp_check(gp_fit(x, y, kernel_matern(1), ...))$problems
  expect_match(check(is_positive * rexp(300))[["family"]], "whether it is 0")
  expect_match(check(is_positive * counts, family = poisson)[["family"]], "of the counts are 0")
  expect_false("family" %in% names(check(counts %/% 5, family = poisson)))
})
