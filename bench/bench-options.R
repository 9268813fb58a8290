source("bench/harness.R")
source("bench/problems.R")
source("tests/testthat/helper-quotes.R")

fit_density_quietly <- function(...) suppressWarnings(state_price_density(...))
grid <- seq(5, 300, by = 0.25)

# A log-normal, or a mixture of two with a heavy left tail; prices rounded to a tick, or quoted.
simulate_chain <- function(skewed, strikes, quoted) {
  discount <- runif(1, 0.96, 1)
  forward <- 100 * exp(runif(1, -0.03, 0.03))
  sd <- runif(1, 0.08, 0.25)
  left_weight <- skewed * runif(1, 0.15, 0.3)
  left_mean <- forward * (1 - sd * runif(1, 0.6, 1.2))
  components <- list(
    c(left_weight, left_mean, sd * runif(1, 1.1, 1.5)),
    c(
      1 - left_weight,
      (forward - left_weight * left_mean) / (1 - left_weight),
      sd * if (skewed) runif(1, 0.55, 0.75) else 1
    )
  )
  evaluate_mixture <- \(fun) {
    Reduce(`+`, lapply(components, \(component) component[1] * fun(component[2], component[3])))
  }
  strike <- round(seq(100 * exp(-2.5 * sd), 100 * exp(2 * sd), length.out = strikes), 1)
  call <- discount *
    evaluate_mixture(function(f, s) {
      d <- log(f / strike) / s + s / 2
      f * pnorm(d) - strike * pnorm(d - s)
    })
  tick <- sample(c(0.01, 0.05), 1)
  ticks <- c(call, call - discount * (forward - strike)) / tick
  half_spread <- (1 + ticks / 100) * quoted
  mid <- ticks + half_spread * runif(2 * strikes, -0.5, 0.5)
  prices <- if (quoted) {
    list(bid = tick * pmax(floor(mid - half_spread), 0), ask = tick * ceiling(mid + half_spread))
  } else {
    list(price = tick * round(mid))
  }
  list(
    quotes = data.frame(strike, type = rep(c("call", "put"), each = strikes), prices),
    discount = discount,
    forward = forward,
    density = evaluate_mixture(\(f, s) dlnorm(grid, log(f) - s^2 / 2, s))
  )
}

# Makes 5% of the quotes stale, misscaled, unquoted or mislabelled.
corrupt_quotes <- function(quotes) {
  for (i in sample(nrow(quotes), max(1, round(nrow(quotes) / 20)))) {
    switch(
      sample(4, 1),
      quotes[i, -(1:2)] <- quotes[i, -(1:2)] + sample(c(0.3, 1, 3), 1),
      quotes[i, -(1:2)] <- round(quotes[i, -(1:2)] * sample(c(0.5, 0.8, 1.3), 1), 2),
      quotes[i, -(1:2)] <- 0,
      quotes$type[i] <- setdiff(c("call", "put"), quotes$type[i])
    )
  }
  quotes
}

# RND's fits, given the true discount and forward.
build_peer_arguments <- function(quotes, discount, forward) {
  sides <- split(
    data.frame(strike = quotes$strike, price = rowMeans(quotes[-(1:2)], TRUE)),
    quotes$type
  )
  list(
    r = -log(discount),
    y = -log(discount),
    te = 1,
    s0 = forward,
    market.calls = sides$call$price,
    call.strikes = sides$call$strike,
    market.puts = sides$put$price,
    put.strikes = sides$put$strike
  )
}
peers <- list(
  mixture = function(arguments) {
    fit <- do.call(RND::extract.mln.density, arguments)
    RND::dmln(grid, fit$alpha.1, fit$meanlog.1, fit$meanlog.2, fit$sdlog.1, fit$sdlog.2)
  },
  beta = \(arguments) with(do.call(RND::extract.gb.density, arguments), RND::dgb(grid, a, b, v, w)),
  lognormal = function(arguments) {
    with(do.call(RND::extract.bsm.density, arguments), dlnorm(grid, mu, zeta))
  }
)

run_trial <- function(...) {
  chain <- simulate_chain(...)
  compute_l1_error <- \(density) {
    0.25 * sum(abs(replace(density, !is.finite(density), 0) - chain$density))
  }
  band <- predict(fit_density_quietly(chain$quotes), grid, "density", interval = "confidence")
  covered <- band[, "lwr"] <= chain$density & chain$density <= band[, "upr"]
  arguments <- build_peer_arguments(chain$quotes, chain$discount, chain$forward)
  c(
    rkhs = compute_l1_error(band[, "fit"]),
    corrupted = compute_l1_error(predict(
      fit_density_quietly(corrupt_quotes(chain$quotes)),
      grid,
      "density"
    )),
    covered = mean(covered[findInterval(grid, range(chain$quotes$strike)) == 1]),
    sapply(peers, \(peer) compute_l1_error(suppressWarnings(peer(arguments))))
  )
}

set.seed(12)
cases <- expand.grid(skewed = c(FALSE, TRUE), strikes = c(7, 15, 60), quoted = c(FALSE, TRUE), 1:5)
runs <- rowMeans(mapply(run_trial, cases$skewed, cases$strikes, cases$quoted))
report_metric(
  paste("L1 error over that of RND's best,", nrow(cases), "chains"),
  runs[["rkhs"]] / min(runs[names(peers)]),
  at_most = 1,
  detail = toString(paste(names(runs), signif(runs, 3)))
)
report_metric("Coverage of the 95% band", runs[["covered"]], 0.85)
report_metric("L1 error, corrupted over clean", runs[["corrupted"]] / runs[["rkhs"]], at_most = 1.5)

# The targets are the errors of a convex fit to the call prices.
for (chain in list(list("sp500.2013.04.19", 0.2064), list("vix.2013.06.25", 0.0192))) {
  quotes <- load_option_chain(chain[[1]])
  quotes$bid[is.na(quotes$bid)] <- 0
  fold <- match(quotes$strike, sort(unique(quotes$strike))) %% 5
  errors <- sapply(c("equal", "spread"), function(weights) {
    predict_fold <- function(k) {
      predict(fit_density_quietly(quotes[fold != k, ], weights = weights), quotes[fold == k, ])
    }
    compute_rmse(unsplit(lapply(0:4, predict_fold), fold), (quotes$bid + quotes$ask) / 2)
  })
  report_metric(
    paste("Cross-validated RMSE,", chain[[1]]),
    errors[["equal"]],
    at_most = chain[[2]],
    detail = sprintf("weighted by spreads %.4f", errors[["spread"]])
  )
  fit <- state_price_density(quotes)
  arguments <- build_peer_arguments(quotes, fit$discount, fit$forward)
  times <- time_functions(
    rkhs = \() state_price_density(quotes),
    RND = \() peers$mixture(arguments),
    rounds = 3
  )
  report_speedup("Its fit", times, 4)
}
