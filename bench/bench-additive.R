# Additive models against mgcv::bam(discrete = TRUE) on two threads. Errors are on the link.
source("bench/harness.R")

curves <- list(
  \(x) 2 * sin(pi * x),
  \(x) exp(2 * x) / 2,
  \(x) 0.1 * x^11 * (10 * (1 - x))^6 + 5 * (10 * x)^3 * (1 - x)^10,
  \(x) 0 * x,
  \(x) 3 * abs(x - 0.4),
  \(x) x,
  \(x) plogis(30 * (x - 0.6)),
  \(x) sin(9 * x) / 2
)

simulate_terms <- function(n, term_count, family = gaussian()) {
  data <- as.data.frame(replicate(term_count, runif(n), simplify = FALSE))
  names(data) <- paste0("x", seq_len(term_count))
  link <- Reduce(`+`, Map(\(curve, x) curve(x), rep_len(curves, term_count), data))
  is_binary <- family$family == "binomial"
  data$link <- if (is_binary) (link - mean(link)) / 2 else link
  data$y <- if (is_binary) rbinom(n, 1, plogis(data$link)) else rnorm(n, data$link)
  data
}

write_formula <- function(term_count, k) {
  reformulate(sprintf("s(x%d, k = %d)", seq_len(term_count), k), "y")
}

compare_with_bam <- function(label, formula, data, family = gaussian()) {
  fits <- list()
  times <- time_functions(
    rkhs = \() fits$rkhs <<- gp_fit(formula, data, family = family),
    bam = \() fits$bam <<- mgcv::bam(formula, family, data, discrete = TRUE, nthreads = 2),
    rounds = 1
  )
  rows <- utils::head(data, 5000)
  errors <- vapply(fits, \(fit) sqrt(mean((predict(fit, rows, type = "link") - rows$link)^2)), 0)
  report_speedup(label, times, 4)
  report_metric("  error over bam's", errors[["rkhs"]] / errors[["bam"]], at_most = 1)
  grDevices::pdf(NULL)
  on.exit(grDevices::dev.off())
  seconds <- time_functions(
    summary = \() summary(fits$rkhs),
    plot = \() plot(fits$rkhs),
    rounds = 1
  )
  for (name in names(seconds)) {
    report_metric(
      paste(" ", name, "in seconds"),
      seconds[[name]],
      at_most = signif(max(1, times[["rkhs"]]), 3)
    )
  }
}

set.seed(1)
for (family in list(gaussian(), binomial())) {
  label <- paste("Ten terms, a million rows,", family$family)
  compare_with_bam(label, write_formula(10, 20), simulate_terms(1e6, 10, family), family)
}
compare_with_bam("Fifty terms, 10,000 rows", write_formula(50, 10), simulate_terms(1e4, 50))
