test_that("the Fourier transform of the spectral density is the kernel", {
  kernels <- list(
    kernel_gaussian(0.5),
    kernel_cauchy(2),
    kernel_matern(1.5, 3.5),
    kernel_beta(1.5, 0.5),
    2 * kernel_gaussian(1) * kernel_periodic(3, 2) + kernel_cauchy(1) * kernel_cosine(0.7)
  )
  for (kernel in kernels) {
    transform <- integrate(
      \(t) 2 * cos(0.8 * t) * spectral_density(kernel, t),
      0,
      200,
      subdivisions = 1000,
      rel.tol = 1e-9
    )
    expect_within(transform$value, kernel_matrix(kernel, 0.8, 0), 1e-7)
  }
  t <- c(0, 0.4, 1.5, 9)
  expect_relative(
    spectral_density(kernel_gaussian(1) * kernel_gaussian(100), t),
    dnorm(t, 0, sqrt(1.0001)),
    1e-8
  )
  expect_within(
    spectral_density(kernel_beta(0, 1) * kernel_beta(0, 1), t),
    pmax(2 - t, 0) / 4,
    1e-9
  )
  expect_identical(spectral_density(kernel_cosine(1), c(1, NA)), c(0, NA))
})

test_that("Carleman's sums follow their closed forms", {
  expect_equal(carleman_sum(kernel_cosine(3), c(0, 7)), c(0, 21))
  expect_equal(carleman_sum(c(1, 4, 81), 1:2), c(1 / 2, 1 / 2 + 1 / 3))
  expect_relative(carleman_sum(kernel_gaussian(1), 2e4), sqrt(2 * exp(1) * 2e4), 0.01)
})

test_that("the moment problem separates proof from evidence", {
  kernel_problem <- moment_problem(kernel_constant() + 3 * kernel_cauchy(1))
  expect_true(kernel_problem$determinate)
  expect_equal(kernel_problem$mass_at_zero, 0.25)
  expect_output(print(kernel_problem), "Proved:\n  The problem is determinate")
  expect_equal(moment_problem(kernel_gaussian(1))$suggested$ratio_exponent, -0.5, tolerance = 0.02)
  expect_match(moment_problem(kernel_beta(0, 1), 5)$rate, "0.785398 / n")
  expect_identical(moment_problem(kernel_cosine(1) * kernel_cosine(1))$support_size, 3)
  expect_lt(nrow(moment_problem(factorial(2 * 0:60))$table), 30)
  expect_plot_output(plot(kernel_problem))
  skip_if_not_installed("Rmpfr")
  sequence_problem <- moment_problem(\(j) exp(j^2 / 2), 20)
  expect_identical(sequence_problem$determinate, NA)
  expect_false(sequence_problem$suggested$determinate)
  expect_output(print(sequence_problem), "Proved:\n  Nothing")
})

test_that("membership of polynomials follows the theorems", {
  expect_membership <- function(kernel, constant, linear) {
    results <- lapply(0:1, contains_polynomial, kernel = kernel)
    expect_identical(vapply(results, c, NA), c(constant, linear), label = format(kernel))
    expect_match(attr(results[[1]], "reason"), "\\w+ .*\\.$")
  }
  custom <- kernel_custom(\(x, y) 1)
  expect_membership(kernel_gaussian(), FALSE, FALSE)
  expect_membership(kernel_matern(nu = Inf) + kernel_beta() + kernel_cosine(), FALSE, FALSE)
  expect_membership(kernel_cauchy() + kernel_constant(), TRUE, FALSE)
  expect_membership(kernel_periodic(), TRUE, FALSE)
  expect_membership(kernel_periodic() * kernel_gaussian(), FALSE, FALSE)
  expect_membership(kernel_cosine(1) * kernel_cosine(1), TRUE, FALSE)
  expect_membership(kernel_cosine(1) * kernel_cosine(2), FALSE, FALSE)
  expect_membership(kernel_cosine(1 / 6) * kernel_periodic(pi), TRUE, FALSE)
  expect_membership(kernel_cosine() * kernel_cosine(), NA, FALSE)
  expect_membership(kernel_matern() * kernel_gaussian(), TRUE, TRUE)
  expect_membership(kernel_sobolev(2), TRUE, TRUE)
  expect_membership(kernel_gaussian(dims = 1) + kernel_matern(dims = 2), TRUE, TRUE)
  expect_membership(kernel_gaussian(dims = 1) * kernel_matern(dims = 2), FALSE, FALSE)
  expect_membership(kernel_gaussian(dims = "a") + kernel_cauchy(dims = "b"), FALSE, FALSE)
  expect_membership(custom, NA, NA)
  expect_membership(custom + kernel_constant(), TRUE, NA)
})

test_that("norms and verdicts match the reference table", {
  skip_if_not_installed("Rmpfr")
  reference <- read_reference("rkhs_norm")
  for (case in split(reference, reference[c("kernel", "f")], drop = TRUE)) {
    f <- function(x) eval(str2lang(case$f[1]))
    result <- rkhs_norm(f, eval(str2lang(case$kernel[1])))
    table <- as.data.frame(result)
    expect_relative(table$norm2, case$norm2, 1e-10)
    expect_equal(
      table[3:4],
      data.frame(blue_variance = 1 / case$norm2, variance_mle = case$norm2 / case$n)
    )
    expected_verdict <- if (startsWith(case$f[1], "exp")) "member" else "not a member"
    expect_true(
      result$verdict %in% c(expected_verdict, if (grepl("cauchy", case$kernel[1])) "undecided")
    )
  }
  expect_output(print(result), "Evidence up to n = 80, not a proof")
  expect_plot_output(plot(result))
})

test_that("every family in MPFR agrees with dense linear algebra in double precision", {
  skip_if_not_installed("Rmpfr")
  x <- (0:5) / 5 * 3
  kernels <- list(
    kernel_matern(0.9, 1.5),
    kernel_matern(0.8, 0.7),
    kernel_matern(1, 2),
    kernel_matern(0.5, 40),
    kernel_matern(0.4, 1e5),
    kernel_matern(0.01, 3.3),
    kernel_beta(0.4, 0.1),
    kernel_periodic(3.7, 0.8),
    kernel_sobolev(2, c(0, 3)),
    kernel_cauchy(1) * kernel_cosine(1) + 2 * kernel_constant()
  )
  for (kernel in kernels) {
    expected <- sum(sin(x) * solve(kernel_matrix(kernel, x), sin(x)))
    expect_relative(rkhs_norm(sin, kernel, c(0, 3), 6)$table$norm2, expected, 1e-10)
  }
})

test_that("a section of the kernel has norm one, beyond double precision", {
  skip_if_not_installed("Rmpfr")
  expect_unit_norm <- function(...) expect_within(rkhs_norm(...)$table$norm2, 1, 1e-14)
  expect_unit_norm(\(x) sin(x + 0.25) / (x + 0.25), kernel_beta(0, 1), n = 30)
  expect_unit_norm(
    \(x) exp(-2 * sin(Rmpfr::Const("pi", 4000) * x / 3)^2),
    kernel_periodic(3, 1),
    n = 40
  )
  expect_unit_norm(\(x) cos(x / 3), kernel_cosine(3))
  gaussian_norm <- rkhs_norm(
    \(x) exp(-(x[, 1]^2 + x[, 2]^2) / 2),
    kernel_gaussian(1),
    rbind(-1:0, 0:1),
    150
  )
  expect_within(gaussian_norm$table$norm2, 1, 1e-10)
  expect_identical(rkhs_norm(\(x) x, kernel_cosine(3))$verdict, "not a member")
  expect_identical(rkhs_norm(\(x) x^2, kernel_matern(0.5, 1.5))$verdict, "member")
})

test_that("the table is truncated when f returns only double precision", {
  skip_if_not_installed("Rmpfr")
  f <- \(x) exp(-2 * (as.double(x) - 1 / 3)^2)
  expect_warning(
    result <- rkhs_norm(f, kernel_gaussian(sqrt(1 / 30))),
    "stops at n = 20",
    class = "rkhs_warning"
  )
  expect_relative(result$table$norm2, c(1.9160213209645897, 1.9778405156556891), 1e-7)
  expect_rkhs_error(rkhs_norm(f, kernel_gaussian(1), n = 40), "do not determine the norm at n = 40")
  expect_rkhs_error(rkhs_norm(\(x) stop("no"), kernel_gaussian(1)), "`f` failed: no")
  expect_rkhs_error(rkhs_norm(log, kernel_gaussian(1)), "must be finite")
  expect_rkhs_error(rkhs_norm(sin, kernel_gaussian(1), 1:3), "`domain`")
})

test_that("a user-supplied design gives the discrete BLUE's variance and weights", {
  skip_if_not_installed("Rmpfr")
  design <- simulate_toy_data(9)$x
  kernel <- kernel_matern(c(0.5, 0.8))
  values <- exp(design[, 1]) + design[, 2]
  solve_gram <- \(n) solve(kernel_matrix(kernel, design[1:n, ]), values[1:n])
  norm <- rkhs_norm(\(a, b) exp(a) + b, kernel, n = c(4, 9), design = as.data.frame(design))
  norm2 <- c(sum(solve_gram(4) * values[1:4]), sum(solve_gram(9) * values))
  expect_relative(norm$table$norm2, norm2, 1e-10)
  expect_within(norm$weights, solve_gram(9) / norm2[2], 1e-10)
  expect_equal(rkhs_norm(exp, kernel_gaussian(1), design = 2)$weights, exp(-2))
  expect_rkhs_error(
    rkhs_norm(exp, kernel_gaussian(1), design = c(1, 2, 1)),
    "Row 3 of `design` repeats"
  )
  expect_rkhs_error(rkhs_norm(exp, kernel_gaussian(1), 0:1, design = 1:2), "`domain` must .*cover")
})

test_that("a constant is in the RKHS if and only if the spectrum has mass at 0", {
  skip_if_not_installed("Rmpfr")
  for (f in list(\(x) 2, \(x) 2 + 0 * x)) {
    norm <- expect_silent(rkhs_norm(f, 0.5 * kernel_constant() + kernel_gaussian(0.3)))
    expect_identical(norm$verdict, "member")
    expect_true(all(diff(c(norm$table$norm2, 2^2 / 0.5)) > 0))
    expect_output(print(rkhs_norm(f, kernel_cauchy(1), n = 5)), "constant, and is not a member")
  }
  expect_identical(rkhs_norm(\(x) 0, kernel_gaussian(1), n = c(3, 5))$verdict, "member")
})
