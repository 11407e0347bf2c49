// The forward pass: r sweeps over each sample's votes, with a squash after each.
#pragma once

#include "router.cuh"
#include "rule.cuh"

namespace capsroute::cuda {

template <typename K>
CAPSROUTE_DEVICE void forward(const Job& job) {
  using T = typename K::T;
  using Real = typename K::Real;
  const Problem& p = job.problem;
  ThreadMap<K> map(job);
  Router<K> router(map);

  while (router.next_sample()) {
    const int64_t sample = router.pipeline.sample();
    for (int t = 0; t < p.r; ++t) {
      const bool last = t == p.r - 1;
      router.prepare(t);
      router.map.for_segments([&](int) {
        const auto it = router.iteration(t);
        Slice<Real> sums{};
        router.pipeline.sweep(
            last,
            [&] {
              const auto votes = router.read_votes();
              const Weights<Real> weights = router.weights(votes, it);
              CAPSROUTE_UNROLL
              for (int n = 0; n < kRows; ++n) sums.add(weights.c[n], votes.u[n]);
              if (last && router.given(p.couplings)) {
                router.template store_routes<T>(p.couplings, weights.c);
              }
            },
            [&](bool first) { router.reduction.contribute(sums, first); });
      });

      // Every block needs V. Only the first of a team writes results.
      router.reduction.reduce(job.plan.vector, Add{});
      const bool writes = router.map.rank == 0;
      Quad<Real>* const s = router.s(t);
      Quad<Real>* const V = router.V(t);
      for_capsules(router.map, [&](const Capsule<K>& capsule) {
        if (last && !writes) return;
        const int64_t j = capsule.j;
        capsule.for_quads([&](int index, int d, int count) {
          Quad<Real> sum = router.reduction.total(index, Add{});
          if (p.bias.data) {
            sum = Add{}(
                sum, load_quad<Real>(p.bias.data, offset(p.bias, j, d), p.bias.stride[1], count));
          }
          s[index] = sum;
          if (writes && p.sums) {
            store_quad<Real>(p.sums, ((sample * p.r + t) * p.J + j) * p.D + d, count, sum);
          }
        });
        apply_rule(capsule, t, last, s, [&](int) { return V; });
        if (!last) return;
        capsule.for_quads([&](int index, int d, int count) {
          store_quad<T>(p.outputs, (sample * p.J + j) * p.D + d, count, V[index]);
        });
      });
    }
  }
}

}  // namespace capsroute::cuda
