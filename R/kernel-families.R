#' Stationary kernels
#'
#' Stationary covariance functions for [gp_fit()], [kernel_matrix()] and [hankel_ratio()]. The
#' Gaussian kernel is also called the squared exponential or radial basis function (RBF) kernel, and
#' the Cauchy kernel is a rational quadratic kernel. One length-scale per input gives automatic
#' relevance determination (ARD). With \eqn{r} the Euclidean distance after dividing each input by
#' its length-scale:
#'
#' | constructor | value |
#' | --- | --- |
#' | `kernel_gaussian()` | \eqn{\exp(-r^2/2)} |
#' | `kernel_cauchy()` | \eqn{1/(1 + r^2)} |
#' | `kernel_matern()` | \eqn{2^{1-\nu} z^\nu K_\nu(z)/\Gamma(\nu)}, \eqn{z = \sqrt{2\nu} r} |
#' | `kernel_beta()` | spectral density \eqn{\propto (1 - t^2)^a}; \eqn{a = 0} is \eqn{\sin(r)/r} |
#' | `kernel_cosine()` | \eqn{\cos r} |
#' | `kernel_periodic()` | \eqn{\exp(-2 \sin^2(\pi \Delta x/p)/l^2)}, period \eqn{p} |
#' | `kernel_constant()` | 1 |
#'
#' In several inputs the beta, cosine and periodic kernels are tensor products, and do not accept
#' factors. For the other kernels, distinct levels of a factor are at distance 1. Combine kernels
#' with `+` and `*`: see [kernel_algebra].
#'
#' @section Accuracy and cost:
#' Values are accurate to about `1e-15`; in the tails the accuracy is limited by the rounding error
#' of \eqn{r}. The beta kernel, and a Matern kernel whose `nu` is not one of 1/2, 3/2, ..., 21/2,
#' take about 20 times longer to evaluate.
#'
#' @param lengthscale Positive numbers, one for all inputs or one for each; names are matched to the
#'   input names. [gp_fit()] estimates elements that are `NA`, and all if `NULL`.
#' @param isotropic Logical: estimate one value for all inputs instead of one for each?
#' @param dims Names or indices of the inputs that the kernel uses; `NULL` for all.
#' @param rotate Geometric anisotropy for two inputs: the angle in degrees, anticlockwise from the
#'   first input, of the axis of the first length-scale. `TRUE` estimates it.
#' @param nu Positive number, the smoothness: sample paths have derivatives of every order below
#'   `nu`. `Inf` is the Gaussian kernel, and `NULL` is estimated.
#' @param product Logical: use a tensor product of Matern kernels, as in DiceKriging and hetGP?
#' @param a Exponent of the spectral density, above -1 and at most 1,000; `NULL` is estimated.
#' @param period Positive numbers, like `lengthscale`.
#' @return An object of class `rkhs_kernel`.
#' @references Rasmussen, C. E. and Williams, C. K. I. (2006). *Gaussian Processes for Machine
#'   Learning*. MIT Press.
#'
#' Dette, H. and Zhigljavsky, A. (2021). Reproducing kernel Hilbert spaces, polynomials, and the
#' classical moment problem. *SIAM/ASA Journal on Uncertainty Quantification*, 9(4).
#' \doi{10.1137/21M1394965}
#' @seealso [kernel_linear()], [kernel_sobolev()], [kernel_custom()]
#' @examples
#' kernel_matern(c(1, 10), nu = 3 / 2)
#' kernel_matrix(kernel_cauchy(2), 1:3)
#' plot(kernel_gaussian(3) * kernel_periodic(period = 1, lengthscale = 1))
#' @name kernels
NULL

#' @rdname kernels
#' @export
kernel_gaussian <- function(lengthscale = NULL, isotropic = FALSE, dims = NULL, rotate = FALSE) {
  kernel <- new_stationary_kernel("gaussian", list(lengthscale = lengthscale), isotropic, dims)
  set_kernel_rotation(kernel, rotate)
}

# In y = t^2 the measure is the Laguerre weight, with the factor y^(b - 1).
families$gaussian <- new_kernel_family(
  "gaussian",
  radial = TRUE,
  separable = TRUE,
  measure = \(leaf) build_continuous_measure(leaf, dnorm),
  log_ratio = \(leaf, n, b) log(b) + lbeta(n + 1, b),
  ratio_rate = \(leaf) "is sqrt(pi / n) / 2 * (1 - 3 / (8 n) + ...)"
)

#' @rdname kernels
#' @export
kernel_cauchy <- function(lengthscale = NULL, isotropic = FALSE, dims = NULL, rotate = FALSE) {
  kernel <- new_stationary_kernel("cauchy", list(lengthscale = lengthscale), isotropic, dims)
  set_kernel_rotation(kernel, rotate)
}

families$cauchy <- new_kernel_family("cauchy", radial = TRUE, measure = \(leaf) {
  build_continuous_measure(leaf, \(u) exp(-abs(u)) / 2)
})

#' @rdname kernels
#' @export
kernel_matern <- function(
  lengthscale = NULL,
  nu = 5 / 2,
  product = FALSE,
  isotropic = FALSE,
  dims = NULL,
  rotate = FALSE
) {
  nu <- if (!is_unset(nu)) check_number(nu, "nu", lower = 0, open = TRUE, finite = FALSE)
  product <- check_flag(product, "product")
  scales <- list(lengthscale = lengthscale)
  kernel <- new_stationary_kernel("matern", scales, isotropic, dims, nu = nu, product = product)
  set_kernel_rotation(kernel, rotate)
}

families$matern <- new_kernel_family(
  "matern",
  parameters = c(lengthscale = "scale", nu = "smoothness"),
  has_shape = TRUE,
  radial = TRUE,
  spectrum = "heavy",
  measure = \(leaf) build_continuous_measure(leaf, \(u) dt(u, 2 * leaf$nu)),
  derivative_error = function(nu, x_order, y_order) {
    if (isTRUE(any(x_order + y_order >= 2 * nu))) {
      paste0("a Matern kernel with `nu` = ", nu, " has derivatives only below order `nu`")
    }
  },
  reduce = \(leaf) if (identical(leaf$nu, Inf)) families$gaussian
)

#' @rdname kernels
#' @export
kernel_beta <- function(a = 0, lengthscale = NULL, isotropic = FALSE, dims = NULL) {
  a <- if (!is_unset(a)) check_number(check_number(a, "a", -1, open = TRUE), "a", upper = 1000)
  new_stationary_kernel("beta", list(lengthscale = lengthscale), isotropic, dims, a = a)
}

# In y = t^2 the measure is the Jacobi weight, with the factor y^(b - 1).
families$beta <- new_kernel_family(
  "beta",
  parameters = c(lengthscale = "scale", a = "exponent"),
  has_shape = TRUE,
  measure = function(leaf) {
    build_continuous_measure(leaf, \(u) dbeta((1 - abs(u)) / 2, leaf$a + 1, leaf$a + 1) / 2, 0:1)
  },
  radius = \(leaf) 1 / leaf$lengthscale,
  log_ratio = function(leaf, n, b) {
    log(b) + lbeta(n + 1, b) + lbeta(n + leaf$a + 1, b) - lbeta(leaf$a + 1, b)
  },
  ratio_rate = function(leaf) {
    constant <- exp(log(pi) - (2 * leaf$a + 2) * log(2) - lbeta(leaf$a + 1, leaf$a + 1))
    paste0("is ", signif(constant, 6), " / n * (1 + O(1 / n))")
  },
  plot_scale_count = 7
)

#' @rdname kernels
#' @export
kernel_cosine <- function(lengthscale = NULL, isotropic = FALSE, dims = NULL) {
  new_stationary_kernel("cosine", list(lengthscale = lengthscale), isotropic, dims)
}

families$cosine <- new_kernel_family(
  "cosine",
  parameters = c(lengthscale = "cosine_lengthscale"),
  spectrum = "atoms",
  measure = \(leaf) list(atoms = list(t = 1 / leaf$lengthscale, mass = 1)),
  radius = \(leaf) 1 / leaf$lengthscale,
  finite_rank = TRUE,
  plot_scale_count = 7
)

#' @rdname kernels
#' @export
kernel_periodic <- function(period = NULL, lengthscale = NULL, isotropic = FALSE, dims = NULL) {
  scales <- list(period = period, lengthscale = lengthscale)
  new_stationary_kernel("periodic", scales, isotropic, dims)
}

families$periodic <- new_kernel_family(
  "periodic",
  parameters = c(period = "period", lengthscale = "periodic_lengthscale"),
  has_shape = TRUE,
  spectrum = "atoms",
  measure = function(leaf) {
    # exp(z cos u) = sum_k I_k(z) cos(k u) over all integers k; besselI() requires z <= 1e5.
    l <- leaf$lengthscale
    if (l < 0.005) {
      abort("The spectrum of a periodic kernel needs a `lengthscale` of at least 0.005, not {l}.")
    }
    k <- 0:ceiling(150 + 39 / l)
    mass <- suppressWarnings(besselI(1 / l^2, k, expon.scaled = TRUE)) * (1 + (k > 0))
    list(atoms = list(t = 2 * pi * k[mass > 0] / leaf$period, mass = mass[mass > 0]))
  },
  mass_at_zero = TRUE,
  plot_scale_count = 1,
  avoid_atom_underflow = \(leaf) kernel_periodic(leaf$period, 0.1)
)

#' @rdname kernels
#' @export
kernel_constant <- function(dims = NULL) new_kernel("constant", dims = check_dims(dims))

families$constant <- new_kernel_family(
  "constant",
  parameters = character(),
  radial = TRUE,
  separable = TRUE,
  spectrum = "atoms",
  measure = \(leaf) list(atoms = list(t = 0, mass = 1)),
  radius = \(leaf) 0,
  finite_rank = TRUE,
  mass_at_zero = TRUE
)

#' The Sobolev kernel
#'
#' The reproducing kernel of the Sobolev space with squared norm
#' \eqn{\sum_{k=0}^m \int_0^1 (f^{(k)})^2}, after `domain` is mapped to \eqn{[0, 1]}. In several
#' inputs it is the tensor product, whose norm has all mixed derivatives up to order \eqn{m} in each
#' input. Derivatives below order \eqn{m} have Riesz representers, which [kernel_matrix()]
#' evaluates.
#'
#' @section Accuracy and cost:
#' Values are accurate to about `1e-14`. Each takes \eqn{O(m^2)} operations.
#'
#' @param order Integer \eqn{m} from 1 to 8.
#' @param domain Two numbers, or a matrix with one such row per input. With `NULL`, [gp_fit()] takes
#'   the range of the data. The kernel is not defined outside it.
#' @inheritParams kernels
#' @inherit kernels return
#' @references Pešta, M. and Hlávka, Z. (2017). Shape constrained regression in Sobolev spaces with
#'   application to option pricing. In *Analytical Methods in Statistics*. Springer.
#' @examples
#' kernel_matrix(kernel_sobolev(1, c(0, 1)), 0.2, 0.7) - cosh(0.2) * cosh(0.3) / sinh(1)
#' plot(kernel_sobolev(2, c(0, 1)))
#' @export
kernel_sobolev <- function(order = 3, domain = NULL, dims = NULL) {
  order <- check_number(order, "order", 1, 8, whole = TRUE)
  domain <- if (!is.null(domain)) check_domain(domain)
  new_kernel("sobolev", order = order, domain = domain, dims = check_dims(dims))
}

families$sobolev <- new_kernel_family(
  "sobolev",
  parameters = c(domain = "domain", order = "order"),
  has_shape = TRUE,
  spectrum = "heavy",
  no_spectrum = "A Sobolev kernel is not stationary, so it has no spectrum.",
  default_domain = function(x) {
    if (!is_nonconstant(x)) {
      abort("An input of the Sobolev kernel is constant, so `domain` must be given.")
    }
    c(min(x), max(x))
  },
  valid_range = \(values) values[1:2],
  derivative_error = function(order, x_order, y_order) {
    if (any(x_order + y_order >= 2 * order | pmax(x_order, y_order) > order)) {
      paste0("a Sobolev kernel of `order` ", order, " has representers only below that order")
    }
  }
)

#' User-defined covariance function
#'
#' Wraps an R function as a kernel, for use in sums, products and fits. It has no hyperparameters
#' and no derivatives, and is evaluated in double precision on one thread. A fit stores a copy of
#' the variables and functions that `fun` references, so it can be serialised or sent to another
#' process.
#'
#' @param fun Function of two numeric matrices, with one row per point, that returns the matrix of
#'   covariances between their rows. It must be symmetric and positive semidefinite.
#' @param moments The even spectral moments if the kernel is stationary, in any form that
#'   [hankel_ratio()] takes, or `NULL`.
#' @inheritParams kernels
#' @inherit kernels return
#' @examples
#' linear <- kernel_custom(function(x, y) 1 + tcrossprod(x, y))
#' kernel_matrix(linear * kernel_gaussian(1), 1:3)
#' @export
kernel_custom <- function(fun, moments = NULL, dims = NULL) {
  check_function(fun, "fun")
  if (!is.null(moments) && !(is_moment_sequence(moments) && length(moments) > 0)) {
    abort("`moments` must be numbers or a function, not {describe_value(moments)}.")
  }
  if (is.numeric(moments) && !is.object(moments)) {
    check_numbers(moments, "moments")
  }
  # Capture the globals that `fun` references, for deserialisation in another process.
  captured <- environment(make_self_contained(fun))
  captured <- if (!is.null(captured) && !isNamespace(captured)) as.list(captured, all.names = TRUE)
  new_kernel("custom", fun = fun, moments = moments, dims = check_dims(dims), spare = captured)
}

families$custom <- new_kernel_family(
  "custom",
  parameters = character(),
  radial = TRUE,
  compiled = FALSE,
  spectrum = "unknown",
  no_spectrum = paste(
    "The spectrum of a custom kernel is defined only by its `moments`, and not within a sum or",
    "product. Pass the moments of the composite kernel instead."
  ),
  derivative_error = \(shape, x_order, y_order) {
    if (any(x_order + y_order > 0)) "a custom kernel has no derivatives"
  }
)
