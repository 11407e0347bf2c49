// The arithmetic of a softmax and of its gradient, from logits b and the couplings' gradients a.
#pragma once

#include "numbers.cuh"

namespace capsroute::cuda {

template <typename Real>
constexpr Real kClosed = -Real(INFINITY);

// What a softmax needs to know of a set of routes: {top, sum of exp(b - top), sum of
// exp(b - top) a}. They travel as a Quad, through the same buffers as sums do.
template <typename Real>
CAPSROUTE_DEVICE Quad<Real> statistics_of(Real b, Real a) {
  return {{b, Real(b != kClosed<Real>), b != kClosed<Real> ? a : 0, 0}};
}

struct Merge {
  template <typename Real>
  CAPSROUTE_DEVICE static Quad<Real> nothing() {
    return statistics_of<Real>(kClosed<Real>, 0);
  }

  template <typename Real>
  CAPSROUTE_DEVICE Quad<Real> operator()(const Quad<Real>& p, const Quad<Real>& q) const {
    const Real top = std::fmax(p.x[0], q.x[0]);
    const Real of_p = p.x[0] == top ? 1 : fast_exp(p.x[0] - top);
    const Real of_q = q.x[0] == top ? 1 : fast_exp(q.x[0] - top);
    return {{top, of_p * p.x[1] + of_q * q.x[1], of_p * p.x[2] + of_q * q.x[2], 0}};
  }
};

// The routes that a thread takes at once.
template <typename Real>
struct Scores {
  Real b[kRows];
  Real a[kRows];
};

template <typename Real>
struct Weights {
  Real c[kRows];
  Real gb[kRows];  // the gradient of b

  // From e = exp(b - top) and the statistics of all that the route competes with.
  CAPSROUTE_DEVICE void set(int n, Real e, Real a, Real total, Real weighted) {
    const Real share = fast_reciprocal(total);
    c[n] = e * share;
    // In this form a route that takes everything gets exactly 0, whatever its e.
    gb[n] = c[n] * ((rounded_product(a, total) - weighted) * share);
  }
};

// Within these a softmax can do without the maximum: e^30 * 1e15 leaves float32 room for any sum.
constexpr int kModerateLogit = 30;
constexpr double kModerateGradient = 1e15;

}  // namespace capsroute::cuda
