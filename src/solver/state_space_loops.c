/* The state-space solver's vector loops for the likelihood, posterior moments and draws. The file
 * includes itself for each instruction set. */
#ifdef ISA_BODY
#include "solver/filter_body.h"

#define workspace ISA(workspace)

typedef struct {
  process p;
  filter forward, backward, merged;
  vec noise_ratio[MAX_PART_SIZE], h[MAX_STATE_SIZE],
      prior_variance; /* h, prior_variance: order 0, forward */
  size_t active_count;
  ISA(likelihood_sums) likelihood_sums;
  vec *values, *total, *saved; /* `saved` has the filter state before each row of a block */
  vec buffer[];
} workspace;

static size_t ISA(get_workspace_size)(const state_space *self) {
  const size_t columns = max_size(self->q, self->chain.size + 1);
  return sizeof(workspace) + sizeof(vec) * (columns * (3 * self->chain.size + 1 + 2 * columns) +
                                            BLOCK_ROWS * self->record_size);
}

ISA_TARGET static void ISA(init_workspace)(const state_space *self, workspace *w,
                                           const evaluation *evaluations, size_t count) {
  const size_t columns = max_size(self->q, self->chain.size + 1),
               mean_size = self->chain.size * columns;
  const markov_parameters *parameters[LANES];
  for (size_t lane = 0; lane < LANES; lane++) {
    const parameter_set *s =
        evaluations ? &evaluations[min_size(lane, count - 1)].parameters : &self->current;
    parameters[lane] = &s->parameters;
    for (size_t g = 0; g < self->problem->group_count; g++)
      w->noise_ratio[g][lane] = s->noise_ratio[g];
  }
  ISA(init_process)(&w->p, &self->chain, parameters);
  w->active_count = ISA(build_observation_vector)(&w->p, vec_set(0), 1, w->h, &w->prior_variance);
  w->forward.mean = w->buffer, w->backward.mean = w->buffer + mean_size,
  w->merged.mean = w->buffer + 2 * mean_size;
  w->forward.columns = w->backward.columns = self->q;
  w->values = w->buffer + 3 * mean_size;
  w->likelihood_sums = (ISA(likelihood_sums)){vec_set(1), vec_set(0), w->values + columns};
  w->total = w->likelihood_sums.gram + columns * columns;
  w->saved = w->total + columns * columns;
  memset(w->likelihood_sums.gram, 0, 2 * columns * columns * sizeof(vec));
}

ISA_TARGET static void ISA(prepare_workspace)(const state_space *self, void *memory) {
  ISA(init_workspace)(self, memory, NULL, 0);
}

/* Updates `f` with the row in `w->values`, and returns the innovation variance. */
VEC_INLINE vec ISA(update_with_row)(const state_space *self, workspace *w, filter *f,
                                    double direction, vec order, vec noise) {
  vec h[MAX_STATE_SIZE], prior_variance = w->prior_variance;
  const bool is_value_only = !self->problem->x.orders;
  const size_t active_count =
      is_value_only ? w->active_count
                    : ISA(build_observation_vector)(&w->p, order, direction, h, &prior_variance);
  noise = vec_max(noise + self->problem->jitter * prior_variance, vec_set(1e-250));
  return ISA(update_filter)(&w->p, f, is_value_only ? w->h : h, active_count, noise, w->values);
}

VEC_INLINE vec ISA(filter_row)(const state_space *self, workspace *w, filter *f, double direction,
                               vec time, vec order, vec noise) {
  ISA(advance_filter)(&w->p, f, time);
  return ISA(update_with_row)(self, w, f, direction, order, noise);
}

/* Filters the row at `position` in every lane. With `zero_values`, its observed values are zero. */
VEC_INLINE vec ISA(filter_position)(const state_space *self, workspace *w, filter *f,
                                    double direction, size_t position, bool zero_values) {
  const gp_problem *problem = self->problem;
  const size_t row = state_space_get_row(self, position);
  for (size_t j = 0; j < f->columns; j++)
    w->values[j] = vec_set(zero_values ? 0 : problem_get_entry(problem, row, j));
  return ISA(filter_row)(self, w, f, direction, vec_set(direction * problem->x.x[row]),
                         vec_set(problem->x.orders ? problem->x.orders[row] : 0),
                         w->noise_ratio[problem_get_group(problem, row)] *
                             problem->relative_noise[row]);
}

/* A record has a filter's time, its factors and its means, in this order. */
#define EACH_FIELD(f, size, EXCHANGE)                                                              \
  EXCHANGE((f)->time);                                                                             \
  for (size_t i = 0; i < (size); i++) {                                                            \
    EXCHANGE((f)->covariance.d[i]);                                                                \
    for (size_t j = 0; j < i; j++)                                                                 \
      EXCHANGE((f)->covariance.l[i][j]);                                                           \
  }                                                                                                \
  for (size_t i = 0; i < (size) * (f)->columns; i++)                                               \
  EXCHANGE((f)->mean[i])

/* Copies one lane of `f` to the checkpoint `record` if `save` is true, and otherwise from it. */
ISA_TARGET static void ISA(exchange_checkpoint)(size_t size, filter *f, int lane, double *record,
                                                bool save) {
#define ONE_LANE(field) (save ? (*record++ = (field)[lane]) : ((field)[lane] = *record++))
  EACH_FIELD(f, size, ONE_LANE);
}

ISA_TARGET static void ISA(exchange_lanes)(size_t size, filter *f, vec *record, bool save) {
#define ALL_LANES(field) (save ? (*record++ = (field)) : ((field) = *record++))
  EACH_FIELD(f, size, ALL_LANES);
}

/* Blocked summation of a few thousand terms limits the rounding error to about 1e-14 for 1e7
 * rows. */
ISA_TARGET static void ISA(flush_partial_sums)(workspace *w, size_t q) {
  for (size_t i = 0; i < q * q; i++) {
    w->total[i] += w->likelihood_sums.gram[i];
    w->likelihood_sums.gram[i] = vec_set(0);
  }
}

/* The total likelihood is the product of the two sweeps' likelihoods and the integral that merges
 * their filters, divided by that integral without data. Merging with an empty backward filter
 * applies only the weight of a Sobolev part at its upper end. */
ISA_TARGET static void ISA(finish_sweeps)(const sweep *s, const sweep *backwards) {
  const size_t q = s->self->q;
  workspace *w = s->memory, *other = backwards ? backwards->memory : NULL;
  ISA(likelihood_sums) prior_sums = {vec_set(1), vec_set(0), NULL};
  if (other || s->self->chain.is_bounded) {
    const vec time = w->forward.time;
    w->backward.columns = w->merged.columns = 0;
    ISA(init_filter)(&w->p, &w->backward, -1);
    ISA(init_filter)(&w->p, &w->merged, 1);
    ISA(advance_filter)(&w->p, &w->backward, -time);
    ISA(advance_filter)(&w->p, &w->merged, time);
    ISA(merge_filters)(&w->p, &w->merged, &w->backward, w->values, &prior_sums);
    if (other)
      ISA(advance_filter)(&w->p, &other->forward, -time);
    ISA(merge_filters)(&w->p, &w->forward, other ? &other->forward : &w->backward, w->values,
                       &w->likelihood_sums);
  }
  if (other) {
    w->likelihood_sums.product *= other->likelihood_sums.product;
    w->likelihood_sums.exponent += other->likelihood_sums.exponent;
    for (size_t i = 0; i < q * q; i++)
      w->total[i] += other->total[i] + other->likelihood_sums.gram[i];
  }
  ISA(flush_partial_sums)(w, q);
  const vec log_determinant = vec_log(w->likelihood_sums.product / prior_sums.product) +
                              (w->likelihood_sums.exponent - prior_sums.exponent) * M_LN2;
  for (size_t lane = 0; lane < s->evaluation_count; lane++) {
    evaluation *t = s->evaluations + lane;
    t->is_computed = true;
    t->result.log_determinant = log_determinant[lane];
    for (size_t i = 0; i < q * q; i++)
      t->result.gram[i] = w->total[i][lane];
  }
}

ISA_TARGET static void ISA(run_sweep)(const sweep *s, size_t first, size_t end) {
  const state_space *self = s->self;
  const size_t n = self->n, size = self->chain.size;
  const bool forwards = s->direction > 0;
  workspace *w = s->memory;
  if (first == 0) {
    ISA(init_workspace)(self, w, s->evaluations, s->evaluation_count);
    ISA(init_filter)(&w->p, &w->forward, s->direction);
  }
  for (size_t step = first; step < end + (end == n); step++) {
    const size_t boundary = forwards ? step : n - step;
    if (s->checkpoints && (boundary % BLOCK_ROWS == 0 || boundary == n))
      ISA(exchange_checkpoint)(size, &w->forward, 0,
                               s->checkpoints + ceil_div(boundary, BLOCK_ROWS) * self->record_size,
                               true);
    if (step == n)
      break;
    const vec variance =
        ISA(filter_position)(self, w, &w->forward, s->direction, boundary - !forwards, false);
    ISA(accumulate_likelihood)(&w->likelihood_sums, self->q, variance, w->values);
    if (step % 4096 == 0)
      ISA(flush_partial_sums)(w, self->q);
  }
}

/* Restores each lane from its checkpoint, filters the rows before its boundary (backwards: from its
 * boundary on), and advances to `time`. Finished lanes get dummy rows with noise 1e250. */
ISA_TARGET static void ISA(advance_from_checkpoint)(const state_space *self, workspace *w,
                                                    filter *f, double direction,
                                                    const size_t *boundaries, vec time) {
  const gp_problem *problem = self->problem;
  const bool forwards = direction > 0;
  size_t positions[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    const size_t block =
        forwards ? boundaries[lane] / BLOCK_ROWS : ceil_div(boundaries[lane], BLOCK_ROWS);
    positions[lane] = min_size(block * BLOCK_ROWS, self->n);
    ISA(exchange_checkpoint)(self->chain.size, f, lane,
                             self->checkpoints[!forwards] + block * self->record_size, false);
  }
  while (memcmp(positions, boundaries, sizeof positions) != 0) {
    vec next_time = direction * time, order = vec_set(0), noise = vec_set(1e250);
    memset(w->values, 0, self->q * sizeof(vec));
    for (int lane = 0; lane < LANES; lane++) {
      if (positions[lane] == boundaries[lane])
        continue;
      const size_t row =
          state_space_get_row(self, forwards ? positions[lane]++ : --positions[lane]);
      next_time[lane] = direction * problem->x.x[row];
      order[lane] = problem->x.orders ? problem->x.orders[row] : 0;
      noise[lane] = problem_get_noise(problem, row);
      for (size_t j = 0; j < self->q; j++)
        w->values[j][lane] = problem_get_entry(problem, row, j);
    }
    ISA(filter_row)(self, w, f, direction, next_time, order, noise);
  }
  ISA(advance_filter)(&w->p, f, direction * time);
}

/* h'P h, with h'mean for each column in `means`. */
ISA_TARGET static vec ISA(read_filter)(size_t size, const filter *f, const vec *h, vec *means) {
  vec variance = vec_set(0);
  memset(means, 0, f->columns * sizeof(vec));
  for (size_t j = 0; j < size; j++) {
    vec projection = h[j];
    for (size_t i = j + 1; i < size; i++)
      projection += h[i] * f->covariance.l[i][j];
    variance += f->covariance.d[j] * projection * projection;
    for (size_t column = 0; column < f->columns; column++)
      means[column] += h[j] * f->mean[j + column * size];
  }
  return variance;
}

/* Merges the two filters, and writes the posterior moments of point index[lane] for each lane. */
ISA_TARGET static void ISA(write_moments)(const query_batch *job, workspace *w, const size_t *index,
                                          vec order, double jitter) {
  const state_space *self = job->self;
  vec h[MAX_STATE_SIZE], prior_variance;
  ISA(merge_filters)(&w->p, &w->forward, &w->backward, w->values, NULL);
  ISA(build_query_vector)(&w->p, order, h, &prior_variance);
  const vec variance =
      ISA(read_filter)(self->chain.size, &w->forward, h, w->values) + jitter * prior_variance;
  for (size_t lane = 0; lane < LANES && index[lane] < job->count; lane++) {
    job->variance[index[lane]] = variance[lane];
    for (size_t j = 0; j < self->q; j++)
      job->explained[index[lane] + j * job->count] = w->values[j][lane];
  }
}

ISA_TARGET static void ISA(predict_batch)(const void *data, size_t batch, size_t thread) {
  const query_batch *job = data;
  workspace *w = job->memory[thread];
  size_t index[LANES], boundaries[LANES];
  vec time = vec_set(0), order = time;
  for (size_t lane = 0; lane < LANES; lane++) {
    index[lane] = min_size(batch * LANES + lane, job->count - 1);
    time[lane] = job->x->x[index[lane]];
    order[lane] = job->x->orders ? job->x->orders[index[lane]] : 0;
    boundaries[lane] = state_space_count_rows_up_to(job->self, time[lane]);
  }
  ISA(advance_from_checkpoint)(job->self, w, &w->forward, 1, boundaries, time);
  ISA(advance_from_checkpoint)(job->self, w, &w->backward, -1, boundaries, time);
  ISA(write_moments)(job, w, index, order, 0);
}

/* Row k of each lane's block. Positions past the end repeat the last row with noise 1e250. */
typedef struct {
  size_t index[LANES];
  vec time, order, noise;
} ISA(lane_rows);

VEC_INLINE ISA(lane_rows) ISA(gather_lane_rows)(const state_space *self, size_t batch, size_t k) {
  const gp_problem *problem = self->problem;
  ISA(lane_rows) r = {.order = vec_set(0)};
  for (size_t lane = 0; lane < LANES; lane++) {
    const size_t position = (batch * LANES + lane) * BLOCK_ROWS + k;
    const size_t row = state_space_get_row(self, min_size(position, self->n - 1));
    r.index[lane] = position < self->n ? row : self->n;
    r.time[lane] = problem->x.x[row];
    r.order[lane] = problem->x.orders ? problem->x.orders[row] : 0;
    r.noise[lane] = position < self->n ? problem_get_noise(problem, row) : 1e250;
  }
  return r;
}

VEC_INLINE void ISA(update_with_lane_rows)(const state_space *self, workspace *w, filter *f,
                                           double direction, const ISA(lane_rows) *r) {
  for (size_t j = 0; j < self->q; j++)
    for (size_t lane = 0; lane < LANES; lane++)
      w->values[j][lane] =
          r->index[lane] < self->n ? problem_get_entry(self->problem, r->index[lane], j) : 0;
  ISA(update_with_row)(self, w, f, direction, r->order, r->noise);
}

/* Each lane filters one block forwards, saving the state before each row, and then backwards,
 * merging with the saved states. */
ISA_TARGET static void ISA(compute_loo_batch)(const void *data, size_t batch, size_t thread) {
  const query_batch *job = data;
  const state_space *self = job->self;
  const size_t size = self->chain.size, record_size = self->record_size;
  workspace *w = job->memory[thread];
  ISA(lane_rows) block_rows[BLOCK_ROWS];
  for (int lane = 0; lane < LANES; lane++) {
    const size_t block = min_size(batch * LANES + (size_t)lane, (self->n - 1) / BLOCK_ROWS);
    ISA(exchange_checkpoint)(size, &w->forward, lane, self->checkpoints[0] + block * record_size,
                             false);
    ISA(exchange_checkpoint)(size, &w->backward, lane,
                             self->checkpoints[1] + (block + 1) * record_size, false);
  }
  for (size_t k = 0; k < BLOCK_ROWS; k++) {
    block_rows[k] = ISA(gather_lane_rows)(self, batch, k);
    ISA(advance_filter)(&w->p, &w->forward, block_rows[k].time);
    ISA(exchange_lanes)(size, &w->forward, w->saved + k * record_size, true);
    ISA(update_with_lane_rows)(self, w, &w->forward, 1, block_rows + k);
  }
  for (size_t k = BLOCK_ROWS; k-- > 0;) {
    ISA(advance_filter)(&w->p, &w->backward, -block_rows[k].time);
    ISA(exchange_lanes)(size, &w->forward, w->saved + k * record_size, false);
    ISA(write_moments)(job, w, block_rows[k].index, block_rows[k].order, self->problem->jitter);
    ISA(update_with_lane_rows)(self, w, &w->backward, -1, block_rows + k);
  }
}

ISA_TARGET static void ISA(set_identity_means)(size_t size, filter *f) {
  f->columns = size;
  for (size_t i = 0; i < size * size; i++)
    f->mean[i] = vec_set(i % (size + 1) == 0);
}

/* Each point is sampled conditional on the data and the preceding draws, and then added to the
 * forward filter as a noise-free observation. The mean update is linear, so the filter propagates
 * only an identity matrix between points, for any number of draws. */
ISA_TARGET static void ISA(draw_paths)(const context *ctx, const sample_path *job) {
  const state_space *self = job->self;
  const size_t size = self->chain.size, m = job->x.n;
  workspace *w = job->memory;
  ISA(prepare_workspace)(self, w);
  ISA(init_filter)(&w->p, &w->forward, 1);
  for (size_t k = 0, position = 0; k < m; k++) {
    const size_t point = job->sorted[k];
    const vec time = vec_set(job->x.x[point]);
    size_t boundaries[LANES];
    for (size_t lane = 0; lane < LANES; lane++)
      boundaries[lane] = lane > 0 ? boundaries[0] : state_space_count_rows_up_to(self, time[0]);
    w->backward.columns = self->q;
    ISA(advance_from_checkpoint)(self, w, &w->backward, -1, boundaries, time);
    w->backward.columns = 0;
    ISA(set_identity_means)(size, &w->forward);
    for (; position < boundaries[0]; position++) {
      ISA(filter_position)(self, w, &w->forward, 1, position, true);
      if (position % 65536 == 0)
        ctx->poll();
    }
    ISA(advance_filter)(&w->p, &w->forward, time);

    vec h[MAX_STATE_SIZE], prior_variance, mean_weights[MAX_STATE_SIZE];
    const size_t active_count = ISA(build_query_vector)(
        &w->p, vec_set(job->x.orders ? job->x.orders[point] : 0), h, &prior_variance);
    ISA(copy_ldl_factor)(size, &w->forward.covariance, &w->merged.covariance);
    memcpy(w->merged.mean, w->forward.mean, size * size * sizeof(vec));
    w->merged.columns = size;
    ISA(merge_filters)(&w->p, &w->merged, &w->backward, w->values, NULL);
    const double sd = sqrt(ISA(read_filter)(size, &w->merged, h, mean_weights)[0]);

    /* The draw is mean_weights'state + sd * normal, so the update has an extra column for the
     * normal. */
    memcpy(w->values, mean_weights, size * sizeof(vec));
    w->values[size] = vec_set(sd);
    memset(w->forward.mean + size * size, 0, size * sizeof(vec));
    w->forward.columns = size + 1;
    /* A sum of parts is constrained only up to rounding error, which a repeated point would
     * amplify. */
    const double relative_jitter = self->chain.count > 1 ? 0x1p-70 : 0x1p-100;
    ISA(update_filter)(&w->p, &w->forward, h, active_count,
                       1e-250 + relative_jitter * prior_variance, w->values);
    for (size_t draw = 0; draw < job->draws; draw++) {
      double *state = job->states + draw * size, *normal = job->normals + point + draw * m;
      double next_state[MAX_STATE_SIZE], value = sd * *normal;
      for (size_t i = 0; i < size; i++) {
        value += mean_weights[i][0] * state[i];
        next_state[i] = w->forward.mean[i + size * size][0] * *normal;
        for (size_t j = 0; j < size; j++)
          next_state[i] += w->forward.mean[i + j * size][0] * state[j];
      }
      memcpy(state, next_state, size * sizeof *state);
      *normal = value;
    }
    if (k % 16 == 0)
      ctx->poll();
  }
}

static const state_space_loops ISA(loops) = {LANES,
                                             ISA(get_workspace_size),
                                             ISA(run_sweep),
                                             ISA(finish_sweeps),
                                             ISA(prepare_workspace),
                                             ISA(predict_batch),
                                             ISA(compute_loo_batch),
                                             ISA(draw_paths)};

#undef workspace
#else

#include "solver/state_space.h"

#include <math.h>

#define ISA_BODY "solver/state_space_loops.c"
#include "base/each_isa.h"

const state_space_loops *const state_space_loops_by_isa[ISA_COUNT] = ISA_TABLE(&loops);

#endif
