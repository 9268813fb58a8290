#' Riesz representer of point evaluation in a Sobolev space
#'
#' Computes the function \eqn{\psi_a} whose inner product with any \eqn{f} is \eqn{f(a)}, in the
#' closed form of Pešta and Hlávka (2017, Theorem 2). It is the reproducing kernel at \eqn{a}, and
#' equals `kernel_matrix(kernel_sobolev(order, domain), x, a)`.
#'
#' With the domain scaled to \eqn{t \in [0, 1]}, it solves the differential equation \eqn{\sum_{k
#' \le m} (-1)^k \psi^{(2k)} = 0} on each side of \eqn{a}. The \eqn{2m} characteristic roots
#' \eqn{\lambda_k} lie on the unit circle. So on each side \eqn{\psi = \sum_k \gamma_k \varphi_k},
#' where \eqn{\varphi_k(t)} is \eqn{e^{t\,\mathrm{Re} \lambda_k}} times \eqn{\cos(t\,\mathrm{Im}
#' \lambda_k)} if \eqn{\mathrm{Im} \lambda_k \ge 0}, and otherwise times \eqn{\sin(t\,|\mathrm{Im}
#' \lambda_k|)}.
#'
#' @section Accuracy and cost:
#' Solves one linear system of order \eqn{4m}. Values and derivatives are accurate to about `1e-14`.
#'
#' @param a Number within `domain`: the evaluation point.
#' @param order Integer \eqn{m} from 1 to 8.
#' @param domain Two numbers: the bounds of the interval.
#' @param object A result of `sobolev_representer()`.
#' @param x Numeric vector of points; those outside `domain` give `NA`.
#' @param deriv Integer: the order of the derivative in `x`.
#' @param ... Not used.
#' @return An object of class `rkhs_representer`, with the complex `roots`, and the `coefficients`
#'   \eqn{\gamma} as a matrix with one row per root and the columns `left` and `right`.
#' @references Pešta, M. and Hlávka, Z. (2017). Shape constrained regression in Sobolev spaces with
#'   application to option pricing. In *Analytical Methods in Statistics*. Springer.
#' @examples
#' psi <- sobolev_representer(0.3, order = 2)
#' psi
#' predict(psi, 0.8) - kernel_matrix(kernel_sobolev(2, c(0, 1)), 0.8, 0.3)
#' @export
sobolev_representer <- function(a, order = 3, domain = c(0, 1)) {
  m <- kernel_sobolev(order)$order
  domain <- check_range(domain, "domain")
  a <- check_number(a, "a", domain[1], domain[2])
  # The solutions of lambda^(2m + 2) = (-1)^(m + 1), excluding i and -i.
  angles <- setdiff(seq(-m - 1, m) + (m %% 2 == 0) / 2, c(-1, 1) * (m + 1) / 2) / (m + 1)
  roots <- complex(real = cospi(angles), imaginary = sinpi(angles))

  # Boundary conditions: psi^(m - j) + (-1)^j psi^(m + j) = 0. At a, all derivatives below 2m - 1
  # are continuous, and that one has a unit jump.
  j <- seq_len(m) - 1
  build_boundary_rows <- \(t) {
    evaluate_root_basis(roots, t, m - j) + (-1)^j * evaluate_root_basis(roots, t, m + j)
  }
  continuity_rows <- evaluate_root_basis(roots, (a - domain[1]) / diff(domain), seq_len(2 * m) - 1)
  zeros <- matrix(0, m, 2 * m)
  conditions <- rbind(
    cbind(build_boundary_rows(0), zeros),
    cbind(zeros, build_boundary_rows(1)),
    cbind(continuity_rows, -continuity_rows)
  )
  gamma <- solve(conditions, c(numeric(4 * m - 1), (-1)^(m - 1)))
  coefficients <- matrix(gamma, ncol = 2, dimnames = list(NULL, c("left", "right")))
  representer <- list(roots = roots, coefficients = coefficients, a = a, domain = domain)
  structure(representer, class = "rkhs_representer")
}

# Derivative `deriv` at `t` of the real basis functions: one column per root, and one row per
# element of `t` or `deriv`.
evaluate_root_basis <- function(roots, t, deriv) {
  row_count <- max(length(t), length(deriv)) * (length(t) > 0)
  lambda <- rep(roots, each = row_count)
  values <- lambda^deriv * exp(lambda * t)
  matrix(ifelse(Im(lambda) >= 0, Re(values), -Im(values)), row_count, length(roots))
}

#' @rdname sobolev_representer
#' @export
predict.rkhs_representer <- function(object, x, deriv = 0, ...) {
  check_no_dots(...)
  x <- check_numbers(x, "x", allow_na = TRUE)
  deriv <- check_number(deriv, "deriv", 0, 100, whole = TRUE)
  domain <- object$domain
  t <- replace((x - domain[1]) / diff(domain), x < domain[1] | x > domain[2], NA)
  branch_values <- evaluate_root_basis(object$roots, t, deriv) %*% object$coefficients
  branch_values[cbind(seq_along(x), 1 + (x > object$a))] / diff(domain)^deriv
}

#' @export
print.rkhs_representer <- function(x, digits = 4, ...) {
  order <- length(x$roots) / 2
  print_message("Sobolev representer of order {order} at {x$a} in [{toString(x$domain)}]")
  print(data.frame(root = round(x$roots, digits), zapsmall(x$coefficients)), digits = digits)
  invisible(x)
}
