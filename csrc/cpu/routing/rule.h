// The rule of common/rule.h on a sample's J capsules.
#pragma once

#include "arrays.h"
#include "squashes.h"

namespace capsroute::CAPSROUTE_SET {

template <typename Lanes>
class Rule {
 public:
  using Real = typename Lanes::Real;
  using V = Vector<Real>;

  explicit Rule(const Problem& p)
      : p_(p), last_(p.r - 1), vectors_(Lanes::vectors(p)), size_(p.J * vectors_) {}

  // The sample's first query, in `to`; null where the call has none.
  const V* start(int64_t sample, V* to) const {
    if (!p_.query.data) return nullptr;
    Lanes::read_capsules(p_, {p_.query, kDtypeOf<Real>}, sample, to);
    for (int64_t k = 0; k < size_; ++k) to[k] *= Real(p_.scale);
    return to;
  }

  // From iteration t's sums and query to the next query, or after the last iteration to the result.
  // `query` may be null, and `next` may be either of the others.
  __attribute__((noinline)) void apply(int t, const V* s, const V* query, V* next) const {
    const Real scale = t < last_ ? p_.scale : 1;
    const bool adds = query && t < last_ && p_.accumulate;
    switch (activation_after(t)) {
      case Activation::kNone:
        return void(std::memmove(next, s, size_ * sizeof(V)));
      case Activation::kSquash:
        return each_capsule([&](int64_t first, int64_t vectors) __attribute__((always_inline)) {
          const V factor = scale * Squashes<Lanes>(s + first, vectors).factor;
          for (int64_t k = 0; k < vectors; ++k) {
            next[first + k] = s[first + k] * factor + (adds ? query[first + k] : V{});
          }
        });
      case Activation::kUnit:
        return each_capsule([&](int64_t first, int64_t vectors) __attribute__((always_inline)) {
          const Squashes<Lanes> squash(s + first, vectors);
          for (int64_t k = first; k < first + vectors; ++k) {
            next[k] = squash.direction(s[k]) * scale + (adds ? query[k] : V{});
          }
        });
    }
  }

  // The gradient of iteration t's sums s, from g: the result's gradient after the last iteration,
  // and otherwise scale H_(t+1).
  __attribute__((noinline)) void differentiate(int t, const V* __restrict sums,
                                               const V* __restrict grad,
                                               V* __restrict result) const {
    const Activation activation = activation_after(t);
    if (activation == Activation::kNone) return void(std::copy_n(grad, size_, result));
    each_capsule([&](int64_t first, int64_t vectors) __attribute__((always_inline)) {
      const V *s = sums + first, *g = grad + first;
      const Squashes<Lanes> squash(s, vectors);
      V *h = result + first, products[1];
      sum_in_runs(products, vectors,
                  [&](int, int64_t k) { return (h[k] = squash.direction(s[k])) * g[k]; });
      const V along = Lanes::within_sample(products[0], Plus());
      if (activation == Activation::kSquash) {
        for (int64_t k = 0; k < vectors; ++k) h[k] = squash.gradient(g[k], h[k] * along);
      } else {
        for (int64_t k = 0; k < vectors; ++k) h[k] = squash.unit_gradient(g[k], h[k] * along);
      }
    });
  }

  // Makes g scale H_t, from what `differentiate` took and the sum over i of gb_t k.
  void take_query_gradient(int t, const V* grad_query, V* __restrict g) const {
    const bool adds = t < last_ && p_.accumulate;
    const Real scale = p_.scale;
    for (int64_t k = 0; k < size_; ++k) g[k] = grad_query[k] * scale + (adds ? g[k] : V{});
  }

 private:
  enum class Activation { kNone, kSquash, kUnit };

  // Calls visit(its first vector, their count) for each capsule.
  template <typename Visit>
  CAPSROUTE_INLINE void each_capsule(const Visit& visit) const {
    const int64_t size = size_;  // a copy that the stores cannot alias
    with_length(vectors_, [&](auto vectors) __attribute__((always_inline)) {
      for (int64_t first = 0; first < size; first += vectors) visit(first, vectors);
    });
  }

  Activation activation_after(int t) const {
    if (t == last_) return p_.squash ? Activation::kSquash : Activation::kNone;
    return p_.agreement == Agreement::kSquash ? Activation::kSquash : Activation::kUnit;
  }

  const Problem& p_;
  const int last_;
  const int64_t vectors_, size_;  // in one capsule, and in all J
};

}  // namespace capsroute::CAPSROUTE_SET
