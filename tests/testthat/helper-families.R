# For each family: its log `density` and `cdf` from R's distribution functions, its `inverse_link`,
# a response sampler `draw`, and its dispersion parameters `phi`. `w` are the weights. A discrete
# response has a `step` between adjacent values.
new_binomial_case <- function(link) {
  inverse <- make.link(link)$linkinv
  list(
    family = binomial(link),
    has_sizes = TRUE,
    inverse_link = inverse,
    step = \(w) 1 / w,
    cdf = \(y, eta, w, phi) pbinom(round(y * w), w, inverse(eta)),
    density = \(y, eta, w, phi) dbinom(round(y * w), w, inverse(eta), log = TRUE),
    draw = \(eta, w, phi) rbinom(length(eta), w, inverse(eta)) / w
  )
}

test_families <- list(
  logit = new_binomial_case("logit"),
  probit = new_binomial_case("probit"),
  cloglog = new_binomial_case("cloglog"),
  poisson = list(
    family = poisson,
    inverse_link = exp,
    step = \(w) 1,
    cdf = \(y, eta, w, phi) ppois(y, exp(eta)),
    density = \(y, eta, w, phi) w * dpois(y, exp(eta), log = TRUE),
    draw = \(eta, w, phi) rpois(length(eta), exp(eta))
  ),
  negative_binomial = list(
    family = "negative_binomial",
    phi = 3,
    inverse_link = exp,
    step = \(w) 1,
    cdf = \(y, eta, w, phi) pnbinom(y, phi, mu = exp(eta)),
    density = \(y, eta, w, phi) w * dnbinom(y, phi, mu = exp(eta), log = TRUE),
    draw = \(eta, w, phi) rnbinom(length(eta), phi, mu = exp(eta))
  ),
  gamma = list(
    family = Gamma("log"),
    phi = 2.5,
    inverse_link = exp,
    cdf = \(y, eta, w, phi) pgamma(y, w * phi, w * phi / exp(eta)),
    density = \(y, eta, w, phi) dgamma(y, w * phi, w * phi / exp(eta), log = TRUE),
    draw = \(eta, w, phi) rgamma(length(eta), w * phi, w * phi / exp(eta))
  ),
  beta = list(
    family = "beta",
    phi = 15,
    inverse_link = plogis,
    cdf = \(y, eta, w, phi) pbeta(y, w * phi * plogis(eta), w * phi * plogis(-eta)),
    density = \(y, eta, w, phi) dbeta(y, w * phi * plogis(eta), w * phi * plogis(-eta), log = TRUE),
    # The Fisher information.
    curvature = function(y, eta, w, phi) {
      (w * phi * dlogis(eta))^2 *
        (trigamma(w * phi * plogis(eta)) + trigamma(w * phi * plogis(-eta)))
    },
    draw = \(eta, w, phi) rbeta(length(eta), w * phi * plogis(eta), w * phi * plogis(-eta))
  ),
  student = list(
    family = "student",
    phi = c(0.3, 4),
    inverse_link = identity,
    cdf = \(y, eta, w, phi) pt((y - eta) * sqrt(w) / phi[1], phi[2]),
    density = function(y, eta, w, phi) {
      dt((y - eta) * sqrt(w) / phi[1], phi[2], log = TRUE) - log(phi[1] / sqrt(w))
    },
    # The package's positive surrogate. test-family-student.R checks it, and the approximation that
    # results, against references that do not use it.
    curvature = \(y, eta, w, phi) compute_family_terms("student", y, eta, w, phi)$curvature,
    draw = \(eta, w, phi) eta + phi[1] / sqrt(w) * rt(length(eta), phi[2])
  ),
  ordinal = list(
    family = "ordinal",
    phi = c(1, 1.5),
    density = function(y, eta, w, phi) {
      thresholds <- c(-Inf, cumsum(c(0, phi)) - mean(cumsum(c(0, phi))), Inf)
      w * log(plogis(thresholds[y + 1] - eta) - plogis(thresholds[y] - eta))
    },
    draw = function(eta, w, phi) {
      1 + findInterval(eta + rlogis(length(eta)), cumsum(c(0, phi)) - mean(cumsum(c(0, phi))))
    }
  )
)

# The package's log density of each row and its derivatives in `eta`.
compute_family_terms <- function(family, y, eta, w, phi) {
  name <- check_family(family)
  rows <- list(
    y = rep_len(as.double(y - (name == "ordinal")), length(eta)),
    weight = rep_len(as.double(w), length(eta)),
    site = seq_along(eta)
  )
  likelihood <- list(family = response_families[[name]]$native, dispersion = as.double(phi))
  .Call(C_family_terms, list(rows = rows, likelihood = likelihood, eta = eta))
}

# Rows with replicates, weights and an offset.
simulate_family_data <- function(case, n = 40, d = 1, seed = 1) {
  withr::with_seed(seed, {
    x <- matrix(runif(n * d), n, dimnames = list(NULL, letters[seq_len(d)]))
    x <- x[c(seq_len(n), 1:6), , drop = FALSE]
    rows <- data.frame(x, w = sample(3, n + 6, TRUE), o = runif(n + 6, -0.3, 0.3))
    # Weights above 1 without matching replication would be fitted as a rough linear predictor.
    if (!isTRUE(case$has_sizes)) {
      rows$w <- rows$w / 3
    }
    cbind(rows, y = case$draw(sin(5 * x[, 1]) + x[, d] - 0.5 + rows$o, rows$w, case$phi))
  })
}

# Reference Laplace approximation for the linear predictor `mean` + f, f ~ N(0, covariance).
# Derivatives are finite differences of R's densities.
compute_reference_laplace <- function(case, rows, covariance, mean, phi = case$phi) {
  density <- \(eta) case$density(rows$y, eta, rows$w, phi)
  h <- 1e-3
  differentiate <- \(f, eta) {
    (8 * (f(eta + h) - f(eta - h)) - f(eta + 2 * h) + f(eta - 2 * h)) / (12 * h)
  }
  score <- \(eta) differentiate(density, eta)
  curvature <- function(eta) {
    if (is.null(case$curvature)) {
      -differentiate(score, eta)
    } else {
      case$curvature(rows$y, eta, rows$w, phi)
    }
  }
  n <- nrow(rows)
  alpha <- numeric(n)
  for (step in 1:500) {
    eta <- mean + drop(covariance %*% alpha)
    w <- curvature(eta)
    newton_step <- solve(diag(n) + w * covariance, score(eta) - alpha)
    step_size <- max(abs(covariance %*% newton_step))
    alpha <- alpha + newton_step * min(1, 0.3 / step_size)
    if (step_size < 1e-10) break
  }
  list(
    mode = eta,
    variance = diag(covariance %*% solve(diag(n) + w * covariance)),
    log_lik = sum(density(eta)) -
      sum(alpha * (eta - mean)) / 2 -
      c(determinant(diag(n) + w * covariance)$modulus) / 2
  )
}
