// Huge pages for large results, whose page faults would otherwise cost more than their arithmetic.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace capsroute {

// A hint about the whole huge pages within an array that is about to be written for the first
// time. A refusal is harmless.
inline void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

}  // namespace capsroute
