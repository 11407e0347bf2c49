// capsroute._cuda: the operators for CUDA tensors.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include "cuda/routing/kernels.h"
#include "cuda/routing/launch.h"
#include "plan.h"
#include "routing.h"

namespace capsroute::cuda {
namespace {

using torch::stable::accelerator::DeviceGuard;

void run(const Problem& problem, const Tensor& votes);
constexpr Device kDevice{run, false, throw_cuda_out_of_memory};

void run(const Problem& problem, const Tensor& votes) {
  const int device = votes.get_device_index();
  const DeviceGuard guard(device);
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));

  Job job{problem, plan_for_device(problem, ForcedPlan::get()), nullptr};
  // Torch's allocator reuses this only in stream order, so it may be freed before the kernel ends.
  OptionalTensor workspace;
  if (const int64_t bytes = job.plan.workspace_bytes()) {
    workspace = kDevice.allocate(
        [&] { return torch::stable::new_empty(votes, {bytes}, ScalarType::Byte); });
    job.workspace = static_cast<char*>(workspace->data_ptr());
  }
  launch(job, static_cast<cudaStream_t>(stream));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(capsroute, CUDA, library) { implement_routing<kDevice>(library); }

PYBIND11_MODULE(_cuda, module) {
  module.attr("ARCHITECTURES") = architectures();
  module.def("runs_on", [](int device) {
    const DeviceGuard guard(device);
    return has_kernels();
  });
  bind_plan(module, [](const Problem& problem, int device) {
    const DeviceGuard guard(device);
    return plan_for_device(problem, ForcedPlan::get());
  });
}

}  // namespace capsroute::cuda
