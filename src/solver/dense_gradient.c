/* Gradients for the dense solver, with the average information z'dA A^-1 dA z for the standardised
 * weights z. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "solver/contraction.h"
#include "solver/dense.h"

/* Sets the gradient and its rounding error for W = w - Z Z', and returns the vectors dA z. */
static double *contract_weights(const context *ctx, const dense *self, const double *w,
                                const double *z, size_t rank, gp_gradient *out) {
  const gp_problem *problem = self->problem;
  const size_t n = self->n, stride = contraction_get_stride(n);
  const context loop_ctx = dense_select_context(ctx, self, 2 * (double)n * (double)n);
  double *jitter = ALLOCATE(ctx, double, n);
  for (size_t i = 0; i < n; i++)
    jitter[i] = problem->jitter;
  const contraction result = contract_kernel(&loop_ctx, problem, problem->x,
                                             &(trace_weights){w, z, rank, jitter, 0, NULL});

  /* Rounding errors in K change the objective by about epsilon |W|, estimated from diag(w) and z.
   * Equal entries, as on the diagonal or a grid, have equal errors, which therefore add
   * linearly. */
  double weighted_norm = 0;
  for (size_t i = 0; i < n; i++) {
    double diagonal = w[i + i * n];
    weighted_norm += (fabs(diagonal) + z[i] * z[i]) * self->diagonal[i];
    for (size_t c = 0; c < rank; c++)
      diagonal -= z[i + c * stride] * z[i + c * stride];
    contract_noise(problem, &result, i, i, diagonal, z[i]);
  }
  memcpy(out->gradient, result.traces, result.count * sizeof(double));
  out->rounding = 2 * DBL_EPSILON * weighted_norm;
  return result.images;
}

void dense_compute_gradient(const context *ctx, void *state, gp_combinations c, gp_gradient *out) {
  const dense *self = state;
  const size_t n = self->n, q = self->q, stride = contraction_get_stride(n), mark = ctx->mark(ctx);
  const size_t count = problem_count_parameters(self->problem), size = count + 1;
  const size_t rank = c.count - c.negated;
  double *z = allocate_zeros(ctx, stride * c.count);
  multiply_matrices(ctx, PLAIN, PLAIN, n, c.count, q, 1, self->weights, n, c.b, q, 0, z, stride);
  cholesky_invert(ctx, n, self->factor, self->inverse, n);
  for (const double *column = z + rank * stride; column < z + c.count * stride; column += stride)
    for (size_t j = 0; j < n; j++)
      add_multiple(ctx->isa, n - j, column[j], column + j, self->inverse + j + j * n);
  double *images = contract_weights(ctx, self, self->inverse, z, rank, out);

  /* For the variance dA = A, and A z is the standardised residual. */
  double *last_row = out->information + count;
  for (size_t j = 0; j < count; j++)
    last_row[j * size] = compute_dot_product(ctx->isa, n, images + j * stride, z);
  last_row[count * size] = 0;
  for (size_t j = 0; j < q; j++)
    for (size_t i = 0; i < n; i++)
      last_row[count * size] += z[i] * c.b[j] * problem_get_entry(self->problem, i, j);
  solve_triangular_left(ctx, PLAIN, n, self->factor, n, count, images, stride);
  update_symmetric_rank_k(ctx, TRANSPOSED, count, n, 1, images, stride, 0, out->information, size);
  symmetrize_from_lower(size, out->information, size);
  ctx->release(ctx, mark);
}

/* W overwrites the Cholesky factor, so only two n by n matrices are allocated. */
void dense_compute_loo_gradient(const context *ctx, void *state, const loo_adjoint *a,
                                gp_gradient *out) {
  const dense *self = state;
  const size_t n = self->n, mark = ctx->mark(ctx);
  double *q = self->inverse, *w = self->factor, *qb = ALLOCATE(ctx, double, n);
  cholesky_invert(ctx, n, self->factor, q, n);
  update_symmetric_rank_k(ctx, PLAIN, n, self->q - 1, -1, a->z, n, 1, q, n);
  symmetrize_from_lower(n, q, n);
  for (size_t j = 0; j < n; j++) {
    const double root = sqrt(a->c[j]);
    qb[j] = compute_dot_product(ctx->isa, n, q + j * n, a->b);
    for (size_t i = 0; i < n; i++)
      q[i + j * n] *= root;
  }
  update_symmetric_rank_k(ctx, PLAIN, n, n, 1, q, n, 0, w, n);
  for (size_t j = 0; j < n; j++)
    for (size_t i = j; i < n; i++)
      w[i + j * n] -= qb[i] * a->alpha[j] + a->alpha[i] * qb[j];
  contract_weights(ctx, self, w, allocate_zeros(ctx, contraction_get_stride(n)), 0, out);
  ctx->release(ctx, mark);
}
