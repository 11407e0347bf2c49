// Squash and unit at one output capsule, with the numbers of common/squash.h in each lane.
#pragma once

#include "cpu/simd/vectors.h"

namespace capsroute::CAPSROUTE_SET {

// Its members are those of Squash, for the sample that each lane belongs to.
template <typename Lanes>
struct Squashes {
  using Real = typename Lanes::Real;
  using V = Vector<Real>;

  V scale, scaled_length, length, factor, slope;

  CAPSROUTE_INLINE Squashes(const V* s, int64_t vectors) {
    const V plain = sum_squares(vectors, [&](int64_t k) { return s[k]; });
    if (__builtin_expect(any_needs_scaling(plain), false)) {
      *this = with_scaling(s, vectors, plain);
    } else {
      take([&](int l) { return Squash<Real>(plain[l], 1); });
    }
  }

  CAPSROUTE_INLINE V direction(V s) const {
    return scaled_length == 0 ? V{} : s * scale / scaled_length;
  }

  CAPSROUTE_INLINE V gradient(V g, V p) const {
    return length == 0 ? V{} : factor * (g - p) + slope * p;
  }

  CAPSROUTE_INLINE V unit_gradient(V g, V p) const { return length == 0 ? V{} : (g - p) / length; }

 private:
  static constexpr int kSamples = Lanes::kSamples;

  Squashes() = default;

  // From a number for each sample.
  static CAPSROUTE_INLINE V spread(const Real* numbers) {
    return kSamples == 1 ? splat(numbers[0]) : load<V>(numbers);
  }

  template <typename S>
  static CAPSROUTE_INLINE V sum_squares(int64_t vectors, S s) {
    V squares[1];
    sum_in_runs(squares, vectors, [&](int, int64_t k) { return s(k) * s(k); });
    return Lanes::within_sample(squares[0], Plus());
  }

  static CAPSROUTE_INLINE bool any_needs_scaling(V squares) {
    if constexpr (kSamples == 1) return needs_scaling(squares[0]);
    const V one = splat(Real(1));
    const V extreme = squares > kLarge<Real> ? one : squares < 1 / kLarge<Real> ? one : V{};
    return across_lanes(extreme, Max())[0] != 0;
  }

  // The loop is left for the compiler to vectorise, which it does not once it has unrolled it.
  template <typename SquashOf>
  CAPSROUTE_INLINE void take(SquashOf squash_of) {
    Real numbers[5][kLanes<Real>];
    CAPSROUTE_PRAGMA(GCC unroll 1)
    for (int l = 0; l < kSamples; ++l) {
      const Squash<Real> one = squash_of(l);
      numbers[0][l] = one.scale, numbers[1][l] = one.scaled_length, numbers[2][l] = one.length;
      numbers[3][l] = one.factor, numbers[4][l] = Squash<Real>::slope(one.factor, one.length);
    }
    scale = spread(numbers[0]), scaled_length = spread(numbers[1]), length = spread(numbers[2]);
    factor = spread(numbers[3]), slope = spread(numbers[4]);
  }

  // A sample that needs no scaling gets the same bits here.
  __attribute__((noinline)) static Squashes with_scaling(const V* s, int64_t vectors, V plain) {
    Real numbers[kLanes<Real>];
    for (int l = 0; l < kSamples; ++l) numbers[l] = squaring_scale(plain[l]);
    const V scales = spread(numbers);
    const V squares = sum_squares(vectors, [&](int64_t k) { return s[k] * scales; });
    Squashes scaled;
    scaled.take([&](int l) { return Squash<Real>(squares[l], scales[l]); });
    return scaled;
  }
};

}  // namespace capsroute::CAPSROUTE_SET
