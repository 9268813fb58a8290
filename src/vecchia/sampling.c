#include "vecchia/sampling.h"

#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "kernel/matrix.h"
#include "solver/draws.h"
#include "vecchia/factors.h"

static size_t find_nearest_region(const context *ctx, const void *state, points x, size_t point) {
  const vecchia *self = state;
  const partition *p = &self->partition;
  double *coordinates = ALLOCATE(ctx, double, x.d), distance;
  size_t index;
  embedding_map_point(&p->embedding, x, point, coordinates);
  partition_find_nearest_cells(ctx, p, (box){coordinates, coordinates}, self->block_rows, 1, &index,
                               &distance);
  return index;
}

static local_posterior compute_local_posterior(const context *ctx, const void *state, size_t index,
                                               points x) {
  const vecchia *self = state;
  const kernel *k = self->query_kernel;
  const clique *c =
      self->tree.cliques + cliques_find_leaf(&self->tree, self->partition.cells[index].first);
  const gaussian_factor knot_factor = vecchia_build_clique_factor(ctx, self, c),
                        l = vecchia_build_region_factor(ctx, self, &knot_factor, index);
  const local_posterior local = {ALLOCATE(ctx, double, x.n *x.n), l.knot_count,
                                 c->variables + self->q,
                                 vecchia_compute_cross_covariance(ctx, self, &l, x)};
  kernel_fill_matrix(ctx, k, x, x, true, local.covariance, x.n);
  vecchia_compute_kriging_weights(ctx, &l, x.n, local.weights, NULL, local.covariance);
  return local;
}

static draw_source make_draw_source(const vecchia *self) {
  size_t max_leaf_size = 0;
  for (const clique *c = self->tree.cliques; c < self->tree.cliques + self->tree.count; c++)
    max_leaf_size = max_size(max_leaf_size, c->child ? 0 : c->size);
  return (draw_source){self,
                       self->problem,
                       self->tree.variable_count,
                       max_leaf_size,
                       vecchia_estimate_factor_cost(self, 10 * self->block_rows),
                       find_nearest_region,
                       compute_local_posterior};
}

void vecchia_draw(const context *ctx, void *state, const gp_conditional *rows, size_t draws,
                  normal_source *normals, double *out) {
  const vecchia query_state = vecchia_with_query_kernel(ctx, state, rows->kernel),
                *self = &query_state;
  const points x = rows->x;
  const draw_source source = make_draw_source(self);
  const size_t latent_count = source.latent_count;
  double *values = allocate_zeros(ctx, draws * (latent_count + x.n));
  normals(draws * (latent_count - self->q + x.n), values + draws * self->q);
  cliques_solve_backward(ctx, &self->tree, draws, values);
  draw_in_blocks(ctx, &source, x, PLAIN, draws, values);
  transpose_matrix(draws, x.n, values + draws * latent_count, draws, out, x.n);
}

/* Applies the transposed sampling map to `weights` (count by x.n). Returns the coefficients of the
 * independent normals, count by `*columns`. */
static double *compute_covariance_root(const context *ctx, const vecchia *self, points x,
                                       size_t count, const double *weights, size_t *columns) {
  const draw_source source = make_draw_source(self);
  double *root = allocate_zeros(ctx, count * (source.latent_count + x.n));
  memcpy(root + count * source.latent_count, weights, count * x.n * sizeof *root);
  draw_in_blocks(ctx, &source, x, TRANSPOSED, count, root);
  cliques_solve_forward(ctx, &self->tree, count, root);
  *columns = source.latent_count + x.n - self->q;
  return root + self->q * count;
}

void vecchia_compute_covariance(const context *ctx, const vecchia *self,
                                const gp_conditional *rows) {
  const size_t m = rows->x.n;
  size_t columns;
  double *root =
      compute_covariance_root(ctx, self, rows->x, m, create_identity_rows(ctx, m, m), &columns);
  conditional_set_covariance_from_root(ctx, root, columns, rows);
}

void vecchia_compute_sum_variances(const context *ctx, void *state, const gp_conditional *rows,
                                   size_t count, const double *weights, double *out) {
  const vecchia query_state = vecchia_with_query_kernel(ctx, state, rows->kernel);
  size_t columns;
  const double *root =
      compute_covariance_root(ctx, &query_state, rows->x, count, weights, &columns);
  memset(out, 0, count * sizeof *out);
  for (size_t j = 0; j < columns; j++)
    add_products(ctx->isa, count, 1, root + j * count, root + j * count, out);
}
