evaluate_branin <- function(x) {
  (x[2] - 5.1 / (4 * pi^2) * x[1]^2 + 5 / pi * x[1] - 6)^2 +
    10 * (1 - 1 / (8 * pi)) * cos(x[1]) +
    10
}

build_test_plan <- function(fit, criterion, level = NULL) {
  predictor <- get_predictor(fit)
  new_acquisition_plan(predictor, get_design_space(predictor, NULL, NULL), criterion, level, FALSE)
}

test_that("acquisition functions match numerical integration", {
  for (noise in c(0, 0.3)) {
    goal <- list(noise = noise, level = 1, sign = 1, exploration_weight = 1)
    for (mean in c(-2, 1, 1.5, 4)) {
      # After observing y, the posterior mean is mean + (y - mean) v/(v + noise), with v = 0.5.
      gain <- function(y) {
        pmax(1 - mean - (y - mean) * 0.5 / (0.5 + noise), 0) * dnorm(y, mean, sqrt(0.5 + noise))
      }
      expected <- integrate(
        gain,
        -Inf,
        mean + (1 - mean) * (0.5 + noise) / 0.5,
        rel.tol = 1e-10,
        abs.tol = 0
      )
      expect_relative(
        exp(acquisition_functions$improvement(mean, 0.5, goal)$value),
        expected$value,
        1e-8
      )
      expected <- 0.5^2 / (0.5 + noise) * dnorm(1, mean, sqrt(0.5))
      expect_relative(exp(acquisition_functions$level(mean, 0.5, goal)$value), expected, 1e-12)
    }
  }
  for (z in c(10, 29.9, 30.1, 1e3, 1e6)) {
    scaled <- integrate(\(t) t * exp(-t - (t / z)^2 / 2), 0, Inf, rel.tol = 1e-13)$value
    gain <- compute_log_standard_improvement(-z)
    expect_within(gain$value, dnorm(z, log = TRUE) + log(scaled / z^2), 1e-9, 1 + z^2 * 1e-6)
    tail <- integrate(\(t) exp(-t - (t / z)^2 / 2), 0, Inf, rel.tol = 1e-13)$value
    expect_relative(gain$slope, z * tail / scaled, 1e-9)
  }
})

test_that("the variance criterion equals the reduction in integrated variance after update()", {
  toy <- simulate_toy_data(15)
  fit <- gp_fit(toy$x, toy$y, kernel_matern(0.3), noise_var = 0.01, variance = 1)
  plan <- build_test_plan(fit, "variance")
  grid <- map_unit_cube_to_space(
    plan$space,
    as.matrix(expand.grid(ppoints(80, 0.5), ppoints(80, 0.5)))
  )
  compute_integrated_variance <- \(fit) mean(predict(fit, unname(grid), se.fit = TRUE)$se.fit^2)
  batch <- toy$new[1:3, ]
  expected <- compute_integrated_variance(fit) -
    compute_integrated_variance(update(fit, newdata = batch, newy = 1:3))
  actual <- build_imse_objective(plan, generate_reference_points(plan$space), 1:2)(batch)$value
  expect_relative(exp(actual), expected, 0.03)

  compute_variance_reduction <- \(x) {
    compute_integrated_variance(fit) -
      compute_integrated_variance(update(fit, newdata = x, newy = 0))
  }
  best <- max(apply(grid[seq(1, 6400, 37), ], 1, \(x) compute_variance_reduction(unname(x))))
  expect_gt(compute_variance_reduction(gp_suggest(fit, 1, "variance")), 0.98 * best)
})

test_that("acquisition gradients match finite differences", {
  toy <- simulate_toy_data(20)
  fits <- list(
    gp_fit(toy$x, toy$y),
    gp_fit(toy$x, toy$y, kernel_matern(0.5, 1 / 2), ~ a + I(b^2), noise_var = 0),
    gp_fit(toy$x, round(exp(toy$y)), family = poisson, method = "ml")
  )
  for (fit in fits) {
    penalized_plan <- build_test_plan(fit, "improvement")
    penalized_plan$feasibility_penalty <- build_feasibility_penalty(
      penalized_plan$space,
      toy$x,
      toy$new[1, , drop = FALSE] + 0.03
    )
    expect_lt(penalized_plan$feasibility_penalty(toy$new[1, , drop = FALSE])$value, 0)
    objectives <- list(
      build_acquisition_objective(penalized_plan, toy$new[0, ], 1:2),
      build_acquisition_objective(build_test_plan(fit, "improvement"), toy$new[3:4, ], 1:2),
      build_acquisition_objective(
        build_test_plan(fit, "level", 0.7),
        toy$new[3, , drop = FALSE],
        1:2
      ),
      build_imse_objective(build_test_plan(fit, "variance"), toy$new[3:7, ], 1:2)
    )
    for (k in 1:4) {
      x <- toy$new[seq_len(1 + (k == 4)), , drop = FALSE]
      evaluate_shifted <- \(i, step) objectives[[k]](replace(x, i, x[i] + step))$value
      finite_differences <- vapply(
        seq_along(x),
        \(i) (evaluate_shifted(i, 1e-5) - evaluate_shifted(i, -1e-5)) / 2e-5,
        0
      )
      expect_within(
        objectives[[k]](x)$gradient,
        finite_differences,
        1e-4,
        1 + abs(finite_differences)
      )
    }
  }
})

test_that("the suggestion has the highest expected improvement on a fine grid", {
  toy <- simulate_toy_data(14, noise = 0)
  grid <- expand.grid(a = 0:100 / 100, b = 0:100 / 100)
  for (solver in c("auto", "vecchia")) {
    fit <- gp_fit(toy$x, toy$y, kernel_matern(), noise_var = 0, solver = solver)
    for (sign in c(1, -1)) {
      expected <- function(new) {
        posterior <- predict(fit, new, se.fit = TRUE)
        z <- (min(sign * toy$y) - sign * posterior$fit) / posterior$se.fit
        posterior$se.fit * (z * pnorm(z) + dnorm(z))
      }
      actual <- gp_suggest(fit, lower = 0, upper = 1, maximum = sign < 0)
      expect_gt(expected(actual), 0.999 * max(expected(grid)))
      best_candidate <- gp_suggest(fit, candidates = grid, maximum = sign < 0)
      expect_identical(best_candidate, grid[which.max(expected(grid)), ], ignore_attr = TRUE)
    }
  }
})

test_that("batch points are distinct and within bounds, even if expected improvement underflows", {
  x <- 0:30 / 30
  fit <- gp_fit(x, x, kernel_matern(2), noise_var = 0)
  withr::local_seed(1)
  seed <- .Random.seed
  for (criterion in c("improvement", "variance", "level")) {
    actual <- gp_suggest(fit, 2, criterion, lower = 0.5, level = if (criterion == "level") 0.71)$x
    expect_true(all(actual >= 0.5 & actual <= 1))
    expect_gt(min(dist(c(actual, x))), 1e-8)
  }
  expect_within(actual[1], 0.71, 0.01)
  expect_identical(.Random.seed, seed)
  expect_within(
    gp_suggest(gp_fit(1e6 * x + 5, 1e-6 * sin(7 * x)), 2)$x,
    1e6 * gp_suggest(gp_fit(x, sin(7 * x)), 2)$x + 5,
    3e3
  )
})

test_that("factors, integers, logicals and dates keep their classes", {
  runs <- withr::with_seed(
    1,
    data.frame(
      x = runif(40),
      k = sample(50, 40, TRUE),
      g = gl(4, 10, labels = letters[1:4]),
      on = runif(40) > 0.5,
      day = as.Date("2020-01-01") + sample(300, 40)
    )
  )
  cost <- \(rows) with(rows, (x - 0.4)^2 + (k / 50 - 0.6)^2 + (g != "c") + on)
  fit <- gp_fit(runs, cost(runs))
  for (criterion in c("variance", "improvement")) {
    actual <- gp_suggest(fit, 2, criterion, upper = list(day = as.Date("2020-03-01")))
    expect_identical(lapply(actual, class), lapply(runs, class))
    expect_true(all(actual$day <= "2020-03-01"))
  }
  expect_lt(cost(actual)[1], 0.01)

  small_fit <- gp_fit(c(1L, 3L, 6L), c(2, 1, 3), kernel_matern(2), noise_var = 0)
  expect_setequal(gp_suggest(small_fit, 3)$x, c(2L, 4L, 5L))
  expect_rkhs_error(gp_suggest(small_fit, 4), "Too few points")
  expect_identical(gp_suggest(small_fit, candidates = c(3, NA, 2.5))$x, 2.5)
  noisy <- update(small_fit, noise_var = 1)
  expect_identical(nrow(gp_suggest(noisy, 4, "variance", candidates = c(3, 4))), 4L)
})

test_that("a suggestion has the non-input variables, and `candidates` may supply them", {
  fit <- gp_fit(mpg ~ wt + (1 | cyl), mtcars[1:24, ], trend = ~hp)
  point <- gp_suggest(fit)
  expect_named(point, c("wt", "hp", "cyl"))
  expect_equal(predict(fit, point), predict(fit, point[1:2], re.form = NA))
  for (criterion in c("improvement", "variance")) {
    actual <- gp_suggest(fit, 2, criterion, candidates = mtcars[25:32, ])
    expect_length(intersect(rownames(actual), rownames(mtcars)[25:32]), 2)
  }
  expect_rkhs_error(gp_suggest(gp_fit(dist ~ speed, cars), criterion = "level"), "`level`")
  expect_rkhs_error(gp_suggest(gp_fit(dist ~ speed, cars), lower = c(sped = 1)), "`speed`")
  expect_rkhs_error(gp_suggest(gp_fit(dist ~ speed, cars), lower = 30), "above `upper`")
  expect_rkhs_error(gp_suggest(get_example_fits()$stacked), "one linear predictor")
})

test_that("gp_optimize() finds the Branin optimum within `budget`, in double precision", {
  withr::local_seed(1)
  call_count <- 0
  evaluate_counted_objective <- function(x, shift) {
    call_count <<- call_count + 1
    shift - evaluate_branin(x)
  }
  best <- gp_optimize(
    evaluate_counted_objective,
    c(u = -5, v = 0),
    c(10, 15),
    35,
    batch = 2,
    maximum = TRUE,
    shift = 3,
    noise_var = 0
  )
  expect_identical(c(call_count, nrow(best$history), nobs(best$fit)), c(35, 35, 35))
  expect_within(best$value, 3 - 5 / (4 * pi), 0.02)
  expect_identical(best$value, max(best$history$value))
  expect_equal(evaluate_counted_objective(best$par, 3), best$value, ignore_attr = TRUE)
  expect_named(best$par, c("u", "v"))
  expect_identical(best$fit$solver, "dense")
  expect_output(print(best), "Maximum after 35 runs")
  expect_plot_output(plot(best))
})

test_that("with noise, the optimum uses the posterior mean, not the best observation", {
  withr::local_seed(1)
  best <- gp_optimize(\(x) 10 * (x - 0.3)^2 + rnorm(1, 0, 0.2), -1, 1, 40, batch = 4)
  expect_within(c(best$par, best$value), c(0.3, 0), 0.12)
  expect_lt(min(best$history$value), best$value - 0.1)
})

test_that("failed evaluations are recorded and their region is avoided", {
  withr::local_seed(1)
  evaluate_partial_objective <- function(x, centre) {
    if (x[1] > 0.7) {
      stop("mesh {broke}")
    } else if (x[2] < 0.1) {
      NA
    } else {
      sum((x - centre)^2)
    }
  }
  interior_history <- gp_optimize(
    evaluate_partial_objective,
    c(0, 0),
    c(1, 1),
    40,
    centre = c(0.5, 0.4)
  )$history
  expect_lt(mean(is.na(interior_history$value[interior_history$batch > 0])), 0.2)
  best <- gp_optimize(evaluate_partial_objective, c(0, 0), c(1, 1), 40, centre = c(0.8, 0.5))
  history <- best$history
  expect_identical(is.na(history$value), history$x1 > 0.7 | history$x2 < 0.1)
  expect_identical(unique(history$error[history$x1 > 0.7]), "mesh {broke}")
  expect_within(best$par, c(0.7, 0.5), 0.02)
  expect_plot_output(plot(best))
  expect_rkhs_error(gp_optimize(\(x) stop("typo"), 0, 1, 30), "first 5 runs: typo")
  expect_warning(failed_result <- gp_optimize(\(x) NA, 0, 1, 8), "No run")
  expect_identical(nrow(failed_result$history), 8L)
})

test_that("random evaluation failures do not exclude the optimum", {
  evaluate_flaky_objective <- \(x) if (runif(1) < 0.2) NA else sum((x - c(0.5, 0.3))^2)
  for (seed in 1:2) {
    best <- withr::with_seed(seed, gp_optimize(evaluate_flaky_objective, c(0, 0), c(1, 1), 40))
    expect_within(best$par, c(0.5, 0.3), 0.01)
  }
})

test_that("an interrupted optimization returns its history and resumes from `start`", {
  withr::local_seed(1)
  call_count <- 0
  evaluate_with_interrupt <- function(x) {
    if ((call_count <<- call_count + 1) == 14) {
      signalCondition(structure(class = c("interrupt", "condition"), list()))
    }
    evaluate_branin(x)
  }
  expect_warning(
    interrupted <- gp_optimize(evaluate_with_interrupt, c(-5, 0), c(10, 15), 20, batch = 2),
    "13 runs.*interrupted"
  )
  expect_identical(interrupted$value, min(interrupted$history$value))
  resumed <- gp_optimize(evaluate_with_interrupt, c(-5, 0), c(10, 15), 20, start = interrupted)
  expect_identical(resumed$history[1:13, ], interrupted$history)
  expect_identical(call_count, 21)

  results <- interrupted$history[c("value", "x2", "x1")]
  expect_identical(
    gp_optimize(evaluate_branin, c(-5, 0), c(10, 15), 14, start = results)$history$x1[1:13],
    results$x1
  )
  expect_identical(
    gp_optimize(evaluate_branin, c(-5, 0), c(10, 15), 14, start = results[-1])$history$value[1:13],
    results$value
  )
  expect_warning(
    aborted <- gp_optimize(evaluate_branin, c(-5, 0), c(10, 15), 20, trend = ~nowhere),
    "nowhere"
  )
  expect_identical(nrow(aborted$history), 7L)
})

test_that("mixed-type inputs are passed as a list, and no discrete point is evaluated twice", {
  withr::local_seed(1)
  cost <- \(p) (p$x - 0.2)^2 + (p$k - 7)^2 / 50 + (p$g != "b")
  best <- gp_optimize(
    cost,
    list(x = 0, k = 1L, g = factor(letters[1:3])),
    list(x = 1, k = 20L, g = NA),
    35
  )
  expect_identical(list(best$par$k, as.character(best$par$g)), list(7L, "b"))
  expect_warning(exhausted <- gp_optimize(\(k) (k - 4)^2, list(1L), list(6L), 10), "Too few points")
  expect_setequal(exhausted$history$x, 1:6)
  expect_identical(nrow(exhausted$history), 6L)
})

test_that("a batch is evaluated on future workers", {
  skip_on_cran()
  skip_if_not_installed("future")
  previous_plan <- future::plan(future::multisession, workers = 2)
  withr::defer(future::plan(previous_plan))
  centre <- 0.3
  best <- gp_optimize(
    \(x) if (x > 0.9) stop(Sys.getpid()) else (x - centre)^2,
    0,
    1,
    12,
    4,
    start = data.frame(x = c(0.95, 0.1))
  )
  expect_false(best$history$error[1] %in% c(NA, Sys.getpid()))
  expect_within(best$par, 0.3, 0.02)
})

evaluate_ishigami <- function(x) sin(x[, 1]) + 7 * sin(x[, 2])^2 + 0.1 * x[, 3]^4 * sin(x[, 1])

test_that("Sobol's indices agree with Ishigami's and the g-function's closed forms", {
  x <- 2 * pi * generate_halton_points(500, 3) - pi
  variance_components <- c((1 + pi^4 / 50)^2 / 2, 49 / 8, 8 * pi^8 / 22500)
  truth <- c(
    variance_components[1:2],
    0,
    variance_components[1] + variance_components[3],
    variance_components[2:3]
  ) /
    sum(variance_components)
  for (kernel in list(kernel_gaussian(), kernel_matern(), kernel_matern(product = TRUE))) {
    actual <- gp_sobol(gp_fit(x, evaluate_ishigami(x), kernel), -pi, pi)
    expect_within(c(actual$first, actual$total), truth, 0.015)
  }
  expect_plot_output(plot(actual))

  a <- c(0, 1, 4.5, 99)
  x <- generate_halton_points(500, 4)
  y <- apply((abs(4 * t(x) - 2) + a) / (1 + a), 2, prod)
  actual <- gp_sobol(gp_fit(x, y), 0, 1)
  partial_variances <- 1 / 3 / (1 + a)^2
  truth <- c(
    partial_variances,
    partial_variances * prod(1 + partial_variances) / (1 + partial_variances)
  ) /
    (prod(1 + partial_variances) - 1)
  expect_within(c(actual$first, actual$total), truth, 0.02)
})

test_that("closed-form Sobol variances match quasi-Monte Carlo estimates, including factors", {
  toy <- simulate_toy_data(50)
  x <- data.frame(toy$x, g = gl(5, 10), k = 1:2)
  y <- toy$y * as.integer(x$g) + x$k
  for (kernel in list(
    kernel_gaussian(),
    2 * kernel_matern(0.5, 1 / 2, TRUE),
    kernel_cauchy(0.3, dims = 1) * kernel_cosine(1, dims = 2)
  )) {
    predictor <- get_predictor(gp_fit(x, y, kernel, method = "ml"))
    space <- get_design_space(predictor, c(a = 0.2), NULL)
    monte_carlo_variances <- estimate_pick_freeze_variances(
      cbind(evaluate_posterior(predictor, build_pick_freeze_design(space, 30000, 1))$mean),
      4
    )
    expect_within(
      compute_separable_sobol_variances(predictor, space),
      monte_carlo_variances,
      0.003,
      monte_carlo_variances[1]
    )
  }
  inseparable <- get_predictor(gp_fit(x, y, kernel_matern()))
  expect_null(compute_separable_sobol_variances(inseparable, space))
})

test_that("Sobol intervals match posterior draws and narrow with more observations", {
  x <- cbind(a = c(0.1, 0.9, 0.5, 0.2, 0.7, 0.4), b = c(0.2, 0.3, 0.6, 0.9, 0.95, 0.05))
  fit <- gp_fit(x, 2 * x[, 1] + x[, 2], kernel_gaussian(0.5), noise_var = 0.01, variance = 1)
  grid <- expand.grid(a = ppoints(25, 0.5), b = ppoints(25, 0.5))
  first_order_draws <- vapply(
    simulate(fit, 2000, seed = 1, newdata = grid),
    \(f) var(rep(rowMeans(matrix(f, 25)), 25)) / var(f),
    0
  )
  actual <- gp_sobol(fit, 0, 1, level = 0.8)
  expect_within(
    c(actual$first_lwr[1], actual$first_upr[1]),
    quantile(first_order_draws, c(0.1, 0.9)),
    0.04
  )
  updated_indices <- gp_sobol(update(fit, newdata = grid, newy = 2 * grid$a + grid$b), 0, 1)
  expect_within(c(updated_indices$first_lwr[1], updated_indices$total_upr[1]), 0.8, 0.03)
  expect_rkhs_error(gp_sobol(gp_fit(1:5, rep(2, 5))), "constant")
})

test_that("gp_suggest() and gp_sobol() support every fit with one linear predictor", {
  for (fit in Filter(\(fit) inherits(fit, "rkhs_gp"), get_example_fits())) {
    has_several_predictors <- !is.null(fit$data$outputs) || identical(fit$family, "multinomial")
    if (has_several_predictors || !has_process(fit$data)) {
      pattern <- if (has_several_predictors) "one linear predictor" else "at least one input"
      expect_rkhs_error(gp_suggest(fit), pattern)
      next
    }
    for (criterion in c("improvement", "variance")) {
      x <- t(gp_suggest(fit, 2, criterion)[fit$data$inputs$names])
      expect_true(all(x >= apply(fit$data$x, 2, min) & x <= apply(fit$data$x, 2, max)))
    }
    indices <- gp_sobol(fit)
    expect_true(sum(indices$first) < 1.02 && sum(indices$total) > 0.98)
  }
})
