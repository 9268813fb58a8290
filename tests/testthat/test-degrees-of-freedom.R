# With negligible process variance, the fit reduces to the linear model `trend`.
fit_without_process <- function(formula, data, trend, ...) {
  gp_fit(formula, data, kernel_gaussian(1), trend, variance = 1e-10, method = "reml", ...)
}

oats <- transform(as.data.frame(nlme::Oats), nitro = factor(nitro))
looms <- transform(warpbreaks, x = sin(1:54))

fit_split_plot <- function(...) {
  gp_fit(yield ~ (1 | Block / Variety), oats, trend = ~ Variety * nitro, ...)
}

test_that("a linear model has the t tests and intervals of lm()", {
  rows <- looms[seq(1, 54, 4), ]
  fit <- fit_without_process(breaks ~ x, rows, ~ tension + x)
  reference <- lm(breaks ~ tension + x, rows)
  columns <- c("Estimate", "Std. Error", "t value", "Pr(>|t|)")
  expect_within(summary(fit)$coefficients[, columns], coef(summary(reference)), 1e-3)
  expect_relative(tidy(fit)$df[1:4], df.residual(reference), 2e-3)
  expect_equal(confint(fit), confint(reference), tolerance = 1e-3)
})

test_that("a split plot has the F tests of aov(), in anova() and emmeans", {
  strata <- summary(aov(yield ~ Variety * nitro + Error(Block / Variety), oats))
  expected <- rbind(strata[[2]][[1]][1, ], strata[[3]][[1]][1:2, ])
  fit <- fit_split_plot(method = "reml")
  table <- anova(fit)[-1, ]
  expect_equal(table$Df, expected$Df)
  expect_relative(table$`Den Df`, c(10, 45, 45), 2e-3)
  expect_relative(table$`F value`, expected$`F value`, 1e-3)
  expect_within(table[[ncol(table)]], expected$`Pr(>F)`, 1e-3)
  # The default's weak priors change the result little.
  expect_within(anova(fit_split_plot())$`Pr(>F)`[-1], expected$`Pr(>F)`, 2e-3)
  skip_if_not_installed("emmeans")
  expect_relative(emmeans::joint_tests(fit)$df2, c(10, 45, 45), 2e-3)
  contrasts <- summary(pairs(suppressMessages(emmeans::emmeans(fit, ~Variety))))
  expect_relative(contrasts$df, 10, 2e-3)
})

test_that("a variance from two strata has the degrees of freedom of Satterthwaite's formula", {
  squares <- anova(lm(yield ~ Block + Variety * nitro + Block:Variety, oats))
  terms <- squares[c("Block:Variety", "Residuals"), "Mean Sq"] * c(1, 3)
  table <- tidy(fit_split_plot(method = "reml"))
  expect_relative(table$df[2], sum(terms)^2 / sum(terms^2 / c(10, 45)), 2e-3)
})

test_that("tests are of type II, and do not depend on reference levels or contrasts", {
  rows <- looms[-c(1:5, 30, 50), ]
  table <- anova(fit_without_process(breaks ~ x, rows, ~ wool * tension))
  expected <- c(
    anova(lm(breaks ~ tension * wool, rows))["wool", "F value"],
    anova(lm(breaks ~ wool * tension, rows))[2:3, "F value"]
  )
  expect_relative(table$`F value`[-1], expected, 1e-3)
  fit_groups <- \(rows) gp_fit(breaks ~ (1 | g), rows, trend = ~ wool * tension)
  rows$g <- factor(seq_len(nrow(rows)) %/% 4)
  recoded <- transform(rows, wool = relevel(wool, "B"), tension = ordered(tension))
  expect_equal(anova(fit_groups(recoded)), anova(fit_groups(rows)), tolerance = 1e-3)
})

test_that("with an empty cell, only estimable functions are tested", {
  rows <- subset(looms, wool != "A" | tension != "L")
  fit <- fit_without_process(breaks ~ x, rows, ~ wool * tension)
  reference <- lm(breaks ~ wool * tension, rows)
  expected <- rbind(anova(lm(breaks ~ tension * wool, rows))["wool", ], anova(reference)[2:3, ])
  expect_equal(anova(fit)$Df[-1], expected$Df)
  expect_relative(anova(fit)$`F value`[-1], expected$`F value`, 1e-3)
  expect_equal(confint(fit), confint(reference), tolerance = 1e-3)
  expect_identical(is.na(summary(fit)$coefficients[, "df"]), is.na(coef(reference)))
})

test_that("a formula for `noise_var` reports each level's variance, and gives Welch's test", {
  withr::local_seed(1)
  rows <- data.frame(x = runif(24), g = gl(2, 1, 24, c("a", "b")), y = rnorm(24) * c(1, 3))
  fit <- fit_without_process(y ~ x, rows, ~g, noise_var = ~g)
  table <- tidy(fit)
  noise <- table[table$component == "noise", ]
  expect_identical(noise$term, c("noise_var[g = a]", "noise_var[g = b]"))
  expect_relative(noise$estimate, c(tapply(rows$y, rows$g, var)), 1e-3)
  expect_output(print(summary(fit)), "noise_var[g = b]", fixed = TRUE)
  # The dispersion predictor has the information of 12 rows per level, where Welch has 11.
  welch <- t.test(y ~ g, rows)
  expect_relative(table$df[2], welch$parameter * 12 / 11, 0.01)
  expect_relative(abs(table$statistic[2]), abs(welch$statistic), 1e-3)
})

test_that("large counts have the degrees of freedom of their clusters", {
  withr::local_seed(2)
  rows <- data.frame(arm = gl(2, 24), g = gl(6, 8))
  rows$y <- rpois(48, exp(6 + rnorm(6)[rows$g]))
  fit <- gp_fit(y ~ (1 | g), rows, trend = ~arm, family = poisson, method = "reml")
  means <- c(tapply(rows$y, rows$g, \(y) log(mean(y))))
  expected <- t.test(means[1:3], means[4:6], var.equal = TRUE)
  expect_relative(unlist(tidy(fit)[2, c("df", "p.value")]), c(4, expected$p.value), 0.02)
})

test_that("many rows in few clusters keep the degrees of freedom of the clusters", {
  withr::local_seed(3)
  rows <- data.frame(arm = gl(2, 3000), g = gl(6, 1000), z = rnorm(6000), rare = 1:6000 == 77)
  rows$y <- rnorm(6)[rows$g] + rnorm(6000)
  df <- tidy(gp_fit(y ~ (1 | g), rows, trend = ~ arm + z + rare, method = "reml"))$df
  expect_relative(df[2], 4, 0.01)
  expect_relative(df[3:4], 5992, 0.2)
})

test_that("many rows without a gradient have a finite covariance of the parameters", {
  withr::local_seed(1)
  x <- runif(1e5)
  fit <- gp_fit(x, sin(9 * x) + rnorm(1e5), kernel_matern())
  errors <- sqrt(diag(vcov(fit, "kernel"))) / coef(fit, "kernel")
  expect_true(all(is.finite(errors)))
  expect_relative(errors[["noise_var"]], sqrt(2 / 1e5), 0.01)
})

test_that("the degrees of freedom of a query match dense algebra", {
  withr::local_seed(4)
  x <- seq(0, 1, length.out = 14)
  y <- sin(6 * x) + rnorm(14, 0, 0.3)
  fit <- gp_fit(x, y, kernel_gaussian(0.3), trend = ~0, method = "reml")
  correlation <- kernel_matrix(kernel_gaussian(0.3), c(0.4, x))
  compute_moments <- function(theta) {
    covariance <- exp(theta[1]) * correlation
    weights <- solve(covariance[-1, -1] + diag(exp(theta[2]), 14), covariance[-1, 1])
    c(sum(weights * y), covariance[1, 1] - sum(weights * covariance[-1, 1]))
  }
  compute_deviance <- function(theta) {
    covariance <- exp(theta[1]) * correlation[-1, -1] + diag(exp(theta[2]), 14)
    c(determinant(covariance)$modulus) + sum(y * solve(covariance, y))
  }
  theta <- log(coef(fit, "kernel"))
  variance <- compute_moments(theta)[2]
  jacobian <- apply(diag(1e-5, 2), 2, \(h) compute_moments(theta + h) - compute_moments(theta - h))
  jacobian <- jacobian / 2e-5
  terms <- diag(jacobian %*% solve(optimHess(theta, compute_deviance) / 2, t(jacobian)))
  expected <- 2 / (1 - (1 - terms[2] / variance^2) / (1 + 2 * terms[1] / variance))
  functionals <- infer_link(fit, c(build_query_rows(fit, 0.4), term = 1))
  expect_relative(functionals$covariance, variance, 1e-8)
  expect_relative(compute_marginal_df(functionals$sensitivity), expected, 0.01)
})

test_that("outputs with shared noise have no more degrees of freedom than rows", {
  withr::local_seed(5)
  rows <- data.frame(a = runif(30), b = runif(30), u = rnorm(30, 0, 0.5))
  rows <- transform(rows, y = sin(5 * a) + u + rnorm(30, 0, 0.1), z = rnorm(30, u, 0.5))
  fit <- gp_fit(cbind(y, z) ~ a, rows, kernel_matern(), trend = ~b)
  table <- tidy(fit)
  df <- table$df[table$term %in% c("y:b", "z:b")]
  expect_identical(df > 10 & df <= 30 - 2, c(TRUE, TRUE))
})

test_that("joint_tests() of a multinomial fit tests the probabilities that can vary", {
  skip_if_not_installed("emmeans")
  counts <- expand.grid(class = gl(3, 1), g = gl(2, 1))
  counts$n <- c(300, 200, 100, 260, 220, 120)
  fit <- gp_fit(
    class ~ g,
    counts,
    kernel_gaussian(1),
    ~g,
    weights = n,
    variance = 1e-10,
    method = "ml",
    family = "multinomial"
  )
  table <- suppressWarnings(emmeans::joint_tests(fit)) # emmeans divides by 0 confounded df
  expect_identical(table$`model term`, c("class", "g:class"))
  expect_equal(table$df1, c(2, 2))
  # The covariance comes from draws, so it has a sampling error.
  expect_relative(table$F.ratio[2], chisq.test(matrix(counts$n, 3))$statistic / 2, 0.1)
})

test_that("the default method estimates by REML, and reports the full log-likelihood", {
  fit <- gp_fit(breaks ~ x, looms, kernel_matern(1), trend = ~ wool * tension)
  covariance <- fit$variance * kernel_matrix(fit$kernel, looms$x) + diag(fit$noise_var, 54)
  basis <- model.matrix(~ wool * tension, looms)
  residuals <- looms$breaks - basis %*% coef(fit)
  squares <- sum(residuals * solve(covariance, residuals))
  expect_relative(squares, 54 - 6, 1e-8)
  expect_equal(c(logLik(fit)), -(c(determinant(2 * pi * covariance)$modulus) + squares) / 2)
})
