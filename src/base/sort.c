#include "base/sort.h"

#include <stdlib.h>

bool is_sorted(size_t n, const double *x) {
  for (size_t i = 1; i < n; i++)
    if (x[i] < x[i - 1])
      return false;
  return true;
}

static int compare_by_pointer(const void *a, const void *b) {
  const double *x = *(const double *const *)a, *y = *(const double *const *)b;
  return *x != *y ? (*x > *y) - (*x < *y) : (x > y) - (x < y);
}

size_t *compute_sort_order(const context *ctx, size_t n, const double *x) {
  size_t *order = ALLOCATE(ctx, size_t, n);
  const size_t mark = ctx->mark(ctx);
  const double **pointers = ALLOCATE(ctx, const double *, n);
  for (size_t i = 0; i < n; i++)
    pointers[i] = x + i;
  qsort(pointers, n, sizeof(const double *), compare_by_pointer);
  for (size_t i = 0; i < n; i++)
    order[i] = (size_t)(pointers[i] - x);
  ctx->release(ctx, mark);
  return order;
}

static int compare_sizes(const void *a, const void *b) {
  const size_t x = *(const size_t *)a, y = *(const size_t *)b;
  return (x > y) - (x < y);
}

size_t sort_unique(size_t n, size_t *values) {
  qsort(values, n, sizeof *values, compare_sizes);
  size_t count = 0;
  for (size_t i = 0; i < n; i++)
    if (i == 0 || values[i] != values[count - 1])
      values[count++] = values[i];
  return count;
}
