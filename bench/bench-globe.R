source("bench/harness.R")
source("bench/problems.R")

compute_crps <- function(y, mean, sd) {
  z <- (y - mean) / sd
  mean(sd * (z * (2 * pnorm(z) - 1) + 2 * dnorm(z) - 1 / sqrt(pi)))
}

# `is_held_out` has one test mask per split. GpGp gives sds only by simulation, which is not timed.
compare_with_gpgp <- function(
  label,
  formula,
  kernel,
  rows,
  is_held_out,
  columns,
  covariance,
  basis
) {
  y <- rows[[all.vars(formula)[1]]]
  evaluate_split <- function(test) {
    coordinates <- as.matrix(rows[columns])
    predictions <- list()
    predict_rkhs <- function(kernel) {
      limits <- predict(
        gp_fit(formula, rows[!test, ], kernel),
        rows[test, ],
        interval = "prediction"
      )
      cbind(limits[, 1], (limits[, 3] - limits[, 1]) / qnorm(0.975))
    }
    peer <- NULL
    times <- time_functions(
      rkhs = \() predictions$rkhs <<- predict_rkhs(kernel),
      default = \() predictions$default <<- predict_rkhs(NULL),
      GpGp = function() {
        peer <<- GpGp::fit_model(
          y[!test],
          coordinates[!test, ],
          cbind(basis[!test, ]),
          covariance,
          silent = TRUE
        )
        predictions$GpGp <<- GpGp::predictions(peer, coordinates[test, ], cbind(basis[test, ]))
      },
      rounds = 1
    )
    draws <- GpGp::cond_sim(peer, coordinates[test, ], cbind(basis[test, ]), nsims = 100)
    predictions$GpGp <- cbind(predictions$GpGp, sqrt(rowMeans((draws - predictions$GpGp)^2)))
    rbind(
      times,
      sapply(predictions, \(p) {
        c(RMSE = compute_rmse(p[, 1], y[test]), CRPS = compute_crps(y[test], p[, 1], p[, 2]))
      })
    )
  }
  means <- Reduce(`+`, lapply(is_held_out, evaluate_split)) / length(is_held_out)
  report_speedup(label, means[1, -2], 4, paste("default kernel", format_time(means[1, 2])))
  for (score in c("RMSE", "CRPS")) {
    report_metric(
      paste(score, "over GpGp's"),
      means[score, 1] / means[score, 3],
      at_most = 1,
      detail = toString(paste(colnames(means), signif(means[score, ], 4)))
    )
  }
}

set.seed(1)
argo <- GpGp::argo2016
is_held_out <- seq_len(nrow(argo)) %in% sample(nrow(argo), 3000)
compare_with_gpgp(
  "Argo on the sphere",
  temp100 ~ lonlat(lon, lat),
  kernel_matern(nu = 1 / 2) + kernel_matern(nu = 3 / 2),
  argo,
  list(is_held_out),
  c("lon", "lat"),
  "exponential_sphere",
  cbind(1, argo$lat, argo$lat^2)
)

ozone <- get(data("ozone2", package = "fields"))
ozone <- na.omit(data.frame(
  ozone = c(ozone$y),
  day = c(row(ozone$y)),
  station = c(col(ozone$y)),
  lon = ozone$lon.lat[col(ozone$y), 1],
  lat = ozone$lon.lat[col(ozone$y), 2]
))
fold <- sample(rep_len(1:5, max(ozone$station)))[ozone$station]
compare_with_gpgp(
  "Ozone at new stations",
  ozone ~ lonlat(lon, lat) + day,
  kernel_matern(nu = 1 / 2),
  ozone,
  lapply(1:5, `==`, fold),
  c("lon", "lat", "day"),
  "exponential_spheretime",
  matrix(1, nrow(ozone))
)

meuse <- get(data("meuse", package = "sp"))
fit <- gp_fit(log(zinc) ~ x + y, meuse)
make_region_predictor <- function(grid_size) {
  grid <- expand.grid(
    x = seq(178600, 181400, length.out = grid_size),
    y = seq(329700, 333600, length.out = grid_size)
  )
  region <- interaction(cut(grid$x, 4), cut(grid$y, 4))
  \() predict(fit, grid, average = region, se.fit = TRUE)
}
times <- time_functions(
  `1e5` = make_region_predictor(316),
  `1e6` = make_region_predictor(1000),
  rounds = 3
)
report_metric(
  "Averages over 16 regions, time at 1e6 over 1e5",
  times[[2]] / times[[1]],
  at_most = 13,
  detail = toString(format_time(times))
)
bytes <- measure_peak_bytes(
  {
    fit <- gp_fit(log(zinc) ~ x + y, get(data("meuse", package = "sp")))
    grid <- expand.grid(x = 178600 + 2.8 * 1:1000, y = 329700 + 3.9 * 1:1000)
  },
  predict(fit, grid, average = grid$x %/% 700, se.fit = TRUE)
)
report_metric("The same, bytes per point", bytes / 1e6)
