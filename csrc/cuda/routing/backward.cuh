// The backward pass. From the last iteration to the second, a sweep finds the gradient of V_t:
//
//   the sum over i of gb_t u, where gb_t = c_t (a - sum c_t a) and a = <u, gs_t>.
//
// One more sweep then writes the votes' gradient, the sum over t of c_t gs_t + gb_t V_t.
#pragma once

#include "router.cuh"
#include "rule.cuh"

namespace capsroute::cuda {

// Loads every s_t, and from them forms every V_t and the last iteration's gs.
template <typename K>
CAPSROUTE_DEVICE void restore_state(const Router<K>& router, int64_t sample) {
  using Real = typename K::Real;
  const Problem& p = router.p;
  block_sync();  // slower warps are done with the last sample's state
  for_capsules(router.map, [&](const Capsule<K>& capsule) {
    capsule.for_quads([&](int index, int d, int count) {
      const Strided<3>& grad = p.grad_outputs;
      const Quad<Real> g = load_quad<typename K::T>(grad.data, offset(grad, sample, capsule.j, d),
                                                    grad.stride[2], grad.data ? count : 0);
      // In batches, so that a batch costs one trip to device memory.
      constexpr int kBatch = 3;
      CAPSROUTE_KEEP_LOOP
      for (int t = 0; t < p.r; t += kBatch) {
        Quad<Real> s[kBatch];
        CAPSROUTE_UNROLL
        for (int k = 0; k < kBatch; ++k) {
          s[k] = load_quad<Real>(p.sums, ((sample * p.r + t + k) * p.J + capsule.j) * p.D + d, 1,
                                 t + k < p.r ? count : 0);
        }
        CAPSROUTE_UNROLL
        for (int k = 0; k < kBatch; ++k) {
          if (t + k < p.r) router.s(t + k)[index] = s[k];
        }
      }
      router.G()[index] = g;
    });
    CAPSROUTE_KEEP_LOOP
    for (int t = 1; t < p.r; ++t) {
      apply_rule(capsule, t - 1, false, router.s(t - 1), [&](int k) { return router.V(k); });
    }
    capsule.differentiate(router.s(p.r - 1), router.G());
  });
}

// From gs_t to gs_(t-1).
template <typename K>
CAPSROUTE_DEVICE void step_back(Router<K>& router, int t) {
  using Real = typename K::Real;
  const Job& job = router.map.job;
  router.map.for_segments([&](int) {
    const auto it = router.iteration(t);
    Slice<Real> sums{};
    router.pipeline.sweep(
        false,
        [&] {
          const auto votes = router.read_votes();
          const Weights<Real> weights = router.weights(votes, it);
          CAPSROUTE_UNROLL
          for (int n = 0; n < kRows; ++n) sums.add(weights.gb[n], votes.u[n]);
        },
        [&](bool first) { router.reduction.contribute(sums, first); });
  });
  router.reduction.reduce(job.plan.vector, Add{});
  Quad<Real>* const G = router.G();
  for_capsules(router.map, [&](const Capsule<K>& capsule) {
    take_query_gradient(capsule, router.reduction, t, G);
    capsule.differentiate(router.s(t - 1), G);
  });
}

template <typename K>
CAPSROUTE_DEVICE void write_grad_bias(const Router<K>& router, int64_t sample) {
  using Real = typename K::Real;
  const Problem& p = router.p;
  for_capsules(router.map, [&](const Capsule<K>& capsule) {
    capsule.for_quads([&](int index, int d, int count) {
      Quad<Real> sum{};
      CAPSROUTE_KEEP_LOOP
      for (int t = 0; t < p.r; ++t) sum = Add{}(sum, router.gs(t)[index]);
      store_quad<Real>(p.grad_bias, (sample * p.J + capsule.j) * p.D + d, count, sum);
    });
  });
}

// The gradients of a step's votes and logits, from iteration `earliest` on.
template <typename K>
CAPSROUTE_DEVICE void write_step(const Router<K>& router, int earliest) {
  using Real = typename K::Real;
  const Problem& p = router.p;
  const auto votes = router.read_votes();
  Slice<Real> grad_u[kRows] = {};
  Real grad_b[kRows] = {};
  CAPSROUTE_KEEP_LOOP
  for (int t = earliest; t < p.r; ++t) {
    const auto it = router.iteration(t);
    const Weights<Real> weights = router.weights(votes, it);
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      grad_b[n] += weights.gb[n];
      // A masked vote keeps its zeros even where gs is not finite.
      if (!K::kPlain && !votes.live[n]) continue;
      if (!p.detach || t == p.r - 1) grad_u[n].add(weights.c[n], it.gs);
      if (!p.detach && t > 0) grad_u[n].add(weights.gb[n], it.V);
    }
  }
  router.pipeline.write_gradient(grad_u);
  if (router.given(p.grad_logits)) router.template store_routes<Real>(p.grad_logits, grad_b);
}

template <typename K>
CAPSROUTE_DEVICE void backward(const Job& job) {
  const Problem& p = job.problem;
  ThreadMap<K> map(job);
  Router<K> router(map);
  const int earliest = earliest_iteration(p);

  while (router.next_sample()) {
    const int64_t sample = router.pipeline.sample();
    restore_state(router, sample);
    for (int t = p.r - 1; t >= earliest; --t) {
      router.prepare(t);
      if (t > earliest) step_back(router, t);
    }
    if (p.grad_bias && router.map.rank == 0) write_grad_bias(router, sample);
    router.map.for_segments([&](int) {
      router.pipeline.sweep(
          true, [&] { write_step(router, p.detach && !p.grad_logits ? p.r - 1 : 0); }, [](bool) {});
    });
  }
}

}  // namespace capsroute::cuda
