#include "kernels.cuh"

namespace capsroute::cuda {
template const void* kernel_for<Dtype::kBfloat16>(Pass pass, const Kernel& kernel);
}
