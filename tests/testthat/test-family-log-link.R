test_that("means under a log link stay within the range of the data", {
  y <- withr::with_seed(1, rpois(60, 300 * exp(-((1:60 - 40) / 8)^2)))
  expect_lt(max(predict(gp_fit(1:60, y, family = poisson), c(-50, 70, 100))), max(y))

  rows <- data.frame(g = gl(10, 5), y = c(numeric(25), withr::with_seed(1, rpois(25, 20))))
  fit <- gp_fit(y ~ (1 | g), rows, family = poisson)
  new <- data.frame(g = c("new", "1", "10"))
  response <- predict(fit, new, se.fit = TRUE)
  expect_lt(response$fit[[1]], max(rows$y))
  expect_relative(sum(fitted(fit)), sum(rows$y), 0.02)
  draws <- as.matrix(simulate(fit, 1e4, 1, new, noise = FALSE))
  expect_within(response$fit, rowMeans(draws), 0.04, response$se.fit)
  expect_relative(response$se.fit[-2], apply(draws, 1, sd)[-2], 0.04)
})

test_that("the moments under a log link are those of the winsorised normal", {
  rows <- data.frame(x = 1:20, o = rep(0:1, 10))
  rows$y <- withr::with_seed(1, rpois(20, exp(2 * sin(rows$x / 2) + rows$o)))
  kernel <- kernel_matern(3)
  fit <- gp_fit(y ~ x, rows, kernel, variance = 3, offset = o, family = poisson, method = "ml")
  new <- data.frame(x = c(3, 10, 22, 100), o = c(0, 0, 5, -5))
  link <- predict(fit, new, type = "link", se.fit = TRUE)
  max_fitted <- max(predict(fit, type = "link") - rows$o)
  limits <- pmax(link$fit + 2, max_fitted + new$o)
  compute_moment <- function(i, k) {
    integrand <- \(z) exp(k * pmin(link$fit[i] + link$se.fit[i] * z, limits[i])) * dnorm(z)
    integrate(integrand, -9, 9, rel.tol = 1e-9, abs.tol = 0)$value
  }
  first <- vapply(1:4, compute_moment, 0, 1)
  response <- predict(fit, new, se.fit = TRUE)
  expect_relative(response$fit, first, 1e-5)
  expect_relative(response$se.fit^2, vapply(1:4, compute_moment, 0, 2) - first^2, 1e-4)
})

test_that("count outputs that are fitted in groups keep their own columns", {
  rates <- 10 * 3^(1:7)
  y <- withr::with_seed(1, matrix(rpois(7 * 12, rep(rates, each = 12)), 12))
  y[cbind(c(1, 2, 2, 2, 3, 3, 1), 1:7)] <- NA
  fit <- gp_fit(1:12, y, kernel_matern(5), family = poisson)
  prediction <- predict(fit, 6, interval = "confidence")
  expect_relative(c(prediction), rep(rates, 3), 0.6)
  expect_relative(c(predict(fit, 6, type = "quantile", p = 0.5)), rates, 0.6)
  expect_relative(c(simulate(fit, 1, 1, 6, noise = FALSE)[[1]]), rates, 0.6)
})

test_that("maximum likelihood with a negligible process matches glm()", {
  fit <- gp_fit(
    am ~ wt,
    mtcars,
    kernel_matern(1),
    ~wt,
    NULL,
    1e-8,
    family = binomial,
    method = "ml"
  )
  expect_relative(coef(fit), coef(glm(am ~ wt, binomial, mtcars)), 0.005)
})
