/* The gradient is tr(W dA) with W = A^-1 - alpha alpha'. Diagonal blocks are summed directly.
 * Off-diagonal blocks of A are products of U, T and V, whose weights in the trace are twice
 *   U:  -L^-T (W - C'N Lambda) Delta - alpha m'
 *   T:  -N Lambda Delta - r m'
 *   V:  -L^-T C'N - alpha r'
 * with N and r at the block's end, and m = a - Delta r at its start.
 *
 * The average information is the Gram matrix of the vectors dA alpha, whitened by the filter. The
 * backward pass adds the terms from subsequent blocks, and a second forward pass adds those from
 * preceding blocks. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/parallel.h"
#include "cyclic/cyclic.h"
#include "solver/contraction.h"

typedef struct {
  const cyclic *self;
  gp_combinations combinations;
  size_t count, kernel_parameter_count;
  const double *jacobian[BY_COUNT];
  double *sums;   /* per state and kind of derivative */
  double *alpha;  /* for the first combination, in time order */
  double *images; /* dA alpha: n by count, in time order */
  /* 1 + kernel_parameter_count by states: the sum of T V'alpha or T'U'alpha, and its derivatives */
  double *running_sums;
  gp_gradient *out;
  /* The current batch, whose diagonal blocks are contracted in parallel: */
  size_t first;
  double *weights, *traces;
} gradient_job;

typedef struct {
  double *matrices[BY_COUNT];
} generators;

static generators compute_generators(const context *ctx, const gradient_job *p, const span *s,
                                     bool is_u) {
  generators g;
  for (derivative_kind by = 0; by < BY_COUNT; by++)
    g.matrices[by] = (is_u ? span_compute_u : span_compute_v)(ctx, &p->self->expansion, s, by);
  return g;
}

/* Adds the generator `in` times `running_sums` to the block's images. Then propagates
 * `running_sums` across the block, and adds the block's rows through the generator `out`. Only U
 * depends on the variance. */
static void propagate_images(const context *ctx, const gradient_job *p, const block *b,
                             const generators *in, const generators *out, bool forwards) {
  const expansion *e = &p->self->expansion;
  const size_t m = b->size, size = e->size, n = p->self->n,
               sum_rows = 1 + p->kernel_parameter_count;
  double *images = p->images + b->first, *weighted = ALLOCATE(ctx, double, size *sum_rows);
  double *decayed = ALLOCATE(ctx, double, size), *block_contribution = ALLOCATE(ctx, double, size);
  const transposition operation = forwards ? TRANSPOSED : PLAIN;
  copy_rows(1, size, p->running_sums, sum_rows, NULL, decayed);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, m, p->kernel_parameter_count, size, 1,
                    in->matrices[BY_VARIANCE], m, p->running_sums + 1, sum_rows, 1, images, n);
  for (derivative_kind by = forwards ? BY_VARIANCE : BY_RATE; by < BY_COUNT; by++) {
    memcpy(weighted, p->jacobian[by], size * p->kernel_parameter_count * sizeof *weighted);
    for (size_t j = 0; j < p->kernel_parameter_count; j++)
      multiply_elementwise(ctx->isa, size, decayed, weighted + j * size);
    multiply_matrices(ctx, PLAIN, PLAIN, m, p->kernel_parameter_count, size, 1, in->matrices[by], m,
                      weighted, size, 1, images, n);
  }
  span_apply_transition(ctx, e, &b->rows.span, BY_RATE, operation, 1, decayed);
  span_apply_transition(ctx, e, &b->rows.span, BY_VARIANCE, operation, sum_rows, p->running_sums);
  for (derivative_kind by = 0; by < BY_COUNT; by++) {
    multiply_matrices(ctx, TRANSPOSED, PLAIN, size, 1, m, 1, out->matrices[by], m,
                      p->alpha + b->first, m, 0, block_contribution, size);
    for (size_t i = 0; i < size; i++) {
      const double increment =
          by == BY_RATE ? block_contribution[i] + decayed[i] : block_contribution[i];
      p->running_sums[i * sum_rows] += by == BY_VARIANCE ? increment : 0;
      for (size_t j = 0; (by != BY_VARIANCE || !forwards) && j < p->kernel_parameter_count; j++)
        p->running_sums[1 + j + i * sum_rows] += increment * p->jacobian[by][i + j * size];
    }
  }
}

/* Returns x b, where `x` is `rows` by q. With `apply_signs`, the negated combinations change
 * sign. */
static double *combine_columns(const context *ctx, const gradient_job *p, size_t rows,
                               const double *x, bool apply_signs) {
  const gp_combinations c = p->combinations;
  double *out = ALLOCATE(ctx, double, rows *c.count);
  multiply_matrices(ctx, PLAIN, PLAIN, rows, c.count, p->self->q, 1, x, rows, c.b, p->self->q, 0,
                    out, rows);
  scale_vector(ctx->isa, apply_signs * c.negated * rows, -1, out + (c.count - c.negated) * rows);
  return out;
}

/* Stores the diagonal block of W for contract_block(), and returns alpha for each combination. */
static double *store_weights(const context *ctx, const gradient_job *p, size_t index,
                             const block *b, const smoothed_block *s) {
  const size_t m = b->size, positive_count = p->combinations.count - p->combinations.negated;
  double *alpha = combine_columns(ctx, p, m, s->errors, false),
         *w = p->weights + (index - p->first) * cyclic_get_block_matrix_size(p->self);
  solve_triangular_left(ctx, TRANSPOSED, m, b->factor, m, p->combinations.count, alpha, m);
  memcpy(p->alpha + b->first, alpha, m * sizeof *alpha);
  memcpy(w, cyclic_compute_inverse_block(ctx, p->self, b, s), m * m * sizeof *w);
  for (size_t i = 0; i < m; i++)
    p->out->discontinuity += w[i + i * m];
  update_symmetric_rank_k(ctx, PLAIN, m, positive_count, -1, alpha, m, 1, w, m);
  update_symmetric_rank_k(ctx, PLAIN, m, p->combinations.negated, 1, alpha + positive_count * m, m,
                          1, w, m);
  return alpha;
}

static void contract_block(const context *ctx, const void *data, size_t i) {
  const gradient_job *p = data;
  const cyclic *self = p->self;
  const points x = cyclic_get_block_times(self, p->first + i);
  const size_t first = (p->first + i) * self->block_rows;
  const double *w = p->weights + i * cyclic_get_block_matrix_size(self);
  double *z = allocate_zeros(ctx, contraction_get_stride(x.n)),
         *jitter = ALLOCATE(ctx, double, x.n);
  for (size_t j = 0; j < x.n; j++)
    z[j] = p->alpha[first + j], jitter[j] = self->problem->jitter;
  const contraction result =
      contract_kernel(ctx, self->problem, x, &(trace_weights){w, z, 0, jitter, 0, NULL});
  for (size_t j = 0; j < x.n; j++)
    contract_noise(self->problem, &result, self->rows[first + j], j, w[j + j * x.n], z[j]);
  memcpy(p->traces + i * p->count, result.traces, p->count * sizeof(double));
  for (size_t j = 0; j < p->count; j++)
    add_multiple(ctx->isa, x.n, 1, result.images + j * result.stride,
                 p->images + first + j * self->n);
}

/* Subtracts from each state's sum twice the dot product of its columns in `weights` and
 * `derivative`. */
static void subtract_column_products(const context *ctx, const gradient_job *p, derivative_kind by,
                                     size_t rows, const double *weights, const double *derivative) {
  const size_t size = p->self->expansion.size;
  for (size_t j = 0; j < size; j++)
    p->sums[j + by * size] -=
        2 * compute_dot_product(ctx->isa, rows, weights + j * rows, derivative + j * rows);
}

static void process_block_backward(const context *ctx, const gradient_job *p, size_t index,
                                   const double *end_state, double *start_state) {
  const cyclic *self = p->self;
  const block b = cyclic_load_block(ctx, self, index);
  const smoothed_block s = smooth_block(ctx, self, &b, end_state);
  cyclic_step_backward(ctx, self, &b, &s, start_state);
  const size_t m = b.size, q = self->q, size = self->expansion.size, k = p->combinations.count;
  const double *boundary = self->forward_states + index * cyclic_get_boundary_size(self),
               *delta = boundary + q * size;
  const double *alpha = store_weights(ctx, p, index, &b, &s),
               *r = combine_columns(ctx, p, size, end_state, true);
  double *mean = combine_columns(ctx, p, size, boundary, true);
  multiply_matrices(ctx, PLAIN, PLAIN, size, k, size, -1, delta, size,
                    combine_columns(ctx, p, size, start_state, true), size, 1, mean, size);

  double *u_weights = ALLOCATE(ctx, double, 2 * m * size), *v_weights = u_weights + m * size;
  multiply_matrices(ctx, PLAIN, TRANSPOSED, m, size, size, -1, s.projected + q * m, m, s.transition,
                    size, 1, s.whitened_u, m);
  multiply_matrices(ctx, PLAIN, PLAIN, m, size, size, 1, s.whitened_u, m, delta, size, 0, u_weights,
                    m);
  memcpy(v_weights, s.projected + q * m, m * size * sizeof *v_weights);
  solve_triangular_left(ctx, TRANSPOSED, m, b.factor, m, 2 * size, u_weights, m);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, m, size, k, 1, alpha, m, mean, size, 1, u_weights, m);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, m, size, k, 1, alpha, m, r, size, 1, v_weights, m);
  double *t_weights = ALLOCATE(ctx, double, size *size),
         *t_derivative = create_identity_rows(ctx, size, size);
  multiply_matrices(ctx, PLAIN, PLAIN, size, size, size, 1, delta, size, s.propagated + q * size,
                    size, 0, t_weights, size);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, size, size, k, 1, mean, size,
                    combine_columns(ctx, p, size, end_state, false), size, 1, t_weights, size);
  span_apply_transition(ctx, &self->expansion, &b.rows.span, BY_RATE, TRANSPOSED, size,
                        t_derivative);

  const generators u = compute_generators(ctx, p, &b.rows.span, true),
                   v = compute_generators(ctx, p, &b.rows.span, false);
  subtract_column_products(ctx, p, BY_RATE, size, t_weights, t_derivative);
  for (derivative_kind by = 0; by < BY_COUNT; by++) {
    subtract_column_products(ctx, p, by, m, u_weights, u.matrices[by]);
    if (by != BY_VARIANCE)
      subtract_column_products(ctx, p, by, m, v_weights, v.matrices[by]);
  }
  propagate_images(ctx, p, &b, &v, &u, false);
}

/* `means` is the filter's a for the images: count + 1 by the states. */
static void process_block_forward(const context *ctx, const gradient_job *p, size_t index,
                                  double *means) {
  const cyclic *self = p->self;
  const block b = cyclic_load_block(ctx, self, index);
  const size_t m = b.size, q = self->q, size = self->expansion.size,
               information_order = p->count + 1;
  const generators u = compute_generators(ctx, p, &b.rows.span, true),
                   v = compute_generators(ctx, p, &b.rows.span, false);
  propagate_images(ctx, p, &b, &u, &v, true);
  double *errors = allocate_zeros(ctx, information_order * m);
  transpose_matrix(m, p->count, p->images + b.first, self->n, errors, information_order);
  for (size_t i = 0; i < m; i++) /* for the variance dA = A, and A alpha is the residual */
    for (size_t j = 0; j < q; j++)
      errors[p->count + i * information_order] +=
          p->combinations.b[j] * problem_get_entry(self->problem, self->rows[b.first + i], j);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, information_order, m, size, -1, means,
                    information_order, b.rows.u, m, 1, errors, information_order);
  solve_triangular_right(ctx, TRANSPOSED, m, b.factor, m, information_order, errors,
                         information_order);
  update_symmetric_rank_k(ctx, PLAIN, information_order, m, 1, errors, information_order, 1,
                          p->out->information, information_order);
  span_apply_transition(ctx, &self->expansion, &b.rows.span, BY_VARIANCE, TRANSPOSED,
                        information_order, means);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, information_order, size, m, 1, errors,
                    information_order, b.whitened + q, q + size, 1, means, information_order);
}

void cyclic_compute_gradient(const context *parallel_ctx, void *state, gp_combinations c,
                             gp_gradient *out) {
  const cyclic *self = state;
  const context serial_ctx = with_single_thread(parallel_ctx), *ctx = &serial_ctx;
  const size_t count = problem_count_parameters(self->problem),
               kernel_parameter_count = kernel_get_gradient_size(self->problem->kernel);
  const size_t size = self->expansion.size, boundary_length = cyclic_get_boundary_size(self),
               information_order = count + 1;
  const size_t batch_size = cyclic_get_batch_size(self);
  gradient_job p = {self,
                    c,
                    count,
                    kernel_parameter_count,
                    {NULL},
                    allocate_zeros(ctx, BY_COUNT * size),
                    ALLOCATE(ctx, double, self->n),
                    allocate_zeros(ctx, self->n * count),
                    allocate_zeros(ctx, (1 + kernel_parameter_count) * size),
                    out,
                    0,
                    ALLOCATE(ctx, double, batch_size *cyclic_get_block_matrix_size(self)),
                    ALLOCATE(ctx, double, batch_size *count)};
  for (derivative_kind by = 0; by < BY_COUNT; by++)
    p.jacobian[by] = expansion_compute_jacobian(ctx, &self->expansion, kernel_parameter_count, by);
  double *boundaries = allocate_zeros(ctx, 2 * boundary_length),
         *means = allocate_zeros(ctx, information_order * size);
  memset(out->gradient, 0, count * sizeof(double));
  memset(out->information, 0, information_order * information_order * sizeof(double));
  out->discontinuity = 0;
  const size_t mark = ctx->mark(ctx);
  for (size_t end = self->block_count; end > 0; end = p.first) {
    p.first = end - min_size(end, batch_size);
    for (size_t index = end; index-- > p.first; ctx->release(ctx, mark))
      process_block_backward(ctx, &p, index, boundaries + index % 2 * boundary_length,
                             boundaries + (index + 1) % 2 * boundary_length);
    parallel_run_steps(parallel_ctx, end - p.first, cyclic_estimate_block_cost(self),
                       contract_block, &p);
    for (size_t i = 0; i < end - p.first; i++)
      add_multiple(ctx->isa, count, 1, p.traces + i * count, out->gradient);
  }
  memset(p.running_sums, 0, (1 + kernel_parameter_count) * size * sizeof(double));
  for (size_t index = 0; index < self->block_count; index++) {
    process_block_forward(ctx, &p, index, means);
    ctx->release(ctx, mark);
    ctx->poll();
  }
  for (derivative_kind by = 0; by < BY_COUNT; by++)
    multiply_matrices(ctx, TRANSPOSED, PLAIN, kernel_parameter_count, 1, size, 1, p.jacobian[by],
                      size, p.sums + by * size, size, 1, out->gradient, kernel_parameter_count);
  symmetrize_from_lower(information_order, out->information, information_order);
  /* An error in A, from rounding or a dropped harmonic, changes the objective by that error times
   * tr A^-1. */
  out->rounding = 4 * DBL_EPSILON * out->discontinuity;
  out->discontinuity *= self->problem->tolerance;
}
