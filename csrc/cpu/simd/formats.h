// The stored number formats, and copies between them and the type of the arithmetic.
#pragma once

#include "vectors.h"

namespace capsroute::CAPSROUTE_SET {

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

template <typename T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `use` with a value of the stored type.
template <typename Use>
void with_type(Dtype dtype, const Use& use) {
  if (dtype == Dtype::kFloat32) return use(float{});
  if (dtype == Dtype::kFloat64) return use(double{});
  if (dtype == Dtype::kBfloat16) return use(Bfloat16{});
  use(Float16{});
}

// Calls `use` with a value of the type that the arithmetic is done in.
template <typename Use>
void with_real(Dtype dtype, const Use& use) {
  dtype == Dtype::kFloat64 ? use(double{}) : use(float{});
}

// Whether widening a vector of halves is so cheap that each product may do it opaque.
#ifdef CAPSROUTE_X86_CONVERSIONS
constexpr bool kWidensOnLoad = true;
#else
constexpr bool kWidensOnLoad = false;
#endif

template <int kCount>
using Floats = Pack<float, kCount>;
template <int kCount>
using Words = Pack<uint32_t, kCount>;

template <int kCount>
CAPSROUTE_INLINE Words<kCount> load_halves(const void* from) {
#ifdef CAPSROUTE_X86_CONVERSIONS
  // GCC would widen the two halves of the vector separately.
  if constexpr (kCount == 16) return Words<kCount>(_mm512_cvtepu16_epi32(load<__m256i>(from)));
  if constexpr (kCount == 8) return Words<kCount>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
#endif
  return __builtin_convertvector(load<Pack<uint16_t, kCount>>(from), Words<kCount>);
}

template <int kCount>
CAPSROUTE_INLINE void store_halves(void* to, Words<kCount> x) {
  store(to, __builtin_convertvector(x, Pack<uint16_t, kCount>));
}

// Each `convert` moves kCount numbers. Narrowing rounds to nearest, ties to even, and keeps NaN.
template <int kCount, typename Real>
CAPSROUTE_INLINE void convert(Real* to, const Real* from) {
  store(to, load<Pack<Real, kCount>>(from));
}

template <int kCount>
CAPSROUTE_INLINE void convert(float* to, const Bfloat16* from) {
  store(to, load_halves<kCount>(from) << 16);
}

template <int kCount>
CAPSROUTE_INLINE void convert(Bfloat16* to, const float* from) {
  const auto x = load<Floats<kCount>>(from);
  const auto bits = Words<kCount>(x);
  store_halves<kCount>(to, (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16);
}

#ifdef CAPSROUTE_X86_CONVERSIONS

template <int kCount>
CAPSROUTE_INLINE void convert(float* to, const Float16* from) {
  if constexpr (kCount == 16) {
    store(to, _mm512_cvtph_ps(load<__m256i>(from)));
  } else if constexpr (kCount == 8) {
    store(to, _mm256_cvtph_ps(load<__m128i>(from)));
  } else {
    int64_t halves = 0;
    std::memcpy(&halves, from, kCount * sizeof *from);
    const __m128 x = _mm_cvtph_ps(_mm_cvtsi64_si128(halves));
    std::memcpy(to, &x, kCount * sizeof *to);
  }
}

template <int kCount>
CAPSROUTE_INLINE void convert(Float16* to, const float* from) {
  if constexpr (kCount == 16) {
    store(to, _mm512_cvtps_ph(load<__m512>(from), _MM_FROUND_TO_NEAREST_INT));
  } else if constexpr (kCount == 8) {
    store(to, _mm256_cvtps_ph(load<__m256>(from), _MM_FROUND_TO_NEAREST_INT));
  } else {
    __m128 x{};
    for (int k = 0; k < kCount; ++k) x[k] = from[k];
    const int64_t halves = _mm_cvtsi128_si64(_mm_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
    std::memcpy(to, &halves, kCount * sizeof *to);
  }
}

#else

// The exponents' biases differ by 112. A subnormal float16 counts units of 2^-24, as does the
// significand of a float between 0.5 and 1.
constexpr uint32_t kRebias = 112 << 23, kOneHalf = 0x3f000000, kInfinity = 0x7f800000;

template <int kCount>
CAPSROUTE_INLINE void convert(float* to, const Float16* from) {
  const auto half = load_halves<kCount>(from);
  const auto size = half & 0x7fff;
  const auto normal = (size << 13) + kRebias;
  const auto subnormal = Words<kCount>(Floats<kCount>(size | kOneHalf) - 0.5f);
  store(to, (size < 0x400    ? subnormal
             : size < 0x7c00 ? normal
                             : normal | kInfinity) |
                (half ^ size) << 16);
}

template <int kCount>
CAPSROUTE_INLINE void convert(Float16* to, const float* from) {
  const auto bits = load<Words<kCount>>(from);
  const auto size = bits & 0x7fffffff;
  const auto x = Floats<kCount>(size);
  const auto normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  const auto subnormal = Words<kCount>(x + 0.5f) - kOneHalf;
  const auto infinity = Words<kCount>{} + 0x7c00;
  const auto beyond = x == x ? infinity : infinity | 0x200;
  store_halves<kCount>(to, (x < 0x1p-14f  ? subnormal
                            : x < 0x1p16f ? normal
                                          : beyond) |
                               (bits ^ size) >> 16);
}

#endif

// Converts `rows` rows of `length` numbers, with the widest vectors that fit a row. A row's last
// vector overlaps the one before, so nothing past its end is touched.
template <typename To, typename From, int kCount = kLanes<RealOf<To>>>
void convert_rows(To* to, int64_t to_stride, const From* from, int64_t from_stride, int64_t rows,
                  int64_t length) {
  if constexpr (kCount > 1) {
    if (length < kCount) {
      return convert_rows<To, From, kCount / 2>(to, to_stride, from, from_stride, rows, length);
    }
  }
  if (to_stride == length && from_stride == length) length *= std::exchange(rows, 1);
  const int64_t last = length - kCount;
  if (last <= kCount) {
    for (int64_t row = 0; row < rows; ++row) {
      convert<kCount>(to + row * to_stride, from + row * from_stride);
      if (last) convert<kCount>(to + row * to_stride + last, from + row * from_stride + last);
    }
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    To* target = to + row * to_stride;
    const From* source = from + row * from_stride;
    for (int64_t k = 0; k < last; k += kCount) convert<kCount>(target + k, source + k);
    convert<kCount>(target + last, source + last);
  }
}

// Converts `count` numbers that lie any distance apart.
template <typename To, typename From>
CAPSROUTE_INLINE void convert_strided(To* to, int64_t to_stride, const From* from,
                                      int64_t from_stride, int64_t count) {
  for (int64_t k = 0; k < count; ++k) convert<1>(to + k * to_stride, from + k * from_stride);
}

}  // namespace capsroute::CAPSROUTE_SET
