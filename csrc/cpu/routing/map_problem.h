// A call of routing at each position of a map.
#pragma once

#include "cpu/runtime.h"

namespace capsroute {

struct MapProblem {
  static constexpr int kAxes = 4;  // of positions: the batch and three sides

  // T [*size, I or 1, J, D], with any strides.
  struct Array : Strided<3> {
    int64_t position_stride[kAxes];
  };

  // Its batch is all the positions. It has no array for each route, and none of those below.
  Problem routing;
  int64_t size[kAxes];
  Array votes, grad_outputs, grad_votes;
};

}  // namespace capsroute
