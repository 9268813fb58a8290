#include "base/anderson.h"

#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"

/* The number of differences kept. */
enum { DEPTH = 5 };

/* Relative ridge on the normal equations, whose columns become collinear near convergence. */
static const double RIDGE = 1e-8;

anderson anderson_create(const context *ctx, size_t size) {
  return (anderson){.size = size,
                    .residuals = ALLOCATE(ctx, double, size *DEPTH),
                    .values = ALLOCATE(ctx, double, size *DEPTH),
                    .last_residual = allocate_zeros(ctx, size),
                    .last_value = allocate_zeros(ctx, size)};
}

static void record_iterate(anderson *self, const double *value, const double *x) {
  const size_t size = self->size, first = (self->iterate_count + DEPTH - 1) % DEPTH * size;
  for (size_t i = 0; i < size; i++) {
    self->residuals[first + i] = value[i] - x[i] - self->last_residual[i];
    self->values[first + i] = value[i] - self->last_value[i];
    self->last_residual[i] = value[i] - x[i];
    self->last_value[i] = value[i];
  }
}

void anderson_step(const context *ctx, anderson *self, const double *weights, const double *value,
                   double *x) {
  record_iterate(self, value, x);
  const size_t size = self->size, count = min_size(self->iterate_count++, DEPTH);
  double gram[DEPTH * DEPTH], c[DEPTH], *weighted = x;
  for (size_t j = 0; j < count; j++) {
    memcpy(weighted, self->residuals + j * size, size * sizeof *x);
    multiply_elementwise(ctx->isa, size, weights, weighted);
    c[j] = compute_dot_product(ctx->isa, size, weighted, self->last_residual);
    for (size_t i = j; i < count; i++)
      gram[i + j * DEPTH] =
          compute_dot_product(ctx->isa, size, weighted, self->residuals + i * size);
    gram[j + j * DEPTH] *= 1 + RIDGE;
  }
  memcpy(x, value, size * sizeof *x);
  if (count == 0 || cholesky_factorize(ctx, count, gram, DEPTH) != STATUS_OK)
    return;
  solve_triangular_left(ctx, PLAIN, count, gram, DEPTH, 1, c, DEPTH);
  solve_triangular_left(ctx, TRANSPOSED, count, gram, DEPTH, 1, c, DEPTH);
  for (size_t j = 0; j < count; j++)
    add_multiple(ctx->isa, size, -c[j], self->values + j * size, x);
}
