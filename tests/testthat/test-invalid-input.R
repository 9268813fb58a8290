# As from R 4.3 on, `&&` on a vector is an error; `R CMD check` would have it abort.
withr::local_envvar(`_R_CHECK_LENGTH_1_LOGIC2_` = "true")

invalid_values <- list(
  null = NULL,
  na = NA,
  na_real = NA_real_,
  nan = NaN,
  inf = Inf,
  minus_inf = -Inf,
  minus_one = -1,
  zero = 0,
  half = 0.5,
  tiny = 1e-300,
  huge = 1e300,
  beyond_integer = 2^31,
  three = 3L,
  true = TRUE,
  empty_string = "",
  format_string = "a{b}%s",
  na_string = NA_character_,
  no_numbers = numeric(),
  no_strings = character(),
  partly_na = c(1, NA),
  unsorted = c(3, 1, 2),
  complex = 1i,
  raw = as.raw(1),
  empty_list = list(),
  mixed_list = list(1, "a"),
  factor = factor(c("u", "v")),
  matrix = matrix(1:4, 2),
  no_rows = matrix(0, 0, 2),
  array = array(0, c(1, 1, 1)),
  empty_frame = data.frame(),
  text_frame = data.frame(a = "u"),
  date = as.Date("2020-01-01"),
  primitive = sum,
  text_function = function(...) "a",
  failing_function = function(...) stop("no"),
  symbol = quote(a),
  formula = y ~ nowhere,
  environment = emptyenv()
)

# A valid call of each function, whose arguments the test replaces one at a time.
build_valid_calls <- function() {
  fits <- get_example_fits()
  data <- simulate_toy_data(12)
  kernel <- kernel_gaussian(1)
  x_1d <- data$x[, 1]
  new_call_case <- function(fun, ...) list(fun = fun, arguments = list(...))
  new_method_case <- function(generic, class, ...) new_call_case(getS3method(generic, class), ...)
  # These skip kernel selection and the mixture, which the `gp_fit` and `gp_series` cases run.
  new_fit_case <- function(class, ...) {
    new_method_case("gp_fit", class, ..., kernel = kernel_matern(), method = "ml")
  }
  calls <- list(
    blue_weights = new_call_case(blue_weights, kernel, 3),
    carleman_sum = new_call_case(carleman_sum, kernel, 3),
    contains_polynomial = new_call_case(contains_polynomial, kernel),
    correlated_null = new_call_case(correlated_null, qnorm(ppoints(30))),
    correlated_shrink = new_call_case(correlated_shrink, qnorm(ppoints(30)), 1),
    gaussian_derivative = new_call_case(gaussian_derivative, 1, 2),
    gp_anova = new_call_case(\(other) anova(fits$dense, other), fits$dense),
    gp_check = new_call_case(gp_check, fits$dense),
    gp_cv = new_call_case(gp_cv, fits$dense, folds = 2),
    gp_effects = new_call_case(gp_effects, fits$rotated),
    gp_series = new_method_case("gp_fit", "ts", ts(data$y, frequency = 4)),
    gp_outputs = new_fit_case("default", x_1d, cbind(data$y, x_1d)),
    gp_grouped = new_fit_case("formula", mpg ~ wt + (1 | cyl), mtcars),
    gp_fit = new_method_case("gp_fit", "default", data$x, data$y),
    gp_formula = new_fit_case("formula", dist ~ speed, cars),
    gp_counts = new_fit_case("default", x_1d, rep(0:3, 3), family = poisson),
    gp_classes = new_fit_case("formula", factor(cyl) ~ wt, mtcars),
    gp_optimize = new_call_case(gp_optimize, \(x) sum(unlist(x)^2), -1, 1, 5),
    gp_sobol = new_call_case(gp_sobol, fits$low_rank),
    gp_suggest = new_call_case(gp_suggest, fits$low_rank),
    gp_loo = new_call_case(gp_loo, fits$dense),
    hankel_det = new_call_case(hankel_det, kernel, 3),
    hankel_ratio = new_call_case(hankel_ratio, kernel, 3),
    hermite_delta = new_call_case(hermite_delta, 1, 0, 5),
    hermite_delta_cdf = new_call_case(hermite_delta_cdf, 1, 0, 5),
    hermite_poly = new_call_case(hermite_poly, 1, 5),
    kernel_custom = new_call_case(kernel_custom, tcrossprod),
    kernel_matrix = new_call_case(kernel_matrix, kernel, 1:3),
    lonlat = new_call_case(lonlat, 1, 2),
    moment_problem = new_call_case(moment_problem, kernel, 10),
    moment_recurrence = new_call_case(moment_recurrence, kernel, 3),
    plot_hermite_delta = new_call_case(plot_hermite_delta, 0, 5),
    ranef = new_call_case(ranef.rkhs_gp, fits$mixed),
    rkhs_norm = new_call_case(rkhs_norm, exp, kernel, n = c(3, 6)),
    sobolev_fit = new_method_case("sobolev_fit", "default", x_1d, data$y),
    sobolev_formula = new_method_case("sobolev_fit", "formula", dist ~ speed, cars),
    sobolev_representer = new_call_case(sobolev_representer, 0.3),
    spectral_density = new_call_case(spectral_density, kernel, 1),
    spectral_moments = new_call_case(spectral_moments, kernel, 3),
    state_price_density = new_call_case(
      state_price_density,
      build_lognormal_calls(),
      forward = 100,
      discount = 1,
      chi = 1e-6
    ),
    augment = new_method_case("augment", "rkhs_gp", fits$dense),
    confint = new_method_case("confint", "rkhs_gp", fits$dense),
    plot = new_method_case("plot", "rkhs_gp", fits$sobolev),
    predict = new_method_case("predict", "rkhs_gp", fits$dense, data$new),
    predict_counts = new_method_case(
      "predict",
      "rkhs_gp",
      fits$counts,
      0.5,
      interval = "prediction"
    ),
    predict_classes = new_method_case(
      "predict",
      "rkhs_gp",
      fits$classes,
      0.5,
      interval = "confidence"
    ),
    predict_outputs = new_method_case(
      "predict",
      "rkhs_gp",
      fits$stacked,
      0.5,
      interval = "prediction"
    ),
    predict_series = new_method_case("predict", "rkhs_gp", fits$series, n.ahead = 2),
    predict_average = new_method_case("predict", "rkhs_gp", fits$mixed, average = 1, se.fit = TRUE),
    predict_noise = new_method_case("predict", "rkhs_gp", fits$changing, 0.5, type = "noise"),
    simulate_counts = new_method_case("simulate", "rkhs_gp", fits$counts, noise = TRUE),
    update_counts = new_method_case("update", "rkhs_gp", fits$counts, newdata = 0.5, newy = 1),
    predict_null = new_method_case("predict", "rkhs_null", fits$null, 1),
    predict_shaped = new_method_case("predict", "rkhs_gp", fits$shaped, 0.5),
    predict_density = new_method_case("predict", "rkhs_spd", fits$density, 100),
    predict_representer = new_method_case(
      "predict",
      "rkhs_representer",
      sobolev_representer(0.3),
      0.5
    ),
    simulate = new_method_case("simulate", "rkhs_gp", fits$dense),
    update = new_method_case("update", "rkhs_gp", fits$state_space, newdata = 0.5, newy = 1)
  )
  constructors <- setdiff(paste0("kernel_", names(families)), names(calls))
  c(calls, lapply(setNames(nm = constructors), \(name) new_call_case(get(name))))
}

# Known defects: errors for these arguments whose message does not name the argument.
unnamed_errors <- c(
  "^gp_(grouped|formula|classes) data|^sobolev_formula data" = "^Cannot evaluate `formula`",
  " subset" = "^An input of the Sobolev|^The grouping `cyl`|^The response `factor",
  "^predict_average newdata" = "^`average` must have",
  "^rkhs_norm domain" = "^`f` must return"
)

# The numbers that a user would read from `result`.
extract_numbers <- function(result) {
  if (inherits(result, "rkhs_gp")) {
    result <- fitted(result)
  } else if (inherits(result, "rkhs_spd")) {
    result <- collect_predictions(result)
  } else if (inherits(result, c("rkhs_null", "rkhs_representer"))) {
    result <- predict(result, 0.5)
  } else if (inherits(result, "rkhs_shrink")) {
    result <- as.data.frame(result)
  } else if (inherits(result, "rkhs_kernel")) {
    return(nchar(format(result))) # free parameters are NA, so a kernel only has to be printable
  } else if (!is.null(result) && is.list(result) && "history" %in% names(result)) {
    result <- result$history$value
  }
  if (is.list(result)) {
    result <- unclass(result)
    result[["df"]] <- NULL # infinite for normal intervals
    unlist(lapply(result, extract_numbers), use.names = FALSE)
  } else if (is.numeric(result)) {
    as.double(result)
  }
}

# One of the outcomes of reference/accepted_values.csv, or else a description of the problem:
#   finite    the result has numbers, all finite
#   empty     it has no numbers
#   missing   it has NA, or NaN that a warning or a NaN argument explains
#   infinite  it has an infinite number and no NA
# The file also lists known defects, as "unusable" (reading the result raises an error) or "a silent
# NaN".
classify_result <- function(result, allows_nan) {
  numbers <- tryCatch(suppressWarnings(extract_numbers(result)), error = identity)
  if (inherits(numbers, "error")) {
    "unusable"
  } else if (any(is.nan(numbers)) && !allows_nan) {
    "a silent NaN"
  } else if (anyNA(numbers)) {
    "missing"
  } else if (length(numbers) == 0) {
    "empty"
  } else if (all(is.finite(numbers))) {
    "finite"
  } else {
    "infinite"
  }
}

# "rejected" for an `rkhs_error` that names `argument`, or else a description of the problem.
classify_error <- function(error, case, argument) {
  message <- conditionMessage(error)
  pattern <- paste0("`[^`]*\\b", argument, "(?!\\w)[^`]*`")
  is_known <- function() {
    applies <- vapply(names(unnamed_errors), grepl, NA, paste(case, argument))
    any(vapply(unnamed_errors[applies], grepl, NA, message))
  }
  if (!inherits(error, "rkhs_error")) {
    paste("an unclassed error:", message)
  } else if (grepl(pattern, message, perl = TRUE) || is_known()) {
    "rejected"
  } else {
    paste("an error that does not name the argument:", message)
  }
}

# The outcome of replacing `argument` with each of `invalid_values`. It is "ignored" if every value
# gives the numbers of the valid call.
classify_invalid_values <- function(case, fun, valid_arguments, valid_numbers, argument) {
  is_ignored <- TRUE
  outcomes <- vapply(invalid_values, FUN.VALUE = "", function(value) {
    allows_nan <- identical(value, NaN)
    record_warning <- function(w) {
      allows_nan <<- TRUE
      invokeRestart("muffleWarning")
    }
    arguments <- replace(valid_arguments, argument, list(value))
    result <- tryCatch(
      withCallingHandlers(do.call(fun, arguments, quote = TRUE), warning = record_warning),
      error = identity
    )
    is_error <- inherits(result, "error")
    is_ignored <<- is_ignored &&
      !is_error &&
      identical(try(extract_numbers(result), silent = TRUE), valid_numbers)
    if (is_error) classify_error(result, case, argument) else classify_result(result, allows_nan)
  })
  if (is_ignored) replace(outcomes, TRUE, "ignored") else outcomes
}

# Every value is expected to be "rejected" unless a row of `accepted` lists it.
get_expected_outcomes <- function(accepted) {
  expected <- vapply(invalid_values, \(value) "rejected", "")
  for (row in seq_len(nrow(accepted))) {
    values <- strsplit(accepted$values[row], " ")[[1]]
    expected[if (identical(values, "all")) TRUE else values] <- accepted$outcome[row]
  }
  expected
}

test_that("each value of each argument is rejected by name, or gives its listed result", {
  withr::local_pdf(NULL)
  calls <- build_valid_calls()
  accepted <- read_reference("accepted_values")
  expect_setequal(setdiff(getNamespaceExports("rkhs"), names(calls)), c("glance", "tidy"))
  expect_identical(setdiff(accepted$case, names(calls)), character())
  for (case in names(calls)) {
    fun <- calls[[case]]$fun
    valid_arguments <- as.list(match.call(fun, as.call(c(fun, calls[[case]]$arguments))))[-1]
    valid_numbers <- extract_numbers(suppressWarnings(do.call(fun, valid_arguments)))
    # S3 dispatch guarantees the class of a method's first argument.
    is_method <- !startsWith(case, "gp_") &&
      inherits(valid_arguments[1][[1]], c("rkhs_gp", "rkhs_null", "rkhs_spd", "rkhs_representer"))
    failures <- character()
    for (argument in setdiff(
      names(formals(fun)),
      c("...", if (is_method) names(valid_arguments)[1])
    )) {
      actual <- classify_invalid_values(case, fun, valid_arguments, valid_numbers, argument)
      expected <- get_expected_outcomes(accepted[
        accepted$case == case & accepted$argument == argument,
      ])
      # Whether an extreme value can be computed with depends on the BLAS and its rounding.
      is_extreme <- names(actual) %in% c("tiny", "huge", "beyond_integer")
      is_valid <- actual == expected | (is_extreme & actual == "rejected")
      descriptions <- sprintf(
        "%s(%s = <%s>): expected %s, got %s",
        case,
        argument,
        names(actual),
        expected,
        actual
      )
      failures <- c(failures, descriptions[!is_valid])
    }
    expect(length(failures) == 0, paste(failures, collapse = "\n"))
  }
})
