sample_unit_cube <- function(n, d = 2) matrix(runif(n * d), n)
evaluate_smooth_surface <- function(x) sin(6 * x[, 1]) + cos(5 * x[, 2])
compute_rmse <- function(a, b) sqrt(mean((a - b)^2))
get_periods <- function(fit) sort(unlist(lapply(get_kernel_leaves(fit$kernel), `[[`, "period")))

# Returns inputs `x`, the generating kernel `truth`, and `free`, its form with unset parameters.
sample_random_model <- function(n) {
  d <- sample(c(1, 2, 5, 10), 1)
  scales <- exp(runif(d, log(0.1), log(2))) * ifelse(seq_len(d) > sample(3, 1), 1000, 1)
  nu <- sample(c(0.5, 2.5, Inf), 1)
  period <- runif(1, 2.5, n / 6)
  radial <- \(x) list(x = x, truth = kernel_matern(scales, nu), free = kernel_matern(nu = nu))
  periodic <- \(x) list(x = x, truth = kernel_periodic(period, 1), free = kernel_periodic())
  switch(
    sample(7, 1),
    radial(sample_unit_cube(n, d)),
    radial(round(sample_unit_cube(n, d) * (3 + 30 * (d == 1))) / (3 + 30 * (d == 1))),
    radial(sample_unit_cube(12, d)[sample(12, n, TRUE), , drop = FALSE] + rnorm(n * d, 0, 0.01)),
    radial(matrix(rlnorm(n * d), n) / 6),
    periodic(sample(5 * n, n)),
    periodic(4 * n * sample(0:3, n, TRUE) + runif(n, 0, n)),
    list(
      x = sample_unit_cube(n, 1),
      truth = 0.8 * kernel_matern(0.6) + 0.2 * kernel_matern(0.04, 1.5),
      free = kernel_matern() + kernel_matern(nu = 1.5)
    )
  )
}

test_that("estimation approximately attains the likelihood of the generating parameters", {
  withr::local_seed(1)
  missed <- vapply(
    1:60,
    function(trial) {
      n <- sample(60:250, 1)
      model <- sample_random_model(n)
      gram <- kernel_matrix(model$truth, model$x) + diag(exp(runif(1, log(1e-4), log(4))), n)
      y <- drop(rnorm(n) %*% chol(gram))
      true_log_likelihood <- compute_reference_posterior(
        gram,
        gram,
        gram,
        y,
        matrix(1, n),
        matrix(1, n)
      )$ml
      fit <- gp_fit(model$x, y, model$free, method = if (trial %% 3 == 0) "ml" else "bayes")
      expect_true(fit$converged)
      # The margin allows for the likelihood lost to the priors.
      logLik(fit) < true_log_likelihood - 5 - NCOL(model$x) / 2
    },
    NA
  )
  expect_lte(sum(missed), 1)
})

test_that("every method detects a signal with a low signal-to-noise ratio", {
  withr::local_seed(8)
  x <- sample_unit_cube(1000)
  y <- evaluate_smooth_surface(x) + rnorm(1000, sd = 2)
  fit <- gp_fit(x, y)
  expect_relative(sigma(fit), 2, 0.05)
  expect_lt(compute_rmse(fitted(fit), evaluate_smooth_surface(x)), 0.3)
  for (method in names(estimation_methods)) {
    set.seed(17)
    x <- runif(1e4)
    fit <- gp_fit(x, sin(6 * x) + rnorm(1e4, sd = 2), method = method)
    expect_lt(compute_rmse(fitted(fit), sin(6 * x)), 0.1)
    set.seed(18)
    x <- runif(300)
    y <- sin(6 * x) + rnorm(300, sd = 2)
    expect_gt(logLik(gp_fit(x, y, method = method)), logLik(lm(y ~ 1)))
  }
})

test_that("an input whose effect has no linear part is not dropped", {
  welch <- function(x) {
    5 * x[, 12] / (1 + x[, 1]) + 5 * (x[, 4] - x[, 20])^2 + x[, 5] + 40 * x[, 19]^3 - 5 * x[, 19]
  }
  withr::local_seed(1)
  new <- sample_unit_cube(500, 20) - 0.5
  for (design in 1:8) {
    x <- sample_unit_cube(100, 20) - 0.5
    # The cubic in input 19 alone has an sd of 0.8.
    expect_lt(compute_rmse(predict(gp_fit(x, welch(x)), new), welch(new)), 0.3)
  }
})

test_that("restarting from another fold's estimates does not substantially raise the likelihood", {
  skip_if_not_installed("MASS")
  folds <- split(seq_len(506), 1:506 %% 4)
  fit_without <- \(rows, ...) gp_fit(medv ~ ., MASS::Boston[-rows, ], kernel_matern(), ...)
  fits <- lapply(folds, fit_without)
  for (k in 1:4) {
    other <- fit_without(folds[[k]], control = list(start = fits[[k %% 4 + 1]]$kernel))
    expect_gt(logLik(fits[[k]]), logLik(other) - 5)
  }
})

test_that("periods are recovered without aliasing from irregular, seasonal and long series", {
  withr::local_seed(3)
  sampled <- list(sort(sample(400, 90)), 365 * rep(0:3, 40) + runif(160, 0, 60), 1:20000)
  for (t in sampled) {
    for (noise in c(if (length(t) < 1000) 0, 0.3)) {
      fit <- gp_fit(t, sin(2 * pi * t / 7) + rnorm(length(t), 0, noise), kernel_periodic())
      expect_relative(get_periods(fit), 7, 1e-3)
    }
  }
  for (method in c("bayes", "ml")) {
    for (noise in c(if (method == "bayes") 0, 0.01, 0.05, 0.05, 0.1, 0.1)) {
      spikes <- (1:120 %% 12 == 0) + rnorm(120, 0, noise)
      fit <- gp_fit(1:120, spikes, kernel_periodic(), method = method)
      expect_relative(get_periods(fit), 12, 0.01)
    }
  }
  t <- sort(sample(1461, 350))
  y <- sin(2 * pi * t / 7) + 2 * cos(2 * pi * t / 365.25) + rnorm(350, 0, 0.3)
  fit <- gp_fit(t, y, kernel_periodic() + kernel_periodic())
  expect_relative(get_periods(fit), c(7, 365.25), 0.01)
})

test_that("a sum or a product gives the same fit in any order", {
  toy <- simulate_toy_data(150)
  a <- kernel_matern(nu = 0.5)
  b <- kernel_gaussian(dims = 1)
  c <- kernel_cauchy(dims = 2)
  one <- gp_fit(toy$x, toy$y, a + b * c)
  other <- gp_fit(toy$x, toy$y, c * b + a)
  expect_identical(predict(one, toy$new, se.fit = TRUE), predict(other, toy$new, se.fit = TRUE))
  expect_identical(one$kernel$weights, rev(other$kernel$weights))
  expect_identical(one$kernel$terms[[1]], other$kernel$terms[[2]])
})

test_that("unidentified parameters are held fixed or reported at a bound", {
  # In a balanced one-way layout, the REML variance of the mean is the between mean square / n.
  layout <- as.data.frame(Orange)
  between <- anova(lm(circumference ~ factor(age) + Tree, layout))["Tree", "Mean Sq"]
  fit <- gp_fit(circumference ~ Tree, layout, trend = ~ C(factor(age), contr.sum), method = "reml")
  expect_relative(vcov(fit)[1, 1], between / 35, 1e-3)

  # A random walk is the limit of the exponential kernel as the length-scale tends to infinity.
  walk <- withr::with_seed(2, cumsum(cumsum(rnorm(80)) / 3 + rnorm(80)))
  fit <- gp_fit(1:80, walk, kernel_matern(nu = 0.5), method = "reml")
  expect_identical(fit$limits[["lengthscale"]], "upper")
})

test_that("a boundary warning is raised once, and only if the bound degrades the fit", {
  for (method in c("bayes", "ml")) {
    withr::local_seed(27)
    expect_warning(gp_fit(1:6, c(1, -1, 0.8, -1.1, 1, -0.9), method = method), "lower limit")

    checkerboard <- expand.grid(a = 1:6, b = 1:6)
    warning_messages <- capture_warnings(gp_fit(
      checkerboard,
      rowSums(checkerboard) %% 2,
      noise_var = 0,
      method = method
    ))
    expect_length(warning_messages, 1)
    expect_match(warning_messages, "`lengthscale\\[a\\]` and `lengthscale\\[b\\]`")

    two_arm_data <- data.frame(x = runif(80), arm = 0:1)
    y <- ifelse(two_arm_data$arm == 1, sin(9 * two_arm_data$x), cos(23 * two_arm_data$x)) +
      rnorm(80, 0, 0.05)
    expect_silent(gp_fit(two_arm_data, y, method = method))
    expect_silent(gp_fit(1:200, rnorm(200), method = method))
  }
})

test_that("NA parameters are estimated and the others stay fixed", {
  toy <- simulate_toy_data(60)
  fit <- gp_fit(toy$x, toy$y, kernel_matern(c(b = 0.3, a = NA)), method = "ml")
  expect_identical(fit$kernel$lengthscale[["b"]], 0.3)
  expect_named(coef(fit, "kernel"), c("lengthscale[a]", "variance", "noise_var"))
  compute_profile_likelihood <- \(scale) {
    c(logLik(gp_fit(toy$x, toy$y, kernel_matern(c(scale, 0.3)), method = "ml")))
  }
  expect_within(
    logLik(fit),
    optimize(compute_profile_likelihood, c(0.1, 2), maximum = TRUE)$objective,
    1e-4
  )
  expect_identical(kernel_matern(NA, NA), kernel_matern(nu = NULL))
  expect_rkhs_error(kernel_matrix(kernel_matern(c(NA, 0.3)), toy$x), "`lengthscale` is NULL or NA")
  expect_plot_output(plot(kernel_matern(c(NA, 0.3))))
})

test_that("control$start sets the initial parameters", {
  toy <- simulate_toy_data(60)
  start <- 0.7 * kernel_matern(c(0.2, 0.9)) + 0.3 * kernel_gaussian(2)
  control <- list(start = start, maxit = 0)
  expect_warning(
    fit <- gp_fit(toy$x, toy$y, kernel_matern() + kernel_gaussian(), control = control),
    "did not converge"
  )
  expect_equal(kernel_matrix(fit$kernel, toy$x), kernel_matrix(start, toy$x))

  y <- sin(2 * pi * 1:100 / 7.3) + sin(2 * pi * 1:100 / 17) + cos(97 * 1:100) / 10
  for (period in c(7.3, 17)) {
    fit <- gp_fit(1:100, y, kernel_periodic(), control = list(start = kernel_periodic(period)))
    expect_relative(get_periods(fit), period, 0.02)
  }
  for (scale in c(1e-4, 1e5)) {
    fit <- gp_fit(toy$x, toy$y, control = list(start = kernel_matern(scale)))
    expect_within(logLik(fit), logLik(gp_fit(toy$x, toy$y, kernel_matern())), 0.01)
  }
  expect_rkhs_error(
    gp_fit(toy$x, toy$y, kernel_matern(), control = list(start = start)),
    "`control\\$start` must have"
  )
  expect_rkhs_error(gp_fit(toy$x, toy$y, control = list(start = 1)), "start` must be a kernel")
})

test_that("a signal above the low-rank solver's resolution is not attributed to noise", {
  withr::local_seed(1)
  x <- matrix(runif(12000), ncol = 2)
  y <- sin(40 * x[, 1]) * cos(40 * x[, 2]) + rnorm(6000, 0, 0.3)
  expect_relative(sigma(gp_fit(x, y, kernel_gaussian())), 0.3, 0.05)
})

test_that("`product = TRUE` and an explicit product of kernels give the same estimates", {
  data <- simulate_toy_data(60, 4)
  product_fit <- gp_fit(data$x, data$y, kernel_matern(product = TRUE))
  factorwise_fit <- gp_fit(data$x, data$y, Reduce(`*`, lapply(1:4, \(j) kernel_matern(dims = j))))
  expect_same_posterior(factorwise_fit, product_fit, data$new, 1e-6)
})

test_that("a sum fits at least as well as each of its terms alone", {
  terms <- list(kernel_brownian(2), kernel_brownian(1), kernel_matern(nu = 1 / 2))
  for (values in list(WWWusage[1:60], WWWusage[1:81], WWWusage[1:90], BJsales[1:80], uspop)) {
    series <- ts(c(values))
    for (method in c("bayes", "ml")) {
      alone <- vapply(terms, \(term) logLik(gp_fit(series, kernel = term, method = method)), 0)
      # The margin allows for the likelihood lost to the priors.
      expect_gt(
        logLik(gp_fit(series, method = method)),
        max(alone) - if (method == "ml") 0.1 else 1
      )
    }
  }
  expect_within(predict(gp_fit(ts(WWWusage[1:81])), n.ahead = 3), c(132, 144, 155), 2)
})

test_that("jittered inputs identify a period shorter than their gaps, and add no aliases", {
  withr::local_seed(1)
  for (period in c(0.97, 0.7, 0.43, 0.12, 7)) {
    x <- sample(600, 150) + runif(150, 0, 0.25)
    fit <- gp_fit(x, sin(2 * pi * x / period) + rnorm(150, 0, 0.3), kernel_periodic())
    expect_relative(get_periods(fit), period, 1e-3)
  }
  for (trial in 1:5) {
    x <- 1:120 + rnorm(120, 0, 0.02)
    fit <- gp_fit(x, sin(2 * pi * x / 12) + rnorm(120, 0, 0.5), kernel_periodic())
    # A function of period 12 also has the period 24. Its aliases are all below 2.
    expect_within(min(abs(get_periods(fit) / c(12, 24) - 1)), 0, 0.01)
  }
})
