// The kernels on AVX-512.
#ifdef __x86_64__
#include <immintrin.h>

#include "instruction_sets.h"

#define CAPSROUTE_SET avx512
#define CAPSROUTE_VECTOR_BYTES 64
#define CAPSROUTE_X86_CONVERSIONS
CAPSROUTE_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq")
#include "kernels.h"
CAPSROUTE_END_TARGET
#endif
