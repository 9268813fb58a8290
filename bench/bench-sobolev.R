source("bench/harness.R")
source("bench/problems.R")

new <- data.frame(x = seq(0.01, 0.99, length.out = 1000))
simulate_data <- function(n, f, seed = n) {
  set.seed(seed)
  x <- runif(n)
  data.frame(x = x, y = f(x) + rnorm(n, 0, 0.2))
}
evaluate_sine <- function(x) sin(6 * x)
fits <- list()
compute_errors <- function(f) vapply(fits, \(fit) compute_rmse(predict(fit, new), f(new$x)), 0)

data <- simulate_data(1e6, evaluate_sine)
times <- time_functions(
  rkhs = \() fits$rkhs <<- sobolev_fit(y ~ x, data),
  bam = \() fits$bam <<- mgcv::bam(y ~ s(x, bs = "cr", k = 40), data = data, discrete = TRUE),
  smooth.spline = \() smooth.spline(data$x, data$y)
)
report_speedup("Automatic smoothing, n = 1e6", times[1:2], 2)
report_speedup("The same", times[c(1, 3)], 8)
error <- compute_errors(evaluate_sine)
report_metric(
  "RMSE over bam's",
  error[["rkhs"]] / error[["bam"]],
  at_most = 1.1,
  detail = toString(signif(error, 3))
)
bytes <- measure_peak_bytes(
  {
    x <- runif(1e6)
    y <- sin(6 * x) + rnorm(1e6, 0, 0.2)
  },
  sobolev_fit(x, y)
)
report_metric("Peak bytes a point", bytes / 1e6, at_most = 300)

for (n in 10^(2:5)) {
  data <- simulate_data(n, evaluate_sine)
  times <- time_functions(
    rkhs = \() sobolev_fit(data$x, data$y),
    formula = \() sobolev_fit(y ~ x, data),
    smooth.spline = \() smooth.spline(data$x, data$y)
  )
  report_metric(
    paste("Milliseconds behind `smooth.spline`, n =", n),
    1000 * (max(times[1:2]) - times[[3]]),
    at_most = 1,
    detail = toString(paste(names(times), format_time(times)))
  )
}
