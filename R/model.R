# A `model` is the input of src/call/gp_model.c. It has four parts:
#   sites       x, orders, group, y, the trend's basis and its least_squares coefficients, the
#               relative_noise, and the within-site statistics of replicates; see random-model.R
#   kernel      the program of kernel-program.R
#   likelihood  the criterion, the variance, whether that is profiled, and each group's noise_ratio:
#               a site's noise is variance * noise_ratio * relative_noise
#   solver      its name and settings
#
# A `setup` has the user's `data` and `spec`, the `model` with its parameters unset, and the
# `coding` that maps the data to the model:
#   scale        the power of two that y is divided by
#   mean_weight  the weight of a row whose relative noise is 1, if the noise is estimated
#   transform    the matrix that multiplies the trend's basis
#   site         the site index of each row
#   groups       the derivative orders that have separate noise variances

build_gp_setup <- function(data, spec) {
  with_random_effects(select_inference(data)$build_setup(data, spec))
}

build_gaussian_setup <- function(data, spec, has_unit = TRUE) {
  kernel <- set_default_domains(spec$kernel, data$x, data$inputs)
  program <- compile_kernel_program(kernel, data$inputs)
  check_differentiable(program, data$inputs, data$orders, data$orders, "`deriv` asks")
  check_in_domain(program, data$x, data$arg)
  if (!is.null(data$orders) && !is.null(data$inputs$sphere)) {
    abort("`deriv` must be 0 when the inputs include `lonlat()`.")
  }

  mean_weight <- compute_mean_weight(data$weights)
  row_noise <- if (spec$estimate_noise) mean_weight else data$noise_var
  row_noise <- row_noise / (data$weights %||% 1)
  noise <- classify_noise(spec, row_noise)
  merged <- merge_sites(data, rep_len(row_noise, length(data$y)))
  ranges <- compute_kernel_point_ranges(data$inputs, merged$x)
  if (!all(is.finite(ranges))) {
    abort("The range of an input is too large for a double.")
  }
  trend <- build_site_trend(data, merged)
  trend_fit <- fit_least_squares_trend(trend$basis, merged, ranges, spec$estimate_noise)
  scale <- if (has_unit) 2^round(log2(trend_fit$residual_scale)) else 1
  least_squares <- trend_fit$least_squares
  sites <- build_scaled_sites(merged, trend$basis, least_squares, scale, spec$estimate_noise)
  if (!is.null(data$formula_terms) && length(sites$y) < length(data$y)) {
    sites$row_counts <- as.double(tabulate(merged$site, length(sites$y)))
  }
  if (!is.null(data$noise_cov)) {
    rows <- merged$first_row
    sites$noise_cov <- mean_weight * data$noise_cov[rows, rows, drop = FALSE]
  }
  likelihood <- new_likelihood(spec, noise, scale, length(sites$within_count))
  likelihood$criterion <- likelihood$criterion %||% select_gaussian_criterion(data, sites)
  list(
    data = data,
    spec = spec,
    kernel = kernel,
    model = list(sites = sites, kernel = program, likelihood = likelihood),
    coding = list(
      scale = scale,
      mean_weight = mean_weight,
      transform = trend$transform,
      site = merged$site,
      groups = merged$groups
    ),
    sorted = merged$sorted,
    noise = noise,
    priors = spec$priors %||% get_response_family(data)$priors,
    is_choosing = FALSE,
    ranges = ranges,
    residual_scale = trend_fit$residual_scale / scale,
    no_residual = trend_fit$no_residual && likelihood$profiled
  )
}

# The setup with a candidate kernel of choice-candidates.R. Candidates have no `domain` to resolve.
with_kernel <- function(setup, kernel) {
  setup$spec$kernel <- setup$kernel <- kernel
  setup$model$kernel <- compile_kernel_program(kernel, setup$data$inputs)
  setup
}

# Excludes zero and infinite weights.
compute_mean_weight <- function(weights) {
  weights <- weights[weights > 0 & weights < Inf]
  if (length(weights)) mean(weights) else 1
}

build_site_trend <- function(data, sites) {
  # `sites$x` has the kernel's coordinates, but the trend needs the original inputs.
  if (ncol(sites$x) != ncol(data$x)) {
    sites$x <- data$x[sites$first_row, , drop = FALSE]
  }
  basis <- compute_trend_basis(data, sites)$basis
  check_finite_trend(basis, data$rows[sites$first_row])
  transform <- compute_trend_transform(basis, has_intercept(data$trend))
  if (!is.null(data$basis %||% data$inputs$output) || ncol(transform) < ncol(basis)) {
    basis <- basis %*% transform
  }
  list(basis = basis, transform = transform)
}

# Estimated noise is relative, and its ratio absorbs `scale`; known noise is in the units of y^2.
build_scaled_sites <- function(merged, basis, least_squares, scale, estimate_noise) {
  noise_fields <- c("relative_noise", "within_count", "within_squares", "log_noise")
  sites <- merged[c("x", "orders", "group", noise_fields)]
  sites$levels <- merged$levels
  sites$design <- merged$design
  if (estimate_noise) {
    sites$within_squares <- sites$within_squares / scale / scale
  } else {
    sites$relative_noise <- sites$relative_noise / scale / scale
    sites$log_noise <- sites$log_noise - 2 * log(scale) * sum(sites$within_count)
  }
  c(sites, list(y = merged$y / scale, basis = basis, least_squares = least_squares / scale))
}

# On the scale of -2 log L, and comparable between models of the same rows.
get_model_criterion <- function(posterior) posterior$solution$criterion + posterior$sites$log_noise

count_sites <- function(model) length(model$sites$y)

# y minus the least-squares trend, at the sites `site_index`.
compute_detrended_response <- function(sites, site_index = TRUE) {
  sites$y[site_index] - drop(sites$basis[site_index, , drop = FALSE] %*% sites$least_squares)
}

# The mean of the kernel's diagonal in each noise group, from at most 32 of its sites.
compute_prior_variances <- function(program, sites) {
  if (is.null(sites$orders) && length(program$nodes) == 1) {
    if (is.null(families[[program$nodes[[1]]$op]]$no_spectrum)) {
      return(1)
    }
  }
  all_sites <- seq_along(sites$y)
  groups <- if (is.null(sites$group)) list(all_sites) else unname(split(all_sites, sites$group))
  compute_mean_diagonal <- function(site_index) {
    site_index <- site_index[select_evenly_spaced_indices(length(site_index), 32)]
    points <- lapply(list(x = sites$x, orders = sites$orders), slice_rows, site_index)
    mean(.Call(C_kernel_diagonal, c(list(kernel = program), points)))
  }
  vapply(groups, compute_mean_diagonal, 0)
}
