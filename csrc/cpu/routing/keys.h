// The keys k of common/rule.h, which queries are compared with. They are never formed: under the
// cosine agreement, each product with a vote is scaled by that vote's inverse length.
#pragma once

#include "route_store.h"
#include "votes.h"

namespace capsroute::CAPSROUTE_SET {

template <typename Real>
class Keys {
 public:
  using V = Vector<Real>;

  explicit Keys(const Sweep<Real>& sweep)
      : p_(sweep.p),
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
  CAPSROUTE_INLINE void agree(const Inputs& inputs, const Tile<Real>& votes, const V* query,
                              V* __restrict b) const {
    votes.dot(query, b);
    if (cosine_) normalise(inputs, votes, b);
  }

  // Backward calls this after each `agree`, with the gradient of that b.
  CAPSROUTE_INLINE void take_gradient(const Inputs& inputs, const V* gb) const {
    if (differentiates_) add_along(inputs, gb);
  }

  // capsules += the sum over the inputs of gb k. It follows `agree`.
  CAPSROUTE_INLINE void add_weighted(const Inputs& inputs, const Tile<Real>& votes, const V* gb,
                                     V* capsules) const {
    votes.add_weighted(cosine_ ? over_lengths(inputs, gb, spare_[inputs]) : gb, capsules);
  }

  // Whether a vote's gradient has a term along the vote itself, beside those of `terms` routes.
  bool has_own_term(int terms) const { return differentiates_ && terms > 1; }

  // (w - k <k, w>) / |u| as terms: divides each gb by |u|, and gives the term along the vote.
  // Every second of the `terms` sets of routes is a gb.
  __attribute__((noinline)) OwnTerm<Real> to_votes(const Inputs& inputs, const Tile<Real>& votes,
                                                   V* routes, int terms) const {
    V *inverses = inverses_[inputs], *along = along_[inputs];
    // On a line k is 1 or -1. Its gradient is 0, where the terms would leave their roundings.
    if (p_.D == 1) fill(inverses, p_.J, V{});
    for (int term = 1; term < terms; term += 2) {
      over_lengths(inputs, routes + term * p_.J, routes + term * p_.J);
    }
    for (int64_t j = 0; j < p_.J; ++j) along[j] *= -inverses[j];
    return {votes, inverses, along};
  }

 private:
  static constexpr int kWidth = kLanes<Real>;

  // The cosine's work is out of line, where it does not slow the other rules' sweeps.
  __attribute__((noinline)) V* over_lengths(const Inputs& inputs, const V* routes,
                                            V* result) const {
    const V* inverses = inverses_[inputs];
    for (int64_t j = 0; j < p_.J; ++j) result[j] = routes[j] * inverses[j];
    return result;
  }

  __attribute__((noinline)) void normalise(const Inputs& inputs, const Tile<Real>& votes,
                                           V* b) const {
    if (std::exchange(measured_.data()[inputs.tile], inputs.sample) != inputs.sample) {
      measure(inputs, votes);
    }
    over_lengths(inputs, b, b);
    if (differentiates_) std::copy_n(b, p_.J, agreements_[inputs]);
  }

  __attribute__((noinline)) void add_along(const Inputs& inputs, const V* gb) const {
    const V* agreements = agreements_[inputs];
    V* along = along_[inputs];
    for (int64_t j = 0; j < p_.J; ++j) along[j] += gb[j] * agreements[j];
  }

  // Finds a tile's inverse lengths, once for each sample.
  __attribute__((noinline)) void measure(const Inputs& inputs, Tile<Real> votes) const {
    if (differentiates_) fill(along_[inputs], p_.J, V{});
    if (votes.stride == 0) votes.J = 1;
    V *inverses = inverses_[inputs], *scales = spare_[inputs];
    Real *number = elements(inverses), *scale = elements(scales);
    const int64_t count = votes.J * kWidth;
    const auto sum_squares = [&] {
      votes.sum_squares(scales, inverses);
      for (int64_t j = 0; j < votes.J; ++j) inverses[j] = first_lanes(inverses[j], votes.count, 1);
    };
    fill(scales, votes.J, splat(Real(1)));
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
    fill(inverses + votes.J, p_.J - votes.J, inverses[0]);
  }

  const Problem& p_;
  const bool cosine_, differentiates_;
  // 1 / |u|; the latest <k, V_t>; and <k, w>, which is the sum over t of gb_t <k, V_t>.
  const RouteStore<Real> inverses_, agreements_, along_, spare_;
  const Buffer<int64_t> measured_;  // for each tile, the sample that its inverse lengths belong to
};

}  // namespace capsroute::CAPSROUTE_SET
