source("bench/harness.R")

f <- function(x) sin(7 * x) + x
x <- seq(0, 1, length.out = 100)
new <- seq(0, 1, length.out = 1000)
means <- list(
  rkhs = \() predict(gp_fit(x, f(x), kernel_gaussian(), noise_var = 0), new, se.fit = TRUE)$fit,
  hetGP = \() predict(hetGP::mleHomGP(cbind(x), f(x)), cbind(new))$mean,
  rlibkriging = \() predict(rlibkriging::Kriging(f(x), cbind(x), "gauss"), cbind(new))$mean
)
errors <- vapply(means, \(mean) max(abs(mean() - f(new))), 0)
times <- do.call(time_functions, means[1:2])
report_metric(
  "100 exact points, fit and 1,000 sds: time over hetGP's",
  times[[1]] / times[[2]],
  at_most = 4,
  detail = toString(paste(names(times), format_time(times)))
)
report_metric(
  "The same: best peer's error over ours",
  min(errors[-1]) / errors[[1]],
  1e5,
  detail = toString(sprintf("%s %.0e", names(errors), errors))
)

# Real noise bounds the condition number, so that fit skips the check.
set.seed(1)
for (n in c(200, 1000, 3000)) {
  x <- matrix(runif(5 * n), n)
  make_fitter <- function(noise_var) {
    \() gp_fit(x, rowSums(x), kernel_matern(0.2), noise_var = noise_var, variance = 1)
  }
  times <- time_functions(checked = make_fitter(0), unchecked = make_fitter(0.01), rounds = 9)
  report_metric(
    paste("Share of time for the precision check, n =", n),
    times[[1]] / times[[2]] - 1,
    at_most = 0.1,
    detail = toString(paste(names(times), format_time(times)))
  )
}
