// The softmax and its gradient, from logits b and the couplings' gradients a.
#pragma once

#include <cfloat>

#include "thread_map.cuh"

namespace capsroute::cuda {

template <typename Real>
constexpr Real kClosed = -Real(INFINITY);

// What a softmax needs to know of a set of routes: {top, sum of exp(b - top), sum of
// exp(b - top) a}. They travel as a Quad, through the same buffers as sums do.
template <typename Real>
CAPSROUTE_DEVICE Quad<Real> statistics_of(Real b, Real a) {
  return {{b, Real(b != kClosed<Real>), b != kClosed<Real> ? a : 0, 0}};
}

struct Merge {
  template <typename Real>
  CAPSROUTE_DEVICE static Quad<Real> nothing() {
    return statistics_of<Real>(kClosed<Real>, 0);
  }

  template <typename Real>
  CAPSROUTE_DEVICE Quad<Real> operator()(const Quad<Real>& p, const Quad<Real>& q) const {
    const Real top = std::fmax(p.x[0], q.x[0]);
    const Real of_p = p.x[0] == top ? 1 : fast_exp(p.x[0] - top);
    const Real of_q = q.x[0] == top ? 1 : fast_exp(q.x[0] - top);
    return {{top, of_p * p.x[1] + of_q * q.x[1], of_p * p.x[2] + of_q * q.x[2], 0}};
  }
};

// A thread's routes in one step.
template <typename Real>
struct Scores {
  Real b[kRows];
  Real a[kRows];
};

template <typename Real>
struct Weights {
  Real c[kRows];
  Real gb[kRows];  // the gradient of b

  // From e = exp(b - top) and the statistics of all that the route competes with.
  CAPSROUTE_DEVICE void set(int n, Real e, Real a, Real total, Real weighted) {
    const Real share = fast_reciprocal(total);
    c[n] = e * share;
    // In this form a route that takes everything gets exactly 0, whatever its e.
    gb[n] = c[n] * ((rounded_product(a, total) - weighted) * share);
  }
};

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
      // e^30 * 1e15 leaves float32 room for the sum over any row.
      const bool moderate = std::fabs(scores.b[n]) < 30 && std::fabs(scores.a[n]) < Real(1e15);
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
