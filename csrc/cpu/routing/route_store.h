// Working memory for routes, which tile.h describes.
#pragma once

#include "sweep.h"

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

}  // namespace capsroute::CAPSROUTE_SET
