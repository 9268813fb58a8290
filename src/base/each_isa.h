/* Compiles the file named by ISA_BODY once per instruction set:
 *
 *   #define ISA_BODY "area/loop_body.h"    holds  ISA_TARGET static void ISA(loop)(...) {...}
 *   #include "base/each_isa.h"
 *   static loop_fn *const loops[ISA_COUNT] = ISA_TABLE(loop);    then  loops[ctx->isa](...)
 *
 * The body can use LANES and the operations of vector.h. Include this once per source file. */
#include "base/isa.h"

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define ISA(name) name##_portable
#define ISA_TARGET
#define LANES 2
#include "base/vector.h"

#include ISA_BODY
#undef ISA
#undef ISA_TARGET
#undef LANES

#if ISA_X86
#include <immintrin.h>

#define ISA(name) name##_avx2
#define ISA_TARGET __attribute__((target("avx2,fma")))
#define LANES 4
#include "base/vector.h"

#include ISA_BODY
#undef ISA
#undef ISA_TARGET
#undef LANES

#define ISA(name) name##_avx512
#define ISA_TARGET __attribute__((target("avx2,fma,avx512f,avx512dq")))
#define LANES 8
#include "base/vector.h"

#include ISA_BODY
#undef ISA
#undef ISA_TARGET
#undef LANES
#endif

#undef ISA_BODY
