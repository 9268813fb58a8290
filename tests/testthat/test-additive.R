simulate_additive_data <- function(n = 120, seed = 1) {
  withr::with_seed(seed, {
    d <- data.frame(a = runif(n), b = runif(n), z = rnorm(n), g = gl(8, 1, n), h = gl(3, n / 3))
    d$eta <- sin(5 * d$a) + d$b^2
    transform(d, y = eta + rnorm(8, 0, 0.5)[g] + rnorm(n, 0, 0.3), count = rpois(n, exp(eta)))
  })
}

data <- simulate_additive_data()
# Beyond the range of each input, and with new levels.
new <- data.frame(
  a = c(0.2, 0.5, 1.3, 0.7, 0.75),
  b = c(0.3, -0.2, 0.5, 0.9, 1.1),
  z = c(-1, 0, 2, 1, 0.5),
  g = c("1", "2", "new", "new", "2"),
  h = c("1", "1", "2", "3", "3")
)

# The covariance of `kernel` between `x` and `y`, after subtracting its mean over `data`.
compute_centred_covariance <- function(kernel, x, y, values) {
  row_means <- \(points) rowMeans(kernel_matrix(kernel, points, values))
  kernel_matrix(kernel, x, y) - outer(row_means(x), row_means(y), "+") + mean(row_means(values))
}

test_that("the additive solver matches the dense one beside nested and crossed random effects", {
  kernel <- 0.6 * kernel_matern(0.5, 7 / 2, dims = "a") + 0.4 * kernel_gaussian(c(1, 9), dims = 2:3)
  for (formula in c(
    y ~ a + b + z,
    y ~ a + b + z + (1 + a | g) + (1 | h),
    count ~ a + b + z + (1 | g)
  )) {
    family <- if (formula[[2]] == "count") "poisson"
    fit_with_solver <- function(solver, ...) {
      gp_fit(
        formula,
        data,
        kernel,
        ~z,
        variance = 1,
        method = "reml",
        family = family,
        solver = solver,
        ...
      )
    }
    dense <- fit_with_solver("dense")
    fits <- map_instruction_sets(\() fit_with_solver("additive", control = list(tolerance = 1e-3)))
    for (fit in fits) {
      expect_within(logLik(fit), logLik(dense), 0.01)
      expect_same_posterior(fit, dense, new, 0.01, type = "link")
    }
    expect_within(fitted(fit), predict(fit, data), 1e-10)
    expect_within(as.matrix(gp_loo(fit)), as.matrix(gp_loo(dense)), 0.01)
    posterior <- predict(dense, new, cov = TRUE, type = "link")
    scale <- tcrossprod(posterior$se.fit)
    expect_within(predict(fit, new, cov = TRUE, type = "link")$cov, posterior$cov, 0.02, scale)
    draws <- simulate_matrix(fit, 10000, seed = 1, newdata = new, type = "link")
    expect_within(cov(t(draws)), posterior$cov, 0.07, scale)
    expect_identical(predict(unserialize(serialize(fit, NULL)), new), predict(fit, new))
  }
})

test_that("the gradient matches differences, for local and global terms of every kind", {
  formulas <- c(
    y ~ s(a) + ti(a, b) + s(b, by = z) + (1 + b | g) + (1 | h),
    y ~ h + s(a, by = h) + s(b, g, bs = "fs") + s(a, h, bs = "fs")
  )
  for (formula in formulas) {
    observations <- gp_fit(formula, data, control = list(maxit = 0), method = "ml") |>
      suppressWarnings()
    setup <- build_gp_setup(observations$data, observations$spec)
    model <- with_criterion(with_solver(setup$model, setup), "reml")
    table <- drop_prior(build_parameter_table(setup, model))
    theta <- -0.7 + 0.3 * sin(seq_along(table$lower))
    steps <- 1e-3 * diag(length(theta))
    values <- \(sign) evaluate_objective(model, table, theta + sign * steps)
    differences <- (values(1) - values(-1)) / 2e-3
    gradient <- compute_quadratic_model(model, table, theta)$gradient
    expect_within(gradient, differences, 0.02, 1 + abs(differences))
  }
})

test_that("centred terms and interactions match dense algebra on the centred kernels", {
  kernel <- kernel_gaussian(0.6)
  replicated <- transform(data, a = round(a, 1), b = round(b, 1))
  fit <- gp_fit(
    y ~ s(a, kernel = kernel) + ti(a, b, kernel = kernel),
    replicated,
    method = "reml",
    control = list(tolerance = 1e-3)
  )
  points <- rbind(replicated[c("a", "b")], c(0.33, 0.71), c(0.95, 0.02))
  centred <- lapply(points, \(x) compute_centred_covariance(kernel, x, x, x[1:120]))
  prior <- with(centred, fit$variance * (fit$kernel$weights[1] * a + fit$kernel$weights[2] * a * b))
  gram <- prior[1:120, 1:120] + diag(fit$noise_var, 120)
  ones <- \(n) matrix(1, n)
  expected <- compute_reference_posterior(
    gram,
    prior[1:120, -(1:120)],
    prior[-(1:120), -(1:120)],
    data$y,
    ones(120),
    ones(2)
  )
  actual <- predict(fit, points[-(1:120), ], cov = TRUE)
  expect_within(actual$fit, expected$mean, 1e-3)
  expect_within(actual$cov, expected$cov, 1e-4)
  expect_within(logLik(fit), expected$reml, 0.01)
  projection <- solve(gram) - tcrossprod(rowSums(solve(gram))) / sum(solve(gram))
  main_effect <- fit$variance * fit$kernel$weights[1] * centred$a[1:120, 1:120]
  expect_within(tidy(fit, parametric = FALSE)$edf[1], sum(projection * main_effect), 0.01)
})

test_that("terms are centred and add up to the link, whichever solver fits them", {
  terms <- lapply(c("auto", "dense"), function(solver) {
    fit <- gp_fit(y ~ s(a) + s(b) + z + s(g, bs = "re"), data, method = "reml", solver = solver)
    terms <- predict(fit, type = "terms", se.fit = TRUE)
    expect_identical(colnames(terms$fit), c("trend", "s(a)", "s(b)", "s(g)"))
    expect_within(colMeans(terms$fit[, 2:3]), 0, 1e-8)
    expect_within(rowSums(terms$fit), fitted(fit), 1e-8)
    terms
  })
  expect_within(terms[[1]]$fit, terms[[2]]$fit, 0.005)
  expect_within(terms[[1]]$se.fit, terms[[2]]$se.fit, 0.005)
})

test_that("formulas have mgcv's labels, linear terms and nearly its fits", {
  skip_if_not_installed("mgcv")
  neighbours <- setNames(lapply(1:8, \(i) intersect(i + c(-1, 1), 1:8)), 1:8)
  data$rank <- as.ordered(data$h)
  formulas <- c(
    y ~ h * z + s(a, k = 8, bs = "cr") + s(b, by = h) + s(g, bs = "re"),
    y ~ rank + s(a) + s(b, by = rank) + s(b, by = z),
    y ~ te(a, b) + s(g, bs = "mrf", xt = list(nb = neighbours)),
    y ~ s(a, bs = "cc") + s(log(b)) + ti(a, b),
    y ~ s(a) + s(b, g, bs = "fs", k = 5),
    y ~ s(a, b, bs = "sos", k = 20)
  )
  for (formula in formulas) {
    fit <- gp_fit(formula, data, method = "reml")
    peer <- suppressWarnings(mgcv::gam(formula, data = data, method = "REML"))
    expect_setequal(tidy(fit, parametric = FALSE)$term, rownames(summary(peer)$s.table))
    expect_identical(names(coef(fit)), names(summary(peer)$p.coeff))
    expect_lt(sd(fitted(fit) - fitted(peer)), 0.45 * sigma(fit))
    expect_within(glance(fit)$deviance_explained, summary(peer)$dev.expl, 0.04)
  }
})

test_that("slopes are the derivatives of predictions, and cyclic terms repeat", {
  fit <- gp_fit(y ~ s(a) + s(b, bs = "cc"), data, method = "reml")
  shift <- \(name, step) predict(fit, replace(new, name, new[[name]] + step))
  differences <- (shift("a", 1e-5) - shift("a", -1e-5)) / 2e-5
  expect_within(predict(fit, new, deriv = c(1, 0)), differences, 1e-5)
  expect_within(shift("b", diff(range(data$b))), predict(fit, new), 0.01)
})

test_that("random curves are 0 under `re.form = NA`, and from the prior for a new level", {
  fit <- gp_fit(y ~ s(a) + s(b, g, bs = "fs"), data, method = "reml")
  terms <- predict(fit, data[1:4, ], type = "terms")
  population <- predict(fit, data[1:4, c("a", "b")], re.form = NA, se.fit = TRUE)
  expect_within(population$fit, rowSums(terms[, 1:2]), 1e-10)
  expect_rkhs_error(update(fit, newdata = data[1:4, c("a", "b", "y")]), "lacks the column `g`")
  unseen <- suppressWarnings(predict(fit, transform(data[1:4, ], g = "new"), se.fit = TRUE))
  expect_within(unseen$fit, population$fit, 1e-10)
  expect_within(unseen$se.fit^2 - population$se.fit^2, fit$variance * fit$kernel$weights[2], 1e-8)
})

test_that("a term finds its own resolution", {
  d <- withr::with_seed(
    1,
    data.frame(a = runif(1500), b = runif(1500), noise = rnorm(1500, 0, 0.3))
  )
  for (frequency in c(40, 250)) {
    truth <- sin(frequency * d$a) + d$b
    fit <- gp_fit(y ~ s(a) + s(b), transform(d, y = truth + noise))
    expect_lt(sqrt(mean((fitted(fit) - truth)^2)), 0.1)
  }
})

test_that("\"auto\" takes the additive solver for a sum of kernels, unless a term is too rough", {
  d <- simulate_additive_data(450)
  fit_sum <- \(nu) {
    gp_fit(y ~ a + b, d, kernel_matern(0.3, nu, dims = 1) + kernel_matern(1, dims = 2))
  }
  expect_identical(fit_sum(5 / 2)$solver, "additive")
  d$y <- withr::with_seed(1, cumsum(rnorm(450))[rank(d$a)])
  expect_identical(fit_sum(1 / 2)$solver, "dense")
})

test_that("the tests of terms hold their size and find effects", {
  p_values <- vapply(1:40, FUN.VALUE = numeric(2), function(seed) {
    fit <- gp_fit(y ~ s(a) + s(z), simulate_additive_data(60, seed), method = "reml")
    tidy(fit, parametric = FALSE)$p.value
  })
  expect_lt(max(p_values[1, ]), 0.01)
  expect_gt(suppressWarnings(ks.test(p_values[2, ], "punif"))$p.value, 0.01)
  weights <- c(0.9, 0.5, 0.1)
  draws <- withr::with_seed(1, colSums(weights * matrix(rchisq(3e5, 1), 3)))
  expect_within(compute_quadratic_form_tail(quantile(draws, 0.95), weights, Inf), 0.05, 0.003)
})

test_that("an invalid term gets an error that names it", {
  fit_data <- \(formula, ...) gp_fit(formula, transform(data, constant = 1), ...)
  expect_rkhs_error(fit_data(y ~ s(a, bs = "zz")), "`s\\(a\\)` cannot use \"zz\"")
  expect_rkhs_error(fit_data(y ~ s(a, sp = 1)), "`s\\(a\\)` cannot use the argument `sp`")
  expect_rkhs_error(fit_data(y ~ s(a) + s(constant)), "`s\\(constant\\)` is constant")
  expect_rkhs_error(fit_data(y ~ s(a) + s(a, k = 5)), "`s\\(a\\)` twice")
  expect_rkhs_error(fit_data(y ~ s(a, b, bs = "fs")), "`s\\(a,b\\)`.*one factor")
  expect_rkhs_error(fit_data(y ~ s(absent)), "s\\(absent\\)")
  expect_rkhs_error(fit_data(y ~ s(a):h), "separate term")
  expect_rkhs_error(fit_data(y ~ s(a), kernel_gaussian()), "`s\\(a\\)`, so `kernel`")
  expect_rkhs_error(fit_data(y ~ ti(a, b), solver = "dense"), "`ti\\(a,b\\)` is centred only")
  expect_rkhs_error(fit_data(y ~ a, trend = ~ s(b)), "`trend` has the term `s\\(b\\)`")
  unused_level <- gp_fit(y ~ h + s(a, by = h), data[data$h != 2, ])
  expect_identical(tidy(unused_level, parametric = FALSE)$term, c("s(a):h1", "s(a):h3"))
})

test_that("a fit does not depend on the unit, origin or class of a variable", {
  expected <- fitted(gp_fit(y ~ s(a) + s(b), data))
  times <- as.POSIXct("2024-01-01", tz = "UTC") + 600 * data$a
  for (values in list(data$a * 1e-120, data$a * 1e120, times)) {
    expect_within(fitted(gp_fit(y ~ s(a) + s(b), transform(data, a = values))), expected, 1e-3)
  }
  near_ties <- transform(data, a = round(a) * (1 + 1e-16 * seq_along(a)))
  expect_within(
    fitted(gp_fit(y ~ s(a) + s(b), near_ties)),
    fitted(gp_fit(y ~ s(a) + s(b), transform(data, a = round(a)))),
    0.01
  )
})
