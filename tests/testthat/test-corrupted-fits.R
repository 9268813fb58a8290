# As from R 4.3 on, `&&` on a vector is an error; `R CMD check` would have it abort.
withr::local_envvar(`_R_CHECK_LENGTH_1_LOGIC2_` = "true")

# The index of every atomic vector inside nested lists.
list_leaf_paths <- function(x, path = NULL) {
  if (is.list(x)) {
    do.call(c, lapply(seq_along(x), \(i) list_leaf_paths(.subset2(x, i), c(path, i))))
  } else if (is.numeric(x) || is.raw(x) || is.character(x)) {
    list(path)
  }
}

corruptions <- list(
  shortened = \(x) x[-1],
  lengthened = \(x) c(x, x),
  text = \(x) "a",
  missing = \(x) replace(x, TRUE, if (is.raw(x)) as.raw(255) else NA),
  huge = \(x) if (is.numeric(x)) replace(x, TRUE, 1000000L) else rev(x),
  negative = \(x) if (is.numeric(x)) -x - 1L else x[0]
)

# The names along `path`; unnamed elements are identified by their index.
format_leaf_path <- function(x, path) {
  if (length(path) > 0) {
    name <- names(unclass(x))[path[1]] %||% path[1]
    paste0("/", name, format_leaf_path(.subset2(x, path[1]), path[-1]))
  }
}

# The main assertion is that R does not crash; `make sanitize` also detects invalid memory access.
# Each field gets every corruption and every operation. RKHS_TEST_EXHAUSTIVE=true runs every pair of
# the two, and repeats the fields that several fits share.
test_that("a corrupted fit never crashes R", {
  withr::local_options(rkhs.memory = 1e8)
  is_exhaustive <- Sys.getenv("RKHS_TEST_EXHAUSTIVE") == "true"
  gp_operations <- list(
    collect_predictions,
    gp_loo,
    fitted,
    \(fit) simulate(fit, seed = 1),
    \(fit) {
      update(fit, newdata = fit$data$x[1, , drop = FALSE] + 0.01, newy = 1)
    }
  )
  seen_fields <- character()
  case_count <- 0
  for (fit in get_example_fits()[c(1:9, 12, 16:18, 20:22)]) {
    # The other components have the same structure.
    for (k in seq_along(fit$predictors)) {
      fit$predictors[[k]]$hyperparameter_mixture <- fit$predictors[[k]]$hyperparameter_mixture[1:2]
    }
    operations <- if (inherits(fit, "rkhs_gp")) gp_operations else gp_operations[1]
    expected <- collect_predictions(fit)
    error_count <- 0
    paths <- list_leaf_paths(fit)
    fields <- paste0(class(fit)[1], vapply(paths, format_leaf_path, "", x = fit))
    # Each solver reads the posterior with its own C code.
    is_selected <- is_exhaustive | grepl("/posterior/", fields) | !fields %in% seen_fields
    seen_fields <- c(seen_fields, fields)
    for (path in paths[is_selected]) {
      for (corrupt in corruptions) {
        corrupted <- unclass(fit)
        corrupted[[path]] <- try(corrupt(corrupted[[path]]), silent = TRUE)
        class(corrupted) <- class(fit)
        case_count <- case_count + 1
        selected <- if (is_exhaustive) TRUE else 1 + case_count %% length(operations)
        for (operation in operations[selected]) {
          outcome <- tryCatch(suppressWarnings(operation(corrupted)), error = identity)
          error_count <- error_count + inherits(outcome, "rkhs_error")
        }
      }
    }
    expect_gt(error_count, 0)
    expect_identical(collect_predictions(fit), expected)
  }
})
