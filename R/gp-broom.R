# Methods for the broom generics.

#' @rdname gp_methods
#' @export
tidy.rkhs_gp <- function(
  x,
  conf.int = FALSE,
  conf.level = 0.95,
  exponentiate = FALSE,
  ...,
  parametric = TRUE
) {
  if (!check_flag(parametric, "parametric")) {
    if (!isFALSE(conf.int) || !isFALSE(exponentiate)) {
      abort("`conf.int` and `exponentiate` need `parametric = TRUE`.")
    }
    return(tabulate_term_tests(validate_and_migrate_fit(x, "x")))
  }
  check_flag(exponentiate, "exponentiate")
  limits <- if (check_flag(conf.int, "conf.int")) c("conf.low", "conf.high")
  tables <- tabulate_estimates(validate_and_migrate_fit(x, "x"), conf.level)
  if (exponentiate) {
    columns <- c("estimate", "conf.low", "conf.high")
    tables$trend[columns] <- lapply(tables$trend[columns], exp)
  }
  table <- do.call(rbind, unname(tables))
  table$component <- rep(names(tables), vapply(tables, nrow, 0L))
  table[c("term", "estimate", "std.error", "statistic", "df", "p.value", limits, "component")]
}

#' @rdname gp_methods
#' @export
glance.rkhs_gp <- function(x, ...) {
  likelihood <- logLik(x)
  data.frame(
    sigma = sigma(x)[[1]],
    variance = if (has_process(x$data)) x$variance else 0,
    logLik = c(likelihood),
    AIC = AIC(likelihood),
    BIC = BIC(likelihood),
    df = attr(likelihood, "df"),
    nobs = nobs(x),
    solver = x$solver,
    converged = x$converged,
    deviance_explained = compute_deviance_explained(validate_and_migrate_fit(x, "x"))
  )
}

# One minus the deviance over that of the model with only an intercept and any offsets.
compute_deviance_explained <- function(fit) {
  data <- fit$data
  family <- get_response_family(data)
  fitted <- compute_fitted_values(fit)
  sum_deviance <- \(means) sum(family$compute_residuals(fit, means, "deviance")^2, na.rm = TRUE)
  observed <- as.matrix(fitted + family$compute_residuals(fit, fitted, "response"))
  weights <- pmin(rep_len(data$weights %||% 1, nrow(observed)), .Machine$double.xmax^0.5)
  null_means <- fitted
  null_means[] <- rep(
    apply(observed, 2, weighted.mean, weights, na.rm = TRUE),
    each = nrow(observed)
  )
  offsets <- compute_row_offsets(data)
  null_deviance <- if (is_nonconstant(offsets) && !family$has_classes) {
    eta <- family$link$linkfun(null_means) + offsets - mean(offsets)
    optimize(
      \(shift) sum_deviance(family$link$linkinv(eta + shift)),
      c(-1, 1) * diff(range(offsets))
    )$objective
  } else {
    sum_deviance(null_means)
  }
  1 - sum_deviance(fitted) / null_deviance
}

#' @rdname gp_methods
#' @export
augment.rkhs_gp <- function(
  x,
  data = NULL,
  newdata = NULL,
  se_fit = FALSE,
  interval = c("none", "confidence", "prediction"),
  conf.level = 0.95,
  ...
) {
  x <- validate_and_migrate_fit(x, "x")
  conf.level <- check_number(conf.level, "conf.level", 0, 1, open = TRUE)
  # One prediction per observation: no padding, and no rows for the gaps of a series.
  x$data$na.action <- x$series <- NULL
  training <- x$data
  predicted <- predict(
    x,
    newdata,
    se.fit = check_flag(se_fit, "se_fit"),
    interval = interval,
    level = conf.level,
    ...
  )
  columns <- build_prediction_columns(
    if (se_fit) predicted$fit else predicted,
    if (se_fit) predicted$se.fit
  )
  has_residuals <- is.numeric(columns[[".fitted"]]) && !get_response_family(training)$has_classes
  # Residuals are on the scale of the response, whatever the `type` of `.fitted`.
  predict_means <- \(..., type = NULL) {
    if (is.null(type)) columns$.fitted else unname(predict(x, newdata, ...))
  }
  if (!is.null(newdata)) {
    responses <- if (has_residuals) read_newdata_responses(training, newdata, nrow(columns))
    columns$.resid <- if (!is.null(responses)) responses - predict_means(...)
    frame <- if (is.data.frame(newdata)) {
      newdata
    } else {
      build_input_frame(training$inputs, read_newdata_rows(training, newdata)$x)
    }
    frame[names(columns)] <- columns
    return(frame)
  }
  columns$.resid <- if (has_residuals) training$y - predict_means(...)
  if (is.null(data)) {
    data <- build_input_frame(training$inputs, training$x, training$extras)
    grouping_variables <- setdiff(training$grouping_reader$variable_names, names(data))
    data[grouping_variables[!is.null(training$frame)]] <- training$frame[grouping_variables]
    data[[training$response]] <- training$outputs %||% decode_response(training)
    if (!anyDuplicated(training$row_names)) rownames(data) <- training$row_names
  } else if (!is.data.frame(data) || nrow(data) < max(training$rows)) {
    abort("`data` must be the data frame of the fit.")
  } else {
    columns <- columns[match(seq_len(nrow(data)), training$rows), , drop = FALSE]
  }
  data[names(columns)] <- columns
  data
}

# The encoded responses of `newdata`; NULL if it lacks their variables.
read_newdata_responses <- function(data, newdata, row_count) {
  response <- data$reader$response
  variables <- all.vars(response)
  is_present <- variables %in% names(newdata)
  is_constant <- \(name) NROW(get0(name, data$reader$env, mode = "numeric")) == 1
  if (any(is_present) && all(vapply(variables[!is_present], is_constant, NA))) {
    values <- evaluate_newdata_response(data$reader, newdata)
    data[c("x", "weights", "arg")] <- list(matrix(0, row_count, 0), NULL, "newdata")
    with_response(data, values)$y
  }
}

# With multiple classes there is one column per class, such as `.fitted_setosa`.
build_prediction_columns <- function(fit, sd) {
  has_limits <- identical(dimnames(fit)[length(dim(fit))], list(c("fit", "lwr", "upr")))
  labels <- if (length(dim(fit)) > 1 + has_limits) paste0("_", colnames(fit)) else ""
  prefixes <- c(".fitted", if (has_limits) c(".lower", ".upper"), if (!is.null(sd)) ".se.fit")
  columns <- if (is.null(dim(fit)) && is.null(sd)) {
    list(unname(fit))
  } else {
    split_matrix_columns(matrix(c(fit, sd), NROW(fit), length(labels) * length(prefixes)))
  }
  new_frame(setNames(columns, outer(labels, prefixes, \(label, prefix) paste0(prefix, label))))
}
