# Two perfectly anticorrelated outputs, which are missing in different rows.
simulate_paired_rows <- function() {
  withr::with_seed(1, {
    x <- seq(0, 1, length.out = 40)
    truth <- cbind(u = sin(12 * x), v = 500 - 200 * sin(12 * x))
    y <- truth + cbind(rnorm(40, 0, 0.05), rnorm(40, 0, 30))
    list(x = x, truth = truth, y = replace(y, cbind(c(1:8, 25:40), rep(1:2, c(8, 16))), NA))
  })
}

compute_curves <- function(x, times = seq(0.1, 1, length.out = 40)) {
  outer(x[, 1], times, \(a, t) exp(-2 * a * t)) * sin(outer(3 + 3 * x[, 2], times))
}

# Two outputs whose noise has a shared part of sd 0.5.
simulate_shared_noise_rows <- function(row_count = 60) {
  withr::with_seed(3, {
    x <- runif(row_count)
    truth <- cbind(a = sin(6 * x), b = 2 * cos(4 * x))
    list(x = x, truth = truth, y = truth + rnorm(row_count, 0, 0.5) + rnorm(2 * row_count, 0, 0.05))
  })
}

# Leave-one-out must omit all outputs of a row. `gram` and `basis` are those of c(y).
expect_loo_by_row <- function(fit, y, gram, basis, tolerance) {
  loo <- gp_loo(fit)
  errors <- vapply(seq_len(nrow(y)), FUN.VALUE = 0, function(i) {
    is_training <- c(!is.na(y) & row(y) != i)
    is_omitted <- c(!is.na(y) & row(y) == i)
    expected <- compute_reference_posterior(
      gram[is_training, is_training],
      gram[is_training, is_omitted, drop = FALSE],
      gram[is_omitted, is_omitted],
      y[is_training],
      basis[is_training, ],
      basis[is_omitted, , drop = FALSE]
    )
    sd <- sqrt(diag(expected$cov))
    max(abs(c(loo$mean[is_omitted] - expected$mean, loo$sd[is_omitted] - sd) / sd))
  })
  expect_within(errors, 0, tolerance)
}

# The covariance of c(outputs) between the inputs `p` and `q`, as a mixture of independent parts.
compute_mixture_covariance <- function(fit, p, q = p, has_noise = FALSE) {
  Reduce(
    `+`,
    Map(fit$parts, asplit(fit$loadings$weights, 1), f = function(part, weights) {
      covariance <- part$variance * kernel_matrix(part$kernel, p, q)
      noise <- if (has_noise) diag(part$noise_var, length(p)) else 0
      kronecker(tcrossprod(weights), covariance + noise)
    })
  )
}

test_that("separate outputs equal single-output fits, with a trend, weights and an offset", {
  toy <- simulate_toy_data(30)
  rows <- data.frame(toy$x, u = toy$y, w = 1:3, o = 1:30 / 10)
  rows$v <- withr::with_seed(2, 100 * cos(12 * rows$b) + rnorm(30, 0, 5))
  fit_response <- function(response) {
    formula <- reformulate(c("a", "b", "offset(o)"), response)
    gp_fit(formula, rows, kernel_matern(), ~a, weights = w, method = "ml")
  }
  fit <- fit_response("cbind(u, v)")
  expect_output(print(fit), "each fitted alone")
  singles <- lapply(c(u = "u", v = "v"), fit_response)
  new <- data.frame(toy$new, o = 1)
  expect_equal(predict(fit, new), sapply(singles, predict, new))
  expect_equal(coef(fit), sapply(singles, coef))
  expect_equal(sigma(fit), sapply(singles, sigma))
  expect_equal(AIC(fit), sum(sapply(singles, AIC)))
  expect_equal(gp_loo(fit)$sd, sapply(singles, \(single) gp_loo(single)$sd), ignore_attr = TRUE)
})

test_that("mixed outputs agree with dense algebra", {
  rows <- simulate_shared_noise_rows(30)
  fit <- gp_fit(rows$x, rows$y, kernel_matern(), ~x, method = "ml")
  expect_output(print(fit), "linear combinations")
  new <- c(0.05, 0.5, 1.1)
  build_basis <- \(x) kronecker(diag(2), cbind(1, x))
  gram <- compute_mixture_covariance(fit, rows$x, has_noise = TRUE)
  expected <- compute_reference_posterior(
    gram,
    compute_mixture_covariance(fit, rows$x, new),
    compute_mixture_covariance(fit, new),
    c(rows$y),
    build_basis(rows$x),
    build_basis(new)
  )
  actual <- predict(fit, new, cov = TRUE)
  expect_within(c(actual$fit), expected$mean, 1e-6)
  expect_within(actual$cov, expected$cov, 1e-5, tcrossprod(c(actual$se.fit)))
  expect_within(c(logLik(fit), coef(fit)), c(expected$ml, expected$beta), 1e-5)
  expect_within(vcov(fit), expected$trend_cov, 1e-5, sqrt(tcrossprod(diag(expected$trend_cov))))
  expect_loo_by_row(fit, rows$y, gram, build_basis(rows$x), 1e-5)
  noise <- compute_mixture_covariance(fit, 0, has_noise = TRUE) - compute_mixture_covariance(fit, 0)
  expect_relative(sigma(fit)^2, diag(noise), 1e-6)
  draws <- sapply(simulate(fit, 4000, seed = 1, newdata = 0.5, noise = TRUE), c)
  expect_relative(cov(t(draws)), expected$cov[c(2, 5), c(2, 5)] + noise, 0.08)
})

test_that("noise that outputs share is estimated as noise, also with missing values", {
  rows <- simulate_shared_noise_rows()
  compute_rmse <- \(values) sqrt(mean((values - rows$truth)[!is.na(y)]^2))
  for (y in list(rows$y, replace(rows$y, c(1:3, 64:66), NA))) {
    fit <- gp_fit(rows$x, y)
    expect_relative(sigma(fit), 0.5, 0.2)
    separate <- apply(y, 2, \(output) predict(gp_fit(rows$x, output), rows$x))
    predicted <- predict(fit, rows$x, se.fit = TRUE)
    expect_lt(compute_rmse(predicted$fit), 1.15 * compute_rmse(separate))
    expect_gt(mean(abs(predicted$fit - rows$truth) < 1.96 * predicted$se.fit), 0.85)
    # A missing value is imputed with the noise of its row, and so to about 0.07.
    expect_lt(max(0, abs(predicted$fit - rows$y)[is.na(y)]), 0.25)
    # Conditioning on the other output of a row would give an sd near 0.07.
    expect_relative(colMeans(gp_loo(fit)$sd, na.rm = TRUE), 0.5, 0.25)
    draws <- sapply(simulate(fit, 500, seed = 1, newdata = 0.5, noise = TRUE), c)
    expect_gt(cor(draws[1, ], draws[2, ]), 0.85)
  }
})

test_that("stacked counts have the mode of a dense Laplace approximation", {
  x <- seq(0, 1, length.out = 30)
  eta <- cbind(u = 2 + sin(9 * x), v = 2 - sin(9 * x))
  y <- replace(eta, TRUE, withr::with_seed(1, rpois(60, exp(eta))))
  y[c(1:5, 50:60)] <- NA
  fit <- gp_fit(x, y, kernel_matern(), method = "ml", family = poisson)
  expect_output(print(fit), "fitted jointly")
  is_observed <- c(!is.na(y))
  inputs <- data.frame(x, output = gl(2, 30, labels = colnames(y)))
  expected <- compute_reference_laplace(
    test_families$poisson,
    data.frame(y = y[is_observed], w = 1),
    fit$variance * kernel_matrix(fit$kernel, inputs[is_observed, ]),
    rep(coef(fit), each = 30)[is_observed]
  )
  link <- predict(fit, type = "link")
  expect_within(link[is_observed], expected$mode, 1e-5)
  expect_within(c(logLik(fit)), expected$log_lik, 1e-3)
  expect_within(link[!is_observed], eta[!is_observed], 0.6)
})

test_that("stacked outputs agree with dense algebra", {
  rows <- simulate_paired_rows()
  fit <- gp_fit(rows$x, rows$y, kernel_matern(), ~x, method = "ml")
  expect_output(print(fit), "fitted jointly")
  scales <- diag(fit$loadings$weights)
  between <- fit$variance * fit$kernel$terms[[2]]$covariance * tcrossprod(scales)
  covariance <- \(p, q) kronecker(between, kernel_matrix(fit$kernel$terms[[1]], p, q))
  basis <- \(x) kronecker(diag(2), cbind(1, x))
  is_observed <- !is.na(c(rows$y))
  new <- c(0.05, 0.5, 0.9)
  gram <- covariance(rows$x, rows$x) + diag(rep(fit$noise_var, each = 40))
  expected <- compute_reference_posterior(
    gram[is_observed, is_observed],
    covariance(rows$x, new)[is_observed, ],
    covariance(new, new),
    rows$y[is_observed],
    basis(rows$x)[is_observed, ],
    basis(new)
  )
  actual <- predict(fit, new, cov = TRUE)
  expect_identical(colnames(actual$fit), c("u", "v"))
  expect_within(c(actual$fit), expected$mean, 1e-6, sqrt(diag(expected$cov)))
  expect_within(actual$cov, expected$cov, 1e-6, tcrossprod(c(actual$se.fit)))
  expect_relative(
    c(logLik(fit), coef(fit), vcov(fit)),
    c(expected$ml, expected$beta, expected$trend_cov),
    1e-5
  )
  draws <- sapply(simulate(fit, 5000, seed = 1, newdata = new), c)
  expect_within(cov(t(draws)), actual$cov, 0.08, tcrossprod(c(actual$se.fit)))
  average <- predict(fit, new, average = 1, se.fit = TRUE)
  expect_relative(
    c(average$se.fit),
    sqrt(c(mean(expected$cov[1:3, 1:3]), mean(expected$cov[4:6, 4:6]))),
    1e-6
  )
  expect_loo_by_row(fit, rows$y, gram, basis(rows$x), 1e-5)
})

test_that("missing outputs are predicted from observed ones, each with its own noise", {
  rows <- simulate_paired_rows()
  fit <- gp_fit(rows$x, rows$y)
  is_missing <- is.na(rows$y)
  expect_within(
    fitted(fit)[is_missing],
    rows$truth[is_missing],
    0.3,
    c(1, 200)[col(is_missing)[is_missing]]
  )
  expect_relative(sigma(fit), c(0.05, 30), 0.4)
  other <- gp_fit(rev(rows$x), 1000 * rows$y[40:1, ])
  expect_within(fitted(other)[40:1, ] / 1000, fitted(fit), 1e-3, c(1, 200)[col(is_missing)])
})

test_that("independent outputs have the predictions of separate fits", {
  toy <- simulate_toy_data(60)
  y <- cbind(sin(9 * toy$x[, 1]), toy$x[, 2]^2) + withr::with_seed(2, rnorm(120, 0, 0.02))
  fit <- gp_fit(toy$x, y)
  expect_equal(predict(fit, toy$new)[, "y2"], predict(gp_fit(toy$x, y[, 2]), toy$new))
})

test_that("a low-fidelity output improves the prediction of a high-fidelity one", {
  compute_high_fidelity <- \(x) (6 * x - 2)^2 * sin(12 * x - 4)
  x <- 0:10 / 10
  y <- cbind(
    low = compute_high_fidelity(x) / 2 + 10 * (x - 0.5) - 5,
    high = replace(compute_high_fidelity(x), -c(1, 5, 7, 11), NA)
  )
  grid <- 0:100 / 100
  separate <- suppressWarnings(gp_fit(x, y[, "high"]))
  compute_rmse <- \(mean) sqrt(mean((mean - compute_high_fidelity(grid))^2))
  expect_lt(
    compute_rmse(predict(gp_fit(x, y), grid)[, "high"]),
    compute_rmse(predict(separate, grid)) / 5
  )
})

test_that("many outputs are predicted through their components, also with missing values", {
  toy <- simulate_toy_data(40)
  y <- compute_curves(toy$x)
  fit <- gp_fit(toy$x, y)
  expect_within(predict(fit, toy$new), compute_curves(toy$new), 0.01)
  incomplete <- replace(y, withr::with_seed(1, sample(length(y), 12)), NA)
  expect_within(predict(gp_fit(toy$x, incomplete), toy$new), compute_curves(toy$new), 0.03)
  expect_within(fitted(gp_fit(toy$x, y, noise_var = 0)), y, 1e-4)
  noisy <- gp_fit(toy$x, y + withr::with_seed(1, rnorm(length(y), 0, 0.05)))
  expect_relative(mean(sigma(noisy)), 0.05, 0.15)
  expect_within(c(gp_check(noisy)$coverage, gp_cv(noisy, 4)$coverage), 0.95, 0.04)
})

test_that("principal components agree with dense algebra", {
  x <- seq(0, 1, length.out = 20)
  y <- cbind(sin(5 * x), cos(7 * x)) %*% rbind(1:8, cos(1:8)) + rep(1:8, each = 20)
  y <- y + withr::with_seed(1, rnorm(160, 0, 0.05))
  fit <- gp_fit(x, y, kernel_matern(), method = "ml")
  expect_output(print(fit), "principal components")
  # The loadings span the leading principal axes of the standardised outputs.
  axes <- prcomp(y, scale. = TRUE)
  leading <- axes$rotation[, seq_along(fit$parts)]
  expect_within(qr.resid(qr(leading * axes$scale), t(fit$loadings$weights)), 0, 1e-8)
  scores <- t(qr.solve(t(fit$loadings$weights) / axes$scale, t(scale(y))))
  new <- c(0.33, 1.1)
  posteriors <- Map(fit$parts, asplit(scores, 2), f = function(part, values) {
    compute_covariance <- \(p, q) part$variance * kernel_matrix(part$kernel, p, q)
    compute_reference_posterior(
      compute_covariance(x, x) + diag(part$noise_var, 20),
      compute_covariance(x, new),
      compute_covariance(new, new),
      c(values),
      matrix(1, 20),
      matrix(1, 2)
    )
  })
  actual <- predict(fit, new, se.fit = TRUE)
  means <- sapply(posteriors, `[[`, "mean") %*% fit$loadings$weights
  expect_within(actual$fit, means + rep(axes$center, each = 2), 1e-6)
  variances <- sapply(posteriors, \(posterior) diag(posterior$cov)) %*% fit$loadings$weights^2
  expect_relative(actual$se.fit^2, variances, 1e-3)
})

test_that("exact outputs that are missing in most rows are as accurate as separate fits", {
  toy <- simulate_toy_data(60)
  times <- seq(0.1, 1, length.out = 13)
  y <- compute_curves(toy$x, times)
  y[26:60, 10:13] <- NA
  fit <- gp_fit(toy$x, y, kernel_gaussian())
  grid <- simulate_toy_data(100, seed = 2)$x
  truth <- compute_curves(grid, times)[, 10:13]
  predicted <- predict(fit, grid, se.fit = TRUE)
  separate <- apply(y[1:25, 10:13], 2, \(output) {
    predict(gp_fit(toy$x[1:25, ], output, kernel_gaussian()), grid)
  })
  errors <- predicted$fit[, 10:13] - truth
  expect_lt(sqrt(mean(errors^2)), 1.5 * sqrt(mean((separate - truth)^2)))
  expect_gt(mean(abs(errors) < 1.96 * predicted$se.fit[, 10:13]), 0.8)
})

test_that("every method accepts several outputs", {
  toy <- simulate_toy_data(30)
  frame <- data.frame(toy$x, g = gl(5, 6))
  noisy <- compute_curves(toy$x) + withr::with_seed(1, rnorm(1200, 0, 0.02))
  frame$few <- replace(noisy[, c(20, 22)], c(1, 2, 31), NA)
  frame$many <- replace(noisy[, 1:8 * 5], c(2, 1 + 30 * 0:7), NA)
  frame$correlated <- replace(noisy[, c(5, 30)] + sin(1:30 * 99) / 4, c(1, 31), NA)
  formulas <- c(few ~ a + b, few ~ a + (1 | g), many ~ a + b, correlated ~ a + b)
  fits <- lapply(formulas, gp_fit, frame, kernel_matern(), na.action = na.exclude)
  for (fit in fits) {
    count <- length(sigma(fit))
    expect_identical(nobs(fit), 29L)
    noise <- predict(fit, type = "noise")
    for (values in list(fitted(fit), residuals(fit, "quantile"), gp_loo(fit)$residual, noise)) {
      expect_identical(dim(values), c(30L, count))
    }
    expect_identical(dim(predict(fit, frame[0, ], interval = "prediction")), c(0L, count, 3L))
    expect_identical(dim(simulate(fit, newdata = frame[1:2, ], noise = TRUE)$sim_1), c(2L, count))
    expect_equal(tidy(fit)$std.error[seq_len(count)], sqrt(diag(vcov(fit))), ignore_attr = TRUE)
    expect_identical(nrow(augment(fit, se_fit = TRUE)), 29L)
    expect_equal(glance(fit)$AIC, AIC(fit))
    expect_output(print(summary(fit)), paste(count, "outputs"))
    expect_identical(nrow(gp_effects(fit, "a")), 30L * count)
    expect_identical(nobs(update(fit, newdata = frame[2:3, ])), 31L)
    expect_gt(gp_cv(fit, 3, refit = FALSE)$coverage, 0.8)
    grid <- if (length(fit$data$inputs$names) == 2) expand.grid(a = 0:5 / 5, b = 0:5 / 5)
    expect_plot_output(plot(fit, newdata = grid))
    expect_plot_output(plot(fit, "diagnostics"))
  }
  slopes <- predict(fits[[3]], frame[3, ], deriv = c(1, 0))
  quotients <- diff(predict(fits[[3]], transform(frame[c(3, 3), ], a = a + c(-1e-4, 1e-4)))) / 2e-4
  expect_within(slopes, quotients, 1e-4)
})

test_that("errors name the invalid output", {
  expect_rkhs_error(gp_fit(1:5, cbind(a = 1:5, b = NA)), "`b` is missing in every row")
  expect_rkhs_error(gp_fit(1:5, cbind(1:5, c(1, Inf, 2, 3, 4))), "Inf in row 2")
  expect_rkhs_error(gp_fit(1:5, cbind(1:4, 2)), "matrix of 5 rows")
  expect_rkhs_error(gp_fit(1:5, cbind(1:5, 2), deriv = c(0, 0, 0, 0, 1)), "`deriv` must be 0")
  expect_rkhs_error(gp_fit(1:5, cbind(1:5, -2), family = poisson), "negative|at least 0")
})
