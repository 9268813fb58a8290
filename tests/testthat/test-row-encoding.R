dose_rows <- data.frame(x = rep(1:8, 3), dose = rep(c(50000L, 100000L, 200000L), each = 8))
dose_rows$g <- factor(rep(c("lo", "hi", "top"), each = 8))
dose_rows$y <- sin(dose_rows$x / 2) + rep(c(0, 6, 2), each = 8) + cos(7 * 1:24) / 10

fit_doses <- function(formula, data = dose_rows, ...) {
  gp_fit(formula, data, kernel_matern(), method = "ml", ...)
}

# Training rows are encoded by model.frame(), so their fitted values are the reference.
expect_fitted_values <- function(fit, newdata, index) {
  prediction <- expect_silent(predict(fit, newdata))
  expect_within(prediction, fitted(fit)[index], 1e-6)
}

test_that("numeric levels match by value, whatever their storage mode", {
  as_double <- transform(dose_rows, dose = as.double(dose))
  for (training in list(dose_rows, as_double)) {
    fits <- list(
      fit_doses(y ~ x + factor(dose), training),
      fit_doses(y ~ x + interaction(dose, x > 4), training),
      fit_doses(y ~ x, training, trend = ~ factor(dose)),
      fit_doses(y ~ x + (1 | factor(dose)), training),
      fit_doses(y ~ x + dose, transform(training, dose = factor(dose)))
    )
    for (fit in fits) {
      expect_fitted_values(fit, dose_rows[9, ], 9)
      expect_fitted_values(fit, as_double[9, ], 9)
    }
  }
})

test_that("terms that depend on all rows keep their training values", {
  fits <- list(
    fit_doses(y ~ x + cut(dose, 3)),
    fit_doses(y ~ x + (1 | cut(dose, 3))),
    fit_doses(y ~ x, trend = ~ cut(dose, 2)),
    fit_doses(y ~ I(x - mean(x)) + factor(dose > median(dose))),
    fit_doses(y ~ x + as.numeric(factor(dose)), trend = ~ I(x / max(x)))
  )
  for (fit in fits) {
    expect_fitted_values(fit, dose_rows[c(2, 10), ], c(2, 10))
  }
  expect_rkhs_error(
    predict(fits[[1]], list(x = 1, dose = 1e6)),
    "`cut\\(dose, 3\\)` depends on all"
  )
})

test_that("labels match up to case and outer spaces, and new input levels warn", {
  newdata <- data.frame(x = 1:2, g = c("Hi", " hi "))
  input <- fit_doses(y ~ x + g)
  grouped <- fit_doses(y ~ x + (1 | g))
  as_text <- transform(dose_rows, g = as.character(g))
  for (fit in list(input, grouped, fit_doses(y ~ x, as_text, trend = ~g))) {
    expect_fitted_values(fit, newdata, 9:10)
  }
  expect_warning(predict(input, list(x = 1, g = "mid")), "`g`.*new level \"mid\"")
  expect_silent(predict(grouped, list(x = 1, g = "mid")))
  ambiguous <- fit_doses(y ~ x + g, transform(dose_rows, g = `levels<-`(g, c("hi", "HI", "lo"))))
  expect_warning(predict(ambiguous, newdata[1, ]), "new level \"Hi\"")
})

test_that("a time grouping matches by instant", {
  # The last two times have the same clock reading, at the end of daylight saving time.
  times <- as.POSIXct("2021-11-07", "America/New_York") + 3600 * 0:2
  rows <- transform(dose_rows, time = rep(times, each = 8))
  fit <- fit_doses(y ~ x + (1 | time), rows)
  expect_identical(nrow(ranef(fit)$time), 3L)
  attr(rows$time, "tzone") <- "Asia/Tokyo"
  for (index in c(1, 9, 17)) {
    expect_fitted_values(fit, rows[index, ], index)
  }
})

test_that("long identifiers stay distinct, and integer64 is numeric in a trend", {
  rows <- transform(dose_rows, id = 4000123456789000 + rep(1:12, each = 2))
  expect_identical(nrow(ranef(gp_fit(y ~ (1 | id), rows))$id), 12L)
  rows$id <- 1e15 + rep(1:12, each = 2)
  expect_identical(nrow(ranef(gp_fit(y ~ (1 | factor(id)), rows))[[1]]), 12L)
  skip_if_not_installed("bit64")
  rows$id <- bit64::as.integer64("9000123456789000000") + rep(1:12, each = 2)
  rows$dose <- bit64::as.integer64(rows$dose)
  fit <- gp_fit(y ~ (1 | id), rows, trend = ~dose, method = "ml")
  expect_identical(rownames(ranef(fit)$id), paste0("90001234567890000", sprintf("%02d", 1:12)))
  expect_relative(coef(fit)[["dose"]], coef(lm(y ~ dose, dose_rows))[["dose"]], 1e-6)
  expect_fitted_values(fit, rows[9, ], 9)
})

test_that("inputs and responses are converted to the fitted units", {
  rows <- transform(dose_rows, y = as.difftime(y, units = "hours"))
  added <- data.frame(x = 9, y = as.difftime(90, units = "mins"))
  get_last_response <- \(fit) as.double(tail(model.frame(fit)[[1]], 1))
  expect_equal(get_last_response(update(fit_doses(y ~ x, rows), newdata = added)), 1.5)
  expect_equal(get_last_response(update(fit_doses(as.double(y) ~ x, rows), newdata = added)), 1.5)
  by_matrix <- gp_fit(rows$x, rows$y, kernel_matern())
  expect_equal(get_last_response(update(by_matrix, newdata = 9, newy = added$y)), 1.5)
  skip_if_not_installed("units")
  rows <- transform(dose_rows, x = units::set_units(x, "m"), y = units::set_units(y, "kg"))
  added <- data.frame(x = units::set_units(0.002, "km"), y = units::set_units(500, "g"), g = "lo")
  fit <- fit_doses(y ~ x + g, rows, trend = ~ sqrt(x))
  expect_fitted_values(fit, added, 2)
  expect_equal(get_last_response(update(fit, newdata = added)), 0.5)
  expect_fitted_values(gp_fit(rows$x, rows$y), added$x, 2)
  expect_rkhs_error(predict(fit, transform(added, x = y)), "Cannot convert `x`")
  expect_plot_output(plot(fit))
})

test_that("formulas follow lme4 for the intercept and diag()", {
  skip_if_not_installed("lme4")
  rows <- lme4::sleepstudy
  expect_lmer_likelihood <- function(formula, reference, ...) {
    fit <- gp_fit(formula, rows, method = "ml", ...)
    expect_within(c(logLik(fit)), c(logLik(lme4::lmer(reference, rows, REML = FALSE))), 1e-2)
  }
  expect_lmer_likelihood(Reaction ~ 0 + (1 | Subject), Reaction ~ 0 + (1 | Subject))
  expect_lmer_likelihood(
    Reaction ~ (1 | Subject) - 1,
    Reaction ~ 0 + Days + (1 | Subject),
    trend = ~Days
  )
  expect_lmer_likelihood(Reaction ~ diag(Days | Subject), Reaction ~ (Days || Subject))
})

test_that("class responses keep inner levels, and may be labelled or text", {
  rows <- data.frame(x = 1:24, score = c(1, 1, 2, 1, 2, 4, 2, 4, 5, 4, 5, 5)[rep(1:12, each = 2)])
  rows$y <- ordered(rows$score, 1:5, letters[1:5])
  expected <- predict(gp_fit(y ~ x, rows, kernel_matern()))
  expect_identical(colnames(expected), letters[1:5])
  rows$y <- structure(
    rows$score,
    labels = setNames(as.double(1:5), letters[1:5]),
    class = c("haven_labelled", "vctrs_vctr", "double")
  )
  expect_equal(predict(gp_fit(y ~ x, rows, kernel_matern(), family = "ordinal")), expected)
  rows$y <- ifelse(rows$score > 3, "yes", "no")
  expect_equal(
    predict(fit_doses(y ~ x, rows, family = binomial)),
    predict(fit_doses(score > 3 ~ x, rows, family = binomial))
  )
})

test_that("invalid offsets and censored responses are named", {
  rows <- data.frame(x = 1:6, y = c(1, 0, 3, 2, 9, 4), e = c(100, 0, 300, 200, 900, 400))
  fit_counts <- \(formula) gp_fit(formula, rows, family = poisson)
  expect_rkhs_error(fit_counts(y ~ x + offset(log(e))), "`offset\\(log\\(e\\)\\)` .* row 2")
  expect_rkhs_error(fit_counts(y ~ x + offset(e)), "`offset\\(e\\)` is 900 in row 5")
  expect_rkhs_error(gp_fit(y ~ x, rows, family = poisson, offset = e), "`offset` is 900 in row 5")
  rows$time <- structure(cbind(time = rows$e, status = 1), type = "right", class = "Surv")
  expect_rkhs_error(gp_fit(time ~ x, rows), "`time` is a `Surv` object")
})

test_that("a changed call keeps the added rows", {
  fit <- gp_fit(dist ~ speed, cars[1:30, ], kernel_matern())
  fit <- update(update(fit, newdata = cars[31:40, ]), newdata = cars[41:50, ])
  expected <- gp_fit(dist ~ speed, cars, kernel_matern(), method = "ml")
  expect_equal(logLik(update(fit, method = "ml")), logLik(expected))
  expect_equal(logLik(eval(update(fit, method = "ml", evaluate = FALSE))), logLik(expected))
  expect_equal(model.frame(update(update(fit, log(.) ~ .), method = "ml"))[[1]], log(cars$dist))
  expect_equal(nobs(update(fit, data = cars[1:20, ])), 20)
})

test_that("per-row arguments are read from newdata, or requested", {
  rows <- transform(dose_rows, w = 1, se = 0.5)
  added <- data.frame(x = 9, y = 1, w = 4, se = 2)
  weighted <- update(gp_fit(y ~ x, rows, kernel_matern(), weights = w), newdata = added)
  expect_equal(model.weights(model.frame(weighted)), c(rows$w, 4))
  spline <- update(sobolev_fit(y ~ x, rows, weights = w), newdata = added)
  expect_equal(model.weights(model.frame(spline)), c(rows$w, 4))
  known <- update(gp_fit(y ~ x, rows, kernel_matern(), noise_var = se^2), newdata = added)
  expect_equal(known$noise_var, c(rows$se^2, 4))
  counts <- ts(c(9, 22, 28, 41, 52, 58))
  series <- gp_fit(counts, kernel = kernel_matern(), family = poisson, offset = log(1:6))
  expect_relative(c(predict(series)), c(counts), 0.2)
  expect_rkhs_error(predict(series, n.ahead = 1), "give `offset`")
  expect_rkhs_error(update(series, newdata = 7, newy = 70), "give `offset`")
  expect_relative(c(predict(series, n.ahead = 1, offset = log(7))), 70, 0.1)
})

test_that("factor() keeps long identifiers distinct, as an input and in a trend", {
  rows <- transform(dose_rows, id = 1e15 + as.integer(g))
  pairs <- list(
    list(fit_doses(y ~ x + factor(id), rows), fit_doses(y ~ x + g)),
    list(fit_doses(y ~ x, rows, trend = ~ as.factor(id)), fit_doses(y ~ x, trend = ~g))
  )
  for (pair in pairs) {
    expect_within(fitted(pair[[1]]), fitted(pair[[2]]), 1e-4)
    expect_fitted_values(pair[[1]], rows[9, ], 9)
  }
})

test_that("a changed `subset` selects among added rows, and a huge response is an error", {
  fit <- update(gp_fit(dist ~ speed, cars[1:30, ], kernel_matern()), newdata = cars[31:50, ])
  selected <- update(fit, subset = dist < 60)
  expect_equal(model.frame(selected)$dist, cars$dist[cars$dist < 60])
  expect_equal(nobs(update(selected, method = "ml")), sum(cars$dist < 60))
  expect_equal(nobs(update(selected, subset = NULL)), 50)
  expect_rkhs_error(update(fit, newdata = data.frame(speed = 9, dist = 1e300)), "row 51.*overflows")
})

test_that("a variable moves every column that is computed from it", {
  fit <- fit_doses(y ~ log(x) + I(x^2) + factor(dose))
  fit <- update(fit, newdata = data.frame(x = 9, dose = 1e5, y = 5))
  rows <- rbind(dose_rows[c("x", "dose")], c(9, 1e5))
  effects <- gp_effects(fit, "x")
  expect_equal(range(effects$value), c(1, 9))
  expect_equal(effects$fit[7], mean(predict(fit, transform(rows, x = effects$value[7]))))
  expect_equal(gp_effects(fit, "dose")$value, c(5e4, 1e5, 2e5))
  expect_equal(range(gp_effects(fit, "log(x)")$value), log(c(1, 9)))
  point <- gp_suggest(fit, maximum = TRUE, lower = c(x = 1.5), upper = c(dose = 1.5e5))
  expect_identical(point$dose, 100000L)
  expect_within(point$x, pi, 0.6)
  expect_lte(gp_suggest(fit, upper = c(`log(x)` = 1))$`log(x)`, 1)
  expect_rkhs_error(gp_suggest(fit, lower = c(x = -1)), "`log\\(x\\)`")
  grid <- expand.grid(x = 1:9, dose = c(5e4, 1e5, 2e5))
  values <- matrix(predict(fit, grid), 9)
  first_order <- mean((rowMeans(values) - mean(values))^2) / mean((values - mean(values))^2)
  expect_within(gp_sobol(fit, c(x = 1), c(x = 9))$first[1], first_order, 0.01)
})

test_that("results do not depend on where longitudes wrap", {
  east <- data.frame(lon = 170 + 20 * (1:20 * 0.618) %% 1, lat = -25 + 1:20 / 2)
  east$y <- ((east$lon - 184) / 5)^2 + east$lat / 4
  fits <- lapply(list(east, transform(east, lon = (lon + 180) %% 360 - 180)), \(rows) {
    fit_doses(y ~ lonlat(lon, lat), rows)
  })
  points <- lapply(fits, gp_suggest)
  expect_within(points[[2]]$lon, points[[1]]$lon - 360, 0.01)
  expect_equal(gp_effects(fits[[2]]), gp_effects(fits[[1]]), tolerance = 1e-4)
  expect_within(gp_sobol(fits[[2]])$total, gp_sobol(fits[[1]])$total, 1e-3)
  bounded <- gp_suggest(fits[[2]], lower = c(lon = 178), upper = c(lon = -179))
  expect_within(bounded$lon, -179, 1e-3)
})

test_that("a contour needs the offset, and uses it", {
  rows <- data.frame(x = 1:12, e = c(500, 2000, 1000))
  rows$y <- round(rows$e * exp(rows$x / 4 - 4))
  by_term <- fit_doses(y ~ x + offset(log(e)), rows, family = poisson)
  expect_rkhs_error(gp_suggest(by_term, 1, "level", level = 100), "`candidates` with `e`")
  expect_identical(gp_suggest(by_term)$e, 1000)
  fit <- gp_fit(as.double(rows$x), rows$y, kernel_matern(), family = poisson, offset = log(rows$e))
  expect_rkhs_error(gp_suggest(fit, 1, "level", level = 100), "Give `offset`")
  point <- gp_suggest(fit, 1, "level", level = 100, offset = log(1000))
  expect_within(point$x, 4 * (4 + log(0.1)), 0.3)
})

test_that("frequencies count as repeated rows, and rows of weight 0 not at all", {
  counts <- as.data.frame(Titanic)
  fit <- gp_fit(
    Survived ~ Class + Sex + Age,
    counts,
    kernel_matern(),
    weights = Freq,
    method = "ml"
  )
  repeated <- update(fit, data = counts[rep(1:32, counts$Freq), ], weights = NULL)
  expect_equal(gp_effects(fit, "Sex"), gp_effects(repeated, "Sex"), tolerance = 0.02)
  scores <- lapply(list(fit, repeated), \(fit) unlist(gp_cv(fit, 3, refit = FALSE)[1:4]))
  expect_within(scores[[1]], scores[[2]], 0.015)
  expect_length(gp_check(fit)$problems, 0)
  rows <- transform(dose_rows, w = 1 * (x < 7 & g != "hi"))
  expect_equal(
    gp_effects(gp_fit(y ~ x + g, rows, kernel_matern(), weights = w)),
    gp_effects(gp_fit(y ~ x + g, rows, kernel_matern(), subset = w > 0)),
    tolerance = 1e-3
  )
})
