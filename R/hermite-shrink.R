#' Empirical Bayes shrinkage under correlated noise
#'
#' Solves the empirical Bayes normal means problem with correlated noise (Sun and Stephens, 2018).
#' For estimates \eqn{\theta_i + s_i z_i}, it jointly estimates the distribution of the noise
#' \eqn{z}, as the Hermite series of [correlated_null()], and a prior for the effects \eqn{\theta}.
#' False discovery rates then account for the overdispersion, underdispersion or skewness that
#' correlation induces.
#'
#' @section The model:
#' The prior is a mixture of a point mass at 0, with Dirichlet weight 10, and normal components, as
#' in adaptive shrinkage (Stephens, 2017). The components have mean 0 unless shifted ones improve
#' the penalised likelihood, so effects may be skewed or multimodal. If the standard errors differ,
#' the prior is on \eqn{\theta_i/s_i} when that increases the penalised log-likelihood by more than
#' 3. This is usual in real studies, and then estimates with standard errors, t statistics and
#' z-scores all give the same discoveries.
#'
#' The noise is shrunk toward distributions that correlation can produce. Its mean and variance are
#' weakly penalised, and coefficient \eqn{k} has a prior sd of about \eqn{\sqrt{0.1/2^k}} around
#' that of a normal distribution. Only scores that could be null identify the noise, so these prior
#' variances are multiplied by the fraction of z-scores between -3 and 3. If there are none, the
#' noise is standard normal.
#'
#' Numerous effects below two standard errors are confounded with overdispersed noise, and are
#' attributed to it. This can give far fewer discoveries than the Benjamini-Hochberg procedure, and
#' `print()` then reports both counts. If the noise is known to be independent, use `order = 0`; if
#' there are negative controls, use `null`.
#'
#' @section Accuracy and cost:
#' Given the fit, all posterior quantities are in closed form. Time is linear in the number of
#' estimates, a few seconds for a million.
#'
#' @inheritParams correlated_null
#' @param estimate Numeric vector of effect estimates, optionally named. `NA` gives `NA`.
#' @param se Non-negative standard errors: one, or one per estimate. With the default, the estimates
#'   are z-scores. An estimate with `se = 0` is exact, the posterior for `se = Inf` is the prior,
#'   and neither affects the fit.
#' @param order Integer from 0 to 40, the order of the Hermite series; 0 gives standard normal
#'   noise. The default increases with the number of estimates, to 12 from about 2,000 on.
#' @param df Degrees of freedom: positive numbers, one or one per estimate. If finite,
#'   `estimate / se` are t statistics, and are converted to z-scores with the same tail probability.
#' @param prior_sd Positive numbers: the sds of zero-mean normal components, in the units of
#'   `estimate`. If given, the prior consists of these components and the point mass.
#' @param null A result of [correlated_null()] for negative controls. It fixes the noise
#'   distribution, with an added tail mass of about `3 / nobs(null)`, which the controls cannot
#'   exclude (the rule of three).
#' @param x,object A result of `correlated_shrink()`.
#' @return An object of class `rkhs_shrink`, with the fields `null` (the noise, as from
#'   [correlated_null()]), `prior` (a data frame of `sd`, `weight` and `mean`) and `relative`
#'   (whether that prior is in units of each row's `se`). `as.data.frame()` gives for each row the
#'   posterior `mean` and `sd`, the two-sided `p` under the fitted noise, the local false discovery
#'   and false sign rates `lfdr` and `lfsr`, and the `qvalue`. `logLik()` is that of the estimates.
#' @references Sun, L. and Stephens, M. (2018). Solving the empirical Bayes normal means problem
#'   with correlated noise. arXiv:1812.07488.
#'
#' Stephens, M. (2017). False discovery rates: a new deal. *Biostatistics*, 18(2), 275-294.
#' \doi{10.1093/biostatistics/kxw041}
#'
#' Benjamini, Y. and Hochberg, Y. (1995). Controlling the false discovery rate: a practical and
#' powerful approach to multiple testing. *Journal of the Royal Statistical Society, Series B*,
#' 57(1), 289-300.
#' @inherit correlated_null seealso
#' @examples
#' set.seed(1)
#' effects <- c(rnorm(200, 0, 4), numeric(1800))
#' fit <- correlated_shrink(effects + rnorm(2000, 0, 1.2), 1)
#' summary(fit)
#'
#' # The columns of limma's topTable(), and its fit's df.total
#' top <- data.frame(logFC = effects / 4 + rt(2000, 9) / 4, row.names = paste0("gene", 1:2000))
#' top$t <- top$logFC * 4
#' genes <- correlated_shrink(setNames(top$logFC, rownames(top)), top$logFC / top$t, df = 9)
#' head(as.data.frame(genes))
#' @export
correlated_shrink <- function(
  estimate,
  se = 1,
  order = NULL,
  df = Inf,
  prior_sd = NULL,
  null = NULL
) {
  x <- check_scores(estimate, "estimate")
  se <- check_standard_errors(se, length(x))
  df <- check_df(df, length(x))
  sds <- if (!is.null(prior_sd)) check_prior_sd(prior_sd)
  scores <- x / se
  z <- convert_t_to_z(scores, df)
  fit_rows <- which(!is.na(z) & se > 0 & se < Inf)
  check_numbers(replace(scores, se == 0, NA), "estimate / se", -1e50, 1e50, allow_na = TRUE)
  order <- resolve_noise_order(order, null, length(fit_rows))
  noise <- if (is.null(null)) {
    initialize_estimated_noise(order, z[fit_rows])
  } else {
    initialize_fixed_noise(null)
  }
  state <- fit_prior_and_noise(z[fit_rows], se[fit_rows], noise, sds)

  jacobian <- compute_t_to_z_log_jacobian(scores, z, df) - log(se)
  likelihood <- state$likelihood + sum(jacobian[fit_rows])
  weights <- null$weights %||% get_noise_weights(state, order)
  scores <- replace(scores, se == 0 | se == Inf, NA)
  fit <- list(
    format = 2L,
    table = compute_shrinkage_table(state, x, se, z, df, compute_noise_p_values(weights, z)),
    names = names(estimate) %||% rownames(estimate),
    estimate = x,
    prior = data.frame(sd = state$prior$sd, weight = state$shares, mean = state$prior$mean),
    relative = state$relative,
    null = new_null_fit(weights, scores, df, likelihood, length(fit_rows), state$converged, TRUE),
    held = !is.null(null),
    converged = state$converged
  )
  structure(fit, class = "rkhs_shrink")
}

check_standard_errors <- function(se, n) {
  se <- check_scores(se, "se", 0, finite = FALSE)
  if (!length(se) %in% c(1, n)) {
    abort("`se` must have one value or one per estimate ({n}), not {length(se)}.")
  }
  rep_len(se, n)
}

check_prior_sd <- function(prior_sd) {
  sds <- sort(unique(check_numbers(prior_sd, "prior_sd", lower = 0)))
  if (!sum(sds > 0) %in% 1:199) {
    abort("`prior_sd` must have 1 to 199 distinct positive values, not {sum(sds > 0)}.")
  }
  sds[sds > 0]
}

resolve_noise_order <- function(order, null, n) {
  if (is.null(null)) {
    order <- if (is.null(order)) choose_default_noise_order(n) else check_noise_order(order)
    check_score_count(n, order, "`estimate` with `se`")
    return(order)
  }
  if (!inherits(null, "rkhs_null")) {
    abort("`null` must be a result of `correlated_null()`, not {describe_value(null)}.")
  }
  if (!is.null(order)) {
    abort("Specify `order` or `null`, not both.")
  }
  check_score_count(n, 0, "`estimate` with `se`")
  check_noise_order(length(check_numbers(null$weights, "null$weights")))
}

compute_shrinkage_table <- function(state, x, se, z, df, p) {
  exact_rows <- which(se == 0 & !is.na(x))
  uninformative_rows <- which(se == Inf & !is.na(x))
  # |t| exceeds |z|, so scale the posterior by x / z instead of `se`.
  effect_scale <- if (identical(df, Inf)) se else ifelse(z == 0, se * dnorm(0) / dt(0, df), x / z)
  s <- if (state$relative) rep(1, length(x)) else se
  # Replace se = Inf by 1e40 times the median, for which the posterior equals the prior to rounding.
  median_se <- if (length(uninformative_rows)) median(se[se > 0 & se < Inf], na.rm = TRUE)
  effect_scale[uninformative_rows] <- 1e40 * median_se
  s[uninformative_rows] <- 1e40 * if (state$relative) 1 else median_se

  observed_rows <- which(!is.na(z) & se > 0)
  rows <- list(z = z[observed_rows], s = s[observed_rows], counts = rep(1, length(observed_rows)))
  posterior <- matrix(NA_real_, length(x), 4)
  posterior[observed_rows, ] <- .Call(C_mixture_posterior, c(state, list(rows = rows)))
  columns <- list(
    mean = effect_scale * posterior[, 1],
    sd = effect_scale * posterior[, 2],
    p = p,
    lfdr = posterior[, 3],
    lfsr = posterior[, 4]
  )
  is_null <- as.double(x[exact_rows] == 0)
  exact_values <- list(x[exact_rows], 0, is_null, is_null, is_null)
  columns <- Map(replace, columns, list(exact_rows), exact_values)
  list2DF(c(columns, list(qvalue = compute_q_values(columns$lfdr))))
}

# The mean lfdr of all rows that are at least as significant.
compute_q_values <- function(lfdr) {
  permutation <- sort.list(lfdr, method = "radix", na.last = NA)
  sorted_lfdr <- lfdr[permutation]
  running_means <- cumsum(sorted_lfdr) / seq_along(sorted_lfdr)
  replace(lfdr, permutation, running_means[findInterval(sorted_lfdr, sorted_lfdr)])
}

#' @rdname correlated_shrink
#' @export
as.data.frame.rkhs_shrink <- function(x, ...) {
  table <- x$table
  if (!is.null(x$names)) {
    rownames(table) <- make.unique(replace(x$names, is.na(x$names), "NA"))
  }
  table
}

#' @export
tidy.rkhs_shrink <- function(x, ...) cbind(term = x$names %||% seq_along(x$estimate), x$table)

#' @export
logLik.rkhs_shrink <- function(object, ...) {
  likelihood <- logLik(object$null)
  noise_df <- if (isTRUE(object$held)) 0 else attr(likelihood, "df")
  `attr<-`(likelihood, "df", noise_df + sum(object$prior$weight > 1e-6) - 1)
}

#' @export
print.rkhs_shrink <- function(x, digits = 3, ...) {
  moments <- signif(compute_noise_moments(x$null$weights), digits)
  discovery_count <- sum(x$table$qvalue <= 0.1, na.rm = TRUE)
  noise <- paste0("mean ", moments[1], ", sd ", moments[2])
  source <- if (isTRUE(x$held)) "; from the controls"
  estimates <- format_counted_noun(x$null$nobs, "estimate")
  cat("Empirical Bayes under correlated noise: ", estimates, "\n", sep = "")
  print_fields(c(
    Noise = paste0("order ", length(x$null$weights), "; ", noise, source),
    Nulls = paste0(signif(100 * x$prior$weight[1], digits), "% prior probability"),
    Discoveries = paste(format_count(discovery_count), "with a q-value of at most 0.1")
  ))
  comparison <- format_bh_comparison_note(x, discovery_count)
  print_notes(x, c(comparison, if (!x$converged) "The fit did not converge."))
}

# An explanation if `discovery_count` is below 2/3 of the Benjamini-Hochberg count, and at least 5
# below it; otherwise NULL.
format_bh_comparison_note <- function(fit, discovery_count) {
  count_rejections <- \(p) sum(p.adjust(p, "BH") <= 0.1, na.rm = TRUE)
  bh_count <- count_rejections(2 * pt(-abs(fit$null$scores), fit$null$df))
  if (discovery_count >= 2 / 3 * bh_count || bh_count - discovery_count < 5) {
    return(NULL)
  }
  adjusted_bh_count <- count_rejections(fit$table$p)
  cause <- if (adjusted_bh_count < bh_count) {
    format_message(
      "It assumes N(0, 1) noise; under the fitted noise, whose tails are wider, it rejects ",
      "{format_count(adjusted_bh_count)}. "
    )
  } else {
    "The Dirichlet prior favours the null unless many estimates are non-null. "
  }
  advice <- if (length(fit$null$weights) > 1 && !isTRUE(fit$held)) {
    "Small effects are confounded with overdispersion; for independent noise use `order = 0`."
  }
  paste0("The Benjamini-Hochberg procedure rejects ", format_count(bh_count), ". ", cause, advice)
}

#' @rdname correlated_shrink
#' @export
summary.rkhs_shrink <- function(object, ...) {
  thresholds <- c(0.01, 0.05, 0.1, 0.2)
  count_discoveries <- \(values) colSums(outer(values, thresholds, "<="), na.rm = TRUE)
  counts <- t(vapply(object$table[c("p", "qvalue", "lfdr", "lfsr")], count_discoveries, thresholds))
  colnames(counts) <- paste("<=", thresholds)
  prior <- object$prior[object$prior$weight > 1e-4, ]
  structure(list(fit = object, counts = counts, prior = prior), class = "summary.rkhs_shrink")
}

#' @export
print.summary.rkhs_shrink <- function(x, digits = 3, ...) {
  print(x$fit, digits)
  units <- if (isTRUE(x$fit$relative)) ", in units of each row's standard error"
  cat("\nPrior", units, ":\n", sep = "")
  print(x$prior, digits = digits, row.names = FALSE)
  cat("\nDiscoveries at each threshold:\n")
  print(x$counts)
  invisible(x)
}

#' @rdname correlated_shrink
#' @export
plot.rkhs_shrink <- function(x, ...) {
  set_local_panel_layout(2, c(3.2, 3.2, 1.6, 1), wide = TRUE)
  z <- get_sorted_z_scores(x$null)
  plot_score_histogram(z, x$null$weights, x$prior$weight[1], "fitted nulls", ...)
  plot_indices <- order(x$estimate, na.last = NA)
  plot_indices <- plot_indices[select_evenly_spaced_indices(length(plot_indices))]
  discovered <- x$table$qvalue[plot_indices] <= 0.1
  means <- x$table$mean[plot_indices]
  colours <- c(plot_colours[["blue"]], "grey60")
  defaults <- list(
    x = x$estimate[plot_indices],
    y = means,
    xlab = "estimate",
    ylab = "posterior mean"
  )
  style <- list(pch = 20, cex = 0.5, col = colours[2 - discovered], ylim = add_legend_space(means))
  draw_with_defaults(plot, c(defaults, style), ...)
  lines(range(means, finite = TRUE), range(means, finite = TRUE), lty = 2)
  draw_top_legend(c("q-value at most 0.1", "others"), col = colours, pch = 20)
  invisible(x)
}
