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
    const int slice = k & (plan.lanes - 1), q = k >> plan.lanes_log2;
    index = q * plan.width + (j << plan.lanes_log2) + slice;
    d = (slice * plan.quads + q) * 4;
  }
};

// A capsule, shared by a few neighbouring lanes. Lanes past the last capsule visit no quad, but
// take part in the shuffles.
template <typename K>
struct Capsule {
  using Real = typename K::Real;

  // A lane's quads of a vector of state. In a fast form there is one, which stays in registers.
  struct Vector {
    Quad<Real>* memory;
    Quad<Real> held;

    CAPSROUTE_DEVICE Quad<Real> operator[](int index) const {
      return K::kFast ? held : memory[index];
    }
    CAPSROUTE_DEVICE void set(int index, Quad<Real> quad) {
      if constexpr (K::kFast) {
        held = quad;
      } else {
        memory[index] = quad;
      }
    }
  };

  const ThreadMap<K>& map;
  const Problem& p;
  int j;

  CAPSROUTE_DEVICE bool exists() const { return j < int(p.J); }

  // Calls visit(index in a vector, d, how many of its four elements are not padding).
  template <typename Visit>
  CAPSROUTE_DEVICE void for_quads(Visit visit) const {
    const Plan& plan = map.job.plan;
    const int lanes = 1 << plan.capsule_lanes_log2;
    const auto visit_quad = [&](int k) {
      const QuadPlace place(plan, j, k);
      visit(place.index, place.d, map.real_elements(place.d));
    };
    if (!exists()) return;
    const int first = thread_index() & (lanes - 1);
    if constexpr (K::kFast) {
      visit_quad(first);
    } else {
      CAPSROUTE_KEEP_LOOP
      for (int k = first; k < plan.quads << plan.lanes_log2; k += lanes) visit_quad(k);
    }
  }

  // The vector whose quads are make(index, d, count). It may use `memory`, or may not.
  template <typename Make>
  CAPSROUTE_DEVICE Vector form(Quad<Real>* memory, Make make) const {
    Vector vector{memory, {}};
    for_quads([&](int index, int d, int count) { vector.set(index, make(index, d, count)); });
    return vector;
  }
  CAPSROUTE_DEVICE Vector read(Quad<Real>* memory) const {
    if constexpr (!K::kFast) return {memory, {}};
    return form(memory, [&](int index, int, int) { return memory[index]; });
  }

  // The capsule's place in a contiguous array of [..., J, D], whose first axes are at `outer`.
  template <typename Stored, typename Make>
  CAPSROUTE_DEVICE void store(void* array, int64_t outer, Make make) const {
    Stored* const start = static_cast<Stored*>(array) + outer * int(p.J * p.D);
    for_quads([&](int index, int d, int count) {
      store_quad<Stored>(start + (j * int(p.D) + d), 0, count, make(index));
    });
  }

  // The sum of term(a quad's index) over the capsule's elements.
  template <typename Term>
  CAPSROUTE_DEVICE Real sum(Term term) const {
    Real total[1] = {};
    for_quads([&](int index, int, int) {
      const Quad<Real> terms = term(index);
      total[0] += (terms.x[0] + terms.x[1]) + (terms.x[2] + terms.x[3]);
    });
    sum_over_lanes(total, 1 << map.job.plan.capsule_lanes_log2);
    return total[0];
  }

  CAPSROUTE_DEVICE Squash<Real> squash(const Vector& s) const {
    const auto squares = [&](Real scale) {
      return sum([&](int index) {
        return each(s[index], [&](Real x, int) { return (x * scale) * (x * scale); });
      });
    };
    const Real plain = squares(1);
    if (CAPSROUTE_RARELY(warp_any(exists() & needs_scaling(plain)))) {
      const Real scale = exists() ? squaring_scale(plain) : 1;
      return {squares(scale), scale};
    }
    // Zero would take the square root's slow path.
    return {exists() ? plain : 1, 1};
  }

  // Writes the gradient of s in its place, given the gradient g of squash(s), or of unit(s).
  CAPSROUTE_DEVICE void differentiate(Vector s, const Vector& g, bool unit) const {
    const Squash<Real> at = squash(s);
    const Real along = sum([&](int index) {
      const Quad<Real> h = each(s[index], [&](Real x, int) { return at.direction(x); });
      s.set(index, h);
      return each(g[index], [&](Real x, int e) { return x * h.x[e]; });
    });
    for_quads([&](int index, int, int) {
      const Quad<Real> h = s[index];
      s.memory[index] =
          unit ? each(g[index], [&](Real x, int e) { return at.unit_gradient(x, h.x[e] * along); })
               : each(g[index], [&](Real x, int e) { return at.gradient(x, h.x[e] * along); });
    });
  }
};

// Calls visit(capsule) until the block has covered them all, then publishes the state.
template <typename K, typename Visit>
CAPSROUTE_DEVICE void for_capsules(const ThreadMap<K>& map, Visit visit) {
  const Job& job = map.job;
  const int shift = job.plan.capsule_lanes_log2;
  CAPSROUTE_KEEP_LOOP
  for (int j = map.warp * kWarp >> shift; j < int(job.problem.J); j += job.plan.threads >> shift) {
    visit(Capsule<K>{map, job.problem, j + (lane_index() >> shift)});
  }
  block_sync();
}

}  // namespace capsroute::cuda
