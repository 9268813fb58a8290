# The dispersion predictor g, for a formula in `noise_var`: the weight of a row is divided by
# exp(g). It is the log variance of a Gaussian response, and it changes the scale, shape or
# precision of other families. It has a trend in the formula's factors, and a process in its other
# variables.
#
# The intercept of g replaces the family's first parameter, which is fixed during the search. A fit
# reports that parameter at the `mean_factor`, the mean of exp(g) over the training rows.

# Under a prior, a factor with more levels than this is partially pooled by the process. Fewer
# levels say too little about their variance.
max_fixed_dispersion_levels <- 5

# g is winsorised this far above its mean, so that no tail dominates the mean of exp(g).
max_dispersion_deviation <- 4

# Constant noise is common, so the variance of g may shrink further than that of a location.
dispersion_priors <- list(
  variance = "dispersion_variance",
  bounds = c(-16, 8, -1),
  lengthscale = 1 / 2
)

build_dispersion_spec <- function(data, spec) {
  method <- if (estimation_methods[[spec$method]]$prior) "bayes" else "ml"
  result <- new_gp_spec(kernel_matern(), 0, NULL, method, "auto", spec$control["maxit"])
  is_factor <- data$noise_inputs$categorical == 1 |
    vapply(seq_len(ncol(data$noise_x)), \(j) is.logical(data$noise_inputs$types[[j]]), NA)
  level_counts <- apply(data$noise_x, 2, \(column) length(unique(column)))
  result$fixed_columns <- which(
    is_factor & (method == "ml" | level_counts <= max_fixed_dispersion_levels)
  )
  result[c("priors", "dispersion")] <- list(dispersion_priors, 1)
  has_inputs <- length(result$fixed_columns) < ncol(data$noise_x)
  if (has_inputs) result else drop_kernel_from_spec(replace(result, "kernel", list(NULL)))
}

# The observations of g, as for a Gamma regression of the squared standardised residuals.
build_dispersion_data <- function(data, spec, squares = rep(1, length(data$y))) {
  fixed <- spec$fixed_columns
  levels <- lapply(fixed, \(j) sort(unique(data$noise_x[, j])))
  names <- make.unique(rep(data$noise_inputs$names[fixed], lengths(levels) - 1))
  result <- list(
    inputs = select_inputs(data$noise_inputs, setdiff(seq_len(ncol(data$noise_x)), fixed)),
    trend = list(names = c("(Intercept)", names), fixed_columns = fixed, fixed_levels = levels),
    family = "gamma",
    y = replace(pmax(squares, 1e-10), !is.finite(squares), 1),
    weights = (is_informative_row(data) & is.finite(squares)) / 2,
    rows = data$rows,
    response = "noise",
    arg = "noise_var",
    extras = if (length(fixed)) as.data.frame(data$noise_x[, fixed, drop = FALSE])
  )
  c(result, encode_dispersion_rows(result$trend, data$noise_x))
}

select_inputs <- function(inputs, columns) {
  fields <- intersect(c("names", "types", "categorical"), names(inputs))
  inputs[fields] <- lapply(inputs[fields], `[`, columns)
  inputs$sphere$columns <- if (!is.null(inputs$sphere)) match(inputs$sphere$columns, columns)
  inputs[lengths(inputs) > 0 | names(inputs) != "sphere"]
}

# The contrasts sum to zero, so a new level has the mean log dispersion of the fitted ones.
encode_dispersion_rows <- function(trend, noise_x) {
  contrasts <- Map(trend$fixed_columns, trend$fixed_levels, f = function(j, levels) {
    count <- length(levels)
    codes <- replace(match(noise_x[, j], levels, count + 1), is.na(noise_x[, j]), NA)
    rbind(diag(count - 1), rep(-1, count - 1), numeric(count - 1))[
      if (count > 1) codes,
      ,
      drop = FALSE
    ]
  })
  list(
    x = noise_x[, setdiff(seq_len(ncol(noise_x)), trend$fixed_columns), drop = FALSE],
    basis = do.call(
      cbind,
      c(list(rep(1, nrow(noise_x))), contrasts[lengths(trend$fixed_levels) > 1])
    )
  )
}

with_dispersion_setup <- function(setup) {
  spec <- setup$spec$dispersion_spec
  dispersion <- build_gp_setup(build_dispersion_data(setup$data, spec), spec)
  dispersion$model <- with_criterion(with_solver(dispersion$model, dispersion), "ml")
  setup$model$dispersion <- dispersion$model
  setup$model$sites$rows$dispersion_site <- dispersion$coding$site[setup$sorted]
  replace(setup, "dispersion_setup", list(dispersion))
}

# Starting values: g from the leave-one-out residuals under constant dispersion (Smyth 1989), and
# then the location from a global search, with any choice of kernel, at the weights that g implies.
# `constant_data` and `spec` are those of the model with constant dispersion.
initialize_dispersion <- function(data, constant_data, spec) {
  dispersion_spec <- build_dispersion_spec(data, spec)
  constant_spec <- replace(spec, "chooses_kernel", FALSE)
  if (spec$chooses_kernel) {
    constant_spec$kernel <- build_candidate_kernel(default_candidate)
  }
  constant <- estimate_model(constant_data, constant_spec)
  if (has_zero_variance(constant$fit)) {
    return(NULL)
  }
  squares <- predict_leave_one_out(constant$fit)[, "residual"]^2
  regression <- estimate_model(
    build_dispersion_data(data, dispersion_spec, squares),
    replace(dispersion_spec, "method", "bayes")
  )
  dispersion <- get_predictor(regression$fit)
  log_factors <- compute_training_means(dispersion)
  constant_data$weights <- (data$weights %||% 1) / exp(log_factors)
  list(
    location = estimate_model(constant_data, spec),
    dispersion = dispersion,
    log_factors = log_factors,
    spec = dispersion_spec
  )
}

# Like search_parameters(). From those starts, one local search minimises the joint objective. Noise
# that is 0, or too small for Newton's method in double precision, is taken as constant.
search_with_dispersion <- function(data, spec) {
  check_latent_spec(data, spec)
  if (isTRUE(spec$is_fixed)) {
    return(search_parameters(data, spec))
  }
  constant_data <- data[!names(data) %in% c("noise_x", "noise_inputs")]
  constant_spec <- spec[!names(spec) %in% c("dispersion", "dispersion_spec")]
  start <- initialize_dispersion(data, constant_data, constant_spec)
  if (is.null(start)) {
    return(search_parameters(constant_data, constant_spec))
  }
  location <- get_predictor(start$location$fit)
  parameters <- c(get_family_parameters(location), sqrt(as.double(location$noise_var)))
  spec[c("kernel", "dispersion", "dispersion_spec")] <- list(
    location$spec$kernel,
    parameters[1],
    start$spec
  )
  setup <- build_gp_setup(data, spec)
  model <- with_solver(setup$model, setup)
  at_sites <- \(values, setup) values[match(seq_len(count_sites(setup$model)), setup$coding$site)]
  means <- (compute_training_means(location) - compute_row_offsets(data)) / setup$coding$scale
  model$sites$start <- c(
    at_sites(means, setup),
    at_sites(start$log_factors, setup$dispersion_setup)
  )
  table <- get_method_table(setup, build_parameter_table(setup, model))
  theta <- encode_estimates(table, setup, list(location, start$dispersion), parameters)
  if (length(theta) > 0 && !is.finite(evaluate_objective(model, table, cbind(theta)))) {
    return(search_parameters(constant_data, constant_spec))
  }
  estimate <- if (length(theta) == 0) {
    new_fixed_estimate(set_model_theta(model, table, theta), 0)
  } else {
    check_solver_memory(model, estimating = TRUE)
    setup$report <- new_progress_reporter("Estimating", count_sites(model) > min_sites_for_progress)
    search <- search_from_starts(list(setup = setup, table = table, model = model), cbind(theta))
    new_estimate(setup, search$model, table, search$optima[[1]])
  }
  list(setup = setup, estimate = c(estimate, start$location$estimate["choice"]))
}

add_dispersion_predictor <- function(predictors, setup, estimate) {
  posterior <- estimate$posteriors[[length(predictors) + 1]]
  values <- estimate$dispersion_values %||% posterior$kernel$parameters$value
  dispersion <- new_predictor(
    setup$dispersion_setup,
    list(values = values, converged = TRUE, count = 0),
    posterior
  )
  dispersion[c("is_dispersion", "mean_factor")] <- list(TRUE, 1)
  factors <- predict_dispersion_factors(dispersion, setup$data$noise_x)
  dispersion$mean_factor <- mean(factors[is_informative_row(setup$data)])
  dispersion$training_factors <- factors / dispersion$mean_factor

  first <- predictors[[1]]
  family <- get_response_family(first$data)
  is_first <- seq_along(first$estimate$dispersion) == 1
  first$dispersion_multiplier <- dispersion$mean_factor^(is_first * family$dispersion_power)
  first$estimate$count <- first$estimate$count + ncol(dispersion$coding$transform)
  if (family$is_conjugate) {
    first[c("noise_var", "noise_floor")] <- list(unname(get_family_parameters(first))^2, 0)
  }
  list(first, dispersion)
}

# exp(g) over the `mean_factor`: its posterior mean under a prior, and otherwise its mode.
predict_dispersion_factors <- function(dispersion, noise_x) {
  rows <- encode_dispersion_rows(dispersion$data$trend, noise_x)
  factors <- if (has_prior(dispersion)) {
    link <- evaluate_components(dispersion, rows)
    link$limit <- link$mean + max_dispersion_deviation
    link_functions$log$summarize(link)$mean
  } else {
    exp(evaluate_posterior(dispersion, rows)$mean)
  }
  factors / dispersion$mean_factor
}

# What divides the weight of each of `rows` in a fit without parts.
compute_dispersion_factors <- function(part, rows) {
  dispersion <- get_dispersion_predictor(part)
  if (is.null(dispersion)) {
    return(1)
  }
  if (identical(rows$noise_x, part$data$noise_x)) {
    return(dispersion$training_factors)
  }
  predict_dispersion_factors(dispersion, rows$noise_x %||% encode_noise_inputs(part$data, rows))
}

get_training_factors <- function(part) get_dispersion_predictor(part)$training_factors %||% 1
