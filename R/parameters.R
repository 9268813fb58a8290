# The parameter table. Its rows come in the blocks of build_parameter_blocks(). The optimiser works
# on the vector theta, whose entries are log(value / natural unit); src/gp/parameters.h maps it to
# the rows. The table has
#   map     the input of that header
#   block   for each row, the name of its block
#   free    for the kernel's rows, their indices among all kernel parameters
# and for each entry of theta its
#   row, kind, owner   the owner is the index of a leaf or a sum of the kernel, or 0
#   lower, upper, saturation_exponent, centre
#   inputs, periodic   the number of inputs of its leaf, and whether it is a period
# It also has `parts`, the number of leaves, sums and periods that need starting values, and the
# `prior` of src/gp/prior.h, which is NULL for methods without one. The table of a model with a
# dispersion predictor joins the two `tables` of its predictors.

new_parameter_rows <- function(
  kind,
  unit,
  lower,
  upper,
  centre,
  owner = 0,
  inputs = 0,
  sign = 1,
  share = 0
) {
  rows <- list(
    kind = kind,
    unit = unit,
    lower = lower,
    upper = upper,
    centre = centre,
    owner = owner,
    inputs = inputs,
    sign = sign,
    share = share,
    floor = get_kind_property(kind, "floor")
  )
  lapply(rows, rep_len, length(kind))
}

# The order of the parameters. After the kernel, each block is named by its field of the model's
# `likelihood`.
build_parameter_blocks <- function(setup, model, noise, free) {
  program <- model$kernel
  kernel <- build_kernel_parameter_rows(setup, program$parameters, free)
  unit_values <- ifelse(is_signed(kernel$kind), 0, kernel$unit + kernel$floor)
  program <- set_program_values(program, replace(program$parameters$value, free, unit_values))
  diagonal <- compute_prior_variances(program, model$sites)
  scales <- build_scale_parameter_rows(setup, model, noise, replace(diagonal, !(diagonal > 0), 1))
  list(
    kernel = kernel,
    noise_ratio = scales$noise_ratio,
    effects = if (has_groupings(model)) build_effect_parameter_rows(setup, scales$variance$unit),
    dispersion = if (length(setup$family_parameters$kind)) build_family_parameter_rows(setup),
    variance = scales$variance
  )
}

build_parameter_table <- function(setup, model = setup$model, noise = setup$noise) {
  sources <- model$kernel$source[model$kernel$free == 1]
  free <- unique(sources)
  blocks <- Filter(length, build_parameter_blocks(setup, model, noise, free))
  rows <- do.call(Map, c(list(c), unname(blocks)))
  block <- rep(names(blocks), lengths(lapply(blocks, `[[`, "kind")))
  # The slots of src/gp/parameters.h end with the family's parameters.
  slots <- c(
    match(sources, free),
    which(!block %in% c("kernel", "dispersion")),
    which(block == "dispersion")
  )
  estimated_rows <- which(rows$lower < rows$upper)
  entry <- match(seq_along(block), estimated_rows, 0L)
  # Known noise is not a parameter: its ratio is inversely proportional to the variance.
  entry[rows$sign < 0] <- entry[block == "variance"]
  table <- lapply(
    rows[c("kind", "owner", "lower", "upper", "centre", "inputs")],
    `[`,
    estimated_rows
  )
  table <- c(
    table,
    list(
      row = estimated_rows,
      block = block,
      free = free,
      saturation_exponent = get_kind_property(table$kind, "saturation_exponent"),
      periodic = is_period(table$kind),
      map = list(
        unit = rows$unit,
        floor = rows$floor,
        entry = pmax(entry - 1L, 0L),
        sign = as.integer(rows$sign * (entry > 0)),
        share = as.integer(rows$share),
        is_signed = is_signed(rows$kind),
        slots = repeat_location_slots(slots, block, model$likelihood$location_count %||% 1) - 1L
      )
    )
  )
  table$parts <- max(1, sum(unique(table$owner) > 0) + sum(table$periodic))
  table$prior <- build_weak_prior(table, noise == "known" && length(estimated_rows) > 1)
  if (is.null(setup$dispersion_setup)) {
    table
  } else {
    join_parameter_tables(table, build_parameter_table(setup$dispersion_setup))
  }
}

# The location predictors share their parameters.
repeat_location_slots <- function(slots, block, location_count) {
  is_family <- block[slots] == "dispersion"
  c(rep(slots[!is_family], location_count), slots[is_family])
}

# The kinds of the dispersion predictor get a prefix, since the diagnostics concern the location.
join_parameter_tables <- function(location, dispersion) {
  tables <- list(location, dispersion)
  dispersion$kind <- paste0("noise:", dispersion$kind, recycle0 = TRUE)
  map <- dispersion$map
  map$entry <- (map$entry + length(location$lower)) * (map$sign != 0)
  map$slots <- map$slots[dispersion$block[map$slots + 1] != "dispersion"] + length(location$block)
  is_family <- location$block[location$map$slots + 1] == "dispersion"
  slots <- append(location$map$slots, map$slots, sum(!is_family))
  pool <- dispersion$prior$pool
  dispersion$prior$pool <- pool + (pool >= 0) * length(location$prior$centre)
  fields <- c(
    "kind",
    "owner",
    "lower",
    "upper",
    "centre",
    "inputs",
    "saturation_exponent",
    "periodic"
  )
  table <- replace(location, fields, Map(c, location[fields], dispersion[fields]))
  table$map <- replace(Map(c, location$map, map), "slots", list(slots))
  c(replace(table, "prior", list(Map(c, location$prior, dispersion$prior))), list(tables = tables))
}

build_kernel_parameter_rows <- function(setup, parameters, free) {
  kind <- parameters$kind[free]
  parameters$owner <- merge_separable_owners(setup$kernel, parameters)
  owner <- parameters$owner[free]
  is_normalized <- parameters$shared[free]
  count_varying_inputs <- function(owner) {
    sum(setup$ranges[get_owner_columns(parameters, owner)] > 0)
  }
  input_counts <- vapply(unique(owner), count_varying_inputs, 0)[match(owner, unique(owner))]
  compute_bounds <- function(k) parameter_kinds[[kind[k]]]$bounds(setup, free[k], input_counts[k])
  bounds <- vapply(seq_along(free), compute_bounds, numeric(4))
  # Of weights that sum to 1, the first is the reference and is fixed.
  bounds[2:3, is_normalized & !duplicated(owner)] <- 1
  logs <- log(bounds[-1, , drop = FALSE])
  new_parameter_rows(
    kind,
    bounds[1, ],
    logs[1, ],
    logs[2, ],
    logs[3, ],
    owner,
    input_counts,
    share = owner * is_normalized
  )
}

# A product of kernels on disjoint inputs is treated as one leaf with one set of length-scales.
merge_separable_owners <- function(kernel, parameters) {
  owners <- list_kernel_nodes(kernel)
  owner <- parameters$owner
  for (i in which(vapply(owners, \(owner) is_product(owner$kernel), NA))) {
    factors <- owners[[i]]$kernel$terms
    scale_indices <- which(
      parameters$kind == "scale" & parameters$owner %in% (i + seq_along(factors))
    )
    are_leaves <- !any(vapply(factors, is_composite, NA))
    if (are_leaves && !anyDuplicated(unlist(parameters$columns[scale_indices]))) {
      owner[scale_indices] <- parameters$owner[scale_indices[1]]
    }
  }
  owner
}

get_owner_columns <- function(parameters, owner) {
  unique(unlist(parameters$columns[parameters$owner == owner]))
}

# For a setup or a predictor: whether `variance` is a parameter of the process.
has_process_variance <- function(x) has_process(x$data) && !isTRUE(x$kernel$has_term_variances)

# `kernel_diagonal` is the kernel's mean diagonal in each group. The unit of an estimated noise
# ratio is the ratio at which the noise sd equals `setup$residual_scale`.
build_scale_parameter_rows <- function(setup, model, noise, kernel_diagonal) {
  group_count <- length(kernel_diagonal)
  is_variance_given <- !is.null(setup$spec$variance)
  variance <- if (is_variance_given) {
    model$likelihood$variance
  } else {
    setup$residual_scale^2 / kernel_diagonal[1]
  }
  # With no process, or if each term has its own, the variance is the noise variance if that is
  # estimated, and otherwise only a scale.
  has_kernel <- has_process_variance(setup)
  is_variance_free <- !is_variance_given &&
    !model$likelihood$profiled &&
    (has_kernel || noise == "estimated")
  is_ratio_estimated <- noise == "estimated" && has_kernel
  unit <- (if (noise == "estimated") {
    kernel_diagonal / kernel_diagonal[1] * setup$residual_scale^2
  } else {
    rep(1, group_count)
  }) /
    variance
  # Noise far below the jitter is indistinguishable from zero. The prior variance of a derivative
  # depends on the length-scale, so its bound is lower.
  min_log_ratio <- pmin(
    log(max(model$solver$jitter / 10, get_solver(model)$min_noise_ratio) * kernel_diagonal / unit) -
      c(0, rep(20, group_count - 1)),
    -10
  )
  bounds <- setup$priors$bounds * c(is_variance_free, is_variance_free, 1)
  noise_bounds <- if (is_ratio_estimated) list(min_log_ratio, 20) else list(0, 0)
  sign <- if (noise == "estimated") 1 else -1
  list(
    noise_ratio = new_parameter_rows(
      rep("noise", group_count),
      unit,
      noise_bounds[[1]],
      noise_bounds[[2]],
      -3,
      sign = sign
    ),
    variance = new_parameter_rows(setup$priors$variance, variance, bounds[1], bounds[2], bounds[3])
  )
}

# Entries of the same kind and owner share a hierarchical prior (a pool); signed parameters and
# the variances of terms each have their own. The variance has a flat prior, and so its
# maximum-likelihood value, if it could be profiled or is the only free parameter.
build_weak_prior <- function(table, variance_is_free) {
  key <- paste(
    table$kind,
    table$owner,
    ifelse(
      is_signed(table$kind) | table$kind %in% c("effect", "term_variance"),
      seq_along(table$kind),
      0
    )
  )
  is_flat <- table$kind == "angle" | (table$kind == "variance" & !variance_is_free)
  pool_starts <- which(!duplicated(key) & !is_flat)
  prior_parameters <- vapply(parameter_kinds[table$kind[pool_starts]], `[[`, numeric(3), "prior")
  list(
    pool = match(key, key[pool_starts], 0L) - 1L,
    centre = table$centre[pool_starts],
    sd = prior_parameters[1, ],
    lower_tail_slope = prior_parameters[2, ],
    upper_tail_slope = prior_parameters[3, ]
  )
}

drop_prior <- function(table) replace(table, "prior", list(NULL))

# The rows' `values` at theta, and the `jacobian` of their logarithms.
decode_theta <- function(table, theta) .Call(C_gp_parameters, list(table = table, theta = theta))

# The inverse of decode_theta(), from the kernel's parameter `values` and `likelihood`. NA is
# preserved.
encode_theta <- function(table, values, likelihood) {
  map <- table$map
  blocks <- setdiff(table$block, "kernel")
  values <- c(values[table$free], unlist(likelihood[blocks], use.names = FALSE))
  transformed <- (values - map$floor) / map$unit
  transformed[!map$is_signed] <- log(transformed[!map$is_signed])
  transformed <- transformed - ifelse(map$share > 0, transformed[match(map$share, map$share)], 0)
  clamp_to_bounds(table, transformed[table$row])
}

clamp_to_bounds <- function(table, theta) {
  theta[] <- pmin.int(pmax.int(theta, table$lower), table$upper)
  theta
}

# Theta at the estimates of the `predictors`, whose units may differ from those of `setup`.
# `family_parameters` are in the user's units.
encode_estimates <- function(table, setup, predictors, family_parameters) {
  setups <- list(setup, setup$dispersion_setup)
  tables <- table$tables %||% list(table)
  thetas <- lapply(seq_along(tables), function(k) {
    predictor <- predictors[[k]]
    coding <- setups[[k]]$coding
    powers <- get_response_family(setups[[k]]$data)$powers
    noise_ratio <- if (setups[[k]]$noise == "estimated") {
      predictor$noise_var / predictor$variance / coding$mean_weight
    } else {
      1
    }
    likelihood <- list(
      noise_ratio = rep_len(noise_ratio, sum(tables[[k]]$block == "noise_ratio")),
      effects = predictor$posterior$likelihood$effects,
      dispersion = if (k == 1) family_parameters / coding$scale^powers else 1,
      variance = predictor$variance / coding$scale^2
    )
    encode_theta(tables[[k]], predictor$estimate$values, likelihood)
  })
  as.double(unlist(thetas))
}

# The `model` at theta, the `values` of all its kernel's parameters, and the `dispersion_values` of
# those of any dispersion predictor.
set_model_theta <- function(model, table, theta) {
  if (!is.null(table$tables)) {
    is_location <- seq_along(theta) <= length(table$tables[[1]]$lower)
    dispersion <- set_model_theta(model$dispersion, table$tables[[2]], theta[!is_location])
    model$dispersion <- dispersion$model
    location <- set_model_theta(model, table$tables[[1]], theta[is_location])
    return(c(location, list(dispersion_values = dispersion$values)))
  }
  row_values <- decode_theta(table, theta)$values
  parameters <- model$kernel$parameters
  values <- replace(parameters$value, table$free, row_values[table$block == "kernel"])
  is_free_angle <- parameters$kind == "angle" & is.na(parameters$value)
  values[is_free_angle] <- values[is_free_angle] %% 180
  model$kernel <- set_program_values(model$kernel, values)
  for (name in setdiff(table$block, "kernel")) {
    model$likelihood[[name]] <- row_values[table$block == name]
  }
  list(model = model, values = values)
}
