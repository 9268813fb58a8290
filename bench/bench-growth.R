# Times each function at a typical size n and at 10 n, against its expected complexity n^power.
source("bench/harness.R")
set.seed(7)
pdf(NULL)

report_scaling <- function(label, n, power, prepare) {
  times <- time_functions(prepare(n), prepare(10 * n), rounds = 3)
  report_metric(
    paste0(label, ", n = ", n),
    times[2] / times[1],
    at_most = 2 * 10^power,
    detail = toString(format_time(times))
  )
}
make_call <- function(fun, ...) {
  arguments <- list(...)
  function() do.call(fun, arguments)
}
simulate_surface <- function(n) {
  data <- data.frame(a = runif(n), b = runif(n))
  cbind(data, y = cos(7 * data$a * data$b) + rnorm(n, 0, 0.1))
}
simulate_curve <- function(n) {
  transform(data.frame(a = runif(n)), y = (a - 0.3)^2 + rnorm(n, 0, 0.1))
}

for (name in c("hermite_poly", "gaussian_derivative")) {
  report_scaling(name, 1e4, 1, \(n) make_call(name, rnorm(n), 30))
}
moment_functions <- c(
  "spectral_moments",
  "carleman_sum",
  "hankel_ratio",
  "hankel_det",
  "moment_recurrence",
  "blue_weights",
  "moment_problem"
)
for (name in moment_functions) {
  report_scaling(name, 30, 3, \(n) make_call(name, kernel_cauchy(2), n))
}
report_scaling("contains_polynomial", 1, 0, \(n) {
  make_call(contains_polynomial, kernel_cauchy(2), n)
})
report_scaling("spectral_density", 1e4, 1, \(n) {
  make_call(spectral_density, kernel_matern(2), rnorm(n))
})
report_scaling("plot_hermite_delta", 100, 2, \(n) make_call(plot_hermite_delta, 1, n))
report_scaling("correlated_null", 1e4, 1, \(n) make_call(correlated_null, rnorm(n, 0, 1.1)))
report_scaling("correlated_shrink", 1e4, 1, \(n) {
  make_call(correlated_shrink, rnorm(n, 0, c(1, 1, 1, 3)))
})
report_scaling("gp_fit, matrix", 150, 3, \(n) {
  with(simulate_surface(n), make_call(gp_fit, cbind(a, b), y))
})

simulate_grouped_data <- \(n) {
  transform(simulate_curve(n), g = seq_len(n) %/% 10, y = y + sin(seq_len(n) %/% 10))
}
simulate_hourly_series <- \(n) {
  ts(sinpi(seq_len(n) / 12) + cumsum(rnorm(n, 0, 0.05)) + rnorm(n, 0, 0.2), frequency = 24)
}
fitters <- list(
  dense = list(150, 3, \(n) make_call(gp_fit, y ~ a + b, simulate_surface(n))),
  state_space = list(1e4, 1, \(n) make_call(gp_fit, y ~ a, simulate_curve(n))),
  low_rank = list(12000, 1, \(n) {
    make_call(gp_fit, y ~ a + b, simulate_surface(n), kernel_gaussian())
  }),
  vecchia = list(6000, 1, \(n) {
    make_call(gp_fit, y ~ a + b, simulate_surface(n), kernel_matern(nu = 1.5))
  }),
  sobolev = list(150, 3, \(n) make_call(sobolev_fit, y ~ a + b, simulate_surface(n))),
  shaped = list(1e4, 1, \(n) make_call(sobolev_fit, y ~ a, simulate_curve(n), shape = "convex")),
  counts = list(150, 3, \(n) {
    make_call(gp_fit, rpois(n, exp(y)) ~ a + b, simulate_surface(n), family = poisson)
  }),
  classes = list(1000, 1, \(n) make_call(gp_fit, cut(y, 3) ~ a, simulate_curve(n))),
  noise = list(1000, 1, \(n) make_call(gp_fit, I(y * a) ~ a, simulate_curve(n), noise_var = ~a)),
  groups = list(1000, 1, \(n) make_call(gp_fit, y ~ a + (1 | g), simulate_grouped_data(n))),
  outputs = list(1000, 1, \(n) make_call(gp_fit, cbind(y, y + rnorm(n)) ~ a, simulate_curve(n))),
  series = list(500, 1, \(n) make_call(gp_fit, simulate_hourly_series(n)))
)
common_methods <- c(
  "predict",
  "simulate",
  "residuals",
  "gp_loo",
  "gp_check",
  "summary",
  "augment",
  "plot"
)
common_methods <- c(common_methods, "tidy", "anova", "gp_effects", "gp_cv")
for (kind in names(fitters)) {
  case <- setNames(fitters[[kind]], c("n", "power", "fitter"))
  report_scaling(paste("fit,", kind), case$n, case$power, case$fitter)
  fits <- lapply(c(1, 10) * case$n, \(n) case$fitter(n)())
  has_one_predictor <- !kind %in% c("classes", "outputs")
  for (name in c(common_methods, if (has_one_predictor) c("gp_suggest", "gp_sobol"))) {
    report_scaling(paste0(name, ", ", kind), case$n, case$power, \(n) {
      fit <- fits[[1 + (n > case$n)]]
      if (name == "gp_cv") make_call(gp_cv, fit, folds = 2) else make_call(name, fit)
    })
  }
}
