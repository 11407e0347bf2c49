// The terms of the margin loss, and their gradient. capsroute/ops/margin.py has the formula.
#include "cuda/device/spread.cuh"
#include "vectors.h"

namespace capsroute::cuda {
namespace {

constexpr int kThreads = 128;

struct MarginJob : Margin {
  int lanes_log2;
};

// NaN stays NaN.
CAPSROUTE_DEVICE float hinge(float x) { return x < 0 ? 0 : x; }

CAPSROUTE_KERNEL(kThreads) void margin_kernel(CAPSROUTE_ARGUMENT const MarginJob job) {
  const OwnVector vector(grid_index<kThreads>(), job.count, job.D, job.lanes_log2);
  const int64_t first = vector.index * job.D;
  with_narrow_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    const auto v = [&](int d) { return load<T>(job.capsules, first + d); };
    const Squash<float> size = squash_at(vector, v);
    const float too_short = hinge(job.m_plus - size.length);
    const float too_long = hinge(size.length - job.m_minus);
    const float label = job.present[vector.index];
    const float present = job.scale * label, absent = job.scale * job.lambda * (1 - label);
    if (job.grad) {
      const float slope = *job.grad * 2 * (absent * too_long - present * too_short);
      vector.each([&](int d) { store<T>(job.result, first + d, slope * size.direction(v(d))); });
    } else if (vector.leads) {
      store<float>(job.result, vector.index,
                   present * too_short * too_short + absent * too_long * too_long);
    }
  });
}

}  // namespace

void margin(const Margin& call, const Stream& stream) {
  const MarginJob job{call, OwnVector::lanes_log2_for(call.D)};
  launch_kernel(margin_kernel, Grid::covering(call.count << job.lanes_log2, kThreads), job, stream);
}

}  // namespace capsroute::cuda
