source("bench/harness.R")
source("bench/problems.R")

ratings <- lme4::InstEval
fits <- list()
lmer_control <- lme4::lmerControl(calc.derivs = FALSE)
times <- time_functions(
  rkhs = function() {
    fits$rkhs <<- gp_fit(y ~ (1 | s) + (1 | d), ratings, trend = ~service, method = "reml")
  },
  lmer = \() {
    fits$lmer <<- lme4::lmer(y ~ service + (1 | s) + (1 | d), ratings, control = lmer_control)
  },
  rounds = 3
)
report_speedup(
  "InstEval, crossed intercepts",
  times,
  1,
  paste("log-likelihood higher by", signif(c(logLik(fits$rkhs) - logLik(fits$lmer)), 2))
)

# The ratings have no continuous input, so one is added, with a known effect. gamm4 factors a
# matrix over all the rows, and had not finished after nine minutes.
set.seed(1)
ratings$x <- runif(nrow(ratings))
evaluate_effect <- \(x) 0.3 * sin(8 * x)
ratings$y <- ratings$y + evaluate_effect(ratings$x)
times <- time_functions(
  rkhs = \() fits$rkhs <<- gp_fit(y ~ x + (1 | s) + (1 | d), ratings),
  bam = function() {
    fits$bam <<- mgcv::bam(
      y ~ s(x) + s(s, bs = "re") + s(d, bs = "re"),
      data = ratings,
      discrete = TRUE
    )
  },
  rounds = 1
)
grid <- data.frame(x = ppoints(200), s = ratings$s[1], d = ratings$d[1])
compute_curve_error <- \(fit) sd(c(predict(fit, grid)) - evaluate_effect(grid$x))
errors <- vapply(fits[c("rkhs", "bam")], compute_curve_error, 0)
report_speedup(
  "The same with a smooth term",
  times,
  5,
  paste("RMSE of the curve", toString(signif(errors, 2)))
)

# Five-fold RMSE on real data, against gamm4 with a smooth term and the same random effects.
tables <- list(
  sleepstudy = with(lme4::sleepstudy, data.frame(y = Reaction, x = Days, g = Subject)),
  ChickWeight = with(
    ChickWeight,
    data.frame(y = weight, x = Time, g = factor(Chick, ordered = FALSE))
  ),
  Oxboys = with(nlme::Oxboys, data.frame(y = height, x = age, g = factor(Subject, ordered = FALSE)))
)
for (name in names(tables)) {
  rows <- tables[[name]]
  fold <- sample(rep_len(1:5, nrow(rows)))
  compute_cv_rmse <- function(predictor) {
    compute_rmse(
      unsplit(lapply(1:5, \(k) unname(predictor(rows[fold != k, ], rows[fold == k, ]))), fold),
      rows$y
    )
  }
  predict_gamm4 <- function(train, test) {
    fit <- suppressMessages(gamm4::gamm4(y ~ s(x, k = 8), random = ~ (x | g), data = train))
    effects <- as.matrix(lme4::ranef(fit$mer)$g[as.character(test$g), ])
    c(predict(fit$gam, test)) + rowSums(effects * cbind(1, test$x), na.rm = TRUE)
  }
  errors <- list()
  times <- time_functions(
    rkhs = function() {
      errors$rkhs <<- compute_cv_rmse(\(train, test) predict(gp_fit(y ~ x + (x | g), train), test))
    },
    gamm4 = \() errors$gamm4 <<- suppressWarnings(compute_cv_rmse(predict_gamm4)),
    rounds = 1
  )
  report_speedup(name, times, detail = paste("RMSE", toString(signif(unlist(errors), 4))))
}
