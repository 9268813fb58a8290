# Evenly spaced indices and low-discrepancy points, for subsamples, starting values and designs.

# At most `max_count` evenly spaced indices in 1:n.
select_evenly_spaced_indices <- function(n, max_count = 5000) {
  if (n <= max_count) seq_len(n) else round(seq.int(1, n, length.out = max_count))
}

# One index in each of `count` <= n strata of 1:n. Golden-ratio offsets avoid aliasing with any
# period.
select_stratified_indices <- function(n, count) {
  boundaries <- floor(0:count * as.double(n) / count)
  boundaries[-1] - floor((seq_len(count) * (sqrt(5) - 1) / 2) %% 1 * diff(boundaries))
}

generate_primes <- function(count) {
  primes <- 2
  while (length(primes) < count) {
    primes <- c(primes, Find(\(m) all(m %% primes != 0), max(primes) + seq_len(max(primes))))
  }
  primes
}

# The van der Corput radical inverse of `i`, as exact numerators and their denominator.
compute_radical_inverse <- function(i, base) {
  numerator <- 0
  denominator <- 1
  while (any(i > 0)) {
    numerator <- numerator * base + i %% base
    denominator <- denominator * base
    i <- i %/% base
  }
  list(numerator, denominator)
}

# Evaluates `expr` with a fixed `seed`, and restores the caller's random number generator state.
with_fixed_seed <- function(expr, seed = 1) {
  saved_seed <- get0(".Random.seed", globalenv(), inherits = FALSE)
  on.exit({
    rm(".Random.seed", envir = globalenv())
    if (!is.null(saved_seed)) assign(".Random.seed", saved_seed, globalenv())
  })
  set.seed(seed, "Mersenne-Twister", "Inversion")
  expr
}

# A seed for variates that must be independent of data simulated from a common seed such as 1.
independent_seed <- 731927461

# A fixed-seed standard normal matrix. If `column_count` >= 1.5 `row_count`, the rows are centred
# and whitened, so the sample variance of any linear function is exact (moment matching).
generate_fixed_normals <- function(row_count, column_count) {
  normals <- matrix(with_fixed_seed(rnorm(row_count * column_count)), row_count)
  if (column_count < 1.5 * row_count) {
    return(normals)
  }
  normals <- normals - rowMeans(normals)
  backsolve(chol(tcrossprod(normals) / column_count), normals, transpose = TRUE)
}

# A scrambled Halton sequence in the unit cube, with random digit permutations (Owen 2017).
generate_halton_points <- function(n, d, seed = 1) {
  generate_coordinate <- function(base) {
    u <- 0
    stride <- 1
    while (stride < n) {
      u <- u + rep((sample.int(base) - 1) / (stride * base), each = stride, length.out = n)
      stride <- stride * base
    }
    u + runif(n) / stride
  }
  with_fixed_seed(matrix(vapply(generate_primes(d), generate_coordinate, numeric(n)), n), seed)
}

clamp_values <- function(x, lower, upper) pmin(pmax(x, lower), upper)
