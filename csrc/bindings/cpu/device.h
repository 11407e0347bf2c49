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
inline std::atomic<bool> forces_samples_in_lanes{false};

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

inline void solve(const Problem& problem, const Tensor&) {
  if (forces_samples_in_lanes) return kernels().route_samples_in_lanes(problem, threads());
  kernels().route(problem, threads());
}

inline void squash(const Squashing& call, const Tensor&) { kernels().squash(call, threads()); }

inline Tensor on_huge_pages(Tensor fresh) {
  ask_for_huge_pages(fresh.data_ptr(), fresh.numel() * fresh.element_size());
  return fresh;
}

inline constexpr Device kDevice{solve, squash, throw_cpu_out_of_memory, on_huge_pages, true};

inline void solve_layer(const Factors& factors, const Tensor&, Tensor*) {
  kernels().solve_layer(factors, threads());
}

}  // namespace capsroute::cpu
