#' The spectral density of a kernel
#'
#' The density \eqn{s} of the continuous part of the spectral measure \eqn{\alpha} in Bochner's
#' representation \eqn{k(x) = \int e^{itx} \alpha(dt)}. It is a normal density for the Gaussian
#' kernel, a Laplace density for the Cauchy kernel and a Student t density with \eqn{2\nu} degrees
#' of freedom for the Matern kernel. Cosine, periodic and constant kernels have discrete spectra, so
#' their density is 0.
#'
#' @section Accuracy and cost:
#' Sums, and products with kernels that have discrete spectra, are in closed form. A product of two
#' kernels with continuous spectra takes one convolution by adaptive quadrature per value, accurate
#' to about eight digits.
#'
#' @inheritParams hankel_ratio
#' @param kernel A stationary kernel with all its parameters set.
#' @param t Numeric vector of angular frequencies.
#' @return A numeric vector like `t`.
#' @inherit kernels references
#' @examples
#' spectral_density(kernel_gaussian(1) * kernel_cosine(0.5), -3:3)
#' @export
spectral_density <- function(kernel, t, input = NULL) {
  frequencies <- check_numbers(t, "t", finite = FALSE, allow_na = TRUE)
  density <- compute_spectral_measure(prepare_spectral_kernel(kernel, input))$density
  non_missing <- which(!is.na(frequencies))
  frequencies[non_missing] <- if (is.null(density)) 0 else density(frequencies[non_missing])
  attributes(frequencies) <- attributes(t)
  frequencies
}

# The spectral measure of a univariate kernel: `atoms`, a `density` or NULL, and quadrature
# `breakpoints`, the frequencies near which the density changes rapidly.
compute_spectral_measure <- function(kernel) {
  get_measure <- \(leaf) get_kernel_family(leaf)$measure(leaf)
  reduce_kernel(kernel, get_measure, add_measures, compute_measure_convolution)
}

# Frequencies `t` >= 0, each with the combined `mass` of t and -t.
compute_spectral_atoms <- function(kernel) compute_spectral_measure(kernel)$atoms

compute_support_radius <- function(kernel) {
  radius <- function(leaf) get_kernel_family(leaf)$radius(leaf)
  reduce_kernel(kernel, radius, function(radii, weights) max(unlist(radii)), `+`)
}

# Merges frequencies `t` that differ by at most 1e-14 times `magnitude`, the scale of their rounding
# error.
merge_atoms <- function(t, mass, magnitude = t) {
  t[t <= 1e-14 * magnitude] <- 0
  permutation <- order(t)
  t <- t[permutation]
  distinct <- diff(c(-Inf, t)) > 1e-14 * magnitude[permutation]
  list(t = t[distinct], mass = as.vector(rowsum(mass[permutation], cumsum(distinct))))
}

add_densities <- function(densities, weights = rep(1, length(densities))) {
  present <- which(!vapply(densities, is.null, NA))
  if (length(present)) function(t) Reduce(`+`, lapply(present, \(i) weights[i] * densities[[i]](t)))
}

add_measures <- function(measures, weights) {
  atoms <- lapply(measures, `[[`, "atoms")
  masses <- unlist(Map(\(a, weight) weight * a$mass, atoms, weights))
  list(
    atoms = merge_atoms(unlist(lapply(atoms, `[[`, "t")), masses),
    density = add_densities(lapply(measures, `[[`, "density"), weights),
    breakpoints = unique(unlist(lapply(measures, `[[`, "breakpoints")))
  )
}

compute_measure_convolution <- function(a, b) {
  if (length(a$atoms$t) * as.double(length(b$atoms$t)) > 1e6) {
    abort("The kernel's spectrum has more than 1,000,000 atoms.")
  }
  sums <- c(outer(a$atoms$t, b$atoms$t, "+"))
  half_masses <- c(outer(a$atoms$mass, b$atoms$mass)) / 2
  differences <- abs(c(outer(a$atoms$t, b$atoms$t, "-")))
  get_main_frequencies <- function(m) {
    c(m$breakpoints, m$atoms$t[rank(-m$atoms$mass, ties.method = "first") <= 8])
  }
  shifted <- list(build_shifted_density(a, b), build_shifted_density(b, a))
  shifts <- c(get_main_frequencies(b), -get_main_frequencies(b))
  list(
    atoms = merge_atoms(c(sums, differences), c(half_masses, half_masses), c(sums, sums)),
    density = add_densities(c(shifted, list(build_convolved_density(a, b)))),
    breakpoints = unique(abs(c(outer(get_main_frequencies(a), shifts, "+"))))
  )
}

# The density of `a` convolved with the atoms of `b`.
build_shifted_density <- function(a, b) {
  if (!is.null(a$density)) {
    shifts <- lapply(b$atoms$t, \(shift) \(t) a$density(t - shift) + a$density(t + shift))
    add_densities(shifts, b$atoms$mass / 2)
  }
}

build_convolved_density <- function(a, b) {
  if (is.null(a$density) || is.null(b$density)) {
    return(NULL)
  }
  evaluate_convolution <- function(t) {
    integrand <- function(u) {
      value <- a$density(u) * b$density(t - u)
      replace(value, !is.finite(value), 0) # at the pole of a beta density
    }
    breakpoints <- c(a$breakpoints, -a$breakpoints, t - b$breakpoints, t + b$breakpoints)
    limits <- sort(unique(c(-Inf, breakpoints, Inf)))
    integrate_interval <- function(from, to) {
      integrate(integrand, from, to, rel.tol = 1e-10, abs.tol = 0, stop.on.error = FALSE)$value
    }
    if (is.finite(t)) sum(mapply(integrate_interval, limits[-length(limits)], limits[-1])) else 0
  }
  function(t) vapply(t, evaluate_convolution, 0)
}
