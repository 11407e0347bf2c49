#include "kernels.cuh"

namespace capsroute::cuda {
template const void* kernel_for<Dtype::kFloat16>(Pass pass, const Kernel& kernel);
}
