#include "solver/draws.h"

#include <string.h>

#include "base/dot.h"
#include "base/parallel.h"
#include "solver/draw_order.h"

enum { BLOCKS_PER_BATCH = 256 };

/* Pivots below this fraction of a point's variance are dropped, so draws are exact to 1e-5 sd. */
static const double PIVOT_TOLERANCE = 1e-10;

/* A block's `count` values are `map` times the values of its `sources`: latent variables,
 * conditioning points, and finally the block's independent normals. */
typedef struct {
  size_t count, source_count, *sources;
  double *map;
} block_map;

typedef struct {
  const draw_source *source;
  points x;
  size_t *groups; /* per point */
  draw_order order;
  const draw_block *blocks; /* the current batch */
  block_map *block_maps;
} draw_job;

static void find_group(const context *ctx, const void *data, size_t point) {
  const draw_job *p = data;
  p->groups[point] = p->source->group ? p->source->group(ctx, p->source->state, p->x, point) : 0;
}

/* Pivoted Cholesky factorisation that pivots first on the leading `conditioning_count` points.
 * Column j of `root` corresponds to point pivots[j]. Returns the rank, and sets `conditioning_rank`
 * to the number of pivots among the leading points. */
static size_t compute_pivoted_root(const context *ctx, size_t size, size_t conditioning_count,
                                   double *covariance, double *root, size_t *pivots,
                                   size_t *conditioning_rank) {
  const double rounding = estimate_covariance_rounding_error(size, covariance);
  double *residual_variance = ALLOCATE(ctx, double, size);
  symmetrize_from_lower(size, covariance, size);
  for (size_t i = 0; i < size; i++)
    residual_variance[i] = covariance[i + i * size];
  size_t rank = 0;
  for (size_t first = 0, end = conditioning_count, stage = 0; stage < 2;
       first = end, end = size, stage++) {
    *conditioning_rank = rank;
    for (;; rank++) {
      size_t pivot = size;
      for (size_t i = first; i < end; i++)
        if (residual_variance[i] > fmax(rounding, PIVOT_TOLERANCE * covariance[i + i * size]) &&
            (pivot == size || residual_variance[i] > residual_variance[pivot]))
          pivot = i;
      if (pivot == size)
        break;
      const double scale = 1 / sqrt(residual_variance[pivot]);
      double *column = root + rank * size;
      memcpy(column, covariance + pivot * size, size * sizeof *column);
      multiply_matrices(ctx, PLAIN, TRANSPOSED, size, 1, rank, -scale, root, size, root + pivot,
                        size, scale, column, size);
      add_products(ctx->isa, size, -1, column, column, residual_variance);
      residual_variance[pivots[rank] = pivot] = 0;
    }
  }
  return rank;
}

/* The conditioning points come from several blocks, so their joint distribution has an error of up
 * to the variance conditional on the coarse points. A smooth process would amplify that error
 * without bound. A nugget of NUGGET_FACTOR times that variance bounds the regression weights, and
 * adds an error of about the same size to the draws. */
static const double NUGGET_FACTOR = 0.03;

static void add_conditioning_nugget(const context *ctx, size_t size, size_t coarse_count,
                                    size_t conditioning_count, double *covariance) {
  double *root = allocate_zeros(ctx, size * size), *residual_variance = ALLOCATE(ctx, double, size),
         residual_fraction = 0;
  size_t rank = 0;
  for (size_t i = 0; i < size; i++)
    residual_variance[i] = covariance[i + i * size];
  compute_pivoted_root(ctx, size, coarse_count, covariance, root, ALLOCATE(ctx, size_t, size),
                       &rank);
  for (size_t j = 0; j < rank; j++)
    add_products(ctx->isa, size, -1, root + j * size, root + j * size, residual_variance);
  for (size_t i = conditioning_count; i < size; i++)
    residual_fraction +=
        residual_variance[i] > 0
            ? residual_variance[i] / covariance[i + i * size] / (double)(size - conditioning_count)
            : 0;
  for (size_t i = 0; i < conditioning_count; i++)
    covariance[i + i * size] *= 1 + NUGGET_FACTOR * residual_fraction;
}

/* With R the regression coefficients on the pivots of the conditioning set c, the values are
 *   R values_c + (weights - R weights_c) latent + root normals. */
static void build_block_map(const context *ctx, const void *data, size_t index) {
  const draw_job *p = data;
  block_map *b = p->block_maps + index;
  const size_t m = b->count, latent_count = p->source->latent_count;
  size_t *rows = ALLOCATE(ctx, size_t, 2 * (MAX_CONDITIONING_POINTS + m)),
         *pivots = rows + MAX_CONDITIONING_POINTS + m, pivot_count = 0, coarse_count = 0;
  const size_t conditioning_count =
                   draw_order_list_points(ctx, &p->order, p->blocks + index, rows, &coarse_count),
               size = conditioning_count + m;
  const local_posterior posterior = p->source->compute_local(
      ctx, p->source->state, p->blocks[index].group, points_select(ctx, p->x, rows, size));
  if (conditioning_count > 0)
    add_conditioning_nugget(ctx, size, coarse_count, conditioning_count, posterior.covariance);
  double *root = allocate_zeros(ctx, size * size);
  compute_pivoted_root(ctx, size, conditioning_count, posterior.covariance, root, pivots,
                       &pivot_count);

  b->source_count = posterior.count + pivot_count + m;
  double *regression = b->map + posterior.count * m;
  copy_rows(m, posterior.count, posterior.weights + conditioning_count, size, NULL, b->map);
  copy_rows(m, pivot_count + m, root + conditioning_count, size, NULL, regression);
  double *pivot_factor = ALLOCATE(ctx, double, pivot_count *(pivot_count + posterior.count)),
         *weights = pivot_factor + pivot_count * pivot_count;
  copy_rows(pivot_count, pivot_count, root, size, pivots, pivot_factor);
  copy_rows(pivot_count, posterior.count, posterior.weights, size, pivots, weights);
  solve_triangular_right(ctx, PLAIN, pivot_count, pivot_factor, pivot_count, m, regression, m);
  multiply_matrices(ctx, PLAIN, PLAIN, m, posterior.count, pivot_count, -1, regression, m, weights,
                    pivot_count, 1, b->map, m);
  for (size_t i = 0; i < b->source_count; i++) {
    const size_t j = i - posterior.count;
    b->sources[i] =
        i < posterior.count
            ? posterior.variables[i]
            : latent_count +
                  rows[j < pivot_count ? pivots[j] : conditioning_count + j - pivot_count];
  }
}

static void apply_block_map(const context *ctx, const block_map *b, transposition map, size_t width,
                            double *values) {
  const size_t mark = ctx->mark(ctx), m = b->count, count = b->source_count;
  double *sources = gather_columns(ctx, width, values, b->sources, count);
  double *block_values = ALLOCATE(ctx, double, width *m),
         *block_inputs = sources + (count - m) * width;
  if (map == PLAIN) {
    multiply_matrices(ctx, PLAIN, TRANSPOSED, width, m, count, 1, sources, width, b->map, m, 0,
                      block_values, width);
    scatter_columns(width, block_values, b->sources + count - m, m, values);
  } else {
    memcpy(block_values, block_inputs, width * m * sizeof *block_values);
    memset(block_inputs, 0, width * m * sizeof *block_values);
    multiply_matrices(ctx, PLAIN, PLAIN, width, count, m, 1, block_values, width, b->map, m, 1,
                      sources, width);
    scatter_columns(width, sources, b->sources, count, values);
  }
  ctx->release(ctx, mark);
  ctx->poll();
}

void draw_in_blocks(const context *ctx, const draw_source *source, points x, transposition map,
                    size_t width, double *values) {
  draw_job p = {source, x, ALLOCATE(ctx, size_t, x.n),
                .block_maps = ALLOCATE(ctx, block_map, BLOCKS_PER_BATCH)};
  parallel_run_steps(ctx, x.n, 300, find_group, &p);
  p.order = order_draws(ctx, source->problem->kernel, x, p.groups);
  /* The first block is by far the largest, so it is a separate batch. */
  const size_t batch_size = source->cost < 2e8 ? BLOCKS_PER_BATCH : 1;
  const size_t mark = ctx->mark(ctx),
               batch_count = 1 + ceil_div(p.order.block_count - 1, batch_size);
  for (size_t step = 0; step < batch_count; step++) {
    const size_t batch = map == PLAIN ? step : batch_count - 1 - step;
    const size_t first = batch ? 1 + (batch - 1) * batch_size : 0;
    const size_t count = batch ? min_size(batch_size, p.order.block_count - first) : 1;
    p.blocks = p.order.blocks + first;
    for (size_t i = 0; i < count; i++) {
      const size_t m = p.blocks[i].count,
                   max_source_count = source->max_local_latent_count + MAX_CONDITIONING_POINTS + m;
      p.block_maps[i] = (block_map){m, 0, ALLOCATE(ctx, size_t, max_source_count),
                                    ALLOCATE(ctx, double, max_source_count *m)};
    }
    parallel_run_steps(ctx, count, source->cost, build_block_map, &p);
    for (size_t i = 0; i < count; i++)
      apply_block_map(ctx, p.block_maps + (map == PLAIN ? i : count - 1 - i), map, width, values);
    ctx->release(ctx, mark);
  }
}

typedef struct {
  const gp_solver *solver;
  void *state;
  const gp_problem *problem;
} loaded_solver;

static local_posterior compute_local_covariance(const context *ctx, const void *state, size_t group,
                                                points x) {
  (void)group;
  const loaded_solver *loaded = state;
  const size_t m = x.n, p = loaded->problem->p;
  const gp_conditional rows = {.x = x,
                               .kernel = loaded->problem->kernel,
                               .trend = allocate_zeros(ctx, m * p),
                               .unexplained = ALLOCATE(ctx, double, m *(p + 1)),
                               .variance = ALLOCATE(ctx, double, m),
                               .covariance = ALLOCATE(ctx, double, m *m)};
  loaded->solver->condition(ctx, loaded->state, &rows);
  return (local_posterior){.covariance = rows.covariance, .weights = rows.covariance};
}

/* Up to this many points, the full covariance is factorised (in 0.1 s) and the draws are exact. */
enum { MAX_EXACT_POINTS = 1500 };

void solver_draw(const context *ctx, const gp_solver *solver, void *state,
                 const gp_problem *problem, const gp_conditional *rows, size_t draws,
                 normal_source *normals, double *out) {
  if (solver->draw) {
    solver->draw(ctx, state, rows, draws, normals, out);
    return;
  }
  const loaded_solver loaded = {solver, state, problem};
  const points x = rows->x;
  const size_t m = x.n;
  double *independent = ALLOCATE(ctx, double, m *draws);
  if (m > MAX_EXACT_POINTS) {
    /* A custom kernel calls R, which is single-threaded. */
    const bool is_thread_safe = solver->row_cost && problem->kernel->custom_count == 0;
    const double cost = is_thread_safe ? 1e6 + 300 * solver->row_cost(state) : INFINITY;
    normals(m * draws, independent);
    draw_in_blocks(ctx,
                   &(draw_source){&loaded, problem, 0, 0, cost, NULL, compute_local_covariance}, x,
                   PLAIN, draws, independent);
    transpose_matrix(draws, m, independent, draws, out, m);
    return;
  }
  double *root = ALLOCATE(ctx, double, m *m);
  const size_t rank = compute_semidefinite_root(
      ctx, m, compute_local_covariance(ctx, &loaded, 0, x).covariance, root);
  normals(rank * draws, independent);
  multiply_matrices(ctx, PLAIN, PLAIN, m, draws, rank, 1, root, m, independent, rank, 0, out, m);
}
