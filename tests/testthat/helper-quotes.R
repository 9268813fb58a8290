# One of RND's option chains, in long form.
load_option_chain <- function(name) {
  wide <- get(utils::data(list = name, package = "RND", envir = environment()))
  data.frame(
    strike = wide$strike,
    type = rep(c("call", "put"), each = nrow(wide)),
    bid = c(wide$bid.c, wide$bid.p),
    ask = c(wide$ask.c, wide$ask.p)
  )
}

# Black's prices for a forward of 100 and a volatility of 0.1.
build_lognormal_calls <- function(strike = seq(80, 120, by = 4)) {
  d <- log(100 / strike) / 0.1 + 0.05
  data.frame(strike, type = "call", price = 100 * pnorm(d) - strike * pnorm(d - 0.1))
}
