# Standard test functions on the unit cube, each with its number of inputs and its noise sd.
scale_to_box <- function(x, lower, upper) as.data.frame(unname(t(lower + (upper - lower) * t(x))))

problems <- list(
  `Gramacy-Lee` = list(d = 1, noise = 0.1, f = function(x) {
    x <- 0.5 + 2 * x[, 1]
    sin(10 * pi * x) / (2 * x) + (x - 1)^4
  }),
  Franke = list(d = 2, noise = 0, f = function(x) {
    a <- 9 * x[, 1]
    b <- 9 * x[, 2]
    0.75 *
      exp(-((a - 2)^2 + (b - 2)^2) / 4) +
      0.75 * exp(-(a + 1)^2 / 49 - (b + 1) / 10) +
      0.5 * exp(-((a - 7)^2 + (b - 3)^2) / 4) -
      0.2 * exp(-(a - 4)^2 - (b - 7)^2)
  }),
  Friedman = list(d = 5, noise = 1, f = function(x) {
    10 * sin(pi * x[, 1] * x[, 2]) + 20 * (x[, 3] - 0.5)^2 + 10 * x[, 4] + 5 * x[, 5]
  }),
  borehole = list(d = 8, noise = 0, f = function(x) {
    v <- scale_to_box(
      x,
      c(0.05, 100, 63070, 990, 63.1, 700, 1120, 9855),
      c(0.15, 5e4, 115600, 1110, 116, 820, 1680, 12045)
    )
    log_radius_ratio <- log(v$V2 / v$V1)
    2 *
      pi *
      v$V3 *
      (v$V4 - v$V6) /
      (log_radius_ratio * (1 + 2 * v$V7 * v$V3 / (log_radius_ratio * v$V1^2 * v$V8) + v$V3 / v$V5))
  }),
  `wing weight` = list(d = 10, noise = 2, f = function(x) {
    v <- scale_to_box(
      x,
      c(150, 220, 6, -10, 16, 0.5, 0.08, 2.5, 1700, 0.025),
      c(200, 300, 10, 10, 45, 1, 0.18, 6, 2500, 0.08)
    )
    sweep <- cos(v$V4 * pi / 180)
    0.036 *
      v$V1^0.758 *
      v$V2^0.0035 *
      (v$V3 / sweep^2)^0.6 *
      v$V5^0.006 *
      v$V6^0.04 *
      (100 * v$V7 / sweep)^-0.3 *
      (v$V8 * v$V9)^0.49 +
      v$V1 * v$V10
  }),
  Welch = list(d = 20, noise = 0, f = function(x) {
    x <- x - 0.5
    linear <- c(0, 5, 8, 0, 100, -3, 3, 0, -9, -1, -7, 0, 0, -4, 6, 0, -1, -3, -500, 0) / 100
    5 *
      x[, 12] /
      (1 + x[, 1]) +
      5 * (x[, 4] - x[, 20])^2 +
      40 * x[, 19]^3 +
      0.25 * x[, 13]^2 +
      drop(x %*% linear)
  })
)

sample_unit_cube <- function(n, d) matrix(runif(n * d), n)

# Low-signal, factorial and clustered designs, on which estimation is prone to local optima.
problems <- c(
  problems,
  list(
    noisy = list(d = 2, noise = 2, f = \(x) sin(6 * x[, 1]) + cos(5 * x[, 2])),
    factorial = c(problems$Friedman, design = function(n, d) {
      vapply(c(11, 5, 4, 3, 1), \(steps) sample(0:steps, n, TRUE) / steps, numeric(n))
    }),
    clustered = list(
      d = 3,
      noise = 0.2,
      f = \(x) sin(6 * x[, 1]) * cos(4 * x[, 2]) + x[, 3]^2,
      design = \(n, d) sin(97 * outer(sample(25, n, TRUE), 1:d)^2)^2 + rnorm(n * d, 0, 0.03)
    )
  )
)

# A design with its responses, and 2,000 test points of the same kind with their true values.
simulate_problem <- function(problem, n, seed = n) {
  set.seed(seed)
  design <- function(n) {
    x <- (if (is.null(problem$design)) sample_unit_cube else problem$design)(n, problem$d)
    `colnames<-`(x, paste0("x", seq_len(problem$d)))
  }
  x <- design(n)
  new <- design(2000)
  list(x = x, y = problem$f(x) + rnorm(n, 0, problem$noise), new = new, truth = problem$f(new))
}

# Real tables from R's packages, with the response last.
load_real_datasets <- function() {
  argo <- get(utils::data("argo2016", package = "GpGp", envir = environment()))
  list(
    Boston = MASS::Boston,
    quakes = datasets::quakes[c("lat", "long", "mag", "stations", "depth")],
    volcano = cbind(expand.grid(row = 1:87, column = 1:61), height = c(datasets::volcano)),
    Argo = argo[c("lon", "lat", "day", "temp100")]
  )
}

# `n` rows of a table to fit, and up to 2,000 others to test on.
sample_train_test_split <- function(table, n, seed = n) {
  set.seed(seed)
  rows <- as.matrix(table[sample(nrow(table), min(nrow(table), n + 2000)), ])
  response_column <- ncol(rows)
  train_index <- seq_len(n)
  list(
    x = rows[train_index, -response_column],
    y = rows[train_index, response_column],
    new = rows[-train_index, -response_column],
    truth = rows[-train_index, response_column]
  )
}

compute_rmse <- function(predicted, truth) sqrt(mean((predicted - truth)^2))

# A Matern 3/2 field with length-scale 0.1, from 500 random Fourier features.
new_random_field <- function() {
  frequencies <- matrix(rnorm(1000), 2) / rep(sqrt(rchisq(500, 3) / 3), each = 2) / 0.1
  phases <- runif(500, 0, 2 * pi)
  \(x) Reduce(\(sum, k) sum + cos(drop(x %*% frequencies[, k]) + phases[k]), 1:500, 0) / sqrt(250)
}

# Objectives on the unit cube, shifted to have minimum 0.
evaluate_branin <- function(u) {
  x <- c(15 * u[1] - 5, 15 * u[2])
  (x[2] - 5.1 / (4 * pi^2) * x[1]^2 + 5 / pi * x[1] - 6)^2 +
    10 * (1 - 1 / (8 * pi)) * (cos(x[1]) + 1)
}

evaluate_hartmann <- local({
  exponent_weights <- rbind(
    c(10, 3, 17, 3.5, 1.7, 8),
    c(0.05, 10, 17, 0.1, 8, 14),
    c(3, 3.5, 1.7, 10, 17, 8),
    c(17, 8, 0.05, 10, 0.1, 14)
  )
  centres <- 1e-4 *
    rbind(
      c(1312, 1696, 5569, 124, 8283, 5886),
      c(2329, 4135, 8307, 3736, 1004, 9991),
      c(2348, 1451, 3522, 2883, 3047, 6650),
      c(4047, 8828, 8732, 5743, 1091, 381)
    )
  \(u) {
    3.32237 -
      sum(c(1, 1.2, 3, 3.2) * exp(-rowSums(exponent_weights * (centres - rep(u[1:6], each = 4))^2)))
  }
})

sample_latin_hypercube <- function(n, d) replicate(d, (sample(n) - runif(n)) / n)
