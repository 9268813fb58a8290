test_that("gradients match finite differences of the objective on every solver", {
  toy <- simulate_toy_data(25)
  x <- toy$x[c(1:25, 1:8, 1:3), ]
  y <- c(toy$y, 5 * cos(5 * x[26:33, 1]), toy$y[1:3] + 0.1)
  deriv <- cbind(rep(c(0, 1, 0), c(25, 8, 3)), 0)
  cases <- expand.grid(kernel = 1:4, method = names(estimation_methods), stringsAsFactors = FALSE)
  general <- list(
    kernel_matern(nu = NULL),
    kernel_matern(product = TRUE, isotropic = TRUE),
    kernel_gaussian(isotropic = TRUE) *
      kernel_periodic(dims = 1) +
      kernel_cauchy() +
      kernel_beta(NULL, dims = 2),
    2 * kernel_cosine() + kernel_sobolev(3, 0:1)
  )
  markov <- list(kernel_matern(), kernel_matern(nu = 1.5) + kernel_matern(), kernel_sobolev(3, 0:1))
  cycles <- list(
    kernel_periodic() * kernel_matern() + kernel_cosine(),
    kernel_cosine() * (kernel_matern(nu = 1.5) + kernel_constant()) * kernel_periodic(0.4),
    kernel_periodic(0.3)
  )
  check_gradient <- function(i, solver, kernels, columns = 1:2, ...) {
    noise_var <- if (i %% 3 == 0) 0.05
    per_row <- list(deriv = if (i %% 5 > 0) deriv[, columns], noise_var = noise_var)
    data <- read_matrix_data(x[, columns, drop = FALSE], y, ~a, per_row, na.fail)
    kernel <- rep_len(kernels, 4)[[cases$kernel[i]]]
    expect_correct_gradient(data, kernel, cases$method[i], solver, noise_var, ...)
  }
  # Each instruction set gets every kernel, and each case runs on one instruction set.
  sets <- instruction_sets()
  for (i in seq_len(nrow(cases))) {
    withr::with_options(list(rkhs.isa = sets[1 + ((i - 1) %/% 4) %% length(sets)]), {
      check_gradient(i, "dense", general)
      check_gradient(i, "vecchia", general, neighbours = 36)
      check_gradient(i, "low_rank", general, tolerance = 1e-14)
      check_gradient(i, "state_space", markov, 1)
      check_gradient(i, "cyclic", cycles, 1)
    })
  }
  for (i in c(2, 7, 9, 16)) {
    check_gradient(i, "precise", list(kernel_gaussian(), kernel_matern()))
  }
})

test_that("gradients are correct for approximate solvers", {
  toy <- simulate_toy_data(400)
  data <- read_matrix_data(toy$x, toy$y, ~1, list(), na.fail)
  expect_correct_gradient(data, kernel_gaussian(), "ml", "low_rank", tolerance = 1e-12)
  expect_correct_gradient(data, kernel_periodic(dims = 1), "ml", "low_rank", tolerance = 1e-12)
  series <- read_matrix_data(toy$x[, 1], toy$y, ~x, list(), na.fail)
  for (method in c("bayes", "reml")) {
    kernel <- kernel_periodic() * kernel_matern() + kernel_cosine() * kernel_matern(nu = 0.5)
    expect_correct_gradient(series, kernel, method, "cyclic")
  }

  toy <- simulate_toy_data(3000)
  data <- read_matrix_data(toy$x, toy$y, ~a, list(), na.fail)
  spec <- new_gp_spec(kernel_matern(), NULL, NULL, "reml", "vecchia", list(neighbours = 20))
  setup <- build_gp_setup(data, spec)
  model <- with_solver(setup$model, setup)
  table <- build_parameter_table(setup, model)
  # Short length-scales select grid-cell knots and long ones pivots; the first theta fixes them.
  for (theta in list(c(-3, -2.5, -3), c(1, 1, 0))) {
    values <- evaluate_objective(model, table, theta + cbind(0, 1e-4 * diag(3), -1e-4 * diag(3)))
    finite_differences <- (values[2:4] - values[5:7]) / 2e-4
    expect_relative(compute_quadratic_model(model, table, theta)$gradient, finite_differences, 1e-4)
  }
  # The second term is excluded from the knot approximation.
  two_scales <- kernel_gaussian(isotropic = TRUE) + kernel_matern(nu = 0.5, isotropic = TRUE)
  setup <- build_gp_setup(data, new_gp_spec(two_scales, NULL, NULL, "bayes", "vecchia", list()))
  model <- with_solver(setup$model, setup)
  table <- build_parameter_table(setup, model)
  steps <- 1e-4 * cbind(0, diag(4), -diag(4))
  values <- evaluate_objective(model, table, c(-1.5, -1, -5, -2) + steps)
  finite_differences <- (values[2:5] - values[6:9]) / 2e-4
  expect_relative(
    compute_quadratic_model(model, table, c(-1.5, -1, -5, -2))$gradient,
    finite_differences,
    1e-4
  )
})

test_that("the default estimate is the posterior mode under the documented priors", {
  toy <- simulate_toy_data(20)
  penalty <- function(z, sd, lower_slope, upper_slope) {
    tail_slope <- ifelse(z < 0, lower_slope, upper_slope)
    sum(tail_slope * (sqrt((tail_slope * sd^2 / 2)^2 + z^2) - tail_slope * sd^2 / 2))
  }
  ranges <- apply(toy$x, 2, \(column) diff(range(column)))
  likelihood <- function(logs) {
    gram <- exp(logs[3]) *
      kernel_matrix(kernel_matern(exp(logs[1:2])), toy$x) +
      diag(exp(logs[4]), 20)
    compute_reference_posterior(gram, gram, gram, toy$y, cbind(rep(1, 20)), cbind(rep(1, 20)))
  }
  # p[5] and p[6] are the hierarchical prior means.
  objective <- function(p) {
    -2 *
      likelihood(p)$ml +
      penalty(c(p[1:2] - log(ranges) - p[5], p[5] - log(sqrt(2) / 2)), 1, 4, 0.5) +
      penalty(c(p[4] - p[3] - p[6], p[6] + 3), 4, 0.3, 0.3)
  }
  best <- optim(c(0, 0, 0, -3, 0, -3), objective, method = "BFGS", control = list(reltol = 1e-14))
  fit <- gp_fit(toy$x, toy$y)
  expect_relative(coef(fit, "kernel"), exp(best$par[1:4]), 0.01)
  expect_within(logLik(fit), likelihood(log(coef(fit, "kernel")))$ml, 1e-8)

  for (noise_var in c(0, 0.01)) {
    variance <- function(method) {
      gp_fit(toy$x, toy$y, kernel_matern(0.3), noise_var = noise_var, method = method)$variance
    }
    expect_relative(variance("bayes"), variance("ml"), 1e-3)
  }
})

test_that("the estimate maximises a dense likelihood, whose Hessian gives vcov()", {
  toy <- simulate_toy_data(50)
  for (method in c("ml", "reml")) {
    likelihood <- function(logs) {
      gram <- exp(logs[3]) *
        kernel_matrix(kernel_matern(exp(logs[1:2])), toy$x) +
        diag(exp(logs[4]), 50)
      compute_reference_posterior(gram, gram, gram, toy$y, cbind(rep(1, 50)), cbind(rep(1, 50)))[[
        method
      ]]
    }
    best <- optim(
      c(0, 0, 0, -3),
      likelihood,
      method = "BFGS",
      hessian = TRUE,
      control = list(fnscale = -1, reltol = 1e-14)
    )
    fit <- gp_fit(toy$x, toy$y, kernel_matern(), method = method)
    expect_true(fit$converged)
    expect_within(logLik(fit), best$value, 1e-5)
    expect_relative(coef(fit, "kernel"), exp(best$par), 0.01)
    expect_relative(
      sqrt(diag(vcov(fit, "kernel"))),
      exp(best$par) * sqrt(diag(solve(-best$hessian))),
      0.02
    )
    expect_equal(AIC(fit), 2 * 5 - 2 * c(logLik(fit)))
  }
})

test_that("leave-one-out estimation maximises the leave-one-out density", {
  toy <- simulate_toy_data(50)
  score <- function(fit) sum(dnorm(toy$y, gp_loo(fit)$mean, gp_loo(fit)$sd, log = TRUE))
  fit <- gp_fit(toy$x, toy$y, method = "loo")
  compute_score_at <- function(p) {
    score(gp_fit(toy$x, toy$y, kernel_matern(p[1:2]), variance = p[3], noise_var = p[4]))
  }
  perturbed_scores <- apply(exp(rbind(diag(4), -diag(4)) / 20), 1, \(change) {
    compute_score_at(unname(coef(fit, "kernel")) * change)
  })
  expect_gt(score(fit), max(perturbed_scores, score(gp_fit(toy$x, toy$y))))
})

test_that("parameters are recovered from simulated data", {
  withr::local_seed(4)
  expect_recovery <- function(truth, model, x, expected, noise = 0.01) {
    y <- drop(crossprod(chol(kernel_matrix(truth, x) + diag(noise, NROW(x))), rnorm(NROW(x))))
    fit <- gp_fit(x, y, model)
    limits <- confint(fit, names(expected), level = 0.999, which = "kernel")
    expect_true(all(
      limits[, 1] < expected & expected < limits[, 2] & limits[, 2] < 30 * limits[, 1]
    ))
    expect_gte(logLik(fit), logLik(gp_fit(x, y, truth, noise_var = noise, variance = 1)))
  }
  expect_recovery(
    kernel_matern(c(0.1, 0.4)),
    kernel_matern(),
    matrix(runif(800), 400),
    c(`lengthscale[x1]` = 0.1, `lengthscale[x2]` = 0.4, noise_var = 0.01)
  )
  expect_recovery(
    kernel_matern(1, 0.8),
    kernel_matern(nu = NULL),
    runif(300, 0, 30),
    c(nu = 0.8, lengthscale = 1)
  )
  expect_recovery(
    kernel_periodic(2.3, 0.6),
    kernel_periodic(),
    runif(150, 0, 30),
    c(period = 2.3, lengthscale = 0.6)
  )
  expect_recovery(kernel_cosine(0.2), kernel_cosine(), runif(60, 0, 30), c(lengthscale = 0.2))
  expect_recovery(
    0.8 * kernel_gaussian(2) + 0.2 * kernel_cauchy(0.1),
    kernel_gaussian() + kernel_cauchy(),
    runif(300, 0, 30),
    c(`weight[2]` = 0.2, `2.lengthscale` = 0.1)
  )
})

test_that("a subsample does not mistake fine structure for noise", {
  withr::local_seed(1)
  x <- runif(900)
  fit <- gp_fit(
    x,
    3 * x^2 + 0.3 * sin(300 * x) + rnorm(900, 0, 0.05),
    kernel_gaussian(),
    solver = "dense"
  )
  expect_relative(sigma(fit), 0.05, 0.15)
})

test_that("estimated weights sum to one, and fixed parameters are unchanged", {
  toy <- simulate_toy_data()
  fit <- gp_fit(
    toy$x,
    toy$y,
    kernel_gaussian(0.3, dims = 1) + kernel_matern(dims = 2),
    variance = 2
  )
  expect_equal(sum(fit$kernel$weights), 1)
  expect_identical(c(fit$kernel$terms[[1]]$lengthscale, fit$variance), c(0.3, 2))
  refitted <- gp_fit(toy$x, toy$y, fit$kernel, noise_var = fit$noise_var, variance = 2)
  expect_within(logLik(refitted), logLik(fit), 1e-9)
})

test_that("rounding error in noise-free grid data is not reported as non-convergence", {
  for (n in c(200, 300)) {
    expect_true(all(vapply(c(0.7, 1), \(rate) gp_fit(1:n, sin(rate * 1:n))$converged, NA)))
  }
})

test_that("active bounds and convergence failures are recorded", {
  expect_warning(
    fit <- gp_fit(1:8, rep(0:1, 4), noise_var = 0),
    "length-scale.*limit",
    class = "rkhs_warning"
  )
  expect_identical(fit$limits, c(lengthscale = "lower"))
  toy <- simulate_toy_data(noise = 0)
  expect_silent(exact <- gp_fit(toy$x, sin(5 * toy$x[, 1]), method = "ml"))
  expect_identical(exact$limits, c(`lengthscale[b]` = "upper", noise_var = "lower"))
  expect_output(print(exact), "At the upper limit: lengthscale[b]", fixed = TRUE)
  expect_true(is.na(vcov(exact, "kernel")["noise_var", "noise_var"]))
  expect_warning(fit <- gp_fit(toy$x, toy$y, control = list(maxit = 1)), "did not converge")
  expect_false(fit$converged)
})

test_that("fits are invariant to units, offsets, row order and the seed", {
  for (seed in 1:3) {
    toy <- simulate_toy_data(c(30, 90, 250)[seed], seed, seed = seed)
    withr::local_seed(seed)
    shuffle <- sample(length(toy$y))
    initial_seed <- .Random.seed
    fit <- gp_fit(toy$x, toy$y, trend = ~a)
    expect_identical(.Random.seed, initial_seed)
    expected <- predict(fit, toy$new, interval = "prediction")
    expect_identical(
      predict(
        gp_fit(toy$x[shuffle, , drop = FALSE], toy$y[shuffle], trend = ~a),
        toy$new,
        interval = "prediction"
      ),
      expected
    )
    transformed_fit <- gp_fit(1e6 * toy$x + 1e9, 1e6 * toy$y, trend = ~a)
    expect_within(
      predict(transformed_fit, 1e6 * toy$new + 1e9, interval = "prediction") / 1e6,
      expected,
      1e-7
    )
    expect_within(logLik(transformed_fit), logLik(fit) - length(toy$y) * log(1e6), 1e-6)
    tiny <- gp_fit(1e-100 * toy$x, 1e-100 * (toy$y + 1e6), trend = ~a)
    expect_within(
      predict(tiny, 1e-100 * toy$new, interval = "prediction") * 1e100 - 1e6,
      expected,
      1e-7
    )
  }
})

test_that("a term that is inactive on a subsample is recovered on the full data", {
  # Two exponential terms with noise include every such ARMA(2, 1) process.
  kernel <- kernel_matern(nu = 0.5) + kernel_matern(nu = 0.5)
  fit <- gp_fit(c(time(treering)), c(treering), kernel, method = "ml")
  expect_gt(logLik(fit), logLik(arima(treering, c(2, 0, 1))) - 0.05)
})
