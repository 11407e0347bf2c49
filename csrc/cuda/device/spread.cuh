// A vector whose elements are spread over neighbouring lanes, as common/squash.h takes it.
#pragma once

#include "common/squash.h"
#include "numbers.cuh"

namespace capsroute::cuda {

// This lane holds first, first + step, ... below `end`. The whole warp must call `sum` and `any`.
struct Spread {
  int first, step, end, lanes_log2;

  template <typename Visit>
  CAPSROUTE_DEVICE void each(Visit visit) const {
    CAPSROUTE_UNROLL_BY_4
    for (int k = first; k < end; k += step) visit(k);
  }

  template <typename Term>
  CAPSROUTE_DEVICE auto sum(Term term) const {
    decltype(term(0)) total[1] = {};
    each([&](int k) { total[0] += term(k); });
    sum_over_lanes(total, 1 << lanes_log2);
    return total[0];
  }

  CAPSROUTE_DEVICE bool any(bool condition) const { return warp_any(condition); }
};

// One of `count` vectors of `length` elements, for each run of 2^lanes_log2 threads of a grid.
// Threads past the last vector repeat it with no elements, since shuffles need the whole warp.
struct OwnVector : Spread {
  int64_t index;
  bool leads;  // true in one thread for each vector

  CAPSROUTE_DEVICE OwnVector(int64_t thread, int64_t count, int length, int lanes_log2) {
    const int lanes = 1 << lanes_log2, lane = thread & (lanes - 1);
    const bool real = (thread >> lanes_log2) < count;
    static_cast<Spread&>(*this) = {lane, lanes, real ? length : 0, lanes_log2};
    index = real ? thread >> lanes_log2 : count - 1;
    leads = real && lane == 0;
  }

  // For adjacent elements: two for each lane, or more once the vector takes a whole warp.
  static int lanes_log2_for(int64_t length) { return std::min(5, ceil_log2(ceil_div(length, 2))); }
};

}  // namespace capsroute::cuda
