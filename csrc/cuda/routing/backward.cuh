// The backward pass. From the last iteration back, a sweep finds the gradient of each V_t:
//
//   the sum over i of gb_t k, where gb_t = c_t (a - sum c_t a) and a = <u, gs_t>.
//
// One more sweep then writes the votes' gradient; see common/rule.h.
#pragma once

#include "gradient.cuh"
#include "rule.cuh"

namespace capsroute::cuda {

// Loads every s_t, and from them forms every V_t and the last iteration's gs.
template <typename K>
CAPSROUTE_DEVICE void restore_state(const Router<K>& router) {
  using Real = typename K::Real;
  const Problem& p = router.p;
  const int64_t sample = router.pipeline.sample();
  const int size = p.J * p.D;
  const Real* const sums = static_cast<const Real*>(p.sums) + sample * p.r * size;
  block_sync();  // slower warps are done with the last sample's state
  for_capsules(router.map, [&](const Capsule<K>& capsule) {
    const auto g = capsule.form(router.G(), [&](int index, int d, int count) {
      const Strided<3>& grad = p.grad_outputs;
      const Quad<Real> quad = load_quad<typename K::T>(
          grad.data, offset(grad, sample, capsule.j, d), grad.stride[2], grad.data ? count : 0);
      // In batches, so that a batch costs one trip to device memory.
      constexpr int kBatch = 3;
      const Real* next = sums + (capsule.j * int(p.D) + d);
      CAPSROUTE_KEEP_LOOP
      for (int t = 0; t < p.r; t += kBatch) {
        Quad<Real> s[kBatch];
        CAPSROUTE_UNROLL
        for (int k = 0; k < kBatch; ++k, next += size) {
          s[k] = load_quad<Real>(next, 0, 1, t + k < p.r ? count : 0);
        }
        CAPSROUTE_UNROLL
        for (int k = 0; k < kBatch; ++k) {
          if (t + k < p.r) router.s(t + k)[index] = s[k];
        }
      }
      return quad;
    });
    const Rule<K> rule{router, capsule};
    if (K::given(p.query.data)) rule.start();
    CAPSROUTE_KEEP_LOOP
    for (int t = 0; t < p.r - 1; ++t) rule.advance(t, capsule.read(router.s(t)));
    rule.start_back(capsule.read(router.s(p.r - 1)), g);
  });
}

// From gs_t to gs_(t-1), or to the query's gradient.
template <typename K>
CAPSROUTE_DEVICE void step_back(Router<K>& router, int t) {
  router.map.for_segments([&](int) {
    auto it = router.iteration(t);
    it.uniform = false;  // there is a V
    typename K::Slice sums{};
    router.pipeline.sweep(
        false,
        [&] {
          const Votes<K> votes = router.reader().read();
          const auto routes = router.routes(votes, it);
          CAPSROUTE_UNROLL
          for (int n = 0; n < kRows; ++n) {
            sums.add(routes.gb[n] * votes.inverse_length[n], votes.u[n]);
          }
        },
        [&](bool first) { router.reduction.contribute(sums, first); });
  });
  router.reduction.reduce(router.map.job.plan.vector, Add{});
  for_capsules(router.map,
               [&](const Capsule<K>& capsule) { Rule<K>{router, capsule}.step_back(t); });
}

template <typename K>
CAPSROUTE_DEVICE void write_grad_bias(const Router<K>& router) {
  using Real = typename K::Real;
  const Problem& p = router.p;
  for_capsules(router.map, [&](const Capsule<K>& capsule) {
    capsule.template store<Real>(p.grad_bias, router.pipeline.sample(), [&](int index) {
      Quad<Real> sum{};
      CAPSROUTE_KEEP_LOOP
      for (int t = 0; t < p.r; ++t) sum = Add{}(sum, router.gs(t)[index]);
      return sum;
    });
  });
}

// The gradients of a step's votes and logits, from iteration `earliest` on.
template <typename K>
CAPSROUTE_DEVICE void write_step(Router<K>& router, const GradientWriter<K>& writer,
                                 typename K::Real* grad_logits, int earliest) {
  using Real = typename K::Real;
  const Problem& p = router.p;
  const Votes<K> votes = router.reader().read();
  typename K::Slice grad_u[kRows] = {};
  Real grad_b[kRows] = {}, along[kRows] = {};  // the latter is <k, w>
  // On a line k is 1 or -1. Its gradient is 0, where the terms would leave their roundings.
  const bool reaches_keys = !p.detach && (K::kFast || p.D > 1 || !router.reader().cosine());
  CAPSROUTE_KEEP_LOOP
  for (int t = earliest; t < p.r; ++t) {
    const auto it = router.iteration(t);
    const auto routes = router.routes(votes, it);
    if (!p.detach || t == p.r - 1) {
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) grad_u[n].add(routes.c[n], it.gs);
    }
    if (reaches_keys && router.has_V(t)) {
      // Only the leanest kernel has the registers to hold V through the softmax.
      const auto V = K::kNarrow && !K::kOptions ? it.V : router.map.slice_of(router.V(opaque(t)));
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        grad_u[n].add(routes.gb[n] * votes.inverse_length[n], V);
        along[n] = std::fma(routes.gb[n], routes.agreement[n], along[n]);
      }
    }
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) grad_b[n] += router.accumulates() || t == 0 ? routes.gb[n] : 0;
  }
  if (router.reader().cosine()) {
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const Real inverse = votes.inverse_length[n];
      grad_u[n].add(-along[n] * inverse, votes.u[n].times(inverse));
    }
  }
  // A masked vote keeps its zeros even where gs is not finite.
  CAPSROUTE_UNROLL
  for (int n = 0; n < kRows; ++n) {
    if (K::kOptions && !votes.open(n)) grad_u[n] = {};
  }
  writer.write(grad_u);
  if (K::given(p.grad_logits)) router.store_routes(grad_logits, grad_b);
}

template <typename K>
CAPSROUTE_DEVICE void backward(const Job& job) {
  const Problem& p = job.problem;
  ThreadMap<K> map(job);
  Router<K> router(map);
  const int earliest = earliest_iteration(p);

  while (router.next_sample()) {
    restore_state(router);
    for (int t = p.r - 1; t >= earliest; --t) {
      router.prepare(t);
      if (t > earliest || K::given(p.grad_query)) step_back(router, t);
    }
    if (p.grad_bias && map.rank == 0) write_grad_bias(router);
    const int first = p.detach && !K::given(p.grad_logits) ? p.r - 1 : 0;
    map.for_segments([&](int segment) {
      const GradientWriter<K> writer(map, router.pipeline, segment);
      auto* const grad_logits = router.template first_route<typename K::Real>(p.grad_logits);
      router.pipeline.sweep(
          true, [&] { write_step(router, writer, grad_logits, first); }, [](bool) {});
    });
  }
  router.finish();
}

}  // namespace capsroute::cuda
