// The compiled kernels. Each dtype has a source file of its own, so that they build side by side.
#pragma once

#include <string>

#include "job.h"

namespace capsroute::cuda {

// Those that the kernels were compiled for, such as "sm_80 sm_90".
std::string architectures();

template <Dtype kDtype>
const void* kernel_for(Pass pass, const Kernel& kernel);

extern template const void* kernel_for<Dtype::kFloat32>(Pass pass, const Kernel& kernel);
extern template const void* kernel_for<Dtype::kFloat64>(Pass pass, const Kernel& kernel);
extern template const void* kernel_for<Dtype::kBfloat16>(Pass pass, const Kernel& kernel);
extern template const void* kernel_for<Dtype::kFloat16>(Pass pass, const Kernel& kernel);

inline const void* kernel_for(Dtype dtype, Pass pass, const Kernel& kernel) {
  if (dtype == Dtype::kFloat32) return kernel_for<Dtype::kFloat32>(pass, kernel);
  if (dtype == Dtype::kFloat64) return kernel_for<Dtype::kFloat64>(pass, kernel);
  if (dtype == Dtype::kBfloat16) return kernel_for<Dtype::kBfloat16>(pass, kernel);
  return kernel_for<Dtype::kFloat16>(pass, kernel);
}

}  // namespace capsroute::cuda
