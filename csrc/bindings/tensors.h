// Torch's tensors through the stable ABI, and how a failure to allocate one is reported.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>

#include "common/problem.h"
#include "cpu/pages.h"
#include "pybind.h"

namespace capsroute {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::initializer_list<int64_t>;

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

// What the operators need of a device.
struct Device {
  void (*route)(const Problem& problem, const Tensor& votes);
  bool sums_over_outputs;  // whether `route` can add the votes' gradient up over J
  void (*throw_out_of_memory)(const std::string& wanted);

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
    if (tensor->is_cpu()) {
      ask_for_huge_pages(tensor->data_ptr(), tensor->numel() * tensor->element_size());
    }
    return *std::move(tensor);
  }
};

}  // namespace capsroute
