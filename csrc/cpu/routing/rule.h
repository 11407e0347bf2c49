// The rule of common/rule.h on a sample's J capsules.
#pragma once

#include "arrays.h"

namespace capsroute::CAPSROUTE_SET {

template <typename Real>
class Rule {
 public:
  using V = Vector<Real>;

  explicit Rule(const Problem& p)
      : p_(p), last_(p.r - 1), vectors_(ceil_div(p.D, kLanes<Real>)), size_(p.J * vectors_) {}

  // The sample's first query, in `to`; null where the call has none.
  const V* start(int64_t sample, V* to) const {
    const Strided<3>& given = p_.query;
    if (!given.data) return nullptr;
    read_capsules(p_, row_of<Real>(given, sample, 0), given.stride[1], given.stride[2], to);
    for (int64_t k = 0; k < size_; ++k) to[k] *= Real(p_.scale);
    return to;
  }

  // From iteration t's sums and query to the next query, or after the last iteration to the result.
  // `query` may be null, and `next` may be either of the others.
  __attribute__((noinline)) void apply(int t, const V* s, const V* query, V* next) const {
    const int64_t vectors = vectors_, size = size_;  // copies that the stores cannot alias
    const Real scale = t < last_ ? p_.scale : 1;
    const bool adds = query && t < last_ && p_.accumulate;
    switch (activation_after(t)) {
      case Activation::kNone:
        std::memmove(next, s, size * sizeof(V));
        break;
      case Activation::kSquash:
        for (int64_t first = 0; first < size; first += vectors) {
          const Real factor = scale * squash_at(s + first, vectors).factor;
          for (int64_t k = first; k < first + vectors; ++k) {
            next[k] = s[k] * factor + (adds ? query[k] : V{});
          }
        }
        break;
      case Activation::kUnit:
        for (int64_t first = 0; first < size; first += vectors) {
          const Squash<Real> squash = squash_at(s + first, vectors);
          for (int64_t k = first; k < first + vectors; ++k) {
            next[k] = direction(squash, s[k]) * scale + (adds ? query[k] : V{});
          }
        }
    }
  }

  // The gradient of iteration t's sums s, from g: the result's gradient after the last iteration,
  // and otherwise scale H_(t+1).
  void differentiate(int t, const V* __restrict s, const V* __restrict g,
                     V* __restrict result) const {
    const int64_t vectors = vectors_, length = vectors * kLanes<Real>;
    const Activation activation = activation_after(t);
    if (activation == Activation::kNone) return void(std::copy_n(g, size_, result));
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
      if (activation == Activation::kSquash) {
        for (int64_t d = 0; d < length; ++d) h[d] = squash.gradient(elements(g)[d], h[d] * along);
      } else {
        for (int64_t d = 0; d < length; ++d)
          h[d] = squash.unit_gradient(elements(g)[d], h[d] * along);
      }
    }
  }

  // Makes g scale H_t, from what `differentiate` took and the sum over i of gb_t k.
  void take_query_gradient(int t, const V* grad_query, V* __restrict g) const {
    const bool adds = t < last_ && p_.accumulate;
    const Real scale = p_.scale;
    for (int64_t k = 0; k < size_; ++k) g[k] = grad_query[k] * scale + (adds ? g[k] : V{});
  }

 private:
  enum class Activation { kNone, kSquash, kUnit };

  Activation activation_after(int t) const {
    if (t == last_) return p_.squash ? Activation::kSquash : Activation::kNone;
    return p_.agreement == Agreement::kSquash ? Activation::kSquash : Activation::kUnit;
  }

  static CAPSROUTE_INLINE V direction(const Squash<Real>& squash, V s) {
    if (squash.scaled_length == 0) return V{};
    Real h[kLanes<Real>];
    store(h, s);
    for (Real& x : h) x = squash.direction(x);
    return load<V>(h);
  }

  static CAPSROUTE_INLINE Squash<Real> squash_at(const V* s, int64_t vectors) {
    V squares{};
    for (int64_t k = 0; k < vectors; ++k) squares += s[k] * s[k];
    const Real plain = across_lanes(squares, Plus())[0], scale = squaring_scale(plain);
    if (__builtin_expect(scale == 1, true)) return {plain, 1};
    squares = V{};
    for (int64_t k = 0; k < vectors; ++k) squares += (s[k] * scale) * (s[k] * scale);
    return {across_lanes(squares, Plus())[0], scale};
  }

  const Problem& p_;
  const int last_;
  const int64_t vectors_, size_;  // in one capsule, and in all J
};

}  // namespace capsroute::CAPSROUTE_SET
