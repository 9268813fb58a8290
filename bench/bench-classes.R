source("bench/harness.R")

data(Sonar, Ionosphere, package = "mlbench")
build_class_table <- function(inputs, class) {
  inputs <- data.matrix(inputs)
  data.frame(scale(inputs[, apply(inputs, 2, sd) > 0]), class = as.integer(factor(class)) - 1)
}
pima <- rbind(MASS::Pima.tr, MASS::Pima.te)
synth <- rbind(MASS::synth.tr, MASS::synth.te)
tables <- list(
  Pima = build_class_table(pima[1:7], pima$type),
  Sonar = build_class_table(Sonar[1:60], Sonar$Class),
  Ionosphere = build_class_table(Ionosphere[1:34], Ionosphere$Class),
  synth = build_class_table(synth[1:2], synth$yc)
)
get_input_matrix <- function(table) as.matrix(table[names(table) != "class"])

# Each method fits `table` and returns a function that predicts class probabilities.
methods <- list(
  rkhs = function(table) {
    fit <- gp_fit(class ~ ., table, family = binomial)
    \(new) predict(fit, new)
  },
  gplite = function(table) {
    model <- gplite::gp_init(gplite::cf_matern52(), gplite::lik_bernoulli())
    fit <- suppressWarnings(gplite::gp_optim(
      model,
      get_input_matrix(table),
      table$class,
      verbose = FALSE
    ))
    \(new) gplite::gp_pred(fit, get_input_matrix(new), transform = TRUE)$mean
  },
  kernlab = function(table) {
    capture.output(
      fit <- kernlab::gausspr(get_input_matrix(table), factor(table$class), scaled = FALSE)
    )
    \(new) kernlab::predict(fit, get_input_matrix(new), type = "probabilities")[, 2]
  },
  ranger = function(table) {
    fit <- ranger::ranger(x = get_input_matrix(table), y = factor(table$class), probability = TRUE)
    \(new) predict(fit, get_input_matrix(new))$predictions[, 2]
  }
)

compute_log_loss <- function(method, table) {
  fold <- seq_len(nrow(table)) %% 5
  probabilities <- unsplit(
    lapply(0:4, \(k) unname(method(table[fold != k, ])(table[fold == k, ]))),
    fold
  )
  -mean(dbinom(table$class, 1, pmin(pmax(probabilities, 1e-6), 1 - 1e-6), log = TRUE))
}

set.seed(1)
ratios <- vapply(names(tables), FUN.VALUE = c(loss = 0, best = 0, speed = 0), function(name) {
  table <- tables[[name]]
  losses <- vapply(methods, compute_log_loss, 0, table)
  report_metric(
    paste(name, "log loss over the best peer's"),
    losses[[1]] / min(losses[-1]),
    at_most = 1.2,
    detail = toString(paste(names(losses), signif(losses, 3)))
  )
  train <- table[seq_len(nrow(table)) %% 5 != 0, ]
  times <- time_functions(
    rkhs = \() methods$rkhs(train),
    gplite = \() methods$gplite(train),
    rounds = 3
  )
  report_speedup(paste(name, "fit"), times)
  c(losses[[1]], min(losses[-1]), times[["gplite"]] / times[["rkhs"]])
})
report_metric(
  "Log loss over the best peer's, mean",
  mean(ratios["loss", ] / ratios["best", ]),
  at_most = 1
)
report_metric(
  "Times faster than gplite, mean",
  mean(ratios["speed", ]),
  10,
  detail = paste("geometric mean", signif(exp(mean(log(ratios["speed", ]))), 2))
)

# Several classes, on the first of five folds.
data(Glass, Vehicle, Vowel, Satellite, package = "mlbench")
set.seed(1)
tables <- list(
  iris = iris,
  Glass = Glass,
  Vehicle = Vehicle,
  Vowel = Vowel[-1],
  Satellite = Satellite[sample(nrow(Satellite), 1000), ]
)
for (name in names(tables)) {
  table <- setNames(tables[[name]], c(paste0("x", seq_along(tables[[name]][-1])), "class"))
  set.seed(2)
  is_test <- sample(rep_len(1:5, nrow(table))) == 1
  train <- table[!is_test, ]
  test <- table[is_test, ]
  forest <- ranger::ranger(class ~ ., train, probability = TRUE)
  probabilities <- list(
    rkhs = predict(gp_fit(class ~ ., train), test),
    ranger = pmax(predict(forest, test)$predictions, 1e-3)
  )
  losses <- vapply(probabilities, FUN.VALUE = 0, function(p) {
    -mean(log(p[cbind(seq_len(nrow(test)), match(test$class, colnames(p)))]))
  })
  report_metric(
    paste(name, "log loss over ranger's"),
    losses[["rkhs"]] / losses[["ranger"]],
    at_most = 1,
    detail = toString(paste(names(losses), signif(losses, 3)))
  )
}
