#include "plan.h"

#include <cmath>
#include <utility>

namespace capsroute::cuda::layer {
namespace {

// What an SM's registers hold of the gradient kernels' warps.
constexpr int kWarpsPerSm = 12;
// A shorter range would not repay its partial sums, and a longer one would round them more.
constexpr int64_t kShortestRange = 4, kLongestRange = 1024;
// Likewise for the samples of a part.
constexpr int64_t kShortestPart = 128;

int narrowed(double count) {
  if (count >= 1 << 30)
    throw std::runtime_error("capsroute: the layer's kernels would need over 16 GiB");
  return count;
}

void divide_a_block(Plan& plan, const Factors& call) {
  const int J = plan.J = call.routing.J;
  plan.I = narrowed(call.routing.I);
  plan.d_quads = call.routing.D <= 8 ? 2 : 4;
  plan.e_quads = call.E <= 8 ? 2 : 4;
  plan.pitch = 4 * plan.e_quads * plan.d_quads + 1;
  plan.lanes_log2 = std::min(5, floor_log2(kSweepThreads / J));
  plan.threads = ceil_div(J << plan.lanes_log2, kWarp) * kWarp;
  plan.stage_quads = J * plan.pitch + (plan.e_quads * kRows << plan.lanes_log2);
  plan.stages = plan.shared_bytes(2) <= kSharedBytes ? 2 : 1;
}

void divide_the_work(Plan& plan, const Factors& call, int sms, int64_t most_bytes) {
  const Problem& p = call.routing;
  const int64_t tile = kRows << plan.lanes_log2, unit = std::max<int64_t>(tile, kWarp);
  const int64_t kept = p.pass == Pass::kBackward ? 2 * int64_t{p.r} * p.J : 0;
  const int64_t sample_bytes = p.I * (kept + 4 * plan.e_quads) * 4;
  const int64_t units = ceil_div(p.B, unit);
  const int64_t microbatches =
      ceil_div(units, std::max<int64_t>(most_bytes / sample_bytes / unit, 1));
  plan.samples = narrowed(ceil_div(units, microbatches) * unit);
  plan.tiles = plan.samples / tile;

  const int64_t blocks_at_once = int64_t{sms} * (kSweepThreadsPerSm / plan.threads);
  const int64_t ranges = std::max<int64_t>(blocks_at_once / plan.tiles, 1);
  plan.range_length = std::clamp(ceil_div(p.I, ranges), kShortestRange, kLongestRange);
  plan.ranges = ceil_div(p.I, plan.range_length);
  plan.slices_log2 = std::min(3, floor_log2(plan.ranges / 2));

  const int64_t pairs = ceil_div(p.I, kRows), warps = ceil_div(int64_t{sms} * kWarpsPerSm, p.J);
  plan.groups = call.shared ? std::min(pairs, warps) : pairs;
  plan.matrices = std::min(plan.I, kRows * plan.groups);
  plan.parts = std::clamp<int64_t>(warps / plan.groups, 1, ceil_div(plan.samples, kShortestPart));
}

void place_arrays(Plan& plan, const Factors& call) {
  const Problem& p = call.routing;
  const bool backward = p.pass == Pass::kBackward;
  // Each array starts on a line of 128 bytes.
  const auto take = [&](double quads) {
    return std::exchange(plan.total_quads, narrowed(plan.total_quads + std::ceil(quads / 8) * 8));
  };
  const double I = p.I, vectors = p.J * plan.d_quads * plan.samples;
  plan.weights = take((call.shared ? 1 : I) * p.J * plan.pitch);
  plan.inputs = take(I * plan.e_quads * plan.samples);
  plan.queries = take((backward ? p.r : 1) * vectors);
  plan.grad_sums = take(backward ? p.r * vectors : 0);
  plan.grad_queries = take(backward ? vectors : 0);
  plan.partial_sums = take(plan.ranges * vectors);
  plan.statistics = take(p.over_inputs ? plan.ranges * p.J * plan.samples : 0);
  plan.coefficients = take(backward ? p.r * I * p.J * plan.samples / 2 : 0);
}

}  // namespace

Plan make_plan(const Factors& call, int sms, int64_t most_bytes) {
  Plan plan{};
  divide_a_block(plan, call);
  divide_the_work(plan, call, sms, most_bytes);
  place_arrays(plan, call);
  return plan;
}

}  // namespace capsroute::cuda::layer
