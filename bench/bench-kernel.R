source("bench/harness.R")
set.seed(1)

for (size in list(c(1000, 10000, 5), c(100, 300, 2), c(2000, 2000, 12))) {
  x <- matrix(runif(size[1] * size[3]), size[1])
  y <- matrix(runif(size[2] * size[3]), size[2])
  scale <- seq(0.5, 1.5, length.out = size[3])
  compare_with_hetgp <- function(name, kernel, theta, type, same = TRUE) {
    run_rkhs <- function() kernel_matrix(kernel, x, y)
    run_hetgp <- function() hetGP::cov_gen(x, y, theta = theta, type = type)
    report_speedup(
      sprintf("`kernel_matrix`, %s, %g by %g, d = %g", name, size[1], size[2], size[3]),
      time_functions(rkhs = run_rkhs, hetGP = run_hetgp),
      3,
      if (same) sprintf("largest difference %.0e", max(abs(run_rkhs() - run_hetgp())))
    )
  }
  compare_with_hetgp("Gaussian", kernel_gaussian(scale), 2 * scale^2, "Gaussian")
  compare_with_hetgp("product Matern 5/2", kernel_matern(scale, product = TRUE), scale, "Matern5_2")
  compare_with_hetgp("radial Matern 5/2", kernel_matern(scale), scale, "Matern5_2", same = FALSE)
}
