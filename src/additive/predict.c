/* Conditional moments and draws, from dense blocks of the rows of X. */
#include <string.h>

#include "additive/remainder.h"
#include "additive/system.h"
#include "base/dot.h"

enum { QUERY_BLOCK = 1024, DRAW_BLOCK = 256 };

/* The rows of X for a query. `values` has the columns of one local level, then the global ones. */
typedef struct {
  size_t count;
  double *values;
  size_t *levels; /* each row's local level, counted from 1, or 0 */
} design_block;

static bool is_included(const additive_term *term, const gp_conditional *rows) {
  const kernel_node *nodes = rows->kernel->nodes;
  return term->grouping || !(nodes->is_excluded || nodes[term->node].is_excluded);
}

static gp_conditional slice_rows(const gp_conditional *rows, size_t first, size_t count) {
  return (gp_conditional){.x = points_slice(rows->x, first, count),
                          .kernel = rows->kernel,
                          .effects = effect_rows_slice(rows->effects, first),
                          .variance = rows->variance ? rows->variance + first : NULL,
                          .covariance = rows->covariance};
}

static void scatter_segments(const context *ctx, const additive_layout *layout,
                             const additive_term *term, const gp_conditional *rows,
                             double *values) {
  const size_t m = rows->x.n, mark = ctx->mark(ctx);
  segment *segments = ALLOCATE(ctx, segment, term->segment_count);
  for (size_t first = 0; first < m; first += ROW_BLOCK) {
    const gp_conditional block = slice_rows(rows, first, min_size(ROW_BLOCK, m - first));
    rows_fill_term(ctx, layout, term, block.x, block.effects, segments);
    for (const segment *s = segments; s < segments + term->segment_count; s++)
      for (size_t i = 0; i < block.x.n; i++)
        for (size_t k = 0; k < SPLINE_ORDER; k++)
          if (s->values[i][k] != 0 && s->rows[i] + k < layout->all.width)
            values[first + i + (s->rows[i] + k) * m] = s->values[i][k];
  }
  ctx->release(ctx, mark);
}

/* Also adds the terms' remainders to any variances and covariance of `rows`. */
static design_block build_design(const context *ctx, const additive_layout *layout,
                                 const gp_conditional *rows) {
  const size_t m = rows->x.n;
  const design_block design = {m, allocate_zeros(ctx, m * layout->all.width),
                               memset(ALLOCATE(ctx, size_t, m), 0, m * sizeof(size_t))};
  EACH_TERM (term, layout->all) {
    if (!is_included(term, rows))
      continue;
    scatter_segments(ctx, layout, term, rows, design.values);
    for (size_t i = 0; term->is_local && i < m; i++)
      design.levels[i] =
          max_size(design.levels[i], term_get_level(term, rows->x, rows->effects, i));
    if (term->grouping)
      continue;
    const size_t mark = ctx->mark(ctx);
    const remainder_rows outside = remainder_find_rows(ctx, term, rows->x);
    for (size_t k = 0; k < outside.x.n; k++) {
      const size_t i = outside.rows[k], level = term_get_level(term, rows->x, rows->effects, i);
      for (size_t j = 0; level > 0 && j < term->width; j++)
        design.values[i + (term_get_row(term, level - 1) + j) * m] =
            outside.weights[k + j * outside.x.n];
    }
    remainder_add_covariance(ctx, term, outside, rows);
    ctx->release(ctx, mark);
  }
  return design;
}

/* out += sign X coefficients', for `count` rows of coefficients. */
static void add_design_product(const context *ctx, const additive_layout *layout,
                               design_block design, double sign, size_t count,
                               const double *coefficients, double *out, size_t ld_out) {
  const size_t m = design.count, width = layout->local.width;
  multiply_matrices(ctx, PLAIN, TRANSPOSED, m, count, layout->global.width, sign,
                    design.values + width * m, m,
                    coefficients + layout_get_global_column(layout) * count, count, 1, out, ld_out);
  for (size_t i = 0; i < m; i++)
    for (size_t j = 0; design.levels[i] > 0 && j < width; j++) {
      const double *column = coefficients + ((design.levels[i] - 1) * width + j) * count;
      for (size_t k = 0; k < count; k++)
        out[i + k * ld_out] += sign * design.values[i + j * m] * column[k];
    }
}

/* Forward substitution for each row's local level: adds the squares of x_l R U_l^-T to the moments,
 * and subtracts its product with Z_gl' from the global columns of the design. */
static void eliminate_local_design(const context *ctx, const additive_system *self,
                                   design_block design, const gp_conditional *rows) {
  const additive_layout *layout = self->layout;
  const size_t m = design.count, rank = layout->local.rank, width = layout->local.width;
  const context serial = with_single_thread(ctx);
  double *product = ALLOCATE(ctx, double, m *rank), *features = ALLOCATE(ctx, double, m *rank);
  terms_multiply_by_root(ctx, layout->local, PLAIN, m, design.values, m, product, m);
  transpose_matrix(m, rank, product, m, features, rank);
  for (size_t i = 0; i < m; i++) {
    if (design.levels[i] == 0)
      continue;
    const size_t level = design.levels[i] - 1;
    double *row = features + i * rank;
    solve_triangular_right(&serial, TRANSPOSED, rank, system_get_local_factor(self, level), rank, 1,
                           row, 1);
    multiply_matrices(&serial, PLAIN, TRANSPOSED, 1, layout->global.width, rank, -1, row, 1,
                      self->local_z + width + level * rank * layout->height, layout->height, 1,
                      design.values + i + width * m, m);
    rows->variance[i] += compute_dot_product(ctx->isa, rank, row, row);
    for (size_t j = 0; rows->covariance && j <= i; j++)
      if (design.levels[j] == design.levels[i])
        rows->covariance[i + j * m] +=
            compute_dot_product(ctx->isa, rank, row, features + j * rank);
  }
}

static void add_posterior_covariance(const context *ctx, const additive_system *self,
                                     design_block design, const gp_conditional *rows) {
  const additive_layout *layout = self->layout;
  const size_t m = design.count, rank = layout->global.rank;
  eliminate_local_design(ctx, self, design, rows);
  double *features = ALLOCATE(ctx, double, m *rank);
  terms_multiply_by_root(ctx, layout->global, PLAIN, m, design.values + layout->local.width * m, m,
                         features, m);
  solve_triangular_right(ctx, TRANSPOSED, rank, self->factor, rank, m, features, m);
  for (size_t j = 0; j < rank; j++)
    add_products(ctx->isa, m, 1, features + j * m, features + j * m, rows->variance);
  if (rows->covariance)
    update_symmetric_rank_k(ctx, PLAIN, m, rank, 1, features, m, 1, rows->covariance, m);
}

typedef struct {
  const additive_system *self;
  const gp_conditional *rows;
  const double *coefficients;
  size_t block_size;
} query_job;

static void condition_block(const context *ctx, const void *data, size_t index) {
  const query_job *job = data;
  const additive_layout *layout = job->self->layout;
  const size_t m = job->rows->x.n, first = index * job->block_size, mark = ctx->mark(ctx);
  const gp_conditional block = slice_rows(job->rows, first, min_size(job->block_size, m - first));
  const design_block design = build_design(ctx, layout, &block);
  add_design_product(ctx, layout, design, -1, layout->q, job->coefficients,
                     job->rows->unexplained + first, m);
  if (block.variance)
    add_posterior_covariance(ctx, job->self, design, &block);
  ctx->release(ctx, mark);
}

void additive_condition(const context *ctx, void *state, const gp_conditional *rows) {
  const additive_system *self = state;
  const additive_layout *layout = self->layout;
  const size_t m = rows->x.n, mark = ctx->mark(ctx), rank = layout->global.rank;
  conditional_init_unexplained(layout->problem, rows);
  if (rows->variance)
    memset(rows->variance, 0, m * sizeof(double));
  if (rows->covariance)
    memset(rows->covariance, 0, m * m * sizeof(double));
  const query_job job = {self, rows,
                         system_expand_features(ctx, self, layout->q, self->features, layout->q),
                         rows->covariance ? m : ROW_BLOCK};
  const double row_cost =
      (double)layout->height + (rows->variance ? (double)(rank * rank) / 20 : 0);
  parallel_run_steps(ctx, ceil_div(m, job.block_size), row_cost * (double)job.block_size,
                     condition_block, &job);
  effects_add_new_levels(&layout->effects, rows);
  ctx->release(ctx, mark);
}

void additive_draw(const context *ctx, void *state, const gp_conditional *rows, size_t draws,
                   normal_source *normals, double *out) {
  const additive_system *self = state;
  const additive_layout *layout = self->layout;
  const size_t m = rows->x.n, feature_count = layout_count_features(layout);
  memset(out, 0, m * draws * sizeof *out);
  for (size_t draw = 0; draw < draws; draw += DRAW_BLOCK) {
    const size_t count = min_size(DRAW_BLOCK, draws - draw), mark = ctx->mark(ctx);
    double *features = ALLOCATE(ctx, double, count *feature_count);
    normals(count * feature_count, features);
    system_back_substitute(ctx, self, count, features);
    const double *coefficients = system_expand_features(ctx, self, count, features, count);
    for (size_t first = 0; first < m; first += QUERY_BLOCK) {
      const size_t block_mark = ctx->mark(ctx);
      const gp_conditional block = slice_rows(rows, first, min_size(QUERY_BLOCK, m - first));
      add_design_product(ctx, layout, build_design(ctx, layout, &block), 1, count, coefficients,
                         out + first + draw * m, m);
      ctx->release(ctx, block_mark);
      ctx->poll();
    }
    ctx->release(ctx, mark);
  }
  EACH_TERM (term, layout->all)
    if (term->kernel && is_included(term, rows))
      remainder_add_draws(ctx, term, remainder_find_rows(ctx, term, rows->x), m, draws, normals,
                          out);
  effects_draw_new_levels(ctx, &layout->effects, rows, draws, normals, out);
}
