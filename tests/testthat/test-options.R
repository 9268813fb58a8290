build_black_scholes_quotes <- function(strike) {
  d <- log(100 / strike) / 0.15 + 0.075
  call <- 0.97 * (100 * pnorm(d) - strike * pnorm(d - 0.15))
  data.frame(
    strike = strike,
    type = rep(c("call", "put"), each = length(strike)),
    price = c(call, call - 0.97 * (100 - strike))
  )
}
quotes <- build_black_scholes_quotes(seq(50, 190, by = 2.5))
quotes <- transform(
  quotes,
  bid = floor(price * 100) / 100,
  ask = ceiling(price * 100 + 0.5) / 100,
  price = NULL
)

test_that("the log-normal density is recovered from exact prices", {
  fit <- state_price_density(build_black_scholes_quotes(seq(70, 150, by = 2)))
  grid <- 72:148
  expect_equal(c(fit$discount, fit$forward), c(0.97, 100))
  expect_within(predict(fit, grid, "density"), dlnorm(grid, log(100) - 0.15^2 / 2, 0.15), 5e-5)
  expect_within(predict(fit, grid, "cdf"), plnorm(grid, log(100) - 0.15^2 / 2, 0.15), 5e-5)
  expect_within(fit$outside, abs(0:1 - plnorm(c(70, 150), log(100) - 0.15^2 / 2, 0.15)), 1e-4)
  expect_within(
    predict(fit, build_black_scholes_quotes(grid)),
    build_black_scholes_quotes(grid)$price,
    1e-5
  )

  fit_summary <- summary(state_price_density(quotes))
  expect_within(fit_summary$moments[1:3], c(100, 100 * sqrt(expm1(0.15^2)), 0.456), 0.05)
  expect_within(
    fit_summary$quantiles,
    qlnorm(c(1, 5, 25, 50, 75, 95, 99) / 100, log(100) - 0.15^2 / 2, 0.15),
    0.5
  )
  expect_output(print(fit_summary), "inside their spreads")
  expect_plot_output(plot(fit_summary$fit))
})

test_that("real option chains give positive unimodal densities and accurate prices", {
  skip_if_not_installed("RND")
  for (chain in list(list("sp500.2013.04.19", 0.2064), list("vix.2013.06.25", 0.0192))) {
    quotes <- load_option_chain(chain[[1]])
    fit <- state_price_density(quotes)
    grid <- seq(fit$domain[1], fit$domain[2], length.out = 20001)
    density <- predict(fit, grid, "density")
    peaks <- density[diff(sign(diff(c(-1, density, -1)))) < 0]
    expect_gt(min(density), 0)
    expect_identical(sum(peaks > 1e-3 * max(density)), 1L)
    expect_identical(nrow(fit$dropped), 0L)
    expect_within(sum(density) * diff(grid[1:2]), 1, 0.005)
    expect_gte(summary(fit)$inside, 0.99)

    fold <- match(quotes$strike, sort(unique(quotes$strike))) %% 5
    mid <- rowSums(quotes[c("bid", "ask")], na.rm = TRUE) / 2
    errors <- lapply(0:4, function(k) {
      predict(
        state_price_density(quotes[fold != k, ], weights = "equal", domain = fit$domain),
        quotes[fold == k, ]
      ) -
        mid[fold == k]
    })
    expect_lte(sqrt(mean(unlist(errors)^2)), chain[[2]])
  }
})

test_that("alternative quote formats give the same fit", {
  expected <- predict(state_price_density(quotes), 60:180, "density")
  expect_same <- function(table, ...) {
    expect_within(predict(state_price_density(table, ...), 60:180, "density"), expected, 1e-7)
  }
  untidy <- setNames(quotes, toupper(names(quotes)))[rev(seq_len(nrow(quotes))), ]
  untidy$TYPE <- factor(ifelse(untidy$TYPE == "call", c("C", "Call "), c("PUT", "p")))
  untidy$BID[untidy$BID == 0] <- NA
  expect_warning(expect_same(rbind(cbind(untidy, Expiry = "2030-01-18"), NA)), "115 \\(incomplete")
  calls <- quotes$type == "call"
  wide <- cbind(quotes[calls, -2], quotes[!calls, 3:4])
  expect_same(setNames(wide, c("Strike", "Call Bid", "ask.c", "bid_put", "PAsk")))
  expect_rkhs_error(state_price_density(wide[1:3]), "lacks the column `type`")

  duplicated_fit <- state_price_density(rbind(quotes, transform(quotes, ask = bid)[20:30, ]))
  expect_within(predict(duplicated_fit, 60:180, "density"), expected, 0.005)
  calls <- state_price_density(quotes[quotes$type == "call", ], discount = 0.97)
  expect_within(predict(calls, 60:180, "density"), expected, 5e-4)
  expect_rkhs_error(predict(calls, quotes), "needs `forward`")
  small <- quotes[quotes$strike %% 10 == 0, ]
  expect_within(
    fitted(state_price_density(small, noise_cov = diag(nrow(small)))),
    fitted(state_price_density(small, weights = "equal")),
    1e-4
  )
})

test_that("errors for invalid quotes name the column or argument", {
  expect_rkhs_error(state_price_density(quotes[quotes$type == "call", ]), "give `discount`")
  expect_rkhs_error(
    state_price_density(cbind(quotes, Expiry_Date = 1:2)),
    "`expiry_date` of `quotes` varies"
  )
  expect_rkhs_error(predict(state_price_density(quotes), 100, "iv"), "needs `maturity`")
  expect_rkhs_error(
    state_price_density(replace(quotes, cbind(2, 2), "straddle")),
    "`type` in row 2"
  )
  expect_rkhs_error(state_price_density(quotes[-1]), "lacks the column `strike`")
  expect_rkhs_error(state_price_density(quotes[1:2]), "`price`, or `bid` and `ask`")
  expect_rkhs_error(
    state_price_density(transform(quotes, ask = "1,5")),
    "`quotes\\$ask` must be numeric"
  )
  expect_rkhs_error(state_price_density(quotes, domain = c(60, 200)), "`domain` must cover")
  expect_rkhs_error(state_price_density(quotes, order = 2), "`order`")
})

lognormal <- list(meanlog = log(100) - 0.15^2 / 2, sdlog = 0.15)
with_lognormal <- function(fun, x) do.call(fun, c(list(x), lognormal))

compute_density_error <- function(fit) {
  sum(abs(predict(fit, 1:300, "density") - with_lognormal(dlnorm, 1:300)))
}

test_that("a few rounded prices recover the distribution, including its tails", {
  for (count in c(5, 7, 11)) {
    sparse_quotes <- transform(
      build_black_scholes_quotes(seq(85, 120, length.out = count)),
      price = round(price, 2)
    )
    fit <- expect_silent(state_price_density(sparse_quotes))
    expect_within(fitted(fit), sparse_quotes$price, 0.01)
    expect_lt(compute_density_error(fit), 0.01)
    moment <- \(k) integrate(\(s) s^k * predict(fit, s, "density"), 0, 500, rel.tol = 1e-10)$value
    expect_relative(c(moment(0), moment(1)), c(1, fit$forward), 1e-8)
  }
  levels <- c(1e-4, 0.1, 0.5, 0.99)
  expect_relative(quantile(fit, levels), with_lognormal(qlnorm, levels), 0.002)
  expect_within(predict(fit, quantile(fit, levels), "cdf"), levels, 1e-6)
  expect_gt(ks.test(simulate(fit, 2000, seed = 1), with_lognormal, fun = plnorm)$p.value, 0.01)
  expect_within(predict(fit, c(60, 100, 160), "iv", maturity = 0.25), 0.3, 0.002)
  expect_equal(predict(fit, c(-1, 0, 1e300, NA), "cdf"), c(0, 0, 1, NA))
  expect_equal(predict(fit, 0), fit$discount * fit$forward)
})

test_that("a skewed bimodal density is recovered within its confidence band", {
  strike <- seq(60, 135, by = 2.5)
  components <- list(c(0.3, 86, 0.08), c(0.7, 106, 0.06))
  evaluate_mixture <- \(fun) {
    Reduce(`+`, lapply(components, \(component) component[1] * fun(component[2], component[3])))
  }
  call <- evaluate_mixture(function(f, s) {
    d <- log(f / strike) / s + s / 2
    f * pnorm(d) - strike * pnorm(d - s)
  })
  chain <- data.frame(strike, call = round(call, 2), put = round(call - 100 + strike, 2))
  fit <- state_price_density(chain)
  truth <- evaluate_mixture(\(f, s) dlnorm(60:135, log(f) - s^2 / 2, s))
  band <- predict(fit, 60:135, "density", interval = "confidence")
  expect_lt(sum(abs(band[, "fit"] - truth)), 0.03)
  expect_gt(mean(band[, "lwr"] <= truth & truth <= band[, "upr"]), 0.85)
  expect_lt(mean(band[, "upr"] - band[, "lwr"]), 0.15 * mean(truth))
  for (type in c("price", "cdf", "iv")) {
    limits <- predict(fit, c(70, 100, 120), type, interval = "confidence", maturity = 1)
    expect_true(all(limits[, "lwr"] < limits[, "fit"] & limits[, "fit"] < limits[, "upr"]))
  }
})

test_that("unquoted, crossed, stale and mislabelled quotes are dropped with one warning", {
  corrupted <- quotes
  corrupted[20, c("bid", "ask")] <- 0
  corrupted$bid[24] <- corrupted$ask[24] + 0.01
  corrupted[c(8, 80), c("bid", "ask")] <- corrupted[c(8, 80), c("bid", "ask")] + c(-10, 0.5)
  corrupted$type[30] <- "put"
  warnings <- capture_warnings(fit <- state_price_density(corrupted))
  expect_length(warnings, 1)
  expect_match(warnings, "5 quotes.*row 24 \\(the bid is above the ask")
  expect_identical(fit$dropped$row, c(8L, 20L, 24L, 30L, 80L))
  expect_within(c(fit$discount, fit$forward), c(0.97, 100), 0.002)
  expect_lt(compute_density_error(fit), 0.005)
  expect_output(print(fit), "Dropped 5 quotes")
  expect_warning(calls <- state_price_density(corrupted[1:29, ], discount = 0.97), "3 quotes")
  expect_identical(calls$dropped$row, c(8L, 20L, 24L))
})

test_that("the put-call parity fit is robust to American puts and detects mismatched units", {
  for (strike in list(seq(60, 160, by = 5), seq(85, 175, by = 10))) {
    american <- build_black_scholes_quotes(strike)
    puts <- american$type == "put"
    american$price[puts] <- pmax(american$price[puts], strike - 97)
    american$price <- round(american$price, 2)
    expect_warning(fit <- state_price_density(american), "American")
    expect_within(c(fit$discount, fit$forward / 100), c(0.97, 1), 0.001)
    expect_lt(compute_density_error(fit), 0.01)
  }
  expect_warning(state_price_density(transform(quotes, strike = 100 * strike)), "same units")
})

test_that("wide and long formats of a real option chain give the same fit", {
  skip_if_not_installed("RND")
  wide <- get(utils::data("sp500.2013.04.19", package = "RND", envir = environment()))
  expect_equal(
    fitted(state_price_density(wide)),
    fitted(state_price_density(load_option_chain("sp500.2013.04.19")))
  )
})

test_that("every order and any chi give a density, in any units", {
  expected <- predict(state_price_density(quotes), 60:180, "density")
  for (order in c(3, 5, 8)) {
    expect_lt(compute_density_error(state_price_density(quotes, order)), 0.03)
  }
  for (chi in c(0, 1e-16, 1e-8, 1e10)) {
    expect_lt(
      compute_density_error(state_price_density(quotes, chi = chi)),
      if (chi > 1e-10) 0.01 else 0.5
    )
  }
  scaled <- quotes
  scaled[-2] <- quotes[-2] * pi * 1e4
  density <- predict(state_price_density(scaled), 60:180 * pi * 1e4, "density")
  expect_within(density * pi * 1e4, expected, 1e-7)
})

test_that("residuals() rejects arguments that it does not support", {
  fit <- state_price_density(build_lognormal_calls(), forward = 100, discount = 1, chi = 1e-6)
  expect_rkhs_error(residuals(fit, type = "pearson"), "Unknown argument: `type`")
})
