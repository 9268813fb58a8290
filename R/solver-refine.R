# Accuracy control for Vecchia's approximation. It is compared with the less accurate one that has
# half as many neighbours, and the number of neighbours is doubled until the two agree.

is_single_block <- function(model) model$solver$neighbours >= count_sites(model) - 1

refine_vecchia <- function(setup, posterior) {
  if (
    is_auto_solver(setup$spec) &&
      can_use_dense_solver(count_sites(posterior), max_dense_sites_for_posterior)
  ) {
    exact <- with_solver(posterior, setup, solvers$dense)
    return(factorize_with_jitter(with_jitter(exact, posterior$solver$jitter), setup))
  }
  if (is_single_block(posterior)) {
    return(posterior)
  }
  probes <- build_probe_rows(posterior)
  evaluate_probes <- function(posterior, sd = TRUE) {
    c(predict_rows(posterior, probes, sd), log_likelihood = -posterior$solution$criterion / 2)
  }
  previous <- evaluate_probes(scale_neighbour_count(setup, posterior, 1 / 2), sd = FALSE)
  while (!is_single_block(posterior)) {
    current <- evaluate_probes(posterior)
    error <- sqrt(mean(((current$mean - previous$mean) / current$sd)[current$sd > 0]^2))
    if (
      !needs_more_neighbours(
        setup,
        posterior,
        error,
        current$log_likelihood - previous$log_likelihood
      )
    ) {
      return(c(posterior, error = error))
    }
    previous <- current
    posterior <- scale_neighbour_count(setup, posterior, 2)
  }
  posterior
}

needs_more_neighbours <- function(setup, posterior, error, log_likelihood_change) {
  n <- count_sites(posterior)
  max_neighbours <- if (isTRUE(error > vecchia_mean_tolerance)) {
    if (n <= max_fully_refined_sites) max_refined_neighbours else max_economical_neighbours
  } else {
    if (abs(log_likelihood_change) > max(1, vecchia_log_likelihood_tolerance * n)) {
      max_economical_neighbours
    } else {
      0
    }
  }
  is.na(setup$spec$control$neighbours) && 2 * posterior$solver$neighbours <= max_neighbours
}

# The posterior with the number of neighbours multiplied by `multiplier`.
scale_neighbour_count <- function(setup, posterior, multiplier) {
  neighbour_count <- ceiling(multiplier * posterior$solver$neighbours)
  posterior$solver$neighbours <- min(neighbour_count, count_sites(posterior))
  factorize_with_jitter(posterior, setup)
}

# Midpoints of pairs of sites whose lag in the solver's ordering ranges from 1 to n / 10.
build_probe_rows <- function(posterior, probe_count = vecchia_probe_count) {
  sites <- posterior$sites
  n <- count_sites(posterior)
  site_order <- posterior$solution$state$order + 1
  positions <- select_stratified_indices(n, min(n, probe_count))
  lags <- ceiling((n / 10)^((seq_along(positions) %% 8) / 7))
  first_sites <- site_order[positions]
  second_sites <- site_order[ifelse(positions + lags <= n, positions + lags, positions - lags)]
  x <- sites$x[first_sites, , drop = FALSE]
  is_numeric <- posterior$kernel$categorical == 0
  x[, is_numeric] <- x[, is_numeric] / 2 + sites$x[second_sites, is_numeric] / 2
  list(
    x = x,
    basis = (sites$basis[first_sites, , drop = FALSE] + sites$basis[second_sites, , drop = FALSE]) /
      2
  )
}

count_knots <- function(posterior) posterior$solution$state$sizes[2]

describe_vecchia <- function(posterior) {
  if (is_single_block(posterior)) {
    return("exact; all rows are neighbours")
  }
  paste0(
    "approximate; ",
    format_counted_noun(posterior$solver$neighbours, "neighbour"),
    " and ",
    format_counted_noun(count_knots(posterior), "knot"),
    if (isTRUE(posterior$error >= 0)) {
      paste("; error about", signif(posterior$error, 1), "of the sd")
    }
  )
}
