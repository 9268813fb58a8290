# The inference methods. Each gives every predictor of a model Gaussian observations, so solvers and
# queries do not depend on the method. No other code asks which one a model has.
#   build_setup       function(data, spec); see R/model.R
#   search            function(data, spec): the `setup` and `estimate`; see search_parameters()
#   select_criterion  function(data, sites): that to which the priors' penalty is added
#   is_iterative      whether one value of the objective takes several factorisations
#   is_underfitted, has_excess_noise   the diagnostics of R/estimate-restart-scope.R
#   reduce_sites      function(reduced, model, site_index): completes a model with fewer sites
#   compute_posterior function(setup, estimate): the estimate with the predictors' `posteriors`
#   complete_predictors   function(locations, setup, estimate): appends the other predictors
#   describe_noise    function(setup, estimate, posterior, variance): a predictor's noise fields
#   count_components  function(posterior, parameter_count): the size of the hyperparameter mixture
#   factorize_component   function(model): one posterior per predictor, or NULL
#   restore_objective function(model, predictor, setup): the model that the search minimised
#   compute_log_likelihood   function(predictors)
#   linearize_rows    function(predictor, index, cavity): see R/query-loo.R
#   refit             function(fit, data, added): the predictors for `data`, at fixed parameters

new_exact_inference <- function() {
  list(
    build_setup = build_gaussian_setup,
    search = search_parameters,
    select_criterion = select_gaussian_criterion,
    is_iterative = FALSE,
    is_underfitted = is_near_white_noise,
    has_excess_noise = has_excess_noise_variance,
    reduce_sites = \(reduced, model, site_index) reduced,
    compute_posterior = compute_exact_posterior,
    complete_predictors = \(locations, ...) locations,
    describe_noise = describe_gaussian_noise,
    count_components = count_exact_components,
    factorize_component = factorize_exact_component,
    restore_objective = restore_noise_floor,
    compute_log_likelihood = compute_exact_log_likelihood,
    linearize_rows = describe_gaussian_rows,
    refit = refit_exact_predictor
  )
}

# The trend of a latent model has a prior, so it is integrated out, as in REML.
new_laplace_inference <- function() {
  list(
    build_setup = build_latent_setup,
    search = search_parameters,
    select_criterion = \(data, sites) "reml",
    is_iterative = TRUE,
    is_underfitted = has_low_explained_deviance,
    has_excess_noise = has_correlated_residuals,
    reduce_sites = with_reassigned_rows,
    compute_posterior = compute_latent_posterior,
    complete_predictors = \(locations, ...) locations,
    describe_noise = \(...) NULL,
    count_components = count_latent_components,
    factorize_component = factorize_latent_component,
    restore_objective = restore_latent_mode,
    compute_log_likelihood = compute_latent_log_likelihood,
    linearize_rows = linearize_family_rows,
    refit = refit_latent_predictors
  )
}

new_dispersion_inference <- function() {
  fields <- list(search = search_with_dispersion, complete_predictors = add_dispersion_predictor)
  replace(new_laplace_inference(), names(fields), fields)
}

select_inference <- function(data) {
  if (!is.null(data$noise_x)) {
    return(new_dispersion_inference())
  }
  if (get_response_family(data)$is_conjugate) new_exact_inference() else new_laplace_inference()
}

get_inference <- function(model) {
  if (is.null(model$sites$rows)) new_exact_inference() else new_laplace_inference()
}
