#include "gp/cells.h"

#include <math.h>

double *merge_cells(const context *ctx, const gp_problem *problem, size_t cells_per_input,
                    size_t *cell_count, double *squares, int *cells) {
  const points x = problem->x;
  const size_t q = problem->p + 1, width = x.d + q + 1;
  double *low = ALLOCATE(ctx, double, 2 * x.d), *cells_per_unit = low + x.d;
  *cell_count = 1;
  for (size_t j = 0; j < x.d; j++) {
    double high;
    points_compute_range(x, j, low + j, &high);
    /* The offset 0.0137 prevents the points of a regular design from lying on cell boundaries. */
    cells_per_unit[j] = high > low[j] ? ((double)cells_per_input - 0.0137) / (high - low[j]) : 0;
    *cell_count *= cells_per_input;
  }
  double *sums = allocate_zeros(ctx, *cell_count * width);
  for (size_t i = 0; i < x.n; i++) {
    size_t cell = 0;
    for (size_t j = 0; j < x.d; j++)
      cell = cell * cells_per_input +
             min_size(cells_per_input - 1,
                      (size_t)((x.x[i + j * x.stride] - low[j]) * cells_per_unit[j]));
    cells[i] = (int)cell + 1;
    double *sum = sums + cell * width;
    const double weight = 1 / problem->relative_noise[i],
                 residual = problem_get_entry(problem, i, q - 1);
    for (size_t j = 0; j < x.d; j++)
      sum[j] += weight * (x.x[i + j * x.stride] - low[j]);
    for (size_t j = 0; j < problem->p; j++)
      sum[x.d + j] += weight * problem->trend[i + j * x.n];
    sum[width - 2] += weight * residual;
    sum[width - 1] += weight;
    *squares += weight * residual * residual;
  }
  for (double *sum = sums; sum < sums + *cell_count * width; sum += width) {
    const double weight = sum[width - 1];
    for (size_t j = 0; weight > 0 && j + 1 < width; j++)
      sum[j] = sum[j] / weight + (j < x.d ? low[j] : 0);
    *squares -= weight * sum[width - 2] * sum[width - 2];
  }
  return sums;
}
