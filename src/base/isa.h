/* The instruction sets that vector loops are compiled for. See each_isa.h. */
#ifndef RKHS_BASE_ISA_H
#define RKHS_BASE_ISA_H

typedef enum { ISA_PORTABLE, ISA_AVX2, ISA_AVX512, ISA_COUNT } isa;

/* Doubles in the widest vector. Padding an array to a multiple of it suffices for every ISA. */
enum { MAX_LANES = 8 };

/* Windows is excluded because MinGW misaligns AVX values that it spills to the stack. */
#if defined(__x86_64__) && !defined(_WIN32)
#define ISA_X86 1
#define ISA_TABLE(name)                                                                            \
  { name##_portable, name##_avx2, name##_avx512 }
#else
#define ISA_X86 0
#define ISA_TABLE(name)                                                                            \
  { name##_portable, name##_portable, name##_portable }
#endif

isa isa_detect_widest(void);
const char *isa_get_name(isa instruction_set);

#endif
