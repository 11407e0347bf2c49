// The builds of the kernels that this processor can run.
#pragma once

#include "convolution/steps.h"
#include "layer/choice.h"
#include "routing/choice.h"
#include "routing/map_problem.h"

namespace capsroute {

struct Kernels {
  int vector_bytes;
  void (*route_inputs_in_lanes)(const Problem& p, const Threads& threads);
  void (*route_samples_in_lanes)(const Problem& p, const Threads& threads);
  void (*route_map)(const MapProblem& call, const Threads& threads);
  void (*solve_layer)(const Factors& call, const Threads& threads);
  void (*squash)(const Squashing& call, const Threads& threads);
  void (*multiply_batch)(const Product& product, const Threads& threads);
  void (*transform)(const Transform& transform, const Threads& threads);

  // Only the second form takes votes whose D is not innermost.
  void route(const Problem& p, const Threads& threads) const {
    const int lanes = vector_bytes / (p.dtype == Dtype::kFloat64 ? 8 : 4);
    const bool in_rows = p.vote_step == 1 && p.grad_vote_step == 1;
    if (in_rows && !prefers_samples_in_lanes(p, lanes)) return route_inputs_in_lanes(p, threads);
    route_samples_in_lanes(p, threads);
  }
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

struct InstructionSet {
  const char* name;
  Kernels kernels;
};

#ifdef __x86_64__
// Rows that are whole vectors only at half the width are faster there, since they need no padding.
inline void route_up_to_avx512(const Problem& p, const Threads& threads) {
  const int lanes = p.dtype == Dtype::kFloat64 ? 8 : 16;
  const bool narrower = p.D % lanes == lanes / 2 && size_of(p.dtype) > 2;
  (narrower ? avx2::kKernels : avx512::kKernels).route_inputs_in_lanes(p, threads);
}

// So is a layer that would leave many of the wider lanes empty.
inline void solve_layer_up_to_avx512(const Factors& call, const Threads& threads) {
  const bool narrower = choose_layer_form(call, 32).cost < choose_layer_form(call, 64).cost;
  (narrower ? avx2::kKernels : avx512::kKernels).solve_layer(call, threads);
}
#endif

// The best comes last.
inline std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets{{"baseline", baseline::kKernels}};
#ifdef __x86_64__
  __builtin_cpu_init();
  // F16C is older than both, and not every compiler can ask for it.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back({"avx2", avx2::kKernels});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    sets.push_back({"avx512", avx512::kKernels});
    sets.back().kernels.route_inputs_in_lanes = route_up_to_avx512;
    sets.back().kernels.solve_layer = solve_layer_up_to_avx512;
  }
#endif
  return sets;
}

}  // namespace capsroute
