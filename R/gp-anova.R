#' Compare fits, or test the terms of a trend
#'
#' Several fits to the same responses are set side by side, in the order of their parameter counts.
#' One fit gets a Wald F test for each term of its trend, with Satterthwaite's denominator degrees
#' of freedom. The tests are of type II: each term is tested given all terms that do not contain it,
#' so no test depends on a reference level or on contrasts. Only estimable functions are tested, so
#' a term that is aliased with the others has `Df` 0.
#'
#' Each fit is tested against the one above it, by the ratio of their likelihoods, if it has more
#' parameters and its trend holds the other's. That is valid if its kernel holds the other's too, so
#' give the `kernel`; otherwise go by `AIC`. The test is conservative for a variance that is 0 in
#' the smaller fit. Under `method = "bayes"` the likelihoods are those at the posterior modes;
#' `"ml"` gives their maxima.
#'
#' Fits are refused if their likelihoods are not of the same thing: other responses or rows, other
#' weights under a `family`, probabilities beside densities, or REML beside another method or trend.
#'
#' @param object,... Fits from [gp_fit()] or [sobolev_fit()].
#' @param test String, as for [anova.glm()]: `"Chisq"` or its synonym `"LRT"`, or for one fit `"F"`.
#'   `NULL` is `"F"` for one fit. `"Chisq"` then takes the variance parameters as known.
#' @return A data frame of class `anova`, whose last column is the p-value. F tests have the columns
#'   `Df`, `Den Df`, `F value` and `Pr(>F)`; the others have `Chisq`, `Df` and `Pr(>Chisq)`, which
#'   for several fits follow `npar`, `AIC`, `BIC` and `logLik`.
#' @seealso [gp_cv()] compares predictions, whatever the models
#' @examples
#' level <- gp_fit(dist ~ speed, cars, kernel_gaussian(), method = "ml")
#' sloped <- update(level, trend = ~speed)
#' anova(level, sloped)
#' anova(sloped)
#' @export
anova.rkhs_gp <- function(object, ..., test = NULL) {
  fits <- list(object, ...)
  tests <- c(if (length(fits) == 1) "F", "Chisq", "LRT")
  test <- check_choice(test %||% tests[1], "test", tests)
  labels <- make_fit_labels(as.list(substitute(list(object, ...)))[-1])
  fits <- setNames(Map(validate_and_migrate_fit, fits, labels), labels)
  if (length(fits) > 1) {
    compute_likelihood_ratio_tests(fits)
  } else {
    compute_wald_tests(fits[[1]], test)
  }
}

# Labels each argument by its name, else by its variable name, else by its index.
make_fit_labels <- function(arguments) {
  labels <- paste("fit", seq_along(arguments))
  is_variable <- vapply(arguments, is.name, NA)
  labels[is_variable] <- vapply(arguments[is_variable], as.character, "")
  is_named <- nzchar(names(arguments) %||% "")
  make.unique(replace(labels, is_named, names(arguments)[is_named]))
}

new_anova_table <- function(table, heading) {
  structure(table, heading = heading, class = c("anova", "data.frame"))
}

# Type II tests. The hypothesis of a term is the part of the joint one for it and the terms that
# contain it which is uncorrelated with the hypothesis of those terms alone.
compute_wald_tests <- function(fit, test) {
  trend <- infer_trend(fit, compute_trend_covariance)
  terms <- rep_len(get_coefficient_terms(fit$data), length(trend$mean))
  aliased <- find_aliased_directions(fit)
  contains <- find_containing_terms(fit$data$trend, levels(terms))
  tests <- vapply(seq_len(nlevels(terms)), FUN.VALUE = numeric(4), function(j) {
    is_higher <- contains[as.integer(terms), j] & as.integer(terms) != j
    higher <- whiten_contrasts(build_estimable_contrasts(is_higher, aliased), trend$covariance)
    joint <- build_estimable_contrasts(contains[as.integer(terms), j], aliased)
    joint <- whiten_contrasts(joint, trend$covariance)
    overlap <- qr(joint %*% tcrossprod(trend$covariance, higher))
    compute_wald_test(trend, crossprod(compute_orthogonal_complement(overlap), joint))
  })
  table <- data.frame(t(tests[c(2, 3, 1, 4), , drop = FALSE]), row.names = levels(terms))
  names(table) <- c("Df", "Den Df", "F value", "Pr(>F)")
  if (test != "F") {
    table <- with_chisq_tests(table[0], table$Df * table$`F value`, table$Df)
  }
  heading <- paste0("Type II Wald tests for the trend of ", fit$data$response)
  smooth <- tabulate_formula_term_tests(fit)
  if (!is.null(smooth)) {
    rows <- table[rep(NA_integer_, nrow(smooth)), ]
    rows[c("Df", names(table)[ncol(table)])] <- smooth[, c("edf", "p.value"), drop = FALSE]
    rows[[if (test == "F") "F value" else "Chisq"]] <- smooth[, "statistic"] *
      if (test == "F") 1 else smooth[, "edf"]
    table <- rbind(table, `rownames<-`(rows, rownames(smooth)))
    heading <- paste0(heading, ", and tests of its smooth terms")
  }
  new_anova_table(table, paste0(heading, "\n"))
}

with_chisq_tests <- function(table, statistic, df) {
  p_values <- pchisq(statistic, df, lower.tail = FALSE)
  replace(table, c("Chisq", "Df", "Pr(>Chisq)"), list(statistic, df, p_values))
}

# Element (i, j) is whether the term `labels[i]` has all variables of `labels[j]`.
find_containing_terms <- function(trend, labels) {
  factors <- attr(trend$terms, "factors")
  has_variable <- cbind(FALSE, if (length(factors)) factors > 0)
  colnames(has_variable) <- c("(Intercept)", gsub("`", "", colnames(factors), fixed = TRUE))
  has_variable <- has_variable[, labels, drop = FALSE]
  crossprod(!has_variable, has_variable) == 0
}

# Rows that span the estimable functions of only those coefficients for which `is_used`.
build_estimable_contrasts <- function(is_used, aliased) {
  selection <- diag(length(is_used))[is_used, , drop = FALSE]
  crossprod(compute_orthogonal_complement(qr(aliased[is_used, , drop = FALSE])), selection)
}

compute_orthogonal_complement <- function(decomposition) {
  identity <- diag(nrow(decomposition$qr))
  if (decomposition$rank == 0) {
    return(identity)
  }
  qr.qy(decomposition, identity)[, -seq_len(decomposition$rank), drop = FALSE]
}

compute_likelihood_ratio_tests <- function(fits) {
  for (k in seq_along(fits)[-1]) {
    mismatch <- find_likelihood_mismatch(fits[[1]], fits[[k]])
    if (!is.null(mismatch)) {
      abort("Cannot compare {format_list(format_code(names(fits)[c(1, k)]))}: {mismatch}.")
    }
  }
  likelihoods <- lapply(fits, logLik)
  table <- data.frame(
    npar = vapply(likelihoods, \(likelihood) as.double(attr(likelihood, "df")), 0),
    AIC = vapply(likelihoods, AIC, 0),
    BIC = vapply(likelihoods, BIC, 0),
    logLik = vapply(likelihoods, c, 0)
  )
  fits <- fits[order(table$npar)]
  table <- table[names(fits), ]
  df <- diff(table$npar)
  is_tested <- c(FALSE, df > 0 & mapply(has_nested_trend, fits[-1], fits[-length(fits)]))
  calls <- vapply(fits, \(fit) toString(deparse(fit$call, 200, nlines = 1), width = 100), "")
  statistic <- ifelse(is_tested, c(NA, pmax(2 * diff(table$logLik), 0)), NA_real_)
  table <- with_chisq_tests(table, statistic, c(NA, df))
  new_anova_table(table, c(paste0(names(fits), ": ", calls), ""))
}

# The reason why the likelihoods of fits `a` and `b` are not comparable; NULL if they are.
find_likelihood_mismatch <- function(a, b) {
  differ_in <- \(extract) {
    !isTRUE(all.equal(extract(a), extract(b), tolerance = 1e-12, check.attributes = FALSE))
  }
  sort_responses <- \(fit) sort(c(get_responses(fit$data))[is_informative_row(fit$data)])
  has_family <- !is.null(c(a$data$family, b$data$family))
  if (differ_in(nobs)) {
    paste("they were fitted to", nobs(a), "and", nobs(b), "rows")
  } else if (differ_in(sort_responses) || !have_matching_rows(a$data, b$data)) {
    "their responses differ"
  } else if (
    has_family && differ_in(\(fit) sort(fit$data$weights %||% rep(1, length(fit$data$y))))
  ) {
    "their `weights` differ"
  } else if (differ_in(\(fit) is_discrete_family(get_response_family(fit$data)))) {
    "one likelihood is a probability and the other a density; use `gp_cv()`"
  } else if (differ_in(is_reml_fit)) {
    "only one has the restricted likelihood of REML; give both the same `method`"
  } else if (is_reml_fit(a) && differ_in(\(fit) sort(fit$data$trend$names))) {
    "restricted likelihoods need the same `trend`; fit with `method = \"ml\"`"
  }
}

# Different discrete responses can have equal sorted values, so they must also agree row by row.
# Rows are paired by index, else by name, else by the variables that both fits have.
have_matching_rows <- function(a, b) {
  build_frame <- \(data) build_input_frame(data$inputs, data$x, data$extras)
  shared_names <- intersect(names(build_frame(a)), names(build_frame(b)))
  agree_when_sorted_by <- function(get_keys) {
    tables <- lapply(list(a, b), function(data) {
      keys <- get_keys(data)
      columns <- unname(c(keys, split_matrix_columns(as.matrix(get_responses(data)))))
      columns <- lapply(columns, \(column) as.vector(column)[is_informative_row(data)])
      if (length(keys)) lapply(columns, `[`, do.call(order, columns))
    })
    !is.null(tables[[1]]) &&
      isTRUE(all.equal(tables[[1]], tables[[2]], tolerance = 1e-12, check.attributes = FALSE))
  }
  agree_when_sorted_by(\(data) list(cumsum(is_informative_row(data)))) ||
    agree_when_sorted_by(\(data) list(as.character(data$row_names %||% data$rows))) ||
    agree_when_sorted_by(\(data) as_column_list(build_frame(data)[shared_names], "data"))
}

# Whether the trend basis of `larger` spans that of `smaller`, as poly(x, 2) spans x.
has_nested_trend <- function(larger, smaller) {
  if (all(smaller$data$trend$names %in% larger$data$trend$names)) {
    return(TRUE)
  }
  get_basis <- \(fit) compute_shared_trend_basis(fit$data, fit$data)$basis
  identical(larger$data$y, smaller$data$y) &&
    qr(cbind(get_basis(larger), get_basis(smaller)))$rank == qr(get_basis(larger))$rank
}
