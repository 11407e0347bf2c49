// The CPU as the operators use it: the instruction set that is chosen, on torch's threads.
#pragma once

#include <atomic>
#include <exception>

#include "bindings/tensors.h"
#include "cpu/instruction_sets.h"
#include "cpu/pages.h"

namespace capsroute::cpu {

inline const std::vector<InstructionSet> kSets = instruction_sets();
inline std::atomic<const InstructionSet*> chosen_set{&kSets.back()};

inline const Kernels& kernels() { return chosen_set.load()->kernels; }

// A worker's exception is carried to the caller here, since torch's C interface loses its text.
inline void launch(int tasks, Threads::Task task, const void* context) {
  std::exception_ptr failure;
  std::atomic<bool> failed{false};
  torch::stable::parallel_for(0, tasks, 1, [&](int64_t begin, int64_t end) {
    try {
      for (int64_t index = begin; index < end; ++index) task(context, index);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

inline Threads threads() { return {static_cast<int>(torch::stable::get_num_threads()), launch}; }

inline void solve(const Problem& problem, const Tensor&) { kernels().solve(problem, threads()); }

inline void squash(const Squashing& call, const Tensor&) { kernels().squash(call, threads()); }

inline Tensor on_huge_pages(Tensor fresh) {
  ask_for_huge_pages(fresh.data_ptr(), fresh.numel() * fresh.element_size());
  return fresh;
}

inline constexpr Device kDevice{solve, squash, throw_cpu_out_of_memory, on_huge_pages};

inline void solve_layer(const Factors& factors, const Tensor& x, Tensor*) {
  const Problem& p = factors.routing;
  const VotesBuffer buffer(p.B, p.I, p.J * p.D, x.element_size(), factors.shared, threads().count);
  // Torch's CPU allocator aligns to a cache line.
  const Tensor votes = kDevice.empty(x, {buffer.microbatch, buffer.sample_stride}, x.scalar_type());
  Layer layer{factors, buffer.microbatch};
  layer.routing.votes = {votes.data_ptr(), {buffer.sample_stride, buffer.input_stride, p.D}};
  kernels().solve_layer(layer, kernels().solve, threads());
}

}  // namespace capsroute::cpu
