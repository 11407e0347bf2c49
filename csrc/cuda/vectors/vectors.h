// The kernels that take each capsule by itself: squash, and the margin loss.
#pragma once

#include "common/squashing.h"
#include "cuda/device/grid.h"

namespace capsroute::cuda {

void squash(const Squashing& call, const Stream& stream);

// The terms of the margin loss, one for each class of each sample. All arrays are contiguous.
struct Margin {
  Dtype dtype;  // not float64
  int64_t count;
  int D;
  float m_plus, m_minus, lambda;
  float scale;           // of every term
  const void* capsules;  // T [count, D]
  const float* present;  // [count]
  const float* grad;     // [1]: the gradient of their sum; null in forward
  void* result;          // float [count], or the capsules' gradient
};

void margin(const Margin& call, const Stream& stream);

}  // namespace capsroute::cuda
