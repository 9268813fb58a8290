simulate_class_rows <- function(row_count, class_count = 3, seed = 1) {
  withr::with_seed(seed, {
    x <- runif(row_count)
    logits <- 2 * sin(outer(4 * x, 2 * pi * seq_len(class_count) / class_count, `+`))
    y <- max.col(logits - log(rexp(length(logits))))
    data.frame(x, y = factor(letters[y]), w = sample(3, row_count, TRUE))
  })
}

compute_softmax <- function(eta) exp(eta) / rowSums(exp(eta))

# The joint Laplace approximation, with the full Hessian, for independent predictors of prior
# `covariance`. Returns the `mode` and `alpha` = K^-1 mode with one column per class.
compute_reference_softmax <- function(y, covariance, weights = rep(1, length(y))) {
  indicators <- outer(y, levels(y), `==`)
  prior <- kronecker(diag(nlevels(y)), covariance)
  alpha <- numeric(length(indicators))
  for (iteration in 1:100) {
    mode <- matrix(prior %*% alpha, length(y))
    p <- compute_softmax(mode)
    diagonals <- do.call(rbind, lapply(seq_len(ncol(p)), \(k) diag(sqrt(weights) * p[, k])))
    system <- diag(length(p)) + (diag(c(weights * p)) - tcrossprod(diagonals)) %*% prior
    step <- solve(system, c(weights * (indicators - p)) - alpha)
    step_size <- max(abs(prior %*% step))
    if (step_size < 1e-11) {
      break
    }
    alpha <- alpha + step * min(1, 1 / step_size)
  }
  stopifnot(step_size < 1e-11)
  list(
    mode = mode,
    alpha = matrix(alpha, length(y)),
    covariance = prior %*% solve(system),
    log_likelihood = sum(weights * indicators * log(p)) -
      (sum(alpha * mode) + c(determinant(system)$modulus)) / 2
  )
}

compute_log_odds <- function(eta) eta[, -1] - eta[, 1]

test_that("an ordinal fit without a process is MASS::polr()'s", {
  skip_if_not_installed("MASS")
  housing <- MASS::housing
  fit <- gp_fit(
    Sat ~ Cont,
    housing,
    kernel_matern(1),
    ~ Infl + Type + Cont,
    variance = 1e-10,
    weights = Freq,
    method = "ml"
  )
  peer <- MASS::polr(Sat ~ Infl + Type + Cont, housing, Freq)
  expect_within(coef(fit)[-1], coef(peer), 1e-3)
  expect_within(fit$dispersion - coef(fit)[[1]], peer$zeta, 2e-3)
  expect_named(fit$dispersion, names(peer$zeta))
  expect_within(c(logLik(fit)), c(logLik(peer)), 1e-3)
  expect_within(predict(fit, housing), predict(peer, housing, "probs"), 3e-3)
  classes <- predict(fit, housing, type = "class")
  expect_s3_class(classes, "ordered")
  expect_gt(mean(as.character(classes) == predict(peer, housing)), 0.95)
  expect_identical(range(predict(fit, housing, interval = "prediction")[, -1]), c(1, 3))
})

test_that("the softmax mode is that of a dense joint Newton iteration", {
  kernel <- kernel_matern(0.3)
  new <- data.frame(x = c(0.1, 0.55, 1.2))
  for (class_count in c(3, 5)) {
    rows <- simulate_class_rows(40, class_count)
    # Replicated inputs, with other classes and weights.
    rows$x[1:6] <- rows$x[7:12]
    expected <- compute_reference_softmax(rows$y, 2 * kernel_matrix(kernel, rows$x), rows$w)
    expected_new <- 2 * kernel_matrix(kernel, new$x, rows$x) %*% expected$alpha
    for (solver in c("dense", "state_space")) {
      fit <- gp_fit(y ~ x, rows, kernel, ~0, NULL, 2, w, method = "ml", solver = solver)
      expect_within(predict(fit, type = "link"), compute_log_odds(expected$mode), 1e-5)
      expect_within(predict(fit, new, type = "link"), compute_log_odds(expected_new), 1e-5)
    }
  }
})

test_that("the diagonal curvature approximates the joint Laplace evidence and link sd", {
  kernel <- kernel_matern(0.3)
  for (class_count in c(3, 5)) {
    rows <- simulate_class_rows(50, class_count)
    contrasts <- kronecker(cbind(-1, diag(class_count - 1)), diag(50))
    # The error in the evidence is of second order in `variance`.
    for (case in list(c(0.01, 1e-4, 0.002), c(0.5, 0.1, 0.1), c(3, 0.6, 0.15))) {
      case <- setNames(as.list(case), c("variance", "evidence_tolerance", "sd_tolerance"))
      fit <- gp_fit(y ~ x, rows, kernel, ~0, variance = case$variance, method = "ml")
      expected <- compute_reference_softmax(rows$y, case$variance * kernel_matrix(kernel, rows$x))
      expect_within(c(logLik(fit)), expected$log_likelihood, case$evidence_tolerance)
      expected_sd <- sqrt(rowSums(contrasts %*% expected$covariance * contrasts))
      link <- predict(fit, type = "link", se.fit = TRUE)
      expect_relative(c(link$se.fit), expected_sd, case$sd_tolerance)
    }
  }
})

test_that("a multinomial fit without a process matches nnet::multinom()", {
  skip_if_not_installed("nnet")
  rows <- withr::with_seed(1, {
    x <- runif(300, -2, 2)
    logits <- cbind(-3 * x - 1.5, 0, 3 * x - 1.5)
    data.frame(x, g = gl(2, 1, 300), y = factor(max.col(logits - log(rexp(900)))), w = 1:3)
  })
  fit <- gp_fit(y ~ x, rows, kernel_matern(1), ~ x + g, NULL, 1e-10, w, method = "ml")
  peer <- nnet::multinom(y ~ x + g, rows, w, trace = FALSE, reltol = 1e-14, Hess = TRUE)
  errors <- sqrt(diag(vcov(peer)))
  expect_named(coef(fit), names(errors))
  # The remaining difference is the trend's prior, which has sd 50.
  expect_within(coef(fit), c(t(coef(peer))), 0.01, errors)
  expect_within(vcov(fit), vcov(peer), 2e-3, tcrossprod(errors))
  expect_within(c(logLik(fit)), c(logLik(peer)), 1e-3)
  expect_equal(attr(logLik(fit), "df"), attr(logLik(peer), "df"))
  new <- data.frame(x = c(-2, 0, 2), g = "1")
  expect_within(predict(fit, new), predict(peer, new, "probs"), 0.01)
})

test_that("a saturated multinomial fit has the observed class proportions", {
  counts <- rbind(c(30, 10, 20, 5), c(5, 40, 15, 10))
  rows <- data.frame(x = c(row(counts)), y = factor(c(col(counts))), w = c(counts))
  fit <- gp_fit(
    y ~ x,
    rows,
    kernel_matern(1),
    ~ factor(x),
    variance = 1e-10,
    weights = w,
    method = "ml"
  )
  proportions <- counts / rowSums(counts)
  expect_within(c(logLik(fit)), sum(counts * log(proportions)), 1e-4)
  expect_within(predict(fit, 1:2), proportions, 0.01)
  draws <- simulate(fit, 3000, seed = 1, newdata = 1:2)
  expect_within(Reduce(`+`, draws) / 3000, predict(fit, 1:2), 0.005)
  expect_relative(
    apply(simplify2array(as.list(draws)), 1:2, sd),
    predict(fit, 1:2, se.fit = TRUE)$se.fit,
    0.06
  )
  labels <- unlist(simulate(fit, 3000, seed = 1, newdata = 1, noise = TRUE))
  expect_within(c(table(labels)) / 3000, proportions[1, ], 0.03)
})

test_that("a multinomial fit is invariant to the order of the inputs, the levels and the rows", {
  rows <- iris[seq(1, 150, 2), ]
  fit <- gp_fit(Species ~ Sepal.Length + Sepal.Width, rows)
  probabilities <- predict(fit, rows)
  expect_identical(colnames(probabilities), levels(rows$Species))
  expect_within(rowSums(probabilities), 1, 1e-12)
  reordered_fits <- list(
    update(fit, Species ~ Sepal.Width + Sepal.Length),
    update(fit, data = transform(rows, Species = factor(Species, levels(Species)[c(2, 3, 1)]))),
    update(fit, data = rows[75:1, ])
  )
  # The order of the inputs changes the path of the search, but not its optimum.
  for (k in seq_along(reordered_fits)) {
    actual <- predict(reordered_fits[[k]], rows)[, levels(rows$Species)]
    expect_within(actual, probabilities, c(2e-3, 1e-5, 1e-9)[k])
    expect_within(AIC(reordered_fits[[k]]), AIC(fit), 0.01)
  }
})

test_that("a multinomial fit predicts labels, accepts new rows and rejects new classes", {
  fit <- gp_fit(Species ~ Petal.Length + Sepal.Width, iris, kernel_matern(c(2, 2)), variance = 10)
  expect_gt(mean(predict(fit, type = "class") == iris$Species), 0.93)
  character_fit <- update(fit, as.character(.) ~ ., family = "multinomial")
  expect_identical(
    predict(character_fit, iris[c(1, 150), ], type = "class"),
    c(`1` = "setosa", `150` = "virginica")
  )
  expect_rkhs_error(predict(fit, iris, interval = "prediction"), "no order")
  expect_rkhs_error(
    update(fit, newdata = transform(iris[1, ], Species = "rose")),
    "new class \"rose\""
  )
  updated <- update(fit, newdata = iris[c(1, 60), ])
  expect_identical(nobs(updated), 152L)
  refitted <- update(fit, data = iris[c(1:150, 1, 60), ])
  expect_within(predict(updated, iris), predict(refitted, iris), 1e-4)
})

test_that("leave-one-out for classes approximates refitting, and a fold may lack a class", {
  rows <- iris[c(1:2, 51:70, 101:125), ]
  for (method in c("ml", "bayes")) {
    fit <- gp_fit(Species ~ Sepal.Length, rows, kernel_matern(2), variance = 3, method = method)
    refits <- vapply(3:47, FUN.VALUE = 0, function(i) {
      predict(update(fit, data = rows[-i, ]), rows[i, ])[, as.character(rows$Species[i])]
    })
    expect_within(gp_loo(fit)$mean[-(1:2)], refits, 0.02)
    expect_true(is.finite(gp_cv(fit, rep(1:3, c(10, 25, 12)))$log_score))
  }
})

test_that("a `variance` near the smallest double gives the class frequencies", {
  fit <- gp_fit(Species ~ Sepal.Length, iris, kernel_matern(1), variance = 1e-300)
  expect_within(c(predict(fit, iris[1, ])), rep(1 / 3, 3), 1e-3)
})
