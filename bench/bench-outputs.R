source("bench/harness.R")
source("bench/problems.R")

# Simulators of four inputs, each with 1,000 outputs.
steps <- seq_len(1000) / 1000
simulators <- list(
  `Damped oscillator` = function(x) {
    (1 + x[1]) * exp(-(0.5 + 3 * x[2]) * steps) * cos((12 + 8 * x[3]) * steps + x[4])
  },
  # Bliznyuk et al. (2008): two spills in a channel, at 5 locations and 200 times.
  `Pollutant spill` = function(x) {
    position <- rep(1:5 / 2, each = 200)
    spill <- function(from, time) {
      diffusion_scale <- 4 * (0.02 + 0.1 * x[2]) * pmax(time, 1e-9)
      (7 + 6 * x[1]) / sqrt(pi * diffusion_scale) * exp(-(position - from)^2 / diffusion_scale)
    }
    log1p(spill(0, 0.3 * 1:200) + spill(0.01 + 2.99 * x[3], 0.3 * 1:200 - 30.01 - 0.285 * x[4]))
  },
  Epidemic = function(x) {
    state <- c(1, 0.002 + 0.02 * x[1])
    vapply(steps, FUN.VALUE = 0, function(step) {
      infected <- (25 + 25 * x[2]) * prod(state) * if (step > 0.3) 1 - 0.5 * x[3] else 1
      state <<- state + c(-infected, infected - (6 + 6 * x[4]) * state[2]) / 1000
      state[2]
    })
  }
)
set.seed(1)
for (name in names(simulators)) {
  x <- sapply(1:4, \(j) (sample(100) - runif(100)) / 100)
  new <- matrix(runif(800), 200)
  y <- t(apply(x, 1, simulators[[name]]))
  means <- list()
  times <- time_functions(
    rkhs = \() means$rkhs <<- predict(gp_fit(x, y), new, se.fit = TRUE)$fit,
    ppgasp = function() {
      capture.output(fit <- suppressWarnings(RobustGaSP::ppgasp(x, y)))
      means$ppgasp <<- RobustGaSP::predict(fit, new)$mean
    },
    rounds = 3
  )
  errors <- vapply(means, compute_rmse, 0, t(apply(new, 1, simulators[[name]])))
  report_speedup(name, times, 3)
  report_metric(
    "RMSE over ppgasp's",
    errors[1] / errors[2],
    at_most = 1,
    detail = toString(signif(errors, 3))
  )
}

evaluate_forrester <- \(x) (6 * x - 2)^2 * sin(12 * x - 4)
x <- 0:10 / 10
y <- cbind(
  evaluate_forrester(x) / 2 + 10 * (x - 0.5) - 5,
  replace(evaluate_forrester(x), -c(1, 5, 7, 11), NA)
)
grid <- 0:200 / 200
errors <- c(
  compute_rmse(predict(gp_fit(x, y), grid)[, 2], evaluate_forrester(grid)),
  compute_rmse(predict(suppressWarnings(gp_fit(x, y[, 2])), grid), evaluate_forrester(grid))
)
report_metric(
  "Forrester, RMSE over that of 4 runs",
  errors[1] / errors[2],
  at_most = 0.2,
  detail = toString(signif(errors, 3))
)

# Real data: three-fold cross-validation that masks only the first output.
data("jura", package = "gstat")
tables <- list(
  meuse = with(
    get(data("meuse", package = "sp")),
    list(cbind(x, y), log(cbind(lead, zinc, copper)))
  ),
  jura = with(jura.pred, list(cbind(Xloc, Yloc), log(cbind(Cd, Ni, Zn)))),
  airquality = with(
    na.omit(airquality),
    list(cbind(31 * Month + Day), cbind(log(Ozone), Temp, Wind))
  )
)
for (name in names(tables)) {
  x <- tables[[name]][[1]]
  y <- tables[[name]][[2]]
  fold <- sample(rep_len(1:3, nrow(y)))
  coordinates <- data.frame(a = x[, 1], b = if (ncol(x) > 1) x[, 2] else 0)
  predict_gstat <- function(y, is_test) {
    model <- NULL
    for (k in seq_len(ncol(y))) {
      model <- gstat::gstat(
        model,
        letters[k + 2],
        z ~ 1,
        ~ a + b,
        na.omit(cbind(coordinates, z = y[, k]))
      )
    }
    shape <- gstat::vgm(1, "Exp", diff(range(coordinates$a)) / 8, 1)
    model <- gstat::fit.lmc(
      subset(gstat::variogram(model), dist > 0),
      model,
      shape,
      correct.diagonal = 1.01
    )
    predict(model, coordinates[is_test, ], debug.level = 0)$c.pred
  }
  compute_cv_rmse <- function(predictor) {
    predict_fold <- \(is_test) unname(predictor(replace(y, which(is_test), NA), is_test))
    compute_rmse(unsplit(lapply(1:3, \(k) predict_fold(fold == k)), fold), y[, 1])
  }
  errors <- list()
  times <- time_functions(
    rkhs = \() {
      errors$rkhs <<- compute_cv_rmse(\(y, is_test) {
        predict(gp_fit(x, y), x[is_test, , drop = FALSE])[, 1]
      })
    },
    gstat = \() errors$gstat <<- compute_cv_rmse(predict_gstat),
    rounds = 1
  )
  report_speedup(name, times, detail = paste("RMSE", toString(signif(unlist(errors), 3))))
}
