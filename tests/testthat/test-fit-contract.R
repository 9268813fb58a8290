# Identities between the methods of a fit, which every model must satisfy.

row_count <- 36

contract_rows <- withr::with_seed(1, {
  rows <- data.frame(a = runif(row_count), b = runif(row_count), g = gl(6, 1, row_count))
  within(rows, {
    eta <- sin(5 * a) + b + rnorm(6, 0, 0.5)[g]
    y <- eta + rnorm(row_count, 0, 0.1 + 0.3 * a)
    y2 <- cos(4 * a) + y - eta + rnorm(row_count, 0, 0.05)
    incomplete <- replace(-2 * eta + rnorm(row_count, 0, 0.1), 11:20, NA)
    curves <- outer(y, 1:7) + rnorm(7 * row_count, 0, 0.01)
    exposure <- runif(row_count, 5, 50)
    count <- rpois(row_count, exposure * exp(eta - 2))
    count2 <- rpois(row_count, exp(1 - eta))
    amount <- rgamma(row_count, 4, 4 / exp(eta))
    proportion <- rbeta(row_count, 20 * plogis(eta), 20 * plogis(-eta))
    is_case <- runif(row_count) < plogis(2 * eta - 1)
    is_high <- a > 0.5
    class <- cut(rank(y + b), 3, c("u", "v", "w"))
    grade <- as.ordered(class)
    frequency <- sample(c(1, 1, 6), row_count, TRUE) + 4 * (b > 0.7)
    time <- as.POSIXct("2024-03-01", tz = "UTC") + round(1e6 * a)
    day <- as.POSIXct("2024-03-01", tz = "UTC") + 86400 * as.integer(g)
    lon <- (350 + 20 * a) %% 360 - 180
    lat <- 15 * b - 25
  })
})

# The arguments of gp_fit(). Choosing a kernel is slow, so most models are given one.
define_model <- function(formula, ..., kernel = kernel_matern()) {
  list(formula = formula, kernel = kernel, ...)
}

contract_models <- list(
  gaussian = define_model(y ~ a + b, kernel = NULL),
  factor_input = define_model(y ~ a + g),
  time_input = define_model(y ~ time + b),
  sphere = define_model(y ~ lonlat(lon, lat)),
  derived_input = define_model(y ~ a + I(a^2) + b),
  date_groups = define_model(y ~ a + b + (1 | day)),
  random_slopes = define_model(y ~ a + (b | g)),
  noise_formula = define_model(y ~ a + b, noise_var = ~a),
  exposure = define_model(count ~ a + b + offset(log(exposure)), family = "poisson"),
  overdispersed = define_model(count ~ a + b, family = "negative_binomial"),
  frequencies = define_model(is_case ~ a + b, weights = quote(frequency)),
  separated = define_model(is_high ~ a + b),
  probit = define_model(is_case ~ a, family = binomial("probit")),
  cloglog = define_model(is_case ~ a, family = binomial("cloglog"), method = "ml"),
  beta = define_model(proportion ~ a + b, family = "beta"),
  gamma_groups = define_model(amount ~ a + (1 | g), family = Gamma("log")),
  student_groups = define_model(y ~ (1 | g), trend = ~a, family = "student", kernel = NULL),
  student_scale = define_model(y ~ a + b, family = "student", noise_var = ~a),
  additive = define_model(y ~ s(a) + s(b) + (1 | g), kernel = NULL),
  additive_counts = define_model(
    count ~ s(a) + b + offset(log(exposure)),
    family = "negative_binomial",
    kernel = NULL
  ),
  ordinal = define_model(grade ~ a + b),
  classes = define_model(class ~ a + b),
  separate_outputs = define_model(cbind(y, incomplete) ~ a + (1 | g)),
  mixed_outputs = define_model(cbind(y, y2) ~ a + b),
  stacked_outputs = define_model(cbind(y, incomplete) ~ a + b),
  component_outputs = define_model(curves ~ a + b),
  count_outputs = define_model(cbind(count, count2) ~ a + b, family = "poisson")
)

fit_contract_model <- function(model, rows = contract_rows) {
  do.call(gp_fit, c(model[1], list(data = rows), model[-1]))
}

contract_fits <- new.env()

get_contract_fit <- function(name) {
  contract_fits[[name]] <- contract_fits[[name]] %||% fit_contract_model(contract_models[[name]])
}

# `tolerance` is relative to the largest expected value.
expect_same_values <- function(actual, expected, tolerance = 1e-6) {
  expect_length(actual, length(expected))
  expect_within(c(actual), c(expected), tolerance, max(abs(expected)))
}

select_rows <- function(values, index) as.matrix(values)[index, ]

reverse_terms <- function(formula) {
  split_sum <- function(expr) {
    is_sum <- is.call(expr) && identical(expr[[1]], quote(`+`))
    if (is_sum) c(split_sum(expr[[2]]), expr[[3]]) else list(expr)
  }
  formula[[3]] <- Reduce(\(left, right) call("+", left, right), rev(split_sum(formula[[3]])))
  formula
}

# Whether `a` is an input, and a row needs no variables other than the inputs.
has_only_inputs <- function(fit) {
  "a" %in% fit$data$inputs$names && !grepl("[|]|offset", deparse1(formula(fit)))
}

# Each property has expectations about the `fit` of a `model` to `rows`.
contract_properties <- list(
  "predicts its fitted values, for all rows and for one" = function(fit, model, rows) {
    expect_same_values(predict(fit, rows), fitted(fit))
    expect_same_values(predict(fit, rows[2, ]), select_rows(fitted(fit), 2))
  },
  "is invariant to the time zone of an input" = function(fit, model, rows) {
    for (j in which(vapply(rows, inherits, NA, "POSIXct"))) {
      attr(rows[[j]], "tzone") <- "Asia/Tokyo"
    }
    expect_same_values(predict(fit, rows), fitted(fit))
  },
  "is invariant to the order of the rows" = function(fit, model, rows) {
    reversed <- fit_contract_model(model, rows[row_count:1, ])
    expect_same_values(fitted(reversed), select_rows(fitted(fit), row_count:1), 1e-3)
  },
  "is invariant to the order of the terms" = function(fit, model, rows) {
    model$formula <- reverse_terms(model$formula)
    expect_same_values(fitted(fit_contract_model(model, rows)), fitted(fit), 0.02)
  },
  "has the squared `se.fit` on the diagonal of `cov`" = function(fit, model, rows) {
    predict_link <- \(...) predict(fit, rows[1:9, ], type = "link", ...)
    expected <- predict_link(se.fit = TRUE)$se.fit
    expect_same_values(sqrt(diag(predict_link(cov = TRUE)$cov)), expected, 1e-3)
  },
  "has draws that average to its predictions" = function(fit, model, rows) {
    draws <- simulate(fit, 2000, 1, newdata = rows[1:5, ], noise = FALSE)
    means <- rowMeans(matrix(unlist(draws, use.names = FALSE), ncol = 2000))
    expect_same_values(means, predict(fit, rows[1:5, ]), 0.04)
  },
  "accepts new rows, with and without re-estimation" = function(fit, model, rows) {
    partial <- fit_contract_model(model, rows[1:30, ])
    added <- rows[-(1:30), ]
    add_rows <- \(...) update(partial, newdata = added, weights = eval(model$weights, added), ...)
    expect_identical(nobs(add_rows()), nobs(fit))
    expect_same_values(fitted(add_rows(refit = TRUE)), fitted(fit), 0.05)
  },
  "is unchanged by serialisation" = function(fit, model, rows) {
    restored <- unserialize(serialize(fit, NULL))
    expect_identical(predict(restored, rows), predict(fit, rows))
  },
  "has consistent summaries and a plot" = function(fit, model, rows) {
    expect_output(print(summary(fit)), "coverage|Leave-one-out")
    expect_s3_class(gp_check(fit), "rkhs_check")
    expect_equal(tidy(fit)$estimate[seq_along(coef(fit))], c(coef(fit)), ignore_attr = TRUE)
    expect_equal(nrow(augment(fit)), row_count)
    # The default grid of a map has thousands of points.
    is_map <- identical(fit$data$inputs$names, c("a", "b")) && is.null(fit$random)
    grid <- if (is_map) expand.grid(a = 0:5 / 5, b = 0:5 / 5, exposure = 1)
    expect_plot_output(plot(fit, newdata = grid))
  }
)

expect_averaged_effects <- function(fit) {
  effects <- gp_effects(fit, "a")[c(2, 15), ]
  expected <- vapply(effects$value, FUN.VALUE = 0, function(value) {
    predicted <- predict(fit, transform(contract_rows, a = value))
    weighted.mean(predicted, weights(fit) %||% rep(1, row_count))
  })
  expect_same_values(effects$fit, expected, 0.02)
}

for (name in names(contract_models)) {
  for (property in names(contract_properties)) {
    test_that(paste("the model", name, property), {
      contract_properties[[property]](
        get_contract_fit(name),
        contract_models[[name]],
        contract_rows
      )
    })
  }
}

test_that("effects are averages of predictions, and a suggested point has a prediction", {
  fits <- lapply(names(contract_models), get_contract_fit)
  fits <- Filter(\(fit) NCOL(fitted(fit)) == 1 && has_only_inputs(fit), fits)
  expect_gte(length(fits), 10)
  for (fit in fits) {
    expect_averaged_effects(fit)
    expect_true(is.finite(predict(fit, gp_suggest(fit, criterion = "variance"))))
  }
})

test_that("the contract has a model for every family, kind of term and arrangement of outputs", {
  fits <- lapply(names(contract_models), get_contract_fit)
  families <- names(Filter(\(family) !isTRUE(family$is_retired), response_families))
  expect_setequal(vapply(fits, \(fit) fit$data$family %||% "gaussian", ""), families)
  has_arrangement <- \(pattern) \(fit) any(grepl(pattern, fit$loadings$description))
  predicates <- list(
    factor_input = \(fit) any(fit$data$inputs$categorical == 1),
    time_input = \(fit) any(vapply(fit$data$inputs$types, inherits, NA, "POSIXct")),
    sphere = \(fit) !is.null(fit$data$inputs$sphere),
    random_intercept = \(fit) any(lengths(fit$random) == 1),
    random_slope = \(fit) any(lengths(fit$random) > 1),
    smooth_term = \(fit) has_smooth_terms(fit$data),
    no_process = \(fit) !has_process(fit$data),
    trend = \(fit) length(fit$data$trend$names) > 1,
    offset = \(fit) has_offsets(fit$data),
    weights = \(fit) !is.null(weights(fit)),
    dispersion = \(fit) !is.null(get_dispersion_predictor(fit)),
    separate_outputs = has_arrangement("each fitted alone"),
    mixed_outputs = has_arrangement("linear combinations"),
    stacked_outputs = has_arrangement("fitted jointly"),
    component_outputs = has_arrangement("principal component")
  )
  is_covered <- vapply(predicates, \(predicate) any(vapply(fits, predicate, NA)), NA)
  expect_identical(names(which(!is_covered)), character())
})

# Each maps numbers in [0, 1], or the codes 1 to 3, to a column of some class.
continuous_classes <- list(
  double = \(x) 1 + 9 * x,
  integer = \(x) as.integer(1 + 900 * x),
  Date = \(x) as.Date("2024-01-01") + round(900 * x),
  POSIXct = \(x) as.POSIXct("2024-03-01", tz = "Europe/Paris") + round(1e7 * x),
  difftime = \(x) as.difftime(1 + 9 * x, units = "hours"),
  units = \(x) {
    if (requireNamespace("units", quietly = TRUE)) units::set_units(1 + x, "km") else 1 + x
  },
  integer64 = \(x) {
    if (requireNamespace("bit64", quietly = TRUE)) bit64::as.integer64(1e10 * (1 + x)) else 1 + x
  }
)

discrete_classes <- list(
  character = \(k) c("b c", "a", "d:e")[k],
  logical = \(k) k == 1,
  ordered = \(k) ordered(k, 0:3, c("none", "low", "mid", "high")),
  integer = \(k) c(50000L, 100000L, 200000L)[k],
  identifier = \(k) 1e15 + k,
  Date = \(k) as.Date("2024-01-01") + 7 * k
)

# A random `model` of the `rows`, whose continuous variable and discrete one have the `names`.
draw_contract_case <- function(is_additive = FALSE) {
  draw <- \(choices) choices[[sample.int(length(choices), 1)]]
  names <- draw(list(c("u", "k"), c("my var", "2nd"), c("x-1", "if"), c("value", "weights")))
  rows <- contract_rows
  rows[[names[1]]] <- draw(continuous_classes)(rows$a)
  rows[[names[2]]] <- draw(discrete_classes)(rep(1:3, each = 2, length.out = row_count))
  likelihood <- draw(list(
    c("y", "gaussian"),
    c("y", "student"),
    c("count", "poisson"),
    c("count", "negative_binomial"),
    c("is_case", "binomial"),
    c("proportion", "beta"),
    c("grade", "ordinal")
  ))
  inputs <- draw(c(
    "U + b",
    "log(as.double(U)) + b",
    "U + I(as.double(U)^2)",
    "poly(as.double(U), 2)"
  ))
  discrete <- draw(list(
    c("+ factor(K)", "1"),
    c("+ (1 | K)", "1"),
    c("", "factor(K)"),
    c("+ (1 | g)", "b + factor(K)")
  ))
  offset <- draw(c("none", "term", "argument"))
  parse_formula <- function(...) {
    symbols <- setNames(lapply(names, as.name), c("U", "K"))
    eval(do.call(substitute, list(str2lang(paste(...)), symbols)), globalenv())
  }
  offset_term <- if (offset == "term") "+ offset(log(exposure) / 4)"
  model <- define_model(
    parse_formula(likelihood[1], "~", inputs, discrete[1], offset_term),
    trend = parse_formula("~", discrete[2]),
    family = likelihood[2],
    method = "ml"
  )
  model$offset <- if (offset == "argument") quote(log(exposure) / 4)
  model$weights <- draw(list(NULL, quote(frequency)))
  if (is_additive) {
    smooth_terms <- draw(c(
      "s(U) + s(b)",
      "s(log(as.double(U))) + b",
      "te(U, b)",
      "s(U) + s(b, by = lat)",
      "s(U, by = factor(K)) + factor(K)",
      "s(U) + s(b, factor(K), bs = 'fs')"
    ))
    formula <- parse_formula(likelihood[1], "~", smooth_terms, discrete[1], offset_term)
    model[c("formula", "kernel", "trend")] <- list(formula, NULL, NULL)
    model <- Filter(Negate(is.null), model)
  }
  list(model = model, rows = rows, names = names)
}

expect_consistent_variables <- function(fit, case) {
  rows <- case$rows
  family <- get_response_family(fit$data)
  weights <- (if (is_discrete_family(family)) weights(fit)) %||% rep(1, row_count)
  for (name in intersect(case$names, new_effect_request(get_user_variables(fit$data))$inputs)) {
    effects <- gp_effects(fit, name)
    # The first value of the grid is the smallest in the data.
    column <- case$rows[[name]]
    rows <- replace(case$rows, name, list(rep(sort(column)[1], row_count)))
    expected <- weights %*% predict(fit, rows, re.form = NA) / sum(weights)
    expect_same_values(effects$fit[effects$value == effects$value[1]], expected)
  }
  point <- gp_suggest(fit)
  expect_true(all(is.finite(expect_silent(predict(fit, point)))))
  column <- as_standard_column(case$rows[[case$names[1]]])
  expect_identical(class(point[[case$names[1]]]), class(column))
}

# Set RKHS_CONTRACT_SEEDS to an expression such as -100:100 to test more models. Those of negative
# seeds have smooth terms.
for (seed in eval(str2lang(Sys.getenv("RKHS_CONTRACT_SEEDS", "c(1, 2, 35, -2, -5)")))) {
  test_that(paste("the random model of seed", seed, "has every property"), {
    case <- withr::with_seed(seed, draw_contract_case(is_additive = seed < 0))
    fit <- fit_contract_model(case$model, case$rows)
    for (property in contract_properties) {
      property(fit, case$model, case$rows)
    }
    expect_consistent_variables(fit, case)
  })
}
