#' Sequential design of experiments
#'
#' Proposes the inputs for the next runs of a simulator or an experiment, by maximising an
#' acquisition function.
#'
#' | `criterion` | acquisition function |
#' | --- | --- |
#' | `"improvement"` | expected improvement over the best run (Jones et al. 1998) |
#' | `"variance"` | reduction in integrated mean squared error, IMSE (Sacks et al. 1989) |
#' | `"level"` | pointwise variance reduction times the posterior density of f at `level` |
#'
#' The last is a pointwise form of the targeted criterion of Picheny et al. (2010), for contour or
#' level set estimation. Under noise, improvement is that of the posterior mean, over the best
#' posterior mean at any observed point. New runs are assumed to have the median noise variance of
#' the observations. With a `family`, criteria are on the scale of the linear predictor. Random
#' effects are set to 0, unless `candidates` specifies their levels.
#'
#' Replicates are proposed only if the candidate set is finite and the response is known to be
#' noisy: from `noise_var`, a `family`, or replicates that differ.
#'
#' @section Method:
#' The logarithm of the criterion is maximised by multistart L-BFGS-B, from the best of several
#' hundred points. Gradients come from the derivatives of the posterior, or from central differences
#' if the kernel is not differentiable, an input is derived or the trend is not constant. The result
#' is deterministic.
#'
#' For `"variance"`, the posterior variance is averaged over 512 points, and a batch is optimised
#' jointly; `candidates` are subsampled to about 1,000. The other criteria build a batch
#' sequentially by the kriging believer heuristic (Ginsbourger et al. 2010), which imputes the
#' posterior mean at the points already selected.
#'
#' @param fit A fit from [gp_fit()], with one response.
#' @param n Integer up to 500: the number of runs.
#' @param criterion String: for optimisation, global prediction accuracy, or contour estimation.
#' @param lower,upper The bounds of the region: a vector or list with one value per variable of the
#'   inputs and the trend, or named values for a subset. The default is the range of the fit's rows
#'   and of any `candidates`. A factor ranges over its levels, and `dose` in `factor(dose)` over its
#'   observed values. An integer, logical or `Date` variable is integer-valued if its bounds are.
#'   Longitudes run east from `lower`, also across the date line. If a name is that of a derived
#'   input, such as `"log(x)"`, the region and the result are in the input columns.
#' @param candidates Candidate rows, like `newdata` in [predict.rkhs_gp()].
#' @param level Number: the response value that defines the contour.
#' @param maximum Logical: maximise instead of minimise?
#' @param offset The `offset` argument of [gp_fit()] for the new runs: one number, or one for each
#'   of `candidates`. If the fit's offset varies, `"level"` needs this or the offset's variables in
#'   `candidates`. The other criteria compare points at equal offsets, unless given `candidates`.
#' @return A data frame of `n` rows that is valid `newdata`: rows of `candidates`, or otherwise the
#'   variables in their original classes. Those that only an offset uses are as in the row of median
#'   offset, and groupings are `NA`.
#' @references
#' Ginsbourger, D., Le Riche, R. and Carraro, L. (2010). Kriging is well-suited to parallelize
#' optimization. In *Computational Intelligence in Expensive Optimization Problems*, 131-162.
#' Springer.
#'
#' Jones, D. R., Schonlau, M. and Welch, W. J. (1998). Efficient global optimization of expensive
#' black-box functions. *Journal of Global Optimization*, 13(4), 455-492.
#'
#' Picheny, V., Ginsbourger, D., Roustant, O., Haftka, R. T. and Kim, N.-H. (2010). Adaptive designs
#' of experiments for accurate approximation of a target region. *Journal of Mechanical Design*,
#' 132(7), 071008.
#'
#' Sacks, J., Welch, W. J., Mitchell, T. J. and Wynn, H. P. (1989). Design and analysis of computer
#' experiments. *Statistical Science*, 4(4), 409-423.
#' @seealso [gp_optimize()] for the full optimisation loop; `vignette("computer-experiments")`
#' @examples
#' runs <- data.frame(x = c(0, 0.3, 0.5, 0.8, 1))
#' fit <- gp_fit(runs, sin(7 * runs$x) + runs$x, noise_var = 0)
#' gp_suggest(fit)
#' gp_suggest(fit, 3, "variance")
#' gp_suggest(fit, criterion = "level", level = 0.5, upper = 0.6)
#' @export
gp_suggest <- function(
  fit,
  n = 1,
  criterion = c("improvement", "variance", "level"),
  lower = NULL,
  upper = NULL,
  candidates = NULL,
  level = NULL,
  maximum = FALSE,
  offset = NULL
) {
  fit <- validate_and_migrate_fit(fit, "fit")
  predictor <- get_only_predictor(fit, "`gp_suggest()`")
  n <- check_number(n, "n", 1, 500, whole = TRUE)
  criterion <- check_choice(criterion, "criterion", c("improvement", "variance", "level"))
  if (is.null(candidates)) {
    if (!is.null(offset)) {
      predictor$data$offset <- rep(check_number(offset, "offset"), length(fit$data$y))
      predictor$data$given_offset_reader <- NULL
    }
    space <- get_design_space(predictor, lower, upper)
    if (criterion == "level") {
      check_offset_is_known(space)
    }
    plan <- new_acquisition_plan(predictor, space, criterion, level, maximum)
    return(convert_design_to_newdata(build_design_frame(space, suggest_points(plan, n)), fit$data))
  }
  # The variance does not depend on the offset.
  offset <- offset %||% if (criterion == "variance") quote(optional)
  rows <- tryCatch(build_query_rows(fit, candidates, offset = offset), error = function(e) {
    if (is_time_limit_error(e)) stop(e) else abort("Cannot use `candidates`: {conditionMessage(e)}")
  })
  space <- get_design_space(predictor, lower, upper, rows, candidates)
  x <- space$x[-seq_along(fit$data$y), , drop = FALSE]
  is_inside <- colSums(t(x) < space$lower | t(x) > space$upper) == 0
  available <- which(is_inside & is_predictable_row(predictor, rows))
  inputs_only <- has_only_inputs(predictor)
  plan <- new_acquisition_plan(predictor, space, criterion, level, maximum, inputs_only)
  selected <- suggest_candidates(plan, x, n, available, if (!inputs_only) rows)
  if (is.data.frame(candidates)) {
    return(candidates[selected, , drop = FALSE])
  }
  space$is_whole <- space$is_whole & colSums(x %% 1, na.rm = TRUE) == 0
  build_design_frame(space, x[selected, , drop = FALSE], length(fit$data$y) + selected)
}

check_offset_is_known <- function(space) {
  names <- names(Filter(\(x) NROW(unique(x)) > 1, space$frame[names(get_offset_variables(space))]))
  if (length(names) || space$omits_offset) {
    remedy <- if (length(names)) paste("`candidates` with", format_code(names[1])) else "`offset`"
    abort("The fit's offset varies by row, and `level` depends on it. Give {remedy}.")
  }
}

# Adds the columns that set the random effects to 0, and makes coordinates a geometry again.
convert_design_to_newdata <- function(frame, data) {
  for (name in setdiff(data$grouping_reader$variable_names, names(frame))) {
    frame[[name]] <- NA
  }
  for (name in intersect(
    data$reader$variable_names,
    intersect(names(data$reader$crs), names(frame))
  )) {
    crs <- data$reader$crs[[name]]$crs
    columns <- seq_len(ncol(frame[[name]]))
    columns[1:2] <- if (sf::st_axis_order() && has_northing_first(crs)) 2:1 else 1:2
    points <- sf::st_as_sf(as.data.frame(unclass(frame[[name]])), coords = columns, crs = crs)
    frame[[name]] <- sf::st_geometry(points)
  }
  frame
}

# Whether the fit has no covariates, random effects or offset.
has_only_inputs <- function(predictor) {
  is.null(predictor$data$extras %||% predictor$data$groupings %||% predictor$data$offset)
}

# See design-points.R. If `inputs_only`, observed rows are predicted from their inputs only, as new
# points are.
new_acquisition_plan <- function(predictor, space, criterion, level, maximum, inputs_only = TRUE) {
  sign <- if (check_flag(maximum, "maximum")) -1 else 1
  if (is.null(level) == (criterion == "level")) {
    abort("`level` must be specified if and only if `criterion = \"level\"`.")
  }
  data <- predictor$data
  value_indices <- which(rowSums(get_derivative_orders(data)) == 0 & !is.na(predictor$coding$site))
  value_indices <- intersect(value_indices, find_complete_rows(space))
  if (length(value_indices) == 0) {
    abort("`fit` must have observations of the function value, not only of derivatives.")
  }
  sample_indices <- value_indices[unique(c(
    utils::head(order(sign * data$y[value_indices]), 1000),
    select_evenly_spaced_indices(length(value_indices), 1000)
  ))]
  observed_x <- space$x[sample_indices, , drop = FALSE]
  observed_rows <- if (inputs_only) {
    encode_points(space, observed_x)
  } else {
    take_rows(data[names(data) != "orders"], sample_indices)
  }
  means <- evaluate_posterior(predictor, observed_rows)$mean
  goal <- list(
    noise = compute_median_noise_variance(predictor, value_indices),
    min_variance = (1e-9 * predictor$coding$scale)^2,
    exploration_weight = 1,
    level = if (is.null(level)) {
      sign * min(sign * means)
    } else {
      transform_level_to_link_scale(predictor, level)
    },
    sign = if (is.null(level)) sign
  )
  best_indices <- utils::head(order(abs(means - goal$level)), if (is.null(level)) 3 else 10)
  list(
    predictor = if (criterion == "variance") subsample_mixture_components(predictor) else predictor,
    space = space,
    criterion = acquisition_functions[[criterion]],
    goal = goal,
    start_count = 8,
    runs = space$x[value_indices, , drop = FALSE],
    best_runs = observed_x[best_indices, , drop = FALSE]
  )
}

compute_median_noise_variance <- function(predictor, value_indices) {
  posterior <- predictor$posterior
  if (get_inference(posterior)$is_iterative) {
    noise_ratio <- posterior$likelihood$noise_ratio
    return(predictor$variance * noise_ratio * median(posterior$sites$relative_noise))
  }
  median(compute_row_noise(predictor, get_training_rows(predictor))[value_indices])
}

transform_level_to_link_scale <- function(predictor, level) {
  link <- get_response_family(predictor$data)$link
  level <- check_number(level, "level")
  linear_predictor <- if (level > link$linkinv(-Inf) && level < link$linkinv(Inf)) {
    link$linkfun(level)
  }
  linear_predictor %||%
    abort("`level` is {describe_value(level)}, which is outside the range of the inverse link.")
}

# Ignores an estimated noise variance, which is often positive for a few noise-free runs.
is_known_noisy <- function(predictor) {
  get_inference(predictor$posterior)$is_iterative ||
    any(predictor$data$noise_var > 0, predictor$posterior$sites$within_squares > 0)
}

suggest_points <- function(plan, n) {
  all_points <- enumerate_space_points(plan$space)
  if (!is.null(all_points)) {
    all_points[suggest_candidates(plan, all_points, n, seq_len(nrow(all_points))), , drop = FALSE]
  } else if (is.null(plan$criterion)) {
    optimize_imse_batch(plan, n)
  } else {
    select_acquisition_batch(plan, n)
  }
}

# Selects `n` indices of the points `x` from `available`. Their query `rows` are given only if they
# have more than the coordinates, such as random effects or offsets.
suggest_candidates <- function(plan, x, n, available, rows = NULL) {
  space <- plan$space
  keys <- cbind(x, rows$basis, rows$offset, rows$levels, rows$design)[available, , drop = FALSE]
  available <- available[!duplicated(keys)]
  is_noisy <- is_known_noisy(plan$predictor) && nrow(plan$runs) <= nrow(plan$predictor$data$x)
  if (!is_noisy) {
    available <- available[!is_duplicate_point(space, x[available, , drop = FALSE], plan$runs)]
  }
  allow_repeats <- length(available) < n
  if (allow_repeats && !(is_noisy && length(available))) {
    abort_exhausted_space()
  }
  if (is.null(rows)) {
    reference_points <- if (is.null(plan$criterion)) generate_reference_points(space)
    rows <- encode_points(space, rbind(x, reference_points))
    reference <- nrow(x) + seq_len(reference_point_count)
  } else {
    reference <- available[select_evenly_spaced_indices(length(available), reference_point_count)]
  }
  if (is.null(plan$criterion)) {
    select_imse_candidates(plan, rows, n, available, reference, allow_repeats)
  } else {
    select_acquisition_candidates(plan, rows, n, available, allow_repeats)
  }
}
