#include "base/parallel.h"

#include <math.h>
#include <mpfr.h>
#include <stdlib.h>
#ifdef _OPENMP
#include <omp.h>

/* Waking a sleeping thread takes up to about 50 microseconds, and dispatching to a spinning one
 * about 2. Jobs that are not several times longer run serially. */
static const double MAX_SERIAL_COST = 1e5, MAX_SERIAL_COST_SPINNING = 1e4;
static const double CHUNK_COST = 2e3; /* per dynamically scheduled chunk */
#endif
static const double BATCH_COST = 1e8; /* between two polls */

static void run_batch(const context *ctx, size_t first, size_t end, double task_cost, task_fn *task,
                      const void *job) {
#ifdef _OPENMP
  const int threads = ctx->threads;
  const double min_parallel_cost =
      ctx->threads_spinning ? MAX_SERIAL_COST_SPINNING : MAX_SERIAL_COST;
  if (threads > 1 && end - first > 1 && (double)(end - first) * task_cost > min_parallel_cost) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, (int)ceil(CHUNK_COST / task_cost))
    for (size_t i = first; i < end; i++)
      task(job, i, (size_t)omp_get_thread_num());
    return;
  }
#else
  (void)ctx, (void)task_cost;
#endif
  for (size_t i = first; i < end; i++)
    task(job, i, 0);
}

void parallel_for(const context *ctx, size_t count, double task_cost, task_fn *task,
                  const void *job) {
  task_cost = fmax(task_cost, 1);
  const size_t batch_size = (size_t)ctx->threads * (size_t)ceil(BATCH_COST / task_cost);
  for (size_t first = 0; first < count; first += batch_size) {
    if (first > 0)
      ctx->poll();
    run_batch(ctx, first, min_size(count, first + batch_size), task_cost, task, job);
  }
}

typedef struct {
  context ctx;
  jmp_buf allocation_failure_jump;
  bool allocation_failed;
} worker;

typedef struct {
  worker *workers;
  step_fn *step;
  const void *job;
} worker_pool;

static void skip_poll(void) {}

static void run_step(const void *data, size_t index, size_t thread) {
  const worker_pool *pool = data;
  worker *w = pool->workers + thread;
  if (setjmp(w->allocation_failure_jump) == 0)
    pool->step(&w->ctx, pool->job, index);
  else
    w->allocation_failed = true;
  w->ctx.release(&w->ctx, 0);
}

void parallel_run_steps(const context *ctx, size_t count, double step_cost, step_fn *step,
                        const void *job) {
  const size_t mark = ctx->mark(ctx), threads = (size_t)ctx->threads;
  if (count == 1 || ctx->allocation_failure_jump) {
    for (size_t i = 0; i < count; i++) {
      step(ctx, job, i);
      ctx->release(ctx, mark);
    }
    return;
  }
  const worker_pool pool = {ALLOCATE(ctx, worker, threads), step, job};
  for (worker *w = pool.workers; w < pool.workers + threads; w++) {
    w->ctx = with_single_thread(ctx->create_child(ctx));
    w->ctx.poll = skip_poll, w->ctx.allocation_failure_jump = &w->allocation_failure_jump;
    w->allocation_failed = false;
  }
  parallel_for(ctx, count, step_cost, run_step, &pool);
  for (const worker *w = pool.workers; w < pool.workers + threads; w++)
    if (w->allocation_failed)
      ctx->raise_allocation_error();
  ctx->poll();
  ctx->release(ctx, mark);
}

context with_blas_interleaving(const context *ctx, double cost) {
  context result = *ctx;
  if (cost < 4e7)
    result.threads = 1;
  return result;
}

int parallel_get_thread_count(int requested, bool is_forked) {
#ifdef _OPENMP
  /* A forked child inherits the OpenMP runtime's state but not its threads, and would deadlock.
   * MPFR's caches are shared unless it was built with thread-local storage. */
  if (is_forked || !mpfr_buildopt_tls_p())
    return 1;
  const int limit = getenv("_R_CHECK_LIMIT_CORES_") ? 2 : omp_get_thread_limit();
  const int threads = requested > 0 ? requested : omp_get_max_threads();
  return threads < limit ? threads : limit;
#else
  (void)requested, (void)is_forked;
  return 1;
#endif
}
