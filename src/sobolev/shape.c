#include "sobolev/shape.h"

#include <math.h>

#include "base/linalg.h"
#include "base/parallel.h"

enum { MAX_ITERATIONS = 200 };

typedef struct {
  const shape_problem *problem;
  const shape_variants *variants;
  double total_weight; /* sum of the site weights; normalizes all sums of squares */
  double *coefficients, *measures;
  const void *norm; /* `norm` and `workspaces` have ISA-specific types */
  void *workspaces;
} job;

static double evaluate_polynomial_derivative(const double *coefficients, size_t degree, double t,
                                             size_t order) {
  double sum = 0;
  for (size_t power = degree + 1; power-- > order;) {
    double falling_factorial = 1;
    for (size_t k = 0; k < order; k++)
      falling_factorial *= (double)(power - k);
    sum = sum * t + falling_factorial * coefficients[power];
  }
  return sum;
}

/* Returns L^-1 [B Z y] in row-major order, where L is the Cholesky factor of the covariance. */
static double *build_whitened_rows(const context *ctx, const shape_problem *problem) {
  const spline_space *s = &problem->space;
  const size_t n = problem->n, size = s->intervals + s->degree, length = size + problem->p + 1;
  double *root = ALLOCATE(ctx, double, n *n), *rows = allocate_zeros(ctx, length * n);
  for (size_t i = 0; i < n; i++) {
    const size_t interval = spline_find_interval(s, problem->t[i]);
    double *row = rows + i * length;
    spline_evaluate_basis(s, interval, problem->t[i], 0, row + interval);
    for (size_t j = 0; problem->covariates && j < problem->p; j++)
      row[size + j] = problem->covariates[j + i * problem->p];
    row[length - 1] = problem->y[i];
  }
  copy_lower_triangle(n, problem->covariance, n, root, n);
  cholesky_factorize(ctx, n, root, n);
  solve_triangular_right(ctx, TRANSPOSED, n, root, n, length, rows, length);
  return rows;
}

#define ISA_BODY "sobolev/shape_body.h"
#include "base/each_isa.h"

void fit_shapes(const context *ctx, const shape_problem *problem, const shape_variants *variants,
                double *coefficients, double *measures) {
  static void (*const solvers[ISA_COUNT])(const context *, job *) = ISA_TABLE(solve_variants);
  job work = {.problem = problem, .variants = variants};
  work.coefficients = coefficients, work.measures = measures;
  for (size_t i = 0; i < problem->n; i++)
    work.total_weight += 1 / problem->variances[i];
  context limited_context = *ctx; /* each thread needs a workspace */
  limited_context.threads = (int)min_size((size_t)ctx->threads, ceil_div(variants->count, 2));
  solvers[ctx->isa](&limited_context, &work);
}