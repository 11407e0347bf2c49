// The forward pass, a sample at a time: one sweep and one step of the rule for each iteration.
#pragma once

#include "couplings.h"
#include "rule.h"

namespace capsroute::CAPSROUTE_SET {

// batch.h says what a Form is.
template <typename Form>
class Forward {
 public:
  Forward(const Problem& p, Threads threads, Form& form)
      : p_(p),
        form_(form),
        size_(p.J * Lanes::vectors(form.outputs)),
        sweep_(p, threads),
        votes_(form.votes(p, threads.count)),
        rule_(form.outputs),
        keys_(sweep_),
        couplings_(sweep_, keys_),
        routes_(sweep_, false),
        query_{size_},
        bias_{p.bias.data != nullptr, size_},
        projected_{Form::kProjects, size_ + p.J * sweep_.vectors} {
    const Array bias{{p.bias.data, {0, p.bias.stride[0], p.bias.stride[1]}}, kDtypeOf<Real>};
    if (bias.data) Lanes::read_capsules(form.outputs, bias, 0, bias_.data());
  }

  void solve(int64_t sample) {
    sweep_.sample = sample;
    votes_.start(sample);
    const Problem& outputs = form_.outputs;
    const Array couplings = per_route(p_, p_.couplings, p_.dtype);
    const V *query = rule_.start(sample, query_.data()), *bias = bias_.data();
    for (int t = 0; t < p_.r; ++t) {
      const bool last = t + 1 == p_.r;
      couplings_.start(t, votes_, for_sweep(query));
      const int64_t distinct = couplings_.distinct_sums(votes_.are_shared());
      V* s = sweep_.sum([&](const typename Lanes::Inputs& inputs, V* partial) {
        const auto tile = votes_.read(inputs);
        V* c = routes_[inputs];
        couplings_.compute(inputs, tile, c);
        tile.add_weighted(c, partial, distinct);
        if (last && couplings.data) Lanes::scatter(p_, couplings, inputs, c);
      });
      sweep_.repeat(s, distinct);
      if constexpr (Form::kProjects) s = form_.to_outputs(s, projected_.data());
      for (int64_t k = 0; bias && k < size_; ++k) s[k] += bias[k];
      if (p_.sums) Lanes::write_capsules(outputs, saved_sums<Real>(outputs, t), sample, s);
      rule_.apply(t, s, query, query_.data());
      query = query_.data();
    }
    Lanes::write_capsules(outputs, per_output(outputs, p_.outputs, p_.dtype), sample, query);
    if (Lanes::kSamples == 1 && couplings.data) {
      sweep_.each_masked([&](int64_t i) { clear_row(couplings, sample, i, p_.J); });
    }
  }

 private:
  using Lanes = typename Form::Lanes;
  using Real = typename Lanes::Real;
  using V = Vector<Real>;

  const V* for_sweep(const V* query) {
    if constexpr (Form::kProjects) {
      if (query) return form_.to_inputs(query, projected_.data() + size_);
    }
    return query;
  }

  const Problem& p_;
  Form& form_;
  const int64_t size_;  // vectors in the J output capsules
  Sweep<Lanes> sweep_;
  decltype(form_.votes(p_, 1)) votes_;
  const Rule<Lanes> rule_;
  const Keys<Lanes> keys_;
  Couplings<Lanes> couplings_;
  const RouteStore<Lanes> routes_;
  const Buffer<V> query_, bias_, projected_;
};

}  // namespace capsroute::CAPSROUTE_SET
