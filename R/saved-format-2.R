# Converts a fit of format 2 to format 3. In format 2 a fit was its only predictor, and models with
# several were classes of their own. They keep their estimates and posteriors.

migrate_format_2_fit <- function(fit) {
  fit$data <- rename_format_2_data(fit$data)
  if (inherits(fit, "rkhs_outputs")) {
    return(migrate_format_2_outputs(fit))
  }
  if (inherits(fit, "rkhs_multinomial")) {
    return(migrate_format_2_classes(fit))
  }
  predictor <- migrate_format_2_predictor(fit)
  # A noise formula under which the noise was found constant has no part in the model.
  noise_fields <- if (is.null(fit$noise_model)) c("noise_x", "noise_inputs", "noise_reader")
  predictor$data[c("relative_noise", noise_fields)] <- NULL
  migrated <- new_fit(list(predictor), fit$call, intersect(class(fit), "rkhs_sobolev"))
  migrated[c("candidates", "series")] <- list(fit$candidates, fit$series)
  if (is.null(fit$noise_model)) migrated else migrate_format_2_noise(migrated, fit)
}

migrate_format_2_predictor <- function(fit) {
  predictor <- unclass(fit)
  predictor[c("format", "call", "na.action", "family", "dispersion")] <- NULL
  predictor[c("candidates", "series", "noise_model", "average")] <- NULL
  predictor$data <- rename_format_2_data(fit$data)
  predictor$estimate$dispersion_kinds <- rename_format_2_terms(fit$estimate$dispersion_kinds)
  migrate_posterior <- function(posterior) {
    posterior <- rename_format_2_posterior(posterior)
    if (!is.null(posterior$likelihood$family)) {
      posterior$likelihood$location_count <- 1
      posterior$likelihood["correction_threshold"] <- list(posterior$likelihood$tolerated)
      posterior$laplace$trend_log_determinant <- posterior$laplace$of_trend
    }
    posterior
  }
  predictor$posterior <- migrate_posterior(fit$posterior)
  predictor$hyperparameter_mixture <- if (!is.null(fit$average)) {
    lapply(fit$average, migrate_posterior)
  }
  subclasses <- intersect(class(fit), c("rkhs_projected", "rkhs_shaped"))
  structure(predictor, class = c(subclasses, "rkhs_predictor"))
}

# Fields, parameter kinds and kernel operations, by their names in format 2.
format_2_names <- c(
  halves = "first_child_sizes",
  least_eigenvalue = "min_eigenvalue",
  muted = "excluded_terms",
  need_counts = "cell_knot_counts",
  needed = "variable_names",
  needs = "cell_knots",
  other = "pooled_labels",
  reach = "squared_blend_radii",
  roundness = "periodic_lengthscale",
  scatter = "noise_scale",
  tails = "degrees_of_freedom",
  turn = "rotation",
  wave = "cosine_lengthscale"
)

rename_format_2_terms <- function(terms) {
  is_renamed <- terms %in% names(format_2_names)
  if (any(is_renamed)) replace(terms, is_renamed, format_2_names[terms[is_renamed]]) else terms
}

rename_format_2_fields <- function(fields) setNames(fields, rename_format_2_terms(names(fields)))

rename_format_2_data <- function(data) {
  is_reader <- endsWith(names(data), "reader")
  rename_format_2_fields(replace(data, is_reader, lapply(data[is_reader], rename_format_2_fields)))
}

rename_format_2_posterior <- function(posterior) {
  posterior$solution <- rename_format_2_fields(posterior$solution)
  posterior$solution$state <- rename_format_2_fields(posterior$solution$state)
  posterior$kernel$parameters$kind <- rename_format_2_terms(posterior$kernel$parameters$kind)
  for (k in seq_along(posterior$kernel$nodes)) {
    posterior$kernel$nodes[[k]]$op <- rename_format_2_terms(posterior$kernel$nodes[[k]]$op)
  }
  posterior
}

# The location was an exact fit at weights divided by the noise factors, and the `noise_model` was a
# Gamma fit to its squared residuals. Its parameters were not reported, and its leverages were
# counted as degrees of freedom.
migrate_format_2_noise <- function(migrated, fit) {
  factors <- fit$data$relative_noise
  location <- migrated$predictors[[1]]
  location$data <- migrated$data[!startsWith(names(migrated$data), "noise_")]
  location$data$weights <- (fit$data$weights %||% 1) / factors
  location$posterior$likelihood$dispersion <- sqrt(fit$noise_var) / fit$coding$scale
  location$estimate$dispersion <- "sd"
  dispersion <- migrate_format_2_predictor(fit$noise_model$fit)
  weights <- compute_site_weights(dispersion$posterior, diagonal = TRUE)
  dispersion$is_dispersion <- TRUE
  dispersion$mean_factor <- fit$noise_model$mean
  dispersion$training_factors <- factors
  dispersion$extra_df <- max(0, sum(1 - weights$noise * weights$diagonal) - 1)
  dispersion$estimate$free <- integer()
  dispersion$spec[c("variance", "priors")] <- list(dispersion$variance, dispersion_priors)
  replace(migrated, "predictors", list(list(location, dispersion)))
}

# The `loadings` were a matrix for principal components, and otherwise one scale for each output.
migrate_format_2_outputs <- function(fit) {
  data <- fit$data
  is_stacked <- isTRUE(fit$is_stacked)
  parts <- lapply(fit$parts, function(part) {
    part$data$source_index <- if (is_stacked) {
      which(!is.na(data$outputs))
    } else {
      match(part$data$rows, data$rows)
    }
    migrate_format_2_fit(part)
  })
  if (is.matrix(fit$loadings)) {
    weights <- fit$loadings
    components <- format_counted_noun(length(parts), "principal component")
    description <- paste("fitted through", components)
    df <- length(weights) + length(fit$scales)
    projection <- fit$directions / fit$scales
    loadings <- new_loadings(data, projection, description, weights, log(fit$scales), df)
    loadings$centre <- rep_len(fit$centre, length(fit$scales))
    loadings$residual_variance <- unname(fit$rest)
  } else {
    scales <- fit$loadings
    description <- if (is_stacked) describe_stacked_outputs(scales) else "each fitted alone"
    loadings <- new_loadings(data, diag(1 / scales), description, diag(scales), log(scales))
  }
  combine_fits(parts, loadings, data, fit$spec, fit$call)
}

# Unordered classes were a continuation-ratio model: the k-th of `class_order` against all later
# ones, as independent binomial fits. The fit itself was the first of these `splits`.
migrate_format_2_classes <- function(fit) {
  data <- replace(fit$data, c("family", "class_order"), list("continuation_ratio", fit$class_order))
  observations <- split_continuation_ratios(NULL, data)
  first <- replace(unclass(fit), "converged", fit$is_first_converged)
  first[c("class_order", "splits", "is_first_converged")] <- NULL
  migrate_part <- \(part, rows) migrate_format_2_fit(replace(part, "data", list(rows)))
  parts <- Map(migrate_part, c(list(first), fit$splits), observations)
  labels <- vapply(observations, `[[`, "", "label")
  weights <- array(diag(length(labels)), rep(length(labels), 2), list(NULL, labels))
  loadings <- list(weights = weights, description = "each against the later ones")
  combine_fits(parts, loadings, data, fit$spec, fit$call)
}

split_continuation_ratios <- function(fit, data) {
  ranks <- order(data$class_order)[data$y + 1]
  classes <- as.character(data$classes[data$class_order])
  lapply(seq_along(classes[-1]), function(k) {
    index <- which(ranks >= k)
    if (length(index) == 0) {
      abort("No row is left of the classes {format_list(classes[k:length(classes)])}.")
    }
    rows <- take_rows(data, index)
    rows[c("classes", "class_order", "frame", "na.action")] <- NULL
    rows$y <- as.double(ranks[index] == k)
    rows$response <- paste(classes[k], "against", format_list(classes[-(1:k)]))
    replace(rows, c("family", "label", "source_index"), list("logit", classes[k], index))
  })
}

# One column per class: its own column of `selected`, times `continued` of all earlier classes.
multiply_continuation_ratios <- function(selected, continued, data) {
  products <- cbind(selected, rep(1, nrow(selected)))
  for (k in seq_len(ncol(continued))) {
    products[, -(1:k)] <- products[, -(1:k)] * continued[, k]
  }
  `colnames<-`(products[, order(data$class_order), drop = FALSE], as.character(data$classes))
}

# Estimating again gives a fit of the present multinomial family.
response_families$continuation_ratio <- new_response_family(
  "multinomial",
  "identity",
  link_name = "continuation ratio",
  has_classes = TRUE,
  is_retired = TRUE,
  split = split_continuation_ratios,
  fit = \(data, spec, call) fit_gp(replace(data, "family", "multinomial"), spec, call),
  summarize = function(links, phis, data) {
    p <- bind_moment_columns(lapply(links, link_functions$logit$summarize))
    mean <- multiply_continuation_ratios(p$mean, 1 - p$mean, data)
    square <- multiply_continuation_ratios(p$mean^2 + p$sd^2, (1 - p$mean)^2 + p$sd^2, data)
    list(mean = mean, sd = sqrt(pmax(square - mean^2, 0)))
  },
  invert_links = \(eta, phi, data) multiply_continuation_ratios(plogis(eta), plogis(-eta), data),
  differentiate = function(mean, class, data) {
    p <- mean[, data$class_order, drop = FALSE]
    ratios <- (p / (p %*% lower.tri(diag(ncol(p)), diag = TRUE)))[, -ncol(p), drop = FALSE]
    rank <- match(class, data$class_order)
    (col(ratios) == rank) - (col(ratios) <= rank) * ratios
  }
)
