// A GPU as the operators use it. cuda.cpp defines this for a real one, and the tests' emulator too.
#pragma once

#include <functional>

#include "bindings/tensors.h"
#include "cuda/device/grid.h"

namespace capsroute::cuda {

// Torch's allocator reuses memory only in stream order, so a tensor that it gives may be freed as
// soon as the kernels that use it are launched.
extern const Device kDevice;

// Calls `use` with the tensor's device made current, and that device's current stream.
void on_device_of(const Tensor& tensor, const std::function<void(const Stream&)>& use);

inline Dtype narrow_dtype_of(const Tensor& tensor) {
  STD_TORCH_CHECK(dtype_of(tensor) != Dtype::kFloat64, "this kernel does not take float64");
  return dtype_of(tensor);
}

}  // namespace capsroute::cuda
