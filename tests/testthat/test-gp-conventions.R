survey <- withr::with_seed(
  1,
  data.frame(
    x = runif(60),
    z = rnorm(60),
    exposure = runif(60, 1, 9),
    town = sample(c("Ely", "Rye", "Wem"), 60, TRUE),
    grade = ordered(sample(c("low", "mid", "top"), 60, TRUE)),
    arm = factor(sample(c("a", "b", "c", NA), 60, TRUE)),
    flag = rep(c(TRUE, FALSE), 30),
    date = as.Date("2024-01-01") + sample(60),
    w = runif(60, 0.5, 2)
  )
)
survey$pair <- cbind(u = cos(1:60), v = sin(2 * 1:60))
survey$plot <- C(factor(rep(1:3, 20)), contr.sum)
survey$y <- sin(4 * survey$x) + survey$z + cos(97 * 1:60) / 5

# With negligible process variance, the fit reduces to least squares.
fit_trend_only <- function(formula, trend, data = survey, ...) {
  gp_fit(formula, data, kernel_gaussian(1), trend, noise_var = 1, variance = 1e-14, ...)
}

test_that("a trend has the coefficients and predictions of lm()", {
  trends <- list(
    ~town,
    ~ weekdays(date),
    ~pair,
    ~ addNA(arm),
    ~grade,
    ~plot,
    ~ 0 + flag * z,
    ~ x + offset(log(exposure)),
    ~ poly(z, 2):town,
    ~ is.na(arm),
    ~ splines::ns(x, 3) + date
  )
  new <- survey[c(9, 2, 30), ]
  contrasts(new$plot) <- NULL
  for (trend in trends) {
    linear <- lm(update(trend, y ~ .), survey, subset = 1:55)
    # Test each variable as a trend-only covariate and as a kernel input.
    for (formula in c(y ~ x, y ~ x + grade + plot + flag + date + pair)) {
      fit <- fit_trend_only(formula, trend, subset = 1:55)
      expect_equal(coef(fit), coef(linear), tolerance = 1e-6)
      expect_equal(predict(fit, new), predict(linear, new), tolerance = 1e-6)
      expect_equal(residuals(fit), residuals(linear), tolerance = 1e-6)
    }
  }
  fit <- withr::with_options(
    list(contrasts = c("contr.helmert", "contr.poly")),
    list(fit_trend_only(y ~ x, ~town), lm(y ~ town, survey))
  )
  expect_equal(predict(fit[[1]], new), predict(fit[[2]], new))

  incomplete <- replace(survey, cbind(3, 2), NA)
  expect_equal(
    fitted(fit_trend_only(y ~ x, ~ poly(z, 2), incomplete)),
    fitted(lm(y ~ z + I(z^2), incomplete))
  )
})

test_that("an offset enters predictions, derivatives, draws and leave-one-out means", {
  shift <- function(data) data$x^2 + log(data$exposure)
  formula <- I(y + x^2 + log(exposure)) ~ x + offset(x^2) + offset(log(exposure))
  fit <- gp_fit(formula, survey[1:50, ])
  baseline <- gp_fit(y ~ x, survey[1:50, ])
  new <- survey[51:60, ]
  expect_equal(predict(fit, new), predict(baseline, new) + shift(new))
  expect_equal(predict(fit, new, deriv = 1), predict(baseline, new, deriv = 1) + 2 * new$x)
  expect_equal(gp_loo(fit)$mean, gp_loo(baseline)$mean + shift(survey[1:50, ]))
  expect_equal(simulate(fit, 1, 1, new)$sim_1, simulate(baseline, 1, 1, new)$sim_1 + shift(new))
  expect_equal(residuals(update(fit, newdata = new)), residuals(update(baseline, newdata = new)))
  expect_equal(logLik(fit), logLik(baseline))
})

test_that("a class mismatch in `newdata` raises an error that names the column", {
  fit <- gp_fit(y ~ x + date, survey, trend = ~ I(z > 0) + town + exposure)
  predict_transformed <- function(...) predict(fit, transform(survey[1:2, ], ...))
  expect_rkhs_error(
    predict_transformed(z = c("1", "-1")),
    "`z`.*must be numeric as before, not character"
  )
  expect_rkhs_error(predict_transformed(exposure = factor(1:2)), "`exposure`.*not factor")
  expect_rkhs_error(predict_transformed(town = 1:2), "`town`.*must be character")
  expect_rkhs_error(predict_transformed(town = "Ayr"), "town has new level")
  expect_rkhs_error(
    predict_transformed(date = 19800),
    "`date`.*must be Date as before, not numeric"
  )
  expect_rkhs_error(predict(gp_fit(survey$date, survey$y), 19800), "must be Date")
  expect_equal(predict_transformed(town = factor(town)), fitted(fit)[1:2])
  expect_identical(unname(predict_transformed(date = NA)), c(NA_real_, NA))
  expect_rkhs_error(gp_fit(y ~ x, survey, trend = ~ (1 | plot)), "random effect `1 \\| plot`")
  expect_equal(
    predict(gp_fit(y ~ . - town, survey[c("y", "x", "town")]), survey["x"]),
    fitted(gp_fit(y ~ x, survey))
  )
})

test_that("`na.action` may impute values, as in lm()", {
  impute <- function(frame) {
    frame[] <- lapply(frame, \(v) replace(v, is.na(v), mean(v, na.rm = TRUE)))
    frame
  }
  incomplete <- survey
  incomplete$x[2] <- incomplete$z[5] <- incomplete$y[7] <- NA
  fit <- fit_trend_only(y ~ x, ~ x + exp(z), incomplete, na.action = impute)
  expect_equal(coef(fit), coef(lm(y ~ x + exp(z), incomplete, na.action = impute)))
  imputed <- impute(incomplete[c("x", "y")])
  fit <- gp_fit(incomplete$x, incomplete$y, na.action = impute)
  expect_equal(fitted(fit), fitted(gp_fit(imputed$x, imputed$y)))
})

test_that("update() follows stats::update() and keeps the original scaling and `na.action`", {
  fit <- gp_fit(scale(dist) ~ speed, cars[1:40, ])
  scaled <- (cars$dist - mean(cars$dist[1:40])) / sd(cars$dist[1:40])
  updated <- update(fit, newdata = cars[41:50, ])
  expect_equal(unname(fitted(updated) + residuals(updated)), scaled)

  gaussian <- gp_fit(dist ~ speed, cars, kernel_gaussian())
  expect_equal(update(gaussian, kernel = NULL, trend = NULL), gp_fit(dist ~ speed, cars))
  update_in_function <- function(a, b) update(gp_fit(b ~ a), . ~ sqrt(a))
  expect_equal(
    fitted(update_in_function(cars$speed, cars$dist)),
    fitted(gp_fit(dist ~ sqrt(speed), cars))
  )
  minimal_environment <- list2env(list(fit = gaussian, cars = cars), parent = baseenv())
  expect_s3_class(
    evalq(stats::update(fit, kernel = rkhs::kernel_cauchy()), minimal_environment),
    "rkhs_gp"
  )

  add_rows <- function(na.action) {
    update(gp_fit(c(1:8, NA), sin(1:9), na.action = na.action), newdata = 10:11, newy = c(NA, 0))
  }
  expect_identical(which(is.na(residuals(add_rows(na.exclude)))), 9:10)
  expect_output(print(add_rows("na.omit")), "2 observations deleted")
  strict <- gp_fit(1:8, sin(1:8), na.action = na.fail)
  expect_rkhs_error(update(strict, newdata = 9, newy = NA), "Row 9 has a missing value")
})

test_that("accessors match those of lm()", {
  incomplete <- replace(survey, cbind(3, 1), NA)
  fit <- gp_fit(
    y ~ log(x),
    incomplete,
    kernel_gaussian(1),
    ~ log(x),
    1,
    1e-14,
    w,
    method = "reml",
    na.action = na.exclude
  )
  linear <- lm(y ~ log(x), incomplete, weights = w, na.action = na.exclude)
  expect_equal(residuals(fit, type = "pearson"), residuals(linear, type = "pearson"))
  expect_equal(weights(fit), weights(linear))
  expect_equal(model.frame(fit), model.frame(linear), ignore_attr = "terms")
  expect_equal(model.matrix(terms(fit), model.frame(fit)), model.matrix(linear))
  counts <- c("nobs", "nall")
  expect_equal(attributes(logLik(fit))[counts], attributes(logLik(linear, REML = TRUE))[counts])
  expect_rkhs_error(residuals(fit, type = "partial"), "`type`")

  baseline <- gp_fit(cbind(y = cars$speed), cars$dist)
  expect_null(weights(baseline))
  expect_equal(model.response(model.frame(baseline)), cars$dist, ignore_attr = TRUE)
  expect_identical(labels(terms(baseline)), "y")
})

test_that("a fit captures only the variables that its formulas and kernel reference", {
  build_fit <- function(fit_with) {
    unrelated <- numeric(1e6)
    power <- 2
    raise_to_power <- function(v) v^power
    kernel <- kernel_custom(\(x, y) power + tcrossprod(x, y)) + kernel_matern()
    fit_with(dist ~ raise_to_power(speed), cars, kernel, ~ I(speed^(1 / power)))
  }
  expected <- gp_fit(
    dist ~ I(speed^2),
    cars,
    kernel_custom(\(x, y) 2 + tcrossprod(x, y)) + kernel_matern(),
    ~ sqrt(speed)
  )
  for (fit in list(
    build_fit(gp_fit),
    build_fit(\(f, data, k, t) update(gp_fit(f, data, k, t), . ~ .))
  )) {
    expect_lt(length(serialize(fit, NULL)), 2e6)
    expect_equal(predict(unserialize(serialize(fit, NULL)), cars[1:3, ]), fitted(expected)[1:3])
  }
})

test_that("formulas and kernels may reference `...` of the enclosing function", {
  build_fit <- function(...) {
    kernel <- kernel_custom(\(x, y) exp(-outer(x, y, "-")^2 * log(exp(1), ...)))
    gp_fit(dist ~ log(speed, ...), cars, kernel)
  }
  expected <- gp_fit(dist ~ log10(speed), cars, kernel_gaussian(sqrt(log(10) / 2)))
  expect_equal(predict(build_fit(base = 10), cars[1:3, ]), fitted(expected)[1:3], tolerance = 1e-4)
})

test_that("gp_check() treats named and positional `dims` identically", {
  grid <- expand.grid(a = 0:5 / 5, b = 0:5 / 5)
  has_light_tails <- function(smooth, rough) {
    kernel <- kernel_gaussian(1, dims = smooth) * kernel_matern(1, dims = rough)
    gp_check(gp_fit(grid, sin(grid$a + grid$b), kernel, noise_var = 0))$light_tails
  }
  # The kernel is analytic in `a` for every form of `dims`.
  expect_true(all(has_light_tails(1, 2), has_light_tails("a", "b"), has_light_tails(1, "b")))
})
