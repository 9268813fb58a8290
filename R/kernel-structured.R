#' Linear, Brownian and factor kernels
#'
#' Non-stationary kernels: the linear (dot-product) kernel, the covariances of Brownian motion and
#' integrated Brownian motion, and the coregionalisation kernel for a factor. With \eqn{s} and
#' \eqn{t} the values of an input at two points, shifted and scaled by `anchor`:
#'
#' | constructor | value | use |
#' | --- | --- | --- |
#' | `kernel_linear()` | \eqn{s t}, summed over the inputs | varying coefficients, in a product |
#' | `kernel_brownian(1)` | \eqn{\min(s, t)} | a random-walk level |
#' | `kernel_brownian(2)` | \eqn{s^2 (3t - s)/6} for \eqn{s \le t} | a random-walk slope |
#' | `kernel_factor()` | a covariance between levels | correlated groups or outputs |
#'
#' [gp_fit()] standardises the inputs of a linear kernel. For a Brownian kernel it sets the scale to
#' the range of the data, and the origin to one range below their minimum; prediction before the
#' origin is not possible. In several inputs a Brownian kernel is a tensor product, and in one input
#' it supports the state-space solver.
#'
#' `kernel_matern(dims = "t") * kernel_factor("g", rank = 0)` gives each group an independent curve.
#' A new level is uncorrelated with the training levels, and its variance is the mean of theirs.
#'
#' @param dims Names or indices of the inputs that the kernel uses; `NULL` for all. For
#'   `kernel_factor()`, one factor; `NULL` if there is only one.
#' @param anchor The origin and the scale: two numbers, or a matrix with one such row per input.
#'   With `NULL`, [gp_fit()] computes them from the data, and [kernel_matrix()] uses 0 and 1.
#' @param order 1 for Brownian motion, or 2 for integrated Brownian motion.
#' @param rank Integer, the number of latent factors in a low-rank plus diagonal covariance between
#'   levels; with 0 the levels are independent with equal variances. `NULL` gives an unstructured
#'   covariance for up to 8 levels, and rank 2 for more.
#' @param covariance A positive definite matrix, whose names are matched to the levels. With `NULL`
#'   it is estimated, and stored in the fit's `kernel`.
#' @inherit kernels return
#' @references Rasmussen, C. E. and Williams, C. K. I. (2006). *Gaussian Processes for Machine
#'   Learning*. MIT Press.
#'
#' Álvarez, M. A., Rosasco, L. and Lawrence, N. D. (2012). Kernels for vector-valued functions: a
#' review. *Foundations and Trends in Machine Learning*, 4(3), 195-266. \doi{10.1561/2200000036}
#' @seealso [kernels], [gp_structure]
#' @examples
#' kernel_matrix(kernel_brownian(), 1:3)
#' # A slope in weight that varies with horsepower
#' slope <- kernel_linear("wt") * kernel_matern(dims = "hp")
#' gp_fit(mpg ~ wt + hp, mtcars, kernel_matern(dims = "hp") + slope)
#' @name kernel_structured
NULL

#' @rdname kernel_structured
#' @export
kernel_linear <- function(dims = NULL, anchor = NULL) {
  new_kernel("linear", dims = check_dims(dims), anchor = check_anchor(anchor))
}

check_anchor <- function(anchor) {
  if (is.null(anchor)) {
    return(NULL)
  }
  anchor <- check_number_pairs(anchor, "anchor")
  check_numbers(anchor[, 2], "anchor[, 2]", 1e-300)
  anchor
}

families$linear <- new_kernel_family(
  "linear",
  parameters = c(anchor = "domain"),
  join = "sum",
  spectrum = "unknown",
  no_spectrum = "A linear kernel is not stationary, so it has no spectrum.",
  finite_rank = TRUE,
  default_domain = function(x) {
    centre <- mean(x)
    c(centre, if (is_nonconstant(x)) sqrt(mean((x - centre)^2)) else 1)
  }
)

#' @rdname kernel_structured
#' @export
kernel_brownian <- function(order = 1, dims = NULL, anchor = NULL) {
  order <- check_number(order, "order", 1, 2, whole = TRUE)
  new_kernel("brownian", order = order, dims = check_dims(dims), anchor = check_anchor(anchor))
}

families$brownian <- new_kernel_family(
  "brownian",
  parameters = c(anchor = "domain", order = "order"),
  has_shape = TRUE,
  spectrum = "heavy",
  no_spectrum = "A Brownian kernel is not stationary, so it has no spectrum.",
  derivative_error = function(order, x_order, y_order) {
    if (any(pmax(x_order, y_order) >= order)) {
      paste("a Brownian kernel of `order`", order, "has derivatives only below that order")
    }
  },
  # The origin is one range below min(x), so the zero initial value and slope do not constrain the
  # fit.
  default_domain = function(x) {
    range <- if (is_nonconstant(x)) max(x) - min(x) else 1
    c(min(x) - range, range)
  },
  valid_range = \(values) c(values[1], Inf)
)

#' @rdname kernel_structured
#' @export
kernel_factor <- function(dims = NULL, rank = NULL, covariance = NULL) {
  if (length(dims) > 1) {
    abort("`dims` must be one factor, not {length(dims)} inputs.")
  }
  new_kernel(
    "factor",
    dims = check_dims(dims),
    rank = check_optional_number(rank, "rank", 0, 100, whole = TRUE),
    covariance = if (!is.null(covariance)) check_level_covariance(covariance)
  )
}

check_level_covariance <- function(covariance) {
  checked <- check_covariance(covariance, NROW(covariance), "covariance")
  dimnames(checked) <- if (!is.null(rownames(covariance))) rep(list(rownames(covariance)), 2)
  checked
}

families$factor <- new_kernel_family(
  "factor",
  parameters = c(covariance = "levels"),
  has_shape = TRUE,
  spectrum = "unknown",
  no_spectrum = "A kernel on the levels of a factor has no spectrum.",
  columns = \(leaf, inputs) get_factor_column(leaf, inputs),
  compile_leaf = \(table, leaf, is_additive_term) compile_factor_leaf(table, leaf),
  set_estimates = \(leaf, values, inputs) set_factor_covariance(leaf, values, inputs)
)

get_factor_column <- function(leaf, inputs) {
  factor_columns <- which(inputs$categorical == 1)
  column <- if (is.null(leaf$dims)) factor_columns else get_leaf_columns(leaf, inputs)
  if (length(column) != 1 || !column %in% factor_columns) {
    abort("`kernel_factor()` needs one factor among the inputs; choose it with `dims`.")
  }
  column
}

max_factor_parameters <- 500

resolve_factor_rank <- function(leaf, level_count) {
  if (!is.null(leaf$covariance %||% leaf$signs)) {
    return(if (is.null(leaf$covariance)) 1 else level_count)
  }
  rank <- leaf$rank %||% if (level_count > 8) 2 else level_count
  if (rank > 0 && rank >= level_count - 1) level_count else rank
}

# The parameterisation is that of src/kernel/levels.h. The first sd is fixed at 1, since `variance`
# sets the scale. For chained outputs, `leaf$signs` gives the signs of perfect correlations, and
# `leaf$first` the level whose sd is fixed.
compile_factor_leaf <- function(table, leaf) {
  column <- get_factor_column(leaf, table$inputs)
  labels <- levels(table$inputs$types[[column]])
  level_count <- length(labels)
  sd_indices <- seq_len(level_count)
  rank <- resolve_factor_rank(leaf, level_count)
  values <- if (!is.null(leaf$covariance)) {
    encode_level_covariance(align_level_covariance(leaf$covariance, labels))
  } else if (!is.null(leaf$signs)) {
    c(replace(ifelse(leaf$signs == 0, 1e-9, NA), leaf$first, 1), 20 * leaf$signs)
  } else {
    loading_count <- sum(if (rank == level_count) sd_indices - 1 else pmin(sd_indices, rank))
    c(1, rep(if (rank == 0) 1 else NA, level_count - 1), rep(NA, loading_count))
  }
  if (sum(is.na(values)) > max_factor_parameters) {
    abort(
      "`kernel_factor()` would have {format_count(sum(is.na(values)))} parameters; the maximum is ",
      "{max_factor_parameters}. Reduce `rank`."
    )
  }
  append_values <- \(x, kind) add_parameters(table, as.double(x), kind, kind, list(column))
  source <- c(
    append_values(values[sd_indices], "sd"),
    append_values(values[-sd_indices], "loading"),
    append_values(rank, "order")
  )
  node <- list(op = "factor", inputs = column - 1L, scales = length(values), levels = level_count)
  new_program_fragment(node, source)
}

# Reorders `covariance` to match `labels`. Levels that it omits are treated as new levels.
align_level_covariance <- function(covariance, labels) {
  is_named <- !is.null(rownames(covariance))
  row_index <- if (is_named) match(labels, rownames(covariance)) else seq_along(labels)
  is_known <- !is.na(row_index)
  if (!any(is_known) || (!is_named && nrow(covariance) != length(labels))) {
    abort("`covariance` must have a row for each level, or the levels' names.")
  }
  ordered <- diag(mean(diag(covariance)), length(labels))
  ordered[is_known, is_known] <- covariance[row_index[is_known], row_index[is_known]]
  ordered
}

encode_level_covariance <- function(covariance) {
  cholesky <- chol(covariance)
  c(sqrt(diag(covariance)), asinh(t(t(cholesky) / diag(cholesky))[upper.tri(cholesky)]))
}

# Builds `leaf$covariance` from all of the leaf's parameter `values`. Relative jitter of 1e-14 on
# the diagonal keeps the matrix numerically positive definite.
set_factor_covariance <- function(leaf, values, inputs) {
  labels <- levels(inputs$types[[get_factor_column(leaf, inputs)]])
  node <- list(op = "factor", inputs = 0L, scales = length(values) - 1, levels = length(labels))
  free <- integer(length(values))
  program <- list(nodes = list(node), values = values, free = free, categorical = 1L)
  points <- list(x = as.double(seq_along(labels)))
  covariance <- .Call(C_kernel_matrix, list(kernel = program, rows = points, columns = points))
  diag(covariance) <- diag(covariance) * (1 + 1e-14)
  leaf[c("signs", "first")] <- NULL
  replace(leaf, "covariance", list(`dimnames<-`(covariance, list(labels, labels))))
}
