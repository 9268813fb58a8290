source("bench/harness.R")
source("bench/problems.R")

# Compares 10 initial runs plus four batches of 10 with a Latin hypercube of 50 runs.
simulators <- c(
  problems[c("Franke", "Friedman", "borehole", "wing weight")],
  list(
    Branin = list(d = 2, f = \(x) apply(x, 1, evaluate_branin)),
    Hartmann = list(d = 6, f = \(x) apply(x, 1, evaluate_hartmann))
  )
)
ratios <- vapply(names(simulators), FUN.VALUE = 0, function(name) {
  f <- simulators[[name]]$f
  d <- simulators[[name]]$d
  fit_emulator <- \(x) suppressWarnings(gp_fit(x, f(x)))
  errors <- sapply(1:20, function(seed) {
    set.seed(seed)
    x <- sample_latin_hypercube(10, d)
    for (batch in 1:4) {
      x <- rbind(x, unname(as.matrix(gp_suggest(fit_emulator(x), 10, "variance", 0, 1))))
    }
    new <- sample_unit_cube(2000, d)
    vapply(
      list(x, sample_latin_hypercube(50, d)),
      \(x) compute_rmse(predict(fit_emulator(x), new), f(new)),
      0
    )
  })
  ratio <- mean(errors[1, ]) / mean(errors[2, ])
  report_metric(paste0(name, ", RMSE over the hypercube's"), ratio)
  ratio
})
report_metric("The same, on average", mean(ratios), at_most = 1)

variance_components <- c((1 + pi^4 / 50)^2 / 2, 49 / 8, 8 * pi^8 / 22500)
truth <- c(
  variance_components[1:2],
  0,
  variance_components[1] + variance_components[3],
  variance_components[2:3]
) /
  sum(variance_components)
results <- sapply(1:20, function(seed) {
  set.seed(seed)
  scale_to_domain <- \(u) data.frame(2 * pi * u - pi)
  x <- scale_to_domain(sample_latin_hypercube(100, 3))
  y <- with(x, sin(X1) + 7 * sin(X2)^2 + 0.1 * X3^4 * sin(X1))
  rkhs_indices <- peer_indices <- NULL
  times <- time_functions(
    rkhs = \() rkhs_indices <<- gp_sobol(gp_fit(x, y), -pi, pi),
    # One call gives the first-order indices only.
    sobolGP = function() {
      model <- DiceKriging::km(~1, x, y, control = list(trace = FALSE))
      peer_indices <<- sensitivity::sobolGP(
        model,
        "UK",
        "sobol2002",
        scale_to_domain(sample_unit_cube(1000, 3)),
        scale_to_domain(sample_unit_cube(1000, 3)),
        nsim = 100,
        nboot = 1
      )$S$mean
    },
    rounds = 1
  )
  is_covered <- c(rkhs_indices$first_lwr, rkhs_indices$total_lwr) <= truth &
    truth <= c(rkhs_indices$first_upr, rkhs_indices$total_upr)
  c(
    times,
    rkhs_error = max(abs(rkhs_indices$first - truth[1:3])),
    peer_error = max(abs(peer_indices - truth[1:3])),
    cover = mean(is_covered)
  )
})
means <- rowMeans(results)
report_speedup("Ishigami's indices, with the fit", means[1:2], 20)
report_metric(
  "Largest error over sobolGP's",
  means[3] / means[4],
  at_most = 0.5,
  detail = toString(signif(means[3:4], 2))
)
report_metric("Coverage of 95% intervals", means[5], at_least = 0.85)
