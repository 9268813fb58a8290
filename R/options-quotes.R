# Parses option quotes into a data frame of `strike`, `is_call`, `price` and, if present, `bid` and
# `ask`. `row` indexes the quotes, with the calls first for a wide table. `reason` is NA for a valid
# quote, and otherwise says why it is invalid.
read_quotes <- function(quotes) {
  get_column <- new_column_getter(quotes, "quotes")
  check_one_expiry(get_column)
  is_wide <- is.null(get_column("type"))
  getters <- if (is_wide) build_wide_column_getters(get_column) else list(get_column)
  if (length(getters) == 0) {
    abort(
      "`quotes` lacks the column `type`, and has no headers such as `call_bid` or `price.p` that ",
      "identify the call and put columns. {describe_columns(names(quotes))}"
    )
  }
  tables <- lapply(getters, read_quote_table)
  if (length(unique(lengths(tables))) > 1) {
    abort("`quotes` must have `price` for both calls and puts, or `bid` and `ask` for both.")
  }
  table <- do.call(rbind, unname(tables))
  table$row <- seq_len(nrow(table))
  table$reason <- rep(NA_character_, nrow(table))
  table$reason[table$bid > table$ask] <- "the bid is above the ask"
  table$reason[table$ask == 0 & table$bid == 0] <- "no quote"
  table$reason[!complete.cases(table[c("strike", "is_call", "price")])] <- "incomplete"
  table
}

check_one_expiry <- function(get_column) {
  headers <- attr(get_column, "headers")
  for (name in grep("expir|matur|date|^days|^dte$|^exp$", headers, value = TRUE)) {
    if (!grepl("trade|update", name) && length(unique(na.omit(get_column(name)))) > 1) {
      abort(
        "Column `{name}` of `quotes` varies, but a fit requires a single expiry and quote date."
      )
    }
  }
}

read_quote_table <- function(get_column) {
  read_numeric_column <- function(name) {
    values <- get_column(name)
    if (!is.null(values)) {
      reject_text_values(values, paste0("quotes$", name))
      check_numbers(values, paste0("quotes$", name), lower = 0, allow_na = TRUE)
    }
  }
  table <- data.frame(strike = read_numeric_column("strike"))
  table$is_call <- read_types(get_column("type"), "quotes")
  if (is.null(get_column("ask"))) {
    table$price <- read_numeric_column("price") %||%
      abort("`quotes` needs the column `price`, or `bid` and `ask`.")
  } else {
    table$bid <- read_numeric_column("bid") %||%
      abort("`quotes` has the column `ask`, but not `bid`.")
    table$bid[is.na(table$bid)] <- 0
    table$ask <- read_numeric_column("ask")
    table$price <- (table$bid + table$ask) / 2
  }
  table
}

# One cell such as "n/a" makes read.csv() return a whole column as text, so the error locates it.
reject_text_values <- function(values, arg) {
  text <- if (is_categorical_value(values)) as.character(values)
  is_invalid <- is.na(suppressWarnings(as.double(text))) & !is.na(text) & trimws(text) != ""
  index <- which(is_invalid)[1]
  if (!is.na(index)) {
    abort(
      "`{arg}` must be numeric, but row {index} is {describe_value(text[index])}. If that marks a ",
      "missing value, add it to `na.strings` when reading the file."
    )
  }
}

describe_columns <- function(names) {
  switch(
    min(length(names), 2) + 1,
    "It has no columns.",
    paste0("Its only column is ", format_code(names), "; check `sep` when reading the file."),
    paste0("Its columns are ", format_list(format_code(names), max_items = 20), ".")
  )
}

# For a wide table, returns a function like `get_column` for each option type that the headers name,
# as in "bid.c", "Put Ask" or "call".
build_wide_column_getters <- function(get_column) {
  headers <- attr(get_column, "headers")
  normalized_headers <- gsub("[^a-z]", "", headers)
  find_column <- function(type, name) {
    type_pattern <- paste0("(", substr(type, 1, 1), "|", type, "s?)")
    patterns <- c(paste0(type_pattern, name), paste0(name, type_pattern))
    patterns <- c(patterns, if (name == "price") type_pattern)
    indices <- grep(paste0("^(", paste(patterns, collapse = "|"), ")$"), normalized_headers)
    if (length(indices) > 1) {
      abort("`quotes` has two columns for the {name} of {type}s.")
    }
    if (length(indices)) get_column(headers[indices])
  }
  build_getter <- function(type) {
    columns <- lapply(c(bid = "bid", ask = "ask", price = "price"), find_column, type = type)
    if (length(unlist(columns))) {
      columns$strike <- get_column("strike")
      columns$type <- rep(type, length(columns$strike))
      \(name) columns[[name]]
    }
  }
  Filter(Negate(is.null), lapply(c("call", "put"), build_getter))
}

# Returns a function that looks up a column by its lower-case name, or returns NULL.
new_column_getter <- function(table, arg) {
  if (!is.data.frame(table)) {
    abort("`{arg}` must be a data frame, not {describe_value(table)}.")
  }
  names <- tolower(trimws(names(table)))
  if (!"strike" %in% names) {
    abort("`{arg}` lacks the column `strike`. {describe_columns(names(table))}")
  }
  structure(headers = names, function(name) {
    if (sum(names == name) > 1) {
      abort("`{arg}` has two columns named `{name}`.")
    }
    if (name %in% names) table[[match(name, names)]]
  })
}

# TRUE for a call and FALSE for a put.
read_types <- function(type, arg) {
  labels <- tolower(trimws(type))
  is_call <- c(c = TRUE, call = TRUE, calls = TRUE, p = FALSE, put = FALSE, puts = FALSE)[labels]
  invalid_indices <- which(is.na(is_call) & !is.na(labels) & labels != "")
  if (length(invalid_indices)) {
    abort(
      "The `type` in row {invalid_indices[1]} of `{arg}` must be call or put, not ",
      "{describe_value(as.character(type[invalid_indices[1]]))}."
    )
  }
  unname(is_call)
}

# Adds to `quotes` the relative `variance`, normalised to a mean precision of 1, and the `tolerance`
# within which a fitted price is consistent with the quote. `min_noise_sd` is the noise sd implied
# by rounding to the tick size.
build_quote_noise_model <- function(quotes, weights, noise_cov) {
  max_price <- max(quotes$price)
  tick <- infer_tick_size(c(quotes$bid %||% quotes$price, quotes$ask), 1e-8 * max_price)
  spread <- (quotes$ask %||% 0) - (quotes$bid %||% 0) + 0 * quotes$price
  positive_spreads <- spread[spread > 1e-9 * max_price]
  variance <- if (!is.null(noise_cov)) {
    diag(noise_cov)
  } else if (weights == "spread" && length(positive_spreads)) {
    pmax(spread, min(positive_spreads))^2
  } else {
    rep(1, nrow(quotes))
  }
  quotes$variance <- variance * mean(1 / variance)
  quotes$tolerance <- spread / 2 + max(tick, 1e-5 * max_price)
  rounding_sd <- tick / sqrt(if (is.null(quotes$ask)) 12 else 24) # a mid averages two roundings
  list(
    quotes = quotes,
    min_noise_sd = max(rounding_sd, 1e-8 * max_price) / sqrt(min(quotes$variance)),
    noise_cov = if (!is.null(noise_cov)) noise_cov * mean(1 / variance)
  )
}

# The greatest common divisor of `prices` by Euclid's algorithm, or 5, 10 or 25 times it if that
# divides at least 85% of them. Returns 0 if it is below 100 `tolerance`.
infer_tick_size <- function(prices, tolerance) {
  sorted_prices <- sort(unique(c(0, prices)))
  tick <- 0
  remainders <- diff(sorted_prices)
  while (any(remainders > tolerance)) {
    tick <- min(remainders[remainders > tolerance])
    remainders <- abs(sorted_prices - tick * round(sorted_prices / tick))
  }
  if (tick < 100 * tolerance) {
    return(0)
  }
  ticks <- round(sorted_prices[-1] / tick)
  tick * Find(\(multiple) mean(ticks %% multiple == 0) >= 0.85, c(25, 10, 5, 1))
}
