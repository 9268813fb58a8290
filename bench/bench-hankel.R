source("bench/harness.R")

build_directory <- tempfile()
dir.create(build_directory)
invisible(file.copy("bench/arb_ratio.c", build_directory))
withr::with_dir(
  build_directory,
  system2(
    file.path(R.home("bin"), "R"),
    "CMD SHLIB arb_ratio.c -lflint-arb -lflint",
    stdout = FALSE
  )
)
dyn.load(file.path(build_directory, paste0("arb_ratio", .Platform$dynlib.ext)))
compute_arb_ratio <- function(n, bits) {
  .C("arb_ratio", as.integer(n), as.integer(bits), ratio = 0)$ratio
}

for (n in c(100, 400)) {
  ratio <- hankel_ratio(kernel_cauchy(1), n)
  # Bisect for the minimum precision, in 64-bit limbs, at which Arb gives 13 digits.
  limbs <- c(1, n / 5)
  while (diff(limbs) > 1) {
    middle <- sum(limbs) %/% 2
    limbs[1 + isTRUE(abs(compute_arb_ratio(n, 64 * middle) / ratio - 1) < 1e-13)] <- middle
  }
  bits <- 64 * limbs[2]
  report_speedup(
    paste("`hankel_ratio`, Cauchy, n =", n),
    time_functions(
      rkhs = \() hankel_ratio(kernel_cauchy(1), n),
      Arb = \() compute_arb_ratio(n, bits),
      rounds = 3
    ),
    if (n == 400) 10 else -Inf,
    sprintf("Arb in %d bits, difference %.0e", bits, abs(compute_arb_ratio(n, bits) / ratio - 1))
  )
}

# F'K^-1 F by elimination on whole rows of Rmpfr numbers.
compute_rmpfr_norm <- function(f, lengthscale, n, bits) {
  x <- Rmpfr::mpfr(seq_len(n) - 1, bits) / (n - 1)
  values <- f(x)
  first_row <- exp(-(x / lengthscale)^2 / 2)
  rows <- lapply(seq_len(n), \(i) first_row[seq_len(n - i + 1)])
  total <- 0
  for (k in seq_len(n)) {
    pivot <- rows[[k]]
    total <- total + values[1]^2 / pivot[1]
    if (k == n) {
      break
    }
    multipliers <- pivot[-1] / pivot[1]
    values <- values[-1] - multipliers * values[1]
    for (i in seq_len(n - k)) {
      rows[[k + i]] <- rows[[k + i]] - multipliers[i] * pivot[-seq_len(i)]
    }
  }
  as.double(total)
}
evaluate_bump <- function(x) exp(-2 * (x - 1 / 3)^2)
run_rkhs <- function() rkhs_norm(evaluate_bump, kernel_gaussian(sqrt(1 / 30)), n = 80)$table$norm2
run_rmpfr <- function() compute_rmpfr_norm(evaluate_bump, sqrt(1 / 30), 80, 512)
report_speedup(
  "`rkhs_norm`, n = 80",
  time_functions(rkhs = run_rkhs, Rmpfr = run_rmpfr, rounds = 3),
  20,
  sprintf("difference %.0e", abs(run_rkhs() / run_rmpfr() - 1))
)
