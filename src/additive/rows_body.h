/* The loops of rows.c, for each instruction set. */

/* The B-splines of `a` at `x`, differentiated `orders` times, and the index of the first. */
ISA_TARGET static void ISA(evaluate_splines)(const axis *a, size_t count, const double *x,
                                             const int *orders, segment *out) {
  axis_find_intervals(a, count, x, out->rows);
  for (size_t i = 0; i < count; i++) {
    const quad *taylor = (const quad *)a->polynomials + out->rows[i] * SPLINE_ORDER;
    const double u = (x[i] - a->spline.breaks[out->rows[i]]) * a->scale;
    quad *values = (quad *)out->values[i];
    if (!orders || orders[i] == 0)
      *values = taylor[0] + u * (taylor[1] + u * (taylor[2] + u * taylor[3]));
    else if (orders[i] == 1)
      *values = taylor[1] + u * (2 * taylor[2] + 3 * u * taylor[3]);
    else if (orders[i] == 2)
      *values = 2 * taylor[2] + 6 * u * taylor[3];
    else
      *values = (orders[i] == 3 ? 6.0 : 0.0) * taylor[3];
    for (int k = 0; orders && k < orders[i]; k++)
      *values *= a->scale;
  }
}

/* Adds precision a b' for each row. All rows update one block of `gram`, which stays in cache. */
ISA_TARGET static void ISA(add_outer_products)(size_t count, const double *precision,
                                               const segment *a, const segment *b, double *gram,
                                               size_t stride) {
  for (size_t i = 0; i < count; i++) {
    const quad left = *(const quad *)a->values[i] * precision[i];
    double *block = gram + a->rows[i] + b->columns[i] * stride;
    UNROLLED for (size_t k = 0; k < SPLINE_ORDER; k++) {
      *(quad *)(block + k * stride) += left * b->values[i][k];
    }
  }
}

/* Adds `factor` times the summands of a' matrix b to `sums`, for each row. */
ISA_TARGET static void ISA(add_bilinear_forms)(size_t count, double factor, const segment *a,
                                               const segment *b, const double *matrix,
                                               size_t stride, quad *sums) {
  for (size_t i = 0; i < count; i++) {
    const double *block = matrix + a->rows[i] + b->columns[i] * stride;
    quad product = *(const quad *)block * b->values[i][0];
    UNROLLED for (size_t k = 1; k < SPLINE_ORDER; k++) {
      product += *(const quad *)(block + k * stride) * b->values[i][k];
    }
    sums[i] += factor * product * *(const quad *)a->values[i];
  }
}

/* Subtracts four rows of `coefficients` times the segment from `residuals`, for each row. */
ISA_TARGET static void ISA(subtract_fits)(size_t count, const segment *a,
                                          const double *coefficients, size_t stride,
                                          segment *residuals) {
  for (size_t i = 0; i < count; i++) {
    const double *block = coefficients + a->columns[i] * stride;
    quad residual = *(const quad *)residuals->values[i];
    UNROLLED for (size_t k = 0; k < SPLINE_ORDER; k++) {
      residual -= *(const quad *)(block + k * stride) * a->values[i][k];
    }
    *(quad *)residuals->values[i] = residual;
  }
}

static const row_loops ISA(loops) = {ISA(evaluate_splines), ISA(add_outer_products),
                                     ISA(add_bilinear_forms), ISA(subtract_fits)};
