/* The low-rank solver: A = Phi Phi' + D, where every row's relative residual variance is at most
 * `tolerance`. The basis is selected on a sample and checked on all rows. One blocked pass over the
 * rows computes the Gram matrix of D^-1/2 [Phi V]. All other operations, including gradients, use
 * rank by rank matrices, with M = I + Phi'D^-1 Phi.
 *
 * V'A^-1 V is the minimum over C of |D^-1/2 (V - Phi C)|^2 + |C|^2. With small noise it suffers
 * cancellation in the Gram matrix, so a second pass uses the residual of V from the first. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "base/parallel.h"
#include "kernel/matrix.h"
#include "solver/basis.h"
#include "solver/solver.h"

enum { BLOCK = 2048 };

typedef struct {
  const gp_problem *problem;
  const store *store;
  const context *memory; /* owns the parameter-dependent arrays */
  size_t n, q;
  basis basis;
  double *posterior;    /* the Cholesky factor of M */
  double *coefficients; /* M^-1 Phi'D^-1 V, rank by q */
  double *centre;       /* rank by q: the coefficients of the fit subtracted from V */
  double *grams;        /* per group, of D^-1/2 [Phi, V - Phi centre] */
  double *counts;       /* per group: the row count, then the sum of noise_i / D_i */
  double log_noise;     /* log det D */
} low_rank;

static void *low_rank_open(const context *ctx, const gp_problem *problem, const store *s) {
  low_rank *self = ALLOCATE(ctx, low_rank, 1);
  *self =
      (low_rank){problem, s, ctx->create_child(ctx), problem->x.n, problem->p + 1, .grams = NULL};
  return self;
}

static void exchange_fit(const context *ctx, low_rank *self, bool save) {
  const store *s = self->store;
  exchange_basis(ctx, s, save, self->problem->x, &self->basis);
  const size_t r = self->basis.rank;
  exchange_doubles(s, save, "posterior", r * r, &self->posterior);
  exchange_doubles(s, save, "coefficients", r * self->q, &self->coefficients);
}

static void low_rank_save(const context *ctx, void *self, gp_accuracy *out) {
  (void)out;
  exchange_fit(ctx, self, true);
}

static void *low_rank_load(const context *ctx, const gp_problem *problem, const store *s) {
  low_rank *self = low_rank_open(ctx, problem, s);
  exchange_fit(ctx, self, false);
  return self;
}

/* Workspace for one block of rows: [Phi V], and per row the prior variance, the residual variance
 * and 1/sqrt(D). */
typedef struct {
  context loop_ctx;
  size_t leading;
  double *columns, *prior, *residual_variance, *weight;
} block;

static block allocate_block(const context *ctx, const low_rank *self, size_t rows) {
  const size_t leading = round_up(rows, MAX_LANES) + MAX_LANES; /* not a power of two */
  double *buffer = ALLOCATE(ctx, double, leading *(self->basis.rank + self->q + 3));
  return (block){with_blas_interleaving(ctx, 0),
                 leading,
                 buffer + 3 * leading,
                 buffer,
                 buffer + leading,
                 buffer + 2 * leading};
}

static void fill_features(const low_rank *self, const kernel *k, const block *b, points x) {
  kernel_compute_diagonal(&b->loop_ctx, k, x, b->prior);
  basis_compute_features(&b->loop_ctx, k, &self->basis, x, b->columns, b->leading, b->prior,
                         b->residual_variance);
}

/* Fills `b` with up to BLOCK consecutive rows of one group, from `first`. Returns the row count. */
static size_t fill_rows(const low_rank *self, const block *b, size_t first) {
  const gp_problem *problem = self->problem;
  size_t count = 1;
  while (count < min_size(BLOCK, self->n - first) &&
         problem_get_group(problem, first + count) == problem_get_group(problem, first))
    count++;
  fill_features(self, problem->kernel, b, points_slice(problem->x, first, count));
  for (size_t i = 0; i < count; i++) {
    b->weight[i] = 1 / sqrt(problem_compute_diagonal(problem, first + i, b->prior[i]));
    for (size_t j = 0; j < self->q; j++)
      b->columns[i + (self->basis.rank + j) * b->leading] =
          problem_get_entry(problem, first + i, j);
  }
  b->loop_ctx.poll();
  return count;
}

/* Subtracts Phi C from the block's columns of V. */
static void subtract_fit(const context *ctx, const low_rank *self, const block *b, size_t rows,
                         const double *c) {
  const size_t r = self->basis.rank;
  multiply_matrices(ctx, PLAIN, PLAIN, rows, self->q, r, -1, b->columns, b->leading, c, r, 1,
                    b->columns + r * b->leading, b->leading);
}

/* Computes the Gram matrices and log det D. Appends rows that exceed the tolerance to
 * `candidates`. */
static void accumulate_grams(const context *ctx, void *state, size_t *candidates, size_t *count) {
  low_rank *self = state;
  const gp_problem *problem = self->problem;
  const size_t size = self->basis.rank + self->q, mark = ctx->mark(ctx),
               round_limit = *count + MAX_ADDED_PER_ROUND;
  const size_t max_added_per_block = ceil_div(MAX_ADDED_PER_ROUND, ceil_div(self->n, BLOCK));
  const block b = allocate_block(ctx, self, min_size(BLOCK, self->n));
  self->grams = allocate_zeros(self->memory, problem->group_count * size * size);
  self->counts = allocate_zeros(self->memory, 2 * problem->group_count);
  self->log_noise = 0;
  for (size_t first = 0, rows = 0; first < self->n; first += rows) {
    const size_t g = problem_get_group(problem, first),
                 block_limit = min_size(round_limit, *count + max_added_per_block);
    rows = fill_rows(self, &b, first);
    for (size_t i = 0; i < rows; i++) {
      self->log_noise -= 2 * log(b.weight[i]);
      self->counts[2 * g]++;
      self->counts[2 * g + 1] += problem_get_noise(problem, first + i) * b.weight[i] * b.weight[i];
      if (b.residual_variance[i] > problem->tolerance * b.prior[i] && *count < block_limit)
        candidates[(*count)++] = first + i;
    }
    if (self->centre)
      subtract_fit(ctx, self, &b, rows, self->centre);
    for (size_t j = 0; j < size; j++)
      multiply_elementwise(ctx->isa, rows, b.weight, b.columns + j * b.leading);
    update_symmetric_rank_k(ctx, TRANSPOSED, size, rows, 1, b.columns, b.leading, 1,
                            self->grams + g * size * size, size);
  }
  ctx->release(ctx, mark);
}

/* V'A^-1 V is the Schur complement of M in the full Gram matrix. `cancellation_ratio` is the
 * largest factor by which a diagonal entry decreases, and so by which its relative error grows. */
static status eliminate_features(const context *ctx, low_rank *self, gp_whitened *out,
                                 double *cancellation_ratio) {
  const size_t r = self->basis.rank, q = self->q, size = r + q;
  double *gram = allocate_zeros(self->memory, size * size), *cross = gram + r;
  double *trailing_block = cross + r * size;
  for (size_t g = 0; g < self->problem->group_count; g++)
    add_multiple(ctx->isa, size * size, 1, self->grams + g * size * size, gram);
  for (size_t i = 0; i < r; i++) { /* the term |C|^2 */
    gram[i + i * size] += 1;
    for (size_t j = 0; self->centre && j < q; j++)
      cross[j + i * size] -= self->centre[i + j * r];
  }
  if (self->centre)
    update_symmetric_rank_k(ctx, TRANSPOSED, q, r, 1, self->centre, r, 1, trailing_block, size);

  const context serial_ctx = with_blas_interleaving(ctx, 0);
  if (cholesky_factorize(&serial_ctx, r, gram, size) != STATUS_OK)
    return STATUS_NOT_POSITIVE_DEFINITE;
  out->log_determinant = self->log_noise + cholesky_compute_log_determinant(r, gram, size);
  solve_triangular_right(ctx, TRANSPOSED, r, gram, size, q, cross, size);
  copy_lower_triangle(q, trailing_block, size, out->gram, q);
  update_symmetric_rank_k(ctx, PLAIN, q, r, -1, cross, size, 1, out->gram, q);
  *cancellation_ratio = 1;
  for (size_t j = 0; j < q; j++)
    *cancellation_ratio =
        fmax(*cancellation_ratio, trailing_block[j + j * size] / fabs(out->gram[j + j * q]));

  solve_triangular_right(ctx, PLAIN, r, gram, size, q, cross, size);
  self->posterior = allocate_zeros(self->memory, r * r);
  self->coefficients = ALLOCATE(self->memory, double, r *q);
  copy_lower_triangle(r, gram, size, self->posterior, r);
  for (size_t j = 0; j < q; j++)
    for (size_t i = 0; i < r; i++)
      self->coefficients[i + j * r] =
          cross[j + i * size] + (self->centre ? self->centre[i + j * r] : 0);
  return STATUS_OK;
}

/* A relative error e in V'A^-1 V changes -2 log L by n e. */
static const double MAX_LIKELIHOOD_ERROR = 1e-4;

static status low_rank_factor(const context *ctx, void *state, bool same_kernel, gp_whitened *out) {
  (void)same_kernel;
  low_rank *self = state;
  const gp_problem *problem = self->problem;
  const context *memory = self->memory;
  memory->release(memory, 0);
  self->centre = NULL;
  if (basis_select_pivots(ctx, memory, problem, accumulate_grams, self, &self->basis) != STATUS_OK)
    return STATUS_PRECISION;
  double cancellation_ratio = 1;
  const status elimination_status = eliminate_features(ctx, self, out, &cancellation_ratio);
  if (elimination_status != STATUS_OK ||
      (double)self->n * DBL_EPSILON * cancellation_ratio < MAX_LIKELIHOOD_ERROR)
    return elimination_status;
  self->centre = self->coefficients;
  accumulate_grams(ctx, self, ALLOCATE(memory, size_t, MAX_ADDED_PER_ROUND), &(size_t){0});
  return eliminate_features(ctx, self, out, &cancellation_ratio);
}

/* Overwrites the block's features with Phi M^-T/2, and adds the squared row norms to `sums`. */
static void add_posterior_variance(const context *ctx, const low_rank *self, const block *b,
                                   size_t rows, double *sums) {
  const size_t r = self->basis.rank;
  solve_triangular_right(ctx, TRANSPOSED, r, self->posterior, r, rows, b->columns, b->leading);
  for (const double *column = b->columns; column < b->columns + r * b->leading;
       column += b->leading)
    add_products(ctx->isa, rows, 1, column, column, sums);
}

static void low_rank_solve(const context *ctx, void *state, double *weights, double *diagonal) {
  const low_rank *self = state;
  const size_t n = self->n, r = self->basis.rank, mark = ctx->mark(ctx);
  const block b = allocate_block(ctx, self, min_size(BLOCK, n));
  double *residuals = b.columns + r * b.leading;
  for (size_t first = 0, rows = 0; first < n; first += rows) {
    rows = fill_rows(self, &b, first);
    subtract_fit(ctx, self, &b, rows, self->coefficients);
    memset(b.residual_variance, 0, rows * sizeof(double));
    if (diagonal)
      add_posterior_variance(ctx, self, &b, rows, b.residual_variance);
    for (size_t i = 0; i < rows; i++) {
      const double precision = b.weight[i] * b.weight[i];
      for (size_t j = 0; j < self->q; j++)
        weights[first + i + j * n] = precision * residuals[i + j * b.leading];
      if (diagonal)
        diagonal[first + i] = precision * (1 - precision * b.residual_variance[i]);
    }
  }
  ctx->release(ctx, mark);
}

/* The residual variance of the basis is included, so the sd is also correct far from the data. */
static void low_rank_condition(const context *ctx, void *state, const gp_conditional *rows) {
  const low_rank *self = state;
  const size_t m = rows->x.n, r = self->basis.rank,
               block_size = rows->covariance ? m : min_size(m, BLOCK);
  const block b = allocate_block(ctx, self, block_size);
  conditional_init_unexplained(self->problem, rows);
  for (size_t first = 0; first < m; first += block_size) {
    const size_t count = min_size(block_size, m - first);
    fill_features(self, rows->kernel, &b, points_slice(rows->x, first, count));
    multiply_matrices(ctx, PLAIN, PLAIN, count, self->q, r, -1, b.columns, b.leading,
                      self->coefficients, r, 1, rows->unexplained + first, m);
    if (rows->covariance) {
      kernel_fill_matrix(&b.loop_ctx, rows->kernel, rows->x, rows->x, true, rows->covariance, m);
      update_symmetric_rank_k(ctx, PLAIN, m, r, -1, b.columns, b.leading, 1, rows->covariance, m);
    }
    if (rows->variance) {
      memcpy(rows->variance + first, b.residual_variance, count * sizeof(double));
      add_posterior_variance(ctx, self, &b, count, rows->variance + first);
    }
    if (rows->covariance)
      update_symmetric_rank_k(ctx, PLAIN, m, r, 1, b.columns, b.leading, 1, rows->covariance, m);
    ctx->poll();
  }
}

static double low_rank_estimate_row_cost(const void *state) {
  const double rank = (double)((const low_rank *)state)->basis.rank;
  return rank * rank / 12;
}

static double compute_product_trace(size_t r, const double *a, const double *b) {
  double sum = 0;
  for (size_t j = 0; j < r; j++)
    for (size_t i = 0; i < r; i++)
      sum += a[i + j * r] * b[j + i * r];
  return sum;
}

/* With E from basis_compute_derivatives() and T = Phi'A^-1 Phi = I - M^-1, the gradient is tr(T E)
 * - c'E c, and the Fisher information is tr(T E T E'). For a noise ratio, -M^-1 G replaces T E,
 * where G is the group's Gram matrix. */
static void low_rank_compute_gradient(const context *ctx, void *state, gp_combinations c,
                                      gp_gradient *out) {
  const low_rank *self = state;
  const gp_problem *problem = self->problem;
  const size_t r = self->basis.rank, q = self->q, gram_order = r + q, matrix_size = r * r;
  const size_t kernel_parameter_count = kernel_get_gradient_size(problem->kernel),
               count = problem_count_parameters(problem);
  const size_t size = count + 1, k = c.count;
  const double *b = c.b;
  double *inverse = ALLOCATE(ctx, double, matrix_size *(2 * count + 1)),
         *derivatives = inverse + matrix_size;
  double *products = derivatives + count * matrix_size;
  double *residual = ALLOCATE(ctx, double, 2 * gram_order * k), *image = residual + gram_order * k;
  const context loop_ctx = with_blas_interleaving(ctx, 0);
  cholesky_invert(&loop_ctx, r, self->posterior, inverse, r);
  symmetrize_from_lower(r, inverse, r);
  /* [Phi V] times `residual` is the standardised residual; the first r rows of `residual` are
   * -c. */
  multiply_matrices(ctx, PLAIN, PLAIN, r, k, q, -1, self->coefficients, r, b, q, 0, residual,
                    gram_order);
  for (size_t j = 0; j < k; j++)
    memcpy(residual + r + j * gram_order, b + j * q, q * sizeof *b);
  basis_compute_derivatives(ctx, problem->kernel, &self->basis, derivatives);

  double *noise_fractions = ALLOCATE(ctx, double, count);
  for (size_t s = 0; s < count; s++) {
    double *e = derivatives + s * matrix_size, *product = products + s * matrix_size, *matrix = e,
           trace = 0;
    const size_t order = s < kernel_parameter_count ? r : gram_order,
                 g = s - kernel_parameter_count;
    if (s < kernel_parameter_count) {
      memcpy(product, e, matrix_size * sizeof *e);
    } else {
      matrix = self->grams + g * gram_order * gram_order;
      symmetrize_from_lower(gram_order, matrix, gram_order);
      if (g == 0 && self->centre) /* the kernel derivatives no longer need c */
        multiply_matrices(ctx, PLAIN, PLAIN, r, k, q, 1, self->centre, r, b, q, 1, residual,
                          gram_order);
      trace = self->counts[2 * g];
    }
    noise_fractions[s] = s < kernel_parameter_count ? 1 : self->counts[2 * g + 1] / fmax(trace, 1);
    multiply_matrices(ctx, PLAIN, PLAIN, r, r, r, -1, inverse, r, matrix, order,
                      s < kernel_parameter_count, product, r);
    multiply_matrices(ctx, PLAIN, PLAIN, order, k, order, 1, matrix, order, residual, gram_order, 0,
                      image, gram_order);
    for (size_t i = 0; i < r; i++)
      trace += product[i + i * r];
    out->information[count + s * size] = noise_fractions[s] * trace;
    for (size_t j = 0; j < k; j++)
      trace -=
          combination_get_sign(c, j) *
          compute_dot_product(ctx->isa, order, image + j * gram_order, residual + j * gram_order);
    out->gradient[s] = noise_fractions[s] * trace;
  }

  for (size_t s = 0; s < count; s++)
    for (size_t t = 0; t <= s; t++) {
      const double *first = products + s * matrix_size, *second = products + t * matrix_size;
      double entry = 0;
      if (s >= kernel_parameter_count && t < kernel_parameter_count) { /* tr(M^-1 G M^-1 E) */
        multiply_matrices(ctx, PLAIN, PLAIN, r, r, r, -1, first, r, inverse, r, 0,
                          derivatives + s * matrix_size, r);
        first = derivatives + s * matrix_size, second = derivatives + t * matrix_size;
      } else if (s == t && s >= kernel_parameter_count) {
        entry = 2 * out->information[count + s * size] / fmax(noise_fractions[s], 1e-300) -
                self->counts[2 * (s - kernel_parameter_count)];
      }
      out->information[s + t * size] = noise_fractions[s] * noise_fractions[t] *
                                       (entry + compute_product_trace(r, first, second));
    }
  out->information[count + count * size] = (double)self->n;
  symmetrize_from_lower(size, out->information, size);
  /* A change of pivots changes the objective by about the residual variance divided by the
   * noise. */
  double signal = 0;
  for (size_t g = 0; g < problem->group_count; g++)
    for (size_t i = 0; i < r; i++)
      signal += self->grams[i + i * gram_order + g * gram_order * gram_order];
  out->discontinuity = 0.01 * problem->tolerance * signal;
  out->rounding = 1e-15 * signal;
}

const gp_solver low_rank_solver = {.name = "low_rank",
                                   .open = low_rank_open,
                                   .factor = low_rank_factor,
                                   .save = low_rank_save,
                                   .load = low_rank_load,
                                   .solve = low_rank_solve,
                                   .condition = low_rank_condition,
                                   .row_cost = low_rank_estimate_row_cost,
                                   .uses_threaded_blas = true,
                                   .gradient = low_rank_compute_gradient,
                                   .lacks_period_gradient = true};
