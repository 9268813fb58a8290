# Black's formula, in units of the discounted forward. `k` is strike/forward, and `sd` is the sd of
# the log price at expiry.

# The out-of-the-money option's price: the put for k < 1, otherwise the call.
compute_black_price <- function(k, sd) {
  sign <- ifelse(k < 1, -1, 1)
  d <- -log(k) / sd + sd / 2
  sign * (pnorm(sign * d) - k * pnorm(sign * (d - sd)))
}

# Inverts compute_black_price() by bisection in log(sd); NA if `price` has no solution.
compute_implied_sd <- function(k, price, iteration_count = 50) {
  sd <- rep(1e-3, length(price))
  for (step in 12 / 2^seq_len(iteration_count)) {
    sd <- sd * exp(ifelse(compute_black_price(k, sd) < price, step, -step))
  }
  replace(sd, !(price > 0 & price < pmin(k, 1)), NA)
}
