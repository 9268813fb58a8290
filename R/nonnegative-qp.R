# Minimises a' gram a / 2 - linear_term' a over a >= 0 by the Lawson-Hanson active-set method. It
# stops when no gradient entry is below -`tolerance`. `gram` has a unit diagonal and may be
# singular.
solve_nonnegative_qp <- function(gram, linear_term, tolerance) {
  diag(gram) <- diag(gram) + 1e-12
  a <- numeric(length(linear_term))
  for (iteration in seq_len(3 * length(linear_term))) {
    negative_gradient <- linear_term - c(gram %*% a)
    if (max(negative_gradient) < tolerance) {
      break
    }
    is_passive <- replace(a > 0, which.max(negative_gradient), TRUE)
    repeat {
      passive_values <- solve(gram[is_passive, is_passive], linear_term[is_passive], tol = 0)
      subproblem_solution <- replace(0 * a, is_passive, passive_values)
      step_sizes <- ifelse(subproblem_solution < 0, a / (a - subproblem_solution), 1)
      a <- a + min(step_sizes) * (subproblem_solution - a)
      a[subproblem_solution < 0 & step_sizes == min(step_sizes)] <- 0
      is_passive <- a > 0
      if (min(step_sizes) == 1 || !any(is_passive)) break
    }
  }
  a
}
