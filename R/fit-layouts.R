# Descriptors of the two layouts of a fit: of its link, and of its response.

# A link layout maps the columns of the location predictors to the link; see R/query-link.R.
#   evaluate            function(fit, rows, sd, cov, level): like evaluate_posterior()
#   combine_links       function(fit, links, rows): the `mean` and `sd`, from independent `links`
#   combine_draws       function(fit, draws, rows, nsim): the same for those of sample_columns()
#   combine_trends      function(fit, values): the same for the predictors' coefficients
#   combine_noise       function(fit, variances): the same for their noise variances
#   sample_noise        function(fit, sd): estimated Gaussian noise with the marginal `sd`
#   compute_training_means, make_coefficient_names   function(fit)
#   label_covariance    function(covariance, rows)
get_link_layout <- function(fit) {
  if (is.null(fit$loadings$weights)) identity_link_layout else loadings_link_layout
}

identity_link_layout <- list(
  evaluate = \(fit, ...) evaluate_posterior(get_predictor(fit), ...),
  combine_links = \(fit, links, rows) links[[1]],
  combine_draws = \(fit, draws, rows, nsim) c(draws),
  combine_trends = \(fit, values) values,
  combine_noise = \(fit, variances) variances,
  sample_noise = \(fit, sd) sample_independent_noise(sd),
  compute_training_means = \(fit) compute_training_means(get_predictor(fit)),
  make_coefficient_names = \(fit) get_trend_names(fit$data),
  label_covariance = \(covariance, rows) t(label_rows(t(label_rows(covariance, rows)), rows))
)

loadings_link_layout <- list(
  evaluate = \(...) evaluate_link_with_loadings(...),
  combine_links = \(...) apply_loadings_to_links(...),
  combine_draws = \(...) apply_loadings_to_draws(...),
  combine_trends = \(...) apply_loadings_to_trends(...),
  combine_noise = \(fit, variances) multiply_loadings(variances, fit$loadings$weights^2),
  sample_noise = \(...) sample_correlated_noise(...),
  compute_training_means = \(fit) evaluate_link(fit, fit$data)$mean,
  make_coefficient_names = function(fit) {
    join_names(lapply(setNames(nm = colnames(fit$loadings$weights)), \(name) fit$data$trend$names))
  },
  label_covariance = \(covariance, rows) covariance
)

# A response layout is that of one response, or of a matrix of `outputs`.
#   fit                 function(data, spec, call)
#   bind                function(values, data): the result, from a list with an element per output
#   label_coefficients  function(values, fit)
#   label_table         function(table, data): a data frame, from a table of tabulate_forecasts()
#   diagnose            function(fit, loo, level): the problems that gp_check() reports
#   with_added_noise    function(fit, rows, noise_var, weights): completes the rows of update()
get_response_layout <- function(data) {
  if (is.null(data$outputs)) vector_response_layout else matrix_response_layout
}

vector_response_layout <- list(
  fit = \(...) fit_one_response(...),
  bind = \(values, data) values[[1]],
  label_coefficients = \(values, fit) setNames(c(values), make_coefficient_names(fit)),
  label_table = function(table, data) {
    rownames(table) <- if (!anyDuplicated(data$row_names)) data$row_names else rownames(table)
    as.data.frame(naresid(data$na.action, table))
  },
  diagnose = \(...) run_diagnostic_tests(...),
  with_added_noise = \(fit, ...) get_response_family(fit$data)$with_added_noise(fit, ...)
)

matrix_response_layout <- list(
  fit = \(...) fit_outputs(...),
  bind = function(values, data) {
    matrix(unlist(values), ncol = length(values), dimnames = list(NULL, colnames(data$outputs)))
  },
  label_coefficients = \(values, fit) `rownames<-`(values, fit$data$trend$names),
  label_table = function(table, data) {
    as_outputs <- \(name) array(table[, name], dim(data$outputs), dimnames(data$outputs))
    new_frame(lapply(setNames(nm = colnames(table)), \(name) label_rows(as_outputs(name), data)))
  },
  diagnose = \(fit, loo, level) diagnose_parts(fit$parts, level),
  with_added_noise = \(fit, rows, ...) with_common_noise(fit, rows)
)
