# The package's functions and the test helpers, calling `dot_call` in place of .Call().
with_dot_call <- function(dot_call, ...) {
  copy <- list2env(c(as.list(asNamespace("rkhs")), .Call = dot_call, ...), parent = environment())
  rebind <- \(fun) `body<-`(fun, envir = copy, value = body(fun))
  # Descriptors are lists that hold some of the package's functions.
  rebind_fields <- function(value) {
    if (is.function(value) && identical(environment(value), asNamespace("rkhs"))) {
      rebind(value)
    } else if (is.list(value) && !is.object(value)) {
      replace(value, seq_along(value), lapply(value, rebind_fields))
    } else {
      value
    }
  }
  for (name in ls(copy)) {
    copy[[name]] <- (if (is.function(copy[[name]])) rebind else rebind_fields)(copy[[name]])
  }
  copy
}

test_that("every routine gives the same result under gctorture", {
  skip_on_cran()
  seen <- character()
  # Each allocation triggers a full collection, so each routine runs under gctorture once per
  # solver.
  torture <- function(routine, arguments) {
    expected <- withr::with_seed(1, .Call(routine, arguments))
    key <- paste(routine$name, (arguments$model %||% arguments$posterior)$solver$name)
    if (!key %in% seen) {
      seen <<- c(seen, key)
      actual <- withr::with_seed(1, withr::with_(gctorture)(TRUE, .Call(routine, arguments)))
      expect_identical(actual, expected, label = key)
    }
    expected
  }
  copy <- with_dot_call(
    torture,
    build_example_fits = build_example_fits,
    collect_predictions = collect_predictions
  )
  local(envir = copy, {
    fits <- build_example_fits()
    lapply(fits, collect_predictions)
    lapply(fits[1:5], gp_loo)
    gp_loo(gp_fit(rep(1:3, 2), 0:5, family = poisson))
    for (fit in fits[c(1, 3, 7)]) {
      simulate(fit)
    }
    predict(fits$dense, average = 1, se.fit = TRUE)
    aggregate_sites_into_cells(get_predictor(fits$dense)$posterior, 4)
    mix_moments(list(mean = c(0, 1, 2, 4), sd = c(1, 1, 2, 3)), 2)
    hermite_poly(1, 2)
    update(fits$dense, newdata = data.frame(a = 0, b = 0, y = 0))
    vcov(fits$dense, "kernel")
    kernel_matrix(kernel_matern(1), 1:3)
    moment_problem(kernel_cauchy(1), 4)
    hankel_ratio(c(1, 1, 3), 1)
    blue_weights(kernel_cauchy(1), 2)
    rkhs_norm(exp, kernel_cauchy(1), n = c(3, 6))
    gp_fit(1:300, sin(1:300))
    gp_fit(matrix(sin(1:600), 300), cos(1:300))
    instruction_sets()
  })
  routines <- names(getDLLRegisteredRoutines("rkhs")$.Call)
  expect_identical(setdiff(routines, sub(" .*", "", seen)), character())
})
