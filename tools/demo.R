# Demonstrates the package. The argument is the output directory for plots.
library(rkhs)
output_directory <- commandArgs(TRUE)[1]
dir.create(output_directory, showWarnings = FALSE, recursive = TRUE)
print_heading <- function(text) cat("\n== ", text, " ==\n", sep = "")
save_plot <- function(name, plot_code) {
  file <- file.path(output_directory, paste0(name, ".png"))
  png(file, 1000, 500, res = 100)
  on.exit(dev.off())
  force(plot_code)
  cat("Wrote", file, "\n")
}

print_heading("A Gaussian process for the Mauna Loa CO2 record")
mauna_loa <- data.frame(year = c(time(co2)), ppm = c(co2))
seasonal <- kernel_gaussian() + kernel_periodic() * kernel_gaussian() + kernel_matern(nu = 3 / 2)
fit <- gp_fit(ppm ~ year, mauna_loa, seasonal)
print(fit)
print(predict(fit, data.frame(year = c(2000, 2010)), interval = "prediction"))
save_plot("co2", plot(fit, interval = "prediction", xlim = c(1959, 2010)))

print_heading("Hankel ratios of spectral moments")
n <- c(1, 10, 100, 400)
compute_ratios <- function(kernel) hankel_ratio(kernel, n)
print(data.frame(
  n,
  gaussian = compute_ratios(kernel_gaussian()),
  cauchy = compute_ratios(kernel_cauchy())
))
save_plot("hankel", plot(moment_problem(kernel_cauchy(1))))

print_heading("The Dirac delta as a Hermite series")
order <- c(20, 1000, 100000)
overshoot <- hermite_delta_cdf(pi / sqrt(order), 0, order) - 1
print(data.frame(order, peak = hermite_delta(0, 0, order), overshoot))
save_plot("delta", plot_hermite_delta(0, c(20, 200)))
