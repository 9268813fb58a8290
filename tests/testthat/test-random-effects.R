# Crossed and nested groupings, a random slope, replicates and weights.
simulate_grouped_data <- function(n = 90, seed = 1) {
  withr::with_seed(seed, {
    rows <- data.frame(
      a = runif(n),
      z = rnorm(n, 50, 10),
      g = sample(12, n, TRUE),
      k = sample(letters[1:5], n, TRUE)
    )
    rows <- cbind(
      rows[c(seq_len(n), 1:4), ],
      h = sample(2, n + 4, TRUE),
      w = sample(3, n + 4, TRUE)
    )
    rows$link <- sin(5 * rows$a) +
      rnorm(12, 0, 0.6)[rows$g] +
      rnorm(12, 0, 0.05)[rows$g] * (rows$z - 50) +
      rnorm(5, 0, 0.5)[factor(rows$k)] +
      rnorm(24, 0, 0.3)[2 * rows$g + rows$h - 2]
    cbind(
      rows,
      y = rows$link + rnorm(n + 4, 0, 0.3 / sqrt(rows$w)),
      count = rpois(n + 4, exp(1 + rows$link))
    )
  })
}

# The covariance of each term of `y ~ a + (z | g) + (1 | g:h) + (1 | k)`, from the fit's fields.
compute_term_covariances <- function(fit, p, q) {
  is_same_level <- \(name) outer(p[[name]], q[[name]], "==")
  list(
    process = if (is.null(fit$kernel)) {
      0 * is_same_level("g")
    } else {
      fit$variance * kernel_matrix(fit$kernel, p["a"], q["a"])
    },
    g = is_same_level("g") * (cbind(1, p$z) %*% fit$random$g %*% rbind(1, q$z)),
    `g:h` = is_same_level("g") * is_same_level("h") * c(fit$random$`g:h`),
    k = is_same_level("k") * c(fit$random$k)
  )
}

compute_mixed_reference <- function(fit, rows, new) {
  compute_covariance <- \(p, q) Reduce(`+`, compute_term_covariances(fit, p, q))
  gram <- compute_covariance(rows, rows) + diag(fit$noise_var / rows$w)
  compute_reference_posterior(
    gram,
    compute_covariance(rows, new),
    compute_covariance(new, new),
    rows$y,
    cbind(1, rows$z),
    cbind(1, new$z)
  )
}

rows <- simulate_grouped_data()
new <- rbind(
  rows[c(1, 2, 9), 1:5],
  data.frame(
    a = c(0.5, 0.6, 1.4, 0.2),
    z = 40:43,
    g = c(99, 99, 3, 4),
    k = c("a", "new", "new", "b"),
    h = c(1, 1, 7, 2)
  )
)
models <- list(
  dense = list(kernel_matern()),
  state_space = list(kernel_matern(nu = 1.5)),
  state_space = list(kernel_periodic(1.3, 1) * kernel_matern()),
  vecchia = list(kernel_matern(), neighbours = 200),
  low_rank = list(kernel_gaussian(), tolerance = 1e-14),
  sparse = list(kernel_matern(), tolerance = 1e-14),
  sparse = list(NULL)
)
fit_model_case <- function(i, response = quote(y), ...) {
  formula <- eval(bquote(.(response) ~ a + (z | g) + (1 | g:h) + (1 | k)))
  if (is.null(models[[i]][[1]])) {
    formula <- update(formula, . ~ . - a)
  }
  gp_fit(
    formula,
    rows,
    models[[i]][[1]],
    ~z,
    ...,
    solver = names(models)[i],
    control = models[[i]][-1]
  )
}

for (i in seq_along(models)) {
  test_that(paste("random effects match the dense reference on", names(models)[i], i), {
    fit <- do.call(fit_model_case, list(i, weights = rows$w, method = "reml"))
    expect_true(fit$converged)
    expected <- compute_mixed_reference(fit, rows, new)
    actual <- predict(fit, new, cov = TRUE)
    expect_within(
      c(logLik(fit), coef(fit), vcov(fit)),
      c(expected$reml, expected$beta, expected$trend_cov),
      1e-6
    )
    expect_within(c(actual$fit, actual$cov), c(expected$mean, expected$cov), 1e-6)
    expect_within(predict(fit, new, se.fit = TRUE)$se.fit, sqrt(diag(expected$cov)), 1e-6)
    expect_within(fitted(fit), compute_mixed_reference(fit, rows, rows)$mean, 1e-6)
    expect_within(
      gp_loo(fit)$mean[c(1, 7)],
      sapply(c(1, 7), \(k) compute_mixed_reference(fit, rows[-k, ], rows[k, ])$mean),
      1e-6
    )

    terms <- predict(fit, new, type = "terms")
    expect_within(rowSums(terms), expected$mean, 1e-6)
    expect_identical(terms[4:5, "g"], c(0, 0), ignore_attr = TRUE)
    expect_within(
      terms[1:3, "g"],
      rowSums(ranef(fit)$g[as.character(new$g[1:3]), ] * cbind(1, new$z[1:3])),
      1e-9
    )
    expect_within(
      predict(fit, new, average = 1, se.fit = TRUE)$se.fit,
      sqrt(mean(expected$cov)),
      1e-6
    )

    draws <- simulate_matrix(fit, 20000, seed = 1, newdata = new)
    expect_within(rowMeans(draws), actual$fit, 0.04, actual$se.fit)
    expect_within(cov(t(draws)), actual$cov, 0.05, tcrossprod(actual$se.fit))

    added <- cbind(new[4:5, ], w = 1, link = 0, y = 1:2, count = 0)
    updated <- update(fit, newdata = added, weights = 1)
    expect_within(
      predict(updated, new),
      compute_mixed_reference(fit, rbind(rows, added), new)$mean,
      1e-6
    )
    expect_identical(predict(unserialize(serialize(fit, NULL)), new), predict(fit, new))
  })

  test_that(paste("the gradient with random effects is correct on", names(models)[i], i), {
    counts <- fit_model_case(i, quote(count), family = poisson, method = "ml")
    for (fit in list(fit_model_case(i, method = "reml"), counts)) {
      setup <- build_gp_setup(fit$data, fit$spec)
      model <- replace(setup$model, "solver", get_predictor(fit)$estimate["solver"])
      table <- drop_prior(build_parameter_table(setup, model))
      theta <- -0.5 + 0.3 * sin(seq_along(table$lower))
      values <- evaluate_objective(
        model,
        table,
        theta + cbind(0, diag(1e-3, length(theta)), diag(-1e-3, length(theta)))
      )
      finite_differences <- c(matrix(values[-1], ncol = 2) %*% c(500, -500))
      expect_within(
        compute_quadratic_model(model, table, theta)$gradient,
        finite_differences,
        1e-3,
        1 + abs(finite_differences)
      )
    }
  })
}

test_that("non-Gaussian random effects match the reference Laplace approximation", {
  for (i in c(1, 2, 4, 6, 7)) {
    fit <- fit_model_case(i, quote(count), family = poisson, method = "ml")
    covariance <- Reduce(`+`, compute_term_covariances(fit, rows, rows))
    counts <- data.frame(y = rows$count, w = 1)
    expected <- compute_reference_laplace(
      test_families$poisson,
      counts,
      covariance,
      drop(cbind(1, rows$z) %*% coef(fit))
    )
    expect_within(logLik(fit), expected$log_lik, 2e-3)
    expect_within(predict(fit, type = "link"), expected$mode, 5e-3)
  }
})

test_that("models with only random effects match lmer()", {
  skip_if_not_installed("lme4")
  cases <- list(
    list(Reaction ~ (Days | Subject), ~Days, lme4::sleepstudy),
    list(Reaction ~ (Days || Subject), ~Days, lme4::sleepstudy),
    list(diameter ~ (1 | plate) + (1 | sample), ~1, lme4::Penicillin),
    list(strength ~ (1 | batch / cask), ~1, lme4::Pastes),
    list(Yield ~ (1 | Batch), ~1, lme4::Dyestuff2),
    list(score ~ (0 + Machine | Worker), ~Machine, as.data.frame(nlme::Machines)),
    list(y ~ (1 | s) + (1 | d) + (1 | dept:service), ~service, lme4::InstEval[1:3000, ])
  )
  for (case in cases) {
    for (method in c("ml", "reml")) {
      fit <- gp_fit(case[[1]], case[[3]], trend = case[[2]], method = method)
      lmer_formula <- update(case[[1]], paste(". ~ . +", case[[2]][2]))
      peer <- suppressMessages(lme4::lmer(lmer_formula, case[[3]], REML = method == "reml"))
      expect_within(logLik(fit), logLik(peer), 2e-3)
      expect_equal(attr(logLik(fit), "df"), attr(logLik(peer), "df"))
      errors <- sqrt(diag(as.matrix(vcov(peer))))
      expect_within(coef(fit), lme4::fixef(peer), 0.005, errors)
      expect_relative(c(sqrt(diag(vcov(fit))), sigma(fit)), c(errors, sigma(peer)), 0.01)
      variances <- \(matrices) sort(unlist(lapply(matrices, diag)))
      expect_within(
        variances(fit$random),
        variances(lme4::VarCorr(peer)),
        0.01,
        0.3 * sigma(peer)^2 + variances(fit$random)
      )
      for (name in names(fit$random)) {
        reference <- lme4::ranef(peer)[[name]]
        expect_within(
          as.matrix(ranef(fit)[[name]][rownames(reference), ]),
          as.matrix(reference),
          0.01,
          sigma(peer)
        )
      }
    }
  }
})

test_that("non-Gaussian models with only random effects match glmer()", {
  skip_if_not_installed("lme4")
  cases <- list(
    list(cbind(incidence, size - incidence) ~ (1 | herd), ~period, lme4::cbpp, binomial),
    list(TICKS ~ (1 | BROOD) + (1 | INDEX) + (1 | LOCATION), ~YEAR, lme4::grouseticks, poisson)
  )
  for (case in cases) {
    fit <- gp_fit(case[[1]], case[[3]], trend = case[[2]], family = case[[4]], method = "ml")
    peer <- lme4::glmer(update(case[[1]], paste(". ~ . +", case[[2]][2])), case[[3]], case[[4]])
    expect_within(logLik(fit), logLik(peer), 0.02)
    errors <- sqrt(diag(as.matrix(vcov(peer))))
    expect_within(coef(fit), lme4::fixef(peer), 0.02, errors)
    expect_relative(sqrt(diag(vcov(fit))), errors, 0.03)
    expect_relative(unlist(fit$random), unlist(lme4::VarCorr(peer))[names(fit$random)], 0.03)
  }
})

test_that("variance components and their errors match the balanced one-way closed form", {
  layout <- withr::with_seed(
    1,
    data.frame(g = gl(30, 5), y = rep(rnorm(30, 0, 2), each = 5) + rnorm(150))
  )
  fit <- gp_fit(y ~ (1 | g), layout, method = "reml")
  mean_squares <- anova(lm(y ~ g, layout))$`Mean Sq`
  expect_relative(coef(fit, "kernel"), c(mean_squares[2], diff(rev(mean_squares)) / 5), 1e-3)
  variances <- 2 * mean_squares^2 / c(29, 120)
  expect_relative(diag(vcov(fit, "kernel")), c(variances[2], sum(variances) / 25), 0.01)
})

test_that("fits are invariant to units, offsets, level labels and row order", {
  fit <- gp_fit(y ~ a + (z | g), rows)
  transformed <- transform(rows, z = 1e6 * z + 1e9, y = 1000 * y, g = paste0("{", 100 - g, "}"))[
    rev(seq_len(nrow(rows))),
  ]
  other <- gp_fit(y ~ a + (z | g), transformed)
  expect_within(rev(fitted(other)) / 1000, fitted(fit), 1e-3)
  expect_relative(other$random$g[2, 2] * 1e6, fit$random$g[2, 2], 0.01)
})

test_that("groupings follow R's conventions", {
  incomplete <- transform(rows[c("a", "g", "y")], g = replace(g * 1e5, 3, NA))
  fit <- gp_fit(y ~ . + (1 | g), incomplete, na.action = na.exclude, subset = g != 2e5 | is.na(g))
  expect_identical(fit$data$inputs$names, "a")
  expect_identical(sum(is.na(fitted(fit))), 1L)
  expect_false("200000" %in% rownames(ranef(fit)$g))
  expect_identical(
    predict(fit, data.frame(a = 0.5, g = "100000")),
    predict(fit, data.frame(a = 0.5, g = 100000L))
  )
  expect_equal(predict(fit, list(a = 0.5, g = NA)), predict(fit, list(a = 0.5), re.form = NA))
  expect_named(augment(fit), c("a", "g", "y", ".fitted", ".resid"))
  expect_output(print(summary(fit)), "g \\(11 levels\\)")
  expect_lt(gp_cv(fit, 3)$rmse, gp_cv(update(fit, . ~ a), 3)$rmse)
  for (type in c("auto", "terms", "effects", "variogram", "diagnostics")) {
    expect_plot_output(plot(fit, type))
  }
  effects_only_fit <- gp_fit(y ~ (z | g), rows, trend = ~a)
  expect_output(print(summary(effects_only_fit)), "Mixed model")
  expect_plot_output(plot(effects_only_fit))
  expect_identical(unique(gp_effects(effects_only_fit)$input), "a")
  limits <- confint(effects_only_fit, which = "kernel")["cor[g: (Intercept), z]", ]
  expect_true(all(abs(limits) < 1))
  expect_gt(gp_cv(effects_only_fit, rows$g %% 3, refit = FALSE)$coverage, 0.8)
})

test_that("errors for invalid groupings name the cause", {
  rows$id <- seq_len(nrow(rows))
  expect_rkhs_error(gp_fit(y ~ a + (1 | id), rows), "Each level of `id` has one row")
  expect_rkhs_error(gp_fit(y ~ a + (1 | h), rows, subset = h == 1), "`h` needs at least two levels")
  expect_rkhs_error(gp_fit(y ~ (z + I(2 * z) | g), rows), "collinear with the others")
  expect_rkhs_error(gp_fit(y ~ a:(1 | g), rows), "a separate term")
  expect_rkhs_error(gp_fit(y ~ (1 | nowhere), rows), "no variable")
  expect_rkhs_error(
    gp_fit(y ~ (1 | g), rows, kernel_matern()),
    "`kernel` and `variance` must be NULL"
  )
  expect_rkhs_error(gp_fit(y ~ a + (1 | g), rows[1:80, ], noise_var = 0), "zero noise variance")
  expect_rkhs_error(gp_fit(y ~ a, rows, solver = "sparse"), "random effects")
  expect_rkhs_error(sobolev_fit(y ~ a + (1 | g), rows), "random effect")
  expect_rkhs_error(
    predict(gp_fit(y ~ a + (1 | g), rows), data.frame(a = 1)),
    "lacks the column `g`"
  )
  expect_rkhs_error(ranef(gp_fit(y ~ a, rows)), "no random effects")
})

test_that("the sparse solver handles many levels and matches the dense optimum", {
  withr::local_seed(2)
  many_level_data <- data.frame(
    a = runif(900),
    g = sample(150, 900, TRUE),
    k = sample(40, 900, TRUE)
  )
  many_level_data$y <- sin(6 * many_level_data$a) +
    rnorm(150)[many_level_data$g] +
    rnorm(40, 0, 0.5)[many_level_data$k] +
    rnorm(900, 0, 0.5)
  fit <- gp_fit(y ~ a + (1 | g) + (1 | k), many_level_data, kernel_matern())
  dense <- update(fit, solver = "dense")
  expect_identical(fit$solver, "sparse")
  expect_within(logLik(fit), logLik(dense), 0.05)
  expect_same_posterior(fit, dense, transform(many_level_data[1:50, ], g = rev(g)), 3e-3)
})
