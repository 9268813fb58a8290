#include "vecchia/likelihood.h"

#include <limits.h>
#include <string.h>

#include "base/linalg.h"
#include "base/parallel.h"
#include "vecchia/excluded_terms.h"
#include "vecchia/factors.h"
#include "vecchia/knots.h"

/* Smaller blocks would underuse the SIMD lanes. */
enum { MIN_BLOCK_ROWS = 16 };

/* Knots are dense enough for a conditioning set to span the gaps between them. The density
 * increases with the neighbour count. */
enum { DEFAULT_ROWS_PER_KNOT = 32, MIN_ROWS_PER_KNOT = 8 };

bool vecchia_accepts(const gp_problem *problem) {
  return problem->kernel->custom_count == 0 && problem->neighbours > 0;
}

void *vecchia_open(const context *ctx, const gp_problem *problem, const store *s) {
  vecchia *self = ALLOCATE(ctx, vecchia, 1);
  *self = (vecchia){problem,
                    s,
                    ctx->create_child(ctx),
                    problem->x.n,
                    problem->p + 1,
                    .block_rows = max_size(problem->neighbours + 1, MIN_BLOCK_ROWS),
                    .neighbour_count = min_size(problem->neighbours, problem->x.n)};
  self->rows_per_knot = max_size(DEFAULT_ROWS_PER_KNOT * REFERENCE_NEIGHBOURS /
                                     max_size(self->neighbour_count, REFERENCE_NEIGHBOURS),
                                 MIN_ROWS_PER_KNOT);
  return self;
}

typedef struct {
  const vecchia *self;
  size_t *blocks;
} neighbour_search;

/* Also sets the blend radius. It covers about as many additional rows as the block has, so most
 * points lie in two regions. */
static void find_conditioning_set(const context *ctx, const void *data, size_t block) {
  const neighbour_search *job = data;
  const vecchia *self = job->self;
  const partition *p = &self->partition;
  const size_t index = job->blocks[block], first = p->cells[index].first;
  const box block_box = partition_get_box(p, index);
  size_t *conditioning_set = self->conditioning_sets[index];
  const size_t found_count = partition_find_nearest(
      ctx, p, block_box, (search_filter){first, first + p->cells[index].count, NULL, 0},
      self->neighbour_count, conditioning_set + 1);
  self->squared_blend_radii[index] =
      found_count ? compute_squared_distance(
                        &p->embedding, block_box,
                        embedding_get_point(&p->embedding, conditioning_set[found_count]))
                  : 0;
  *conditioning_set =
      partition_find_nearest(ctx, p, block_box, (search_filter){first, self->n, NULL, 0},
                             self->neighbour_count, conditioning_set + 1);
}

static void build_structure(const context *ctx, vecchia *self) {
  const gp_problem *problem = self->problem;
  const context *memory = self->memory;
  const partition *p = &self->partition;
  self->scales = kernel_compute_scales(memory, problem->kernel, problem->x);
  self->partition =
      partition_build(memory, problem->x, (metric){self->scales, problem->kernel->categorical},
                      self->block_rows, min_size(self->rows_per_knot, self->block_rows));
  const size_t block_count = partition_list_cells(p, 0, self->block_rows, NULL),
               set_stride = self->neighbour_count + 1;
  const neighbour_search job = {self, ALLOCATE(memory, size_t, block_count)};
  partition_list_cells(p, 0, self->block_rows, job.blocks);
  size_t *conditioning_sets = ALLOCATE(memory, size_t, block_count * set_stride);
  self->conditioning_sets = ALLOCATE(memory, size_t *, p->cell_count);
  self->squared_blend_radii = allocate_zeros(memory, p->cell_count);
  for (size_t block = 0; block < block_count; block++)
    self->conditioning_sets[job.blocks[block]] = conditioning_sets + block * set_stride;
  parallel_run_steps(ctx, block_count, 100 * (double)(set_stride * problem->x.d),
                     find_conditioning_set, &job);

  self->excluded_terms = vecchia_find_short_range_terms(memory, self);
  self->knot_kernel = kernel_exclude_terms(memory, problem->kernel, self->excluded_terms);
  vecchia_select_knots(ctx, self);
  self->tree = cliques_build_tree(memory, p, self->q, &self->assignment);
  const store *s = self->store;
  const size_t panel_size = self->tree.panel_size, mean_count = self->q * self->tree.variable_count;
  cliques_assign_panels(&self->tree, s ? s->doubles(s, "panels", panel_size)
                                       : ALLOCATE(memory, double, panel_size));
  self->means = s ? s->doubles(s, "means", mean_count) : ALLOCATE(memory, double, mean_count);
}

/* The whitened residuals of the last `target_count` variables are a linear map M of the clique's
 * variables. Adds M'M to `sums`, and the log determinant of their conditional covariance to the
 * entry after it. */
static void accumulate_factor(const context *ctx, const void *job, const gaussian_factor *l,
                              size_t target_count, double *sums) {
  const vecchia *self = job;
  const size_t q = self->q, size = q + l->knot_count, row_count = l->size - l->knot_count;
  const double *whitener = vecchia_compute_whitener(ctx, l, target_count);
  double *columns = ALLOCATE(ctx, double, row_count *q),
         *map = ALLOCATE(ctx, double, target_count *size);
  double *map_transposed = ALLOCATE(ctx, double, size *target_count);
  for (size_t j = 0; j < q; j++)
    for (size_t i = 0; i < row_count; i++)
      columns[i + j * row_count] = problem_get_entry(self->problem, l->rows[l->knot_count + i], j);
  multiply_matrices(ctx, PLAIN, PLAIN, target_count, q, row_count, 1,
                    whitener + l->knot_count * target_count, target_count, columns, row_count, 0,
                    map, target_count);
  transpose_matrix(target_count, q, map, target_count, map_transposed, size);
  transpose_matrix(target_count, l->knot_count, whitener, target_count, map_transposed + q, size);
  update_symmetric_rank_k(ctx, PLAIN, size, target_count, 1, map_transposed, size, 1, sums, size);
  const double *target_block = l->factor + (l->size - target_count) * (l->size + 1);
  sums[size * size] += l->is_positive_definite
                           ? cholesky_compute_log_determinant(target_count, target_block, l->size)
                           : NAN;
}

static double add_clique_precision(const context *ctx, const void *job, const clique *c,
                                   double *precision) {
  const vecchia *self = job;
  const size_t entry_count = c->size * c->size;
  if (c->child && c->eliminated_count == 0)
    return 0;
  const gaussian_factor knot_factor = vecchia_build_clique_factor(ctx, self, c);
  double *sums = allocate_zeros(ctx, entry_count + 1);
  accumulate_factor(ctx, self, &knot_factor, c->eliminated_count, sums);
  if (!c->child)
    vecchia_sum_over_blocks(
        ctx, &(block_reduction){self, c, &knot_factor, accumulate_factor, self, entry_count + 1},
        sums);
  copy_lower_triangle(c->size, sums, c->size, precision, c->size);
  return sums[entry_count];
}

status vecchia_factorize(const context *ctx, void *state, bool same_kernel, gp_whitened *out) {
  (void)same_kernel;
  vecchia *self = state;
  const size_t q = self->q;
  if (!self->means)
    build_structure(ctx, self);
  out->log_determinant = cliques_eliminate(
      ctx, &self->tree, &(clique_callbacks){self, 0.3, add_clique_precision, NULL, false},
      out->gram);
  for (size_t i = 0; i < q * self->tree.variable_count; i++)
    self->means[i] = i < q * q && i % (q + 1) == 0;
  cliques_solve_backward(ctx, &self->tree, q, self->means);
  return isfinite(out->log_determinant) ? STATUS_OK : STATUS_NOT_POSITIVE_DEFINITE;
}

/* Saves or loads the structure. The partition is rebuilt from its row order and the size of each
 * cell's first child. */
static void exchange_structure(const context *ctx, vecchia *self, bool is_saving) {
  const store *s = self->store;
  const gp_problem *problem = self->problem;
  const partition *p = &self->partition;
  knot_assignment *assignment = &self->assignment;
  const size_t n = self->n;
  int *sizes = (int[]){(int)p->cell_count, (int)assignment->knot_count, (int)assignment->total};
  exchange_indices(s, is_saving, "sizes", 3, INT_MAX, &sizes);
  const size_t cell_count = max_size((size_t)sizes[0], 1);
  assignment->knot_count = (size_t)sizes[1], assignment->total = (size_t)sizes[2];
  int *order = p->embedding.order,
      *first_child_sizes = is_saving ? ALLOCATE(ctx, int, cell_count) : NULL;
  for (size_t i = 0; is_saving && i < cell_count; i++)
    first_child_sizes[i] = p->cells[i].child ? (int)p->cells[p->cells[i].child].count : 0;
  exchange_indices(s, is_saving, "order", n, n, &order);
  exchange_indices(s, is_saving, "first_child_sizes", cell_count, n, &first_child_sizes);
  exchange_indices(s, is_saving, "knots", assignment->knot_count, n, &self->knot_rows);
  exchange_indices(s, is_saving, "cell_knot_counts", cell_count, assignment->knot_count + 2,
                   &assignment->counts);
  exchange_indices(s, is_saving, "cell_knots", assignment->total, assignment->knot_count,
                   &assignment->knots);
  exchange_indices(s, is_saving, "excluded_terms", problem->kernel->node_count, 2,
                   &self->excluded_terms);
  exchange_doubles(s, is_saving, "scales", problem->x.d, &self->scales);
  exchange_doubles(s, is_saving, "squared_blend_radii", cell_count, &self->squared_blend_radii);
  if (!is_saving)
    self->partition =
        partition_restore(ctx, problem->x, (metric){self->scales, problem->kernel->categorical},
                          order, first_child_sizes, cell_count);
}

void vecchia_save(const context *ctx, void *self, gp_accuracy *out) {
  (void)out;
  exchange_structure(ctx, self, true);
}

void *vecchia_load(const context *ctx, const gp_problem *problem, const store *s) {
  vecchia *self = vecchia_open(ctx, problem, s);
  exchange_structure(ctx, self, false);
  self->knot_kernel = kernel_exclude_terms(ctx, problem->kernel, self->excluded_terms);
  self->tree = cliques_build_tree(ctx, &self->partition, self->q, &self->assignment);
  cliques_assign_panels(&self->tree, s->doubles(s, "panels", self->tree.panel_size));
  self->means = s->doubles(s, "means", self->q * self->tree.variable_count);
  return self;
}
