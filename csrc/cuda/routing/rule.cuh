// The rule of common/rule.h on one capsule of a block's state. A plain kernel has the plain rule.
#pragma once

#include "common/rule.h"
#include "router.cuh"

namespace capsroute::cuda {

template <typename K>
struct Rule {
  using Real = typename K::Real;
  using Vector = typename Capsule<K>::Vector;

  const Router<K>& router;
  const Capsule<K>& capsule;

  // Sets V_0, where there is a query.
  CAPSROUTE_DEVICE void start() const {
    const Strided<3>& query = router.p.query;
    capsule.for_quads([&](int index, int d, int count) {
      const int64_t first = offset(query, router.pipeline.sample(), capsule.j, d);
      router.V(0)[index] = each(load_quad<Real>(query.data, first, query.stride[2], count),
                                [&](Real x, int) { return scale() * x; });
    });
  }

  // From iteration t's sums to V_(t+1), or after the `last` one to the result. It calls use(quad),
  // where quad(index) gives those.
  template <typename Use>
  CAPSROUTE_DEVICE void apply(int t, bool last, const Vector& s, Use use) const {
    const Squash<Real> at = capsule.squash(s);
    const bool adds = !last && router.has_V(t) && router.accumulates();
    const Real factor = !last ? scale() * at.factor : squashes() ? at.factor : 1;
    use([&](int index) {
      const Quad<Real> old = adds ? router.V(t)[index] : Quad<Real>{};
      if (!last && unit()) {
        return each(s[index],
                    [&](Real x, int e) { return std::fma(scale(), at.direction(x), old.x[e]); });
      }
      return each(s[index], [&](Real x, int e) { return std::fma(factor, x, old.x[e]); });
    });
  }

  CAPSROUTE_DEVICE void advance(int t, const Vector& s) const {
    apply(t, false, s, [&](auto quad) { set(router.V(t + 1), quad); });
  }

  // Replaces the last s by its gradient, given the result's.
  CAPSROUTE_DEVICE void start_back(const Vector& s, const Vector& g) const {
    if (squashes()) return capsule.differentiate(s, g, false);
    set(s.memory, [&](int index) { return g[index]; });
  }

  // Once the reduction holds the sum of gb_t k: sets G to scale H_t, and from it replaces s_(t-1)
  // by its gradient, or writes the query's.
  CAPSROUTE_DEVICE void step_back(int t) const {
    const bool adds = t < router.p.r - 1 && router.accumulates();
    const Vector G = capsule.form(router.G(), [&](int index, int, int) {
      const Quad<Real> old = adds ? router.G()[index] : Quad<Real>{};
      return each(router.reduction.total(index, Add{}),
                  [&](Real x, int e) { return std::fma(scale(), x, old.x[e]); });
    });
    const auto quad = [&](int index) { return G[index]; };
    if (!K::kOptions || t > 0) {
      if constexpr (K::kFast) set(router.G(), quad);
      capsule.differentiate(capsule.read(router.s(t - 1)), G, unit());
    } else if (router.map.rank == 0) {
      capsule.template store<Real>(router.p.grad_query, router.pipeline.sample(), quad);
    }
  }

  template <typename Make>
  CAPSROUTE_DEVICE void set(Quad<Real>* vector, Make make) const {
    capsule.for_quads([&](int index, int, int) { vector[index] = make(index); });
  }

 private:
  CAPSROUTE_DEVICE Real scale() const { return K::kOptions ? Real(router.p.scale) : 1; }
  CAPSROUTE_DEVICE bool squashes() const { return !K::kOptions || router.p.squash; }
  CAPSROUTE_DEVICE bool unit() const {
    return K::kOptions && router.p.agreement != Agreement::kSquash;
  }
};

}  // namespace capsroute::cuda
