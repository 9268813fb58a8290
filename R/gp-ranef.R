#' The random effects of a fit
#'
#' The posterior mean of each level's effects, on the scale of the link. `ranef()` is the generic of
#' nlme and lme4, so it makes no difference which of the three packages was attached last.
#'
#' @param object A fit from [gp_fit()] whose formula has random effects; see [gp_structure].
#' @param ... Not used.
#' @return A list with a data frame for each grouping: a row for each level, and a column for each
#'   effect. Its attribute `sd` is the same for the posterior sds, which include the uncertainty of
#'   the trend.
#' @examples
#' fit <- gp_fit(circumference ~ age + (0 + age | Tree), Orange)
#' ranef(fit)
#' fit$random
#' @export
ranef <- function(object, ...) nlme::ranef(object, ...)

#' @rdname ranef
#' @rawNamespace S3method(nlme::ranef, rkhs_gp)
#' @usage \method{ranef}{rkhs_gp}(object, ...)
ranef.rkhs_gp <- function(object, ...) {
  fit <- validate_and_migrate_fit(object)
  if (is.null(fit$data$groupings)) {
    abort("`object` has no random effects; add a term such as `(1 | g)` to its formula.")
  }
  lapply(setNames(nm = unique(get_grouping_names(fit$data))), compute_grouping_effects, fit = fit)
}

# Effect j of a level equals the grouping's term at a row whose design is the j-th unit vector.
compute_grouping_effects <- function(fit, name) {
  data <- fit$data
  grouping_indices <- which(get_grouping_names(data) == name)
  labels <- format_level_labels(data$groupings[[grouping_indices[1]]])
  fields <- intersect(c("x", "extras", "basis", "levels", "design"), names(data))
  rows <- take_rows(data[fields], rep(1, length(labels)))

  rows$levels[, grouping_indices] <- seq_along(labels)
  posteriors <- list()
  for (k in grouping_indices) {
    grouping <- data$groupings[[k]]
    for (j in seq_along(grouping$columns)) {
      rows$design[] <- 0
      columns <- get_design_columns(data$groupings, k)
      rows$design[, columns] <- rep(grouping$transform[j, ], each = length(labels))
      posteriors <- c(posteriors, evaluate_grouping_effect(fit, rows, name, grouping$columns[j]))
    }
  }
  build_table <- \(field) {
    data.frame(lapply(posteriors, `[[`, field), row.names = labels, check.names = FALSE)
  }
  structure(build_table("mean"), sd = build_table("sd"))
}

# The `mean` and `sd` of an effect, named by its `label` and by any column of the link.
evaluate_grouping_effect <- function(fit, rows, name, label) {
  links <- query_locations(fit, rows, function(predictor, rows) {
    rows$term <- match(name, unique(get_grouping_names(fit$data))) +
      length(get_kernel_terms(predictor))
    evaluate_posterior(predictor, rows, sd = TRUE)
  })
  moments <- bind_moment_columns(links)
  weights <- fit$loadings$weights %||% matrix(1, dimnames = list(NULL, ""))
  effects <- lapply(split_matrix_columns(weights), \(w) {
    list(mean = c(moments$mean %*% w), sd = sqrt(c(moments$sd^2 %*% w^2)))
  })
  setNames(effects, join_names(lapply(setNames(nm = colnames(weights)), \(column) label)))
}
