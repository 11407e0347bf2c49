// What the kernels of every instruction set share: threads, memory, and the standard headers.
// It is included before a target is switched on, so that none of this code, of which the linker
// keeps one copy, holds an instruction that the processor may lack.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "common/integers.h"
#include "common/layer.h"
#include "common/problem.h"
#include "common/rule.h"
#include "common/squash.h"
#include "common/squashing.h"
#include "pages.h"

#define CAPSROUTE_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define CAPSROUTE_BEGIN_TARGET(features) \
  CAPSROUTE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define CAPSROUTE_END_TARGET CAPSROUTE_PRAGMA(clang attribute pop)
#else
// GCC instantiates templates at the end of the file, and the target must still hold there.
#define CAPSROUTE_BEGIN_TARGET(features) CAPSROUTE_PRAGMA(GCC target(features))
#define CAPSROUTE_END_TARGET
#endif
#define CAPSROUTE_UNROLL CAPSROUTE_PRAGMA(GCC unroll 32)

namespace capsroute {

constexpr int kCacheLine = 64;

struct Range {
  int64_t begin, end;
};

// The `part`-th of `parts` runs of near equal length that make up 0 ... count - 1.
inline Range share_of(int64_t count, int part, int parts) {
  if (parts == 1) return {0, count};  // a small sample's sweep would notice the division
  const auto start = [&](int64_t k) { return count / parts * k + std::min(k, count % parts); };
  return {start(part), start(part + 1)};
}

// The host's threads. Tasks never wait for one another, so they may also run one by one.
struct Threads {
  using Task = void (*)(const void* context, int index);
  int count = 1;
  void (*launch)(int tasks, Task task, const void* context) = nullptr;

  // Calls task(0) ... task(tasks - 1), and returns when all have.
  template <typename F>
  void run(int tasks, const F& task) const {
    if (tasks == 1) return task(0);
    launch(tasks, [](const void* f, int index) { (*static_cast<const F*>(f))(index); }, &task);
  }
};

// Torch reports this as a RuntimeError too, and batch-size finders look for its allocator's words.
[[noreturn]] inline void throw_cpu_out_of_memory(const std::string& wanted) {
  throw std::runtime_error(
      "DefaultCPUAllocator: can't allocate memory: capsroute ran out of memory for " + wanted);
}

// Uninitialised memory on cache lines of its own. Its code is out of line, since a kernel has many.
class Memory {
 public:
  __attribute__((noinline)) Memory(size_t item_bytes, std::initializer_list<int64_t> extents) {
    double bytes = item_bytes;  // a double cannot wrap around, and is exact for any real memory
    for (const int64_t extent : extents) bytes *= extent;
    if (bytes == 0) return;
    if (bytes < 0x1p53) memory_.reset(new (std::nothrow) char[size_t(bytes) + 2 * kCacheLine]);
    if (!memory_)
      throw_cpu_out_of_memory(std::to_string(bytes / 0x1p30) + " GiB of working memory");
    start_ = memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine;
    ask_for_huge_pages(start_, bytes);
  }

  __attribute__((noinline)) ~Memory() {}

 protected:
  void* start_ = nullptr;

 private:
  std::unique_ptr<char[]> memory_;
};

// An array as long as the product of `extents`. It is null if that is 0.
template <typename T>
class Buffer : Memory {
 public:
  Buffer(std::initializer_list<int64_t> extents) : Memory(sizeof(T), extents) {}

  T* data() const { return static_cast<T*>(start_); }
};

}  // namespace capsroute
