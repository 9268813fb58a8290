# Closed-form Sobol variances for a separable kernel (Oakley and O'Hagan 2004). The posterior mean
# is a constant plus the sum of w_i prod_j k_j(x_j, site_ij). Let the factors for input j have mean
# vector m_j and covariance matrix C_j, and let S_j = m_j m_j' + C_j. With elementwise products,
#   first_j = w'(C_j prod_{k != j} m_k m_k') w,   total_j = w'(C_j prod_{k != j} S_k) w,
# and the total variance is the sum over j of w'(C_j prod_{k < j} m_k m_k' prod_{k > j} S_k) w.

is_separable <- function(kernel, inputs) {
  is_separable_leaf <- function(leaf) {
    family <- get_kernel_family(leaf)
    is_product <- family$separable ||
      !family$radial ||
      isTRUE(leaf$product) ||
      length(get_leaf_columns(leaf, inputs)) == 1
    is.null(family$no_spectrum) && is.null(leaf$rotate) && is_product
  }
  is_separable_sum <- \(parts, weights) length(parts) == 1 && parts[[1]]
  is.null(inputs$sphere) && reduce_kernel(kernel, is_separable_leaf, is_separable_sum, `&&`)
}

# The exact values that estimate_pick_freeze_variances() estimates. Returns NULL if the closed form
# does not apply, needs over 250 MB, or rounding error in an index could exceed 1e-4.
compute_separable_sobol_variances <- function(predictor, space) {
  posterior <- get_component_posteriors(predictor)[[1]]
  d <- length(space$lower)
  is_applicable <- space$is_plain &&
    is_separable(predictor$kernel, space$inputs) &&
    is.null(predictor$data$trend$terms %||% predictor$data$orders %||% predictor$spline) &&
    d * count_sites(posterior)^2 < 1e7
  moments <- if (is_applicable) lapply(seq_len(d), compute_kernel_factor_moments, posterior, space)
  if (!is_applicable || any(lengths(moments) == 0)) {
    return(NULL)
  }
  origin <- list(x = space$lower)
  weights <- compute_site_weights(posterior)$alpha *
    predictor$coding$scale *
    .Call(C_kernel_diagonal, c(origin, list(kernel = posterior$kernel)))
  means <- lapply(moments, `[[`, "mean")
  second_moments <- lapply(moments, \(input_moments) {
    input_moments$covariance + tcrossprod(input_moments$mean)
  })
  compute_prefix_products <- \(factors) Reduce(`*`, factors, 1, accumulate = TRUE)
  compute_suffix_products <- \(factors) Reduce(`*`, factors, 1, accumulate = TRUE, right = TRUE)[-1]
  compute_quadratic_form <- \(matrix, w) sum(w * (matrix %*% w))
  terms <- mapply(
    moments,
    compute_prefix_products(means)[-d - 1],
    compute_suffix_products(means),
    compute_prefix_products(second_moments)[-d - 1],
    compute_suffix_products(second_moments),
    FUN = function(input_moments, m_before, m_after, s_before, s_after) {
      suffix_covariance <- input_moments$covariance * s_after
      c(
        compute_quadratic_form(suffix_covariance, weights * m_before),
        compute_quadratic_form(input_moments$covariance, weights * m_before * m_after),
        compute_quadratic_form(suffix_covariance * s_before, weights),
        sum(weights^2 * diag(suffix_covariance * s_before))
      )
    }
  )
  if (10 * .Machine$double.eps * sum(terms[4, ]) < 1e-4 * sum(terms[1, ])) {
    cbind(c(sum(terms[1, ]), terms[2, ], terms[3, ]))
  }
}

# The `mean` and `covariance` of the kernel factors over input `j`, by the midpoint rule on 400
# nodes or by enumeration of a discrete input. Returns NULL if the length scale is too short for
# those nodes.
compute_kernel_factor_moments <- function(j, posterior, space) {
  width <- compute_space_widths(space)[j]
  is_enumerated <- space$is_whole[j] && width < 2000
  nodes <- space$lower[j] + if (is_enumerated) 0:width else width * (1:400 - 0.5) / 400
  build_axis_rows <- function(values) {
    x <- matrix(space$lower, length(values), length(space$lower), byrow = TRUE)
    list(x = replace(x, col(x) == j, values))
  }
  rows <- build_axis_rows(c(posterior$sites$x[, j], nodes[1]))
  columns <- build_axis_rows(nodes)
  values <- .Call(C_kernel_matrix, list(kernel = posterior$kernel, rows = rows, columns = columns))
  last_row <- nrow(values)
  if (is_enumerated || values[last_row, 2] > 0.95 * values[last_row, 1]) {
    factors <- values[-last_row, , drop = FALSE] / values[last_row, 1]
    list(
      mean = rowMeans(factors),
      covariance = tcrossprod(factors - rowMeans(factors)) / length(nodes)
    )
  }
}
