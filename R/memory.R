# The memory limit of one call.

# Raises an error, before allocation, if `double_count` doubles exceed option `rkhs.memory`.
check_memory <- function(double_count, subject, advice) {
  limit <- get_memory_limit()
  if (8 * double_count > limit) {
    format_gigabytes <- function(bytes) paste(format_count(signif(bytes / 1e9, 3)), "GB")
    abort(
      "{subject} needs {format_gigabytes(8 * double_count)}, and option `rkhs.memory` allows ",
      "{format_gigabytes(limit)}. {advice}"
    )
  }
}

get_memory_limit <- function() {
  limit <- getOption("rkhs.memory")
  if (is.null(limit)) {
    min(16e9, .Call(C_system_memory, list()), process$quota)
  } else {
    check_number(limit, "options(rkhs.memory)", 0, finite = FALSE)
  }
}


# The smallest memory limit, in bytes, of this process's Linux control group and its ancestors. Each
# line of `cgroup_file` is "id:controllers:path"; version 2 has one, with no controllers.
read_cgroup_memory_limit <- function(cgroup_file = "/proc/self/cgroup", root = "/sys/fs/cgroup") {
  read_existing_files <- function(files) {
    unlist(lapply(files[file.access(files, 4) == 0], readLines))
  }
  cgroup_lines <- read_existing_files(cgroup_file)
  read_limits <- function(controllers, directory, file) {
    prefix <- paste0("^\\d+:", controllers, ":")
    paths <- sub(prefix, "", grep(prefix, cgroup_lines, value = TRUE))
    ancestors <- Reduce(file.path, unlist(strsplit(paths, "/")), directory, accumulate = TRUE)
    read_existing_files(file.path(ancestors, file))
  }
  quotas <- c(
    read_limits("", root, "memory.max"),
    read_limits("([^:]*,)?memory(,[^:]*)?", file.path(root, "memory"), "memory.limit_in_bytes")
  )
  min(Inf, as.double(setdiff(quotas, "max")))
}
