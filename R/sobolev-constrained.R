# Smoothing parameter selection, estimation and testing under shape constraints.
#
# The feasible set is a cone, so its prior probability does not depend on chi. Its posterior
# probability is about exp(-excess/(2 sigma^2)), where `excess` is the increase that the constraints
# cause in the minimum penalised sum of squares. The constrained likelihood is therefore the
# unconstrained one with `excess` added to the sum of squares.
#
# That likelihood still penalises the degrees of freedom that the constraints remove, so it
# oversmooths. GCV counts only the remaining ones, but occasionally interpolates. The score is a
# weighted mean of the two. Over simulated shapes and designs, this weight on the likelihood gave
# the lowest error and the fewest large errors.
likelihood_weight <- c(reml = 0.2, gcv = 0)

# Returns the optimal `noise_ratio` under the constraints, and its `score`, by a grid search that
# starts at the unconstrained `smoother`. Returns NULL if `skip_if_feasible` and that smoother
# satisfies the constraints.
search_constrained_noise_ratio <- function(
  programme,
  smoother,
  criterion,
  skip_if_feasible = FALSE
) {
  sites <- smoother$model$sites
  bounds <- compute_log_ratio_bounds(smoother$model)
  reml_weight <- likelihood_weight[[criterion]]
  programme <- with_coarse_knots(programme, smoother)
  programme$tolerance <- 1e-3 / length(sites$y) # bounds the score's error at 0.001
  evaluate_log_ratios <- function(t) {
    t <- unique(pmin.int(bounds[2], pmax.int(bounds[1], t)))
    solution <- solve_shape_problem(programme, exp(t))
    criteria <- compute_constrained_criteria(solution, exp(t), sites)
    score <- reml_weight * criteria$reml + (1 - reml_weight) * criteria$gcv
    c(list(t = t, score = score), criteria["unconstrained_reml"], solution["active"])
  }
  evaluated <- evaluate_log_ratios(log(smoother$noise_ratio) - 2.5 * 0:3)
  if (skip_if_feasible && !evaluated$active[1]) {
    return(NULL)
  }
  get_best_log_ratio <- \() evaluated$t[which.min(evaluated$score)]
  while (get_best_log_ratio() %in% setdiff(range(evaluated$t), bounds)) {
    step <- if (get_best_log_ratio() == max(evaluated$t)) 2.5 else -2.5
    evaluated <- Map(c, evaluated, evaluate_log_ratios(get_best_log_ratio() + step * 1:4))
  }
  list(
    noise_ratio = exp(interpolate_parabolic_minimum(evaluated$t, evaluated$score)),
    # The spline's log determinant differs from the smoother's by a constant, which is added here.
    score = min(evaluated$score) +
      reml_weight * (smoother$criterion - evaluated$unconstrained_reml[1])
  )
}

# REML and GCV scores on the scale of -2 log L, as in src/gp/smoothing.c.
compute_constrained_criteria <- function(solution, ratio, sites) {
  n <- length(sites$y) + sites$within_count
  compute_log_squares <- \(squares) log(pmax.int(squares + sites$within_squares, 1e-300))
  compute_reml <- \(squares) {
    (n - ncol(sites$basis)) * compute_log_squares(squares) + solution$log_determinant
  }
  residual_df <- pmax.int(n - solution$edf, 0.01)
  # Near interpolation the residuals are rounding error; a lower bound keeps GCV from following it.
  residual_squares <- pmax.int(
    solution$squares - ratio * solution$norm2,
    1e-12 * residual_df^2 * solution$squares
  )
  list(
    reml = compute_reml(solution$squares),
    unconstrained_reml = compute_reml(solution$free_squares),
    gcv = n * (compute_log_squares(residual_squares) - 2 * log(residual_df))
  )
}

# The vertex of the parabola through the minimum of `values` and its two neighbours in `t`.
interpolate_parabolic_minimum <- function(t, values) {
  min_index <- which.min(values)
  neighbours <- c(max(-Inf, t[t < t[min_index] - 0.1]), min(Inf, t[t > t[min_index] + 0.1]))
  steps <- neighbours - t[min_index]
  slopes <- (values[match(neighbours, t)] - values[min_index]) / steps
  shift <- (slopes[2] * steps[1] - slopes[1] * steps[2]) / (2 * (slopes[2] - slopes[1]))
  t[min_index] + if (is.finite(shift)) shift else 0
}

# Dividing the noise ratio by this factor makes the bias small. Used for the F test and the draws.
undersmoothing_factor <- 50

# Adds knots dense enough for the undersmoothed version of `smoother`.
with_coarse_knots <- function(programme, smoother) {
  with_knots(programme, smoother$noise_ratio / undersmoothing_factor, 1.5 * smoother$edf)
}

# The constrained estimate at `smoother$noise_ratio`: its `spline`, `edf`, `norm2`, `excess` and
# `noise` variance; whether any constraint is `active`; and the F `test` against `unconstrained`.
solve_constrained_fit <- function(setup, programme, smoother, unconstrained) {
  test_ratio <- min(smoother$noise_ratio, unconstrained$noise_ratio) / undersmoothing_factor
  noise_ratios <- c(smoother$noise_ratio, test_ratio)
  edf <- max(smoother$edf, unconstrained$edf)
  programme <- with_knots(programme, smoother$noise_ratio, edf, fine = TRUE)
  solution <- solve_shape_problem(programme, noise_ratios)
  spline <- as_spline(programme, solution$coefficients[, 1])
  if (has_intercept(setup$data$trend)) {
    spline$trend[1] <- spline$trend[1] + spline$height / setup$model$sites$basis[1, 1]
  }
  list(
    spline = spline,
    edf = solution$edf[1],
    norm2 = solution$norm2[1] * setup$coding$scale^2,
    excess = max(solution$squares[1] - solution$free_squares[1], 0),
    noise = estimate_constrained_noise_variance(solution, noise_ratios[1], setup$model$sites),
    active = solution$active[1] == 1,
    converged = solution$converged[1] == 1,
    test = test_shape(lapply(solution[names(shape_statistic_exponents)], `[`, 2), test_ratio, setup)
  )
}

# The residual mean square. The REML estimate counts as one extra residual, since the residual
# degrees of freedom may be 0.
estimate_constrained_noise_variance <- function(solution, ratio, sites) {
  n <- length(sites$y) + sites$within_count
  squares <- solution$squares[1] + sites$within_squares
  residual_squares <- max(squares - ratio * solution$norm2[1], 0)
  (residual_squares + squares / max(n - ncol(sites$basis), 1)) / (max(n - solution$edf[1], 0) + 1)
}

# F test on the residual sums of squares. Given the active set, the constraints are a linear
# restriction, and the numerator df is the reduction in effective degrees of freedom plus 1.
test_shape <- function(solution, ratio, setup) {
  sites <- setup$model$sites
  unconstrained_rss <- max(solution$free_squares - ratio * solution$free_norm2, 0)
  rss_increase <- max(solution$squares - ratio * solution$norm2 - unconstrained_rss, 0)
  df <- c(
    max(solution$free_edf - solution$edf, 0) + 1,
    max(length(sites$y) + sites$within_count - solution$free_edf, 0.01)
  )
  # The spline approximates the exact minimiser only to a small fraction of the sd of y.
  min_variance <- (1e-3 * setup$residual_scale)^2
  variance <- max((unconstrained_rss + sites$within_squares) / df[2], min_variance)
  statistic <- rss_increase / df[1] / variance
  test <- list(
    statistic = c(F = statistic),
    parameter = c(`num df` = df[1], `denom df` = df[2]),
    p.value = pf(statistic, df[1], df[2], lower.tail = FALSE),
    method = "F test of shape constraints against the unconstrained Sobolev fit",
    data.name = setup$data$response
  )
  structure(test, class = "htest")
}

# Whether the unconstrained fit satisfies every constraint on a grid, with a margin that exceeds its
# difference from `spline` and the grid's discretisation error.
is_strictly_feasible_fit <- function(predictor, spline) {
  t <- approx(spline$breaks, n = 4 * length(spline$breaks) - 3)$y
  x <- cbind(pmin(scale_to_domain(t, predictor$kernel$domain), predictor$kernel$domain[2]))
  extras <- predictor$data$extras[rep(1, length(t)), , drop = FALSE]
  all(apply(shape_constraints[, predictor$settings$shape, drop = FALSE], 2, function(constraint) {
    orders <- if (constraint[1] > 0) array(as.integer(constraint[1]), dim(x))
    rows <- list(x = x, extras = extras, orders = orders)
    unconstrained <- evaluate_posterior.default(predictor, rows)$mean
    slack <- constraint[2] * (unconstrained - c(evaluate_covariate_terms(predictor, rows, spline)))
    constrained_slack <- constraint[2] * evaluate_constrained_splines(predictor, rows, spline)
    discrepancy <- max(abs(slack - constrained_slack))
    min(slack) > 10 * discrepancy + max(abs(diff(slack, differences = 2)))
  }))
}
