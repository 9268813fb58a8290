# With negligible process variance, the fit reduces to the linear model `trend`.
fit_trend_only <- function(formula, data, trend, ...) {
  gp_fit(formula, data, kernel_gaussian(1), trend = trend, variance = 1e-10, method = "ml", ...)
}

warpbreaks_data <- transform(warpbreaks, x = seq_len(54) / 54, hours = rep(1:3, 18))

test_that("anova() of mixed models matches lme4", {
  skip_if_not_installed("lme4")
  sleep <- lme4::sleepstudy
  level <- gp_fit(Reaction ~ (1 | Subject), sleep, method = "ml")
  sloped <- update(level, trend = ~Days)
  full <- gp_fit(Reaction ~ (Days | Subject), sleep, trend = ~Days, method = "ml")
  actual <- anova(full, level, sloped)
  reference <- anova(
    lme4::lmer(Reaction ~ 1 + (1 | Subject), sleep, REML = FALSE),
    lme4::lmer(Reaction ~ Days + (1 | Subject), sleep, REML = FALSE),
    lme4::lmer(Reaction ~ Days + (Days | Subject), sleep, REML = FALSE)
  )
  expect_identical(rownames(actual), c("level", "sloped", "full"))
  expect_equal(
    as.matrix(actual),
    as.matrix(reference[names(actual)]),
    tolerance = 1e-5,
    ignore_attr = TRUE
  )
  expect_output(print(actual), "sloped: gp_fit")
})

test_that("anova() tests only fits with nested trends", {
  fit <- \(trend) fit_trend_only(breaks ~ x, warpbreaks_data, trend, family = poisson)
  table <- anova(fit(~x), curve = fit(~ poly(x, 2)), other = fit(~ wool + tension))
  reference <- anova(
    glm(breaks ~ x, poisson, warpbreaks_data),
    glm(breaks ~ poly(x, 2), poisson, warpbreaks_data)
  )
  expect_equal(table$Chisq, c(reference$Deviance, NA), tolerance = 1e-5)
})

test_that("anova() rejects fits whose likelihoods are not comparable", {
  fit <- gp_fit(dist ~ speed, cars, kernel_matern(), method = "ml")
  restricted <- update(fit, method = "reml")
  counts <- update(fit, family = poisson)
  expect_rkhs_error(
    anova(fit, update(fit, subset = speed > 5)),
    "`fit` and `fit 2`.* 50 and 48 rows"
  )
  expect_rkhs_error(anova(fit, update(fit, log(dist) ~ .)), "responses differ")
  expect_rkhs_error(anova(fit, restricted), "REML")
  expect_rkhs_error(anova(restricted, update(restricted, trend = ~speed)), "same `trend`")
  expect_rkhs_error(anova(fit, counts), "probability")
  expect_rkhs_error(anova(counts, update(counts, weights = speed)), "`weights` differ")
  expect_rkhs_error(anova(fit, lm(dist ~ speed, cars)), "`fit 2` must be a fit")
  expect_identical(nrow(anova(restricted, update(restricted, kernel = kernel_gaussian()))), 2L)
  expect_identical(nrow(anova(fit, update(fit, data = cars[50:1, ], family = "student"))), 2L)
})

test_that("Wald tests of the trend match glm()", {
  fit <- fit_trend_only(
    breaks ~ x,
    warpbreaks_data,
    ~ wool + tension + I(2 * (wool == "B")),
    family = poisson
  )
  reference <- glm(breaks ~ wool + tension, poisson, warpbreaks_data)
  columns <- c("estimate", "std.error", "statistic", "p.value")
  expect_equal(
    as.matrix(tidy(fit)[1:4, columns]),
    coef(summary(reference)),
    tolerance = 1e-5,
    ignore_attr = TRUE
  )
  tension <- coef(reference)[3:4]
  wald <- c(tension %*% solve(vcov(reference)[3:4, 3:4], tension))
  # As for drop1(), each of two aliased terms adds nothing to the other.
  expect_equal(anova(fit)$Df, c(1, 0, 2, 0))
  expect_equal(anova(fit)$`F value`[-1], c(NA, wald / 2, NA), tolerance = 1e-5)
  expect_equal(anova(fit, test = "Chisq")$Chisq[-1], c(NA, wald, NA), tolerance = 1e-5)
  expect_identical(family(fit)[c("family", "link")], family(reference)[c("family", "link")])
})

test_that("every fit type has p-values for trend coefficients and none for kernel parameters", {
  for (fit in Filter(\(fit) inherits(fit, "rkhs_gp"), get_example_fits())) {
    table <- tidy(fit)
    expect_identical(is.na(table$p.value), table$component != "trend")
    expect_identical(anova(fit)$`Pr(>F)` <= 1, rep(TRUE, nrow(anova(fit))))
    expect_identical(anova(fit, fit)$AIC, rep(AIC(fit), 2))
  }
})

compute_marginal_means <- function(fit, specs, ...) {
  table <- summary(suppressMessages(emmeans::emmeans(fit, specs, ...)))
  cbind(table[[attr(table, "estName")]], table$SE)
}

test_that("emmeans results match those for glm(), including offsets and transformations", {
  skip_if_not_installed("emmeans")
  reference <- glm(breaks ~ wool * tension + x + offset(log(hours)), poisson, warpbreaks_data)
  fits <- list(
    fit_trend_only(
      breaks ~ x + offset(log(hours)),
      warpbreaks_data,
      ~ wool * tension + x,
      family = poisson
    ),
    gp_fit(
      breaks ~ x,
      warpbreaks_data,
      kernel_gaussian(1),
      ~ wool * tension + x,
      variance = 1e-10,
      method = "ml",
      family = poisson,
      offset = log(hours)
    )
  )
  for (fit in fits) {
    expect_equal(
      compute_marginal_means(
        fit,
        ~tension,
        offset = log(10),
        type = "response",
        data = warpbreaks_data
      ),
      compute_marginal_means(reference, ~tension, offset = log(10), type = "response"),
      tolerance = 1e-5
    )
  }
  expect_equal(
    compute_marginal_means(fits[[1]], ~ wool | tension, at = list(hours = 3)),
    compute_marginal_means(reference, ~ wool | tension, offset = log(3)),
    tolerance = 1e-5
  )
  reference <- lm(log(mpg) ~ factor(cyl) + log(wt), mtcars)
  fit <- fit_trend_only(
    log(mpg) ~ log(wt),
    mtcars,
    ~ factor(cyl) + log(wt),
    noise_var = sigma(reference)^2
  )
  expect_equal(
    compute_marginal_means(fit, ~cyl, type = "response", data = mtcars),
    compute_marginal_means(reference, ~cyl, type = "response"),
    tolerance = 1e-5
  )
})

test_that("emmeans includes the Gaussian process as well as the trend", {
  skip_if_not_installed("emmeans")
  fit <- gp_fit(len ~ dose + supp, ToothGrowth, kernel_matern(), method = "reml")
  grid <- expand.grid(dose = c(0.5, 2), supp = c("OJ", "VC"))
  joint <- predict(fit, grid, cov = TRUE)
  contrasts <- cbind(diag(2), -diag(2))
  actual <- summary(pairs(emmeans::emmeans(fit, ~ supp | dose, at = list(dose = c(0.5, 2)))))
  expect_equal(actual$estimate, c(contrasts %*% joint$fit))
  expect_equal(actual$SE, sqrt(diag(contrasts %*% joint$cov %*% t(contrasts))))
  slopes <- summary(emmeans::emtrends(fit, ~supp, "dose", at = list(dose = 0.5)))
  exact <- predict(fit, grid[c(1, 3), ], deriv = c(1, 0), se.fit = TRUE)
  expect_relative(c(slopes$dose.trend, slopes$SE), c(exact$fit, exact$se.fit), 0.01)
  by_columns <- gp_fit(
    ToothGrowth[c("dose", "supp")],
    ToothGrowth$len,
    kernel_matern(),
    method = "reml"
  )
  expect_equal(compute_marginal_means(by_columns, ~supp), compute_marginal_means(fit, ~supp))
})

test_that("emmeans supports random effects, dates, classes and multiple outputs", {
  skip_if_not_installed("emmeans")
  skip_if_not_installed("lme4")
  oats <- as.data.frame(nlme::Oats)
  fit <- gp_fit(yield ~ (1 | Block / Variety), oats, trend = ~ Variety + nitro, method = "reml")
  reference <- lme4::lmer(yield ~ Variety + nitro + (1 | Block / Variety), oats)
  expect_equal(
    compute_marginal_means(fit, ~Variety),
    compute_marginal_means(reference, ~Variety, lmer.df = "asymp"),
    tolerance = 1e-3
  )

  days <- data.frame(day = as.Date("1973-05-01") + 0:152, airquality)
  fit <- gp_fit(Ozone ~ day, days)
  mean_day <- data.frame(day = mean(days$day[!is.na(days$Ozone)]))
  expect_equal(compute_marginal_means(fit, ~1)[1], predict(fit, mean_day), ignore_attr = TRUE)

  grid_values <- list(Sepal.Length = c(5, 6))
  fit <- gp_fit(Species ~ Sepal.Length, iris, kernel_matern(), method = "ml")
  exact <- predict(fit, data.frame(grid_values), se.fit = TRUE)
  actual <- compute_marginal_means(fit, ~ Sepal.Length * Species, at = grid_values)
  expect_within(actual, cbind(c(exact$fit), c(exact$se.fit)), 0.003)

  fit <- gp_fit(
    cbind(Petal.Length, Petal.Width) ~ Sepal.Length,
    iris,
    kernel_matern(),
    method = "reml"
  )
  exact <- predict(fit, data.frame(grid_values), se.fit = TRUE)
  expect_equal(
    compute_marginal_means(fit, ~ Sepal.Length * rep.meas, at = grid_values),
    cbind(c(exact$fit), c(exact$se.fit))
  )
})

test_that("emmeans matches predict() for every fit type", {
  skip_if_not_installed("emmeans")
  for (fit in Filter(
    \(fit) inherits(fit, "rkhs_gp") && is.null(fit$random),
    build_example_fits()
  )) {
    grid <- emmeans::ref_grid(fit)
    type <- if (identical(fit$family, "multinomial")) "response" else "link"
    expected <- predict(fit, grid@grid[1, ], type = type, se.fit = TRUE)
    expect_equal(summary(grid)$prediction, c(expected$fit), ignore_attr = TRUE)
    expect_relative(summary(grid)$SE, c(expected$se.fit), 0.2)
  }
})

fit_parsnip_engine <- function(model, formula, data, ...) {
  parsnip::fit(parsnip::set_engine(model, "rkhs", ...), formula, data)
}

test_that("the parsnip engine matches predict() on a direct fit", {
  skip_if_not_installed("parsnip")
  values <- \(table) unname(as.matrix(table))
  new <- data.frame(speed = c(5, NA, 20))
  fit <- fit_parsnip_engine(
    parsnip::linear_reg(),
    dist ~ speed,
    cars,
    noise_var = ~speed,
    method = "ml"
  )
  expected <- predict(
    gp_fit(dist ~ speed, cars, noise_var = ~speed, method = "ml"),
    new,
    interval = "prediction",
    level = 0.8
  )
  expect_equal(predict(fit, new)$.pred, unname(expected[, 1]))
  expect_equal(values(predict(fit, new, "pred_int", level = 0.8)), unname(expected[, 2:3]))
  expect_named(
    predict(fit, new, "conf_int", std_error = TRUE),
    c(".pred_lower", ".pred_upper", ".std_error")
  )

  fit <- fit_parsnip_engine(parsnip::poisson_reg(), breaks ~ wool + tension, warpbreaks_data)
  expected <- gp_fit(breaks ~ wool + tension, warpbreaks_data, family = poisson)
  expect_equal(predict(fit, warpbreaks_data)$.pred, unname(fitted(expected)))

  fit <- fit_parsnip_engine(parsnip::logistic_reg(), supp ~ len, ToothGrowth)
  expected <- predict(gp_fit(supp ~ len, ToothGrowth), ToothGrowth, interval = "confidence")
  expect_equal(predict(fit, ToothGrowth, "prob")$.pred_VC, unname(expected[, 1]))
  expect_identical(predict(fit, ToothGrowth)$.pred_class == "VC", unname(expected[, 1] > 0.5))
  expect_equal(predict(fit, ToothGrowth, "conf_int")$.pred_lower_OJ, unname(1 - expected[, 3]))

  # A fold may lack a class.
  iris_with_empty_level <- transform(iris, Species = factor(Species, c("none", levels(Species))))
  fit <- fit_parsnip_engine(
    parsnip::multinom_reg(),
    Species ~ Petal.Width,
    iris_with_empty_level,
    method = "ml"
  )
  expected <- predict(gp_fit(Species ~ Petal.Width, iris, method = "ml"), iris[c(1, 80), ])
  expect_equal(values(predict(fit, iris[c(1, 80), ], "prob")), unname(cbind(0, expected)))
  expect_identical(dim(predict(fit, iris[1, ], "conf_int")), c(1L, 8L))
})

test_that("a workflow with case weights resamples as gp_cv() does", {
  skip_if_not_installed("workflows")
  skip_if_not_installed("rsample")
  rows <- transform(ToothGrowth, fold = 1:3, w = parsnip::importance_weights(rep(1:2, 30)))
  model <- parsnip::set_engine(parsnip::linear_reg(), "rkhs", kernel = kernel_matern())
  workflow <- workflows::add_case_weights(workflows::workflow(len ~ dose + supp, model), w)
  errors <- lapply(rsample::group_vfold_cv(rows, fold)$splits, function(split) {
    held_out <- rsample::assessment(split)
    held_out$len - predict(parsnip::fit(workflow, rsample::analysis(split)), held_out)$.pred
  })
  expected <- gp_cv(
    gp_fit(len ~ dose + supp, rows, kernel_matern(), weights = rep(1:2, 30)),
    rows$fold
  )
  expect_equal(sqrt(mean(unlist(errors)^2)), expected$rmse, tolerance = 1e-4)
})

test_that("geom_smooth() draws the response and its band", {
  skip_if_not_installed("ggplot2")
  cases <- list(
    list(gp_fit, cars, list()),
    list(gp_fit, cars, list(family = poisson)),
    list(gp_fit, mtcars[c("wt", "am")], list(family = binomial)),
    list(sobolev_fit, cars, list(shape = "increasing"))
  )
  for (case in cases) {
    rows <- setNames(case[[2]], c("x", "y"))
    layer <- ggplot2::geom_smooth(method = case[[1]], formula = y ~ x, method.args = case[[3]])
    layer_data <- ggplot2::layer_data(ggplot2::ggplot(rows, ggplot2::aes(x, y)) + layer)
    expected <- predict(
      do.call(case[[1]], c(y ~ x, list(rows), case[[3]])),
      layer_data,
      interval = "conf"
    )
    expect_equal(as.matrix(layer_data[c("y", "ymin", "ymax")]), expected, ignore_attr = TRUE)
  }
})
