// Products of a matrix of the weight with vectors that have a lane for each sample. The matrix is
// read in place, one number at a time.
#pragma once

#include "cpu/simd/matrices.h"

namespace capsroute::CAPSROUTE_SET {

// Eight sums in registers hide the latency of two multiply-adds a cycle.
constexpr int kStrip = 8;

// How far ahead of a product the weight and its gradient are fetched.
constexpr int kFetchBytes = 4096;

// Memory that is fetched during a product, `pace` bytes for each step of its innermost loop.
struct Stream {
  const void* start;
  int64_t pace;
  int64_t offset = kFetchBytes;
};

template <typename V>
CAPSROUTE_INLINE void put(void* to, V x, bool adds) {
  store(to, adds ? x + load<V>(to) : x);
}

template <typename Real, typename V>
__attribute__((noinline)) void multiply_in_strips(int64_t M, int64_t K, Matrix<const Real> a,
                                                  Matrix<const Real> b, Matrix<Real> c, bool adds,
                                                  Stream ahead) {
  for_strips<kStrip>(0, M, [&](auto rows, int64_t first) __attribute__((always_inline)) {
    constexpr int kRows = rows();
    V sum[kRows] = {};
    const Matrix<const Real> left = a.from(first, 0);
    for (int64_t k = 0; k < K; ++k, ahead.offset += ahead.pace) {
      fetch(ahead.start, ahead.offset);
      const V right = load<V>(b.data + k * b.row);
      CAPSROUTE_UNROLL
      for (int m = 0; m < kRows; ++m) sum[m] += right * *left.from(m, k).data;
    }
    CAPSROUTE_UNROLL
    for (int m = 0; m < kRows; ++m) put(c.from(first + m, 0).data, sum[m], adds);
  });
}

// For a contiguous `a`, and a `b` that stays in registers. It has no inner loop to pay for.
template <typename Real, typename V, int kK>
__attribute__((noinline)) void multiply_in_registers(int64_t M, const Real* a, Matrix<const Real> b,
                                                     Matrix<Real> c, bool adds, Stream ahead) {
  V right[kK];
  CAPSROUTE_UNROLL
  for (int k = 0; k < kK; ++k) right[k] = load<V>(b.data + k * b.row);
  for_packs<4>(0, M, [&](auto rows, int64_t first) __attribute__((always_inline)) {
    constexpr int kRows = rows();
    V sum[kRows] = {};
    CAPSROUTE_UNROLL
    for (int k = 0; k < kK; ++k) {
      if (k % 4 == 0)
        fetch(ahead.start, std::exchange(ahead.offset, ahead.offset + 2 * ahead.pace));
      CAPSROUTE_UNROLL
      for (int m = 0; m < kRows; ++m) sum[m] += right[k] * a[(first + m) * kK + k];
    }
    CAPSROUTE_UNROLL
    for (int m = 0; m < kRows; ++m) put(c.from(first + m, 0).data, sum[m], adds);
  });
}

// c becomes, or gains, a [M, K] times b. Each row of b and of c is one V.
template <typename Real, typename V>
CAPSROUTE_INLINE void multiply(int64_t M, int64_t K, Matrix<const Real> a, Matrix<const Real> b,
                               Matrix<Real> c, bool adds, Stream ahead) {
  with_length(K, [&](auto length) __attribute__((always_inline)) {
    if constexpr (!std::is_integral_v<decltype(length)>) {
      if (a.row == K && a.column == 1) {
        return multiply_in_registers<Real, V, length()>(M, a.data, b, c, adds, ahead);
      }
    }
    multiply_in_strips<Real, V>(M, K, a, b, c, adds, ahead);
  });
}

// c becomes, or gains, the sum over the lanes of g[m] x[e], for M rows of half a vector. Two
// samples go in each multiply-add, so that it is a whole vector.
template <typename V, typename Real>
__attribute__((noinline)) void multiply_in_pairs(int64_t M, const V* g, const V* x, Matrix<Real> c,
                                                 bool adds) {
  static_assert(std::is_same_v<Real, float>);
  constexpr int kWidth = kLanes<float>, kHalf = kWidth / 2;
  using Pairs = Pack<uint64_t, kHalf>;
  using Half = Pack<float, kHalf>;
  Pairs pairs[kHalf];  // for each pair of samples, a pair of numbers for each e
  CAPSROUTE_UNROLL
  for (int e = 0; e < kHalf; ++e) pairs[e] = Pairs(x[e]);
  transpose(pairs);
  const auto sum_of = [&](int64_t m) {
    V sum{};
    CAPSROUTE_UNROLL
    for (int k = 0; k < kHalf; ++k)
      sum += V(pairs[k]) * V(Pairs{} + load<uint64_t>(elements(g + m) + 2 * k));
    return sum;
  };
  for (int64_t m = 0; m < M; m += 2) {
    fetch(c.from(m, 0).data, kFetchBytes);
    const V a = sum_of(m), b = sum_of(std::min(m + 1, M - 1));
    const V both =
        shuffle<Unzip<kWidth, kWidth, 1, 0>>(a, b) + shuffle<Unzip<kWidth, kWidth, 1, 1>>(a, b);
    put(c.from(m, 0).data, load<Half>(&both), adds);
    if (m + 1 < M) put(c.from(m + 1, 0).data, load<Half>(elements(&both) + kHalf), adds);
  }
}

// to = w from, for a contiguous w [M, E].
template <typename Real>
void apply_matrix(int64_t M, int64_t E, const Real* w, const Vector<Real>* from, Vector<Real>* to) {
  multiply<Real, Vector<Real>>(M, E, {w, E}, {elements(from), kLanes<Real>},
                               {elements(to), kLanes<Real>}, false, {w, kStrip * sizeof(Real)});
}

// to = w^T from. This reads w out of order, so it fetches the matrix that follows.
template <typename Real>
void apply_transposed(int64_t M, int64_t E, const Real* w, const Vector<Real>* from,
                      Vector<Real>* to) {
  const Stream next{w, kStrip * sizeof(Real), M * E * int64_t(sizeof(Real))};
  multiply<Real, Vector<Real>>(E, M, {w, 1, E}, {elements(from), kLanes<Real>},
                               {elements(to), kLanes<Real>}, false, next);
}

// w [M, E] becomes, or gains, the sum of g x^T over the first `samples` lanes. The others hold 0.
// That sum crosses the lanes, so here they run along E instead, in the E vectors of `scratch`.
template <typename Real>
__attribute__((noinline)) void add_outer_products(int64_t M, int64_t E, int samples,
                                                  const Vector<Real>* g, const Vector<Real>* x,
                                                  Real* w, bool adds, Vector<Real>* scratch) {
  constexpr int kWidth = kLanes<Real>;
  Real* const x_rows = elements(scratch);
  convert_transposed(x_rows, E, elements(x), kWidth, E, kWidth);
  // A few rows at a time, so that they stay in L1 while each pack of their columns is added.
  const int64_t together = std::max<int64_t>(kStrip, 2048 / E / kStrip * kStrip);
  for (int64_t m = 0; m < M; m += together) {
    Real* const to = w + m * E;
    const int64_t rows = std::min(together, M - m);
    for_packs<kWidth>(0, E, [&](auto width, int64_t e) {
      if constexpr (std::is_same_v<Real, float> && width() == kWidth / 2) {
        if (samples > kWidth / 2) {
          return multiply_in_pairs(rows, g + m, x + e, Matrix<Real>{to + e, E}, adds);
        }
      }
      const Stream next{to, kStrip * width() * int64_t(sizeof(Real)) / samples,
                        (E + e) * rows * int64_t(sizeof(Real))};
      multiply<Real, Pack<Real, width()>>(rows, samples, {elements(g + m), kWidth}, {x_rows + e, E},
                                          {to + e, E}, adds, next);
    });
  }
}

}  // namespace capsroute::CAPSROUTE_SET
