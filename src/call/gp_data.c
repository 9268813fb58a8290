/* Routines that merge rows into sites, and sites into cells, and that order sites spatially. */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "call/gp.h"
#include "call/kernel.h"
#include "gp/cells.h"
#include "gp/sites.h"
#include "kernel/tree.h"

SEXP call_gp_sites(const context *ctx, SEXP args) {
  (void)ctx;
  const size_t n = field_get_length(args, "y"), used_count = field_get_length(args, "sorted");
  const size_t d = field_get_size(args, "d", INT_MAX),
               groups = field_get_size(args, "groups", INT_MAX);
  const gp_rows rows = {n,
                        d,
                        field_get_doubles(args, "x", n * d),
                        field_get_doubles(args, "y", n),
                        field_get_doubles(args, "relative_noise", n),
                        groups != 1 ? field_get_ints(args, "group", n, 0, (int)groups - 1) : NULL,
                        used_count,
                        field_get_ints(args, "sorted", used_count, 1, (int)min_size(n, INT_MAX))};
  const char *names[] = {"x",
                         "y",
                         "relative_noise",
                         "first_row",
                         "site",
                         "within_count",
                         "within_squares",
                         "log_noise",
                         "conflict",
                         ""};
  SEXP result = PROTECT(Rf_mkNamed(VECSXP, names));
  gp_sites sites = {.count = count_sites(&rows)};
  sites.x = new_matrix(result, 0, sites.count, d);
  sites.y = new_doubles(result, 1, sites.count);
  sites.relative_noise = new_doubles(result, 2, sites.count);
  sites.first_row = new_ints(result, 3, sites.count);
  sites.site = new_ints(result, 4, n);
  sites.within_count = new_doubles(result, 5, groups);
  sites.within_squares = new_doubles(result, 6, groups);
  for (size_t i = 0; i < n; i++)
    sites.site[i] = NA_INTEGER;
  for (size_t g = 0; g < groups; g++)
    sites.within_count[g] = sites.within_squares[g] = 0;
  merge_sites(&rows, &sites);
  set_doubles(result, 7, &sites.log_noise, 1);
  set_doubles(result, 8, (double[]){(double)sites.conflict[0], (double)sites.conflict[1]}, 2);
  UNPROTECT(1);
  return result;
}

SEXP call_spatial_order(const context *ctx, SEXP args) {
  const size_t d = max_size(field_get_length(args, "scales"), 1);
  const points x = read_points(ctx, args, d);
  const metric m = {field_get_doubles(args, "scales", d), NULL};
  SEXP result = PROTECT(Rf_allocVector(INTSXP, (R_xlen_t)x.n));
  tree_compute_order(ctx, x, m, INTEGER(result));
  UNPROTECT(1);
  return result;
}

SEXP call_gp_cells(const context *ctx, SEXP args) {
  const gp_problem *problem = &read_model(ctx, field_get(args, "model"))->problem;
  const size_t max_cells_per_input = (size_t)pow(1e8, 1 / (double)problem->x.d),
               width = problem->x.d + problem->p + 2;
  size_t count = 0;
  double squares = 0;
  SEXP result = PROTECT(Rf_mkNamed(VECSXP, (const char *[]){"cells", "squares", "cell_index", ""}));
  const double *cells =
      merge_cells(ctx, problem, max_size(field_get_size(args, "per_input", max_cells_per_input), 1),
                  &count, &squares, new_ints(result, 2, problem->x.n));
  memcpy(new_matrix(result, 0, width, count), cells, width * count * sizeof *cells);
  set_doubles(result, 1, &squares, 1);
  UNPROTECT(1);
  return result;
}
