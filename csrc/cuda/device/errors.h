// How a failed call of the CUDA runtime is reported.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace capsroute::cuda {

inline void check(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or torch would report it again for its next launch
  throw std::runtime_error(std::string("capsroute: ") + what + ": " + cudaGetErrorString(error));
}

}  // namespace capsroute::cuda
