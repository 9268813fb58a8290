# UCI data sets, with the folds of Evans's uci_datasets. RKHS_TABLES is the directory of
# NAME.csv.gz, with the columns y and fold, and RKHS_RELEASED a library that has version 0.1.0.
source("bench/harness.R")
source("bench/problems.R")

fit_table <- function(path, kernel = rkhs::kernel_matern()) {
  table <- read.csv(path)
  x <- table[setdiff(names(table), c("y", "fold"))]
  is_held_out <- table$fold == 1
  seconds <- system.time(fit <- rkhs::gp_fit(x[!is_held_out, ], table$y[!is_held_out], kernel))
  c(
    seconds = seconds[["elapsed"]],
    rmse = sqrt(mean((predict(fit, x[is_held_out, ]) - table$y[is_held_out])^2))
  )
}

fit_with_released_version <- function(path) {
  cluster <- parallel::makeCluster(1)
  on.exit(parallel::stopCluster(cluster))
  parallel::clusterCall(cluster, loadNamespace, "rkhs", Sys.getenv("RKHS_RELEASED"))
  parallel::clusterCall(cluster, fit_table, path)[[1]]
}

format_comparison <- \(a, b) {
  sprintf("%.3g s, RMSE %.4g; against %.3g s, %.4g", a[1], a[2], b[1], b[2])
}

names <- c("kin40k", "pol", "elevators", "pumadyn32nm")
if (!all(nzchar(Sys.getenv(c("RKHS_TABLES", "RKHS_RELEASED"))))) {
  cat("| RKHS_TABLES or RKHS_RELEASED is not set | | | | |\n")
  names <- NULL
}
for (name in names) {
  path <- file.path(Sys.getenv("RKHS_TABLES"), paste0(name, ".csv.gz"))
  radial <- fit_table(path)
  released <- fit_with_released_version(path)
  ratios <- radial / released
  report_metric(
    paste0(name, ", RMSE over 0.1.0's"),
    ratios[["rmse"]],
    at_most = 1,
    detail = format_comparison(radial, released)
  )
  report_metric("Time over 0.1.0's", ratios[["seconds"]], at_most = 2)
  products <- fit_table(path, kernel_matern(product = TRUE))
  report_metric(
    "Time of a product kernel over the radial one's",
    products[["seconds"]] / radial[["seconds"]],
    at_most = 3,
    detail = format_comparison(products, radial)
  )
}
