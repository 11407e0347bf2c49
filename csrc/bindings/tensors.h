// Torch's tensors through the stable ABI, and how a failure to allocate one is reported.
#pragma once

#include <torch/csrc/stable/macros.h>

// Newer headers print a backtrace before they throw, even for an error that the caller handles.
#undef STABLE_TORCH_ERROR_CODE_CHECK
#define STABLE_TORCH_ERROR_CODE_CHECK TORCH_ERROR_CODE_CHECK

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/squashing.h"
#include "pybind.h"

namespace capsroute {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// Reaches Python as torch.OutOfMemoryError, whose C++ class is not in the stable ABI. Torch lets
// this base class through to pybind11, which calls `set_error` with the GIL held.
struct CudaOutOfMemory : pybind11::builtin_exception {
  using builtin_exception::builtin_exception;

  void set_error() const override {
    PyErr_SetString(pybind11::module_::import("torch").attr("OutOfMemoryError").ptr(), what());
  }
};

[[noreturn]] inline void throw_cuda_out_of_memory(const std::string& wanted) {
  throw CudaOutOfMemory("CUDA out of memory. capsroute could not allocate " + wanted);
}

// Through torch's C interface, since `stable::empty` looks its operator up by name on each call.
inline Tensor empty_strided(const Tensor& like, Sizes sizes, Sizes strides, ScalarType type) {
  namespace abi = torch::stable::detail;
  int32_t device_type, device_index;
  AtenTensorHandle made;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(like.get(), &device_index));
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                                  abi::to<int32_t>(abi::from(type)), device_type,
                                                  device_index, &made));
  return Tensor(made);
}

// What the operators need of a device.
struct Device {
  void (*route)(const Problem& problem, const Tensor& votes);
  void (*squash)(const Squashing& call, const Tensor& s);
  void (*throw_out_of_memory)(const std::string& wanted);
  Tensor (*prepare)(Tensor fresh);  // optional: readies a new, dense tensor for its first writes
  bool takes_any_step = false;      // whether D may have another stride than 1 in the votes

  // The new, dense tensor that make() gives. The stable ABI loses the type and the text of the
  // allocator's error, so they are restored here.
  template <typename Make>
  Tensor allocate(Make make) const {
    OptionalTensor tensor;
    try {
      tensor = make();
    } catch (const std::runtime_error& error) {
      throw_out_of_memory(std::string("a tensor: ") + error.what());
    }
    return prepare ? prepare(*std::move(tensor)) : *std::move(tensor);
  }

  // A contiguous tensor on the device of `like`.
  Tensor empty(const Tensor& like, Sizes sizes, ScalarType type) const {
    std::vector<int64_t> strides(sizes.size());
    uint64_t stride = 1;  // it may wrap around, but then torch refuses the sizes
    for (size_t axis = sizes.size(); axis-- > 0; stride *= std::max<int64_t>(sizes[axis], 1)) {
      strides[axis] = stride;
    }
    return allocate([&] { return empty_strided(like, sizes, strides, type); });
  }

  // As torch.empty_like, which keeps the strides of a dense tensor.
  Tensor empty_like(const Tensor& like) const {
    return allocate([&] {
      if (!like.is_contiguous()) return torch::stable::empty_like(like);
      return empty_strided(like, like.sizes(), like.strides(), like.scalar_type());
    });
  }
};

inline Dtype dtype_of(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Float) return Dtype::kFloat32;
  if (type == ScalarType::Double) return Dtype::kFloat64;
  if (type == ScalarType::BFloat16) return Dtype::kBfloat16;
  STD_TORCH_CHECK(type == ScalarType::Half,
                  "a tensor must be float32, float64, bfloat16 or float16");
  return Dtype::kFloat16;
}

inline void* address_of(const Tensor& tensor) {
  void* const data = tensor.data_ptr();
  STD_TORCH_CHECK(data != nullptr, "a tensor is empty, or has no storage");
  return data;
}

// Anyone can call torch.ops.capsroute directly, so no tensor reaches a kernel unchecked.
inline void check_tensor(const char* name, const Tensor& tensor, const Tensor& beside, Sizes sizes,
                         ScalarType type) {
  STD_TORCH_CHECK(tensor.device() == beside.device(), name, " must be on the device of the others");
  STD_TORCH_CHECK(tensor.scalar_type() == type, name, " has the wrong dtype");
  STD_TORCH_CHECK(tensor.sizes().equals(sizes), name, " has the wrong shape");
}

// The address of a contiguous tensor, checked as above; null where there is none.
template <typename T>
T* contiguous(const char* name, const OptionalTensor& tensor, const Tensor& beside, Sizes sizes,
              ScalarType type) {
  if (!tensor) return nullptr;
  check_tensor(name, *tensor, beside, sizes, type);
  STD_TORCH_CHECK(tensor->is_contiguous(), name, " must be contiguous");
  return static_cast<T*>(address_of(*tensor));
}

}  // namespace capsroute
