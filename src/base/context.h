/* Host services for the numerical core: memory, interrupts, threads and instruction set. */
#ifndef RKHS_BASE_CONTEXT_H
#define RKHS_BASE_CONTEXT_H

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>

#include "base/isa.h"

typedef enum {
  STATUS_OK = 0,
  STATUS_NOT_POSITIVE_DEFINITE, /* a matrix or a moment sequence is not positive definite */
  STATUS_NOT_FINITE,            /* a value overflowed, or a user-supplied function returned NaN */
  STATUS_NOT_CONVERGED,         /* the iteration limit was reached */
  STATUS_PRECISION /* the inputs or the maximum precision do not determine the result */
} status;

/* The host frees all memory when the call ends, normally or not, so `allocate` (on allocation
 * failure) and `poll` (on an interrupt) need not return. No callback may run in a parallel region,
 * except those of the context that parallel_run_steps() passes to a step. */
typedef struct context {
  void *(*allocate)(const struct context *ctx, size_t count, size_t size); /* 64-byte aligned */
  size_t (*mark)(const struct context *ctx);
  void (*release)(const struct context *ctx, size_t mark); /* frees all allocated since `mark` */
  /* Creates a context with a separate arena, for state that is rebuilt between other
   * allocations. */
  const struct context *(*create_child)(const struct context *ctx);
  void (*poll)(void);
  void (*raise_allocation_error)(void); /* aborts the call with an out-of-memory error */
  void *arena;
  jmp_buf *allocation_failure_jump; /* set in worker threads: longjmp target of `allocate` */
  int threads;
  bool threads_spinning; /* parallel loops are frequent enough that threads never sleep */
  bool without_blas;     /* all linear algebra runs on the calling thread */
  isa isa;
} context;

/* Allocates an uninitialised array of `count` values of `type`. */
#define ALLOCATE(ctx, type, count) ((type *)(ctx)->allocate((ctx), (count), sizeof(type)))

static inline double *allocate_zeros(const context *ctx, size_t count) {
  double *zeros = ALLOCATE(ctx, double, count);
  for (size_t i = 0; i < count; i++)
    zeros[i] = 0;
  return zeros;
}

static inline double *copy_doubles(const context *ctx, size_t count, const double *source) {
  double *copy = ALLOCATE(ctx, double, count);
  for (size_t i = 0; i < count; i++)
    copy[i] = source[i];
  return copy;
}

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t max_size(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t round_up(size_t a, size_t multiple) {
  return ceil_div(a, multiple) * multiple;
}

#endif
