// Fetches the next sample from main memory while the present one, in the cache, is worked on.
#pragma once

namespace capsroute::CAPSROUTE_SET {

// One product's share of the fetching. Fetches issued in a burst would only wait for one another,
// so it takes `pace` cache lines at each step. The address is an integer because it may pass the
// end of the array, where a fetch does nothing.
struct Fetches {
  static constexpr int kMaxPace = 8;
  uintptr_t address;
  int pace;

  CAPSROUTE_INLINE void step() {
    CAPSROUTE_UNROLL
    for (int line = 0; line < kMaxPace; ++line) {
      if (line == pace) break;
      __builtin_prefetch(reinterpret_cast<const void*>(address + line * kCacheLine));
    }
    address += pace * kCacheLine;
  }
};

class Lookahead {
 public:
  // Aims at `runs` stretches of memory, at the pace that covers them in as many steps as were
  // taken since the last aim: samples cost about the same, whatever the options.
  void aim(const void* start, int64_t runs, int64_t run_bytes, int64_t run_stride) {
    const int64_t lines = runs * ceil_div(run_bytes, kCacheLine);
    next_.address = reinterpret_cast<uintptr_t>(start);
    next_.pace = steps_ == 0 ? 0 : std::min<int64_t>(Fetches::kMaxPace, ceil_div(lines, steps_));
    run_end_ = next_.address + run_bytes;
    runs_ = runs, run_bytes_ = run_bytes, run_stride_ = run_stride, steps_ = 0;
  }

  CAPSROUTE_INLINE Fetches take(int64_t steps) {
    steps_ += steps;
    if (runs_ == 0) return {0, 0};
    const Fetches share = next_;
    next_.address += steps * next_.pace * kCacheLine;
    if (next_.address >= run_end_) {
      --runs_;
      run_end_ += run_stride_;
      next_.address = run_end_ - run_bytes_;
    }
    return share;
  }

 private:
  Fetches next_{0, 0};
  uintptr_t run_end_ = 0;
  int64_t runs_ = 0, run_bytes_ = 0, run_stride_ = 0, steps_ = 0;
};

}  // namespace capsroute::CAPSROUTE_SET
