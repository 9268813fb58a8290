# Copies of a row, as in a bootstrap sample or after a join. A copy shares the noise of its
# original, so it is no evidence of small noise; counted as a replicate, it would make the
# likelihood unbounded. Rows marked `is_copy` are treated as rows of weight 0.

# Equal replicates are copies if independent noise explains under this fraction of them. Rounding to
# a step of about the noise sd explains at least 0.28.
max_expected_tie_fraction <- 0.2

# Their number must also be significant at this level, so that ordinary rounded data keep all rows.
copy_significance <- 0.001

# Sets `data$is_copy`, if a process is fitted with an estimated continuous noise. Existing marks are
# kept, so that the copies of a held-out row stay out of its training set.
mark_copies <- function(data) {
  is_applicable <- has_process(data) &&
    is.null(data$noise_var %||% data$noise_cov) &&
    !is_discrete_family(get_response_family(data))
  may_have_ties <- is_applicable &&
    is.unsorted(data$x[, 1], strictly = TRUE) &&
    anyDuplicated(data$x[, 1]) > 0 &&
    anyDuplicated(data$y) > 0
  if (!may_have_ties) {
    return(data)
  }
  ties <- find_tied_rows(data)
  is_copy <- replace(logical(length(data$y)), ties$index, ties$original != ties$index)
  if (any(is_copy) && is_copy_pattern(as.matrix(get_responses(data)), ties)) {
    data$is_copy <- is_copy | (data$is_copy %||% FALSE)
  }
  data
}

# For the rows of positive weight, sorted by site and response: their `index`, their `site`, and
# their `original`, the row of largest weight among those that have the same site and responses.
find_tied_rows <- function(data) {
  inputs <- cbind(build_site_keys(data, data$x), data$orders, data$noise_x)
  responses <- as.matrix(get_responses(data)) - compute_row_offsets(data)
  responses[is.na(responses)] <- Inf
  weights <- rep_len(data$weights %||% 1, length(data$y))
  keys <- c(split_matrix_columns(cbind(inputs, responses)), list(-weights))
  index <- do.call(order, c(unname(keys), method = "radix"))
  index <- index[weights[index] > 0]
  differs_from_previous <- function(keys) {
    previous <- keys[index[-length(index)], , drop = FALSE]
    c(TRUE, rowSums(keys[index[-1], , drop = FALSE] != previous) > 0)
  }
  starts_site <- differs_from_previous(inputs)
  is_original <- starts_site | differs_from_previous(responses)
  original <- index[is_original][cumsum(is_original)]
  list(index = index, site = cumsum(starts_site), original = original)
}

# Independent replicates that tie with probability q are like draws from 1/q values, so m of them
# have (1 - (1 - q)^m)/q distinct ones. If no two replicates differ, nothing suggests independence.
is_copy_pattern <- function(responses, ties) {
  is_original <- ties$original == ties$index
  if (!anyDuplicated(ties$site[is_original])) {
    return(TRUE)
  }
  responses <- responses[ties$index, , drop = FALSE]
  q <- min(1, apply(responses, 2, estimate_tie_probability, ties$site, is_original), na.rm = TRUE)
  m <- tabulate(ties$site)
  expected_count <- max(0, sum(m + expm1(m * log1p(-q)) / q))
  tie_count <- sum(!is_original)
  expected_count < max_expected_tie_fraction * tie_count &&
    ppois(tie_count - 1, expected_count, lower.tail = FALSE) < copy_significance
}

# The probability that two independent replicates are equal. Rounding to a step h gives
# h/(2 sqrt(pi) sd) under normal noise. An atom, such as a detection limit, also ties different
# sites, so the rate of those ties is a lower bound.
estimate_tie_probability <- function(y, site, is_original) {
  count_pairs <- \(key) sum(choose(tabulate(key), 2))
  value <- match(y, unique(y), incomparables = NA)
  run <- cumsum(is_original)[!is.na(y)]
  between_site_rate <- (count_pairs(value) - count_pairs(run)) /
    max(1, choose(length(run), 2) - count_pairs(site[!is.na(y)]))
  is_distinct <- is_original & !is.na(y)
  y <- y[is_distinct]
  site <- site[is_distinct]
  noise_sd <- sqrt(sum((y - ave(y, site))^2) / sum(duplicated(site)))
  step <- min(Inf, diff(sort(unique(y))))
  max(step / (2 * sqrt(pi) * noise_sd), between_site_rate)
}

# Gives each copy the row of its original in `table`, which has one block of rows per output.
fill_copy_rows <- function(table, data) {
  if (is.null(data$is_copy)) {
    return(table)
  }
  ties <- find_tied_rows(data)
  is_copy <- data$is_copy[ties$index]
  index <- matrix(seq_len(nrow(table)), length(data$y))
  table[c(index[ties$index[is_copy], ]), ] <- table[c(index[ties$original[is_copy], ]), ]
  table
}
