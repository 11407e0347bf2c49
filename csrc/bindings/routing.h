// The routing operators, for any device. capsroute/ops/routing.py has the Python side.
#pragma once

#include "call.h"

namespace capsroute {

template <const Device& kDevice>
Results route(const Options& options, Tensor votes, bool keep) {
  Call call(kDevice, Pass::kForward, options, votes);
  Results results = call.forward(keep);
  kDevice.route(call.problem, votes);
  return results;
}

// The kernels write the votes' gradient whether or not it is wanted.
template <const Device& kDevice>
Results route_backward(const Options& options, Tensor votes, Tensor sums,
                       OptionalTensor grad_outputs, OptionalTensor grad_couplings,
                       bool /* want_votes */, bool want_bias, bool want_logits) {
  Call call(kDevice, Pass::kBackward, options, votes);
  const auto [grad_bias, grad_logits] =
      call.backward(sums, grad_outputs, grad_couplings, want_bias, want_logits);
  Problem& p = call.problem;
  const bool kernel_sums = options.outputs && kDevice.sums_over_outputs;
  Tensor grad_votes = call.gradient(kernel_sums ? 1 : p.J);
  p.grad_votes = call.rows(grad_votes);
  if (kernel_sums) p.grad_votes.stride[2] = 0;
  kDevice.route(p, votes);
  if (options.outputs && !kernel_sums) {
    const int64_t outputs[] = {2};
    Tensor total = call.gradient(1);
    grad_votes = torch::stable::sum_out(total, grad_votes, outputs, true);
  }
  return {grad_votes, grad_bias, grad_logits};
}

template <const Device& kDevice, typename Library>
void implement_routing(Library& library) {
  implement<route<kDevice>>(library, "route");
  implement<route_backward<kDevice>>(library, "route_backward");
}

}  // namespace capsroute
