# One small object of each class, and of each solver. The fixtures of each format were saved
# from these.
build_example_fits <- function() {
  data <- simulate_toy_data(24)
  x <- data$x[, 1]
  frame <- data.frame(data$x, y = data$y)
  scores <- withr::with_seed(1, c(rnorm(8, 0, 4), rnorm(72)))
  formula <- as.formula("y ~ a + b", globalenv())
  fit_with_solver <- \(solver, x, ...) gp_fit(x, data$y, ..., method = "ml", solver = solver)
  fit_grouped <- function(formula, ...) {
    gp_fit(as.formula(formula, globalenv()), cbind(frame, g = 1:4), ..., method = "ml")
  }
  list(
    dense = gp_fit(formula, frame),
    precise = gp_fit(x, x^2, kernel_gaussian(0.5), noise_var = 0),
    state_space = fit_with_solver("state_space", x),
    low_rank = fit_with_solver("low_rank", data$x, kernel_gaussian(1)),
    cyclic = fit_with_solver("state_space", x, kernel_periodic(2, 1) * kernel_matern()),
    vecchia = fit_with_solver("vecchia", data$x, control = list(neighbours = 5)),
    sobolev = sobolev_fit(x, data$y),
    shaped = suppressWarnings(sobolev_fit(x, data$y, shape = "increasing")),
    density = state_price_density(build_lognormal_calls(), forward = 100, discount = 1),
    null = correlated_null(scores, 4),
    shrink = correlated_shrink(scores, 1, 4),
    counts = gp_fit(x, round(exp(data$y)), family = "negative_binomial"),
    classes = gp_fit(x, cut(data$y, 3), method = "ml"),
    ordinal = gp_fit(x, cut(data$y, 3, ordered_result = TRUE), method = "ml"),
    changing = gp_fit(x, sin(99 * x) * exp(6 * x), kernel_matern(1), noise_var = ~x, method = "ml"),
    mixed = fit_grouped("y ~ (b | g)"),
    grouped = fit_grouped("y ~ a + (1 | g)", solver = "dense"),
    sparse = fit_grouped("y ~ a + (1 | g)", solver = "sparse"),
    sphere = fit_grouped("y ~ rkhs::lonlat(a, b)"),
    additive = fit_grouped("y ~ s(a) + (1 | g)"),
    rotated = gp_fit(data$x, data$y, kernel_matern(rotate = TRUE), method = "ml"),
    series = gp_fit(ts(data$y, frequency = 4), method = "ml"),
    stacked = gp_fit(x, cbind(data$y, data$y + sin(99 * x) / 20), method = "ml"),
    components = gp_fit(x, outer(data$y, 1:8) + x, method = "ml")
  )
}

# The result of build_example_fits(), computed once per process.
get_example_fits <- function() {
  if (is.null(getOption("rkhs.test_example_fits"))) {
    options(rkhs.test_example_fits = build_example_fits())
  }
  getOption("rkhs.test_example_fits")
}

# The predictions of `fit` that the fixtures store.
collect_predictions <- function(fit) {
  switch(
    class(fit)[1],
    rkhs_shrink = as.data.frame(fit),
    rkhs_null = predict(fit, c(-1, 2)),
    rkhs_spd = predict(fit, c(95, 105), "density"),
    if (is.null(fit$random)) {
      predict(fit, matrix(c(0.3, 0.6), 2, ncol(fit$data$x)), se.fit = TRUE)
    } else {
      predict(fit, data.frame(a = 0.3, b = 0.6, g = c(1, 9)), se.fit = TRUE)
    }
  )
}
