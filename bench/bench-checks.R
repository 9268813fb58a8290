# Detection rate of gp_check() on undercovering fits, and its false positive rate.
source("bench/harness.R")
source("bench/problems.R")

set.seed(1)
small_sample_cases <- expand.grid(problem = 2:6, rows_per_input = c(3, 5, 10), repeats = 1:15)
fits <- mapply(
  small_sample_cases$problem,
  small_sample_cases$rows_per_input,
  seq_len(nrow(small_sample_cases)),
  FUN = function(problem_index, rows, seed) {
    problem <- problems[[problem_index]]
    data <- simulate_problem(problem, rows * problem$d, seed)
    fit <- suppressWarnings(gp_fit(data$x, data$y, method = "ml"))
    band <- predict(fit, data$new, interval = "prediction")
    truth <- data$truth + rnorm(length(data$truth), 0, problem$noise)
    c(mean(band[, "lwr"] <= truth & truth <= band[, "upr"]), isTRUE(gp_check(fit)$trusted))
  }
)
undercovers <- fits[1, ] < 0.8
report_metric(
  "Trust withheld from fits that cover under 80%",
  mean(!fits[2, undercovers]),
  0.8,
  detail = paste(sum(undercovers), "of", length(undercovers), "fits")
)

draws <- expand.grid(
  n = c(200, 600),
  d = c(1, 2, 5, 10),
  nu = c(0.5, 1.5, 2.5, Inf),
  noise = c(1e-3, 0.1, 1),
  method = c("bayes", "ml"),
  repeats = 1:2,
  stringsAsFactors = FALSE
)
detect_simulated_problems <- function(n, d, nu, noise, method, repeats) {
  x <- sample_unit_cube(n, d)
  root <- chol(kernel_matrix(kernel_matern(0.15 * d, nu), x) + diag(noise^2, n))
  fit <- suppressWarnings(gp_fit(x, drop(crossprod(root, rnorm(n))), method = method))
  names(gp_check(fit)$problems)
}
detected <- do.call(Map, c(detect_simulated_problems, draws))
problem_counts <- table(unlist(detected))
report_metric(
  "Problems raised in draws from the model",
  mean(lengths(detected) > 0),
  at_most = 0.1,
  detail = paste0(
    length(detected),
    " fits; ",
    toString(paste(names(problem_counts), problem_counts))
  )
)
