#' @rdname kernel_algebra
#' @export
format.rkhs_kernel <- function(x, digits = 4, ...) {
  digits <- check_number(digits, "digits", 1, 22, whole = TRUE)
  if (!is_composite(x)) {
    return(format_leaf(x, digits))
  }
  formatted_terms <- vapply(x$terms, format, "", digits)
  formatted_terms <- sprintf(ifelse(vapply(x$terms, is_sum, NA), "(%s)", "%s"), formatted_terms)
  if (is_product(x)) {
    return(paste(formatted_terms, collapse = " * "))
  }
  weights <- ifelse(is.na(x$weights), "", paste(signif(x$weights, digits), "* "))
  paste0(weights, formatted_terms, collapse = " + ")
}

format_leaf <- function(leaf, digits) {
  constructor <- paste0("kernel_", leaf$family)
  defaults <- formals(get(constructor))
  format_field <- function(name) {
    value <- leaf[[name]]
    if (!name %in% names(leaf)) {
      return(NULL)
    }
    if (name == "covariance" && !is.null(value)) {
      if (length(value) > 100) {
        return(sprintf("covariance = <%d x %1$d matrix>", nrow(value)))
      }
      return(paste("covariance =", deparse1(signif(value, digits), collapse = "")))
    }
    if (name %in% c("fun", "moments")) {
      return(if (!is.null(value)) paste0(name, " = <", mode(value), ">"))
    }
    is_shape <- families[[leaf$family]]$parameters[name] %in% c("smoothness", "exponent", "order")
    if (!is_shape && identical(value, defaults[[name]])) {
      return(NULL)
    }
    paste(name, "=", format_argument(value, digits))
  }
  paste0(constructor, "(", toString(unlist(lapply(names(defaults), format_field))), ")")
}

format_argument <- function(value, digits) {
  if (!is.matrix(value)) {
    return(deparse1(if (is.double(value)) signif(value, digits) else value, collapse = ""))
  }
  rows <- apply(value, 1, format_argument, digits = 15)
  if (length(rows) == 1) rows else paste0("rbind(", toString(rows), ")")
}

#' @rdname kernel_algebra
#' @export
print.rkhs_kernel <- function(x, digits = 4, ...) {
  cat(format(x, digits), "\n", sep = "")
  invisible(x)
}

#' @rdname kernel_algebra
#' @export
plot.rkhs_kernel <- function(x, xlim = NULL, ...) {
  kernel <- map_leaves(build_marginal_kernel(x, 1), function(leaf) {
    for (name in names(get_kernel_family(leaf)$parameters)) {
      leaf[[name]] <- leaf[[name]] %||% if (name %in% c("domain", "anchor")) cbind(0, 1) else 1
    }
    leaf
  })
  leaves <- get_kernel_leaves(kernel)
  domains <- do.call(rbind, lapply(leaves, `[[`, "domain"))
  extents <- unlist(lapply(leaves, \(leaf) {
    unlist(leaf[get_scale_field(leaf)]) * get_kernel_family(leaf)$plot_scale_count
  }))
  if (is.null(xlim)) {
    xlim <- c(-2, 2) * max(extents, if (!length(extents)) 1)
    if (!is.null(domains)) xlim <- c(max(domains[, 1]), min(domains[, 2]))
  }
  xlim <- check_range(xlim, "xlim")
  stationary <- is.null(get_leaf_properties(kernel, "no_spectrum"))
  grid <- seq(xlim[1], xlim[2], length.out = 601)
  centres <- if (stationary) 0 else grid[c(61, 301, 481)]
  sections <- kernel_matrix(kernel, grid, centres)
  defaults <- list(x = grid, y = sections, type = "l", lty = 1, col = plot_colours)
  defaults$ylim <- if (!stationary) add_legend_space(sections)
  labels <- list(xlab = if (stationary) "x - y" else "x", ylab = "k(x, y)")
  draw_with_defaults(matplot, c(defaults, labels), ...)
  if (!stationary) {
    draw_top_legend(paste("y =", signif(centres, 3)), col = plot_colours, lty = 1)
  }
  invisible(x)
}

# Infers the inputs without data, from the kernel's `dims` or the lengths of its parameters.
infer_kernel_inputs <- function(kernel) {
  leaves <- get_kernel_leaves(kernel)
  input_names <- unique(unlist(Filter(is.character, lapply(leaves, `[[`, "dims"))))
  count_inputs <- function(leaf) {
    if (is.numeric(leaf$dims)) {
      return(max(leaf$dims))
    }
    domain_count <- NROW(leaf[["domain"]] %||% leaf$anchor)
    max(lengths(leaf[get_per_input_fields(leaf)]), domain_count, 2 * length(leaf$rotate))
  }
  d <- max(1, length(input_names), vapply(leaves, count_inputs, 0))
  input_names <- make.unique(c(input_names, paste0("x", seq_len(d))))
  list(names = input_names[seq_len(d)], categorical = integer(d))
}

# The kernel as a function of one `input`, with zero distance in the others.
build_marginal_kernel <- function(kernel, input, inputs = infer_kernel_inputs(kernel)) {
  map_leaves(kernel, function(leaf) {
    columns <- get_leaf_columns(leaf, inputs)
    input_index <- match(input, columns)
    if (is.na(input_index)) {
      return(kernel_constant())
    }
    for (name in get_per_input_fields(leaf)) {
      values <- get_per_input_values(leaf, name, columns, inputs)
      value <- if (is.null(leaf$rotate)) {
        values[min(input_index, length(values))]
      } else {
        compute_rotated_lengthscale(leaf, values, input_index)
      }
      leaf[name] <- list(if (!is.na(value)) value)
    }
    for (name in get_domain_field(leaf)) {
      leaf[name] <- list(rbind(leaf[[name]][min(input_index, NROW(leaf[[name]])), ]))
    }
    leaf$rotate <- NULL
    leaf["dims"] <- list(NULL)
    leaf
  })
}

# The length-scale of a rotated leaf along one of its two inputs.
compute_rotated_lengthscale <- function(leaf, scales, input_index) {
  angle <- if (isTRUE(leaf$rotate)) NA else leaf$rotate / 180
  scales <- rep_len(scales, 2)[c(input_index, 3 - input_index)]
  1 / sqrt(sum((c(cospi(angle), sinpi(angle)) / scales)^2))
}
