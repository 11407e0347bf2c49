// The rule of common/rule.h on one capsule of a block's state.
#pragma once

#include "capsules.cuh"
#include "common/rule.h"
#include "reduction.cuh"

namespace capsroute::cuda {

// From iteration t's sums and query to the next query, or after the `last` one to the result.
// query(t) is where V_t is kept, which may be the same place for every t.
template <typename K, typename Real, typename Query>
CAPSROUTE_DEVICE void apply_rule(const Capsule<K>& capsule, int t, bool last, const Quad<Real>* s,
                                 Query query) {
  capsule.add_output(s, t > 0 && !last ? query(t) : nullptr, query(t + 1));
}

// From G_t to G_(t-1), in place, once the reduction holds the gradient of iteration t's query.
template <typename K, typename Real>
CAPSROUTE_DEVICE void take_query_gradient(const Capsule<K>& capsule, const Reduction<K>& reduction,
                                          int t, Quad<Real>* G) {
  capsule.for_quads([&](int index, int, int) {
    const Quad<Real> sum = reduction.total(index, Add{});
    G[index] = t == capsule.job.problem.r - 1 ? sum : Add{}(G[index], sum);
  });
}

}  // namespace capsroute::cuda
