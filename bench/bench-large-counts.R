source("bench/harness.R")
source("bench/problems.R")

set.seed(1)
field <- new_random_field()
families <- list(
  Bernoulli = list(family = binomial, name = "bernoulli_logit", draw = \(f) {
    rbinom(f, 1, plogis(f))
  }),
  Poisson = list(family = poisson, name = "poisson", draw = \(f) rpois(f, exp(f)))
)
simulate_data <- function(n, case) {
  x <- cbind(a = runif(n), b = runif(n))
  data.frame(x, y = case$draw(field(x)))
}
new <- cbind(a = runif(2000), b = runif(2000))
build_intercept <- function(x) matrix(1, nrow(x))
compute_predictor_rmse <- function(linear_predictor) compute_rmse(linear_predictor, field(new))
fit_rkhs <- \(data, case) gp_fit(y ~ a + b, data, kernel_matern(nu = 3 / 2), family = case$family)

compare_with_gpboost <- function(label, data, case, fit, seconds) {
  x <- as.matrix(data[1:2])
  time <- time_functions(rounds = 1, GPBoost = function() {
    model <<- gpboost::fitGPModel(
      gp_coords = x,
      cov_function = "matern",
      cov_fct_shape = 1.5,
      gp_approx = "vecchia",
      likelihood = case$name,
      y = data$y,
      X = build_intercept(x)
    )
  })
  report_speedup(label, c(seconds, time), 20)
  predict_rkhs <- \() predict(fit, new, type = "link", se.fit = TRUE)
  times <- time_functions(rounds = 1, rkhs = predict_rkhs, GPBoost = function() {
    linear_predictor <<- predict(
      model,
      gp_coords_pred = new,
      X_pred = build_intercept(new),
      predict_response = FALSE,
      predict_var = TRUE
    )$mu
  })
  report_metric(
    "RMSE over GPBoost's",
    compute_predictor_rmse(predict(fit, new, type = "link")) /
      compute_predictor_rmse(linear_predictor),
    at_most = 1.02
  )
  report_speedup("2,000 sds", times, 50)
}

for (name in names(families)) {
  case <- families[[name]]
  for (n in c(2e4, 1e5)) {
    data <- simulate_data(n, case)
    times <- time_functions(
      rkhs = \() fit <<- fit_rkhs(data, case),
      bam = \() peer <<- mgcv::bam(y ~ te(a, b, k = 25), case$family, data, discrete = TRUE),
      rounds = 1 + (n < 1e5) * 2
    )
    label <- paste0(name, " field, n = ", format(n, scientific = TRUE))
    report_speedup(label, times, 1)
    errors <- c(
      compute_predictor_rmse(predict(fit, new, type = "link")),
      compute_predictor_rmse(predict(peer, data.frame(new)))
    )
    report_metric(
      "RMSE over bam's",
      errors[1] / errors[2],
      at_most = 1,
      detail = toString(signif(errors, 3))
    )
    if (requireNamespace("gpboost", quietly = TRUE)) {
      compare_with_gpboost(label, data, case, fit, times["rkhs"])
    } else {
      cat("| GPBoost is not installed | | | | |\n")
    }
  }
  large <- simulate_data(1e6, case)
  times <- time_functions(
    `1e5` = \() fit_rkhs(data, case),
    `1e6` = \() fit_rkhs(large, case),
    rounds = 1
  )
  report_metric(
    paste(name, "field, time at 1e6 over 1e5"),
    times[[2]] / times[[1]],
    at_most = 13,
    detail = toString(format_time(times))
  )
}
bytes <- measure_peak_bytes(
  {
    x <- matrix(runif(2e6), 1e6)
    y <- rpois(1e6, exp(sin(30 * x[, 1]) * cos(20 * x[, 2])))
  },
  gp_fit(x, y, kernel_matern(nu = 3 / 2), family = poisson)
)
report_metric("Poisson field, peak GB at 1e6", bytes / 1e9, at_most = 3)
