#include "base/isa.h"

isa isa_detect_widest(void) {
#if ISA_X86
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
    return ISA_AVX512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return ISA_AVX2;
#endif
  return ISA_PORTABLE;
}

const char *isa_get_name(isa instruction_set) {
  static const char *const names[ISA_COUNT] = {"portable", "avx2", "avx512"};
  return names[instruction_set];
}
