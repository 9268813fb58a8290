# Each package at its defaults with a Matern 5/2 kernel. Those that interpolate by default estimate
# a nugget when `noisy` is TRUE.
fitters <- list(
  rkhs = list(
    fit = function(data, noisy) gp_fit(data$x, data$y, kernel_matern()),
    mean = function(fit, new) predict(fit, new)
  ),
  hetGP = list(
    fit = function(data, noisy) hetGP::mleHomGP(data$x, data$y, covtype = "Matern5_2"),
    mean = function(fit, new) predict(fit, new)$mean
  ),
  rlibkriging = list(
    fit = function(data, noisy) {
      rlibkriging::Kriging(data$y, data$x, "matern5_2", noise = if (noisy) "nugget")
    },
    mean = function(fit, new) drop(predict(fit, new, return_stdev = FALSE)$mean)
  ),
  DiceKriging = list(
    fit = function(data, noisy) {
      DiceKriging::km(
        design = data$x,
        response = data$y,
        nugget.estim = noisy,
        control = list(trace = FALSE)
      )
    },
    mean = function(fit, new) predict(fit, new, "UK", se.compute = FALSE)$mean
  )
)
