# E[f(eta)] for eta ~ N(mean, sd^2), by adaptive quadrature. The range is split around `centre`, so
# that a narrow peak or step of `f` there is resolved.
integrate_over_normal <- function(f, mean, sd, centre = NULL) {
  breaks <- (centre - mean) / sd + c(-1, 1) %o% 10^(-3:0)[seq_len(4 * length(centre))]
  breaks <- sort(c(-9, breaks[abs(breaks) < 9], 9))
  integrand <- \(z) f(mean + sd * z) * dnorm(z)
  sum(mapply(head(breaks, -1), breaks[-1], FUN = function(lower, upper) {
    integrate(integrand, lower, upper, rel.tol = 1e-9, subdivisions = 2000)$value
  }))
}

# The predictive cdf or density at `y`, for a linear predictor ~ N(mean, sd^2).
integrate_predictive <- function(case, type, y, mean, sd, w, phi) {
  f <- switch(type, cdf = case$cdf, density = \(...) exp(case$density(...)))
  grid <- mean + sd * c(-9, 9)
  centre <- optimize(\(eta) abs(case$inverse_link(eta) - y), grid, tol = 1e-9)$minimum
  integrate_over_normal(\(eta) f(y, eta, w, phi), mean, sd, centre)
}

get_response_step <- function(case, w) if (is.null(case$step)) 0 else case$step(w)

# Checks that `limit` is the smallest response whose predictive cdf is at least `p`.
expect_predictive_quantile <- function(limit, p, case, mean, sd, w, phi, tolerance = 2e-4) {
  compute_cdf <- \(y) integrate_predictive(case, "cdf", y, mean, sd, w, phi)
  expect_gte(compute_cdf(limit), p - tolerance)
  expect_lte(compute_cdf(limit - get_response_step(case, w)), p + tolerance)
}

fit_fixed_kernel <- function(case, rows = simulate_family_data(case), ...) {
  gp_fit(y ~ a, rows, kernel_matern(0.3), variance = 1, family = case$family, method = "ml", ...)
}

# The normal distribution that replaces the hyperparameter mixture in a forecast. It has the
# mixture's central 95% interval. Under a log link it has the mixture's mean instead, and its sd
# unless that would exceed the upper limit.
predict_normal_link <- function(fit, new) {
  link <- predict(fit, new, type = "link", se.fit = TRUE, interval = "confidence")
  limits <- as.data.frame(link$fit)
  if (family(fit)$link == "log") {
    list(mean = limits$fit, sd = pmin(link$se.fit, (limits$upr - limits$fit) / qnorm(0.975)))
  } else {
    list(mean = (limits$lwr + limits$upr) / 2, sd = (limits$upr - limits$lwr) / (2 * qnorm(0.975)))
  }
}

# For each numeric family, a fit at fixed parameters and a default fit, which averages over them.
fitted_cases <- unlist(
  recursive = FALSE,
  lapply(test_families[names(test_families) != "ordinal"], function(case) {
    rows <- simulate_family_data(case)
    list(
      fixed = c(case, list(fit = fit_fixed_kernel(case, rows, weights = w), is_fixed = TRUE)),
      default = c(case, list(fit = gp_fit(y ~ a, rows, family = case$family, weights = w)))
    )
  })
)

test_that("response predictions are the mean of the inverse link, with transformed limits", {
  new <- data.frame(a = c(0.2, 0.7, 3, NA))
  for (case in fitted_cases) {
    fit <- case$fit
    inverse <- case$inverse_link
    linear_predictor <- predict(fit, new, type = "link", interval = "confidence")
    response <- predict(fit, new, se.fit = TRUE, interval = "confidence")
    link <- predict_normal_link(fit, new[1:3, , drop = FALSE])
    moment <- \(k) Map(integrate_over_normal, list(\(eta) inverse(eta)^k), link$mean, link$sd)
    is_log <- identical(inverse(1), exp(1))
    if (is_log) {
      # test-family-log-link.R has the rows where the link is winsorised, and the mixtures.
      expect_relative(response$fit[1:2, 1], unlist(moment(1))[1:2], 0.01)
    } else if (isTRUE(case$is_fixed) || inverse(Inf) > 1) {
      expect_relative(response$fit[1:3, 1], unlist(moment(1)), 1e-5)
      expect_relative(response$se.fit[1:3]^2, unlist(moment(2)) - unlist(moment(1))^2, 1e-3)
    } else {
      # A bounded inverse link is averaged over the mixture, which is not normal but can be sampled.
      draws <- inverse(simulate_matrix(fit, 1e4, 1, new[1:3, , drop = FALSE], type = "link"))
      expect_within(response$fit[1:3, 1], rowMeans(draws), 0.04, response$se.fit[1:3])
      expect_relative(response$se.fit[1:3], apply(draws, 1, sd), 0.04)
    }
    expect_equal(c(response$fit[1:3, -1]), inverse(c(linear_predictor[1:3, -1])))
    expect_true(all(is.na(response$fit[4, ])))
    expect_length(predict(fit, new[0, , drop = FALSE]), 0)
  }
})

test_that("confidence limits of the link are quantiles of the hyperparameter mixture", {
  new <- data.frame(a = c(0.2, 0.7, 3))
  for (case in Filter(\(case) !identical(case$inverse_link, identity), fitted_cases)) {
    limits <- predict(case$fit, new, type = "link", interval = "confidence")
    draws <- simulate_matrix(case$fit, 2e4, 1, new, type = "link")
    # The Monte Carlo standard error of each tail probability is 0.0011.
    expect_within(rowMeans(draws < limits[, "lwr"]), 0.025, 0.004)
    expect_within(rowMeans(draws > limits[, "upr"]), 0.025, 0.004)
  }
})

test_that("predictive distributions match quadrature, including concentrated likelihoods", {
  cases <- list(
    list("poisson", NULL, 1, 3, 1, 0.4),
    list("poisson", NULL, 1, 1e6, 14, 1),
    list("poisson", NULL, 1, 0, -1, 3),
    list("logit", NULL, 40, 0.3, 0, 2),
    list("negative_binomial", 0.3, 1, 9, 1, 1.5),
    list("gamma", 500, 2, 1.7, 0, 0.6),
    list("beta", 80, 1, 0.9, 1, 1),
    list("student", c(0.01, 3), 1, 2, 0, 1)
  )
  for (values in cases) {
    names(values) <- c("name", "phi", "w", "y", "mean", "sd")
    case <- test_families[[values$name]]
    # The sites are independent, so the linear predictor at a held-out site has the prior
    # distribution. Replicates at the first two sites determine the dispersion.
    rows <- data.frame(a = rep(1:3, c(12, 12, 1)), w = values$w, o = values$mean)
    eta <- values$mean + values$sd * c(-0.5, 0.5)[rows$a[1:24]]
    rows$y <- c(withr::with_seed(1, case$draw(eta, values$w, values$phi)), values$y)
    fit <- gp_fit(
      y ~ a,
      rows,
      kernel_matern(1e-3),
      ~0,
      variance = values$sd^2,
      weights = w,
      offset = o,
      family = case$family,
      method = "ml"
    )
    phi <- unname(coef(fit, "kernel"))
    compute_expected <- function(type, y) {
      vapply(y, \(y) integrate_predictive(case, type, y, values$mean, values$sd, values$w, phi), 0)
    }
    cv <- gp_cv(fit, rows$a, refit = FALSE)
    # The quantile residual of a discrete response is randomized within the jump of the cdf.
    probabilities <- pnorm(as.data.frame(cv)$residual)
    lower <- compute_expected("cdf", rows$y - get_response_step(case, values$w))
    expect_within(
      probabilities,
      pmin(pmax(probabilities, lower), compute_expected("cdf", rows$y)),
      1e-4
    )
    expect_within(nrow(rows) * cv$log_score, sum(log(compute_expected("density", rows$y))), 2e-3)
    new <- data.frame(a = 4, o = values$mean)
    for (p in c(0.05, 0.9)) {
      limits <- predict(
        fit,
        new,
        interval = "prediction",
        level = abs(2 * p - 1),
        weights = values$w
      )
      expect_predictive_quantile(
        limits[2 + (p > 0.5)],
        p,
        case,
        values$mean,
        values$sd,
        values$w,
        phi
      )
    }
  }
})

test_that("prediction intervals of fixed and default fits match quadrature over the link", {
  new <- data.frame(a = c(0.25, 1.1))
  for (case in fitted_cases) {
    link <- predict_normal_link(case$fit, new)
    limits <- predict(case$fit, new, interval = "prediction", weights = 4, level = 0.8)
    phi <- unname(utils::tail(coef(case$fit, "kernel"), length(case$phi)))
    for (row in 1:2) {
      expect_predictive_quantile(limits[row, 2], 0.1, case, link$mean[row], link$sd[row], 4, phi)
      expect_predictive_quantile(limits[row, 3], 0.9, case, link$mean[row], link$sd[row], 4, phi)
    }
  }
})

test_that("draws match the moments and interval limits of predict()", {
  new <- data.frame(a = c(0.25, 0.8))
  for (case in fitted_cases) {
    fit <- case$fit
    expected <- predict(fit, new, se.fit = TRUE, interval = "prediction", weights = 4, level = 0.8)
    means <- simulate_matrix(fit, 4000, seed = 1, newdata = new)
    expect_within(rowMeans(means), expected$fit[, 1], 0.08, expected$se.fit)
    draws <- simulate_matrix(fit, 4000, seed = 1, newdata = new, noise = TRUE, weights = 4)
    expect_gt(min(rowMeans(draws >= expected$fit[, 2] & draws <= expected$fit[, 3])), 0.78)
    expect_lt(max(rowMeans(draws > expected$fit[, 2] & draws < expected$fit[, 3])), 0.82)
    noise <- predict(fit, new, type = "noise", weights = 4)
    expect_relative(apply(draws - means, 1, sd), noise, 0.15)
  }
})

test_that("residuals match glm(), and quantile residuals are normal", {
  for (case in test_families[c("logit", "cloglog", "poisson", "gamma")]) {
    rows <- simulate_family_data(case, 400)
    fit <- gp_fit(y ~ a, rows, weights = w, offset = o, family = case$family)
    family <- if (is.function(case$family)) case$family() else case$family
    mu <- fitted(fit)
    expect_equal(mu, predict(fit, rows))
    expect_equal(residuals(fit), rows$y - mu)
    expect_equal(residuals(fit, "pearson"), (rows$y - mu) * sqrt(rows$w / family$variance(mu)))
    expect_equal(
      residuals(fit, "deviance")^2,
      family$dev.resids(rows$y, mu, rows$w),
      ignore_attr = TRUE
    )
    expect_equal(residuals(fit, "working"), (rows$y - mu) / family$mu.eta(family$linkfun(mu)))
    expect_gt(ks.test(withr::with_seed(2, residuals(fit, "quantile")), pnorm)$p.value, 0.01)
  }
})

test_that("leave-one-out is close to refitting without each row", {
  for (case in test_families) {
    rows <- simulate_family_data(case, 60)
    fit <- gp_fit(y ~ a, rows, kernel_matern(0.3), variance = 1, weights = w, family = case$family)
    # Rows 1 to 6 have replicates. The rows after the 9th form one fold, which is not compared.
    loo <- gp_loo(fit)[1:9, ]
    refits <- as.data.frame(gp_cv(fit, pmin(seq_len(nrow(rows)), 10), refit = FALSE))[1:9, ]
    expect_within(loo$mean, refits$mean, 0.15, refits$sd)
    expect_lt(mean(abs(loo$residual - refits$residual)), 0.03)
  }
})

test_that("cross-validation scores match scores computed from predict()", {
  rows <- simulate_family_data(test_families$poisson, 80)
  fold <- seq_len(nrow(rows)) %% 2
  fit_rows <- \(rows) gp_fit(y ~ a, rows, kernel_matern(), family = poisson, offset = o)
  scores <- do.call(
    rbind,
    lapply(0:1, function(k) {
      held_out <- rows[fold == k, ]
      linear_predictor <- predict_normal_link(fit_rows(rows[fold != k, ]), held_out)
      t(mapply(held_out$y, linear_predictor$mean, linear_predictor$sd, FUN = function(y, mean, sd) {
        probabilities <- vapply(
          0:40,
          \(count) integrate_over_normal(\(eta) dpois(count, exp(eta)), mean, sd),
          0
        )
        c(log(probabilities[y + 1]), sum((cumsum(probabilities) - (0:40 >= y))^2))
      }))
    })
  )
  cv <- gp_cv(fit_rows(rows), fold)
  expect_within(cv$log_score, mean(scores[, 1]), 1e-4)
  expect_relative(cv$crps, mean(scores[, 2]), 0.01)
})

test_that("responses, weights and offsets follow glm() semantics", {
  rows <- transform(simulate_family_data(test_families$logit), s = y * w, f = w - y * w)
  fit <- gp_fit(y ~ a, rows, weights = w, family = binomial)
  expect_same_predictions <- \(other, ...) {
    expect_equal(predict(other, rows), predict(fit, rows), ...)
  }
  expect_same_predictions(gp_fit(cbind(s, f) ~ a, rows, family = "binomial"))
  expect_same_predictions(gp_fit(rows["a"], cbind(rows$s, rows$f), family = binomial()))
  bernoulli_rows <- data.frame(
    a = rep(c(rows$a, rows$a), c(rows$s, rows$f)),
    y = rep(1:0, c(sum(rows$s), sum(rows$f)))
  )
  expect_same_predictions(gp_fit(y ~ a, bernoulli_rows, family = binomial), tolerance = 0.02)
  fit <- gp_fit(y ~ a, bernoulli_rows, family = binomial)
  expect_same_predictions(gp_fit(y == 1 ~ a, bernoulli_rows))
  expect_same_predictions(gp_fit(
    factor(y, 0:2) ~ a,
    bernoulli_rows[rev(seq_along(bernoulli_rows$y)), ]
  ))
  expect_same_predictions(gp_fit(
    factor(y * (1 + (a > 0.5))) ~ a,
    bernoulli_rows,
    family = binomial
  ))

  rows <- transform(simulate_family_data(test_families$poisson), e = exp(o))
  fit <- gp_fit(y ~ a + offset(log(e)), rows, family = poisson)
  expect_same_predictions(gp_fit(y ~ a, rows, family = poisson, offset = log(e)))
  expect_plot_output(plot(gp_fit(y ~ a + e, rows, family = poisson, offset = log(e))))
  expect_same_predictions(
    gp_fit(y ~ a, rows, family = poisson, offset = log(e) + 20),
    tolerance = 1e-4
  )
  by_matrix <- gp_fit(rows["a"], rows$y, family = poisson, offset = rows$o)
  expect_equal(predict(by_matrix, rows, offset = rows$o), predict(fit, rows))
  expect_equal(predict(by_matrix, rows, offset = 0) * rows$e, predict(fit, rows))
  expect_rkhs_error(
    predict(gp_fit(y ~ a, rows, offset = log(e)), rows["a"]),
    "`e`, which `offset` uses"
  )
  expect_same_predictions(
    gp_fit(y ~ a + offset(o), rbind(rows, 7), weights = rep(1:0, c(46, 1)), family = poisson),
    tolerance = 1e-6
  )
})

test_that("continuous families do not depend on the response's unit", {
  for (case in test_families[c("gamma", "student")]) {
    rows <- simulate_family_data(case)
    fits <- lapply(c(1, 1e-25), \(unit) gp_fit(rows$a, unit * rows$y, family = case$family))
    limits <- lapply(fits, predict, 1:3 / 4, interval = "prediction")
    expect_equal(limits[[2]] * 1e25, limits[[1]], tolerance = 5e-3)
    expect_within(c(logLik(fits[[2]])), c(logLik(fits[[1]])) + 46 * log(1e25), 0.02)
  }
})

test_that("dispersion parameters are recovered within their confidence intervals", {
  for (case in Filter(\(case) length(case$phi) > 0, test_families)) {
    rows <- simulate_family_data(case, 3000)
    rows$y <- withr::with_seed(2, case$draw(sin(5 * rows$a), 1, case$phi))
    fit <- gp_fit(y ~ a, rows, family = case$family)
    limits <- utils::tail(confint(fit, level = 0.999, which = "kernel"), length(case$phi))
    expect_true(all(limits[, 1] < case$phi & case$phi < limits[, 2]))
    expect_lt(max(limits[, 2] / limits[, 1]), 2)
    expect_true(fit$converged && gp_check(fit)$trusted)
    expect_named(fit$dispersion)
  }
})

test_that("invalid responses raise errors that name the row and the cause", {
  x <- 1:6
  expect_fit_error <- \(y, family, pattern, ...) {
    expect_rkhs_error(gp_fit(x, y, family = family, ...), pattern)
  }
  expect_fit_error(c(1, 2, -1, 0, 3, 1), poisson, "-1 in row 3, but a count cannot be negative")
  expect_fit_error(
    c(1, NA, 2.5, 0, 3, 1),
    "negative_binomial",
    "2.5 in row 3, but a count is a whole"
  )
  expect_fit_error(c(0, 1, 1, 1.2, 0, 1), binomial, "1.2 in row 4, but a proportion lies between")
  expect_fit_error(c(0, 0.4, 1, 1, 0, 1), binomial, "row 2, but a proportion needs its trials")
  expect_fit_error(cbind(1:6, c(1, 1, 1, 1, -2, 1)), binomial, "row 5")
  expect_fit_error(c(1, 2, 3, 4, 0, 1), Gamma("log"), "0 in row 5, but a Gamma response is above 0")
  expect_fit_error(c(1:5 / 6, 1), "beta", "1 in row 6")
  expect_fit_error(rep(TRUE, 6), NULL, "TRUE in row 1 and in every other row.*more than one class")
  expect_fit_error(factor(rep("a", 6), c("a", "b")), NULL, "more than one class")
  expect_fit_error(numeric(6), poisson, "0 in row 1 and in every other row")
  expect_fit_error(letters[x], "ordinal", "must be a factor")
  expect_fit_error(factor(x), poisson, "must be one numeric column")
  expect_fit_error(x, Gamma, "needs the link \"log\", not \"inverse\"")
  expect_fit_error(x, quasipoisson, "`family` must be one of")
  expect_fit_error(x, poisson, "`noise_var` cannot be used with the poisson", noise_var = 1)
  expect_fit_error(x, poisson, "`method = \"loo\"` cannot be used with the poisson", method = "loo")
  expect_fit_error(x, poisson, "`offset` is not finite in row 2", offset = log(c(1, 0, 1, 1, 1, 1)))
  expect_rkhs_error(gp_fit(1:101, factor(1:101)), "101 classes; the maximum is 100")
  fit <- gp_fit(x, c(1, 2, 0, 4, 3, 5), family = poisson)
  expect_rkhs_error(update(fit, newdata = 7, newy = -2), "row 7, but a count")
  expect_rkhs_error(predict(fit, 2, deriv = 1), "`deriv` needs `type = \"link\"`")
  expect_rkhs_error(predict(fit, 2, type = "class"), "needs a binomial")
})

test_that("fits are accurate under complete separation, runs of zeros and very large counts", {
  withr::local_seed(1)
  for (n in c(40, 2000)) {
    x <- sort(runif(n))
    for (trend in c(~1, ~x)) {
      probabilities <- predict(
        expect_silent(gp_fit(x, x > 0.5, trend = trend)),
        c(0.1, 0.3, 0.7, 0.9)
      )
      expect_within(probabilities, c(0, 0, 1, 1), 0.05)
    }
    for (family in c("poisson", "negative_binomial")) {
      fit <- expect_silent(gp_fit(x, rpois(n, 200 * (x > 0.5)), family = family))
      limits <- predict(fit, c(0.1, 0.2, 0.3, 0.8), interval = "prediction")
      expect_within(limits[1:3, ], 0, 1)
      expect_relative(limits[4, 1], 200, 0.1)
      fit <- expect_silent(gp_fit(x, rpois(n, 1e12 * exp(sin(6 * x))), family = family))
      expect_relative(predict(fit, 1:3 / 4), 1e12 * exp(sin(6 * 1:3 / 4)), 1e-4)
    }
  }
  rows <- data.frame(a = runif(60), g = gl(3, 20), y = rpois(60, rep(c(0, 4, 9), each = 20)))
  for (method in c("bayes", "ml")) {
    fit <- gp_fit(y ~ a, rows, trend = ~g, family = poisson, method = method)
    expect_within(tapply(fitted(fit), rows$g, mean), tapply(rows$y, rows$g, mean), 0.3)
  }
})

test_that("a Student-t fit is robust to gross outliers", {
  toy <- simulate_toy_data(120)
  clean <- predict(gp_fit(toy$x, toy$y), toy$new, se.fit = TRUE)
  contaminated <- replace(toy$y, c(7, 50, 90), c(1e7, -40, 4))
  expect_within(
    predict(gp_fit(toy$x, contaminated, family = "student"), toy$new),
    clean$fit,
    2,
    clean$se.fit
  )
})

test_that("gp_check() detects overdispersion and accepts the negative binomial fit", {
  rows <- withr::with_seed(1, data.frame(a = rep(1:20, 15), y = rnbinom(300, 1, mu = 8)))
  expect_match(
    gp_check(gp_fit(y ~ a, rows, family = poisson))$problems[["coverage"]],
    "negative_binomial"
  )
  expect_true(gp_check(gp_fit(y ~ a, rows, family = "negative_binomial"))$trusted)
})

test_that("update() with new rows matches the Laplace approximation at fixed parameters", {
  for (case in test_families[c("logit", "poisson", "student", "ordinal")]) {
    rows <- simulate_family_data(case, 60)
    fit <- gp_fit(y ~ a, rows[1:50, ], weights = w, offset = o, family = case$family, method = "ml")
    updated <- update(fit, newdata = rows[-(1:50), ], weights = rows$w[-(1:50)])
    expect_equal(coef(updated, "kernel"), coef(fit, "kernel"))
    covariance <- fit$variance * kernel_matrix(fit$kernel, rows["a"])
    phi <- utils::tail(coef(fit, "kernel"), length(case$phi))
    dense <- compute_reference_laplace(case, rows, covariance, rows$o + coef(updated), unname(phi))
    expect_within(predict(updated, type = "link"), dense$mode, 1e-3)
    refitted <- update(fit, newdata = rows[-(1:50), ], weights = rows$w[-(1:50)], refit = TRUE)
    expect_equal(predict(refitted, rows), predict(update(fit, data = rows), rows))
  }
})

test_that("all methods support every family, with a missing value and after serialization", {
  cases <- c(
    test_families[-(2:3)],
    list(multinomial = list(family = "multinomial", draw = test_families$ordinal$draw, phi = 1))
  )
  for (case in cases) {
    rows <- simulate_family_data(case, d = 2)
    rows$a[3] <- NA
    fit <- gp_fit(
      y ~ a + b,
      rows,
      trend = ~b,
      weights = w,
      family = case$family,
      na.action = na.exclude
    )
    fit <- unserialize(serialize(fit, NULL))
    per_row <- list(
      fitted(fit),
      residuals(fit),
      residuals(fit, "pearson"),
      residuals(fit, "deviance"),
      residuals(fit, "quantile"),
      gp_loo(fit),
      simulate(fit, 2),
      simulate(fit, 2, noise = TRUE),
      simulate(fit, type = "link"),
      predict(fit, interval = "confidence"),
      predict(fit, type = "link", interval = "confidence"),
      augment(fit, rows, se_fit = TRUE)
    )
    for (values in per_row) {
      expect_identical(which(!complete.cases(as.data.frame(values))), 3L)
      expect_identical(NROW(values), 46L)
    }
    expect_identical(tidy(fit)$estimate, unname(c(coef(fit), coef(fit, "kernel"))))
    expect_identical(rownames(confint(fit, which = "kernel")), colnames(vcov(fit, "kernel")))
    expect_equal(glance(fit)$AIC, -2 * c(logLik(fit)) + 2 * nrow(tidy(fit)))
    expect_output(print(summary(fit)), "Family: .*link.*Leave-one-out coverage")
    cv <- gp_cv(fit, 3)
    expect_true(all(is.finite(unlist(cv[c("rmse", "crps", "log_score", "coverage")]))))
    expect_plot_output(plot(fit, "diagnostics"))
    # These plots predict on large grids, so only one family does so for every mixture component.
    plotted <- if (identical(case$family, poisson)) fit else update(fit, method = "ml")
    expect_plot_output(plot(plotted, "map"))
    expect_plot_output(plot(plotted, "effects"))
    expect_plot_output(plot(update(fit, . ~ b)))
  }
})
