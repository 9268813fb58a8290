source("bench/harness.R")
source("bench/problems.R")
source("bench/peers-gp.R")

# "given" has the kernel of the peers, and "rkhs" is the default call.
fitters$given <- fitters$rkhs
fitters$rkhs$fit <- function(data, noisy) gp_fit(data$x, data$y)

# A peer that raises an error gets NA time and RMSE. Only fits under a second are timed again.
measure_fitter <- function(fitter, data) {
  fit <- NULL
  run <- function() fit <<- suppressWarnings(fitter$fit(data, data$noisy))
  seconds <- tryCatch(time_functions(run, rounds = 1), error = \(e) NA)
  if (isTRUE(seconds < 1)) {
    seconds <- time_functions(run, rounds = 3)
  }
  error <- if (is.na(seconds)) NA else compute_rmse(fitter$mean(fit, data$new), data$truth)
  c(seconds = seconds, rmse = error)
}

# DiceKriging is never the fastest, and at 2,000 rows would take longer than all the rest.
compare_fitters <- function(name, data) {
  n <- length(data$y)
  peers <- c("hetGP", "rlibkriging", if (n < 2000) "DiceKriging")
  results <- sapply(fitters[c("rkhs", "given", peers)], measure_fitter, data)
  best <- apply(results[, peers], 1, min, na.rm = TRUE)
  band <- predict(fitters$rkhs$fit(data), data$new, interval = data$interval)
  cells <- paste(colnames(results), format_time(results[1, ]), signif(results[2, ], 3))
  report_metric(paste0(name, ", n = ", n), best[1] / results[1, "rkhs"], detail = toString(cells))
  c(
    speedup = best[[1]] / results[1, "rkhs"],
    given = best[[1]] / results[1, "given"],
    over_dice = if (n < 2000) results[1, "DiceKriging"] / results[1, "rkhs"] else NA,
    error = results[2, "rkhs"] / best[[2]],
    coverage = mean(band[, "lwr"] <= data$truth & data$truth <= band[, "upr"])
  )
}

# Test functions have known true values; real data sets have only noisy held-out rows.
build_data_sets <- function(n) {
  c(
    lapply(problems, \(p) c(simulate_problem(p, n), noisy = p$noise > 0, interval = "confidence")),
    lapply(Filter(\(table) nrow(table) > n, load_real_datasets()), function(table) {
      c(sample_train_test_split(table, n), noisy = TRUE, interval = "prediction")
    })
  )
}

compute_geometric_mean <- function(x) exp(mean(log(x)))
all_sizes <- NULL
for (n in c(50, 300, 1000, 2000)) {
  sets <- build_data_sets(n)
  results <- mapply(compare_fitters, names(sets), sets)
  all_sizes <- cbind(all_sizes, results)
  speedups <- results[if (n < 300) "over_dice" else "speedup", ]
  target <- if (n < 300) 1 else 3
  baseline <- if (n < 300) "DiceKriging" else "the fastest peer"
  report_metric(
    paste0("Mean speed-up over ", baseline, ", n = ", n),
    compute_geometric_mean(speedups),
    target
  )
  report_metric("Least speed-up", min(speedups), detail = toString(names(sets)[speedups < target]))
  report_metric(
    "Mean with the kernel given",
    compute_geometric_mean(results["given", ]),
    if (n < 300) 2 else 8
  )
  report_metric("Mean RMSE over the best peer's", compute_geometric_mean(results["error", ]))
  coverage <- results["coverage", ]
  report_metric("Coverage", mean(coverage), detail = toString(round(coverage, 2)))
}
report_metric(
  "All sizes: mean RMSE ratio",
  compute_geometric_mean(all_sizes["error", ]),
  at_most = 0.75
)
report_metric("Largest RMSE ratio", max(all_sizes["error", ]), at_most = 2)
report_metric("Coverage of 95% intervals", mean(all_sizes["coverage", ]), 0.9, 0.99)

bytes <- measure_peak_bytes(
  {
    source("bench/problems.R")
    data <- simulate_problem(problems$Welch, 2000)
  },
  gp_fit(data$x, data$y, kernel_matern())
)
report_metric("Peak doubles over n^2 while estimating, 20 inputs", bytes / 8 / 2000^2, at_most = 3)
