# Prints the coefficients of vec_compute_mills_ratio() in src/base/vector.h: the polynomial in t =
# (x - 5)/(x + 5) that interpolates (x + 1) (1 - Phi(x))/phi(x) at 25 Chebyshev points.
suppressMessages(library(Rmpfr))
size <- 25
pi_mp <- Const("pi", 300)
angle <- pi_mp * (seq_len(size) - 0.5) / size
x <- 5 * (1 + cos(angle)) / (1 - cos(angle))
value <- (x + 1) * erfc(x / sqrt(mpfr(2, 300))) * sqrt(pi_mp / 2) * exp(x^2 / 2)

chebyshev <- diag(size) # row k + 1 holds the monomial coefficients of T_k
for (k in 3:size) {
  chebyshev[k, ] <- 2 * c(0, chebyshev[k - 1, -size]) - chebyshev[k - 2, ]
}
weights <- lapply(seq_len(size) - 1, \(k) sum(value * cos(k * angle)) * (1 + (k > 0)) / size)
monomial <- Reduce(`+`, Map(\(weight, k) weight * chebyshev[k, ], weights, seq_len(size)))
cat(sprintf("%.17g,", asNumeric(monomial)), fill = 100)
