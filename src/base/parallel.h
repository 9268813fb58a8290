/* Parallel loops. All multithreading uses these functions. */
#ifndef RKHS_BASE_PARALLEL_H
#define RKHS_BASE_PARALLEL_H

#include "base/context.h"

/* Runs task `index` of `job`. `thread` is less than ctx->threads and indexes per-thread scratch. A
 * task must call neither the context nor the BLAS. */
typedef void task_fn(const void *job, size_t index, size_t thread);

/* Runs tasks 0, ..., count - 1 in any order, polling for interrupts between batches. `task_cost` is
 * an approximate time in nanoseconds: it sizes the batches and keeps small jobs serial. */
void parallel_for(const context *ctx, size_t count, double task_cost, task_fn *task,
                  const void *job);

/* Like parallel_for(), for steps that need a context. Each step's context has memory that is
 * released after the step, and runs all linear algebra on its thread. If `count` is 1, the step
 * uses the caller's threads and BLAS instead. */
typedef void step_fn(const context *ctx, const void *job, size_t index);
void parallel_run_steps(const context *ctx, size_t count, double step_cost, step_fn *step,
                        const void *job);

/* The context for a loop of total time `cost` that alternates with BLAS calls. OpenMP threads and
 * BLAS threads both spin after their work, which costs the other pool about 5 to 10 ms at each
 * switch, so only long loops run in parallel. */
context with_blas_interleaving(const context *ctx, double cost);

/* The context for a sequence of small steps, for which OpenMP and BLAS threads only add
 * overhead. */
static inline context with_single_thread(const context *ctx) {
  context serial = *ctx;
  serial.threads = 1, serial.without_blas = true;
  return serial;
}

/* The context for many consecutive short parallel loops. */
static inline context with_spinning_threads(const context *ctx) {
  context spinning = *ctx;
  spinning.threads_spinning = true;
  return spinning;
}

/* The number of threads to use. `requested` is the user's setting, or 0 for the default. */
int parallel_get_thread_count(int requested, bool is_forked);

#endif
