// One iteration's couplings: the softmax, over either axis, of prior + <keys, query>, as
// common/rule.h has them. The first iteration's query may be null.
#pragma once

#include "keys.h"

namespace capsroute::CAPSROUTE_SET {

template <typename Lanes>
class Couplings {
 public:
  using Real = typename Lanes::Real;
  using V = Vector<Real>;
  using Inputs = typename Lanes::Inputs;

  Couplings(const Sweep<Lanes>& sweep, const Keys<Lanes>& keys)
      : sweep_(sweep),
        keys_(keys),
        p_(sweep.p),
        floor_(p_.leaky ? 0 : std::numeric_limits<Real>::lowest()),
        initial_(sweep, true, p_.logits.data != nullptr),
        exponentials_(sweep, true, p_.over_inputs),
        columns_{p_.over_inputs, 2, p_.J} {}

  // Starts iteration t. A softmax over the inputs takes two sweeps of its own here.
  template <typename Votes>
  void start(int t, Votes& votes, const V* query) {
    query_ = query;
    replaced_ = t > 0 && !p_.accumulate;
    new_sample_ = std::exchange(sample_, sweep_.sample) != sweep_.sample;
    if (!p_.over_inputs) return;
    const int64_t J = p_.J;
    V *scales = columns_.data(), *largest = scales + J;
    sweep_.reduce_columns(largest, floor_, Max(), [&](const Inputs& inputs, V* partial) {
      V* b = exponentials_[inputs];
      if (query) keys_.agree(inputs, votes.read(inputs), query, b);
      add_initial(inputs, b);
      each_route<Lanes>(J, [&](int n, int64_t j, int64_t at) {
        b[at] = inputs.only_present(n, b[at], kClosed);
        partial[j] = Max()(b[at], partial[j]);
      });
    });
    sweep_.reduce_columns(scales, 0, Plus(), [&](const Inputs& inputs, V* partial) {
      V* b = exponentials_[inputs];
      each_route<Lanes>(J, [&](int, int64_t j, int64_t at) {
        partial[j] += b[at] = exp_nonpositive(b[at] - largest[j]);
      });
    });
    for (int64_t j = 0; j < J; ++j) scales[j] = normaliser(scales[j], largest[j]);
  }

  // Whether `compute` will look at its tile.
  bool reads_votes() const { return query_ && !p_.over_inputs; }

  // The outputs whose weighted sums differ. With equal couplings on shared votes there is one.
  int64_t distinct_sums(bool votes_are_shared) const {
    return votes_are_shared && !query_ && !p_.logits.data ? 1 : p_.J;
  }

  // The couplings of one tile, with 0 where it has no input.
  CAPSROUTE_INLINE void compute(const Inputs& inputs, const typename Lanes::Tile& votes,
                                V* __restrict c) const {
    const int64_t J = p_.J;
    if (p_.over_inputs) {
      const V *exponentials = exponentials_[inputs], *scales = columns_.data();
      each_route<Lanes>(J,
                        [&](int, int64_t j, int64_t at) { c[at] = exponentials[at] * scales[j]; });
      return;
    }
    if (!query_ && !p_.logits.data) {
      const V equal = splat(1 / Real(J + p_.leaky));
      for (int n = 0; n < kDepth; ++n) fill(c + n * J, J, inputs.only_present(n, equal));
      return;
    }
    if (query_) keys_.agree(inputs, votes, query_, c);
    add_initial(inputs, c);
    V largest[kDepth], total[kDepth] = {}, scale[kDepth];
    CAPSROUTE_UNROLL
    for (int n = 0; n < kDepth; ++n) largest[n] = splat(floor_);
    each_route<Lanes>(J,
                      [&](int n, int64_t, int64_t at) { largest[n] = Max()(c[at], largest[n]); });
    each_route<Lanes>(J, [&](int n, int64_t, int64_t at) {
      total[n] += c[at] = exp_nonpositive(c[at] - largest[n]);
    });
    CAPSROUTE_UNROLL
    for (int n = 0; n < kDepth; ++n) {
      scale[n] = inputs.only_present(n, normaliser(total[n], largest[n]));
    }
    each_route<Lanes>(J, [&](int n, int64_t, int64_t at) { c[at] *= scale[n]; });
  }

 private:
  static constexpr int kDepth = Lanes::kDepth;
  static constexpr Real kClosed = -std::numeric_limits<Real>::infinity();

  // Completes the logits b, which hold the agreements if there is a query.
  CAPSROUTE_INLINE void add_initial(const Inputs& inputs, V* b) const {
    const int64_t size = sweep_.routes;
    if (!p_.logits.data) {
      if (!query_) fill(b, size, V{});
      return;
    }
    V* initial = initial_[inputs];
    if (new_sample_) Lanes::gather(p_, {p_.logits, kDtypeOf<Real>}, inputs, initial);
    if (replaced_) {
      for (int64_t k = 0; k < size; ++k) b[k] += initial[k] == kClosed ? initial[k] : V{};
      return;
    }
    for (int64_t k = 0; k < size; ++k) b[k] = initial[k] + (query_ ? b[k] : V{});
  }

  // A true division, so that a lone open route gets exactly 1 and its gradient cancels exactly.
  CAPSROUTE_INLINE V normaliser(V total, V largest) const {
    if (p_.leaky) total += exp_nonpositive(-largest);
    return total == 0 ? V{} : 1 / total;
  }

  const Sweep<Lanes>& sweep_;
  const Keys<Lanes>& keys_;
  const Problem& p_;
  // The least that is subtracted before exp: the leak's logit, or enough to keep -inf from NaN.
  const Real floor_;
  const RouteStore<Lanes> initial_, exponentials_;
  const Buffer<V> columns_;
  const V* query_ = nullptr;
  int64_t sample_ = -1;
  bool replaced_ = false;   // whether the initial logits now say only which routes are closed
  bool new_sample_ = true;  // whether this iteration must gather the initial logits
};

}  // namespace capsroute::CAPSROUTE_SET
