// Every operator of a GPU, real or emulated, and what its Python module offers beside them.
#pragma once

#include <atomic>

#include "bindings/layer.h"
#include "bindings/routing.h"
#include "bindings/squash.h"
#include "common/rule.h"
#include "convolution.h"
#include "cuda/layer/plan.h"
#include "margin.h"

namespace capsroute::cuda {

inline void run_squash(const Squashing& call, const Tensor& s) {
  on_device_of(s, [&](const Stream& stream) { squash(call, stream); });
}

inline std::atomic<int64_t> layer_microbatch_bytes{256 << 20};

inline void solve_layer(const Factors& given, const Tensor& x, Tensor* grad_weight) {
  const Problem& p = given.routing;
  STD_TORCH_CHECK(p.dtype == Dtype::kFloat32 && p.J <= layer::kMostOutputs &&
                      std::max(p.D, given.E) <= layer::kLongestCapsule,
                  "the layer's CUDA kernels take float32, with J up to 32 and D and E up to 16");
  STD_TORCH_CHECK(has_plain_rule(p), "the layer's CUDA kernels take only the default rule");
  on_device_of(x, [&](const Stream& stream) {
    const layer::Plan plan = layer::make_plan(given, stream.sms, layer_microbatch_bytes);
    const Tensor workspace = kDevice.empty(x, {plan.total_quads, 4}, ScalarType::Float);
    const int64_t matrices = given.shared ? 1 : p.I, count = plan.parts * plan.matrices / matrices;
    if (!grad_weight || count == 1) return layer::solve(given, plan, workspace.data_ptr(), stream);

    const Tensor terms = kDevice.empty(x, {count, matrices, p.J, p.D, given.E}, ScalarType::Float);
    Factors factors = given;
    factors.grad_weight = terms.data_ptr();
    layer::solve(factors, plan, workspace.data_ptr(), stream);
    const int64_t first[] = {0};
    torch::stable::sum_out(*grad_weight, terms, first);
  });
}

template <typename Library>
void implement_all(Library& library) {
  implement_routing<kDevice>(library);
  implement_layer<kDevice, solve_layer>(library);
  implement_squash<kDevice>(library);
  library.impl("margin", TORCH_BOX(&margin_forward));
  library.impl("margin_backward", TORCH_BOX(&margin_backward));
  library.impl("transform_maps", TORCH_BOX(&convolution::transform_maps));
  library.impl("flag_outliers", TORCH_BOX(&convolution::flag_outliers));
  library.impl("convolve_outliers", TORCH_BOX(&convolution::convolve_outliers));
}

inline void bind_layer(pybind11::module_& module) {
  module.def(
      "set_layer_microbatch", [](int64_t bytes) { return layer_microbatch_bytes.exchange(bytes); },
      "For tests: the bytes that the layer's kernels hold for a microbatch. Gives the last value.");
}

}  // namespace capsroute::cuda
