/* The solver interface of system.h. */
#include <string.h>

#include "additive/system.h"

/* Each row needs its own positive noise variance, and a value of the process. */
static bool additive_accepts(const gp_problem *problem) {
  const bool has_terms =
      problem->term_count > 0 ||
      (problem->effects.count > 0 && kernel_get_gradient_size(problem->kernel) == 0);
  return has_terms && problem->group_count == 1 && !problem->noise_cov && !problem->x.orders;
}

static void *additive_open(const context *ctx, const gp_problem *problem, const store *s) {
  additive_system *self = ALLOCATE(ctx, additive_system, 1);
  *self = (additive_system){.layout = terms_build_layout(ctx, problem),
                            .store = s,
                            .prior_memory = ctx->create_child(ctx),
                            .memory = ctx->create_child(ctx)};
  return self;
}

static status additive_factor(const context *ctx, void *state, bool same_kernel, gp_whitened *out) {
  additive_system *self = state;
  const additive_layout *layout = self->layout;
  const gp_problem *problem = layout->problem;
  const bool is_first = !self->gram;
  if (is_first) {
    const context *memory = ctx->create_child(ctx);
    self->gram = ALLOCATE(memory, double, layout_get_arrow_size(layout));
    rows_compute_means(memory, layout);
    EACH_TERM (term, layout->all)
      prior_convert_to_values(ctx, term, false, 1, term->means);
  }
  if (is_first || problem->has_working_data) {
    rows_accumulate_gram(ctx, layout, self->gram);
    self->log_noise = sum_logs(problem->x.n, problem->relative_noise);
  }
  return system_factorize(ctx, self, same_kernel && !is_first, out);
}

/* Saves or loads the priors of the kernel's terms, concatenated in three arrays. */
static void exchange_priors(const context *ctx, const additive_system *self, bool save) {
  const term_set terms = self->layout->all;
  int *ranks = ALLOCATE(ctx, int, terms.count);
  size_t max_width = 0, pivot_count = 0, size = 0;
  EACH_TERM (term, terms) {
    ranks[term->index] = term->kernel ? (int)term->rank : 0;
    max_width = max_size(max_width, term->width);
  }
  exchange_indices(self->store, save, "ranks", terms.count, max_width + 1, &ranks);
  EACH_TERM (term, terms) {
    pivot_count += (size_t)ranks[term->index];
    size += ((size_t)ranks[term->index] + 1) * term->width + 1;
  }
  int *pivots = self->store->indices(self->store, "pivots", pivot_count, max_width);
  double *values = self->store->doubles(self->store, "priors", size);
  EACH_TERM (term, terms) {
    const size_t rank = (size_t)ranks[term->index];
    double *means = values + 1, *cholesky = means + term->width;
    if (save) {
      *values = term->precision;
      memcpy(means, term->means, term->width * sizeof *means);
      for (size_t i = 0; i < rank * term->width; i++)
        cholesky[i] = term->cholesky[i];
      for (size_t i = 0; i < rank; i++)
        pivots[i] = term->pivots[i];
    } else {
      term->rank = rank, term->precision = *values, term->means = means, term->cholesky = cholesky;
      term->pivots = ALLOCATE(ctx, int, rank);
      for (size_t i = 0; i < rank; i++) /* the store checks only the largest width */
        term->pivots[i] = (int)min_size((size_t)pivots[i], term->width - 1);
    }
    pivots += rank, values = cholesky + rank * term->width;
  }
}

static void exchange_factors(additive_system *self, bool save) {
  const additive_layout *layout = self->layout;
  const size_t count = layout_count_local_features(layout), rank = layout->global.rank;
  const store *s = self->store;
  exchange_doubles(s, save, "local_factors", count * layout->local.rank, &self->local_factors);
  exchange_doubles(s, save, "local_z", count * layout->height, &self->local_z);
  exchange_doubles(s, save, "factor", rank * rank, &self->factor);
  exchange_doubles(s, save, "features", layout->q * (count + rank), &self->features);
}

static void additive_save(const context *ctx, void *self, gp_accuracy *out) {
  (void)out;
  exchange_priors(ctx, self, true);
  exchange_factors(self, true);
}

static void *additive_load(const context *ctx, const gp_problem *problem, const store *s) {
  additive_system *self = additive_open(ctx, problem, s);
  exchange_priors(ctx, self, false);
  system_set_loadings(self);
  exchange_factors(self, false);
  return self;
}

static void additive_solve(const context *ctx, void *state, double *weights, double *diagonal) {
  const additive_system *self = state;
  const additive_layout *layout = self->layout;
  const size_t mark = ctx->mark(ctx);
  const double *coefficients = system_expand_features(ctx, self, layout->q, self->features,
                                                      layout_get_coefficient_stride(layout));
  rows_solve(ctx, layout, coefficients, diagonal ? system_compute_covariance(ctx, self) : NULL,
             weights, diagonal);
  ctx->release(ctx, mark);
}

const gp_solver additive_solver = {.name = "additive",
                                   .accepts = additive_accepts,
                                   .open = additive_open,
                                   .factor = additive_factor,
                                   .save = additive_save,
                                   .load = additive_load,
                                   .solve = additive_solve,
                                   .condition = additive_condition,
                                   .draw = additive_draw,
                                   .gradient = additive_compute_gradient,
                                   .supports_effects = true};
