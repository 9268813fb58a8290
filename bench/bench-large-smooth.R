source("bench/harness.R")
source("bench/problems.R")

surfaces <- list(waves = function(x) sin(6 * x[, 1]) * cos(4 * x[, 2]), hills = function(x) {
  exp(-((x[, 1] - 0.2) / 0.3)^2 - ((x[, 2] - 0.3) / 0.4)^2) +
    0.7 * exp(-((x[, 1] - 0.7) / 0.3)^2 - ((x[, 2] - 0.8) / 0.4)^2)
})
set.seed(1)
fits <- list()
for (name in names(surfaces)) {
  data <- data.frame(a = runif(1e5), b = runif(1e5))
  new <- data.frame(a = runif(1e4), b = runif(1e4))
  data$y <- surfaces[[name]](data) + rnorm(1e5, 0, 0.2)
  times <- time_functions(
    rkhs = \() fits$rkhs <<- gp_fit(y ~ a + b, data, kernel_gaussian()),
    bam = \() {
      fits$bam <<- mgcv::bam(y ~ te(a, b, k = 15), data = data, discrete = TRUE)
    }
  )
  errors <- vapply(fits, \(fit) compute_rmse(predict(fit, new), surfaces[[name]](new)), 0)
  report_speedup(paste0("Gaussian kernel, two inputs, n = 1e5 (", name, ")"), times, 1)
  report_metric(
    "RMSE over bam's",
    errors[["rkhs"]] / errors[["bam"]],
    at_most = 1,
    detail = toString(paste(names(errors), signif(errors, 3)))
  )
}
