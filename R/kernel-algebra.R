#' Sums and products of kernels
#'
#' Sums, products and positive multiples of covariance functions are positive semidefinite, so
#' `k1 + k2`, `k1 * k2` and `number * k` are kernels. A term of a sum without a numeric coefficient
#' has weight 1 when evaluated, and an estimated weight in [gp_fit()]. If all weights of a sum are
#' estimated they are constrained to sum to 1, so that the fit's `variance` is identifiable. A fit
#' is invariant to the order of terms and factors.
#'
#' A composite kernel may have up to 200 base kernels and a nesting depth of up to 40.
#'
#' @param e1,e2 Kernels, or a kernel and one positive number.
#' @param x A kernel.
#' @param digits Integer, the number of significant digits.
#' @param xlim Two numbers, the axis limits. The default depends on the kernel's length-scale or
#'   domain.
#' @param ... For `plot()`, graphical parameters for [matplot()].
#' @return The operators return a kernel, and `format()` the R code that constructs it. `plot()`
#'   draws the kernel as a function of its first input, with unset parameters equal to 1.
#' @references Rasmussen, C. E. and Williams, C. K. I. (2006). *Gaussian Processes for Machine
#'   Learning*. MIT Press.
#' @examples
#' seasonal <- kernel_gaussian(20) + 0.1 * kernel_periodic(1, 1) * kernel_gaussian(5)
#' seasonal
#' plot(seasonal, xlim = c(-6, 6))
#' @name kernel_algebra
#' @export
Ops.rkhs_kernel <- function(e1, e2) {
  operator <- get(".Generic")
  if (!operator %in% c("+", "*") || missing(e2)) {
    abort("Kernels combine only as `k1 + k2`, `k1 * k2` and `number * k`, not with `{operator}`.")
  }
  if (operator == "+" && !(is_kernel(e1) && is_kernel(e2))) {
    abort("Only a kernel can be added to a kernel; for a constant c use `c * kernel_constant()`.")
  }
  result <- if (operator == "+") add_kernels(e1, e2) else multiply_kernels(e1, e2)
  if (length(get_kernel_leaves(result)) > 200 || compute_kernel_depth(result) > 40) {
    abort("A kernel may have at most 200 base kernels and a nesting depth of at most 40.")
  }
  result
}

# A sum stores `terms` and their `weights`, NA where unspecified; `number * k` is a sum of one term.
# A product stores its factors as `terms`.
add_kernels <- function(a, b) {
  as_sum <- function(k) if (is_sum(k)) k else list(terms = list(k), weights = NA_real_)
  a <- as_sum(a)
  b <- as_sum(b)
  new_kernel("sum", terms = c(a$terms, b$terms), weights = c(a$weights, b$weights))
}

multiply_kernels <- function(a, b) {
  weight <- NULL
  factors <- list()
  for (k in list(a, b)) {
    if (!is_kernel(k)) {
      weight <- c(weight, check_number(k, "weight", lower = 0, open = TRUE))
      next
    }
    if (is_sum(k) && length(k$terms) == 1) {
      weight <- c(weight, k$weights)
      k <- k$terms[[1]]
    }
    factors <- c(factors, if (is_product(k)) k$terms else list(k))
  }
  product <- if (length(factors) == 1) factors[[1]] else new_kernel("product", terms = factors)
  if (is.null(weight)) {
    return(product)
  }
  weight <- check_number(prod(weight), "weight", 0, open = TRUE)
  new_kernel("sum", terms = list(product), weights = weight)
}

is_sum <- function(kernel) kernel$family == "sum"

is_product <- function(kernel) kernel$family == "product"

is_composite <- function(kernel) is_sum(kernel) || is_product(kernel)

# The weights of a sum for evaluation: unspecified weights are 1.
get_sum_weights <- function(kernel) replace(kernel$weights, is.na(kernel$weights), 1)

# Post-order reduction of the kernel tree. `visit_leaf` maps a leaf to a result, `combine_sum` takes
# the terms' results and weights, and `combine_product` takes two results at a time.
reduce_kernel <- function(kernel, visit_leaf, combine_sum, combine_product) {
  if (!is_composite(kernel)) {
    return(visit_leaf(kernel))
  }
  term_results <- lapply(kernel$terms, reduce_kernel, visit_leaf, combine_sum, combine_product)
  if (is_sum(kernel)) {
    combine_sum(term_results, get_sum_weights(kernel))
  } else {
    Reduce(combine_product, term_results)
  }
}

map_leaves <- function(kernel, fun) {
  if (!is_composite(kernel)) {
    return(fun(kernel))
  }
  kernel$terms <- lapply(kernel$terms, map_leaves, fun)
  kernel
}

get_kernel_leaves <- function(kernel) {
  if (is_composite(kernel)) do.call(c, lapply(kernel$terms, get_kernel_leaves)) else list(kernel)
}

compute_kernel_depth <- function(kernel) {
  if (is_composite(kernel)) 1 + max(vapply(kernel$terms, compute_kernel_depth, 0)) else 0
}
