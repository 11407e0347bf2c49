// One iteration's couplings: the softmax, over either axis, of prior + <keys, query>, as
// common/rule.h has them. The first iteration's query may be null.
#pragma once

#include "keys.h"

namespace capsroute::CAPSROUTE_SET {

template <typename Real>
class Couplings {
 public:
  using V = Vector<Real>;

  Couplings(const Sweep<Real>& sweep, const Keys<Real>& keys)
      : sweep_(sweep),
        keys_(keys),
        p_(sweep.p),
        floor_(p_.leaky ? 0 : std::numeric_limits<Real>::lowest()),
        initial_(sweep, true, p_.logits.data != nullptr),
        exponentials_(sweep, true, p_.over_inputs),
        columns_{p_.over_inputs, 2, p_.J} {}

  // Starts iteration t. A softmax over the inputs takes two sweeps of its own here.
  template <typename T>
  void start(int t, StoredVotes<T>& votes, const V* query) {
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
      for (int64_t j = 0; j < J; ++j) {
        b[j] = first_lanes(b[j], inputs.count, kClosed);
        partial[j] = Max()(b[j], partial[j]);
      }
    });
    sweep_.reduce_columns(scales, 0, Plus(), [&](const Inputs& inputs, V* partial) {
      V* b = exponentials_[inputs];
      for (int64_t j = 0; j < J; ++j) partial[j] += b[j] = exp_nonpositive(b[j] - largest[j]);
    });
    for (int64_t j = 0; j < J; ++j) scales[j] = normaliser(scales[j], largest[j]);
  }

  // Whether `compute` will look at its tile.
  bool reads_votes() const { return query_ && !p_.over_inputs; }

  // The couplings of one tile, with 0 in the lanes past its inputs.
  CAPSROUTE_INLINE void compute(const Inputs& inputs, const Tile<Real>& votes,
                                V* __restrict c) const {
    const int64_t J = p_.J;
    if (p_.over_inputs) {
      const V *exponentials = exponentials_[inputs], *scales = columns_.data();
      for (int64_t j = 0; j < J; ++j) c[j] = exponentials[j] * scales[j];
      return;
    }
    if (!query_ && !p_.logits.data) {
      return fill(c, J, first_lanes(splat(1 / Real(J + p_.leaky)), inputs.count));
    }
    if (query_) keys_.agree(inputs, votes, query_, c);
    add_initial(inputs, c);
    V largest = splat(floor_), total{};
    for (int64_t j = 0; j < J; ++j) largest = Max()(c[j], largest);
    for (int64_t j = 0; j < J; ++j) total += c[j] = exp_nonpositive(c[j] - largest);
    const V scale = first_lanes(normaliser(total, largest), inputs.count);
    for (int64_t j = 0; j < J; ++j) c[j] *= scale;
  }

 private:
  static constexpr Real kClosed = -std::numeric_limits<Real>::infinity();

  // Completes the logits b, which hold the agreements if there is a query.
  CAPSROUTE_INLINE void add_initial(const Inputs& inputs, V* b) const {
    if (!p_.logits.data) {
      if (!query_) fill(b, p_.J, V{});
      return;
    }
    V* initial = initial_[inputs];
    if (new_sample_) gather<Real>(p_.logits, inputs, p_.J, initial);
    if (replaced_) {
      for (int64_t j = 0; j < p_.J; ++j) b[j] += initial[j] == kClosed ? initial[j] : V{};
      return;
    }
    for (int64_t j = 0; j < p_.J; ++j) b[j] = initial[j] + (query_ ? b[j] : V{});
  }

  // A true division, so that a lone open route gets exactly 1 and its gradient cancels exactly.
  CAPSROUTE_INLINE V normaliser(V total, V largest) const {
    if (p_.leaky) total += exp_nonpositive(-largest);
    return total == 0 ? V{} : 1 / total;
  }

  const Sweep<Real>& sweep_;
  const Keys<Real>& keys_;
  const Problem& p_;
  // The least that is subtracted before exp: the leak's logit, or enough to keep -inf from NaN.
  const Real floor_;
  const RouteStore<Real> initial_, exponentials_;
  const Buffer<V> columns_;
  const V* query_ = nullptr;
  int64_t sample_ = -1;
  bool replaced_ = false;   // whether the initial logits now say only which routes are closed
  bool new_sample_ = true;  // whether this iteration must gather the initial logits
};

}  // namespace capsroute::CAPSROUTE_SET
