# Calls that abort with an error or an interrupt, for `make leaks` to run under valgrind.
library(rkhs)
# valgrind runs one thread at a time, and fused multiply-adds slowly.
options(rkhs.threads = 1, rkhs.isa = "portable")

assert_call_aborts <- function(code, seconds = Inf) {
  on.exit(setTimeLimit())
  setTimeLimit(elapsed = seconds, transient = TRUE)
  stopifnot(inherits(tryCatch(code, error = identity), "error"))
}

x <- seq(0, 1, length.out = 1500)
call_count <- 0
fail_after_three_calls <- function(x, y) {
  if ((call_count <<- call_count + 1) > 3) stop("no") else 1 + tcrossprod(x, y)
}
assert_call_aborts(gp_fit(
  x[1:50],
  sin(1:50),
  kernel_custom(fail_after_three_calls) + kernel_matern()
))
assert_call_aborts(gp_fit(
  x[1:50],
  sin(1:50),
  kernel_custom(\(x, y) -1 - tcrossprod(x, y)),
  noise_var = 0
))
assert_call_aborts(hankel_ratio(c(1, 1, 0.5), 1))
assert_call_aborts(hankel_ratio(kernel_cauchy(1), 2000), 2)
assert_call_aborts(hermite_delta(1:1e4, 0, 1e6), 1)
assert_call_aborts(gp_fit(x, sin(x), kernel_matern(1), noise_var = 0, solver = "precise"), 4)
assert_call_aborts(gp_fit(matrix(sin(1:2e4), ncol = 2), cos(1:1e4), solver = "vecchia"), 4)
