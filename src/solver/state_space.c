/* The state-space solver: exact and O(n), for the kernels of markov.h. It has no analytic gradient.
 * Instead, the SIMD lanes of its filter evaluate all points of a finite-difference stencil in one
 * pass. */
#include "solver/state_space.h"

#include <string.h>

#include "base/linalg.h"
#include "base/parallel.h"
#include "base/sort.h"

static double estimate_step_cost(const state_space *self) { /* nanoseconds */
  const double size = (double)self->chain.size;
  return 15 + size * size * (size + (double)self->q) / 2;
}

static void read_parameter_set(const gp_problem *problem, parameter_set *out) {
  markov_chain chain;
  memset(out, 0, sizeof *out);
  markov_read(problem->kernel, &chain, &out->parameters);
  memcpy(out->noise_ratio, problem->noise_ratio, problem->group_count * sizeof(double));
}

static bool state_space_accepts(const gp_problem *problem) {
  markov_chain chain;
  markov_parameters parameters;
  return problem->group_count <= MAX_PART_SIZE && markov_read(problem->kernel, &chain, &parameters);
}

static void *state_space_open(const context *ctx, const gp_problem *problem, const store *s) {
  const size_t n = problem->x.n, q = problem->p + 1;
  state_space *self = ALLOCATE(ctx, state_space, 1);
  *self = (state_space){.problem = problem, .n = n, .q = q};
  markov_read(problem->kernel, &self->chain, &self->current.parameters);
  markov_expand(ctx, &self->chain);
  read_parameter_set(problem, &self->current);
  self->sorted = is_sorted(n, problem->x.x) ? NULL : compute_sort_order(ctx, n, problem->x.x);

  const size_t size = self->chain.size;
  self->record_size = 1 + size * (size + 1) / 2 + size * q;
  const size_t count = (ceil_div(n, BLOCK_ROWS) + 1) * self->record_size;
  self->checkpoints[0] = s ? s->doubles(s, "forwards", count) : ALLOCATE(ctx, double, count);
  self->checkpoints[1] = s ? s->doubles(s, "backwards", count) : ALLOCATE(ctx, double, count);
  if (!s) {
    self->evaluations = ALLOCATE(ctx, evaluation, MAX_PREFETCHED);
    double *grams = ALLOCATE(ctx, double, MAX_PREFETCHED *q *q);
    for (size_t i = 0; i < MAX_PREFETCHED; i++)
      self->evaluations[i].result.gram = grams + i * q * q;
  }
  return self;
}

size_t state_space_count_rows_up_to(const state_space *self, double x) {
  size_t low = 0, high = self->n;
  while (low < high) {
    const size_t middle = (low + high) / 2;
    if (self->problem->x.x[state_space_get_row(self, middle)] <= x)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

typedef struct {
  const state_space_loops *loops;
  const sweep *sweeps;
  size_t first, end;
} segment_job;

static void run_segment(const void *data, size_t index, size_t thread) {
  (void)thread;
  const segment_job *job = data;
  const sweep *s = job->sweeps + index;
  if (job->first < s->rows)
    job->loops->run_sweep(s, job->first, min_size(job->end, s->rows));
}

/* `sweeps` has forward and backward pairs. A pair either partitions the rows, or both sweeps
 * process all rows. */
static void run_sweeps(const context *ctx, const state_space *self, sweep *sweeps, size_t count) {
  const size_t mark = ctx->mark(ctx), segment_length = (size_t)(5e7 / estimate_step_cost(self)) + 1;
  segment_job job = {state_space_loops_by_isa[ctx->isa], sweeps, 0, 0};
  for (size_t i = 0; i < count; i++)
    sweeps[i].memory = ctx->allocate(ctx, job.loops->get_workspace_size(self), 1);
  for (; job.first < sweeps->rows; job.first = job.end) {
    job.end = min_size(sweeps->rows, job.first + segment_length);
    parallel_for(ctx, count, (double)(job.end - job.first) * estimate_step_cost(self), run_segment,
                 &job);
    ctx->poll();
  }
  for (size_t i = 0; i < count; i += 2)
    job.loops->finish_sweeps(sweeps + i, sweeps->rows < self->n ? sweeps + i + 1 : NULL);
  ctx->release(ctx, mark);
}

static void state_space_prefetch(void *state) {
  state_space *self = state;
  if (self->evaluations_consumed)
    self->evaluation_count = 0;
  self->evaluations_consumed = false;
  if (self->evaluation_count < MAX_PREFETCHED) {
    evaluation *next = self->evaluations + self->evaluation_count++;
    read_parameter_set(self->problem, &next->parameters);
    next->is_computed = next->is_consumed = false;
  }
}

/* Runs the queued evaluations from index `first`, as many as there are lanes and threads for. */
static void run_evaluations(const context *ctx, state_space *self, size_t first) {
  const size_t lanes = state_space_loops_by_isa[ctx->isa]->lanes;
  sweep sweeps[MAX_PREFETCHED];
  size_t count = 0;
  for (; first < self->evaluation_count && count < (size_t)ctx->threads; first += lanes) {
    const size_t lane_count = min_size(lanes, self->evaluation_count - first), half = self->n / 2;
    sweeps[count++] =
        (sweep){self, self->evaluations + first, lane_count, 1, self->n - half, NULL, NULL};
    sweeps[count++] = (sweep){self, self->evaluations + first, lane_count, -1, half, NULL, NULL};
  }
  run_sweeps(ctx, self, sweeps, count);
}

static bool is_same_parameter_set(const parameter_set *a, const parameter_set *b) {
  bool is_equal = true;
  for (size_t i = 0; i < MAX_STATE_SIZE; i++)
    is_equal &= a->parameters.rate[i] == b->parameters.rate[i] &&
                a->parameters.weight[i] == b->parameters.weight[i] &&
                a->noise_ratio[i % MAX_PART_SIZE] == b->noise_ratio[i % MAX_PART_SIZE];
  return is_equal;
}

static status state_space_factor(const context *ctx, void *state, bool same_kernel,
                                 gp_whitened *out) {
  (void)same_kernel;
  state_space *self = state;
  read_parameter_set(self->problem, &self->current);
  self->evaluations_consumed = true;
  for (size_t i = 0; i < self->evaluation_count; i++)
    if (!self->evaluations[i].is_consumed &&
        is_same_parameter_set(&self->evaluations[i].parameters, &self->current)) {
      self->evaluations[i].is_consumed = true;
      if (!self->evaluations[i].is_computed)
        run_evaluations(ctx, self, i);
      out->log_determinant = self->evaluations[i].result.log_determinant;
      memcpy(out->gram, self->evaluations[i].result.gram, self->q * self->q * sizeof(double));
      return STATUS_OK;
    }
  evaluation current_evaluation = {self->current, false, false, *out};
  sweep sweeps[] = {{self, &current_evaluation, 1, 1, self->n, self->checkpoints[0], NULL},
                    {self, &current_evaluation, 1, -1, self->n, self->checkpoints[1], NULL}};
  run_sweeps(ctx, self, sweeps, 2);
  *out = current_evaluation.result;
  return STATUS_OK;
}

static void compute_posterior_moments(const context *ctx, const state_space *self, const points *x,
                                      double *explained, double *variance) {
  const state_space_loops *loops = state_space_loops_by_isa[ctx->isa];
  const size_t mark = ctx->mark(ctx);
  query_batch job = {.self = self, .count = x ? x->n : self->n, .x = x};
  job.explained = explained, job.variance = variance;
  job.memory = ALLOCATE(ctx, void *, (size_t)ctx->threads);
  for (int thread = 0; thread < ctx->threads; thread++) {
    job.memory[thread] = ctx->allocate(ctx, loops->get_workspace_size(self), 1);
    loops->prepare_workspace(self, job.memory[thread]);
  }
  parallel_for(ctx, ceil_div(job.count, loops->lanes * (x ? 1 : BLOCK_ROWS)),
               3 * BLOCK_ROWS * estimate_step_cost(self),
               x ? loops->predict_batch : loops->compute_loo_batch, &job);
  ctx->release(ctx, mark);
}

/* Row i of A^-1 V is the leave-one-out residual of row i of V, divided by its variance. */
static void state_space_solve(const context *ctx, void *state, double *weights, double *diagonal) {
  const state_space *self = state;
  const size_t n = self->n, mark = ctx->mark(ctx);
  diagonal = diagonal ? diagonal : ALLOCATE(ctx, double, n);
  compute_posterior_moments(ctx, self, NULL, weights, diagonal);
  for (size_t i = 0; i < n; i++) {
    diagonal[i] = 1 / (diagonal[i] + problem_get_noise(self->problem, i));
    for (size_t j = 0; j < self->q; j++)
      weights[i + j * n] =
          (problem_get_entry(self->problem, i, j) - weights[i + j * n]) * diagonal[i];
  }
  ctx->release(ctx, mark);
}

static void transform_normals(const context *ctx, void *state, points x, size_t draws,
                              double *normals) {
  const state_space *self = state;
  const state_space_loops *loops = state_space_loops_by_isa[ctx->isa];
  sample_path job = {
      .self = self, .x = x, .sorted = compute_sort_order(ctx, x.n, x.x), .draws = draws};
  job.normals = normals;
  job.states = allocate_zeros(ctx, self->chain.size * draws);
  job.memory = ctx->allocate(ctx, loops->get_workspace_size(self), 1);
  loops->draw(ctx, &job);
}

static void state_space_draw(const context *ctx, void *self, const gp_conditional *rows,
                             size_t draws, normal_source *normals, double *out) {
  const points x = rows->x;
  normals(x.n * draws, out);
  transform_normals(ctx, self, x, draws, out);
}

static void state_space_condition(const context *ctx, void *state, const gp_conditional *rows) {
  state_space *self = memcpy(ALLOCATE(ctx, state_space, 1), state, sizeof *self);
  const size_t m = rows->x.n;
  markov_chain query_chain;
  markov_read(rows->kernel, &query_chain, &(markov_parameters){{0}, {0}});
  for (size_t c = 0; c < query_chain.count; c++)
    self->chain.parts[c].is_excluded = query_chain.parts[c].is_excluded;
  double *explained = ALLOCATE(ctx, double, m * self->q);
  compute_posterior_moments(ctx, self, &rows->x, explained,
                            rows->variance ? rows->variance : ALLOCATE(ctx, double, m));
  conditional_init_unexplained(self->problem, rows);
  for (size_t i = 0; i < m * self->q; i++)
    rows->unexplained[i] -= explained[i];
  if (!rows->covariance)
    return;
  double *root = create_identity_rows(ctx, m, m);
  transform_normals(ctx, self, rows->x, m, root);
  conditional_set_covariance_from_root(ctx, root, m, rows);
}

const gp_solver state_space_solver = {.name = "state_space",
                                      .accepts = state_space_accepts,
                                      .open = state_space_open,
                                      .prefetch = state_space_prefetch,
                                      .factor = state_space_factor,
                                      .load = state_space_open,
                                      .solve = state_space_solve,
                                      .condition = state_space_condition,
                                      .draw = state_space_draw};
