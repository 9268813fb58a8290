#include "gp/sites.h"

#include <float.h>
#include <math.h>

static size_t get_sorted_row(const gp_rows *rows, size_t position) {
  return (size_t)rows->sorted[position] - 1;
}

/* The sorted order is a random access pattern, which defeats hardware prefetching. */
static void prefetch_row(const gp_rows *rows, size_t position, const double *column) {
  __builtin_prefetch(column + get_sorted_row(rows, min_size(position + 24, rows->used_count - 1)));
}

static inline bool is_same_site(const gp_rows *rows, size_t a, size_t b) {
  for (size_t j = 0; j < rows->d; j++)
    if (rows->x[a + j * rows->n] != rows->x[b + j * rows->n])
      return false;
  return !rows->group || rows->group[a] == rows->group[b];
}

size_t count_sites(const gp_rows *rows) {
  size_t count = rows->used_count > 0;
  for (size_t i = 1; i < rows->used_count; i++) {
    prefetch_row(rows, i, rows->x);
    count += !is_same_site(rows, get_sorted_row(rows, i - 1), get_sorted_row(rows, i));
  }
  return count;
}

/* Merges the rows at sorted positions [first, end). A noise-free row determines the mean. */
static void merge_replicates(const gp_rows *rows, size_t first, size_t end, size_t site,
                             gp_sites *out) {
  const size_t first_row = get_sorted_row(rows, first),
               group = rows->group ? (size_t)rows->group[first_row] : 0;
  size_t exact_row = rows->n;
  double precision = 0, shift = 0;
  for (size_t i = first; i < end; i++) {
    const size_t row = get_sorted_row(rows, i);
    if (rows->relative_noise[row] > 0) {
      precision += 1 / rows->relative_noise[row];
      shift += (rows->y[row] - rows->y[first_row]) / rows->relative_noise[row];
    } else if (exact_row == rows->n) {
      exact_row = row;
    } else if (fabs(rows->y[row] - rows->y[exact_row]) >
               4 * DBL_EPSILON * fabs(rows->y[exact_row])) {
      out->conflict[0] = min_size(row, exact_row) + 1;
      out->conflict[1] = max_size(row, exact_row) + 1;
    }
  }
  const bool is_noisy = exact_row == rows->n;
  const double mean = out->y[site] =
      is_noisy ? rows->y[first_row] + shift / precision : rows->y[exact_row];
  out->relative_noise[site] = is_noisy ? 1 / precision : 0;
  out->within_count[group] -= is_noisy;
  out->log_noise += is_noisy ? log(precision) : 0;
  for (size_t i = first; i < end; i++) {
    const size_t row = get_sorted_row(rows, i);
    if (rows->relative_noise[row] > 0) {
      out->within_count[group]++;
      out->within_squares[group] +=
          (rows->y[row] - mean) * (rows->y[row] - mean) / rows->relative_noise[row];
      out->log_noise += log(rows->relative_noise[row]);
    }
  }
}

void merge_sites(const gp_rows *rows, gp_sites *out) {
  for (size_t first = 0, end = 0, site = 0; first < rows->used_count; first = end, site++) {
    const size_t first_row = get_sorted_row(rows, first);
    prefetch_row(rows, first, rows->x);
    prefetch_row(rows, first, rows->y);
    prefetch_row(rows, first, rows->relative_noise);
    do
      out->site[get_sorted_row(rows, end++)] = (int)site + 1;
    while (end < rows->used_count && is_same_site(rows, first_row, get_sorted_row(rows, end)));
    for (size_t j = 0; j < rows->d; j++)
      out->x[site + j * out->count] = rows->x[first_row + j * rows->n];
    out->first_row[site] = (int)first_row + 1;
    out->y[site] = rows->y[first_row];
    out->relative_noise[site] = rows->relative_noise[first_row];
    if (end - first > 1)
      merge_replicates(rows, first, end, site, out);
  }
}
