simulate_correlated_scores <- function(seed, p = 3000) {
  withr::with_seed(seed, {
    loadings <- matrix(rnorm(p * 5), p, 5)
    noise <- drop(loadings %*% rnorm(5) + rnorm(p)) / sqrt(rowSums(loadings^2) + 1)
    list(
      noise = noise,
      theta = c(rnorm(p / 10, 0, 4), numeric(p - p / 10)),
      se = exp(rnorm(p, 0, 0.4))
    )
  })
}

evaluate_noise_density <- function(x, w) {
  dnorm(x) * (1 + drop(outer(x, seq_along(w), hermite_poly, "normalized") %*% w))
}

test_that("the null fit matches the reference table", {
  skip_if_not_installed("locfdr")
  z <- get(utils::data("hivdata", package = "locfdr", envir = environment()))
  reference <- with(read_reference("correlated_null"), setNames(value, term))
  map_instruction_sets(function() {
    fit <- correlated_null(z)
    expect_within(coef(fit), reference[paste0("line_w", 1:10)], 1e-5)
    expect_within(logLik(fit), reference[["line_loglik"]], 1e-3)
    expect_within(
      logLik(fit) - sum(10 * 2^(1:5) * abs(coef(fit)[2 * 1:5])),
      reference[["line_objective"]],
      1e-3
    )
    expect_within(
      min(evaluate_noise_density(-2000:2000 / 200, coef(fit)) / dnorm(-2000:2000 / 200)),
      0.01,
      0.01
    )
  })
})

test_that("densities are non-negative and tails accurate, for random fits", {
  for (seed in 1:6) {
    z <- simulate_correlated_scores(seed)$noise * c(0.5, 1, 1.2)[1 + seed %% 3]
    fit <- correlated_null(z, c(4, 7, 10, 10, 16, 30)[seed])
    grid <- seq(-37, 37, by = 0.01)
    expect_true(fit$converged)
    expect_gte(min(evaluate_noise_density(grid, coef(fit)) / dnorm(grid)), 0)
    expect_within(logLik(fit), sum(log(evaluate_noise_density(z, coef(fit)))), 1e-7)
    integrate_density <- function(from, to) {
      integrate(evaluate_noise_density, from, to, coef(fit), rel.tol = 1e-11, abs.tol = 0)$value
    }
    expect_relative(
      predict(fit, c(-25, -1, 0.5), "cdf"),
      c(integrate_density(-27, -25), integrate_density(-20, -1), integrate_density(-20, 0.5)),
      1e-8
    )
    expect_relative(
      predict(fit, c(1, -30), "p"),
      c(
        integrate_density(-20, -1) + integrate_density(1, 20),
        integrate_density(-32, -30) + integrate_density(30, 32)
      ),
      1e-8
    )
    expect_identical(coef(correlated_null(rev(z), length(coef(fit)))), coef(fit))
  }
  expect_identical(predict(fit, c(a = -Inf, b = NA, c = Inf), "cdf"), c(a = 0, b = NA, c = 1))
})

test_that("the summary reports when the order is too small", {
  z <- withr::with_seed(1, rnorm(4000))
  expect_false(summary(correlated_null(0.4 + 0.9 * z))$poor)
  expect_output(print(summary(correlated_null(2 + 0.1 * z))), "poor: order 10 is too small")
  expect_plot_output(plot(correlated_null(z)))
  expect_identical(tidy(correlated_null(z, 3))$order, 1:3)
})

test_that("t statistics are mapped to z", {
  t <- withr::with_seed(1, c(rt(2000, 5), NA))
  fit <- correlated_null(t, df = 5)
  expect_within(coef(fit), coef(correlated_null(qnorm(pt(t, 5)))), 1e-7)
  expect_within(logLik(fit), sum(log(predict(fit)), na.rm = TRUE), 1e-7)
  expect_relative(predict(correlated_null(t, 0, 5), c(1, 1e30), "p"), 2 * pt(-c(1, 1e30), 5), 1e-5)
  shrunk <- as.data.frame(correlated_shrink(c(0, t), 2, 0, df = 5))
  expect_equal(shrunk$p, 2 * pt(-abs(c(0, t)) / 2, 5))
})

test_that("with normal noise the posterior is the normal mixture's, at the MAP prior", {
  data <- simulate_correlated_scores(1)
  x <- data$theta + data$se * data$noise
  fit <- correlated_shrink(x, data$se, order = 0, prior_sd = c(0.5, 2, 5))
  total <- outer(data$se^2, fit$prior$sd^2, "+")
  joint <- t(t(dnorm(x, 0, sqrt(total))) * fit$prior$weight)
  joint <- joint / rowSums(joint)
  shrinkage <- 1 - data$se^2 / total
  mean <- rowSums(joint * shrinkage * x)
  table <- as.data.frame(fit)
  expect_within(table$mean, mean, 1e-12)
  expect_within(
    table$sd^2,
    rowSums(joint * (shrinkage * data$se^2 + (shrinkage * x - mean)^2)),
    1e-12
  )
  expect_within(table$lfdr, joint[, 1], 1e-12)
  expect_within(
    table$lfsr,
    joint[, 1] + rowSums((joint * pnorm(-sqrt(shrinkage) * abs(x) / data$se))[, -1]),
    1e-12
  )
  expect_equal(
    table$qvalue[1:20],
    vapply(joint[1:20, 1], \(threshold) mean(joint[joint[, 1] <= threshold, 1]), 0)
  )
  expect_within(fit$prior$weight, (colSums(joint) + c(9, 0, 0, 0)) / 3009, 1e-7) # EM fixed point
})

test_that("with correlated noise the posterior agrees with quadrature", {
  data <- simulate_correlated_scores(4)
  x <- abs(data$theta) + 3 * (data$theta != 0) + data$se * data$noise
  map_instruction_sets(function() {
    fit <- correlated_shrink(x, data$se)
    non_null_prior <- fit$prior[-1, ]
    expect_gt(sum(non_null_prior$weight[non_null_prior$mean > 0]), 0.05)
    theta <- seq(-40, 40, by = 0.002) + 0.001
    slab <- 0.002 *
      drop(
        non_null_prior$weight %*%
          dnorm(outer(non_null_prior$mean, theta, "-"), 0, non_null_prior$sd)
      )
    for (i in c(1, 2, 500, 501, 502, which.min(x))) {
      likelihood <- \(theta) evaluate_noise_density((x[i] - theta) / data$se[i], coef(fit$null))
      null <- fit$prior$weight[1] * likelihood(0)
      mass <- slab * likelihood(theta)
      total <- null + sum(mass)
      mean <- sum(mass * theta) / total
      wrong_sign_mass <- min(tapply(mass, theta > 0, sum))
      expected <- c(
        mean,
        sqrt(sum(mass * theta^2) / total - mean^2),
        c(null, null + wrong_sign_mass) / total
      )
      expect_within(unlist(fit$table[i, c("mean", "sd", "lfdr", "lfsr")]), expected, 1e-6)
    }
  })
})

compute_fdp <- function(theta, noise, ...) {
  is_discovery <- correlated_shrink(theta + noise, ...)$table$qvalue <= 0.1
  sum(is_discovery & theta == 0) / max(sum(is_discovery), 1)
}

test_that("skewed and bimodal effects are not attributed to noise, for small or large samples", {
  withr::local_seed(1)
  for (p in c(3000, 60000)) {
    for (effects in list(rep(3, p / 10), rnorm(p / 5, 3), rep(c(-3, 3), 0.15 * p))) {
      theta <- c(effects, numeric(p - length(effects)))
      expect_within(
        mean(replicate(if (p > 3000) 1 else 8, compute_fdp(theta, rnorm(p)))),
        0.1,
        0.05
      )
    }
  }
  prior <- correlated_shrink(rep(c(3, 0), c(300, 2700)) + rnorm(3000))$prior
  expect_within(sum(prior$weight * prior$mean), 0.3, 0.05)
})

test_that("effects, t statistics and z-scores of a real study give the same lfdr", {
  skip_if_not_installed("multtest")
  utils::data("golub", package = "multtest", envir = environment())
  table <- sapply(summary(lm(t(golub) ~ golub.cl)), \(gene) gene$coefficients[2, ])
  fits <- list(
    correlated_shrink(table[1, ], table[2, ], df = 36),
    correlated_shrink(table[3, ], df = 36),
    correlated_shrink(-sign(table[3, ]) * qnorm(table[4, ] / 2))
  )
  expect_within(fits[[1]]$table$lfdr, fits[[3]]$table$lfdr, 1e-4)
  expect_within(fits[[2]]$table$lfdr, fits[[3]]$table$lfdr, 1e-4)
})

test_that("print() explains a discovery count far below Benjamini-Hochberg's", {
  z <- withr::with_seed(1, c(rnorm(2990, 0, 1.4), rep(8, 10)))
  bh_count <- sum(p.adjust(2 * pnorm(-abs(z)), "BH") <= 0.1)
  expect_output(
    print(correlated_shrink(z)),
    paste0("Discoveries: 1. .*procedure rejects ", bh_count, ".*wider")
  )
  expect_no_match(capture_output(print(correlated_shrink(z / 1.4))), "Hochberg")
})

test_that("the likelihood is the density of the estimates", {
  data <- simulate_correlated_scores(3, 500)
  t <- data$theta + data$noise
  fit <- correlated_shrink(2 * t, 2, order = 0, df = 5)
  z <- qnorm(pt(-abs(t), 5)) * -sign(t)
  prior <- fit$prior
  z_density <- prior$weight %*% dnorm(outer(prior$mean / 2, z, "-"), 0, sqrt(1 + prior$sd^2 / 4))
  expect_within(logLik(fit), sum(log(z_density * dt(t, 5) / dnorm(z) / 2)), 1e-7)
})

test_that("negative controls fix the noise distribution", {
  withr::local_seed(1)
  controls <- correlated_null(rnorm(5000, 0.4, 0.7), 7)
  theta <- rep(c(3, 0), c(300, 2700))
  noise <- rnorm(3000, 0.4, 0.7)
  expect_identical(coef(correlated_shrink(theta + noise, null = controls)$null), coef(controls))
  expect_within(compute_fdp(theta, noise, null = controls), 0.1, 0.05)
  null_fdp <- replicate(20, {
    compute_fdp(0, rnorm(3000, 0, 1.3), null = correlated_null(rnorm(300, 0, 1.3)))
  })
  expect_lte(mean(null_fdp), 0.1)
  expect_rkhs_error(correlated_shrink(noise, order = 4, null = controls), "not both")
  expect_rkhs_error(correlated_shrink(noise, null = noise), "`null` must be a result")
})

test_that("se of 0 and Inf give limiting posteriors, and small samples a low order", {
  data <- simulate_correlated_scores(6, 3000)
  x <- data$theta + data$se * data$noise
  fit <- correlated_shrink(c(x, 2, 0, 5), c(data$se, 0, 0, Inf))
  expect_identical(fit$prior, correlated_shrink(x, data$se)$prior)
  table <- as.matrix(fit$table[3001:3003, c("mean", "sd", "p", "lfdr")])
  mean <- with(fit$prior, sum(weight * mean))
  prior_sd <- sqrt(with(fit$prior, sum(weight * (mean^2 + sd^2))) - mean^2)
  expected <- rbind(c(2, 0, 0, 0), c(0, 0, 1, 1), c(mean, prior_sd, 1, fit$prior$weight[1]))
  expect_within(table, expected, 1e-9)
  small_fit <- correlated_shrink(c(8, data$noise[1:9]))
  expect_length(coef(small_fit$null), 2)
  expect_identical(which(small_fit$table$qvalue <= 0.05), 1L)
})

test_that("the false discovery proportion is closer to nominal than Benjamini-Hochberg's", {
  rates <- sapply(1:30, function(seed) {
    data <- simulate_correlated_scores(seed, 5000)
    z <- data$theta + data$noise
    is_discovery <- cbind(
      correlated_shrink(z, 1)$table$qvalue,
      p.adjust(2 * pnorm(-abs(z)), "BH")
    ) <=
      0.1
    c(
      colSums(is_discovery & data$theta == 0) / pmax(colSums(is_discovery), 1),
      colMeans(is_discovery[data$theta != 0, ])
    )
  })
  expect_lte(mean(rates[1, ]), 0.1)
  expect_lte(sqrt(mean((rates[1, ] - 0.1)^2)), sqrt(mean((rates[2, ] - 0.1)^2)) / 2)
  expect_gt(mean(rates[3, ]), mean(rates[4, ]))
})

test_that("strongly overdispersed noise is not attributed to small effects", {
  withr::local_seed(1)
  theta <- c(rnorm(500, 0, 4), numeric(4500))
  for (size in c(1.4, 1.6, 1.8)) {
    loadings <- matrix(rnorm(25000), 5000)
    noise <- (size * rowSums(loadings) + rnorm(5000)) / sqrt(rowSums(loadings^2) + 1)
    expect_lt(compute_fdp(theta, noise), 0.15)
    expect_identical(compute_fdp(0 * theta, noise), 0)
  }
})

test_that("rows keep their order, names and NAs, and extreme effects are estimated accurately", {
  data <- simulate_correlated_scores(2, 1000)
  x <- setNames(c(data$theta + data$noise, 40, -1e9, NA, 1), paste0("g", 1:1004))
  fit <- correlated_shrink(x, c(rep(1, 1003), NA))
  table <- as.data.frame(fit)
  expect_identical(rownames(table), names(x))
  expect_identical(unname(which(!complete.cases(table))), 1003:1004)
  expect_within(unlist(table[1001:1002, c("mean", "lfsr")]), c(40, -1e9, 0, 0), 1)
  expect_within(table$sd[1001:1002], compute_noise_moments(coef(fit$null))[["sd"]], 0.02)
  expect_within(
    as.data.frame(correlated_shrink(1e6 * rev(x[1:1002]), 1e6))$lfdr,
    rev(table$lfdr[1:1002]),
    1e-6
  )
  expect_output(print(summary(fit)), "Discoveries at each threshold")
  expect_plot_output(plot(fit))
})

test_that("a large sample recovers the moments of its distribution", {
  z <- qnorm(ppoints(60000), 0.2, 1.1)
  expect_within(compute_noise_moments(coef(correlated_null(z))), c(0.2, 1.1), 0.005)
  expect_gt(correlated_shrink(z, 1)$prior$weight[1], 0.8)
})

test_that("errors name invalid scores, df and se", {
  expect_rkhs_error(correlated_null(c(1:30, Inf)), "`z`.*element 31 is Inf")
  expect_rkhs_error(correlated_null(1:5), "too few values")
  expect_rkhs_error(correlated_null(matrix(0, 30, 2)), "one column")
  expect_rkhs_error(correlated_null(1:30, df = 0), "`df`")
  expect_rkhs_error(correlated_shrink(c(1:30, -Inf), 1), "`estimate`.*element 31")
  expect_rkhs_error(correlated_shrink(1:30, -1:28), "`se`.*at least 0; element 1 is -1")
  expect_rkhs_error(correlated_shrink(1:30, 1:2), "`se` must have one value or one per estimate")
})

test_that("scores that cannot be null do not shift the noise", {
  withr::local_seed(1)
  for (null_count in c(0, 20)) {
    for (centre in c(-15, 40)) {
      effects <- rnorm(1000, centre, 3)
      fit <- correlated_shrink(c(effects, rnorm(null_count)))
      expect_within(coef(fit$null)[1], 0, if (null_count == 0) 1e-12 else 0.05)
      expect_within(mean(as.data.frame(fit)$mean[1:1000]), mean(effects), 0.1)
    }
  }
})
