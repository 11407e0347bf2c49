// Integer arithmetic for sizes, which are never negative.
#pragma once

#include <cstdint>

namespace capsroute {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }

constexpr int floor_log2(int64_t x) { return x < 2 ? 0 : 1 + floor_log2(x / 2); }
constexpr int ceil_log2(int64_t x) { return floor_log2(2 * x - 1); }

}  // namespace capsroute
