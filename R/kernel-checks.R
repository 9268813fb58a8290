# Object construction and argument validation shared by the kernel constructors.

new_kernel <- function(.family, ...) {
  kernel <- list(family = .family, ...)
  class(kernel) <- "rkhs_kernel"
  kernel
}

new_stationary_kernel <- function(.family, .scales, .isotropic, .dims, ...) {
  isotropic <- check_flag(.isotropic, "isotropic")
  kernel <- new_kernel(.family, ..., isotropic = isotropic, dims = check_dims(.dims))
  for (name in names(.scales)) {
    kernel[name] <- list(check_scales(.scales[[name]], name, isotropic))
  }
  kernel
}

# Sets the field `rotate`, which is absent if `rotate` is FALSE.
set_kernel_rotation <- function(kernel, rotate) {
  if (isFALSE(rotate)) {
    return(kernel)
  }
  if (kernel$isotropic || isTRUE(kernel$product)) {
    abort("`rotate` needs a kernel that is neither `isotropic` nor a `product`.")
  }
  replace(kernel, "rotate", list(if (isTRUE(rotate)) TRUE else check_number(rotate, "rotate")))
}

is_unset <- function(x) is.null(x) || identical(x, NA) || identical(x, NA_real_)

check_scales <- function(x, arg, isotropic) {
  if (is_unset(x)) {
    return(NULL)
  }
  values <- check_numbers(x, arg, lower = 0, open = TRUE, allow_na = TRUE)
  # Reject NaN: it indicates a failed computation, and only NA requests an estimate.
  check_numbers(replace(values, is.na(values) & !is.nan(values), 1), arg, lower = 1e-305)
  if (length(x) == 0) {
    abort("`{arg}` is empty; use NULL to estimate it.")
  }
  if (isotropic && length(x) > 1) {
    abort("`{arg}` must be one number if `isotropic = TRUE`, not {length(x)} numbers.")
  }
  setNames(values, names(x))
}

check_dims <- function(dims) {
  if (is.null(dims)) {
    return(NULL)
  }
  if (!is.character(dims)) {
    dims <- check_numbers(dims, "dims", 1, 1e6, whole = TRUE)
  }
  if (length(dims) == 0 || anyNA(dims) || anyDuplicated(dims)) {
    abort("`dims` must list one or more inputs, without duplicates or NA.")
  }
  dims
}

# Returns a matrix with one row (lower, upper) per input.
check_domain <- function(domain) {
  if (inherits(domain, c("Date", "POSIXt"))) {
    domain <- as.double(domain)
  }
  domain <- check_number_pairs(domain, "domain")
  if (any(domain[, 1] >= domain[, 2])) {
    abort("Each lower bound in `domain` must be less than its upper bound.")
  }
  domain
}

check_number_pairs <- function(x, arg) {
  values <- check_numbers(x, arg)
  if (length(values) == 0 || (if (is.matrix(x)) ncol(x) else length(x)) != 2) {
    abort("`{arg}` must be two numbers, or a matrix with one such row per input.")
  }
  matrix(values, ncol = 2)
}

check_kernel <- function(kernel, arg = "kernel") {
  if (!is_kernel(kernel)) {
    abort("`{arg}` must be a kernel such as `kernel_matern()`, not {describe_value(kernel)}.")
  }
  kernel
}

is_kernel <- function(x) inherits(x, "rkhs_kernel") && is.list(x) && is.character(x$family)
