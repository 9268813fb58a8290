# Each case is a kernel, its documented formula for two points, and optionally its smoothness.
compute_distance <- function(x, y, scale) sqrt(sum(((x - y) / scale)^2))
evaluate_matern <- function(r, nu) {
  z <- sqrt(2 * nu) * r
  ifelse(r == 0, 1, exp((1 - nu) * log(2) - lgamma(nu) + nu * log(z) - z) * besselK(z, nu, TRUE))
}
evaluate_beta_kernel <- function(r, a) {
  ifelse(r == 0, 1, gamma(a + 1.5) * (2 / r)^(a + 0.5) * besselJ(r, a + 0.5))
}
evaluate_integrated_brownian <- function(s, t) {
  (s * t > 0) * min(abs(s), abs(t))^2 * (3 * max(abs(s), abs(t)) - min(abs(s), abs(t))) / 6
}
rotation <- rbind(c(sqrt(3), 1), c(-1, sqrt(3))) / 2
scale <- c(0.7, 1.9)
kernel_cases <- list(
  list(kernel_gaussian(scale), \(x, y) exp(-compute_distance(x, y, scale)^2 / 2)),
  list(kernel_cauchy(scale), \(x, y) 1 / (1 + compute_distance(x, y, scale)^2)),
  list(kernel_matern(scale, 0.5), \(x, y) exp(-compute_distance(x, y, scale)), 0),
  list(kernel_matern(scale, 0.3), \(x, y) evaluate_matern(compute_distance(x, y, scale), 0.3), 0),
  list(kernel_matern(scale, 1.5), \(x, y) evaluate_matern(compute_distance(x, y, scale), 1.5), 1),
  list(kernel_matern(scale), \(x, y) evaluate_matern(compute_distance(x, y, scale), 2.5)),
  list(kernel_matern(1.3, 3), \(x, y) evaluate_matern(compute_distance(x, y, 1.3), 3)),
  list(kernel_matern(scale, 10.5), \(x, y) evaluate_matern(compute_distance(x, y, scale), 10.5)),
  list(kernel_matern(scale, 23.7), \(x, y) evaluate_matern(compute_distance(x, y, scale), 23.7)),
  list(kernel_matern(scale, Inf), \(x, y) exp(-compute_distance(x, y, scale)^2 / 2)),
  list(kernel_matern(scale, product = TRUE), \(x, y) {
    prod(evaluate_matern(abs(x - y) / scale, 2.5))
  }),
  list(kernel_beta(0, scale), \(x, y) {
    prod(ifelse(x == y, 1, sin((x - y) / scale) / ((x - y) / scale)))
  }),
  list(kernel_beta(2.2, scale / 3), \(x, y) {
    prod(evaluate_beta_kernel(3 * abs(x - y) / scale, 2.2))
  }),
  list(kernel_cosine(scale), \(x, y) prod(cos((x - y) / scale))),
  list(kernel_periodic(scale, 2:3), \(x, y) exp(-2 * sum((sin(pi * (x - y) / scale) / 2:3)^2))),
  list(kernel_constant(), \(x, y) 1),
  list(kernel_cauchy(2, dims = 2), \(x, y) 1 / (1 + compute_distance(x[2], y[2], 2)^2)),
  list(kernel_gaussian(scale, dims = 2:1), \(x, y) exp(-compute_distance(x, y, rev(scale))^2 / 2)),
  list(
    kernel_sobolev(1, c(0, 2)),
    \(x, y) prod(cosh(pmin(x, y) / 2) * cosh(1 - pmax(x, y) / 2) / sinh(1)),
    0
  ),
  list(kernel_matern(scale, rotate = 30), \(x, y) {
    evaluate_matern(compute_distance(rotation %*% x, rotation %*% y, scale), 2.5)
  }),
  list(kernel_gaussian(scale, rotate = 30), \(x, y) {
    exp(-compute_distance(rotation %*% x, rotation %*% y, scale)^2 / 2)
  }),
  list(kernel_linear(anchor = cbind(1, scale)), \(x, y) sum((x - 1) * (y - 1) / scale^2)),
  list(kernel_brownian(), \(x, y) prod(pmin(x, y)), 0),
  list(
    kernel_brownian(2, 1, c(1, 2)),
    \(x, y) evaluate_integrated_brownian((x[1] - 1) / 2, (y[1] - 1) / 2),
    1
  ),
  list(kernel_custom(\(x, y) 1 + tcrossprod(x, y)), \(x, y) 1 + sum(x * y), 0),
  list(
    2 * kernel_gaussian(1) * (kernel_cosine(1, dims = 1) + kernel_cauchy(2)) + kernel_constant(),
    \(x, y) 2 * exp(-sum((x - y)^2) / 2) * (cos(x[1] - y[1]) + 4 / (4 + sum((x - y)^2))) + 1
  )
)

for (case in kernel_cases) {
  kernel <- case[[1]]
  test_that(paste(format(kernel), "matches its formula and finite differences"), {
    withr::local_seed(1)
    x <- matrix(runif(42, 0, 2), 21)
    y <- rbind(x[1:2, ], matrix(runif(18, 0, 2), 9))
    expected <- outer(1:21, 1:11, Vectorize(\(i, j) case[[2]](x[i, ], y[j, ])))
    paths <- map_instruction_sets(\() kernel_matrix(kernel, x, y))
    expect_within(paths[[1]], expected, 5e-14)
    for (path in paths[-1]) {
      expect_within(path, paths[[1]], 1e-14)
    }
    gram <- kernel_matrix(kernel, x)
    expect_within(gram, t(gram), 1e-14)
    expect_gt(min(eigen(gram, symmetric = TRUE)$values), -1e-13)
    if (kernel$family != "custom") {
      expect_equal(eval(str2lang(format(kernel, 17))), kernel)
    }

    # Compare each derivative with the central difference of the next lower order.
    smoothness <- if (length(case) > 2) case[[3]] else 2
    steps <- list(c(1, 0, 0, 0), c(0, 0, 0, 1), c(0, 1, 0, 0), c(0, 0, 0, 1))
    orders <- numeric(4)
    for (step in steps[seq_len(2 * smoothness)]) {
      evaluate_shifted <- function(h) {
        kernel_matrix(
          kernel,
          t(t(x) + h * step[1:2]),
          t(t(y) + h * step[3:4]),
          orders[1:2],
          orders[3:4]
        )
      }
      quotient <- (evaluate_shifted(1e-6) - evaluate_shifted(-1e-6)) / 2e-6
      orders <- orders + step
      for (path in map_instruction_sets(\() evaluate_shifted(0))) {
        expect_within(path, quotient, 2e-5, 1 + abs(quotient))
      }
    }
  })
}

test_that("kernel_factor() returns its covariance, with levels matched by name", {
  level_covariance <- matrix(
    c(2, 1, -1, 1, 3, 0.5, -1, 0.5, 4),
    3,
    dimnames = rep(list(c("c", "a", "b")), 2)
  )
  kernel <- kernel_factor(covariance = level_covariance)
  g <- c("a", "b", "b", "c", "a")
  for (path in map_instruction_sets(\() kernel_matrix(kernel, factor(g)))) {
    expect_within(path, level_covariance[g, g], 1e-14)
  }
  expect_equal(eval(str2lang(format(kernel, 17))), kernel)
  expect_equal(kernel_matrix(kernel_factor(rank = 0), factor(g)), 1 * outer(g, g, "=="))
  expect_rkhs_error(kernel_matrix(kernel_factor(), 1:3), "one factor")
  expect_rkhs_error(kernel_factor(covariance = -level_covariance), "positive definite")
})

test_that("the Bessel kernels are accurate at extreme orders and distances", {
  r <- 10^seq(-8, 2.3, by = 0.1)
  map_instruction_sets(function() {
    evaluate_at_distances <- function(kernel, r) drop(kernel_matrix(kernel, r, 0))
    for (nu in c(0.01, 0.5, 1, 1.3, 2.5, 4)) {
      expect_relative(evaluate_at_distances(kernel_matern(1, nu), r), evaluate_matern(r, nu), 3e-13)
    }
    # The first correction to the Gaussian limit is (r^4/8 - r^2/2)/nu.
    expect_relative(
      evaluate_at_distances(kernel_matern(1, 1e12), 1:5),
      exp(-(1:5)^2 / 2 + ((1:5)^4 / 8 - (1:5)^2 / 2) / 1e12),
      1e-13
    )
    for (a in c(-0.99, -0.5, 0, 1.7, 12, 60)) {
      large_distances <- c(r[r > 0.01], 333, 2222, 9999)
      expect_within(
        evaluate_at_distances(kernel_beta(a, 1), large_distances),
        evaluate_beta_kernel(large_distances, a),
        1e-13
      )
    }
    expect_relative(
      evaluate_at_distances(kernel_beta(60, 1), 1500),
      evaluate_beta_kernel(1500, 60),
      1e-10
    )
    for (constructor in c(kernel_gaussian, kernel_matern, \(l) kernel_matern(l, 0.8), \(l) {
      kernel_beta(2, l)
    })) {
      expect_identical(evaluate_at_distances(constructor(1e-300), c(0, 1, 1e300)), c(1, 0, 0))
      expect_equal(evaluate_at_distances(constructor(1e300), c(0, 1e-300, 1)), c(1, 1, 1))
    }
    expect_within(
      evaluate_at_distances(kernel_cosine(1), c(1e5, 3e9, 1e22)),
      cos(c(1e5, 3e9, 1e22)),
      1e-15
    )
  })
})

test_that("the Sobolev kernel matches the reference table", {
  reference <- read_reference("sobolev_kernel")
  map_instruction_sets(function() {
    values <- mapply(
      function(order, x, y, dx, dy) {
        kernel_matrix(kernel_sobolev(order, c(0, 1)), x, y, dx, dy)
      },
      reference$order,
      reference$x,
      reference$y,
      reference$dx,
      reference$dy
    )
    expect_within(values, reference$value, 1e-11, pmax(1, abs(reference$value)))
  })
})

test_that("the Sobolev kernel reproduces values and derivatives", {
  f <- function(x, k) 3^k * sin(3 * x + k * pi / 2 + 1)
  for (order in c(1, 2, 5, 8)) {
    kernel <- kernel_sobolev(order, c(0, 1))
    integrand <- function(x) {
      rowSums(sapply(0:order, \(k) f(x, k) * kernel_matrix(kernel, x, 0.3, k, order - 1)))
    }
    inner_product <- integrate(integrand, 0, 0.3)$value + integrate(integrand, 0.3, 1)$value
    expect_relative(inner_product, f(0.3, order - 1), 1e-11)
  }
})

test_that("products of Matern kernels match their formula in high dimensions and in the tails", {
  withr::local_seed(1)
  for (d in c(2, 48, 49, 120)) {
    x <- matrix(runif(20 * d), 20) * 10^seq(-3, 2, length.out = 20) * 2 / d
    for (nu in c(0.5, 1.5, 2.5)) {
      z <- sqrt(2 * nu) * x / 0.7
      expected <- exp(rowSums(log1p((nu > 1) * z + (nu > 2) * z^2 / 3) - z))
      kernel <- kernel_matern(0.7, nu, product = TRUE)
      expect_relative(drop(kernel_matrix(kernel, x, 0 * x[1, , drop = FALSE])), expected, 1e-12)
      expect_identical(kernel_matrix(kernel, rbind(rep(1e300, d), -1e300)), diag(2))
    }
  }
})
