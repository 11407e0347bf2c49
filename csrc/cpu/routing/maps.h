// Routing at each position of a map, a slab of positions at a time.
//
// In a map that is channels first, a position's numbers are a whole plane apart, and often in one
// set of the cache. So a thread first copies a run of each plane to a slab that stays in L2. The
// slab has the layout of the tiles, so the sweeps read it in place, and leave the gradient there.
#pragma once

#include "planes.h"
#include "solve.h"

namespace capsroute::CAPSROUTE_SET {

template <typename T>
class MapRouter final : Source<RealOf<T>> {
  using Real = RealOf<T>;
  using V = Vector<Real>;
  using Inputs = AdjacentInputs<Real>;
  static constexpr int kWidth = kLanes<Real>, kLine = kCacheLine / sizeof(Real);

 public:
  // The positions in a slab: several cache lines of each plane, and more where a position is small.
  static int64_t width(const Problem& p) {
    constexpr int64_t kSlabBytes = 256 << 10;
    const int64_t lines = kSlabBytes / kCacheLine / (p.I * p.J * p.D);
    return std::min(p.B, kLine * std::clamp<int64_t>(lines, 4, 16));
  }

  explicit MapRouter(const MapProblem& call)
      : Source<Real>({call.routing.J, call.routing.J, 0, 0, true}),
        call_(call),
        p_(call.routing),
        size_(p_.J * p_.D),
        // A line more than they need spreads the groups, and the rows, over the cache.
        group_(ceil_div(p_.I, Inputs::kDepth) * Inputs::kDepth * size_ + kLine / kWidth),
        row_(width(p_) + kLine),
        votes_{ceil_div(width(p_), kWidth), group_},
        grad_outputs_{p_.pass == Pass::kBackward, size_, row_} {}

  void solve(Range positions, const Threads& threads) const {
    const int64_t first = positions.begin;
    const Planes<T> votes(call_, positions, elements(votes_.data()), kWidth, group_ * kWidth);
    Problem slab = p_;
    slab.B = positions.end - first;
    if (p_.sums) slab.sums = static_cast<Real*>(p_.sums) + first * p_.r * size_;
    clear_padding(slab.B);
    votes.read(call_.votes, p_.I);
    if (p_.pass == Pass::kForward) {
      slab.outputs = static_cast<T*>(p_.outputs) + first * size_;
      return route_source<Real>(*this, slab, threads);
    }
    Planes<T>(call_, positions, grad_outputs_.data(), row_, kWidth).read(call_.grad_outputs, 1);
    slab.dtype = kDtypeOf<Real>;
    slab.grad_outputs = {grad_outputs_.data(), {1, p_.D * row_, row_}};
    if (p_.grad_bias) slab.grad_bias = static_cast<Real*>(p_.grad_bias) + first * size_;
    route_source<Real>(*this, slab, threads);
    votes.write(call_.grad_votes, p_.I);
  }

 private:
  V* held(const Inputs& inputs) const override {
    return votes_.data() + inputs.sample / kWidth * group_ + inputs.first * size_;
  }

  // The inputs that fill the last tile, and the whole of a group that has empty lanes.
  void clear_padding(int64_t positions) const {
    for (int64_t first = 0; first < positions; first += kWidth) {
      const int64_t filled = first + kWidth <= positions ? p_.I * size_ : 0;
      fill(votes_.data() + first / kWidth * group_ + filled, group_ - filled, V{});
    }
  }

  const MapProblem& call_;
  const Problem& p_;
  const int64_t size_, group_;  // vectors in the votes of one input, and in those of a group
  const int64_t row_;           // numbers in a row of grad_outputs_
  const Buffer<V> votes_;
  const Buffer<Real> grad_outputs_;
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
