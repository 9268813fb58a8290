test_that("Gaussian quantiles and cdf are those of the prediction interval", {
  fit <- gp_fit(dist ~ speed, cars, kernel_matern(10), noise_var = 200, variance = 900, trend = ~0)
  new <- data.frame(speed = c(5, 12, NA))
  prior <- \(a, b) 900 * kernel_matrix(kernel_matern(10), a, b)
  weights <- solve(prior(cars$speed, cars$speed) + diag(200, 50), prior(cars$speed, c(5, 12)))
  mean <- c(cars$dist %*% weights, NA)
  sd <- sqrt(1100 - c(colSums(weights * prior(cars$speed, c(5, 12))), NA))
  quantiles <- predict(fit, new, type = "quantile", p = c(0.1, 0.75))
  expect_identical(colnames(quantiles), c("10%", "75%"))
  expect_equal(c(quantiles), qnorm(rep(c(0.1, 0.75), each = 3), mean, sd))
  expect_equal(c(predict(fit, new, type = "cdf", q = 20)), pnorm(20, mean, sd))
})

test_that("a family's cdf integrates over the link, for any value", {
  rows <- withr::with_seed(1, data.frame(x = 1:30, k = rpois(30, 4), z = rgamma(30, 3)))
  rows <- transform(rows, share = plogis(z - 3), is_high = k > 4)
  cdfs <- list(
    k = \(q, eta, phi) ppois(q, exp(eta)),
    z = \(q, eta, phi) pgamma(q, phi, phi / exp(eta)),
    share = \(q, eta, phi) pbeta(q, phi * plogis(eta), phi * plogis(-eta)),
    is_high = \(q, eta, phi) pbinom(q, 1, plogis(eta))
  )
  families <- list(k = poisson, z = Gamma("log"), share = "beta", is_high = binomial)
  for (name in names(cdfs)) {
    fit <- gp_fit(rows$x, rows[[name]], kernel_matern(5), family = families[[name]], method = "ml")
    link <- predict(fit, 7.5, type = "link", se.fit = TRUE)
    values <- c(-1, 0, 0.7, 1, 2.6, 50)
    expected <- vapply(values, FUN.VALUE = 0, function(q) {
      integrand <- \(z) dnorm(z) * cdfs[[name]](q, link$fit + z * link$se.fit, fit$dispersion)
      integrate(integrand, -8, 8)$value
    })
    expect_within(c(predict(fit, 7.5, type = "cdf", q = values)), expected, 1e-4)
  }
})

test_that("several outputs and ordered classes have a predictive distribution", {
  fit <- gp_fit(cbind(mpg, hp) ~ wt, mtcars, kernel_matern())
  quantiles <- predict(fit, mtcars[1:3, ], type = "quantile", p = c(0.025, 0.975))
  expect_equal(c(quantiles), c(predict(fit, mtcars[1:3, ], interval = "prediction")[, , -1]))
  fit <- gp_fit(ordered(cyl) ~ wt, mtcars, kernel_matern())
  cumulative <- t(apply(predict(fit, mtcars[1:3, ]), 1, cumsum))
  expect_equal(c(predict(fit, mtcars[1:3, ], type = "cdf", q = 1:3)), c(cumulative))
  expect_error(predict(fit, type = "quantile"), "needs `p`")
  expect_error(predict(fit, type = "quantile", p = 1), "`p` must be above 0")
  expect_error(predict(fit, q = 1), "take neither")
})

test_that("re.form = NA sets the random effects to 0", {
  fit <- gp_fit(circumference ~ (1 | Tree), Orange, trend = ~age)
  expected <- c(cbind(1, Orange$age) %*% coef(fit))
  expect_equal(unname(predict(fit, Orange["age"], re.form = NA)), expected)
  expect_equal(unname(predict(fit, re.form = ~0)), expected)
  expect_error(predict(fit, re.form = ~ (1 | Tree)), "`re.form`")
})

test_that("na.action treats new rows as for lm()", {
  fit <- gp_fit(dist ~ speed, cars, kernel_matern())
  new <- data.frame(speed = c(5, NA, 9))
  for (rule in list(na.pass, na.omit, na.exclude)) {
    expected <- predict(lm(dist ~ speed, cars), new, na.action = rule)
    expect_identical(is.na(predict(fit, new, na.action = rule)), is.na(expected))
  }
  expect_error(predict(fit, new, na.action = na.fail), "`na.action`")
})

test_that("simulate() draws responses at the rows of the fit", {
  fit <- gp_fit(1:20, rep(c(2, 5), 10), kernel_matern(), family = poisson)
  expect_true(all(simulate_matrix(fit, 5, seed = 1) %% 1 == 0))
  expect_false(any(simulate_matrix(fit, 5, seed = 1, newdata = 1:20) %% 1 == 0))
})
