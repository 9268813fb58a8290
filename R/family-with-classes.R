# Likelihoods of several classes, which y counts from 0. For the fields, see R/family-protocol.R.

# The classes by decreasing frequency, with ties broken by the canonical order of the rows. A
# quantile residual needs an order, and this one does not depend on that of the levels.
order_classes <- function(data) {
  weights <- rep_len(data$weights %||% 1, length(data$y))
  sorted <- data$y[compute_canonical_order(NULL, data$x, weights, data$y)]
  order(-signif(c(rowsum(weights, data$y)), 12), match(seq_along(data$classes) - 1, sorted))
}

build_class_forecast <- function(fit, probabilities) {
  new_forecast("class", probabilities = probabilities, order = fit$data$class_order)
}

sample_class_response <- function(fit, rows, nsim, noise) {
  data <- fit$data
  check_no_derivative(rows)
  draws <- sample_columns(fit, rows, nsim)
  p <- get_response_family(data)$invert_links(draws, get_output_parameters(fit, 1), data)
  if (is.null(noise)) {
    return(`colnames<-`(p, as.character(data$classes)))
  }
  cumulative <- compute_row_cumsums(p)[, -ncol(p), drop = FALSE]
  decode_response(data, rowSums(cumulative < runif(nrow(p))))
}

compute_class_residuals <- function(fit, fitted, type) {
  y <- fit$data$y
  weights <- fit$data$weights %||% 1
  forecast <- build_class_forecast(fit, fitted)
  moments <- compute_forecast_moments(forecast, y)
  error <- moments$observed - moments$mean
  switch(
    type,
    response = (col(fitted) == y + 1) - fitted,
    working = abort("`type = \"working\"` is not available for a response with several classes."),
    pearson = sqrt(weights) * error / moments$sd,
    deviance = sign(error) * sqrt(-2 * weights * compute_forecast_log_density(forecast, y)),
    quantile = compute_quantile_residuals(forecast, y, runif(length(y)))
  )
}

class_family_fields <- list(
  order_classes = order_classes,
  classify = \(mean) max.col(mean, "first") - 1,
  # Those of a beta distribution with the probability's mean and sd.
  compute_confidence_limits = function(links, response, tails) {
    mean <- response$mean
    size <- pmin(pmax(mean * (1 - mean) / response$sd^2 - 1, 1e-3, na.rm = TRUE), 1e9)
    suppressWarnings(qbeta(rep(tails, each = length(mean)), mean * size, (1 - mean) * size))
  },
  build_forecasts = function(fit, rows, links, noise) {
    list(build_class_forecast(fit, summarize_links(fit, rows, links)[[1]]$mean))
  },
  predict_noise_variance = function(fit, rows, noise) {
    abort("`type = \"noise\"` is not available for a response with several classes.")
  },
  sample = sample_class_response,
  compute_residuals = compute_class_residuals
)

# The moments of the class probabilities, given those under mixture component k.
compute_class_mixture_moments <- function(links, data, compute_moments) {
  components <- lapply(seq_len(ncol(links[[1]]$component_means)), compute_moments)
  shape <- c(length(links[[1]]$mean), length(data$classes))
  moments <- mix_moments(bind_moment_columns(components), prod(shape))
  lapply(moments, array, shape, list(NULL, as.character(data$classes)))
}

# The thresholds between the classes, from the widths of the inner classes. They have mean 0.
compute_ordinal_thresholds <- function(widths) {
  thresholds <- cumsum(c(0, unname(widths)))
  thresholds - mean(thresholds)
}

# The widths that give the observed class frequencies when the linear predictor is constant.
compute_marginal_class_widths <- function(data) {
  counts <- tabulate(data$y + 1, length(data$classes)) + 0.5
  widths <- diff(qlogis(utils::head(cumsum(counts), -1) / sum(counts)))
  setNames(widths, sprintf("width[%s]", data$classes[seq_along(widths) + 1]))
}

approximate_ordinal_likelihood <- function(y, size, phi) {
  cuts <- compute_ordinal_thresholds(phi)
  list(link = ((c(cuts[1] - 2, cuts) + c(cuts, max(cuts) + 2)) / 2)[y + 1], noise = 3 / size)
}

compute_ordinal_log_density <- function(y, eta, size, phi) {
  cuts <- c(-Inf, compute_ordinal_thresholds(phi), Inf)
  plogis(cuts[y + 2] - eta, log.p = TRUE) +
    plogis(eta - cuts[y + 1], log.p = TRUE) +
    log(-expm1(cuts[y + 1] - cuts[y + 2]))
}

summarize_ordinal_links <- function(links, phis, data) {
  link <- links[[1]]
  compute_class_mixture_moments(links, data, function(k) {
    moments <- bind_moment_columns(lapply(seq_along(data$classes) - 1, function(y) {
      probability <- \(eta) exp(compute_ordinal_log_density(y, eta, 1, phis[[k]]))
      centre <- approximate_ordinal_likelihood(y, 1, phis[[k]])$link
      mean <- link$component_means[, k]
      compute_normal_moments(probability, mean, link$component_sds[, k], centre)
    }))
    list(mean = moments$mean / rowSums(moments$mean), sd = moments$sd)
  })
}

# The proportional odds model (McCullagh 1980). `mu` is the linear predictor.
response_families$ordinal <- new_response_family(
  "ordinal",
  "identity",
  link_name = "cumulative logit",
  has_classes = TRUE,
  is_ordered = TRUE,
  order_classes = \(data) NULL,
  log_density = compute_ordinal_log_density,
  initialize = function(data) {
    approximate_ordinal_likelihood(data$y, data$weights %||% 1, compute_marginal_class_widths(data))
  },
  parameters = function(data, residual_scale) {
    list(kind = rep("width", length(data$classes) - 2), unit = compute_marginal_class_widths(data))
  },
  dispersion = function(phi, data) {
    labels <- paste0(utils::head(data$classes, -1), "|", data$classes[-1])
    setNames(compute_ordinal_thresholds(phi), labels)
  },
  summarize = summarize_ordinal_links,
  invert_links = function(eta, phi, data) {
    codes <- rep(seq_along(data$classes) - 1, each = length(eta))
    probabilities <- exp(compute_ordinal_log_density(codes, c(eta), 1, phi))
    matrix(probabilities, length(eta), length(data$classes))
  },
  differentiate = \(mean, class, data) sign(mean %*% sign(class - seq_len(ncol(mean)))),
  overdispersion_advice = "The classes may not be in order; try `family = \"multinomial\"`."
)

compute_log_softmax <- function(eta) {
  eta <- eta - eta[cbind(seq_len(nrow(eta)), max.col(eta, "first"))]
  eta - log(rowSums(exp(eta)))
}

# With no class observed, the expected score of class k is -E p_k. Its expected curvature is
# E p_k (1 - p_k) K/(K - 1); see src/family/softmax.c.
summarize_softmax_links <- function(links, phis, data) {
  class_count <- length(links)
  compute_class_mixture_moments(links, data, function(k) {
    mean <- do.call(cbind, lapply(links, \(link) link$component_means[, k]))
    sd <- do.call(cbind, lapply(links, \(link) link$component_sds[, k]))
    index <- which(is.finite(rowSums(mean + sd)))
    likelihood <- list(family = "softmax", dispersion = numeric(), location_count = class_count)
    no_class <- rep(-1, length(index))
    terms <- evaluate_family_terms(likelihood, no_class, NULL, mean[index, ], sd[index, ]^2)
    probability <- matrix(-terms$score, ncol = class_count)
    complement <- probability %*% (1 - diag(class_count))
    mean[] <- sd[] <- NA
    mean[index, ] <- probability
    sd[index, ] <- sqrt(pmax(probability * complement - terms$curvature * (1 - 1 / class_count), 0))
    list(mean = mean, sd = sd)
  })
}

# The predictors are independent under the diagonal curvature B of src/family/softmax.c. With the
# true curvature W, their trends' precision gains J'(W - B) J, where J is the change of the
# posterior mean at the sites per unit of each coefficient. Without a process that is exact.
join_softmax_trend_factors <- function(roots, predictors) {
  first <- predictors[[1]]
  basis <- first$posterior$sites$basis
  if (ncol(basis) == 0) {
    return(diag(0))
  }
  jacobians <- lapply(predictors, function(predictor) {
    model <- predictor$posterior
    model$sites[c("basis", "least_squares", "trend_prior")] <- list(basis[, 0], numeric(), NULL)
    residuals <- apply(basis, 2, function(column) {
      model$sites$y <- column
      compute_site_weights(factorize_model(model))$residuals
    })
    matrix(residuals, nrow(basis))
  })
  rows <- first$posterior$sites$rows
  counts <- c(rowsum(rows$weight %||% rep(1, length(rows$site)), rows$site))
  p <- exp(compute_log_softmax(matrix(first$posterior$laplace$mode, nrow(basis))))
  blocks <- lapply(seq_along(roots), function(k) {
    excess <- counts * p[, k] - 1 / predictors[[k]]$posterior$sites$relative_noise
    tcrossprod(roots[[k]]) + first$variance * crossprod(jacobians[[k]], excess * jacobians[[k]])
  })
  weighted <- do.call(cbind, Map(`*`, jacobians, split_matrix_columns(p)))
  t(chol(build_block_diagonal(blocks) - first$variance * crossprod(sqrt(counts) * weighted)))
}

# One predictor per class, all with one kernel (Williams and Barber 1998). Only their differences
# are identified, so the link is the log odds of each class against the first.
response_families$multinomial <- new_response_family(
  "multinomial",
  "identity",
  native = "softmax",
  link_name = "softmax",
  has_classes = TRUE,
  log_density = \(y, eta, size, phi) compute_log_softmax(eta)[cbind(seq_along(y), y + 1)],
  # Only the search's aggregation of sites uses this score of the classes.
  initialize = \(data) {
    list(link = order(data$class_order)[data$y + 1] / max_class_count, noise = 4)
  },
  count_predictors = \(data) length(data$classes),
  build_loadings = function(data) {
    contrasts <- rbind(-1, diag(length(data$classes) - 1))
    list(weights = `colnames<-`(contrasts, as.character(data$classes[-1])))
  },
  join_trend_factors = join_softmax_trend_factors,
  summarize = summarize_softmax_links,
  invert_links = \(eta, phi, data) exp(compute_log_softmax(eta)),
  differentiate = \(mean, class, data) (col(mean) == class) - mean
)
