# Frequency weights. A row of weight w then stands for w observations, which diagnostics and
# cross-validation must hold out separately.

# NULL unless the weights are frequencies. Those of a binomial proportion are its trials.
get_frequencies <- function(data) {
  family <- get_response_family(data)
  weights <- data$weights
  if (!is.null(weights) && is_discrete_family(family)) {
    is_single <- family$get_size(weights) == 1 | get_responses(data) %in% c(NA, family$boundaries)
    if (all(is_single)) weights
  }
}

# The number of observations that each row can be divided into; 1 if its weight is fractional.
count_row_copies <- function(frequencies) {
  ifelse(is_fractional(frequencies), 1, pmax(round(frequencies), 1))
}

# Bounds the cost of diagnostics, and is enough to detect each problem at its minimum effect size.
max_diagnosed_copies <- 1e4

# The same posterior, with frequencies as repeated rows. If there are too many, a proportional
# number are repeated, and further rows, the `remainder`, have the rest of the weights.
expand_frequencies <- function(fit) {
  frequencies <- get_frequencies(fit$data)
  counts <- if (!is.null(frequencies)) count_row_copies(frequencies)
  if (all(counts == 1)) {
    return(fit)
  }
  copies <- ceiling(counts * min(1, max_diagnosed_copies / sum(counts)))
  index <- rep(seq_along(copies), copies)
  incomplete <- which(copies < counts)
  data <- take_rows(fit$data, c(index, incomplete))
  data$weights <- c((frequencies / counts)[index], (counts - copies)[incomplete])
  data$remainder <- length(index) + seq_along(incomplete)
  refit_to_rows(fit, data, refit = FALSE)
}
