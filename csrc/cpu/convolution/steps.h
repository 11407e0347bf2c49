// The steps of the convolutions in capsroute/layers/convolution/, as plain structs.
// No result depends on the number of threads.
#pragma once

#include "cpu/runtime.h"

namespace capsroute {

// Every row that the kernels read or write as vectors is a multiple of this many floats.
constexpr int kRowMultiple = 16;
// The longest side of a map, which bounds the transforms' buffers on the stack.
constexpr int kLongestSide = 16;

template <int kRank>
struct Array {
  float* data;
  int64_t size[kRank], stride[kRank];
};

// out [G, M, N] becomes, or gains, a [G, M, K] times b [G, K, N]. Only a may have any strides.
struct Product {
  Array<3> a, b, out;
  bool accumulate;
};

// A linear map in two stages from maps [M, N, h, w], of any strides, to spectra [F, M, N]:
//   spectra[f] = Σ across[f, (p, x)] · down[2 (f / per_pair) + p, y] · maps[y, x],  p = 0 or 1.
// `back` applies its transpose instead, and so writes the maps.
struct Transform {
  Array<4> maps;
  Array<3> spectra;
  Array<2> down, across;
  int64_t per_pair;  // spectra that come from each pair of rows of `down`
  bool back;
};

}  // namespace capsroute
