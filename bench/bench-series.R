source("bench/harness.R")
source("bench/problems.R")

# Series with multiplicative seasonality are log-transformed for both methods.
series <- list(
  AirPassengers = log(AirPassengers),
  JohnsonJohnson = log(JohnsonJohnson),
  UKgas = log(UKgas),
  UKDriverDeaths = UKDriverDeaths,
  USAccDeaths = USAccDeaths,
  mdeaths = mdeaths,
  fdeaths = fdeaths,
  nottem = nottem,
  co2 = co2
)
results <- sapply(names(series), function(name) {
  full_series <- series[[name]]
  horizon <- frequency(full_series) * if (name == "co2") 5 else 2
  train <- ts(
    head(c(full_series), -horizon),
    start(full_series),
    frequency = frequency(full_series)
  )
  test <- tail(c(full_series), horizon)
  rkhs_forecast <- arima_forecast <- NULL
  times <- time_functions(
    rkhs = \() rkhs_forecast <<- predict(gp_fit(train), n.ahead = horizon, interval = "prediction"),
    arima = \() arima_forecast <<- predict(arima(train, c(0, 1, 1), c(0, 1, 1)), horizon)$pred,
    rounds = 3
  )
  errors <- c(compute_rmse(rkhs_forecast[, "fit"], test), compute_rmse(arima_forecast, test))
  report_metric(
    name,
    errors[1] / errors[2],
    at_most = 2,
    detail = toString(c(signif(errors, 3), format_time(times)))
  )
  c(errors[1] / errors[2], mean(rkhs_forecast[, "lwr"] <= test & test <= rkhs_forecast[, "upr"]))
})
report_metric("Mean RMSE over the airline model's", mean(results[1, ]), at_most = 1)
report_metric("Coverage of 95% intervals", mean(results[2, ]), at_least = 0.85)
