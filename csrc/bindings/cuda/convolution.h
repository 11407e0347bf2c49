// The convolution's steps on CUDA as operators. layers/convolution/gpu_spectral.py has the schemas.
#pragma once

#include "cuda/convolution/steps.h"
#include "device.h"

namespace capsroute::cuda::convolution {

inline Maps maps_of(const Tensor& x, const Tensor& beside) {
  STD_TORCH_CHECK(x.dim() == 4 && x.device() == beside.device(),
                  "maps must have 4 axes, and be on one device");
  Maps maps{address_of(x), narrow_dtype_of(x)};
  for (int axis = 0; axis < 4; ++axis) {
    STD_TORCH_CHECK(x.size(axis) < 1 << 24, "the maps are too large");
    maps.size[axis] = x.size(axis), maps.stride[axis] = x.stride(axis);
  }
  return maps;
}

// `spectra` is [products, 2, M, phases, forms, C].
inline void transform_maps(Tensor maps, Tensor spectra, Tensor down, Tensor across, int64_t stride,
                           int64_t rows, int64_t columns, OptionalTensor left_out,
                           OptionalTensor bias, bool back) {
  STD_TORCH_CHECK(spectra.dim() == 6 && down.dim() == 2 && across.dim() == 2,
                  "an array has the wrong axes");
  Transform t{maps_of(maps, maps)};
  const auto [M, C, H, W] = t.maps.size;
  const int64_t products = spectra.size(0), forms = spectra.size(4), F = 2 * products * forms;
  const int64_t period = down.size(0), width = across.size(1) / 2;
  STD_TORCH_CHECK(C % kWarp == 0, "the channels must be a multiple of 32");
  STD_TORCH_CHECK(stride >= 1 && stride <= 2 && forms >= 1 && forms <= 2 && F < 1 << 24 &&
                      period >= 2 && std::max(period, width) <= kLongestPeriod &&
                      (period | width) % 2 == 0 && F % (period / 2) == 0 && H <= period * stride &&
                      W <= width * stride && rows >= 0 && rows <= H && columns >= 0 && columns <= W,
                  "the tables do not match the maps");
  t.dtype = narrow_dtype_of(spectra);
  t.spectra = contiguous<void>("spectra", spectra, maps,
                               {products, 2, M, stride * stride, forms, C}, spectra.scalar_type());
  t.down = contiguous<float>("down", down, maps, {period, period}, ScalarType::Float);
  t.across = contiguous<float>("across", across, maps, {F, 2 * width}, ScalarType::Float);
  STD_TORCH_CHECK(reinterpret_cast<uintptr_t>(t.across) % kChunk == 0, "across is not aligned");
  t.period = period, t.width = width, t.per_pair = F / (period / 2), t.forms = forms,
  t.stride = stride;
  t.reach[0] = rows, t.reach[1] = columns, t.back = back;
  t.left_out = contiguous<bool>("left_out", left_out, maps, {M}, ScalarType::Bool);
  t.bias = contiguous<float>("bias", bias, maps, {C}, ScalarType::Float);
  on_device_of(maps, [&](const Stream& stream) { transform(t, stream); });
}

inline void flag_outliers(Tensor maps, Tensor gains, int64_t window, int64_t stride, double ratio,
                          double limit, OptionalTensor earlier, Tensor flags) {
  Search search{maps_of(maps, maps), int(window), int(stride)};
  const auto [B, C, H, W] = search.maps.size;
  STD_TORCH_CHECK(int64_t{H} * W <= kMostPositions && window >= 1 && window <= std::min(H, W) &&
                      stride >= 1 && stride <= kLongestPeriod,
                  "the windows do not match the maps");
  search.gain_count = gains.numel(), search.ratio = ratio, search.limit = limit;
  search.gains = contiguous<float>("gains", gains, maps, {search.gain_count}, ScalarType::Float);
  search.earlier = contiguous<bool>("earlier", earlier, maps, {B}, ScalarType::Bool);
  search.flags = contiguous<bool>("flags", flags, maps, {B}, ScalarType::Bool);
  on_device_of(maps, [&](const Stream& stream) { find_outliers(search, stream); });
}

// `first` and `second` are the two of x, the weight and y that are not the target, in that order.
inline void convolve_outliers(Tensor result, int64_t target, Tensor first, Tensor second,
                              int64_t stride, Tensor flags) {
  STD_TORCH_CHECK(
      target >= Direct::kX && target <= Direct::kY && stride >= 1 && stride <= kLongestPeriod,
      "a number is out of range");
  Direct direct{maps_of(target == Direct::kX ? result : first, result),
                maps_of(target == Direct::kWeight ? result
                        : target == Direct::kX    ? first
                                                  : second,
                        result),
                maps_of(target == Direct::kY ? result : second, result), Direct::Target(target),
                int(stride)};
  const auto [B, C, H, W] = direct.x.size;
  const auto [N, channels, k, width] = direct.weight.size;
  const int* const y = direct.y.size;
  STD_TORCH_CHECK(channels == C && width == k && k <= std::min(H, W) && y[0] == B && y[1] == N &&
                      y[2] == (H - k) / stride + 1 && y[3] == (W - k) / stride + 1,
                  "the shapes do not match");
  direct.flags = contiguous<bool>("flags", flags, result, {B}, ScalarType::Bool);
  on_device_of(result, [&](const Stream& stream) { add_outliers(direct, stream); });
}

}  // namespace capsroute::cuda::convolution
