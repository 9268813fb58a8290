library(testthat)
library(rkhs)

# `make check` sets RKHS_TEST_FILTER, because `make test` already runs every file.
test_check("rkhs", filter = Sys.getenv("RKHS_TEST_FILTER", "."))
