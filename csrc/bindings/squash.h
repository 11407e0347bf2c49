// The squash operators, for any device. capsroute/ops/squash.py has the Python side.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "tensors.h"

namespace capsroute {

// The outer axes go in the order of s's strides, and those that all three arrays allow are merged.
inline Squashing squashing(int64_t dim, const Tensor& s, const OptionalTensor& grad,
                           const Tensor& result) {
  constexpr int kOuter = Squashing::kOuter;
  STD_TORCH_CHECK(dim >= 0 && dim < s.dim() && s.dim() <= kOuter + 1,
                  "dim is out of range, or s has too many axes");
  STD_TORCH_CHECK(s.size(dim) <= 1 << 30, "the vectors are too long");
  Squashing call{dtype_of(s), {1, 1, 1, 1}, s.size(dim)};
  call.s.data = address_of(s), call.result.data = address_of(result);
  if (grad) call.grad.data = address_of(*grad);
  // Without a gradient, s stands in for its strides.
  const std::array<std::pair<Squashing::Array*, Sizes>, 3> arrays{
      {{&call.s, s.strides()},
       {&call.grad, (grad ? *grad : s).strides()},
       {&call.result, result.strides()}}};
  const auto place = [&](int slot, int axis) {
    for (const auto& [array, strides] : arrays) array->stride[slot] = strides[axis];
  };
  place(kOuter, dim);

  std::vector<int> axes;
  for (int axis = s.dim() - 1; axis >= 0; --axis) {
    if (axis != dim && s.size(axis) > 1) axes.push_back(axis);
  }
  std::stable_sort(axes.begin(), axes.end(),
                   [&](int a, int b) { return s.stride(a) < s.stride(b); });
  int slot = kOuter;
  for (const int axis : axes) {
    const bool continues =
        slot < kOuter && std::all_of(
                             arrays.begin(), arrays.end(),
                             [&](const auto& x) {
                               return x.second[axis] == x.first->stride[slot] * call.size[slot];
                             });
    if (!continues) place(--slot, axis);
    call.size[slot] *= s.size(axis);
  }
  return call;
}

template <const Device& kDevice>
Tensor squash_forward(int64_t dim, bool contiguous, Tensor s, bool /* keep */) {
  const Tensor v =
      contiguous ? kDevice.empty(s, s.sizes(), s.scalar_type()) : kDevice.empty_like(s);
  kDevice.squash(squashing(dim, s, std::nullopt, v), s);
  return v;
}

template <const Device& kDevice>
Tensor squash_backward(int64_t dim, bool /* contiguous */, Tensor s, OptionalTensor grad_v,
                       bool /* want_s */) {
  STD_TORCH_CHECK(grad_v.has_value(), "grad_v must be given");
  check_tensor("grad_v", *grad_v, s, s.sizes(), s.scalar_type());
  const Tensor grad_s = kDevice.empty_like(s);
  kDevice.squash(squashing(dim, s, grad_v, grad_s), s);
  return grad_s;
}

template <const Device& kDevice, typename Library>
void implement_squash(Library& library) {
  library.impl("squash", TORCH_BOX(&squash_forward<kDevice>));
  library.impl("squash_backward", TORCH_BOX(&squash_backward<kDevice>));
}

}  // namespace capsroute
