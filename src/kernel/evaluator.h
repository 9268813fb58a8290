/* Per-thread state for kernel evaluation, and the MPFR operations used by arithmetic.h. */
#ifndef RKHS_KERNEL_EVALUATOR_H
#define RKHS_KERNEL_EVALUATOR_H

#include "base/table_exp.h"
#include "kernel/kernel.h"

/* A strip is a batch of values, short enough that a few dozen strips fit in the L1 cache. */
enum { STRIP_LENGTH = 128, REGISTER_COUNT = 192 };

typedef __mpfr_struct mp_number;

struct evaluator {
  const kernel *kernel;
  unsigned arithmetic;
  const void *const *tables; /* per node */
  void *value, *gradient;    /* the results: one strip, and one per partial */
  void *scratch;
  mpfr_ptr registers;
  mpfr_srcptr exp_table;
  size_t used_register_count, saved_register_count;
  char padding[64]; /* avoids false sharing between threads */
};

static inline mpfr_ptr mp_allocate_register(evaluator *m) {
  return m->registers + m->used_register_count++;
}

static inline mpfr_ptr mp_load_constant(evaluator *m, double c) {
  mpfr_ptr result = mp_allocate_register(m);
  mpfr_set_d(result, c, MPFR_RNDN);
  return result;
}

static inline mpfr_ptr mp_load_pi(evaluator *m) {
  mpfr_ptr result = mp_allocate_register(m);
  mpfr_const_pi(result, MPFR_RNDN);
  return result;
}

static inline mpfr_ptr mp_compute_exp(evaluator *m, mpfr_srcptr x) {
  mpfr_ptr result = mp_allocate_register(m);
  exp_table_evaluate(result, x, m->exp_table, result + 1); /* the next registers are free */
  return result;
}

static inline mpfr_ptr
mp_apply_unary(evaluator *m, int (*operation)(mpfr_ptr, mpfr_srcptr, mpfr_rnd_t), mpfr_srcptr x) {
  mpfr_ptr result = mp_allocate_register(m);
  operation(result, x, MPFR_RNDN);
  return result;
}

static inline mpfr_ptr
mp_apply_binary(evaluator *m, int (*operation)(mpfr_ptr, mpfr_srcptr, mpfr_srcptr, mpfr_rnd_t),
                mpfr_srcptr a, mpfr_srcptr b) {
  mpfr_ptr result = mp_allocate_register(m);
  operation(result, a, b, MPFR_RNDN);
  return result;
}

static inline void mp_assign(evaluator *m, mpfr_ptr variable, mpfr_srcptr value) {
  mpfr_set(variable, value, MPFR_RNDN);
  m->used_register_count = m->saved_register_count;
}

#endif
