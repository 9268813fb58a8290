# Kernel selection. Candidates are compared on the growing subsamples of the search; only the best
# are fitted to all observations.
#
# The incumbent (the best candidate so far) runs the ordinary search. On each stage an alternative
# gets one local search, from its previous optimum or from that of an adjacent candidate. Small
# stages run a greedy search over adjacent candidates; later ones evaluate only close alternatives.
#
# `search$comparison` has an entry for each candidate tried: its search, its latest `score`, the
# `round` and number of `rows` of that score, and its `excess_score` over the best in that round.

# Returns the search of the best candidate on the stage that `search` has just run.
compare_kernel_candidates <- function(search) {
  if (length(search$optima) == 0) {
    return(search)
  }
  candidates <- search$comparison %||% list()
  search[c("comparison", "candidate")] <- list(NULL, search$candidate %||% default_candidate)
  search$round <- (search$round %||% 0) + 1
  candidates <- run_comparison_round(candidates, search)
  last_round <- max(get_candidate_values(candidates, "round"))
  best_index <- which.min(compute_penalized_scores(candidates, last_round))
  for (i in which(get_candidate_values(candidates, "round") == last_round)) {
    candidates[[i]]$excess_score <- candidates[[i]]$score - candidates[[best_index]]$score
  }
  incumbent <- candidates[[best_index]]
  # Once a sum has had the restarts of one stage, skip those of the final stage, which would
  # dominate the run time.
  incumbent$skips_restarts <- incumbent$candidate$is_sum && search$candidate$is_sum
  if (search$stage$final && incumbent$candidate$name != search$candidate$name) {
    incumbent$stage <- new_stage(incumbent$setup, incumbent$stage$model, incumbent$table)
    incumbent$optima <- search_stage(incumbent$setup, incumbent$stage, incumbent$optima)
  }
  replace(incumbent, "comparison", list(candidates))
}

# All candidates are reconsidered if the previous stage was too small to be conclusive.
run_comparison_round <- function(candidates, incumbent) {
  previous <- candidates[[incumbent$candidate$name]]
  reconsider_all <- count_sites(previous$stage$model) <
    if (incumbent$stage$final) min_conclusive_stage_size else min_conclusive_early_stage_size
  alternatives <- if (!is.null(previous)) select_close_alternatives(candidates, previous)
  candidates[[incumbent$candidate$name]] <- compute_log_evidence(incumbent, incumbent)
  for (name in alternatives) {
    candidates[[name]] <- optimize_alternative(candidates[[name]], incumbent)
  }
  if (reconsider_all || length(alternatives) > 0) {
    candidates <- search_adjacent_kernels(candidates, incumbent, reconsider_all, among_sums = FALSE)
  }
  reconsider_all <- reconsider_all || needs_short_range_term(incumbent)
  if (reconsider_all || length(alternatives) > 0) {
    search_adjacent_kernels(candidates, incumbent, reconsider_all, among_sums = TRUE)
  } else {
    candidates
  }
}

get_candidate_values <- function(candidates, name) vapply(candidates, `[[`, 0, name)

# Sets `entry$score` to -2 log evidence, by Laplace's method with a prior sd of 1 in each direction
# of theta. The log-determinant penalty is scaled by the fraction of the sites used, since a
# parameter improves the likelihood less on a subsample.
compute_log_evidence <- function(entry, incumbent, best = entry$optima[1][[1]]) {
  n <- count_sites(incumbent$model)
  entry$round <- incumbent$round
  entry$rows <- if (incumbent$stage$merged) n else count_sites(incumbent$stage$model)
  entry$score <- Inf
  if (!is.null(best)) {
    log_determinant <- 2 * sum(log(diag(factorize_precision(best$curvature, 1))))
    entry$score <- best$value + entry$rows / n * log_determinant
  }
  entry
}

# Inf for candidates that were not evaluated in `round`.
get_round_scores <- function(candidates, round) {
  is_evaluated <- get_candidate_values(candidates, "round") == round
  ifelse(is_evaluated, get_candidate_values(candidates, "score"), Inf)
}

compute_penalized_scores <- function(candidates, round) {
  complexity_penalty <- \(entry) {
    if (entry$candidate$is_sum) min_score_improvement + entry$rows / sum_penalty_row_divisor else 0
  }
  get_round_scores(candidates, round) +
    vapply(candidates, complexity_penalty, 0) -
    min_score_improvement * (names(candidates) == default_candidate$name)
}

# Names of the best alternatives in the last round of `incumbent` that could still improve on it.
select_close_alternatives <- function(candidates, incumbent) {
  scores <- compute_penalized_scores(candidates, incumbent$round)
  name <- incumbent$candidate$name
  is_close <- scores <
    scores[name] + 2 * min_score_improvement - incumbent$rows / alternative_row_divisor &
    names(candidates) != name
  utils::head(names(sort(scores[is_close])), max_close_alternatives)
}

# Whether a single kernel's final noise estimate exceeds the difference-based estimate.
needs_short_range_term <- function(search) {
  search$stage$final &&
    !search$candidate$is_sum &&
    get_inference(search$model)$has_excess_noise(
      search$setup,
      search$stage,
      search$optima[[1]],
      z_threshold = short_range_z_threshold
    )
}

# Greedy search among sums (if `among_sums`) or single kernels: moves to the first better adjacent
# candidate until there is none. Sums are varied only if the best sum beats the best single kernel.
# Eliminated candidates are evaluated again only if `reconsider_all`.
search_adjacent_kernels <- function(candidates, incumbent, reconsider_all, among_sums) {
  input_count <- sum(incumbent$setup$ranges > 0) - 2 * !is.null(incumbent$setup$data$inputs$sphere)
  find_best_entry <- function(among_sums) {
    is_included <- vapply(candidates, \(entry) entry$candidate$is_sum == among_sums, NA)
    scores <- get_round_scores(candidates[is_included], incumbent$round)
    if (any(scores < Inf)) candidates[is_included][[which.min(scores)]]
  }
  can_evaluate <- function(candidate) {
    entry <- candidates[[candidate$name]]
    is.null(entry) || (reconsider_all && entry$round < incumbent$round)
  }
  best_single <- find_best_entry(FALSE)
  repeat {
    current <- find_best_entry(among_sums)
    proposals <- if (is.null(current)) {
      if (among_sums) list(default_sum_candidate)
    } else if (
      !among_sums ||
        (reconsider_all && current$score < min(best_single$score, Inf) - min_score_improvement)
    ) {
      list_adjacent_candidates(current$candidate, input_count)
    }
    candidate <- Find(can_evaluate, proposals)
    if (is.null(candidate)) {
      return(candidates)
    }
    entry <- candidates[[candidate$name]] %||% new_candidate_search(candidate, candidates[[1]])
    source_search <- current %||% candidates[[1]]
    candidates[[candidate$name]] <- optimize_alternative(entry, incumbent, source_search)
  }
}

# A candidate that is not eligible has no search.
new_candidate_search <- function(candidate, default_entry) {
  setup <- with_kernel(default_entry$setup, build_candidate_kernel(candidate))
  search <- if (is_eligible_candidate(candidate, setup, get_solver(default_entry$model))) {
    new_search(setup)
  }
  c(search, list(candidate = candidate))
}

# Returns `entry` after one local search on the incumbent's stage.
optimize_alternative <- function(entry, incumbent, source_search = NULL) {
  min_size <- entry$candidate$is_sum * min_sum_sites_per_parameter * length(entry$table$lower)
  if (is.null(entry$table) || count_sites(incumbent$stage$model) < min_size) {
    return(compute_log_evidence(entry, incumbent, best = NULL))
  }
  stage <- entry$stage <- build_alternative_stage(entry, incumbent$stage)
  objective_cutoff <- incumbent$optima[[1]]$value
  starts <- cbind(
    if (!is.null(source_search)) transfer_candidate_starts(entry, source_search),
    entry$optima[1][[1]]$theta
  )
  # A latent model's variance grows with the stage, so the incumbent's optimum is often nearer.
  has_sum <- entry$candidate$is_sum || incumbent$candidate$is_sum
  if (is.null(source_search) && !has_sum && get_inference(stage$model)$is_iterative) {
    starts <- cbind(starts, transfer_candidate_starts(entry, incumbent)[, 1])
  }
  values <- if (ncol(starts) > 1) evaluate_starts(stage, starts) else 0
  # A sum that only ties with a single kernel is equivalent to it, and is a stationary point.
  is_degenerate_sum <- entry$candidate$is_sum &&
    isFALSE(source_search$candidate$is_sum) &&
    min(values) > objective_cutoff - degenerate_sum_margin
  optimum <- minimize_objective(
    stage$model,
    stage$table,
    starts[, if (is_degenerate_sum) 1 else which.min(values)],
    stage$tolerance,
    stage$max_steps,
    objective_cutoff = objective_cutoff,
    report = stage$report
  )
  entry$optima <- if (is.finite(optimum$value)) list(optimum) else list()
  compute_log_evidence(entry, incumbent)
}

# Uses the incumbent's sites and, if it supports any kernel, its solver, so that the scores are
# comparable.
build_alternative_stage <- function(search, stage) {
  setup <- search$setup
  setup$model <- replace(search$model, "sites", stage$model["sites"])
  solver <- get_solver(stage$model)
  is_solver_fixed <- solver$label == setup$spec$solver || solver$supports_random_effects
  has_budget <- !is.null(solver$over_budget_message)
  if (!is_solver_fixed && (has_budget || !is_solver_applicable(solver, setup))) {
    solver <- find_suitable_solver(Filter(\(solver) solver$supports_early_stages, solvers), setup)
  }
  model <- with_solver(setup$model, setup, solver)
  if (solver$supports_random_effects) {
    model$solver$tolerance <- stage$model$solver$tolerance
  }
  alternative <- new_stage(setup, model, search$table, stage$final, stage$merged)
  alternative$tolerance <- max(comparison_tolerance, alternative$tolerance)
  replace(alternative, "model", list(with_mode_tolerance(alternative$model, alternative$tolerance)))
}

# The selected `kernel`, and the table of `candidates` with the selected one first. NULL if there
# was no kernel selection.
summarize_kernel_selection <- function(search) {
  entries <- Filter(\(entry) entry$score < Inf, search$comparison)
  if (length(entries) == 0) {
    return(NULL)
  }
  score <- get_candidate_values(entries, "excess_score")
  rows <- get_candidate_values(entries, "rows")
  is_alternative <- names(entries) != search$candidate$name
  ranking <- order(is_alternative, -get_candidate_values(entries, "round"), score)
  candidates <- list(
    kernel = names(entries)[ranking],
    score = unname(score[ranking]),
    rows = unname(rows[ranking])
  )
  list(kernel = search$setup$kernel, candidates = new_frame(candidates))
}
