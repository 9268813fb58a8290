source("bench/harness.R")
source("bench/problems.R")

set.seed(1)
simulate_data <- function(n) data.frame(t = seq_len(n), y = rpois(n, exp(sin(seq_len(n) / 200))))
fit_rkhs <- function(data) gp_fit(y ~ t, data, family = poisson)

data <- simulate_data(1e5)
SSMtrend <- KFAS::SSMtrend # nolint: object_name_linter. KFAS finds it in the formula by this name.
fit_kfas <- function() {
  model <- KFAS::SSModel(data$y ~ SSMtrend(2, Q = list(0, NA)), distribution = "poisson")
  fitted <- KFAS::fitSSM(model, -15, method = "BFGS")$model
  kfas_predictor <<- c(KFAS::KFS(fitted, smoothing = "signal")$thetahat)
}
times <- time_functions(
  rkhs = \() rkhs_predictor <<- predict(fit_rkhs(data), type = "link"),
  KFAS = fit_kfas,
  rounds = 1
)
report_speedup("Poisson series, fit and smooth, n = 1e5", times, 20)
errors <- c(
  compute_rmse(rkhs_predictor, sin(data$t / 200)),
  compute_rmse(kfas_predictor, sin(data$t / 200))
)
report_metric(
  "RMSE over KFAS's",
  errors[1] / errors[2],
  at_most = 1,
  detail = toString(signif(errors, 3))
)

sizes <- list(`1e6` = simulate_data(1e6), `1e7` = simulate_data(1e7))
times <- do.call(time_functions, c(lapply(sizes, \(data) \() fit_rkhs(data)), rounds = 1))
report_metric(
  "The same, time at 1e7 over 1e6",
  times[[2]] / times[[1]],
  at_most = 13,
  detail = toString(format_time(times))
)
