# The MODIS temperatures of Heaton et al. (2019). RKHS_SATELLITE names a CSV file with the columns
# lon, lat, temperature and held_out.
source("bench/harness.R")
source("bench/problems.R")

if (nzchar(Sys.getenv("RKHS_SATELLITE"))) {
  pixels <- split(read.csv(Sys.getenv("RKHS_SATELLITE")), ~held_out)
  coordinates <- lapply(pixels, \(rows) as.matrix(rows[c("lon", "lat")]))
  intercepts <- lapply(coordinates, \(x) matrix(1, nrow(x)))
  y <- pixels[[1]]$temperature
  means <- list()
  times <- time_functions(
    rkhs = \() {
      means$rkhs <<- predict(gp_fit(coordinates[[1]], y), coordinates[[2]], se.fit = TRUE)$fit
    },
    GpGp = function() {
      fit <- GpGp::fit_model(
        y,
        coordinates[[1]],
        intercepts[[1]],
        "exponential_isotropic",
        silent = TRUE
      )
      means$GpGp <<- GpGp::predictions(fit, coordinates[[2]], intercepts[[2]])
    },
    rounds = 1
  )
  errors <- vapply(means, compute_rmse, 0, pixels[[2]]$temperature)
  report_speedup("Default fit and prediction", times, 3, paste("RMSE", toString(signif(errors, 3))))
} else {
  cat("| RKHS_SATELLITE is not set | | | | |\n")
}
