// The sizes of a warp and of what a thread moves and holds, for host and device code.
#pragma once

#include "common/problem.h"

namespace capsroute::cuda {

constexpr int kWarp = 32;
constexpr int kChunk = 16;  // bytes in the widest copy, load or store
constexpr int kRows = 2;    // rows of votes that a thread takes at once, so their latencies overlap

// The most elements of a vote that one lane holds.
CAPSROUTE_INLINE constexpr int max_slice(int element_bytes) { return element_bytes == 8 ? 8 : 16; }

}  // namespace capsroute::cuda
