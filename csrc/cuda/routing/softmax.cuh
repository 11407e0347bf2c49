// The softmax over outputs, where the threads of a row share it.
#pragma once

#include <cfloat>

#include "cuda/device/softmax.cuh"
#include "thread_map.cuh"

namespace capsroute::cuda {

// The softmax over a row's outputs, or over the part of them in a segment.
template <typename K>
class RowSoftmax {
  using Real = typename K::Real;
  static constexpr int kSums = K::kBackward ? 2 * kRows : kRows;
  static_assert(kSums <= 4, "a warp's sums travel as one Quad");

 public:
  Real top[kRows];
  Real e[kRows];
  Real sums[kSums];

  // Unless `need_top`, logits that are all moderate skip the search for their maximum.
  CAPSROUTE_DEVICE RowSoftmax(const ThreadMap<K>& map, const Scores<Real>& scores, bool need_top)
      : map_(map) {
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const bool moderate = std::fabs(scores.b[n]) < kModerateLogit &&
                            std::fabs(scores.a[n]) < Real(kModerateGradient);
      need_top |= !moderate && (K::kNarrow || scores.b[n] != kClosed<Real>);
      top[n] = 0;
      e[n] = moderate_exp(scores.b[n]);
    }
    // For wide rows this barrier also keeps the exchange from being refilled while it is read.
    if (map.wide() ? block_any(need_top) : warp_any(need_top)) {
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) top[n] = scores.b[n];
      reduce(top, 0, [](Real x, Real y) { return std::fmax(x, y); });
      const Real lowest = sizeof(Real) == 4 ? Real(-FLT_MAX) : Real(-DBL_MAX);
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        top[n] = std::fmax(top[n], map.job.problem.leaky ? 0 : lowest);
        e[n] = fast_exp(scores.b[n] - top[n]);
      }
    }
    // A vote that spans several warps counts once.
    const bool counts = K::kPlain || map.slice() < kWarp;
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      sums[n] = counts ? e[n] : 0;
      if constexpr (K::kBackward) sums[kRows + n] = rounded_product(sums[n], scores.a[n]);
    }
    reduce(sums, 1, [](Real x, Real y) { return x + y; });
  }

  CAPSROUTE_DEVICE Quad<Real> statistics(int n) const {
    return {{top[n], sums[n], K::kBackward ? sums[kSums - kRows + n] : 0, 0}};
  }

 private:
  // Combines one lane's values from each vote in the row, and gives all its lanes the result.
  template <int kCount, typename Combine>
  CAPSROUTE_DEVICE void reduce(Real (&values)[kCount], int buffer, Combine combine) const {
    const Plan& plan = map_.job.plan;
    const int span = map_.wide() ? kWarp : plan.segment_width;
    const int position = map_.column - map_.first_column;
    CAPSROUTE_UNROLL
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (!(plan.row_distances & distance)) continue;
      CAPSROUTE_UNROLL
      for (Real& value : values) {
        const Real other = shuffle_down(value, distance);
        if (map_.wide() || position < span - distance) value = combine(value, other);
      }
    }
    if (!map_.wide()) {
      CAPSROUTE_UNROLL
      for (Real& value : values) value = shuffle(value, lane_index() - position);
      return;
    }
    Quad<Real>* const warps = map_.in_shared(plan.row_exchange) + buffer * (plan.threads / kWarp);
    Quad<Real> quad{};
    CAPSROUTE_UNROLL
    for (int k = 0; k < kCount; ++k) quad.x[k] = values[k];
    if (lane_index() == 0) warps[map_.warp] = quad;
    block_sync();
    const Quad<Real>* const row = warps + map_.group * plan.warps_per_row;
    quad = row[0];
    CAPSROUTE_UNROLL_BY_4
    for (int warp = 1; warp < plan.warps_per_row; ++warp) {
      const Quad<Real> other = row[warp];
      CAPSROUTE_UNROLL
      for (int k = 0; k < kCount; ++k) quad.x[k] = combine(quad.x[k], other.x[k]);
    }
    CAPSROUTE_UNROLL
    for (int k = 0; k < kCount; ++k) values[k] = quad.x[k];
  }

  const ThreadMap<K>& map_;
};

}  // namespace capsroute::cuda
