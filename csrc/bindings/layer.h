// The layer's operators on the CPU. capsroute/ops/linear.py has the Python side.
#pragma once

#include "call.h"
#include "cpu_device.h"

namespace capsroute::cpu {

// A Layer being filled from tensors, and the buffer for its votes.
class LayerCall {
 public:
  Layer layer{};

  LayerCall(const Tensor& x, const Tensor& weight, const Options& options) {
    STD_TORCH_CHECK(!options.outputs, "the layer does not take outputs");
    STD_TORCH_CHECK(x.dim() == 3 && x.is_contiguous(), "x must be contiguous [B, I, E]");
    const int64_t B = x.size(0), I = x.size(1), E = x.size(2);
    STD_TORCH_CHECK(weight.dim() == 4 && weight.is_contiguous() && weight.size(3) == E &&
                        (weight.size(0) == I || weight.size(0) == 1),
                    "weight must be contiguous [I or 1, J, D, E]");
    STD_TORCH_CHECK(x.numel() > 0 && weight.numel() > 0, "x and weight must not be empty");
    STD_TORCH_CHECK(x.is_cpu() && weight.is_cpu(), "x and weight must be on the CPU");
    const ScalarType type = x.scalar_type();
    STD_TORCH_CHECK(
        weight.scalar_type() == type && (type == ScalarType::Float || type == ScalarType::Double),
        "x and weight must both be float32 or both float64");
    layer.x = x.data_ptr(), layer.weight = weight.data_ptr();
    STD_TORCH_CHECK(layer.x && layer.weight, "a tensor has no storage");
    layer.E = E, layer.shared = weight.size(0) == 1;

    const int64_t J = weight.size(1), D = weight.size(2);
    STD_TORCH_CHECK(double(B) * I * J * D < 0x1p56, "there are too many votes");
    const VotesBuffer buffer(B, I, J * D, x.element_size(), layer.shared, threads().count);
    layer.microbatch = buffer.microbatch;
    sample_stride_ = buffer.sample_stride;
    // Torch's CPU allocator aligns to a cache line.
    buffer_ = kDevice.allocate(
        [&] { return torch::stable::new_empty(x, {buffer.microbatch, sample_stride_}); });
    votes_ = torch::stable::from_blob(buffer_.data_ptr(), {B, I, J, D},
                                      {0, buffer.input_stride, D, 1}, x.device(), type);
  }

  // Has the shape of all the votes, for the other tensors to be checked against.
  const Tensor& votes() const { return votes_; }

  void solve(const Problem& routing) {
    layer.routing = routing;
    layer.routing.votes.stride[0] = sample_stride_;
    kernels().solve_layer(layer, kernels().solve, threads());
  }

 private:
  Tensor buffer_, votes_;
  int64_t sample_stride_;
};

inline Results linear(const Options& options, Tensor x, Tensor weight, bool keep) {
  LayerCall layer_call(x, weight, options);
  Call call(kDevice, Pass::kForward, options, layer_call.votes());
  Results results = call.forward(keep);
  layer_call.solve(call.problem);
  return results;
}

inline std::tuple<Tensor, Tensor, Tensor, Tensor> linear_backward(
    const Options& options, Tensor x, Tensor weight, Tensor sums, OptionalTensor grad_outputs,
    OptionalTensor grad_couplings, bool want_x, bool want_weight, bool want_bias,
    bool want_logits) {
  LayerCall layer_call(x, weight, options);
  Call call(kDevice, Pass::kBackward, options, layer_call.votes());
  const auto [grad_bias, grad_logits] =
      call.backward(sums, grad_outputs, grad_couplings, want_bias, want_logits);
  const Problem& p = call.problem;
  Layer& layer = layer_call.layer;
  const Tensor grad_x = call.result(layer.grad_x, want_x, {p.B, p.I, layer.E}, call.real());
  const Tensor grad_weight =
      call.result(layer.grad_weight, want_weight, {weight.size(0), p.J, p.D, layer.E}, call.real());
  layer_call.solve(p);
  return {grad_x, grad_weight, grad_bias, grad_logits};
}

}  // namespace capsroute::cpu
