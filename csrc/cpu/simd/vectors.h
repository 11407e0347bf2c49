// Vectors of the instruction set's width, on the compiler's own vector types.
#pragma once

namespace capsroute::CAPSROUTE_SET {

template <typename T, int kCount>
struct PackOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <typename T, int kCount>
using Pack = typename PackOf<T, kCount>::type;

template <typename Real>
constexpr int kLanes = CAPSROUTE_VECTOR_BYTES / sizeof(Real);
template <typename Real>
using Vector = Pack<Real, kLanes<Real>>;
template <typename V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;
template <typename V>
constexpr int kLanesOf = sizeof(V) / sizeof(Element<V>);
// Integers as wide as the lanes of V: what comparing two V gives.
template <typename V>
using Mask = decltype(std::declval<V>() < std::declval<V>());

template <typename V>
CAPSROUTE_INLINE V load(const void* from) {
  V x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <typename V>
CAPSROUTE_INLINE void store(void* to, V x) {
  std::memcpy(to, &x, sizeof x);
}

// Fetches the memory that lies `bytes` after `start`. It may be past the end of the array, where a
// fetch does nothing. A locality of 3 fetches into L1, and 2 into L2.
template <int kLocality = 3>
CAPSROUTE_INLINE void fetch(const void* start, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(start) + bytes), 0,
                     kLocality);
}

template <typename V>
CAPSROUTE_INLINE Element<V>* elements(V* vectors) {
  return reinterpret_cast<Element<V>*>(vectors);
}

template <typename V>
CAPSROUTE_INLINE const Element<V>* elements(const V* vectors) {
  return reinterpret_cast<const Element<V>*>(vectors);
}

template <typename Real>
CAPSROUTE_INLINE Vector<Real> splat(Real x) {
  return x - Vector<Real>{};
}

template <typename V>
CAPSROUTE_INLINE void fill(V* to, int64_t count, V x) {
  for (int64_t k = 0; k < count; ++k) to[k] = x;
}

// The first `count` lanes of x, and `rest` in the others.
template <typename V>
CAPSROUTE_INLINE V first_lanes(V x, int count, Element<V> rest = 0) {
  V lane{};
  CAPSROUTE_UNROLL
  for (int l = 0; l < kLanes<Element<V>>; ++l) lane[l] = l;
  return lane < Element<V>(count) ? x : splat(rest);
}

// Calls visit(width, first) for packs that cover first ... count - 1, the widest first.
template <int kWidth, typename Visit>
CAPSROUTE_INLINE void for_packs(int64_t first, int64_t count, const Visit& visit) {
  for (; first + kWidth <= count; first += kWidth) {
    visit(std::integral_constant<int, kWidth>(), first);
  }
  if constexpr (kWidth > 1) for_packs<kWidth / 2>(first, count, visit);
}

// The same with widths that fall by one, so that only the last is short.
template <int kWidth, typename Visit>
CAPSROUTE_INLINE void for_strips(int64_t first, int64_t count, const Visit& visit) {
  for (; first + kWidth <= count; first += kWidth) {
    visit(std::integral_constant<int, kWidth>(), first);
  }
  if constexpr (kWidth > 1) for_strips<kWidth - 1>(first, count, visit);
}

// A product of two matrices keeps kTall rows of four sums in registers, where each load serves a
// whole row or column of them.
constexpr int kTall = CAPSROUTE_VECTOR_BYTES == 64 ? 5 : 3;

// Calls use(length). The commonest lengths of a capsule come as constants, so that loops along them
// vanish, if that many vectors leave half of the registers free.
template <typename Use>
CAPSROUTE_INLINE void with_length(int64_t length, const Use& use) {
  if (length == 8) return use(std::integral_constant<int, 8>());
  if constexpr (CAPSROUTE_VECTOR_BYTES == 64) {
    if (length == 16) return use(std::integral_constant<int, 16>());
  }
  use(length);
}

// total[n] = the sum over k < length of term(n, k). Summing in runs keeps a long sum accurate.
template <int kCount, typename V, typename Term>
CAPSROUTE_INLINE void sum_in_runs(V (&total)[kCount], int64_t length, const Term& term) {
  constexpr int64_t kRun = 128;
  int64_t k = 0;
  const auto sum_run = [&](V* sum) __attribute__((always_inline)) {
    CAPSROUTE_UNROLL
    for (int n = 0; n < kCount; ++n) sum[n] = V{};
    for (const int64_t end = std::min(k + kRun, length); k < end; ++k) {
      CAPSROUTE_UNROLL
      for (int n = 0; n < kCount; ++n) sum[n] += term(n, k);
    }
  };
  sum_run(total);
  while (__builtin_expect(k < length, false)) {
    V sum[kCount];
    sum_run(sum);
    CAPSROUTE_UNROLL
    for (int n = 0; n < kCount; ++n) total[n] += sum[n];
  }
}

struct Plus {
  template <typename V>
  CAPSROUTE_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

// Gives b if either is NaN.
struct Max {
  template <typename V>
  CAPSROUTE_INLINE V operator()(V a, V b) const {
    return a > b ? a : b;
  }
};

// Lane l of the result is lane Order::source(l) of a and b laid end to end.
template <typename Order, typename V, int... kLane>
CAPSROUTE_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Order::source(kLane)...);
#else
  return __builtin_shuffle(a, b, Mask<V>{Order::source(kLane)...});
#endif
}

template <typename Order, typename V>
CAPSROUTE_INLINE V shuffle(V a, V b) {
  return shuffle<Order>(a, b, std::make_integer_sequence<int, kLanesOf<V>>());
}

template <int kDistance>
struct Swap {
  static constexpr int source(int lane) { return lane ^ kDistance; }
};

// Every lane becomes `combine` over all the lanes.
template <typename V, typename Combine, int kDistance = kLanes<Element<V>> / 2>
CAPSROUTE_INLINE V across_lanes(V x, Combine combine) {
  x = combine(x, shuffle<Swap<kDistance>>(x, x));
  if constexpr (kDistance > 1) x = across_lanes<V, Combine, kDistance / 2>(x, combine);
  return x;
}

// In each span of lanes: the even (or odd) units of a's span, then those of b's.
template <int kWidth, int kSpan, int kUnit, int kOdd>
struct Unzip {
  static constexpr int source(int lane) {
    const int place = lane % (kSpan / 2);
    const int from_b = lane % kSpan / (kSpan / 2);
    const int unit = place / kUnit * 2 + kOdd;
    return from_b * kWidth + lane / kSpan * kSpan + unit * kUnit + place % kUnit;
  }
};

// Lane l of the result is the sum of the lanes of x[l], or 0 from kRows on. Pairs of vectors fold
// into one, at first within 16 bytes, where shuffles are cheapest.
template <int kRows, typename V, int kCount = kLanesOf<V>, int kFirst = 0>
CAPSROUTE_INLINE V lane_sums(const V* x) {
  if constexpr (kFirst >= kRows) {
    return V{};
  } else if constexpr (kCount == 1) {
    return x[kFirst];
  } else {
    constexpr int kWidth = kLanesOf<V>, kNear = std::min<int>(kWidth, 16 / sizeof(Element<V>));
    constexpr int kSpan = kCount <= kNear ? kNear : kWidth, kUnit = kCount <= kNear ? 1 : kNear;
    const V a = lane_sums<kRows, V, kCount / 2, kFirst>(x);
    const V b = lane_sums<kRows, V, kCount / 2, kFirst + kCount / 2>(x);
    return shuffle<Unzip<kWidth, kSpan, kUnit, 0>>(a, b) +
           shuffle<Unzip<kWidth, kSpan, kUnit, 1>>(a, b);
  }
}

// Taylor's series of exp from its term kTerm on, divided by x^kTerm.
template <int kTerm, int kDegree, typename V>
CAPSROUTE_INLINE V exp_series(V x, double coefficient = 1) {
  const V term = splat(Element<V>(coefficient));
  if constexpr (kTerm == kDegree) {
    return term;
  } else {
    return exp_series<kTerm + 1, kDegree>(x, coefficient / (kTerm + 1)) * x + term;
  }
}

// exp(x) for x <= 0 or NaN. Exactly 1 at 0, and exactly 0 where it would be subnormal.
template <typename V>
CAPSROUTE_INLINE V exp_nonpositive(V x) {
  using Real = Element<V>;
  using Bits = Pack<std::make_unsigned_t<Element<Mask<V>>>, kLanes<Real>>;
  constexpr bool kSingle = sizeof(Real) == 4;
  // x = n ln 2 + rest. Adding kRounder leaves the biased exponent of 2^n in the lowest bits,
  // and at the clamp that exponent is 0.
  constexpr Real kRounder = kSingle ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  constexpr Real kLn2High = 0x1.62e4p-1, kLn2Low = 1.4286068203094172321e-6;
  x = Max()(splat(Real(kSingle ? -88 : -709)), x);
  const V rounded = x * Real(1.4426950408889634074) + kRounder;
  const V n = rounded - kRounder;
  const V rest = x - n * kLn2High - n * kLn2Low;
  return exp_series<0, kSingle ? 6 : 13>(rest) * V(Bits(rounded) << (kSingle ? 23 : 52));
}

}  // namespace capsroute::CAPSROUTE_SET
