# Runs the tests against the installed package. An argument filters the test files by name.
# The files are distributed over one single-threaded process per core, or over RKHS_TEST_WORKERS
# processes. Tests of threading request their threads through the option `rkhs.threads`.

# These start first, so that the workers finish together. out/test-times.csv has the CPU times.
slowest_contexts <- c(
  "torture",
  "gp-many-rows",
  "design",
  "invalid-input",
  "family-fits",
  "gp-solvers",
  "corrupted-fits"
)

list_test_contexts <- function(filter) {
  files <- dir("tests/testthat", "^test-.*[.]R$", full.names = TRUE)
  contexts <- sub("^test-(.*)[.]R$", "\\1", basename(files))
  contexts <- contexts[order(match(contexts, slowest_contexts), -file.size(files))]
  grep(filter, contexts, value = TRUE, perl = TRUE)
}

# Runs in a worker. Creating a directory is atomic, so exactly one worker claims each file.
run_unclaimed_files <- function(contexts, queue_directory) {
  # Test code runs too few times to repay its compilation. The package is compiled at installation.
  compiler::enableJIT(0)
  for (context in contexts) {
    result_directory <- file.path(queue_directory, context)
    if (!dir.create(result_directory, showWarnings = FALSE)) {
      next
    }
    report_file <- file.path(result_directory, "report.txt")
    timing <- system.time(
      results <- as.data.frame(testthat::test_dir(
        "tests/testthat",
        filter = paste0("^\\Q", context, "\\E$"),
        perl = TRUE,
        package = "rkhs",
        load_package = "installed",
        reporter = testthat::CheckReporter$new(file = report_file),
        stop_on_failure = FALSE
      )),
      gcFirst = FALSE
    )
    counts <- data.frame(
      context,
      passed = sum(results$passed),
      failed = sum(results$failed, results$error, results$warning),
      skipped = sum(results$skipped),
      cpu_seconds = round(sum(timing[-3], na.rm = TRUE), 1)
    )
    for (result in unlist(results$result, recursive = FALSE)) {
      if (inherits(result, "expectation_warning")) {
        cat(
          "Warning in '",
          result$test,
          "': ",
          result$message,
          "\n",
          sep = "",
          file = report_file,
          append = TRUE
        )
      }
    }
    saveRDS(counts, file.path(result_directory, "counts.rds"))
  }
}

start_worker <- function(contexts, queue_directory) {
  callr::r_bg(
    run_unclaimed_files,
    list(contexts, queue_directory),
    # A large initial heap avoids most garbage collections.
    cmdargs = c("--no-echo", "--no-save", "--no-restore", "--min-nsize=5M", "--min-vsize=400M"),
    stdout = "",
    stderr = "",
    env = c(OMP_NUM_THREADS = "1", OPENBLAS_NUM_THREADS = "1", OMP_WAIT_POLICY = "passive"),
    supervise = TRUE
  )
}

# Replaces workers that crash, as long as each round claims a file. Returns the number that crashed.
run_workers <- function(contexts, queue_directory, worker_count) {
  crash_count <- 0
  repeat {
    unclaimed <- setdiff(contexts, dir(queue_directory))
    workers <- lapply(seq_len(min(worker_count, length(unclaimed))), function(index) {
      start_worker(unclaimed, queue_directory)
    })
    for (worker in workers) {
      worker$wait()
      crash_count <- crash_count + inherits(try(worker$get_result()), "try-error")
    }
    if (length(setdiff(contexts, dir(queue_directory))) %in% c(0, length(unclaimed))) {
      return(crash_count)
    }
  }
}

# Prints the failures and skips of one file, and returns its counts.
report_test_file <- function(context, queue_directory) {
  counts_file <- file.path(queue_directory, context, "counts.rds")
  if (!file.exists(counts_file)) {
    cat("test-", context, ".R: the worker exited before the file finished\n", sep = "")
    return(data.frame(context, passed = 0, failed = 1, skipped = 0, cpu_seconds = NA))
  }
  counts <- readRDS(counts_file)
  if (counts$failed + counts$skipped > 0) {
    cat("test-", context, ".R\n", sep = "")
    writeLines(readLines(file.path(queue_directory, context, "report.txt")))
  }
  counts
}

filter <- c(commandArgs(TRUE), "")[1]
contexts <- list_test_contexts(filter)
if (length(contexts) == 0) {
  stop("No test file matches the filter \"", filter, "\".", call. = FALSE)
}
core_count <- length(if (.Platform$OS.type == "unix") parallel::mcaffinity())
if (core_count == 0) {
  core_count <- max(1, parallel::detectCores(), na.rm = TRUE)
}
worker_count <- strtoi(Sys.getenv("RKHS_TEST_WORKERS", core_count), 10)
if (!isTRUE(worker_count >= 1)) {
  stop("RKHS_TEST_WORKERS must be a positive integer.", call. = FALSE)
}
queue_directory <- tempfile("queue")
dir.create(queue_directory)
crash_count <- run_workers(contexts, queue_directory, worker_count)

counts <- do.call(rbind, lapply(sort(contexts), report_test_file, queue_directory))
dir.create("out", showWarnings = FALSE)
write.csv(counts[order(-counts$cpu_seconds), ], "out/test-times.csv", row.names = FALSE)
failed <- max(sum(counts$failed), crash_count)
cat(sprintf("%d passed, %d failed, %d skipped\n", sum(counts$passed), failed, sum(counts$skipped)))
quit(status = failed > 0)
