# With negligible process variance, the fit reduces to the linear model `trend`.
fit_linear_model <- function(formula, data, trend, ...) {
  arguments <- list(formula, data, kernel_gaussian(1), trend, variance = 1e-10, method = "ml")
  eval.parent(as.call(c(quote(gp_fit), arguments, match.call(expand.dots = FALSE)$...)))
}

expect_same_means <- function(fit, reference, specs, ...) {
  tabulate_means <- function(model) {
    table <- summary(suppressMessages(emmeans::emmeans(model, specs, ...)))
    cbind(table[[attr(table, "estName")]], table$SE)
  }
  expect_equal(tabulate_means(fit), tabulate_means(reference), tolerance = 1e-4)
}

loom_data <- transform(warpbreaks, x = sin(1:54), hours = rep(c(1, 2, 50), 18))

test_that("emmeans flags means and contrasts that depend on an empty cell", {
  skip_if_not_installed("emmeans")
  rows <- subset(loom_data, wool != "A" | tension != "L")
  fit <- fit_linear_model(breaks ~ x, rows, ~ wool * tension + x, family = poisson)
  reference <- glm(breaks ~ wool * tension + x, poisson, rows)
  expect_same_means(fit, reference, ~ wool * tension)
  expect_same_means(fit, reference, ~tension, regrid = "response")
  actual <- summary(pairs(emmeans::emmeans(fit, ~ tension | wool)))$estimate
  expect_equal(
    actual,
    summary(pairs(emmeans::emmeans(reference, ~ tension | wool)))$estimate,
    tolerance = 1e-4
  )
  expect_identical(which(is.na(actual)), 1:2)
  outputs <- gp_fit(cbind(breaks, hours) ~ x, rows, kernel_matern(), ~ wool * tension)
  expect_identical(which(is.na(predict(emmeans::ref_grid(outputs)))), c(1L, 7L))
})

test_that("joint_tests() has the interactions of the trend and of the kernel", {
  skip_if_not_installed("emmeans")
  tabulate_tests <- function(model) {
    table <- emmeans::joint_tests(model)
    table <- table[table$`model term` != "x", ]
    as.list(table[order(table$`model term`), c("model term", "df1", "F.ratio")])
  }
  for (trend in c(~ wool * tension + x, ~ wool + tension + x)) {
    expect_equal(
      tabulate_tests(fit_linear_model(breaks ~ x, loom_data, trend, family = poisson)),
      tabulate_tests(glm(update(trend, breaks ~ .), poisson, loom_data)),
      tolerance = 1e-3,
      ignore_attr = TRUE
    )
  }
  fit <- gp_fit(breaks ~ wool + tension, loom_data, kernel_matern())
  expect_identical(tabulate_tests(fit)[[1]], c("tension", "wool", "wool:tension"))
  fit <- update(fit, kernel = kernel_matern(dims = "wool") + kernel_matern(dims = "tension"))
  expect_identical(tabulate_tests(fit)[[1]], c("tension", "wool"))
})

test_that("emmeans uses trials, offsets, counterfactuals and nuisance factors as for glm()", {
  skip_if_not_installed("emmeans")
  rows <- transform(loom_data, n = breaks + ifelse(wool == "A", 200, 5))
  trend <- ~ wool + tension + x
  fit <- fit_linear_model(cbind(breaks, n - breaks) ~ x, rows, trend, family = binomial)
  reference <- glm(breaks / n ~ wool + tension + x, binomial, rows, weights = n, model = FALSE)
  expect_same_means(fit, reference, ~tension, weights = "proportional")

  fit <- fit_linear_model(breaks ~ x, rows, trend, family = poisson, offset = log(hours))
  reference <- glm(breaks ~ wool + tension + x, poisson, rows, offset = log(hours))
  expect_same_means(fit, reference, ~tension, type = "response")
  expect_same_means(fit, reference, ~tension, offset = 0)
  expect_setequal(emmeans::joint_tests(fit)$`model term`, c("wool", "tension", "x"))
  expect_same_means(fit, reference, ~wool, counterfactuals = "wool")
  expect_same_means(fit, reference, ~wool, nuisance = "tension")

  fit <- fit_linear_model(mpg ~ wt, mtcars, ~ factor(cyl) + wt, family = Gamma("log"))
  grid <- emmeans::emmeans(fit, ~cyl, counterfactuals = "cyl")
  average_link <- \(value) mean(exp(predict(fit, transform(mtcars, cyl = value), type = "link")))
  expect_equal(predict(grid), vapply(c(4, 6, 8), average_link, 0), ignore_attr = TRUE)
})

simulate_points <- function(crs = 4326) {
  rows <- data.frame(lon = 3 + sin(1:30), lat = 47 + cos(2.3 * 1:30), z = 100 * sin(5 * 1:30))
  rows$y <- sin(2 * rows$lon) + rows$lat + rows$z / 100 + cos(7 * 1:30) / 10
  sf::st_as_sf(rows, coords = c("lon", "lat"), crs = crs, remove = FALSE)
}

fit_points <- function(formula, data) gp_fit(formula, data, kernel_matern())

test_that("emmeans holds the geometry of an sf fit at its mean", {
  skip_if_not_installed("emmeans")
  skip_if_not_installed("sf")
  for (crs in c(4326, 2154)) {
    points <- sf::st_transform(simulate_points(), crs)
    fit <- fit_points(y ~ geometry + z, points)
    centre <- sf::st_sfc(sf::st_point(colMeans(sf::st_coordinates(points))), crs = crs)
    expected <- unname(predict(fit, sf::st_sf(z = 5, geometry = centre)))
    expect_equal(predict(emmeans::emmeans(fit, ~z, at = list(z = 5))), expected)
    expect_equal(predict(emmeans::emmeans(fit, ~z, at = list(z = 5), data = points)), expected)
  }
})

test_that("each geometry column keeps its reference system", {
  skip_if_not_installed("sf")
  points <- simulate_points()
  points$projected <- sf::st_transform(points$geometry, 2154)
  fit <- fit_points(y ~ projected, points)
  expect_equal(predict(fit, points), fitted(fit))
  points$projected <- points$geometry
  expect_equal(predict(fit, points), fitted(fit))
  expect_length(predict(fit, points[0, ]), 0)

  unreferenced <- simulate_points(NA)
  fit <- fit_points(y ~ geometry, points)
  expect_length(predict(fit, points[0, ]), 0)
  expect_rkhs_error(predict(fit, unreferenced), "`geometry`.* in the fit but not in `newdata`")
  expect_rkhs_error(predict(fit_points(y ~ geometry, unreferenced), points), "not in the fit")
  cells <- sf::st_sf(geometry = sf::st_make_grid(points, n = 2))
  centres <- sf::st_sf(geometry = sf::st_make_grid(points, n = 2, what = "centers"))
  expect_equal(predict(fit, cells), predict(fit, centres), tolerance = 1e-3)
  fit$data$reader$crs <- sf::st_crs(4326) # as saved by version 0.2.0
  expect_equal(predict(fit, sf::st_transform(points, 2154)), fitted(fit))
})

test_that("Z coordinates, angular units and the axis order are read", {
  skip_if_not_installed("sf")
  points <- simulate_points()
  rows <- sf::st_drop_geometry(points)
  as_points <- \(rows, coords, crs) sf::st_as_sf(rows, coords = coords, crs = crs)
  fit <- fit_points(y ~ geometry, as_points(rows, c("lon", "lat", "z"), 4979))
  expect_equal(fitted(fit), fitted(fit_points(y ~ lonlat(lon, lat) + z, rows)))
  expect_rkhs_error(predict(fit, as_points(rows, c("lon", "lat"), 4979)), "Z coordinate")
  fit <- fit_points(y ~ geometry, as_points(rows, c("lon", "lat", "z"), NA))
  expect_equal(fitted(fit), fitted(fit_points(y ~ lon + lat + z, rows)))

  expected <- fit_points(y ~ lonlat(lon, lat), rows)
  fit <- fit_points(y ~ geometry, sf::st_transform(points, 4807))
  expect_equal(coef(fit, "kernel"), coef(expected, "kernel"), tolerance = 1e-4)
  expect_equal(predict(fit, points), fitted(expected), tolerance = 1e-5)

  planes <- lapply(c(2154, 3035), \(crs) fit_points(y ~ geometry, sf::st_transform(points, crs)))
  old_order <- sf::st_axis_order(TRUE)
  withr::defer(sf::st_axis_order(old_order))
  swapped <- as_points(rows, c("lat", "lon"), 4326)
  expect_equal(fitted(fit_points(y ~ geometry, swapped)), fitted(expected))
  for (fit in c(planes, list(fit))) {
    expect_equal(predict(fit, swapped), fitted(fit), tolerance = 1e-5)
  }
})

test_that("tidy() exponentiates, and augment() has residuals for new rows", {
  fit <- fit_linear_model(breaks ~ x, loom_data, ~x, family = poisson)
  reference <- glm(breaks ~ x, poisson, loom_data)
  table <- tidy(fit, conf.int = TRUE, exponentiate = TRUE)
  expect_equal(
    log(as.matrix(table[1:2, c("estimate", "conf.low", "conf.high")])),
    cbind(coef(reference), confint.default(reference)),
    tolerance = 1e-3,
    ignore_attr = TRUE
  )
  expect_identical(table$std.error, tidy(fit)$std.error)
  expected <- loom_data$breaks[1:5] - unname(fitted(fit)[1:5])
  expect_equal(
    augment(fit, newdata = loom_data[1:5, ], type = "link")$.resid,
    expected,
    tolerance = 1e-3
  )
  expect_null(augment(fit, newdata = loom_data["x"])$.resid)
  fit <- fit_linear_model(log(dist) ~ speed, cars, ~speed)
  expect_equal(
    augment(fit, newdata = transform(cars, dist = replace(dist, 2, NA)))$.resid,
    replace(unname(residuals(lm(log(dist) ~ speed, cars))), 2, NA),
    tolerance = 1e-5
  )
})

test_that("a series keeps its rows aligned in augment() and in its terms", {
  fit <- gp_fit(presidents)
  table <- augment(fit)
  is_observed <- !is.na(presidents)
  expect_equal(table$time, c(time(presidents))[is_observed])
  expect_equal(table$.fitted, c(predict(fit))[is_observed])
  expect_equal(table$.fitted + table$.resid, c(presidents)[is_observed])
  fit <- gp_fit(USAccDeaths)
  terms <- predict(fit, type = "terms")
  expect_equal(tsp(terms), tsp(USAccDeaths))
  expect_equal(tsp(predict(fit, type = "terms", se.fit = TRUE)$se.fit), tsp(USAccDeaths))
  expect_equal(rowSums(terms), c(predict(fit)), ignore_attr = TRUE)
})

test_that("anova() takes `test`, and compares responses row by row", {
  rows <- transform(mtcars, shifted = am[c(6:32, 1:5)])
  null <- fit_linear_model(am ~ wt, rows, ~1, family = binomial)
  full <- fit_linear_model(am ~ wt, rows, ~wt, family = binomial)
  expected <- anova(glm(am ~ wt, binomial, rows), test = "Chisq")$Deviance
  expect_equal(anova(null, full, test = "Chisq")$Chisq, expected, tolerance = 1e-4)
  expect_rkhs_error(anova(null, full, test = "Rao"), "`test`")
  other <- fit_linear_model(shifted ~ wt, rows, ~1, family = binomial)
  expect_rkhs_error(anova(other, full), "responses differ")
  reversed <- fit_linear_model(am ~ wt, `rownames<-`(rows[32:1, ], NULL), ~wt, family = binomial)
  expect_equal(anova(null, reversed)$Chisq, expected, tolerance = 1e-4)
})

test_that("parsnip takes character predictors, and case weights with prediction intervals", {
  skip_if_not_installed("parsnip")
  rows <- transform(loom_data, wool = as.character(wool))
  weights <- parsnip::importance_weights(rep(1:2, 27))
  fit_engine <- function(...) {
    model <- parsnip::set_engine(parsnip::linear_reg(), ...)
    parsnip::fit(model, breaks ~ wool + x, rows, case_weights = weights)
  }
  reference <- fit_engine("lm")
  fit <- fit_engine(
    "rkhs",
    kernel = kernel_gaussian(1),
    trend = ~.,
    variance = 1e-10,
    method = "reml"
  )
  expect_equal(predict(fit, rows[54, ]), predict(reference, rows[54, ]), tolerance = 1e-5)
  get_width <- \(fit) with(predict(fit, rows, "pred_int"), unname(.pred_upper - .pred_lower))
  expected <- suppressWarnings(get_width(reference)) * qnorm(0.975) / qt(0.975, 51)
  expect_equal(get_width(fit), expected, tolerance = 1e-4)
  model <- parsnip::set_engine(parsnip::linear_reg(), "rkhs")
  fit <- parsnip::fit_xy(model, rows[c("wool", "x")], rows$breaks)
  expect_identical(nrow(predict(fit, rows)), 54L)
})

test_that("functions among the arguments of `f` find their globals on workers", {
  skip_on_cran()
  skip_if_not_installed("future")
  old_plan <- future::plan(future::multisession, workers = I(2))
  withr::defer(future::plan(old_plan))
  assign("rkhs_test_centre", 0.3, globalenv())
  withr::defer(rm("rkhs_test_centre", envir = globalenv()))
  as_global <- \(code) `environment<-`(code, globalenv())
  result <- gp_optimize(
    as_global(\(x, model, nested) model(x) + eval(nested$shift[[2]], environment(nested$shift))),
    0,
    1,
    budget = 4,
    batch = 2,
    model = as_global(\(x) (x - rkhs_test_centre)^2),
    nested = list(shift = as_global(~rkhs_test_centre))
  )
  expect_equal(result$history$value, (result$history[[1]] - 0.3)^2 + 0.3)
})

test_that("errors about a quote table locate the text, or list the columns", {
  text <- "strike,type,bid,ask\n90,call,11,12\n100,call, NA,5\n110,call,1,n/a"
  quotes <- utils::read.csv(text = text)
  expect_rkhs_error(state_price_density(quotes), "`quotes\\$bid`.* row 2 is \" NA\"")
  quotes <- utils::read.csv(text = text, na.strings = " NA", stringsAsFactors = TRUE)
  expect_rkhs_error(state_price_density(quotes), "`quotes\\$ask`.* row 3 is \"n/a\"")
  expect_rkhs_error(state_price_density(quotes[-1]), "columns are `type`, `bid` and `ask`")
  expect_rkhs_error(
    state_price_density(utils::read.csv2(text = text)),
    "only column is `strike.type.bid.ask`"
  )
})

test_that("emmeans inverts a transformation from make.tran()", {
  skip_if_not_installed("emmeans")
  link <- emmeans::make.tran("boxcox", 0.5)
  reference <- with(link, lm(linkfun(breaks) ~ wool + x, loom_data))
  noise_var <- sigma(reference)^2
  fit <- with(
    link,
    fit_linear_model(linkfun(breaks) ~ x, loom_data, ~ wool + x, noise_var = noise_var)
  )
  expect_same_means(fit, reference, ~wool, type = "response")
})

test_that("new geometries need not have the name of the fit's column", {
  skip_if_not_installed("sf")
  points <- simulate_points()
  fit <- fit_points(y ~ geometry, points)
  expected <- unname(fitted(fit))
  expect_equal(unname(predict(fit, sf::st_sf(geom = points$geometry))), expected)
  expect_equal(predict(fit, points$geometry), expected)
  centres <- sf::st_make_grid(points, n = 2, what = "centers")
  expect_equal(
    predict(fit, sf::st_make_grid(points, n = 2)),
    predict(fit, centres),
    tolerance = 1e-3
  )
  expect_length(predict(fit, points$geometry[0]), 0)
  # An unused column needs no reference system.
  expect_length(predict(fit_points(y ~ z, points), simulate_points(NA)), 30)
  fit <- gp_fit(y ~ geometry, points, kernel_matern(), noise_var = ~geometry)
  expect_equal(
    predict(fit, sf::st_transform(points, 2154), interval = "prediction"),
    predict(fit, points, interval = "prediction")
  )
})

test_that("a formula can apply the functions of sf to a geometry", {
  skip_if_not_installed("sf")
  discs <- sf::st_buffer(sf::st_transform(simulate_points(), 2154), 1:30)
  discs$area <- as.double(sf::st_area(discs))
  discs$count <- round(discs$area / 50 * exp(discs$z / 200))
  expected <- fitted(fit_points(y ~ area + z, discs))
  fit <- fit_points(y ~ sf::st_area(geometry) + z, discs)
  expect_equal(fitted(fit), expected)
  expect_equal(predict(fit, sf::st_transform(discs[3:4, ], 4326)), expected[3:4], tolerance = 1e-5)
  fit <- gp_fit(count ~ z + offset(log(as.double(sf::st_area(geometry)))), discs, family = poisson)
  expect_equal(
    predict(fit, discs),
    fitted(gp_fit(count ~ z + offset(log(area)), discs, family = poisson))
  )
})
