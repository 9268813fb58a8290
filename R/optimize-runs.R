# Objective evaluations for gp_optimize(). The `log` is an environment, so each run is recorded as
# soon as it finishes. It has the inputs `x`, `value`, `batch` and `error` of each run, the user's
# `pending` points, and the latest `fit`.

parse_search_space <- function(lower, upper) {
  d <- max(length(lower), length(upper))
  is_valid_bounds <- function(bounds) {
    (is.numeric(bounds) || is.list(bounds)) && length(bounds) %in% c(1, d) && d %in% 1:1000
  }
  if (!is_valid_bounds(lower) || !is_valid_bounds(upper)) {
    abort("`lower` and `upper` must each have one value, or one for each of up to 1,000 inputs.")
  }
  names <- Find(\(names) length(names) == d, list(names(lower), names(upper)))
  if (setequal(names(lower), names(upper)) && !is.null(names(lower))) {
    upper <- upper[names(lower)]
  }
  bounds <- Map(rep_len(as.list(lower), d), rep_len(as.list(upper), d), f = function(low, high) {
    if (is.factor(low)) {
      return(factor(levels(low)[c(1, nlevels(low))], levels(low)))
    }
    bounds <- c(check_number(low, "lower"), check_number(high, "upper"))
    is_whole <- is.integer(low) && is.integer(high) && is.list(lower)
    if (is_whole) as.integer(bounds) else bounds
  })
  parsed <- read_inputs(setNames(bounds, names), "lower")
  check_finite_inputs(parsed$x, "lower", parsed$inputs)
  new_design_space(get_user_variables(parsed), parsed$x[1, ], parsed$x[2, ])
}

# Converts one row of inputs to the argument of `f`.
as_objective_argument <- function(space, x) {
  point <- if (any(space$inputs$categorical == 1)) as.list(build_design_frame(space, x)) else c(x)
  setNames(point, if (space$inputs$named) space$inputs$names)
}

new_run_log <- function(space, start) {
  empty_points <- matrix(0, 0, length(space$lower))
  runs <- list(x = empty_points, value = numeric(), batch = integer(), error = character())
  log <- list2env(c(runs, list(pending = empty_points)))
  if (is.null(start)) {
    return(log)
  }
  history <- if (inherits(start, "rkhs_optimum")) start$history
  columns <- as_column_list(history %||% start, "start")
  d <- length(space$lower)
  input_indices <- match(space$inputs$names, names(columns))
  input_indices <- if (anyNA(input_indices)) seq_len(min(d, length(columns))) else input_indices
  if (any(vapply(columns[input_indices], is.logical, NA))) {
    abort("The inputs in `start` must be numbers or labels, not logical.")
  }
  x <- match_inputs(unname(columns[input_indices]), "start", space$inputs, space$inputs$names)
  check_finite_inputs(x, "start", space$inputs)
  result_columns <- columns[-input_indices]
  if (length(result_columns) == 0) {
    return(list2env(list(pending = x), log))
  }
  value_index <- if (is.null(history)) match("value", names(result_columns), 0) else 1
  value <- result_columns[[if (value_index > 0) value_index else length(result_columns)]]
  value <- check_numbers(value, "start", finite = FALSE, allow_na = TRUE)
  value[!is.finite(value)] <- NA
  if (!is.null(history)) {
    return(record_runs(log, x, value, result_columns[[2]], result_columns[[3]]))
  }
  record_runs(log, x, value, 0L, ifelse(is.na(value), "The value in `start` is not finite.", NA))
}

record_runs <- function(log, x, value, batch, error) {
  runs <- list(value = value, batch = rep_len(batch, nrow(x)), error = error)
  runs <- c(list(x = rbind(log$x, x)), Map(c, mget(names(runs), log), runs))
  suspendInterrupts(list2env(runs, log))
}

# An input named `value`, `batch` or `error` gets a suffix, so those columns retain their names.
build_history_frame <- function(space, log) {
  frame <- new_frame(c(build_design_frame(space, log$x), mget(c("value", "batch", "error"), log)))
  setNames(frame, rev(make.unique(rev(names(frame)))))
}

# Up to `count` space-filling points, none of which duplicates one of `runs`.
generate_space_filling_points <- function(space, count, runs) {
  all_points <- enumerate_space_points(space)
  design <- generate_maximin_design(space, count, runs)
  x <- unique(rbind(design, slice_rows(all_points, sample.int(NROW(all_points)))))
  x <- utils::head(x[!is_duplicate_point(space, x, runs), , drop = FALSE], count)
  if (nrow(x) == 0) abort_exhausted_space() else x
}

# Evaluates `f` once. Returns its `value`, or NA and the `error` message.
try_objective <- function(f, point, arguments) {
  tryCatch(
    {
      value <- do.call(f, c(list(point), arguments), quote = TRUE)
      if (is.numeric(value) && length(value) == 1 && is.finite(value)) {
        list(value = as.double(value), error = NA_character_)
      } else {
        list(
          value = NA_real_,
          error = paste0("`f` returned ", describe_value(value), "."),
          is_na = !is.character(value) && isTRUE(!is.finite(unlist(value)))
        )
      }
    },
    error = function(e) {
      if (is_time_limit_error(e)) stop(e) else list(value = NA_real_, error = conditionMessage(e))
    }
  )
}

run_batch <- function(job, log, x, batch) {
  record_result <- function(i, run) {
    record_runs(log, x[i, , drop = FALSE], run$value, batch, run$error)
    log$has_returned <- isTRUE(log$has_returned) || !is.na(run$value) || isTRUE(run$is_na)
    job$report()
  }
  points <- lapply(seq_len(nrow(x)), \(i) as_objective_argument(job$space, x[i, , drop = FALSE]))
  if (count_workers() > 1 && length(points) > 1) {
    return(run_on_workers(job$f, points, job$arguments, record_result))
  }
  for (i in seq_along(points)) {
    record_result(i, try_objective(job$f, points[[i]], job$arguments))
  }
}

# On an interrupt or error, the completed runs are still recorded. A worker crash is a failed run.
run_on_workers <- function(f, points, arguments, record_result) {
  futures <- list()
  collected_count <- 0
  collect_result <- function(i) {
    handle_worker_error <- function(e) {
      if (is_time_limit_error(e)) stop(e) else list(value = NA_real_, error = conditionMessage(e))
    }
    record_result(i, tryCatch(future::value(futures[[i]]), error = handle_worker_error))
  }
  on.exit(
    for (i in setdiff(seq_along(futures), seq_len(collected_count))) {
      if (future::resolved(futures[[i]])) collect_result(i)
    }
  )
  # future searches a function for the globals that it uses only if the expression names it.
  functions <- collect_nested_functions(arguments)
  names(functions) <- sprintf(".argument_function_%d", seq_along(functions))
  symbols <- lapply(names(functions), as.name)
  expr <- as.call(c(quote(`{`), symbols, quote(attempt(f, point, arguments))))
  attempt <- try_objective
  list2env(functions, environment())
  for (point in points) {
    futures <- c(futures, list(future::future(expr, substitute = FALSE, seed = TRUE)))
  }
  for (i in seq_along(points)) {
    collect_result(i)
    collected_count <- i
  }
}

# Aborts if `f` has never returned a number or NA: that indicates a bug in `f`, and further runs
# would waste the budget.
check_objective_has_returned <- function(log) {
  if (all(is.na(log$value)) && !isTRUE(log$has_returned)) {
    abort(
      "`f` failed in all of the first {length(log$value)} run{?s}: ",
      "{log$error[length(log$error)]}"
    )
  }
}
