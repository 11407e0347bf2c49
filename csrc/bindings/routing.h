// The routing operators, for any device. capsroute/ops/routing.py has the Python side.
#pragma once

#include "call.h"

namespace capsroute {

inline int64_t step_of(const Tensor& votes) { return votes.size(3) == 1 ? 1 : votes.stride(3); }

inline Call routing_call(const Device& device, Pass pass, const Options& options,
                         const Tensor& votes) {
  STD_TORCH_CHECK(votes.dim() == 4, "u_hat must be [B, I, J, D]");
  STD_TORCH_CHECK(votes.numel() > 0, "u_hat must not be empty");
  STD_TORCH_CHECK(!options.outputs || (votes.size(2) == 1 && *options.outputs >= 1),
                  "outputs is for votes [B, I, 1, D]");
  STD_TORCH_CHECK(step_of(votes) == 1 || (device.takes_any_step && votes.stride(0) == 1),
                  "the last axis of u_hat must have stride 1");
  const int64_t J = options.outputs.value_or(votes.size(2));
  Call call(device, pass, options, votes, {votes.size(0), votes.size(1), J, votes.size(3)});
  call.problem.votes = Call::strided<3>(votes), call.problem.vote_step = step_of(votes);
  if (options.outputs) call.problem.votes.stride[2] = 0;
  return call;
}

template <const Device& kDevice>
Results route(const Options& options, Tensor votes, bool keep) {
  Call call = routing_call(kDevice, Pass::kForward, options, votes);
  Results results = call.forward(keep);
  kDevice.route(call.problem, votes);
  return results;
}

inline Tensor new_gradient(const Device& device, const Options& options, const Tensor& votes) {
  if (!options.outputs) {
    // In the votes' own order of axes, so that undoing a permute upstream needs no copy.
    const Tensor like = device.empty_like(votes);
    // Where another axis of the votes has stride 1 too, that order may not end with D.
    if (step_of(like) == 1 || step_of(votes) != 1) return like;
  }
  return device.empty(votes, votes.sizes(), votes.scalar_type());
}

// The kernels write the votes' gradient whether or not it is wanted.
template <const Device& kDevice>
std::tuple<Tensor, Tensor, Tensor, Tensor> route_backward(const Options& options, Tensor votes,
                                                          Tensor sums, OptionalTensor grad_outputs,
                                                          OptionalTensor grad_couplings,
                                                          bool /* want_votes */, bool want_bias,
                                                          bool want_logits, bool want_query) {
  Call call = routing_call(kDevice, Pass::kBackward, options, votes);
  const auto [grad_bias, grad_logits, grad_query] =
      call.backward(sums, grad_outputs, grad_couplings, want_bias, want_logits, want_query);
  Problem& p = call.problem;
  const Tensor grad_votes = new_gradient(kDevice, options, votes);
  p.grad_votes = Call::strided<3>(grad_votes), p.grad_vote_step = step_of(grad_votes);
  if (options.outputs) p.grad_votes.stride[2] = 0;
  kDevice.route(p, votes);
  return {grad_votes, grad_bias, grad_logits, grad_query};
}

template <const Device& kDevice, typename Library>
void implement_routing(Library& library) {
  implement<route<kDevice>>(library, "route");
  implement<route_backward<kDevice>>(library, "route_backward");
}

}  // namespace capsroute
