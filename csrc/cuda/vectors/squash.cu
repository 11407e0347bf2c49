// Squash and its gradient along any axis. A vector is read from device memory once, then from L1.
#include "cuda/device/spread.cuh"
#include "vectors.h"

namespace capsroute::cuda {
namespace {

constexpr int kThreads = 256;

struct SquashJob : Squashing {
  int lanes_log2;
};

template <typename T>
CAPSROUTE_KERNEL(kThreads)
void squash_kernel(CAPSROUTE_ARGUMENT const SquashJob job) {
  constexpr int kD = Squashing::kOuter;
  const OwnVector vector(grid_index<kThreads>(), job.count(), job.D, job.lanes_log2);
  const Squashing::Offsets at = job.offsets(vector.index);
  const auto s = [&](int d) { return load<T>(job.s.data, at.s + d * job.s.stride[kD]); };
  const auto g = [&](int d) { return load<T>(job.grad.data, at.grad + d * job.grad.stride[kD]); };
  const auto write = [&](int d, RealOf<T> value) {
    store<T>(job.result.data, at.result + d * job.result.stride[kD], value);
  };
  if (job.grad.data) return squash_gradient(vector, s, g, write);
  const auto factor = squash_at(vector, s).factor;
  vector.each([&](int d) { write(d, factor * s(d)); });
}

}  // namespace

void squash(const Squashing& call, const Stream& stream) {
  // Neighbouring lanes read neighbouring numbers: of one vector, or else of neighbouring vectors.
  const bool along_vectors = call.s.stride[Squashing::kOuter] == 1 || call.count() < call.D;
  const SquashJob job{call, along_vectors ? OwnVector::lanes_log2_for(call.D) : 0};
  void (*const kernels[])(SquashJob) = {squash_kernel<float>, squash_kernel<double>,
                                        squash_kernel<Bfloat16>, squash_kernel<Float16>};
  const Grid grid = Grid::covering(call.count() << job.lanes_log2, kThreads);
  launch_kernel(kernels[int(call.dtype)], grid, job, stream);
}

}  // namespace capsroute::cuda
