# Large predictions are split into chunks, for progress reports or for the workers of the user's
# future::plan().

predict_in_chunks <- function(posteriors, rows, sd, cov, components = FALSE) {
  row_count <- nrow(rows$x)
  if (row_count <= 100 || cov) {
    return(predict_mixture(posteriors, rows, sd, cov, components))
  }
  seconds <- row_count * estimate_row_seconds(posteriors, sd)
  workers <- if (seconds > 1) count_workers() else 1
  report <- if (workers == 1) {
    new_progress_reporter("Predicting", seconds > 2, total = min(row_count, ceiling(seconds)))
  }
  if (workers == 1 && is.null(report)) {
    return(predict_mixture(posteriors, rows, sd, cov, components))
  }
  chunk_count <- min(row_count, if (workers > 1) workers else ceiling(seconds))
  rows <- rows[!names(rows) %in% c("offset", "outside", "row_index")]
  chunk_index <- ceiling(seq_len(row_count) / row_count * chunk_count)
  chunks <- lapply(split(seq_len(row_count), chunk_index), take_rows, data = rows)
  predictions <- if (workers > 1) {
    map_on_workers(
      chunks,
      predict_mixture,
      posteriors = posteriors,
      sd = sd,
      components = components
    )
  } else {
    lapply(chunks, function(chunk) {
      report()
      predict_mixture(posteriors, chunk, sd, components = components)
    })
  }
  concatenate_predictions(predictions)
}

estimate_row_seconds <- function(posteriors, sd) {
  length(posteriors) * get_solver(posteriors[[1]])$row_seconds(posteriors[[1]], sd)
}

concatenate_predictions <- function(predictions) {
  lapply(setNames(nm = setdiff(names(predictions[[1]]), "covariance")), function(name) {
    values <- unname(lapply(predictions, `[[`, name))
    do.call(if (is.matrix(values[[1]])) rbind else c, values)
  })
}

# The moments under the mixture of `posteriors`: of the rows' values or, if `rows` has a matrix of
# `sums`, of those linear functionals.
predict_mixture <- function(posteriors, rows, sd, cov = FALSE, components = FALSE) {
  request <- list(posteriors = posteriors, sd = sd, covariance = cov, components = components)
  .Call(C_gp_predict, c(rows, count = nrow(rows$sums %||% rows$x), request))
}

predict_rows <- function(posterior, rows, sd, cov = FALSE) {
  predict_mixture(list(posterior), rows, sd, cov)
}
