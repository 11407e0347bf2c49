// The work between sweeps, on whole output capsules. A quad of state always falls to the same
// thread, so successive passes over it need no barrier.
#pragma once

#include "common/squash.h"
#include "thread_map.cuh"

namespace capsroute::cuda {

// Quad k of capsule j: where it is in a vector, and the first of the elements that it holds.
struct QuadPlace {
  int index;
  int d;

  CAPSROUTE_DEVICE QuadPlace(const Plan& plan, int j, int k) {
    const int slice = k & (plan.lanes() - 1), q = k >> plan.lanes_log2;
    index = q * plan.width + (j << plan.lanes_log2) + slice;
    d = (slice * plan.quads + q) * 4;
  }
};

// A capsule, shared by a few neighbouring lanes. Lanes past the last capsule visit no quad, but
// take part in the shuffles.
template <typename K>
struct Capsule {
  using Real = typename K::Real;

  const Job& job;
  int j;

  CAPSROUTE_DEVICE bool exists() const { return j < int(job.problem.J); }

  // Calls visit(index in a vector, d, how many of its four elements are not padding).
  template <typename Visit>
  CAPSROUTE_DEVICE void for_quads(Visit visit) const {
    const Plan& plan = job.plan;
    const int lanes = 1 << plan.capsule_lanes_log2;
    const auto visit_quad = [&](int k) {
      const QuadPlace place(plan, j, k);
      visit(place.index, place.d, K::kPlain ? 4 : int(job.problem.D) - place.d);
    };
    if (!exists()) return;
    const int first = thread_index() & (lanes - 1);
    if constexpr (K::kPlain) {
      visit_quad(first);
    } else {
      CAPSROUTE_KEEP_LOOP
      for (int k = first; k < plan.quads << plan.lanes_log2; k += lanes) visit_quad(k);
    }
  }

  // The sum of term(quad's index, element) over the capsule.
  template <typename Term>
  CAPSROUTE_DEVICE Real sum(Term term) const {
    Real total[1] = {};
    for_quads([&](int index, int, int) {
      const Quad<Real> terms = term(index);
      total[0] += (terms.x[0] + terms.x[1]) + (terms.x[2] + terms.x[3]);
    });
    sum_over_lanes(total, job.plan.capsule_lanes_log2);
    return total[0];
  }

  CAPSROUTE_DEVICE Squash<Real> squash(const Quad<Real>* s) const {
    const auto squares = [&](Real scale) {
      return sum([&](int index) {
        return each(s[index], [&](Real x, int) { return (x * scale) * (x * scale); });
      });
    };
    const Real plain = squares(1);
    const Real scale = exists() ? squaring_scale(plain) : 1;
    return {warp_any(scale != 1) ? squares(scale) : plain, scale};
  }

  // Sets `after` to `before` + squash(s). A null `before` is zero.
  CAPSROUTE_DEVICE void add_output(const Quad<Real>* s, const Quad<Real>* before,
                                   Quad<Real>* after) const {
    const Real factor = squash(s).factor;
    for_quads([&](int index, int, int) {
      const Quad<Real> old = before ? before[index] : Quad<Real>{};
      after[index] = each(s[index], [&](Real x, int e) { return std::fma(factor, x, old.x[e]); });
    });
  }

  // Replaces s by its gradient, given the gradient g of squash(s).
  CAPSROUTE_DEVICE void differentiate(Quad<Real>* s, const Quad<Real>* g) const {
    const Squash<Real> at = squash(s);
    const Real along = sum([&](int index) {
      const Quad<Real> h = each(s[index], [&](Real x, int) { return at.direction(x); });
      s[index] = h;
      return each(g[index], [&](Real x, int e) { return x * h.x[e]; });
    });
    for_quads([&](int index, int, int) {
      const Quad<Real> h = s[index];
      s[index] = each(g[index], [&](Real x, int e) { return at.gradient(x, h.x[e] * along); });
    });
  }

  template <typename Function>
  CAPSROUTE_DEVICE static Quad<Real> each(Quad<Real> quad, Function function) {
    CAPSROUTE_UNROLL
    for (int e = 0; e < 4; ++e) quad.x[e] = function(quad.x[e], e);
    return quad;
  }
};

// Calls visit(capsule) until the block has covered them all, then publishes the state.
template <typename K, typename Visit>
CAPSROUTE_DEVICE void for_capsules(const ThreadMap<K>& map, Visit visit) {
  const Job& job = map.job;
  const int shift = job.plan.capsule_lanes_log2;
  CAPSROUTE_KEEP_LOOP
  for (int j = map.warp * kWarp >> shift; j < int(job.problem.J); j += job.plan.threads >> shift) {
    visit(Capsule<K>{job, j + (lane_index() >> shift)});
  }
  block_sync();
}

}  // namespace capsroute::cuda
