source("bench/harness.R")
source("bench/problems.R")

# Monotone and convex test functions on [0, 1], most with constant segments.
truths <- list(
  increasing = list(
    \(x) 2 * pmax(x - 0.5, 0),
    \(x) pmin(x / 0.3, 1),
    \(x) plogis(20 * (x - 0.4)),
    \(x) 0 * x,
    \(x) x / (x + 0.02),
    \(x) (plogis(40 * (x - 0.25)) + plogis(40 * (x - 0.7))) / 2
  ),
  convex = list(
    \(x) 4 * pmax(x - 0.5, 0)^2,
    \(x) 3 * pmax(abs(x - 0.5) - 0.2, 0),
    \(x) exp(-15 * x),
    \(x) pmax(1 - x / 0.2, 0)
  )
)
designs <- list(uniform = runif, lognormal = \(n) (\(x) x / max(x))(rlnorm(n)), logarithmic = \(n) {
  10^seq(-3, 0, length.out = n)
})
fit_scam <- function(data, shape) {
  basis <- c(increasing = "mpi", convex = "cx")[[shape]]
  suppressWarnings(scam::scam(y ~ s(x, bs = basis, k = 20), data = data))
}
fit_rkhs <- function(data, shape) suppressWarnings(sobolev_fit(y ~ x, data, shape = shape))

run_trial <- function(shape, f, design, n, noise) {
  x <- design(n)
  data <- data.frame(x, y = f(x) + rnorm(n, 0, noise))
  rkhs_seconds <- system.time(fit <- fit_rkhs(data, shape), gcFirst = FALSE)[["elapsed"]]
  scam_seconds <- system.time(peer <- fit_scam(data, shape), gcFirst = FALSE)[["elapsed"]]
  band <- predict(fit, interval = "confidence")
  c(
    n = n,
    rkhs_seconds = rkhs_seconds,
    scam_seconds = scam_seconds,
    error = compute_rmse(band[, "fit"], f(x)),
    scam = compute_rmse(fitted(peer), f(x)),
    free = compute_rmse(fitted(sobolev_fit(y ~ x, data)), f(x)),
    covered = mean(band[, "lwr"] <= f(x) & f(x) <= band[, "upr"]),
    p = fit$shape_test$p.value
  )
}

set.seed(12)
cases <- expand.grid(design = names(designs), n = c(20, 100, 500, 2000), noise = c(0.05, 0.2))
runs <- as.data.frame(do.call(
  rbind,
  lapply(names(truths), function(shape) {
    do.call(
      rbind,
      lapply(truths[[shape]], function(f) {
        t(mapply(
          run_trial,
          shape,
          list(f),
          designs[cases$design],
          cases$n,
          cases$noise,
          USE.NAMES = FALSE
        ))
      })
    )
  })
))
ratios <- runs$error / runs$scam
report_metric(
  paste("RMSE over scam's,", nrow(runs), "data sets"),
  exp(mean(log(ratios))),
  at_most = 1,
  detail = paste("by n:", toString(signif(exp(tapply(log(ratios), runs$n, mean)), 3)))
)
report_metric("The most RMSE over the free fit's", max(runs$error / runs$free), at_most = 2)
report_metric("Coverage of 95% bands", mean(runs$covered), 0.9)
report_metric("True shapes rejected at 5%", mean(runs$p < 0.05), at_most = 0.08)
for (size_runs in split(runs, runs$n)) {
  times <- c(rkhs = mean(size_runs$rkhs_seconds), scam = mean(size_runs$scam_seconds))
  report_speedup(paste("A shaped fit, n =", size_runs$n[1]), times, 10)
}

simulate_data <- function(n, f) {
  x <- runif(n)
  data.frame(x, y = f(x) + rnorm(n, 0, 0.2))
}
for (shape in names(truths)) {
  data <- simulate_data(1e4, truths[[shape]][[1]])
  times <- time_functions(
    rkhs = \() fit_rkhs(data, shape),
    scam = \() fit_scam(data, shape),
    rounds = 3
  )
  report_speedup(paste0("The same, \"", shape, "\", n = 1e4"), times, 10)
}
small <- simulate_data(1e5, truths$increasing[[3]])
large <- simulate_data(1e6, truths$increasing[[3]])
times <- time_functions(`1e5` = \() fit_rkhs(small, "increasing"), `1e6` = \() {
  fit_rkhs(large, "increasing")
})
report_metric(
  "Increasing, time at 1e6 over 1e5",
  times[[2]] / times[[1]],
  at_most = 13,
  detail = toString(format_time(times))
)

# Real curves, by five-fold cross-validation.
curves <- list(
  cars = list(cars, "increasing"),
  trees = list(trees[c("Girth", "Volume")], "convex"),
  Boston = list(MASS::Boston[c("lstat", "medv")], "convex"),
  faithful = list(faithful[2:1], "increasing")
)
for (name in names(curves)) {
  data <- setNames(curves[[name]][[1]], c("x", "y"))
  fold <- seq_len(nrow(data)) %% 5
  errors <- sapply(c(fit_rkhs, fit_scam), function(fitter) {
    predict_fold <- \(k) {
      c(predict(fitter(data[fold != k, ], curves[[name]][[2]]), data[fold == k, ]))
    }
    compute_rmse(unsplit(lapply(0:4, predict_fold), fold), data$y)
  })
  report_metric(paste("Cross-validated RMSE over scam's,", name), errors[1] / errors[2])
}
