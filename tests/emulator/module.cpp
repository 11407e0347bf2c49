// The emulated CUDA kernels as torch.ops.capsroute_emulated, on CPU tensors.
#include <cstring>
#include <deque>

#include "bindings/plan.h"
#include "bindings/routing.h"
#include "cuda/routing/kernels.h"
#include "machine.h"

namespace capsroute::emulator {
namespace {

cuda::Limits limits;
unsigned seed;
cuda::Plan last_plans[2];
std::mutex mutex;

// The problem's arrays, moved to guarded memory. Results start as NaN there.
class DeviceMemory {
 public:
  void place(void*& data, size_t bytes, bool result) {
    if (!data) return;
    Guarded& copy = copies_.emplace_back(bytes, uintptr_t(data) % 16);
    if (!result) std::memcpy(copy.data(), data, bytes);
    homes_.push_back({result ? data : nullptr, bytes});
    data = copy.data();
  }

  template <int kRank>
  void place(Strided<kRank>& array, Shape shape, int element, bool result = false) {
    int64_t last = 0;
    for (int axis = 0; axis < int(shape.size()); ++axis) {
      last += (shape.begin()[axis] - 1) * (axis < kRank ? array.stride[axis] : 1);
    }
    place(array.data, (last + 1) * element, result);
  }

  void return_results() const {
    for (size_t n = 0; n < copies_.size(); ++n) {
      STD_TORCH_CHECK(copies_[n].intact(), "emulator: a write outside an array");
      if (homes_[n].first) std::memcpy(homes_[n].first, copies_[n].data(), homes_[n].second);
    }
  }

 private:
  std::deque<Guarded> copies_;
  std::vector<std::pair<void*, size_t>> homes_;
};

void run(const Problem& problem, const Tensor&) {
  const std::lock_guard<std::mutex> lock(mutex);
  cuda::Job job{problem, make_plan(problem, limits, cuda::ForcedPlan::get()), nullptr};
  last_plans[problem.pass == Pass::kBackward] = job.plan;
  STD_TORCH_CHECK(job.plan.shared_bytes <= limits.shared_per_block, "too much shared memory");

  Problem& p = job.problem;
  const int stored = size_of(p.dtype), real = std::max(4, stored);
  DeviceMemory memory;
  memory.place(p.votes, {p.B, p.I, p.J, p.D}, stored);
  memory.place(p.logits, {p.B, p.I, p.J}, real);
  memory.place(p.mask, {p.B, p.I}, 1);
  memory.place(p.bias, {p.J, p.D}, real);
  memory.place(p.grad_outputs, {p.B, p.J, p.D}, stored);
  memory.place(p.grad_couplings, {p.B, p.I, p.J}, stored);
  memory.place(p.sums, p.B * p.r * p.J * p.D * real, p.pass == Pass::kForward);
  memory.place(p.outputs, p.B * p.J * p.D * stored, true);
  memory.place(p.couplings, p.B * p.I * p.J * stored, true);
  memory.place(p.grad_votes, {p.B, p.I, p.J, p.D}, stored, true);
  memory.place(p.grad_bias, p.B * p.J * p.D * real, true);
  memory.place(p.grad_logits, p.B * p.I * p.J * real, true);
  const Guarded workspace(job.plan.workspace_bytes());
  job.workspace = workspace.data();

  run_kernel(cuda::kernel_for(p.dtype, p.pass, job.plan.form), job, seed);
  STD_TORCH_CHECK(workspace.intact(), "emulator: a write outside the workspace");
  memory.return_results();
}

constexpr Device kDevice{run, false, throw_cuda_out_of_memory};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(capsroute_emulated, CPU, library) { implement_routing<kDevice>(library); }

PYBIND11_MODULE(_emulator, module) {
  module.def("configure", [](unsigned new_seed, int sms, int per_block, int per_sm, int reserved,
                             bool clusters, bool cooperative) {
    seed = new_seed;
    limits = {sms, per_block, per_sm, reserved, clusters, cooperative};
  });
  module.def(
      "last_plan", [](bool backward) { return cuda::describe(last_plans[backward]); },
      pybind11::arg("backward"));
  cuda::bind_plan(module, [](const Problem& problem, int) {
    return make_plan(problem, limits, cuda::ForcedPlan::get());
  });
}

}  // namespace capsroute::emulator
