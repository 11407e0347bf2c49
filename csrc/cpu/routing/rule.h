// The rule of common/rule.h on a sample's J capsules.
#pragma once

#include "cpu/simd/vectors.h"

namespace capsroute::CAPSROUTE_SET {

template <typename Real>
class Rule {
 public:
  using V = Vector<Real>;

  explicit Rule(const Problem& p)
      : last_(p.r - 1), vectors_(ceil_div(p.D, kLanes<Real>)), size_(p.J * vectors_) {}

  // From iteration t's sums and query to the next query, or after the last iteration to the result.
  // `next` may be either of the others.
  __attribute__((noinline)) void apply(int t, const V* s, const V* query, V* next) const {
    const bool adds = t > 0 && t < last_;
    const int64_t vectors = vectors_, size = size_;  // copies that the stores cannot alias
    for (int64_t first = 0; first < size; first += vectors) {
      const Real factor = squash_at(s + first, vectors).factor;
      for (int64_t k = first; k < first + vectors; ++k) {
        next[k] = s[k] * factor + (adds ? query[k] : V{});
      }
    }
  }

  // The gradient of an iteration's sums s, from its G.
  void differentiate(const V* __restrict s, const V* __restrict g, V* __restrict result) const {
    const int64_t vectors = vectors_, length = vectors * kLanes<Real>;
    for (const V* end = s + size_; s < end; s += vectors, g += vectors, result += vectors) {
      const Squash<Real> squash = squash_at(s, vectors);
      // Taking this case first leaves the loops below without a branch, for the compiler to
      // vectorise.
      if (squash.scaled_length == 0) {
        fill(result, vectors, V{});
        continue;
      }
      Real* h = elements(result);
      for (int64_t d = 0; d < length; ++d) h[d] = squash.direction(elements(s)[d]);
      V products{};
      for (int64_t k = 0; k < vectors; ++k) products += result[k] * g[k];
      const Real along = across_lanes(products, Plus())[0];
      for (int64_t d = 0; d < length; ++d) h[d] = squash.gradient(elements(g)[d], h[d] * along);
    }
  }

  // From G_t to G_(t-1), in place, given the gradient of iteration t's query.
  void take_query_gradient(int t, const V* grad_query, V* __restrict g) const {
    for (int64_t k = 0; k < size_; ++k) g[k] = t == last_ ? grad_query[k] : g[k] + grad_query[k];
  }

 private:
  static CAPSROUTE_INLINE Squash<Real> squash_at(const V* s, int64_t vectors) {
    V squares{};
    for (int64_t k = 0; k < vectors; ++k) squares += s[k] * s[k];
    const Real plain = across_lanes(squares, Plus())[0], scale = squaring_scale(plain);
    if (__builtin_expect(scale == 1, true)) return {plain, 1};
    squares = V{};
    for (int64_t k = 0; k < vectors; ++k) squares += (s[k] * scale) * (s[k] * scale);
    return {across_lanes(squares, Plus())[0], scale};
  }

  const int last_;
  const int64_t vectors_, size_;  // in one capsule, and in all J
};

}  // namespace capsroute::CAPSROUTE_SET
