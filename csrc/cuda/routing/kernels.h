// The compiled kernels. Each dtype has a source file of its own, so that they build side by side.
#pragma once

#include <string>

#include "plan.h"

namespace capsroute::cuda {

// Those that the kernels were compiled for, such as "sm_80 sm_90".
std::string architectures();

template <Dtype kDtype>
const void* kernel_for(Pass pass, Form form);

extern template const void* kernel_for<Dtype::kFloat32>(Pass pass, Form form);
extern template const void* kernel_for<Dtype::kFloat64>(Pass pass, Form form);
extern template const void* kernel_for<Dtype::kBfloat16>(Pass pass, Form form);
extern template const void* kernel_for<Dtype::kFloat16>(Pass pass, Form form);

inline const void* kernel_for(Dtype dtype, Pass pass, Form form) {
  if (dtype == Dtype::kFloat32) return kernel_for<Dtype::kFloat32>(pass, form);
  if (dtype == Dtype::kFloat64) return kernel_for<Dtype::kFloat64>(pass, form);
  if (dtype == Dtype::kBfloat16) return kernel_for<Dtype::kBfloat16>(pass, form);
  return kernel_for<Dtype::kFloat16>(pass, form);
}

}  // namespace capsroute::cuda
