# R's code checks cannot see the code inside a message template, so these tests extract it.

template_functions <- c("abort", "warn", "format_message", "print_message")

# The `{...}` expressions of `template`, without the plural markers such as `{?s}`.
extract_template_code <- function(template) {
  code <- character()
  glue::glue(template, .transformer = function(text, envir) {
    code <<- c(code, text)
    ""
  })
  code[!startsWith(code, "?")]
}

# `code`, with each call of a template function replaced by a block that has its arguments and the
# parsed expressions of its template. A piece that is not a literal becomes an undefined variable.
inline_templates <- function(code) {
  if (!is.call(code) || !any(template_functions %in% all.names(code))) {
    return(code)
  }
  for (index in which(vapply(as.list(code), is.call, NA))) {
    code[[index]] <- inline_templates(code[[index]])
  }
  if (!rlang::is_call(code, template_functions, ns = "")) {
    return(code)
  }
  arguments <- as.list(code)[-1]
  is_piece <- rlang::names2(arguments) == ""
  inlined <- if (all(vapply(arguments[is_piece], rlang::is_string, NA))) {
    lapply(extract_template_code(paste(arguments[is_piece], collapse = "")), str2lang)
  } else {
    as.name("a piece that is not a literal")
  }
  as.call(c(as.name("{"), inlined, unname(arguments[!is_piece])))
}

# The names that the templates of `fun` use, and that neither `fun` nor the package defines. A
# variable such as `order` is undefined if it only resolves to a function.
find_undefined_template_names <- function(fun) {
  inlined <- fun
  body(inlined) <- inline_templates(body(fun))
  find_globals <- \(fun) suppressWarnings(codetools::findGlobals(fun, merge = FALSE))
  globals <- Map(setdiff, find_globals(inlined), find_globals(fun))
  namespace <- asNamespace("rkhs")
  is_function <- \(name) exists(name, namespace, mode = "function")
  is_constant <- \(name) exists(name, namespace) && !is_function(name)
  c(Filter(Negate(is_function), globals$functions), Filter(Negate(is_constant), globals$variables))
}

test_that("the template check finds undefined names, syntax errors and computed pieces", {
  find_names <- find_undefined_template_names
  expect_length(find_names(\(x) lapply(x, \(n) abort("{n} row{?s} of ", "{format_code(x)}"))), 0)
  expect_identical(find_names(\(x) if (x) warn("{x} and {row_count}")), "row_count")
  expect_identical(find_names(\(x) format_message("{order}")), "order")
  expect_identical(find_names(\(x) abort("{format_nothing(x)}", class = "a")), "format_nothing")
  expect_match(find_names(\(x) abort("Unknown: ", x)), "not a literal")
  expect_error(find_names(\(x) abort("{x +}")), "unexpected end")
})

test_that("every message template is a literal, and uses only defined names", {
  # The template functions themselves forward `...`. Descriptors hold functions in nested lists.
  objects <- as.list(asNamespace("rkhs"))
  objects <- objects[!names(objects) %in% template_functions]
  functions <- rapply(objects, list, "function", how = "unlist")
  functions <- Filter(\(fun) any(template_functions %in% all.names(body(fun))), functions)
  expect_gt(length(functions), 100)
  undefined <- unlist(lapply(functions, find_undefined_template_names))
  expect(length(undefined) == 0, paste(names(undefined), "uses", undefined, collapse = "\n"))
})
