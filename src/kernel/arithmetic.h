/* Compiles the file named by ARITHMETIC_BODY for doubles on each instruction set, and for MPFR.
 *
 * The body names its functions NAME(f), marks them TARGET or INLINE, and gives each a parameter
 * `evaluator *m`. Arrays have type `number` and length STRIP. A `real` is a vector of doubles or an
 * MPFR register:
 *
 *   EACH(i, count) store(out + i, apply_exp(mul_scalar(load(s + i), -0.5)));
 *
 * Registers are valid for one iteration of EACH. An inner loop updates a `real` returned by an
 * operation with ASSIGN, which frees the registers of the expression. */

#include "kernel/evaluator.h"

#define NAME(f) ISA(f)
#define TARGET ISA_TARGET
#define INLINE VEC_INLINE
#define STRIP ((size_t)STRIP_LENGTH)
#define number double
#define real vec
#define EACH(i, count) for (size_t i = ((void)m, 0); (i) < (count); (i) += LANES)
#define ASSIGN(variable, value) ((variable) = (value))
#define load(source) vec_load(source)
#define broadcast(source) vec_set(*(source))
#define store(destination, x) vec_store(destination, x)
#define constant(c) vec_set(c)
#define pi() vec_set(M_PI)
#define add(a, b) ((a) + (b))
#define sub(a, b) ((a) - (b))
#define mul(a, b) ((a) * (b))
#define divide(a, b) ((a) / (b))
#define add_scalar(x, c) ((x) + (double)(c))
#define mul_scalar(x, c) ((x) * (double)(c))
#define div_scalar(x, c) ((x) * (1.0 / (c)))
#define apply_exp(x) vec_exp(x)
#define apply_sqrt(x) vec_sqrt(x)
#define apply_shifted_sine(x, quadrants) vec_compute_shifted_sine(x, quadrants)
#define round_nearest(x) vec_round(x)
#define clamp_above(x, c) vec_min(vec_set(c), x)
#define clamp_below(x, c) vec_max(vec_set(c), x)
#define select_less_equal(a, b, if_true, if_false)                                                 \
  vec_select((vec_mask)((a) <= (b)), if_true, if_false)

#define ISA_BODY ARITHMETIC_BODY
#include "base/each_isa.h"

#undef NAME
#undef TARGET
#undef INLINE
#undef STRIP
#undef number
#undef real
#undef EACH
#undef ASSIGN
#undef load
#undef broadcast
#undef store
#undef constant
#undef pi
#undef add
#undef sub
#undef mul
#undef divide
#undef add_scalar
#undef mul_scalar
#undef div_scalar
#undef apply_exp
#undef apply_sqrt
#undef apply_shifted_sine
#undef round_nearest
#undef clamp_above
#undef clamp_below
#undef select_less_equal

#define IN_MPFR
#define NAME(f) f##_mp
#define TARGET
#define INLINE static inline
#define STRIP ((size_t)1)
#define number mp_number
#define real mpfr_ptr
#define EACH(i, count) for (size_t i = 0; m->used_register_count = 0, (i) < (count); (i)++)
#define ASSIGN(variable, value)                                                                    \
  (m->saved_register_count = m->used_register_count, mp_assign(m, variable, value))
#define load(source) ((mpfr_ptr)(source))
#define broadcast(source) load(source)
#define store(destination, x) mpfr_set(destination, x, MPFR_RNDN)
#define constant(c) mp_load_constant(m, c)
#define pi() mp_load_pi(m)
#define add(a, b) mp_apply_binary(m, mpfr_add, a, b)
#define sub(a, b) mp_apply_binary(m, mpfr_sub, a, b)
#define mul(a, b) mp_apply_binary(m, mpfr_mul, a, b)
#define divide(a, b) mp_apply_binary(m, mpfr_div, a, b)
#define add_scalar(x, c) add(x, constant(c))
#define mul_scalar(x, c) mul(x, constant(c))
#define div_scalar(x, c) divide(x, constant(c))
#define apply_exp(x) mp_compute_exp(m, x)
#define apply_sqrt(x) mp_apply_unary(m, mpfr_sqrt, x)
#define apply_shifted_sine(x, quadrants)                                                           \
  mul_scalar(mp_apply_unary(m, (quadrants)&1 ? mpfr_cos : mpfr_sin, x), (quadrants)&2 ? -1 : 1)
#define round_nearest(x) mp_apply_unary(m, mpfr_rint, x)
#define clamp_above(x, c) mp_apply_binary(m, mpfr_min, x, constant(c))
#define clamp_below(x, c) mp_apply_binary(m, mpfr_max, x, constant(c))
#define select_less_equal(a, b, if_true, if_false) (mpfr_lessequal_p(a, b) ? (if_true) : (if_false))

#include ARITHMETIC_BODY

#if ISA_X86
#define ARITHMETIC_TABLE(f)                                                                        \
  { f##_portable, f##_avx2, f##_avx512, f##_mp }
#else
#define ARITHMETIC_TABLE(f)                                                                        \
  { f##_portable, f##_portable, f##_portable, f##_mp }
#endif
