compute_gaussian_moments <- function(count) cumprod(c(1, 2 * seq_len(count - 1) - 1))

compute_exact_determinant <- function(moments, rows) {
  a <- lapply(rows, \(i) moments[i + rows + 1])
  result <- gmp::as.bigq(1)
  for (k in seq_along(a)) {
    result <- result * a[[k]][k]
    for (i in seq_along(a)[-seq_len(k)]) {
      a[[i]] <- a[[i]] - a[[i]][k] / a[[k]][k] * a[[k]]
    }
  }
  result
}

test_that("ratios match the reference table", {
  reference <- read_reference("hankel_ratio")
  for (case in split(reference, reference[c("kernel", "degree")], drop = TRUE)) {
    kernel <- eval(str2lang(case$kernel[1]))
    expect_relative(hankel_ratio(kernel, case$n, case$degree[1]), case$ratio, 1e-13)
    expect_within(hankel_ratio(kernel, case$n, case$degree[1], log = TRUE), log(case$ratio), 1e-13)
  }
})

test_that("the general algorithm agrees with the published closed forms", {
  n <- c(1, 7, 60, 150)
  compute_by_recurrence <- function(kernel, ...) hankel_ratio(kernel * kernel_constant(), n, ...)
  wallis <- cumprod(2 * (1:150) / (2 * (1:150) + 1))[n]
  expect_relative(compute_by_recurrence(kernel_gaussian(3)), wallis, 1e-14)
  expect_relative(compute_by_recurrence(kernel_beta(0, 0.1)), wallis^2, 1e-14)
  expect_relative(compute_by_recurrence(kernel_beta(-0.5, 1)), 1 / (2 * n + 1), 1e-15)
  a <- 1.3
  expected <- sqrt(pi) /
    (2^(2 * a + 1) * beta(a + 1, a + 1)) *
    wallis *
    gamma(n + 1 + a) /
    gamma(n + 1.5 + a)
  expect_relative(compute_by_recurrence(kernel_beta(a, 1)), expected, 1e-12)
  expect_relative(
    hankel_ratio(kernel_beta(a), n, 3),
    compute_by_recurrence(kernel_beta(a, 1), 3),
    1e-13
  )
  expect_relative(hankel_ratio(kernel_gaussian(), 1e9), sqrt(pi / 1e9) / 2 * (1 - 3 / 8e9), 1e-14)
})

test_that("determinants and weights agree with exact rationals, for random measures", {
  skip_if_not_installed("gmp")
  skip_if_not_installed("Rmpfr")
  withr::local_seed(2)
  for (trial in 1:4) {
    t <- gmp::as.bigq(sample(40, 9), 7)
    mass <- gmp::as.bigq(sample(9), 11)
    moments <- do.call(c, lapply(0:20, \(j) sum(mass * t^(2 * j))))
    h <- compute_exact_determinant(moments, 0:6)
    g <- compute_exact_determinant(moments, 1:6)
    expect_relative(unlist(hankel_det(moments, 6, log = FALSE)), as.double(c(h, g)), 1e-15)
    expect_relative(hankel_ratio(moments, 6), as.double(h / g / moments[1]), 1e-15)
    weights <- solve(gmp::matrix.bigq(moments[c(outer(0:3, 0:3, "+")) + 1], 4, 4))[, 1]
    expect_relative(blue_weights(moments, 3), as.double(weights / weights[1]), 1e-15)
    expect_identical(hankel_ratio(moments, 9:10), c(0, 0))
  }
})

test_that("moments are the kernel's derivatives at zero", {
  kernels <- list(
    kernel_gaussian(0.7),
    kernel_cauchy(2),
    kernel_matern(1.2, 4.5),
    kernel_matern(1, 6.1),
    kernel_beta(0.3, 0.5),
    kernel_cosine(3),
    kernel_periodic(2, 0.8),
    2 * kernel_cauchy(1) * kernel_periodic(3, 1) + kernel_constant()
  )
  for (kernel in kernels) {
    derivatives <- vapply(0:4, \(j) drop(kernel_matrix(kernel, 0, 0, j, j)), 0)
    expect_relative(spectral_moments(kernel, 0:4), derivatives, 1e-13)
  }
  expect_relative(
    spectral_moments(kernel_cauchy(2), 5000, log = TRUE),
    lfactorial(1e4) - 1e4 * log(2),
    1e-15
  )
  expect_equal(spectral_moments(kernel_gaussian(c(1, 2)), 1, input = 2), 1 / 4)
})

test_that("with finite support the ratio reaches the mass at zero", {
  cosine <- kernel_cosine(1)
  expect_identical(hankel_ratio(cosine, 0:3), c(1, 0, 0, 0))
  expect_equal(hankel_ratio(cosine * cosine, c(1, 2, 50)), rep(0.5, 3))
  expect_equal(hankel_ratio(cosine * kernel_cosine(1 / 2) * kernel_cosine(1 / 3), 10), 0.25)
  expect_identical(hankel_ratio(cosine * cosine, 1:2, degree = 1), c(0, 0))
  expect_identical(hankel_ratio(kernel_constant(), 0:2), c(1, 1, 1))
  expect_equal(
    as.matrix(hankel_det(cosine, 0:2, log = FALSE)),
    cbind(H = c(1, 0, 0), G = c(1, 1, 0)),
    ignore_attr = TRUE
  )
  expect_equal(blue_weights(kernel_cosine(2), 2), c(1, -4, 0))
  expect_equal(hankel_ratio(kernel_periodic(1, 1), 40), besselI(1, 0, TRUE))
})

test_that("rounded moments give accurate ratios up to largest_n, and an error beyond it", {
  expected <- hankel_ratio(kernel_gaussian(1), 1:30)
  moments <- compute_gaussian_moments(61) / 0.7^(0:60)
  error <- expect_rkhs_error(hankel_ratio(moments, 20), "only up to n = ")
  expect_gte(error$largest_n, 6)
  expect_relative(hankel_ratio(moments, 1:error$largest_n), expected[1:error$largest_n], 1e-8)
  expect_rkhs_error(hankel_ratio(moments, error$largest_n + 1), "only up to")
  expect_rkhs_error(hankel_ratio(c(1, 1, 1), 1), "only up to n = 0")
  skip_if_not_installed("Rmpfr")
  compute_moment <- \(j) gamma(j + 0.5) / gamma(0 * j + 0.5)
  expect_relative(hankel_ratio(compute_moment, 1:30), expected, 1e-15)
  expect_relative(hankel_ratio(kernel_custom(\(x, y) 1, compute_moment), 30), expected[30], 1e-15)
  expect_relative(hankel_ratio(compute_moment(Rmpfr::mpfr(0:60, 200)), 1:30), expected, 1e-14)
  expect_rkhs_error(hankel_ratio(compute_moment(Rmpfr::mpfr(0:60, 80)), 30), "only up to")
  expect_rkhs_error(hankel_ratio(\(j) compute_moment(as.double(j)), 100), "only up to")
  expect_relative(hankel_ratio(\(j) if (j == 0) 1 else compute_moment(j), 3), expected[3], 1e-8)
  expect_within(hankel_ratio(\(j) exp(j^2 / 2), 40), 0.504, 5e-4)
})

test_that("recurrence coefficients and canonical moments have their known values", {
  expect_equal(moment_recurrence(kernel_gaussian(2), 50)$beta, (1:50) / 4)
  j <- 1:20
  canonical <- c(rbind((j - 0.5) / (2 * j - 0.5 + 2.5), j / (2 * j + 0.5 + 2.5)))
  expect_equal(moment_recurrence(kernel_beta(2.5, 3), 40)$canonical, canonical)
  expect_identical(moment_recurrence(kernel_cosine(1), 2)$canonical, c(1, NA))
  expect_identical(moment_recurrence(c(1, 1, 3), 2)$canonical, c(NA_real_, NA))
  expect_equal(
    unname(blue_weights(kernel_gaussian(1), 1:2)),
    rbind(c(1, -1 / 3, 0), c(1, -2 / 3, 1 / 15))
  )
})

test_that("errors name invalid and missing moments", {
  expect_rkhs_error(hankel_ratio(c(1, 1, 0.5), 1), "first fail at order 4")
  expect_rkhs_error(hankel_ratio(c(1, 1, 3, 2, 100), 1), "first fail at order 6")
  expect_rkhs_error(hankel_ratio(c(-1, 1, 3, 15), 1, degree = 1), "order 0")
  expect_rkhs_error(carleman_sum(c(1, -1), 1), "order 2")
  expect_rkhs_error(hankel_ratio(c(1, 1, 3), 2), "up to c_8, but `x` ends at c_4")
  expect_rkhs_error(hankel_ratio(c(1, NA, 3), 1), "element 2 is NA")
  expect_equal(hankel_ratio(kernel_matern(1), 1), 1 - (5 / 3)^2 / 25)
  expect_rkhs_error(hankel_ratio(kernel_matern(1), 2), "exist only up to c_4")
  expect_rkhs_error(spectral_moments(kernel_matern(1, 2), 2), "exist only up to c_2")
  expect_rkhs_error(spectral_moments(kernel_gaussian(), 2), "`lengthscale` is NULL")
  expect_rkhs_error(hankel_ratio(kernel_gaussian(1:2), 2), "`input`")
  expect_rkhs_error(hankel_ratio(kernel_sobolev(), 2), "not stationary")
  expect_rkhs_error(hankel_ratio(kernel_constant(), 2, 1), "`degree` must be 0")
  expect_rkhs_error(hankel_ratio(kernel_cauchy(1), 1e6), "`n`.*at most 2,000")
  expect_rkhs_error(hankel_ratio("gauss", 1), "`x` must be a kernel")
  skip_if_not_installed("gmp")
  expect_rkhs_error(hankel_ratio(gmp::as.bigz(c(1, 1, 1, 2, 9)), 1), "first fail at order 6")
})

test_that("the weights for a degree solve the shifted Hankel system", {
  for (degree in 1:2) {
    hankel <- matrix(compute_gaussian_moments(12)[outer(0:3, 0:3, "+") + degree + 1], 4)
    solution <- solve(hankel, c(1, 0, 0, 0))
    expect_relative(
      blue_weights(kernel_gaussian(1), 3, degree = degree),
      solution / solution[1],
      1e-10
    )
  }
})

test_that("the smallest Hankel eigenvalue is accurate, even beyond double precision", {
  for (kernel in list(3 * kernel_gaussian(1), kernel_cauchy(5), kernel_beta(0, 1))) {
    moments <- spectral_moments(kernel, 0:8) / spectral_moments(kernel, 0)
    compute_inverse_norm <- \(n) {
      norm(chol2inv(chol(matrix(moments[outer(0:n, 0:n, "+") + 1], n + 1))), "2")
    }
    table <- moment_problem(kernel, 60)$table
    expect_relative(table$eigenvalue[1:4], 1 / sapply(1:4, compute_inverse_norm), 1e-8)
    expect_true(all(table$eigenvalue <= table$ratio & diff(c(1, table$eigenvalue)) < 0))
  }
  # The moments 1/(j + 1) give the Hilbert matrix, whose inverse has integer entries.
  i <- row(diag(41))
  j <- t(i)
  inverse <- (i + j - 1) *
    choose(40 + i, 41 - j) *
    choose(40 + j, 41 - i) *
    choose(i + j - 2, i - 1)^2
  skip_if_not_installed("Rmpfr")
  hilbert <- moment_problem(\(j) 1 / (j + 1), 40)
  expect_relative(hilbert$table$eigenvalue[40], 1 / norm(inverse, "2"), 1e-11)
  expect_output(print(hilbert), "smallest eigenvalue")
  expect_identical(moment_problem(kernel_cosine(1), 2)$table$eigenvalue, c(0, 0))
})

test_that("a list of mixed numeric types is combined exactly or raises an error", {
  skip_if_not_installed("gmp")
  skip_if_not_installed("Rmpfr")
  expect_equal(hankel_ratio(list(1, gmp::as.bigz(1), 3), 1), 2 / 3)
  expect_equal(
    hankel_ratio(list(gmp::as.bigz(1), gmp::as.bigq(1, 3), gmp::as.bigq(1, 5)), 1),
    4 / 9
  )
  expect_equal(hankel_ratio(list(1, 0.5, Rmpfr::mpfr(0.75, 100)), 1), 2 / 3)
  expect_rkhs_error(hankel_ratio(list(gmp::as.bigz(1), 1.5, 6.75), 1), "mixes exact.*element 2")
})

test_that("`input` is rejected for a moment sequence, which has no marginals", {
  expect_rkhs_error(hankel_ratio(c(1, 1, 3), 1, input = 2), "`input` .* must be NULL")
})
