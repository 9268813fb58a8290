source("bench/harness.R")

# Five-fold log scores on R's data sets, against mgcv with a smooth of each numeric input. Unordered
# classes are compared with nnet::multinom() and a random forest.
build_smooth_formula <- function(data) {
  term <- function(name) {
    if (length(unique(data[[name]])) > 10 && is.numeric(data[[name]])) "s(%s)" else "%s"
  }
  reformulate(sprintf(vapply(names(data)[-1], term, ""), names(data)[-1]), "y")
}
make_mgcv_scorer <- function(family, log_density) {
  function(train, test) {
    fit <- mgcv::gam(build_smooth_formula(train), family(), train, method = "REML")
    log_density(test$y, predict(fit, test, type = "response"), fit)
  }
}
compute_class_log_probability <- function(y, probabilities) {
  log(pmax(probabilities[cbind(seq_along(y), as.integer(y))], 1e-3))
}
get_theta <- function(fit) fit$family$getTheta(TRUE)
peers <- list(
  negative_binomial = list(
    mgcv = make_mgcv_scorer(mgcv::nb, \(y, mu, fit) dnbinom(y, get_theta(fit), mu = mu, log = TRUE))
  ),
  Gamma = list(
    mgcv = make_mgcv_scorer(\() Gamma("log"), \(y, mu, fit) {
      dgamma(y, 1 / fit$scale, 1 / fit$scale / mu, log = TRUE)
    })
  ),
  beta = list(
    mgcv = make_mgcv_scorer(mgcv::betar, \(y, mu, fit) {
      dbeta(y, mu * get_theta(fit), (1 - mu) * get_theta(fit), log = TRUE)
    })
  ),
  student = list(
    mgcv = make_mgcv_scorer(mgcv::scat, function(y, mu, fit) {
      dt((y - mu) / get_theta(fit)[2], get_theta(fit)[1], log = TRUE) - log(get_theta(fit)[2])
    })
  ),
  ordinal = list(
    mgcv = make_mgcv_scorer(\() mgcv::ocat(R = 4), \(y, probabilities, fit) {
      compute_class_log_probability(y, probabilities)
    })
  ),
  multinomial = list(
    nnet = function(train, test) {
      compute_class_log_probability(
        test$y,
        predict(nnet::multinom(y ~ ., train, trace = FALSE), test, "probs")
      )
    },
    ranger = function(train, test) {
      compute_class_log_probability(
        test$y,
        predict(ranger::ranger(y ~ ., train, probability = TRUE), test)$predictions
      )
    }
  )
)

assign_quartile <- function(x) findInterval(x, quantile(x, 1:3 / 4)) + 1
air <- na.omit(airquality)
data(Vehicle, package = "mlbench")
cases <- list(
  negative_binomial = list(
    quakes = quakes[c(5, 1:4)],
    quine = MASS::quine[c(5, 1:4)],
    epil = MASS::epil[c(1:4, 7)]
  ),
  Gamma = list(airquality = air[1:4], GAGurine = MASS::GAGurine[2:1], trees = trees[3:1]),
  beta = list(
    swiss = cbind(swiss[1] / 100, swiss[c(2, 4, 5)]),
    Boston = cbind(MASS::Boston[13] / 100, MASS::Boston[c(6, 7, 14)]),
    attitude = cbind(attitude[1] / 100, attitude[c(2, 4)])
  ),
  student = list(
    Boston = MASS::Boston[c(14, 13, 6, 8)],
    hills = MASS::hills[3:1],
    mcycle = MASS::mcycle[2:1]
  ),
  ordinal = list(
    airquality = cbind(assign_quartile(air$Ozone), air[2:4]),
    Boston = cbind(assign_quartile(MASS::Boston$medv), MASS::Boston[c(13, 6, 8)]),
    birthwt = cbind(assign_quartile(MASS::birthwt$bwt), MASS::birthwt[2:5])
  ),
  multinomial = list(iris = iris[5:1], fgl = MASS::fgl[10:1], Vehicle = Vehicle[19:1])
)

set.seed(1)
for (family in names(cases)) {
  for (name in names(cases[[family]])) {
    data <- cases[[family]][[name]]
    names(data)[1] <- "y"
    fold <- seq_len(nrow(data)) %% 5
    rkhs_score <- suppressWarnings(gp_cv(gp_fit(y ~ ., data, family = family), fold)$log_score)
    peer_scores <- vapply(peers[[family]], FUN.VALUE = 0, function(peer) {
      mean(unlist(lapply(0:4, \(k) suppressWarnings(peer(data[fold != k, ], data[fold == k, ])))))
    })
    report_metric(
      paste0(family, ", ", name, ": log score above the best peer's"),
      rkhs_score - max(peer_scores),
      detail = toString(paste(c("rkhs", names(peer_scores)), signif(c(rkhs_score, peer_scores), 3)))
    )
  }
}
