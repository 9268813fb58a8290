# Numeric encoding of the response. For a non-Gaussian response, `data$family` is the family's key.
# For a categorical one, `y` is a zero-based index into `classes`, a vector of the original type.

# Returns the key of `family`: a name of `response_families`, or "auto".
check_family <- function(family) {
  if (is.null(family)) {
    return("auto")
  }
  if (is.function(family)) {
    family <- with_error_context(family(), "Cannot use `family`")
  }
  keys <- names(Filter(\(descriptor) !isTRUE(descriptor$is_retired), response_families))
  names <- vapply(response_families[keys], `[[`, "", "name")
  links <- vapply(response_families[keys], get_link_name, "")
  is_object <- inherits(family, "family")
  family_name <- if (is_object) family$family else family
  matches <- which(names == check_choice(family_name, "family", unique(names)))
  if (is_object && !isTRUE(family$link %in% links[matches])) {
    abort(
      "The `family` {family_name} needs the link ",
      "{format_list(dQuote(links[matches], FALSE), 'or')}, not {describe_value(family$link)}."
    )
  }
  keys[matches[if (is_object) match(family$link, links[matches]) else 1]]
}

is_label <- function(y) is.factor(y) || is.logical(y)

is_categorical_response <- function(family, y) {
  descriptor <- response_families[[family]]
  isTRUE(descriptor$has_classes) ||
    (is_label(y) && family == "auto") ||
    ((is_label(y) || is.character(y)) && isTRUE(descriptor$takes_labels))
}

# Adds `y` to `data`. For "auto" and for class labels, finalize_response() selects the family.
read_response <- function(data, y, family) {
  allows_multiple_outputs <- !is.null(family)
  family <- family %||% "gaussian"
  if (is.data.frame(y)) {
    y <- if (ncol(y) == 1) y[[1]] else as.matrix(y)
  }
  reject_censored_response(y, data$response)
  data$observed_type <- get_units_prototype(y)
  descriptor <- response_families[[family]]
  has_outputs <- allows_multiple_outputs && has_output_columns(y, descriptor)
  if (has_outputs && isTRUE(descriptor$has_classes)) {
    abort("The {family} `family` takes one factor as the response, not {ncol(y)} columns.")
  }
  if (has_outputs) {
    data$outputs <- matrix(0, 0, ncol(y), dimnames = list(NULL, make_output_names(y)))
    family <- if (family == "auto" && is.logical(y)) "logit" else family
  } else if (is_categorical_response(family, y)) {
    data$classes <- extract_classes(y, data$response, descriptor)
  }
  data$family <- if (!is.null(data$classes) || !family %in% c("auto", "gaussian")) family
  with_response(data, y)
}

# Two numeric columns of a binomial response are its successes and failures.
has_output_columns <- function(y, family) {
  is_trials <- isTRUE(family$takes_labels) && NCOL(y) == 2 && is.numeric(y)
  is.matrix(y) && ncol(y) > 1 && !is_trials
}

reject_censored_response <- function(y, name) {
  if (inherits(y, "Surv")) {
    abort("The response `{name}` is a `Surv` object, but censored responses are not supported.")
  }
}

make_output_names <- function(y) {
  names <- colnames(y) %||% character(ncol(y))
  make.unique(ifelse(is.na(names) | names == "", paste0("y", seq_along(names)), names))
}

with_outputs <- function(data, y, name) {
  y <- if (is.data.frame(y)) as.matrix(y) else y
  y <- if (is.null(dim(y))) rbind(y) else y
  outputs <- colnames(data$outputs)
  if (!(is.numeric(y) || is.logical(y)) || !identical(dim(y), c(nrow(data$x), length(outputs)))) {
    abort(
      "`{name}` must be a numeric matrix of {nrow(data$x)} row{?s} and ",
      "{length(outputs)} outputs, with a row for each of `{data$arg}`, not {describe_value(y)}."
    )
  }
  column_indices <- match(outputs, colnames(y))
  values <- as.double(if (anyNA(column_indices)) y else y[, column_indices])
  data$outputs <- matrix(values, ncol = length(outputs), dimnames = list(NULL, outputs))
  has_infinite <- rowSums(is.infinite(data$outputs)) > 0
  data$y <- ifelse(has_infinite, Inf, rowMeans(data$outputs, na.rm = TRUE))
  data
}

extract_classes <- function(y, name, family) {
  y <- convert_labelled_to_factor(y)
  if (is.character(y) && isTRUE(family$takes_labels)) {
    y <- factor(y)
    # The first level of a factor is the failure, but text has no chosen first level.
    if (nlevels(y) > 2) {
      abort("The text response `{name}` must have two values, not {format_quoted_list(levels(y))}.")
    }
  }
  if (is.factor(y)) {
    return(factor(levels(y), levels(y), ordered = is.ordered(y), exclude = NULL))
  }
  if (!is.atomic(y) || NCOL(y) != 1 || (is.character(y) && isTRUE(family$is_ordered))) {
    abort("The response `{name}` must be a factor, not {describe_value(y)}.")
  }
  sort(unique(c(y)), method = "radix")
}

# A two-column response of successes and failures becomes proportions, weighted by the trials.
with_response <- function(data, y, name = data$response) {
  y <- convert_units(y, data$observed_type, name)
  if (!is.null(data$outputs)) {
    return(with_outputs(data, y, name))
  }
  n <- nrow(data$x)
  if (NCOL(y) == 2 && is.numeric(y) && isTRUE(get_response_family(data)$takes_labels)) {
    trials <- check_response(y[, 1] + y[, 2], name, n, data$arg)
    data$weights <- (data$weights %||% 1) * trials
    y <- ifelse(y[, 1] == 0 & y[, 2] == 0, 0, y[, 1] / trials)
  } else if (!is.null(data$classes)) {
    y <- encode_classes(y, data, name)
  }
  data$y <- check_response(y, name, n, data$arg)
  data
}

# `data$pooled_labels` holds the labels that are pooled into the last class.
encode_classes <- function(y, data, name) {
  labels <- as.character(data$classes)
  y <- convert_labelled_to_factor(if (is.data.frame(y) && ncol(y) == 1) y[[1]] else y)
  codes <- match_levels(y, c(labels, data$pooled_labels))
  if (any(is.na(codes) & !is.na(y))) {
    unknown_label <- as.character(y[is.na(codes) & !is.na(y)][1])
    abort("The response `{name}` has the new class {describe_value(unknown_label)}.")
  }
  pmin(codes, length(labels)) - 1
}

# Converts `codes` back to the original representation of the response.
decode_response <- function(data, codes = data$y) {
  data$classes[codes + 1] %||% codes
}

# After row selection: drops unused classes, except between those of an ordinal scale, and resolves
# the family "auto".
finalize_response <- function(data) {
  if (is.null(data$classes)) {
    boundaries <- get_response_family(check_response_support(data))$boundaries
    for (response in if (length(boundaries)) split_responses(data)) {
      check_nondegenerate_response(response, boundaries, "value")
    }
    return(data)
  }
  check_nondegenerate_response(data, seq_along(data$classes) - 1, "class")
  is_ordinal <- get_response_family(data)$is_ordered %||% is.ordered(data$classes)
  used_codes <- if (is_ordinal) seq(min(data$y), max(data$y)) else sort(unique(data$y))
  data$y <- match(data$y, used_codes) - 1
  data$classes <- data$classes[used_codes + 1, drop = TRUE]
  class_count <- length(used_codes)
  if (data$family == "auto") {
    class_family <- if (is_ordinal) "ordinal" else "multinomial"
    data$family <- if (class_count == 2) "logit" else class_family
  }
  if (class_count > 2 && !get_response_family(data)$has_classes) {
    # As in glm(), all but the first level are successes.
    data$pooled_labels <- as.character(data$classes[-1])
    labels <- c(as.character(data$classes[1]), paste("not", data$classes[1]))
    data[c("y", "classes")] <- list(pmin(data$y, 1), factor(labels, labels))
  } else if (class_count > max_class_count) {
    abort(
      "The response `{data$response}` has {format_count(class_count)} classes; the maximum is ",
      "{max_class_count}."
    )
  }
  data$class_order <- get_response_family(data)$order_classes(data)
  data
}

max_class_count <- 100

# The observed `y` of each output, with the fields that messages about it need.
split_responses <- function(data) {
  responses <- cbind(get_responses(data))
  lapply(seq_len(ncol(responses)), function(k) {
    index <- which(!is.na(responses[, k]))
    list(
      y = responses[index, k],
      weights = data$weights[index],
      rows = data$rows[index],
      response = colnames(responses)[k] %||% data$response
    )
  })
}

check_response_support <- function(data) {
  find_invalid <- get_response_family(data)$find_invalid_responses
  for (response in if (!is.null(find_invalid)) split_responses(data)) {
    violations <- Filter(any, find_invalid(response$y, response$weights %||% 1))
    for (constraint in names(violations)) {
      index <- which(rep_len(violations[[constraint]], length(response$y)))[1]
      abort(
        "The response `{response$response}` is {describe_value(response$y[index])} in row ",
        "{response$rows[index]}, but {constraint}."
      )
    }
  }
  data
}

# If all responses equal one boundary of the support, the linear predictor has no finite estimate.
check_nondegenerate_response <- function(data, boundaries, noun) {
  weighted_rows <- which(rep_len(data$weights %||% 1, length(data$y)) > 0)
  y <- data$y[weighted_rows]
  if (isTRUE(y[1] %in% boundaries) && min(y) == max(y)) {
    abort(
      "The response `{data$response}` is {describe_value(as.vector(decode_response(data, y[1])))} ",
      "in row {data$rows[weighted_rows[1]]} and in every other row, but a fit needs more than one ",
      "{noun}."
    )
  }
}
