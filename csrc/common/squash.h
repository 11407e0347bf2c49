// The scalar part of squash, of unit(s) = s / |s| and of their gradients, shared by the CPU and
// CUDA kernels.
#pragma once

#include <cfloat>
#include <cmath>

#include "problem.h"

namespace capsroute {

template <typename Real>
constexpr Real kLarge = Real(sizeof(Real) == 4 ? 0x1p80 : 0x1p600);

template <typename Real>
constexpr Real kSmallestNormal = Real(sizeof(Real) == 4 ? FLT_MIN : DBL_MIN);

// What to multiply s by before squaring, given the plain sum of its squares: 1 unless that sum
// is near overflow or underflow, and then a power of two, so that scaling rounds nothing.
template <typename Real>
CAPSROUTE_INLINE Real squaring_scale(Real plain_squares) {
  constexpr Real kBound = kLarge<Real>;
  return plain_squares > kBound ? 1 / kBound : plain_squares < 1 / kBound ? kBound : Real(1);
}

// Whether that is not 1, with no branch.
template <typename Real>
CAPSROUTE_INLINE bool needs_scaling(Real plain_squares) {
  return (plain_squares > kLarge<Real>) | (plain_squares < 1 / kLarge<Real>);
}

// Squash and unit at one s, from `squares`, the sum of the squares of `scale` * s.
template <typename Real>
struct Squash {
  Real scale;
  Real scaled_length;
  Real length;
  Real factor;  // v = factor * s, with factor = |s| / (1 + |s|^2)

  CAPSROUTE_INLINE Squash(Real squares, Real scale)
      : scale(scale),
        scaled_length(std::sqrt(squares)),
        length(scaled_length * (scale == 1  ? 1
                                : scale < 1 ? kLarge<Real>
                                            : 1 / kLarge<Real>)),
        // Where s was scaled up its square is nothing beside 1.
        factor((scale > 1 ? length : scaled_length * scale) /
               (scale > 1 ? 1 : scale * scale + squares)) {}

  // An element of h = unit(s), or 0 at s = 0. A true division: along an axis h is exactly 1.
  CAPSROUTE_INLINE Real direction(Real s) const {
    return scaled_length == 0 ? Real(0) : s * scale / scaled_length;
  }

  // An element of the gradient of s, from those of v's gradient g and of p = h <h, g>. The parts
  // across and along h stay apart, since for long s the second is the smaller by |s|^2.
  CAPSROUTE_INLINE Real gradient(Real g, Real p) const {
    return factor * (g - p) + slope(factor, length) * p;
  }

  // The same for h in the place of v. Nothing along h is left, and at s = 0 nothing at all.
  CAPSROUTE_INLINE Real unit_gradient(Real g, Real p) const {
    return length == 0 ? Real(0) : (g - p) / length;
  }

  // 1 / |s|, for where a division of each element costs too much. A subnormal s, for which that
  // could overflow, gives 0 as s = 0 does.
  CAPSROUTE_INLINE Real inverse_length() const {
    return length < kSmallestNormal<Real> ? Real(0) : scale / scaled_length;
  }

  // The derivative of |v| by |s|.
  CAPSROUTE_INLINE static Real slope(Real factor, Real length) {
    return 2 * factor / (1 + length * length);
  }
};

// Squash at a vector whose elements are s(k). `elements` has each(visit), which visits every k
// that this thread holds; sum(term), over all k; and any(condition), over the threads that sum.
template <typename Elements, typename S>
CAPSROUTE_WHERE_CALLED auto squash_at(const Elements& elements, S s) {
  auto squares = elements.sum([&](int k) { return s(k) * s(k); });
  const auto scale = squaring_scale(squares);
  if (elements.any(scale != 1)) {
    squares = elements.sum([&](int k) { return (scale * s(k)) * (scale * s(k)); });
  }
  return Squash<decltype(squares)>(squares, scale);
}

// Calls write(k, the gradient of s(k)), given the gradient g(k) of squash(s).
template <typename Elements, typename S, typename G, typename Write>
CAPSROUTE_WHERE_CALLED void squash_gradient(const Elements& elements, S s, G g, Write write) {
  const auto squash = squash_at(elements, s);
  const auto along = elements.sum([&](int k) { return squash.direction(s(k)) * g(k); });
  elements.each([&](int k) { write(k, squash.gradient(g(k), squash.direction(s(k)) * along)); });
}

}  // namespace capsroute
