# Reference universal kriging by dense algebra. `gram` is the training covariance with noise,
# `cross` is training by new points, and `prior` is the covariance of the new points.
compute_reference_posterior <- function(gram, cross, prior, y, basis, new_basis) {
  inverse <- solve(gram)
  information <- t(basis) %*% inverse %*% basis
  trend_cov <- if (ncol(basis)) solve(information) else information
  beta <- trend_cov %*% t(basis) %*% inverse %*% y
  residual <- y - basis %*% beta
  u <- new_basis - t(cross) %*% inverse %*% basis
  quadratic_form <- drop(t(residual) %*% inverse %*% residual)
  ml <- -(length(y) * log(2 * pi) + c(determinant(gram)$modulus) + quadratic_form) / 2
  list(
    mean = drop(new_basis %*% beta + t(cross) %*% inverse %*% residual),
    cov = prior - t(cross) %*% inverse %*% cross + u %*% trend_cov %*% t(u),
    beta = drop(beta),
    trend_cov = trend_cov,
    ml = ml,
    reml = ml + (ncol(basis) * log(2 * pi) - c(determinant(information)$modulus)) / 2
  )
}

# Noisy observations of a smooth function of `d` inputs, deterministic given `seed`.
simulate_toy_data <- function(n = 40, d = 2, noise = 0.1, seed = 1) {
  withr::with_seed(seed, {
    x <- matrix(runif(n * d), n, dimnames = list(NULL, letters[seq_len(d)]))
    new <- matrix(runif(7 * d), 7, dimnames = dimnames(x))
    list(x = x, y = sin(5 * x[, 1]) + x[, d]^2 + rnorm(n, 0, noise), new = new)
  })
}

expect_same_posterior <- function(fit, other, new, tolerance, ...) {
  a <- predict(fit, new, se.fit = TRUE, ...)
  b <- predict(other, new, se.fit = TRUE, ...)
  expect_within(a$fit, b$fit, tolerance, max(1, abs(b$fit)))
  expect_within(a$se.fit, b$se.fit, tolerance, max(1, b$se.fit))
}

expect_correct_gradient <- function(data, kernel, method, solver, noise_var = NULL, ...) {
  spec <- new_gp_spec(kernel, noise_var, NULL, method, solvers[[solver]]$label, list(...))
  setup <- build_gp_setup(data, spec)
  # The low-rank gradient omits the jitter term, which is negligible at a jitter of 1e-10.
  jitter <- if (solver == "low_rank") 1e-10 else 1e-3
  model <- with_jitter(with_solver(setup$model, setup, solvers[[solver]]), jitter)
  table <- get_method_table(setup, build_parameter_table(setup, model))
  theta <- -0.5 + 0.3 * sin(seq_along(table$lower))
  # Finite differences use the dense solver, which is tested against the dense reference.
  dense <- with_jitter(with_solver(model, setup, solvers$dense), jitter)
  steps <- 1e-5 * diag(length(theta))
  values <- \(sign) evaluate_objective(dense, table, theta + sign * steps)
  finite_differences <- (values(1) - values(-1)) / 2e-5
  quadratic_model <- compute_quadratic_model(model, table, theta)
  # Solvers that compute gradients by finite differences use much larger steps.
  is_coarse <- quadratic_model$differenced | (table$periodic & solver == "low_rank")
  expect_within(
    quadratic_model$gradient,
    finite_differences,
    1,
    ifelse(is_coarse, 0.03, 1e-5) * (1 + abs(finite_differences))
  )
}
