// The convolutions' steps as operators. capsroute/layers/convolution/kernels.py has the schemas.
#pragma once

#include "device.h"

namespace capsroute::cpu {

template <int kRank>
Array<kRank> array(const Tensor& x) {
  STD_TORCH_CHECK(x.is_cpu() && x.scalar_type() == ScalarType::Float, "expected CPU float32");
  STD_TORCH_CHECK(x.dim() == kRank && x.numel() > 0, "expected ", kRank, " axes, none empty");
  Array<kRank> result{static_cast<float*>(x.data_ptr()), {}, {}};
  for (int d = 0; d < kRank; ++d) result.size[d] = x.size(d), result.stride[d] = x.stride(d);
  return result;
}

inline Array<3> rows(const Tensor& x, int64_t count, int64_t height, int64_t width) {
  const Array<3> result = array<3>(x);
  STD_TORCH_CHECK(x.size(0) == count && x.size(1) == height && x.size(2) == width,
                  "the shapes do not match");
  STD_TORCH_CHECK(x.stride(2) == 1 && width % kRowMultiple == 0, "rows must be whole vectors");
  return result;
}

inline void multiply_batch(Tensor a, Tensor b, Tensor out, bool accumulate) {
  const Array<3> left = array<3>(a);
  const int64_t G = left.size[0], M = left.size[1], K = left.size[2], N = array<3>(b).size[2];
  kernels().multiply_batch({left, rows(b, G, K, N), rows(out, G, M, N), accumulate}, threads());
}

inline void transform(Tensor maps, Tensor spectra, Tensor down, Tensor across, bool back) {
  Transform t{array<4>(maps), {}, array<2>(down), array<2>(across), 0, back};
  const int64_t F = t.across.size[0], n = t.down.size[0], h = t.maps.size[2], w = t.maps.size[3];
  STD_TORCH_CHECK(std::max({n, h, w}) <= kLongestSide, "the maps are too large");
  t.spectra = rows(spectra, F, t.maps.size[0], t.maps.size[1]);
  t.per_pair = ceil_div(F + 2, ceil_div(n, 2));  // the last pair is two short
  STD_TORCH_CHECK(
      t.down.size[1] == h && t.across.size[1] == 2 * w && 2 * ceil_div(F, t.per_pair) == n,
      "the tables do not match the maps");
  kernels().transform(t, threads());
}

}  // namespace capsroute::cpu
