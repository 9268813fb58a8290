#include "additive/axis.h"

#include "base/dot.h"

enum { HALF_BAND = SPLINE_ORDER - 1, BAND_WIDTH = 2 * HALF_BAND + 1 };

enum { CELLS_PER_INTERVAL = 32 }; /* so few cells contain a breakpoint */

static double *get_band_entry(const axis *a, size_t i, size_t j) {
  return a->band + i * BAND_WIDTH + (HALF_BAND + j - i);
}

static size_t get_band_start(size_t i) { return i > HALF_BAND ? i - HALF_BAND : 0; }

static size_t get_band_end(const axis *a, size_t i) { return min_size(a->size, i + HALF_BAND + 1); }

/* B is totally positive, so elimination needs no pivoting (de Boor and Pinkus 1977). */
static void factorize_collocation(const context *ctx, axis *a) {
  a->band = allocate_zeros(ctx, a->size * BAND_WIDTH);
  for (size_t i = 0; i < a->size; i++) {
    const size_t interval = spline_find_interval(&a->spline, a->knots[i]);
    spline_evaluate_basis(&a->spline, interval, a->knots[i], 0, get_band_entry(a, i, interval));
  }
  for (size_t k = 0; k < a->size; k++)
    for (size_t i = k + 1; i < get_band_end(a, k); i++) {
      const double multiplier = *get_band_entry(a, i, k) /= *get_band_entry(a, k, k);
      for (size_t j = k + 1; j < get_band_end(a, k); j++)
        *get_band_entry(a, i, j) -= multiplier * *get_band_entry(a, k, j);
    }
}

static void index_cells(const context *ctx, axis *a) {
  const size_t count = CELLS_PER_INTERVAL * a->spline.intervals;
  const double *breaks = a->spline.breaks,
               width = (a->knots[a->size - 1] - breaks[0]) / (double)count;
  a->cell_intervals = ALLOCATE(ctx, unsigned, count + 1);
  for (unsigned cell = 0, interval = 0; cell <= count; cell++) {
    while (interval + 1 < a->spline.intervals && breaks[interval + 1] < breaks[0] + cell * width)
      interval++;
    a->cell_intervals[cell] = interval;
  }
}

void axis_prepare(const context *ctx, axis *a) {
  if (!a->knots)
    return;
  /* The second knot from each end is not a breakpoint. */
  const size_t intervals = a->size - HALF_BAND;
  double *breaks = copy_doubles(ctx, intervals + 1, a->knots + 1);
  breaks[0] = a->knots[0], breaks[intervals] = a->knots[a->size - 1];
  a->spline = (spline_space){HALF_BAND, intervals, breaks};
  a->scale = 1 / (breaks[intervals] - breaks[0]);
  double *unit_breaks = ALLOCATE(ctx, double, intervals + 1);
  for (size_t i = 0; i <= intervals; i++)
    unit_breaks[i] = (breaks[i] - breaks[0]) * a->scale;
  const spline_space unit_spline = {HALF_BAND, intervals, unit_breaks};
  a->polynomials = ALLOCATE(ctx, double, intervals *SPLINE_ORDER *SPLINE_ORDER);
  for (size_t i = 0; i < intervals; i++)
    for (size_t k = 0, factorial = 1; k < SPLINE_ORDER; factorial *= ++k) {
      double *column = a->polynomials + (i * SPLINE_ORDER + k) * SPLINE_ORDER;
      spline_evaluate_basis(&unit_spline, i, unit_breaks[i], k, column);
      scale_vector(ctx->isa, SPLINE_ORDER, 1 / (double)factorial, column);
    }
  factorize_collocation(ctx, a);
  index_cells(ctx, a);
}

void axis_find_intervals(const axis *a, size_t count, const double *x, size_t *intervals) {
  const double *breaks = a->spline.breaks;
  const size_t last = a->spline.intervals - 1;
  const double cell_count = (double)(CELLS_PER_INTERVAL * a->spline.intervals),
               scale = cell_count * a->scale;
  for (size_t i = 0; i < count; i++) {
    const double cell = (x[i] - breaks[0]) * scale;
    size_t interval =
        a->cell_intervals[(int)(cell > 0 ? cell < cell_count ? cell : cell_count : 0)];
    while (interval < last && breaks[interval + 1] <= x[i])
      interval++;
    intervals[i] = interval;
  }
}

/* Adds `sign` times the entries `first` to `end` of row i of the factors, or of column i, times
 * those slices of `fibres`, to slice i. */
static void add_band_products(isa instruction_set, const axis *a, transposition trans, size_t i,
                              size_t first, size_t end, double sign, size_t inner, double *fibres) {
  for (size_t j = first; j < end; j++) {
    const double entry = trans == PLAIN ? *get_band_entry(a, i, j) : *get_band_entry(a, j, i);
    add_multiple(instruction_set, inner, sign * entry, fibres + j * inner, fibres + i * inner);
  }
}

void axis_solve(isa instruction_set, const axis *a, transposition trans_b, size_t inner,
                size_t outer, double *array) {
  for (size_t k = 0; a->knots && k < outer; k++) {
    double *fibres = array + k * inner * a->size;
    for (size_t i = 0; i < a->size; i++) {
      add_band_products(instruction_set, a, trans_b, i, get_band_start(i), i, -1, inner, fibres);
      if (trans_b == TRANSPOSED)
        scale_vector(instruction_set, inner, 1 / *get_band_entry(a, i, i), fibres + i * inner);
    }
    for (size_t i = a->size; i-- > 0;) {
      add_band_products(instruction_set, a, trans_b, i, i + 1, get_band_end(a, i), -1, inner,
                        fibres);
      if (trans_b == PLAIN)
        scale_vector(instruction_set, inner, 1 / *get_band_entry(a, i, i), fibres + i * inner);
    }
  }
}

void axis_multiply_transposed(isa instruction_set, const axis *a, size_t inner, size_t outer,
                              double *array) {
  for (size_t k = 0; a->knots && k < outer; k++) {
    double *fibres = array + k * inner * a->size;
    for (size_t i = 0; i < a->size; i++)
      add_band_products(instruction_set, a, TRANSPOSED, i, i + 1, get_band_end(a, i), 1, inner,
                        fibres);
    for (size_t i = a->size; i-- > 0;) {
      scale_vector(instruction_set, inner, *get_band_entry(a, i, i), fibres + i * inner);
      add_band_products(instruction_set, a, TRANSPOSED, i, get_band_start(i), i, 1, inner, fibres);
    }
  }
}
