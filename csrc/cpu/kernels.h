// The kernels of one instruction set. The including file includes instruction_sets.h first, and
// defines CAPSROUTE_SET, the namespace, and CAPSROUTE_VECTOR_BYTES.
#pragma once

#include "convolution/kernels.h"
#include "layer/solve.h"
#include "routing/maps.h"
#include "squash.h"

namespace capsroute::CAPSROUTE_SET {

const Kernels kKernels{CAPSROUTE_VECTOR_BYTES,
                       route_inputs_in_lanes,
                       route_samples_in_lanes,
                       route_map,
                       solve_layer,
                       squash,
                       convolution::multiply_batch,
                       convolution::transform};

}  // namespace capsroute::CAPSROUTE_SET
