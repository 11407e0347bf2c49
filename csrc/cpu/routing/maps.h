// Routing at each position of a map, a slab of positions at a time.
//
// In a map that is channels first, a position's numbers are a whole plane apart, and often in one
// set of the cache. So a thread first copies a run of each plane to a slab that stays in L2.
#pragma once

#include "solve.h"

namespace capsroute::CAPSROUTE_SET {

template <typename T>
class MapRouter {
  using Real = RealOf<T>;

 public:
  // The positions in a slab: several cache lines of each plane, and more where a position is small.
  static int64_t width(const Problem& p) {
    constexpr int64_t kSlabBytes = 256 << 10, kLine = kCacheLine / sizeof(Real);
    const int64_t lines = kSlabBytes / kCacheLine / (p.I * p.J * p.D);
    return std::min(p.B, kLine * std::clamp<int64_t>(lines, 4, 16));
  }

  explicit MapRouter(const MapProblem& call)
      : call_(call),
        p_(call.routing),
        // An odd number of lines spreads the rows over the cache.
        pitch_(width(p_) < p_.B ? width(p_) | kCacheLine / sizeof(Real) : p_.B),
        votes_{p_.I, p_.J, p_.D, pitch_},
        capsules_{p_.J, p_.D, pitch_} {}

  void solve(Range positions, const Threads& threads) const {
    const int64_t size = p_.J * p_.D, first = positions.begin;
    Problem slab = p_;
    slab.dtype = kDtypeOf<Real>;
    slab.B = positions.end - first;
    slab.votes = {votes_.data(), {1, size * pitch_, p_.D * pitch_}};
    slab.vote_step = pitch_;
    if (p_.sums) slab.sums = static_cast<Real*>(p_.sums) + first * p_.r * size;
    read(call_.votes, p_.I, positions, votes_.data());
    if (p_.pass == Pass::kForward) {
      slab.outputs = capsules_.data();
      route_samples_in_lanes(slab, threads);
      T* const outputs = static_cast<T*>(p_.outputs) + first * size;
      return convert_rows(outputs, size, capsules_.data(), size, slab.B, size);
    }
    read(call_.grad_outputs, 1, positions, capsules_.data());
    slab.grad_outputs = {capsules_.data(), {1, p_.D * pitch_, pitch_}};
    if (p_.grad_bias) slab.grad_bias = static_cast<Real*>(p_.grad_bias) + first * size;
    // Backward is done with a vote when it writes that vote's gradient.
    slab.grad_votes = slab.votes;
    slab.grad_vote_step = pitch_;
    route_samples_in_lanes(slab, threads);
    each_matrix(call_.grad_votes, p_.I, positions, [&](Matrix<T> map, int64_t at, int64_t count) {
      convert_matrix(map, Matrix<const Real>{votes_.data() + at, pitch_}, p_.D, count);
    });
  }

 private:
  void read(const MapProblem::Array& array, int64_t inputs, Range positions, Real* slab) const {
    each_matrix(array, inputs, positions, [&](Matrix<T> map, int64_t at, int64_t count) {
      convert_matrix(Matrix<Real>{slab + at, pitch_}, map, p_.D, count);
    });
  }

  // Calls visit(matrix [D, count], its place in a slab, count) for each vote, and each run of
  // positions that are evenly spaced.
  template <typename Visit>
  void each_matrix(const MapProblem::Array& array, int64_t inputs, Range positions,
                   const Visit& visit) const {
    int64_t line = 1, step = 1;
    for (int axis = MapProblem::kAxes - 1; axis >= 0; --axis) {
      if (call_.size[axis] == 1) continue;
      if (line == 1) step = array.position_stride[axis];
      if (array.position_stride[axis] != line * step) break;
      line *= call_.size[axis];
    }
    for (int64_t position = positions.begin; position < positions.end;) {
      const int64_t count = std::min(positions.end - position, line - position % line);
      T* start = static_cast<T*>(array.data);
      for (int64_t axis = MapProblem::kAxes - 1, left = position; axis >= 0; --axis) {
        start += left % call_.size[axis] * array.position_stride[axis];
        left /= call_.size[axis];
      }
      for (int64_t i = 0, at = position - positions.begin; i < inputs; ++i) {
        for (int64_t j = 0; j < p_.J; ++j, at += p_.D * pitch_) {
          T* const vote = start + i * array.stride[0] + j * array.stride[1];
          // The runs are too short for the processor to fetch the next vote's by itself.
          for (int64_t d = 0; step == 1 && d < p_.D; ++d) {
            const int64_t next = (array.stride[1] + d * array.stride[2]) * int64_t(sizeof(T));
            for (int64_t k = 0; k < count * int64_t(sizeof(T)); k += kCacheLine)
              fetch<2>(vote, next + k);
          }
          visit(Matrix<T>{vote, array.stride[2], step}, at, count);
        }
      }
      position += count;
    }
  }

  const MapProblem& call_;
  const Problem& p_;
  const int64_t pitch_;
  const Buffer<Real> votes_, capsules_;
};

inline void route_map(const MapProblem& call, const Threads& threads) {
  const Problem& p = call.routing;
  with_type(p.dtype, [&](auto type) {
    using Router = MapRouter<decltype(type)>;
    const int64_t width = Router::width(p), slabs = ceil_div(p.B, width);
    const int parts = std::min<int64_t>(threads.count, slabs);
    threads.run(parts, [&](int part) {
      const Router router(call);
      const Range range = share_of(slabs, part, parts);
      for (int64_t k = range.begin; k < range.end; ++k) {
        router.solve({k * width, std::min((k + 1) * width, p.B)}, parts == 1 ? threads : Threads{});
      }
    });
  });
}

}  // namespace capsroute::CAPSROUTE_SET
