source("bench/harness.R")
source("bench/problems.R")

# The median result and elapsed seconds of `run_search()` over 20 seeds.
summarize_over_seeds <- function(run_search) {
  apply(
    MARGIN = 1,
    FUN = median,
    sapply(1:20, function(seed) {
      set.seed(seed)
      seconds <- system.time(result <- run_search())[["elapsed"]]
      c(regret = result, seconds = seconds)
    })
  )
}

run_gp_optimize <- function(f, d, budget) {
  summarize_over_seeds(\() gp_optimize(f, rep(0, d), rep(1, d), budget)$value)
}

run_dice_optim <- function(f, d, initial_count, budget) {
  summarize_over_seeds(function() {
    x <- data.frame(sample_latin_hypercube(initial_count, d))
    y <- apply(x, 1, f)
    capture.output(suppressWarnings({
      model <- DiceKriging::km(~1, x, y, control = list(trace = FALSE), nugget = 1e-8 * var(y))
      result <- DiceOptim::EGO.nsteps(
        model,
        f,
        budget - initial_count,
        rep(0, d),
        rep(1, d),
        control = list(print.level = 0)
      )
    }))
    min(y, unlist(result$value))
  })
}

cases <- list(
  list(name = "Branin", f = evaluate_branin, d = 2, first = 10, budget = 30, target = 3e-4),
  list(name = "Hartmann-6", f = evaluate_hartmann, d = 6, first = 30, budget = 80, target = 0.15)
)
for (case in cases) {
  results <- cbind(
    rkhs = run_gp_optimize(case$f, case$d, case$budget),
    DiceOptim = run_dice_optim(case$f, case$d, case$first, case$budget)
  )
  report_metric(paste0(case$name, ", median regret"), results[1, 1], at_most = case$target)
  report_metric(
    "over DiceOptim's",
    results[1, 1] / results[1, 2],
    at_most = if (case$d == 2) 0.1 else Inf,
    detail = signif(results[1, 2], 3)
  )
  report_speedup("The whole search", results[2, ], 5)
}

embedded_result <- run_gp_optimize(\(u) evaluate_hartmann(u[c(3, 8, 14, 19, 22, 29)]), 30, 200)
report_metric(
  "Hartmann-6 among 30 inputs, median regret",
  embedded_result[1],
  at_most = 0.5,
  detail = format_time(embedded_result[2])
)

evaluate_noisy_branin <- \(u) evaluate_branin(u) + rnorm(1, 0, 5)
bayes_result <- summarize_over_seeds(\() {
  evaluate_branin(gp_optimize(evaluate_noisy_branin, c(0, 0), c(1, 1), 60, batch = 4)$par)
})
random_result <- summarize_over_seeds(function() {
  x <- sample_unit_cube(60, 2)
  evaluate_branin(x[which.min(fitted(gp_fit(x, apply(x, 1, evaluate_noisy_branin)))), ])
})
report_metric(
  "Noisy Branin, true regret over random search's",
  bayes_result[1] / random_result[1],
  at_most = 0.5,
  detail = toString(signif(c(bayes_result[1], random_result[1]), 3))
)

# Real responses, in 20 runs: the volcano's heights, and the cross-validated errors of two models.
boston <- scale(MASS::Boston)
sonar <- local(get(data("Sonar", package = "mlbench", envir = environment())))
compute_cv_error <- function(rows, error) {
  mean(vapply(0:2, \(k) error(seq_len(nrow(rows)) %% 3 == k), 0))
}
real_objectives <- list(
  "volcano's depth" = \(u) 195 - volcano[1 + round(86 * u[1]), 1 + round(60 * u[2])],
  "RMSE of a support vector regression on Boston" = \(u) {
    compute_cv_error(boston, function(test) {
      fit <- kernlab::ksvm(
        boston[!test, -14],
        boston[!test, 14],
        kpar = list(sigma = 10^(4 * u[1] - 4)),
        C = 10^(4 * u[2] - 2)
      )
      compute_rmse(kernlab::predict(fit, boston[test, -14]), boston[test, 14])
    })
  },
  "errors of a support vector classifier on Sonar" = \(u) {
    compute_cv_error(sonar, function(test) {
      fit <- kernlab::ksvm(
        Class ~ .,
        sonar[!test, ],
        kpar = list(sigma = 10^(4 * u[1] - 4)),
        C = 10^(4 * u[2] - 2)
      )
      mean(kernlab::predict(fit, sonar[test, ]) != sonar$Class[test])
    })
  }
)
for (name in names(real_objectives)) {
  f <- real_objectives[[name]]
  minima <- c(
    rkhs = run_gp_optimize(f, 2, 20)[[1]],
    DiceOptim = run_dice_optim(f, 2, 7, 20)[[1]],
    hypercube = summarize_over_seeds(\() min(apply(sample_latin_hypercube(20, 2), 1, f)))[[1]]
  )
  report_metric(
    paste("Least", name),
    minima[1],
    detail = toString(paste(names(minima), signif(minima, 4)))
  )
}
