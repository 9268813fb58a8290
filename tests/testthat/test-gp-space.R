simulate_sphere_data <- function(n = 120) {
  withr::with_seed(1, {
    rows <- data.frame(
      lon = runif(n, -180, 180),
      lat = asin(runif(n, -1, 1)) * 180 / pi,
      t = runif(n)
    )
    cbind(
      rows,
      y = sin(3 * convert_to_cartesian(rows)[, 1] / 6371) + rows$lat / 90 + rnorm(n, 0, 0.1)
    )
  })
}

convert_to_cartesian <- function(rows) {
  6371 * with(rows * pi / 180, cbind(cos(lat) * cos(lon), cos(lat) * sin(lon), sin(lat)))
}

rotate_coordinates <- function(rows) {
  points <- convert_to_cartesian(rows[c("lon", "lat")]) %*%
    qr.Q(qr(matrix(c(2, 7, 1, 8, 2, 8, 1, 8, 3), 3))) /
    6371
  transform(
    rows,
    lon = atan2(points[, 2], points[, 1]) * 180 / pi,
    lat = asin(points[, 3]) * 180 / pi
  )
}

test_that("lonlat() inputs use chordal distance", {
  rows <- simulate_sphere_data()
  fit <- gp_fit(y ~ lonlat(lon, lat), rows[-(1:5), ], kernel_matern(4000), ~lat, 0.01, 2)
  cartesian_fit <- gp_fit(
    convert_to_cartesian(rows)[-(1:5), ],
    rows$y[-(1:5)],
    kernel_matern(4000),
    ~ asin(x3 / 6371),
    0.01,
    2
  )
  expect_equal(
    predict(fit, rows[1:5, ], se.fit = TRUE),
    predict(cartesian_fit, convert_to_cartesian(rows)[1:5, ], se.fit = TRUE),
    ignore_attr = TRUE
  )
  at_equivalent_points <- predict(
    fit,
    data.frame(lon = c(330, -30, 10, 170), lat = c(20, 20, 90, 90))
  )
  expect_identical(unname(at_equivalent_points[c(1, 3)]), unname(at_equivalent_points[c(2, 4)]))
  expect_rkhs_error(predict(fit, data.frame(lon = 0, lat = 91)), "`lat`")
  expect_rkhs_error(predict(fit, rows, deriv = c(1, 0)), "sphere")
  expect_match(gp_check(gp_fit(y ~ lon + lat, rows))$messages, "lonlat\\(lon, lat\\)", all = FALSE)
})

test_that("fits are invariant to rotations of the sphere", {
  rows <- simulate_sphere_data(400)
  for (solver in c("dense", "vecchia", "low_rank")) {
    fit <- gp_fit(y ~ lonlat(lon, lat), rows, solver = solver)
    other <- gp_fit(y ~ lonlat(lon, lat), rotate_coordinates(rows), solver = solver)
    expect_within(c(logLik(other), fitted(other)), c(logLik(fit), fitted(fit)), 1e-4)
  }
  expect_output(print(fit), "km")
})

test_that("a separable space-time kernel matches the dense reference", {
  rows <- simulate_sphere_data()
  kernel <- kernel_matern(dims = "lon") * kernel_matern(nu = 1 / 2, dims = "t")
  fit <- gp_fit(y ~ t + lonlat(lon, lat), rows, kernel, method = "ml")
  scales <- coef(fit, "kernel")
  gram <- kernel_matrix(kernel_matern(scales[[1]]), convert_to_cartesian(rows)) *
    exp(-as.matrix(dist(rows$t)) / scales[[2]])
  gram <- fit$variance * gram + diag(fit$noise_var, 120)
  ones <- matrix(1, 120)
  expect_within(
    logLik(fit),
    compute_reference_posterior(gram, gram, gram, rows$y, ones, ones)$ml,
    1e-6
  )
  updated <- update(fit, newdata = rows[1:2, ])
  expect_equal(
    predict(updated, rows),
    predict(
      gp_fit(formula(fit), rows[c(1:120, 1:2), ], fit$kernel, ~1, fit$noise_var, fit$variance),
      rows
    )
  )
  expect_plot_output(plot(
    fit,
    newdata = cbind(expand.grid(lon = -18:18 * 10, lat = -8:8 * 10), t = 0.5)
  ))
})

test_that("sf points are interpreted in their coordinate reference system", {
  skip_if_not_installed("sf")
  rows <- transform(simulate_sphere_data(60), lon = lon / 60 + 5, lat = lat / 60 + 52)
  points <- sf::st_as_sf(rows, coords = c("lon", "lat"), crs = 4326)
  fit <- gp_fit(y ~ geometry, points)
  expect_equal(fitted(fit), fitted(gp_fit(y ~ lonlat(lon, lat), rows)))
  projected <- sf::st_transform(points, 28992)
  expect_equal(predict(fit, projected), fitted(fit), tolerance = 1e-5)
  plane <- gp_fit(y ~ geometry, projected)
  expect_equal(
    fitted(plane),
    fitted(gp_fit(sf::st_coordinates(projected), rows$y)),
    ignore_attr = TRUE
  )
  expect_plot_output(plot(plane))
  expect_rkhs_error(gp_fit(y ~ geometry, sf::st_buffer(projected, 10)), "POLYGON")
})

test_that("the anisotropy angle is recovered", {
  toy <- simulate_toy_data(200)
  for (angle in c(30, 125, 178)) {
    along <- toy$x %*% c(cospi(angle / 180), sinpi(angle / 180))
    across <- toy$x %*% c(-sinpi(angle / 180), cospi(angle / 180))
    y <- c(sin(14 * across) + sin(2 * along)) + withr::with_seed(2, rnorm(200, 0, 0.05))
    fit <- gp_fit(toy$x, y, kernel_matern(rotate = TRUE))
    major_axis_angle <- fit$kernel$rotate + 90 * (diff(fit$kernel$lengthscale) > 0)
    expect_lt(abs(sinpi((major_axis_angle - angle) / 180)), sinpi(3 / 180))
  }
  limits <- confint(fit, which = "kernel")["rotate", ]
  expect_within(mean(limits), fit$kernel$rotate, 1e-9)
  expect_lt(diff(limits), 10)
  expect_rkhs_error(
    gp_fit(cbind(toy$x, 1:200), y, kernel_matern(rotate = TRUE)),
    "two plain numeric inputs"
  )
})

test_that("region averages match gstat's block kriging", {
  skip_if_not_installed("gstat")
  skip_if_not_installed("sp")
  meuse <- get(utils::data("meuse", package = "sp", envir = environment()))
  fit <- gp_fit(
    log(zinc) ~ x + y,
    meuse,
    kernel_matern(400, 1 / 2),
    noise_var = 0.05,
    variance = 0.6
  )
  centres <- data.frame(x = c(179500, 180500, 181000), y = c(330500, 331500, 333000))
  block <- expand.grid(x = -4:4 * 40, y = -4:4 * 40)
  model <- gstat::vgm(0.6, "Exp", 400, Err = 0.05)
  peer <- gstat::krige(
    log(zinc) ~ 1,
    ~ x + y,
    meuse,
    centres,
    model,
    block = block,
    debug.level = 0
  )
  block_index <- rep(1:3, each = 81)
  actual <- predict(
    fit,
    centres[block_index, ] + block[rep(1:81, 3), ],
    average = block_index,
    se.fit = TRUE
  )
  expect_within(c(actual$fit, actual$se.fit^2), c(peer$var1.pred, peer$var1.var), 1e-6)
})

test_that("region averages over many rows match the exact values on every solver", {
  toy <- simulate_toy_data(150)
  grid <- expand.grid(a = 1:60 / 60, b = 1:60 / 60)
  region <- ifelse(grid$a + grid$b < 1.4, "large", "corner")
  fit_with_solver <- \(solver) {
    gp_fit(toy$x, toy$y, kernel_matern(0.3), ~a, 0.01, 1, solver = solver)
  }
  covariance <- predict(fit_with_solver("dense"), grid, cov = TRUE)
  exact <- sapply(split(seq_along(region), region), \(block_index) {
    sqrt(mean(covariance$cov[block_index, block_index]))
  })
  for (solver in c("dense", "low_rank", "vecchia")) {
    actual <- predict(fit_with_solver(solver), grid, average = region, se.fit = TRUE)
    expect_within(actual$fit, tapply(covariance$fit, region, mean), 0.05, exact)
    expect_relative(actual$se.fit, exact, 0.05)
  }
})

test_that("a region average of a non-Gaussian response matches the moments of its draws", {
  rows <- simulate_family_data(test_families$poisson, 200)
  fit <- gp_fit(y ~ a, rows, family = poisson)
  actual <- predict(fit, rows, average = rows$a > 0.5, se.fit = TRUE)
  draws <- rowsum(as.matrix(simulate(fit, 4000, seed = 1, newdata = rows)), rows$a > 0.5) /
    c(table(rows$a > 0.5))
  expect_relative(actual$fit, rowMeans(draws), 0.02)
  expect_relative(actual$se.fit, apply(draws, 1, sd), 0.1)
  expect_rkhs_error(predict(fit, rows, average = 1:2), "one for each")
})

test_that("model and empirical variograms match their definitions", {
  withr::local_seed(1)
  x <- matrix(runif(1600), 800)
  y <- c(crossprod(chol(kernel_matrix(kernel_matern(0.05, 1 / 2), x) + diag(0.2, 800)), rnorm(800)))
  fit <- gp_fit(x, 10 * y, kernel_matern(0.05, 1 / 2), noise_var = 20, variance = 100)
  table <- compute_variogram(fit)
  expect_relative(table$model, 120 - 100 * exp(-table$distance / 0.05), 0.04)
  bins <- ceiling(30 * c(dist(x)) / max(dist(x)))
  expect_equal(table$empirical, tapply(50 * c(dist(y))^2, bins, mean)[1:15], ignore_attr = TRUE)
  expect_plot_output(plot(fit, "variogram"))
})
