# The search for the parameters of a formula's terms. Given the others, each term is a problem in
# one or two inputs, so one local search suffices. A term that misses a short scale shows it in the
# residuals, and R/solver-additive.R then has it restarted.

search_term_modes <- function(search) {
  setup <- search$setup
  start <- build_term_start(setup, search$table)
  n <- count_sites(search$model)
  # Each value of an iterative criterion takes several passes over the sites.
  if (is.null(setup$previous_optimum) && get_inference(search$model)$is_iterative) {
    for (size in rev(
      n %/% term_stage_ratio^seq_len(log(max(1, n / min_term_stage_size), term_stage_ratio))
    )) {
      stage <- new_stage(
        setup,
        select_sites(search$model, select_stratified_indices(n, size)),
        search$table,
        FALSE
      )
      start <- get_best_optimum(run_local_search(stage, list(), start))$theta
    }
  }
  search$model$sites$start <- setup$previous_optimum$mode
  search_from_starts(search, cbind(start))
}

# The previous optimum, or else the centres of the priors; and any `short_scale` of an axis.
build_term_start <- function(setup, table) {
  start <- setup$previous_optimum$theta %||% table$centre
  if (is.null(setup$previous_optimum)) {
    start[table$kind == "scale"] <- log(initial_term_lengthscale)
  }
  parameters <- setup$model$kernel$parameters
  rows <- table$free[table$row]
  term_index <- find_parameter_terms(setup$kernel, parameters)[rows]
  terms <- setup$model$solver$terms
  for (i in seq_along(terms)) {
    for (axis in Filter(\(axis) !is.null(axis$short_scale), terms[[i]]$axes)) {
      has_input <- vapply(parameters$columns[rows], \(columns) any(columns == axis$input + 1), NA)
      entries <- which(
        term_index == i & has_input & table$kind %in% c("scale", "periodic_lengthscale")
      )
      start[entries] <- pmin(start[entries], log(axis$short_scale))
      start[which(term_index == i & table$kind == "term_variance")] <- 0
    }
  }
  clamp_to_bounds(table, start)
}
