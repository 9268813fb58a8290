# The kernels and variances are given and few digits are printed, so that the snapshots do not
# depend on the machine.

# The format of expect_snapshot(error = TRUE) depends on the version of testthat.
print_error <- function(code) {
  writeLines(conditionMessage(tryCatch(code, rkhs_error = identity)))
}

test_that("a Gaussian fit and its summary print their parameters", {
  fit <- gp_fit(dist ~ speed, cars, kernel_matern(10), ~speed, noise_var = 225, variance = 100)
  expect_snapshot(print(fit, digits = 2))
  expect_snapshot(print(summary(fit), digits = 2))
})

test_that("a fit prints its family and its omitted rows", {
  rows <- airquality[1:40, ]
  fit <- gp_fit(
    Ozone ~ Temp,
    rows,
    kernel_matern(10),
    variance = 1,
    family = poisson,
    method = "ml"
  )
  expect_snapshot(print(fit, digits = 2))
})

test_that("fits of classes print their thresholds and coefficients", {
  fit_classes <- function(...) {
    gp_fit(Species ~ Sepal.Length, iris, kernel_matern(2), variance = 2, method = "ml", ...)
  }
  expect_snapshot(print(fit_classes(), digits = 2))
  expect_snapshot(print(fit_classes(family = "ordinal"), digits = 2))
})

test_that("a fit prints its dispersion predictor", {
  fit <- gp_fit(len ~ dose, ToothGrowth, kernel_matern(1), ~1, ~supp, 50, method = "ml")
  expect_snapshot(print(fit, digits = 2))
})

test_that("a mixed model prints its random effects", {
  fit <- gp_fit(extra ~ (1 | ID), sleep, trend = ~group, method = "reml")
  expect_snapshot(print(summary(fit), digits = 2))
})

test_that("a fit of several outputs prints each part", {
  formula <- cbind(mpg, qsec) ~ wt + (1 | gear)
  fit <- gp_fit(formula, mtcars, kernel_matern(2), noise_var = 4, variance = 9, method = "ml")
  expect_snapshot(print(fit, digits = 2))
})

test_that("errors in fitting name the argument at fault", {
  expect_snapshot({
    print_error(gp_fit(~speed, cars))
    print_error(gp_fit(dist ~ speed, cars, family = "weibull"))
    print_error(gp_fit(dist ~ speed, cars, method = "mle"))
    print_error(gp_fit(-dist ~ speed, cars, family = poisson))
    print_error(gp_fit(dist ~ speed, cars, family = poisson, noise_var = 1))
    print_error(gp_fit(dist ~ speed, cars, family = poisson, noise_var = ~speed))
    print_error(gp_fit(dist ~ speed, cars, noise_var = ~speed, method = "loo"))
    print_error(gp_fit(Species ~ Sepal.Length + offset(Sepal.Width), iris))
    print_error(gp_fit(1:5, cbind(a = 1:5, b = NA)))
  })
})

test_that("errors in using a fit name the argument at fault", {
  fit <- gp_fit(dist ~ speed, cars, kernel_matern(10), noise_var = 225, variance = 100)
  classes <- gp_fit(Species ~ Sepal.Length, iris, kernel_matern(2), variance = 2, method = "ml")
  expect_snapshot({
    print_error(predict(fit, data.frame(velocity = 1)))
    print_error(predict(fit, type = "class"))
    print_error(predict(classes, interval = "prediction"))
    print_error(gp_suggest(classes))
    print_error(predict(replace(fit, "format", 99L)))
  })
})
