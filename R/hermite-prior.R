# Joint estimation of the effect prior and the noise in correlated_shrink().
#
# Only their convolution is observed, so penalties make them identifiable. The noise is shrunk
# toward distributions that correlation can produce. Prior components that resemble overdispersed
# noise are penalised, and shifted components, which could imitate any noise, must improve a
# penalised score.

# Returns the fitted state. The prior is on the effects, or on effect / `se` (`relative`) if that
# increases the penalised score by more than 3. `sds` is the user's `prior_sd`, or NULL.
fit_prior_and_noise <- function(z, se, noise, sds) {
  rows <- build_mixture_rows(z, se)
  state <- select_effect_prior(rows, noise, sds)
  state$relative <- FALSE
  if (is.null(sds) && min(se) < max(se)) {
    standardised_rows <- replace(rows, "s", list(rows$counts))
    relative_state <- select_effect_prior(standardised_rows, noise, NULL)
    if (relative_state$score > state$score + 3) {
      rows <- standardised_rows
      state <- c(relative_state, relative = TRUE)
    }
  }
  state <- fit_mixture(state$bins, state, c(5e-5, 1e-6))
  # Drop components with a negligible proportion, which would slow the passes over all rows.
  is_retained <- !is.null(sds) | state$shares * length(z) > 0.02 | seq_along(state$shares) == 1
  state$prior <- lapply(state$prior, `[`, is_retained)
  state[c("shares", "costs")] <- list(state$shares[is_retained], state$costs[is_retained])
  refine_mixture_fit(rows, state)
}

# Fits priors without and with shifted components to the binned `rows`; returns the higher-scoring.
select_effect_prior <- function(rows, noise, sds) {
  bins <- aggregate_mixture_bins(rows)
  zero_mean_sds <- c(0, sds %||% build_prior_sd_grid(rows))
  fit_with_means <- function(means) {
    prior <- list(
      mean = c(0 * zero_mean_sds, means),
      sd = c(zero_mean_sds, shifted_component_relative_sd * abs(means))
    )
    fit_effect_prior(bins, set_effect_prior(noise, prior, bins))
  }
  centred_fit <- fit_with_means(numeric())
  means <- if (is.null(sds)) build_prior_mean_grid(rows)
  shifted_fit <- if (length(means)) fit_with_means(means)
  if (isTRUE(shifted_fit$score > centred_fit$score)) shifted_fit else centred_fit
}

# Correlations rho_ij give w_k the variance mean(rho_ij^k). The sds are those of ten blocks with
# correlation 1/2, sqrt(0.1/2^k), with larger sds for w_1 and w_2 (mean and variance).
#
# Only scores `z` that could be null identify the noise. The others would bias it to offset any
# error in the prior, so the precisions are divided by the fraction that could be null.
initialize_estimated_noise <- function(order, z) {
  null_fraction <- mean(abs(z) < max_plausible_null_score)
  if (null_fraction == 0) {
    return(initialize_mixture_state(0))
  }
  state <- initialize_mixture_state(order, precisions = \(k) {
    ifelse(k <= 2, 1 / c(0.25, 0.3)[k]^2, 10 * 2^k) / null_fraction
  })
  # A permanent log-determinant barrier keeps the density positive. At the unconstrained mode it has
  # zeros in the tails, where null scores would become false discoveries.
  replace(state, "root_count", 0.07)
}

# A density fitted to m controls has zeros in its tails, but by the rule of three the controls
# cannot exclude a tail mass of 3/m. Mix in that mass over about (-6, 6), with the density phi(x)
# mean(h_j(x)^2) for j up to 8.
initialize_fixed_noise <- function(null) {
  w <- c(1, unname(null$weights))
  if (any(w[-1] != 0)) {
    i <- 0:8
    tail_weights <- c(rbind(choose(9, i + 1) * sqrt(factorial(2 * i)) / (9 * factorial(i)), 0))
    tail_mass <- 3 / (null$nobs + 3)
    weight_count <- max(length(w), 17)
    w <- ((1 - tail_mass) *
      c(w, numeric(weight_count))[1:weight_count] +
      tail_mass * c(tail_weights, numeric(weight_count))[1:weight_count])
  }
  fields <- list(w = w, root = numeric(), absolute = 0 * w, precisions = 0 * w)
  replace(initialize_mixture_state(0), names(fields), fields)
}

# The order increases by 2 when `n` triples, up to 12; higher orders would absorb tail effects.
choose_default_noise_order <- function(n) 2 * max(0, min(6, floor(log(n, 3) + 1e-9) - 1))

# A geometric grid with ratio sqrt(2), from min(se) / 4 to twice the largest effect.
build_prior_sd_grid <- function(rows) {
  min_sd <- min(rows$s) / 4
  max_sd <- max(2 * rows$s * sqrt(pmax(rows$z^2 - 1, 0)), 8 * min_sd)
  step_count <- ceiling(2 * log2(max_sd / min_sd))
  # Only effects or standard errors that span 20 orders of magnitude need a coarser grid.
  min_sd * 2^seq(0, step_count / 2, length.out = min(step_count + 1, 150))
}

# Means range from 2.4 to about 20 standard errors: a closer component is confounded with the noise,
# and a farther one does not affect it. The grid is fine and its components narrow, since excess
# width in the prior would bias the noise variance downward.
build_prior_mean_grid <- function(rows) {
  magnitudes <- 2.4 * median(rows$s) * 1.13^(0:17)
  effect_range <- range(rows$z * rows$s)
  c(-rev(magnitudes[magnitudes < -effect_range[1]]), magnitudes[magnitudes < effect_range[2]])
}

shifted_component_relative_sd <- 0.03

max_plausible_null_score <- 3 # includes 99.7% of standard normal noise

# Initialises the null proportion at 0.99, with Dirichlet weight 10.
set_effect_prior <- function(noise, prior, bins) {
  non_null_count <- length(prior$sd) - 1
  n <- sum(bins$counts)
  # A zero-mean component with an sd below about two standard errors is confounded with
  # overdispersed noise. Each such effect is penalised by 0.01 in log-likelihood, or more if n <
  # 3000, where sampling variation is larger.
  confounded_fraction <- drop(bins$counts %*% outer(1.9 * bins$s, prior$sd, ">")) / n
  confounded_fraction[prior$mean != 0 | prior$sd == 0 | length(noise$root) <= 1] <- 0
  shares <- c(0.99, rep(0.01 / non_null_count, non_null_count))
  costs <- 0.01 * max(n, 3000) * confounded_fraction
  replace(noise, c("prior", "shares", "null_count", "costs"), list(prior, shares, 9, costs))
}

# Fits the noise first, at fixed proportions, so that it explains as much as possible. Each active
# component has two parameters (proportion and location) and a penalty of 2.5, slightly above AIC's
# 2.
fit_effect_prior <- function(bins, state) {
  state <- fit_mixture(bins, state, c(20, 0.05), update_proportions = FALSE)
  state <- fit_mixture(bins, state, c(0.05, 1e-3))
  active_count <- sum(state$shares * sum(bins$counts) > 0.5)
  c(state, list(bins = bins, score = state$likelihood - state$penalty - 2.5 * active_count))
}
