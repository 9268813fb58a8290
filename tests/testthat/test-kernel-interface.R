test_that("large matrices agree across threads and with a direct formula", {
  withr::local_seed(1)
  x <- runif(1301)
  y <- runif(517)
  custom <- kernel_custom(\(x, y) outer(x, y, pmin))
  expected <- exp(-outer(x, y, "-")^2 / 2) + outer(x, y, pmin)
  for (threads in 1:2) {
    withr::local_options(rkhs.threads = threads)
    expect_within(kernel_matrix(kernel_gaussian(1) + custom, x, y), expected, 1e-15)
  }
})

test_that("inputs are matched by name, and factor levels are equidistant", {
  x <- data.frame(
    day = as.Date("2020-01-01") + 0:2,
    `site é` = factor(c("a", "c", "b")),
    check.names = FALSE
  )
  kernel <- kernel_gaussian(c(`site é` = 2, day = 1))
  expected <- exp(-(outer(0:2, 0:2, "-")^2 + (1 - diag(3)) / 4) / 2)
  expect_equal(kernel_matrix(kernel, x, cbind(extra = "z", x[2:1])), expected)
  expect_equal(
    kernel_matrix(kernel_gaussian(1, dims = "day"), x),
    kernel_matrix(kernel_gaussian(1), 0:2)
  )
  expect_identical(dim(kernel_matrix(kernel, x[0, ], x)), c(0L, 3L))
})

test_that("scalar weights factor out of products, and nested sums are flattened", {
  a <- kernel_gaussian(1)
  b <- kernel_cauchy(2)
  expect_identical(2 * a * b * 3, 6 * (a * b))
  expect_identical((a + 2 * b + a)$weights, c(NA, 2, NA))
  expect_equal(
    kernel_matrix(2 * (a + b), 1:2),
    2 * kernel_matrix(a, 1:2) + 2 * kernel_matrix(b, 1:2)
  )
  expect_output(
    print(0.5 * a + kernel_matern()),
    "0.5 * kernel_gaussian(lengthscale = 1) + kernel_matern(nu = 2.5)",
    fixed = TRUE
  )
})

test_that("plot() draws stationary and non-stationary kernels", {
  expect_plot_output(plot(kernel_matern() * kernel_periodic()))
  expect_plot_output(plot(kernel_sobolev(2, c(1, 3))))
  expect_plot_output(plot(kernel_cauchy(c(1, 2)), xlim = c(0, 1), main = "Cauchy"))
})

test_that("errors name invalid kernel arguments and points", {
  k <- kernel_gaussian(1)
  expect_rkhs_error(kernel_gaussian(c(1, -1)), "`lengthscale`.*element 2 is -1")
  expect_rkhs_error(kernel_gaussian(1:2, isotropic = TRUE), "`lengthscale` must be one number")
  expect_rkhs_error(kernel_matern(nu = 0), "`nu` must be a number, above 0")
  expect_rkhs_error(kernel_beta(-1), "`a`")
  expect_rkhs_error(kernel_periodic(c(1, NaN)), "`period`")
  expect_rkhs_error(kernel_sobolev(2, c(1, 0)), "`domain`")
  expect_rkhs_error(kernel_cauchy(dims = c(1, 1)), "`dims`")
  expect_rkhs_error(kernel_custom(1), "`fun` must be a function")
  expect_rkhs_error(k - k, "combine only")
  expect_rkhs_error(k + 1, "kernel_constant")
  expect_rkhs_error(-1 * k, "`weight`")
  expect_rkhs_error(
    for (i in 1:20) {
      k <- k + k
    },
    "at most 200 base kernels"
  )
  k <- kernel_gaussian(1)
  expect_rkhs_error(kernel_matrix("gauss", 1), "`kernel` must be a kernel")
  expect_rkhs_error(kernel_matrix(kernel_gaussian(), 1), "`lengthscale` is NULL")
  expect_rkhs_error(kernel_matrix(kernel_gaussian(1:3), diag(2)), "3 values for 2 inputs")
  expect_rkhs_error(kernel_matrix(kernel_gaussian(1, dims = "z"), cbind(a = 1)), "input `z`")
  expect_rkhs_error(kernel_matrix(k, cbind(a = 1:2, b = c(1, NA))), "`b` of `x` is NA in row 2")
  expect_rkhs_error(kernel_matrix(k, diag(2), diag(3)), "`y` must have 2 columns")
  expect_rkhs_error(kernel_matrix(k, diag(2), dx = 1), "`dx` must give one order for each input")
  expect_rkhs_error(kernel_matrix(kernel_matern(1, 0.5), 1, dx = 1), "below order `nu`")
  expect_rkhs_error(kernel_matrix(kernel_sobolev(2, 0:1), 1, dx = 2, dy = 2), "representers")
  expect_rkhs_error(kernel_matrix(kernel_sobolev(2, 0:1), 1:2), "Row 2 of `x` lies outside")
  expect_rkhs_error(kernel_matrix(kernel_cosine(1), factor(1:2)), "cannot use the factor")
  expect_rkhs_error(kernel_matrix(kernel_custom(\(x, y) 1), 1:2), "2 by 2 matrix")
  expect_rkhs_error(kernel_matrix(kernel_custom(\(x, y) stop("no")), 1), "`fun` failed: no")
  expect_rkhs_error(kernel_matrix(k, numeric(1e6)), "needs 8,000 GB")
})

test_that("a large covariance is printed by its size", {
  expect_match(
    format(kernel_factor("g", covariance = diag(281))),
    "covariance = <281 x 281 matrix>"
  )
})
