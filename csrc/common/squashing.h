// One call of squash as the kernels see it.
#pragma once

#include "problem.h"

namespace capsroute {

// The arrays have kOuter axes of vectors, the one with the shortest stride last, and then D.
struct Squashing {
  static constexpr int kOuter = 4;
  using Array = Strided<kOuter + 1>;

  Dtype dtype;
  int64_t size[kOuter], D;  // each at least 1
  Array s;
  Array grad;    // the gradient of squash(s); absent in forward
  Array result;  // squash(s), or the gradient of s

  CAPSROUTE_INLINE int64_t count() const {
    int64_t product = 1;
    for (const int64_t length : size) product *= length;
    return product;
  }

  struct Offsets {
    int64_t s, grad, result;
  };

  // Where a vector starts in each array.
  CAPSROUTE_INLINE Offsets offsets(int64_t vector) const {
    Offsets at{};
    for (int axis = kOuter - 1; axis >= 0; --axis) {
      if (size[axis] == 1) continue;
      const int64_t index = vector % size[axis];
      vector /= size[axis];
      at.s += index * s.stride[axis];
      at.grad += index * grad.stride[axis];
      at.result += index * result.stride[axis];
    }
    return at;
  }
};

}  // namespace capsroute
