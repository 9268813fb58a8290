# Leave-one-out cross-validation, at the mode of the hyperparameters. Each predictor leaves out its
# Gaussian observations or pseudo-observations in closed form (Vehtari et al. 2016).

# The table of tabulate_forecasts(). If `sampled`, a large fit may return NA for most rows.
predict_leave_one_out <- function(fit, sampled = FALSE) {
  data <- get_training_rows(fit)
  links <- unlist(
    lapply(get_parts(fit), evaluate_part_leave_one_out, data, sampled),
    recursive = FALSE
  )
  noise <- list(variances = lapply(links, `[[`, "noise"))
  forecasts <- predict_forecasts(fit, data, noise, split_links(fit, links))
  table <- tabulate_forecasts(forecasts, data, generate_fixed_uniforms(data))
  table[!is_informative_row(data) | is.na(table[, "observed"]), c("sd", "residual")] <- NA
  fill_copy_rows(table, data)
}

# The links of a part's location predictors at all `rows` of the fit. A row that the part does not
# use is predicted as a new one.
evaluate_part_leave_one_out <- function(part, rows, sampled) {
  lapply(get_location_predictors(part), function(predictor) {
    weights <- (part$data$weights %||% 1) / get_training_factors(part)
    predictor$data$weights <- rep_len(weights, length(part$data$y))
    link <- evaluate_leave_one_out(predictor, sampled)
    rows <- expand_predictor_rows(predictor, rows)
    index <- if (nrow(rows$x) > length(link$mean)) {
      predictor$data$source_index
    } else {
      seq_along(link$mean)
    }
    unused <- setdiff(seq_len(nrow(rows$x)), index[!is.na(predictor$coding$site)])
    link <- lapply(link, \(values) replace(rep(NA_real_, nrow(rows$x)), index, values))
    if (length(unused)) {
      predicted <- evaluate_posterior(predictor, take_rows(rows, unused), sd = TRUE)
      link$mean[unused] <- predicted$mean
      link$sd[unused] <- predicted$sd
    }
    c(link, list(component_means = cbind(link$mean), component_sds = cbind(link$sd)))
  })
}

# Per row of the predictor, given all other rows: its `mean` and `sd`, the `noise` variance, and the
# `error` of the mean, which is more accurate than a difference.
evaluate_leave_one_out <- function(predictor, sampled) UseMethod("evaluate_leave_one_out")

#' @export
evaluate_leave_one_out.default <- function(predictor, sampled) {
  posterior <- predictor$posterior
  site <- predictor$coding$site
  weights <- (if (sampled) compute_subsampled_site_weights(posterior)) %||%
    compute_site_weights(posterior, diagonal = TRUE)
  if (!is.null(predictor$data$inputs$output)) {
    weights <- leave_out_stacked_rows(predictor, weights)
  }
  # The cavity distribution omits all rows of a site. Variances are relative to the process
  # variance.
  site_variance <- 1 / replace(weights$diagonal, weights$diagonal == 0, NA)
  cavity <- list(
    error = (weights$alpha * site_variance)[site],
    variance = pmax(site_variance - weights$noise, 0)[site],
    noise = pmin(weights$noise, site_variance, na.rm = TRUE)[site],
    deviation = numeric(length(site))
  )
  index <- which(tabulate(site, length(site_variance))[site] > 1 & !is.na(weights$alpha[site]))
  if (length(index) && posterior$likelihood$variance > 0) {
    noise <- weights$noise[site[index]]
    marginal <- list(
      posterior_mean = (posterior$sites$y - weights$noise * weights$alpha)[site[index]],
      posterior_variance = posterior$likelihood$variance *
        noise *
        pmax(1 - noise * weights$diagonal[site[index]], 0)
    )
    rows <- get_inference(posterior)$linearize_rows(predictor, index, marginal)
    updated <- condition_on_replicates(lapply(cavity, `[`, index), rows, site[index])
    cavity <- Map(replace, cavity, list(index), updated[names(cavity)])
  }
  scale <- predictor$coding$scale
  list(
    mean = compute_row_offsets(predictor$data) + scale * (posterior$sites$y[site] - cavity$error),
    sd = scale * sqrt(posterior$likelihood$variance * cavity$variance),
    noise = scale^2 * posterior$likelihood$variance * cavity$noise,
    error = scale * (cavity$deviation + cavity$error)
  )
}

# The `noise` of each row `index`, over the process variance, and its `deviation` from its site.
describe_gaussian_rows <- function(predictor, index, marginal) {
  y <- (predictor$data$y - compute_row_offsets(predictor$data))[index] / predictor$coding$scale
  list(
    noise = compute_training_noise(predictor)[index] / predictor$variance,
    deviation = y - predictor$posterior$sites$y[predictor$coding$site[index]]
  )
}

# A Kalman update with the other `rows` of each `site` as one observation, which is exact if any of
# them is.
condition_on_replicates <- function(cavity, rows, site) {
  sum_others <- \(values) ave(values, site, FUN = sum) - values
  row_precision <- ifelse(rows$noise > 0, 1 / rows$noise, 0)
  precision <- pmax(sum_others(row_precision), .Machine$double.xmin)
  precision[sum_others(rows$noise == 0) > 0] <- Inf
  mean <- ifelse(precision == Inf, 0, sum_others(row_precision * rows$deviation) / precision)
  gain <- cavity$variance / (cavity$variance + 1 / precision)
  gain[is.na(cavity$variance) | precision == Inf] <- 1
  error <- ifelse(gain < 1, (1 - gain) * cavity$error, 0) - gain * mean
  c(rows, list(error = error, variance = gain / precision))
}

# The result of compute_site_weights() for 2,000 sites only. With noise D and posterior variance v,
# the diagonal is (D - v)/D^2. NULL below 10,000 sites, or if D is too small to divide by.
compute_subsampled_site_weights <- function(posterior) {
  n <- count_sites(posterior)
  sites <- posterior$sites
  has_independent_values <- is.null(sites$orders) && is.null(sites$noise_cov)
  if (n < 10000 || !has_independent_values || compute_min_noise_ratio(posterior) < 1e-7) {
    return(NULL)
  }
  selected <- select_stratified_indices(n, 2000)
  rows <- take_rows(sites[intersect(c("x", "basis", "levels", "design"), names(sites))], selected)
  fitted <- predict_rows(posterior, rows, sd = TRUE)
  noise <- posterior$likelihood$noise_ratio[(sites$group %||% 0) + 1] * sites$relative_noise
  expand_to_sites <- \(values) replace(rep(NA_real_, n), selected, values)
  alpha <- (sites$y[selected] - fitted$mean) / noise[selected]
  excess <- pmax(noise[selected] - fitted$sd^2 / posterior$likelihood$variance, 0)
  diagonal <- excess / noise[selected]^2
  list(alpha = expand_to_sites(alpha), diagonal = expand_to_sites(diagonal), noise = noise)
}
