// The caller's arrays, as both forms of the kernel address them.
#pragma once

#include "cpu/simd/matrices.h"

namespace capsroute::CAPSROUTE_SET {

// An array of three axes, whose first is the batch. Absent when `data` is null.
struct Array : Strided<3> {
  Dtype dtype;
};

template <typename Real>
constexpr Dtype kDtypeOf = sizeof(Real) == 8 ? Dtype::kFloat64 : Dtype::kFloat32;

// Calls `use` with a value of the stored type, which is one of those that are computed in Real.
template <typename Real, typename Use>
CAPSROUTE_INLINE void with_stored_type(Dtype dtype, const Use& use) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == Dtype::kBfloat16) return use(Bfloat16{});
    if (dtype == Dtype::kFloat16) return use(Float16{});
  }
  use(Real{});
}

template <typename T>
CAPSROUTE_INLINE T* row_of(const Strided<3>& array, int64_t first, int64_t second) {
  return static_cast<T*>(array.data) + first * array.stride[0] + second * array.stride[1];
}

// Zeros `count` adjacent numbers.
inline void clear_row(const Array& array, int64_t first, int64_t second, int64_t count) {
  const int64_t at = first * array.stride[0] + second * array.stride[1],
                bytes = size_of(array.dtype);
  std::memset(static_cast<char*>(array.data) + at * bytes, 0, count * bytes);
}

// A contiguous array [B, I, J].
inline Array per_route(const Problem& p, void* data, Dtype dtype) {
  return {{data, {p.I * p.J, p.J, 1}}, dtype};
}

// A contiguous array [B, J, D].
inline Array per_output(const Problem& p, void* data, Dtype dtype) {
  return {{data, {p.J * p.D, p.D, 1}}, dtype};
}

// Iteration t's part of the sums that forward saves.
template <typename Real>
Array saved_sums(const Problem& p, int t) {
  return {{static_cast<Real*>(p.sums) + t * p.J * p.D, {p.r * p.J * p.D, p.D, 1}}, kDtypeOf<Real>};
}

inline bool is_present(const Problem& p, int64_t sample, int64_t input) {
  const uint8_t* mask = static_cast<const uint8_t*>(p.mask.data);
  return mask[sample * p.mask.stride[0] + input * p.mask.stride[1]] != 0;
}

}  // namespace capsroute::CAPSROUTE_SET
