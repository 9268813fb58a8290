#' State price density estimation from an option chain
#'
#' Estimates the state price density, or risk-neutral density, of the underlying price \eqn{S} at
#' expiry from the calls and puts of that expiry. With discount factor \eqn{D} and forward \eqn{F},
#' the call price is \eqn{C(K) = D\,E(S - K)_+} and the put price is \eqn{C - D(F - K)}, so the
#' density is \eqn{C''/D} (Breeden and Litzenberger 1978). The estimate is positive, integrates to 1
#' and has mean \eqn{F}, so the fitted prices are arbitrage-free at every strike.
#'
#' @section Method:
#' The log density of \eqn{\log S} is a spline, fitted to the prices by penalised nonlinear least
#' squares with Gauss-Newton iteration. This modifies the Sobolev regression of Pešta and Hlávka
#' (2017), which fits the call price function. The roughness penalty is the integrated squared
#' derivative of order `order - 1`, with a weight that increases in the tails. With the default,
#' log-normal densities are unpenalised, so a few strikes suffice and spurious modes are suppressed.
#' Outside the quoted strikes the density is constrained to decay monotonically. The smoothing
#' parameter \eqn{\chi} and the noise variance are estimated by restricted maximum likelihood
#' (REML); the noise variance is at least that of rounding to the tick size.
#'
#' @section Invalid quotes and outliers:
#' A quote is dropped if it is incomplete, has a bid and an ask of 0, or is crossed. It is also
#' dropped as an outlier if the price predicted from the other quotes is outside its bid-ask spread
#' and more than five standard deviations away, as is typical of stale or mislabelled quotes. These
#' quotes are listed in `dropped`, with a single warning. \eqn{D} and \eqn{F} are estimated by
#' robust regression on the strikes that satisfy put-call parity. If the puts at the highest strikes
#' exceed their parity prices, the puts are treated as American and the in-the-money ones are
#' dropped. A quote with no bid is only an upper bound on the price.
#'
#' @section Accuracy and cost:
#' A typical chain takes tens of milliseconds, and time is linear in the number of quotes. Intervals
#' use the delta method with a normal approximation to the posterior of the log density, conditional
#' on \eqn{\chi}, \eqn{D} and \eqn{F}.
#'
#' @param quotes Data frame with the columns `strike`, `type` (call or put, or C or P) and either
#'   `price` or `bid` and `ask`; names are case-insensitive. With `bid` and `ask` the price is the
#'   mid quote, and a missing bid is 0. Strikes may repeat. Without `type`, the table is read in
#'   wide format, with headers such as `bid.c`, `Put Ask` or `call`; arguments and results with one
#'   value per quote then list the calls first.
#' @param order Integer from 3 to 8.
#' @param weights String: `"spread"` for \eqn{1/\max(s, s_0)^2}, where \eqn{s} is the bid-ask spread
#'   and \eqn{s_0} the smallest positive spread; or `"equal"`. Without spreads the weights are
#'   equal.
#' @param domain Two numbers that cover the strikes, by default their range. It determines `outside`
#'   and the range of the plot.
#' @param discount,forward Positive numbers \eqn{D} and \eqn{F}. By default they are estimated from
#'   put-call parity. With calls only, `discount` is required.
#' @param chi Nonnegative number, or `NULL` to estimate it: the weight of the penalty relative to
#'   the mean squared error of the prices in units of \eqn{DF}. A value too small for the knot
#'   spacing to resolve is raised to the smallest resolvable one.
#' @param noise_cov Covariance matrix of the quote errors, instead of `weights`.
#' @param object,x A result of `state_price_density()`.
#' @param newdata Data frame with `strike` and `type`, or a numeric vector of call strikes. By
#'   default the quotes.
#' @param what String: the price, the density, the cumulative distribution function, or the Black
#'   implied volatility.
#' @param interval String: `"confidence"` for pointwise confidence limits.
#' @param level Number between 0 and 1: the confidence level.
#' @param maturity Positive number: the time to expiry in years. Required for `what = "iv"`.
#' @param probs Probabilities from 0 to 1.
#' @param nsim Integer: the number of prices at expiry to simulate.
#' @param seed As in [simulate()].
#' @param ... For `plot()`, graphical parameters.
#' @return An object of class `rkhs_spd` with the fields `discount`, `forward`, `chi`, `edf`
#'   (effective degrees of freedom), `domain`, `outside` (the probability mass below and above the
#'   domain), `quotes` (those used in the fit) and `dropped` (a data frame of `row`, `reason` and
#'   `type`). `predict()` returns a numeric vector, or a matrix of `fit`, `lwr` and `upr`.
#'   `quantile()` and `simulate()` return numeric vectors. `summary()` has the density's `moments`
#'   and `quantiles`, and the proportion of fitted prices `inside` their spreads. Skewness and
#'   kurtosis depend strongly on the extrapolated tails.
#' @references
#' Breeden, D. T. and Litzenberger, R. H. (1978). Prices of state-contingent claims implicit in
#' option prices. *Journal of Business*, 51(4), 621-651.
#'
#' Pešta, M. and Hlávka, Z. (2017). Shape constrained regression in Sobolev spaces with application
#' to option pricing. In *Analytical Methods in Statistics*. Springer.
#' @seealso `vignette("sobolev-regression")`
#' @examples
#' strike <- seq(70, 140, by = 2.5)
#' d <- log(100 / strike) / 0.1 + 0.05
#' call <- 100 * pnorm(d) - strike * pnorm(d - 0.1)
#' quotes <- data.frame(
#'   strike = strike, type = rep(c("call", "put"), each = length(strike)),
#'   price = round(c(call, call - 100 + strike), 2)
#' )
#' fit <- state_price_density(quotes)
#' summary(fit)
#' plot(fit)
#' predict(fit, c(90, 110), "iv", interval = "confidence", maturity = 0.25)
#' @export
state_price_density <- function(
  quotes,
  order = 4,
  weights = c("spread", "equal"),
  domain = NULL,
  discount = NULL,
  forward = NULL,
  chi = NULL,
  noise_cov = NULL
) {
  weights <- check_choice(weights, "weights", c("spread", "equal"))
  discount <- check_optional_number(discount, "discount", 0, 1e6, open = TRUE)
  forward <- check_optional_number(forward, "forward", 0, 1e100, open = TRUE)
  order <- check_number(order, "order", 3, 8, whole = TRUE)
  chi <- check_optional_number(chi, "chi", 0, 1e100)
  table <- read_quotes(quotes)
  is_valid <- is.na(table$reason)
  domain <- resolve_strike_domain(domain, table[is_valid, ])
  if (!is.null(noise_cov)) {
    noise_cov <- check_covariance(noise_cov, nrow(table))[is_valid, is_valid]
  }
  noise_model <- build_quote_noise_model(table[is_valid, ], weights, noise_cov)
  parity <- fit_parity(noise_model$quotes, noise_model$min_noise_sd, discount, forward)
  chain <- build_option_chain(noise_model, parity)
  state <- fit_chain(chain, order, if (!is.null(chi)) chi * length(chain$value))
  table$reason[is_valid][!state$is_inlier] <- "outlier relative to the other quotes"
  table$reason[is_valid][!chain$is_eligible] <- "American put priced above put-call parity"
  is_used <- is.na(table$reason)

  state$distribution$constraint_gradients <- NULL
  fit <- list(
    discount = parity$discount,
    forward = parity$forward,
    format = gp_format,
    call = match.call(),
    chi = chi %||% (state$ratio / length(chain$value)),
    edf = state$edf,
    domain = domain,
    quotes = table[is_used, names(table) != "reason"],
    quote_count = nrow(table),
    dropped = data.frame(
      row = (table$row[!is_used] - 1L) %% nrow(quotes) + 1L,
      reason = table$reason[!is_used],
      type = c("put", "call")[1 + table$is_call[!is_used]]
    ),
    distribution = c(state$distribution, state["root"]),
    converged = state$converged
  )
  class(fit) <- "rkhs_spd"
  cdf <- predict(fit, domain, "cdf")
  fit$outside <- c(below = cdf[1], above = 1 - cdf[2])
  if (!all(is_used)) {
    warn("{describe_dropped_quotes(fit$dropped)}")
  }
  fit
}

resolve_strike_domain <- function(domain, quotes) {
  if (length(unique(quotes$strike[quotes$strike > 0])) < 4 || max(quotes$price) == 0) {
    abort("`quotes` must have prices at four or more strikes.")
  }
  domain <- if (is.null(domain)) range(quotes$strike) else check_range(domain, "domain")
  if (any(quotes$strike < domain[1] | quotes$strike > domain[2]) || domain[1] < 0) {
    abort("`domain` must cover all the strikes, and have a nonnegative lower bound.")
  }
  domain
}

describe_dropped_quotes <- function(dropped) {
  describe_rows <- \(rows) paste(if (length(rows) > 1) "rows" else "row", format_list(rows))
  rows <- vapply(lapply(split(dropped$row, dropped$reason), unique), describe_rows, "")
  reasons <- paste0(rows, " (", names(rows), ")", collapse = "; ")
  quotes <- format_counted_noun(nrow(dropped), "quote")
  format_message("Dropped {quotes}: {reasons}. The field `dropped` lists them.")
}

# By put-call parity, each option's price minus that of the call (where `use_call`) or the put at
# the same strike.
compute_parity_offset <- function(parity, options, use_call) {
  call_minus_put <- parity$discount * (parity$forward - options$strike)
  ifelse(options$is_call == use_call, 0, ifelse(use_call, -call_minus_put, call_minus_put))
}

# Whether the call is the out-of-the-money option at `strike`; TRUE if the forward is unknown.
is_call_side <- function(parity, strike) is.na(parity$forward) | strike >= parity$forward

# Builds the `chain` of options-regression.R. For outlier detection it also has each quote's `price`
# and `tolerance`, whether it `is_eligible`, and whether its strike `violates_parity`.
build_option_chain <- function(noise_model, parity) {
  quotes <- noise_model$quotes
  has_forward <- !is.na(parity$forward)
  # The calls at the lowest strikes are priced close to their intrinsic value.
  low_strike_quotes <- utils::head(quotes[order(quotes$strike), ], 3)
  forward <- if (has_forward) {
    parity$forward
  } else {
    median(low_strike_quotes$strike + low_strike_quotes$price / parity$discount)
  }
  unit <- parity$discount * forward
  use_call <- is_call_side(parity, quotes$strike)
  value <- quotes$price - compute_parity_offset(parity, quotes, use_call)
  list(
    strike = quotes$strike,
    use_call = use_call,
    price = quotes$price,
    value = value / unit,
    variance = quotes$variance,
    noise_cov = noise_model$noise_cov,
    tolerance = quotes$tolerance / unit,
    min_noise_sd = noise_model$min_noise_sd / unit,
    forward = forward,
    has_forward = has_forward,
    is_upper_bound = (quotes$bid %||% 1) == 0 & quotes$price > 0,
    violates_parity = quotes$strike %in% parity$violating_strikes,
    is_eligible = !(parity$american & !quotes$is_call & use_call)
  )
}

# The starting value is the log-normal implied by the near-the-money quotes.
fit_chain <- function(chain, order, ratio) {
  k <- chain$strike / chain$forward
  is_inlier <- chain$is_eligible & !chain$violates_parity & chain$value > -chain$tolerance
  if (length(unique(chain$strike[is_inlier])) < 3) {
    abort(
      "Fewer than 3 strikes in `quotes` satisfy put-call parity; check `discount` and `forward`."
    )
  }
  sds <- compute_implied_sd(k, chain$value - chain$use_call * pmax(1 - k, 0), 12)
  near_money_indices <- utils::head(order(is.na(sds), !is_inlier, abs(log(k))), 6)
  sd <- median(sds[near_money_indices], na.rm = TRUE)
  if (is.na(sd)) {
    abort("No price in `quotes` is above its intrinsic value and below `discount` times `forward`.")
  }
  distribution <- new_distribution(chain$forward, sd, chain$strike[chain$strike > 0], order)
  is_informative <- is_inlier & !chain$is_upper_bound & chain$value > chain$tolerance / 2
  informative_range <- range(chain$strike[is_informative], chain$forward)
  prior <- build_log_density_prior(distribution, order - 1, informative_range)
  coefficients <- prior$normal_coefficients - prior$null_basis[, 2] * sd / 2
  start <- new_density_state(chain, distribution, coefficients)
  fit_with_outlier_rejection(chain, prior, start, is_inlier, ratio)
}
