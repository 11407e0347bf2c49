// A tile is the votes of as many inputs as a vector has lanes. These are the products on it.
// lanes.h describes capsules and routes.
#pragma once

#include "cpu/routing/arrays.h"
#include "lookahead.h"

namespace capsroute::CAPSROUTE_SET {

template <typename Real>
struct InputTile {
  // Where each input's J rows of whole vectors start. Lanes from `count` on repeat the first.
  void* input[kLanes<Real>];
  Dtype dtype;  // of the rows: Real's own, or in a tile that is only read, a half type
  int count;
  int64_t stride;  // from one output's row to the next
  int64_t J, vectors;
  Lookahead* lookahead;  // optional

  // routes[j][l] = <vote(l, j), capsules[j]>
  void dot(const Vector<Real>* capsules, Vector<Real>* routes) const {
    if (stride == 0) {
      return with_stored([&](auto type) { dot_shared<decltype(type)>(capsules, routes); });
    }
    with_votes([&](auto rows, auto type) { dot_rows<rows(), decltype(type)>(capsules, routes); });
  }

  // capsules[j] += the sum over l of routes[j][l] vote(l, j), for the first `wanted` outputs.
  // Lanes past `count` are 0.
  void add_weighted(const Vector<Real>* routes, Vector<Real>* capsules, int64_t wanted) const {
    if (stride == 0) {
      return with_stored(
          [&](auto type) { add_weighted_shared<decltype(type)>(routes, capsules, wanted); });
    }
    with_votes([&](auto rows, auto type) {
      add_weighted_rows<rows(), decltype(type)>(routes, capsules, wanted);
    });
  }

  // vote(l, j) = the sum over k < terms of routes[k][j][l] capsules[k][j], plus itself if it `adds`
  void assign(const Vector<Real>* routes, const Vector<Real>* capsules, int64_t terms,
              bool adds) const {
    with_rows([&](auto rows) {
      if (adds) return assign_rows<rows(), true>(routes, capsules, terms);
      assign_rows<rows(), false>(routes, capsules, terms);
    });
  }

  // routes[j][l] = |scales[j][l] vote(l, j)|^2
  void sum_squares(const Vector<Real>* scales, Vector<Real>* routes) const {
    with_votes(
        [&](auto rows, auto type) { sum_squares_rows<rows(), decltype(type)>(scales, routes); });
  }

  // The vote (l, j) of `to`, which may be this tile, = (vote(l, j) first[j][l]) second[j][l]
  void rescale(const Vector<Real>* first, const Vector<Real>* second, const InputTile& to) const {
    with_votes(
        [&](auto rows, auto type) { rescale_rows<rows(), decltype(type)>(first, second, to); });
  }

 private:
  using V = Vector<Real>;
  static constexpr int kWidth = kLanes<Real>;

  CAPSROUTE_INLINE Fetches take_fetches(int64_t steps) const {
    return lookahead ? lookahead->take(steps) : Fetches{0, 0};
  }

  // The loops over inputs are unrolled into registers; a ragged tile takes a shorter version.
  template <int kRows = kWidth, typename F>
  CAPSROUTE_INLINE void with_rows(const F& f) const {
    if constexpr (kRows > 2) {
      if (count <= kRows / 2) return with_rows<kRows / 2>(f);
    }
    f(std::integral_constant<int, kRows>());
  }

  template <typename F>
  CAPSROUTE_INLINE void with_stored(const F& f) const {
    if constexpr (kWidensOnLoad) return with_stored_type<Real>(dtype, f);
    f(Real{});
  }

  template <typename F>
  CAPSROUTE_INLINE void with_votes(const F& f) const {
    with_rows([&](auto rows) { with_stored([&](auto type) { f(rows, type); }); });
  }

  template <typename T>
  CAPSROUTE_INLINE V vote(int lane, int64_t at) const {
    V x;
    convert<kWidth>(elements(&x), static_cast<const T*>(input[lane]) + at);
    return x;
  }

  template <int kRows, typename T>
  __attribute__((noinline)) void dot_rows(const V* capsules, V* __restrict routes) const {
    Fetches fetches = take_fetches(J * vectors);
    for (int64_t j = 0; j < J; ++j) {
      V products[kRows];
      int64_t at = j * stride;
      V factor = *capsules++;
      fetches.step();
      CAPSROUTE_UNROLL
      for (int l = 0; l < kRows; ++l) products[l] = vote<T>(l, at) * factor;
      for (int64_t vector = 1; vector < vectors; ++vector) {
        at += kWidth;
        fetches.step();
        factor = *capsules++;
        CAPSROUTE_UNROLL
        for (int l = 0; l < kRows; ++l) products[l] += vote<T>(l, at) * factor;
      }
      routes[j] = lane_sums<kRows>(products);
    }
  }

  template <int kRows, typename T>
  __attribute__((noinline)) void add_weighted_rows(const V* routes, V* __restrict capsules,
                                                   int64_t wanted) const {
    Fetches fetches = take_fetches(wanted * vectors);
    constexpr int kChains = kRows < 8 ? 1 : kRows / 4;  // to hide the latency of a multiply-add
    for (int64_t j = 0; j < wanted; ++j) {
      const Real* weight = elements(routes + j);
      int64_t at = j * stride;
      for (int64_t vector = 0; vector < vectors; ++vector, at += kWidth) {
        V sum[kChains];
        fetches.step();
        CAPSROUTE_UNROLL
        for (int l = 0; l < kRows; ++l) {
          const V u = vote<T>(l, at);
          sum[l % kChains] = l < kChains ? u * weight[l] : u * weight[l] + sum[l % kChains];
        }
        CAPSROUTE_UNROLL
        for (int k = 1; k < kChains; ++k) sum[0] += sum[k];
        *capsules++ += sum[0];
      }
    }
  }

  // Where the outputs share their votes, each product is one of two matrices.
  template <typename T>
  __attribute__((noinline)) void dot_shared(const V* capsules, V* __restrict routes) const {
    constexpr int kInputs = std::min(4, kWidth);
    Fetches fetches = take_fetches(ceil_div(J, kTall) * ceil_div(count, kInputs) * vectors);
    for_strips<kTall>(0, J, [&](auto outputs, int64_t j) {
      constexpr int kOutputs = outputs();
      V products[kOutputs][kWidth];
      for (int first = 0; first < kWidth; first += kInputs) {
        V sum[kInputs * kOutputs];
        sum_in_runs(sum, first < count ? vectors : 0, [&](int n, int64_t k) {
          if (n == 0) fetches.step();
          return vote<T>(first + n / kOutputs, k * kWidth) *
                 capsules[(j + n % kOutputs) * vectors + k];
        });
        CAPSROUTE_UNROLL
        for (int n = 0; n < kInputs * kOutputs; ++n) {
          products[n % kOutputs][first + n / kOutputs] = sum[n];
        }
      }
      CAPSROUTE_PRAGMA(GCC unroll 1)
      for (int m = 0; m < kOutputs; ++m) routes[j + m] = lane_sums<kWidth>(products[m]);
    });
  }

  template <typename T>
  __attribute__((noinline)) void add_weighted_shared(const V* routes, V* __restrict capsules,
                                                     int64_t wanted) const {
    Fetches fetches = take_fetches(ceil_div(wanted, kTall) * ceil_div(vectors, 4) * count);
    for_packs<4>(0, vectors, [&](auto columns, int64_t first) {
      for_strips<kTall>(0, wanted, [&](auto outputs, int64_t j) {
        constexpr int kOutputs = outputs(), kSums = kOutputs * decltype(columns)::value;
        V sum[kSums];
        sum_in_runs(sum, std::min(count, kWidth), [&](int n, int64_t l) {
          if (n == 0) fetches.step();
          return vote<T>(l, (first + n / kOutputs) * kWidth) *
                 elements(routes + j + n % kOutputs)[l];
        });
        CAPSROUTE_UNROLL
        for (int n = 0; n < kSums; ++n) {
          capsules[(j + n % kOutputs) * vectors + first + n / kOutputs] += sum[n];
        }
      });
    });
  }

  template <int kRows, typename T>
  __attribute__((noinline)) void sum_squares_rows(const V* scales, V* __restrict routes) const {
    Fetches fetches = take_fetches(J * vectors);
    for (int64_t j = 0; j < J; ++j) {
      V squares[kRows] = {};
      const Real* scale = elements(scales + j);
      for (int64_t vector = 0; vector < vectors; ++vector) {
        fetches.step();
        CAPSROUTE_UNROLL
        for (int l = 0; l < kRows; ++l) {
          const V u = vote<T>(l, j * stride + vector * kWidth) * scale[l];
          squares[l] += u * u;
        }
      }
      routes[j] = lane_sums<kRows>(squares);
    }
  }

  // Backwards, so that the first input overwrites the lanes that repeat its address.
  template <int kRows>
  CAPSROUTE_INLINE void store_rows(int64_t at, const V* rows) const {
    CAPSROUTE_UNROLL
    for (int l = kRows - 1; l >= 0; --l) store(static_cast<Real*>(input[l]) + at, rows[l]);
  }

  template <int kRows, typename T>
  __attribute__((noinline)) void rescale_rows(const V* first, const V* second,
                                              const InputTile to) const {
    const InputTile tile = *this;  // a copy that the stores below cannot alias
    for (int64_t j = 0; j < to.J; ++j) {
      const Real *a = elements(first + j), *b = elements(second + j);
      for (int64_t at = 0; at < to.vectors * kWidth; at += kWidth) {
        V rows[kRows];
        CAPSROUTE_UNROLL
        for (int l = 0; l < kRows; ++l)
          rows[l] = (tile.template vote<T>(l, j * tile.stride + at) * a[l]) * b[l];
        to.template store_rows<kRows>(j * to.stride + at, rows);
      }
    }
  }

  template <int kRows, bool kAdds>
  __attribute__((noinline)) void assign_rows(const V* routes, const V* capsules,
                                             int64_t terms) const {
    const InputTile tile = *this;  // a copy that the stores below cannot alias
    for (int64_t j = 0; j < tile.J; ++j) {
      for (int64_t vector = 0; vector < tile.vectors; ++vector) {
        const int64_t at = j * tile.stride + vector * kWidth;
        V sum[kRows];
        CAPSROUTE_UNROLL
        for (int l = 0; l < kRows; ++l) sum[l] = kAdds ? tile.template vote<Real>(l, at) : V{};
        for (int64_t k = 0, row = j; k < terms; ++k, row += tile.J) {
          const Real* weight = elements(routes + row);
          const V factor = capsules[row * tile.vectors + vector];
          CAPSROUTE_UNROLL
          for (int l = 0; l < kRows; ++l) sum[l] += factor * weight[l];
        }
        tile.template store_rows<kRows>(at, sum);
      }
    }
  }
};

}  // namespace capsroute::CAPSROUTE_SET
