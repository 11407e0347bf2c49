// Votes and their gradient with a lane for each sample, a tile at a time. Where the votes come
// from, and where their gradient goes, is up to a Source.
#pragma once

#include "cpu/routing/keys.h"
#include "lanes.h"

namespace capsroute::CAPSROUTE_SET {

// The threads that share a group of samples call one Source at once, each with its own `scratch`.
template <typename Real>
class Source {
 public:
  using V = Vector<Real>;
  using Inputs = AdjacentInputs<Real>;

  struct Traits {
    int64_t rows, grad_rows;  // J, or 1 where the outputs share a vote, or its gradient
    int64_t scratch;          // in vectors
    int64_t kept_bytes;       // this much of a group's votes is made once for all its sweeps
    bool wants_gradient;
  };

  const Traits traits;

  // A source may hold each tile's votes, with 0 wherever an input is absent. Their gradient then
  // takes their place. Any other source has the two calls below.
  virtual V* held(const Inputs&) const { return nullptr; }

  // Writes the votes [inputs.count, rows, D]. Those of masked inputs may be anything.
  virtual void make(const Inputs&, V* /* votes */, V* /* scratch */) const {}

  // Takes their gradient [inputs.count, grad_rows, D], which is 0 for masked inputs.
  virtual void take(const Inputs&, const V* /* gradient */, V* /* scratch */) const {}

 protected:
  explicit Source(const Traits& traits) : traits(traits) {}
  ~Source() = default;
};

template <typename Real>
class SourcedVotes {
 public:
  using V = Vector<Real>;

  SourcedVotes(const Problem& p, int threads, const Source<Real>& source)
      : p_(p),
        source_(source),
        size_(source.traits.rows * p.D),
        kept_(std::min(ceil_div(p.I, kDepth),
                       source.traits.kept_bytes / kDepth / size_ / int64_t(sizeof(V)))),
        votes_{kept_ + (kept_ * kDepth < p.I ? threads : 0), kDepth, size_},
        scratch_{threads, source.traits.scratch},
        made_for_{kept_} {
    std::fill_n(made_for_.data(), kept_, -1);
  }

  bool are_shared() const { return source_.traits.rows == 1; }

  void start(int64_t /* sample */) const {}

  SampleTile<Real> read(const AdjacentInputs<Real>& inputs) const {
    const V* const held = source_.held(inputs);
    return {held ? held : made(inputs), size_, are_shared() ? 0 : p_.D, p_.J, p_.D};
  }

 private:
  static constexpr int kDepth = SampleTile<Real>::kDepth;

  const V* made(const AdjacentInputs<Real>& inputs) const {
    const bool kept = inputs.tile < kept_;
    V* votes = votes_.data() + (kept ? inputs.tile : kept_ + inputs.thread) * kDepth * size_;
    if (!kept || std::exchange(made_for_.data()[inputs.tile], inputs.sample) != inputs.sample) {
      source_.make(inputs, votes, scratch_.data() + inputs.thread * source_.traits.scratch);
      inputs.clear_absent(votes, size_);
    }
    return votes;
  }

  const Problem& p_;
  const Source<Real>& source_;
  const int64_t size_;  // the vectors of one input
  const int64_t kept_;  // the tiles that are made once. The rest are made again in each sweep
  const Buffer<V> votes_, scratch_;
  const Buffer<int64_t> made_for_;  // for each tile that is kept, the group that it belongs to
};

template <typename Real>
class SourcedGradient {
 public:
  using V = Vector<Real>;

  SourcedGradient(const Problem& p, int threads, const Source<Real>& source)
      : p_(p),
        source_(source),
        gradient_{threads, kDepth, p.J, p.D},
        scratch_{threads, source.traits.scratch} {}

  bool is_wanted() const { return source_.traits.wants_gradient; }

  // The gradient of vote (n, j) is the sum over k < terms of routes[k][n][j] capsules[k][j], and
  // its own term if it has one.
  __attribute__((noinline)) void assign(const AdjacentInputs<Real>& inputs, const V* routes,
                                        const V* capsules, int terms,
                                        const OwnTerm<SampleLanes<Real>>* own = nullptr) const {
    const int64_t size = p_.J * p_.D;
    V* const held = source_.held(inputs);
    V* const gradient = held ? held : gradient_.data() + inputs.thread * kDepth * size;
    if (own) own->votes.rescale(own->inverses, own->weights, gradient);
    if (own && source_.traits.grad_rows < p_.J) sum_over_outputs(gradient);
    // The next tile's routes follow these. Earlier sweeps wrote them, so they may have left L2.
    const int64_t ahead = (terms + terms % 2) * kDepth * p_.J * sizeof(V);
    for (int k = 0; k < terms; k += kTerms) {
      add_terms(std::min(kTerms, terms - k), routes + k * kDepth * p_.J, capsules + k * size,
                own || k > 0, ahead, gradient);
    }
    inputs.clear_absent(gradient, source_.traits.grad_rows * p_.D);
    source_.take(inputs, gradient, scratch_.data() + inputs.thread * source_.traits.scratch);
  }

 private:
  static constexpr int kDepth = SampleTile<Real>::kDepth;
  // The routes of kTerms terms and kTogether inputs stay in registers. Three iterations have five.
  static constexpr int kTerms = 5, kTogether = CAPSROUTE_VECTOR_BYTES == 64 ? kDepth : 2;

  template <int kCount = kTerms>
  void add_terms(int count, const V* routes, const V* capsules, bool adds, int64_t ahead,
                 V* __restrict gradient) const {
    if constexpr (kCount > 1) {
      if (count < kCount)
        return add_terms<kCount - 1>(count, routes, capsules, adds, ahead, gradient);
    }
    const int64_t J = p_.J, D = p_.D, size = J * D;
    // Where the outputs share a gradient, they are only more terms of its sum.
    const int64_t rows = source_.traits.grad_rows;
    for (int64_t j = 0; j < J; ++j, adds |= rows == 1) {
      for (int first = 0; first < kDepth; first += kTogether) {
        V weight[kCount][kTogether];
        CAPSROUTE_UNROLL
        for (int k = 0; k < kCount; ++k) {
          CAPSROUTE_UNROLL
          for (int n = 0; n < kTogether; ++n) {
            const V* route = routes + (k * kDepth + first + n) * J + j;
            weight[k][n] = *route, fetch<2>(route, ahead);
          }
        }
        V* const to = gradient + (first * rows + (rows == 1 ? 0 : j)) * D;
        const V* const factors = capsules + j * D;
        for (int64_t d = 0; d < D; ++d) {
          V sum[kTogether];
          CAPSROUTE_UNROLL
          for (int n = 0; n < kTogether; ++n) sum[n] = adds ? to[n * rows * D + d] : V{};
          CAPSROUTE_UNROLL
          for (int k = 0; k < kCount; ++k) {
            CAPSROUTE_UNROLL
            for (int n = 0; n < kTogether; ++n) sum[n] += weight[k][n] * factors[k * size + d];
          }
          CAPSROUTE_UNROLL
          for (int n = 0; n < kTogether; ++n) to[n * rows * D + d] = sum[n];
        }
      }
    }
  }

  // From [kDepth, J, D] to [kDepth, D], in place.
  void sum_over_outputs(V* gradient) const {
    const int64_t J = p_.J, D = p_.D;
    for (int n = 0; n < kDepth; ++n) {
      for (int64_t d = 0; d < D; ++d) {
        V sum{};
        for (int64_t j = 0; j < J; ++j) sum += gradient[(n * J + j) * D + d];
        gradient[n * D + d] = sum;
      }
    }
  }

  const Problem& p_;
  const Source<Real>& source_;
  const Buffer<V> gradient_, scratch_;
};

// What Forward and Backward take, to route a Source's votes.
template <typename Real>
struct SourcedForm {
  using Lanes = SampleLanes<Real>;
  static constexpr bool kProjects = false;
  const Problem& outputs;
  const Source<Real>& source;

  SourcedVotes<Real> votes(const Problem& p, int threads) const { return {p, threads, source}; }

  SourcedGradient<Real> gradient(const Problem& p, int threads) const {
    return {p, threads, source};
  }
};

}  // namespace capsroute::CAPSROUTE_SET
