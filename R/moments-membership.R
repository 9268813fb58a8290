#' Membership of polynomials in a reproducing kernel Hilbert space
#'
#' Determines from the kernel's structure whether its reproducing kernel Hilbert space (RKHS), on a
#' bounded domain with non-empty interior, contains a non-zero polynomial of total degree `degree`.
#'
#' * With a Matern or Sobolev factor, the RKHS is a Sobolev space in that factor's inputs, and
#'   contains every polynomial in them.
#' * Otherwise the kernel is analytic in that input. The RKHS then contains no polynomial that
#'   depends on the input, and contains the constants only if the spectral measure has an atom at 0.
#'   Products can create that atom, as in \eqn{\cos^2 r}.
#' * The RKHS of a sum contains the RKHS of each term.
#'
#' The inputs are inferred from the kernel's `dims` and length-scales. The decision is symbolic, so
#' the result is exact and needs no table of Hankel ratios.
#'
#' @param kernel A kernel. Its parameters matter only in products of cosine and periodic kernels.
#' @param degree Integer, 0 for the constants.
#' @return `TRUE`, `FALSE`, or `NA` where no theorem applies, with the attribute `reason`.
#' @references Dette, H. and Zhigljavsky, A. (2021). Reproducing kernel Hilbert spaces, polynomials,
#'   and the classical moment problem. *SIAM/ASA Journal on Uncertainty Quantification*, 9(4).
#'   \doi{10.1137/21M1394965}
#' @seealso [rkhs_norm()] for a numerical membership test for any function.
#' @examples
#' contains_polynomial(kernel_gaussian())
#' contains_polynomial(kernel_cosine(1) * kernel_cosine(1))
#' contains_polynomial(kernel_gaussian(dims = 1) + kernel_matern(dims = 2), degree = 3)
#' @export
contains_polynomial <- function(kernel, degree = 0) {
  check_kernel(kernel)
  degree <- check_number(degree, "degree", lower = 0, whole = TRUE)
  inputs <- infer_kernel_inputs(kernel)
  # One row per product in the expanded kernel, one column per input.
  classify_product <- function(factors) {
    vapply(seq_along(inputs$names), classify_marginal_spectrum, "", factors, inputs)
  }
  kinds <- do.call(rbind, lapply(expand_products(kernel), classify_product))
  is_kind <- function(...) array(kinds %in% c(...), dim(kinds))
  has_constants <- apply(is_kind("rough", "mass"), 1, all)
  inputs_without_mass <- which(apply(is_kind("no mass"), 2, all))
  new_result <- function(value, ...) structure(value, reason = paste0(...))

  if (any(has_constants & apply(is_kind("rough"), 1, any))) {
    new_result(
      TRUE,
      "A finitely smooth term gives a Sobolev space, which contains every polynomial in its inputs."
    )
  } else if (degree == 0 && any(has_constants)) {
    new_result(TRUE, "The spectral measure has mass at 0, so the RKHS contains the constants.")
  } else if (length(inputs_without_mass)) {
    location <- if (ncol(kinds) > 1) paste(" in", inputs$names[inputs_without_mass[1]])
    consequence <- "so its moment problem is determinate, and there is no spectral mass at 0."
    new_result(FALSE, "The kernel is analytic", location, ", ", consequence)
  } else if (degree > 0 && all(is_kind("mass", "no mass", "unset"))) {
    new_result(FALSE, "The kernel is analytic, so its RKHS contains no non-constant polynomial.")
  } else if (!any(is_kind("rough", "unknown")) && all(apply(is_kind("no mass"), 1, any))) {
    new_result(FALSE, "The kernel is analytic, and its spectral measure has no mass at 0.")
  } else if (any(is_kind("unknown"))) {
    new_result(
      NA,
      "The spectrum is unknown; kernel values or finitely many moments cannot decide membership."
    )
  } else if (any(is_kind("unset"))) {
    new_result(NA, "Whether the product has mass at 0 depends on parameters that are not set.")
  } else {
    new_result(NA, "The terms are analytic in some inputs but not in others; no theorem applies.")
  }
}

# The kernel as a sum of products, each a list of leaves; weights do not affect membership.
expand_products <- function(kernel) {
  multiply <- function(a, b) {
    if (length(a) * length(b) > 1000) {
      abort("`kernel` expands to more than 1,000 products.")
    }
    do.call(c, lapply(a, \(left) lapply(b, \(right) c(left, right))))
  }
  reduce_kernel(kernel, \(leaf) list(list(leaf)), \(terms, weights) do.call(c, terms), multiply)
}

# Classifies the spectrum of the product of `factors` along one `input`: "rough" (finite
# smoothness), analytic with "mass" or "no mass" at 0, dependent on "unset" parameters, or
# "unknown".
classify_marginal_spectrum <- function(input, factors, inputs) {
  product <- new_kernel("product", terms = lapply(factors, build_marginal_kernel, input, inputs))
  spectra <- get_leaf_properties(product, "spectrum")
  scaled_leaves <- Filter(\(leaf) !is.null(get_scale_field(leaf)), product$terms)
  if ("unknown" %in% spectra) {
    "unknown"
  } else if ("heavy" %in% spectra) {
    "rough"
  } else if (all(get_leaf_properties(product, "mass_at_zero"))) {
    "mass"
  } else if ("light" %in% spectra || length(scaled_leaves) == 1) {
    "no mass"
  } else if (any(vapply(scaled_leaves, \(leaf) is.null(leaf[[get_scale_field(leaf)]]), NA))) {
    "unset"
  } else {
    product$terms <- lapply(scaled_leaves, \(leaf) {
      get_kernel_family(leaf)$avoid_atom_underflow(leaf)
    })
    if (compute_mass_at_zero(product) > 0) "mass" else "no mass"
  }
}
