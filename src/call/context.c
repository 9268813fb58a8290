/* The context implementation for R. Memory comes from malloc, not R_alloc: a parameter search must
 * free each n x n workspace immediately, not at the next garbage collection. */
#include "call/context.h"

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifndef _WIN32
#include <sys/resource.h>
#endif

#include "base/parallel.h"
#include "call/huge_pages.h"

enum { ALIGNMENT = 64, MAX_THREADS = 1024 };

typedef struct block {
  struct block *previous;
} block;

typedef struct arena {
  context ctx;
  block *last;
  size_t block_count;
  struct arena *last_child, *previous_sibling; /* children form a linked list */
} arena;

static void *arena_allocate(const context *ctx, size_t count, size_t size) {
  const double bytes = (double)count * (double)size;
  block *new_block =
      bytes < (double)(SIZE_MAX / 2) ? malloc(sizeof(block) + ALIGNMENT + count * size) : NULL;
  if (!new_block && ctx->allocation_failure_jump)
    longjmp(*ctx->allocation_failure_jump, 1);
  if (!new_block)
    raise_error("Cannot allocate %.3g GB of working memory.", bytes / 1e9);
  advise_huge_pages(new_block, count * size);
  arena *memory = ctx->arena;
  new_block->previous = memory->last;
  memory->last = new_block;
  memory->block_count++;
  char *start = (char *)(new_block + 1);
  return start + (ALIGNMENT - (uintptr_t)start % ALIGNMENT);
}

static size_t arena_mark(const context *ctx) { return ((const arena *)ctx->arena)->block_count; }

static void arena_release(const context *ctx, size_t mark) {
  for (arena *memory = ctx->arena; memory->block_count > mark; memory->block_count--) {
    block *last = memory->last;
    memory->last = last->previous;
    free(last);
  }
}

static void raise_allocation_error(void) { raise_error("Cannot allocate working memory."); }

static const context *arena_create_child(const context *ctx) {
  arena *parent = ctx->arena, *child = malloc(sizeof *child);
  if (!child && ctx->allocation_failure_jump)
    longjmp(*ctx->allocation_failure_jump, 1);
  if (!child)
    raise_allocation_error();
  *child = (arena){.ctx = *ctx, .previous_sibling = parent->last_child};
  child->ctx.arena = parent->last_child = child;
  return &child->ctx;
}

static void free_arenas(void *data) {
  arena *root = data;
  arena_release(&root->ctx, 0);
  while (root->last_child) {
    arena *child = root->last_child;
    root->last_child = child->previous_sibling;
    free_arenas(child);
    free(child);
  }
}

/* Whether this process was created by fork() without exec(), from the Linux flag PF_FORKNOEXEC. Its
 * parent may have started OpenMP threads before this library was loaded. */
static bool is_forked_process(void) {
  enum { FORKED_WITHOUT_EXEC = 0x40 };
  char line[512];
  unsigned flags = 0;
  FILE *stat = fopen("/proc/self/stat", "r");
  if (!stat)
    return false;
  const char *after_name = fgets(line, sizeof line, stat) ? strrchr(line, ')') : NULL;
  fclose(stat);
  return after_name && sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         (flags & FORKED_WITHOUT_EXEC);
}

static pid_t thread_safe_pid; /* the only process in which threads are safe */

void record_thread_safe_process(void) { thread_safe_pid = is_forked_process() ? 0 : getpid(); }

static int get_thread_count(void) {
  SEXP option = Rf_GetOption1(Rf_install("rkhs.threads"));
  double requested = 0;
  if (!Rf_isNull(option)) {
    requested = Rf_isNumeric(option) && Rf_xlength(option) == 1 ? Rf_asReal(option) : NAN;
    if (!(requested >= 1 && requested <= MAX_THREADS && requested == floor(requested)))
      raise_error("Option `rkhs.threads` must be an integer from 1 to %d.", MAX_THREADS);
  }
  return parallel_get_thread_count((int)requested, getpid() != thread_safe_pid);
}

static isa select_isa(void) {
  SEXP option = Rf_GetOption1(Rf_install("rkhs.isa"));
  const isa widest = isa_detect_widest();
  if (Rf_isNull(option))
    return widest;
  if (Rf_isString(option) && XLENGTH(option) == 1)
    for (isa set = ISA_PORTABLE; set <= widest; set++)
      if (strcmp(CHAR(STRING_ELT(option, 0)), isa_get_name(set)) == 0)
        return set;
  raise_error(
      "Option `rkhs.isa` must name an instruction set of this processor, from \"portable\" to "
      "\"%s\".",
      isa_get_name(widest));
}

typedef struct {
  routine_fn *routine;
  SEXP args;
  const context *ctx;
} invocation;

static SEXP invoke_routine(void *data) {
  const invocation *call = data;
  return call->routine(call->ctx, call->args);
}

SEXP run_routine(routine_fn *routine, SEXP args) {
  arena root = {.ctx = {.allocate = arena_allocate,
                        .mark = arena_mark,
                        .release = arena_release,
                        .create_child = arena_create_child,
                        .poll = R_CheckUserInterrupt,
                        .raise_allocation_error = raise_allocation_error,
                        .arena = &root,
                        .threads = get_thread_count(),
                        .isa = select_isa()}};
  return R_ExecWithCleanup(invoke_routine, &(invocation){routine, args, &root.ctx}, free_arenas,
                           &root);
}

SEXP call_instruction_sets(const context *ctx, SEXP args) {
  (void)ctx, (void)args;
  const isa widest = isa_detect_widest();
  SEXP names = PROTECT(Rf_allocVector(STRSXP, widest + 1));
  for (isa set = ISA_PORTABLE; set <= widest; set++)
    SET_STRING_ELT(names, set, Rf_mkChar(isa_get_name(set)));
  UNPROTECT(1);
  return names;
}

/* Physical memory in bytes, or the process's address-space limit if that is smaller. */
SEXP call_system_memory(const context *ctx, SEXP args) {
  (void)ctx, (void)args;
  double bytes = INFINITY;
#ifndef _WIN32
  struct rlimit limit;
  if (sysconf(_SC_PHYS_PAGES) > 0)
    bytes = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
  if (getrlimit(RLIMIT_AS, &limit) == 0)
    bytes = fmin(bytes, (double)limit.rlim_cur);
#endif
  return Rf_ScalarReal(bytes);
}
