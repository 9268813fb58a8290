# Returns the output of `code` in a new R process, after the shell commands `shell_prefix`.
run_in_subprocess <- function(code, shell_prefix = NULL) {
  script <- withr::local_tempfile(lines = deparse(code))
  withr::local_envvar(R_LIBS = paste(.libPaths(), collapse = .Platform$path.sep), R_TESTS = "")
  command <- paste(
    shell_prefix,
    shQuote(file.path(R.home("bin"), "Rscript")),
    shQuote(script),
    "2>&1"
  )
  paste(system(command, intern = TRUE, timeout = 120), collapse = " ")
}

skip_unless_linux_without_asan <- function() {
  skip_if_not(Sys.info()[["sysname"]] == "Linux" && Sys.getenv("ASAN_OPTIONS") == "")
}

test_that("a saved fit predicts identically in a new process", {
  x <- 0:29 / 29
  fits <- list(gp_fit(dist ~ log(speed), cars), gp_fit(x, sin(x), kernel_gaussian(), noise_var = 0))
  file <- withr::local_tempfile()
  saveRDS(fits, file)
  run_in_subprocess(bquote({
    library(rkhs)
    saveRDS(lapply(readRDS(.(file)), predict, 0.5, se.fit = TRUE), .(file))
  }))
  expect_identical(readRDS(file), lapply(fits, predict, 0.5, se.fit = TRUE))
})

test_that("a custom kernel serializes the global variables that it references", {
  assign("rkhs_test_scale", 2, globalenv())
  evalq(rkhs_test_gram <- \(x, y) rkhs_test_scale + tcrossprod(x, y), globalenv())
  withr::defer(rm("rkhs_test_scale", "rkhs_test_gram", envir = globalenv()))
  kernel <- kernel_custom(evalq(\(x, y) rkhs_test_gram(x, y), globalenv()))
  fit <- gp_fit(1:5, sin(1:5), kernel, ~0, 1, 1)
  file <- withr::local_tempfile()
  saveRDS(list(fit = fit, kernel = kernel), file)
  run_in_subprocess(bquote({
    library(rkhs)
    restored <- readRDS(.(file))
    refitted <- gp_fit(1:5, sin(1:5), restored$kernel, ~0, 1, 1)
    saveRDS(c(predict(restored$fit, 7), predict(refitted, 7)), .(file))
  }))
  expected <- sum((2 + 7 * 1:5) * solve(2 + tcrossprod(1:5) + diag(5), sin(1:5)))
  assign("rkhs_test_scale", 100, globalenv())
  expect_equal(c(readRDS(file), predict(fit, 7)), rep(expected, 3))
})

test_that("the package may first be loaded in a child of a process that has used OpenMP", {
  skip_unless_linux_without_asan()
  skip_if_not_installed("mgcv")
  withr::local_envvar(OMP_NUM_THREADS = 2)
  output <- run_in_subprocess(quote({
    data <- data.frame(x = 1:20000 / 20000, y = sin(1:20000))
    parent <- mgcv::bam(y ~ s(x), data = data, discrete = TRUE, nthreads = 2)
    child <- parallel::mcparallel(nrow(rkhs::kernel_matrix(rkhs::kernel_matern(1), 1:2000)))
    result <- parallel::mccollect(child, wait = FALSE, timeout = 20)
    tools::pskill(child$pid)
    cat("rows", unlist(result))
  }))
  expect_match(output, "rows 2000")
})

test_that("fits finish in forked children after one in the parent", {
  skip_on_os("windows")
  withr::local_options(rkhs.threads = 2)
  x <- seq(0, 1, length.out = 80)
  job <- function(i) predict(gp_fit(x, sin(i * x), kernel_gaussian(0.3), noise_var = 0), x)
  expected <- lapply(3:4, job)
  expect_equal(parallel::mclapply(3:4, job, mc.cores = 2), expected)
})

test_that("prediction at many points does not allocate the full cross-covariance", {
  skip_unless_linux_without_asan()
  output <- run_in_subprocess(quote({
    read_status_kilobytes <- function(key) {
      as.double(gsub("\\D", "", grep(key, readLines("/proc/self/status"), value = TRUE)))
    }
    fit <- rkhs::gp_fit(1:200, sin(1:200), rkhs::kernel_matern(2), noise_var = 0.01)
    new <- seq(0, 200, length.out = 2e5)
    initial_rss <- read_status_kilobytes("VmRSS")
    predicted <- predict(fit, new, se.fit = TRUE)
    cat(1024 * (read_status_kilobytes("VmHWM") - initial_rss))
  }))
  # The covariance between the data and the new points would take 8 * 200 * 2e5 bytes.
  expect_lt(as.double(output), 8 * 200 * 2e5 / 2)

  new <- seq(0, 11, length.out = 2e5)
  fit <- gp_fit(1:50, sin(1:50), kernel_matern(2), noise_var = 0.01)
  checked_index <- c(1, 123456, 2e5)
  expect_equal(
    predict(fit, new, se.fit = TRUE)$se.fit[checked_index],
    predict(fit, new[checked_index], se.fit = TRUE)$se.fit
  )
  expect_rkhs_error(predict(fit, new, cov = TRUE), "needs 960 GB")
})

test_that("a time limit interrupts a long call, and later calls succeed", {
  hits_time_limit <- function(code) {
    on.exit(setTimeLimit())
    setTimeLimit(elapsed = 0.2, transient = TRUE)
    tryCatch(code, error = is_time_limit_error)
  }
  x <- seq(0, 1, length.out = 1500)
  expect_true(hits_time_limit(gp_fit(
    x,
    sin(x),
    kernel_matern(1),
    noise_var = 0,
    solver = "precise"
  )))
  expect_true(hits_time_limit(hankel_ratio(kernel_cauchy(1), 2000)))
  expect_true(hits_time_limit(hermite_delta(1:1e5, 0, 1e6)))
  expect_equal(hankel_ratio(kernel_cauchy(1), 1), 5 / 6)
})

test_that("a fit that exceeds the process memory limit fails before allocating", {
  skip_unless_linux_without_asan()
  withr::local_envvar(OPENBLAS_NUM_THREADS = 1)
  code <- quote(try(rkhs::gp_fit(matrix(sin(1:6e4), 3e4), sin(1:3e4), solver = "dense")))
  expect_match(run_in_subprocess(code, "ulimit -v 2929688;"), "allows 3 GB")
})

test_that("the minimum memory limit in the cgroup hierarchy is read and enforced", {
  root <- withr::local_tempdir()
  read_mock_limit <- function(membership, ...) {
    limits <- c(...)
    for (file in names(limits)) {
      dir.create(dirname(file.path(root, file)), FALSE, recursive = TRUE)
      writeLines(limits[[file]], file.path(root, file))
    }
    read_cgroup_memory_limit(withr::local_tempfile(lines = membership), root)
  }
  expect_identical(read_mock_limit("0::/a/b", `a/b/memory.max` = "max"), Inf)
  expect_identical(read_mock_limit("0::/a/b", `a/memory.max` = "3000000000"), 3e9)
  expect_identical(read_mock_limit("0::/", memory.max = "2000000000"), 2e9)
  # With cgroup v1, the container's group is mounted at the root but listed by its host path.
  expect_identical(
    read_mock_limit("4:cpu,memory:/x/y", `memory/memory.limit_in_bytes` = "1000000000"),
    1e9
  )
  expect_identical(read_cgroup_memory_limit(tempfile(), tempfile()), Inf)

  withr::defer(.onLoad())
  process$quota <- 1e6
  expect_rkhs_error(kernel_matrix(kernel_gaussian(1), 1:1000), "allows 0.001 GB")
})
