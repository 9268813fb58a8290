# Classed conditions. The pieces of a message form a template of cli::pluralize(). Users' text must
# enter it only as a `{value}`, which is not interpolated again. cli::cli_abort() takes 20 times as
# long, and changes the white space in values.

abort <- function(..., class = NULL, data = list()) {
  message <- format_message(..., env = parent.frame())
  stop(do.call(errorCondition, c(message, data, list(class = c(class, "rkhs_error")))))
}

warn <- function(..., class = NULL) {
  message <- format_message(..., env = parent.frame())
  warning(warningCondition(message, class = c(class, "rkhs_warning")))
}

format_message <- function(..., env = parent.frame()) {
  as.character(cli::pluralize(..., .envir = env, .transformer = glue::identity_transformer))
}

print_message <- function(...) writeLines(format_message(..., env = parent.frame()))

# Evaluates `expr`, which runs R's or the user's code, and rethrows its errors as `rkhs_error` with
# `...` as a prefix.
with_error_context <- function(expr, ...) {
  withCallingHandlers(expr, error = function(e) {
    # A timeout from setTimeLimit() is not caused by `expr`, so it propagates unchanged.
    if (!inherits(e, "rkhs_error") && !is_time_limit_error(e)) {
      prefix <- paste0(...)
      abort("{prefix}: {conditionMessage(e)}")
    }
  })
}

# Evaluates `expr`, and muffles each `rkhs_warning` whose message has already been signalled.
with_unique_warnings <- function(expr) {
  seen_messages <- character()
  withCallingHandlers(expr, rkhs_warning = function(w) {
    if (conditionMessage(w) %in% seen_messages) {
      invokeRestart("muffleWarning")
    }
    seen_messages <<- c(seen_messages, conditionMessage(w))
  })
}

is_time_limit_error <- function(e) {
  timeout_messages <- c("reached elapsed time limit", "reached CPU time limit")
  conditionMessage(e) %in% gettext(timeout_messages, domain = "R")
}

format_code <- function(x) paste0("`", x, "`")

# "a, b and c", truncated to `max_items` items.
format_list <- function(x, conjunction = "and", max_items = 6) {
  if (length(x) > max_items) {
    x <- c(x[seq_len(max_items - 1)], paste(length(x) - max_items + 1, "more"))
  }
  if (length(x) < 2) {
    return(paste(x))
  }
  paste(toString(x[-length(x)]), conjunction, x[length(x)])
}

format_quoted_list <- function(x) format_list(encodeString(x, quote = "\""))

format_counted_noun <- function(n, noun) {
  paste(format_count(n), if (n == 1) noun else paste0(noun, "s"))
}

format_percent <- function(proportion) paste0(signif(100 * proportion, 3), "%")

format_count <- function(n) format(n, big.mark = ",", scientific = FALSE, trim = TRUE)

# A short description of a value, to follow "not" in a message.
describe_value <- function(x) {
  if (is.null(x)) {
    "NULL"
  } else if (is.object(x) || !is.atomic(x)) {
    paste("an object of class", class(x)[1])
  } else if (length(x) != 1) {
    paste("a", mode(x), if (is.matrix(x)) "matrix" else "vector", "of length", length(x))
  } else if (is.character(x)) {
    encodeString(x, quote = "\"")
  } else {
    format(x, digits = 15)
  }
}
