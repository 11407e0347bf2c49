// A thread's votes in one step, and their dot products with a vector of state.
#pragma once

#include "capsules.cuh"
#include "cuda/device/softmax.cuh"
#include "pipeline.cuh"

namespace capsroute::cuda {

// Data only: beside arrays, references would be resolved too late for the compiler to keep what
// they refer to in registers.
template <typename K>
struct Votes {
  using Real = typename K::Real;

  typename K::Slice u[kRows];  // zero where the input is masked
  // The given logit, or kClosed for a route that takes no part in the softmax. A plain kernel lets
  // the rows past the last take part, since they are zero and add nothing.
  Real prior[kRows];
  Real inverse_length[kRows];  // under the cosine agreement; otherwise 1

  CAPSROUTE_DEVICE bool open(int n) const {
    return (K::kNarrow && !K::kOptions) || prior[n] != kClosed<Real>;
  }
};

template <typename K>
class VoteReader {
  using Real = typename K::Real;
  using Slice = typename K::Slice;

 public:
  CAPSROUTE_DEVICE VoteReader(const ThreadMap<K>& map, const Pipeline<K>& pipeline)
      : map_(map), pipeline_(pipeline) {}

  CAPSROUTE_DEVICE Votes<K> read() const {
    const Job& job = map_.job;
    const Problem& p = job.problem;
    Votes<K> votes;
    bool live[kRows];
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      live[n] = K::kOptions ? map_.has_row(pipeline_.step(), n) : K::kNarrow || map_.active();
      votes.prior[n] = 0;
      votes.inverse_length[n] = 1;
    }
    if (K::given(p.mask.data)) {
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        live[n] = *pipeline_.template find<uint8_t>(job.sides.mask, Sides::by_route(p.mask), n);
      }
    }
    if (K::given(p.logits.data)) {
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        votes.prior[n] = *pipeline_.template find<Real>(job.sides.logits, p.logits, n);
      }
    }
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      if (!live[n]) votes.prior[n] = kClosed<Real>;
      votes.u[n] = pipeline_.read(n, !K::kOptions || live[n]);
    }
    if (cosine()) measure(votes);
    return votes;
  }

  CAPSROUTE_DEVICE bool cosine() const {
    return K::kOptions && map_.job.problem.agreement == Agreement::kCosine;
  }

  // This lane's share of the dot product of vote n with a vector, whose slice is `own`.
  CAPSROUTE_DEVICE Real dot(const Votes<K>& votes, int n, const Slice& own,
                            const Quad<Real>* vector) const {
    if (!is_long()) return votes.u[n].dot(own);
    if (!votes.open(n)) return 0;
    return long_sum(n, [&](Real x, int index, int e) { return Pair{x, vector[index].x[e]}; });
  }

  // Adds up such shares over each vote's lanes.
  template <int kCount>
  CAPSROUTE_DEVICE void add_lanes(Real (&shares)[kCount]) const {
    sum_over_lanes<K::kOptions ? 0 : 3>(shares, is_long() ? kWarp : map_.job.plan.lanes);
  }

 private:
  struct Pair {
    Real x, y;
  };

  // Whether a vote spans several warps. Each of them then reads it whole from device memory.
  CAPSROUTE_DEVICE bool is_long() const { return !K::kFast && map_.job.plan.lanes > kWarp; }

  // A lane's share of the sum of the products of factors(element, its quad's index, its place).
  template <typename Factors>
  CAPSROUTE_DEVICE Real long_sum(int n, Factors factors) const {
    const Problem& p = map_.job.problem;
    const Plan& plan = map_.job.plan;
    const int64_t input = map_.first_row() + map_.row(pipeline_.step(), n);
    const int64_t vote = offset(p.votes, pipeline_.sample(), input, map_.capsule());
    Real sum = 0;
    CAPSROUTE_KEEP_LOOP
    for (int k = lane_index(); k < plan.quads << plan.lanes_log2; k += kWarp) {
      const QuadPlace place(plan, map_.capsule(), k);
      const Quad<Real> quad =
          load_quad<typename K::T>(p.votes.data, vote + place.d, 1, int(p.D) - place.d);
      CAPSROUTE_UNROLL
      for (int e = 0; e < 4; ++e) {
        const Pair pair = factors(quad.x[e], place.index, e);
        sum = std::fma(pair.x, pair.y, sum);
      }
    }
    return sum;
  }

  // This lane's shares of the sums of the squares of scale * u. The votes are read again, a quad
  // at a time, which keeps the code short.
  CAPSROUTE_DEVICE void add_squares(const Votes<K>& votes, const Real (&scale)[kRows],
                                    Real (&squares)[kRows]) const {
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const auto scaled = [&](Real x, int, int) { return Pair{scale[n] * x, scale[n] * x}; };
      squares[n] = is_long() && votes.open(n) ? long_sum(n, scaled) : 0;
    }
    CAPSROUTE_KEEP_LOOP
    for (int q = 0; !is_long() && q < map_.quads(); ++q) {
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) {
        const Quad<Real> quad = pipeline_.layout().read_own_quad(pipeline_.stage(), n, q);
        CAPSROUTE_UNROLL
        for (const Real x : quad.x) squares[n] = std::fma(scale[n] * x, scale[n] * x, squares[n]);
      }
    }
  }

  // Sets the inverse lengths, as Squash::inverse_length would. A second round scales the votes
  // whose squares are out of range.
  CAPSROUTE_DEVICE void measure(Votes<K>& votes) const {
    Real scale[kRows], squares[kRows];
    CAPSROUTE_UNROLL
    for (Real& one : scale) one = 1;
    CAPSROUTE_KEEP_LOOP
    for (bool scaled = false;; scaled = true) {
      add_squares(votes, scale, squares);
      add_lanes(squares);
      bool extreme = false;
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) extreme |= votes.open(n) & needs_scaling(squares[n]);
      if (scaled || !warp_any(extreme)) break;
      CAPSROUTE_UNROLL
      for (int n = 0; n < kRows; ++n) scale[n] = squaring_scale(squares[n]);
    }
    CAPSROUTE_UNROLL
    for (int n = 0; n < kRows; ++n) {
      const Real inverse = scale[n] * fast_inverse_root(squares[n]);
      votes.inverse_length[n] = inverse <= 1 / kSmallestNormal<Real> ? inverse : 0;
    }
  }

  const ThreadMap<K>& map_;
  const Pipeline<K>& pipeline_;
};

}  // namespace capsroute::cuda
