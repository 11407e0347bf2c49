// Working memory for routes, which inputs/lanes.h and samples/lanes.h describe.
#pragma once

#include "sweep.h"

namespace capsroute::CAPSROUTE_SET {

// Calls visit(n, j, at) for a tile's routes, where that of layer n and output j is the vector `at`.
template <typename Lanes, typename Visit>
CAPSROUTE_INLINE void each_route(int64_t J, const Visit& visit) {
  for (int64_t j = 0; j < J; ++j) {
    CAPSROUTE_UNROLL
    for (int n = 0; n < Lanes::kDepth; ++n) visit(n, j, n * J + j);
  }
}

// Routes for the tiles of a sample: `sets` sets for each tile if they must outlast their sweep,
// and otherwise for each thread.
template <typename Lanes>
class RouteStore {
 public:
  RouteStore(const Sweep<Lanes>& sweep, bool lasting, int sets = 1)
      : lasting_(lasting),
        routes_{lasting ? sweep.tiles : sweep.threads.count, sets, sweep.routes},
        size_(sets * sweep.routes) {}

  typename Lanes::V* operator[](const typename Lanes::Inputs& inputs) const {
    return routes_.data() + (lasting_ ? inputs.tile : inputs.thread) * size_;
  }

 private:
  const bool lasting_;
  const Buffer<typename Lanes::V> routes_;
  const int64_t size_;
};

}  // namespace capsroute::CAPSROUTE_SET
