// One iteration's couplings: the softmax, over either axis, of logits + <votes, query>. The query
// is the sum of the earlier iterations' outputs, and null in the first.
#pragma once

#include "sweep.h"
#include "votes.h"

namespace capsroute::CAPSROUTE_SET {

// Routes for the tiles of a sample: `depth` sets for each tile if they must outlast their sweep,
// and otherwise for each thread.
template <typename Real>
class RouteStore {
 public:
  RouteStore(const Sweep<Real>& sweep, bool lasting, int depth = 1)
      : lasting_(lasting),
        routes_{lasting ? sweep.tiles : sweep.threads.count, depth, sweep.p.J},
        size_(depth * sweep.p.J) {}

  Vector<Real>* operator[](const Inputs& inputs) const {
    return routes_.data() + (lasting_ ? inputs.tile : inputs.thread) * size_;
  }

 private:
  const bool lasting_;
  const Buffer<Vector<Real>> routes_;
  const int64_t size_;
};

template <typename Real>
class Couplings {
 public:
  using V = Vector<Real>;

  explicit Couplings(const Sweep<Real>& sweep)
      : sweep_(sweep),
        p_(sweep.p),
        floor_(p_.leaky ? 0 : std::numeric_limits<Real>::lowest()),
        initial_(sweep, true, p_.logits.data != nullptr),
        exponentials_(sweep, true, p_.over_inputs),
        columns_{p_.over_inputs, 2, p_.J} {}

  // Starts an iteration. A softmax over the inputs takes two sweeps of its own here.
  template <typename T>
  void start(StoredVotes<T>& votes, const V* query) {
    query_ = query;
    new_sample_ = std::exchange(sample_, sweep_.sample) != sweep_.sample;
    if (!p_.over_inputs) return;
    const int64_t J = p_.J;
    V *scales = columns_.data(), *largest = scales + J;
    sweep_.reduce_columns(largest, floor_, Max(), [&](const Inputs& inputs, V* partial) {
      V* b = exponentials_[inputs];
      if (query) votes.read(inputs).dot(query, b);
      add_initial(inputs, b);
      for (int64_t j = 0; j < J; ++j) {
        b[j] = first_lanes(b[j], inputs.count, -std::numeric_limits<Real>::infinity());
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
  void compute(const Inputs& inputs, const Tile<Real>& votes, V* __restrict c) const {
    const int64_t J = p_.J;
    if (p_.over_inputs) {
      const V *exponentials = exponentials_[inputs], *scales = columns_.data();
      for (int64_t j = 0; j < J; ++j) c[j] = exponentials[j] * scales[j];
      return;
    }
    if (!query_ && !p_.logits.data) {
      return fill(c, J, first_lanes(splat(1 / Real(J + p_.leaky)), inputs.count));
    }
    if (query_) votes.dot(query_, c);
    add_initial(inputs, c);
    V largest = splat(floor_), total{};
    for (int64_t j = 0; j < J; ++j) largest = Max()(c[j], largest);
    for (int64_t j = 0; j < J; ++j) total += c[j] = exp_nonpositive(c[j] - largest);
    const V scale = first_lanes(normaliser(total, largest), inputs.count);
    for (int64_t j = 0; j < J; ++j) c[j] *= scale;
  }

 private:
  // Completes the logits b, which hold the agreements if there is a query.
  CAPSROUTE_INLINE void add_initial(const Inputs& inputs, V* b) const {
    if (!p_.logits.data) {
      if (!query_) fill(b, p_.J, V{});
      return;
    }
    V* initial = initial_[inputs];
    if (new_sample_) gather<Real>(p_.logits, inputs, p_.J, initial);
    for (int64_t j = 0; j < p_.J; ++j) b[j] = initial[j] + (query_ ? b[j] : V{});
  }

  // A true division, so that a lone open route gets exactly 1 and its gradient cancels exactly.
  CAPSROUTE_INLINE V normaliser(V total, V largest) const {
    if (p_.leaky) total += exp_nonpositive(-largest);
    return total == 0 ? V{} : 1 / total;
  }

  const Sweep<Real>& sweep_;
  const Problem& p_;
  // The least that is subtracted before exp: the leak's logit, or enough to keep -inf from NaN.
  const Real floor_;
  const RouteStore<Real> initial_, exponentials_;
  const Buffer<V> columns_;
  const V* query_ = nullptr;
  int64_t sample_ = -1;
  bool new_sample_ = true;  // whether this iteration must gather the initial logits
};

}  // namespace capsroute::CAPSROUTE_SET
