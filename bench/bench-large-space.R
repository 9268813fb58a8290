source("bench/harness.R")
source("bench/problems.R")

set.seed(1)
field <- new_random_field()
simulate_data <- function(n, f = field, noise = 0.2) {
  x <- matrix(runif(2 * n), n, dimnames = list(NULL, c("a", "b")))
  list(x = x, y = f(x) + rnorm(n, 0, noise))
}
test <- simulate_data(1e4, noise = 0)
build_intercept <- function(x) matrix(1, nrow(x))
fits <- list()
format_errors <- function(rkhs_mean, peer_mean, truth, peer) {
  sprintf(
    "RMSE %.4g, %s %.4g",
    compute_rmse(rkhs_mean, truth),
    peer,
    compute_rmse(peer_mean, truth)
  )
}

matern <- kernel_matern(nu = 3 / 2)

data <- simulate_data(2e4, noise = 2)
frame <- data.frame(data$x, y = data$y)
fit_bam <- \() fits$bam <<- mgcv::bam(y ~ te(a, b, k = 25), data = frame, discrete = TRUE)
fit_rkhs <- \() fits$rkhs <<- gp_fit(data$x, data$y, matern)
times <- time_functions(rkhs = fit_rkhs, bam = fit_bam, rounds = 3)
exact <- gp_fit(
  data$x,
  data$y,
  fits$rkhs$kernel,
  ~1,
  fits$rkhs$noise_var,
  fits$rkhs$variance,
  solver = "dense"
)
means <- lapply(list(rkhs = fits$rkhs, exact = exact, bam = fits$bam), predict, data.frame(test$x))
rm(exact)
report_speedup(
  "Noise sd 2, full fit, n = 2e4",
  times,
  1,
  format_errors(means$rkhs, means$bam, test$y, "bam")
)
report_metric(
  "RMSE over the exact solver's",
  compute_rmse(means$rkhs, test$y) / compute_rmse(means$exact, test$y),
  at_most = 1.02
)
if (requireNamespace("gpboost", quietly = TRUE)) {
  fit_gpboost <- function() {
    fits$GPBoost <<- gpboost::fitGPModel(
      gp_coords = data$x,
      cov_function = "matern",
      cov_fct_shape = 1.5,
      gp_approx = "vecchia_latent",
      y = data$y,
      X = build_intercept(data$x)
    )
  }
  times <- time_functions(rkhs = fit_rkhs, GPBoost = fit_gpboost, rounds = 1)
  peer_mean <- predict(fits$GPBoost, gp_coords_pred = test$x, X_pred = build_intercept(test$x))$mu
  report_speedup("The same", times, 20, format_errors(means$rkhs, peer_mean, test$y, "GPBoost"))
} else {
  cat("| GPBoost is not installed | | | | |\n")
}

data <- simulate_data(1e5)
fit_gpgp <- function() {
  fits$GpGp <<- GpGp::fit_model(
    data$y,
    data$x,
    build_intercept(data$x),
    "matern15_isotropic",
    silent = TRUE
  )
}
report_speedup(
  "Noise sd 0.2, full fit, n = 1e5",
  time_functions(rkhs = fit_rkhs, GpGp = fit_gpgp, rounds = 1),
  8
)
times <- time_functions(
  rkhs = \() fits$rkhs_mean <<- predict(fits$rkhs, test$x, se.fit = TRUE)$fit,
  GpGp = \() fits$peer_mean <<- GpGp::predictions(fits$GpGp, test$x, build_intercept(test$x)),
  rounds = 1
)
report_speedup("Mean and sd at 10,000 points, against GpGp's means", times, 20)
report_metric(
  "RMSE over GpGp's",
  compute_rmse(fits$rkhs_mean, test$y) / compute_rmse(fits$peer_mean, test$y),
  at_most = 1,
  detail = format_errors(fits$rkhs_mean, fits$peer_mean, test$y, "GpGp")
)
times <- time_functions(fit = fit_rkhs, summary = \() summary(fits$rkhs), rounds = 1)
report_metric("Time of summary() over the fit's", times[[2]] / times[[1]], at_most = 1)

large <- simulate_data(1e6)
times <- time_functions(
  `1e5` = fit_rkhs,
  `1e6` = \() fits$large <<- gp_fit(large$x, large$y, matern),
  rounds = 1
)
report_metric(
  "Two inputs, time at 1e6 over 1e5",
  times[[2]] / times[[1]],
  at_most = 13,
  detail = toString(format_time(times))
)
large_mean <- predict(fits$large, test$x)
fits$large <- NULL
report_metric(
  "RMSE at 1e6 over 1e5",
  compute_rmse(large_mean, test$y) / compute_rmse(fits$rkhs_mean, test$y),
  at_most = 1,
  detail = format_errors(large_mean, fits$rkhs_mean, test$y, "at 1e5")
)
bytes <- measure_peak_bytes(
  {
    x <- matrix(runif(2e6), 1e6)
    y <- sin(30 * x[, 1]) * cos(20 * x[, 2]) + rnorm(1e6, 0, 0.2)
  },
  gp_fit(x, y, kernel_matern(nu = 3 / 2))
)
report_metric("The same, peak GB at 1e6", bytes / 1e9, at_most = 2)

data <- simulate_problem(problems$borehole, 2e4)
times <- time_functions(
  rkhs = \() fits$rkhs <<- gp_fit(data$x, data$y, kernel_matern()),
  GpGp = \() {
    fits$GpGp <<- GpGp::fit_model(
      data$y,
      data$x,
      build_intercept(data$x),
      "matern25_scaledim",
      silent = TRUE
    )
  },
  rounds = 1
)
rkhs_mean <- predict(fits$rkhs, data$new)
peer_mean <- GpGp::predictions(fits$GpGp, data$new, build_intercept(data$new))
report_speedup("Borehole, eight inputs, n = 2e4", times, 8)
report_metric(
  "RMSE over GpGp's",
  compute_rmse(rkhs_mean, data$truth) / compute_rmse(peer_mean, data$truth),
  at_most = 1,
  detail = format_errors(rkhs_mean, peer_mean, data$truth, "GpGp")
)
