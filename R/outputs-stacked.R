# Outputs with different missing rows, or of a family, as one predictor. It has a row for each
# observed value, and more `inputs`:
#   output   a factor; each level has its own trend and noise variance
#   row      optionally two inputs for noise that the outputs share: the row's index, in which that
#            is white, and an indicator that multiplies it. Both are 0 for a new row.
# Each term of the kernel is multiplied by a covariance between the outputs, as in the linear model
# of coregionalisation. Its likelihood has too many modes for a global search, so each form of the
# kernel starts from the separate fits.

stack_inputs <- function(inputs, outputs, has_row) {
  d <- length(inputs$names)
  types <- inputs$types %||% rep(list(numeric()), d)
  inputs$types <- c(types, list(factor(character(), outputs)), rep(list(numeric()), 2 * has_row))
  inputs$names <- make.unique(c(inputs$names, "output", if (has_row) c("row", "has_row")))
  inputs$categorical <- c(inputs$categorical, 1L, integer(2 * has_row))
  c(inputs, output = d + 1L, if (has_row) list(row = d + 2:3))
}

# The rows for these outputs of the stacked `predictor`. Where the data lack an output at the same
# inputs, the query imputes that missing value, so it takes the noise that its row shares.
build_stacked_rows <- function(predictor, rows, output) {
  data <- predictor$data
  inputs <- data$inputs
  if (is.null(inputs$row)) {
    return(with_output_input(rows, inputs, output))
  }
  make_keys <- \(x) do.call(paste, split_matrix_columns(x))
  row <- data$x[, inputs$row[1]]
  first <- which(!duplicated(row))
  gaps <- expand.grid(index = first, output = seq_len(nlevels(inputs$types[[inputs$output]])))
  gaps <- gaps[!paste(row[gaps$index], gaps$output) %in% paste(row, data$x[, inputs$output]), ]
  gap_keys <- make_keys(cbind(
    data$x[gaps$index, seq_len(inputs$output - 1), drop = FALSE],
    gaps$output
  ))
  index <- match(make_keys(cbind(rows$x, rep_len(output, nrow(rows$x)))), gap_keys)
  with_output_input(rows, inputs, output, ifelse(is.na(index), 0, row[gaps$index[index]]))
}

with_output_input <- function(rows, inputs, output, row = 0) {
  row <- rep_len(row, nrow(rows$x))
  added <- cbind(rep_len(output, nrow(rows$x)), if (!is.null(inputs$row)) cbind(row, row > 0))
  rows$x <- unname(cbind(rows$x, added))
  rows$orders <- if (!is.null(rows$orders)) cbind(rows$orders, array(0L, dim(added)))
  rows
}

stack_outputs <- function(data, loadings, has_row = FALSE) {
  values <- project_outputs(data, loadings)
  index <- which(!is.na(values))
  part <- build_part_data(data, values, index, colSums(loadings$projection^2), data$response)
  part[c("inputs", "row_names")] <- list(
    stack_inputs(data$inputs, colnames(data$outputs), has_row),
    NULL
  )
  with_output_input(part, part$inputs, col(values)[index], row(values)[index])
}

# The best of these forms: one kernel for all outputs; a recursive one; the first with shared noise,
# if the residuals suggest any; and the first with a short-range term, if the kernel is to be
# chosen.
arrange_stacked_outputs <- function(data, spec, call, separate) {
  scales <- compute_output_scales(data, spec)
  description <- describe_stacked_outputs(scales)
  loadings <- new_loadings(data, diag(1 / scales), description, diag(scales), log(scales))
  stacked <- stack_outputs(data, loadings)
  inputs <- stacked$inputs
  estimate_form <- function(form, start, part = stacked) {
    spec[c("kernel", "chooses_kernel")] <- list(form, FALSE)
    spec$control$start <- start
    score_arrangement(list(estimate_model(part, spec, call)), loadings, data)
  }
  fits <- lapply(separate, `[[`, "fit")
  tables <- lapply(fits, predict_leave_one_out, sampled = TRUE)
  relative_errors <- vapply(
    tables,
    \(table) mean(table[, "sd"], na.rm = TRUE) / sd(table[, "observed"]),
    0
  )
  output_order <- order(-vapply(fits, nobs, 0), relative_errors)
  correlation <- estimate_output_correlation(project_outputs(data, loadings))
  leading <- fits[[output_order[1]]]
  form <- coregionalize_kernel(leading$spec$kernel, inputs)
  start <- coregionalize_kernel(leading$kernel, inputs, correlation)
  recursive <- build_recursive_kernels(fits, output_order, correlation, inputs, spec$chooses_kernel)
  candidates <- list(estimate_form(form, start), do.call(estimate_form, recursive))
  if (spec$chooses_kernel && !is_sum(form)) {
    long <- short <- candidates[[1]]$estimates[[1]]$fit$kernel
    short$terms[[1]]$lengthscale <- long$terms[[1]]$lengthscale / 5
    candidates <- c(candidates, list(estimate_form(form + form, 1 * long + 0.3 * short)))
  }
  noise <- if (leading$spec$estimate_noise) start_shared_noise(data, fits, tables, scales)
  if (!is.null(noise)) {
    part <- stack_outputs(data, loadings, has_row = TRUE)
    white <- kernel_matern(
      uncorrelated_levels_lengthscale,
      1 / 2,
      dims = part$inputs$names[part$inputs$row[1]]
    ) *
      kernel_linear(part$inputs$names[part$inputs$row[2]], c(0, 1))
    weight <- noise[1] / leading$variance * scales[output_order[1]]^2
    candidate <- estimate_form(
      form + coregionalize_kernel(white, inputs),
      1 * start + weight * coregionalize_kernel(white, inputs, noise),
      part
    )
    candidate$estimates[[1]]$fit <- with_shared_noise(candidate$estimates[[1]]$fit)
    is_white <- vapply(
      candidates,
      \(other) has_white_term(get_predictor(other$estimates[[1]]$fit)),
      NA
    )
    candidates <- c(candidates[!is_white], list(candidate))
  }
  candidates[[which.min(vapply(candidates, `[[`, 0, "score"))]]
}

# Whether some term correlates most sites with no other site of their output by more than 1/2. The
# data cannot tell such a term from shared noise, and it would pass that noise for signal.
has_white_term <- function(predictor) {
  inputs <- predictor$data$inputs
  output <- predictor$data$x[, inputs$output]
  index <- utils::head(which(output == which.max(tabulate(output))), 1000)
  x <- unique(as_kernel_points(inputs, predictor$data$x[index, , drop = FALSE]))
  any(vapply(get_kernel_terms(predictor), FUN.VALUE = NA, function(term) {
    points <- list(x = x)
    covariance <- .Call(
      C_kernel_matrix,
      list(kernel = compile_kernel_program(term, inputs), rows = points, columns = points)
    )
    variance <- diag(covariance)
    diag(covariance) <- 0
    median(apply(covariance, 1, max) - variance / 2) < 0
  }))
}

describe_stacked_outputs <- function(scales) {
  paste0(
    "fitted jointly",
    if (any(scales != 1)) paste(", in units of", toString(signif(scales, 4)))
  )
}

# A starting covariance of the shared noise, in the stacked units. NULL unless the leave-one-out
# residuals of some pair of outputs are correlated by more than two standard errors.
start_shared_noise <- function(data, fits, tables, scales) {
  residuals <- do.call(
    cbind,
    Map(fits, tables, f = function(fit, table) {
      replace(rep(NA_real_, length(data$y)), fit$data$source_index, table[, "residual"])
    })
  )
  correlation <- estimate_output_correlation(residuals)
  z <- abs(correlation) * sqrt(crossprod(!is.na(residuals)))
  if (any(z[lower.tri(z)] > 2)) {
    correlation * tcrossprod(pmax(vapply(fits, sigma, 0) / scales, 1e-3))
  }
}

# The kernel's last term is noise, and `shared_noise` is its covariance.
with_shared_noise <- function(fit) {
  predictor <- fit$predictors[[1]]
  last <- length(fit$kernel$terms)

  predictor$shared_noise <- unname(
    fit$variance *
      fit$kernel$weights[last] *
      utils::tail(get_kernel_leaves(fit$kernel), 1)[[1]]$covariance
  )
  replace(fit, "predictors", list(list(predictor)))
}

restrict_kernel_to_inputs <- function(kernel, inputs) {
  map_leaves(kernel, function(leaf) {
    takes_all <- is.null(leaf$dims) && is.null(get_kernel_family(leaf)$columns)
    if (takes_all) replace(leaf, "dims", list(inputs$names[seq_len(inputs$output - 1)])) else leaf
  })
}

coregionalize_kernel <- function(kernel, inputs, covariance = NULL) {
  kernel <- restrict_kernel_to_inputs(kernel, inputs)
  between <- kernel_factor(inputs$names[inputs$output], covariance = covariance)
  if (is_sum(kernel)) {
    replace(kernel, "terms", list(lapply(kernel$terms, `*`, between)))
  } else {
    kernel * between
  }
}

# Each output in `output_order` has a process with its own kernel, and multiples of the earlier ones
# (Kennedy and O'Hagan 2000). Their sizes and signs start from the Cholesky factor of `correlation`.
# Fidelities often differ by a linear function, which a stationary kernel cannot learn from a few
# runs, so each output may also get a linear term.
build_recursive_kernels <- function(fits, output_order, correlation, inputs, adds_linear_terms) {
  root <- chol(correlation[output_order, output_order])
  name <- inputs$names[inputs$output]
  terms <- lapply(seq_along(output_order), function(k) {
    fit <- fits[[output_order[k]]]
    loadings <- (root[k, ] / root[k, k])[order(output_order)]
    signs <- ifelse(loadings < 0, -1, 1) * (order(output_order) >= k)
    between <- replace(kernel_factor(name), c("signs", "first"), list(signs, output_order[k]))
    sizes <- kernel_factor(name, covariance = diag(pmax(loadings^2, 0.01)))
    list(
      form = restrict_kernel_to_inputs(fit$spec$kernel, inputs) * between,
      start = root[k, k]^2 * restrict_kernel_to_inputs(fit$kernel, inputs) * sizes
    )
  })
  numeric <- setdiff(which(inputs$categorical == 0), inputs$sphere$columns)
  if (adds_linear_terms && length(numeric)) {
    linear <- kernel_linear(inputs$names[numeric]) * kernel_factor(name, rank = 0)
    terms <- c(terms, list(list(form = linear, start = 0.3 / length(numeric) * linear)))
  }
  lapply(c(form = "form", start = "start"), \(name) Reduce(`+`, lapply(terms, `[[`, name)))
}

# Over the rows that each pair of columns shares, and shrunk so as to be positive definite.
estimate_output_correlation <- function(values) {
  correlation <- unname(suppressWarnings(cor(values, use = "pairwise.complete.obs")))
  correlation[is.na(correlation)] <- 0
  diag(correlation) <- 1
  ridge <- 0.2 - min(0, eigen(correlation, symmetric = TRUE, only.values = TRUE)$values)
  (correlation + diag(ridge, ncol(values))) / (1 + ridge)
}

# Changes the site `weights` so that leave-one-out drops all outputs of a row. For the noise
# covariance N and posterior covariance C of its sites, their block of Q^-1 is N (N - C)^-1 N. With
# negligible noise that difference has no digits, and the outputs are left out one at a time.
leave_out_stacked_rows <- function(predictor, weights) {
  posterior <- predictor$posterior
  sites <- posterior$sites
  column <- get_kernel_point_columns(predictor$data$inputs, predictor$data$inputs$output)
  shared <- (predictor$shared_noise %||% diag(0, max(sites$x[, column]))) / predictor$variance
  keys <- do.call(paste, split_matrix_columns(sites$x[, -column, drop = FALSE]))
  blocks <- unname(split(seq_along(keys), match(keys, keys)))
  is_usable <- \(index) {
    length(index) > 1 &&
      !anyNA(weights$alpha[index]) &&
      min(weights$noise[index] + diag(shared)[sites$x[index, column]]) > 1e-7
  }
  for (chunk in split_into_chunks(Filter(is_usable, blocks), 50)) {
    all_sites <- unlist(chunk)
    rows <- list(
      x = sites$x[all_sites, , drop = FALSE],
      basis = sites$basis[all_sites, , drop = FALSE]
    )
    rows$x[, column + seq_along(predictor$data$inputs$row)] <- 0
    covariance <- predict_rows(posterior, rows, TRUE, TRUE)$covariance /
      posterior$likelihood$variance
    for (index in chunk) {
      noise <- diag(weights$noise[index]) + shared[sites$x[index, column], sites$x[index, column]]
      position <- match(index, all_sites)
      inverse <- noise %*% solve(noise - covariance[position, position], noise, tol = 0)
      weights$diagonal[index] <- 1 / diag(inverse)
      weights$alpha[index] <- inverse %*% weights$alpha[index] / diag(inverse)
    }
  }
  weights
}

# The variance of the shared noise at the stacked `rows`, unless their link already has it.
compute_shared_noise <- function(predictor, rows) {
  inputs <- predictor$data$inputs
  if (is.null(predictor$shared_noise)) {
    0
  } else {
    diag(predictor$shared_noise)[rows$x[, inputs$output]] * (rows$x[, inputs$row[1]] == 0)
  }
}
