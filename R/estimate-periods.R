# Starting values for periods, from a periodogram. The likelihood has a local maximum for each
# number of cycles in the input's range, so a local search cannot find the period.

# The 5% quantile of the gaps between consecutive distinct values of `x`. Periods down to twice this
# have no aliases, whatever the mean gap.
compute_spacing_quantile <- function(x) {
  gaps <- diff(sort.int(x, method = "radix"))
  gaps <- gaps[gaps > min_relative_gap * sum(gaps)]
  quantile_index <- ceiling(length(gaps) / spacing_quantile_divisor)
  sort.int(gaps, partial = quantile_index)[quantile_index]
}

# The finest spacing that the search resolves. Off a regular grid, the deviations from it identify
# periods that are shorter than every gap.
compute_period_resolution <- function(x) {
  gap <- compute_spacing_quantile(x)
  if (is_on_grid(x, gap)) {
    return(gap)
  }
  min(gap, diff(range(x)) / length(unique(x)) / period_resolution_divisor)
}

is_on_grid <- function(x, step) {
  positions <- (x - min(x)) / step
  max(abs(positions - round(positions))) <= grid_position_tolerance
}

# Candidate periods along input `column`, relative to its range: a list of `set_count` vectors, each
# in decreasing order of power. The best period of each set is regressed out before the next set.
find_candidate_periods <- function(sites, column, harmonics, set_count) {
  is_value_site <- (sites$group %||% integer(length(sites$y))) == 0
  x <- sites$x[, column] - min(sites$x[, column])
  x <- x / max(x)
  spacings <- unique(c(compute_spacing_quantile(x), compute_period_resolution(x)))
  x <- x[is_value_site]
  y <- compute_detrended_response(sites, is_value_site)
  # Remove a polynomial trend. It would dominate the low frequencies and, with irregular inputs,
  # leak into all others.
  degree <- min(max_detrending_degree, length(y) %/% detrending_rows_per_degree)
  basis <- outer(x - 0.5, 0:degree, `^`)
  lapply(seq_len(set_count), function(set_index) {
    residuals <- if (length(y) > ncol(basis)) .lm.fit(basis, y)$residuals else y
    cycles <- find_peak_frequencies(x, residuals, spacings[1], harmonics)
    if (length(spacings) > 1) {
      cycles <- c(find_higher_frequencies(x, residuals, spacings, cycles), cycles)
    }
    angles <- outer(2 * pi * cycles[1] * x, seq_len(2 * length(harmonics) - 1))
    if (set_index < set_count) {
      basis <<- cbind(basis, cos(angles), sin(angles))
    }
    1 / cycles
  })
}

# Peaks between the Nyquist frequencies of the two `spacings`, best first. Nearly regular inputs
# have aliases that fit almost equally, so a peak's sinusoid must fit `y` better than those of
# `cycles`, by more than the gain expected from searching more frequencies.
find_higher_frequencies <- function(x, y, spacings, cycles) {
  periodogram <- compute_periodogram(x, y, spacings[2], fundamental_padding)
  peaks <- find_harmonic_peaks(periodogram$power, 1, periodogram$max_index) * periodogram$step
  peaks <- peaks[which(peaks > 0.5 / spacings[1])]
  compute_deviance <- function(frequency) {
    angles <- 2 * pi * frequency * x
    residuals <- .lm.fit(cbind(1, cos(angles), sin(angles)), y)$residuals
    length(y) * log(sum(residuals^2) + .Machine$double.xmin)
  }
  margin <- 2 * log(spacings[1] / spacings[2]) + alias_objective_margin
  deviances <- vapply(peaks, compute_deviance, 0)
  # `cycles` maximise a sum over harmonics, so they are slightly off the best sinusoid.
  best_cycles <- cycles[which.min(vapply(cycles, compute_deviance, 0))]
  cutoff <- optimize(compute_deviance, best_cycles + c(-0.5, 0.5), tol = 0.01)$objective - margin
  is_better <- deviances < cutoff
  peaks[is_better][order(deviances[is_better])]
}

# The `power` at multiples of the frequency `step`, and the `max_index` that `spacing` resolves.
# Bins of half that spacing represent a regular grid, and so its aliases, exactly. `max_bins` keeps
# the FFT size linear in the number of sites.
compute_periodogram <- function(x, y, spacing, padding) {
  max_bins <- max(min_periodogram_bin_limit, 2 * length(x))
  bin_width <- if (2 / spacing <= max_bins) spacing / 2 else max(spacing, 1 / max_bins)
  bin <- round(x / bin_width) + 1
  fft_size <- nextn(padding * max(bin, 8), c(2, 3))
  series <- numeric(fft_size)
  series[sort(unique(bin))] <- rowsum(y, bin)
  list(
    power = Mod(fft(series))^2,
    step = 1 / (fft_size * bin_width),
    max_index = floor(fft_size * min(0.5, bin_width / spacing / 2)) + 1
  )
}

# The frequencies, in cycles over [0, 1], at which the power of `y` summed over harmonics peaks.
find_peak_frequencies <- function(x, y, spacing, harmonics) {
  periodogram <- compute_periodogram(x, y, spacing, periodogram_padding)
  power <- periodogram$power
  max_index <- periodogram$max_index
  # A long-range process has high power at all low frequencies, so peaks are also ranked by power
  # relative to the background.
  whitened_power <- power / estimate_background_power(power)
  find_peaks <- \(power) find_harmonic_peaks(power, harmonics, max_index)
  peaks <- c(rbind(find_peaks(whitened_power), find_peaks(power)))
  peaks <- peaks[!is.na(peaks) & !duplicated(round(peaks / 2))]
  c(peaks * periodogram$step, 1)
}

# Medians of `power` over bands that widen with frequency, mirrored about the Nyquist frequency.
estimate_background_power <- function(power) {
  nyquist_index <- length(power) %/% 2
  band_edges <- unique(round(c(
    seq(0, min(nyquist_index, background_linear_limit), by = background_band_width),
    background_linear_limit * background_band_growth^(1:60),
    nyquist_index
  )))
  band_edges <- band_edges[band_edges <= nyquist_index]
  compute_band_median <- \(from, to) {
    median(power[1 + from + select_evenly_spaced_indices(to - from, background_sample_size)])
  }
  medians <- mapply(compute_band_median, band_edges[-length(band_edges)], band_edges[-1])
  min_background <- max(min_relative_background * max(power), .Machine$double.xmin)
  background <- pmax(rep(medians, diff(band_edges)), min_background)
  c(background[1], background, rev(background)[length(power) %% 2 == 1 | seq_along(background) > 1])
}

# The highest local maxima up to `max_index`, refined by parabolic interpolation.
find_harmonic_peaks <- function(power, harmonics, max_index) {
  frequencies <- 0:(max_index + 1)
  score <- 0
  for (k in seq_along(harmonics)) {
    score <- score + harmonics[k] * power[1 + (k * frequencies) %% length(power)]
  }
  peaks <- which(diff(sign(diff(score))) < 0)
  peaks <- peaks[order(-score[peaks + 1] * peaks^alias_tie_exponent)[1:periodogram_peak_count]]
  left_score <- score[peaks]
  right_score <- score[peaks + 2]
  peaks + (left_score - right_score) / (2 * (left_score - 2 * score[peaks + 1] + right_score))
}

# On a regular grid, a pattern of period P steps also has period P/k with permuted phases. A kernel
# with uncorrelated phases fits both equally, so P is preferred within `alias_objective_margin`.
resolve_period_alias <- function(stage, optimum, period) {
  theta <- optimum$theta
  table <- stage$table
  is_scale <- table$kind == "periodic_lengthscale" & table$owner == table$owner[period$entry]
  x <- stage$model$sites$x[, period$column]
  multiple <- find_grid_period_multiple(x, exp(theta[period$entry]))
  if (multiple == 1 || !any(theta[is_scale] < log(max_alias_lengthscale))) {
    return(optimum)
  }
  theta[period$entry] <- theta[period$entry] + log(multiple)
  longer <- minimize_objective(stage$model, table, theta, stage$tolerance, stage$max_steps)
  if (longer$value < optimum$value + alias_objective_margin) longer else optimum
}

# The smallest k for which k periods are an integer number of steps of the grid of `x`, to within
# one step over its range; 1 if `x` is not on a grid. `period` is relative to that range.
find_grid_period_multiple <- function(x, period) {
  step <- compute_spacing_quantile(x)
  if (!is_on_grid(x, step) || period > 0.5) {
    return(1)
  }
  k <- seq_len(0.5 / period)
  step_counts <- k * period * diff(range(x)) / step
  c(which(abs(step_counts - round(step_counts)) < k * period), 1)[1]
}
