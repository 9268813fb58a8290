source("bench/harness.R")

simulate_factor_noise <- function(p) {
  loadings <- matrix(rnorm(p * 5), p, 5)
  drop(loadings %*% rnorm(5) + rnorm(p)) / sqrt(rowSums(loadings^2) + 1)
}
simulate_block_noise <- function(p) sqrt(0.5) * (sample(rep(rnorm(10), length.out = p)) + rnorm(p))
simulate_scores <- function(seed, noise = simulate_factor_noise, p = 5000) {
  set.seed(seed)
  z <- noise(p)
  theta <- c(rnorm(p / 10, 0, 4), numeric(p - p / 10))
  list(z = theta + z, real = theta != 0)
}

fit_ashr <- function(z, se = 1) ashr::ash(z, se, mixcompdist = "normal")
q_value_methods <- list(
  rkhs = \(z) as.data.frame(correlated_shrink(z, 1))$qvalue,
  BH = \(z) p.adjust(2 * pnorm(-abs(z)), "BH"),
  qvalue = \(z) qvalue::qvalue(2 * pnorm(-abs(z)))$qvalues,
  locfdr = \(z) rkhs:::compute_q_values(suppressWarnings(locfdr::locfdr(z, plot = 0))$fdr),
  ashr = \(z) ashr::get_qvalue(fit_ashr(z))
)

# Per method: the mean false discovery proportion at 0.1, its RMS distance from 0.1, and the power.
run_fdr_study <- function(seeds, noise) {
  sapply(q_value_methods, function(method) {
    runs <- sapply(seeds, function(seed) {
      data <- simulate_scores(seed, noise)
      is_discovery <- tryCatch(method(data$z) <= 0.1, error = \(e) NA)
      c(sum(is_discovery & !data$real) / max(sum(is_discovery), 1), mean(is_discovery[data$real]))
    })
    runs <- runs[, !is.na(runs[1, ])]
    c(mean = mean(runs[1, ]), rms = sqrt(mean((runs[1, ] - 0.1)^2)), power = mean(runs[2, ]))
  })
}
format_named_values <- function(values) toString(paste(names(values), signif(values, 3)))

studies <- list(
  `Seeds 1 to 30` = run_fdr_study(1:30, simulate_factor_noise),
  `Seeds 31 to 130` = run_fdr_study(31:130, simulate_factor_noise),
  `Ten blocks, seeds 1 to 30` = run_fdr_study(1:30, simulate_block_noise),
  `Ten blocks, seeds 31 to 130` = run_fdr_study(31:130, simulate_block_noise)
)
for (name in names(studies)) {
  metrics <- studies[[name]]
  report_metric(
    paste0(name, ": mean false discovery proportion"),
    metrics["mean", 1],
    at_most = 0.1,
    detail = format_named_values(metrics["mean", ])
  )
  report_metric(
    "RMS distance from 0.1, over BH's",
    metrics["rms", 1] / metrics["rms", "BH"],
    at_most = 0.5,
    detail = format_named_values(metrics["rms", ])
  )
  report_metric(
    "The same, over the best other peer's",
    metrics["rms", 1] / min(metrics["rms", 3:5]),
    at_most = 1
  )
  report_metric(
    "Power over BH's",
    metrics["power", 1] / metrics["power", "BH"],
    1,
    detail = format_named_values(metrics["power", ])
  )
}
q_value_methods <- q_value_methods[1]
report_metric(
  "Independent noise: mean proportion",
  run_fdr_study(1:30, rnorm)["mean", 1],
  0.08,
  0.12
)

for (p in c(5000, 1e6)) {
  z <- simulate_scores(1, p = p)$z
  times <- time_functions(
    rkhs = \() correlated_shrink(z, 1),
    ashr = \() fit_ashr(z),
    rounds = if (p > 5000) 1 else 5
  )
  report_speedup(paste("`correlated_shrink`, rows:", p), times, 4)
}
se <- exp(rnorm(5000, 0, 0.4))
estimate <- se * simulate_scores(1)$z
times <- time_functions(rkhs = \() correlated_shrink(estimate, se), ashr = \() {
  fit_ashr(estimate, se)
})
report_speedup("The same, 5,000 rows with unequal errors", times, 4)
bytes <- measure_peak_bytes(
  z <- rnorm(1e6, 0, rep(c(4, 1.1), c(1e5, 9e5))),
  correlated_shrink(z, 1)
)
report_metric("Peak GB at 1e6 rows", bytes / 1e9, at_most = 1)

# ECOS has no semidefinite cone, so it gets the easier constraint of a grid. Its variables are w,
# bounds on the penalised |w|, and a lower bound on each log density, which lies in an exponential
# cone.
solve_ecos_weights <- function(z, order = 10) {
  n <- length(z)
  basis <- function(x) outer(x, seq_len(order), hermite_poly, "normalized")
  even <- diag(order)[seq(2, order, by = 2), ]
  grid <- basis(seq(-10, 10, by = 0.05))
  row_norms <- sqrt(1 + rowSums(grid^2))
  zeros <- function(rows, columns) Matrix::Matrix(0, rows, columns, sparse = TRUE)
  bounds <- nrow(even)
  linear <- rbind(
    cbind(even, -diag(bounds)),
    cbind(-even, -diag(bounds)),
    cbind(-grid / row_norms, matrix(0, nrow(grid), bounds))
  )
  cones <- rbind(
    cbind(zeros(n, order + bounds), -Matrix::Diagonal(n)),
    cbind(-basis(z), zeros(n, bounds + n)),
    zeros(n, order + bounds + n)
  )
  ECOSolveR::ECOS_csolve(
    c(numeric(order), 10 * 2^seq_len(bounds), rep(-1, n)) / n, # ECOS fails on the unscaled sum
    rbind(cbind(linear, zeros(nrow(linear), n)), cones[order(rep(seq_len(n), 3)), ]),
    c(numeric(2 * bounds), 1 / row_norms, rep(c(0, 1, 1), n)),
    list(l = nrow(linear), q = NULL, e = n)
  )$x[seq_len(order)]
}
data(hivdata, package = "locfdr")
report_speedup(
  "`correlated_null`, 7,680 scores",
  time_functions(
    rkhs = \() correlated_null(hivdata),
    ECOS = \() solve_ecos_weights(hivdata),
    rounds = 3
  ),
  20,
  sprintf(
    "weights differ by %.0e",
    max(abs(solve_ecos_weights(hivdata) - coef(correlated_null(hivdata))))
  )
)
