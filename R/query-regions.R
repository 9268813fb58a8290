# Averages over groups of rows, as linear functionals of the predictors. `group` has consecutive
# integers from 1, and the `weight` of each group's rows sums to 1.
#
# The mean uses all rows. For the sd, the rows of a large group are aggregated into cell centroids,
# with cells finer than the data can resolve.

# The result of predict() with `average`.
predict_region_averages <- function(fit, rows, labels, type, request) {
  if (!type %in% c("response", "link")) {
    abort("`average` needs `type = \"response\"` or `\"link\"`.")
  }
  labels <- check_region_labels(labels, rows)
  index <- which(!is.na(labels))
  group <- as.integer(labels)[index]
  weight <- 1 / tabulate(group)[group]
  noise <- if (request$interval == "prediction") {
    if (!get_response_family(fit$data)$is_conjugate) {
      abort("For this `family`, an `average` has no prediction interval.")
    }
    row_noise <- as.matrix(compute_expected_noise(fit, rows, request$noise))
    rowsum(weight^2 * row_noise[index, , drop = FALSE], group)
  }
  needs_sd <- request$sd || request$interval != "none"
  posterior <- compute_region_moments(fit, take_rows(rows, index), group, weight, type, needs_sd)
  mean <- posterior$mean
  if (request$interval != "none") {
    margin <- qnorm((1 + request$level) / 2) * sqrt(posterior$sd^2 + c(noise %||% 0))
    mean <- with_interval(mean, compute_region_interval(fit, type, mean, margin))
  }
  list(fit = mean, posterior = posterior, rows = list(row_names = levels(labels)))
}

check_region_labels <- function(labels, rows) {
  row_count <- nrow(rows$x)
  if (!is.null(rows$na.action) && length(labels) == row_count + length(rows$na.action)) {
    labels <- labels[-rows$na.action]
  }
  if (!is.atomic(labels) || !is.null(dim(labels)) || !length(labels) %in% c(1, row_count)) {
    abort("`average` must have one label, or one for each of the ", "{row_count} row{?s}.")
  }
  labels <- factor(if (length(labels) == row_count) labels else rep(labels, row_count))
  if (nlevels(labels) == 0) {
    abort("`average` must have at least one non-missing label.")
  }
  labels
}

# `mean` plus or minus `margin`, moved to the link scale by the delta method, so that it respects
# the bounds of the response.
compute_region_interval <- function(fit, type, mean, margin) {
  family <- if (type == "response") get_response_family(fit$data) else response_families$gaussian
  link <- if (family$has_classes) link_functions$logit else family$link
  centre <- link$linkfun(mean)
  half_width <- ifelse(margin > 0, margin / link$mu.eta(centre), 0)
  link$linkinv(c(centre - half_width, centre + half_width))
}

sum_by_group <- function(values, group) {
  sums <- rowsum(values, group)
  if (is.matrix(values)) `rownames<-`(sums, NULL) else as.vector(sums)
}

# The `mean` and, if requested, the `sd` of each group's average. A `stride` above 1 divides the
# cost of the hyperparameter mixture: the sd uses every `stride`-th component, and so does each
# row's expected response, from a start that rotates over the rows.
compute_region_moments <- function(fit, rows, group, weight, type, sd, stride = 1) {
  thinned <- thin_mixtures(fit, stride, min_count = 4)
  if (type == "response" && !get_response_family(fit$data)$is_linear) {
    response <- evaluate_rotated(fit, rows, stride, evaluate_response_with_variances)
    mean <- sum_by_group(weight * response$mean, group)
    sds <- if (sd) compute_response_region_sd(thinned, rows, group, weight, response)
    return(list(mean = mean, sd = if (sd) replace(mean, TRUE, sds)))
  }
  moments <- compute_link_region_moments(thinned, rows, group, weight, sd)
  if (stride > 1) {
    means <- evaluate_rotated(fit, rows, stride, \(...) evaluate_link(...)["mean"])$mean
    moments$mean <- sum_by_group(weight * means, group)
  }
  moments
}

# query(fit, rows), where each row gets every `stride`-th component of the mixtures.
evaluate_rotated <- function(fit, rows, stride, query) {
  if (stride == 1) {
    return(query(fit, rows))
  }
  strata <- split(seq_len(nrow(rows$x)), (seq_len(nrow(rows$x)) - 1) %% stride)
  results <- lapply(seq_along(strata), \(k) {
    query(thin_mixtures(fit, stride, start = k), take_rows(rows, strata[[k]]))
  })
  take_link_rows(concatenate_predictions(results), order(unlist(strata)))
}

# Like evaluate_response(), with the `variances` of the predictors' columns.
evaluate_response_with_variances <- function(fit, rows) {
  links <- evaluate_columns(fit, rows)
  c(evaluate_response(fit, rows, links), list(variances = bind_moment_columns(links)$sd^2))
}

compute_link_region_moments <- function(fit, rows, group, weight, sd) {
  links <- query_locations(fit, rows, function(predictor, rows) {
    copies <- nrow(rows$x) / length(group)
    groups <- c(outer(group, max(group) * (seq_len(copies) - 1), "+"))
    average_predictor(predictor, rows, groups, rep(weight, copies), sd)
  })
  if (is.null(fit$loadings)) {
    return(links[[1]])
  }
  # The loadings need each group's mean offset, and whether it averages values or derivatives.
  offset <- sum_by_group(weight * compute_shared_trend_basis(fit$data, rows)$offset, group)
  fit$data[c("trend", "offset")] <- list(list(), 0)
  orders <- rows$orders[match(seq_along(offset), group), , drop = FALSE]
  combine_links(fit, links, list(x = cbind(offset), offset = offset, orders = orders))
}

# The delta method. For each response, the slopes in each of the predictors' columns that give a
# row's expected response its posterior sd.
compute_response_slopes <- function(fit, response) {
  family <- get_response_family(fit$data)
  mean <- as.matrix(response$mean)
  variances <- response$variances
  lapply(seq_len(ncol(mean)), function(j) {
    direction <- if (family$has_classes) {
      family$differentiate(mean, j, fit$data)
    } else {
      col(variances) == get_output_columns(fit)[j]
    }
    direction <- array(direction, dim(variances))
    scale <- as.matrix(response$sd)[, j] / sqrt(rowSums(direction^2 * variances))
    direction * replace(scale, !is.finite(scale), 0)
  })
}

# The sum of query(predictor, rows, slopes) over the predictors' columns, where its `slopes` have
# one column per response.
sum_column_queries <- function(fit, rows, slopes, query) {
  predictors <- get_location_predictors(fit)
  column_counts <- vapply(predictors, count_part_columns, 0)
  results <- Map(
    seq_len(sum(column_counts)),
    rep(predictors, column_counts),
    sequence(column_counts),
    f = function(k, predictor, output) {
      is_stacked <- count_part_columns(predictor) > 1
      own_rows <- if (is_stacked) build_stacked_rows(predictor, rows, output) else rows
      query(predictor, own_rows, do.call(cbind, lapply(slopes, \(slope) slope[, k])))
    }
  )
  Reduce(`+`, results)
}

compute_response_region_sd <- function(fit, rows, group, weight, response) {
  compute_variances <- function(predictor, rows, slopes) {
    sum_complete_groups(predictor, rows, group, weight * slopes)$sd^2
  }
  sqrt(sum_column_queries(fit, rows, compute_response_slopes(fit, response), compute_variances))
}

# For each response, the covariance of the groups' sums of the expected response, with a `weight`
# of any sign. Rows are not aggregated.
compute_region_covariances <- function(fit, rows, group, weight) {
  slopes <- if (get_response_family(fit$data)$is_linear) {
    repeat_loadings <- \(loadings) matrix(loadings, length(group), length(loadings), byrow = TRUE)
    lapply(split_matrix_columns(get_loading_weights(fit)), repeat_loadings)
  } else {
    compute_response_slopes(fit, evaluate_response_with_variances(fit, rows))
  }
  covariances <- sum_column_queries(fit, rows, slopes, function(predictor, rows, slopes) {
    covariance <- evaluate_posterior(predictor, rows, sd = TRUE, cov = TRUE)$covariance
    sum_both_sides <- \(w) c(rowsum(w * t(rowsum(w * covariance, group)), group))
    do.call(cbind, lapply(split_matrix_columns(weight * slopes), sum_both_sides))
  })
  lapply(split_matrix_columns(covariances), matrix, max(group))
}

get_loading_weights <- function(fit) fit$loadings$weights %||% matrix(1)

average_predictor <- function(predictor, rows, group, weight, sd) {
  compute_mean <- \() sum_by_group(weight * evaluate_posterior(predictor, rows)$mean, group)
  if (!sd) {
    return(list(mean = compute_mean()))
  }
  if (!has_normal_posterior(predictor, rows)) {
    return(list(mean = compute_mean(), sd = simulate_region_sd(predictor, rows, group, weight)))
  }
  sums <- sum_complete_groups(predictor, rows, group, cbind(weight))
  list(mean = c(sums$mean %||% compute_mean()), sd = c(sums$sd))
}

# Monte Carlo estimate from 200 fixed-seed draws at up to 200 rows of each group.
simulate_region_sd <- function(predictor, rows, group, weight) {
  selected <- unlist(lapply(split(seq_along(group), group), \(index) {
    index[select_evenly_spaced_indices(length(index), 200)]
  }))
  rows <- take_rows(rows, selected)
  draws <- suppressWarnings(with_fixed_seed(sample_posterior(predictor, rows, 200)))
  means <- rowsum(weight[selected] * draws, group[selected]) /
    c(rowsum(weight[selected], group[selected]))
  mix_moments(list(mean = means, sd = 0 * means), nrow(means))$sd
}

# The `sd` of the weighted sum over each group, for each column of `weights`; NA for a group with a
# row that cannot be predicted. Also the `mean`, unless rows were aggregated.
sum_complete_groups <- function(predictor, rows, group, weights) {
  result <- rep(list(matrix(NA_real_, max(group), ncol(weights))), 2)
  names(result) <- c("mean", "sd")
  is_complete <- !seq_len(max(group)) %in%
    group[!suppressWarnings(is_predictable_row(predictor, rows))]
  index <- which(is_complete[group])
  if (length(index) == 0) {
    return(result["sd"])
  }
  rows <- prepare_solver_rows(predictor, take_rows(rows, index))
  group <- cumsum(is_complete)[group[index]]
  weights <- replace(weights, is.na(weights), 0)[index, , drop = FALSE]
  sizes <- tabulate(group)
  # Twenty cells per site, if the groups partition the region of the data. Small queries are exact.
  max_cells <- pmax(
    20 * count_sites(predictor$posterior) * sizes / sum(sizes),
    64,
    sqrt(4e6 / length(sizes))
  )
  max_cells <- pmin(max_cells, get_solver(predictor$posterior)$max_sum_points)
  cells <- aggregate_rows_into_cells(predictor, rows, group, weights, max_cells)
  sums <- predict_cell_sums(get_component_posteriors(predictor), cells)
  result$sd[is_complete, ] <- predictor$coding$scale * sums$sd
  result$mean[is_complete, ] <- predictor$coding$scale *
    sums$mean +
    rowsum(weights * rows$offset, group)
  result[c("mean"[all(is_complete) && length(cells$group) == length(group)], "sd")]
}

# Aggregates `rows` into the weighted centroids of at most about `max_cells` cells per group, sorted
# by `group`, each with its total `weights`. In more than three inputs grid cells would be too wide,
# so one row represents each run of consecutive rows.
aggregate_rows_into_cells <- function(predictor, rows, group, weights, max_cells) {
  weight <- rowSums(abs(weights))
  numeric_columns <- which(predictor$posterior$kernel$categorical == 0)
  dimension <- length(numeric_columns) - !is.null(predictor$data$inputs$sphere)
  group_sizes <- tabulate(group)
  index_in_group <- replace(group, order(group), sequence(group_sizes))
  keys <- if (dimension > 3) {
    list(floor(index_in_group * (max_cells / group_sizes)[group]))
  } else {
    cells_per_input <- floor(max_cells^(1 / max(1, dimension)))[group]
    lapply(numeric_columns, \(j) compute_cell_index(rows$x[, j], group, cells_per_input))
  }
  labels <- cbind(rows$x[, -numeric_columns, drop = FALSE], rows$orders, rows$levels)
  keys <- c(
    list(group, index_in_group * (group_sizes <= max_cells)[group]),
    keys,
    split_matrix_columns(labels)
  )
  permutation <- do.call(order, c(keys, method = "radix"))
  is_first <- Reduce(`|`, lapply(keys, \(key) c(TRUE, diff(key[permutation]) != 0)))
  cell <- replace(group, permutation, cumsum(is_first))
  merged <- take_rows(rows, permutation[is_first])
  cell_weights <- c(rowsum(weight, cell))
  normalized_weights <- ifelse(
    cell_weights[cell] > 0,
    weight / cell_weights[cell],
    1 / tabulate(cell)[cell]
  )
  compute_centroids <- \(values) unname(rowsum(normalized_weights * values, cell))
  if (dimension <= 3) {
    merged$x[, numeric_columns] <- compute_centroids(rows$x[, numeric_columns, drop = FALSE])
  }
  merged$basis <- compute_centroids(rows$basis)
  merged$design <- if (!is.null(rows$design)) compute_centroids(rows$design)
  c(merged, list(group = group[permutation[is_first]], weights = rowsum(weights, cell)))
}

compute_cell_index <- function(x, group, cell_count) {
  ranges <- vapply(split(x, group), range, numeric(2), USE.NAMES = FALSE)
  width <- (ranges[2, ] - ranges[1, ])[group]
  # The offset 0.0137 keeps the points of a regular grid off the cell boundaries.
  floor((x - ranges[1, group]) * ifelse(width > 0, (cell_count - 0.0137) / width, 0))
}

# The moments of each group's weighted sums. Small groups are batched into one solver call.
predict_cell_sums <- function(posteriors, cells) {
  solver <- get_solver(posteriors[[1]])
  sizes <- pmin(pmax(tabulate(cells$group), solver$sum_batch_size / 64), solver$sum_batch_size)
  batch <- cumsum(sizes) %/% (solver$sum_batch_size + 1)
  count <- ncol(cells$weights)
  sums <- lapply(split(seq_along(cells$group), batch[cells$group]), function(index) {
    if (length(index) > 2 * solver$max_sum_points) {
      check_covariance_memory(
        posteriors[[1]],
        length(index),
        "Average over fewer levels of the factors."
      )
    }
    group <- cells$group[index] - cells$group[index[1]]
    rows <- take_rows(cells, index)
    rows$sums <- matrix(0, (max(group) + 1) * count, length(index))
    rows$sums[cbind(c(outer(group * count, seq_len(count), "+")), seq_along(index))] <- rows$weights
    predict_mixture(posteriors, rows, sd = TRUE)[c("mean", "sd")]
  })
  lapply(concatenate_predictions(sums), matrix, ncol = count, byrow = TRUE)
}
