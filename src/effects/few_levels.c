#include "effects/few_levels.h"

#include <string.h>

#include "effects/columns.h"

static void fill_effects(const context *ctx, const columns *self, const gp_conditional *rows,
                         double *u) {
  const effect_layout *layout = self->source_state;
  const size_t m = rows->x.n, mark = ctx->mark(ctx);
  size_t *column_indices = ALLOCATE(ctx, size_t, layout->width);
  double *entries = ALLOCATE(ctx, double, layout->width);
  memset(u, 0, m * layout->columns * sizeof *u);
  for (size_t i = 0; i < m; i++)
    for (size_t k = effects_get_row_entries(layout, rows->effects, i, column_indices, entries);
         k-- > 0;)
      u[i + column_indices[k] * m] = entries[k];
  ctx->release(ctx, mark);
}

static status refresh_effects(const context *ctx, columns *self, bool same_kernel) {
  (void)same_kernel;
  const gp_problem *problem = self->problem;
  effects_update_roots(self->source_state);
  fill_effects(ctx, self, &(gp_conditional){.x = problem->x, .effects = problem->effects.rows},
               self->u);
  return STATUS_OK;
}

static void add_remainder(const context *ctx, const columns *self, const gp_conditional *rows,
                          const double *u) {
  (void)ctx, (void)u;
  effects_add_new_levels(self->source_state, rows);
}

static void draw_remainder(const context *ctx, const columns *self, const gp_conditional *rows,
                           size_t draws, normal_source *normals, double *out) {
  effects_draw_new_levels(ctx, self->source_state, rows, draws, normals, out);
}

static void differentiate_effects(const context *ctx, const columns *self,
                                  const column_gradient *terms, double *gradient) {
  effects_compute_gradient(ctx, self->source_state, terms, gradient);
}

static columns *new_effect_columns(const context *ctx, const gp_problem *problem, const store *s) {
  static const column_source source = {refresh_effects, fill_effects, add_remainder, draw_remainder,
                                       differentiate_effects};
  effect_layout *layout = ALLOCATE(ctx, effect_layout, 1);
  *layout = effects_build_layout(ctx, problem);
  const size_t count = problem->effects.parameter_count;
  columns *self = columns_create(
      ctx, (columns){&source, layout, problem_count_parameters(problem) - count, count, problem, s,
                     *problem, .solver = problem->effects.process_solver});
  self->inner.effects = (gp_effects){0};
  columns_allocate(self, layout->columns);
  refresh_effects(ctx, self, false);
  return self;
}

static void *few_levels_open(const context *ctx, const gp_problem *problem, const store *s) {
  columns *self = new_effect_columns(ctx, problem, s);
  self->state = self->solver->open(ctx, &self->inner, s);
  return self;
}

static void *few_levels_load(const context *ctx, const gp_problem *problem, const store *s) {
  return columns_load(ctx, new_effect_columns(ctx, problem, s));
}

const gp_solver *wrap_solver_with_random_effects(const context *ctx, const gp_solver *solver,
                                                 gp_problem *problem) {
  gp_solver *outer = ALLOCATE(ctx, gp_solver, 1);
  *outer =
      (gp_solver){.name = solver->name,
                  .open = solver->open ? few_levels_open : NULL,
                  .factor = columns_factor,
                  .save = columns_save,
                  .load = few_levels_load,
                  .solve = columns_solve,
                  .solve_approximate = solver->solve_approximate ? columns_solve_approximate : NULL,
                  .condition = columns_condition,
                  .draw = columns_draw,
                  .gradient = solver->gradient ? columns_compute_gradient : NULL,
                  .uses_threaded_blas = solver->uses_threaded_blas,
                  .lacks_period_gradient = solver->lacks_period_gradient,
                  .lacks_derivative_gradient = solver->lacks_derivative_gradient};
  problem->effects.process_solver = solver;
  return outer;
}
