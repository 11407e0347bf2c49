// Between the caller's strided arrays and the kernels' routes and capsules, which tile.h describes.
#pragma once

#include "cpu/simd/formats.h"

namespace capsroute::CAPSROUTE_SET {

// The inputs of one tile.
struct Inputs {
  int64_t sample;
  const int64_t* index;  // along I
  int count;             // at least 1
  int64_t tile;          // a number that no other tile of the sample has
  int thread;            // whose working memory to use
};

template <typename T>
CAPSROUTE_INLINE T* row_of(const Strided<3>& array, int64_t first, int64_t second) {
  return static_cast<T*>(array.data) + first * array.stride[0] + second * array.stride[1];
}

// A contiguous array [B, I, J].
inline Strided<3> per_route(const Problem& p, void* data) { return {data, {p.I * p.J, p.J, 1}}; }

// From an array [B, I, J] of T to routes. Lanes past the inputs become 0.
template <typename T, typename V>
void gather(const Strided<3>& array, const Inputs& inputs, int64_t J, V* routes) {
  constexpr int kWidth = kLanes<Element<V>>;
  if (inputs.count < kWidth) fill(routes, J, V{});
  for (int l = 0; l < inputs.count; ++l) {
    const T* row = row_of<T>(array, inputs.sample, inputs.index[l]);
    convert_strided(elements(routes) + l, kWidth, row, array.stride[2], J);
  }
}

// From routes to an array [B, I, J] of T.
template <typename T, typename V>
void scatter(const Strided<3>& array, const Inputs& inputs, int64_t J, const V* routes) {
  for (int l = 0; l < inputs.count; ++l) {
    T* row = row_of<T>(array, inputs.sample, inputs.index[l]);
    convert_strided(row, array.stride[2], elements(routes) + l, kLanes<Element<V>>, J);
  }
}

// From an array [J, D] to capsules. Null means zeros.
template <typename T, typename V>
void read_capsules(const Problem& p, const T* from, int64_t stride_j, int64_t stride_d, V* to) {
  const int64_t vectors = ceil_div(p.D, kLanes<Element<V>>), row = vectors * kLanes<Element<V>>;
  if (!from || row != p.D) fill(to, p.J * vectors, V{});
  if (!from) return;
  if (stride_d == 1) return convert_rows(elements(to), row, from, stride_j, p.J, p.D);
  for (int64_t j = 0; j < p.J; ++j) {
    convert_strided(elements(to) + j * row, 1, from + j * stride_j, stride_d, p.D);
  }
}

// From capsules to the `index`-th [J, D] of a contiguous array of T.
template <typename T, typename V>
void write_capsules(const Problem& p, void* array, int64_t index, const V* from) {
  const int64_t row = ceil_div(p.D, kLanes<Element<V>>) * kLanes<Element<V>>;
  convert_rows(static_cast<T*>(array) + index * p.J * p.D, p.D, elements(from), row, p.J, p.D);
}

}  // namespace capsroute::CAPSROUTE_SET
