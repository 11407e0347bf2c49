// The forward pass: r sweeps over each sample's votes, with the rule after each.
#pragma once

#include "rule.cuh"

namespace capsroute::cuda {

// From the team's sums to the next V, or to the result. Every block needs V, but only the first of
// a team writes to device memory.
template <typename K>
CAPSROUTE_DEVICE void end_iteration(const Router<K>& router, int t) {
  using Real = typename K::Real;
  const Problem& p = router.p;
  const int64_t sample = router.pipeline.sample();
  const bool last = t == p.r - 1, writes = router.map.rank == 0;
  for_capsules(router.map, [&](const Capsule<K>& capsule) {
    if (last && !writes) return;
    const auto s = capsule.form(router.s(t), [&](int index, int d, int count) {
      Quad<Real> bias{};
      if (p.bias.data) {
        bias = load_quad<Real>(p.bias.data, offset(p.bias, capsule.j, d), p.bias.stride[1], count);
      }
      return Add{}(router.reduction.total(index, Add{}), bias);
    });
    const Rule<K> rule{router, capsule};
    rule.apply(t, last, s, [&](auto quad) {
      if (last) return capsule.template store<typename K::T>(p.outputs, sample, quad);
      rule.set(router.V(t + 1), quad);
    });
    if (writes && p.sums) {
      capsule.template store<Real>(p.sums, sample * p.r + t, [&](int index) { return s[index]; });
    }
  });
}

template <typename K>
CAPSROUTE_DEVICE void forward(const Job& job) {
  const Problem& p = job.problem;
  ThreadMap<K> map(job);
  Router<K> router(map);

  while (router.next_sample()) {
    if (K::given(p.query.data)) {
      for_capsules(map, [&](const Capsule<K>& capsule) { Rule<K>{router, capsule}.start(); });
    }
    for (int t = 0; t < p.r; ++t) {
      const bool last = t == p.r - 1;
      router.prepare(t);
      map.for_segments([&](int) {
        const auto it = router.iteration(t);
        typename K::Slice sums{};
        auto* const couplings = router.template first_route<typename K::T>(p.couplings);
        const bool stores = K::kOptions && opaque(int{last && p.couplings});
        router.pipeline.sweep(
            last,
            [&] {
              const Votes<K> votes = router.reader().read();
              const auto routes = router.routes(votes, it);
              CAPSROUTE_UNROLL
              for (int n = 0; n < kRows; ++n) sums.add(routes.c[n], votes.u[n]);
              if (stores) router.store_routes(couplings, routes.c);
            },
            [&](bool first) { router.reduction.contribute(sums, first); });
      });
      router.reduction.reduce(job.plan.vector, Add{});
      end_iteration(router, t);
    }
  }
  router.finish();
}

}  // namespace capsroute::cuda
