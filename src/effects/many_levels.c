/* The sparse solver: any number of random effects plus a low-rank process. The columns U are the
 * features of solver/basis.h, and the inner solver is that of levels.c. */
#include <string.h>

#include "base/dot.h"
#include "base/parallel.h"
#include "effects/columns.h"
#include "effects/levels.h"
#include "kernel/matrix.h"
#include "solver/basis.h"
#include "solver/draws.h"

typedef struct {
  const context *memory;
  basis basis;
  double *prior, *residual_variance; /* per site */
} features;

static void fill_site_features(const context *ctx, columns *self) {
  const features *f = self->source_state;
  const gp_problem *problem = self->problem;
  const context loop_context = with_blas_interleaving(ctx, 0);
  columns_allocate(self, f->basis.rank);
  kernel_compute_diagonal(&loop_context, problem->kernel, problem->x, f->prior);
  basis_compute_features(&loop_context, problem->kernel, &f->basis, problem->x, self->u,
                         problem->x.n, f->prior, f->residual_variance);
}

static void list_uncovered_rows(const context *ctx, void *state, size_t *candidates,
                                size_t *count) {
  columns *self = state;
  const features *f = self->source_state;
  const size_t n = self->problem->x.n, stride = ceil_div(n, MAX_ADDED_PER_ROUND);
  fill_site_features(ctx, self);
  for (size_t i = 0; i < n; i++)
    if (f->residual_variance[i] > self->problem->tolerance * f->prior[i])
      candidates[(*count)++] = i, i += stride - 1;
}

static status refresh_features(const context *ctx, columns *self, bool same_kernel) {
  features *f = self->source_state;
  if (same_kernel && self->u)
    return STATUS_OK;
  f->memory->release(f->memory, 0);
  self->u = NULL;
  return basis_select_pivots(ctx, f->memory, self->problem, list_uncovered_rows, self, &f->basis);
}

static void fill_features(const context *ctx, const columns *self, const gp_conditional *rows,
                          double *u) {
  const features *f = self->source_state;
  const context loop_context = with_blas_interleaving(ctx, 0);
  basis_compute_features(&loop_context, rows->kernel, &f->basis, rows->x, u, rows->x.n, NULL, NULL);
}

static void add_remainder(const context *ctx, const columns *self, const gp_conditional *rows,
                          const double *u) {
  const size_t m = rows->x.n;
  double *prior = ALLOCATE(ctx, double, rows->covariance ? m *m : m);
  kernel_compute_diagonal(ctx, rows->kernel, rows->x, prior);
  add_multiple(ctx->isa, m, 1, prior, rows->variance);
  for (size_t j = 0; j < self->rank; j++)
    add_products(ctx->isa, m, -1, u + j * m, u + j * m, rows->variance);
  if (!rows->covariance)
    return;
  kernel_fill_matrix(ctx, rows->kernel, rows->x, rows->x, true, prior, m);
  update_symmetric_rank_k(ctx, PLAIN, m, self->rank, -1, u, m, 1, prior, m);
  for (size_t j = 0; j < m; j++)
    add_multiple(ctx->isa, m - j, 1, prior + j + j * m, rows->covariance + j + j * m);
}

static void condition_remainder(const context *ctx, void *state, const gp_conditional *rows) {
  const columns *self = state;
  const size_t m = rows->x.n;
  double *u = ALLOCATE(ctx, double, m * self->rank);
  memset(rows->variance, 0, m * sizeof(double));
  memset(rows->covariance, 0, m * m * sizeof(double));
  fill_features(ctx, self, rows, u);
  add_remainder(ctx, self, rows, u);
}

static void draw_remainder(const context *ctx, const columns *self, const gp_conditional *rows,
                           size_t draws, normal_source *normals, double *out) {
  static const gp_solver remainder_solver = {.condition = condition_remainder};
  columns copy = *self;
  double *remainder_draws = ALLOCATE(ctx, double, rows->x.n *draws);
  solver_draw(ctx, &remainder_solver, &copy, self->problem, rows, draws, normals, remainder_draws);
  add_multiple(ctx->isa, rows->x.n * draws, 1, remainder_draws, out);
}

static void differentiate_features(const context *ctx, const columns *self,
                                   const column_gradient *terms, double *gradient) {
  const features *f = self->source_state;
  const size_t r = self->rank;
  double *derivatives = ALLOCATE(ctx, double, r *r * self->parameter_count);
  basis_compute_derivatives(ctx, self->problem->kernel, &f->basis, derivatives);
  symmetrize_from_lower(r, terms->inverse->dense_block, r);
  for (size_t s = 0; s < self->parameter_count; s++) {
    const double *e = derivatives + s * r * r;
    gradient[s] = -compute_dot_product(ctx->isa, r * r, e, terms->inverse->dense_block);
    for (size_t j = 0; j < r; j++)
      gradient[s] += e[j + j * r];
    for (size_t k = 0; k < terms->combinations.count; k++)
      gradient[s] -= combination_get_sign(terms->combinations, k) *
                     compute_quadratic_form(r, e, r, terms->c + k * r);
    multiply_matrices(ctx, PLAIN, PLAIN, r, 1, r, 1, e, r, terms->c, r, 0, terms->images + s * r,
                      r);
  }
}

static columns *new_feature_columns(const context *ctx, const gp_problem *problem, const store *s) {
  static const column_source source = {refresh_features, fill_features, add_remainder,
                                       draw_remainder, differentiate_features};
  features *f = ALLOCATE(ctx, features, 1);
  *f = (features){ctx->create_child(ctx), .prior = ALLOCATE(ctx, double, problem->x.n),
                  .residual_variance = ALLOCATE(ctx, double, problem->x.n)};
  return columns_create(ctx, (columns){&source, f, 0, kernel_get_gradient_size(problem->kernel),
                                       problem, s, *problem, .solver = &levels_solver});
}

static void *sparse_open(const context *ctx, const gp_problem *problem, const store *s) {
  columns *self = new_feature_columns(ctx, problem, s);
  self->state = levels_solver.open(ctx, &self->inner, s);
  return self;
}

static void sparse_save(const context *ctx, void *state, gp_accuracy *out) {
  const columns *self = state;
  exchange_basis(ctx, self->store, true, self->problem->x,
                 &((features *)self->source_state)->basis);
  columns_save(ctx, state, out);
}

static void *sparse_load(const context *ctx, const gp_problem *problem, const store *s) {
  columns *self = new_feature_columns(ctx, problem, s);
  exchange_basis(ctx, s, false, problem->x, &((features *)self->source_state)->basis);
  fill_site_features(ctx, self);
  return columns_load(ctx, self);
}

static void sparse_compute_gradient(const context *ctx, void *state, gp_combinations c,
                                    gp_gradient *out) {
  const columns *self = state;
  const features *f = self->source_state;
  columns_compute_gradient(ctx, state, c, out);
  /* A change of pivots shifts the criterion in proportion to residual variance / noise. */
  for (size_t i = 0; i < self->problem->x.n; i++)
    out->discontinuity += 0.2 * (f->residual_variance[i] > 0 ? f->residual_variance[i] : 0) /
                          problem_get_noise(self->problem, i);
}

const gp_solver sparse_solver = {.name = "sparse",
                                 .accepts = levels_accepts,
                                 .open = sparse_open,
                                 .factor = columns_factor,
                                 .save = sparse_save,
                                 .load = sparse_load,
                                 .solve = columns_solve,
                                 .condition = columns_condition,
                                 .draw = columns_draw,
                                 .gradient = sparse_compute_gradient,
                                 .uses_threaded_blas = true,
                                 .lacks_period_gradient = true,
                                 .supports_effects = true};
