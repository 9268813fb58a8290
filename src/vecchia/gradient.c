/* By Fisher's identity, the gradient is the posterior mean of the complete-data gradient (knots
 * known), which is a sum over the factors.
 *
 * Let Z = L^-1 whiten a factor's variables, and X = I - E[w w'] for the whitened values w. With f
 * for its target variables and g for the conditioning ones, its term is
 *   tr(Z_f' (X_ff Z_f + 2 X_fg Z_g) dK).
 *
 * The complete-data information is the expectation of 2|Z_f dK Z_g'w_g|^2 + |Z_f dK Z_f'w_f|^2. It
 * is weighted by the resolution matrix I - Cov(w_f), the fraction of each target variable that the
 * data determine. */
#include "vecchia/gradient.h"

#include <float.h>
#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "solver/contraction.h"
#include "vecchia/factors.h"

typedef struct {
  const vecchia *self;
  gp_combinations combinations;
  size_t sum_count;
  double *sums; /* per clique: the gradient, the information and the squared rounding error */
  const clique *c;
  const double *covariance; /* posterior covariance of the knots of `c` */
} gradient_pass;

/* The images dK z have one column per parameter; the log variance adds K z. */
static void add_information(const context *ctx, size_t size, size_t target_count,
                            const double *whitener, const double *resolution,
                            const contraction *images, const double *w, double *information) {
  const size_t count = images->count + 1;
  double *whitened_images = ALLOCATE(ctx, double, 2 * target_count * count),
         *weighted = whitened_images + target_count * count;
  multiply_matrices(ctx, PLAIN, PLAIN, target_count, images->count, size, 1, whitener, target_count,
                    images->images, images->stride, 0, whitened_images, target_count);
  memcpy(whitened_images + target_count * images->count, w, target_count * sizeof *w);
  multiply_matrices(ctx, PLAIN, PLAIN, target_count, count, target_count, 1, resolution,
                    target_count, whitened_images, target_count, 0, weighted, target_count);
  multiply_matrices(ctx, TRANSPOSED, PLAIN, count, count, target_count, 1, whitened_images,
                    target_count, weighted, target_count, 1, information, count);
}

static void accumulate_factor(const context *ctx, const void *job, const gaussian_factor *l,
                              size_t target_count, double *sums) {
  const gradient_pass *p = job;
  const gp_problem *problem = p->self->problem;
  const size_t size = l->size, given_count = size - target_count, k = p->combinations.count,
               q = p->self->q;
  const double *whitener = vecchia_compute_whitener(ctx, l, target_count);
  double *w = ALLOCATE(ctx, double, k *size), *x = allocate_zeros(ctx, target_count * size);
  multiply_matrices(ctx, TRANSPOSED, PLAIN, k, size, q, 1, p->combinations.b, q,
                    vecchia_gather_values(ctx, p->self, p->c, l), q, 0, w, k);
  solve_triangular_right(ctx, TRANSPOSED, size, l->factor, size, k, w, k);

  multiply_matrices(ctx, PLAIN, PLAIN, target_count, l->knot_count, l->knot_count, -1, whitener,
                    target_count, p->covariance, l->knot_count, 0, x, target_count);
  solve_triangular_right(ctx, TRANSPOSED, size, l->factor, size, target_count, x, target_count);
  double *resolution = ALLOCATE(ctx, double, target_count *target_count),
         *w_target = ALLOCATE(ctx, double, target_count *k);
  for (size_t i = 0; i < target_count; i++)
    x[i + (given_count + i) * target_count] += 1;
  memcpy(resolution, x + given_count * target_count, target_count * target_count * sizeof *x);
  transpose_matrix(k, target_count, w + given_count * k, k, w_target, target_count);
  scale_vector(ctx->isa, p->combinations.negated * target_count, -1,
               w_target + (k - p->combinations.negated) * target_count);
  multiply_matrices(ctx, PLAIN, PLAIN, target_count, size, k, -1, w_target, target_count, w, k, 1,
                    x, target_count);
  add_multiple(ctx->isa, given_count * target_count, 1, x, x);
  solve_triangular_right(ctx, PLAIN, size, l->factor, size, target_count, x, target_count);

  double *whitener_transposed = ALLOCATE(ctx, double, size *target_count),
         *weights = ALLOCATE(ctx, double, size *size);
  transpose_matrix(target_count, size, whitener, target_count, whitener_transposed, size);
  multiply_matrices(ctx, PLAIN, PLAIN, size, size, target_count, 0.5, whitener_transposed, size, x,
                    target_count, 0, weights, size);
  for (size_t j = 0; j < size; j++)
    for (size_t i = j; i < size; i++)
      weights[i + j * size] += weights[j + i * size];

  /* A single vector z gives both terms of the information, since their cross term has mean zero. */
  double *z = allocate_zeros(ctx, contraction_get_stride(size)),
         *relative_nugget = ALLOCATE(ctx, double, size);
  for (size_t i = 0; i < size; i++) {
    z[i] = (i < given_count ? M_SQRT2 : 1) * w[i * k];
    relative_nugget[i] = i < l->knot_count ? KNOT_NOISE : problem->jitter;
  }
  solve_triangular_right(ctx, PLAIN, size, l->factor, size, 1, z, 1);
  const contraction result = contract_kernel(
      ctx, problem, l->x,
      &(trace_weights){weights, z, 0, relative_nugget, l->knot_count, l->knot_kernel});
  double squares = 0;
  for (size_t i = 0; i < size; i++) {
    const double diagonal = weights[i + i * size];
    squares += diagonal * diagonal;
    if (i >= l->knot_count)
      contract_noise(problem, &result, l->rows[i], i, diagonal, z[i]);
  }
  add_multiple(ctx->isa, result.count, 1, result.traces, sums);
  add_information(ctx, size, target_count, whitener, resolution, &result, w_target,
                  sums + result.count);
  sums[p->sum_count - 1] += size ? squares * pow(l->factor[0], 4) : 0;
}

static void accumulate_clique(const context *ctx, const void *job, const clique *c,
                              const double *covariance) {
  gradient_pass p = *(const gradient_pass *)job;
  if (c->child && c->eliminated_count == 0)
    return;
  p.c = c, p.covariance = covariance;
  double *sums = p.sums + (size_t)(c - p.self->tree.cliques) * p.sum_count;
  const gaussian_factor knot_factor = vecchia_build_clique_factor(ctx, p.self, c);
  accumulate_factor(ctx, &p, &knot_factor, c->eliminated_count, sums);
  if (!c->child)
    vecchia_sum_over_blocks(
        ctx, &(block_reduction){p.self, c, &knot_factor, accumulate_factor, &p, p.sum_count}, sums);
}

void vecchia_compute_gradient(const context *ctx, void *state, gp_combinations c,
                              gp_gradient *out) {
  const vecchia *self = state;
  const size_t count = problem_count_parameters(self->problem),
               information_size = (count + 1) * (count + 1);
  gradient_pass p = {self, c, count + information_size + 1, .sums = NULL};
  p.sums = allocate_zeros(ctx, self->tree.count * p.sum_count);
  cliques_visit(ctx, &self->tree, &(clique_callbacks){&p, 1, NULL, accumulate_clique, false}, NULL);
  for (size_t index = 1; index < self->tree.count; index++)
    add_multiple(ctx->isa, p.sum_count, 1, p.sums + index * p.sum_count, p.sums);
  memcpy(out->gradient, p.sums, count * sizeof(double));
  memcpy(out->information, p.sums + count, information_size * sizeof(double));
  out->rounding = 8 * DBL_EPSILON * sqrt(p.sums[p.sum_count - 1]);
}
