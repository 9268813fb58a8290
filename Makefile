# Everything that these targets write goes to out/, including the library that they install into.
export R_LIBS := $(CURDIR)/out/library$(if $(R_LIBS),:$(R_LIBS))

# With ccache, the builds in `R CMD build` and `R CMD check` reuse the objects of the first one.
R := PATH="/usr/lib/ccache:$$PATH" CCACHE_DIR="$(CURDIR)/out/ccache" CCACHE_NOHASHDIR=1 \
  MAKEFLAGS=-j$(shell getconf _NPROCESSORS_ONLN) R

# Vignettes, examples and tests run the R code too few times to repay its byte compilation.
SHORT_RUN := R_COMPILE_PKGS=0 R_ENABLE_JIT=0 OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive

.NOTPARALLEL:
.PHONY: demo test bench install build document lint check sanitize plain leaks clean

demo: setup-build build
	@Rscript tools/demo.R out/demo

# `make test ONLY=hermite` runs the test files whose names match; `make bench` takes ONLY too.
test: setup-test build
	NOT_CRAN=true Rscript tools/test.R '$(ONLY)'

bench: setup-bench build
	for script in bench/bench-$(ONLY)*.R; do Rscript $$script || exit 1; done

# Into R's own library, with the vignettes.
install: setup-vignettes out/rkhs.tar.gz
	R_LIBS= $(R) CMD INSTALL out/rkhs.tar.gz

build: out/library/rkhs/build-stamp

# Directories are prerequisites too, so that deleting a file triggers a build. The stamp has the
# time at which the build started, so that an edit during a build triggers another.
SOURCES := DESCRIPTION NAMESPACE configure src/Makevars.in $(shell find R man inst) \
  $(filter-out src/solver/list.h,$(wildcard src/*.c src/*/*.[ch]))

out/library/rkhs/build-stamp: $(SOURCES) | out/library
	@echo "Building rkhs; the log is out/build.log"
	@touch out/build-stamp
	@$(R) CMD INSTALL --library=out/library . > out/build.log 2>&1 || { cat out/build.log; exit 1; }
	@mv out/build-stamp $@

document: setup-check build
	Rscript -e 'roxygen2::roxygenise(load_code = "installed")'

lint: setup-check
	tools/lint

# Building the tarball runs the vignettes, and `make test` runs every test file, so this runs only
# the tests that depend on the installation or on the packages that only `check` installs.
# `make check ONLY=.` runs them all.
check: setup-check out/rkhs.tar.gz
	cd out && _R_CHECK_CRAN_INCOMING_REMOTE_=false _R_CHECK_SYSTEM_CLOCK_=false \
	  RKHS_TEST_FILTER='$(or $(ONLY),gp-process|saved-fits|kernel-interface|interoperability|neighbour-inputs)' \
	  $(SHORT_RUN) $(R) CMD check --as-cran --no-manual --no-vignettes rkhs.tar.gz
	! grep -E 'ERROR|WARNING|R code for possible problems.*NOTE' out/rkhs.Rcheck/00check.log

sanitize plain: setup-test
	tools/test-variant $@ '$(ONLY)'

leaks: setup-check build
	OPENBLAS_NUM_THREADS=1 R --vanilla --no-echo -f tools/leaks.R -d \
	  'valgrind -q --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite --error-exitcode=1'

clean:
	./cleanup
	rm -rf out

setup-%: | out/library
	@tools/setup $*

PACKAGE_FILES := .Rbuildignore $(filter-out out conftest.%,$(wildcard *))

# From a copy, because `R CMD build` copies all of out/ before it applies .Rbuildignore.
out/rkhs.tar.gz: build
	rm -rf out/source && mkdir -p out/source/rkhs
	tar -c --exclude '*.o' --exclude '*.so' --exclude Makevars $(PACKAGE_FILES) | \
	  tar -x -C out/source/rkhs
	cd out && $(SHORT_RUN) $(R) CMD build source/rkhs && mv rkhs_*.tar.gz rkhs.tar.gz

out/library:
	@mkdir -p $@
