// The emulated CUDA kernels as torch.ops.capsroute_emulated, on CPU tensors. One call at a time.
#include <cstring>
#include <deque>

#include "bindings/cuda/operators.h"
#include "bindings/cuda/plan.h"
#include "cuda/routing/kernels.h"
#include "machine.h"

namespace capsroute::emulator {
namespace {

cuda::Limits limits;
cuda::Plan last_plans[2];

// A tensor's stand-in in guarded memory, which lasts until `release`.
struct Moved {
  Guarded memory;
  size_t bytes;
  void* home;  // null for a tensor that the operator made

  Moved(void* data, size_t bytes, bool given)
      : memory(bytes, uintptr_t(data) % 16), bytes(bytes), home(given ? data : nullptr) {
    if (given) std::memcpy(memory.data(), data, bytes);
  }
};
std::deque<Moved> moved;

Tensor stand_in(const Tensor& tensor, bool given) {
  if (tensor.numel() == 0 || !tensor.data_ptr()) return tensor;
  int64_t last = 0;
  for (int axis = 0; axis < tensor.dim(); ++axis)
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  const size_t bytes = (last + 1) * tensor.element_size();
  char* const data = moved.emplace_back(tensor.data_ptr(), bytes, given).memory.data();
  return torch::stable::from_blob(data, tensor.sizes(), tensor.strides(), tensor.device(),
                                  tensor.scalar_type());
}

Tensor guard(Tensor argument) { return stand_in(argument, true); }

// Results and workspaces start as NaN.
Tensor poisoned(Tensor fresh) { return stand_in(fresh, false); }

// Copies back the arguments that a kernel has changed.
void release() {
  for (const Moved& array : std::exchange(moved, {})) {
    STD_TORCH_CHECK(array.memory.intact(), "emulator: a write outside an array");
    if (array.home && std::memcmp(array.home, array.memory.data(), array.bytes)) {
      std::memcpy(array.home, array.memory.data(), array.bytes);
    }
  }
}

void run_routing(const Problem& problem, const Tensor&) {
  cuda::Job job(problem, make_plan(cuda::Request(problem), limits, cuda::ForcedPlan::get()));
  const cuda::Plan& plan = last_plans[problem.pass == Pass::kBackward] = job.plan;
  STD_TORCH_CHECK(plan.shared_bytes <= limits.shared_per_block, "too much shared memory");
  const Guarded workspace(plan.workspace_bytes());
  job.workspace = workspace.data();
  const auto kernel = reinterpret_cast<void (*)(cuda::Job)>(
      cuda::kernel_for(problem.dtype, problem.pass, plan.kernel));
  run_kernel({[&] { kernel(job); },
              {plan.teams * plan.blocks, plan.threads, plan.shared_bytes},
              plan.team,
              plan.blocks});
  STD_TORCH_CHECK(workspace.intact(), "emulator: a write outside the workspace");
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(capsroute_emulated, CPU, library) {
  cuda::implement_all(library);
  library.impl("guard", TORCH_BOX(&guard));
}

PYBIND11_MODULE(_emulator, module) {
  module.def("configure", [](unsigned new_seed, int sms, int per_block, int per_sm, int reserved,
                             bool clusters, bool cooperative) {
    seed = new_seed;
    limits = {sms, per_block, per_sm, reserved, clusters, cooperative};
  });
  module.def("release", release);
  module.def("launches", [] { return launches; });
  module.def(
      "last_plan", [](bool backward) { return cuda::describe(last_plans[backward]); },
      pybind11::arg("backward"));
  cuda::bind_plan(module, [](const Problem& problem, int) {
    return make_plan(cuda::Request(problem), limits, cuda::ForcedPlan::get());
  });
  cuda::bind_layer(module);
}

}  // namespace capsroute::emulator

namespace capsroute::cuda {

const Device kDevice{emulator::run_routing, run_squash, throw_cuda_out_of_memory,
                     emulator::poisoned};

void on_device_of(const Tensor&, const std::function<void(const Stream&)>& use) {
  use({nullptr, emulator::limits.sms});
}

}  // namespace capsroute::cuda
