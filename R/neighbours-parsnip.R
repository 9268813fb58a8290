# The parsnip engine "rkhs". It is registered once both packages are loaded.

parsnip_engines <- list(
  list(model = "linear_reg", mode = "regression"),
  list(model = "poisson_reg", mode = "regression", defaults = list(family = "poisson")),
  list(model = "logistic_reg", mode = "classification"),
  list(model = "multinom_reg", mode = "classification", defaults = list(family = "multinomial")),
  list(model = "gen_additive_mod", mode = "regression"),
  list(model = "gen_additive_mod", mode = "classification")
)

register_engines <- function() {
  for (engine in parsnip_engines) {
    registered <- parsnip::show_engines(engine$model)
    if (!any(registered$engine == "rkhs" & registered$mode == engine$mode)) {
      register_engine(engine$model, engine$mode, as.list(engine$defaults))
    }
  }
}

register_engine <- function(model, mode, defaults) {
  call_setter <- \(setter, ...) setter(model = model, mode = mode, eng = "rkhs", ...)
  call_setter(parsnip::set_model_engine)
  call_setter(parsnip::set_dependency, pkg = "rkhs")
  call_setter(
    parsnip::set_fit,
    value = list(
      interface = "formula",
      protect = c("formula", "weights"),
      func = c(pkg = "rkhs", fun = "gp_fit"),
      # As in lm(), character columns are factors.
      defaults = c(defaults, data = quote(base::rapply(data, factor, "character", how = "replace")))
    )
  )
  call_setter(
    parsnip::set_encoding,
    options = list(
      predictor_indicators = "none",
      compute_intercept = FALSE,
      remove_intercept = FALSE,
      allow_sparse_x = FALSE
    )
  )
  predictions <- build_parsnip_prediction_specs(mode)
  for (type in names(predictions)) {
    call_setter(parsnip::set_pred, type = type, value = predictions[[type]])
  }
}

# For each prediction type: the arguments of predict(), and the function that converts its result.
build_parsnip_prediction_specs <- function(mode) {
  new_spec <- function(post, ...) {
    arguments <- list(object = quote(object$fit), newdata = quote(new_data), ...)
    list(pre = NULL, post = post, func = c(fun = "predict"), args = arguments)
  }
  new_interval_spec <- \(kind, ...) {
    new_spec(format_parsnip_intervals, interval = kind, level = quote(level), se.fit = TRUE, ...)
  }
  common_specs <- list(raw = new_spec(NULL), conf_int = new_interval_spec("confidence"))
  if (mode == "regression") {
    format_numeric <- \(mean, object) if (is.matrix(mean)) as.data.frame(mean) else unname(mean)
    c(
      common_specs,
      list(
        numeric = new_spec(format_numeric),
        pred_int = new_interval_spec("prediction", weights = 1)
      )
    )
  } else {
    c(
      common_specs,
      list(class = new_spec(NULL, type = "class"), prob = new_spec(format_class_probabilities))
    )
  }
}

# One column per outcome level, 0 for levels absent from the training data. For a binomial fit,
# `values` belongs to the second class and `first_class` to the first.
format_class_probabilities <- function(values, object, first_class = 1 - values) {
  table <- matrix(0, NROW(values), length(object$lvl), dimnames = list(NULL, object$lvl))
  table[, as.character(object$fit$data$classes)] <- if (has_classes(object$fit)) {
    values
  } else {
    c(first_class, values)
  }
  tibble::as_tibble(table)
}

format_parsnip_intervals <- function(result, object) {
  columns <- matrix(result$fit, ncol = 3)
  reshape_values <- \(values) matrix(values, NROW(result$fit))
  tables <- list(
    .pred_lower = reshape_values(columns[, 2]),
    .pred_upper = reshape_values(columns[, 3])
  )
  if (!is.null(object$lvl)) {
    tables <- Map(
      format_class_probabilities,
      tables,
      list(object),
      list(1 - columns[, 3], 1 - columns[, 2])
    )
  }
  labels <- object$lvl %||% colnames(object$fit$data$outputs)
  suffixes <- if (is.null(labels)) "" else paste0("_", labels)
  table <- `colnames<-`(
    do.call(cbind, lapply(tables, as.matrix)),
    paste0(rep(names(tables), each = length(suffixes)), suffixes)
  )
  table <- tibble::as_tibble(table)
  if (isTRUE(object$spec$method$pred$conf_int$extras$std_error) && !is.matrix(result$se.fit)) {
    table$.std_error <- unname(result$se.fit)
  }
  table
}
