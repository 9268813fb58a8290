read_fixture <- function(name) readRDS(test_path("fixtures", paste0(name, ".rds")))

test_that("saved fits of every class, solver and format reproduce their stored predictions", {
  for (format in 1:3) {
    saved <- read_fixture(paste0("format-", format))
    expect_length(saved$fits, c(10, 23, 9)[format])
    expect_identical(saved$fits$dense$format, format)
    for (name in names(saved$fits)) {
      actual <- collect_predictions(saved$fits[[name]])
      # Release 0.2.0 summarised a mixture under a log link differently; the next test has its link.
      tolerance <- if (format == 2 && name == "counts") 0.04 else 1e-7
      expect_equal(actual, saved$answers[[name]], tolerance = tolerance, info = paste(format, name))
      expect_output(print(summary(saved$fits[[name]])))
    }
  }
})

test_that("a format 2 fit with a log link and a mixture has the link of release 0.2.0", {
  link <- predict(read_fixture("format-2")$fits$counts, c(0.3, 0.6), type = "link", se.fit = TRUE)
  expect_within(link$fit, c(1.2469591773, 0.2389429545), 1e-7)
  expect_within(link$se.fit, c(0.2666796995, 0.3342437479), 1e-7)
})

test_that("format 1 fits accept new rows and keep their `method` on refit", {
  fits <- Filter(\(fit) inherits(fit, "rkhs_gp"), read_fixture("format-1")$fits)
  for (fit in fits) {
    new <- `colnames<-`(fit$data$x[1, , drop = FALSE] + 0.01, fit$data$inputs$names)
    for (refit in c(FALSE, TRUE)) {
      updated <- suppressWarnings(update(
        fit,
        newdata = new,
        newy = predict(fit, new),
        refit = refit
      ))
      expect_identical(list(nobs(updated), updated$spec$method), list(25L, fit$spec$method))
      # Observing the posterior mean does not change it, for exact unconstrained fits.
      if (!refit && fit$solver != "vecchia" && is.null(fit$spline)) {
        expect_within(collect_predictions(updated)$fit, collect_predictions(fit)$fit, 1e-6)
      }
    }
    expect_plot_output(plot(fit))
    expect_identical(dim(simulate(fit, 2, seed = 1)), c(24L, 2L))
  }
  call <- update(fits$dense, evaluate = FALSE)
  expect_identical(call$method, "ml")
  expect_identical(eval(call$kernel), kernel_matern())
})

test_that("format 1 fits with trends, weights, derivatives and noise floors migrate correctly", {
  saved <- read_fixture("format-1-data")
  for (name in names(saved$fits)) {
    fit <- saved$fits[[name]]
    expected <- saved$answers[[name]]
    expect_equal(predict(fit, saved$new, se.fit = TRUE), expected$predicted, tolerance = 1e-6)
    expect_equal(fitted(fit), expected$fitted, tolerance = 1e-7)
    expect_equal(c(logLik(fit)), expected$log_likelihood, tolerance = 1e-7)
    expect_equal(gp_loo(fit), expected$loo, tolerance = 1e-5)
    expect_identical(nrow(model.frame(fit)), nobs(fit))
    expect_output(print(fit))
    if (!is.null(expected$table)) {
      expect_equal(tidy(fit)[names(expected$table)], expected$table, tolerance = 0.02)
    }
    # These three fits would be re-estimated or cannot accept new rows.
    if (!name %in% c("constant", "rounded", "correlated")) {
      updated <- update(fit, newdata = saved$new[1:2, ], weights = 1)
      expect_equal(predict(updated, saved$new), expected$extended, tolerance = 1e-6)
    }
  }
})

# Release 0.2.0 saved these fits and `answers`. Their models have since changed representation.
saved_models <- read_fixture("format-2-models")

for (name in names(saved_models$fits)) {
  fit <- saved_models$fits[[name]]
  expected <- saved_models$answers[[name]]
  new <- saved_models$new

  test_that(paste("the format 2 model", name, "reproduces its stored results"), {
    expect_equal(predict(fit, new, se.fit = TRUE), expected$predicted, tolerance = 1e-7)
    expect_equal(predict(fit, new, type = "link"), expected$link, tolerance = 1e-7)
    expect_equal(fitted(fit), expected$fitted, tolerance = 1e-7)
    expect_equal(logLik(fit), expected$log_likelihood, tolerance = 1e-7)
    expect_equal(coef(fit), expected$coefficients, tolerance = 1e-7)
    expect_equal(coef(fit, "kernel"), expected$parameters, tolerance = 1e-7)
    if (name == "stacked") {
      # Release 0.2.0 omitted one output at a time, which omits the row if it has no other.
      is_only_output <- is.na(fit$data$outputs)[, 2:1]
      expect_within(gp_loo(fit)$mean[is_only_output], expected$loo$mean[is_only_output], 1e-6)
    } else {
      expect_equal(gp_loo(fit), expected$loo, tolerance = 1e-6)
    }
    if (!is.null(expected$band)) {
      expect_equal(predict(fit, new, interval = "prediction"), expected$band, tolerance = 1e-6)
    }
    updated <- update(fit, newdata = saved_models$added)
    # Release 0.2.0 imputed missing outputs and kept the noise function. Adding rows now
    # re-estimates `components`, and updates the dispersion predictor of `changing`.
    tolerance <- switch(name, components = 0.06, changing = 0.01, 1e-6)
    expect_within(predict(updated, new), expected$extended, tolerance)
  })

  test_that(paste("the format 2 model", name, "supports printing, plotting and re-estimation"), {
    expect_output(print(fit), "Gaussian process")
    expect_output(print(summary(fit)), "Gaussian process")
    expect_plot_output(plot(fit))
    expect_plot_output(plot(fit, "diagnostics"))
    expect_s3_class(tidy(fit), "data.frame")
    expect_equal(glance(fit)$logLik, c(expected$log_likelihood))
    expect_identical(nrow(simulate(fit, seed = 1, noise = TRUE)), nobs(fit))
    expect_true(is.finite(gp_cv(fit, rep(1:2, 15), refit = FALSE)$log_score))
    # The stored rows repeat training rows, so they would be counted as copies.
    added <- replace(saved_models$added, c("a", "b"), saved_models$added[c("a", "b")] - 0.01)
    refitted <- suppressWarnings(update(fit, newdata = added, refit = TRUE))
    expect_identical(c(refitted$format, nobs(refitted)), c(3L, nobs(fit) + 2L))
  })
}

test_that("a newer format version is rejected", {
  fit <- gp_fit(dist ~ speed, cars)
  fit$format <- fit$format + 1L
  expect_rkhs_error(predict(fit), "later version")
})
