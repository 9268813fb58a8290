#include "additive/prior.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "kernel/matrix.h"

status prior_factorize_kernel(const context *ctx, const context *memory, additive_term *term) {
  const size_t m = term->width, mark = ctx->mark(ctx);
  double *matrix = ALLOCATE(ctx, double, m *(2 * m + 1)), *factor = matrix + m * m,
         *residual = factor + m * m;
  kernel_fill_matrix(ctx, term->kernel, term->knots, term->knots, true, matrix, m);
  symmetrize_from_lower(m, matrix, m);
  double trace = 0;
  for (size_t i = 0; i < m; i++)
    trace += residual[i] = matrix[i + i * m];
  const double tolerance = fmax(MAX_TRUNCATION_ERROR / term->precision, 4 * DBL_EPSILON * trace);
  term->pivots = ALLOCATE(memory, int, m);
  size_t rank = 0;
  for (; rank < m; rank++) {
    size_t pivot = 0;
    for (size_t i = 1; i < m; i++)
      pivot = residual[i] > residual[pivot] ? i : pivot;
    if (!(residual[pivot] > (rank == 0 ? 0 : tolerance)))
      break;
    double *column = memcpy(factor + rank * m, matrix + pivot * m, m * sizeof *column);
    multiply_matrices(ctx, PLAIN, TRANSPOSED, m, 1, rank, -1, factor, m, factor + pivot, m, 1,
                      column, m);
    scale_vector(ctx->isa, m, 1 / sqrt(residual[pivot]), column);
    add_products(ctx->isa, m, -1, column, column, residual);
    residual[pivot] = 0;
    term->pivots[rank] = (int)pivot;
  }
  term->rank = rank;
  term->cholesky = ALLOCATE(memory, double, rank *m);
  transpose_matrix(m, rank, factor, m, term->cholesky, rank);
  ctx->release(ctx, mark);
  return isfinite(trace) ? STATUS_OK : STATUS_NOT_FINITE;
}

/* Centres along the middle index of an array with dimensions (rows, inner, size, outer). With c the
 * marginal of `means`, P = I - 1 c' multiplies values, and its transpose functionals. */
static void centre_fibres(const context *ctx, const additive_term *term, transposition trans_p,
                          size_t rows, size_t inner, size_t size, double *array) {
  const size_t mark = ctx->mark(ctx), length = rows * inner;
  double *marginal = allocate_zeros(ctx, size), *sums = ALLOCATE(ctx, double, length);
  for (size_t i = 0; i < term->width; i++)
    marginal[i / inner % size] += term->means[i];
  for (double *fibres = array; fibres < array + rows * term->width; fibres += length * size) {
    memset(sums, 0, length * sizeof *sums);
    for (size_t j = 0; j < size; j++)
      add_multiple(ctx->isa, length, trans_p == PLAIN ? marginal[j] : 1, fibres + j * length, sums);
    for (size_t j = 0; j < size; j++)
      add_multiple(ctx->isa, length, trans_p == PLAIN ? -1 : -marginal[j], sums,
                   fibres + j * length);
  }
  ctx->release(ctx, mark);
}

static void centre_term(const context *ctx, const additive_term *term, transposition trans_p,
                        size_t rows, double *array) {
  if (term->centring == CENTRING_TERM)
    centre_fibres(ctx, term, trans_p, rows, 1, term->width, array);
  for (size_t j = 0, inner = 1; term->centring == CENTRING_AXES && j < term->axis_count;
       inner *= term->axes[j++].size)
    centre_fibres(ctx, term, trans_p, rows, inner, term->axes[j].size, array);
}

static void solve_collocation(const context *ctx, const additive_term *term, transposition trans_b,
                              size_t rows, double *array) {
  size_t inner = 1;
  for (const axis *a = term->axes; a < term->axes + term->axis_count; inner *= a++->size)
    axis_solve(ctx->isa, a, trans_b, rows * inner, term->width / inner / a->size, array);
}

void prior_interpolate_values(const context *ctx, const additive_term *term, size_t rows,
                              double *values) {
  centre_term(ctx, term, PLAIN, rows, values);
  solve_collocation(ctx, term, PLAIN, rows, values);
}

void prior_convert_to_values(const context *ctx, const additive_term *term, bool is_centred,
                             size_t rows, double *functionals) {
  solve_collocation(ctx, term, TRANSPOSED, rows, functionals);
  if (is_centred)
    centre_term(ctx, term, TRANSPOSED, rows, functionals);
}

void prior_convert_to_coefficients(const context *ctx, const additive_term *term, size_t rows,
                                   double *functionals) {
  size_t inner = 1;
  for (const axis *a = term->axes; a < term->axes + term->axis_count; inner *= a++->size)
    axis_multiply_transposed(ctx->isa, a, rows * inner, term->width / inner / a->size, functionals);
}

void prior_set_loadings(const context *memory, additive_term *term) {
  if (term->grouping) {
    term->rank = term->width;
    term->loadings = ALLOCATE(memory, double, term->width * term->width);
    transpose_matrix(term->width, term->width, term->grouping->root, term->width, term->loadings,
                     term->width);
  } else {
    term->loadings = copy_doubles(memory, term->rank * term->width, term->cholesky);
    prior_interpolate_values(memory, term, term->rank, term->loadings);
  }
}

typedef struct {
  size_t order, count;
  double *matrices;
} derivative_job;

static void store_derivatives(const void *data, const strip *s) {
  const derivative_job *job = data;
  for (size_t k = 0; k < job->count; k++)
    memcpy(job->matrices + s->first + (s->column + k * job->order) * job->order,
           s->gradient + k * STRIP_LENGTH, s->count * sizeof(double));
}

/* K = L diag(v) L' = R R'. Its derivative in log v_j is R_j R_j', and that in L_ij is
 * sqrt(v_j) (e_i R_j' + R_j e_i'). */
static void differentiate_grouping(const grouping *g, double *matrices) {
  const size_t m = g->width;
  double *offdiagonal = matrices + m * m * m;
  for (size_t j = 0; j < m; j++) {
    const double *root = g->root + j * m;
    for (size_t k = 0; k < m * m; k++)
      matrices[k + j * m * m] = root[k % m] * root[k / m];
    for (size_t i = j + 1; i < m; i++, offdiagonal += m * m)
      for (size_t k = 0; k < m; k++) {
        offdiagonal[i + k * m] += root[j] * root[k];
        offdiagonal[k + i * m] += root[j] * root[k];
      }
  }
}

double *prior_compute_derivatives(const context *ctx, const additive_term *term) {
  const size_t m = term->width;
  const derivative_job job = {m, term->parameter_count,
                              allocate_zeros(ctx, m * m * term->parameter_count)};
  if (term->grouping) {
    differentiate_grouping(term->grouping, job.matrices);
    return job.matrices;
  }
  kernel_traverse_matrix(
      ctx, term->kernel,
      &(matrix_traversal){term->knots, term->knots, true, true, store_derivatives, &job});
  for (size_t k = 0; k < job.count; k++)
    symmetrize_from_lower(m, job.matrices + k * m * m, m);
  return job.matrices;
}
