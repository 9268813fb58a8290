# Derivatives, groups and simultaneous bands of gp_effects(), and plots of terms.

effect_rows <- withr::with_seed(1, {
  rows <- data.frame(a = runif(90, 1, 3), b = runif(90), g = gl(3, 1, 90, c("A", "B", "C")))
  within(rows, {
    id <- gl(9, 10)
    y <- sin(3 * a) * as.integer(g) + b + rnorm(90, 0, 0.3)
    y2 <- 10 * b^2 + rnorm(90)
    count <- rpois(90, exp(2 + sin(3 * a) + b))
    class <- cut(y + rnorm(90), 3, c("u", "v", "w"))
  })
})

by_fit <- gp_fit(y ~ g + s(a, by = g) + s(b), effect_rows, method = "ml")

get_effect_sd <- function(effects) (effects$upr - effects$lwr) / (2 * qnorm(0.975))

# The x and y limits of each panel of a plot, as rows, and its raster images.
record_panels <- function(code) {
  withr::local_pdf(NULL)
  grDevices::dev.control("enable")
  force(code)
  calls <- lapply(grDevices::recordPlot()[[1]], \(entry) as.list(entry[[2]]))
  select_calls <- \(name) Filter(\(call) is.list(call[[1]]) && call[[1]]$name == name, calls)
  list(
    limits = do.call(rbind, lapply(select_calls("C_plot_window"), \(call) unlist(call[2:3]))),
    rasters = lapply(select_calls("C_raster"), `[[`, 2)
  )
}

test_that("derivatives follow the chain rule through a derived input", {
  fit <- gp_fit(y ~ log(a) + b, effect_rows, kernel_gaussian(), method = "ml")
  for (deriv in 1:2) {
    effects <- gp_effects(fit, "a", deriv = deriv)[c(1, 12, 30), ]
    expected <- vapply(effects$value, FUN.VALUE = numeric(2), function(value) {
      rows <- transform(effect_rows, a = value)[rep(1:90, 2), ]
      joint <- predict(fit, rows, deriv = cbind(rep(1:2, each = 90), 0), cov = TRUE)
      weights <- rep(list(c(1, 0) / value, c(-1, 1) / value^2)[[deriv]], each = 90) / 90
      c(sum(weights * joint$fit), sqrt(weights %*% joint$cov %*% weights))
    })
    expect_equal(effects$fit, expected[1, ], tolerance = c(1e-6, 1e-3)[deriv])
    expect_equal(get_effect_sd(effects), expected[2, ], tolerance = 0.01)
  }
})

test_that("the derivative of a log-linear effect is on the scale of the response", {
  fit <- gp_fit(count ~ a + s(b), effect_rows, family = poisson, method = "ml")
  effects <- gp_effects(fit, "a", deriv = 1)[c(1, 15, 30), ]
  draw_slopes <- function(value) {
    rows <- rbind(transform(effect_rows, a = value), transform(effect_rows, a = value + 1e-3))
    joint <- predict(fit, rows, type = "link", cov = TRUE)
    root <- with(eigen(joint$cov, TRUE), vectors[, 1:30] %*% diag(sqrt(pmax(values[1:30], 0))))
    draws <- joint$fit + root %*% withr::with_seed(1, matrix(rnorm(30 * 4000), 30))
    colSums(rep(c(-1, 1), each = 90) * exp(draws)) / 90 / 1e-3
  }
  slopes <- vapply(effects$value, draw_slopes, numeric(4000))
  expect_equal(effects$fit, colMeans(slopes), tolerance = 0.01)
  expect_equal(get_effect_sd(effects), apply(slopes, 2, sd), tolerance = 0.05)
})

test_that("curves by group and their differences match the joint posterior", {
  curves <- gp_effects(by_fit, "a", by = "g")
  expect_named(curves, c("input", "value", "fit", "lwr", "upr", "by"))
  expect_identical(curves$by, gl(3, 30, labels = c("A", "B", "C")))
  rows <- transform(effect_rows, a = curves$value[40], g = "B")
  expect_equal(curves$fit[40], mean(predict(by_fit, rows)))

  differences <- gp_effects(by_fit, "a", by = "g", reference = "B")
  expect_identical(as.character(unique(differences$by)), c("A", "C"))
  joint <- predict(by_fit, data.frame(a = curves$value, b = 0.5, g = curves$by), cov = TRUE)
  contrast <- kronecker(rbind(c(1, -1, 0), c(0, -1, 1)), diag(30))
  expect_equal(differences$fit, c(contrast %*% joint$fit))
  expect_equal(get_effect_sd(differences), sqrt(diag(contrast %*% joint$cov %*% t(contrast))))

  band <- gp_effects(by_fit, "a", 0.9, by = "g", simultaneous = TRUE, reference = "B")[1:30, ]
  spectrum <- eigen(contrast[1:30, ] %*% joint$cov %*% t(contrast[1:30, ]), TRUE)
  normals <- withr::with_seed(2, matrix(rnorm(30 * 20000), 30))
  deviations <- spectrum$vectors %*% (sqrt(pmax(spectrum$values, 0)) * normals)
  expect_within(mean(colSums(abs(deviations) > band$upr - band$fit) == 0), 0.9, 0.01)
})

test_that("the simultaneous quantile has its closed form for independent and equal values", {
  expect_within(compute_simultaneous_quantile(diag(1:8), 0.95), qnorm((1 + 0.95^(1 / 8)) / 2), 0.02)
  expect_within(compute_simultaneous_quantile(tcrossprod(0:5), 0.95), qnorm(0.975), 0.03)
})

test_that("simultaneous bands are deterministic, and leave the random seed unchanged", {
  withr::local_seed(3)
  seed <- .Random.seed
  band <- gp_effects(by_fit, "b", simultaneous = TRUE)
  expect_identical(.Random.seed, seed)
  runif(1)
  expect_identical(gp_effects(by_fit, "b", simultaneous = TRUE), band)
  expect_true(all(band$upr > gp_effects(by_fit, "b")$upr))
})

test_that("each output and class has its own derivatives and panels", {
  fit <- gp_fit(cbind(y, y2) ~ s(a) + s(b), effect_rows[1:40, ])
  effects <- gp_effects(fit, "b", deriv = 1)
  rows <- data.frame(a = 2, b = effects$value[1:30])
  expected <- predict(fit, rows, deriv = 0:1, se.fit = TRUE)
  expect_equal(effects$fit, c(expected$fit), tolerance = 1e-5)
  expect_equal(get_effect_sd(effects), c(expected$se.fit), tolerance = 1e-4)
  expect_identical(nrow(record_panels(plot(fit))$limits), 4L)

  fit <- gp_fit(class ~ s(a), effect_rows, method = "ml")
  effects <- gp_effects(fit, deriv = 1, simultaneous = TRUE)
  expect_within(rowSums(matrix(effects$fit, 30)), numeric(30), 1e-6)
  expect_true(all(effects$lwr < effects$fit & effects$fit < effects$upr))
  expect_plot_output(plot(fit))
})

test_that("random curves are 0, unless `by` is their factor", {
  rows <- transform(effect_rows, y = y + as.integer(id) * (a - 2))
  fit <- gp_fit(y ~ s(a) + s(a, id, bs = "fs"), rows, method = "ml")
  effects <- gp_effects(fit)
  expect_identical(unique(effects$input), "a")
  expected <- predict(fit, data.frame(a = effects$value), re.form = NA, interval = "confidence")
  expect_equal(as.matrix(effects[3:5]), expected, ignore_attr = TRUE)
  curves <- gp_effects(fit, by = "id")
  expected <- predict(fit, data.frame(a = curves$value, id = curves$by))
  expect_equal(curves$fit, expected, ignore_attr = TRUE)
  expect_plot_output(plot(fit))
})

test_that("gp_effects() names an argument that it cannot honour", {
  expect_rkhs_error(gp_effects(by_fit, "g", deriv = 1), "With `deriv`, `inputs`")
  expect_rkhs_error(gp_effects(by_fit, "g", by = "g"), "With `by`, `inputs`")
  expect_rkhs_error(gp_effects(by_fit, by = "b"), "`by` must be a factor")
  expect_rkhs_error(gp_effects(by_fit, by = "h"), "`by` must be one of")
  expect_rkhs_error(gp_effects(by_fit, reference = "A"), "`reference` needs `by`")
  expect_rkhs_error(gp_effects(by_fit, by = "g", reference = "D"), "`reference` must be")
  rough <- gp_fit(y ~ a, effect_rows, kernel_matern(nu = 1 / 2), method = "ml")
  expect_rkhs_error(gp_effects(rough, deriv = 1), "derivative that does not exist")
  expect_rkhs_error(plot(by_fit, "terms", deriv = 1), "`deriv` must be 0")
})

test_that("panels have the centred terms and their partial residuals, on one y-axis", {
  panels <- build_term_panels(by_fit, get_user_variables(by_fit$data), 0.95)[[1]]
  labels <- vapply(panels, `[[`, "", "label")
  expect_identical(labels, c("s(a):gA", "s(a):gB", "s(a):gC", "s(b)"))
  rows <- data.frame(a = panels[[2]]$axes[[1]], b = 0.5, g = "B")
  expected <- predict(by_fit, rows, type = "terms", interval = "confidence")[, "s(a):gB", ]
  expect_equal(c(panels[[2]]$mean, panels[[2]]$limits), c(expected))
  expected <- predict(by_fit, type = "terms")[, "s(a):gB"] + residuals(by_fit)
  expect_within(panels[[2]]$residuals, expected[effect_rows$g == "B"], 1e-3)
  limits <- record_panels(plot(by_fit))$limits
  expect_identical(nrow(limits), 4L)
  expect_identical(nrow(unique(limits[, 3:4])), 1L)
})

test_that("a term has the user's variable on its axis, and a flat surface has one colour", {
  rows <- transform(effect_rows, y = 3 * a + y2 - 10 * b^2, c = rev(b))
  panels <- record_panels(plot(gp_fit(y ~ s(log(a)) + te(b, c), rows)))
  expect_equal(unname(panels$limits[1, 1:2]), range(rows$a))
  channels <- grDevices::col2rgb(na.omit(c(panels$rasters[[1]])))
  expect_lt(max(apply(channels, 1, \(x) diff(range(x)))), 25)
})
