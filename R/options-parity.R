# Robust estimation of D and F from put-call parity, C - P = D (F - K).

# Returns `discount`, `forward`, whether the puts are `american`, and the `violating_strikes`, at
# which parity fails. `min_noise_sd` is a lower bound on the noise sd.
fit_parity <- function(quotes, min_noise_sd, discount, forward) {
  if (!is.null(discount) && all(quotes$is_call)) {
    return(list(discount = discount, forward = forward %||% NA_real_, american = FALSE))
  }
  pairs <- build_parity_pairs(quotes)
  unknown_names <- c("discount", "forward")[c(is.null(discount), is.null(forward))]
  if (nrow(pairs) < length(unknown_names)) {
    abort(
      "Put-call parity needs calls and puts at ",
      "{length(unknown_names)} common strike{?s}. Without them, give ",
      "{format_list(format_code(if (all(quotes$is_call)) 'discount' else unknown_names))}."
    )
  }
  settings <- list(min_noise_sd = min_noise_sd, discount = discount, forward = forward)
  classification <- classify_parity_pairs(pairs, settings)
  if (classification$american) {
    # Even out of the money, the early exercise premium is a few percent of the put price.
    pairs$variance <- pairs$variance + (0.03 * pairs$put / min_noise_sd)^2
  }
  line <- fit_parity_line(pairs[classification$is_inlier, ], discount, forward)
  if (!isTRUE(line$discount > 0 && line$forward > 0)) {
    abort(
      "Put-call parity gives a nonpositive `discount` or `forward`; ",
      "check that calls and puts are not swapped."
    )
  }
  if (is.null(discount) && abs(log(line$discount)) > log(3)) {
    warn(
      "Put-call parity gives a discount of {signif(line$discount, 3)}. Check that strikes and ",
      "prices are in the same units."
    )
  }
  violating_strikes <- pairs$strike[classification$violates_parity]
  c(line, list(american = classification$american, violating_strikes = violating_strikes))
}

# For each strike with a call and a put: the `difference` C - P, its relative `variance`, its
# `tolerance`, and the `put` price. Repeated quotes are combined by precision weighting.
build_parity_pairs <- function(quotes) {
  strikes <- sort(intersect(quotes$strike[quotes$is_call], quotes$strike[!quotes$is_call]))
  aggregate_quotes <- function(is_call) {
    selected <- quotes[quotes$is_call == is_call & quotes$strike %in% strikes, ]
    columns <- cbind(selected$price^0, selected$price, selected$tolerance)
    sums <- rowsum(columns / selected$variance, selected$strike)
    cbind(sums[, 1]^0, sums[, -1, drop = FALSE]) / sums[, 1]
  }
  calls <- aggregate_quotes(TRUE)
  puts <- aggregate_quotes(FALSE)
  data.frame(
    strike = strikes,
    difference = calls[, 2] - puts[, 2],
    variance = calls[, 1] + puts[, 1],
    tolerance = calls[, 3] + puts[, 3],
    put = puts[, 2]
  )
}

# Estimates whichever of `discount` and `forward` is NULL by weighted least squares.
fit_parity_line <- function(pairs, discount, forward) {
  weights <- 1 / pairs$variance
  x <- (forward %||% weighted.mean(pairs$strike, weights)) - pairs$strike
  discount <- discount %||% (sum(weights * x * pairs$difference) / sum(weights * x^2))
  forward <- forward %||% weighted.mean(pairs$difference / discount + pairs$strike, weights)
  list(discount = discount, forward = forward)
}

# Returns `is_inlier` and `violates_parity` for each pair, and whether the puts are `american`.
#
# The early exercise premium of a put increases with the strike. So the line is first fitted to the
# out-of-the-money puts by least median of squares, and a forward search then adds the pairs that
# are consistent with it.
classify_parity_pairs <- function(pairs, settings) {
  n <- nrow(pairs)
  if (n < 4) {
    return(list(is_inlier = rep(TRUE, n), violates_parity = rep(FALSE, n), american = FALSE))
  }
  settings$min_noise_sd <- max(settings$min_noise_sd, estimate_parity_noise_sd(pairs))
  is_low_strike <- seq_len(n) <= max(sum(pairs$difference > 0), 4)
  is_inlier <- is_low_strike
  is_inlier[is_low_strike] <- select_least_median_subset(pairs[is_low_strike, ], settings)
  expand_inliers <- function(is_inlier, is_eligible) {
    for (iteration in seq_len(n)) {
      expanded <- is_inlier |
        (is_eligible & !test_parity_residuals(pairs, is_inlier, settings)$is_outlier)
      if (identical(expanded, is_inlier)) {
        break
      }
      is_inlier <- expanded
    }
    is_inlier
  }
  is_inlier <- expand_inliers(is_inlier, is_low_strike)
  z <- test_parity_residuals(pairs, is_inlier, settings)$z
  high_strike_z <- z[seq_len(n) > n - 2 & !is_low_strike]
  american <- length(high_strike_z) == 2 && all(high_strike_z < -4)
  is_european <- is_low_strike | !american
  is_inlier <- expand_inliers(is_inlier, is_european)
  list(is_inlier = is_inlier, violates_parity = !is_inlier & is_european, american = american)
}

# A difference-based noise sd: the 1/3 quantile of each pair's deviation from the line through its
# two neighbours. It prevents a few rounded, accidentally collinear pairs from implying zero noise.
estimate_parity_noise_sd <- function(pairs) {
  interior <- seq_len(nrow(pairs) - 2) + 1
  fraction <- (pairs$strike[interior + 1] - pairs$strike[interior]) / diff(pairs$strike, lag = 2)
  weights <- cbind(1 - fraction, -1, fraction) # columns: next, current, previous
  errors <- abs(rowSums(weights * embed(pairs$difference, 3))) /
    sqrt(rowSums(weights^2 * embed(pairs$variance, 3)))
  quantile(errors, 1 / 3, type = 1, names = FALSE) / qnorm(2 / 3)
}

# Flags the n %/% 2 + 1 pairs closest to the least-median-of-squares line. The candidate lines each
# pass through two pairs.
select_least_median_subset <- function(pairs, settings) {
  n <- nrow(pairs)
  sample_indices <- select_evenly_spaced_indices(n, 25)
  index_pairs <- which(outer(sample_indices, sample_indices, "<"), arr.ind = TRUE)
  a <- pairs[sample_indices[index_pairs[, 1]], ]
  b <- pairs[sample_indices[index_pairs[, 2]], ]
  slopes <- (a$difference - b$difference) / (b$strike - a$strike)
  slopes[] <- settings$discount %||% slopes
  intercepts <- if (is.null(settings$forward)) {
    a$difference + slopes * a$strike
  } else {
    slopes * settings$forward
  }
  errors <- abs(pairs$difference - t(intercepts - outer(slopes, pairs$strike))) /
    sqrt(pairs$variance)
  subset_size <- n %/% 2 + 1
  medians <- matrix(errors[order(col(errors), errors)], n)[subset_size, ]
  rank(errors[, which.min(medians)], ties.method = "first") <= subset_size
}

# Each pair's residual from the line through the inliers, as a `z` score, and whether it
# `is_outlier`.
test_parity_residuals <- function(pairs, is_inlier, settings) {
  inliers <- pairs[is_inlier, ]
  line <- fit_parity_line(inliers, settings$discount, settings$forward)
  errors <- pairs$difference - line$discount * (line$forward - pairs$strike)
  weights <- 1 / inliers$variance
  centre <- weighted.mean(inliers$strike, weights)
  slope_variance <- (pairs$strike - centre)^2 / sum(weights * (inliers$strike - centre)^2)
  line_variance <- 1 / sum(weights) + if (is.null(settings$discount)) slope_variance else 0
  residual_df <- max(nrow(inliers) - 2, 1)
  t_inflation <- qt(0.99, residual_df + 2) / qnorm(0.99)
  mean_square <- sum(weights * errors[is_inlier]^2) / residual_df
  noise <- max(mean_square * t_inflation^2, settings$min_noise_sd^2)
  z <- errors / sqrt(noise * (pairs$variance + line_variance))
  list(z = z, is_outlier = abs(z) > 4 & abs(errors) > pairs$tolerance)
}
