// From an operator's tensors to a Problem: the checks, and the allocation of the results.
#pragma once

#include <array>
#include <limits>
#include <tuple>

#include "options.h"

namespace capsroute {

using Results = std::tuple<Tensor, Tensor, Tensor>;

// A Problem being filled from tensors, all but its votes and their gradient.
class Call {
 public:
  Problem problem{};

  // The votes are [B, I, J, D] = `shape`, with the dtype and device of `like`.
  Call(const Device& device, Pass pass, const Options& options, const Tensor& like,
       std::array<int64_t, 4> shape)
      : device_(device), options_(options), like_(like) {
    const int64_t r = options.r;
    STD_TORCH_CHECK(r >= 1 && r <= std::numeric_limits<int>::max() / 4, "r is out of range: ", r);
    STD_TORCH_CHECK(options.agreement >= 0 && options.agreement <= int(Agreement::kCosine),
                    "agreement is out of range: ", options.agreement);
    Problem& p = problem;
    p.pass = pass;
    p.dtype = dtype_of(like);
    p.B = shape[0], p.I = shape[1], p.J = shape[2], p.D = shape[3];
    p.r = static_cast<int>(r);
    p.over_inputs = options.over_inputs, p.leaky = options.leaky, p.detach = options.detach;
    p.agreement = static_cast<Agreement>(options.agreement), p.scale = options.scale;
    p.accumulate = options.accumulate, p.squash = options.squash;
    p.bias = input<2>("bias", options.bias, {p.J, p.D}, real());
    p.logits = input<3>("logits", options.logits, {p.B, p.I, p.J}, real());
    p.mask = input<2>("mask", options.mask, {p.B, p.I}, ScalarType::Bool);
    p.query = input<3>("query", options.query, {p.B, p.J, p.D}, real());
  }

  ScalarType stored() const { return like_.scalar_type(); }
  ScalarType real() const {
    return problem.dtype == Dtype::kFloat64 ? ScalarType::Double : ScalarType::Float;
  }

  // A contiguous result and its address; one that is not wanted is empty and null.
  Tensor result(void*& data, bool wanted, Sizes shape, ScalarType type) const {
    const int64_t none[] = {0};
    Tensor tensor = device_.empty(like_, wanted ? shape : Sizes(none), type);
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

  // Takes the rest of a backward call, and gives the gradients of bias, logits and query.
  Results backward(const Tensor& sums, const OptionalTensor& grad_outputs,
                   const OptionalTensor& grad_couplings, bool want_bias, bool want_logits,
                   bool want_query) {
    STD_TORCH_CHECK(!want_query || options_.query, "there is no query to give a gradient of");
    Problem& p = problem;
    p.sums = contiguous<void>("sums", sums, like_, {p.B, p.r, p.J, p.D}, real());
    p.grad_outputs = input<3>("grad_v", grad_outputs, {p.B, p.J, p.D}, stored());
    p.grad_couplings = input<3>("grad_c", grad_couplings, {p.B, p.I, p.J}, stored());
    return {result(p.grad_bias, want_bias, {p.B, p.J, p.D}, real()),
            result(p.grad_logits, want_logits, {p.B, p.I, p.J}, real()),
            result(p.grad_query, want_query, {p.B, p.J, p.D}, real())};
  }

  template <int kRank>
  static Strided<kRank> strided(const Tensor& tensor) {
    Strided<kRank> view{address_of(tensor), {}};
    for (int axis = 0; axis < kRank; ++axis) view.stride[axis] = tensor.stride(axis);
    return view;
  }

 private:
  template <int kRank>
  Strided<kRank> input(const char* name, const OptionalTensor& tensor, Sizes shape,
                       ScalarType type) const {
    if (!tensor) return {};
    check_tensor(name, *tensor, like_, shape, type);
    return strided<kRank>(*tensor);
  }

  const Device& device_;
  const Options& options_;
  const Tensor& like_;
};

}  // namespace capsroute
