// The kernels on AVX2.
#ifdef __x86_64__
#include <immintrin.h>

#include "instruction_sets.h"

#define CAPSROUTE_SET avx2
#define CAPSROUTE_VECTOR_BYTES 32
#define CAPSROUTE_X86_CONVERSIONS
CAPSROUTE_BEGIN_TARGET("avx2,fma,f16c")
#include "kernels.h"
CAPSROUTE_END_TARGET
#endif
