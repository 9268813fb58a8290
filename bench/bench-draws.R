source("bench/harness.R")

set.seed(1)
fit_with_solver <- function(solver, n, inputs, kernel) {
  x <- matrix(runif(n * inputs), n)
  gp_fit(x, sin(20 * x[, 1]) * cos(4 * x[, inputs]) + rnorm(n, 0, 0.2), kernel, solver = solver)
}
fits <- list(
  dense = fit_with_solver("dense", 300, 2, kernel_matern()),
  `state space` = fit_with_solver("state_space", 2e4, 1, kernel_matern()),
  `state space with a cycle` = fit_with_solver(
    "state_space",
    2e4,
    1,
    kernel_periodic(pi / 10) * kernel_matern(nu = 1 / 2)
  ),
  `low rank` = fit_with_solver("low_rank", 2e4, 2, kernel_gaussian()),
  Vecchia = fit_with_solver("vecchia", 2e4, 2, kernel_matern())
)
for (name in names(fits)) {
  make_sampler <- function(m) {
    new <- matrix(runif(m * ncol(fits[[name]]$data$x)), m)
    \() simulate(fits[[name]], newdata = new)
  }
  times <- time_functions(`1e5` = make_sampler(1e5), `1e6` = make_sampler(1e6), rounds = 1)
  report_metric(
    paste0("One draw, ", name, ", time at 1e6 points over 1e5"),
    times[[2]] / times[[1]],
    at_most = 13,
    detail = toString(format_time(times))
  )
}
