// Where a kernel runs, and on how many threads. Routing has a plan and a launch of its own.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <type_traits>

#include "common/integers.h"
#include "sizes.h"

namespace capsroute::cuda {

struct Stream {
  void* handle;
  int sms;  // of its device
};

// What any block may have without asking the driver for more.
constexpr int kSharedBytes = 48 << 10;

struct Grid {
  int blocks, threads, shared_bytes;

  Grid(int64_t blocks, int threads, int shared_bytes = 0)
      : blocks(blocks), threads(threads), shared_bytes(shared_bytes) {
    if (blocks != this->blocks) throw std::runtime_error("capsroute: too many blocks for a launch");
  }

  static Grid covering(int64_t total_threads, int threads) {
    return {ceil_div(total_threads, threads), threads};
  }
};

// Calls `use` with `value` as a compile-time constant. It must be among kValues.
template <int... kValues, typename Use>
void with_constant(int value, Use use) {
  if (!((value == kValues && (use(std::integral_constant<int, kValues>()), true)) || ...)) {
    throw std::logic_error("capsroute: no kernel was compiled for this size");
  }
}

}  // namespace capsroute::cuda
