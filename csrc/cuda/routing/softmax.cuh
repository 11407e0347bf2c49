// The softmax over outputs, where the threads of a row share it.
#pragma once

#include <cfloat>

#include "cuda/device/softmax.cuh"
#include "thread_map.cuh"

namespace capsroute::cuda {

// A step's softmax over each row's outputs, or over the part of them in a segment.
template <typename Real>
struct RowSoftmax {
  Real e[kRows];
  Quad<Real> statistics[kRows];  // see statistics_of
  Real leak[kRows];              // to add to the sum of e
};

template <typename K>
class Rows {
  using Real = typename K::Real;
  static constexpr int kSums = K::kBackward ? 2 * kRows : kRows;
  static_assert(kSums <= 4, "a warp's sums travel as one Quad");

 public:
  CAPSROUTE_DEVICE explicit Rows(const ThreadMap<K>& map) : map_(map) {}

  // Where every open route's logit is within `bound` of 0, there is no search for the maximum.
  // With a bound of 0 there always is.
  CAPSROUTE_DEVICE RowSoftmax<Real> softmax(const Scores<Real>& scores, int bound) {
    const bool leaky = map_.job.problem.leaky;
    RowSoftmax<Real> row;
    Real top[kRows] = {}, sums[kSums];
    bool extreme = false;
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const bool moderate =
          (std::fabs(scores.b[n]) < bound) & (std::fabs(scores.a[n]) < Real(kModerateGradient));
      const bool closed = (K::kOptions || K::kWide) && scores.b[n] == kClosed<Real>;
      extreme |= !(moderate | closed);
      row.e[n] = moderate_exp(scores.b[n]);
      row.leak[n] = leaky ? 1 : kNoLeak;
    }
    // Wide rows learn of an extreme logit at the barrier of their sums, and then start again.
    CAPSROUTE_KEEP_LOOP
    for (bool shift = bound == 0 || (!map_.wide() && warp_any(extreme));; shift = true) {
      if (CAPSROUTE_RARELY(shift)) {
        CAPSROUTE_UNROLL
        for (int n = 0; n < kRows; ++n) top[n] = scores.b[n];
        reduce<0>(top, std::false_type(), [](Real x, Real y) { return std::fmax(x, y); });
        const Real lowest = sizeof(Real) == 4 ? Real(-FLT_MAX) : Real(-DBL_MAX);
        CAPSROUTE_UNROLL
        for (int n = 0; n < kRows; ++n) {
          top[n] = std::fmax(top[n], leaky ? 0 : lowest);
          row.e[n] = fast_exp(scores.b[n] - top[n]);
          // The sum is then at least 1, beside which a subnormal leak is nothing.
          row.leak[n] = leaky ? moderate_exp(-top[n]) : kNoLeak;
        }
      }
      // A vote that spans several warps counts once.
      const bool counts = K::kFast || map_.slice() < kWarp;
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        sums[n] = counts ? row.e[n] : 0;
        if constexpr (K::kBackward) sums[kRows + n] = rounded_product(sums[n], scores.a[n]);
      }
      constexpr int kLevels = K::kOptions ? 0 : 5;
      if (!reduce<kLevels>(sums, extreme && !shift, [](Real x, Real y) { return x + y; })) break;
    }
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      row.statistics[n] = {{top[n], sums[n], K::kBackward ? sums[kSums - kRows + n] : 0, 0}};
    }
    return row;
  }

 private:
  // It rounds away beside any open route (at least e^-30), and gives a row with none couplings of
  // 0 in place of 0 / 0.
  static constexpr Real kNoLeak = Real(sizeof(Real) == 4 ? 1e-30 : 1e-100);

  // Combines one lane's values from each vote in the row, and gives all its lanes the result. For
  // wide rows it returns whether any thread of the block has its `flag` set.
  template <int kLevels, int kCount, typename Flag, typename Combine>
  CAPSROUTE_DEVICE bool reduce(Real (&values)[kCount], Flag flag, Combine combine) {
    const Plan& plan = map_.job.plan;
    const int position = map_.column - map_.first_column;
    const int span = map_.wide() ? kWarp : plan.row_lanes;
    for_distances<kLevels>(plan.lanes, span, [&](int distance) {
      CAPSROUTE_UNROLL
      for (Real& value : values) {
        const Real other = shuffle_down(value, distance);
        if (map_.wide() || distance < span - position) value = combine(value, other);
      }
    });
    if (!map_.wide()) {
      CAPSROUTE_UNROLL
      for (Real& value : values) value = shuffle(value, lane_index() - position);
      return false;
    }
    // There are two buffers, so that each is protected by the barrier of the exchange in between.
    turn_ ^= 1;
    Quad<Real>* const warps = map_.in_shared(plan.row_exchange) + turn_;
    Quad<Real> quad{};
    CAPSROUTE_UNROLL
    for (int k = 0; k < kCount; ++k) quad.x[k] = values[k];
    if (lane_index() == 0) warps[2 * map_.warp] = quad;
    bool any = false;
    if constexpr (std::is_same_v<Flag, bool>) {
      any = block_any(flag);
    } else {
      block_sync();
    }
    const Quad<Real>* const row = warps + 2 * map_.bundle * plan.warps_per_row;
    quad = row[0];
    CAPSROUTE_KEEP_LOOP
    for (int warp = 1; warp < plan.warps_per_row; ++warp) {
      const Quad<Real> other = row[2 * warp];
      CAPSROUTE_UNROLL
      for (int k = 0; k < kCount; ++k) quad.x[k] = combine(quad.x[k], other.x[k]);
    }
    CAPSROUTE_UNROLL
    for (int k = 0; k < kCount; ++k) values[k] = quad.x[k];
    return any;
  }

  const ThreadMap<K>& map_;
  int turn_ = 0;
};

}  // namespace capsroute::cuda
