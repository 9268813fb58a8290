test_that("term predictions match the dense reference on every solver", {
  toy <- simulate_toy_data(60, 1)
  terms <- list(
    state_space = list(
      kernel_matern(0.1, 1.5),
      kernel_brownian(2, anchor = c(-1, 1)),
      kernel_brownian(1, anchor = c(-1, 1))
    ),
    state_space = list(
      kernel_periodic(0.3, 1) * kernel_matern(2),
      kernel_brownian(2, anchor = c(-1, 1)),
      kernel_matern(0.1, 0.5)
    ),
    dense = list(
      kernel_matern(0.2),
      kernel_linear(anchor = c(0.5, 1)) * kernel_gaussian(1),
      kernel_cauchy(3)
    ),
    vecchia = list(kernel_matern(0.02), kernel_gaussian(1), kernel_brownian(1, anchor = c(-1, 1))),
    low_rank = list(kernel_gaussian(0.3), kernel_gaussian(1), kernel_cosine(0.2)),
    precise = list(kernel_gaussian(0.3), kernel_brownian(2, anchor = c(-1, 1)), kernel_cosine(0.2))
  )
  weights <- c(0.3, 2, 0.5)
  new <- rbind(toy$new, -0.5, 1.7)
  for (i in seq_along(terms)) {
    kernel <- Reduce(`+`, Map(`*`, weights, terms[[i]]))
    control <- list(neighbours = 60, tolerance = 1e-14)
    fit <- gp_fit(toy$x, toy$y, kernel, ~a, 0.02, 1, solver = names(terms)[i], control = control)
    actual <- predict(fit, new, type = "terms", se.fit = TRUE)
    gram <- kernel_matrix(kernel, toy$x) + diag(0.02, 60)
    for (k in 0:3) {
      # The column is the term minus its mean, or the trend plus the means of all terms. Each term
      # enters through weights of its values at the new and the training points.
      points <- rbind(new, toy$x)
      means <- cbind(matrix(0, 9, 9), matrix(1 / 60, 9, 60))
      contrasts <- if (k == 0) means else diag(1, 9, 69) - means
      covariance <- kernel_matrix(if (k == 0) kernel else weights[k] * terms[[i]][[k]], points)
      expected <- compute_reference_posterior(
        gram,
        tcrossprod(covariance[-(1:9), ], contrasts),
        contrasts %*% tcrossprod(covariance, contrasts),
        toy$y,
        cbind(1, toy$x),
        (k == 0) * cbind(1, new)
      )
      expect_within(
        c(actual$fit[, k + 1], actual$se.fit[, k + 1]),
        c(expected$mean, sqrt(diag(expected$cov))),
        1e-6
      )
    }
    expect_within(logLik(fit), expected$ml, 1e-6)
    joint <- predict(update(fit, solver = "dense"), new, cov = TRUE)
    expect_within(
      c(rowSums(actual$fit), predict(fit, new, cov = TRUE)$cov),
      c(joint$fit, joint$cov),
      1e-6
    )
    expect_within(
      cov(t(simulate_matrix(fit, 20000, seed = 1, newdata = new))),
      joint$cov,
      0.05,
      tcrossprod(joint$se.fit)
    )
    expect_plot_output(plot(fit, "terms"))
  }
})

test_that("terms sum to the linear predictor with approximations, mixtures, families and offsets", {
  toy <- simulate_toy_data(1500)
  rows <- data.frame(
    toy$x,
    y = toy$y,
    count = withr::with_seed(2, rpois(1500, exp(toy$y))),
    o = toy$x[, 1]
  )
  kernel <- kernel_matern(dims = "a") + kernel_matern(nu = 1.5)
  fits <- list(
    gp_fit(y ~ a + b, rows, kernel, solver = "vecchia"),
    gp_fit(y ~ a + b, rows[1:30, ], kernel),
    gp_fit(count ~ a + b + offset(o), rows[1:100, ], kernel, family = poisson)
  )
  for (fit in fits) {
    terms <- predict(fit, rows[1401:1500, ], type = "terms")
    expect_identical(colnames(terms), c("trend", "matern(a)", "matern"))
    expect_within(rowSums(terms), predict(fit, rows[1401:1500, ], type = "link"), 1e-8)
  }
})

test_that("a varying coefficient is recovered", {
  toy <- simulate_toy_data(200)
  y <- sin(4 * toy$x[, 1]) * 3 * (toy$x[, 2] - 0.5) + withr::with_seed(2, rnorm(200, 0, 0.05))
  fit <- gp_fit(
    toy$x,
    y,
    kernel_matern(dims = "a") + kernel_linear("b") * kernel_matern(dims = "a")
  )
  expect_within(predict(fit, toy$new, deriv = c(0, 1)), 3 * sin(4 * toy$new[, 1]), 0.2)
})

test_that("the level covariance is estimated, and a new level is predicted from the prior", {
  withr::local_seed(1)
  rows <- data.frame(t = runif(120), g = gl(3, 40, labels = c("p", "q", "r")))
  rows$y <- ifelse(rows$g == "r", cos(23 * rows$t), c(1, -2, 0)[rows$g] * sin(9 * rows$t)) +
    rnorm(120, 0, 0.1)
  fit <- gp_fit(y ~ t + g, rows, kernel_matern(dims = "t") * kernel_factor(), method = "ml")
  level_covariance <- fit$kernel$terms[[2]]$covariance
  expect_lt(cov2cor(level_covariance)["p", "q"], -0.9)
  fixed_fit <- gp_fit(
    y ~ t + g,
    rows,
    fit$kernel,
    noise_var = fit$noise_var,
    variance = fit$variance
  )
  expect_same_posterior(fit, fixed_fit, rows, 1e-6)
  expect_warning(
    new_level <- predict(fit, data.frame(t = 0.5, g = "s"), se.fit = TRUE),
    class = "rkhs_new_level"
  )
  expect_equal(
    unname(c(new_level$fit, new_level$se.fit^2)),
    c(coef(fit)[[1]], fit$variance * mean(diag(level_covariance)) + vcov(fit))
  )

  default_fit <- gp_fit(y ~ t + g, rows)
  expect_warning(
    errors <- predict(default_fit, data.frame(t = 0.5, g = c("p", "s")), se.fit = TRUE)$se.fit,
    class = "rkhs_new_level"
  )
  expect_gt(errors[2], 3 * errors[1])
  expect_warning(
    updated <- update(default_fit, newdata = data.frame(t = 0.5, g = "s", y = 3)),
    class = "rkhs_new_level"
  )
  expect_within(predict(updated, data.frame(t = 0.5, g = "s")), 3, 0.2)
  expect_rkhs_error(
    predict(update(default_fit, trend = ~g), data.frame(t = 0.5, g = "s")),
    "new level"
  )
})

test_that("gradients of the structured kernels match finite differences", {
  toy <- simulate_toy_data(40)
  data <- read_matrix_data(data.frame(toy$x, g = gl(5, 8)), toy$y, ~1, list(), na.fail)
  kernels <- list(
    kernel_matern(dims = 1:2, rotate = TRUE) + kernel_linear("a") * kernel_brownian(2, "b"),
    kernel_gaussian(dims = 1) * kernel_factor(),
    kernel_factor(rank = 2) * kernel_matern(dims = 1:2) + kernel_factor(rank = 0)
  )
  series <- read_matrix_data(toy$x[, 1], toy$y, ~1, list(), na.fail)
  brownian_sum <- kernel_brownian(2) + kernel_brownian(1) + kernel_matern(nu = 0.5)
  map_instruction_sets(function() {
    for (kernel in kernels) {
      expect_correct_gradient(data, kernel, "bayes", "dense")
      expect_correct_gradient(data, kernel, "reml", "vecchia", neighbours = 40)
    }
    expect_correct_gradient(series, brownian_sum, "ml", "state_space")
    expect_correct_gradient(
      series,
      brownian_sum + kernel_periodic(0.3) * kernel_matern(),
      "ml",
      "cyclic"
    )
  })
})

test_that("gp_effects() computes partial dependence", {
  fit <- gp_fit(breaks ~ wool + tension + order, cbind(warpbreaks, order = 1:54), family = poisson)
  effects <- gp_effects(fit)
  expect_named(effects, c("input", "value", "fit", "lwr", "upr"))
  predict_mean_at_level <- \(level) mean(predict(fit, transform(model.frame(fit), tension = level)))
  expect_equal(
    effects$fit[effects$input == "tension"],
    unname(sapply(c("L", "M", "H"), predict_mean_at_level))
  )
  expect_true(all(effects$lwr < effects$fit & effects$fit < effects$upr))

  fit <- gp_fit(mpg ~ wt, mtcars, trend = ~hp)
  effect <- gp_effects(fit, "hp", level = 0.9)[1, ]
  joint <- predict(fit, transform(mtcars, hp = effect$value), cov = TRUE)
  expect_equal(effect$upr, mean(joint$fit) + qnorm(0.95) * sqrt(mean(joint$cov)))
  expect_rkhs_error(gp_effects(fit, "cyl"), "`wt` and `hp`")
  expect_identical(
    unique(gp_effects(gp_fit(Species ~ Petal.Width, iris))$response),
    levels(iris$Species)
  )
})

test_that("many effect panels fit on one page and preserve par()", {
  toy <- simulate_toy_data(60, 13)
  fit <- gp_fit(toy$x, toy$y, kernel_matern(), method = "ml")
  pages <- file.path(withr::local_tempdir(), "%d.pdf")
  withr::with_pdf(pages, onefile = FALSE, {
    par(cex = 1.5)
    plot(fit)
    expect_identical(par("cex"), 1.5)
  })
  expect_length(list.files(dirname(pages)), 1)
})

test_that("a series is forecast with trend and seasonality, and missing values are interpolated", {
  train <- window(co2, end = c(1992, 12))
  fit <- gp_fit(replace(train, 100:105, NA))
  forecast <- predict(fit, n.ahead = 60, interval = "prediction")
  test <- window(co2, start = 1993)
  expect_equal(tsp(forecast), tsp(test))
  expect_lt(sqrt(mean((forecast[, "fit"] - test)^2)), 2)
  expect_gt(mean(forecast[, "lwr"] < test & test < forecast[, "upr"]), 0.85)
  expect_within(predict(fit)[100:105], c(train[100:105]), 1)
  expect_plot_output(plot(fit, n.ahead = 24))
  expect_plot_output(plot(fit, "terms"))
  expect_length(predict(gp_fit(Nile), n.ahead = 3), 3)
  expect_true(all(predict(gp_fit(discoveries, family = poisson), n.ahead = 3) > 0))
  expect_identical(
    colnames(predict(gp_fit(cbind(mdeaths, fdeaths)), n.ahead = 2)),
    c("mdeaths", "fdeaths")
  )
  expect_rkhs_error(predict(gp_fit(dist ~ speed, cars), n.ahead = 2), "time series")
})
