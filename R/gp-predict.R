#' Predict and simulate from a Gaussian process
#'
#' The posterior of trend + \eqn{f}, or of one of its derivatives: universal kriging. Its sd
#' includes the uncertainty of the trend's coefficients and, where [gp_fit()] averages over them, of
#' the other parameters. For a Gaussian response, intervals are those of a normal distribution with
#' that mean and sd.
#'
#' @section Families:
#' That posterior is the one of the `"link"`. The `"response"` is the posterior mean of the expected
#' response. Where the fit averages over parameters, the link's posterior is a mixture of normal
#' distributions. Except for the Student and multinomial families, confidence limits are that
#' mixture's quantiles, so they need not be symmetric; those of the response are the same limits,
#' transformed. A prediction interval has the quantiles of the family's predictive distribution; for
#' a binomial one, of the proportion in `weights` trials. `deriv` and `cov` need the link.
#'
#' Several classes have a matrix of probabilities, and an interval adds a third dimension. Its
#' confidence limits are those of a beta distribution with the probability's mean and sd. For
#' ordered classes, a prediction interval counts them from 1; others have none. A multinomial link
#' has the log odds of each class against the first, and its `cov` is that of the columns in turn.
#'
#' `simulate()` draws new responses or, with `noise = FALSE`, the expected response, which has a
#' matrix in each column for several classes.
#'
#' @section Accuracy and cost:
#' Rows are predicted in blocks, so memory grows only linearly with their number, except for a
#' covariance matrix. See [gp_solvers] for the time per row. The sd is never below the rounding
#' error of the mean.
#'
#' @param object A fit from [gp_fit()].
#' @param newdata New inputs, in the form of the old; columns are matched by name. A row with `NA`
#'   gives `NA`, except that a grouping of `NA` sets its random effects to 0. A new level of a
#'   factor input, with a warning, or of a grouping is predicted from the prior.
#'   The default is the rows of the fit.
#' @param deriv Whole numbers: the order of the derivative in each input, or a matrix with such a
#'   row for each row of `newdata`.
#' @param se.fit Logical: return the posterior sd?
#' @param interval String: `"confidence"` for trend + \eqn{f}, `"prediction"` with noise added.
#' @param level Number between 0 and 1.
#' @param cov Logical: return the joint posterior covariance?
#' @param noise_var,weights The noise of the new rows: one number or one per row. Needed for
#'   prediction intervals if those of the fit differed by row.
#' @param type String: the `"response"` or the `"link"`, which are the same for a Gaussian family;
#'   the most probable `"class"`; the `"terms"` that add up to the link, one column for the trend,
#'   for each term of the kernel's sum and for each grouping, where the terms' means over the fit's
#'   rows are moved to the trend; the sd of the `"noise"`; or the
#'   `"quantile"` or `"cdf"` of a new response, with one column per element of `p` or `q`.
#' @param average Labels, one for all rows or one for each. The result is then for the average over
#'   the rows of each label. Its sd merges a large group's rows into cells, and is then right to
#'   a few percent. Time and memory are linear in the rows.
#' @param n.ahead Whole number: for a [series][gp_fit.ts], the number of steps past its end.
#' @param offset Numbers: the `offset` of the new rows. By default that argument of a formula fit is
#'   evaluated in `newdata`. Where it cannot be, and differed by row, it must be given.
#' @param nsim Whole number of draws.
#' @param seed As in [simulate()].
#' @param noise Logical: add noise to the draws? By default only at the rows of the fit, and not for
#'   a link or a given `deriv`.
#' @param re.form `NULL` for all random effects. `NA` or `~0` sets them to 0, so that `newdata`
#'   needs no grouping.
#' @param p,q Numbers: the probabilities of `type = "quantile"`, or the values of `type = "cdf"`.
#'   Ordered classes count from 1.
#' @param na.action Function, for the incomplete rows of `newdata`.
#' @param ... Not used.
#' @return `predict()` returns what [predict.lm()] would: a vector, or a matrix of `fit`, `lwr` and
#'   `upr`; with `se.fit` or `cov`, a list of that as `fit`, `se.fit` and `cov`. `simulate()`
#'   returns a data frame with one column per draw.
#' @references
#' Rasmussen, C. E. and Williams, C. K. I. (2006). *Gaussian Processes for Machine Learning*,
#' sections 2.2 and 2.7. MIT Press.
#' @examples
#' fit <- gp_fit(dist ~ speed, cars)
#' new <- data.frame(speed = c(10, 20))
#' predict(fit, new, interval = "prediction")
#' predict(fit, new, deriv = 1, se.fit = TRUE)
#' simulate(fit, 3, seed = 1, newdata = new)
#' @export
predict.rkhs_gp <- function(
  object,
  newdata = NULL,
  deriv = 0,
  se.fit = FALSE,
  interval = c("none", "confidence", "prediction"),
  level = 0.95,
  cov = FALSE,
  noise_var = NULL,
  weights = NULL,
  ...,
  type = c("response", "link", "class", "terms", "noise", "quantile", "cdf"),
  offset = NULL,
  average = NULL,
  n.ahead = NULL,
  re.form = NULL,
  p = NULL,
  q = NULL,
  na.action = na.pass
) {
  check_no_dots(...)
  object <- validate_and_migrate_fit(object)
  fit <- unclass(object) # `$` on a classed list first looks for a method
  type <- if (missing(type)) "response" else check_choice(type, "type", prediction_types)
  values <- check_distribution_values(type, p, q)
  interval <- check_choice(interval, "interval", c("none", "confidence", "prediction"))
  as_list <- check_flag(se.fit, "se.fit") | check_flag(cov, "cov")
  if (!missing(level)) {
    level <- check_interval_level(level, interval)
  }
  if (as_list || interval != "none") {
    check_prediction_request(fit, type, interval, cov, average)
  }
  times <- resolve_series_times(object, newdata, n.ahead)
  newdata <- newdata %||% c(times)
  random <- is.null(re.form)
  if (!random) {
    check_zero_random_effects(re.form)
  }
  rows <- build_query_rows(fit, newdata, deriv, missing(deriv), offset, random)
  noise <- check_noise_arguments(noise_var, weights, nrow(rows$x))
  if (!missing(na.action)) {
    rows <- apply_newdata_na_action(rows, na.action, lengths(list(noise_var, weights, average)))
  }
  request <- list(interval = interval, level = level, sd = as_list, cov = cov, noise = noise)
  prediction <- switch(
    if (is.null(average)) type else "average",
    response = predict_response(fit, rows, request),
    link = predict_link(fit, rows, request),
    class = list(fit = predict_classes(object, rows)),
    terms = predict_terms(object, rows, request),
    noise = list(fit = predict_noise_sd(object, rows, noise)),
    quantile = ,
    cdf = list(fit = predict_distribution(object, rows, noise, type, values)),
    average = predict_region_averages(object, rows, average, type, request)
  )
  if (!is.null(times) && is.null(average)) {
    prediction$fit <- as_aligned_series(prediction$fit, times)
    prediction$posterior$sd <- as_aligned_series(prediction$posterior$sd, times)
  }
  build_prediction_result(fit, prediction$rows %||% rows, prediction, as_list)
}

# The `noise` of R/query-noise.R. Its values must be valid even if the request does not use them.
check_noise_arguments <- function(noise_var, weights, row_count) {
  list(
    noise_var = if (!is.null(noise_var)) check_per_row(noise_var, "noise_var", row_count),
    weights = if (!is.null(weights)) check_per_row(weights, "weights", row_count)
  )
}

prediction_types <- c("response", "link", "class", "terms", "noise", "quantile", "cdf")

check_interval_level <- function(level, interval) {
  if (interval != "none" || !is.null(level)) check_number(level, "level", 0, 1, open = TRUE)
}

# The times of a series to predict; NULL unless they replace `newdata`.
resolve_series_times <- function(fit, newdata, n.ahead) {
  if (!is.null(n.ahead) && !is.null(newdata)) {
    abort("Specify `newdata` or `n.ahead`, not both.")
  }
  if (is.null(newdata) && !is.null(n.ahead %||% fit$series)) compute_series_times(fit, n.ahead)
}

check_zero_random_effects <- function(re.form) {
  is_zero <- identical(re.form, NA) ||
    (inherits(re.form, "formula") && identical(re.form[[length(re.form)]], 0))
  if (!is_zero) {
    abort("`re.form` must be NULL for all random effects, or NA or `~0` for none.")
  }
}

# As for predict.lm(), rows that `na.action` drops are absent from the result. `argument_lengths`
# are those of the arguments that may have one value per row.
apply_newdata_na_action <- function(rows, na.action, argument_lengths) {
  check_function(na.action, "na.action")
  index <- seq_len(nrow(rows$x))
  frame <- data.frame(index, values = rowSums(cbind(rows$x, rows$basis, rows$offset, rows$design)))
  kept <- with_error_context(na.action(frame)[, "index"], "Cannot apply `na.action`")
  if (length(kept) == length(index)) {
    return(rows)
  }
  if (any(argument_lengths > 1)) {
    abort("`na.action` drops rows, so `noise_var`, `weights` and `average` must be single values.")
  }
  selected <- take_rows(rows, kept)
  selected$newdata <- if (!is.null(rows$newdata)) as.data.frame(rows$newdata)[kept, , drop = FALSE]
  selected
}

# For a request with `se.fit`, `cov` or an `interval`.
check_prediction_request <- function(fit, type, interval, cov, average) {
  if (type %in% c("class", "noise", "quantile", "cdf")) {
    abort("`type = \"{type}\"` has no `se.fit`, `cov` or `interval`.")
  }
  if (cov && (type == "terms" || !is.null(average))) {
    abort("`cov` must be FALSE with `type = \"terms\"` or `average`.")
  }
  adds_noise_to_link <- type == "link" && interval == "prediction"
  if (adds_noise_to_link && !interval %in% get_response_family(fit$data)$link_intervals) {
    abort("`interval = \"prediction\"` needs `type = \"response\"`.")
  }
}

# Sets the row names, and pads with NA the rows that `na.action` excluded.
label_rows <- function(values, rows) {
  if (is.null(dim(values))) {
    names(values) <- rows$row_names
  } else {
    rownames(values) <- rows$row_names
  }
  if (is.null(rows$na.action)) {
    return(values)
  }
  if (length(dim(values)) < 3) {
    return(napredict(rows$na.action, values))
  }
  padded_indices <- napredict(rows$na.action, setNames(seq_len(nrow(values)), rownames(values)))
  `rownames<-`(values[padded_indices, , , drop = FALSE], names(padded_indices))
}

build_prediction_result <- function(object, rows, prediction, as_list) {
  values <- label_rows(prediction$fit, rows)
  if (!as_list) {
    return(values)
  }
  posterior <- prediction$posterior
  result <- list(
    fit = values,
    se.fit = label_rows(posterior$sd, rows),
    df = Inf,
    residual.scale = get_response_family(object$data)$compute_sigma(object)[[1]]
  )
  if (!is.null(posterior$covariance)) {
    result$cov <- get_link_layout(object)$label_covariance(posterior$covariance, rows)
  }
  result
}

#' @rdname predict.rkhs_gp
#' @export
simulate.rkhs_gp <- function(
  object,
  nsim = 1,
  seed = NULL,
  newdata = NULL,
  noise = is.null(newdata),
  deriv = 0,
  noise_var = NULL,
  weights = NULL,
  ...,
  type = c("response", "link"),
  offset = NULL
) {
  check_no_dots(...)
  object <- validate_and_migrate_fit(object)
  nsim <- check_number(nsim, "nsim", 1, 1e7, whole = TRUE)
  is_link <- check_choice(type, "type", c("response", "link")) == "link"
  noise <- check_flag(noise, "noise") && !(missing(noise) && (is_link || !missing(deriv)))
  if (noise && is_link) {
    abort("`noise = TRUE` needs `type = \"response\"`.")
  }
  rows <- build_query_rows(object, newdata, deriv, missing(deriv), offset)
  m <- nrow(rows$x)
  noise_arguments <- check_noise_arguments(noise_var, weights, m)
  column_count <- max(1, length(object$data$classes), ncol(object$data$outputs))
  check_memory(3 * m * nsim * column_count, "This simulation", "Lower `nsim`.")
  with_seed(seed, {
    draws <- if (is_link) {
      sample_link(object, rows, nsim)
    } else {
      sample_response(object, rows, nsim, if (noise) noise_arguments)
    }
    draws <- split_draws(draws, nsim)
    build_draws_frame(setNames(draws, paste0("sim_", seq_len(nsim))), rows)
  })
}

build_draws_frame <- function(draws, rows) {
  frame <- new_frame(draws)
  names <- if (!anyDuplicated(rows$row_names)) rows$row_names
  if (!is.null(rows$na.action)) {
    padded_indices <- napredict(rows$na.action, setNames(seq_len(nrow(frame)), names))
    frame <- frame[padded_indices, , drop = FALSE]
    names <- names(padded_indices)
  }
  `rownames<-`(frame, if (!is.null(names)) as.character(names))
}

# Follows simulate(): a non-NULL `seed` leaves the caller's RNG state unchanged, and the result has
# the attribute `seed`.
with_seed <- function(seed, expr) {
  if (!exists(".Random.seed", globalenv(), inherits = FALSE)) {
    runif(1)
  }
  state <- get(".Random.seed", globalenv())
  if (!is.null(seed)) {
    seed <- check_number(seed, "seed", -.Machine$integer.max, .Machine$integer.max)
    on.exit(assign(".Random.seed", state, globalenv()))
    set.seed(seed)
  }
  structure(expr, seed = if (is.null(seed)) state else structure(seed, kind = as.list(RNGkind())))
}
