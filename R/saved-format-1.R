# Converts a fit of format 1 to format 2.

# Format 1 kept the sites, the parameters, the solver and the solution in one list, `core`.
migrate_format_1_fit <- function(fit) {
  core <- fit$core
  migrate_solver <- function(settings) {
    retained <- settings[c("jitter", "tolerance", "neighbours", "max_rank")]
    c(retained, name = settings$solver, budget = core$budget)
  }
  solution <- core[c("state", "status", "change", "trend_factor", "count")]
  diagnostics <- core[c("least_eigenvalue", "mean_error")]
  criterion <- core$count * log(core$variance) + core$log_determinant + core$squares / core$variance
  fit$posterior <- list(
    sites = list(
      x = core$x,
      orders = core$orders,
      group = core$group,
      y = core$y,
      basis = core$trend,
      least_squares = core$offset,
      relative_noise = core$base,
      noise_cov = core$noise_cov,
      within_count = core$spare_count,
      within_squares = core$spare_squares,
      log_noise = core$log_bases
    ),
    kernel = migrate_format_1_program(core$kernel),
    likelihood = list(
      criterion = core$method,
      profiled = FALSE,
      variance = core$variance,
      noise_ratio = core$levels
    ),
    solver = replace(migrate_solver(core), "name", sub("vecchia", "nearest", core$solver)),
    solution = c(solution, diagnostics, criterion = criterion)
  )
  weights <- fit$data$weights %||% 1
  fit$coding <- list(
    scale = fit$scale,
    mean_weight = mean(weights[weights < Inf]),
    transform = fit$trend$transform,
    site = fit$site,
    groups = fit$groups
  )
  fit$estimate <- list(
    values = fit$values,
    free = fit$free,
    count = fit$estimated,
    solver = migrate_solver(fit$optimised %||% core)
  )
  fit$data <- migrate_format_1_data(fit$data, fit$trend)
  # Its defaults were Matern 5/2 and maximum likelihood, which update() must keep.
  if (!inherits(fit, "rkhs_sobolev")) {
    fit$call$kernel <- fit$call$kernel %||% quote(rkhs::kernel_matern())
    fit$call$method <- fit$call$method %||% "ml"
  }
  names(fit$limits) <- migrate_format_1_limit_names(fit)
  fit[c("core", "scale", "trend", "site", "groups")] <- NULL
  fit[c("values", "free", "estimated", "optimised")] <- NULL
  replace(fit, "format", 2L)
}

# A state price density of format 1 is a convex `curve` of call prices, with no tails. The result
# has the same form as that of evaluate_spd().
evaluate_format_1_call_curve <- function(fit, strikes, quantity, level) {
  deriv <- c(price = 0, cdf = 1, density = 2)[[quantity]]
  interval <- if (is.null(level)) "none" else "confidence"
  values <- cbind(predict(fit$curve, strikes, deriv = deriv, interval = interval, level = level))
  calls <- list(strike = strikes, is_call = TRUE)
  switch(
    quantity,
    price = pmax(values - compute_parity_offset(fit, calls, is_call_side(fit, strikes)), 0),
    density = pmax(values / fit$discount, 0),
    cdf = pmin(pmax(1 + values / fit$discount, 0), 1)
  )
}

# Format 1 numbered the leaves, and the weights, consecutively across the whole kernel.
migrate_format_1_limit_names <- function(fit) {
  parameters <- fit$posterior$kernel$parameters
  new_names <- make_parameter_names(fit$kernel, parameters, fit$data$inputs$names)
  is_weight <- parameters$kind == "weight"
  leaf <- match(parameters$owner, unique(parameters$owner[!is_weight]))
  old_names <- paste0(leaf, ".", sub("^[0-9.]+", "", new_names))
  old_names[is_weight] <- sprintf("weight[%d]", seq_len(sum(is_weight)))
  name_index <- match(names(fit$limits), old_names)
  replace(names(fit$limits), which(!is.na(name_index)), new_names[name_index[!is.na(name_index)]])
}

migrate_format_1_program <- function(program) {
  parameters <- program$parameters
  renamed <- c(nu = "smoothness", a = "exponent", end = "domain")[parameters$kind]
  kind <- ifelse(is.na(renamed), parameters$kind, renamed)
  program$parameters$kind <- unname(replace(kind, parameters$field == "period", "period"))
  program
}

migrate_format_1_data <- function(data, trend) {
  data$trend <- trend[intersect(c("names", "terms", "levels", "contrasts"), names(trend))]
  data$basis <- evaluate_trend(data$trend, data$inputs, data$x, data$extras)
  data$na_rule <- if (inherits(data$na.action, "exclude")) na.exclude else na.omit
  if (!is.null(data$reader)) {
    data$reader$terms <- terms(data$reader$formula)
    data$reader$types <- lapply(data$extras, get_variable_prototype)
  }
  data
}
