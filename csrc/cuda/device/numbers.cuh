// Numbers in registers, and their conversion from and to the votes' dtype.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "primitives.cuh"
#include "sizes.h"

namespace capsroute::cuda {

template <typename T>
using RealOf = std::conditional_t<sizeof(T) == 8, double, float>;

template <typename Real>
struct alignas(16) Quad {
  Real x[4];
};

// The quad whose element e is function(that of `quad`, e).
template <typename Real, typename Function>
CAPSROUTE_DEVICE Quad<Real> each(Quad<Real> quad, Function function) {
  CAPSROUTE_UNROLL
  for (int e = 0; e < 4; ++e) quad.x[e] = function(quad.x[e], e);
  return quad;
}

struct Add {
  template <typename Real>
  CAPSROUTE_DEVICE static Quad<Real> nothing() {
    return {};
  }

  template <typename Real>
  CAPSROUTE_DEVICE Quad<Real> operator()(Quad<Real> a, Quad<Real> b) const {
    return each(a, [&](Real x, int e) { return x + b.x[e]; });
  }
};

// A lane's part of one vote, or of a J x D vector. Padding holds zeros.
template <typename Real, int kQuads>
struct Slice {
  static constexpr int kSize = 4 * kQuads;
  Quad<Real> quad[kQuads];

  CAPSROUTE_DEVICE Real& operator[](int e) { return quad[e / 4].x[e % 4]; }
  CAPSROUTE_DEVICE Real operator[](int e) const { return quad[e / 4].x[e % 4]; }

  CAPSROUTE_DEVICE void add(Real weight, const Slice& other) {
    CAPSROUTE_UNROLL
    for (int e = 0; e < kSize; ++e) (*this)[e] = std::fma(weight, other[e], (*this)[e]);
  }

  CAPSROUTE_DEVICE Slice times(Real factor) const {
    Slice scaled;
    CAPSROUTE_UNROLL
    for (int e = 0; e < kSize; ++e) scaled[e] = factor * (*this)[e];
    return scaled;
  }

  // Spelled with fma, so that every sweep gets the same bits for the same logit.
  CAPSROUTE_DEVICE Real dot(const Slice& other) const {
    Real sums[2] = {};
    CAPSROUTE_UNROLL
    for (int e = 0; e < kSize; ++e) sums[e % 2] = std::fma((*this)[e], other[e], sums[e % 2]);
    return sums[0] + sums[1];
  }
};

// kBytes that move in one instruction.
template <int kBytes>
struct alignas(kBytes) Word {
  using Part = std::conditional_t<kBytes == 2, uint16_t, uint32_t>;
  Part part[kBytes / sizeof(Part)];
};

// The elements that one chunk of a slice holds in shared memory.
template <typename T>
struct alignas(kChunk) Chunk {
  static constexpr int kSize = kChunk / sizeof(T);
  static constexpr bool kHalf = sizeof(T) == 2;
  using Part = std::conditional_t<kHalf, uint32_t, T>;
  Part part[kChunk / sizeof(Part)];

  template <int kQuads>
  CAPSROUTE_DEVICE void widen(Slice<RealOf<T>, kQuads>& slice, int index) const {
    CAPSROUTE_UNROLL
    for (int e = 0; e < kSize; e += kHalf ? 2 : 1) {
      const int to = index * kSize + e;
      if constexpr (kHalf) {
        unpack(T{}, part[e / 2], slice[to], slice[to + 1]);
      } else {
        slice[to] = part[e];
      }
    }
  }

  template <int kQuads>
  CAPSROUTE_DEVICE void narrow(const Slice<RealOf<T>, kQuads>& slice, int index) {
    CAPSROUTE_UNROLL
    for (int e = 0; e < kSize; e += kHalf ? 2 : 1) {
      const int from = index * kSize + e;
      if constexpr (kHalf) {
        part[e / 2] = pack(T{}, slice[from], slice[from + 1]);
      } else {
        part[e] = slice[from];
      }
    }
  }
};

template <typename T>
CAPSROUTE_DEVICE RealOf<T> load(const void* array, int64_t index) {
  if constexpr (sizeof(T) == 2) {
    float value, unused;
    unpack(T{}, static_cast<const uint16_t*>(array)[index], value, unused);
    return value;
  } else {
    return static_cast<const T*>(array)[index];
  }
}

template <typename T>
CAPSROUTE_DEVICE void store(void* array, int64_t index, RealOf<T> value) {
  if constexpr (sizeof(T) == 2) {
    static_cast<uint16_t*>(array)[index] = static_cast<uint16_t>(pack(T{}, value, 0));
  } else {
    static_cast<T*>(array)[index] = value;
  }
}

// Calls `use` with a value of the stored type, so that one branch serves a whole loop.
template <typename Use>
CAPSROUTE_DEVICE void with_narrow_type(Dtype dtype, Use use) {
  if (dtype == Dtype::kFloat32) {
    use(float{});
  } else if (dtype == Dtype::kBfloat16) {
    use(Bfloat16{});
  } else {
    use(Float16{});
  }
}

// The first `count` of four elements, and zeros for the rest.
template <typename T>
CAPSROUTE_DEVICE Quad<RealOf<T>> load_quad(const void* array, int64_t index, int64_t stride,
                                           int count) {
  Quad<RealOf<T>> quad{};
  CAPSROUTE_UNROLL
  for (int e = 0; e < 4; ++e) {
    if (e < count) quad.x[e] = load<T>(array, index + e * stride);
  }
  return quad;
}

template <typename T>
CAPSROUTE_DEVICE void store_quad(void* array, int64_t index, int count, Quad<RealOf<T>> quad) {
  CAPSROUTE_UNROLL
  for (int e = 0; e < 4; ++e) {
    if (e < count) store<T>(array, index + e, quad.x[e]);
  }
}

template <int kRank>
CAPSROUTE_DEVICE int64_t offset(const Strided<kRank>& array, int64_t a, int64_t b, int64_t c = 0) {
  return a * array.stride[0] + b * array.stride[1] + (kRank > 2 ? c * array.stride[kRank - 1] : 0);
}

CAPSROUTE_DEVICE int lane_index() { return thread_index() & (kWarp - 1); }

// An `x` on which a warp's lanes agree. The shuffle tells the compiler so, and it then needs no
// code for divergence.
CAPSROUTE_DEVICE int uniform(int x) { return shuffle(x, 0); }

// Among all the threads of a grid whose blocks have kThreads.
template <int kThreads>
CAPSROUTE_DEVICE int64_t grid_index() {
  return int64_t{block_index()} * kThreads + thread_index();
}

// Calls visit(distance) for distance = first, 2 first, 4 first... below `end`, at most kLevels
// times: the steps of a reduction by shuffles. With kLevels = 0 it is a loop, which is slower but
// shorter, and has no such bound.
template <int kLevels, typename Visit>
CAPSROUTE_DEVICE void for_distances(int first, int end, Visit visit) {
  if constexpr (kLevels == 0) {
    CAPSROUTE_KEEP_LOOP
    for (int distance = first; distance < end; distance *= 2) visit(distance);
  } else {
    CAPSROUTE_UNROLL
    for (int level = 0; level < kLevels; ++level) {
      if (first << level >= end) break;
      visit(first << level);
    }
  }
}

// The sum over each run of `lanes` lanes, a power of two, with the same bits in all of them.
template <int kLevels = 5, typename Real, int kCount>
CAPSROUTE_DEVICE void sum_over_lanes(Real (&values)[kCount], int lanes) {
  for_distances<kLevels>(1, lanes, [&](int distance) {
    CAPSROUTE_UNROLL
    for (Real& value : values) value += shuffle_xor(value, distance);
  });
}

}  // namespace capsroute::cuda
