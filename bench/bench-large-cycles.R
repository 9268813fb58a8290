# Needs celerite2, in the Python that RKHS_PYTHON names:
#   micromamba create -p DIR -c conda-forge celerite2
source("bench/harness.R")

simulate_ar1 <- function(n, hours) {
  autocorrelation <- exp(-1 / hours)
  c(stats::filter(
    rnorm(n, 0, sqrt(1 - autocorrelation^2)),
    autocorrelation,
    "recursive",
    init = rnorm(1)
  ))
}
# Daily and weekly cycles whose harmonics have these sds, short-term variation, and noise.
simulate_hourly_series <- function(n, sds) {
  set.seed(n)
  simulate_cycle <- function(period, hours) {
    angles <- outer(2 * pi * seq_len(n) / period, seq_along(sds))
    simulate_amplitudes <- \() replicate(length(sds), simulate_ar1(n, hours))
    drop((simulate_amplitudes() * cos(angles) + simulate_amplitudes() * sin(angles)) %*% sds)
  }
  short_range <- c(stats::filter(simulate_ar1(n, 4), 0.75, "recursive")) / 6
  simulate_cycle(24, 500) + 0.7 * simulate_cycle(168, 3000) + short_range + rnorm(n, 0, 0.2)
}

# Times a celerite2 model with `states` states: two for the short-range term, two for each sinusoid,
# and one for each level.
time_celerite <- function(n, states, levels) {
  arguments <- c("bench/celerite.py", n, (states - 2 - levels) %/% 2, levels)
  output <- suppressWarnings(system2(Sys.getenv("RKHS_PYTHON", "python3"), arguments, TRUE, FALSE))
  as.double(output)
}

amplitude_kernel <- kernel_matern(nu = 1 / 2)
short_range <- kernel_matern(nu = 3 / 2)
cases <- list(
  `Two drifting waves` = list(
    kernel = kernel_cosine(12 / pi) *
      amplitude_kernel +
      kernel_cosine(84 / pi) * amplitude_kernel +
      short_range,
    sds = 1,
    levels = 0
  ),
  `Two drifting periodic kernels` = list(
    kernel = kernel_periodic(24) *
      amplitude_kernel +
      kernel_periodic(168) * amplitude_kernel +
      short_range,
    sds = c(1, 0.5, 0.2),
    levels = 2
  )
)
for (name in names(cases)) {
  case <- cases[[name]]
  seconds <- vapply(c(1e5, 1e6), FUN.VALUE = 0, function(n) {
    y <- simulate_hourly_series(n, case$sds)
    seconds <- system.time(fit <- gp_fit(seq_len(n), y, case$kernel))[["elapsed"]]
    states <- rkhs:::get_predictor(fit)$posterior$solution$state$states
    peer_seconds <- time_celerite(n, states, case$levels)
    if (length(peer_seconds) == 0) {
      cat("| celerite2 is not installed | | | | |\n")
    } else {
      report_metric(
        paste0(name, ", full fit in celerite2's likelihoods, n = ", n),
        seconds / peer_seconds,
        at_most = 100,
        detail = sprintf(
          "%s, %s; %d states; noise sd %.3f for 0.2",
          format_time(seconds),
          format_time(peer_seconds),
          states,
          sigma(fit)
        )
      )
    }
    seconds
  })
  report_metric("The same, time at 1e6 over 1e5", seconds[2] / seconds[1], at_most = 13)
}

peer_seconds <- time_celerite(1e5, 2, 0)
values <- simulate_hourly_series(1e5, 1)
times <- list(`on a grid` = seq_len(1e5) + 0, `at random` = sort(runif(1e5, 0, 1e5)))
for (name in names(times)[length(peer_seconds) > 0]) {
  kernel <- kernel_matern(5, 3 / 2)
  seconds <- time_functions(\() {
    gp_fit(times[[name]], values, kernel, noise_var = 0.04, variance = 0.09)
  })
  report_metric(
    paste("A fit at fixed parameters in celerite2's likelihoods, 1e5 times", name),
    seconds / peer_seconds,
    detail = toString(format_time(c(seconds, peer_seconds)))
  )
}
