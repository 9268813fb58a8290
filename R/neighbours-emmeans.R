# The two methods that emmeans needs. It represents a model as X b with a covariance for b. Here X b
# is the posterior mean at the rows of the reference grid; see neighbours-grid.R for X.

#' @exportS3Method emmeans::recover_data
recover_data.rkhs_gp <- function(object, data = NULL, mode = "latent", ...) {
  fit <- validate_and_migrate_fit(object)
  training <- fit$data
  terms <- build_reference_grid_terms(fit, mode)
  variables <- if (is.null(data)) {
    recover_training_variables(fit, all.vars(terms))
  } else {
    convert_geometry_columns(data, training$reader$crs)
  }
  if (is.character(variables)) {
    return(variables)
  }
  # The formula must be the first argument: emmeans detects response transformations from it.
  call <- as.call(c(quote(gp_fit), formula = formula(terms(fit))))
  recovered <- emmeans::recover_data(call, terms, NULL, data = variables, ...)
  # Weights belong to the training rows, which a given `data` may not have.
  index <- if (is.null(data) || nrow(data) == length(training$y)) {
    match(rownames(recovered), rownames(variables))
  } else {
    match(rownames(recovered), training$row_names)
  }
  recovered$`(weights)` <- if (length(index) > 0 && !anyNA(index)) training$weights[index]
  if (any(training$offset != 0)) {
    # As for glm(), the `offset` argument is a covariate that is held at its mean.
    recovered$.offset. <- mean(compute_row_offsets(training))
    attr(recovered, "predictors") <- c(attr(recovered, "predictors"), ".offset.")
  }
  recovered
}

# The variables `names` at the training rows. Those that the fit stores only in transformed form
# come from the `data` of its call. On failure, returns the message, as emmeans expects.
recover_training_variables <- function(fit, names) {
  training <- fit$data
  variables <- build_input_frame(training$inputs, training$x, training$extras)
  for (name in setdiff(names, names(variables))) {
    values <- training$frame[[name]] %||% evaluate_call_variable(fit, name)
    if (is.null(values)) {
      return(paste0("The fit does not store ", format_code(name), "; pass its `data` to emmeans."))
    }
    variables[[name]] <- values
  }
  variables
}

evaluate_call_variable <- function(fit, name) {
  env <- fit$data$reader$env
  values <- tryCatch(
    eval(as.name(name), as_model_variables(eval(fit$call$data, env)), env),
    error = \(e) NULL
  )
  if (!is.function(values) && NROW(values) >= max(fit$data$rows)) {
    new_frame(list(values = values))[fit$data$rows, ]
  }
}

uses_class_probabilities <- function(fit, mode) {
  is_requested <- check_choice(mode, "mode", c("latent", "prob")) == "prob"
  has_classes(fit) && (is_requested || !is.null(fit$data$class_order))
}

#' @exportS3Method emmeans::emm_basis
emm_basis.rkhs_gp <- function(object, trms, xlev, grid, mode = "latent", ...) {
  fit <- validate_and_migrate_fit(object)
  rows <- read_reference_grid_rows(fit, grid)
  trend <- compute_shared_trend_basis(fit$data, rows)
  is_probability <- uses_class_probabilities(fit, mode)
  if (is_probability) {
    rows$offset <- if (!is.null(grid$.offset.)) grid$.offset. - trend$offset
    posterior <- infer_probabilities(fit, rows)
    labels <- setNames(list(colnames(posterior$mean)), make.names(fit$data$response))
    misc <- list(ylevs = labels, offset.mult = 0)
  } else {
    posterior <- infer_link(fit, rows)
    posterior$mean <- posterior$mean - trend$offset # emmeans adds the offsets itself
    misc <- if (!has_classes(fit)) emmeans::.std.link.labels(family(fit), list())
    misc$ylevs <- if (is.matrix(posterior$mean)) list(rep.meas = colnames(posterior$mean))
  }
  output_count <- NCOL(posterior$mean)
  design <- if (is_probability) {
    build_simplex_design(nrow(grid), output_count)
  } else {
    variable_sets <- find_process_variable_sets(fit, mode)
    repeat_design(build_grid_design(grid, variable_sets, trend$basis), output_count)
  }
  solve_covariance <- \(covariance) design$solve(t(design$solve(covariance)))
  nonestimable <- find_nonestimable_directions(fit, trend$basis, output_count, is_probability)
  sensitivity <- list(
    reference = solve_covariance(posterior$sensitivity$reference),
    slopes = lapply(posterior$sensitivity$slopes, function(slope) {
      slope$mean <- design$solve(slope$mean)
      replace(slope, "covariance", list(solve_covariance(slope$covariance)))
    })
  )
  list(
    X = design$x,
    bhat = c(design$solve(c(posterior$mean))),
    nbasis = if (ncol(nonestimable)) orthonormalize(design$solve(nonestimable)) else matrix(NA),
    V = solve_covariance(posterior$covariance),
    # emmeans evaluates `dffun` in the base environment. It also keeps it for counterfactual means,
    # which have other coefficients; they get the degrees of freedom of the grid's mean.
    dffun = function(k, dfargs) {
      is_native <- ncol(rbind(k)) == length(dfargs$grid_mean)
      dfargs$compute_df(dfargs$sensitivity, if (is_native) k else dfargs$grid_mean)
    },
    dfargs = list(
      compute_df = compute_contrast_df,
      sensitivity = sensitivity,
      grid_mean = colMeans(design$x)
    ),
    misc = as.list(misc)
  )
}

# Gives a covariance a relative sampling error near 2%.
probability_draw_count <- 4000

# Like infer_link(), for the probabilities of the classes. All fits use the same random numbers.
infer_probabilities <- function(fit, rows) {
  mean <- evaluate_response(fit, rows)$mean
  size <- length(mean)
  check_memory(4 * size * (size + probability_draw_count), "This grid", "Use fewer grid points.")
  infer_functionals(fit, mean, function(fit) {
    draws <- with_fixed_seed(sample_response(fit, rows, probability_draw_count))
    draws <- t(vapply(split_draws(draws, probability_draw_count), c, c(mean)))
    list(mean = colMeans(draws), covariance = cov(draws))
  })
}

# `grid` stores dates, times and points on the sphere as plain numbers; restore their classes.
read_reference_grid_rows <- function(fit, grid) {
  data <- fit$data
  types <- data$reader$types %||% setNames(as.list(data$inputs$types), names(data$inputs$types))
  for (name in intersect(names(types), names(grid))) {
    if (is.object(types[[name]]) && is.numeric(grid[[name]]) && !is.factor(types[[name]])) {
      grid[[name]] <- decode_column(grid[[name]], types[[name]])
    }
  }
  for (name in intersect(data$inputs$sphere$label, names(grid))) {
    class(grid[[name]]) <- lonlat_class
  }
  build_query_rows(fit, grid, offset = 0, random = FALSE)
}
