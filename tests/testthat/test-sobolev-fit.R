build_noisy_sine <- function(n) {
  x <- (seq_len(n) - 0.5) / n
  list(x = x, y = sin(6 * x) + 0.2 * cos(97 * seq_len(n)))
}

# Theorem 5 with an unpenalised trend, by dense algebra.
compute_reference_smoother <- function(gram, basis, chi, noise_cov) {
  inverse <- solve(gram + nrow(gram) * chi * noise_cov)
  projected <- inverse -
    inverse %*% basis %*% solve(t(basis) %*% inverse %*% basis, t(basis) %*% inverse)
  list(
    coefficients = projected,
    hat = diag(nrow(gram)) - nrow(gram) * chi * noise_cov %*% projected
  )
}

test_that("fits match the reference table", {
  ref <- read_reference("sobolev_fit")
  for (case in split(ref, ref[c("order", "n", "chi")], drop = TRUE)) {
    data <- build_noisy_sine(case$n[1])
    fit <- sobolev_fit(data$x, data$y, case$order[1], case$chi[1], domain = 0:1, trend = ~0)
    expect_within(
      predict(fit, case$x, deriv = case$deriv),
      case$value,
      1e-7,
      pmax(1, abs(case$value))
    )
  }
})

test_that("coefficients, norm and degrees of freedom match the dense reference", {
  toy <- simulate_toy_data(30)
  x <- toy$x[c(1:30, 1, 1, 4), ]
  y <- c(toy$y, 0.2, 0.9, -0.1)
  weights <- seq(0.5, 4, length.out = 33)
  correlated <- 0.6^abs(outer(1:33, 1:33, "-")) / sqrt(tcrossprod(weights))
  for (d in 1:2) {
    for (noise in list(list(weights = weights), list(noise_cov = correlated))) {
      fit <- do.call(
        sobolev_fit,
        c(list(x[, 1:d, drop = FALSE], y, 2, 1e-4, domain = 0:1, trend = ~a), noise)
      )
      gram <- kernel_matrix(kernel_sobolev(2, 0:1), x[, 1:d])
      expected <- compute_reference_smoother(
        gram,
        cbind(1, x[, 1]),
        1e-4,
        noise$noise_cov %||% diag(1 / weights)
      )
      coefficients <- drop(expected$coefficients %*% y)
      expect_within(fitted(fit), drop(expected$hat %*% y), 1e-9)
      expect_within(predict(fit, x), drop(expected$hat %*% y), 1e-9)
      expect_within(coef(fit, "representer"), coefficients, 1e-9, max(abs(coefficients)))
      expect_relative(
        c(fit$edf, fit$norm2),
        c(sum(diag(expected$hat)), sum(coefficients * gram %*% coefficients)),
        1e-7
      )
    }
  }
})

test_that("correlated noise stays accurate where the Gram matrix is singular in doubles", {
  data <- build_noisy_sine(60)
  weights <- 1 + data$x
  for (chi in list(1e-18, NULL)) {
    by_cov <- sobolev_fit(data$x, data$y, 6, chi, noise_cov = diag(1 / weights))
    by_weights <- sobolev_fit(data$x, data$y, 6, chi, weights = weights)
    expect_identical(by_cov$solver, if (by_weights$chi < 1e-11) "precise" else "dense")
    expect_same_posterior(by_cov, by_weights, 1:9 / 10, 1e-6)
    expect_within(as.matrix(gp_loo(by_cov)), as.matrix(gp_loo(by_weights)), 1e-5)
  }
  # With AR(1) noise, the residuals satisfy the generalized least-squares normal equations.
  noise_cov <- 0.5^abs(outer(1:60, 1:60, "-"))
  fit <- sobolev_fit(data$x, data$y, 5, 1e-14, noise_cov = noise_cov)
  expect_within(fitted(fit), predict(fit, data$x), 1e-10)
  expect_within(sum(solve(noise_cov, residuals(fit))), 0, 1e-9)
})

test_that("chi minimises each criterion, as computed densely", {
  data <- simulate_toy_data(80, 1, 0.2)
  x <- round(data$x, 2)
  gram <- kernel_matrix(kernel_sobolev(2, 0:1), x)
  criteria <- list(
    gcv = function(log_chi) {
      hat <- compute_reference_smoother(gram, cbind(rep(1, 80)), exp(log_chi), diag(80))$hat
      sum((data$y - hat %*% data$y)^2) / (80 - sum(diag(hat)))^2
    },
    reml = function(log_chi) {
      a <- gram + diag(80 * exp(log_chi), 80)
      quadratic_form <- sum(
        data$y *
          compute_reference_smoother(
            gram,
            cbind(rep(1, 80)),
            exp(log_chi),
            diag(80)
          )$coefficients %*%
            data$y
      )
      79 * log(quadratic_form) + c(determinant(a)$modulus) + log(sum(solve(a)))
    }
  )
  for (name in names(criteria)) {
    best <- exp(optimize(criteria[[name]], c(-16, -6), tol = 1e-7)$minimum)
    expect_relative(sobolev_fit(x, data$y, 2, domain = 0:1, criterion = name)$chi, best, 2e-3)
  }
  surface <- simulate_toy_data(150)
  expect_lt(sobolev_fit(surface$x, surface$y, 2, criterion = "gcv")$edf, 60)
  expect_relative(sigma(sobolev_fit(surface$x, surface$y)), 0.1, 0.2)
})

test_that("binning large data gives the same `chi`", {
  withr::local_seed(1)
  x <- runif(30000)
  for (frequency in c(6, 3000)) {
    y <- sin(frequency * x) + rnorm(30000, 0, 0.2)
    fit <- sobolev_fit(x, y)
    perturbed_likelihoods <- vapply(
      c(0.9, 1.1),
      \(multiplier) logLik(sobolev_fit(x, y, fit$kernel$order, multiplier * fit$chi)),
      0
    )
    expect_gt(logLik(fit), max(perturbed_likelihoods))
    expect_relative(sigma(fit), 0.2, 0.02)
  }
  # With one full period per bin, the bin means are constant.
  wave <- sin(2048 * pi * x)
  expect_lt(sd(fitted(sobolev_fit(x, wave + rnorm(30000, 0, 0.2))) - wave), 0.1)
})

test_that("a norm bound is met with equality unless the interpolant meets it", {
  data <- build_noisy_sine(40)
  for (shape in list(NULL, "decreasing")) {
    fit <- suppressWarnings(sobolev_fit(data$x, data$y, 2, norm_bound = 10, shape = shape))
    expect_within(fit$norm2, 10 - 5e-7, 5e-7)
    by_chi <- suppressWarnings(sobolev_fit(data$x, data$y, 2, fit$chi, shape = shape))
    expect_within(fitted(fit), fitted(by_chi), 1e-6)
  }
  expect_relative(sobolev_fit(data$x, data$y, 2, norm_bound = 1e-20)$norm2, 1e-20, 1e-3)
  expect_within(fitted(sobolev_fit(data$x, data$y, 2, norm_bound = 1e20)), data$y, 1e-9)
  expect_within(fitted(sobolev_fit(data$x, data$y, 3, chi = 0)), data$y, 1e-9)
})

test_that("the fit is affine equivariant and supports the Gaussian process methods", {
  fit <- sobolev_fit(dist ~ speed, cars)
  transformed_fit <- sobolev_fit(I(1e6 * dist + 1e9) ~ I(1e-6 * speed + 1), cars[50:1, ])
  expect_relative(transformed_fit$chi, fit$chi, 1e-6)
  expect_within((fitted(transformed_fit)[50:1] - 1e9) / 1e6, fitted(fit), 1e-6)
  bounded <- update(fit, domain = c(4, 25))
  expect_warning(outside <- predict(bounded, c(3, 10, 30)), "`domain`", class = "rkhs_warning")
  expect_identical(is.na(outside), c(TRUE, FALSE, TRUE))
  expect_output(print(summary(fit)), "Sobolev regression of order 3.*coverage")
  expect_false(anyNA(tidy(fit)[c("estimate", "std.error")]))
  expect_plot_output(plot(fit, deriv = 1))
  updated <- update(sobolev_fit(dist ~ speed, cars[-(20:25), ], chi = 0.5), newdata = cars[20:25, ])
  expect_equal(predict(updated, cars), fitted(update(fit, chi = 0.5 * 44 / 50)))
  expect_equal(predict(sobolev_fit(1:5, rep(3, 5), shape = "increasing"), 2.5), 3)
  expect_equal(predict(sobolev_fit(1, 3, domain = 0:1), 0.5), 3)
})

test_that("errors for invalid settings name the argument", {
  expect_rkhs_error(sobolev_fit(1:5, 1:5, 2, shape = "convex"), "`order` of at least 3")
  expect_rkhs_error(
    sobolev_fit(1:5, 1:5, shape = c("increasing", "decreasing")),
    "contradictory: only a constant"
  )
  expect_rkhs_error(sobolev_fit(1:5, 1:5, shape = "wavy"), "`shape` must be one of")
  expect_rkhs_error(sobolev_fit(diag(3), 1:3, shape = "convex"), "one input")
  expect_rkhs_error(sobolev_fit(1:5, 5:1, shape = "convex", trend = ~ sin(x)), "polynomial")
  expect_rkhs_error(sobolev_fit(1:5, 1:5, chi = 1, norm_bound = 1), "not both")
  expect_rkhs_error(sobolev_fit(1:5, 1:5, chi = -1), "`chi`")
  expect_rkhs_error(sobolev_fit(c(1, 1, 2), 1:3, chi = 0), "Rows 1 and 2")
  expect_rkhs_error(sobolev_fit(1:5, 1:5, domain = c(2, 5)), "Row 1 .* outside .*`domain`")
  expect_rkhs_error(
    sobolev_fit(1:3, 1:3, noise_cov = matrix(1, 3, 3)),
    "`noise_cov` must be positive definite"
  )
  expect_rkhs_error(sobolev_fit(1:3, 1:3, noise_cov = diag(2)), "3 by 3")
})

test_that("Theorem 2's coefficients give the kernel of the reference table", {
  ref <- read_reference("sobolev_kernel")
  ref <- ref[ref$dy == 0, ]
  values <- with(
    ref,
    mapply(\(m, x, a, dx) predict(sobolev_representer(a, m), x, dx), order, x, y, dx)
  )
  expect_within(values, ref$value, 1e-13, pmax(1, abs(ref$value)))
  # For m = 1 it is cosh(x) cosh(1 - a)/sinh(1) on the left.
  representer <- sobolev_representer(3, 1, c(2, 6))
  expect_equal(representer$roots, c(-1, 1) + 0i)
  expect_equal(representer$coefficients[, "left"], rep(cosh(0.75) / sinh(1) / 2, 2))
  expect_equal(predict(representer, c(2.5, 7), 1), c(sinh(1 / 8) * cosh(0.75) / sinh(1) / 4, NA))
  expect_output(print(representer), "order 1 at 3")
})

test_that("`order` maximises the likelihood, with a preference of 2 log units for order 3", {
  withr::local_seed(1)
  x <- runif(200)
  truths <- list(sin(6 * x), abs(x - 0.5), cumsum(rnorm(200, 0, 0.1))[rank(x)])
  for (k in 1:3) {
    y <- truths[[k]] + rnorm(200, 0, 0.01)
    likelihoods <- vapply(1:3, \(order) logLik(sobolev_fit(x, y, order)), 0)
    expect_identical(which.max(likelihoods + c(0, 0, 2)), 4L - k)
    expect_within(logLik(sobolev_fit(x, y)), likelihoods[4 - k], 1e-6)
  }
  expect_identical(sobolev_fit(x, y, chi = 1e-6)$kernel$order, 3)
  doses <- rep(10^seq(-1, 2, 0.5), each = 3)
  response <- \(x) 100 * x / (1 + x)
  fit <- sobolev_fit(doses, response(doses) + rnorm(21, 0, 2))
  expect_lt(sqrt(mean((predict(fit, 1:1000 / 10) - response(1:1000 / 10))^2)), 4)
})

test_that("extrapolation follows the boundary tangent, with increasing sd", {
  fit <- sobolev_fit(dist ~ speed, cars, trend = ~ sqrt(speed))
  extrapolation_points <- c(25, 26, 30, 40)
  trend <- coef(fit)[[2]] * sqrt(extrapolation_points)
  slope <- predict(fit, 25, deriv = 1) - coef(fit)[[2]] / 10
  expect_within(
    predict(fit, extrapolation_points),
    predict(fit, 25) + trend - trend[1] + slope * (extrapolation_points - 25),
    1e-7
  )
  expect_within(predict(fit, 36, deriv = 1), slope + coef(fit)[[2]] / 12, 1e-7)
  expect_within(predict(fit, 36, deriv = 2), -coef(fit)[[2]] / 4 / 216, 1e-7)
  toy <- simulate_toy_data(40)
  cases <- c(
    lapply(1:3, \(order) list(sobolev_fit(toy$x[, 1], toy$y, order), c(-0.5, 0.5, 1.1, 1.5))),
    list(list(sobolev_fit(toy$x, toy$y, 3), cbind(c(-0.5, 0.5, 1.1, 1.5), c(0.5, 0.5, 1.1, 1.5))))
  )
  for (case in cases) {
    joint <- predict(case[[1]], case[[2]], cov = TRUE)
    expect_equal(predict(case[[1]], case[[2]], se.fit = TRUE)[1:2], joint[1:2])
    expect_true(all(diff(joint$se.fit) * c(-1, 1, 1) > 0))
    draws <- t(simulate_matrix(case[[1]], 20000, 1, case[[2]]))
    expect_within(cov(draws), joint$cov, 0.05, tcrossprod(joint$se.fit))
    expect_within(colMeans(draws), joint$fit, 0.05, joint$se.fit)
  }
})

test_that("new rows outside the default `domain` extend it and preserve the smoothing", {
  fit <- sobolev_fit(dist ~ speed, cars)
  updated <- update(fit, newdata = data.frame(speed = 30, dist = predict(fit, 30)), refit = FALSE)
  expect_equal(c(updated$kernel$domain), c(4, 30))
  expect_within(predict(updated, 5:25), predict(fit, 5:25), 2)
})

test_that("binning resolves a steep gradient among densely spaced inputs", {
  withr::local_seed(1)
  x <- rlnorm(20000, 0, 2)
  y <- x / (x + 0.05) + rnorm(20000, 0, 0.1)
  likelihoods <- vapply(1:3, \(order) logLik(sobolev_fit(x, y, order)), 0)
  expect_within(logLik(sobolev_fit(x, y)), max(likelihoods), 2)
  expect_relative(sigma(sobolev_fit(x, y)), 0.1, 0.02)
})
