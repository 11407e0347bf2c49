// The layer for a weight that all inputs share, with no votes at all.
//
// With u_ij = W_j x_i, the agreement is <x_i, W_j^T V_j> and the sum is W_j times the sum of c_ij
// x_i. So the sweeps take x itself, as votes that all outputs share, and W meets J vectors between
// them.
#pragma once

#include "cpu/routing/inputs/votes.h"
#include "cpu/routing/samples/votes.h"
#include "multiply.h"

namespace capsroute::CAPSROUTE_SET {

// One thread's way between the input capsules' space and the outputs'. The rows of W are read as
// one sample of votes [D, J, E], so a tile's products serve.
template <typename Real>
class Projection : public StoredForm<Real> {
  using V = Vector<Real>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  static constexpr bool kProjects = true;
  using StoredForm<Real>::outputs;

  explicit Projection(const Factors& call)
      : StoredForm<Real>{call.routing},
        weight_(as_votes(call)),
        rows_(weight_, 1),
        tiles_(ceil_div(outputs.D, kWidth)),
        vectors_(ceil_div(call.E, kWidth)),
        lanes_{outputs.J},
        gradient_{call.grad_weight != nullptr, outputs.J, outputs.D, vectors_} {
    if (wants_gradient()) fill(gradient_.data(), outputs.J * outputs.D * vectors_, V{});
  }

  bool wants_gradient() const { return gradient_.data() != nullptr; }

  // to[j] = W_j from[j]
  V* to_outputs(const V* from, V* to) {
    each_tile([&](int64_t k, const InputTile<Real>& tile) {
      tile.dot(from, lanes_.data());
      for (int64_t j = 0; j < outputs.J; ++j)
        to[j * tiles_ + k] = first_lanes(lanes_.data()[j], tile.count);
    });
    return to;
  }

  // to[j] = W_j^T from[j]
  V* to_inputs(const V* from, V* to) {
    fill(to, outputs.J * vectors_, V{});
    each_tile([&](int64_t k, const InputTile<Real>& tile) {
      for (int64_t j = 0; j < outputs.J; ++j) lanes_.data()[j] = from[j * tiles_ + k];
      tile.add_weighted(lanes_.data(), to, outputs.J);
    });
    return to;
  }

  // Adds the outer products of `terms` sets of output capsules with as many of input capsules.
  __attribute__((noinline)) void add_gradient(const V* left, const V* right, int terms) {
    if (!wants_gradient()) return;
    constexpr int kRows = kWidth < 8 ? kWidth : 8;
    const int64_t J = outputs.J, D = outputs.D, tiles = tiles_, vectors = vectors_;
    for (int64_t j = 0; j < J; ++j) {
      for (int64_t first = 0; first < D; first += kRows) {
        V* const to = gradient_.data() + (j * D + first) * vectors;
        for (int64_t vector = 0; vector < vectors; ++vector) {
          V sums[kRows] = {};
          for (int64_t term = 0, set = j; term < terms; ++term, set += J) {
            const Real* const factors = elements(left + set * tiles) + first;
            CAPSROUTE_UNROLL
            for (int d = 0; d < kRows; ++d) sums[d] += right[set * vectors + vector] * factors[d];
          }
          CAPSROUTE_UNROLL
          for (int d = 0; d < kRows; ++d) {
            if (first + d < D) to[d * vectors + vector] += sums[d];
          }
        }
      }
    }
  }

  void take_gradient_of(const Projection& other) {
    const int64_t size = outputs.J * outputs.D * vectors_;
    for (int64_t k = 0; k < size; ++k) gradient_.data()[k] += other.gradient_.data()[k];
  }

  void write_gradient(Real* to) const {
    const int64_t E = weight_.D;
    convert_rows(to, E, elements(gradient_.data()), vectors_ * kWidth, outputs.J * outputs.D, E);
  }

 private:
  static Problem as_votes(const Factors& call) {
    const Problem& p = call.routing;
    Problem weight{Pass::kForward, p.dtype, 1, p.D, p.J, call.E};
    weight.votes = {const_cast<void*>(call.weight), {0, call.E, p.D * call.E}};
    return weight;
  }

  template <typename Visit>
  void each_tile(const Visit& visit) {
    for (int64_t k = 0; k < tiles_; ++k) {
      int64_t index[kWidth];
      for (int l = 0; l < kWidth; ++l) index[l] = k * kWidth + l;
      const int count = std::min<int64_t>(kWidth, outputs.D - k * kWidth);
      visit(k, rows_.read({0, index, count, k, 0}));
    }
  }

  const Problem weight_;
  StoredVotes<Real> rows_;
  const int64_t tiles_, vectors_;  // in an output capsule, and in an input capsule
  const Buffer<V> lanes_, gradient_;
};

// The same with a lane for each sample, where each number of W serves a whole group.
template <typename Real>
class GroupProjection : public SourcedForm<Real> {
  using V = Vector<Real>;

 public:
  static constexpr bool kProjects = true;

  // `x` is the Source of the input capsules, and `gradient` is where to add the weight's, or null.
  GroupProjection(const Factors& call, const Source<Real>& x, Real* gradient)
      : SourcedForm<Real>{call.routing, x},
        J_(call.routing.J),
        D_(call.routing.D),
        E_(call.E),
        weight_(static_cast<const Real*>(call.weight)),
        gradient_(gradient),
        scratch_{wants_gradient(), E_} {}

  bool wants_gradient() const { return gradient_ != nullptr; }

  V* to_outputs(const V* from, V* to) const {
    for (int64_t j = 0; j < J_; ++j)
      apply_matrix(D_, E_, weight_ + j * D_ * E_, from + j * E_, to + j * D_);
    return to;
  }

  V* to_inputs(const V* from, V* to) const {
    for (int64_t j = 0; j < J_; ++j)
      apply_transposed(D_, E_, weight_ + j * D_ * E_, from + j * D_, to + j * E_);
    return to;
  }

  void add_gradient(const V* left, const V* right, int terms) const {
    for (int64_t j = 0; wants_gradient() && j < J_; ++j) {
      for (int64_t term = 0, set = j; term < terms; ++term, set += J_) {
        add_outer_products(D_, E_, kLanes<Real>, left + set * D_, right + set * E_,
                           gradient_ + j * D_ * E_, true, scratch_.data());
      }
    }
  }

 private:
  const int64_t J_, D_, E_;
  const Real* const weight_;
  Real* const gradient_;
  const Buffer<V> scratch_;
};

}  // namespace capsroute::CAPSROUTE_SET
