/* Merges replicates: rows with the same input and derivative order become one site, with their
 * weighted mean. The within-site variation enters the likelihood as a sum of squares. */
#ifndef RKHS_GP_SITES_H
#define RKHS_GP_SITES_H

#include "base/context.h"

typedef struct {
  size_t n, d;
  const double *x, *y;
  const double *relative_noise; /* each row's noise variance up to a factor; 0 if noise-free */
  const int *group;             /* NULL for a single group */
  size_t used_count;
  const int *sorted; /* `used_count` 1-based row indices, with replicates adjacent */
} gp_rows;

typedef struct {
  size_t count;
  double *x, *y, *relative_noise;        /* count by d, count, count */
  int *first_row;                        /* per site, 1-based */
  int *site;                             /* per row, 1-based; not set for unused rows */
  double *within_count, *within_squares; /* per group; must be initialised to 0 */
  double log_noise;   /* the sum of log relative_noise over rows, minus that over sites */
  size_t conflict[2]; /* 1-based indices of two inconsistent noise-free rows, or 0 */
} gp_sites;

size_t count_sites(const gp_rows *rows);
void merge_sites(const gp_rows *rows, gp_sites *out);

#endif
