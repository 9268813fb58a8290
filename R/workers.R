# Parallel evaluation on the workers of the current future::plan().

count_workers <- function() if (isNamespaceLoaded("future")) min(future::nbrOfWorkers(), 256) else 1

# Like lapply(), with one future per item. `task` is a function of this package.
map_on_workers <- function(items, task, ...) {
  # Disable the size limit on exported globals, since a fit of any size must reach the workers.
  old_options <- options(future.globals.maxSize = Inf)
  on.exit(options(old_options))
  futures <- lapply(items, function(item) {
    future::future(
      quote(run(task, arguments)),
      substitute = FALSE,
      globals = list(run = run_worker_task, task = task, arguments = list(item, ...)),
      packages = "rkhs",
      seed = NULL
    )
  })
  lapply(futures, future::value)
}

run_worker_task <- function(task, arguments) {
  old_options <- options(rkhs.threads = as.integer(future::availableCores()))
  on.exit(options(old_options))
  do.call(task, arguments, quote = TRUE)
}

# The functions in `value`, at any depth of a list. A formula counts as a function with that body.
collect_nested_functions <- function(value) {
  if (is.function(value)) {
    list(value)
  } else if (inherits(value, "formula")) {
    list(as.function(list(as.call(as.list(value))), environment(value) %||% globalenv()))
  } else if (is.list(value)) {
    do.call(c, c(list(list()), unname(lapply(unclass(value), collect_nested_functions))))
  }
}
