// The layer's operators, for any device. capsroute/ops/linear.py has the Python side.
#pragma once

#include "call.h"
#include "common/layer.h"

namespace capsroute {

// Runs the kernels. Where the weight's gradient is wanted, it writes that to the tensor too.
using SolveFactors = void(const Factors& factors, const Tensor& x, Tensor* grad_weight);

inline std::array<int64_t, 4> shape_of_votes(const Options& options, const Tensor& x,
                                             const Tensor& weight) {
  STD_TORCH_CHECK(!options.outputs, "the layer does not take outputs");
  STD_TORCH_CHECK(x.dim() == 3 && x.is_contiguous(), "x must be contiguous [B, I, E]");
  const int64_t B = x.size(0), I = x.size(1), E = x.size(2);
  STD_TORCH_CHECK(weight.dim() == 4 && weight.is_contiguous() && weight.size(3) == E &&
                      (weight.size(0) == I || weight.size(0) == 1),
                  "weight must be contiguous [I or 1, J, D, E]");
  STD_TORCH_CHECK(x.numel() > 0 && weight.numel() > 0, "x and weight must not be empty");
  STD_TORCH_CHECK(x.device() == weight.device(), "x and weight must be on one device");
  const ScalarType type = x.scalar_type();
  STD_TORCH_CHECK(
      weight.scalar_type() == type && (type == ScalarType::Float || type == ScalarType::Double),
      "x and weight must both be float32 or both float64");
  const int64_t J = weight.size(1), D = weight.size(2);
  STD_TORCH_CHECK(double(B) * I * J * D < 0x1p56, "there are too many votes");
  return {B, I, J, D};
}

inline Factors factors_of(const Call& call, const Tensor& x, const Tensor& weight) {
  return {call.problem, x.size(2), weight.size(0) == 1, address_of(x), address_of(weight)};
}

template <const Device& kDevice, SolveFactors* kSolve>
Results linear(const Options& options, Tensor x, Tensor weight, bool keep) {
  Call call(kDevice, Pass::kForward, options, x, shape_of_votes(options, x, weight));
  Results results = call.forward(keep);
  kSolve(factors_of(call, x, weight), x, nullptr);
  return results;
}

template <const Device& kDevice, SolveFactors* kSolve>
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> linear_backward(
    const Options& options, Tensor x, Tensor weight, Tensor sums, OptionalTensor grad_outputs,
    OptionalTensor grad_couplings, bool want_x, bool want_weight, bool want_bias, bool want_logits,
    bool want_query) {
  Call call(kDevice, Pass::kBackward, options, x, shape_of_votes(options, x, weight));
  const auto [grad_bias, grad_logits, grad_query] =
      call.backward(sums, grad_outputs, grad_couplings, want_bias, want_logits, want_query);
  Factors factors = factors_of(call, x, weight);
  const Tensor grad_x = call.result(factors.grad_x, want_x, x.sizes(), call.real());
  Tensor grad_weight = call.result(factors.grad_weight, want_weight, weight.sizes(), call.real());
  kSolve(factors, x, want_weight ? &grad_weight : nullptr);
  return {grad_x, grad_weight, grad_bias, grad_logits, grad_query};
}

template <const Device& kDevice, SolveFactors* kSolve, typename Library>
void implement_layer(Library& library) {
  implement<linear<kDevice, kSolve>>(library, "linear");
  implement<linear_backward<kDevice, kSolve>>(library, "linear_backward");
}

}  // namespace capsroute
