source("bench/harness.R")
source("bench/problems.R")

scale <- c(0.8, 0.8, 1.2, 2, 3)
kernel <- kernel_matern(scale, product = TRUE)
for (n in c(1000, 3000)) {
  data <- simulate_problem(problems$Friedman, n)
  new <- matrix(runif(5e4), ncol = 5, dimnames = dimnames(data$x))
  fit_hetgp <- function() {
    hetGP::mleHomGP(
      data$x,
      data$y,
      covtype = "Matern5_2",
      known = list(theta = scale, g = 0.01),
      eps = 0
    )
  }
  het <- fit_hetgp()
  fit_rkhs <- function() {
    gp_fit(data$x, data$y, kernel, noise_var = 0.01 * het$nu_hat, variance = het$nu_hat)
  }
  frame <- data.frame(data$x, y = data$y)
  fit_rkhs_formula <- function() {
    gp_fit(y ~ ., frame, kernel, noise_var = 0.01 * het$nu_hat, variance = het$nu_hat)
  }
  fit <- fit_rkhs()
  times <- time_functions(rkhs = fit_rkhs, hetGP = fit_hetgp, formula = fit_rkhs_formula)
  report_speedup(
    paste("`gp_fit` at fixed parameters, n =", n),
    times[1:2],
    8,
    sprintf(
      "formula %s; log-likelihoods differ by %.0e",
      format_time(times[3]),
      abs(logLik(fit) - het$ll)
    )
  )

  root <- chol(kernel_matrix(kernel, data$x) + diag(0.01, n))
  cross <- kernel_matrix(kernel, data$x, new)
  times <- time_functions(
    rkhs = \() predict(fit, new, se.fit = TRUE),
    hetGP = \() predict(het, new),
    backsolve = \() backsolve(root, cross, transpose = TRUE),
    rounds = 3
  )
  difference <- max(abs(predict(fit, new, se.fit = TRUE)$se.fit - sqrt(predict(het, new)$sd2)))
  label <- paste("`predict(se.fit = TRUE)` at 10,000 points, n =", n)
  report_speedup(label, times[1:2], 2, sprintf("sds differ by %.0e", difference))
  report_metric(
    "The same, over `backsolve`",
    times[[1]] / times[[3]],
    at_most = 1.25,
    detail = format_time(times[3])
  )
}

bytes <- measure_peak_bytes(
  {
    x <- matrix(runif(15000), 3000)
    invisible(chol(diag(1500))) # preallocates the BLAS buffers
  },
  gp_fit(x, rowSums(x), kernel_matern(1), noise_var = 0.01, variance = 1)
)
report_metric(
  "Peak memory at fixed parameters, in n^2 doubles",
  bytes / 8 / 3000^2,
  at_most = 1.5,
  detail = "n = 3000"
)

data <- simulate_problem(problems$Friedman, 200)
fit <- gp_fit(data$x, data$y, kernel_matern())
het <- hetGP::mleHomGP(data$x, data$y, covtype = "Matern5_2")
row <- data$new[1, , drop = FALSE]
report_speedup(
  "One-row `predict`, n = 200",
  time_functions(rkhs = \() predict(fit, row, se.fit = TRUE), hetGP = \() predict(het, row)),
  1
)
report_speedup(
  "One-point `update`, n = 200",
  time_functions(rkhs = \() update(fit, newdata = row, newy = 10), hetGP = \() {
    update(het, Xnew = row, Znew = 10, maxit = 0)
  }),
  1
)
