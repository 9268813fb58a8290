#' Limits on size, order and precision
#'
#' Input past a limit is refused at once, with an error that names the argument.
#'
#' | what | limit |
#' | --- | --- |
#' | Memory of one call | 16 GB, or `options(rkhs.memory)` |
#' | Rows and inputs of a fit | set by that memory: see [gp_solvers] |
#' | Parts of a kernel | 200, nested at most 40 deep |
#' | Order of a derivative, over all inputs | 8, and what the kernel has |
#' | Order of a Sobolev kernel | 8 |
#' | `a` of the beta kernel | 1,000 |
#' | Size of the state, for the state-space solver | 16; with cycles, 1,000 |
#' | Rank, for the low-rank and sparse solvers | 4,000 |
#' | Knots of an input of an additive term | 512; 36 with two inputs, 12 with three |
#' | Random effects of one level | 20 |
#' | Parameters of `kernel_factor()` | 500 |
#' | Classes of a response | 100 |
#' | Runs of one `gp_suggest()` | 500 |
#' | Runs of `gp_optimize()` | 10,000 |
#' | Draws in one `simulate()` | 10,000,000 |
#' | Order of a Hermite polynomial or series | 10,000,000 |
#' | `n` of a Hankel ratio, determinant or recurrence | 2,000; none for a ratio in closed form |
#' | `n` of spectral moments and Carleman's sum | 20,000 |
#' | `degree` of a Hankel ratio | 1,000 |
#' | Points of `rkhs_norm()` | 1,000 |
#' | Order of the correlated noise | 40 |
#' | Components of the prior for shrinkage | 199 |
#'
#' Moments are computed in at most 65,536 bits. The precision that they need is known only during
#' the computation, so that error comes later. A custom kernel is evaluated in doubles only.
#'
#' An allocation that fails is an ordinary error, and all working memory is freed. The default
#' limit is at most what the system has, or on Linux the quota of its container, as read when the
#' package is loaded.
#'
#' @name rkhs_limits
#' @examples
#' try(hermite_poly(1, 1e8))
#' try(kernel_matrix(kernel_gaussian(1), 1:1e6))
NULL
