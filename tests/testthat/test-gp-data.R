mixed_types <- withr::with_seed(
  1,
  data.frame(
    day = as.Date("2021-03-01") + 0:39,
    when = as.POSIXct("2021-03-01", tz = "UTC") + 3600 * sample(40),
    wait = as.difftime(runif(40, 1, 5), units = "hours"),
    count = sample(9L, 40, TRUE),
    flag = rep(c(TRUE, FALSE), 20),
    `lieu é` = factor(rep(c("a", "b", "c", "b"), 10), c("c", "unused", "a", "b")),
    check.names = FALSE,
    row.names = paste0("r", 1:40)
  )
)
mixed_types$y <- sin(1:40 / 5) +
  as.double(mixed_types$wait) +
  (mixed_types$`lieu é` == "a") +
  cos(97 * 1:40) / 10

test_that("dates, times, logicals and factors fit like their numeric encodings", {
  fit <- gp_fit(y ~ ., mixed_types, kernel_matern(), noise_var = 0.01, method = "ml")
  scales <- unname(fit$kernel$lengthscale)
  numbers <- cbind(
    sapply(mixed_types[1:5], as.double),
    model.matrix(~ 0 + droplevels(mixed_types$`lieu é`)) / sqrt(2)
  )
  matrix_fit <- gp_fit(
    numbers,
    mixed_types$y,
    kernel_matern(scales[c(1:6, 6, 6)]),
    noise_var = fit$noise_var,
    variance = fit$variance
  )
  expect_within(predict(fit, mixed_types), predict(matrix_fit, numbers), 1e-8)
  expect_named(fitted(fit), rownames(mixed_types))

  new <- mixed_types[c(3, 5), 6:1]
  new$wait <- as.difftime(as.double(new$wait) * 60, units = "mins")
  new$`lieu é` <- as.character(new$`lieu é`)
  expect_equal(predict(fit, cbind(new, extra = "z")), fitted(fit)[c(3, 5)])
  by_columns <- gp_fit(
    mixed_types[1:6],
    mixed_types$y,
    kernel_matern(),
    noise_var = 0.01,
    method = "ml"
  )
  expect_equal(fitted(by_columns), fitted(fit))
  expect_plot_output(plot(fit))
  skip_if_not_installed("tibble")
  expect_equal(
    predict(update(fit, data = tibble::as_tibble(mixed_types)), tibble::as_tibble(new)),
    fitted(fit)[c(3, 5)],
    ignore_attr = TRUE
  )
})

test_that("formulas transform, subset and weight as in lm()", {
  fit <- gp_fit(
    log(dist) ~ log(speed),
    cars,
    trend = ~ log(speed),
    weights = speed,
    subset = speed > 7
  )
  selected_rows <- cars[cars$speed > 7, ]
  matrix_fit <- gp_fit(
    log(selected_rows$speed),
    log(selected_rows$dist),
    trend = ~x,
    weights = selected_rows$speed
  )
  expect_equal(predict(fit, data.frame(speed = 12)), c(`1` = predict(matrix_fit, log(12))))
  expect_named(coef(fit), c("(Intercept)", "log(speed)"))
  expect_identical(nobs(fit), 46L)

  # With negligible process variance, the trend is the least-squares fit.
  trend_only_fit <- gp_fit(
    mpg ~ scale(wt),
    mtcars,
    kernel_gaussian(1),
    ~ poly(hp, 2) + factor(cyl) + I(2 * (cyl == 8)),
    1,
    1e-14,
    qsec
  )
  linear <- lm(mpg ~ poly(hp, 2) + factor(cyl) + I(2 * (cyl == 8)), mtcars, weights = qsec)
  expect_equal(coef(trend_only_fit), coef(linear))
  expect_equal(predict(trend_only_fit, mtcars[2:3, ]), fitted(linear)[2:3])

  zero_weight_fit <- gp_fit(dist ~ speed, cars, weights = rep(0:1, c(5, 45)))
  expect_equal(
    fitted(zero_weight_fit),
    predict(gp_fit(dist ~ speed, cars[-(1:5), ]), cars),
    tolerance = 1e-4
  )
})

test_that("missing values follow na.action", {
  incomplete <- cars
  incomplete$speed[3] <- incomplete$dist[9] <- NA
  expect_equal(
    fitted(gp_fit(dist ~ speed, incomplete)),
    fitted(gp_fit(dist ~ speed, cars[-c(3, 9), ]))
  )
  expect_identical(nobs(gp_fit(incomplete$speed, incomplete$dist)), 48L)
  fit <- gp_fit(dist ~ speed, incomplete, na.action = na.exclude)
  for (values in list(
    residuals(fit),
    predict(fit),
    gp_loo(fit)$sd,
    simulate(fit)$sim_1,
    augment(fit, incomplete)$.resid
  )) {
    expect_identical(unname(which(is.na(values))), c(3L, 9L))
  }
  expect_rkhs_error(
    gp_fit(dist ~ speed, incomplete, na.action = na.fail),
    "Row 3 has a missing value"
  )
  expect_rkhs_error(
    gp_fit(dist ~ speed, incomplete, na.action = na.pass),
    "Row 3 has a missing value"
  )
})

test_that("predictions have one row per new row, in the shapes of predict.lm()", {
  fit <- gp_fit(Volume ~ Girth + Height, trees, trend = ~Girth, method = "ml")
  new <- data.frame(Height = c(70, NA, 80), Girth = 12)
  predicted <- predict(fit, new, interval = "prediction", level = 0.9, cov = TRUE)
  expect_identical(dimnames(predicted$fit), list(c("1", "2", "3"), c("fit", "lwr", "upr")))
  expect_equal(
    predicted$fit[, 3] - predicted$fit[, 1],
    qnorm(0.95) * sqrt(diag(predicted$cov) + sigma(fit)^2)
  )
  expect_identical(unname(is.na(predicted$se.fit)), c(FALSE, TRUE, FALSE))
  expect_identical(dim(predict(fit, new[0, ], interval = "confidence")), c(0L, 3L))
  expect_identical(unname(predict(fit, new[2, ])), NA_real_)

  weighted <- gp_fit(dist ~ speed, cars, weights = 1 / speed, method = "ml")
  expect_rkhs_error(predict(weighted, 10, interval = "prediction"), "supply `weights`")
  wide <- predict(weighted, 10, se.fit = TRUE, interval = "prediction", weights = 0.1)
  expect_equal(
    diff(wide$fit[2:3]),
    2 * qnorm(0.975) * sqrt(wide$se.fit^2 + 10 * weighted$noise_var)
  )
})

test_that("degenerate data give the expected predictions", {
  expect_identical(predict(gp_fit(1:5, rep(3, 5)), c(0, 2.5)), c(3, 3))
  expect_identical(
    predict(gp_fit(1, 3, noise_var = 0), 7, se.fit = TRUE)[1:2],
    list(fit = 3, se.fit = 0)
  )
  expect_equal(predict(gp_fit(1:5, 0.1 * (1:5), trend = ~x), 10), 1)
  expect_equal(predict(gp_fit(1:5, numeric(5), trend = ~0, noise_var = 1), 2), 0)
  expect_within(predict(suppressWarnings(gp_fit(c(1, 1, 2), 0:2)), 1), 0.8, 0.31)
  expect_rkhs_error(gp_fit(c(1, 1, 2), 0:2, noise_var = 0), "Rows 1 and 2")
  expect_equal(predict(gp_fit(c(1, 1, 2, 3), c(1, 1, 2, 3), noise_var = 0), 1), 1)
  expect_warning(
    fit <- gp_fit(dist ~ ., cbind(cars, same = 1)),
    "`same` is constant",
    class = "rkhs_warning"
  )
  expect_equal(fitted(fit), fitted(gp_fit(dist ~ speed, cars)), tolerance = 1e-4)
})

test_that("errors for invalid input name the argument or column", {
  fit <- gp_fit(y ~ day + `lieu é`, mixed_types)
  expect_rkhs_error(predict(fit, mixed_types["day"]), "lacks the column `lieu é`")
  in_trend <- update(fit, trend = ~`lieu é`)
  expect_rkhs_error(
    predict(in_trend, replace(mixed_types, "lieu é", "unused")),
    "`lieu é`.*level \"unused\""
  )
  expect_rkhs_error(
    predict(fit, replace(mixed_types, "day", mixed_types$when)),
    "`day`.*must be Date"
  )
  expect_rkhs_error(predict(fit, mixed_types, deriv = c(0, 1)), "`lieu é` is a factor")
  expect_rkhs_error(predict(fit, mixed_types, deriv = c(3, 0)), "below order `nu`")
  expect_rkhs_error(predict(fit, new_data = mixed_types), "Unknown argument: `new_data`")
  expect_rkhs_error(predict(fit, mixed_types, interval = "confidence", level = 95), "`level`")
  expect_rkhs_error(
    gp_fit(dist ~ speed, replace(cars, cbind(4, 1), Inf)),
    "`speed`.* is Inf in row 4"
  )
  expect_rkhs_error(gp_fit(1:3, c(NA, 1, -Inf)), "`y` is -Inf in row 3")
  expect_rkhs_error(
    gp_fit(y ~ ., data.frame(y = 1:2, `{a}%s` = c("1,5", "2"), check.names = FALSE)),
    "`\\{a\\}%s`.*numeric or a factor"
  )
  expect_rkhs_error(gp_fit(1:3, 1:3, noise_var = c(-1, 1, 1)), "`noise_var`.*element 1 is -1")
  expect_rkhs_error(gp_fit(1:3, 1:4), "`y` has 4 values, but `x` has 3 rows")
  expect_rkhs_error(gp_fit(1:3, letters[1:3]), "response")
  expect_rkhs_error(gp_fit(1:3, 1:3, trend = y ~ x), "`trend` must be a one-sided")
  expect_rkhs_error(gp_fit(1:3, 1:3, trend = ~nothing), "`trend`.*nothing")
  expect_rkhs_error(gp_fit(1:3, 1:3, control = list(max = 1)), "`control`")
  expect_rkhs_error(gp_fit(dist ~ nothing, cars), "`formula`.*nothing")
  expect_rkhs_error(
    gp_fit(1:5, sin(1:5), kernel_custom(\(x, y) -1 - tcrossprod(x, y)), noise_var = 0),
    "positive semidefinite"
  )
  expect_rkhs_error(gp_fit(1:1e5, sin(1:1e5), solver = "dense"), "needs 160 GB.*vecchia")
})

test_that("the broom methods and gp_check() describe the fit", {
  fit <- gp_fit(dist ~ speed, cars)
  expect_equal(
    tidy(fit)$estimate,
    unname(c(coef(fit), fit$kernel$lengthscale, fit$variance, fit$noise_var))
  )
  expect_equal(
    unlist(tidy(fit, conf.int = TRUE)[1, c("conf.low", "conf.high")]),
    confint(fit)[1, ],
    ignore_attr = TRUE
  )
  expect_equal(glance(fit)$BIC, BIC(fit))
  expect_equal(augment(fit)$.resid, unname(residuals(fit)))
  expect_named(
    augment(fit, newdata = cars[1:2, ], se_fit = TRUE, interval = "prediction"),
    c("speed", "dist", ".fitted", ".lower", ".upper", ".se.fit", ".resid")
  )
  expect_output(print(summary(fit)), "can be trusted")
  expect_false(gp_check(update(fit, noise_var = 10))$trusted)
  x <- 0:11 / 11
  expect_output(
    print(gp_check(gp_fit(x, x^2, kernel_gaussian(0.3), noise_var = 0))),
    "spectral tails are light"
  )
  expect_false(gp_check(gp_fit(x, x^2, kernel_matern(), noise_var = 0))$light_tails)
})

test_that("every plot type produces output", {
  expect_plot_output(plot(gp_fit(y ~ day, mixed_types), interval = "prediction", main = "Days"))
  expect_plot_output(plot(
    gp_fit(y ~ day, mixed_types),
    deriv = 1,
    xlim = as.Date(c("2021-01-01", "2021-06-01"))
  ))
  expect_plot_output(plot(gp_fit(y ~ `lieu é`, mixed_types)))
  expect_plot_output(plot(gp_fit(y ~ day + wait, mixed_types)))
  expect_plot_output(plot(gp_fit(dist ~ log(speed), cars, trend = ~speed)))
  expect_plot_output(plot(gp_fit(dist ~ speed, cars), "diagnostics"))
})
