// The forward pass, a sample at a time: one sweep and one step of the rule for each iteration.
#pragma once

#include "couplings.h"
#include "rule.h"
#include "space.h"
#include "votes.h"

namespace capsroute::CAPSROUTE_SET {

// Votes and results are stored as T.
template <typename T, typename Space = VoteSpace>
class Forward {
 public:
  Forward(const Problem& p, Threads threads, Space& space)
      : p_(p),
        space_(space),
        size_(p.J * ceil_div(space.outputs.D, kLanes<Real>)),
        sweep_(p, threads),
        votes_(p, threads.count),
        rule_(space.outputs),
        keys_(sweep_),
        couplings_(sweep_, keys_),
        routes_(sweep_, false),
        query_{size_},
        bias_{p.bias.data != nullptr, size_},
        projected_{Space::kProjects, size_ + p.J * sweep_.vectors} {
    if (const Real* bias = static_cast<const Real*>(p.bias.data)) {
      read_capsules(space.outputs, bias, p.bias.stride[0], p.bias.stride[1], bias_.data());
    }
  }

  void solve(int64_t sample) {
    sweep_.sample = sample;
    votes_.start(sample);
    const Strided<3> couplings = per_route(p_, p_.couplings);
    const V *query = rule_.start(sample, query_.data()), *bias = bias_.data();
    for (int t = 0; t < p_.r; ++t) {
      const bool last = t + 1 == p_.r;
      couplings_.start(t, votes_, for_sweep(query));
      V* s = sweep_.sum([&](const Inputs& inputs, V* partial) {
        const Tile<Real> tile = votes_.read(inputs);
        V* c = routes_[inputs];
        couplings_.compute(inputs, tile, c);
        tile.add_weighted(c, partial);
        if (last && couplings.data) scatter<T>(couplings, inputs, p_.J, c);
      });
      if constexpr (Space::kProjects) s = space_.to_outputs(s, projected_.data());
      for (int64_t k = 0; bias && k < size_; ++k) s[k] += bias[k];
      if (p_.sums) write_capsules<Real>(space_.outputs, p_.sums, sample * p_.r + t, s);
      rule_.apply(t, s, query, query_.data());
      query = query_.data();
    }
    write_capsules<T>(space_.outputs, p_.outputs, sample, query);
    if (couplings.data) {
      sweep_.each_masked(
          [&](int64_t i) { std::fill_n(row_of<T>(couplings, sample, i), p_.J, T{}); });
    }
  }

 private:
  using Real = RealOf<T>;
  using V = Vector<Real>;

  const V* for_sweep(const V* query) {
    if constexpr (Space::kProjects) {
      if (query) return space_.to_inputs(query, projected_.data() + size_);
    }
    return query;
  }

  const Problem& p_;
  Space& space_;
  const int64_t size_;  // vectors in the J output capsules
  Sweep<Real> sweep_;
  StoredVotes<T> votes_;
  const Rule<Real> rule_;
  const Keys<Real> keys_;
  Couplings<Real> couplings_;
  const RouteStore<Real> routes_;
  const Buffer<V> query_, bias_, projected_;
};

}  // namespace capsroute::CAPSROUTE_SET
