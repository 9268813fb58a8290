/* Routine registration. */
#include <R_ext/Rdynload.h>
#include <R_ext/Visibility.h>

#include "call/context.h"
#include "call/gp.h"
#include "call/hermite.h"
#include "call/kernel.h"
#include "call/moments.h"
#include "call/sobolev.h"

#define ROUTINES(X)                                                                                \
  BASE_ROUTINES(X)                                                                                 \
  GP_ROUTINES(X) HERMITE_ROUTINES(X) KERNEL_ROUTINES(X) MOMENTS_ROUTINES(X) SOBOLEV_ROUTINES(X)

#define DEFINE_ENTRY(name)                                                                         \
  static SEXP enter_##name(SEXP args) { return run_routine(call_##name, args); }
ROUTINES(DEFINE_ENTRY)

/* The cast through void (*)(void) is the one that compilers accept between function types. */
#define REGISTER(name) {#name, (DL_FUNC)(void (*)(void))enter_##name, 1},
static const R_CallMethodDef routines[] = {ROUTINES(REGISTER){NULL, NULL, 0}};

void attribute_visible R_init_rkhs(DllInfo *dll) {
  R_registerRoutines(dll, NULL, routines, NULL, NULL);
  R_useDynamicSymbols(dll, FALSE);
  R_forceSymbols(dll, TRUE);
  record_thread_safe_process();
}
