source("bench/harness.R")
source("bench/problems.R")

f <- function(x) sin(6 * x) + 0.3 * sin(40 * x^2)
simulate_data <- function(n) {
  set.seed(n)
  x <- sample((seq_len(n) - runif(n)) / n) # FastGaSP rejects ties
  list(x = x, y = f(x) + rnorm(n, 0, 0.2))
}
new <- seq(0.001, 0.999, length.out = 1000)

data <- simulate_data(1e5)
fits <- list()
fit_fastgasp <- function() {
  model <- FastGaSP::fgasp(data$x, data$y)
  best <- optim(
    c(0, 0),
    FastGaSP::log_lik,
    object = model,
    method = "L-BFGS-B",
    control = list(fnscale = -1)
  )
  fits$FastGaSP <<- list(model = model, parameters = best$par)
}
fit_rkhs <- \() fits$rkhs <<- gp_fit(data$x, data$y, kernel_matern())
times <- time_functions(rkhs = fit_rkhs, FastGaSP = fit_fastgasp, rounds = 3)
peer_mean <- FastGaSP::predict(
  fits$FastGaSP$model,
  param = fits$FastGaSP$parameters,
  testing_input = new
)@mean
report_speedup(
  "One input, Matern 5/2, full fit, n = 1e5",
  times,
  20,
  sprintf(
    "RMSE %.4f, FastGaSP %.4f",
    compute_rmse(predict(fits$rkhs, new), f(new)),
    compute_rmse(peer_mean, f(new))
  )
)

small <- simulate_data(1e6)
large <- simulate_data(1e7)
times <- time_functions(
  `1e6` = \() gp_fit(small$x, small$y, kernel_matern()),
  `1e7` = \() gp_fit(large$x, large$y, kernel_matern()),
  rounds = 3
)
report_metric(
  "The same, time at 1e7 over 1e6",
  times[[2]] / times[[1]],
  at_most = 13,
  detail = toString(format_time(times))
)
bytes <- measure_peak_bytes(
  {
    x <- runif(1e7)
    y <- sin(6 * x) + rnorm(1e7, 0, 0.2)
  },
  gp_fit(x, y, kernel_matern())
)
report_metric("The same, peak bytes a point at 1e7", bytes / 1e7, at_most = 300)
