# Matches labels to levels, for factor inputs, trend factors, groupings and response classes.

# The index in `levels` of each of `values`, or NA for a new level. Without an identical label, a
# value matches the only level that is equal to it after normalisation.
match_levels <- function(values, levels) {
  if (is.factor(values) && length(values) > nlevels(values)) {
    return(match_levels(levels(values), levels)[as.integer(values)])
  }
  labels <- as.character(values)
  indices <- match(labels, levels)
  if (!anyNA(indices) || length(levels) == 0) {
    return(indices)
  }
  normalize <- if (is.numeric(values)) parse_number_labels else normalize_labels
  keys <- normalize(levels)
  keys[duplicated(keys) | duplicated(keys, fromLast = TRUE)] <- NA
  unmatched <- which(is.na(indices))
  replace(indices, unmatched, match(normalize(labels[unmatched]), keys, incomparables = NA))
}

# Labels beyond 2^53 are distinct as text only.
parse_number_labels <- function(labels) {
  numbers <- suppressWarnings(as.double(labels))
  replace(numbers, abs(numbers) >= 2^53, NA)
}

# Removes case, outer spaces and the variation in as.character(): 1e5 and 100000L differ, and
# midnight is written only beside other times. "\037" separates the labels of an interaction.
normalize_labels <- function(labels) {
  is_valid <- validEnc(labels)
  text <- tolower(gsub("(*UCP)\\s*(^|$|\037)\\s*", "\\1", labels[is_valid], perl = TRUE))
  is_scientific <- grepl("^-?[1-9](\\.[0-9]+)?e\\+[0-9]{2}$", text)
  text[is_scientific] <- format_level_values(as.double(text[is_scientific]))
  replace(labels, is_valid, sub(" 00:00:00(?=$|\037)", "", text, perl = TRUE))
}

# Labels that distinguish identifiers and times, and that do not depend on the other `values`.
format_level_values <- function(values) {
  if (inherits(values, "POSIXct")) {
    format_time_labels(values)
  } else if (is.numeric(values) && !inherits(values, "integer64")) {
    values <- as.double(values) + 0 # Converts -0 to 0.
    is_whole <- !is.na(values) & values == round(values) & abs(values) < 2^64
    replace(sprintf(c("%.15g", "%.0f")[1 + is_whole], values), is.na(values), NA)
  } else {
    as.character(values)
  }
}

format_time_labels <- function(times) {
  seconds <- round(as.double(times), 6)
  format_seconds <- function(shift, layout = "%Y-%m-%d %H:%M:%S") {
    format(.POSIXct(floor(seconds) + shift, attr(times, "tzone")), layout)
  }
  labels <- format_seconds(0)
  # The end of daylight saving time repeats an hour.
  zones <- ifelse(labels == format_seconds(-3600), format_seconds(0, " %Z"), "")
  paste0(labels, sub("\\.?0*$", "", substring(sprintf("%.6f", seconds %% 1), 2)), zones)
}

# `values` as a factor with `levels`, followed by any new ones.
encode_factor <- function(values, levels, class = "factor") {
  codes <- match_levels(values, levels)
  if (anyNA(codes)) {
    is_new <- is.na(codes) & !is.na(values)
    labels <- as.character(values[is_new])
    levels <- c(levels, unique(labels[!is.na(labels)]))
    codes[is_new] <- match(labels, levels)
  }
  attributes(codes) <- list(levels = levels, class = class)
  codes
}

# model.frame() with `xlev = levels`, but with the matching of match_levels().
build_matched_frame <- function(terms, variables, levels) {
  frame <- model.frame(terms, variables, na.action = na.pass)
  for (name in names(levels)) {
    column <- encode_factor(frame[[name]], levels[[name]])
    new_levels <- setdiff(levels(column), levels[[name]])
    if (length(new_levels)) {
      stop("factor ", name, " has new level ", format_list(new_levels), call. = FALSE)
    }
    frame[[name]] <- column
  }
  frame
}

# `rows` is a result of encode_newdata_groupings(). Where a level is NA, its effects become 0.
zero_missing_groupings <- function(rows) {
  for (k in which(colSums(is.na(rows$levels)) > 0)) {
    is_missing <- is.na(rows$levels[, k])
    rows$design[is_missing, get_design_columns(rows$groupings, k)] <- 0
    rows$levels[is_missing, k] <- 1L
  }
  rows
}

# `x` is a result of match_inputs(). Inputs named in `except` are not reported.
warn_about_new_levels <- function(x, inputs, except = NULL) {
  types <- attr(x, "types")
  for (j in seq_along(types)) {
    new_levels <- setdiff(levels(types[[j]]), levels(inputs$types[[j]]))
    if (length(new_levels) && !inputs$names[j] %in% except) {
      warn(
        "Column `{inputs$names[j]}` of `newdata` has the new {cli::qty(new_levels)}level{?s} ",
        "{format_quoted_list(new_levels)}, for which the fit has no observations.",
        class = "rkhs_new_level"
      )
    }
  }
}

# factor() labels doubles with 15 digits, which merges larger identifiers. In the result, it and
# its variants keep them apart.
with_exact_factors <- function(formula) {
  env <- environment(formula)
  exact <- list(factor = as_exact_factor, as.factor = as_exact_factor, ordered = as_exact_ordered)
  names <- intersect(names(exact), all.names(formula))
  names <- Filter(\(name) identical(get0(name, env), baseenv()[[name]]), if (!is.null(env)) names)
  if (length(names)) `environment<-`(formula, list2env(exact[names], parent = env)) else formula
}

as_exact_factor <- function(x, levels, ...) {
  if (!is.double(x) || is.object(x) || !any(abs(x) >= 1e15, na.rm = TRUE)) {
    return(factor(x, levels, ...))
  }
  levels <- if (missing(levels)) sort(unique(x)) else levels
  factor(format_level_values(x), unique(format_level_values(levels)), ...)
}

as_exact_ordered <- function(x, ...) as_exact_factor(x, ..., ordered = TRUE)
