// capsroute._cuda: the operators for CUDA tensors.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include "cuda/device/errors.h"
#include "cuda/operators.h"
#include "cuda/plan.h"
#include "cuda/routing/kernels.h"
#include "cuda/routing/launch.h"

namespace capsroute::cuda {
namespace {

using torch::stable::accelerator::DeviceGuard;

void run_routing(const Problem& problem, const Tensor& votes) {
  on_device_of(votes, [&](const Stream& stream) {
    Job job(problem, plan_for_device(Request(problem), ForcedPlan::get()));
    OptionalTensor workspace;
    if (const int64_t bytes = job.plan.workspace_bytes()) {
      workspace = kDevice.empty(votes, {bytes}, ScalarType::Byte);
      job.workspace = static_cast<char*>(workspace->data_ptr());
    }
    launch(job, static_cast<cudaStream_t>(stream.handle));
  });
}

}  // namespace

const Device kDevice{run_routing, run_squash, throw_cuda_out_of_memory, nullptr};

void on_device_of(const Tensor& tensor, const std::function<void(const Stream&)>& use) {
  STD_TORCH_CHECK(tensor.is_cuda(), "every tensor must be on the same device");
  const int device = tensor.get_device_index();
  const DeviceGuard guard(device);
  Stream stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream.handle));
  check(cudaDeviceGetAttribute(&stream.sms, cudaDevAttrMultiProcessorCount, device),
        "reading the device's limits");
  use(stream);
}

STABLE_TORCH_LIBRARY_IMPL(capsroute, CUDA, library) { implement_all(library); }

PYBIND11_MODULE(_cuda, module) {
  module.attr("ARCHITECTURES") = architectures();
  module.def("runs_on", [](int device) {
    const DeviceGuard guard(device);
    return has_kernels();
  });
  bind_plan(module, [](const Problem& problem, int device) {
    const DeviceGuard guard(device);
    return plan_for_device(Request(problem), ForcedPlan::get());
  });
  bind_layer(module);
}

}  // namespace capsroute::cuda
