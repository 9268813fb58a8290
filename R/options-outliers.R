# Outlier detection in an option chain.
#
# An outlier masks itself by biasing the fit and inflating the noise estimate. So suspected outliers
# are excluded, and each is tested against the fit without them.

# Alternates fitting and outlier tests, starting from the subset `is_inlier`. Returns the state with
# the final `is_inlier`.
fit_with_outlier_rejection <- function(chain, prior, start, is_inlier, ratio) {
  was_tested <- !is_inlier
  for (iteration in seq_len(20)) {
    state <- c(fit_density(chain, prior, start, is_inlier, ratio), list(is_inlier = is_inlier))
    scores <- compute_outlier_scores(chain, state)
    is_consistent <- scores$local_z < 5 | !scores$exceeds_tolerance
    is_readmitted <- !is_inlier & chain$is_eligible & is_consistent
    is_suspected <- is_inlier & scores$exceeds_tolerance & scores$global_z > 3
    is_flagged <- is_suspected & (!was_tested | scores$local_z > 5)
    is_excluded <- is_local_score_maximum(chain, scores$global_z * is_flagged)
    was_tested <- was_tested | is_excluded
    is_retained <- (is_inlier | is_readmitted) & !is_excluded
    is_inlier <- resolve_parity_conflicts(chain, is_retained, scores$global_z + 1e6 * !is_inlier)
    if (identical(is_inlier, state$is_inlier) || length(unique(chain$strike[is_inlier])) < 4) {
      break
    }
  }
  state
}

# Studentised prediction residuals. `global_z` is scaled by the fit's noise sd, and `local_z` by the
# running median over quotes of similar price, since the noise may increase with the price.
# `exceeds_tolerance` compares the raw residual with `chain$tolerance`.
compute_outlier_scores <- function(chain, state) {
  errors <- abs(compute_quote_residuals(chain, state))
  noise <- state$sd^2 * chain$variance
  fit_variance <- rowSums((state$jacobian %*% state$root)^2)
  z <- errors /
    sqrt(ifelse(state$is_inlier, pmax(noise - fit_variance, 0.01 * noise), noise + fit_variance))
  price_order <- order(chain$price)
  window <- min(15, length(z) - 1 + length(z) %% 2)
  local_scale <- runmed(z[price_order], window, "constant")[order(price_order)] / qnorm(0.75)
  list(
    global_z = z / max(min(1, median(z) / qnorm(0.75)), chain$min_noise_sd / state$sd),
    local_z = z / pmax(local_scale, 1),
    exceeds_tolerance = errors > chain$tolerance
  )
}

# An outlier also inflates its neighbours' residuals, so only the maximum score in each window of 9
# quotes is excluded per iteration.
is_local_score_maximum <- function(chain, scores) {
  strike_order <- order(chain$strike)
  sorted <- scores[strike_order]
  window_maxima <- do.call(pmax, asplit(embed(c(numeric(4), sorted, numeric(4)), 9), 2))
  c(sorted > 0 & sorted == window_maxima)[order(strike_order)]
}

# At a strike that violates parity, retains only the quotes within tolerance of the one with the
# lowest score.
resolve_parity_conflicts <- function(chain, is_inlier, scores) {
  for (strike in unique(chain$strike[chain$violates_parity & is_inlier])) {
    indices <- which(chain$strike == strike & is_inlier)
    best_index <- indices[which.min(scores[indices])]
    differences <- abs(chain$value[indices] - chain$value[best_index])
    is_inlier[indices] <- differences <= chain$tolerance[indices] + chain$tolerance[best_index]
  }
  is_inlier
}
