# Random effects in lme4's syntax. R/data-groupings.R encodes their rows.

is_bar <- function(expr) {
  is_call_to(expr, c("|", "||")) ||
    (is_call_to(expr, c("diag", "us")) && length(expr) == 2 && is_bar(expr[[2]]))
}

# diag(x | g) is x || g, and us(x | g) is x | g.
as_bar <- function(expr) {
  bar <- if (is_call_to(expr, c("diag", "us"))) expr[[2]] else expr
  if (is_call_to(expr, "diag")) call("||", bar[[2]], bar[[3]]) else bar
}

term_kinds$random <- new_term_kind(is_bar, \(expr, evaluate) list(list(bar = as_bar(expr))))
