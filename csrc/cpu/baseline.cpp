// The kernels on the vectors that every processor has: SSE2 on x86-64, NEON on ARM.
#include "instruction_sets.h"

#define CAPSROUTE_SET baseline
#define CAPSROUTE_VECTOR_BYTES 16
#include "kernels.h"
