# Returns a callback that updates a progress bar, which appears after two seconds. NULL unless
# `is_long_running` and the session is interactive and outside knitr.
new_progress_reporter <- function(label, is_long_running, total = NA, frame = parent.frame()) {
  if (is_long_running && interactive() && !isTRUE(getOption("knitr.in.progress"))) {
    progress_id <- cli::cli_progress_bar(label, total = total, .envir = frame)
    function() cli::cli_progress_update(id = progress_id, .envir = frame)
  }
}
