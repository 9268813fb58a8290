# Random effects in a model; see src/solver/solver.h. Its sites have `levels` and a `design`, and
# its likelihood has
#   widths    per grouping, the number of effects per level
#   counts    per grouping, the number of levels
#   effects   the covariance parameters (LDL' factors), relative to the variance
#   crossed   the number of effects that the sparse solvers store in a dense matrix

has_groupings <- function(model) !is.null(model$likelihood$widths)

with_random_effects <- function(setup) {
  data <- setup$data
  if (is.null(data$groupings)) {
    return(setup)
  }
  check_random_spec(setup)
  widths <- count_grouping_columns(data$groupings)
  counts <- lengths(lapply(data$groupings, `[[`, "labels"))
  levels <- setup$model$sites$levels
  largest <- which.max(widths * counts)
  is_nested <- \(k) all(levels[, k] == levels[match(levels[, largest], levels[, largest]), k])
  setup$model$likelihood[c("widths", "counts", "effects", "crossed")] <- list(
    widths,
    counts,
    setup$spec$effects %||% as.double(get_effect_kinds(widths) == "effect"),
    sum((widths * counts)[!vapply(seq_along(widths), is_nested, NA)])
  )
  setup
}

check_random_spec <- function(setup) {
  is_unsupported <- c(
    "`deriv`" = !is.null(setup$data$orders),
    "`solver = \"precise\"`" = is_precise_solver_requested(setup$spec),
    "Rows with zero noise variance" = min(setup$model$sites$relative_noise) == 0
  )
  if (any(is_unsupported)) {
    abort("{names(which(is_unsupported))[1]} cannot be used when `formula` has random effects.")
  }
}

# With no inputs there is no process. The solver ignores the kernel, and the variance is only a
# scale.
drop_kernel_from_spec <- function(spec) {
  if (!is.null(spec$kernel %||% spec$variance) && !isTRUE(spec$has_no_process)) {
    abort("`formula` has random effects and no inputs, so `kernel` and `variance` must be NULL.")
  }
  spec[c("kernel", "chooses_kernel", "has_no_process")] <- list(kernel_constant(), FALSE, TRUE)
  spec
}

get_effect_kinds <- function(widths) {
  as.character(unlist(lapply(widths, \(width) {
    rep(c("effect", "ldl_offdiagonal"), c(width, choose(width, 2)))
  })))
}

count_random_effects <- function(model) {
  sum(model$likelihood$widths * pmin(model$likelihood$counts, count_sites(model)))
}

# The random-effect rows of build_parameter_table(). The unit of a variance ratio is the ratio at
# which the effect's variance equals that of the data.
build_effect_parameter_rows <- function(setup, variance) {
  unit <- if (has_process(setup$data)) setup$residual_scale^2 / variance else 1
  kind <- get_effect_kinds(setup$model$likelihood$widths)
  is_variance <- kind == "effect"
  bound <- ifelse(is_variance, 25, 100)
  centre <- is_variance * if (has_process(setup$data)) -2 else -0.5
  new_parameter_rows(kind, ifelse(is_variance, unit, 1), -bound, bound, centre)
}

# For each grouping, the Cholesky factor L sqrt(D) of its effects' covariance divided by the
# variance.
compute_effect_cholesky_factors <- function(widths, effects) {
  grouping_parameters <- split(effects, rep(seq_along(widths), widths + choose(widths, 2)))
  Map(widths, grouping_parameters, f = function(width, values) {
    unit_lower <- replace(diag(width), lower.tri(diag(width)), values[-seq_len(width)])
    unit_lower %*% diag(sqrt(values[seq_len(width)]), width)
  })
}

# The covariances of the effects, for the untransformed columns and on the linear predictor's scale.
compute_effect_covariances <- function(groupings, effects, variance) {
  roots <- compute_effect_cholesky_factors(count_grouping_columns(groupings), effects)
  Map(groupings, roots, f = function(grouping, root) {
    `dimnames<-`(variance * tcrossprod(grouping$transform %*% root), rep(list(grouping$columns), 2))
  })
}

# The field `random` of a fit. Groupings with the same name, as from `||`, are blocks of one matrix.
build_named_covariances <- function(data, effects, variance) {
  names <- get_grouping_names(data)
  covariances <- compute_effect_covariances(data$groupings, effects, variance)
  blocks <- split(covariances, factor(names, unique(names)))
  lapply(blocks, \(grouping_blocks) {
    build_block_diagonal(grouping_blocks, make.unique(unlist(lapply(grouping_blocks, rownames))))
  })
}

build_block_diagonal <- function(blocks, names = NULL) {
  index_blocks <- \(count) rep(seq_along(blocks), vapply(blocks, count, 0L))
  is_in_block <- outer(index_blocks(nrow), index_blocks(ncol), "==")
  zeros <- array(0, dim(is_in_block), if (!is.null(names)) list(names, names))
  replace(zeros, is_in_block, unlist(blocks))
}

# The values that coef() reports, one per element of `effects`: each grouping's variances, then its
# correlations.
compute_random_effect_parameters <- function(
  predictor,
  effects = predictor$posterior$likelihood$effects
) {
  groupings <- predictor$data$groupings
  if (is.null(groupings)) {
    return(NULL)
  }
  covariances <- compute_effect_covariances(groupings, effects, predictor$variance)
  values <- lapply(covariances, function(covariance) {
    sd <- sqrt(diag(covariance))
    c(sd^2, (covariance / pmax(tcrossprod(sd), 1e-300))[lower.tri(covariance)])
  })
  setNames(unlist(values), make_random_effect_names(groupings))
}

make_random_effect_names <- function(groupings) {
  make.unique(as.character(unlist(lapply(groupings, function(grouping) {
    pairs <- outer(grouping$columns, grouping$columns, \(row, column) paste0(column, ", ", row))
    prefixes <- ifelse(get_effect_kinds(length(grouping$columns)) == "effect", "var", "cor")
    sprintf("%s[%s: %s]", prefixes, grouping$name, c(grouping$columns, pairs[lower.tri(pairs)]))
  }))))
}

# The Jacobian of compute_random_effect_parameters() with respect to `effects`, by central
# differences, with variances on the log scale in both.
compute_random_effect_jacobian <- function(predictor) {
  effects <- predictor$posterior$likelihood$effects
  is_variance <- get_effect_kinds(predictor$posterior$likelihood$widths) == "effect"
  evaluate_perturbed <- function(k, step) {
    effects[k] <- if (is_variance[k]) effects[k] * exp(step) else effects[k] + step
    values <- compute_random_effect_parameters(predictor, effects)
    replace(values, is_variance, log(values[is_variance]))
  }
  differentiate <- \(k) (evaluate_perturbed(k, 1e-5) - evaluate_perturbed(k, -1e-5)) / 2e-5
  matrix(vapply(seq_along(effects), differentiate, effects), length(effects))
}

# The covariance of the random effects between the sites `site_index`, divided by the variance.
compute_random_effect_site_covariance <- function(posterior, site_index) {
  widths <- posterior$likelihood$widths
  grouping_index <- rep(seq_along(widths), widths)
  cholesky_factors <- if (length(widths)) {
    compute_effect_cholesky_factors(widths, posterior$likelihood$effects)
  }
  covariances <- lapply(seq_along(widths), function(k) {
    levels <- posterior$sites$levels[site_index, k]
    design <- posterior$sites$design[site_index, grouping_index == k, drop = FALSE]
    outer(levels, levels, "==") * tcrossprod(design %*% cholesky_factors[[k]])
  })
  Reduce(`+`, covariances, 0)
}
