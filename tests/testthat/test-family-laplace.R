compute_matern_covariance <- function(x, scale, variance) {
  r <- sqrt(5) * as.matrix(dist(x)) / scale
  variance * (1 + r + r^2 / 3) * exp(-r)
}

build_family_objective <- function(case, rows, kernel, method, solver, trend = ~a, ...) {
  per_row <- list(weights = rows$w, offset = rows$o, family = check_family(case$family))
  data <- read_matrix_data(rows[names(rows) %in% c("a", "b")], rows$y, trend, per_row, na.fail)
  setup <- build_gp_setup(
    data,
    new_gp_spec(kernel, 0, NULL, method, solvers[[solver]]$label, list(...))
  )
  model <- with_solver(setup$model, setup, solvers[[solver]], 1e-4)
  model$likelihood$tolerance <- 1e-14
  table <- drop_prior(build_parameter_table(setup, model))
  list(setup = setup, model = model, table = table, theta = 0.3 * sin(seq_along(table$lower)) - 0.4)
}

test_that("log densities and their derivatives match R's densities on every instruction set", {
  for (case in test_families) {
    rows <- simulate_family_data(case)
    eta <- seq(-3, 2.5, length.out = nrow(rows))
    terms <- \(eta, phi = case$phi) compute_family_terms(case$family, rows$y, eta, rows$w, phi)
    map_instruction_sets(function() {
      other <- rev(eta) / 2
      expect_within(
        terms(eta)$value - terms(other, 2 * case$phi)$value,
        case$density(rows$y, eta, rows$w, case$phi) -
          case$density(rows$y, other, rows$w, 2 * case$phi),
        1e-9
      )
      actual <- terms(eta)
      slopes <- Map(
        \(forward, backward) (forward - backward) / 2e-5,
        terms(eta + 1e-5),
        terms(eta - 1e-5)
      )
      expect_within(actual$score, slopes$value, 1e-6, 1 + abs(actual$score))
      expect_within(actual$curvature - actual$excess, -slopes$score, 1e-6, 1 + actual$curvature)
      expect_within(actual$slope, slopes$curvature, 1e-6, 1 + abs(actual$slope))
    })
  }
})

test_that("the latent mode, its sd and the likelihood match the dense reference", {
  for (case in test_families) {
    rows <- simulate_family_data(case)
    fit <- gp_fit(
      y ~ a,
      rows,
      kernel_matern(0.3),
      ~0,
      variance = 0.8,
      weights = w,
      offset = o,
      family = case$family,
      method = "ml"
    )
    phi <- unname(coef(fit, "kernel"))
    dense <- compute_reference_laplace(
      case,
      rows,
      compute_matern_covariance(rows$a, 0.3, 0.8),
      rows$o,
      phi
    )
    linear_predictor <- predict(fit, type = "link", se.fit = TRUE)
    expect_within(linear_predictor$fit, dense$mode, 1e-4)
    expect_relative(linear_predictor$se.fit, sqrt(dense$variance), 1e-3)
    expect_within(c(logLik(fit)), dense$log_lik, 1e-6)
  }
})

test_that("the gradient matches the dense reference with the intercept profiled out", {
  for (case in test_families) {
    rows <- simulate_family_data(case, 25)
    search <- build_family_objective(case, rows, kernel_matern(), "ml", "dense", ~1)
    search$model$sites$trend_prior[] <- 1e-12
    scale <- search$setup$coding$scale
    criterion <- function(theta, intercept) {
      decoded <- set_model_theta(search$model, search$table, theta)
      likelihood <- decoded$model$likelihood
      covariance <- compute_matern_covariance(
        rows$a,
        decoded$values[1],
        likelihood$variance * scale^2
      )
      phi <- likelihood$dispersion * scale^get_response_family(search$setup$data)$powers
      -2 * compute_reference_laplace(case, rows, covariance, rows$o + intercept, phi)$log_lik
    }
    best <- optimize(\(b) criterion(search$theta, b), c(-1.5, 1.5), tol = 1e-6)$minimum
    finite_differences <- apply(1e-3 * diag(length(search$theta)), 2, function(step) {
      (criterion(search$theta + step, best) - criterion(search$theta - step, best)) / 2e-3
    })
    gradient <- compute_quadratic_model(search$model, search$table, search$theta)$gradient
    expect_within(gradient, finite_differences, 1e-3, 1 + abs(finite_differences))
  }
})

test_that("every solver matches the dense solver's criterion and gradient", {
  univariate_kernels <- list(
    state_space = kernel_matern() + kernel_matern(nu = 1 / 2),
    cyclic = kernel_periodic() * kernel_matern(),
    low_rank = kernel_gaussian() * kernel_cosine()
  )
  for (i in seq_along(test_families)) {
    for (solver in c(names(univariate_kernels), "vecchia", "dense")) {
      rows <- simulate_family_data(
        test_families[[i]],
        d = 1 + !solver %in% names(univariate_kernels)
      )
      search <- \(solver, kernel) {
        build_family_objective(
          test_families[[i]],
          rows,
          kernel,
          c("ml", "reml")[1 + (i + nchar(solver)) %% 2],
          solver,
          neighbours = 50,
          tolerance = 1e-13
        )
      }
      fast <- search(solver, univariate_kernels[[solver]] %||% kernel_matern())
      dense <- with_solver(fast$model, fast$setup, solvers$dense)
      steps <- 1e-4 * diag(length(fast$theta))
      values <- \(sign) evaluate_objective(dense, fast$table, fast$theta + sign * steps)
      finite_differences <- (values(1) - values(-1)) / 2e-4
      quadratic_model <- compute_quadratic_model(fast$model, fast$table, fast$theta)
      expect_within(quadratic_model$value, evaluate_objective(dense, fast$table, fast$theta), 1e-5)
      is_coarse <- fast$table$periodic & solver == "low_rank"
      expect_within(
        quadratic_model$gradient,
        finite_differences,
        1,
        ifelse(is_coarse, 0.03, 1e-3) * (1 + abs(finite_differences))
      )
    }
  }
})

test_that("fits to many rows agree with the dense solver's", {
  for (case in test_families[c("logit", "poisson", "gamma", "student", "ordinal")]) {
    for (solver in c("state_space", "low_rank", "vecchia")) {
      rows <- simulate_family_data(case, 700, d = if (solver == "state_space") 1 else 2)
      x <- rows[names(rows) %in% c("a", "b")]
      kernel <- if (solver == "low_rank") kernel_gaussian(0.3) else kernel_matern(0.3)
      fits <- lapply(c(solver, "dense"), function(solver) {
        gp_fit(
          x,
          rows$y,
          kernel,
          variance = 1,
          weights = rows$w,
          solver = solver,
          family = case$family
        )
      })
      linear_predictors <- lapply(
        fits,
        predict,
        x[1:50, , drop = FALSE] + 0.01,
        se.fit = TRUE,
        type = "link"
      )
      expect_within(
        linear_predictors[[1]]$fit,
        linear_predictors[[2]]$fit,
        0.1,
        linear_predictors[[2]]$se.fit
      )
      expect_relative(linear_predictors[[1]]$se.fit, linear_predictors[[2]]$se.fit, 0.05)
      expect_within(c(logLik(fits[[1]])), c(logLik(fits[[2]])), 0.3)
    }
  }
})

test_that("two-site posteriors match quadrature; the variational correction reduces the error", {
  grid <- as.matrix(expand.grid(seq(-7, 7, 0.1), seq(-7, 7, 0.1)))
  prior <- compute_matern_covariance(0:1, 1.5, 2)
  log_prior <- -rowSums(grid %*% solve(prior) * grid) / 2 - log(2 * pi) - log(det(prior)) / 2
  for (case in test_families) {
    rows <- data.frame(x = rep(0:1, each = 8))
    rows$y <- withr::with_seed(5, case$draw(2 * rows$x - 1, 1, case$phi))
    fit_with_method <- function(method) {
      gp_fit(
        y ~ x,
        rows,
        kernel_matern(1.5),
        ~0,
        variance = 2,
        family = case$family,
        method = method
      )
    }
    errors <- vapply(c("ml", "bayes"), FUN.VALUE = 0, function(method) {
      fit <- fit_with_method(method)
      # The quadrature conditions on the dispersion parameters.
      fit$predictors[[1]]$hyperparameter_mixture <- NULL
      densities <- Map(
        \(x, y) case$density(y, grid[, x + 1], 1, coef(fit, "kernel")),
        rows$x,
        rows$y
      )
      mass <- exp(log_prior + Reduce(`+`, densities)) / 100
      mean <- colSums(mass * grid) / sum(mass)
      sd <- sqrt(colSums(mass * grid^2) / sum(mass) - mean^2)
      linear_predictor <- predict(fit, 0:1, type = "link", se.fit = TRUE)
      expect_within(c(logLik(fit)), log(sum(mass)), 0.15)
      expect_relative(linear_predictor$se.fit, sd, 0.15)
      max(abs(linear_predictor$fit - mean) / sd)
    })
    expect_lt(errors[["ml"]], 0.3)
    expect_lt(errors[["bayes"]], if (is.null(case$curvature)) 0.02 else 0.3)
  }
})

test_that("a fit with negligible process variance matches glm()", {
  for (case in test_families[1:4]) {
    rows <- simulate_family_data(case)
    fit <- gp_fit(
      y ~ a,
      rows,
      kernel_matern(1),
      ~a,
      variance = 1e-10,
      weights = w,
      offset = o,
      family = case$family,
      method = "ml"
    )
    peer <- glm(y ~ a, case$family, rows, weights = w, offset = o, epsilon = 1e-12)
    expect_within(coef(fit), coef(peer), 1e-3)
    expect_within(c(logLik(fit)), c(logLik(peer)), 1e-4)
    # glm() uses the expected information, which equals the observed one for canonical links.
    if (peer$family$link %in% c("logit", "log")) expect_relative(vcov(fit), vcov(peer), 1e-3)
  }
})

# Each row repeats one outcome, so the likelihood favours a link variance in the thousands.
simulate_separated_rows <- function() {
  withr::with_seed(1, {
    rows <- data.frame(a = runif(36), b = runif(36), g = gl(3, 2, 36))
    eta <- sin(5 * rows$a) + rows$b + rnorm(36, 0, 0.5)
    cbind(rows, is_case = eta > 0.5, grade = cut(eta, 3, ordered_result = TRUE), w = c(1, 6, 10))
  })
}

test_that("maximum likelihood reproduces the classes of separated rows with frequency weights", {
  rows <- simulate_separated_rows()
  fit_rows <- \(formula) gp_fit(formula, rows, kernel_matern(), ~g, weights = w, method = "ml")
  is_repeated <- rows$w > 1
  binary <- suppressWarnings(fit_rows(is_case ~ a + b))
  expect_within(fitted(binary)[is_repeated], as.double(rows$is_case[is_repeated]), 0.05, 1)
  ordinal <- suppressWarnings(fit_rows(grade ~ a + b))
  expect_gt(min(fitted(ordinal)[cbind(1:36, rows$grade)][is_repeated]), 0.9)
})

test_that("the trend minimises the Laplace criterion at a very large `variance`", {
  rows <- simulate_separated_rows()
  variance <- 1e4
  # The rows are independent, so each has a one-dimensional Laplace approximation.
  compute_row_log_likelihood <- function(sign, weight, intercept) {
    compute_log_joint <- \(eta) {
      weight * plogis(sign * eta, log.p = TRUE) - (eta - intercept)^2 / variance / 2
    }
    mode <- optimize(compute_log_joint, c(-500, 500), maximum = TRUE, tol = 1e-9)
    mode$objective - log1p(variance * weight * dlogis(mode$maximum)) / 2
  }
  compute_log_likelihood <- \(intercept) {
    sum(mapply(compute_row_log_likelihood, 2 * rows$is_case - 1, rows$w, intercept))
  }
  rows$is_case <- seq_len(36) %% 5 == 0
  kernel <- kernel_matern(1e-7)
  fit <- gp_fit(is_case ~ a, rows, kernel, variance = variance, weights = w, method = "ml")
  prior_sd <- fit$predictors[[1]]$posterior$likelihood$trend_sd
  centre <- mean(with(fit$predictors[[1]]$posterior$sites, basis %*% least_squares))
  compute_objective <- \(b) compute_log_likelihood(b) + dnorm(b, centre, prior_sd, log = TRUE)
  intercept <- optimize(compute_objective, c(-300, 300), maximum = TRUE)$maximum
  expect_within(c(logLik(fit)), compute_log_likelihood(intercept), 0.01, 1)
})
