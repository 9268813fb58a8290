# Single-point acquisition functions. Each takes the posterior `mean` and `variance` at the point
# and the `goal`. It returns the log acquisition `value` and its partial derivatives `d_mean` and
# `d_variance`. A `goal` has the new observation's `noise` variance and the target `level`. For
# expected improvement it also has the exploration weight and a `sign`, which is 1 to minimise.

acquisition_functions <- list(
  # Expected improvement of the posterior mean, whose update is normal with variance v^2/(v +
  # noise).
  improvement = function(mean, variance, goal) {
    sd <- goal$exploration_weight * variance / sqrt(variance + goal$noise)
    z <- goal$sign * (goal$level - mean) / sd
    log_improvement <- compute_log_standard_improvement(z)
    list(
      value = log(sd) + log_improvement$value,
      d_mean = -goal$sign * log_improvement$slope / sd,
      d_variance = (1 - z * log_improvement$slope) * (1 / variance - 0.5 / (variance + goal$noise))
    )
  },
  # The variance reduction at the point, times the posterior density of f at the level (Picheny et
  # al. 2010).
  level = function(mean, variance, goal) {
    z_squared <- (mean - goal$level)^2 / variance
    list(
      value = 1.5 * log(variance) - log(variance + goal$noise) - (z_squared + log(2 * pi)) / 2,
      d_mean = (goal$level - mean) / variance,
      d_variance = (1.5 + z_squared / 2) / variance - 1 / (variance + goal$noise)
    )
  }
)

# The logarithm of E max(z + Z, 0) = phi(z) + z Phi(z), and its derivative. For z < 0 the terms
# cancel to a fraction of about 1/z^2, so z < -30 uses the asymptotic series, which is accurate to
# 1e-12 there.
compute_log_standard_improvement <- function(z) {
  negative_z <- pmin.int(z, 0)
  q <- 1 / negative_z^2
  ratio <- 1 + negative_z * exp(pnorm(negative_z, log.p = TRUE) - dnorm(negative_z, log = TRUE))
  series <- q * (1 - 3 * q * (1 - 5 * q * (1 - 7 * q * (1 - 9 * q * (1 - 11 * q)))))
  ratio[which(z < -30)] <- series[which(z < -30)]
  value <- dnorm(negative_z, log = TRUE) + log(ratio)
  slope <- (ratio - 1) / (negative_z * ratio)
  index <- which(z >= 0)
  improvement <- dnorm(z[index]) + z[index] * pnorm(z[index])
  value[index] <- log(improvement)
  slope[index] <- pnorm(z[index]) / improvement
  list(value = value, slope = slope)
}

# Returns a log acquisition penalty near failed runs: a function of points `x` that returns the
# `value` at each and the `gradient` at the first. It uses a hard-margin kernel classifier, whose
# `decision` function has the minimum RKHS norm subject to being at least 1 at `successes` and at
# most -1 at `failures`. Unlike a nearest-neighbour rule, it extrapolates the boundary.
build_feasibility_penalty <- function(space, successes, failures) {
  # The cost is quartic in the number of support vectors, so use the last 300 runs of each class.
  classes <- lapply(list(successes, failures), utils::tail, 300)
  runs <- do.call(rbind, classes)
  labels <- rep(c(1, -1), vapply(classes, nrow, 0))
  matern <- \(r) (1 + r) * exp(-r)
  gram <- matern(sqrt(compute_scaled_squared_distances(space, runs, runs))) * tcrossprod(labels)
  weights <- labels * solve_nonnegative_qp(gram, abs(labels), 0.01)
  runs <- runs[weights != 0, , drop = FALSE]
  weights <- weights[weights != 0]
  function(x) {
    r <- sqrt(compute_scaled_squared_distances(space, x, runs))
    decision <- c(matern(r) %*% weights)
    slope <- c((t(runs) - x[1, ]) %*% (weights * exp(-r[1, ]))) / compute_space_widths(space)^2
    # The penalty starts at decision = 1/2, a quarter of the way to the failures. It is -100 where
    # the decision is 0.
    excess <- pmax(1 / 2 - decision, 0)
    list(value = -400 * excess^2, gradient = 800 * excess[1] * slope)
  }
}
