# Installs the packages named on the command line into the first library on R's path.
repos <- getOption("repos")
repos[repos == "@CRAN@"] <- "https://cloud.r-project.org"
# Debugging information costs compilation time, and does not change the code.
if (length(tools::makevars_user()) == 0) {
  flags <- c("CFLAGS", paste0("CXX", c("", 11, 14, 17), "FLAGS"))
  Sys.setenv(R_MAKEVARS_USER = tempfile("Makevars"))
  writeLines(paste(flags, "+= -g0"), Sys.getenv("R_MAKEVARS_USER"))
}
install.packages(commandArgs(TRUE), repos = repos, Ncpus = parallel::detectCores())
