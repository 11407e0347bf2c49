// The kernels of one instruction set. The including file includes instruction_sets.h first, and
// defines CAPSROUTE_SET, the namespace, and CAPSROUTE_VECTOR_BYTES.
#pragma once

#include "convolution/kernels.h"
#include "layer/microbatches.h"
#include "routing/batch.h"
#include "squash.h"

namespace capsroute::CAPSROUTE_SET {

const Kernels kKernels{solve, solve_layer, squash, convolution::multiply_batch,
                       convolution::transform};

}  // namespace capsroute::CAPSROUTE_SET
