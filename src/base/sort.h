#ifndef RKHS_BASE_SORT_H
#define RKHS_BASE_SORT_H

#include "base/context.h"

bool is_sorted(size_t n, const double *x);

/* The stable permutation that sorts the finite values `x` in increasing order. */
size_t *compute_sort_order(const context *ctx, size_t n, const double *x);

/* Sorts `values` and removes duplicates. Returns the number of unique values. */
size_t sort_unique(size_t n, size_t *values);

#endif
