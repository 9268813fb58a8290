# h_0(x), ..., h_order(x) in 200 bits, where nothing overflows.
evaluate_hermite_mpfr <- function(x, order) {
  x <- Rmpfr::mpfr(x, 200)
  h <- list(x^0, x)
  for (k in seq_len(order)) {
    h[[k + 2]] <- (x * h[[k + 1]] - sqrt(k * x^0) * h[[k]]) / sqrt(k + x^0)
  }
  h[seq_len(order + 1)]
}

test_that("the series matches the reference table on every instruction set", {
  reference <- read_reference("hermite_delta")
  map_instruction_sets(function() {
    expect_within(
      hermite_delta(reference$x, reference$z, reference$order),
      reference$density,
      1e-12,
      reference$scale_density
    )
    expect_within(
      hermite_delta_cdf(reference$x, reference$z, reference$order),
      reference$cdf,
      1e-12,
      reference$scale_cdf
    )
    evaluate_elementwise <- function(f) mapply(f, reference$x, reference$z, reference$order)
    expect_within(
      evaluate_elementwise(hermite_delta),
      reference$density,
      1e-12,
      reference$scale_density
    )
    expect_within(
      evaluate_elementwise(hermite_delta_cdf),
      reference$cdf,
      1e-12,
      reference$scale_cdf
    )
  })
})

test_that("low orders are the textbook polynomials, exactly", {
  x <- -5:5
  expect_identical(hermite_poly(x, 5), x^5 - 10 * x^3 + 15 * x)
  expect_identical(hermite_poly(2, c(4, 0, 3, 1)), c(-5, 1, 2, 2))
  expect_equal(hermite_poly(x, 3, "normalized"), (x^3 - 3 * x) / sqrt(6))
  expect_equal(hermite_poly(x, 2, "function"), (x^2 - 1) * sqrt(dnorm(x) / 2))
  expect_equal(gaussian_derivative(x, 3), (3 * x - x^3) * dnorm(x))
  expect_equal(gaussian_derivative(x, 2), (x^2 - 1) * dnorm(x))
})

test_that("order zero is the normal distribution to a few ulps", {
  x <- seq(-37, 8, by = 0.0137)
  map_instruction_sets(function() {
    expect_relative(hermite_delta(x, 1, 0), dnorm(x), 3e-15)
    expect_relative(hermite_delta_cdf(x, 1, 0), pnorm(x), 2e-15)
  })
})

test_that("intermediate values neither overflow nor underflow", {
  skip_if_not_installed("Rmpfr")
  x <- c(45, -52, 60)
  h <- evaluate_hermite_mpfr(x, 400)
  phi <- Rmpfr::dnorm(Rmpfr::mpfr(x, 200))
  derivative <- h[[301]] * phi * sqrt(Rmpfr::factorialMpfr(300, 200))
  squares <- Reduce(`+`, lapply(h, `^`, 2))
  map_instruction_sets(function() {
    expect_relative(hermite_poly(x, 400, "function"), as.double(h[[401]] * sqrt(phi)), 1e-13)
    expect_relative(gaussian_derivative(x, 300), as.double(derivative), 1e-13)
    expect_relative(hermite_delta(x, x, 400), as.double(squares * phi), 1e-13)
    expect_relative(
      hermite_delta(40, 1e308, 1),
      exp(log(40) + log(1e308) + dnorm(40, log = TRUE)),
      1e-12
    )
    expect_equal(hermite_delta(0, 1e308, 1), dnorm(0))
    expect_relative(hermite_poly(c(1e-300, 1e100), 3), c(-3e-300, 1e300), 1e-15)
    expect_identical(
      hermite_poly(c(-Inf, Inf, -Inf, Inf, -1e200), c(1, 2, 2, 0, 3)),
      c(-Inf, Inf, Inf, 1, -Inf)
    )
    expect_identical(hermite_delta_cdf(c(-Inf, -1e300, Inf), 3, 50), c(0, 0, 1))
    expect_identical(hermite_delta(c(-Inf, Inf), 3, 50), c(0, 0))
  })
})

test_that("order 100,000 matches the closed forms at zero", {
  # h_2m(0)^2 = choose(2m, m) / 4^m, and their sum to m is 2m + 1 times the last.
  last_term <- dbinom(5e4, 1e5, 0.5)
  expect_relative(hermite_poly(0, 1e5, "normalized"), sqrt(last_term), 1e-12)
  expect_relative(hermite_delta(0, 0, 1e5), dnorm(0) * (1e5 + 1) * last_term, 1e-12)
})

test_that("Abel's filter gives Mehler's normal, and Fejer's the mean of the partial sums", {
  x <- seq(-3, 5, by = 0.25)
  map_instruction_sets(function() {
    rho <- exp(-36 / 501)
    expect_within(hermite_delta(x, 2, 500, "abel"), dnorm(x, 2 * rho, sqrt(1 - rho^2)), 1e-13)
    expect_within(hermite_delta_cdf(x, 2, 500, "abel", 0.6), pnorm(x, 1.2, 0.8), 1e-14)
    expect_relative(hermite_delta(60, 60, 2e4, "abel", 0.96), dnorm(60, 57.6, 0.28), 1e-11)
    expect_equal(hermite_delta(x, 2, 300, "abel", 0), dnorm(x))
    for (f in c(hermite_delta, hermite_delta_cdf)) {
      expect_within(f(x, 1, 30, "fejer"), rowMeans(outer(x, 0:30, \(x, k) f(x, 1, k))), 1e-14)
    }
  })
})

test_that("the cdf is the integral of the density, for random arguments", {
  withr::local_seed(1)
  for (filter in c("none", "fejer", "abel")) {
    z <- rnorm(1)
    order <- sample(5:80, 1)
    limits <- sort(rnorm(2))
    area <- integrate(hermite_delta, limits[1], limits[2], z, order, filter, rel.tol = 1e-12)$value
    expect_within(diff(hermite_delta_cdf(limits, z, order, filter)), area, 1e-11)
  }
})

test_that("arguments recycle as in dnorm(), and results do not depend on the thread count", {
  x <- matrix(c(1, NA, 3, NaN), 2, dimnames = list(c("a", "b"), NULL))
  expect_identical(is.na(hermite_delta(x, 0, 3)), is.na(x))
  expect_identical(is.na(hermite_delta(1, c(0, NA, 0), c(2, 2, NA))), c(FALSE, TRUE, TRUE))
  expect_identical(hermite_poly(numeric(), 1:3), numeric())
  expect_identical(hermite_poly(1:2, c(1, 1, 2)), c(1, 2, 0))
  x <- seq(-9, 9, length.out = 1001)
  evaluate_with_threads <- \(n) {
    withr::with_options(list(rkhs.threads = n), hermite_delta(x, 1, 2000))
  }
  expect_identical(evaluate_with_threads(1), evaluate_with_threads(2))
})

test_that("errors name invalid arguments", {
  expect_rkhs_error(hermite_poly("a", 1), "`x` must be numeric")
  expect_rkhs_error(hermite_poly(1, c(1, -1)), "`order`.*element 2 is -1")
  expect_rkhs_error(hermite_poly(1, 1.5), "`order` must be a whole number")
  expect_rkhs_error(hermite_poly(1, 1e9), "at most 10,000,000")
  expect_rkhs_error(hermite_poly(1, 1, "physicists"), "`type` must be one of")
  expect_rkhs_error(hermite_delta(1, Inf, 1), "`z` must be a finite number")
  expect_rkhs_error(hermite_delta(1, 0, 1, rho = 0.5), "`rho` needs")
  expect_rkhs_error(hermite_delta(1, 0, 1, "abel", 2), "`rho`")
  expect_rkhs_error(plot_hermite_delta(1:2), "`z` must be a single number")
  withr::local_options(rkhs.threads = 0)
  expect_rkhs_error(hermite_poly(1, 1), "rkhs.threads")
})

test_that("the plot draws the series", {
  expect_plot_output(curves <- plot_hermite_delta(1, c(5, 20), "fejer"))
  expect_equal(curves$cdf, hermite_delta_cdf(curves$x, 1, curves$order, "fejer"))
})
