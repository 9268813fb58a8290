source("bench/harness.R")

# The normalised recurrence, vectorised over x.
evaluate_r_series <- function(x, z, order, cdf) {
  root <- sqrt(0:order)
  h <- 1
  g <- 1
  h_previous <- g_previous <- 0
  total <- if (cdf) 0 else 1
  for (k in seq_len(order)) {
    h_next <- (x * h - root[k] * h_previous) / root[k + 1]
    g_next <- (z * g - root[k] * g_previous) / root[k + 1]
    total <- total + if (cdf) (g_next / root[k + 1]) * h else g_next * h_next
    h_previous <- h
    h <- h_next
    g_previous <- g
    g <- g_next
  }
  if (cdf) pnorm(x) - dnorm(x) * total else dnorm(x) * total
}

for (size in list(c(2000, 1000), c(100, 50000), c(1e6, 20), c(500, 100))) {
  x <- seq(-5, 5, length.out = size[1])
  for (name in c("hermite_delta", "hermite_delta_cdf")) {
    fun <- get(name)
    run_rkhs <- function() fun(x, 0.7, size[2])
    run_reference <- function() evaluate_r_series(x, 0.7, size[2], name != "hermite_delta")
    report_speedup(
      sprintf("`%s`, %g points, order %g", name, size[1], size[2]),
      time_functions(rkhs = run_rkhs, R = run_reference),
      10,
      sprintf("largest difference %.0e", max(abs(run_rkhs() - run_reference())))
    )
  }
}
