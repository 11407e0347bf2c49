// The keys k of common/rule.h, which queries are compared with. They are never formed: under the
// cosine agreement, each product with a vote is scaled by that vote's inverse length.
#pragma once

#include "route_store.h"

namespace capsroute::CAPSROUTE_SET {

// A term of each vote's gradient that lies along the vote: (vote inverse) weight. The factors are
// routes, and stay apart because their product may be out of range.
template <typename Lanes>
struct OwnTerm {
  const typename Lanes::Tile& votes;
  const typename Lanes::V* inverses;
  typename Lanes::V* weights;
};

template <typename Lanes>
class Keys {
 public:
  using Real = typename Lanes::Real;
  using V = Vector<Real>;
  using Inputs = typename Lanes::Inputs;
  using Tile = typename Lanes::Tile;

  explicit Keys(const Sweep<Lanes>& sweep)
      : p_(sweep.p),
        size_(sweep.routes),
        cosine_(p_.agreement == Agreement::kCosine),
        differentiates_(cosine_ && p_.pass == Pass::kBackward && !p_.detach),
        inverses_(sweep, true, cosine_),
        agreements_(sweep, p_.over_inputs, differentiates_),
        along_(sweep, true, differentiates_),
        spare_(sweep, false, cosine_),
        measured_{cosine_, sweep.tiles} {
    if (cosine_) std::fill_n(measured_.data(), sweep.tiles, -1);
  }

  // b = <k, query>
  CAPSROUTE_INLINE void agree(const Inputs& inputs, const Tile& votes, const V* query,
                              V* __restrict b) const {
    votes.dot(query, b);
    if (cosine_) normalise(inputs, votes, b);
  }

  // Backward calls this after each `agree`, with the gradient of that b.
  CAPSROUTE_INLINE void take_gradient(const Inputs& inputs, const V* gb) const {
    if (differentiates_) add_along(inputs, gb);
  }

  // capsules += the sum over the inputs of gb k. It follows `agree`.
  CAPSROUTE_INLINE void add_weighted(const Inputs& inputs, const Tile& votes, const V* gb,
                                     V* capsules) const {
    votes.add_weighted(cosine_ ? over_lengths(inputs, gb, spare_[inputs]) : gb, capsules, p_.J);
  }

  // Whether a vote's gradient has a term along the vote itself, beside those of `terms` routes.
  bool has_own_term(int terms) const { return differentiates_ && terms > 1; }

  // (w - k <k, w>) / |u| as terms: divides each gb by |u|, and gives the term along the vote.
  // Every second of the `terms` sets of routes is a gb.
  __attribute__((noinline)) OwnTerm<Lanes> to_votes(const Inputs& inputs, const Tile& votes,
                                                    V* routes, int terms) const {
    V *inverses = inverses_[inputs], *along = along_[inputs];
    // On a line k is 1 or -1. Its gradient is 0, where the terms would leave their roundings.
    if (p_.D == 1) fill(inverses, size_, V{});
    for (int term = 1; term < terms; term += 2) {
      over_lengths(inputs, routes + term * size_, routes + term * size_);
    }
    for (int64_t j = 0; j < size_; ++j) along[j] *= -inverses[j];
    return {votes, inverses, along};
  }

 private:
  static constexpr int kWidth = kLanes<Real>;

  // The cosine's work is out of line, where it does not slow the other rules' sweeps.
  __attribute__((noinline)) V* over_lengths(const Inputs& inputs, const V* routes,
                                            V* result) const {
    const V* inverses = inverses_[inputs];
    for (int64_t j = 0; j < size_; ++j) result[j] = routes[j] * inverses[j];
    return result;
  }

  __attribute__((noinline)) void normalise(const Inputs& inputs, const Tile& votes, V* b) const {
    if (std::exchange(measured_.data()[inputs.tile], inputs.sample) != inputs.sample) {
      measure(inputs, votes);
    }
    over_lengths(inputs, b, b);
    if (differentiates_) std::copy_n(b, size_, agreements_[inputs]);
  }

  __attribute__((noinline)) void add_along(const Inputs& inputs, const V* gb) const {
    const V* agreements = agreements_[inputs];
    V* along = along_[inputs];
    for (int64_t j = 0; j < size_; ++j) along[j] += gb[j] * agreements[j];
  }

  // Finds a tile's inverse lengths, once for each sample.
  __attribute__((noinline)) void measure(const Inputs& inputs, Tile votes) const {
    if (differentiates_) fill(along_[inputs], size_, V{});
    // Outputs that share their votes share these too.
    if (votes.stride == 0 && Lanes::kDepth == 1) votes.J = 1;
    const int64_t distinct = Lanes::kDepth * votes.J;
    V *inverses = inverses_[inputs], *scales = spare_[inputs];
    Real *number = elements(inverses), *scale = elements(scales);
    const int64_t count = distinct * kWidth;
    const auto sum_squares = [&] {
      votes.sum_squares(scales, inverses);
      for (int n = 0; n < Lanes::kDepth; ++n) {
        V* squares = inverses + n * votes.J;
        for (int64_t j = 0; j < votes.J; ++j) squares[j] = inputs.only_present(n, squares[j], 1);
      }
    };
    fill(scales, distinct, splat(Real(1)));
    sum_squares();
    int extreme = 0;
    for (int64_t k = 0; k < count; ++k) extreme |= needs_scaling(number[k]);
    if (extreme) {
      for (int64_t k = 0; k < count; ++k) scale[k] = squaring_scale(number[k]);
      sum_squares();
      for (int64_t k = 0; k < count; ++k) {
        number[k] = Squash<Real>(number[k], scale[k]).inverse_length();
      }
    } else {
      for (int64_t k = 0; k < count; ++k) number[k] = 1 / std::sqrt(number[k]);
    }
    fill(inverses + distinct, size_ - distinct, inverses[0]);
  }

  const Problem& p_;
  const int64_t size_;  // vectors in a tile's routes
  const bool cosine_, differentiates_;
  // 1 / |u|; the latest <k, V_t>; and <k, w>, which is the sum over t of gb_t <k, V_t>.
  const RouteStore<Lanes> inverses_, agreements_, along_, spare_;
  const Buffer<int64_t> measured_;  // for each tile, the sample that its inverse lengths belong to
};

}  // namespace capsroute::CAPSROUTE_SET
