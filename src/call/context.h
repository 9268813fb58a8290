/* The entry to the .Call layer. Every routine takes a context and one named list, which it reads
 * with the accessors of fields.h. */
#ifndef RKHS_CALL_CONTEXT_H
#define RKHS_CALL_CONTEXT_H

#include "base/context.h"
#include "call/fields.h"

typedef SEXP routine_fn(const context *ctx, SEXP args);

/* Each module's header lists its routines as X(name): call_NAME in C, C_NAME in R. */
#define DECLARE_ROUTINE(name) routine_fn call_##name;
#define BASE_ROUTINES(X) X(instruction_sets) X(system_memory)
BASE_ROUTINES(DECLARE_ROUTINE)

/* Runs `routine` in a new context, whose memory is freed on return, error or interrupt. */
SEXP run_routine(routine_fn *routine, SEXP args);

/* Called at load time. Disables threads in any forked process, where OpenMP is unsafe. */
void record_thread_safe_process(void);

#endif
