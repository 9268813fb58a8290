# Shared benchmark utilities: interleaved timing, and one report row per target.
library(rkhs)

# The median seconds per call of each function. Calls are interleaved, so drift in machine speed
# affects all equally; fast functions are repeated for at least 50 ms.
time_functions <- function(..., rounds = 5) {
  functions <- list(...)
  time_calls <- function(fun, repeats) {
    gc()
    start <- Sys.time()
    for (i in seq_len(repeats)) {
      fun()
    }
    as.double(Sys.time() - start, units = "secs") / repeats
  }
  initial_seconds <- vapply(functions, time_calls, 0, repeats = 1)
  if (rounds == 1) {
    return(initial_seconds)
  }
  repeats <- ceiling(0.05 / initial_seconds)
  time_round <- function(round) {
    call_order <- order(sin(round * 12.9898 * seq_along(functions)))
    replace(
      initial_seconds,
      call_order,
      mapply(time_calls, functions[call_order], repeats[call_order])
    )
  }
  apply(rbind(sapply(seq_len(rounds), time_round)), 1, median)
}

format_time <- function(seconds) {
  unit <- findInterval(seconds, c(1e-3, 1)) + 1
  paste(signif(seconds * c(1e6, 1e3, 1)[unit], 3), c("us", "ms", "s")[unit])
}

# One table row. The target is met when `value` lies in [at_least, at_most].
report_metric <- function(label, value, at_least = -Inf, at_most = Inf, detail = "") {
  bounds <- c(at_least, at_most)
  target <- paste(paste(c(">=", "<="), bounds)[is.finite(bounds)], collapse = ", ")
  status <- if (value < at_least || value > at_most) {
    "MISSED"
  } else if (target == "") {
    ""
  } else {
    "met"
  }
  cat("|", label, "|", signif(value, 3), "|", target, "|", status, "|", detail, "|\n")
}

# Reports the speedup of `rkhs` over the fastest other entry of `times`.
report_speedup <- function(label, times, at_least = -Inf, detail = NULL) {
  timings <- toString(paste(names(times), format_time(times)))
  speedup <- min(times[names(times) != "rkhs"]) / times[["rkhs"]]
  report_metric(label, speedup, at_least, detail = paste(c(timings, detail), collapse = "; "))
}

# The bytes that `code` adds to the peak resident memory of a new R process after `setup`. Requires
# Linux's /proc.
measure_peak_bytes <- function(setup, code) {
  script <- tempfile(fileext = ".R")
  writeLines(
    deparse(bquote({
      library(rkhs)
      read_status_kilobytes <- function(key) {
        as.double(gsub("\\D", "", grep(key, readLines("/proc/self/status"), value = TRUE)))
      }
      .(substitute(setup))
      gc()
      cat("5", file = "/proc/self/clear_refs")
      initial_rss <- read_status_kilobytes("VmRSS")
      .(substitute(code))
      cat(1024 * (read_status_kilobytes("VmHWM") - initial_rss))
    })),
    script
  )
  as.double(system2(file.path(R.home("bin"), "Rscript"), script, stdout = TRUE))
}
