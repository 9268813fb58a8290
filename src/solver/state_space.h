/* The state-space solver's state, shared by state_space.c and its vector loops. */
#ifndef RKHS_SOLVER_STATE_SPACE_H
#define RKHS_SOLVER_STATE_SPACE_H

#include "solver/markov.h"
#include "solver/solver.h"

/* Both filters save a checkpoint every BLOCK_ROWS rows, so the posterior at any point takes only a
 * few filter steps. */
enum { BLOCK_ROWS = 16, MAX_PREFETCHED = 256 };

typedef struct {
  markov_parameters parameters;
  double noise_ratio[MAX_PART_SIZE]; /* one per derivative order that is observed */
} parameter_set;

typedef struct {
  parameter_set parameters;
  bool is_computed, is_consumed; /* a result is used once, since the data may then change */
  gp_whitened result;
} evaluation;

typedef struct {
  const gp_problem *problem;
  size_t n, q;
  markov_chain chain;
  const size_t *sorted; /* row indices in time order; NULL if already sorted */
  parameter_set current;
  /* The forward state after the rows before each block, and the backward state after the rest. */
  double *checkpoints[2];
  size_t record_size;
  evaluation *evaluations; /* queued by `prefetch` */
  size_t evaluation_count;
  bool evaluations_consumed;
} state_space;

static inline size_t state_space_get_row(const state_space *self, size_t position) {
  return self->sorted ? self->sorted[position] : position;
}

/* One pass of a filter over the data, run in segments. */
typedef struct {
  const state_space *self;
  evaluation *evaluations; /* one per lane */
  size_t evaluation_count;
  double direction;
  size_t rows;         /* number of rows to process */
  double *checkpoints; /* or NULL */
  void *memory;
} sweep;

/* Points at which to compute the posterior. If `x` is NULL, computes the leave-one-out posterior of
 * each row. */
typedef struct {
  const state_space *self;
  size_t count;
  const points *x;
  double *explained, *variance; /* k'A^-1 V (count by q), and the variance */
  void **memory;                /* per thread */
} query_batch;

/* Sample paths at `x`, generated in time order. They overwrite `normals` (x.n by `draws`). */
typedef struct {
  const state_space *self;
  points x;
  const size_t *sorted;
  size_t draws;
  double *normals, *states; /* `states` is size by draws, initially 0 */
  void *memory;
} sample_path;

typedef struct {
  size_t lanes;
  size_t (*get_workspace_size)(const state_space *self);
  void (*run_sweep)(const sweep *s, size_t first, size_t end);
  void (*finish_sweeps)(const sweep *forwards, const sweep *backwards);
  void (*prepare_workspace)(const state_space *self, void *memory);
  void (*predict_batch)(const void *job, size_t batch, size_t thread);
  void (*compute_loo_batch)(const void *job, size_t batch,
                            size_t thread); /* a block in each lane */
  void (*draw)(const context *ctx, const sample_path *p);
} state_space_loops;

extern const state_space_loops *const state_space_loops_by_isa[ISA_COUNT];

/* Returns the number of rows with time <= `x`. */
size_t state_space_count_rows_up_to(const state_space *self, double x);

#endif
