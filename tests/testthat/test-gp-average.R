get_mixture <- function(fit) get_predictor(fit)$hyperparameter_mixture

test_that("the hyperparameter mixture approximates the posterior computed by quadrature", {
  withr::local_seed(1)
  x <- runif(14)
  y <- sin(6 * x) + rnorm(14, 0, 0.2)
  new <- c(0.1, 0.5, 0.9, 1.15)
  # The priors of ?gp_fit.
  penalty <- function(z, s, lower_slope, upper_slope) {
    tail_slope <- if (z < 0) lower_slope else upper_slope
    tail_slope * (sqrt((tail_slope * s^2 / 2)^2 + z^2) - tail_slope * s^2 / 2)
  }
  grid <- expand.grid(scale = seq(-4, 4, 0.2), ratio = seq(-14, 3, 0.4))
  nodes <- Map(grid$scale, grid$ratio, f = function(scale, ratio) {
    kernel <- kernel_matern(diff(range(x)) / 2 * exp(scale))
    gram <- kernel_matrix(kernel, x) + diag(exp(ratio), 14)
    node <- compute_reference_posterior(
      gram,
      kernel_matrix(kernel, x, new),
      kernel_matrix(kernel, new),
      y,
      cbind(x^0),
      cbind(new^0)
    )
    quadratic_form <- sum((y - node$beta) * solve(gram, y - node$beta))
    criterion <- 14 * log(quadratic_form) + c(determinant(gram)$modulus)
    prior <- penalty(scale, 1, 4, 0.5) + penalty(ratio + 3, 4, 0.3, 0.3)
    c(exp(-(criterion + prior) / 2), node$mean, node$mean^2 + quadratic_form / 11 * diag(node$cov))
  })
  nodes <- do.call(rbind, nodes)
  moments <- colSums(nodes[, 1] * nodes[, -1]) / sum(nodes[, 1])
  sd <- sqrt(moments[5:8] - moments[1:4]^2)

  fit <- gp_fit(x, y, kernel_matern())
  actual <- predict(fit, new, se.fit = TRUE)
  plug_in <- predict(gp_fit(x, y, fit$kernel, ~1, fit$noise_var, fit$variance), new, se.fit = TRUE)
  expect_within(actual$fit, moments[1:4], 0.2, sd)
  expect_relative(actual$se.fit, sd, 0.15)
  expect_lt(mean(abs(log(actual$se.fit / sd))), mean(abs(log(plug_in$se.fit / sd))) / 2)
})

test_that("means, sds, covariances, draws, derivatives and fitted values use the same mixture", {
  data <- simulate_toy_data(15)
  fit <- gp_fit(data$x, data$y, kernel_matern())
  expect_output(print(fit), "averaged over 32")
  joint <- predict(fit, data$new, cov = TRUE)
  expect_relative(sqrt(diag(joint$cov)), predict(fit, data$new, se.fit = TRUE)$se.fit, 1e-10)
  draws <- as.matrix(simulate(fit, 20000, seed = 1, newdata = data$new))
  expect_within(rowMeans(draws), joint$fit, 0.03, joint$se.fit)
  expect_within(cov(t(draws)), joint$cov, 0.06, tcrossprod(joint$se.fit))
  band <- predict(fit, data$new, interval = "prediction")
  noisy <- as.matrix(simulate(fit, 20000, seed = 1, newdata = data$new, noise = TRUE))
  expect_relative(apply(noisy, 1, sd), (band[, "upr"] - band[, "fit"]) / qnorm(0.975), 0.03)
  expect_within(fitted(fit), predict(fit, data$x), 1e-9)
  predict_shifted <- \(h) predict(fit, t(t(data$new) + c(h, 0)))
  expect_within(
    predict(fit, data$new, deriv = c(1, 0)),
    (predict_shifted(1e-5) - predict_shifted(-1e-5)) / 2e-5,
    1e-6
  )
})

test_that("the mixture interpolates noise-free data on the dense and precise solvers", {
  data <- simulate_toy_data(25, 3, noise = 0)
  responses <- list(dense = sin(5 * rowSums(data$x)), precise = exp(data$x %*% c(0.5, 0.1, 0.3)))
  for (solver in names(responses)) {
    y <- drop(responses[[solver]])
    fit <- gp_fit(data$x, y, noise_var = 0)
    expect_identical(fit$solver, solver)
    expect_length(get_mixture(fit), 32)
    at_training <- predict(fit, data$x, se.fit = TRUE)
    expect_within(at_training$fit, y, 1e-8)
    expect_lt(max(at_training$se.fit), 1e-5)
  }
})

test_that("no mixture is built without priors, with fixed length-scales, or with many rows", {
  data <- simulate_toy_data(20)
  large_data <- simulate_toy_data(200)
  expect_null(get_mixture(gp_fit(data$x, data$y, method = "ml")))
  expect_null(get_mixture(gp_fit(data$x, data$y, kernel_matern(0.3), noise_var = 0)))
  expect_null(get_mixture(gp_fit(data$x, data$y, kernel_matern(0.3), noise_var = 0.01)))
  expect_null(get_mixture(gp_fit(large_data$x, large_data$y, kernel_matern())))
})

test_that("update() keeps the mixture until the row count exceeds its threshold", {
  data <- simulate_toy_data(200)
  add_rows <- \(fit, rows) update(fit, newdata = data$x[rows, ], newy = data$y[rows])
  for (solver in c("dense", "vecchia")) {
    fit <- gp_fit(data$x[1:15, ], data$y[1:15], kernel_matern(), solver = solver)
    updated <- add_rows(fit, 16:25)
    component_means <- lapply(get_mixture(fit), function(component) {
      variance <- component$likelihood$variance * get_predictor(fit)$coding$scale^2
      kernel <- kernel_matern(component$kernel$values[1:2])
      noise <- variance * component$likelihood$noise_ratio
      predict(gp_fit(data$x[1:25, ], data$y[1:25], kernel, ~1, noise, variance), data$new)
    })
    expect_within(predict(updated, data$new), Reduce(`+`, component_means) / 32, 1e-7)
    expect_same_posterior(add_rows(add_rows(fit, 16:20), 21:25), updated, data$new, 1e-7)
    expect_null(get_mixture(add_rows(fit, 16:200)))
  }
})

test_that("with few rows, Bayesian intervals keep their coverage and ML intervals undercover", {
  withr::local_seed(2)
  f <- \(x) sin(6 * x[, 1]) + cos(5 * x[, 2])
  coverage <- replicate(25, {
    x <- matrix(runif(25 * 12), 25)
    new <- matrix(runif(200 * 12), 200)
    y <- f(x) + rnorm(25, 0, 0.2)
    truth <- f(new) + rnorm(200, 0, 0.2)
    vapply(c("bayes", "ml"), FUN.VALUE = 0, function(method) {
      band <- predict(suppressWarnings(gp_fit(x, y, method = method)), new, interval = "prediction")
      mean(band[, "lwr"] <= truth & truth <= band[, "upr"])
    })
  })
  expect_gt(mean(coverage["bayes", ]), 0.9)
  expect_lt(mean(coverage["ml", ]), 0.8)
})
