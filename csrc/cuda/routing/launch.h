// Planning for a real GPU, and the launch itself. Both act on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "job.h"

namespace capsroute::cuda {

// Whether this build has code that the current device can run.
bool has_kernels();

// make_plan for the current device, cut down to what the driver says can run at once.
Plan plan_for_device(const Request& request, const Forced& forced);

void launch(const Job& job, cudaStream_t stream);

}  // namespace capsroute::cuda
