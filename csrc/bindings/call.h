// From an operator's tensors to a Problem: the checks, and the allocation of the results.
#pragma once

#include <limits>
#include <tuple>
#include <utility>

#include "options.h"

namespace capsroute {

using Results = std::tuple<Tensor, Tensor, Tensor>;

// A Problem being filled from tensors. Nothing enters it unchecked, since anyone can call
// torch.ops.capsroute directly.
class Call {
 public:
  Problem problem{};

  Call(const Device& device, Pass pass, const Options& options, const Tensor& votes)
      : device_(device), options_(options), votes_(votes), place_(votes.device()) {
    const int64_t r = options.r;
    STD_TORCH_CHECK(votes.dim() == 4, "u_hat must be [B, I, J, D]");
    STD_TORCH_CHECK(votes.numel() > 0, "u_hat must not be empty");
    STD_TORCH_CHECK(r >= 1 && r <= std::numeric_limits<int>::max() / 4, "r is out of range: ", r);
    Problem& p = problem;
    p.pass = pass;
    p.dtype = dtype_of(votes);
    p.B = votes.size(0), p.I = votes.size(1), p.J = votes.size(2), p.D = votes.size(3);
    p.r = static_cast<int>(r);
    p.over_inputs = options.over_inputs, p.leaky = options.leaky, p.detach = options.detach;
    p.votes = rows(votes);
    if (options.outputs) {
      STD_TORCH_CHECK(p.J == 1 && *options.outputs >= 1, "outputs is for votes [B, I, 1, D]");
      p.J = *options.outputs, p.votes.stride[2] = 0;
    }
    p.bias = input<2>("bias", options.bias, {p.J, p.D}, real());
    p.logits = input<3>("logits", options.logits, {p.B, p.I, p.J}, real());
    p.mask = input<2>("mask", options.mask, {p.B, p.I}, ScalarType::Bool);
  }

  ScalarType stored() const { return votes_.scalar_type(); }
  ScalarType real() const {
    return problem.dtype == Dtype::kFloat64 ? ScalarType::Double : ScalarType::Float;
  }

  template <int kRank>
  Strided<kRank> input(const char* name, const OptionalTensor& tensor, Shape shape,
                       ScalarType type) const {
    if (!tensor) return {};
    STD_TORCH_CHECK(tensor->device() == place_, name, " must be on the device of u_hat");
    STD_TORCH_CHECK(tensor->scalar_type() == type, name, " has the wrong dtype");
    STD_TORCH_CHECK(tensor->sizes().equals(shape), name, " has the wrong shape");
    return strided<kRank>(*tensor);
  }

  // A contiguous result and its address; one that is not wanted is empty and null.
  Tensor result(void*& data, bool wanted, Shape shape, ScalarType type) const {
    const Shape none = {0};
    Tensor tensor = device_.allocate(
        [&] { return torch::stable::empty(wanted ? shape : none, type, std::nullopt, place_); });
    data = wanted ? tensor.data_ptr() : nullptr;
    return tensor;
  }

  // Takes the rest of a forward call, and gives v, c and the sums.
  Results forward(bool keep) {
    Problem& p = problem;
    return {result(p.outputs, true, {p.B, p.J, p.D}, stored()),
            result(p.couplings, options_.couplings, {p.B, p.I, p.J}, stored()),
            result(p.sums, keep, {p.B, p.r, p.J, p.D}, real())};
  }

  // Takes the rest of a backward call, and gives the gradients of the bias and the logits.
  std::pair<Tensor, Tensor> backward(const Tensor& sums, const OptionalTensor& grad_outputs,
                                     const OptionalTensor& grad_couplings, bool want_bias,
                                     bool want_logits) {
    Problem& p = problem;
    STD_TORCH_CHECK(sums.is_contiguous(), "sums must be contiguous");
    p.sums = input<4>("sums", sums, {p.B, p.r, p.J, p.D}, real()).data;
    p.grad_outputs = input<3>("grad_v", grad_outputs, {p.B, p.J, p.D}, stored());
    p.grad_couplings = input<3>("grad_c", grad_couplings, {p.B, p.I, p.J}, stored());
    return {result(p.grad_bias, want_bias, {p.B, p.J, p.D}, real()),
            result(p.grad_logits, want_logits, {p.B, p.I, p.J}, real())};
  }

  // A tensor for the votes' gradient, with `rows` of the J for each input.
  Tensor gradient(int64_t rows) const {
    const Problem& p = problem;
    if (!options_.outputs) {
      // In the votes' own order of axes, so that undoing a permute upstream needs no copy.
      const Tensor like = device_.allocate([&] { return torch::stable::empty_like(votes_); });
      // Where another axis of the votes has stride 1 too, that order may not end with D.
      if (p.D == 1 || like.stride(3) == 1) return like;
    }
    void* unused;
    return result(unused, true, {p.B, p.I, rows, p.D}, stored());
  }

  Strided<3> rows(const Tensor& tensor) const {
    STD_TORCH_CHECK(problem.D == 1 || tensor.stride(3) == 1,
                    "the last axis of u_hat must have stride 1");
    return strided<3>(tensor);
  }

 private:
  template <int kRank>
  static Strided<kRank> strided(const Tensor& tensor) {
    Strided<kRank> view{tensor.data_ptr(), {}};
    STD_TORCH_CHECK(view.data != nullptr, "a tensor has no storage");
    for (int axis = 0; axis < kRank; ++axis) view.stride[axis] = tensor.stride(axis);
    return view;
  }

  static Dtype dtype_of(const Tensor& votes) {
    const ScalarType type = votes.scalar_type();
    if (type == ScalarType::Float) return Dtype::kFloat32;
    if (type == ScalarType::Double) return Dtype::kFloat64;
    if (type == ScalarType::BFloat16) return Dtype::kBfloat16;
    STD_TORCH_CHECK(type == ScalarType::Half,
                    "u_hat must be float32, float64, bfloat16 or float16");
    return Dtype::kFloat16;
  }

  const Device& device_;
  const Options& options_;
  const Tensor& votes_;
  const torch::stable::Device place_;
};

}  // namespace capsroute
