#include "kernels.cuh"

namespace capsroute::cuda {

template const void* kernel_for<Dtype::kFloat32>(Pass pass, const Kernel& kernel);

std::string architectures() {
  std::string names;
  for (const int code : {__CUDA_ARCH_LIST__}) names += " sm_" + std::to_string(code / 10);
  return names.substr(1);
}

}  // namespace capsroute::cuda
