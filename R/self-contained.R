# A formula or a closure references its whole defining environment, and saveRDS() would serialise
# all of it. Global variables are not serialised, and so are missing in another process. The
# environments built here hold copies of only the variables that the code uses.

# The variables among `names` that are bound in `env` or its ancestors below a package namespace.
# The global environment is included only if `globals`.
collect_captured_variables <- function(names, env, globals = FALSE, visited = list()) {
  captured <- list()
  top_env <- topenv(env)
  stop_env <- if (globals && identical(top_env, globalenv())) baseenv() else top_env
  while (!identical(env, stop_env) && !identical(env, emptyenv())) {
    local_names <- names[vapply(names, exists, NA, envir = env, inherits = FALSE)]
    names <- setdiff(names, local_names)
    for (name in local_names) {
      # A missing argument has no value, so the code cannot have used it.
      captured[name] <- tryCatch(list(env[[name]]), error = \(e) NULL)
    }
    env <- parent.env(env)
  }
  lapply(captured, \(value) if (is.function(value)) make_self_contained(value, visited) else value)
}

# For a formula, whose data supply the variables in `except`.
build_code_environment <- function(code, env, except = NULL) {
  names <- setdiff(all.names(code), c("~", "+", except))
  # emmeans looks for the other functions of a link object in the environment of `linkfun(y) ~ x`.
  if ("linkfun" %in% names) {
    names <- union(names, setdiff(c("linkinv", "mu.eta", "valideta", "name"), except))
  }
  captured <- collect_captured_variables(names, env %||% globalenv())
  top_env <- topenv(env %||% globalenv())
  if (length(captured)) list2env(captured, parent = top_env) else top_env
}

# `fun` with private copies of the variables and functions that it uses, including global ones.
# `fallback_variables` supplies those that are undefined in this process. `visited` pairs the
# functions being copied with their copies, to handle mutual recursion.
make_self_contained <- function(fun, visited = list(), fallback_variables = NULL) {
  env <- environment(fun)
  if (is.null(env) || isNamespace(env)) {
    return(fun)
  }
  existing <- Find(\(pair) identical(pair$fun, fun), visited)
  if (!is.null(existing)) {
    return(existing$copy)
  }
  copy <- fun
  environment(copy) <- list2env(as.list(fallback_variables), parent = topenv(env))
  names <- suppressWarnings(codetools::findGlobals(fun))
  names <- setdiff(c(names, intersect("...", all.names(body(fun)))), names(formals(fun)))
  visited <- c(visited, list(list(fun = fun, copy = copy)))
  list2env(collect_captured_variables(names, env, globals = TRUE, visited), environment(copy))
  copy
}
