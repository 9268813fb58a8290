#include "sobolev/constraints.h"

#include <math.h>

#include "base/dot.h"

inequalities shape_build_inequalities(const context *ctx, const spline_space *s, size_t count,
                                      const double *shapes) {
  const size_t width = s->degree + 1, max_row_count = s->intervals * width * count;
  inequalities rows = {0, width, ALLOCATE(ctx, size_t, max_row_count),
                       ALLOCATE(ctx, double, max_row_count *width),
                       ALLOCATE(ctx, double, max_row_count)};
  for (size_t i = 0; i < s->intervals; i++)
    for (const double *shape = shapes; shape < shapes + 3 * count; shape += 3) {
      const size_t order = (size_t)shape[0];
      /* Coefficient 0 repeats the previous interval's last, so skip it. */
      for (size_t index = i > 0; index + order < width; index++) {
        double *row = rows.entries + rows.count * width;
        spline_compute_bernstein(s, i, order, index, row);
        const double norm = sqrt(compute_dot_product(ctx->isa, width, row, row));
        for (size_t k = 0; k < width; k++)
          row[k] *= shape[1] / norm;
        rows.first[rows.count] = i;
        rows.bounds[rows.count++] = shape[2] / norm;
      }
    }
  return rows;
}
