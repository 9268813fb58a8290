source("bench/harness.R")
source("bench/problems.R")

simulate_data <- function(n) {
  data <- data.frame(a = runif(n), b = runif(n))
  cbind(data, y = rnorm(n, sin(6 * data$a) * cos(4 * data$b), 0.05 + data$a^2 / 2))
}

# Each fits the data, and returns a function that gives the predictive means and sds.
methods <- list(
  rkhs = function(data) {
    fit <- gp_fit(y ~ a + b, data, noise_var = ~.)
    function(new) {
      prediction <- predict(fit, new, se.fit = TRUE)
      cbind(prediction$fit, sqrt(prediction$se.fit^2 + predict(fit, new, type = "noise")^2))
    }
  },
  hetGP = function(data) {
    fit <- hetGP::mleHetGP(as.matrix(data[1:2]), data$y, covtype = "Matern5_2")
    \(new) with(predict(fit, as.matrix(new[1:2])), cbind(mean, sqrt(sd2 + nugs)))
  },
  gaulss = function(data) {
    fit <- mgcv::gam(list(y ~ te(a, b, k = 7), ~ te(a, b)), mgcv::gaulss(b = 1e-3), data)
    function(new) {
      prediction <- predict(fit, new, type = "response", se.fit = TRUE)
      cbind(prediction$fit[, 1], sqrt(prediction$se.fit[, 1]^2 + prediction$fit[, 2]^-2))
    }
  }
)

set.seed(1)
new <- simulate_data(5000)
for (n in c(200, 1000)) {
  runs <- replicate(if (n == 200) 10 else 3, {
    data <- simulate_data(n)
    vapply(methods, FUN.VALUE = c(seconds = 0, score = 0), function(method) {
      seconds <- time_functions(\() capture.output(predictor <<- method(data)), rounds = 1)
      forecast <- predictor(new)
      c(seconds, -mean(dnorm(new$y, forecast[, 1], forecast[, 2], log = TRUE)))
    })
  })
  means <- apply(runs, 1:2, mean)
  report_metric(
    paste0("Changing noise, n = ", n, ": log score above the best peer's"),
    min(means["score", -1]) - means["score", 1],
    0,
    detail = toString(paste(names(methods), signif(-means["score", ], 3)))
  )
  report_speedup("The same, against hetGP", means["seconds", 1:2], if (n == 200) 4 else 20)
}

# 5% of the rows are outliers of 10 to 100 noise sds.
for (d in 1:2) {
  n <- 300 * d
  truth <- \(x) sin(6 * x$a) * if (d == 2) cos(4 * x$b) else 1
  formulas <- list(c(y ~ a, y ~ s(a, k = 20)), c(y ~ a + b, y ~ te(a, b, k = 7)))[[d]]
  runs <- replicate(10, {
    clean <- simulate_data(n)
    clean$y <- rnorm(n, truth(clean), 0.1)
    data <- clean
    outlier_index <- sample(n, n / 20)
    data$y[outlier_index] <- data$y[outlier_index] +
      sample(c(-1, 1), length(outlier_index), TRUE) * 10^runif(outlier_index)
    times <- time_functions(
      rkhs = \() fit <<- gp_fit(formulas[[1]], data, family = "student"),
      scat = \() peer <<- mgcv::gam(formulas[[2]], mgcv::scat(), data, method = "REML"),
      rounds = 1
    )
    fits <- list(student = fit, clean = gp_fit(formulas[[1]], clean), peer = peer)
    c(times, vapply(fits, \(fit) compute_rmse(predict(fit, new), truth(new)), 0))
  })
  means <- rowMeans(runs)
  report_metric(
    paste0("5% outliers, n = ", n, ": RMSE over the clean data's"),
    means[["student"]] / means[["clean"]],
    at_most = 1.2,
    detail = paste("scat", signif(means[["peer"]] / means[["clean"]], 3))
  )
  report_speedup("The same", means[1:2], 1)
}
